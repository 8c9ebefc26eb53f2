"""The run log and the ledger, where an agent's own interface does not expose them."""

import json
import multiprocessing
from dataclasses import replace

import pytest

from loopwright.storage import Claim, EventBatch, RunRecord, Totals

DAY_SECONDS = 86400


def start_run(storage, run_id, *, agent="risk", root=None, parent=None, **fields):
    record = RunRecord(run_id, agent, root or parent or run_id, parent, **fields)
    assert storage.runs.start(record) is None
    return record


def get_ids(records):
    return [record.id for record in records]


def create_event(seq, run_id, type="tool_started"):
    return {"seq": seq, "run_id": run_id, "type": type}


def create_batch(*events):
    return EventBatch(events[-1]["seq"], json.dumps(events)) if events else None


def test_record_round_trips_and_a_second_start_changes_nothing(storage):
    request = {"input": "a\0b \ud800 é" * 100, "variables": {"id": 10**30}}
    record = start_run(
        storage, "run", memory_key="\0\udc00", request=request, started_at=1.5, updated_at=2.5, tokens=2**40
    )
    assert storage.runs.start(replace(record, request={})) == record
    storage.runs.update("run", status="finished", result={"output": None}, cost_usd=0.1)
    updated = storage.runs.get("run")
    assert updated.updated_at > 2.5
    assert replace(updated, updated_at=2.5) == replace(record, status="finished", result={"output": None}, cost_usd=0.1)


def test_a_timeline_holds_descendants_and_can_be_polled(storage):
    start_run(storage, "top")
    start_run(storage, "child", parent="top")
    start_run(storage, "grandchild", parent="child", root="top")
    events = [
        create_event(1, "top"),
        create_event(2, "child"),
        create_event(3, "grandchild", "run_finished"),
        create_event(4, "top"),
    ]
    assert storage.runs.get_last_seq("top") == 0
    for subset in events[:2], events[:2], events[1:], []:
        storage.runs.append_events("top", create_batch(*subset))
    assert storage.runs.list_events("top") == events
    assert storage.runs.list_events("child") == events[1:3]
    assert storage.runs.list_events("top", after=2) == events[2:]
    assert storage.runs.list_events("top", types=["run_finished"]) == [events[2]]
    assert storage.runs.get_last_seq("top") == 4
    assert get_ids(storage.runs.list_children("top")) == ["child"]


def test_the_run_list_filters_and_pages_through_ties(storage):
    start_run(storage, "a", started_at=1, status="finished")
    start_run(storage, "b", started_at=2, status="finished", halted="deadline")
    start_run(storage, "c", started_at=2, status="paused", halted="awaiting_approval", agent="other")
    start_run(storage, "d", started_at=3)
    start_run(storage, "child", started_at=4, parent="d")
    find = storage.runs.find
    assert get_ids(find(limit=2)) == ["d", "c"]
    assert get_ids(find(limit=2, before="c")) == ["b", "a"]
    assert get_ids(find(agent="other")) == get_ids(find(status="paused")) == ["c"]
    assert get_ids(find(halted="deadline")) == ["b"]
    assert get_ids(find(halted=None, status="finished")) == ["a"]


def test_a_prefix_is_matched_literally(storage):
    for run_id in "ab_1", "ab%2", "abc", "Abd", "b":
        start_run(storage, run_id)
    assert storage.runs.find_ids_by_prefix("ab") == ["ab%2", "ab_1", "abc"]
    assert storage.runs.find_ids_by_prefix("ab_") == ["ab_1"]


def test_totals_sum_root_runs_by_group(storage):
    start_run(storage, "a", started_at=DAY_SECONDS, tokens=10, cost_usd=0.5, tool_calls=2, tool_errors=1, duration_ms=7)
    start_run(storage, "b", started_at=2 * DAY_SECONDS - 0.1, tokens=5, iterations=3, halted="deadline")
    start_run(storage, "c", started_at=2 * DAY_SECONDS, agent="other")
    start_run(storage, "child", started_at=DAY_SECONDS, parent="a", tokens=9)
    assert storage.runs.get_totals("day") == [
        Totals(DAY_SECONDS, 2, 3, 2, 1, 15, 0.5, 7),
        Totals(2 * DAY_SECONDS, 1, 0, 0, 0, None, None, 0),
    ]
    assert [total[:2] for total in storage.runs.get_totals("halted", agent="risk")] == [(None, 1), ("deadline", 1)]
    assert [total[:2] for total in storage.runs.get_totals("agent", since=DAY_SECONDS + 1)] == [
        ("other", 1),
        ("risk", 1),
    ]


def test_a_cancel_request_is_found_among_many_runs(storage):
    start_run(storage, "1500")
    start_run(storage, "7")
    storage.runs.request_cancel("1500")
    assert storage.runs.find_cancel_requests([str(number) for number in range(2000)]) == {"1500"}
    assert storage.runs.find_cancel_requests([]) == set()


def test_a_claim_is_granted_once_and_then_replays_its_outcome(storage):
    assert storage.ledger.claim("run", "z", "refund") is None
    assert storage.ledger.claim("run", "z", "refund") == Claim("z", "refund", None)
    assert storage.ledger.claim("run", "a", "post") is None
    storage.ledger.complete_claim("run", "z", '"\ud800"')
    assert storage.ledger.list_claims("run") == [Claim("z", "refund", '"\ud800"'), Claim("a", "post", None)]


def test_release_deletes_only_an_unfinished_claim_and_keeps_the_order(storage):
    for key in "released", "also released", "finished":
        storage.ledger.claim("run", key, "post")
    storage.ledger.complete_claim("run", "finished", "1")
    for key in "released", "also released", "finished":
        storage.ledger.release_claim("run", key)
    assert storage.ledger.claim("run", "released", "post") is None
    assert storage.ledger.list_claims("run") == [Claim("finished", "post", "1"), Claim("released", "post", None)]


def test_claim_cannot_join_a_non_durable_transaction(storage):
    with storage.transaction(), pytest.raises(RuntimeError):
        storage.ledger.claim("run", "key", "refund")


def test_processes_that_race_to_set_up_and_claim_win_each_claim_once(storage):
    fork = multiprocessing.get_context("fork")
    barrier, wins = fork.Barrier(4), fork.SimpleQueue()

    def claim_keys():
        barrier.wait()
        wins.put([key for key in range(20) if storage.ledger.claim("run", str(key), "refund") is None])

    processes = [fork.Process(target=claim_keys) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert sorted(key for _ in processes for key in wins.get()) == list(range(20))


def test_forgetting_keeps_only_summaries_and_claims(storage):
    start_run(storage, "top", memory_key="42", status="paused", request={"input": "hi"}, result={"pending": []})
    start_run(storage, "child", agent="helper", parent="top", status="finished", result={"output": "found"})
    other = start_run(storage, "other", memory_key="43", request={"input": "hi"})
    storage.runs.append_events("top", create_batch(create_event(1, "top"), create_event(2, "child")))
    for key in "done", "in flight":
        storage.ledger.claim("child", key, "post")
    storage.ledger.complete_claim("child", "done", '{"posted": "found"}')
    storage.forget([("risk", "42")])
    top = storage.runs.get("top")
    assert (top.status, top.halted, top.forgotten) == ("finished", "cancelled", True)
    assert (top.memory_key, top.request, top.result, storage.runs.get("child").result) == (None, {}, None, None)
    assert storage.runs.list_events("top") == []
    assert [claim.outcome for claim in storage.ledger.list_claims("child")] == ["null", None]
    assert storage.runs.get("other").request == other.request


def test_forgetting_a_sub_agents_key_leaves_the_rest_of_the_timeline(storage):
    start_run(storage, "top", agent="lead")
    start_run(storage, "child", parent="top", memory_key="42")
    storage.runs.append_events(
        "top", create_batch(create_event(1, "top"), create_event(2, "child"), create_event(3, "top"))
    )
    storage.forget([("risk", "42")])
    assert [event["seq"] for event in storage.runs.list_events("top")] == [1, 3]


def test_pruning_deletes_only_old_finished_runs_and_their_data(storage):
    for status in "finished", "paused", "running":
        start_run(storage, status, status=status, started_at=1, memory_key="42")
        start_run(storage, f"child of {status}", status="finished", started_at=1, parent=status)
        storage.ledger.claim(f"child of {status}", "key", "post")
        storage.runs.append_events(status, create_batch(create_event(1, status)))
    start_run(storage, "recent", status="finished")
    storage.memory.append("risk", "42", {"run_id": "finished", "messages": [], "untrusted": False}, 5)
    assert storage.prune(DAY_SECONDS) == 1
    assert storage.runs.find_ids_by_prefix("") == ["child of paused", "child of running", "paused", "recent", "running"]
    assert storage.runs.list_events("finished") == storage.ledger.list_claims("child of finished") == []
    assert storage.ledger.list_claims("child of paused")
    assert len(storage.memory.load("risk", "42", 5)) == 1


def test_id_of_a_deleted_run_can_be_reused(storage):
    start_run(storage, "run")
    start_run(storage, "other")
    storage.runs.append_events("run", create_batch(create_event(1, "run")))
    storage.delete_run("run")
    assert storage.runs.find_ids_by_prefix("") == ["other"]
    start_run(storage, "run")
    assert storage.runs.list_events("run") == []


def test_a_resumed_runs_turn_replaces_its_earlier_one(storage):
    for run_id, untrusted in ("a", False), ("b", False), ("a", True):
        storage.memory.append("risk", "42", {"run_id": run_id, "messages": [], "untrusted": untrusted}, 5)
    assert [(turn["run_id"], turn["untrusted"]) for turn in storage.memory.load("risk", "42", 5)] == [
        ("a", True),
        ("b", False),
    ]


def test_forget_and_prune_create_no_database(storage):
    storage.forget([("risk", "42")])
    assert storage.prune(0) == 0
    assert not storage.exists()
