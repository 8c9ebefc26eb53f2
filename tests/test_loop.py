import asyncio
import threading
import time

import pytest

from loopwright import Agent, AgentError, ToolContext, ToolError, tool
from support.provider import call, empty, error, text


@tool(side_effect="read")
def look_up(n: int) -> dict:
    """Look a number up."""
    return {"double": n * 2}


def call_tool_while_offered(body):
    return call("look_up", n=len(body["messages"])) if body.get("tools") else "My best answer."


def create_agent(provider, **settings):
    return Agent(**{"instructions": "Help.", "tools": [look_up], **provider.settings, **settings})


def test_a_run_calls_tools_and_reports_in_the_documented_shape(provider):
    provider.script([call("look_up", n=1), call("look_up", n=2)], "Six in all.")
    result = create_agent(provider).run("Add them")

    report = result.to_dict()
    assert report.pop("durationMs") >= 0
    assert report.pop("runId") == result.run_id
    assert report.pop("usage").keys() == {"inputTokens", "outputTokens", "costUsd"}
    assert report == {
        "output": "Six in all.",
        "result": "Six in all.",
        "iterations": 1,
        "aiCalls": 2,
        "toolCalls": 2,
        "halted": None,
        "model": "openai/gpt-oss-120b",
        "provider": "groq",
    }
    assert [tool_call.result for tool_call in result.tool_results("look_up")] == [{"double": 2}, {"double": 4}]


def test_an_answer_after_the_last_allowed_iteration_is_complete(provider):
    provider.script(call("look_up", n=1), call("look_up", n=2), "Done.")
    result = create_agent(provider, max_iterations=2).run("Go")
    assert (result.output, result.halted, result.iterations) == ("Done.", None, 2)


def test_at_max_iterations_calls_are_not_run_and_a_final_answer_is_requested(provider):
    provider.script(call_tool_while_offered)
    result = create_agent(provider, max_iterations=3).run("Go")
    assert (result.output, result.halted) == ("My best answer.", "max_iterations")
    assert (result.iterations, result.tool_calls, result.ai_calls) == (3, 3, 5)
    assert result.tool_results()[-1].status == "not_run"


def test_if_the_final_call_fails_the_output_summarizes_the_tool_calls(provider):
    provider.script(call("look_up", n=21), call("look_up", n=2), error(401))
    result = create_agent(provider, max_iterations=1).run("Go")
    assert result.halted == "max_iterations"
    assert 'look_up {"n":21}: {"double":42}' in result.output


def test_the_recursion_limit_exceeds_the_highest_max_iterations_with_every_retry(provider):
    replies = [reply for n in range(26) for reply in (empty(), empty(), call("look_up", n=n))]
    provider.script(*replies, "Enough.")
    result = create_agent(provider, max_iterations=25, warning_threshold_iteration=3).run("Go")
    assert (result.halted, result.iterations, result.output) == ("max_iterations", 25, "Enough.")


def test_the_warning_comes_once_as_an_assistant_message_after_the_threshold_is_exceeded(provider):
    provider.script(call_tool_while_offered)
    create_agent(provider, max_iterations=5, warning_threshold_iteration=2, warning_threshold_message="Wrap up.").run(
        "Go"
    )
    warning = {"role": "assistant", "content": "Wrap up."}
    assert [request["messages"].count(warning) for request in provider.requests] == [0, 0, 0, 1, 1, 1, 1]
    assert provider.requests[3]["messages"][-1]["role"] == "user"


def test_three_unusable_replies_in_a_row_raise_with_a_partial_result(provider):
    provider.script(call("look_up", n=1), empty(), empty(), empty())
    with pytest.raises(AgentError, match="3 unusable replies") as failure:
        create_agent(provider).run("Go")
    assert (failure.value.result.halted, failure.value.result.tool_calls) == ("invalid_output", 1)


def test_invalid_calls_are_returned_to_the_model_with_a_hint(provider):
    provider.flavour = "openai"
    provider.script([call("lookup", n=1), call("look_up", n="one")], "Sorry.")
    result = create_agent(provider).run("Go")
    unknown, invalid = (message["content"] for message in provider.requests[1]["messages"][-2:])
    assert 'Did you mean "look_up"' in unknown
    assert "n: " in invalid and "integer" in invalid
    assert result.tool_calls == 0


def test_null_for_an_optional_argument_means_absent(provider):
    def page(size: int = 10) -> int:
        return size

    provider.script(call("page", size=None), "Ok.")
    assert create_agent(provider, tools=[page]).run().tool_results()[0].result == 10


def test_the_calls_of_one_reply_run_concurrently(provider):
    barrier = threading.Barrier(3, timeout=5)

    def wait_at_barrier(n: int) -> int:
        return barrier.wait()

    provider.script([call("wait_at_barrier", n=n) for n in range(3)], "Met.")
    assert sorted(
        tool_call.result for tool_call in create_agent(provider, tools=[wait_at_barrier]).run().tool_results()
    ) == [0, 1, 2]


@pytest.mark.parametrize(("side_effect", "parallel"), [("write", True), ("read", False)])
def test_declared_writes_and_non_parallel_calls_run_in_order(provider, side_effect, parallel):
    log = []

    @tool(side_effect=side_effect)
    async def step(n: int) -> None:
        await asyncio.sleep(0.03 - n / 100)
        log.append(n)

    provider.script([call("step", n=n) for n in range(3)], "Done.")
    create_agent(provider, tools=[step], use_parallel_tool_calling=parallel).run()
    assert log == [0, 1, 2]


@pytest.mark.parametrize(("writes_wait", "expected"), [(True, ["real"]), (False, ["invented", "real"])])
def test_a_write_in_a_reply_with_reads_is_deferred(provider, writes_wait, expected):
    posted = []

    @tool(side_effect="write")
    def post(text: str) -> None:
        posted.append(text)

    provider.script([call("look_up", n=1), call("post", text="invented")], call("post", text="real"), "Done.")
    create_agent(provider, tools=[look_up, post], writes_wait_for_reads=writes_wait).run()
    assert posted == expected
    assert ("invented" in repr(provider.requests[1])) != writes_wait


@pytest.mark.parametrize(
    ("settings", "attempts"),
    [({"side_effect": "read"}, 3), ({"idempotent": True}, 3), ({"side_effect": "write"}, 1), ({}, 1)],
)
def test_only_reads_and_idempotent_tools_are_retried(provider, settings, attempts):
    keys = []

    def raise_transient_error(context: ToolContext) -> None:
        keys.append(context.idempotency_key)
        raise ToolError("Busy.", passing=True, retry_after=0.01)

    provider.script(call("raise_transient_error"), "It is down.")
    result = create_agent(provider, tools=[tool(raise_transient_error, **settings)]).run()
    assert (len(keys), len(set(keys)), result.halted) == (attempts, 1, None)


def test_a_tool_that_hangs_times_out_and_the_run_continues(provider):
    provider.script(call("hang"), "It hung.")
    hang = tool(lambda: time.sleep(30), name="hang", side_effect="read", timeout=0.05, retries=0)
    result = create_agent(provider, tools=[hang]).run()
    assert "timed out after 0.05 s" in result.tool_results()[0].error
    assert result.output == "It hung."


def test_a_tool_that_keeps_failing_is_withdrawn(provider):
    attempts = []

    def raise_error(n: int) -> None:
        attempts.append(n)
        raise RuntimeError("No.")

    provider.flavour = "openai"
    provider.script(*(call("raise_error", n=n) for n in range(4)), "I give up.")
    create_agent(provider, tools=[raise_error, look_up]).run()
    assert attempts == [0, 1, 2]
    assert [spec["function"]["name"] for spec in provider.requests[3]["tools"]] == ["look_up"]


def test_a_tool_sees_the_user_the_variables_and_the_run(provider):
    def get_context(context: ToolContext) -> list:
        return [context.user, context.variables, context.run_id]

    provider.script(call("get_context"), "Ok.")
    result = create_agent(provider, tools=[get_context]).run(variables={"a": 2**70}, user="ops", run_id="run-1")
    assert result.tool_results()[0].result == ["ops", {"a": 2**70}, "run-1"]


def test_the_stream_yields_every_event_in_order(provider):
    provider.script(call("look_up", n=1), text("It is two."))
    events = list(create_agent(provider).stream("Go"))
    steps = ["iteration_started", "model_started", "model_finished"]
    assert [event.type for event in events if event.type != "text_delta"] == [
        *("run_started", *steps, "tool_started", "tool_finished", *steps, "run_finished")
    ]
    assert "".join(event.text for event in events if event.type == "text_delta") == events[-1].result.output
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_closing_a_stream_cancels_the_run(provider):
    async def wait() -> None:
        await asyncio.sleep(30)

    provider.script(call("wait"))
    agent = create_agent(provider, tools=[wait])
    stream = agent.astream("Go", run_id="left")
    async for event in stream:
        if event.type == "tool_started":
            break
    await stream.aclose()
    assert agent.timeline("left")[-1].result.halted == "cancelled"


def test_repeating_a_finished_id_returns_its_result_without_running(provider):
    provider.script(call("look_up", n=1), "Two.")
    first = create_agent(provider).run("Go", run_id="once")
    assert create_agent(provider).run("Go", run_id="once") == first
    assert len(provider.requests) == 2
