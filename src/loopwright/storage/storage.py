"""`Storage`: the interface to one database, shared by every agent in the process that has its URL."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, TypeVar

from loopwright.core.errors import ConfigError
from loopwright.storage.attachments import Attachments
from loopwright.storage.checkpointer import StorageSaver
from loopwright.storage.database import Database
from loopwright.storage.ledger import Ledger
from loopwright.storage.locks import Locks, get_run_lock_name
from loopwright.storage.memory import Memory, get_memory_thread_id
from loopwright.storage.runs import RunRecord, Runs, Status
from loopwright.storage.subagent_turns import SubagentTurns
from loopwright.storage.usage import UsageLedger
from loopwright.storage.worker import WorkerPool

T = TypeVar("T")

_STALL_TIMEOUT_SECONDS = 2.0


class Storage:
    """Every method but `run` blocks, may be called from any thread, and raises only StorageError."""

    def __init__(self, url: str, database: Database, saver_class: type[StorageSaver]) -> None:
        self.url = url
        self.password = database.password
        self._database = database
        self._workers = WorkerPool(database)
        self.locks = Locks(database, self._workers)
        self.runs = Runs(database)
        self.ledger = Ledger(database)
        self.attachments = Attachments(database)
        self.usage = UsageLedger(database)
        self.checkpointer = saver_class(database)
        self.memory = Memory(database, saver_class)
        self._subagent_turns = SubagentTurns(database, self.memory)
        for source in database.sources:
            weakref.finalize(self, source.close)

    async def run(self, fn: Callable[..., T], *args: Any, timeout: float = _STALL_TIMEOUT_SECONDS) -> T:
        """Call `fn` on a worker thread. Concurrent calls may run in any order.

        Raises once the database has made no progress for `timeout` seconds. If `fn` has not started, it never will.
        """
        return await self._workers.run_job(partial(fn, *args), timeout)

    def transaction(self, *, durable: bool = False) -> AbstractContextManager[None]:
        """Make the writes within it one commit. If any of them fails, none is kept."""
        return self._database.transaction(durable=durable)

    def exists(self) -> bool:
        return self._database.exists()

    def get_run_state(self, record: RunRecord) -> Status | Literal["crashed"]:
        """A run has crashed if it has not stopped and no process holds its lock."""
        if record.status != "running" or self.locks.is_held(get_run_lock_name(record.id)):
            return record.status
        latest = self.runs.get(record.id) or record  # It may have stopped just now.
        return "crashed" if latest.status == "running" else latest.status

    def forget(self, keys: Iterable[tuple[str, str]], subagent_storages: Iterable["Storage | None"] = ()) -> bool:
        """Erase the memory and the runs' content of each (agent, key) pair, and return whether there was any.

        The turns that those runs' sub-agents added to their own memory are erased too, here and in
        `subagent_storages`. Takes time in proportion to the database's size.
        """
        if not self.exists():
            return False
        thread_ids, erased_count = sorted({get_memory_thread_id(agent, key) for agent, key in keys}), 0
        with self.transaction():
            for thread_id in thread_ids:  # All before any erasure, since one key's runs may descend from another's.
                erased_count += self.memory.delete(thread_id)
                self._subagent_turns.link_runs("memory_thread = ?", thread_id)
            for thread_id in thread_ids:
                erased_count += self.runs.erase_contents("memory_thread = ?", thread_id)
        run_ids_by_thread = self._subagent_turns.find_run_ids(thread_ids)
        other_storages = set(subagent_storages) - {self} if run_ids_by_thread else ()
        for storage in self, *other_storages:
            if storage and storage.exists():
                erased_count += sum(starmap(storage.memory.remove_turns, run_ids_by_thread.items()))
                storage._database.compact()
        if run_ids_by_thread:  # Last, so that a call that failed can be repeated.
            self._subagent_turns.delete_links(thread_ids)
        return erased_count > 0

    def prune(self, older_than_seconds: float) -> int:
        """Delete the root runs that finished at least `older_than_seconds` ago, and return their number."""
        if not self.exists():
            return 0
        cutoff = time.time() - older_than_seconds
        deleted_count = self.runs.delete_expired(cutoff, self._subagent_turns.link_runs)
        self.usage.delete_expired(cutoff)
        if deleted_count:
            self._subagent_turns.delete_stale_links()
            self._database.compact()
        return deleted_count

    def delete_run(self, run_id: str) -> None:
        """Delete one run, whatever its status, with its events, claims, checkpoints and sub-agent runs."""
        self.runs.delete("id = ?", run_id)

    def close(self) -> None:
        """Release the connections. Locks that are held stay held, and later use connects again."""
        self.locks.wait_for_releases()
        for source in self._database.sources:
            source.close()


_storages_by_url: weakref.WeakValueDictionary[str, Storage] = weakref.WeakValueDictionary()
_registry_mutex = threading.RLock()


def open_storage(url: str, root: Path) -> Storage:
    """Return the storage at `url`, which connects on first use. A relative SQLite path starts at `root`."""
    if sys.platform == "win32":
        raise ConfigError("storage: its locks need Linux or macOS. Use WSL, or set storage to None to keep nothing.")
    scheme, separator, location = url.strip().partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "sqlite":
        url = f"sqlite:///{_resolve_sqlite_path(location, root)}"
    elif scheme in ("postgresql", "postgres"):
        url = f"postgresql://{location}"
    else:  # The URL is not quoted, since it may hold a password.
        raise ConfigError("storage: write sqlite:///path/to/file.db or postgresql://user:password@host/database.")
    with _registry_mutex:
        return _storages_by_url.get(url) or _storages_by_url.setdefault(url, _create_storage(url))


def _resolve_sqlite_path(location: str, root: Path) -> Path:
    if location.endswith(":memory:"):
        raise ConfigError("storage: an in-memory database is not supported. To keep nothing, set storage to None.")
    if not location.startswith("/") or location.endswith("/") or "?" in location or "\0" in location:
        raise ConfigError(
            "storage: write sqlite:///relative/file.db or sqlite:////absolute/file.db: a file's path, with no options."
        )
    return (root / Path(location[1:]).expanduser()).absolute()


def _create_storage(url: str) -> Storage:
    if url.startswith("sqlite:"):
        from loopwright.storage.sqlite import SqliteDatabase, SqliteStorageSaver

        return Storage(url, SqliteDatabase(Path(url.removeprefix("sqlite:///"))), SqliteStorageSaver)
    try:
        from loopwright.storage.postgres import PostgresDatabase, PostgresStorageSaver
    except ImportError:
        raise ConfigError("storage: PostgreSQL needs an extra. Run: pip install 'loopwright[postgres]'") from None
    return Storage(url, PostgresDatabase(url), PostgresStorageSaver)


_fork_locks = ExitStack()


def _before_fork() -> None:
    _fork_locks.enter_context(_registry_mutex)
    for storage in _storages_by_url.values():
        for source in storage._database.sources:
            _fork_locks.enter_context(source.hold_closed())


def _release_fork_locks() -> None:
    _fork_locks.pop_all().close()  # Emptied first: another thread may fork once it has the mutex.


def _after_fork_in_child() -> None:
    for storage in _storages_by_url.values():
        storage._workers.reset_state()
        storage.locks.reset_state()
        for source in storage._database.sources:
            source.reset_state()
    _release_fork_locks()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_release_fork_locks, after_in_child=_after_fork_in_child)
