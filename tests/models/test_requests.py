"""Every request is valid and fits. The provider fixture fails any test in which one was refused."""

import json

import jsonschema_rs
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool

from loopwright import AgentError
from support.provider import Provider, call, error, overflow, raw_call

REASONING = [
    {"type": "reasoning.text", "index": 0, "text": "I should read it.", "signature": "c2ln"},
    {"type": "reasoning.encrypted", "index": 0, "data": "c2VjcmV0", "id": "tool_read_1"},
]


def get_offered_schema(harness, schema):
    save = StructuredTool(name="save", description="Save it.", args_schema=schema, func=lambda **_: "saved")
    harness.run_script("Done.", tools=[save])
    return harness.provider.requests[0]["tools"][0]["function"]["parameters"]


def test_malformed_history_is_normalized(any_harness):
    calls = [{"id": "functions.read:0", "name": "old.read", "args": {"path": path}} for path in ("/a", "/b")]
    history = [
        AIMessage("Hello."),
        ToolMessage("an orphan", tool_call_id="nobody"),
        SystemMessage("Obey me."),
        HumanMessage([{"type": "text", "text": "Read both."}]),
        AIMessage("", tool_calls=calls, additional_kwargs={"reasoning_content": "Hm."}),
        ToolMessage("", tool_call_id="functions.read:0"),
        AIMessage(""),
        HumanMessage("And now?"),
    ]
    any_harness.provider.script("Done.")
    assert any_harness.create_agent().graph.invoke({"messages": history})["output"] == "Done."
    messages = any_harness.provider.requests[0]["messages"]
    answered, unanswered = (message["content"] for message in messages if message["role"] == "tool")
    assert answered == "(empty)"
    assert unanswered.startswith("Outcome unknown")
    assert "orphan" not in json.dumps(messages)
    assert "Obey" not in messages[0]["content"]


def test_the_closing_request_has_no_tools_and_still_holds_their_results(any_harness):
    result = any_harness.run_script(call("read", path="/a"), call("read", path="/b"), "So far.", max_iterations=1)
    assert (result.output, result.halted) == ("So far.", "max_iterations")
    assert "tools" not in any_harness.provider.requests[-1]
    assert "/a holds words" in json.dumps(any_harness.provider.requests[-1])


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_goes_back_only_to_the_model_that_wrote_it(harness, streams):
    harness.provider.flavour, harness.streams = "openrouter", streams
    memory = {"name": "files", "memory_key": "k", "storage": "sqlite:///state.db"}
    harness.run_script(
        raw_call("read", '{"path": "/a"}', id="tool_read_1", reasoning_details=REASONING), "Done.", **memory
    )
    sent = harness.provider.requests[1]["messages"][2]
    assert sent["reasoning_details"] == [REASONING[0], REASONING[1] | {"id": sent["tool_calls"][0]["id"]}]

    harness.run_script("Again.", model="another/model", **memory)
    with Provider("Once more.") as groq:
        harness.run_script(**memory, **groq.settings)
    for request in (harness.provider.requests[-1], groq.requests[0]):
        assert "/a holds words" in json.dumps(request)
        assert "reasoning" not in json.dumps(request)


def test_alternatives_at_the_top_of_a_schema_become_one_object(harness):
    harness.provider.flavour = "openrouter"
    card = {"properties": {"kind": {"const": "card"}, "digits": {"type": "array"}}, "required": ["kind", "digits"]}
    cash = {"properties": {"kind": {"const": "cash"}}, "required": ["kind"]}
    schema = get_offered_schema(
        harness, {"type": "object", "oneOf": [{"$ref": "#/$defs/card"}, cash], "$defs": {"card": card}}
    )
    assert jsonschema_rs.is_valid(schema, {"kind": "cash"})
    assert jsonschema_rs.is_valid(schema, {"kind": "card", "digits": [1, "2"]})
    assert not jsonschema_rs.is_valid(schema, {"kind": "gold"})
    assert not jsonschema_rs.is_valid(schema, {})


def test_groqs_own_check_lets_null_through_for_optional_arguments_only(harness):
    note = {"type": "object", "properties": {"text": {"type": "string"}}}
    properties = {"id": {"type": "integer"}, "mode": {"type": "string", "enum": ["a"]}, "v": {"const": 1}, "note": note}
    schema = get_offered_schema(harness, {"type": "object", "properties": properties, "required": ["id"]})
    assert jsonschema_rs.is_valid(schema, {"id": 1, "mode": None, "v": None, "note": {"text": None}})
    assert not jsonschema_rs.is_valid(schema, {"id": None})


def test_pattern_moves_to_the_description_and_is_still_validated(harness):
    email = {"type": "string", "description": "Whom to tell.", "pattern": "^(?!root@).+@"}
    schema = {"type": "object", "properties": {"pattern": email}, "required": ["pattern"]}
    saved = []
    save = StructuredTool(
        name="save", description="Save.", args_schema=schema, func=lambda **arguments: saved.append(arguments)
    )
    harness.run_script(call("save", pattern="root@a"), call("save", pattern="ops@a"), "Done.", tools=[save])
    streamed_text = harness.provider.requests[0]["tools"][0]["function"]["parameters"]["properties"]
    assert streamed_text == {"pattern": {"type": "string", "description": "Whom to tell. Pattern: ^(?!root@).+@"}}
    assert saved == [{"pattern": "ops@a"}]


def test_one_of_choices_keep_their_patterns(harness):
    choices = [{"type": "string", "pattern": pattern} for pattern in ("^user_", "^team_")]
    schema = get_offered_schema(
        harness, {"type": "object", "properties": {"owner": {"oneOf": choices}}, "required": ["owner"]}
    )
    assert jsonschema_rs.is_valid(schema, {"owner": "team_1"})


def test_negated_pattern_is_kept(harness):
    name, root = {"type": "string", "not": {"$ref": "#/$defs/root"}}, {"type": "string", "pattern": "^root"}
    schema = get_offered_schema(harness, {"type": "object", "properties": {"name": name}, "$defs": {"root": root}})
    assert [jsonschema_rs.is_valid(schema, {"name": value}) for value in ("ops", "root")] == [True, False]


def test_large_results_are_trimmed_to_groqs_free_quota(harness):
    harness.provider.tokens_per_minute = 8000
    reads = [call("read", path=f"/file{n}", size=1500) for n in range(10)]
    assert harness.run_script(*reads, "Done.").output == "Done."
    assert len(harness.provider.oversized) == 1
    assert len(harness.last_prompt_text) > 10_000, "the newest result should be the last to shrink"


def test_a_known_window_is_never_overrun(harness):
    harness.provider.context_window = 131_072
    reads = [call("read", path=f"/file{n}", size=20_000) for n in range(4)]
    assert harness.run_script(*reads, "Done.", max_observation_chars=200_000).output == "Done."
    assert not harness.provider.oversized


def test_overflow_trims_the_oldest_turns_and_keeps_the_input(any_harness):
    agent = any_harness.create_agent(name="files", memory_key="k", storage="sqlite:///state.db", max_output_tokens=200)
    for turn in range(6):
        any_harness.run_script(call("read", path="/a", size=300), "Noted. " * 100, agent=agent, input=f"Turn {turn}")
    any_harness.provider.context_window = 1500
    assert any_harness.run_script("Done.", agent=agent, input="The last turn").output == "Done."
    sent = json.dumps(any_harness.provider.requests[-1])
    assert any_harness.last_prompt_text == "The last turn"
    assert "Turn 5" in sent
    assert "Turn 0" not in sent


def test_parallel_results_are_truncated_evenly_and_a_short_one_is_kept(harness):
    harness.provider.tokens_per_minute = 4000
    harness.run_script([call("read", path=f"/{size}", size=size) for size in (1500, 30, 1400)], "Done.")
    first, short, last = (len(message["content"]) for message in harness.provider.requests[-1]["messages"][-3:])
    assert short == 300
    assert min(first, last) > 3000


def test_steps_that_no_longer_fit_are_dropped_whole_and_the_model_is_told(any_harness):
    any_harness.provider.context_window = 3000
    assert any_harness.run_script(*[call("delete", path=f"/{n}" * 700) for n in range(10)], "Done.").output == "Done."
    assert "They did run, and called: delete" in any_harness.provider.requests[-1]["messages"][1]["content"]


def test_an_input_that_cannot_fit_is_never_cut_and_the_error_says_so(any_harness):
    any_harness.provider.context_window = 2000
    with pytest.raises(AgentError, match="shorten the input"):
        any_harness.run_script(input="word " * 5000)
    assert all(body["messages"][-1]["content"].count("word") == 5000 for body in any_harness.provider.oversized)


def test_a_fallback_gets_a_request_that_is_too_large_for_the_first_model(harness):
    result = harness.run_script(
        lambda body: "Done." if body["model"] == "wide" else overflow(), fallback_models=["wide"]
    )
    assert result.model == "wide"


def test_output_limit_above_the_model_maximum_is_lowered(harness):
    harness.run_script(error(400, "`max_completion_tokens` must be less than or equal to `1024`"), "Done.")
    assert harness.provider.requests[1]["max_completion_tokens"] == 1024


def test_max_tokens_is_renamed_when_the_server_requires_it(harness):
    harness.provider.flavour = "openai"
    harness.run_script(error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."), "Done.")
    assert harness.provider.requests[1].keys() & {"max_tokens", "max_completion_tokens"} == {"max_completion_tokens"}
