"""Four processes approve one paused run at once. LOOPWRIGHT_RACES sets how many times."""

import os
from collections import Counter

from loopwright.testing import call
from support.bank import create_teller, processes, start_process
from support.subprocesses import APPROVE_WRITES, approve_runs

RACES = int(os.environ.get("LOOPWRIGHT_RACES", "10"))


def test_four_processes_that_approve_at_once_make_the_write_once(bank, storage_url):
    payees = [f"payee-{n}" for n in range(RACES)]
    with create_teller(
        bank.url, *(call("bank_pay", to=item) for item in payees), storage=storage_url, policy=APPROVE_WRITES
    ) as agent:
        for payee in payees:
            assert agent.run("Pay", run_id=payee).halted == "awaiting_approval"

        barrier, queue = processes.Barrier(4), processes.Queue()
        approvers = [start_process(approve_runs, bank.url, storage_url, payees, barrier, queue) for _ in range(4)]
        answers = [queue.get(timeout=90) for _ in range(4 * RACES)]
        for approver in approvers:
            approver.join(30)

        assert bank.paid == payees
        assert {agent.resume(payee).output for payee in payees} == {"Paid."}
    kinds = Counter("still running" if "still running" in str(answer) else answer for _, answer in answers)
    print(kinds)
    assert kinds.keys() == {"Paid.", "still running"}, "The approvals must overlap, and none may end any other way."
