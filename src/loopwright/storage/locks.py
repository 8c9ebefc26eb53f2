"""Named locks that end with their process. They distinguish a live run from a crashed one."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b

from loopwright.storage.database import Database
from loopwright.storage.worker import WorkerPool

_RELEASE_TIMEOUT_SECONDS = 0.5


def get_run_lock_name(run_id: str) -> str:
    """Return the name of the lock that a live run holds."""
    return f"run:{run_id}"


def hash_lock_name(name: str) -> int:
    """Return a 63-bit hash that is the same in every process."""
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Locks:
    def __init__(self, database: Database, workers: WorkerPool) -> None:
        self._database = database
        self._workers = workers
        self.reset_state()

    def reset_state(self) -> None:
        """Start over with nothing to release, as a forked child must."""
        self._deferred_releases: deque[tuple[int, str]] = deque()
        self._release_mutex = threading.Lock()

    def acquire(self, name: str) -> "Lock | None":
        """Return the lock, or None without waiting if it is held."""
        self._workers.start_threads()
        return Lock(self, name) if self._call_backend(self._database.locks.acquire_lock, name) else None

    def is_held(self, name: str) -> bool:
        return self._call_backend(self._database.locks.is_locked, name)

    def wait_for_releases(self) -> None:
        """Wait for deferred releases, but only briefly, since the database may hang."""
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while self._deferred_releases and time.monotonic() < deadline and not _is_on_event_loop():
            time.sleep(0.001)

    def _call_backend(self, method: Callable[[str], bool], name: str) -> bool:
        self._flush_releases()
        try:
            return method(name)
        except OSError as error:
            raise self._database.create_error(error) from None

    def _release_now(self, owner_pid: int, name: str) -> None:
        if owner_pid == os.getpid():  # A forked child has the object but not the lock.
            with suppress(OSError):
                self._database.locks.release_lock(name)

    def _defer_release(self, owner_pid: int, name: str) -> None:
        """Leave the release to a worker thread. Safe on an event loop and in a finalizer."""
        self._deferred_releases.append((owner_pid, name))
        self._workers.submit_job(self._flush_releases)

    def _flush_releases(self) -> None:
        while self._deferred_releases:
            with self._release_mutex:
                if self._deferred_releases:
                    self._release_now(*self._deferred_releases[0])
                    self._deferred_releases.popleft()  # Last, so that an acquire in another thread waits for it.


class Lock:
    def __init__(self, locks: Locks, name: str) -> None:
        self._locks = locks
        self._ownership = [(os.getpid(), name)]  # Popping is atomic, so two threads cannot both release it.

    def release(self) -> None:
        """Never blocks an event loop: there the release is deferred, and other processes see it slightly later."""
        release = self._locks._defer_release if _is_on_event_loop() else self._locks._release_now
        with suppress(IndexError):
            release(*self._ownership.pop())

    def __del__(self) -> None:
        if self._ownership:
            self._locks._defer_release(*self._ownership.pop())
