"""`loopwright serve`. Nothing here listens beyond loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
from langgraph_sdk import get_sync_client

from loopwright import Agent
from support.http_api import MockResponse
from support.serving import TOOL_RESULT, ServerProcess, find_free_port, open_project, wait_until

SERVE = [sys.executable, "-c", "from loopwright.cli import main; main()", "serve"]
TOKEN = "callers-token-0123456789"
BEARER = {"Authorization": f"Bearer {TOKEN}", "X-User": "ann"}
STUDIO = "https://smith.langchain.com"
CUSTOM_APP = """
from langgraph_sdk import Auth
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

app = Starlette(routes=[Route("/custom", lambda request: PlainTextResponse("Custom route."))])
auth = Auth()

@auth.authenticate
async def authenticate_user(headers):
    if b"x-user" not in headers:
        raise Auth.exceptions.HTTPException(403, "X-User is missing.")
    return headers[b"x-user"].decode()
"""


@pytest.fixture(scope="module")
def open_server(tmp_path_factory):
    """With no token and no langgraph.json."""
    with open_project(tmp_path_factory.mktemp("open_server")) as sample:
        (sample.directory / "langgraph.json").unlink()
        with ServerProcess(SERVE, sample.directory) as server:
            server.sample = sample
            yield server


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    """With a token, and a langgraph.json that has custom routes and authentication."""
    with open_project(tmp_path_factory.mktemp("token_server")) as sample:
        (sample.directory / "custom.py").write_text(CUSTOM_APP)
        (sample.directory / "newer.yaml").write_text(f"instructions: Help.\nbase_url: {sample.provider.url}\n")
        (sample.directory / ".env").write_text(f"LOOPWRIGHT_TOKEN={TOKEN}\n")
        sample.write_config(http={"app": "./custom.py:app"}, auth={"path": "./custom.py:auth"}, env=".env")
        with ServerProcess(SERVE, sample.directory) as server:
            server.sample = sample
            yield server


def get_inspector_link(server):
    return re.search(r"Inspector: (\S+)", server.output)[1]


def send_preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    return httpx.options(
        f"{server.url}/runs/wait", headers=headers | {"Access-Control-Request-Private-Network": "true"}
    )


def test_it_serves_the_agent_files_that_it_finds_and_prints_its_links(open_server):
    with get_sync_client(url=open_server.url) as client:
        assert client.runs.wait(None, "desk", input={"input": "read"})["toolCalls"] == 1

    assert "Agents:    desk, keyed, masked, no_details, no_steps, unattended\n" in open_server.output
    assert f"Studio:    {STUDIO}/studio/?baseUrl={open_server.url}\n" in open_server.output
    assert (open_server.sample.directory / ".langgraph_api").stat().st_mode & 0o077 == 0


def test_it_names_the_agent_files_that_langgraph_json_omits(open_server, token_server):
    assert "Unlisted:  newer.yaml (" in token_server.output
    assert "Unlisted" not in open_server.output


def test_a_401_response_has_cors_headers_for_studio(token_server):
    refused = httpx.get(f"{token_server.url}/info", headers={"Origin": STUDIO})
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (401, STUDIO)


def test_runs_execute_concurrently(open_server):
    barrier = threading.Barrier(3, timeout=20)
    open_server.sample.api.answers["/notes"] = lambda request: MockResponse({"index": barrier.wait()})
    task = {"input": "post together", "variables": {"player": "p1"}}
    with get_sync_client(url=open_server.url) as client, ThreadPoolExecutor() as pool:
        states = list(pool.map(lambda _: client.runs.wait(None, "unattended", input=task), range(3)))
    assert sorted(json.loads(state["messages"][2]["content"])["index"] for state in states) == [0, 1, 2]


def test_only_studio_may_call_it_from_a_browser(open_server, token_server):
    for server in open_server, token_server:
        allowed = send_preflight(server, STUDIO).headers
        assert (allowed["Access-Control-Allow-Origin"], allowed["Access-Control-Allow-Private-Network"]) == (
            STUDIO,
            "true",
        )
        assert "Access-Control-Allow-Origin" not in send_preflight(server, "https://other.example").headers

    def start_run(**headers):
        return httpx.post(
            f"{open_server.url}/runs", json={"assistant_id": "desk", "input": {"input": "Hi"}}, headers=headers
        )

    assert start_run(Origin=STUDIO).headers["Access-Control-Allow-Origin"] == STUDIO
    assert start_run(Origin="https://other.example").status_code == 403
    assert start_run(Host="other.example").status_code == 403


def test_webhooks_are_disabled(open_server):
    run = httpx.get(f"{open_server.url}/openapi.json").json()["components"]["schemas"]["RunCreateStateless"]
    assert {"input", "webhook"} & run["properties"].keys() == {"input"}


@pytest.mark.parametrize(
    "path", ["/", "/ok", "/info", "/metrics", "/docs", "/openapi.json", "/custom", "/ui/x", "/mcp"]
)
def test_with_a_token_every_route_needs_it(token_server, path):
    with httpx.Client(base_url=token_server.url) as http:
        for headers in {}, {"Authorization": f"Bearer {TOKEN}x"}, {"x-auth-scheme": "langsmith"}:
            assert http.get(path, headers=headers).status_code == 401
        assert http.get(path, headers=BEARER).status_code != 401


def test_the_operator_route_which_precedes_all_middleware_needs_the_token(token_server):
    response = httpx.post(f"{token_server.url}/operator/runs/cancel")
    assert (response.status_code, response.json()) == (401, httpx.get(f"{token_server.url}/ok").json())


def test_with_the_token_the_sdk_mcp_and_the_projects_routes_work(token_server):
    task = {"assistant_id": "desk", "input": {"input": "Hi"}}
    assert httpx.post(f"{token_server.url}/runs/wait", json=task).status_code == 401
    for credentials in {"headers": BEARER}, {"api_key": TOKEN, "headers": {"X-User": "ann"}}:
        with get_sync_client(url=token_server.url, **credentials) as client:
            assert client.runs.wait(None, **task)["output"] == "You said: Hi"

    assert httpx.get(f"{token_server.url}/custom", headers=BEARER).text == "Custom route."
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "desk", "arguments": task["input"]}}
    response = httpx.post(
        f"{token_server.url}/mcp", json=call, headers=BEARER | {"Accept": "application/json"}, timeout=60
    )
    assert "You said: Hi" in response.text
    assert TOKEN not in token_server.output


def test_custom_auth_identifies_the_user_and_studio_cannot_bypass_it(token_server):
    def start_run(headers):
        task = {"assistant_id": "desk", "input": {"input": "Hi"}}
        return httpx.post(f"{token_server.url}/runs/wait", json=task, headers=headers, timeout=60)

    assert start_run({"X-Api-Key": TOKEN, "x-auth-scheme": "langsmith"}).status_code == 403
    with Agent.from_file(token_server.sample.directory / "desk.yaml") as agent:
        assert agent.definition.storage.runs.get(start_run(BEARER).json()["runId"]).request["user"] == "ann"


async def test_a_websocket_needs_the_token_too(token_server):
    thread = httpx.post(f"{token_server.url}/threads", json={}, headers=BEARER).json()["thread_id"]
    url = f"{token_server.url}/threads/{thread}/stream/events"
    async with aiohttp.ClientSession() as session:
        await (await session.ws_connect(url, headers=BEARER)).close()
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await session.ws_connect(url, headers={"X-User": "ann"})


def test_the_inspector_shows_what_callers_cannot_see_and_their_token_does_not_open_it(token_server):
    with get_sync_client(url=token_server.url, headers=BEARER) as client:
        parts = list(
            client.runs.stream(None, "no_details", input={"input": "read"}, stream_mode=["debug", "events", "values"])
        )
    run_id = [part.data["runId"] for part in parts if part.event == "values" and "runId" in part.data][-1]
    assert TOOL_RESULT not in str(parts)

    with httpx.Client(base_url=f"{token_server.url}/inspector") as browser:
        assert browser.get("/", params={"token": TOKEN}, headers=BEARER).status_code == 401
        browser.get(get_inspector_link(token_server)).raise_for_status()
        assert TOOL_RESULT in browser.get("/run", params={"id": run_id}).text


def test_an_approval_in_the_inspector_resumes_the_callers_thread(token_server):
    with get_sync_client(url=token_server.url, headers=BEARER) as client, httpx.Client(timeout=60) as browser:
        thread = client.threads.create()["thread_id"]
        state = client.runs.wait(thread, "desk", input={"input": "post reviewed"})
        key = re.search(r'data-key="(\w+)"', browser.get(get_inspector_link(token_server)).text)[1]
        request = state["pending"][0]["id"]
        browser.post(
            f"{token_server.url}/inspector/run/decide",
            params={"id": state["runId"]},
            data={"request": request, f"{request}|type": "approve"},
            headers={"X-Inspector-Key": key},
        ).raise_for_status()
        wait_until(lambda: client.threads.get(thread)["values"]["output"], 60)
    assert token_server.sample.get_posted_notes() == ["reviewed"]


@pytest.mark.parametrize(("stop_signal", "exit_code"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_paused_run_survives_a_shutdown_and_a_crash(project, stop_signal, exit_code):
    with open_project(project) as sample:
        with ServerProcess([*SERVE, "desk.yaml"], project) as server, get_sync_client(url=server.url) as client:
            thread = client.threads.create()["thread_id"]
            client.runs.wait(thread, "desk", input={"input": "post later"})
            assert "Agents:    desk\n" in server.output
            os.killpg(server.process.pid, stop_signal)  # As Ctrl-C does, this includes the core process.
            wait_until(lambda: server.process.poll() is not None)
            assert (server.process.returncode, "Traceback" in server.output) == (exit_code, False)
        with ServerProcess([*SERVE, "desk.yaml"], project) as server, get_sync_client(url=server.url) as client:
            client.runs.wait(thread, "desk", command={"resume": {"decisions": [{"type": "approve"}]}})
        assert sample.get_posted_notes() == ["later"]


def get_startup_error(*arguments, **environment):
    process = subprocess.run(
        [*SERVE, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=90
    )
    assert (process.returncode, process.stdout) == (2, "")
    return process.stderr


def test_a_host_beyond_loopback_is_refused_without_a_valid_token():
    # The directory has no agent, so even a broken check would stop before it listened.
    assert "Set LOOPWRIGHT_TOKEN" in get_startup_error("--host", "0.0.0.0")
    assert "16 or more" in get_startup_error(LOOPWRIGHT_TOKEN="short")


def test_startup_errors_name_their_cause(project):
    assert "There is no agent" in get_startup_error("--port", str(find_free_port()))
    (project / "desk.yaml").write_text("instructions: Help.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Cannot listen" in get_startup_error("--port", str(listener.getsockname()[1]))


def test_an_invalid_agent_file_is_reported_without_a_traceback(project):
    with open_project(project):
        (project / "desk.yaml").write_text("instructions: Help.\nmax_iteration: 3")
        process = subprocess.run([*SERVE, "--port", str(find_free_port())], capture_output=True, text=True, timeout=90)
    assert (process.returncode, len(process.stdout.splitlines()) < 10) == (2, True)
    assert process.stderr.startswith('Error: desk.yaml:2: unknown key "max_iteration"')
