import threading
import time

from loopwright.testing import call
from support.bank import create_teller, start_process
from support.decisions import decide_all
from support.scripted import create_scripted_agent
from support.subprocesses import APPROVE_WRITES, run_teller

REPLIES = [call("bank_pay", to="ann"), call("bank_pay", to="bob"), "Paid."]


def test_another_process_follows_a_running_run_with_a_cursor_and_a_filter(bank, storage_url):
    may_continue = threading.Event()
    bank.faults = [lambda pay: pay(), lambda pay: may_continue.wait(60) and pay()]
    process = start_process(run_teller, bank.url, "job", REPLIES, {"storage": storage_url}, True)
    observer, events = create_scripted_agent(storage=storage_url), []

    def poll_until(predicate):
        for _ in range(1200):
            events.extend(observer.timeline("job", after=events[-1].seq if events else 0))
            if events and predicate(events[-1]):
                return
            time.sleep(0.05)
        raise AssertionError(events)

    poll_until(lambda event: event.type == "tool_started" and event.arguments == {"to": "bob"})
    started = observer.timeline("job", types=["tool_started"])
    assert [(event.agent, event.parent_run_id, event.name) for event in started] == [
        ("agent", None, "teller"),
        ("teller", "job", "bank_pay"),
        ("teller", "job", "bank_pay"),
    ]
    assert observer.timeline("job", after=started[1].seq, types=["tool_started"]) == started[2:]

    may_continue.set()
    poll_until(lambda event: event.type == "run_finished" and event.run_id == "job")
    process.join(30)
    assert events == observer.timeline("job")
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert observer.timeline(started[1].run_id) == [event for event in events if event.agent == "teller"]


def test_seq_continues_after_a_pause_and_matches_the_stream(bank, storage_url):
    agent, streamed = create_teller(bank.url, *REPLIES, storage=storage_url, policy=APPROVE_WRITES), []
    result = agent.run("Go", on_event=streamed.append)
    while result.pending:
        result = agent.resume(result.run_id, decide_all(result), on_event=streamed.append)
    assert [event.seq for event in streamed] == list(range(1, len(streamed) + 1))
    stored = [(event.seq, event.type) for event in agent.timeline(result.run_id)]
    assert stored == [(event.seq, event.type) for event in streamed if event.type != "text_delta"]
    assert [event_type for _, event_type in stored if "approval" in event_type] == [
        "approval_requested",
        "approval_decided",
    ] * 2


def test_the_write_in_flight_at_a_crash_is_on_the_timeline_and_seq_continues(bank, crash, storage_url):
    crash(run_teller, "job", REPLIES, {"storage": storage_url}, at=2)
    agent = create_teller(bank.url, storage=storage_url)
    before = agent.timeline("job")
    assert (before[-1].type, before[-1].arguments) == ("tool_started", {"to": "bob"})
    agent.resume("job")
    after = agent.timeline("job")
    assert after[: len(before)] == before
    assert [event.seq for event in after] == list(range(1, len(after) + 1))
    assert after[-1].result.halted == "awaiting_approval"
