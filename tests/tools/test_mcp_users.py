"""An MCP server that serves each user with their own secrets, and that asks them questions."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import mcp_types as types
import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import PlainTextResponse

from loopwright import Agent, ConfigError
from loopwright.testing import ScriptedModel, call
from loopwright.tools.mcp import pool
from support.http_api import MockAPI, MockResponse
from support.mcp_server import build_response
from support.oauth_server import CLIENT_ID, CLIENT_SECRET, serve_with_oauth
from support.serving import wait_until
from support.stored import dump_database

BEARER = {"auth": {"type": "bearer", "token": "{{secrets.token}}"}}
DISCOVERY = {"discovery_secrets": {"token": "t0ken-of-service"}}
FORMS = {
    "confirm": {},
    "count": {"count": {"type": "integer", "minimum": 1}},
    "address": {"city": {"type": "string"}, "floor": {"type": "integer"}},
}


@pytest.fixture
def server():
    """On the official SDK. It refuses any request that has no token."""
    sdk_server, orders = MCPServer("shop", log_level="CRITICAL"), []

    @sdk_server.tool()
    def whoami(context: Context) -> str:
        token = context.request_context.request.headers["Authorization"]
        return f"{token.rpartition('-')[2]} with {token}"

    @sdk_server.tool()
    def order(form: str, context: Context) -> str | types.InputRequiredResult:
        if context.input_responses and context.request_state == "asked":
            orders.append((context.input_responses["form"].action, context.input_responses["form"].content))
            return "Ordered."
        assert context.client_capabilities.elicitation.form is not None
        schema = {"type": "object", "properties": FORMS[form], "required": list(FORMS[form])}
        request = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Details?", requested_schema=schema))
        return types.InputRequiredResult(input_requests={"form": request}, request_state="asked")

    sdk_app = sdk_server.streamable_http_app()

    async def app(scope, receive, send):
        is_refused = scope["type"] == "http" and b"t0ken-of-" not in dict(scope["headers"]).get(b"authorization", b"")
        await (PlainTextResponse("Sign in.", 401) if is_refused else sdk_app)(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        http_server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        wait_until(lambda: http_server.started)
        yield SimpleNamespace(url=url, orders=orders)
        http_server.should_exit = True
        thread.join()


def create_agent(url, tool_name="whoami", **connection):
    def build_reply(messages):
        arguments = {"form": messages[-1].text} if tool_name == "order" else {}
        return messages[-1].text if messages[-1].type == "tool" else call(f"shop_{tool_name}", **arguments)

    return Agent(
        instructions="Help.",
        model=ScriptedModel([build_reply]),
        connections={"shop": {"mcp": {"url": url}, **connection}},
        tools=[f"shop.{tool_name}"],
    )


def run_as(agent, user, input="Go"):
    return agent.arun(input, user=user, secrets={"token": f"t0ken-of-{user}"})


def test_server_that_lists_tools_only_with_a_token_needs_discovery_secrets(server):
    with pytest.raises(ConfigError, match=r"(?s)401.*discovery_secrets"):
        create_agent(server.url, **BEARER)
    with create_agent(server.url, **BEARER, **DISCOVERY) as agent, pytest.raises(ConfigError, match="missing"):
        agent.run("Go")


async def test_more_concurrent_users_than_pooled_sessions_each_call_as_themselves(server, monkeypatch):
    monkeypatch.setattr(pool, "MAX_SESSIONS", 3)
    users = [f"user{index}" for index in range(12)] * 2
    async with create_agent(server.url, **BEARER, **DISCOVERY) as agent:
        results = await asyncio.gather(*(run_as(agent, user) for user in users))
    assert [result.output.partition(" ")[0] for result in results] == users
    assert "t0ken" not in repr(results) + dump_database()


async def test_session_belongs_to_one_user_and_ends_when_evicted_or_idle(monkeypatch):
    monkeypatch.setattr(pool, "MAX_SESSIONS", 2)
    session_ids, calls, closed = iter(range(100)), [], []

    def handle_request(request):
        session_id = request.headers["Mcp-Session-Id"]
        if request.method == "DELETE":
            closed.append(session_id)
        if request.method != "POST" or "id" not in request.json():
            return MockResponse(status=202 if request.method == "POST" else 405)
        if request.json()["method"] == "tools/call":
            calls.append((session_id, request.headers["X-Key"]))
        headers = {"Mcp-Session-Id": next(session_ids)} if request.json()["method"] == "initialize" else {}
        return MockResponse(build_response(request.json(), [{"name": "reply", "inputSchema": {}}]), headers=headers)

    with MockAPI() as api:
        api.answers["/mcp"] = handle_request
        async with create_agent(f"{api.url}/mcp", "reply", headers={"X-Key": "{{secrets.token}}"}) as agent:
            assert closed == ["0"] and "{{" not in "".join(str(request.headers) for request in api.requests)
            for user in "ann", "bob", "ann", "cy":
                await agent.arun("Go", user=user, secrets={"token": "the-tenant-key"})
            assert calls == [(session_id, "the-tenant-key") for session_id in "1213"]
            wait_until(lambda: closed == ["0", "2"], timeout=20)

            monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.01)
            await agent.arun("Go", user="cy", secrets={"token": "the-tenant-key"})
            wait_until(lambda: closed == ["0", "2", "3"], timeout=20)
        assert closed == ["0", "2", "3", "1"]


def test_client_credentials_token_is_fetched_for_each_user_and_redacted():
    with serve_with_oauth() as server:
        server.add_client()
        auth = {"type": "oauth2", "issuer": server.issuer, "client_id": CLIENT_ID, "scopes": "notes"}
        auth["client_secret"] = "{{secrets.client}}"
        secrets = {"client": CLIENT_SECRET}
        with create_agent(server.url, auth=auth, discovery_secrets=secrets) as agent:
            outputs = [agent.run("Go", user=user, secrets=secrets).output for user in ("ann", "ann", "bob")]
            refused = agent.run("Go", user="ann", secrets={"client": "another-secret"})
        assert outputs == [f"{CLIENT_ID} with [redacted]"] * 3
        assert (len(server.client_credentials_requests), server.call_count) == (3, 3)
        assert refused.calls[0].status == "failed"


def test_login_grant_takes_no_secrets():
    with pytest.raises(ConfigError, match="one login for all runs"):
        create_agent("http://127.0.0.1/mcp", auth={"type": "oauth2", "scopes": "{{secrets.scope}}"})


@pytest.mark.parametrize(
    ("form", "answers", "expected"),
    [
        ("confirm", ["Yes"], ("accept", {})),
        ("confirm", ["maybe", "no"], ("decline", None)),
        ("count", ["0", "many", "3"], ("accept", {"count": 3})),
        ("address", ["Oslo", '{"city": "Oslo", "floor": 2}'], ("accept", {"city": "Oslo", "floor": 2})),
    ],
)
async def test_form_pauses_the_run_until_its_answer_is_valid(server, form, answers, expected):
    async with create_agent(server.url, "order", **BEARER, **DISCOVERY) as agent:
        result = await run_as(agent, "ann", form)
    for index, answer in enumerate(answers):
        [request] = result.pending
        assert (result.halted, request["value"]["question"]) == ("awaiting_input", "Details?")
        assert ("error" in request["value"], server.orders) == (index > 0, [])
        async with create_agent(server.url, "order", **BEARER, **DISCOVERY) as agent:
            decision = {"id": request["id"], "type": "respond", "message": answer}
            result = await agent.aresume(result.run_id, [decision], secrets={"token": "t0ken-of-ann"})
    assert (result.output, result.doubtful, server.orders) == ("Ordered.", (), [expected])


def test_rejected_form_sends_nothing_more(server):
    with create_agent(server.url, "order", auth={"type": "bearer", "token": "t0ken-of-all"}) as agent:
        result = agent.resume(agent.run("confirm").run_id, [{"type": "reject"}])
    assert (result.calls[0].status, server.orders) == ("rejected", [])
