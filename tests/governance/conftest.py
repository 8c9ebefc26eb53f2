import os
import signal
from queue import SimpleQueue

import pytest

from support.bank import Bank, start_process
from support.http_api import CLOSE_CONNECTION


@pytest.fixture
def bank():
    with Bank() as server:
        yield server


@pytest.fixture
def crash(bank):
    """Runs `target` in a process, and kills that when the bank gets the `at`th transfer. The bank may have paid it."""

    def crash(target, *arguments, at=1, paid=True):
        started = SimpleQueue()

        def kill(pay):
            if paid:
                pay()
            os.kill(started.get(timeout=30).pid, signal.SIGKILL)
            return CLOSE_CONNECTION

        bank.faults = [*[lambda pay: pay()] * (at - 1), kill]
        started.put(process := start_process(target, bank.url, *arguments))
        process.join(60)
        assert process.exitcode == -signal.SIGKILL

    return crash


@pytest.fixture(params=["run", "graph"])
def execute(request):
    """Run an agent through `Agent.run` or `agent.graph`, and return the keys of its result."""

    def execute(agent, input, variables=None):
        if request.param == "run":
            return agent.run(input, variables=variables).to_dict()
        return agent.graph.invoke({"input": input, "variables": variables or {}})

    return execute
