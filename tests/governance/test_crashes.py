"""SIGKILL at seeded points of a run with three writes. LOOPWRIGHT_CRASHES sets how many; `-s` shows where they land."""

import os
import random
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from support.bank import processes, start_process
from support.subprocesses import PAYEES, SHAPES, pay_three_payees

CRASHES = int(os.environ.get("LOOPWRIGHT_CRASHES", "15"))


def count_claims(path):
    with closing(sqlite3.connect(path)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'claims'").fetchone():
            return 0, 0
        return database.execute("SELECT count(*), count(outcome) FROM claims WHERE tool = 'bank_pay'").fetchone()


def classify_kill_point(bank, path):
    claimed, recorded = count_claims(path) if path.exists() else (0, 0)
    if claimed > recorded:
        return "a write made, its result not recorded" if len(bank.paid) > recorded else "a write claimed, not made"
    return {0: "before the first write", 3: "after the last write"}.get(len(bank.paid), "between writes")


@pytest.mark.timeout(120 + CRASHES * 10)
def test_a_killed_run_resumes_and_makes_each_write_exactly_once(bank, crash, tmp_path):
    steps, length, landings = processes.Value("i", lock=False), {}, Counter()

    def attempt(run, kill_at=None):
        process = start_process(pay_three_payees, bank.url, *run, kill_at, steps)
        process.join(90)
        bank.wait_until_idle()
        assert process.exitcode in (0, -signal.SIGKILL if kill_at else 0), f"{run} failed"
        return process.exitcode != 0

    for shape in SHAPES:
        bank.paid.clear()
        attempt((f"sqlite:///{tmp_path}/whole.db", shape, shape, False))
        length[shape] = steps.value

    seed = 0
    while landings.total() < CRASHES:
        seed += 1
        chance, shape, path = random.Random(seed), SHAPES[seed % len(SHAPES)], tmp_path / f"{seed}.db"
        run = (f"sqlite:///{path}", f"run-{seed}", shape, chance.random() < 0.5)
        bank.paid.clear()
        if seed % 4 == 0:  # Few steps lie between a request and its answer, so the bank strikes there.
            crash(pay_three_payees, *run, None, steps, at=chance.randint(1, 3), paid=chance.random() < 0.5)
        elif not attempt(run, chance.randint(1, length[shape])):
            continue
        landings[classify_kill_point(bank, path)] += 1
        if chance.random() < 0.3:  # The recovery is killed too.
            attempt(run, chance.randint(1, length[shape] // 2))
        attempt(run)
        assert bank.paid == PAYEES, f"seed {seed}: {run}"

    print(*(f"\n{count:4} {where}" for where, count in landings.most_common()))
    assert landings["a write made, its result not recorded"]
    assert landings["between writes"]
