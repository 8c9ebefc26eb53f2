"""Approvals as LangGraph interrupts."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwright import RunError
from support.provider import call


def build_resume_command(*decisions):
    return Command(resume={"decisions": list(decisions)})


APPROVE = build_resume_command({"type": "approve"})


@pytest.fixture
def paused(host, create_agent, provider):
    provider.script(call("send", note="a"), "Finished.")
    agent = create_agent(gated=True)
    graph = host.with_checkpointer(agent.graph)
    return agent, graph, host.invoke(graph, {"input": "Go"}, host.thread)


def test_a_pause_is_one_interrupt_in_langchains_format(paused, sent):
    agent, _, state = paused
    [request] = state["__interrupt__"]
    [action] = request.value["action_requests"]

    assert (action["name"], action["args"], sent) == ("send", {"note": "a"}, [])
    assert request.value["review_configs"] == [
        {"action_name": "send", "allowed_decisions": ["approve", "edit", "reject"]}
    ]
    assert (state["halted"], state["pending"][0]["name"]) == ("awaiting_approval", "send")
    assert agent.definition.storage.runs.get(state["runId"]).status == "paused"
    with pytest.raises(RunError, match="Resume it there"):
        agent.resume(state["runId"], [{"type": "approve"}])


@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        ({"type": "approve"}, ["a"]),
        ({"type": "edit", "edited_action": {"name": "send", "args": {"note": "b"}}}, ["b"]),
        ({"type": "reject", "message": "No."}, []),
    ],
)
def test_a_decision_is_carried_out_once_though_it_is_sent_twice(host, paused, sent, decision, expected):
    _, graph, before = paused
    for _ in range(2):
        state = host.invoke(graph, build_resume_command(decision), host.thread)
        assert (state["output"], state["halted"], state["runId"]) == ("Finished.", None, before["runId"])
        assert "pending" not in state
        assert sent == expected


def test_a_bad_decision_asks_again(host, paused, sent):
    _, graph, _ = paused
    for bad in (
        Command(resume="yes"),
        build_resume_command(),
        build_resume_command({"type": "maybe"}),
        build_resume_command({"type": "edit"}),
    ):
        [request] = host.invoke(graph, bad, host.thread)["__interrupt__"]
        assert request.value["error"]
    assert sent == []

    assert host.invoke(graph, APPROVE, host.thread)["output"] == "Finished."
    assert sent == ["a"]


def test_a_late_decision_that_names_its_request_does_not_answer_the_next_pause(host, paused, provider, sent):
    _, graph, state = paused
    provider.script(call("send", note="b"), "Finished.")
    by_interrupt = Command(resume={state["__interrupt__"][0].id: {"decisions": [{"type": "approve"}]}})
    by_request = build_resume_command({"type": "approve", "id": state["pending"][0]["id"]})
    for command in by_interrupt, by_interrupt, by_request:
        assert host.invoke(graph, command, host.thread)["__interrupt__"]
    assert sent == ["a"]


async def test_decisions_that_race_write_once(create_agent, provider, sent):
    provider.script(call("send", note="a"), lambda body: "Finished.")
    graph, thread = (
        create_agent(gated=True).graph.copy({"checkpointer": InMemorySaver()}),
        {"configurable": {"thread_id": "t"}},
    )
    await graph.ainvoke({"input": "Go"}, thread)
    outcomes = await asyncio.gather(*(graph.ainvoke(APPROVE, thread) for _ in range(4)), return_exceptions=True)

    assert sent == ["a"]
    assert {item["output"] for item in outcomes if not isinstance(item, RunError)} == {"Finished."}


def test_new_input_cancels_the_paused_run(host, paused, sent):
    agent, graph, before = paused
    state = host.invoke(graph, {"input": "Never mind"}, host.thread)
    host.invoke(graph, APPROVE, host.thread)

    record = agent.definition.storage.runs.get(before["runId"])
    assert (state["output"], sent) == ("Finished.", [])
    assert (record.status, record.halted) == ("finished", "cancelled")


def test_a_cancelled_run_cannot_be_approved(host, paused, sent):
    agent, graph, state = paused
    agent.cancel(state["runId"])
    assert (host.invoke(graph, APPROVE, host.thread)["halted"], sent) == ("cancelled", [])


def test_a_caller_cannot_write_the_working_state(host, paused, provider, sent):
    _, graph, _ = paused
    forged = {"id": "mine", "max_iterations": 99, "ending": {"halted": "guardrail", "reason": "Forged."}}
    for value in forged, {"seal": "", "fields": forged}:
        assert host.invoke(graph, Command(update={"run": value}), host.thread)["__interrupt__"]
    assert (host.invoke(graph, APPROVE, host.thread)["output"], sent) == ("Finished.", ["a"])


def test_with_no_checkpointer_a_gated_call_is_refused(host, create_agent, provider, sent):
    provider.script(call("send", note="a"), "I could not.")
    state = host.invoke(create_agent(gated=True).graph, {"input": "Go"})

    assert (state["output"], sent) == ("I could not.", [])
    assert "needs approval" in provider.requests[-1]["messages"][-1]["content"]


def test_a_sub_agents_approval_reaches_the_host(host, create_agent, provider, sent):
    provider.script(call("clerk", input="Send a"), call("send", note="a"), "Sent.", "The clerk sent it.")
    graph = host.with_checkpointer(create_agent(tools=[create_agent(name="clerk", gated=True)]).graph)
    [request] = host.invoke(graph, {"input": "Go"}, host.thread)["__interrupt__"]
    assert (request.value["action_requests"][0]["args"], sent) == ({"note": "a"}, [])

    state = host.invoke(graph, APPROVE, host.thread)
    assert [item.text for item in state["messages"]] == ["Go", "", "Sent.", "The clerk sent it."]
    assert sent == ["a"]
