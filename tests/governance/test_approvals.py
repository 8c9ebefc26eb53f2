from datetime import date

import pytest

from loopwright import ConfigError, RunError, tool
from loopwright.testing import call
from support.bank import create_teller, start_process
from support.decisions import decide_all
from support.scripted import create_scripted_agent, get_last_message
from support.subprocesses import APPROVE_WRITES, resume_teller

APPROVE, REJECT = {"type": "approve"}, {"type": "reject"}


def call_pay(to):
    return call("bank_pay", to=to)


def build_edit(name="bank_pay", **arguments):
    return {"type": "edit", "edited_action": {"name": name, "args": arguments}}


@pytest.fixture
def create_agent(bank, storage_url):
    return lambda *replies, **settings: create_teller(
        bank.url, *replies, **{"storage": storage_url, "policy": APPROVE_WRITES} | settings
    )


def test_each_call_of_a_reply_is_approved_edited_or_rejected_and_none_runs_before(bank, create_agent):
    rules = [{"when": {"to": {"not": {"const": "free"}}}, "action": "require_approval", "reason": "Money moves"}]
    agent = create_agent(
        [call_pay("free"), call_pay("ann"), call_pay("bob"), call_pay("cy")], "Done.", policy={"rules": rules}
    )
    paused = agent.run("Go")
    assert (paused.halted, bank.paid) == ("awaiting_approval", [])
    assert [item["args"] for item in paused.pending] == [{"to": "ann"}, {"to": "bob"}, {"to": "cy"}]
    assert "Money moves" in paused.pending[0]["description"]

    result = agent.resume(paused.run_id, [APPROVE, build_edit(to="dee"), REJECT | {"message": "Not Cy."}])
    assert (result.output, result.iterations, bank.paid) == ("Done.", 1, ["free", "ann", "dee"])
    assert [item.status for item in result.calls] == ["ok", "ok", "ok", "rejected"]
    assert "Not Cy." in get_last_message(agent)
    assert "dee" in agent.settings.model.requests[-1][-2].text


def test_another_process_can_approve(bank, create_agent, storage_url):
    agent = create_agent(call_pay("ann"))
    run_id = agent.run("Go").run_id
    start_process(resume_teller, bank.url, run_id, [APPROVE], {"storage": storage_url, "policy": APPROVE_WRITES}).join(
        60
    )
    assert (agent.resume(run_id).output, bank.paid) == ("Paid.", ["ann"])


def test_an_edit_is_validated_and_restricted_again(bank, create_agent):
    limits = {"restrictions": {"to": {"allow": ["ann", "bob"]}, "memo": {"force": "ours", "hide": True}}}
    agent = create_agent([call_pay("ann"), call_pay("bob"), call_pay("bob")], "Done.", pay=limits)
    paused = agent.run("Go")
    assert "ours" not in str(paused.pending)
    for invalid_edit, problem in (build_edit(to="eve"), "must be one of"), (build_edit(), "must be one of"):
        with pytest.raises(RunError, match=problem):
            agent.resume(paused.run_id, [APPROVE, invalid_edit, APPROVE])
        assert agent.resume(paused.run_id).pending == paused.pending
    result = agent.resume(paused.run_id, [REJECT, REJECT, build_edit(to="ann", memo="mine")])
    assert [item.status for item in result.calls] == ["rejected", "rejected", "ok"]
    assert [request.target for request in bank.requests] == ["/transfers?to=ann&memo=ours"]


def test_an_edit_may_hold_any_python_value(bank, create_agent):
    agent = create_agent(call_pay("ann"), "Done.")
    agent.resume(agent.run("Go").run_id, (build_edit(to=date(2030, 1, 2)),))
    assert bank.paid == ["2030-01-02"]


def test_decisions_that_do_not_fit_are_refused_and_the_run_stays_paused(bank, create_agent):
    agent = create_agent(call_pay("ann"), "Done.")
    paused = agent.run("Go")
    changed_approval = build_edit(to="bob") | APPROVE
    for decisions in [], [APPROVE] * 2, APPROVE, ["approve"], [{"type": "yes"}], [{"type": "edit"}], [changed_approval]:
        with pytest.raises(RunError, match="bank_pay"):
            agent.resume(paused.run_id, decisions)
    assert (agent.resume(paused.run_id).pending, bank.paid) == (paused.pending, [])
    assert agent.resume(paused.run_id, [APPROVE]).output == "Done."


@pytest.mark.parametrize(("first", "paid"), [(APPROVE, ["ann"]), (REJECT, [])])
def test_a_second_decision_changes_nothing(bank, create_agent, first, paid):
    agent = create_agent(call_pay("ann"), "Done.")
    run_id = agent.run("Go").run_id
    result = agent.resume(run_id, [first])
    assert agent.resume(run_id, [APPROVE]) == agent.run("Go", run_id=run_id) == result
    assert bank.paid == paid


def test_a_late_decision_with_its_id_does_not_answer_the_next_request(bank, create_agent):
    agent = create_agent(call_pay("ann"), call_pay("ann"), "Done.", pay={"repeatable": True})
    first = agent.run("Go")
    decisions = [APPROVE | {"id": first.pending[0]["id"]}]
    second = agent.resume(first.run_id, decisions)
    assert agent.resume(first.run_id, decisions).pending == second.pending
    assert agent.resume(first.run_id, [APPROVE | {"id": ["nonsense"]}]).pending == second.pending
    assert bank.paid == ["ann"]


def test_an_approval_is_checked_against_todays_agent(bank, create_agent):
    def resumed_by(**settings):
        return create_agent("Done.", **settings).resume(create_agent(call_pay("ann")).run("Go").run_id, [APPROVE])

    assert resumed_by(policy={"default": "deny"}).halted == "policy_denied"
    assert resumed_by(tools=["bank.paid"]).calls[0].status == "failed"
    assert resumed_by(pay={"restrictions": {"to": {"allow": ["bob"]}}}).calls[0].status == "failed"
    assert resumed_by(pay={"restrictions": {"to": {"force": "bob"}}}).pending[0]["args"] == {"to": "bob"}
    with pytest.raises(RunError, match="belongs to"):
        resumed_by(name="other")
    assert not bank.paid


def test_an_agent_that_no_longer_fits_the_run_leaves_it_paused(bank, create_agent):
    agent = create_agent(call_pay("ann"), "Done.")
    run_id = agent.run("Go").run_id
    with pytest.raises(ConfigError, match="payee"):
        create_agent(pay={"restrictions": {"to": {"force": "{{payee}}"}}}).resume(run_id, [APPROVE])
    assert (agent.resume(run_id, [APPROVE]).output, bank.paid) == ("Done.", ["ann"])


def test_a_nested_sub_agents_requests_reach_the_top_caller(bank, create_agent):
    inner = create_agent(call_pay("ann"), call_pay("bob"), "Paid.", policy={})
    middle = create_scripted_agent(call("teller", input="Go"), "Passed on.", name="middle", tools=[inner])
    top = create_agent(call("middle", input="Go"), "Done.", name="top", tools=[middle])
    first = top.run("Go")
    assert first.pending[0]["description"].startswith("middle: teller: ")
    with pytest.raises(RunError, match="still open"):
        top.resume(first.run_id, [build_edit(too="amy")])
    decisions = [build_edit(to="amy") | {"id": first.pending[0]["id"]}]
    second = top.resume(first.run_id, decisions)
    assert top.resume(first.run_id, decisions).pending == second.pending
    assert second.pending[0]["args"] == {"to": "bob"}
    assert (top.resume(first.run_id, decide_all(second)).output, bank.paid) == ("Done.", ["amy", "bob"])


def test_parallel_sub_agents_pause_together_and_each_gets_its_own_decision(storage_url):
    noted = []

    def reply(messages):
        return call("note", text=messages[-1].text) if messages[-1].type == "human" else "Done."

    helper = create_scripted_agent(reply, name="helper", tools=[tool(lambda text: noted.append(text), name="note")])
    calls = [call("helper", input=word) for word in ("one", "two", "three")]
    top = create_scripted_agent(calls, "All done.", tools=[helper], policy=APPROVE_WRITES, storage=storage_url)
    paused = top.run("Go")
    choices = {"one": APPROVE, "two": REJECT, "three": build_edit("note", text="four")}
    assert sorted(item["args"]["text"] for item in paused.pending) == sorted(choices)
    result = top.resume(paused.run_id, [choices[item["args"]["text"]] for item in paused.pending])
    assert (result.output, result.tool_calls, sorted(noted)) == ("All done.", 3, ["four", "one"])


def test_a_sub_agents_run_is_resumed_only_through_its_top_run(create_agent):
    helper = create_agent(call_pay("ann"))
    top = create_agent(call("teller", input="Go"), name="top", tools=[helper])
    run_id = top.run("Go").run_id
    child_id = next(event.run_id for event in top.timeline(run_id) if event.parent_run_id)
    with pytest.raises(RunError, match=run_id):
        helper.resume(child_id, [APPROVE])


def test_where_nothing_could_resume_the_run_a_gated_call_is_refused(bank):
    result = create_teller(bank.url, call_pay("ann"), "Not paid.", policy=APPROVE_WRITES, storage=None).run("Go")
    assert (result.halted, result.calls[0].status, bank.paid) == (None, "denied", [])


def test_a_finished_run_keeps_its_record_and_drops_its_checkpoints(create_agent):
    top = create_agent(call("teller", input="Go"), "Done.", name="top", tools=[create_agent(call_pay("ann"), "Paid.")])
    run_id = top.run("Go").run_id
    ids = {event.run_id for event in top.timeline(run_id)}

    def checkpoints():
        return [top.definition.storage.checkpointer.get({"configurable": {"thread_id": item}}) for item in ids]

    assert all(checkpoints())
    top.resume(run_id, [APPROVE])
    assert checkpoints() == [None, None]
    assert top.resume(run_id).output == "Done."
