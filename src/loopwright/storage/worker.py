"""The threads that run blocking storage calls for event loops."""

import asyncio
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar, cast

from loopwright.storage.database import LOCK_TIMEOUT_SECONDS, Database

T = TypeVar("T")
_JobQueue = SimpleQueue[Callable[[], None] | None]

_CHECKS_PER_TIMEOUT = 8


def _run_jobs(jobs: _JobQueue) -> None:
    while job := jobs.get():
        job()
        del job  # It may reference a lock that its caller no longer waits for.
    jobs.put(None)  # Stops the next thread.


def _complete_future(future: asyncio.Future[object], value: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(value)


class _StallWatchdog:
    """Fails `future` once the database has made no progress for `timeout` seconds.

    It runs on a timer, not in the waiting task, since waking each of a thousand queued tasks to check is expensive.
    """

    def __init__(self, future: asyncio.Future[object], database: Database, timeout: float) -> None:
        self._future = future
        self._database = database
        self._timeout = timeout
        self._schedule_check(idle_checks=0)

    def _schedule_check(self, idle_checks: int) -> None:
        loop, interval = self._future.get_loop(), self._timeout / _CHECKS_PER_TIMEOUT
        self.timer = loop.call_later(interval, self._check_progress, self._database.progress_at, idle_checks)

    def _check_progress(self, previous_progress_at: float, idle_checks: int) -> None:
        # Counting checks, not seconds, keeps a blocked event loop from being reported as a stalled database.
        idle_checks = idle_checks + 1 if self._database.progress_at == previous_progress_at else 0
        if idle_checks < _CHECKS_PER_TIMEOUT:
            self._schedule_check(idle_checks)
        else:
            _complete_future(self._future, None, self._database.create_error(f"timed out after {self._timeout:g} s."))


class WorkerPool:
    """Daemon threads. The interpreter would join a ThreadPoolExecutor's at exit, even if the database hangs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._stalled_at = -LOCK_TIMEOUT_SECONDS
        self.reset_state()

    def reset_state(self) -> None:
        """Start over with no threads and no jobs, as a forked child must."""
        self._jobs: _JobQueue = SimpleQueue()
        self._unstarted_threads = [
            threading.Thread(target=_run_jobs, args=[self._jobs], name="loopwright-storage", daemon=True)
            for _ in range(self._database.worker_count)
        ]
        weakref.finalize(self, self._jobs.put, None)

    def start_threads(self) -> None:
        while self._unstarted_threads:
            with suppress(IndexError):  # Another caller took the last one.
                self._unstarted_threads.pop().start()

    def submit_job(self, job: Callable[[], None]) -> None:
        """Queue a job that never raises. Safe to call from a finalizer."""
        self._jobs.put(job)

    async def run_job(self, job: Callable[[], T], timeout: float) -> T:
        """Return the result of `job`, unless the database makes no progress for `timeout` seconds."""
        future: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        watchdog = _StallWatchdog(future, self._database, timeout)
        self.start_threads()
        self.submit_job(partial(self._execute_job, job, future))
        try:
            return cast(T, await future)
        finally:
            watchdog.timer.cancel()
            del future, watchdog  # Otherwise the traceback would keep a late result alive.

    def _execute_job(self, job: Callable[[], object], future: asyncio.Future[object]) -> None:
        if future.done():
            return
        value, failure, started_at = None, None, time.monotonic()
        try:
            value = job()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They may reference a lock that the job acquired.
            failure = error
        ended_at = time.monotonic()
        if ended_at - max(started_at, self._database.progress_at) >= LOCK_TIMEOUT_SECONDS:
            self._stalled_at = ended_at
        elif ended_at - self._stalled_at > LOCK_TIMEOUT_SECONDS:  # A locked database still serves reads.
            self._database.progress_at = ended_at
        if not future.done():  # A late result, which may be a lock, is dropped here before the thread's next job.
            with suppress(RuntimeError):  # The event loop has closed.
                future.get_loop().call_soon_threadsafe(_complete_future, future, value, failure)
