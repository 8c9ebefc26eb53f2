"""Continuing a run that a limit halted or that failed, and a budget for one run."""

import asyncio
import time
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from loopwright import Agent, AgentError, ConfigError, RunError, tool
from loopwright.core.errors import StorageError
from loopwright.storage.locks import get_run_lock_name
from loopwright.testing import ScriptedModel, call
from support.decisions import decide_all

THREAD = {"configurable": {"thread_id": "thread"}}
USAGE = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}


class Payroll:
    """Creates agents that pay four invoices, one in each iteration. The model fails once at `outage_at`."""

    def __init__(self):
        self.paid, self.outage_at, self.delay_seconds = [], None, 0
        self.model = ScriptedModel([self.build_reply], name="scripted")

    def build_reply(self, messages):
        paid_count = sum(message.text == "paid" for message in messages)
        if paid_count == self.outage_at:
            self.outage_at = None
            return ValueError("The provider is down.")
        if paid_count == 2:
            time.sleep(self.delay_seconds)
        if paid_count == 4 or not self.model.offered[-1]:
            return AIMessage(f"Paid {paid_count}.", usage_metadata=USAGE)
        tool_call = call("pay", invoice=paid_count) | {"id": f"call_{len(self.model.requests)}"}
        return AIMessage("", tool_calls=[tool_call], usage_metadata=USAGE)

    def create_agent(self, side_effect="write", **settings):
        @tool(side_effect=side_effect)
        def pay(invoice: int) -> str:
            """Pay an invoice."""
            self.paid.append(invoice)
            return "paid"

        return Agent(**{"name": "payroll", "instructions": "Pay.", "tools": [pay], "model": self.model} | settings)

    def create_graph(self, **settings):
        return self.create_agent(**settings).graph.copy({"checkpointer": InMemorySaver()})


@pytest.fixture
def payroll():
    return Payroll()


def fail_third_claim(agent, payroll, monkeypatch):
    ledger, errors = agent.definition.storage.ledger, [StorageError("The disk is full.")]
    store_claim = ledger.claim

    def claim_write(*arguments):
        if len(payroll.paid) == 2 and errors:
            raise errors.pop()
        return store_claim(*arguments)

    monkeypatch.setattr(ledger, "claim", claim_write)


def has_checkpoint(agent, run_id):
    return bool(agent.definition.storage.checkpointer.get_values(run_id))


@pytest.mark.parametrize("settings", [{}, {"side_effect": "read"}, {"show_steps_to_user": False}])
def test_extra_iterations_continue_with_the_history(payroll, storage_url, settings):
    settings = settings | {"max_iterations": 2, "storage": storage_url}
    halted = payroll.create_agent(**settings).run("Go")
    agent = payroll.create_agent(**settings)
    assert (halted.halted, halted.output) == ("max_iterations", "Paid 2.")
    assert agent.resume(halted.run_id) == halted
    assert agent.resume(halted.run_id, extra_iterations=1).output == "Paid 3."

    result = agent.resume(halted.run_id, extra_iterations=5)
    assert (result.output, result.halted, result.iterations, payroll.paid) == ("Paid 4.", None, 4, [0, 1, 2, 3])
    assert result.usage.input_tokens == 1000 * len(payroll.model.requests)
    assert not any("Paid" in m.text or "no tools" in m.text for m in payroll.model.requests[-1])
    assert not has_checkpoint(agent, result.run_id)


@pytest.mark.parametrize(
    ("key", "limit", "halted"),
    [("max_tool_calls", 2, "max_tool_calls"), ("max_tokens", 2000, "max_tokens"), ("max_seconds", 1, "deadline")],
)
def test_higher_budget_continues_a_run_with_its_own_budget(payroll, key, limit, halted):
    agent, payroll.delay_seconds = payroll.create_agent(), 1.1 * (halted == "deadline")
    first = agent.run("Go", budget={key: limit})
    assert first.halted == halted
    with pytest.raises(RunError, match=f"higher {key}"):
        agent.resume(first.run_id, extra_iterations=1)
    assert agent.resume(first.run_id, budget={key: 1_000_000}).output == "Paid 4."
    assert payroll.paid == [0, 1, 2, 3]


def test_higher_max_cost_continues_and_counts_the_earlier_cost(payroll, storage_url):
    settings = {"budget": {"max_cost_usd": 2.5, "prices": {"scripted": {"input": 1000, "output": 0}}}}
    first = payroll.create_agent(storage=storage_url, **settings).run("Go")
    agent = payroll.create_agent(storage=storage_url, **settings)
    assert first.halted == "max_cost"
    with pytest.raises(RunError, match="higher max_cost_usd"):
        agent.resume(first.run_id, budget={"max_cost_usd": 1})

    second = agent.resume(first.run_id, budget={"max_cost_usd": 3.5})
    assert (second.halted, second.ai_calls) == ("max_cost", first.ai_calls + 1)
    result = agent.resume(first.run_id, budget={"max_cost_usd": 100})
    assert (result.output, payroll.paid) == ("Paid 4.", [0, 1, 2, 3])
    assert result.usage.cost_usd == pytest.approx(len(payroll.model.requests))


def test_run_budget_only_lowers_and_covers_subagents(payroll):
    assert payroll.create_agent(budget={"max_tool_calls": 1}).run("Go", budget={"maxToolCalls": 9}).tool_calls == 1
    payroll.paid.clear()
    model = ScriptedModel([call("payroll", input="Go"), "Done."])
    Agent(instructions="Lead.", tools=[payroll.create_agent()], model=model).run("Go", budget={"max_tool_calls": 3})
    assert payroll.paid == [0, 1]


def test_run_budget_lasts_through_a_pause(payroll):
    agent = payroll.create_agent(policy={"rules": [{"when": {"invoice": 0}, "action": "require_approval"}]})
    paused = agent.run("Go", budget={"max_tool_calls": 2})
    with pytest.raises(RunError, match="awaiting_approval"):
        agent.resume(paused.run_id, extra_iterations=1)
    assert agent.resume(paused.run_id, decide_all(paused)).halted == "max_tool_calls"


@pytest.mark.parametrize("budget", [{"max_tokens": -1}, {"prices": {}}, {"max_cost_usd": 1}, 5])
def test_invalid_or_unpriced_budget_is_refused_before_a_model_call(payroll, budget):
    with pytest.raises(ConfigError):
        payroll.create_agent().run("Go", budget=budget)
    assert payroll.model.requests == []


def test_continuation_that_cannot_apply_is_refused(payroll):
    agent = payroll.create_agent(max_iterations=2)
    run_id = agent.run("Go").run_id
    with pytest.raises(RunError, match="iteration_ceiling=25"):
        agent.resume(run_id, extra_iterations=26)
    with pytest.raises(RunError, match="Give extra_iterations"):
        agent.resume(run_id, budget={"max_tokens": 10_000})
    with pytest.raises(ConfigError, match="extra_iterations"):
        agent.resume(run_id, extra_iterations=0)
    assert agent.resume(run_id, extra_iterations=25).halted is None
    with pytest.raises(RunError, match="Cannot continue"):
        agent.resume(run_id, extra_iterations=1)


@pytest.mark.parametrize("outage_at", [0, 2])
def test_provider_failure_is_retried_with_the_same_request(payroll, outage_at):
    agent, payroll.outage_at = payroll.create_agent(), outage_at
    for _ in range(2):  # A repeated run id only replays the failure.
        with pytest.raises(AgentError, match="provider is down"):
            agent.run("Go", run_id="job")
    assert (agent.resume("job").output, payroll.paid) == ("Paid 4.", [0, 1, 2, 3])
    assert payroll.model.requests[outage_at] == payroll.model.requests[outage_at + 1]


@pytest.mark.parametrize("is_halted", [False, True])
def test_run_is_not_continued_while_another_caller_holds_its_lock(payroll, storage_url, is_halted):
    agent = payroll.create_agent(max_iterations=2 if is_halted else 9, storage=storage_url)
    payroll.outage_at, limits = (None, {"extra_iterations": 5}) if is_halted else (2, {})
    with suppress(AgentError):
        agent.run("Go", run_id="job")
    lock = agent.definition.storage.locks.acquire(get_run_lock_name("job"))  # As a caller that has just opened it.
    with pytest.raises(RunError, match="running"):
        agent.resume("job", **limits)
    lock.release()
    assert (agent.resume("job", **limits).output, payroll.paid) == ("Paid 4.", [0, 1, 2, 3])


def test_storage_failure_is_retried(payroll, monkeypatch):
    agent = payroll.create_agent()
    fail_third_claim(agent, payroll, monkeypatch)
    with pytest.raises(StorageError):
        agent.run("Go", run_id="job")
    assert (agent.resume("job").output, payroll.paid) == ("Paid 4.", [0, 1, 2, 3])


def test_crash_before_the_first_continued_step_leaves_the_run_halted(payroll):
    agent = payroll.create_agent(max_iterations=2)
    halted = agent.run("Go")
    agent.definition.storage.runs.update(halted.run_id, status="running", halted=None)
    assert agent.resume(halted.run_id).output == halted.output
    assert agent.resume(halted.run_id, extra_iterations=2).output == "Paid 4."


def test_memory_holds_a_continued_turn_once(payroll):
    agent = payroll.create_agent(max_iterations=2, memory_key="ann")
    agent.resume(agent.run("Go").run_id, extra_iterations=2)
    assert agent.run("Again").memory["turns"] == 1
    texts = [message.text for message in payroll.model.requests[-1] if message.type != "tool" and message.text]
    assert texts[1:] == ["Go", "Paid 4.", "Again"]


@pytest.mark.parametrize("erase", [lambda agent: agent.forget("ann"), lambda agent: agent.definition.storage.prune(0)])
def test_erased_run_has_no_checkpoint_and_cannot_continue(payroll, storage_url, erase):
    agent = payroll.create_agent(max_iterations=2, memory_key="ann", storage=storage_url)
    run_id = agent.run("Go").run_id
    assert (has_checkpoint(agent, run_id), bool(erase(agent)), has_checkpoint(agent, run_id)) == (True, True, False)
    with pytest.raises(RunError):
        agent.resume(run_id, extra_iterations=1)


def test_thread_continues_through_the_context(payroll):
    graph = payroll.create_graph(max_iterations=2)
    halted = graph.invoke({"input": "Go"}, THREAD)
    context = {"resume": {"extra_iterations": 2}}
    with pytest.raises(RunError, match="takes no input"):
        graph.invoke({"input": "More"}, THREAD, context=context)
    with pytest.raises(RunError, match=r"max_iterations=2\. Give at most 2"):
        graph.invoke({}, THREAD, context={"resume": {"extra_iterations": 3}})
    state = graph.invoke({}, THREAD, context=context)
    assert (state["output"], state["halted"], state["runId"]) == ("Paid 4.", None, halted["runId"])
    assert ("Paid 2." in [message.text for message in state["messages"]], payroll.paid) == (False, [0, 1, 2, 3])


def test_client_adds_at_most_the_budget_of_a_new_run(payroll):
    graph = payroll.create_graph(budget={"max_tool_calls": 3})
    assert graph.invoke({"input": "Go"}, THREAD, context={"budget": {"max_tool_calls": 1}})["toolCalls"] == 1
    with pytest.raises(RunError, match="is above 4"):
        graph.invoke({}, THREAD, context={"resume": {"budget": {"max_tool_calls": 5}}})
    assert graph.invoke({}, THREAD, context={"resume": {"budget": {"max_tool_calls": 4}}})["output"] == "Paid 4."


@pytest.mark.parametrize("is_nested", [False, True])
def test_thread_retries_a_provider_failure(payroll, is_nested):
    graph, payroll.outage_at = payroll.create_graph(), 2
    if is_nested:
        builder = StateGraph(MessagesState).add_node("pay", payroll.create_agent().graph).add_edge(START, "pay")
        graph = builder.compile(checkpointer=InMemorySaver())
    with pytest.raises(AgentError, match="provider is down"):
        graph.invoke({"messages": "Go"}, THREAD)
    assert (asyncio.run(graph.ainvoke(None, THREAD))["messages"][-1].text, payroll.paid) == ("Paid 4.", [0, 1, 2, 3])


def test_thread_retries_a_storage_failure(payroll, monkeypatch):
    agent = payroll.create_agent()
    graph = agent.graph.copy({"checkpointer": InMemorySaver()})
    fail_third_claim(agent, payroll, monkeypatch)
    with pytest.raises(StorageError):
        graph.invoke({"input": "Go"}, THREAD)
    assert (graph.invoke(None, THREAD)["output"], payroll.paid) == ("Paid 4.", [0, 1, 2, 3])
