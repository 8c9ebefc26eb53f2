"""One user's data never reaches another, through `Agent.run` or `agent.graph`."""

import datetime
import enum
import time
from decimal import Decimal
from typing import Any, TypedDict
from uuid import UUID

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import SecretBytes, SecretStr

from loopwright import Agent, ConfigError, RunError, tool
from loopwright.testing import ScriptedModel, call

CARD = "4111 1111 1111 1111"


class Tier(enum.Enum):
    GOLD = "gold"


class Flow(TypedDict, total=False):
    input: Any
    variables: dict
    output: Any


class FlowWithStatus(Flow, total=False):
    halted: Any


def list_inputs(messages):
    return " | ".join(message.text for message in messages if message.type == "human")


def create_agent(*replies, name="clerk", **settings):
    return Agent(**{"name": name, "instructions": "Help.", "model": ScriptedModel(replies or [list_inputs])} | settings)


def create_lookup(received, **restriction):
    def look_up(key: str) -> str:
        received.append(key)
        return "Found."

    return tool(look_up, side_effect="read", restrictions={"key": restriction})


def call_then_answer(**arguments):
    return lambda messages: "Done." if messages[-1].type == "tool" else call("look_up", **arguments)


def chain_agents(*agents, state=Flow, **options):
    builder = StateGraph(state).add_sequence([(f"step_{index}", agent.graph) for index, agent in enumerate(agents)])
    return builder.add_edge(START, "step_0").compile(**options)


def dump_requests(agent):
    return repr([agent.settings.model.requests, agent.settings.model.offered])


def test_memory_key_comes_from_the_unmasked_input(execute):
    agent = create_agent(memory_key="{{email}}", guardrails={"input": "pii"})
    emails = ["ann@example.com", "bob@example.com", "ann@example.com"]
    memories = [execute(agent, {"email": email})["memory"] for email in emails]
    assert memories == [{"key": email, "turns": turns} for email, turns in zip(emails, [0, 0, 1], strict=True)]
    assert "example.com" not in dump_requests(agent)


@pytest.mark.parametrize("restriction", [{"force": "{{email}}"}, {"allow": ["{{email}}", "other"]}])
@pytest.mark.parametrize("source", ["input", "variables"])
def test_restricted_value_is_real_for_the_tool_and_masked_for_the_model(execute, restriction, source):
    received, data = [], {"email": "ann@example.com"}
    lookup = create_lookup(received, **restriction)
    agent = create_agent(call_then_answer(key="[email]"), tools=[lookup], guardrails={"input": "pii"})
    execute(agent, data) if source == "input" else execute(agent, "Go", variables=data)
    assert (received, "example.com" in dump_requests(agent)) == (["ann@example.com"], False)


@pytest.mark.parametrize("source", ["input", "variables"])
def test_information_tool_gets_the_real_value_and_its_result_is_masked(execute, source):
    received, data = [], {"email": "ann@example.com"}

    def get_plan(email: str) -> str:
        received.append(email)
        return f"{email} has the gold plan."

    information = {"plan": {"tool": get_plan, "parameters": {"email": "{{email}}"}}}
    agent = create_agent(default_information_tools=information, guardrails={"input": "pii"})
    output = (execute(agent, data) if source == "input" else execute(agent, "Go", variables=data))["output"]
    assert received == ["ann@example.com"]
    assert "[email] has the gold plan." in output and "example.com" not in dump_requests(agent)


def test_restricted_value_is_still_real_after_a_pause():
    received, settings = [], {"guardrails": {"input": "pii"}, "policy": {"default": "require_approval"}}
    first, second = (
        create_agent(call_then_answer(), tools=[create_lookup(received, force="{{email}}")], **settings)
        for _ in range(2)
    )
    second.resume(first.run({"email": "ann@example.com"}).run_id, [{"type": "approve"}])
    assert received == ["ann@example.com"]


def test_variable_in_the_instructions_is_masked(execute):
    agent = create_agent(instructions="Charge {{order.card}}.", guardrails={"input": ["pii", {"max_length": 5}]})
    execute(agent, "Go", variables={"order": {"card": CARD}})
    assert agent.settings.model.requests[0][0].text == "Charge [card]."


def test_instructions_can_hold_literal_braces(execute):
    agent = create_agent(instructions=r"Write \{{first_name}} for {{name}}.")
    execute(agent, "Go", variables={"name": r"\{{name}}"})
    assert agent.settings.model.requests[0][0].text == r"Write {{first_name}} for \{{name}}."


@pytest.mark.parametrize("changes", [{"input": "Other"}, {"variables": {"key": "b"}}, {"user": "bob"}, {"user": None}])
@pytest.mark.parametrize("guardrails", [{}, {"input": "pii"}])
def test_run_id_is_refused_for_another_request(changes, guardrails):
    agent = create_agent(memory_key="{{key}}", guardrails=guardrails)
    request = {"input": "Secret", "variables": {"key": "a"}, "user": "ann", "run_id": "job"}
    assert agent.run(**request).output == agent.run(**request).output == "Secret"
    with pytest.raises(RunError, match=f"different {min(changes)}"):
        agent.run(**request | changes)


def test_run_id_is_refused_for_another_request_under_a_host():
    graph, config = create_agent().graph, {"metadata": {"run_id": "job"}}
    graph.invoke({"input": "Secret"}, config)
    with pytest.raises(RunError, match="different input"):
        graph.invoke({"input": "Other"}, config)


def test_run_id_is_refused_for_another_unnamed_agent():
    Agent(instructions="Help.", model=ScriptedModel(["Secret"])).run("Go", run_id="job")
    other = Agent(instructions="Audit.", tools=[create_lookup([], force="x")], model=ScriptedModel([]))
    with pytest.raises(RunError, match="different instructions"):
        other.run("Go", run_id="job")
    with pytest.raises(RunError, match="unnamed"):
        other.resume("job")


@pytest.mark.parametrize("forgery", [{"input": {"user": "bob"}}, {"variables": {"user": "bob"}}])
def test_nothing_replaces_the_user(forgery):
    assert create_agent(memory_key="{{user}}").run(user="alice", **forgery).memory["key"] == "alice"


def test_values_that_render_the_same_key_have_separate_memories(execute):
    agent = create_agent(memory_key="{{tenant}}-{{member}}", memory_window=1)
    first, second = {"tenant": "acme-eu", "member": "bob"}, {"tenant": "acme", "member": "eu-bob"}
    turns = ("A1", first), ("B1", second), ("B2", second), ("A2", first)
    outputs = [execute(agent, text, variables=variables)["output"] for text, variables in turns]
    assert outputs == ["A1", "B1", "B1 | B2", "A1 | A2"]


def test_turns_stored_under_a_key_go_to_the_first_values_that_use_it():
    create_agent(memory_key="acme-eu-bob").run("Stored")
    agent = create_agent(memory_key="{{tenant}}-{{member}}")
    assert agent.run("A", variables={"tenant": "acme-eu", "member": "bob"}).output == "Stored | A"
    assert agent.run("B", variables={"tenant": "acme", "member": "eu-bob"}).output == "B"


@pytest.mark.parametrize("value", [float("nan"), float("inf"), Decimal("NaN"), object(), [object()], len, b"\xff"])
def test_value_that_identifies_nobody_is_refused(execute, value):
    for settings in {"memory_key": "user-{{key}}"}, {"tools": [create_lookup([], force="{{key}}")]}:
        with pytest.raises(ConfigError, match="identifies nobody"):
            execute(create_agent(**settings), {"key": value})
        with pytest.raises(ConfigError, match="no JSON form"):
            execute(create_agent(**settings), "Go", variables={"key": value})


def test_text_that_resembles_such_a_value_is_a_key_and_a_user_object_is_not(execute):
    agent = create_agent(memory_key="{{key}}")
    assert execute(agent, {"key": "NaN", "unused": object()})["memory"]["key"] == "NaN"
    with pytest.raises(ConfigError, match="identifies nobody"):
        agent.run("Go", user=object())


@pytest.mark.parametrize(("template", "expected"), [("{{player_id}}", "42"), ("{{input.player_id}}", "99")])
def test_upstream_output_fills_a_restriction_only_when_asked_to(template, expected):
    received = []
    first = create_agent(call("final_output", player_id="99"), name="first", output_schema={"type": "object"})
    second = create_agent(call_then_answer(), tools=[create_lookup(received, force=template)])
    chain_agents(first, second).invoke({"input": {"player_id": "42"}})
    assert received == [expected]


def test_upstream_output_never_fills_a_memory_key():
    first = create_agent(call("final_output", player_id="99"), name="first", output_schema={"type": "object"})
    with pytest.raises(ConfigError, match="player_id"):
        chain_agents(first, create_agent(memory_key="{{player_id}}")).invoke({"input": "Go"})


@pytest.mark.parametrize(
    ("state", "pauses"), [(Flow, False), (FlowWithStatus, True), (MessagesState, False), (MessagesState, True)]
)
def test_halt_with_no_output_passes_down_a_chain_for_one_turn(state, pauses):
    first = create_agent(name="first", guardrails={"input": {"regex": "forbidden"}})
    second, third, thread = create_agent(name="second"), create_agent(), {"configurable": {"thread_id": "thread"}}
    breakpoints = ["step_1"] * pauses
    graph = chain_agents(first, second, third, state=state, checkpointer=InMemorySaver(), interrupt_before=breakpoints)
    for text, request_count in ("forbidden", 0), ("allowed", 1):
        graph.invoke({"messages": [text]} if state is MessagesState else {"input": text}, thread)
        graph.invoke(None, thread)
        assert [len(agent.settings.model.requests) for agent in (second, third)] == [request_count] * 2


@pytest.mark.parametrize(("text", "output"), [("forbidden", None), ("allowed", "allowed")])
def test_empty_output_in_the_parents_state_is_no_upstream_output(text, output):
    first, second = create_agent(name="first", guardrails={"input": {"regex": "forbidden"}}), create_agent()
    assert chain_agents(first, second).invoke({"input": text, "output": ""})["output"] == output


@pytest.mark.parametrize("key", [UUID(int=7), Tier.GOLD, datetime.date(2027, 1, 8), Decimal("1.50"), 42])
@pytest.mark.parametrize("template", ["{{key}}", "{{user}}"])
def test_forget_takes_the_value_that_the_run_took_and_reaches_subagents(key, template):
    helper = create_agent(name="helper", memory_key=template, storage="sqlite:///helper.db")
    agent = create_agent(memory_key=template, tools=[helper])
    for member in agent, helper:
        member.run("Secret", variables={"key": key}, user=key)

    assert (agent.forget(key), agent.forget(key)) == (True, False)
    assert [member.run("Go", variables={"key": key}, user=key).output for member in (agent, helper)] == ["Go", "Go"]


@pytest.mark.parametrize("changes", [{"input": "Other"}, {"variables": {"key": "b"}}])
@pytest.mark.parametrize("has_upstream", [False, True])
def test_run_id_is_refused_for_another_request_under_a_parent_graph(changes, has_upstream):
    drafts = iter("123")
    builder = StateGraph(Flow).add_node("draft", lambda _: {"output": next(drafts)} if has_upstream else {})
    builder.add_node("clerk", create_agent().graph).add_edge(START, "draft").add_edge("draft", "clerk")
    graph, config = builder.compile(), {"configurable": {"run_id": "job"}}
    request = {"input": "Secret", "variables": {"key": "a"}}
    assert [graph.invoke(request, config)["output"] for _ in range(2)] == (
        ["1", "2"] if has_upstream else ["Secret"] * 2
    )
    with pytest.raises(RunError, match=f"different {min(changes)}"):
        graph.invoke(request | changes, config)


@pytest.mark.parametrize("settings", [{"instructions": "Charge {{card}}."}, {"input_field": "{{card}}"}, {}])
def test_variable_is_masked_for_a_subagent(execute, settings):
    received = []
    tools = [create_lookup(received, force="{{card}}")]
    helper = create_agent(call_then_answer(), name="helper", tools=tools, **settings)
    agent = create_agent(call("helper", input="Go"), "Done.", tools=[helper], guardrails={"input": "pii"})
    execute(agent, "Go", variables={"card": CARD})
    assert (received, CARD in dump_requests(helper)) == ([CARD], False)


@pytest.mark.parametrize("value", [SecretStr("ann"), SecretBytes(b"ann"), (object(),)])
def test_value_whose_text_hides_its_identity_is_refused(execute, value):
    agent = create_agent(memory_key="{{user}}")
    with pytest.raises(ConfigError, match="has no JSON form"):
        execute(agent, "Go", variables={"user": value})
    with pytest.raises(ConfigError, match="identifies nobody"):
        execute(agent, {"user": value})
    with pytest.raises(ConfigError, match="identifies nobody"):
        agent.run("Go", user=value)


@pytest.mark.parametrize("nested", [{"first"}, {"second"}, {"first", "second"}])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_halt_passes_through_subgraphs_but_not_to_a_parallel_branch(nested, is_parallel):
    first, second = create_agent(name="first", guardrails={"input": {"regex": "forbidden"}}), create_agent()
    nodes = {"first": first.graph, "second": second.graph}
    for name in nested:
        steps = [("wait", lambda _: time.sleep(0.3 if is_parallel else 0)), ("agent", nodes[name])]
        nodes[name] = StateGraph(Flow).add_sequence(steps).add_edge(START, "wait").compile()
    builder = StateGraph(Flow)
    for name, graph in nodes.items():  # The updates are dropped, since parallel branches cannot both write `output`.
        builder.add_node(name, lambda state, graph=graph: graph.invoke(state) and None)
    builder.add_edge(START, "first").add_edge(START if is_parallel else "first", "second")
    builder.compile().invoke({"input": "forbidden"})
    assert len(second.settings.model.requests) == int(is_parallel)


def test_blank_condition_of_a_rule_is_refused(tmp_path):
    rule = "    - action: deny\n      when:\n        path:\n          # - /etc/passwd\n"
    (tmp_path / "agent.yaml").write_text(f"instructions: Help.\npolicy:\n  rules:\n{rule}")
    with pytest.raises(ConfigError, match=r"when\.path has no value"):
        Agent.from_file(tmp_path / "agent.yaml", model=ScriptedModel([]))
