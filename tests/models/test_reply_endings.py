"""Finish reasons, reasoning, the output token limit, overflow errors and usage, as providers really send them."""

import json

import pytest

from loopwright import AgentError
from support.provider import call, cut, error, raw_call, text
from support.replies import Fault, to_reply


def stream_then(reply, *events):
    def play(exchange):
        to_reply(reply).start_stream(exchange)
        for event in events:
            exchange.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
        exchange.write("")

    return Fault(play)


def get_output_limits(harness):
    return [body["max_completion_tokens"] for body in harness.provider.requests]


@pytest.mark.parametrize(
    "reason",
    [
        *(
            "insufficient_system_resource",
            "aborted",
            "abort",
            "network_error",
            "sensitive",
            "repetition",
            "error_toxic",
        ),
        *("content_filter: RECITATION", "function_call_filter: MALFORMED_FUNCTION_CALL", "malformed_tool_use"),
    ],
)
def test_interrupted_reply_is_never_the_answer(any_harness, reason):
    assert any_harness.run_script(text("It is safe to", finish=reason), "Done.").output == "Done."


def test_done_marker_completes_a_stream_without_a_finish_reason(harness):
    harness.streams = True
    result = harness.run_script(stream_then(call("read", path="/a"), "[DONE]"), stream_then("Done.", "[DONE]"))
    assert (result.output, harness.executed) == ("Done.", [("read", "/a")])


def test_error_after_length_is_a_truncated_reply(harness):
    harness.streams = True
    events = {"choices": [{"delta": {}, "finish_reason": "length"}]}, {"error": {"code": 400, "message": "Bad JSON"}}
    assert harness.run_script(stream_then(raw_call("delete", '{"pa'), *events), "Done.").output == "Done."
    assert get_output_limits(harness) == [4096, 8192]


@pytest.mark.parametrize(
    "reply",
    ["I should say so.\n</think>\n\nDone.", "Say so.</think>Done.", "Hm </think>\nDone.", "Say so. </think> Done."],
)
def test_reasoning_with_only_a_closing_tag_is_removed(any_harness, reply):
    assert any_harness.run_script(reply).output == "Done."
    assert any_harness.streamed_text == ("Done." if any_harness.streams else "")


@pytest.mark.parametrize(
    "reply",
    ["End it with `</think>`.", "The tag </think> ends it.", "Write <think>a</think> first.", '{"a":"b</think>c"}'],
)
def test_answer_that_mentions_the_closing_tag_is_kept(harness, reply):
    assert harness.run_script(reply).output == reply


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Let me think."},
        {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "Let me think."}]},
    ],
)
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "Let me think."), ({"hide_step_details": True}, ""), ({"guardrails": {"output": "pii"}}, "")],
)
def test_reasoning_delta_is_a_step_detail(harness, fields, settings, expected):
    harness.streams = True
    harness.provider.script(text("Done.", **fields))
    custom = harness.create_agent(**settings).graph.stream({"input": "Go"}, stream_mode="custom")
    assert "".join(event["text"] for event in custom if event["type"] == "reasoning_delta") == expected
    harness.run_script(text("Done.", **fields), **settings)
    assert "".join(event.text for event in harness.events if event.type == "reasoning_delta") == expected
    assert harness.streamed_text == "Done."


@pytest.mark.parametrize("settings", [{}, {"budget": {"max_tokens": 10**6}}])
def test_default_output_limit_reaches_its_maximum_within_one_step(harness, settings):
    answer = "word " * 20_000
    assert harness.run_script(lambda _: answer, **settings).output.strip() == answer.strip()
    assert get_output_limits(harness) == [4096, 8192, 32768]


@pytest.mark.parametrize(("configured_limit", "expected_limits"), [(None, [4096, 8192, 32768]), (100, [100] * 3)])
def test_truncation_at_the_maximum_fails_the_run(harness, configured_limit, expected_limits):
    with pytest.raises(AgentError, match="Raise max_output_tokens"):
        harness.run_script(lambda _: cut("The files"), max_output_tokens=configured_limit)
    assert get_output_limits(harness) == expected_limits


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "This model's maximum prompt length is 4000 but the request contains 9000 tokens."),
        (400, "Invalid request: Your request exceeded model token limit: 4000 (requested: 9000)"),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4000. Given: 4904 `inputs`"),
        (400, "Range of input length should be [1, 4000]"),
        (400, "Prompt exceeds max length"),
        (400, "Prompt too long"),
        (400, "Input tokens exceed the configured limit of 4000 tokens. Your messages resulted in 9000 tokens."),
    ],
)
def test_overflow_trims_the_results_and_reports_it(harness, status, message):
    harness.streams = True
    result = harness.run_script(call("read", path="/a", size=1500), error(status, message), "Done.")
    assert (result.output, result.context_trimmed) == ("Done.", True)
    assert [event.result_count for event in harness.events if event.type == "context_trimmed"] == [1]


def test_context_trimmed_is_reported_through_the_graph(harness):
    harness.provider.context_window = 3000
    harness.provider.script(*[call("delete", path=f"/{index}" * 700) for index in range(6)], "Done.")
    events = list(harness.create_agent().graph.stream({"input": "Go"}, stream_mode="custom"))
    assert "context_trimmed" in {event["type"] for event in events}


def test_trimming_only_earlier_turns_is_not_reported(harness):
    agent = harness.create_agent(name="files", memory_key="k", storage="sqlite:///state.db")
    assert not harness.run_script(call("read", path="/a", size=1500), "Done.", agent=agent).context_trimmed
    harness.provider.context_window = 3000
    assert not harness.run_script(call("read", path="/b"), "Done.", agent=agent).context_trimmed
    assert harness.provider.oversized


def test_thinking_tokens_in_the_total_count_as_output(any_harness):
    counts = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 610}
    assert any_harness.run_script(text("Done.", usage=counts)).usage.output_tokens == 510


@pytest.mark.parametrize(
    "fields",
    [{"num_cached_tokens": 9000}, {"prompt_cache_hit_tokens": 9000}, {"prompt_token_details": {"cached_tokens": 9000}}],
)
def test_cached_tokens_are_priced_under_any_name(harness, fields):
    counts = {"prompt_tokens": 10_000, "completion_tokens": 10}
    variants = {}, fields, {"prompt_tokens_details": {"cached_tokens": 9000}}
    uncached, renamed, cached = (harness.run_script(text("Done.", usage=counts | extra)).usage for extra in variants)
    assert uncached.cost_usd > renamed.cost_usd == cached.cost_usd


@pytest.mark.parametrize(
    "message",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 2048]",
        "InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, 2048]",
        "It has a maxOutputTokens value of 4096 but the supported range is from 1 (inclusive) to 2049 (exclusive).",
        "The maximum tokens you requested exceeds the model limit of 2048.",
    ],
)
def test_output_limit_above_the_models_maximum_is_lowered(harness, message):
    assert harness.run_script(error(400, message), "Done.").output == "Done."
    assert get_output_limits(harness) == [4096, 2048]


@pytest.mark.parametrize("through_graph", [False, True])
def test_context_trimmed_in_a_subagent_is_reported_by_its_parent(harness, through_graph):
    overflow = error(400, "Prompt exceeds max length")
    harness.provider.script(call("helper", input="Go"), call("read", path="/a", size=1500), overflow, "Read.", "Done.")
    agent = harness.create_agent(tools=[harness.create_agent(name="helper")])
    result = agent.graph.invoke({"input": "Go"}) if through_graph else agent.run("Go").to_dict()
    assert (result["output"], result.get("contextTrimmed")) == ("Done.", True)
