"""A ceiling for each user, over runs and processes."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from loopwright import Agent, AgentError, ConfigError
from support.provider import call, dropped, stall, text, usage
from support.serving import wait_until

REPLY = text("Done.", usage=usage(100, 200))
SETTINGS = {"name": "desk", "instructions": "Help.", "max_output_tokens": 500, "model": "priced"}
SETTINGS |= {"budget": {"prices": {"priced": {"input": 10, "output": 10}}}}
WORKER = """
import asyncio, json, sys
from pathlib import Path
from loopwright import Agent

async def main(agent, count):
    await agent.arun("Warm up", user=f"warm-up-{id(agent)}")
    print(flush=True)
    input()
    print(json.dumps([r.halted for r in await asyncio.gather(*(agent.arun("Hi", user="ann") for _ in range(count)))]))

asyncio.run(main(Agent(**json.loads(sys.argv[1])), int(sys.argv[2])))
"""


def reply_within_limit(request):
    time.sleep(0.05)
    return text("Done.", usage=usage(100, min(200, request["max_completion_tokens"] - 1)))


def start_worker(settings, run_count):
    command = [sys.executable, "-c", WORKER, json.dumps(settings), str(run_count)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def count_tokens(agent, **filters):
    spent = agent.get_usage(**filters)
    return spent.input_tokens + spent.output_tokens


@pytest.fixture
def create_agent(provider):
    provider.script(reply_within_limit)
    return lambda **settings: Agent(**SETTINGS | provider.settings | settings)


def test_fifty_runs_in_four_processes_stay_under_the_ceiling(create_agent, provider, storage_url):
    settings = {"storage": storage_url, "user_budget": {"max_cost_usd": 0.06}}
    workers = [start_worker(SETTINGS | provider.settings | settings, count) for count in (13, 13, 12, 12)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    reasons = [reason for worker in workers for reason in json.loads(worker.communicate()[0])]
    billed_tokens = sum(entry["total_tokens"] for entry in provider.billed[4:])
    assert (len(reasons), set(reasons)) == (50, {None, "max_cost"})
    assert 5700 <= billed_tokens <= 6000
    assert create_agent(**settings).get_usage(user="ann").cost_usd == pytest.approx(billed_tokens / 1e5)


def test_ceiling_is_per_user_and_survives_forget_and_prune(create_agent, storage_url):
    agent = create_agent(storage=storage_url, user_budget={"max_tokens": 700}, memory_key="{{user}}")
    assert [agent.run("Hi", user="ann").halted for _ in range(2)] == [None, None]
    agent.forget("ann")
    agent.definition.storage.prune(0)
    result = agent.run("Hi", user="ann")
    assert (result.halted, result.ai_calls) == ("max_tokens", 0)
    assert "user_budget.max_tokens is 700 and the user has used 600 this month" in result.reason
    assert agent.run("Hi", user="bob").halted is None
    assert (count_tokens(agent, user="ann"), count_tokens(agent)) == (600, 900)


@pytest.mark.parametrize(
    ("period", "days", "expected"), [("day", 1, None), ("month", 1, "max_tokens"), ("month", 31, None)]
)
def test_ceiling_resets_with_its_period(create_agent, monkeypatch, period, days, expected):
    agent, start = create_agent(user_budget={"max_tokens": 400, "period": period}), datetime(2027, 3, 1, 23, tzinfo=UTC)
    monkeypatch.setattr(time, "time", start.timestamp)
    assert agent.run("Hi", user="ann").halted is None
    monkeypatch.setattr(time, "time", (start + timedelta(days=days, hours=-22)).timestamp)
    assert agent.run("Hi", user="ann").halted == expected


def test_subagents_spend_the_users_budget(create_agent, provider):
    provider.script(call("helper", input="Go"), REPLY)
    agent = create_agent(user_budget={"max_tokens": 700}, tools=[create_agent(name="helper")])
    result = agent.run("Hi", user="ann")
    assert result.halted == "max_tokens"
    assert agent.get_usage(user="ann").input_tokens == result.usage.input_tokens > 100


def test_attempt_that_may_have_been_billed_is_charged(create_agent, provider):
    provider.script(dropped("A false start"))
    agent = create_agent(user_budget={"max_tokens": 1000})
    assert agent.run("Hi", user="ann", on_event=lambda event: None).halted == "max_tokens"
    assert count_tokens(agent, user="ann") > 600


def test_reservation_of_a_crashed_process_stays_charged_and_blocks_nobody(create_agent, provider):
    provider.script(REPLY, stall(), REPLY)
    settings = {"user_budget": {"max_tokens": 1000}}
    with start_worker(SETTINGS | provider.settings | settings, 1) as worker:
        print(file=worker.stdin, flush=True)
        wait_until(lambda: len(provider.requests) == 2)
        worker.kill()
    assert create_agent(**settings).run("Hi", user="ann").halted is None
    assert provider.requests[-1]["max_completion_tokens"] < 300


def test_no_model_is_called_without_a_user_or_without_storage(create_agent, provider):
    agent = create_agent(user_budget={"max_tokens": 1000})
    for start_run in agent.run, lambda input: agent.graph.invoke({"input": input}):
        with pytest.raises(ConfigError, match="user_budget needs the run's user"):
            start_run("Hi")
    Path("damaged.db").write_text("This is not a database." * 100)
    with pytest.raises(AgentError, match="Cannot use the storage"):
        create_agent(user_budget={"max_tokens": 1000}, storage="sqlite:///damaged.db").run("Hi", user="ann")
    assert provider.requests == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"user_budget": {"period": "day"}}, "needs `max_cost_usd` or `max_tokens`"),
        ({"user_budget": {"max_tokens": 1}, "storage": None}, "needs `storage`"),
        ({"user_budget": {"max_cost_usd": 1}, "model": "unknown"}, "user_budget.max_cost_usd needs the price"),
    ],
)
def test_unenforceable_ceiling_is_refused(create_agent, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        create_agent(**settings)


def test_usage_is_reported_without_a_user_budget(create_agent, storage_url):
    agent, today = create_agent(storage=storage_url, guardrails={"input": "pii"}), datetime.now(UTC).date()
    assert count_tokens(agent, user="ann") == 0
    result = agent.run("Hi", user="ann")
    agent.run("Hi", user="bob")
    assert agent.get_usage(user="ann", since=today - timedelta(1)) == result.usage
    assert (count_tokens(agent), count_tokens(agent, since=today + timedelta(2))) == (600, 0)


def test_runs_command_lists_a_users_runs_and_spend(create_agent, provider):
    Path("desk.yaml").write_text(yaml.safe_dump(SETTINGS | provider.settings | {"user_budget": {"max_tokens": 9000}}))
    for user in "ann", "anna":
        Agent.from_file("desk.yaml").run("Hi", user=user, run_id=f"run-of-{user}!")
    output = subprocess.check_output([sys.executable, "-m", "loopwright", "runs", "--user", "ann"], text=True)
    assert "run-of-ann!" in output and "run-of-anna!" not in output
    assert "desk: today 300 tokens, $0.003" in output
