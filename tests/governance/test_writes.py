"""No write is repeated, lost or misreported, and no good run is stopped, through `Agent.run` or `agent.graph`."""

import asyncio
import smtplib
import sqlite3
import subprocess
import xmlrpc.client
from urllib.error import HTTPError

import anyio
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from loopwright import Agent, RunError, ToolError, tool
from loopwright.testing import ScriptedModel, call
from support.decisions import decide_all

ON, OFF = call("set_light", state="on"), call("set_light", state="off")


def create_agent(*replies, **settings):
    return Agent(name="clerk", instructions="Help.", model=ScriptedModel([*replies, "Done."]), **settings)


def list_statuses(agent, result):
    return [event.status for event in agent.timeline(result["runId"], types="tool_finished")]


@pytest.fixture
def states():
    return []


@pytest.fixture
def set_light(states):
    @tool(side_effect="write")
    def set_light(state: str) -> str:
        states.append(state)
        return "Set."

    return set_light


@pytest.mark.parametrize(
    ("replies", "statuses", "expected"),
    [
        ([ON, ON], ["ok", "repeated"], ["on"]),
        ([ON, OFF, ON], ["ok", "ok", "not_run"], ["on", "off"]),
        ([ON, OFF, ON, ON, ON], ["ok", "ok", "not_run", "ok", "repeated"], ["on", "off", "on"]),
        ([ON, [OFF, ON], ON], ["ok", "ok", "not_run", "ok"], ["on", "off", "on"]),
        ([[ON, OFF, ON, ON]], ["ok", "ok", "not_run", "not_run"], ["on", "off"]),
    ],
)
def test_write_that_follows_another_is_handed_back_and_sent_if_repeated(
    execute, set_light, states, replies, statuses, expected
):
    agent = create_agent(*replies, tools=[set_light])
    assert (list_statuses(agent, execute(agent, "Go")), states) == (statuses, expected)


def test_idempotent_write_that_follows_another_is_sent_at_once(execute, set_light, states):
    execute(create_agent(ON, OFF, ON, tools=[tool(set_light, idempotent=True)]), "Go")
    assert states == ["on", "off", "on"]


@pytest.mark.parametrize(
    "first_call", [call("back_up", mode="raise"), call("back_up", mode="hang"), call("back_up"), call("bak_up")]
)
def test_later_writes_of_a_reply_do_not_follow_a_failure(execute, set_light, states, first_call):
    @tool(side_effect="write", timeout=0.05)
    async def back_up(mode: str) -> str:
        await asyncio.sleep(5 if mode == "hang" else 0)
        raise RuntimeError("The disk is full.")

    agent = create_agent([first_call, OFF], tools=[back_up, set_light])
    assert (list_statuses(agent, execute(agent, "Go"))[-1], states) == ("not_run", [])


@pytest.mark.parametrize("side_effects", [(None, "write"), ("write", None)])
def test_undeclared_tool_is_ordered_beside_a_declared_write(execute, side_effects):
    deleted = []

    def back_up() -> str:
        raise RuntimeError("The disk is full.")

    def delete() -> None:
        deleted.append("table")

    tools = [tool(function, side_effect=kind) for function, kind in zip((back_up, delete), side_effects, strict=True)]
    agent = create_agent([call("back_up"), call("delete")], tools=tools)
    assert (list_statuses(agent, execute(agent, "Go")), deleted) == (["failed", "not_run"], [])


def test_unknown_outcome_is_in_the_output(execute):
    def send() -> str:
        raise ToolError("The connection was reset.", may_have_run=True)

    assert execute(create_agent(call("send"), tools=[send]), "Go")["doubtful"] == ["send"]


def test_decision_with_no_id_answers_only_the_first_pause(set_light, states):
    agent = create_agent(ON, OFF, tools=[set_light], policy={"default": "require_approval"})
    paused = agent.resume(agent.run("Go").run_id, [{"type": "approve"}])
    with pytest.raises(RunError, match='"id"'):
        agent.resume(paused.run_id, [{"type": "approve"}])
    assert states == ["on"]
    assert (agent.resume(paused.run_id, decide_all(paused)).output, states) == ("Done.", ["on", "off"])


@pytest.mark.parametrize("edit", [{"args": {"stat": "off"}}, {"name": "set_lamp", "args": {"state": "off"}}])
def test_invalid_edit_leaves_the_request_open_under_a_host(set_light, states, edit):
    agent = create_agent(ON, tools=[set_light], policy={"default": "require_approval"})
    graph, thread = agent.graph.copy({"checkpointer": InMemorySaver()}), {"configurable": {"thread_id": "thread"}}
    graph.invoke({"input": "Go"}, thread)
    state = graph.invoke(Command(resume={"decisions": [{"type": "edit", "edited_action": edit}]}), thread)
    assert ("still open" in state["__interrupt__"][0].value["error"], states) == (True, [])

    graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert states == ["on"]


@pytest.mark.parametrize("interface", ["agent", "graph"])
async def test_stream_that_a_cancel_scope_abandons_is_cancelled_and_remembered(interface):
    @tool(side_effect="write")
    async def send() -> str:
        scope.cancel()
        await asyncio.sleep(30)

    agent = create_agent(call("send"), tools=[send], memory_key="ann")
    with anyio.CancelScope() as scope:
        async for _ in agent.astream("Go") if interface == "agent" else agent.graph.astream({"input": "Go"}):
            pass

    [record] = agent.definition.storage.runs.find()
    assert (record.status, record.halted, record.result["doubtful"]) == ("finished", "cancelled", ["send"])
    assert (await agent.arun("Again")).memory["turns"] == 1


@pytest.mark.parametrize(
    "error", [ToolError("404"), KeyError("path"), FileNotFoundError(), RuntimeError("No such file")]
)
@pytest.mark.parametrize("in_one_reply", [True, False])
def test_ordinary_refusals_do_not_withdraw_a_tool(execute, error, in_one_reply):
    @tool(side_effect="read")
    def read_file(path: str) -> str:
        if path != "right":
            raise error
        return "Content."

    misses = [call("read_file", path=path) for path in "abc"]
    agent = create_agent(*([misses] if in_one_reply else misses), call("read_file", path="right"), tools=[read_file])
    assert list_statuses(agent, execute(agent, "Go")) == ["failed"] * 3 + ["ok"]


@pytest.mark.parametrize(("values", "halted"), [("abcdef", None), ("aaaaaa", "loop_detected")])
def test_progress_resets_loop_detection(execute, set_light, values, halted):
    check = tool(lambda: "All tests pass.", name="check", side_effect="read")
    replies = [reply for value in values for reply in (call("set_light", state=value), call("check"))]
    assert execute(create_agent(*replies, tools=[set_light, check]), "Go")["halted"] == halted


def create_helper(*replies, **settings):
    return Agent(name="helper", instructions="Help.", model=ScriptedModel([*replies, "Done."]), **settings)


def create_failing_tool(error, side_effect):
    def send(path: str = "") -> str:
        if path != "right":
            raise error
        return "Sent."

    return tool(send, side_effect=side_effect)


def test_write_that_a_halted_subagent_undid_is_not_reported_as_done(execute, set_light, states):
    helper = create_helper(OFF, ON, tools=[set_light], max_iterations=1)
    agent = create_agent(ON, call("helper", input="Go"), ON, tools=[set_light, helper])
    assert (list_statuses(agent, execute(agent, "Go"))[-1], states) == ("not_run", ["on", "off"])


def test_later_writes_of_a_reply_do_not_follow_an_unknown_outcome_in_a_subagent(execute, set_light, states):
    helper = create_helper(call("send"), tools=[create_failing_tool(TimeoutError(), "write")])
    execute(create_agent([call("helper", input="Go"), OFF], tools=[helper, set_light]), "Go")
    assert states == []


@pytest.mark.parametrize(("gated", "expected"), [(["back_up"], []), (["back_up", "set_light"], ["off"])])
def test_write_follows_a_rejected_write_only_if_it_was_approved(set_light, states, gated, expected):
    tools = [tool(lambda: "Saved.", name="back_up", side_effect="write"), set_light]
    policy = {"rules": [{"tool": gated, "action": "require_approval"}]}
    agent = create_agent([call("back_up"), OFF], tools=tools, policy=policy)
    agent.resume(agent.run("Go").run_id, [{"type": "reject"}, {"type": "approve"}][: len(gated)])
    assert states == expected


@pytest.mark.parametrize(
    "error",
    [
        subprocess.TimeoutExpired("git push", 5),
        smtplib.SMTPServerDisconnected("Connection unexpectedly closed"),
        xmlrpc.client.ProtocolError("/rpc", 504, "Gateway Timeout", {}),
    ],
)
def test_interrupted_write_of_a_standard_library_client_has_an_unknown_outcome(execute, error):
    agent = create_agent(call("send"), tools=[create_failing_tool(error, "write")])
    assert execute(agent, "Go")["doubtful"] == ["send"]


class UnknownCustomerError(Exception):
    pass


@pytest.mark.parametrize(
    "error",
    [
        HTTPError("/orders", 422, "Unprocessable", {}, None),
        PermissionError("/root"),
        UnknownCustomerError("7"),
        sqlite3.OperationalError("syntax error"),
        subprocess.CalledProcessError(1, "grep"),
    ],
)
def test_errors_of_libraries_and_applications_do_not_withdraw_a_tool(execute, error):
    misses = [call("send", path=path) for path in "abc"]
    agent = create_agent(misses, call("send", path="right"), tools=[create_failing_tool(error, "read")])
    assert list_statuses(agent, execute(agent, "Go"))[-1] == "ok"


async def test_run_is_cancelled_when_a_parent_graph_with_no_checkpointer_is_abandoned():
    @tool(side_effect="write")
    async def send() -> str:
        scope.cancel()
        await asyncio.sleep(30)

    agent = create_agent(call("send"), tools=[send], memory_key="ann")
    parent = StateGraph(MessagesState).add_node("clerk", agent.graph).add_edge(START, "clerk").compile()
    with anyio.CancelScope() as scope:
        async for _ in parent.astream({"messages": ["Go"]}):
            pass

    async with asyncio.timeout(5):  # The parent does not wait for its cancelled task.
        while (record := agent.definition.storage.runs.find()[0]).status != "finished":
            await asyncio.sleep(0.02)
    assert (record.halted, record.result["doubtful"]) == ("cancelled", ["send"])
    assert (await agent.arun("Again")).memory["turns"] == 1
