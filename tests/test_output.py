import datetime
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema_rs
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field, RootModel, field_validator

from loopwright import Agent, AgentError, ConfigError, tool
from loopwright.testing import call
from support import provider as wire
from support.scripted import create_scripted_agent, get_last_message, get_offered_tools

SCORE = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}


@tool(side_effect="read")
def look_up(n: int = 0) -> dict:
    return {"score": n}


def at_least_five(score: int) -> dict:
    return {"success": score >= 5, "message": "Aim higher."}


def failure_of(agent):
    with pytest.raises(AgentError) as failure:
        agent.run("Go")
    assert (failure.value.result.halted, failure.value.result.output) == ("invalid_output", None)
    return failure.value


def test_a_pydantic_class_gives_back_an_instance_that_passed_its_own_validators():
    class Visit(BaseModel):
        day: datetime.date

        @field_validator("day")
        @classmethod
        def on_a_weekday(cls, day):
            assert day.weekday() < 5, "pick a weekday"
            return day

    agent = create_scripted_agent(
        call("final_output", day="2027-01-02"), call("final_output", day="2027-01-04"), output_schema=Visit
    )
    result = agent.run("When?")
    assert result.output == Visit(day=datetime.date(2027, 1, 4))
    assert result.to_dict()["output"] == {"day": "2027-01-04"}
    assert "pick a weekday" in get_last_message(agent)
    assert (result.iterations, result.tool_calls) == (0, 0)


def test_an_output_need_not_be_an_object():
    agent = create_scripted_agent(
        call("final_output", output=[1, 2]), output_schema={"type": "array", "items": {"type": "integer"}}
    )
    assert agent.run().output == [1, 2]


def test_a_bad_schema_is_a_settings_error():
    with pytest.raises(ConfigError, match="output_schema is not a valid JSON Schema"):
        create_scripted_agent(output_schema={"type": "thing"})


def test_text_earns_the_reminder_and_too_many_reminders_fail():
    agent = create_scripted_agent("Five.", call("final_output", score=5), output_schema=SCORE)
    assert agent.run().output == {"score": 5}
    assert get_last_message(agent) == "You must call the final_output tool to complete the response."

    agent = create_scripted_agent(
        lambda _: "5", output_schema=SCORE, final_output_prompt_tries=2, custom_final_output_message="Use it"
    )
    assert failure_of(agent).result.ai_calls == 3
    assert get_last_message(agent) == "Use it"


def test_without_reminders_text_fails_at_once():
    assert (
        failure_of(
            create_scripted_agent("Five.", output_schema=SCORE, disable_final_output_message=True)
        ).result.ai_calls
        == 1
    )


def test_the_validator_gets_the_fields_and_its_refusal_reaches_the_model():
    replies = call("final_output", score=1), call("final_output", score=7)
    agent = create_scripted_agent(*replies, output_schema=SCORE, validator=at_least_five)
    assert agent.run().output == {"score": 7}
    assert "Aim higher." in get_last_message(agent)
    assert list(get_offered_tools(agent)) == ["final_output"]


def test_that_many_refusals_of_text_fail_the_run():
    seen = []

    def never(text: str) -> dict:
        seen.append(text)
        return {"success": False, "message": "No."}

    failure_of(create_scripted_agent("a", "b", "c", validator=never, validate_output_tries=2))
    assert seen == ["a", "b"]


def test_a_validator_can_be_switched_off():
    agent = create_scripted_agent(
        call("final_output", score=1), output_schema=SCORE, validator=at_least_five, enable_validator_tool=False
    )
    assert agent.run().output == {"score": 1}


@pytest.mark.parametrize("answer", [True, "ok", None, {"success": "yes"}, {"success": 1}, [], ZeroDivisionError()])
def test_a_validator_that_crashes_or_answers_in_another_shape_passes_nothing(answer):
    def odd(text: str):
        if isinstance(answer, Exception):
            raise answer
        return answer

    failure_of(create_scripted_agent(lambda _: "Fine.", validator=odd))


def test_a_sub_agent_can_be_the_validator():
    verdict = {"type": "object", "properties": {"success": {"type": "boolean"}, "message": {"type": "string"}}}
    verdicts = call("final_output", success=False, message="Too short."), call("final_output", success=True)
    judge = create_scripted_agent(*verdicts, name="judge", output_schema=verdict)
    assert create_scripted_agent("No.", "A long answer.", validator=judge).run().output == "A long answer."
    assert get_last_message(judge) == "A long answer."


def test_a_required_tool_must_have_succeeded():
    agent = create_scripted_agent(
        "Guess.", call("look_up", n="x"), "Guess.", call("look_up"), "Known.", tools=[tool(look_up, require_usage=True)]
    )
    assert agent.run().output == "Known."
    assert "look_up" in get_last_message(agent, 1)


def test_final_output_beside_a_look_up_is_answered_and_handed_back():
    replies = [call("final_output", score=0), call("look_up", n=9)], call("final_output", score=9)
    agent = create_scripted_agent(*replies, tools=[look_up], output_schema=SCORE)
    assert agent.run().output == {"score": 9}
    asked, *answers = agent.settings.model.requests[1][-3:]
    assert {item.tool_call_id for item in answers} == {item["id"] for item in asked.tool_calls}


def test_final_output_beside_a_write_stands_only_if_the_write_worked():
    @tool(side_effect="write")
    def post(ok: bool) -> None:
        assert ok

    replies = (
        [call("post", ok=False), call("final_output", score=1)],
        [call("post", ok=True), call("final_output", score=2)],
    )
    assert create_scripted_agent(*replies, tools=[post], output_schema=SCORE).run().output == {"score": 2}


@pytest.mark.parametrize(
    ("closing", "output"), [('```json\n{"score": 6}\n```', {"score": 6}), ('{"score": 1}', None), ("Six", None)]
)
def test_a_closing_answer_meets_the_same_gate_once(closing, output):
    replies = call("look_up", n=1), call("look_up", n=2), closing
    result = create_scripted_agent(
        *replies, tools=[look_up], output_schema=SCORE, validator=at_least_five, max_iterations=1
    ).run()
    assert (result.halted, result.output, result.ai_calls) == ("max_iterations", output, 3)


def test_a_direct_result_ends_the_run_on_success_only_and_meets_the_gate():
    replies = call("look_up", n="x"), call("look_up", n=1), call("look_up", n=8)
    result = create_scripted_agent(*replies, tools=[tool(look_up, return_directly=True)], validator=at_least_five).run()
    assert (result.output, result.ai_calls, result.halted) == ({"score": 8}, 3, None)


def test_refused_text_is_withdrawn_from_the_stream():
    agent = create_scripted_agent(
        "Bad one.", "Good one.", validator=lambda text: {"success": "Good" in text, "message": "No."}
    )
    shown = ""
    for event in agent.stream():
        if event.type == "text_delta":
            shown += event.text
        elif event.type == "text_withdrawn":
            shown = shown.removesuffix(event.text)
    assert shown == "Good one."


def test_a_second_run_on_a_thread_starts_afresh_after_a_refused_output():
    replies = [call("final_output", score=score) for score in (9, 1, 2, 3, 6)]
    agent = create_scripted_agent(*replies, output_schema=SCORE, validator=at_least_five, validate_output_tries=2)
    graph, thread = agent.graph.copy({"checkpointer": InMemorySaver()}), {"configurable": {"thread_id": "t"}}
    assert graph.invoke({"input": "First"}, thread)["output"] == {"score": 9}
    with pytest.raises(AgentError):
        graph.invoke({"input": "Second"}, thread)
    assert graph.get_state(thread).values["output"] is None
    third = graph.invoke({"input": "Third"}, thread)
    assert (third["output"], third["aiCalls"]) == ({"score": 6}, 2)


class Node(BaseModel):
    name: str = Field(alias="nodeName")
    note: str | None
    children: "list[Node]" = []


LEAF = {"nodeName": "leaf", "note": None}
TREE = {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}}
EITHER = {
    "anyOf": [
        {"type": "object", "properties": {"why": {"type": ["string", "null"]}}, "required": ["why"]},
        {"type": "object", "properties": {"why": {"type": "string"}, "n": {}}, "required": ["n"]},
    ]
}


@pytest.mark.parametrize(
    ("schema", "arguments", "output"),
    [
        (Node, LEAF | {"children": [LEAF | {"children": None}]}, LEAF | {"children": [LEAF | {"children": []}]}),
        (RootModel[list[Node]], {"output": [LEAF]}, [LEAF | {"children": []}]),
        (RootModel[dict[str, int]], {"a": 1}, {"a": 1}),
        ({"properties": {"output": {"type": "integer"}}}, {"output": 1}, {"output": 1}),
        ({"enum": ("low", "high")}, {"output": "low"}, "low"),
        ({"type": ["string", "null"]}, {"output": None}, None),
        (EITHER, {"why": None}, {"why": None}),
        (TREE, {"output": [1, [2]]}, [1, [2]]),
    ],
)
def test_an_odd_schema_is_offered_and_met(provider, schema, arguments, output):
    provider.script(wire.call("final_output", **arguments))
    assert Agent(instructions="Go.", output_schema=schema, **provider.settings).run().to_dict()["output"] == output
    assert jsonschema_rs.is_valid(provider.requests[0]["tools"][0]["function"]["parameters"], arguments)


def test_an_output_left_out_of_the_call_is_not_taken_for_null():
    replies = call("final_output", answer="lost"), call("final_output", output="kept")
    assert create_scripted_agent(*replies, output_schema={"type": ["string", "null"]}).run().output == "kept"


def test_a_schema_may_be_given_as_a_path():
    Path("score.json").write_text(json.dumps(SCORE))
    assert create_scripted_agent(call("final_output", score=1), output_schema=Path("score.json")).run().output == {
        "score": 1
    }


class Opaque(BaseModel, arbitrary_types_allowed=True):
    file: io.IOBase


@pytest.mark.parametrize("schema", [{"risk": "string"}, Opaque])
def test_a_schema_that_can_check_nothing_is_a_settings_error(schema):
    with pytest.raises(ConfigError, match="output_schema"):
        create_scripted_agent(output_schema=schema)


def test_a_required_tool_that_is_always_denied_is_a_settings_error():
    with pytest.raises(ConfigError, match=r"look_up.*require_usage"):
        create_scripted_agent(tools=[tool(look_up, require_usage=True)], policy={"default": "deny"})


def test_the_model_is_not_sent_back_for_a_required_tool_that_is_withdrawn():
    def broken() -> None:
        raise OSError

    agent = create_scripted_agent(call("broken"), "Gave up.", tools=[tool(broken, require_usage=True, max_failures=1)])
    assert "broken must succeed (require_usage)" in str(failure_of(agent))


def test_a_direct_result_waits_for_a_required_tool():
    tools = [tool(look_up, return_directly=True), tool(at_least_five, require_usage=True)]
    replies = call("look_up", n=1), call("at_least_five", score=5), call("look_up", n=2)
    assert create_scripted_agent(*replies, tools=tools).run().output == {"score": 2}


@pytest.mark.parametrize("returned", [Node(**LEAF), json.dumps(LEAF)])
def test_a_direct_result_meets_the_schema_as_an_instance_or_as_json_text(returned):
    tools = [tool(lambda: returned, name="find", return_directly=True)]
    assert create_scripted_agent(call("find"), tools=tools, output_schema=Node).run().output == Node(**LEAF)


def test_a_validator_of_one_optional_field_is_not_given_the_whole_output_in_its_place():
    def has_no_note(note=None) -> dict:
        return {"success": note is None}

    schema = {"properties": {"score": {}, "note": {}}}
    assert (
        create_scripted_agent(call("final_output", score=1), output_schema=schema, validator=has_no_note).run().halted
        is None
    )


def test_a_validating_sub_agent_sees_the_whole_output_even_if_a_field_is_named_input():
    judge = create_scripted_agent('{"success": true}')
    create_scripted_agent(
        call("final_output", input="a", risk="b"), output_schema={"type": "object"}, validator=judge
    ).run()
    assert json.loads(get_last_message(judge)) == {"input": "a", "risk": "b"}


def remembered(provider, *replies, **settings):
    """What a second run is sent of the first. The provider refuses a history that is not well formed."""
    provider.script(*replies, "Again.")
    keyed = {"instructions": "Go.", "name": "a", "memory_key": "k", **provider.settings}
    with suppress(AgentError):
        Agent(tools=[look_up], **keyed, **settings).run("First")
    assert Agent(**keyed).run("Second").memory["turns"] == 1
    return json.dumps(provider.requests[-1]["messages"])


def test_memory_keeps_the_accepted_output_and_no_draft_reminder_or_refusal(provider):
    too_early = [wire.call("look_up"), wire.call("final_output", score=1111)]
    replies = "Chatter.", too_early, wire.call("final_output", score=-2222), wire.call("final_output", score=3333)
    memory = remembered(provider, *replies, output_schema=SCORE, validator=at_least_five)
    words = ["Chatter", "must call", "1111", "2222", "refused", "look_up", "3333"]
    assert [word for word in words if word in memory] == ["look_up", "3333"]


@pytest.mark.parametrize("guardrail", [{"pii": True}, {"regex": "@"}])
@pytest.mark.parametrize("schema", [None, {"type": "string"}])
def test_memory_holds_nothing_that_an_output_guardrail_masked_or_stopped(provider, guardrail, schema):
    answer = "Write to ann@example.com"
    reply = wire.call("final_output", output=answer) if schema else answer
    memory = remembered(provider, wire.call("look_up"), reply, output_schema=schema, guardrails={"output": [guardrail]})
    assert "ann@example.com" not in memory
    assert ("Write to" in memory) == ("pii" in guardrail)


class Guest(BaseModel):
    name: str


@dataclass
class Booking:
    day: date


class Seat(TypedDict):
    row: int


@pytest.mark.parametrize(
    ("output_type", "arguments", "expected"),
    [
        (list[Guest], {"output": [{"name": "Ann"}]}, [Guest(name="Ann")]),
        (Booking, {"day": "2027-01-02"}, Booking(date(2027, 1, 2))),
        (Seat, {"row": 3}, {"row": 3}),
        (dict[str, int], {"a": 1}, {"a": 1}),
        (Guest | Booking, {"name": "Ann"}, Guest(name="Ann")),
        (Literal["yes", "no"], {"output": "no"}, "no"),
        (Annotated[int, Field(ge=1)], {"output": 2}, 2),
    ],
)
def test_output_schema_takes_any_type_that_pydantic_reads(output_type, arguments, expected):
    replies = call("final_output", output=[0], row=[0]), call("final_output", **arguments)
    result = create_scripted_agent(*replies, output_schema=output_type).run()
    assert (result.output, result.to_dict()["output"]) == (expected, arguments.get("output", arguments))
    output = create_scripted_agent(*replies, output_schema=output_type).graph.invoke({"input": "go"})["output"]
    assert output == arguments.get("output", arguments)
