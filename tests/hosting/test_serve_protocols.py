"""MCP, A2A and crons under `loopwright serve`, each through its official client."""

import json
import sys
from base64 import b64encode

import httpx
import httpx2
import mcp_types as types
import pytest
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_message_text, new_data_message, new_text_message
from a2a.types import Part, Role, SendMessageRequest, TaskState
from langgraph_sdk import get_sync_client
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.media import create_png
from support.provider import call
from support.serving import DESCRIPTION, TOOL_RESULT, ServerProcess, build_reply, open_project, wait_until

TOKEN = "callers-token-0123456789"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
OTHER_GRAPHS = """
from typing_extensions import TypedDict
from langgraph.graph import StateGraph
from loopwright import Agent, ToolError

class State(TypedDict):
    count: int

builder = StateGraph(State).add_node("add", lambda state: {"count": state["count"] + 1})
counter = builder.set_entry_point("add").compile()
limited = Agent.from_file("desk.yaml", name="limited", max_iterations=1).graph
schema = {"type": "object", "properties": {"score": {"type": "integer"}}}
vision = Agent.from_file("desk.yaml", name="vision", model="qwen/qwen3.6-27b").graph
typed = Agent.from_file("desk.yaml", name="typed", max_iterations=1, output_schema=schema).graph

def send() -> str:
    raise ToolError("The connection was reset.", may_have_run=True)

sender = Agent.from_file("desk.yaml", name="sender", tools=[send], policy={"rules": []}).graph
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with open_project(tmp_path_factory.mktemp("protocols")) as sample:
        (sample.directory / "others.py").write_text(OTHER_GRAPHS)
        limited = {"path": "./others.py:limited", "description": "From langgraph.json."}
        graphs = {name: f"./others.py:{name}" for name in ("counter", "typed", "sender", "vision")}
        sample.write_config(graphs | {"limited": limited})
        command = [sys.executable, "-m", "loopwright", "serve"]
        with ServerProcess(command, sample.directory, LOOPWRIGHT_TOKEN=TOKEN, CRON_SCHEDULER_SLEEP_TIME="1") as server:
            server.sample = sample
            yield server


@pytest.fixture
def provider(server):
    yield server.sample.provider
    server.sample.provider.script(build_reply)


@pytest.fixture
def client(server):
    with get_sync_client(url=server.url, api_key=TOKEN) as client:
        yield client


async def call_mcp(server, method, *arguments, **options):
    async with (
        httpx2.AsyncClient(headers=BEARER, timeout=60) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), **options) as client,
    ):
        return await getattr(client, method)(*arguments)


def get_texts(result):
    return [block.text for block in result.content]


async def test_mcp_tool_has_the_agents_description(server):
    tools = {tool.name: tool for tool in (await call_mcp(server, "list_tools")).tools}
    assert (tools["desk"].description, tools["limited"].description) == (DESCRIPTION, "From langgraph.json.")
    assert {"input", "variables"} <= tools["desk"].input_schema["properties"].keys()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_result_is_the_output_without_the_steps(server, mode):
    result = await call_mcp(server, "call_tool", "desk", {"input": "read"}, mode=mode)
    assert (get_texts(result), result.is_error) == (["That is all done."], False)
    assert (result.structured_content["output"], result.structured_content["halted"]) == ("That is all done.", None)
    assert TOOL_RESULT not in result.model_dump_json()


async def test_mcp_result_holds_structured_output(server, provider):
    provider.script(call("final_output", score=7))
    result = await call_mcp(server, "call_tool", "typed", {"input": "Go"})
    assert json.loads(*get_texts(result)) == result.structured_content["output"] == {"score": 7}


@pytest.mark.parametrize(("agent", "has_output"), [("limited", True), ("typed", False)])
async def test_mcp_result_says_why_the_run_halted(server, provider, agent, has_output):
    provider.script(call("bank_read", id="1"), call("bank_read", id="2"), "Half done.")
    result = await call_mcp(server, "call_tool", agent, {"input": "Go"})
    assert get_texts(result) == ["Half done."] * has_output + ["The agent halted before it finished: max_iterations."]
    assert (result.structured_content["halted"], result.is_error) == ("max_iterations", not has_output)


async def test_unknown_outcome_is_reported_by_each_protocol(server, provider, client):
    warning = "A call of send may or may not have taken effect."
    provider.script(lambda body: "Sent." if body["messages"][-1]["role"] == "tool" else call("send"))
    assert client.runs.wait(None, "sender", input={"input": "Go"})["doubtful"] == ["send"]

    result = await call_mcp(server, "call_tool", "sender", {"input": "Go"})
    assert (get_texts(result), result.structured_content["doubtful"]) == (["Sent.", warning], ["send"])

    [assistant] = client.assistants.search(graph_id="sender")
    response = await send_a2a_message(f"{server.url}/a2a/{assistant['assistant_id']}", create_user_message("Go"))
    assert get_message_text(response.task.status.message) == warning


async def test_mcp_result_of_another_graph_is_its_state(server):
    assert get_texts(await call_mcp(server, "call_tool", "counter", {"count": 1})) == ['{"count":2}']


async def test_mcp_failure_says_why(server, provider, monkeypatch):
    monkeypatch.setattr(provider, "api_key", "another")
    for agent, cause in ("desk", "401"), ("keyed", "player"):
        result = await call_mcp(server, "call_tool", agent, {"input": "Hi"})
        assert result.is_error and cause in get_texts(result)[0]


async def test_mcp_approval_needs_a_client_with_elicitation(server):
    async def approve(context, params):
        assert "bank_post needs approval" in params.message and "elicited" in str(params.requested_schema)
        return types.ElicitResult(action="accept", content={"decision": "approve"})

    await call_mcp(server, "call_tool", "desk", {"input": "post elicited"})
    assert "needs approval" in server.sample.get_last_prompt()[-1]
    assert "elicited" not in server.sample.get_posted_notes()

    result = await call_mcp(server, "call_tool", "desk", {"input": "post elicited"}, elicitation_callback=approve)
    assert (get_texts(result), server.sample.get_posted_notes().count("elicited")) == (["That is all done."], 1)


@pytest.fixture
def a2a_url(server, client):
    return f"{server.url}/a2a/{client.assistants.search(graph_id='desk')[0]['assistant_id']}"


async def send_a2a_message(url, message, *, streaming=False):
    """Return the last response."""
    async with httpx.AsyncClient(headers=BEARER, timeout=60) as http:
        client = await create_client(url, ClientConfig(httpx_client=http, streaming=streaming))
        return [response async for response in client.send_message(SendMessageRequest(message=message))][-1]


def create_user_message(text):
    return new_text_message(text, role=Role.ROLE_USER)


async def test_a2a_card_has_the_agents_description_and_needs_the_token(a2a_url):
    async with httpx.AsyncClient(headers=BEARER) as http:
        card = await A2ACardResolver(http, a2a_url).get_agent_card()
    assert (card.name, card.description, card.skills[0].description) == ("desk", DESCRIPTION, DESCRIPTION)
    assert httpx.get(f"{a2a_url}/.well-known/agent-card.json").status_code == 401


async def test_a2a_file_part_reaches_the_model(server, client, provider):
    provider.script("Seen.")
    message = create_user_message("Look")
    message.parts.append(Part(raw=create_png(), media_type="image/png", filename="photo.png"))
    await send_a2a_message(
        f"{server.url}/a2a/{client.assistants.search(graph_id='vision')[0]['assistant_id']}", message
    )
    text, image = provider.requests[-1]["messages"][-1]["content"]
    assert "photo.png" in text["text"] and image["image_url"]["url"].endswith(b64encode(create_png()).decode())


def test_chat_ui_image_is_still_sent_on_the_threads_next_run(client, provider):
    provider.script("Seen.", "Seen again.")
    data, thread_id = b64encode(create_png()).decode(), client.threads.create()["thread_id"]
    for content in [{"type": "image", "mimeType": "image/png", "data": data, "metadata": {"name": "a.png"}}], "Again":
        state = client.runs.wait(thread_id, "vision", input={"messages": [{"type": "human", "content": content}]})
        assert data in json.dumps(provider.requests[-1]) and data not in json.dumps(state)


async def test_a2a_task_holds_the_output(a2a_url):
    task = (await send_a2a_message(a2a_url, create_user_message("Hi"))).task
    assert (task.status.state, get_artifact_text(task.artifacts[0])) == (TaskState.TASK_STATE_COMPLETED, "You said: Hi")


@pytest.mark.parametrize("streaming", [False, True])
async def test_a2a_failure_says_why(a2a_url, provider, monkeypatch, streaming):
    monkeypatch.setattr(provider, "api_key", "another")
    response = await send_a2a_message(a2a_url, create_user_message("Hi"), streaming=streaming)
    status = (response.status_update if streaming else response.task).status
    assert status.state == TaskState.TASK_STATE_FAILED and "401" in get_message_text(status.message)


async def test_a2a_approval_is_decided_in_a_data_part(server, a2a_url):
    task = (await send_a2a_message(a2a_url, create_user_message("post delegated"))).task
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert "delegated" not in server.sample.get_posted_notes()

    decision = {"resume": {"decisions": [{"type": "approve"}]}}
    message = new_data_message(decision, role=Role.ROLE_USER, context_id=task.context_id, task_id=task.id)
    task = (await send_a2a_message(a2a_url, message)).task
    assert task.status.state == TaskState.TASK_STATE_COMPLETED
    assert server.sample.get_posted_notes().count("delegated") == 1


def test_each_cron_run_makes_its_own_write(server, client):
    task = {"input": "post scheduled", "variables": {"player": "cron"}}
    cron = client.crons.create("unattended", schedule="* * * * * *", input=task)
    try:
        wait_until(lambda: server.sample.get_posted_notes().count("scheduled") >= 2, 60)
    finally:
        client.crons.delete(cron["cron_id"])
    assert client.crons.search() == []
