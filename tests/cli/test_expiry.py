"""Expired requests in `runs`, `show`, `resume` and `expire`, and the notifier in `check`."""

import json
import time

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from loopwright import Agent
from support.provider import call, error

EXPIRY_SECONDS = 1.5
RULES = [
    {"tool": "refund", "action": "require_approval"},
    {"tool": "refund", "when": {"amount": 5}, "action": "require_approval", "expires_after": EXPIRY_SECONDS},
]


@pytest.fixture
def file(shop):
    return shop(policy={"rules": RULES})


@pytest.fixture
def pause_run(cli, file, provider):
    def pause_run(run_id, amount=5):
        provider.script(call("refund", id="A1", amount=amount))
        assert cli("run", file, "--run-id", run_id).code == 4

    return pause_run


def list_expired_runs(cli):
    return json.loads(cli("runs", "--status", "expired", "--json").out)


def test_expired_request_is_marked_and_cannot_be_approved(cli, pause_run, provider, refunds):
    pause_run("late")
    pause_run("open", amount=6)
    time.sleep(EXPIRY_SECONDS)
    assert [line.split()[2] for line in cli("runs").out.splitlines()[-2:]] == ["awaiting_approval", "expired"]
    assert [(run["runId"], run["expired"]) for run in list_expired_runs(cli)] == [("late", True)]
    assert "It expired at" in cli("show", "late").out

    provider.script("Not refunded.")
    assert "has expired, so it counts as rejected" in cli("resume", "late", "--approve").err
    assert refunds() == []


def test_expire_resumes_each_expired_run_once(cli, file, pause_run, provider, refunds, storage_url, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_STORAGE", storage_url)
    for run_id, amount in ("first", 5), ("open", 6), ("second", 5):
        pause_run(run_id, amount)
    time.sleep(EXPIRY_SECONDS)
    provider.script(error(401, "Invalid API key"), "Not refunded.")
    result = cli("expire", file)
    assert (result.code, result.out, "Run first" in result.err) == (1, "second complete\n", True)
    assert "expired" in provider.requests[-1]["messages"][-1]["content"]

    result = cli("expire", file)
    assert (result.code, result.out, refunds()) == (0, "", [])
    assert [run["runId"] for run in json.loads(cli("runs", "--status", "paused", "--json").out)] == ["open"]


def test_expire_reports_runs_that_were_started_elsewhere(cli, file, provider):
    provider.script(*[call("refund", id="A1", amount=5)] * 2)
    with Agent.from_file(file, max_iterations=3) as agent:
        agent.run("Go")
        graph = agent.graph.copy({"checkpointer": InMemorySaver()})
        graph.invoke({"input": "Go"}, {"configurable": {"thread_id": "chat"}})
    time.sleep(EXPIRY_SECONDS)
    result = cli("expire", file)
    assert (result.code, "settings in Python" in result.err, "thread chat" in result.err) == (1, True, True)
    assert [run.get("threadId") for run in list_expired_runs(cli)] == ["chat", None]


def test_check_lists_the_notifier(cli, shop):
    file = shop(tools=[], approval_notifier="shop_tools:ship", policy={"default": "deny"})
    assert "called by the host, as the approval notifier" in cli("check", file).out
    report = json.loads(cli("check", file, "--json").out)
    [tool] = report["tools"]
    assert (tool["caller"], tool["verdicts"][0]["action"], report["warnings"]) == ("notifier", "allow", [])
