"""`expires_after` on a rule."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwright import Agent, ConfigError, tool
from loopwright.testing import ScriptedModel, call
from support.decisions import decide_all

THREAD = {"configurable": {"thread_id": "thread"}}
REFUND = call("refund", amount=5)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def create_agent(refunds):
    @tool(side_effect="write")
    def refund(amount: int) -> str:
        """Refund an amount."""
        refunds.append(amount)
        return "refunded"

    def create_agent(*rules, calls=REFUND, **settings):
        model = ScriptedModel([lambda messages: " ".join(m.text for m in messages if m.type == "tool") or calls])
        policy = {"rules": [{"tool": "refund", "action": "require_approval"} | rule for rule in rules]}
        return Agent(**{"instructions": "Help.", "tools": [refund], "model": model, "policy": policy} | settings)

    return create_agent


def get_remaining_seconds(request):
    return (datetime.fromisoformat(request["expires_at"]) - datetime.now(UTC)).total_seconds()


def wait_for_expiry(request):
    time.sleep(max(get_remaining_seconds(request), 0) + 0.01)


@pytest.mark.parametrize("duration", [7200, "2h", "120 m", timedelta(hours=2)])
def test_shortest_expiry_is_shown_and_a_timely_approval_runs(create_agent, refunds, duration):
    agent = create_agent({}, {"expires_after": "7d"}, {"expires_after": duration})
    paused = agent.run("Go")
    assert get_remaining_seconds(paused.pending[0]) == pytest.approx(7200, abs=60)
    assert agent.resume(paused.run_id) == paused
    assert (agent.resume(paused.run_id, decide_all(paused)).output, refunds) == ("refunded", [5])


@pytest.mark.parametrize("is_delegated", [False, True])
@pytest.mark.parametrize("is_approved", [False, True])
def test_expired_request_is_rejected(create_agent, refunds, is_approved, is_delegated):
    agent = create_agent({"expires_after": 1}, name="clerk")
    if is_delegated:
        agent = create_agent(calls=call("clerk", input="Go"), tools=[agent])
    paused = agent.run("Go")
    wait_for_expiry(paused.pending[0])
    result = agent.resume(paused.run_id, decide_all(paused) if is_approved else None)
    assert (result.halted, "expired" in result.output, refunds) == (None, True, [])
    assert result.tool_results("refund", recursive=True)[0].status == "rejected"


def test_other_requests_stay_open(create_agent, refunds):
    agent = create_agent({}, {"when": {"amount": 5}, "expires_after": 0.2}, calls=[REFUND, call("refund", amount=6)])
    paused = agent.run("Go")
    wait_for_expiry(paused.pending[0])
    assert agent.resume(paused.run_id).halted == "awaiting_approval"
    agent.resume(paused.run_id, decide_all(paused))
    assert refunds == [6]


@pytest.mark.parametrize("input", [None, Command(resume={"decisions": [{"type": "approve"}]})])
def test_expired_request_is_rejected_on_a_thread(create_agent, refunds, input):
    graph = create_agent({"expires_after": 1}).graph.copy({"checkpointer": InMemorySaver()})
    wait_for_expiry(graph.invoke({"input": "Go"}, THREAD)["pending"][0])
    assert ("expired" in graph.invoke(input, THREAD)["output"], refunds) == (True, [])


@pytest.mark.parametrize(
    "rule", [{"expires_after": value} for value in (0, "soon", True, 1e30)] + [{"expires_after": 5, "action": "deny"}]
)
def test_invalid_expiry_is_refused(create_agent, rule):
    with pytest.raises(ConfigError, match="expires_after"):
        create_agent(rule)
