import threading
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

from loopwright import AgentError, RunError, ToolContext, ToolError, tool
from loopwright.core.errors import StorageError
from loopwright.testing import call
from support.bank import create_teller, script_by_index, start_process
from support.decisions import decide_all
from support.http_api import CLOSE_CONNECTION, MockResponse
from support.scripted import create_scripted_agent
from support.subprocesses import resume_teller, run_teller

APPROVE, REJECT = [{"type": "approve"}], [{"type": "reject"}]
CONFIRM = [{"type": "respond"}]
DATABASE = Path(".loopwright/state.db")


def call_pay(to):
    return call("bank_pay", to=to)


def list_statuses(result):
    return [item.status for item in result.tool_results("bank_pay", recursive=True)]


def respond_after_payment(answer):
    return lambda pay: pay() and answer


@pytest.fixture
def create_agent(bank, storage_url):
    return lambda *replies, **settings: create_teller(bank.url, *replies, storage=storage_url, **settings)


@pytest.mark.parametrize(("repeatable", "times"), [(False, 1), (True, 3)])
def test_an_identical_write_gets_the_earlier_result_unless_it_is_repeatable(bank, create_agent, repeatable, times):
    result = create_agent(
        [call_pay("ann"), call_pay("ann")], call_pay("ann"), "Done.", pay={"repeatable": repeatable}
    ).run("Go")
    assert bank.paid == ["ann"] * times
    assert result.calls[-1].result == {"receipt": times}


@pytest.mark.parametrize("fault", ["time-out", "reset", "5xx"])
def test_a_write_whose_outcome_is_unknown_is_not_sent_again_without_approval(bank, create_agent, fault):
    late = threading.Event()
    faults = {"reset": respond_after_payment(CLOSE_CONNECTION), "5xx": respond_after_payment(MockResponse(status=502))}
    bank.faults = [faults.get(fault, lambda pay: pay() and late.wait(30) and CLOSE_CONNECTION)]
    agent = create_agent([call_pay("ann"), call_pay("bob")], call_pay("bob"), "Done.", pay={"timeout": 1})
    paused = agent.run("Go")
    late.set()
    assert (list_statuses(paused), paused.doubtful, bank.paid) == (["unknown", "not_run"], ("bank.pay",), ["ann"])
    assert paused.pending[0]["args"] == {"to": "bob"}
    assert (agent.resume(paused.run_id, APPROVE).output, bank.paid) == ("Done.", ["ann", "bob"])


def test_a_write_that_was_refused_or_that_raised_has_simply_failed(bank, create_agent):
    def explode():
        raise ConnectionError("No route.")

    bank.faults = [lambda _: MockResponse(status=409)]
    tools = ["bank.pay", tool(explode, side_effect="write")]
    result = create_agent(call_pay("ann"), call_pay("ann"), call("explode"), call("explode"), "Done.", tools=tools).run(
        "Go"
    )
    assert [item.status for item in result.calls] == ["failed", "ok", "failed", "failed"]
    assert not result.doubtful


def test_a_fresh_sub_agent_does_not_clear_the_doubt(bank, create_agent):
    bank.faults = [respond_after_payment(CLOSE_CONNECTION)]
    helper = create_agent(call_pay("ann"), "Unsure.", call_pay("ann"))
    top = create_agent(call("teller", input="Pay"), call("teller", input="Try again"), name="top", tools=[helper])
    assert (top.run("Go").halted, bank.paid) == ("awaiting_approval", ["ann"])


def test_an_idempotent_write_keeps_its_key_until_its_outcome_is_known(bank, create_agent):
    bank.faults = [lambda _: CLOSE_CONNECTION, lambda _: CLOSE_CONNECTION, lambda _: MockResponse(status=409)]
    agent = create_agent(
        call_pay("ann"),
        call_pay("ann"),
        call_pay("ann"),
        call_pay("bob"),
        "Done.",
        pay={"idempotent": True, "retries": 1},
    )
    result = agent.run("Go")
    assert (list_statuses(result), result.doubtful) == (["unknown", "unknown", "ok", "ok"], ())
    assert len(set(bank.keys[:4])) == 1
    assert bank.keys[4] not in (None, bank.keys[0])


def test_an_idempotent_write_left_unknown_is_reported(bank, create_agent):
    bank.faults = [lambda _: CLOSE_CONNECTION]
    assert create_agent(call_pay("ann"), "Done.", pay={"idempotent": True, "retries": 0}).run("Go").doubtful == (
        "bank_pay",
    )


def test_only_one_of_two_repeatable_calls_takes_over_an_unknown_ones_key(bank, create_agent):
    bank.faults = [lambda _: CLOSE_CONNECTION]
    settings = {"idempotent": True, "repeatable": True, "retries": 0}
    create_agent(call_pay("ann"), [call_pay("ann"), call_pay("ann")], "Done.", pay=settings).run("Go")
    assert bank.paid == ["ann", "ann"]
    assert bank.keys[0] == bank.keys[1] != bank.keys[2]


THREE = [[call_pay("ann"), call_pay("bob"), call_pay("cy")], "Done."]


@pytest.mark.parametrize(("happened", "decisions"), [(True, CONFIRM), (False, APPROVE)])
def test_after_a_crash_a_person_records_that_it_happened_or_has_it_sent_again(
    bank, create_agent, crash, storage_url, happened, decisions
):
    crash(run_teller, "job", THREE, {"storage": storage_url}, at=2, paid=happened)
    agent = create_agent(script_by_index(*THREE))
    [request] = agent.resume("job").pending
    assert (request["args"], request["allowed_decisions"]) == ({"to": "bob"}, ["approve", "reject", "respond"])
    result = agent.resume("job", decisions)
    assert (list_statuses(result), result.doubtful, bank.paid) == (["ok"] * 3, (), ["ann", "bob", "cy"])


def test_a_crash_during_the_second_sending_asks_again_and_the_approval_is_not_used_twice(
    bank, create_agent, crash, storage_url
):
    crash(run_teller, "job", THREE, {"storage": storage_url}, paid=False)
    agent = create_agent(script_by_index(*THREE))
    decisions = [{"type": "approve", "id": agent.resume("job").pending[0]["id"]}]
    crash(resume_teller, "job", decisions, {"storage": storage_url})
    for _ in range(2):
        assert (agent.resume("job", decisions).halted, bank.paid) == ("awaiting_approval", ["ann"])


def test_after_a_crash_an_idempotent_write_is_sent_again_with_its_key(bank, create_agent, crash, storage_url):
    crash(run_teller, "job", THREE, {"storage": storage_url, "pay": {"idempotent": True}}, at=2, paid=False)
    assert create_agent(script_by_index(*THREE), pay={"idempotent": True}).resume("job").output == "Done."
    assert bank.paid == ["ann", "bob", "cy"]
    assert bank.keys[1] == bank.keys[2]


def test_a_call_sent_again_after_a_crash_has_the_same_key(bank, create_agent, crash, storage_url):
    crash(run_teller, "job", THREE, {"storage": storage_url, "pay": {"idempotent": True}})

    def bank_pay(to: str, context: ToolContext):
        return context.idempotency_key

    agent = create_agent(script_by_index(*THREE), tools=[tool(bank_pay, side_effect="write")])
    assert agent.resume("job").pending
    assert agent.resume("job", APPROVE).calls[0].result == bank.keys[0]


def test_a_write_that_was_made_is_reported_even_if_todays_policy_denies_it(create_agent, crash, storage_url):
    crash(run_teller, "job", THREE, {"storage": storage_url})
    result = create_agent(policy={"default": "deny"}).resume("job")
    assert (result.halted, result.doubtful) == ("policy_denied", ("bank_pay",))


def test_restrictions_and_the_count_of_calls_hold_after_a_crash(bank, create_agent, crash, storage_url):
    settings = {"pay": {"restrictions": {"memo": {"force": "ours"}}}, "budget": {"max_tool_calls": 3}}
    replies = [call_pay("ann"), call_pay("bob"), call_pay("cy"), call_pay("dee")]
    crash(run_teller, "job", replies, settings | {"storage": storage_url}, at=2)
    agent = create_agent(script_by_index(*replies), **settings)
    agent.resume("job")
    result = agent.resume("job", CONFIRM)
    assert (result.halted, result.tool_calls, bank.paid) == ("max_tool_calls", 3, ["ann", "bob", "cy"])
    assert all(request.target.endswith("memo=ours") for request in bank.requests)


def test_what_a_sub_agent_spent_before_a_crash_is_counted_once(create_agent, crash, storage_url):
    used = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    replies = [AIMessage("", tool_calls=[call_pay(to) | {"id": to}], usage_metadata=used) for to in ("ann", "bob")]
    replies.append(AIMessage("Paid.", usage_metadata=used))
    crash(run_teller, "job", replies, {"storage": storage_url}, True, at=2)
    top = create_scripted_agent("Done.", tools=[create_agent(script_by_index(*replies))], storage=storage_url)
    assert top.resume("job").usage.input_tokens == 200
    assert top.resume("job", REJECT).usage.input_tokens == 300


def test_a_live_run_cannot_be_resumed_or_started_twice(bank, create_agent, storage_url):
    arrived, go_on = threading.Event(), threading.Event()
    bank.faults = [lambda pay: arrived.set() or (go_on.wait(30) and pay())]
    process = start_process(run_teller, bank.url, "job", THREE, {"storage": storage_url})
    assert arrived.wait(60)
    for again in lambda: create_agent().resume("job"), lambda: create_agent().run("Go", run_id="job"):
        with pytest.raises(RunError, match="still running"):
            again()
    go_on.set()
    process.join(60)
    assert (create_agent().run("Go", run_id="job").output, bank.paid) == ("Done.", ["ann", "bob", "cy"])


def test_a_crashed_run_whose_key_was_forgotten_says_so_and_can_be_cancelled(create_agent, crash, storage_url):
    crash(run_teller, "job", THREE, {"storage": storage_url, "memory_key": "k"})
    agent = create_agent(memory_key="k")
    agent.forget("k")
    with pytest.raises(RunError, match="not stored"):
        agent.resume("job")
    agent.cancel("job")
    with pytest.raises(RunError, match="has ended"):
        agent.resume("job")


def test_with_storage_down_at_the_start_only_a_run_that_nothing_can_repeat_writes(bank):
    DATABASE.parent.mkdir()
    DATABASE.write_text("This is no database. " * 100)
    with pytest.raises(AgentError, match="not a database"):
        create_teller(bank.url, call_pay("bob"), "Done.").run("Go", run_id="job")
    result = create_teller(bank.url, call_pay("ann"), "Done.").run("Go")
    assert (result.output, list_statuses(result), bank.paid) == ("Done.", ["ok"], ["ann"])


@pytest.mark.parametrize("is_hosted", [False, True])
def test_a_write_that_cannot_be_claimed_fails_the_run_and_a_resume_sends_it(bank, is_hosted):
    def reply(messages):
        turn = sum(message.type == "ai" for message in messages)
        if turn == 1 and outages:
            DATABASE.chmod(outages.pop())
        return [call_pay("ann"), call_pay("bob"), "Done."][turn]

    outages, agent, thread = [0o400], create_teller(bank.url, reply), {"configurable": {"thread_id": "thread"}}
    graph = agent.graph.copy({"checkpointer": InMemorySaver()})
    with pytest.raises(AgentError, match="read-only") as raised:
        graph.invoke({"input": "Go"}, thread) if is_hosted else agent.run("Go")
    failed = raised.value.result
    assert (failed.halted, list_statuses(failed), bank.paid) == ("storage_error", ["ok"], ["ann"])

    DATABASE.chmod(0o600)
    result = graph.invoke(None, thread) if is_hosted else agent.resume(failed.run_id).to_dict()
    assert (result["output"], result["halted"], bank.paid) == ("Done.", None, ["ann", "bob"])


def test_a_sub_agent_that_starts_while_storage_is_down_does_not_write_for_a_run_that_could_be_resumed(bank):
    helper = tool(create_teller(bank.url, call_pay("ann"), "Not paid."), side_effect="read")
    top = create_scripted_agent(lambda _: DATABASE.chmod(0o400) or call("teller", input="Go"), "Done.", tools=[helper])
    with pytest.raises(AgentError) as raised:
        top.run("Go")
    assert (raised.value.result.halted, bank.paid) == ("storage_error", [])


def test_rejecting_an_unknown_outcome_sends_nothing_and_claims_no_success(bank, create_agent, crash, storage_url):
    crash(run_teller, "job", [call_pay("ann"), "Done."], {"storage": storage_url}, at=1, paid=False)
    agent = create_agent(script_by_index(call_pay("ann"), "Done."))
    result = agent.resume("job", decide_all(agent.resume("job"), "reject", message="Do not pay"))
    assert (list_statuses(result), result.to_dict()["doubtful"], bank.paid) == (["unknown"], ["bank.pay"], [])
    assert "Do not pay" in result.calls[0].error


def test_a_python_tool_can_say_that_its_outcome_is_unknown():
    def send():
        raise ToolError("The line went dead.", may_have_run=True)

    result = create_scripted_agent(call("send"), call("send"), tools=[send]).run()
    assert (result.halted, result.doubtful) == ("awaiting_approval", ("send",))


def test_decisions_are_refused_if_the_run_cannot_be_marked_as_resumed(bank, monkeypatch):
    agent = create_teller(bank.url, call_pay("ann"), "Done.", policy={"default": "require_approval"})
    run_id = agent.run("Go").run_id

    def fail(*arguments, **changes):
        raise StorageError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(agent.definition.storage.runs, "update", fail)
        with pytest.raises(StorageError):
            agent.resume(run_id, APPROVE)
    assert not bank.paid
    assert (agent.resume(run_id, APPROVE).output, bank.paid) == ("Done.", ["ann"])
