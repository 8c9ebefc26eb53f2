"""`Storage.run` and transactions: queuing, timeouts and rollback."""

import asyncio
import subprocess
import sys
import threading
import time
from types import NoneType

import pytest

from loopwright.core.errors import StorageError
from loopwright.storage import RunRecord, open_storage


def start_run(storage, run_id):
    storage.runs.get(run_id)
    return storage.runs.start(RunRecord(run_id, "risk", run_id))


async def test_queuing_behind_jobs_that_make_progress_does_not_time_out(storage):
    def sleep_and_return(number):
        time.sleep(0.01)
        return number

    results = await asyncio.gather(
        *(storage.run(sleep_and_return, number, timeout=0.5) for number in range(120 * storage._database.worker_count))
    )
    assert results == list(range(120 * storage._database.worker_count))


async def test_a_locked_database_fails_all_waiters_together_and_then_recovers(storage, lock_database):
    start_run(storage, "first")
    with lock_database():
        started_at = time.monotonic()
        waiters = [storage.run(start_run, storage, f"run {number}") for number in range(20)]
        failures = await asyncio.gather(*waiters, return_exceptions=True)
        assert time.monotonic() - started_at < 10  # Sequentially, they would take 40 s.
    assert {type(failure) for failure in failures} == {StorageError}
    assert "lock" in str(failures[0])
    await storage.run(start_run, storage, "last")
    assert storage.runs.get("last")
    assert storage.runs.get("run 19") is None


async def test_job_that_timed_out_in_the_queue_never_runs(storage):
    unblock, executed = threading.Event(), []
    waiters = [storage.run(unblock.wait, timeout=0.1) for _ in range(storage._database.worker_count)]
    failures = await asyncio.gather(*waiters, storage.run(executed.append, "late", timeout=0.1), return_exceptions=True)
    unblock.set()
    await storage.run(executed.append, "next")
    assert all("timed out after 0.1 s" in str(failure) for failure in failures)
    assert executed == ["next"]


async def test_lock_acquired_after_its_caller_timed_out_is_released(storage):
    unblock = threading.Event()
    with pytest.raises(StorageError):
        await storage.run(lambda: unblock.wait() and storage.locks.acquire("run"), timeout=0.2)
    unblock.set()
    # Every worker thread reaches the barrier only after the late job has finished.
    barrier = threading.Barrier(storage._database.worker_count)
    await asyncio.gather(*(storage.run(barrier.wait) for _ in range(barrier.parties)))
    assert await storage.run(storage.locks.acquire, "run") is not None


def test_hung_job_does_not_block_exit(storage_url):
    program = """
import asyncio, pathlib, sys, time
from loopwright.storage import open_storage
storage = open_storage(sys.argv[1], pathlib.Path.cwd())
def hang_in_transaction():
    with storage.transaction():
        time.sleep(600)
asyncio.run(storage.run(hang_in_transaction, timeout=0.3))
"""
    process = subprocess.run([sys.executable, "-c", program, storage_url], capture_output=True, text=True, timeout=60)
    assert "timed out after" in process.stderr


def test_a_transaction_keeps_nothing_if_one_write_fails(storage):
    with pytest.raises(StorageError), storage.transaction():
        start_run(storage, "first")
        with pytest.raises(StorageError):
            storage.runs.update("first", status=None)
    assert storage.runs.get("first") is None


async def test_lock_acquired_by_a_job_that_then_failed_is_released(storage):
    def acquire_and_raise():
        _lock = storage.locks.acquire("run")
        raise StorageError("down")

    with pytest.raises(StorageError) as _retained_traceback:
        await storage.run(acquire_and_raise)
    assert not await storage.run(storage.locks.is_held, "run")


@pytest.mark.integration
async def test_postgresql_runs_jobs_concurrently_in_separate_transactions(postgres_url, project):
    storage, barrier = open_storage(postgres_url, project), threading.Barrier(3, timeout=10)

    def start_in_transaction(run_id):
        with storage.transaction():
            start_run(storage, run_id)
            barrier.wait()
            if run_id == "rolled back":
                raise ZeroDivisionError

    jobs = [storage.run(start_in_transaction, run_id, timeout=10) for run_id in ("a", "rolled back", "b")]
    results = await asyncio.gather(*jobs, return_exceptions=True)
    assert [type(result) for result in results] == [NoneType, ZeroDivisionError, NoneType]
    assert storage.runs.find_ids_by_prefix("") == ["a", "b"]
    storage.close()
