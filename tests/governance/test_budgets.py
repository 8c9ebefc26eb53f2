import asyncio
import time

import pytest

from loopwright import Agent, ConfigError, testing, tool
from support.decisions import decide_all
from support.provider import call, dropped, slow, text, usage
from support.scripted import create_scripted_agent, get_last_message
from support.subprocesses import APPROVE_WRITES

MODEL = "priced-model"
PRICES = {MODEL: {"input": 1, "output": 10}}
APPROVE = [{"type": "approve"}]


@tool(side_effect="read")
def read_row(n: int = 0) -> str:
    return f"result {n} " + "word " * 40


@tool(side_effect="write")
def save_row(n: int = 0) -> str:
    return "saved"


def create_agent(provider, **settings):
    return Agent(**{"instructions": "Help.", "tools": [read_row], "model": MODEL, **provider.settings, **settings})


def build_verbose_reply(body):
    return [text("Let me think. " * 60), call("read_row", n=len(body["messages"]))]


def sum_billed_tokens(provider):
    return sum(bill["total_tokens"] for bill in provider.billed)


def sum_billed_usd(provider):
    return sum(bill["prompt_tokens"] + bill["completion_tokens"] * 10 for bill in provider.billed) / 1e6


@pytest.mark.parametrize("limit", [50, 450, 1200, 3000, 6000])
def test_billed_tokens_never_exceed_the_limit_whether_or_not_the_run_streams(provider, limit):
    agent = create_agent(provider.script(build_verbose_reply), budget={"max_tokens": limit})
    unstreamed = agent.run("Go")
    assert unstreamed.halted == "max_tokens"
    assert str(limit) in unstreamed.reason
    assert (
        (unstreamed.usage.input_tokens or 0) + (unstreamed.usage.output_tokens or 0)
        == sum_billed_tokens(provider)
        <= limit
    )

    provider.billed.clear()
    streamed = list(agent.stream("Go"))[-1].result
    assert (streamed.halted, streamed.ai_calls) == ("max_tokens", unstreamed.ai_calls)
    assert sum_billed_tokens(provider) <= limit


@pytest.mark.parametrize("limit", [0.001, 0.004, 0.02])
def test_billed_cost_never_exceeds_the_limit(provider, limit):
    result = create_agent(provider.script(build_verbose_reply), budget={"max_cost_usd": limit, "prices": PRICES}).run(
        "Go"
    )
    assert result.halted == "max_cost"
    assert result.usage.cost_usd == pytest.approx(sum_billed_usd(provider))
    assert limit / 2 < sum_billed_usd(provider) <= limit


def test_a_cost_budget_needs_a_price(provider):
    with pytest.raises(ConfigError, match=r"budget\.prices"):
        create_agent(provider, budget={"max_cost_usd": 1})


def test_parallel_sub_agents_share_the_parents_limit(provider):
    def build_reply(body):
        is_parent = "Delegate" in body["messages"][0]["content"]
        return (
            [call("subagent", input=str(n)) for n in range(4)] if is_parent else slow(0.02, build_verbose_reply(body))
        )

    subagent = create_agent(provider, name="subagent", max_output_tokens=300)
    parent = create_agent(
        provider.script(build_reply), instructions="Delegate.", tools=[subagent], budget={"max_tokens": 7000}
    )
    result = parent.run("Go")
    assert result.halted == "max_tokens"
    assert all(tool_call.children for tool_call in result.tool_results("subagent")[:4])
    assert 5000 < result.usage.input_tokens + result.usage.output_tokens == sum_billed_tokens(provider) <= 7000


@pytest.mark.parametrize("delegated", [False, True])
def test_usage_is_kept_across_resumes_and_counted_once(provider, delegated):
    def build_reply(body):
        if "Delegate" in body["messages"][0]["content"]:
            return call("subagent", input="Go") if len(body["messages"]) == 2 else "Done."
        return [text("Let me think. " * 60), call("save_row", n=len(body["messages"]))]

    def create_root_agent():
        limits = {"policy": APPROVE_WRITES, "budget": {"max_tokens": 4000}}
        if not delegated:
            return create_agent(provider, tools=[save_row], **limits)
        return create_agent(
            provider,
            instructions="Delegate.",
            tools=[create_agent(provider, name="subagent", tools=[save_row])],
            **limits,
        )

    provider.script(build_reply)
    result, pause_count = create_root_agent().run("Go"), 0
    while result.pending:
        result, pause_count = create_root_agent().resume(result.run_id, decide_all(result)), pause_count + 1
        assert result.usage.input_tokens + result.usage.output_tokens == sum_billed_tokens(provider) <= 4000
    assert pause_count >= 3
    assert result.tool_results()[0].status == ("failed" if delegated else "ok")


def test_an_attempt_that_may_have_been_billed_counts_in_full(provider):
    provider.script(lambda _: dropped("word " * 400))
    result = create_agent(provider, max_output_tokens=500, budget={"max_tokens": 2000}).run("Go")
    assert result.halted == "max_tokens"
    assert len(provider.requests) == 2


def test_a_reply_without_usage_counts_as_its_whole_reservation(provider):
    provider.script(lambda body: text(None, calls=call("read_row", n=len(body["messages"])).calls, usage=False))
    result = create_agent(provider, max_output_tokens=500, budget={"max_tokens": 2000}).run("Go")
    assert result.halted == "max_tokens"
    assert sum(request["max_completion_tokens"] for request in provider.requests) < 2000


def test_a_reply_aborted_by_a_sub_agents_timeout_still_counts(provider):
    provider.script(call("subagent", input="Go"), slow(30, text("Late.", usage=usage(1, 1))))
    subagent = tool(create_agent(provider, name="subagent"), timeout=1)
    assert create_agent(provider, tools=[subagent], budget={"max_tokens": 2000}).run("Go").halted == "max_tokens"


def test_tool_calls_stop_at_the_limit_even_within_a_reply():
    result = create_scripted_agent(
        [testing.call("read_row", n=n) for n in range(5)], tools=[read_row], budget={"max_tool_calls": 3}
    ).run()
    assert (result.halted, result.tool_calls) == ("max_tool_calls", 3)
    assert [tool_call.status for tool_call in result.calls] == ["ok"] * 3 + ["not_run"] * 2
    assert "result 2" in result.output


def test_the_last_allowed_call_may_still_be_followed_by_an_answer():
    result = create_scripted_agent(
        testing.call("read_row"), "Done.", tools=[read_row], budget={"max_tool_calls": 1}
    ).run()
    assert (result.halted, result.output) == (None, "Done.")


def test_sub_agents_calls_count_against_the_parent_across_pauses():
    subagent = create_scripted_agent(
        lambda messages: testing.call("save_row", n=len(messages)), name="subagent", tools=[save_row]
    )
    replies = testing.call("subagent", input="Go"), testing.call("read_row")
    parent = create_scripted_agent(
        *replies, tools=[subagent, read_row], policy=APPROVE_WRITES, budget={"max_tool_calls": 3}
    )
    result = parent.run()
    while result.pending:
        result = parent.resume(result.run_id, decide_all(result))
    assert result.halted == "max_tool_calls"
    assert [tool_call.status for tool_call in result.tool_results("save_row", recursive=True)] == [
        "ok",
        "ok",
        "not_run",
    ]


@pytest.mark.parametrize(("side_effect", "status"), [("read", "failed"), ("write", "unknown")])
def test_the_deadline_aborts_a_call_and_returns_partial_results(side_effect, status):
    async def hang():
        await asyncio.sleep(60)

    tools = [read_row, tool(hang, side_effect=side_effect)]
    result = create_scripted_agent(
        testing.call("read_row", n=7), testing.call("hang"), tools=tools, budget={"max_seconds": 1.5}
    ).run()
    assert result.halted == "deadline"
    assert [tool_call.status for tool_call in result.calls] == ["ok", status]
    assert result.doubtful == (("hang",) if status == "unknown" else ())
    assert "result 7" in result.output


def test_the_parents_deadline_aborts_a_sub_agents_model_call(provider):
    provider.script(call("subagent", input="Go"), slow(60, "Late."))
    result = create_agent(provider, tools=[create_agent(provider, name="subagent")], budget={"max_seconds": 1.5}).run(
        "Go"
    )
    assert result.halted == "deadline"


def test_time_spent_paused_does_not_count_and_time_spent_running_does():
    @tool(side_effect="write")
    async def work(n: int):
        await asyncio.sleep(1.2)

    replies = testing.call("work", n=1), testing.call("work", n=2)
    agent = create_scripted_agent(*replies, tools=[work], policy=APPROVE_WRITES, budget={"max_seconds": 2.3})
    run_id = agent.run().run_id
    time.sleep(1.2)
    paused = agent.resume(run_id, APPROVE)
    assert paused.halted == "awaiting_approval"
    assert agent.resume(run_id, decide_all(paused)).halted == "deadline"


@pytest.mark.parametrize("period", [1, 2])
def test_a_loop_gets_a_reminder_at_three_repeats_and_halts_at_five(period):
    agent = create_scripted_agent(
        lambda messages: testing.call("read_row", n=len(messages) // 2 % period), tools=[read_row]
    )
    result = agent.run("Go")
    assert (result.halted, result.tool_calls) == ("loop_detected", 4 * period + 1)
    assert get_last_message(agent, 1) == get_last_message(agent, 1 + period) != get_last_message(agent, 1 + 2 * period)
    assert "result" in result.output


@pytest.mark.parametrize(
    "poll", [tool(lambda: "busy", name="poll", repeatable=True), tool(lambda: time.time(), name="poll")]
)
def test_a_repeatable_tool_or_a_changing_result_is_not_a_loop(poll):
    result = create_scripted_agent(*[testing.call("poll")] * 7, "Done.", tools=[poll]).run()
    assert (result.halted, result.tool_calls) == (None, 7)
