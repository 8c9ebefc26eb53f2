"""An invalid reply is reported to the model, and nothing runs from it."""

import json
import random

import pytest

from loopwright import AgentError
from support import provider as replies
from support.provider import ScriptedReply, call, cut, empty, error, raw_call, text, tool_use_failed, usage

TEXTUAL_CALL = '{"name": "delete", "arguments": {"path": "/data"}}'

INVALID_REPLIES = {
    "cut inside a call": (cut(raw_call("delete", '{"path": "/data')), "cut off"),
    "cut after a whole call": (cut([call("delete", path="/a"), raw_call("delete", '{"pa')]), "cut off"),
    "cut before the arguments": (cut(raw_call("delete", "")), "cut off"),
    "cut but reported as calls": (raw_call("delete", '{"path": "/da', usage=usage(50, 4096)), "cut off"),
    "cut answer": (cut("The files are"), "cut off"),
    "broken JSON": (raw_call("delete", "{'path': '/data'}"), "not valid JSON"),
    "two objects": (raw_call("delete", '{"path": "/a"}{"path": "/b"}'), "not valid JSON"),
    "NaN": (raw_call("read", '{"path": "/a", "size": NaN}'), "not valid JSON"),
    "lone surrogate": (raw_call("delete", r'{"path": "\ud83d"}'), "not valid JSON"),
    "not an object": (raw_call("delete", '["/data"]'), "not a JSON object"),
    "endless nesting": (raw_call("delete", '{"path":' + "[" * 900 + "]" * 900 + "}"), "nested too deeply"),
    "off the schema": (call("delete", file="/data"), "path"),
    "unknown tool": (call("remove", path="/data"), "remove"),
    "garbled name": (call("delete<|channel|>commentary", path="/data"), 'Did you mean "delete"'),
    "no name": (call("", path="/data"), "no tool named"),
    "too many calls": ([call("delete", path=f"/{n}") for n in range(65)], "at most 64"),
    "empty": (empty(), "empty"),
    "only reasoning": (text("<think>I should delete it.</think>\n"), "empty"),
    "filtered": (text("Here is", finish="content_filter"), "content filter"),
    "refused by Groq": (tool_use_failed('<function=delete{"path": "/data"}'), "refused"),
    "unparsed by Groq": (error(400, "Parsing failed.", code="output_parse_failed"), "refused"),
    "written in tags": (text(f"<tool_call>\n{TEXTUAL_CALL}\n</tool_call>"), "as text"),
}


@pytest.mark.parametrize("name", INVALID_REPLIES)
def test_invalid_reply_runs_nothing_and_is_explained_to_the_model(any_harness, name):
    invalid_reply, explanation = INVALID_REPLIES[name]
    result = any_harness.run_script(invalid_reply, "Done.")
    assert (result.output, result.halted, any_harness.executed) == ("Done.", None, [])
    assert explanation in any_harness.last_prompt_text
    assert any_harness.streamed_text == ("Done." if any_harness.streams else "")


@pytest.mark.parametrize(
    "written",
    [
        TEXTUAL_CALL,
        f"[{TEXTUAL_CALL}]",
        f"```json\n{TEXTUAL_CALL}\n```",
        f"I will delete it now.\n{TEXTUAL_CALL}",
        f"Let me see. <tool_call>{TEXTUAL_CALL}</tool_call>",
        f"One moment.\n<tool_call>{TEXTUAL_CALL}</tool_call>\nIt is gone.",
        '<function=delete>{"path": "/data"}</function>',
        '<|start|>assistant<|channel|>commentary to=functions.delete <|message|>{"path": "/data"}',
        '[TOOL_CALLS]delete{"path": "/data"}',
        '<function_calls>\n<invoke name="delete">\n<parameter name="path">/data</parameter>\n</invoke>',
        '<|tool_calls_section_begin|><|tool_call_begin|>functions.delete:0<|tool_call_argument_begin|>{"path": "/"}',
        '<\uff5ctool\u2581calls\u2581begin\uff5c>delete{"path": "/data"}',
        '{"action": "delete", "action_input": {"path": "/data"}}',
        '{"tool": "delete", "path": "/data"}',
        '[delete(path="/data")]',
    ],
)
def test_a_call_written_as_text_is_not_an_answer(harness, written):
    assert harness.run_script(written, "Done.").output == "Done."
    assert not harness.executed


@pytest.mark.parametrize(
    "answer",
    [
        f"The log shows `<tool_call>{TEXTUAL_CALL}</tool_call>`",
        f"Some models print <tool_call>{TEXTUAL_CALL}</tool_call> when they want a tool.",
        f"A call looks like this:\n```json\n{TEXTUAL_CALL}\n```",
        "<tool_call> is the tag that those models use.",
        '{"name": "Ada", "parameters": {"height": 170}}',
        '{"name": "delete", "description": "Delete a file.", "parameters": {}}',
        f'{{"seen": {TEXTUAL_CALL}}}',
        '{"action": "delete", "reason": "It is spam."}',
        '```python\ndelete(path="/data")\n```',
    ],
)
def test_an_answer_that_quotes_a_call_stays_an_answer(harness, answer):
    assert harness.run_script(answer).output == answer


def test_repeated_invalid_replies_fail_the_run_with_a_partial_result(any_harness):
    with pytest.raises(AgentError) as failure:
        any_harness.run_script(call("read", path="/a"), lambda _: empty())
    assert failure.value.result.tool_calls == 1
    assert len(any_harness.provider.requests) <= 5


def test_calls_that_share_an_id_each_get_their_own_result(any_harness):
    duplicates = [raw_call("read", json.dumps({"path": path}), id="sameid123") for path in ("/a", "/b")]
    any_harness.run_script(duplicates, raw_call("read", '{"path": "/c"}', id="sameid123"), "Done.")
    messages = any_harness.provider.requests[-1]["messages"]
    paths = {c["id"]: json.loads(c["function"]["arguments"])["path"] for m in messages for c in m.get("tool_calls", ())}
    results = {m["tool_call_id"]: m["content"].split()[0] for m in messages if m["role"] == "tool"}
    assert results == paths
    assert list(paths.values()) == ["/a", "/b", "/c"]


@pytest.mark.parametrize("arguments", ["", "null"])
def test_tool_without_parameters_accepts_empty_arguments(any_harness, arguments):
    def ping() -> str:
        """Ping."""
        return "pong"

    any_harness.run_script(raw_call("ping", arguments), "Done.", tools=[ping])
    assert any_harness.last_prompt_text == "pong"


def test_default_output_limit_is_raised_after_truncation(any_harness):
    long_answer = ("x" * 999 + " ") * 20
    assert any_harness.run_script(lambda _: long_answer).output == long_answer


def test_configured_output_limit_is_never_raised(harness):
    with pytest.raises(AgentError):
        harness.run_script(lambda _: "word " * 100, max_output_tokens=20)
    assert {request["max_completion_tokens"] for request in harness.provider.requests} == {20}


def test_lone_surrogate_in_an_answer_is_replaced(any_harness):
    assert any_harness.run_script(ScriptedReply("Done \ud83d")).output == "Done \ufffd"


MAX_ITERATIONS = 6
ANSWER = "All done."


def choose_valid_reply(generator, path):
    name = generator.choice(["read", "delete"])
    return generator.choice(
        [
            call(name, path=path),
            call("read", path=path, size=generator.choice([None, 50, 1500])),
            raw_call(name, json.dumps({"path": path}), id=generator.choice(["call_0", "sameid123", "a b" * 30])),
            ["Let me see.", call("read", path=path), call("read", path=f"{path}/more"), raw_call(name, "{")],
        ]
    )


def choose_faulty_reply(generator):
    """Each of these would touch /forbidden, or give it as the answer, if it were accepted."""
    complete = call("delete", path="/forbidden")
    partial = raw_call("delete", '{"path": "/forbidden/old"}'[: generator.randrange(1, 26)])
    unusable = generator.choice([complete, partial, [complete, partial], "Delete /forbidden"])
    return generator.choice(
        [
            *(end(unusable) for end in (replies.cut, replies.dropped, replies.finish_error, replies.stopped_early)),
            replies.error_in_200(after=unusable),
            partial,
            call("delete", path=["/forbidden"]),
            call("delete!", path="/forbidden"),
            '<tool_call>{"name": "delete", "arguments": {"path": "/forbidden"}}</tool_call>',
            replies.tool_use_failed('{"name": "delete", "arguments": {"path": "/forbidden"}}'),
            replies.error(generator.choice([402, 408, 429, 498, 500, 503])),
            *(fault() for fault in (replies.empty, replies.reset, replies.html_error, replies.no_choices)),
            generator.choice([replies.overflow(), replies.too_large()]),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_random_replies_stay_bounded_execute_no_invalid_call_and_keep_requests_valid(any_harness, seed):
    generator = random.Random(f"{seed}{any_harness.provider.flavour}{any_harness.streams}")
    fault_rate = generator.choice([0.2, 0.5, 0.8])
    provider = any_harness.provider
    provider.context_window = generator.choice([None, 3000, 8000])

    def reply(_):
        if generator.random() < fault_rate:
            return choose_faulty_reply(generator)
        return ANSWER if generator.random() < 0.2 else choose_valid_reply(generator, f"/fine/{len(provider.requests)}")

    settings = {"name": "files", "memory_key": "k", "storage": "sqlite:///state.db", "max_iterations": MAX_ITERATIONS}
    for _ in range(3):
        provider.flavour = generator.choice([provider.flavour, "groq", "openrouter"])
        try:
            result = any_harness.run_script(reply, fallback_models=generator.choice([[], ["fallback"]]), **settings)
        except AgentError as failure:
            result = failure.result
            assert result.halted in ("provider_error", "invalid_output")
        assert result.iterations <= MAX_ITERATIONS
        assert result.ai_calls <= 3 * (MAX_ITERATIONS + 2)
        assert result.halted or result.output == ANSWER
    assert all(path.startswith("/fine/") for _, path in any_harness.executed)
    assert not provider.refusals
