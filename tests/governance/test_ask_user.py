"""`ask_user: true`."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwright import Agent, ConfigError, RunError, tool
from loopwright.testing import ScriptedModel, call
from support.decisions import decide_all

QUESTION = call("ask_user", question="Which size?")
THREAD = {"configurable": {"thread_id": "thread"}}


def create_agent(calls=QUESTION, **settings):
    model = ScriptedModel([lambda messages: " ".join(m.text for m in messages if m.type == "tool") or calls])
    return Agent(**{"name": "clerk", "instructions": "Help.", "ask_user": True, "model": model} | settings)


def test_another_agent_instance_answers_the_question(storage_url):
    paused = create_agent(storage=storage_url).run("Go")
    [request] = paused.pending
    assert (paused.halted, request["name"], request["args"]) == ("awaiting_input", "ask_user", QUESTION["args"])

    agent = create_agent(storage=storage_url)
    with pytest.raises(RunError, match="respond, reject"):
        agent.resume(paused.run_id, [{"type": "approve"}])
    with pytest.raises(RunError, match='needs "message"'):
        agent.resume(paused.run_id, [{"type": "respond"}])
    assert agent.resume(paused.run_id, [{"type": "respond", "message": "XL"}]).output == "XL"


def test_declined_question_gives_the_model_the_reason():
    agent = create_agent()
    result = agent.resume(agent.run("Go").run_id, [{"type": "reject", "message": "Any will do."}])
    assert (result.calls[0].status, "Any will do." in result.output) == ("rejected", True)


def test_parallel_questions_share_one_interrupt_in_langchain_format():
    graph = create_agent([QUESTION, call("ask_user", question="Color?")]).graph.copy({"checkpointer": InMemorySaver()})
    state = graph.invoke({"input": "Go"}, THREAD)
    [interrupt] = state["__interrupt__"]
    assert state["halted"] == "awaiting_input"
    assert interrupt.value["action_requests"][1] == {
        "name": "ask_user",
        "args": {"question": "Color?", "answer": ""},
        "description": "Color?",
    }
    assert interrupt.value["review_configs"][1] == {
        "action_name": "ask_user",
        "allowed_decisions": ["respond", "edit", "reject"],
    }

    decisions = [{"type": "respond", "message": answer} for answer in ("XL", "red")]
    assert graph.invoke(Command(resume={"decisions": decisions}), THREAD)["output"] == "XL red"


@pytest.mark.parametrize("is_delegated", [False, True])
def test_edit_of_the_answer_argument_answers_as_in_agent_chat_ui(is_delegated):
    agent = create_agent(guardrails={"input": ["pii"]})
    if is_delegated:
        agent = create_agent(call("clerk", input="Go"), name="boss", ask_user=False, tools=[agent])
    graph = agent.graph.copy({"checkpointer": InMemorySaver()})
    [action] = graph.invoke({"input": "Go"}, THREAD)["__interrupt__"][0].value["action_requests"]

    def submit_edit(**arguments):
        edit = {"name": action["name"], "args": action["args"] | arguments}
        return graph.invoke(Command(resume={"decisions": [{"type": "edit", "edited_action": edit}]}), THREAD)

    assert 'needs text in "answer"' in submit_edit()["__interrupt__"][0].value["error"]
    assert 'only "answer"' in submit_edit(question="XL", answer="M")["__interrupt__"][0].value["error"]
    output = submit_edit(answer="XL, for ann@example.com")["output"]
    assert (output.startswith("XL, for "), "ann@example.com" in output) == (True, False)


def test_plain_text_answers_a_single_question():
    graph = create_agent().graph.copy({"checkpointer": InMemorySaver()})
    graph.invoke({"input": "Go"}, THREAD)
    assert graph.invoke(Command(resume="XL"), THREAD)["output"] == "XL"


def test_subagent_asks_through_a_parent_that_denies_by_default():
    policy = {"default": "deny", "rules": [{"tool": "clerk", "action": "allow"}]}
    parent = create_agent(call("clerk", input="Go"), name="boss", ask_user=False, tools=[create_agent()], policy=policy)
    paused = parent.run("Go")
    assert paused.halted == "awaiting_input"
    assert parent.resume(paused.run_id, decide_all(paused, "respond", message="XL")).output == "XL"


def test_write_in_the_same_reply_waits_for_the_answer():
    orders = []

    @tool(side_effect="write")
    def order(size: str) -> None:
        """Order a shirt."""
        orders.append(size)

    agent = create_agent([QUESTION, call("order", size="guess")], tools=[order])
    agent.resume(agent.run("Go").run_id, [{"type": "respond", "message": "XL"}])
    assert orders == []


def test_input_guardrails_apply_to_the_answer():
    agent = create_agent(guardrails={"input": ["pii"]})
    result = agent.resume(agent.run("Go").run_id, [{"type": "respond", "message": "Ask ann@example.com"}])
    assert result.output.startswith("Ask ")
    assert "ann@example.com" not in str([result, agent.timeline(result.run_id)])


def test_tool_is_offered_only_if_enabled_and_its_name_is_then_reserved():
    assert 'There is no tool "ask_user"' in create_agent(ask_user=False).run("Go").output
    with pytest.raises(ConfigError, match='named "ask_user"'):
        create_agent(tools=[tool(lambda: None, name="ask_user")])


def test_tool_is_offered_without_a_tool_search():
    model = ScriptedModel(["Done."])
    create_agent(model=model, tool_search=True).run("Go")
    assert [spec["name"] for spec in model.offered[0]] == ["tool_search", "ask_user"]
