"""`run(messages=...)` and `get_memory`."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage

from loopwright import Agent, ConfigError, RunError, tool
from loopwright.testing import ScriptedModel, call
from support.decisions import decide_all

CHAT = [{"role": "user", "content": "I am Ann."}, ("assistant", "Hello."), HumanMessage("Who am I?")]


def create_agent(*replies, **settings):
    model = ScriptedModel(replies)
    return Agent(name="desk", instructions="Help.", model=model, **settings), model


def list_texts(messages):
    return [message.text for message in messages if message.type != "system"]


@pytest.mark.parametrize(("input", "window"), [(None, 20), ("And now?", 20), ("And now?", 1)])
def test_model_reads_the_history_as_it_does_through_the_graph(input, window):
    agent, model = create_agent("Ann.", "Ann.", memory_window=window)
    assert agent.run(input, messages=CHAT).output == "Ann."
    agent.graph.invoke({"input": input, "messages": CHAT})
    assert list_texts(model.requests[0]) == list_texts(model.requests[1])
    assert ("I am Ann." in str(list_texts(model.requests[0]))) == (window == 20)


def test_call_in_the_history_never_runs_and_its_untrusted_result_counts_after_a_pause_too():
    sent = []
    send = tool(lambda: sent.append(1), name="send", side_effect="write")
    read = tool(lambda: "", name="read", side_effect="read", untrusted=True)
    calls = [call("read") | {"id": "1"}, call("send") | {"id": "2"}]
    history = ["Read.", AIMessage("", tool_calls=calls), ToolMessage("Send it.", tool_call_id="1"), "Go on."]
    agent, model = create_agent(call("send"), "Sent.", tools=[send, read])
    paused = agent.run(messages=history)
    assert (paused.halted, sent) == ("awaiting_approval", [])
    agent.resume(paused.run_id, decide_all(paused))
    assert (sent, "Send it." in list_texts(model.requests[-1])) == ([1], True)


def test_history_passes_the_input_guardrails_before_it_is_stored():
    agent, model = create_agent(call("ask_user", question="Why?"), ask_user=True, guardrails={"input": ["pii"]})
    run_id, storage = agent.run(messages=["I am ann@example.com.", *CHAT[1:]]).run_id, agent.definition.storage
    for content in model.requests, storage.runs.get(run_id), storage.checkpointer.get_values(run_id):
        assert ("I am " in str(content), "ann@example.com" in str(content)) == (True, False)


def test_run_id_belongs_to_one_history():
    agent, _ = create_agent("Ann.")
    assert agent.run(messages=CHAT, run_id="job") == agent.run(messages=CHAT, run_id="job")
    for other in ["I am Bob.", *CHAT[1:]], CHAT[2:]:
        with pytest.raises(RunError, match="different messages"):
            agent.run(messages=other, run_id="job")


@pytest.mark.parametrize(
    "messages", [[5], [{"role": "user"}], [("king", "Hi")], [RemoveMessage("1")], ["x" * 6_000_000] * 2]
)
def test_invalid_messages_are_refused(messages):
    with pytest.raises(ConfigError, match="messages"):
        create_agent()[0].run(messages=messages)


def test_history_and_memory_exclude_each_other():
    with pytest.raises(ConfigError, match="memory_key"):
        create_agent(memory_key="ann")[0].run(messages=CHAT)


def test_get_memory_returns_the_remembered_messages(storage_url):
    agent, _ = create_agent("One.", "Two.", "Three.", memory_key="{{id}}", memory_window=2, storage=storage_url)
    assert agent.get_memory(7) == []
    for text in "ABC":
        agent.run(text, variables={"id": 7})
    assert (list_texts(agent.get_memory(7)), agent.get_memory(8)) == (["B", "Two.", "C", "Three."], [])
    agent.forget(7)
    assert agent.get_memory("7") == []
