"""`approval_notifier`."""

import signal
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwright import ConfigError, tool
from loopwright.testing import call
from support.bank import start_process
from support.decisions import decide_all
from support.http_api import MockAPI
from support.notifying import create_agent, record_key, run_until_killed

THREAD = {"configurable": {"thread_id": "thread"}}


@pytest.fixture
def notifications():
    return []


@pytest.fixture
def notifier(notifications):
    def notify_approvers(run_id: str, user: str, pending: list[dict]) -> None:
        notifications.append((run_id, user, pending))

    return notify_approvers


def test_each_pause_is_reported_once_whatever_the_policy(notifier, notifications):
    replies = call("refund", amount=5), call("ask_user", question="Why?")
    agent = create_agent(notifier, *replies, ask_user=True, policy={"default": "require_approval"})
    first = agent.run("Go", user="ann")
    agent.resume(first.run_id)
    second = agent.resume(first.run_id, decide_all(first))
    result = agent.resume(first.run_id, decide_all(second, "respond", message="Damaged."))
    assert (result.output, result.doubtful) == ("Done.", ())
    assert notifications == [(first.run_id, "ann", paused.pending) for paused in (first, second)]


def test_thread_reports_a_pause_once(notifier, notifications):
    graph = create_agent(notifier).graph.copy({"checkpointer": InMemorySaver()})
    for input in {"input": "Go"}, None, Command(resume={"decisions": []}):
        assert graph.invoke(input, THREAD)["__interrupt__"]
    assert graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)["output"] == "Done."
    assert len(notifications) == 1


@pytest.mark.parametrize("owner", ["parent", "subagent"])
def test_subagent_pause_is_reported_with_the_ids_that_resume_it(notifier, notifications, owner):
    subagent = create_agent(notifier if owner == "subagent" else None)
    parent = create_agent(
        notifier if owner == "parent" else None, call("clerk", input="Go"), name="boss", tools=[subagent]
    )
    parent.run("Go")
    [(run_id, _, [request])] = notifications
    assert parent.resume(run_id, [{"type": "approve", "id": request["id"]}]).output == "Done."


def test_http_operation_gets_the_message_and_its_forced_values():
    body = {"type": "object", "properties": {"channel": {"type": "string"}, "text": {"type": "string"}}}
    operation = {
        "method": "POST",
        "path": "/messages",
        "description": "Post.",
        "body": body | {"required": ["channel", "text"]},
    }
    with MockAPI() as api:
        connections = {"chat": {"http": {"base_url": api.url, "operations": {"post": operation}}}}
        notifier = {"use": "chat.post", "restrictions": {"channel": {"force": "#{{team}}"}}}
        paused = create_agent(notifier, connections=connections).run("Go", variables={"team": "billing"})
        [posted] = [request.json() for request in api.requests]
    assert posted["channel"] == "#billing"
    assert paused.run_id in posted["text"] and "refund needs approval" in posted["text"]


def test_failure_is_logged_and_not_retried(caplog, notifications):
    def notify_approvers(text: str) -> None:
        notifications.append(text)
        raise TimeoutError("No response.")

    agent = create_agent(notify_approvers)
    paused = agent.run("Go")
    result = agent.resume(paused.run_id, decide_all(paused))
    assert (result.output, result.doubtful, len(notifications)) == ("Done.", (), 1)
    assert "approval_notifier notify_approvers failed" in caplog.text


@pytest.mark.parametrize(
    ("moment", "is_idempotent", "expected_count"),
    [("before", False, 1), ("during", False, 1), ("during", True, 2), ("after", True, 1)],
)
def test_crash_neither_loses_nor_repeats_the_notification(moment, is_idempotent, expected_count):
    process = start_process(run_until_killed, moment, is_idempotent)
    process.join(90)
    assert process.exitcode == -signal.SIGKILL
    agent = create_agent(tool(record_key, idempotent=is_idempotent))
    assert agent.resume("job", decide_all(agent.resume("job"))).output == "Done."
    keys = Path("keys").read_text().split()
    assert (len(keys), len(set(keys))) == (expected_count, 1)


def test_notifier_that_cannot_work_is_refused(notifier):
    def post_message(channel: str, text: str) -> None: ...

    with pytest.raises(ConfigError, match="channel, text"):
        create_agent(post_message)
    with pytest.raises(ConfigError, match="needs storage"):
        create_agent(notifier, storage=None)
    with pytest.raises(ConfigError, match="not an agent"):
        create_agent(create_agent(None))
