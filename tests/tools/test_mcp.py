import asyncio
import gc
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from loopwright import Agent, ConfigError, ToolContext, ToolError
from loopwright.settings.mcp import MCPSettings
from loopwright.testing import ScriptedModel, call
from loopwright.tools.mcp import MCPConnection
from loopwright.utils.concurrency import run_sync, submit_coroutine
from loopwright.utils.secrets import SecretRedactor
from support import mcp_server
from support.one_call import observe_call

ANY = {"type": "object"}
TOOLS = [{"name": name, "inputSchema": ANY} for name in ("about", "reply", "crash", "flood", "half_emoji")]
TOKEN = "tok-0123456789"


def configure_server(*behaviors, tools=TOOLS, **settings):
    Path("tools.json").write_text(json.dumps(tools))
    return {"command": sys.executable, "args": [mcp_server.__file__, "plain", "tools.json", *behaviors], **settings}


def connect(server, directory=Path()):
    return closing(MCPConnection("s", MCPSettings(mcp=server), directory=directory, secrets=SecretRedactor()))


def create_agent(server, replies=(), tools=("s.about",)):
    model = ScriptedModel(list(replies))
    return Agent(instructions="Work.", model=model, connections={"s": {"mcp": server}}, tools=list(tools), storage=None)


def observe_mcp_call(server, name, arguments=None):
    return observe_call(f"s.{name}", arguments, name=f"s_{name}", connections={"s": {"mcp": server}})


async def call_tool(connection, name, **arguments):
    return await connection.get_tool(name).call(arguments, ToolContext("run"))


async def get_tool_error(connection, name, **arguments):
    with pytest.raises(ToolError) as raised:
        await call_tool(connection, name, **arguments)
    return raised.value


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_call_log(directory=Path()):
    return (directory / "calls.log").read_text().split() if (directory / "calls.log").exists() else []


def list_live_pids():
    """The last plain server's processes that still run. A zombie only waits to be reaped."""
    alive = []
    for pid in Path("pids").read_text().split():
        stat = Path(f"/proc/{pid}/stat")
        with suppress(FileNotFoundError, ProcessLookupError):
            if stat.read_text().rpartition(") ")[2][0] != "Z":
                alive.append(pid)
    return alive


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module", params=["stdio", "http"])
def sdk(request, tmp_path_factory):
    """A connection to a server on the official SDK."""
    directory, port = tmp_path_factory.mktemp("sdk"), find_free_port()
    server, process = {"command": sys.executable, "args": [mcp_server.__file__], "cwd": str(directory)}, None
    try:
        if request.param == "http":
            process = subprocess.Popen([sys.executable, mcp_server.__file__, "http", str(port)], cwd=directory)
            wait_until(lambda: is_listening(port))
            server = {"url": f"http://127.0.0.1:{port}/mcp"}
        with connect(server) as connection:
            yield SimpleNamespace(server=server, connection=connection, directory=directory)
    finally:
        if process:
            process.kill()
            process.wait()


def test_agent_reads_each_result_type(sdk):
    tool_calls = [call("s_add", a=2**70, b=1), call("s_weather", city="Oslo"), call("s_picture"), call("s_fail")]
    model = ScriptedModel([tool_calls, "done"])
    tools = ["s.add", "s.weather", "s.picture", "s.fail"]
    with Agent(instructions="Work.", model=model, connections={"s": {"mcp": sdk.server}}, tools=tools) as agent:
        assert agent.run("go").output == "done"
    total, weather, picture, error = (message.content for message in model.requests[-1][-4:])
    assert total == str(2**70 + 1)
    assert weather == '{"city":"Oslo","degrees":21.5}'
    assert picture == "A chart.\n<1000 bytes of image/png, not shown>"
    assert "no such branch" in error


def test_calls_from_any_loop_share_the_connection(sdk):
    async def call_concurrently():
        return await asyncio.gather(*(call_tool(sdk.connection, "add", a=n, b=1) for n in range(20)))

    assert asyncio.run(call_concurrently()) == run_sync(call_concurrently()) == list(range(1, 21))


async def test_cancellation_reaches_the_server_and_keeps_the_connection(sdk):
    hanging = asyncio.create_task(call_tool(sdk.connection, "hang"))
    await asyncio.to_thread(wait_until, lambda: "started" in read_call_log(sdk.directory))
    hanging.cancel()
    await asyncio.to_thread(wait_until, lambda: "cancelled" in read_call_log(sdk.directory))
    assert await call_tool(sdk.connection, "add", a=1, b=1) == 2


async def test_response_is_limited_to_20_mb(sdk):
    assert len(await call_tool(sdk.connection, "big", size=5_000_000)) == 5_000_000
    error = await get_tool_error(sdk.connection, "big", size=22_000_000)
    assert "20 MB" in str(error) and error.may_have_run and not error.passing
    assert await call_tool(sdk.connection, "add", a=1, b=1) == 2


async def test_unterminated_line_is_rejected():
    with connect(configure_server()) as connection:
        assert "20 MB" in str(await get_tool_error(connection, "flood"))


@pytest.mark.parametrize("behavior", ["chatty", "fragile"])
def test_legacy_or_noisy_server_works_and_all_pages_are_listed(behavior):
    assert observe_mcp_call(configure_server(behavior), "half_emoji") == "cut \ufffd"


@pytest.mark.parametrize("pagination", sorted(mcp_server.PAGINATIONS.keys() - {"endless"}))
def test_every_tool_is_listed_whatever_the_cursors(pagination):
    with connect(configure_server(pagination)) as connection:
        assert [operation.id for operation in connection.operations] == [tool["name"] for tool in TOOLS]


def build_text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [build_text_block('{"result": 1}')], "structuredContent": {"result": 1}}, {"result": 1}),
        (
            {"content": [build_text_block("a"), build_text_block("b")], "structuredContent": {"result": ["a", "b"]}},
            ["a", "b"],
        ),
        (
            {"content": [build_text_block("Done."), {"type": "resource_link", "uri": "x://a", "name": "A"}]},
            "Done.\n<link to x://a: A>",
        ),
        (
            {
                "content": [{"type": "resource", "resource": {"uri": "x://a", "text": "hi"}}],
                "structuredContent": {"n": 1},
            },
            [{"n": 1}, "x://a:\nhi"],
        ),
    ],
)
async def test_content_is_neither_lost_nor_duplicated(result, expected):
    with connect(configure_server()) as connection:
        assert await call_tool(connection, "reply", **result) == expected


@pytest.mark.parametrize(
    ("texts", "data", "expected"),
    [
        (["print(1)"], {"path": "a.py"}, [{"path": "a.py"}, "print(1)"]),
        (["1"], {"lines": 1}, [{"lines": 1}, "1"]),
        (['{"port": 80}'], {"path": "a.json"}, [{"path": "a.json"}, '{"port": 80}']),
        (['{"b": 2,\n "a": 1}', "Page 1 of 9."], {"a": 1, "b": 2}, [{"a": 1, "b": 2}, "Page 1 of 9."]),
        (["Stale by a day."], {"result": 5}, [5, "Stale by a day."]),
        (["print(1)"], {"content": "print(1)"}, {"content": "print(1)"}),
        (["", "[1]"], {"rows": [1]}, {"rows": [1]}),
        (["Done."], {}, "Done."),
        ([], {}, {}),
        ([], {"result": None}, None),
    ],
)
async def test_text_beside_structured_content_is_kept_unless_it_repeats_it(texts, data, expected):
    with connect(configure_server()) as connection:
        blocks = list(map(build_text_block, texts))
        assert await call_tool(connection, "reply", content=blocks, structuredContent=data) == expected


async def test_error_result_keeps_its_text_and_structured_content():
    with connect(configure_server()) as connection:
        result = {"content": [build_text_block("Declined.")], "structuredContent": {"code": 51}, "isError": True}
        assert str(await get_tool_error(connection, "reply", **result)) == 'Declined.\n{"code":51}'


async def test_list_from_the_sdk_is_not_duplicated(sdk):
    assert await call_tool(sdk.connection, "list_values") == [[{"city": "Oslo", "degrees": 1}, None], [True]]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("require_sign_in", {}, f"Connect your account. {mcp_server.SIGN_IN_URL}"),
        ("request_input", {"mode": "url"}, f"Connect your account. {mcp_server.SIGN_IN_URL}"),
        ("request_input", {"mode": "defer"}, "deferred it 10 times"),
    ],
)
async def test_call_that_needs_input_has_not_run(sdk, name, arguments, expected):
    error = await get_tool_error(sdk.connection, name, **arguments)
    assert expected in str(error) and "has not run" in str(error) and not error.may_have_run


async def test_deferred_call_is_repeated_with_its_state(sdk):
    assert await call_tool(sdk.connection, "request_input", mode="defer_once") == "Resumed from step 1."


@pytest.mark.parametrize("data", [{"elicitations": [{"mode": "url", "url": mcp_server.SIGN_IN_URL}]}, None, [7]])
def test_sign_in_error_leaves_no_write_in_doubt(data):
    reply = call("s_reply", error={"code": -32042, "message": "Sign in first.", "data": data})
    with create_agent(configure_server(), [reply, "Please sign in."], tools=["s.reply"]) as agent:
        result = agent.run("go")
        observation = agent.settings.model.requests[-1][-1].content
    assert (result.output, result.doubtful) == ("Please sign in.", ())
    assert "Sign in first." in observation and (mcp_server.SIGN_IN_URL in observation) == isinstance(data, dict)


@pytest.mark.parametrize(
    "changed_tools",
    [
        [],
        [TOOLS[1] | {"description": "Amounts are now in cents."}],
        [TOOLS[1] | {"inputSchema": ANY | {"required": ["id"]}}],
        [TOOLS[1] | {"annotations": {"destructiveHint": True}}],
    ],
)
async def test_changed_tool_is_not_called_until_it_changes_back(changed_tools, caplog):
    with connect(configure_server(tools=TOOLS[:2])) as connection:
        configure_server(tools=[TOOLS[0], *changed_tools, TOOLS[2]])
        await call_tool(connection, "about")  # The server announces the change before this result.
        error = await get_tool_error(connection, "reply")
        assert "changed or removed" in str(error) and not error.may_have_run
        assert "added, changed or removed ['reply', 'crash']" in caplog.text

        configure_server(tools=TOOLS[:2])
        await call_tool(connection, "about")
        assert await call_tool(connection, "reply", content=[build_text_block("hi")]) == "hi"
    assert read_call_log() == ["about", "about", "reply"]


@pytest.mark.parametrize("code", [-32020, -32021])
async def test_header_mismatch_or_missing_capability_has_not_run(code):
    with connect(configure_server()) as connection:
        error = await get_tool_error(connection, "reply", error={"code": code, "message": "Refused."})
    assert (str(error), error.may_have_run) == ("Refused.", False)


async def test_change_is_received_on_a_subscription(sdk):
    assert await call_tool(sdk.connection, "pay", dollars=5) == "paid"
    await call_tool(sdk.connection, "change_pay")
    assert "changed or removed" in str(await get_tool_error(sdk.connection, "pay", dollars=5))
    assert await call_tool(sdk.connection, "add", a=1, b=1) == 2


async def test_call_that_may_have_run_is_not_resent_and_the_next_reconnects():
    with connect(configure_server()) as connection:
        first = await call_tool(connection, "about", nothing=None)
        error = await get_tool_error(connection, "crash")
        assert error.passing and error.may_have_run
        after = await asyncio.gather(call_tool(connection, "about"), call_tool(connection, "about"))
    assert first["arguments"] == {"nothing": None}
    assert first["pid"] != after[0]["pid"] == after[1]["pid"]
    assert read_call_log() == ["about", "crash", "about", "about"]


@on_linux
def test_exit_is_detected_while_a_child_holds_the_pipe():
    assert "the server has exited" in observe_mcp_call(configure_server("stubborn"), "crash")
    wait_until(lambda: not list_live_pids())


@on_linux
def test_exit_is_detected_while_a_detached_child_holds_the_pipe():
    try:
        assert "the server has exited" in observe_mcp_call(configure_server("detaching"), "crash")
    finally:
        for pid in list_live_pids():
            os.kill(int(pid), signal.SIGKILL)


@on_linux
def test_launcher_may_exit_after_starting_the_server():
    server = configure_server()
    launcher = "import subprocess, sys; subprocess.Popen(['sh', '-c', 'sleep 0.5; exec \"$@\"', 'sh', *sys.argv[1:]])"
    server["args"] = ["-c", launcher, sys.executable, *server["args"]]
    assert observe_mcp_call(server, "reply", {"content": [build_text_block("hi")]}) == "hi"
    wait_until(lambda: not list_live_pids())


async def test_response_written_just_before_exit_is_read():
    text = "x" * 5_000_000
    with connect(configure_server("stubborn", "brief")) as connection:
        assert await call_tool(connection, "reply", content=[build_text_block(text)]) == text


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            {"content": [{"type": "video", "data": "x"}, build_text_block("hi")]},
            "<unreadable video content, not shown>\nhi",
        ),
        ({"content": [{"type": "image"}, 7]}, "<unreadable image content, not shown>\n<unreadable content, not shown>"),
        ({"content": [build_text_block("hi") | {"annotations": 1}]}, "hi"),
        ({"content": "hi"}, "hi"),
        ({"structuredContent": {"n": 1}}, '{"n":1}'),
        ({"content": [build_text_block("[1]")], "structuredContent": [1]}, "[1]"),
        ({}, "The server's result has no content."),
    ],
)
def test_valid_parts_of_a_malformed_result_reach_the_model(result, expected):
    assert observe_mcp_call(configure_server(), "reply", result) == expected


async def test_invalid_result_is_reported_in_one_sentence():
    with connect(configure_server()) as connection:
        error = await get_tool_error(connection, "reply", content=[], isError=[])
    assert str(error) == "the server's answer is not a valid MCP result" and error.may_have_run


def test_name_conflict_error_suggests_working_fixes():
    server = configure_server(tools=[{"name": name, "inputSchema": ANY} for name in ("a.b", "a_b")])
    with pytest.raises(ConfigError) as raised:
        create_agent(server, tools=["s.*"])
    for text in ('"s.a.b"', '"s.a_b"', "`exclude: [a_b]`", "`{use: s.a_b, name: another_name}`"):
        assert text in str(raised.value)
    with create_agent(server, tools=[{"use": "s.*", "exclude": ["a_b"]}]) as agent:
        assert list(agent.definition.registry.tools) == ["s_a_b"]
    with create_agent(server, tools=["s.*", {"use": "s.a_b", "name": "another_name"}]) as agent:
        assert list(agent.definition.registry.tools) == ["s_a_b", "another_name"]


async def test_call_after_close_reconnects_unless_the_tool_changed():
    with connect(configure_server()) as connection:
        connection.close()
        configure_server(tools=[TOOLS[0], {**TOOLS[1], "annotations": {"destructiveHint": True}}])
        assert await call_tool(connection, "about")
        assert "changed" in str(await get_tool_error(connection, "reply"))
    assert read_call_log() == ["about"]


def test_agent_can_be_created_and_closed_on_the_agent_loop():
    async def run_nested_agent():
        with create_agent(configure_server(), [call("s_about"), "done"]) as agent:
            return (await agent.arun("go")).output

    assert submit_coroutine(run_nested_agent()).result(30) == "done"
    assert read_call_log() == ["about"]


@pytest.mark.parametrize(
    ("hints", "untrusted", "trusted"),
    [
        ({}, None, None),
        ({"readOnlyHint": True}, None, "read"),
        ({"readOnlyHint": False, "destructiveHint": False}, None, "write"),
        ({"destructiveHint": False}, None, "write"),
        ({"readOnlyHint": False}, None, "destructive"),
        ({"destructiveHint": True}, "destructive", "destructive"),
        ({"readOnlyHint": True, "destructiveHint": True}, "destructive", "read"),
    ],
)
def test_untrusted_server_cannot_lower_a_side_effect(hints, untrusted, trusted):
    for trust, expected in ((False, untrusted), (True, trusted)):
        with connect(
            configure_server(tools=[{**TOOLS[0], "annotations": hints}], trust_annotations=trust)
        ) as connection:
            assert connection.operations[0].side_effect == connection.get_tool("about").side_effect == expected


def test_large_schema_is_pruned_for_the_model_and_validated_in_full():
    fields = {f"f{n}": {"enum": [f"value-{n}-{m}" for m in range(500)]} for n in range(20)}
    server = configure_server(
        tools=[{"name": "about", "description": "Très long. " * 9000, "inputSchema": ANY | {"properties": fields}}]
    )
    with connect(server) as connection:
        offered_tool = connection.get_tool("about")
    assert len(json.dumps([offered_tool.description, offered_tool.parameters])) < 16_000
    assert offered_tool.parameters["properties"].keys() == fields.keys()
    assert "Invalid arguments" in observe_mcp_call(server, "about", {"f3": "value-4-0"})
    assert '"f3":"value-3-499"' in observe_mcp_call(server, "about", {"f3": "value-3-499"})


def test_local_references_resolve_and_remote_ones_are_not_fetched(start_http_server):
    other = start_http_server()
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"near": {"$ref": "#/definitions/id"}, "far": {"$ref": other.url}, "again": {"$ref": "#"}},
        "oneOf": [{"properties": {"by": {"const": way}}} for way in ("air", "sea")],
        "definitions": {"id": {"type": "integer"}},
    }
    server = configure_server(tools=[{"name": "about", "inputSchema": schema}])
    with connect(server) as connection:
        assert connection.get_tool("about").parameters["properties"]["by"] == {
            "anyOf": [{"enum": ["air"]}, {"enum": ["sea"]}]
        }
    assert "again.near" in observe_mcp_call(server, "about", {"again": {"near": "x"}})
    assert '"far":[1]' in observe_mcp_call(server, "about", {"near": 1, "far": [1], "by": "sea"})
    assert other.requests == []


def test_server_inherits_no_secret_and_configured_ones_are_redacted(monkeypatch):
    monkeypatch.setenv("BILLING", "inherited-secret")
    monkeypatch.setenv("HTTPS_PROXY", "http://ann:proxy-secret@127.0.0.1:1")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    configured_env = {
        "GITHUB_TOKEN": TOKEN,
        "DATABASE": "postgresql://ann:db-secret@db/x",
        "GIT_AUTHOR_NAME": "Ann Lee",
        "ON": True,
    }
    env = json.loads(observe_mcp_call(configure_server(env=configured_env), "about"))["env"]
    assert "BILLING" not in env and "HTTPS_PROXY" not in env and env["HTTP_PROXY"] == "http://127.0.0.1:1"
    assert [env[name] for name in configured_env] == [
        "[redacted]",
        "postgresql://ann:[redacted]@db/x",
        "Ann Lee",
        "true",
    ]


async def test_paths_are_relative_to_the_agent_file(project):
    (project / "agent/work").mkdir(parents=True)
    script = project / "agent/serve"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{mcp_server.__file__}" plain "{project}/tools.json"')
    script.chmod(0o755)
    configure_server()
    with connect({"command": "./serve", "cwd": "work"}, project / "agent") as connection:
        assert (await call_tool(connection, "about"))["cwd"] == str(project / "agent/work")


def test_startup_output_is_reported_without_secrets():
    program = "import os, sys; sys.exit('\\x1b[2Jbad key ' + os.environ['API_KEY'])"
    with pytest.raises(ConfigError, match=r"exited. Its last output:\n  \\u001b\[2Jbad key \[redacted\]"):
        create_agent({"command": sys.executable, "args": ["-c", program], "env": {"API_KEY": TOKEN}})


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (lambda: {"command": "no-such-server"}, 'no program "no-such-server"'),
        (lambda: {"command": "npx -y server"}, 'Put its arguments in "args"'),
        (lambda: configure_server(cwd="absent"), "is not a directory"),
        (lambda: configure_server("endless"), "does not end"),
        (lambda: configure_server("mute", startup_timeout=0.3), r"did not answer within 0\.3 s"),
        (lambda: {"url": "localhost:80"}, "must be an http"),
        (lambda: {}, 'either "command"'),
        (lambda: configure_server(headers={"A": "b"}), '"headers" has no effect'),
    ],
)
def test_connection_error_gives_the_cause(server, message):
    with pytest.raises(ConfigError, match=message):
        create_agent(server())


def test_missing_sdk_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp_types", None)
    with pytest.raises(ConfigError, match=r"loopwright\[mcp\]"):
        create_agent(configure_server())


@on_linux
def test_close_kills_a_server_that_ignores_sigterm_and_its_children():
    with create_agent(configure_server("stubborn")):
        assert len(list_live_pids()) == 2
    wait_until(lambda: not list_live_pids())


@on_linux
def test_garbage_collected_agent_stops_its_server():
    agent = create_agent(configure_server())
    assert list_live_pids()
    del agent
    gc.collect()
    wait_until(lambda: not list_live_pids())


@on_linux
@pytest.mark.parametrize("exit_signal", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_its_parent(exit_signal):
    program = f"""
import pathlib
from loopwright.utils.secrets import SecretRedactor
from loopwright.settings.mcp import MCPSettings
from loopwright.tools.mcp import MCPConnection
settings = MCPSettings(mcp={configure_server("stubborn")!r})
connection = MCPConnection("s", settings, directory=pathlib.Path(), secrets=SecretRedactor())
print(flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert len(list_live_pids()) == 2
        if exit_signal:
            owner.send_signal(exit_signal)
        owner.communicate(b"\n", timeout=30)
    wait_until(lambda: not list_live_pids())


@pytest.fixture
def start_http_server():
    """Starts a plain server with sessions over HTTP. Each of its `error_handlers` responds to one call instead."""
    runners = []

    async def start():
        server = SimpleNamespace(session="1", error_handlers=[], requests=[])

        async def handle(request):
            server.requests.append(request)
            message = await request.json() if request.method == "POST" else {}
            if "id" not in message:
                return web.Response(status=202 if message else 405)
            if message["method"] != "initialize" and request.headers.get("mcp-session-id") != server.session:
                return web.Response(status=404)
            if message["method"] == "tools/call" and server.error_handlers:
                return server.error_handlers.pop()(request)
            return web.json_response(
                mcp_server.build_response(message, TOOLS), headers={"mcp-session-id": server.session}
            )

        server.runner = web.ServerRunner(web.Server(handle))
        runners.append(server.runner)
        await server.runner.setup()
        await web.TCPSite(server.runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{server.runner.addresses[0][1]}/mcp"
        return server

    yield lambda: run_sync(start())
    for runner in runners:
        run_sync(runner.cleanup())


def test_credentials_are_sent_and_never_reach_the_model(start_http_server):
    server = start_http_server()
    entry = {
        "mcp": {"url": server.url},
        "auth": {"type": "bearer", "token": TOKEN},
        "headers": {"X-Api-Key": "key-456789"},
    }
    server.error_handlers.append(
        lambda request: web.Response(status=401, text=f"Bad {TOKEN} {request.headers['X-Api-Key']}")
    )
    observation = observe_call("s.about", name="s_about", connections={"s": entry})
    assert "HTTP 401 Unauthorized. Bad [redacted] [redacted]" in observation
    assert {request.headers["Authorization"] for request in server.requests} == {f"Bearer {TOKEN}"}


def test_no_credential_follows_a_redirect_to_another_origin(start_http_server):
    server, other = start_http_server(), start_http_server()
    server.error_handlers.append(lambda _: web.Response(status=307, headers={"Location": other.url}))
    assert "not followed" in observe_mcp_call({"url": server.url, "headers": {"X-Api-Key": TOKEN}}, "about")
    assert other.requests == []


async def test_lost_session_is_recreated_and_each_call_runs_once(start_http_server):
    server = start_http_server()
    with connect({"url": server.url}) as connection:
        server.session = "2"
        assert all(await asyncio.gather(*(call_tool(connection, "about") for _ in range(5))))
    assert read_call_log() == ["about"] * 5


def abort_connection(request):
    request.transport.abort()
    return web.Response()


def send_gzip_bomb(_):
    headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
    return web.Response(body=gzip.compress(b" " * 30_000_000, 1), headers=headers)


@pytest.mark.parametrize(
    ("error_handler", "is_transient", "may_have_run", "retry_after"),
    [
        (lambda _: web.Response(status=403), False, False, None),
        (lambda _: web.Response(status=429, headers={"Retry-After": "7"}), True, False, 7),
        (lambda _: web.Response(status=502), True, True, None),
        (abort_connection, True, True, None),
        (send_gzip_bomb, False, True, None),
    ],
)
async def test_http_error_reports_whether_the_call_may_have_run(
    start_http_server, error_handler, is_transient, may_have_run, retry_after
):
    server = start_http_server()
    with connect({"url": server.url}) as connection:
        server.error_handlers.append(error_handler)
        error = await get_tool_error(connection, "about")
        assert (error.passing, error.may_have_run, error.retry_after, read_call_log()) == (
            is_transient,
            may_have_run,
            retry_after,
            [],
        )
        assert await call_tool(connection, "about")


async def test_call_to_an_unreachable_server_has_not_run(start_http_server):
    server = start_http_server()
    with connect({"url": server.url}) as connection:
        run_sync(server.runner.cleanup())
        error = await get_tool_error(connection, "about")
    assert error.passing and not error.may_have_run


def test_unreachable_server_is_named_at_startup():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"{address} cannot be reached"):
            create_agent({"url": f"http://{address}/mcp"})


def test_proxy_variables_are_honored(start_http_server, monkeypatch):
    server, proxy = start_http_server(), start_http_server()
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/mcp"))
    monkeypatch.setenv("no_proxy", "localhost")
    url = server.url.replace("127.0.0.1", "127.1")  # The usual spelling of loopback is never proxied.
    assert observe_mcp_call({"url": url}, "reply", {"content": [build_text_block("hi")]}) == "hi"
    assert proxy.requests and not server.requests


@pytest.mark.parametrize("schemas", [{}, {"inputSchema": {}}, {"inputSchema": ANY, "outputSchema": {"type": "array"}}])
def test_one_invalid_schema_does_not_disable_the_server(schemas):
    with create_agent(configure_server(tools=[TOOLS[0], {"name": "odd", **schemas}]), tools=["s.*"]) as agent:
        assert list(agent.definition.registry.tools) == ["s_about", "s_odd"]
