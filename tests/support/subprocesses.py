"""Entry points for the governance tests' subprocesses, which cannot import a test module."""

import os
import signal
import sys
import threading
from itertools import count

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwright import Agent, RunError
from loopwright.testing import ScriptedModel, call
from support.bank import create_teller, fetch_payees, script_by_index

PAYEES = ["ann", "bob", "cy"]
APPROVE_WRITES = {"rules": [{"side_effect": "write", "action": "require_approval"}]}
SHAPES = ["one by one", "one reply", "sub-agent", "approved", "retried by a host"]
_WATCHED = ("loopwright/graph/", "loopwright/runtime/", "loopwright/storage/", "loopwright/tools/openapi/transport.py")


def pay_three_payees(url, storage, run_id, shape, varies_arguments, kill_at, steps):
    """Start or resume a run of three transfers and complete it, unless SIGKILL arrives at step `kill_at`."""
    memo = str(os.getpid()) if varies_arguments else "rent"
    calls = [call("bank_pay", to=payee, memo=memo) for payee in PAYEES]
    script = script_by_index(calls, "Paid.") if shape == "one reply" else script_by_index(*calls, "Paid.")
    agent = create_teller(url, script, storage=storage, policy=APPROVE_WRITES if shape == "approved" else {})
    if shape == "sub-agent":
        model = ScriptedModel([script_by_index(call("teller", input=memo), "Paid.")])
        agent = Agent(instructions="Delegate.", tools=[agent], model=model, storage=storage)

    counter = count(1)

    def step(frame, event, _):
        is_a_step = event in ("call", "return") and any(part in frame.f_code.co_filename for part in _WATCHED)
        if is_a_step and next(counter) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(step)
    sys.setprofile(step)
    output = _run_hosted(agent, url, run_id) if shape == "retried by a host" else _run_standalone(agent, url, run_id)
    kill_at = None
    steps.value = next(counter)
    assert output == "Paid."


def _build_decisions(url, requests):
    """Query the bank as an operator would, and approve only the transfers that it has not received."""
    decisions = []
    for request in requests:
        refusal = "respond" if "respond" in request["allowed_decisions"] else "reject"
        decisions.append(
            {"type": refusal if request["args"]["to"] in fetch_payees(url) else "approve", "id": request["id"]}
        )
    return decisions


def _run_standalone(agent, url, run_id):
    try:
        result = agent.resume(run_id)
    except RunError as error:
        assert "no run" in str(error)
        result = agent.run("Go", run_id=run_id)
    while result.pending:
        result = agent.resume(run_id, _build_decisions(url, result.pending))
    made = result.tool_results("bank_pay", recursive=True)
    assert [(item.arguments["to"], item.status) for item in made] == [(payee, "ok") for payee in PAYEES]
    return result.output


def _run_hosted(agent, url, run_id):
    """This host's checkpoints die with it, so each attempt starts again from the input."""
    graph = agent.graph.copy({"checkpointer": InMemorySaver()})
    config = {"configurable": {"thread_id": "thread"}, "metadata": {"run_id": run_id}}
    state = graph.invoke({"input": "Go"}, config)
    while state.get("__interrupt__"):
        decisions = _build_decisions(url, state["pending"])
        state = graph.invoke(Command(resume={"decisions": decisions}), config)
    return state["output"]


def approve_runs(url, storage, run_ids, barrier, answers):
    agent = create_teller(url, lambda _: "Paid.", storage=storage, policy=APPROVE_WRITES)
    for run_id in run_ids:
        barrier.wait(60)
        try:
            answers.put((run_id, agent.resume(run_id, [{"type": "approve"}]).output))
        except RunError as error:
            answers.put((run_id, str(error)))


def run_teller(url, run_id, replies, settings, delegated=False):
    """Runs until it ends or the test kills it."""
    agent = create_teller(url, script_by_index(*replies), **settings)
    if delegated:
        model = ScriptedModel([script_by_index(call("teller", input="Go"), "Done.")])
        agent = Agent(instructions="Delegate.", tools=[agent], model=model, storage=agent.settings.storage)
    agent.run("Go", run_id=run_id)


def resume_teller(url, run_id, decisions, settings):
    create_teller(url, lambda _: "Paid.", **settings).resume(run_id, decisions)


def cancel_teller(url, run_id, storage):
    create_teller(url, storage=storage).cancel(run_id)
