"""Connections and transactions. The subclasses in sqlite.py and postgres.py hold all that differs between the two."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

from loopwright.core.errors import StorageError

LOCK_TIMEOUT_SECONDS = 1.8
"""Just under the timeout of `Storage.run`, so that the caller gets the database's own error."""
BATCH_SIZE = 500

inherited_connections: list[object] = []
"""What was still open at a fork. The child keeps it referenced, since closing it there would disturb the parent."""


def format_placeholders(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


class _ThreadState(threading.local):
    connection: Any = None
    in_transaction = False
    is_durable = False
    failure: StorageError | None = None
    """The error that aborted the open transaction."""


class LockBackend(Protocol):
    """Non-blocking, non-reentrant locks: a held lock excludes its own process too."""

    def acquire_lock(self, name: str) -> bool: ...

    def release_lock(self, name: str) -> None: ...

    def is_locked(self, name: str) -> bool: ...


class Database(ABC):
    driver_error: type[Exception]
    text_type: str
    """The column type for text that sorts by its bytes."""
    checkpoint_tables: tuple[str, ...]
    """The stock saver's tables that have `thread_id` and `checkpoint_ns` columns."""
    connection_wait_seconds: float = LOCK_TIMEOUT_SECONDS
    worker_count: int
    locks: LockBackend
    sources: Sequence["ConnectionSource"]
    """Everything that holds connections. Queries use the first."""

    def __init__(self, label: str, password: str | None = None) -> None:
        self.label = label
        """Names the database in messages, without a password."""
        self.password = password
        self.progress_at = 0.0
        """The monotonic time of the latest completed work. While it advances, waiting is queuing and not a fault."""
        self.error_types = self.driver_error, OSError, OverflowError, UnicodeError
        self._thread = _ThreadState()

    @abstractmethod
    def exists(self) -> bool:
        """Return whether anything was ever stored, without creating anything."""

    @abstractmethod
    def lock_until_commit(self, name: str) -> None:
        """Block other transactions that lock the same `name`, in any process."""

    @abstractmethod
    def compact(self) -> None:
        """Remove deleted rows from the database's files."""

    @abstractmethod
    def list_tables(self) -> set[str]: ...

    @abstractmethod
    def _begin_transaction(self, connection: Any, durable: bool) -> None: ...

    @abstractmethod
    def _execute_sql(self, connection: Any, sql: str, parameters: Sequence[object] = ()) -> list[Any]: ...

    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement and return its rows. A statement that writes belongs in a transaction."""
        with self.connection() as connection:
            return self._execute_sql(connection, sql, parameters)

    def query_ids(self, sql: str, ids: Sequence[str], *parameters: object) -> list[Any]:
        """Run `sql` for batches of `ids`, which fill its `{ids}`. Any other `parameters` must come before that."""
        rows = []
        for start in range(0, len(ids), BATCH_SIZE):
            batch = ids[start : start + BATCH_SIZE]
            rows += self.query(sql.format(ids=format_placeholders(batch)), *parameters, *batch)
        return rows

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """Borrow a driver connection, or reuse the calling thread's. A driver error aborts its transaction."""
        thread = self._thread
        if thread.failure:
            raise thread.failure
        try:
            if thread.connection is not None:
                yield thread.connection
            else:
                with self.sources[0].borrow_connection() as connection, self._bind_connection(connection):
                    yield connection
        except self.error_types as error:
            failure = self.create_error(error)
            thread.failure = failure if thread.in_transaction else None
            raise failure from None

    def transaction(self, *, durable: bool = False) -> AbstractContextManager[None]:
        """A commit survives a crash of this process, and if `durable` a power failure. Nested transactions join it."""
        if not self._thread.in_transaction:
            return self._run_transaction(durable)
        if durable and not self._thread.is_durable:
            raise RuntimeError("A transaction with durable=True cannot join one with durable=False.")
        return nullcontext()

    def create_error(self, reason: object) -> StorageError:
        return StorageError(f"Cannot use the storage at {self.label}: {' '.join(str(reason).split())}")

    @contextmanager
    def _run_transaction(self, durable: bool) -> Iterator[None]:
        thread = self._thread
        with self.connection() as connection:
            thread.in_transaction, thread.is_durable = True, durable
            try:
                self._begin_transaction(connection, durable)
                yield
                self.query("COMMIT")  # Raises if the caller caught an error that aborted the transaction.
                self.progress_at = time.monotonic()
            except BaseException:
                with suppress(self.driver_error):
                    connection.rollback()
                raise
            finally:
                thread.in_transaction, thread.failure = False, None

    @contextmanager
    def _bind_connection(self, connection: Any) -> Iterator[None]:
        """Send the calling thread's queries to `connection`."""
        self._thread.connection = connection
        try:
            yield
        finally:
            self._thread.connection = None


class ConnectionSource(ABC):
    """Connects on first use, reconnects after `close`, and shares no connection with a forked child."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._mutex = threading.RLock()

    @abstractmethod
    def borrow_connection(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def close(self) -> None:
        """Close idle connections now, and busy ones when they are returned."""

    @contextmanager
    def hold_closed(self) -> Iterator[None]:
        """For a fork. SQLite tracks its file locks per process: a child with that state would write without locks."""
        mutex = self._mutex
        is_locked = mutex.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        self.close()
        yield
        if is_locked:
            mutex.release()

    def reset_state(self) -> None:
        """Start over with no connections, as a forked child must."""
        self._mutex = threading.RLock()

    @contextmanager
    def _hold_mutex(self) -> Iterator[None]:
        """Wait for the mutex for as long as the database makes progress."""
        timeout = self._database.connection_wait_seconds
        while not self._mutex.acquire(timeout=timeout):
            if time.monotonic() - self._database.progress_at > timeout:
                raise self._database.create_error(f"timed out after {timeout} s waiting for a connection.")
        try:
            yield
        finally:
            self._mutex.release()


class SharedConnection(ConnectionSource):
    """One connection, which threads use one at a time."""

    def __init__(self, database: Database, connect: Callable[[], Any], is_stale: Callable[[Any], bool]) -> None:
        super().__init__(database)
        self._connect = connect
        self._is_stale = is_stale
        self._connection: Any = None
        self._is_borrowed = self._is_closing = False

    @contextmanager
    def borrow_connection(self) -> Iterator[Any]:
        with self._hold_mutex():
            self._is_borrowed = True
            try:
                if self._connection is None or self._is_stale(self._connection):
                    self._disconnect()
                    self._connection = self._connect()
                yield self._connection
            finally:
                self._is_borrowed = False
                if self._is_closing:
                    self._disconnect()

    def close(self) -> None:
        self._is_closing = True
        if self._mutex.acquire(blocking=False):
            if not self._is_borrowed:
                self._disconnect()
            self._mutex.release()

    def reset_state(self) -> None:
        super().reset_state()
        inherited_connections.append(self._connection)
        self._connection, self._is_borrowed = None, False

    def _disconnect(self) -> None:
        connection, self._connection, self._is_closing = self._connection, None, False
        if connection is not None:
            with suppress(self._database.driver_error):
                connection.close()
