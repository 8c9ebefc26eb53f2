import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwright import Agent, RunError, tool
from loopwright.testing import call
from support.bank import create_teller, start_process
from support.http_api import CLOSE_CONNECTION
from support.provider import call as say_call
from support.provider import slow
from support.scripted import create_scripted_agent
from support.subprocesses import APPROVE_WRITES, cancel_teller, run_teller

THREE = [[call("bank_pay", to=payee) for payee in ("ann", "bob", "cy")], "Done."]


def list_statuses(result):
    return [item.status for item in result.tool_results("bank_pay", recursive=True)]


@pytest.mark.parametrize("how", ["by id", "by task", "from a thread"])
async def test_a_cancelled_run_stops_at_once_and_leaves_a_history_that_a_provider_accepts(provider, how):
    started = asyncio.Event()

    @tool(side_effect="read")
    async def hang():
        started.set()
        await asyncio.sleep(600)

    tools = [hang, tool(lambda: "Seen.", name="look", side_effect="read")]
    agent = Agent(name="a", instructions="Help.", tools=tools, memory_key="k", **provider.settings)
    provider.script(say_call("look"), [say_call("hang"), say_call("look")], "Hello again.")
    task = asyncio.create_task(agent.arun("Go", run_id="job"))
    await started.wait()
    if how == "by task":
        task.cancel()
    elif how == "by id":
        agent.cancel("job")
    else:
        await asyncio.to_thread(agent.cancel, "job")
    await asyncio.wait([task], timeout=20)

    result = await agent.aresume("job")
    assert (result.halted, task.cancelled()) == ("cancelled", how == "by task")
    assert "Seen." in result.output
    assert (await agent.arun("Again")).memory["turns"] == 1
    assert [message["role"] for message in provider.requests[-1]["messages"]].count("tool") == 3


def test_a_run_without_storage_is_cancelled_during_its_sub_agents_model_call(provider):
    asked = threading.Event()
    provider.script(say_call("helper", input="Go"), lambda _: asked.set() or slow(600, "Late."))
    helper = Agent(name="helper", instructions="Help.", **provider.settings)
    agent = Agent(instructions="Delegate.", tools=[helper], storage=None, **provider.settings)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run, "Go", run_id="job")
        assert asked.wait(30)
        agent.cancel("job")
        assert running.result(20).halted == "cancelled"


def test_another_process_cancels_a_write_in_flight_and_its_outcome_is_unknown(bank, storage_url):
    arrived, ended = threading.Event(), threading.Event()
    bank.faults = [lambda pay: pay(), lambda pay: arrived.set() or (ended.wait(60) and CLOSE_CONNECTION)]
    process = start_process(run_teller, bank.url, "job", THREE, {"storage": storage_url})
    assert arrived.wait(60)
    agent = create_teller(bank.url, storage=storage_url)
    agent.cancel("job")
    process.join(20)
    ended.set()
    result = agent.resume("job")
    assert (result.halted, list_statuses(result)) == ("cancelled", ["ok", "unknown", "not_run"])


@pytest.mark.parametrize("policy", [{}, APPROVE_WRITES])
def test_once_cancel_has_returned_the_run_neither_writes_nor_pauses(bank, storage_url, policy, monkeypatch):
    monkeypatch.setattr("loopwright.runtime.recorder.HEARTBEAT_SECONDS", 600)

    def reply(_):
        start_process(cancel_teller, bank.url, "job", storage_url).join(60)
        return THREE[0]

    result = create_teller(bank.url, reply, storage=storage_url, policy=policy).run("Go", run_id="job")
    assert (result.halted, list_statuses(result), bank.paid) == ("cancelled", ["not_run"] * 3, [])


def test_a_cancelled_paused_run_ends_and_a_later_approval_runs_nothing(bank, storage_url):
    agent = create_teller(bank.url, THREE[0], "Hello.", storage=storage_url, policy=APPROVE_WRITES, memory_key="k")
    run_id = agent.run("Go").run_id
    agent.cancel(run_id)
    assert agent.timeline(run_id)[-1].result.halted == "cancelled"
    result = agent.resume(run_id, [{"type": "approve"}] * 3)
    assert (result.halted, result.pending, list_statuses(result), bank.paid) == ("cancelled", None, ["not_run"] * 3, [])
    assert agent.run("Again").memory["turns"] == 1


def test_cancelling_a_paused_run_reports_what_its_sub_agent_had_done(bank, storage_url):
    policy = {"rules": [{"tool": "bank_pay", "when": {"to": "bob"}, "action": "require_approval"}]}
    helper = create_teller(bank.url, *THREE[0], policy=policy)
    top = create_scripted_agent(call("teller", input="Go"), tools=[helper], storage=storage_url)
    run_id = top.run("Go").run_id
    top.cancel(run_id)
    result = top.resume(run_id)
    assert (result.halted, list_statuses(result), bank.paid) == ("cancelled", ["ok", "not_run"], ["ann"])


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("resumed_first", [False, True])
def test_cancelling_a_crashed_run_reports_each_write_as_the_ledger_has_it(
    bank, crash, storage_url, delegated, resumed_first
):
    crash(run_teller, "job", THREE, {"storage": storage_url}, delegated, at=2)
    agent = create_teller(bank.url, storage=storage_url)
    agent = create_scripted_agent(tools=[agent], storage=storage_url) if delegated else agent
    if resumed_first:
        assert agent.resume("job").pending
    agent.cancel("job")
    result = agent.resume("job")
    assert (result.halted, list_statuses(result), bank.paid) == (
        "cancelled",
        ["ok", "unknown", "not_run"],
        ["ann", "bob"],
    )
    assert "bank.pay" in result.doubtful


def test_cancel_leaves_a_finished_run_alone_and_refuses_an_unknown_one_or_another_agents(bank):
    agent = create_teller(bank.url, "Done.", THREE[0], policy=APPROVE_WRITES)
    finished, paused = agent.run("Go"), agent.run("Pay")
    agent.cancel(finished.run_id)
    with pytest.raises(RunError, match="no run"):
        agent.cancel("unheard-of")
    with pytest.raises(RunError, match="belongs to"):
        create_scripted_agent().cancel(paused.run_id)
    assert (agent.resume(finished.run_id), agent.resume(paused.run_id)) == (finished, paused)
