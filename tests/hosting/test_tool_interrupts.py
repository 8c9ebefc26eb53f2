"""Tools that use LangGraph: `interrupt()`, a graph of their own, `InjectedState` and a handoff."""

import asyncio
from typing import Annotated

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, interrupt

from loopwright import Agent, RunError, tool
from loopwright.testing import ScriptedModel, call


def ask(question: str) -> str:
    """Ask a person."""
    return f"{question}={interrupt(question)}"


async def ask_later(question: str) -> str:
    """Ask a person, after the other calls have."""
    await asyncio.sleep(0.02)
    return f"{question}={interrupt(question)}"


def join_results(messages):
    return " ".join(message.text for message in messages if message.type == "tool")


def create_agent(calls, *tools, name="clerk", **settings):
    model = ScriptedModel([lambda messages: join_results(messages) or calls])
    return Agent(name=name, instructions="Help.", tools=list(tools), model=model, **settings)


def respond(message, **fields):
    return {"type": "respond", "message": message, **fields}


@pytest.mark.parametrize("side_effect", [None, "read", "write"])
def test_tool_gets_the_answer_under_a_host(host, side_effect):
    graph = host.with_checkpointer(create_agent(call("ask", question="size"), tool(ask, side_effect=side_effect)).graph)
    state = host.invoke(graph, {"input": "Go"}, host.thread)
    assert (state["halted"], [request.value for request in state["__interrupt__"]]) == ("awaiting_input", ["size"])

    state = host.invoke(graph, Command(resume="XL"), host.thread)
    assert (state["output"], state["toolCalls"]) == ("size=XL", 1)


@pytest.mark.parametrize("side_effect", [None, "read", "write"])
def test_tool_gets_the_answer_from_another_agent_instance(storage_url, side_effect):
    first, second = (
        create_agent(call("ask", question="size"), tool(ask, side_effect=side_effect), storage=storage_url)
        for _ in range(2)
    )
    paused = first.run("Go")
    [request] = paused.pending
    assert (paused.halted, request["description"]) == ("awaiting_input", "size")
    with pytest.raises(RunError, match="respond, reject"):
        second.resume(paused.run_id, [{"type": "approve"}])

    result = second.resume(paused.run_id, [respond("XL")])
    assert (result.output, result.doubtful) == ("size=XL", ())


def test_declined_question_rejects_the_call():
    agent = create_agent(call("ask", question="size"), ask)
    result = agent.resume(agent.run("Go").run_id, [{"type": "reject"}])
    assert [(finished.status, "declined" in finished.error) for finished in result.calls] == [("rejected", True)]


def test_question_fails_where_nothing_could_resume_the_run(host):
    agent = create_agent(call("ask", question="size"), ask, storage=None)
    assert "cannot wait" in agent.run("Go").output
    assert "cannot wait" in host.invoke(agent.graph, {"input": "Go"})["output"]


@pytest.mark.parametrize("batches", [[["size", "color"]], [["color"], ["size"]], [["size"], ["color"]]])
def test_parallel_tools_each_get_their_own_answer(host, batches):
    calls = [call("ask_later", question="size"), call("ask", question="color")]
    graph = host.with_checkpointer(create_agent(calls, ask, ask_later).graph)
    ids = {request.value: request.id for request in host.invoke(graph, {"input": "Go"}, host.thread)["__interrupt__"]}
    for questions in batches:
        state = host.invoke(graph, Command(resume={ids[name]: name.upper() for name in questions}), host.thread)
    assert sorted(state["output"].split()) == ["color=COLOR", "size=SIZE"]


def test_parallel_questions_are_pending_in_call_order_and_a_finished_call_is_not_repeated():
    executions = []

    def count() -> str:
        executions.append(1)
        return "counted"

    calls = [call("ask_later", question="size"), call("ask", question="color"), call("count")]
    agent = create_agent(calls, ask, ask_later, count)
    result = agent.resume(agent.run("Go").run_id, [respond("XL"), respond("red")])
    assert (sorted(result.output.split()), executions) == (["color=red", "counted", "size=XL"], [1])


def test_tool_asks_twice(host):
    def order() -> str:
        return f"{interrupt('size')} {interrupt({'choose': ['red', 'blue']})['color']}"

    graph = host.with_checkpointer(create_agent(call("order"), order).graph)
    host.invoke(graph, {"input": "Go"}, host.thread)
    [request] = host.invoke(graph, Command(resume="XL"), host.thread)["__interrupt__"]
    assert request.value == {"choose": ["red", "blue"]}
    assert host.invoke(graph, Command(resume={"color": "red"}), host.thread)["output"] == "XL red"


def test_question_of_a_subagent_reaches_the_caller(host):
    agent = create_agent(call("helper", input="Ask"), create_agent(call("ask", question="size"), ask, name="helper"))
    assert agent.resume(agent.run("Go").run_id, [respond("S")]).output == "size=S"

    graph = host.with_checkpointer(agent.graph)
    assert [request.value for request in host.invoke(graph, {"input": "Go"}, host.thread)["__interrupt__"]] == ["size"]
    assert host.invoke(graph, Command(resume="XL"), host.thread)["output"] == "size=XL"


def test_graph_inside_a_tool_resumes_without_repeating_its_finished_nodes():
    executions = []
    nodes = [("charge", lambda _: executions.append(1)), ("ask", lambda _: {"messages": [("ai", interrupt("size"))]})]
    inner = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "charge").compile()

    def order() -> str:
        return inner.invoke({"messages": []})["messages"][-1].text

    agent = create_agent(call("order"), order)
    assert (agent.resume(agent.run("Go").run_id, [respond("XL")]).output, executions) == ("XL", [1])


@langchain_tool
def transfer(state: Annotated[dict, InjectedState], call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Transfer to billing."""
    messages = [*state["messages"], ToolMessage("Transferred.", tool_call_id=call_id)]
    return Command(graph=Command.PARENT, goto="billing", update={"messages": messages})


@pytest.mark.parametrize(("shows_steps", "steps"), [(True, ["", "Noted.", "Transferred."]), (False, [])])
def test_langchain_tool_reads_the_state_and_hands_off(host, shows_steps, steps):
    note = tool(lambda: "Noted.", name="note")
    agent = create_agent([call("note"), call("transfer")], note, transfer, show_steps_to_user=shows_steps)
    parent = StateGraph(MessagesState).add_node("clerk", agent.graph, destinations=("billing",))
    parent.add_node("billing", lambda _: {"messages": [("ai", "Billing here.")]}).add_edge(START, "clerk")

    messages = host.invoke(host.with_checkpointer(parent.compile()), {"messages": [("user", "Hi")]}, host.thread)[
        "messages"
    ]
    assert [message.text for message in messages] == ["Hi", *steps, "Billing here."]
    assert [(record.status, record.halted) for record in agent.definition.storage.runs.find()] == [("finished", None)]


def test_handoff_with_no_parent_graph_is_an_error():
    assert "parent graph" in create_agent(call("transfer"), transfer).run("Hi").output
