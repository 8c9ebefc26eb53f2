"""Arguments written as strings, numbers with many digits, and the errors that help a model to correct a call."""

import copy
import json
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from loopwright import Agent, tool
from loopwright.testing import call
from loopwright.utils.json_values import from_json, to_json
from support.replies import raw_call
from support.scripted import create_scripted_agent, get_last_message

AMOUNT = "9876543210.987654321"
APPROVE_ALL = {"default": "require_approval"}


class Line(BaseModel):
    count: int
    code: str = ""


@dataclass
class Payment:
    amount: Decimal
    rate: float


class Color(Enum):
    RED, GREEN, BLUE, BLACK = "red", "green", "blue", "black"


def build_echo_tool(annotation, received):
    def echo(value):
        received.append(value)
        return "ok"

    echo.__annotations__["value"] = annotation
    return echo


def create_agent(provider, *replies, **settings):
    """An agent whose model is on the wire, since a ScriptedModel's arguments are already parsed."""
    provider.script(*replies)
    return Agent(instructions="Help.", **provider.settings, **settings)


@pytest.fixture(params=["run", "graph"])
def execute(request):
    return lambda agent: agent.run("go") if request.param == "run" else agent.graph.invoke({"input": "go"})


@pytest.mark.parametrize(
    ("annotation", "written", "expected"),
    [
        (int, "731", 731),
        (float, " -1.5 ", -1.5),
        (bool, "false", False),
        (bool, "True", True),
        (list[int], "[4, 5]", [4, 5]),
        (list[int], ["4", 5], [4, 5]),
        (int | None, "null", None),
        (tuple[str, int], ["1", "2"], ("1", 2)),
        (dict[str, bool], {"a": "true"}, {"a": True}),
        (Line, '{"count": "2", "code": "3"}', Line(count=2, code="3")),
        (Line | None, {"count": "2", "code": None}, Line(count=2)),
        (Literal[1, 2], "2", 2),
        (int | Literal["auto"], "5", 5),
        (int | str, "731", "731"),
        (list[int] | list[str], ["4"], ["4"]),
        (Any, "731", "731"),
        (str | None, "null", "null"),
        (Literal["1", 1], "1", "1"),
    ],
)
def test_string_is_converted_only_where_the_schema_leaves_one_reading(execute, annotation, written, expected):
    received = []
    execute(create_scripted_agent(call("echo", value=written), "done", tools=[build_echo_tool(annotation, received)]))
    assert repr(received) == repr([expected])


@pytest.mark.parametrize(
    ("annotation", "written"),
    [(int, "1.5"), (int, "007"), (int, "true"), (bool, "1"), (float, "NaN"), (list[int], "[4,"), (list, "[" * 10**5)],
    ids=range(7),
)
def test_string_with_no_valid_reading_is_refused(annotation, written):
    received = []
    agent = create_scripted_agent(call("echo", value=written), "done", tools=[build_echo_tool(annotation, received)])
    agent.run("go")
    assert not received and "Invalid arguments" in get_last_message(agent)


def test_policy_and_restrictions_see_the_converted_value():
    received = []
    echo = tool(build_echo_tool(int, received), restrictions={"value": {"allow": [5, 5000]}})
    policy = {"stop": False, "rules": [{"action": "deny", "when": {"value": {"minimum": 100}}}]}
    agent = create_scripted_agent(
        *(call("echo", value=text) for text in ("5000", "6", "5")), "done", tools=[echo], policy=policy
    )
    assert [result.status for result in agent.run("go").tool_results()] == ["denied", "failed", "ok"]
    assert received == [5]


def test_approvers_edit_is_converted():
    received = []
    agent = create_scripted_agent(
        call("echo", value=[1]), "done", tools=[build_echo_tool(list[int], received)], policy=APPROVE_ALL
    )
    edit = {"type": "edit", "edited_action": {"name": "echo", "args": {"value": "[4, 5]"}}}
    agent.resume(agent.run("go").run_id, [edit])
    assert received == [[4, 5]]


def test_final_output_is_converted():
    assert create_scripted_agent(call("final_output", count="3"), output_schema=Line).run().output == Line(count=3)
    assert create_scripted_agent(call("final_output", output="[4, 5]"), output_schema=list[int]).run().output == [4, 5]


@pytest.mark.parametrize(
    "annotation", [Color, Color | None, list[Color], Literal["red", "green", "blue", "black"] | None]
)
def test_enum_error_lists_every_value(annotation):
    written = ["pink"] if annotation == list[Color] else "pink"
    agent = create_scripted_agent(call("echo", value=written), "done", tools=[build_echo_tool(annotation, [])])
    agent.run("go")
    assert '"red", "green", "blue", "black"' in get_last_message(agent)


def test_error_for_a_huge_enum_is_bounded():
    agent = create_scripted_agent(
        call("echo", value=-1), "done", tools=[build_echo_tool(Literal[tuple(range(5000))], [])]
    )
    agent.run("go")
    assert "(5000 in all)" in get_last_message(agent) and len(get_last_message(agent)) < 2200


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(-(10**40), 10**40), st.integers(-60, 20), st.sampled_from("ef"))
def test_json_round_trip_keeps_every_digit(digits, exponent, notation):
    number = Decimal(f"{digits}e{exponent}")
    for template in ("[%s]", "[%s, null]"):
        value = copy.deepcopy(from_json(template % format(number, notation)))
        assert json.loads(to_json(value), parse_float=Decimal)[0] == number


@pytest.mark.parametrize("text", ["0.1", "0.30000000000000004", "1.500000000000000000000", "1e-7"])
def test_number_that_a_float_holds_is_a_plain_float(text):
    assert type(from_json(text)) is float


@pytest.mark.parametrize(
    ("annotation", "written", "expected"),
    [
        (Decimal, AMOUNT, Decimal(AMOUNT)),
        (Decimal | None, AMOUNT, Decimal(AMOUNT)),
        (list[Payment], f'[{{"amount": {AMOUNT}, "rate": {AMOUNT}}}]', [Payment(Decimal(AMOUNT), float(AMOUNT))]),
        (float | str, AMOUNT, float(AMOUNT)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda function: function, langchain_tool(description="Echo.")])
def test_decimal_parameter_gets_every_digit(provider, execute, wrap, annotation, written, expected):
    received = []
    echo = wrap(build_echo_tool(annotation, received))
    execute(create_agent(provider, raw_call("echo", f'{{"value": {written}}}'), "done", tools=[echo]))
    assert received == [expected]


def test_writes_that_differ_in_the_last_digit_are_not_duplicates(provider):
    received = []
    amounts = [AMOUNT, AMOUNT + "0", AMOUNT[:-1] + "2"]
    replies = [raw_call("echo", f'{{"value": {text}}}') for text in amounts]
    create_agent(provider, *replies, "done", tools=[tool(build_echo_tool(Decimal, received), side_effect="write")]).run(
        "go"
    )
    assert received == [Decimal(amounts[0]), Decimal(amounts[2])]


def test_digits_survive_a_policy_a_pause_and_a_restart(provider):
    received, events = [], []
    policy = {"rules": [{"action": "require_approval", "when": {"value": {"minimum": 100}}}]}
    options = {"tools": [build_echo_tool(Decimal, received)], "policy": policy, "guardrails": {"arguments": "pii"}}
    with create_agent(provider, raw_call("echo", f'{{"value": {AMOUNT}}}'), **options) as agent:
        paused = agent.run("go")
    assert str(paused.pending[0]["args"]["value"]) == AMOUNT
    with create_agent(provider, "done", **options) as agent:
        result = agent.resume(paused.run_id, [{"type": "approve"}], on_event=events.append)
    assert received == [Decimal(AMOUNT)]
    assert str(result.tool_results()[0].arguments["value"]) == AMOUNT
    assert AMOUNT in str([event for event in events if event.type == "tool_started"])


def test_digits_survive_a_pause_on_a_stock_checkpointer(provider):
    received = []
    reply = raw_call("echo", f'{{"value": {AMOUNT}}}')
    agent = create_agent(provider, reply, "done", tools=[build_echo_tool(Decimal, received)], policy=APPROVE_ALL)
    parent = StateGraph(MessagesState).add_node("agent", agent.graph).set_entry_point("agent")
    graph, config = parent.compile(checkpointer=InMemorySaver()), {"configurable": {"thread_id": "1"}}
    [interrupt] = graph.invoke({"messages": ["go"]}, config)["__interrupt__"]
    assert interrupt.value["action_requests"][0]["args"] == {"value": AMOUNT}
    graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    assert received == [Decimal(AMOUNT)]


def test_output_keeps_every_digit(provider):
    reply = raw_call("final_output", f'{{"amount": {AMOUNT}, "rate": 0.5}}')
    assert create_agent(provider, reply, output_schema=Payment).run().output == Payment(Decimal(AMOUNT), 0.5)


def test_schema_may_hold_a_long_number(provider):
    schema = from_json(f'{{"type": "number", "maximum": {AMOUNT}}}')
    replies = [raw_call("final_output", f'{{"output": {text}}}') for text in (AMOUNT + "1", AMOUNT)]
    assert str(create_agent(provider, *replies, output_schema=schema).run().output) == AMOUNT


def test_long_number_in_variables_and_in_an_edit_is_stored(provider):
    received = []
    tools = [build_echo_tool(Decimal, received)]
    agent = create_agent(provider, raw_call("echo", '{"value": 1}'), "done", tools=tools, policy=APPROVE_ALL)
    arguments = from_json(f'{{"value": {AMOUNT}}}')
    paused = agent.run("go", variables=arguments)
    agent.resume(paused.run_id, [{"type": "edit", "edited_action": {"name": "echo", "args": arguments}}])
    assert received == [Decimal(AMOUNT)]


def test_guardrail_sees_the_converted_arguments():
    received = []
    tools = [build_echo_tool(list[str], received)]
    reply = call("echo", value=r'["ann\u0040example.com"]')
    create_scripted_agent(reply, "done", tools=tools, guardrails={"arguments": "pii"}).run("go")
    assert received == [["[email]"]]


@pytest.mark.parametrize(
    ("condition", "amount", "is_allowed"),
    [
        ({"maximum": 100}, "100.00000000000000000001", False),
        ({"maximum": 100.0}, f"100.{'0' * 400}1", False),
        ({"maximum": 100}, "99.99999999999999999999", True),
        ({"minimum": -5}, "-5.00000000000000000001", False),
        ({"exclusiveMinimum": 100}, "100.00000000000000000001", True),
        ({"exclusiveMaximum": 100}, "99.99999999999999999999", True),
        ({"not": {"maximum": 100}}, "100.00000000000000000001", True),
        ({"maximum": 2**53}, f"{2**53}.5", False),
        ({"maximum": 2**53 + 1, "minimum": 2**53 + 1}, f"{2**53 + 1}.0", True),
        ({"maximum": 1e30}, f"{10**30}.5", False),
    ],
)
def test_bounds_are_compared_with_every_digit(condition, amount, is_allowed):
    payments = []

    def pay(amount: Decimal):
        payments.append(amount)

    policy = {"default": "deny", "rules": [{"tool": "pay", "when": {"amount": condition}, "action": "allow"}]}
    create_scripted_agent(call("pay", amount=from_json(amount)), "Done.", tools=[pay], policy=policy).graph.invoke(
        {"input": "Go"}
    )
    assert payments == [Decimal(amount)] * is_allowed


@pytest.mark.parametrize(("amount", "is_valid"), [("100.00000000000000000001", False), (f"99.{'9' * 30}", True)])
def test_output_bounds_hold_for_long_and_short_numbers_together(amount, is_valid):
    schema = {"type": "array", "items": {"minimum": 0, "maximum": 100}}
    output = [0, 100, 100.0, from_json(amount)]
    agent = create_scripted_agent(
        call("final_output", output=output), call("final_output", output=[]), output_schema=schema
    )
    assert agent.run("Go").output == (output if is_valid else [])
