"""SQLite: one file, shared by the processes of one machine."""

import fcntl
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from langgraph.checkpoint.sqlite import SqliteSaver

from loopwright.storage import schema
from loopwright.storage.checkpointer import StorageSaver
from loopwright.storage.database import LOCK_TIMEOUT_SECONDS, Database, SharedConnection
from loopwright.storage.locks import hash_lock_name

MAINTENANCE_LOCK = "storage:compacting"
"""Held during a VACUUM or a migration. It tells waiting processes that the database is busy, not hung."""
_MAX_WAIT_SECONDS = 60
_CONTENTION_ERRORS = (BlockingIOError, PermissionError)  # POSIX allows lockf either.
_WAL_PAGES = 200
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = NORMAL",
    "fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    f"wal_autocheckpoint = {_WAL_PAGES}",
    f"journal_size_limit = {_WAL_PAGES * 4096}",
)


def _wait_until(condition: Callable[[], bool], timeout: float, timeout_message: str) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(timeout_message)
        time.sleep(0.01)


def _create_directory(directory: Path) -> None:
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700, parents=True)
        (directory / ".gitignore").write_text("*\n")


def _truncate_wal(connection: sqlite3.Connection) -> bool:
    is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_blocked


class SqliteDatabase(Database):
    driver_error = sqlite3.Error
    text_type = "TEXT"
    checkpoint_tables = ("checkpoints", "writes")
    worker_count = 1

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        self.locks = LockFile(path)
        self.sources = [SharedConnection(self, self._open_database, self._has_file_changed)]
        self._file_identity = (0, 0)
        self._is_synchronous_full = False

    def exists(self) -> bool:
        try:
            return self.path.exists()
        except OSError as error:
            raise self.create_error(error) from None

    def lock_until_commit(self, name: str) -> None:
        """Every transaction already locks the whole file."""

    def list_tables(self) -> set[str]:
        return {name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def compact(self) -> None:
        # Only VACUUM is sure to drop deleted text: secure_delete misses the copies left when rows change pages.
        try:
            with self._hold_maintenance_lock(), closing(self._connect_to_file("rw")) as connection:
                self._execute_sql(connection, "VACUUM")
                _wait_until(lambda: _truncate_wal(connection), 5, "a reader keeps deleted rows on disk")
        except (sqlite3.Error, OSError) as error:
            reason = f"the rows are deleted, but the file was not rewritten ({error}). Try again."
            raise self.create_error(reason) from None

    @contextmanager
    def _hold_maintenance_lock(self) -> Iterator[None]:
        _wait_until(lambda: self.locks.acquire_lock(MAINTENANCE_LOCK), _MAX_WAIT_SECONDS, "another VACUUM is running")
        try:
            yield
        finally:
            self.locks.release_lock(MAINTENANCE_LOCK)

    def _open_database(self) -> sqlite3.Connection:
        _create_directory(self.path.parent)
        with suppress(FileExistsError):  # Never open an existing file: closing any descriptor drops SQLite's locks.
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._file_identity = self._get_file_identity()
        if not (self._file_identity[1] & stat.S_IWUSR and os.access(self.path, os.W_OK)):
            raise self.create_error("the file is read-only.")
        if Path(f"{self.path}-wal").exists():
            # Closing a writable connection checkpoints the WAL into the file, which may turn out not to be ours.
            with closing(self._connect_to_file("ro")) as reader, self._bind_connection(reader):
                schema.read_format_version(self)
        with ExitStack() as on_error:
            connection = on_error.enter_context(closing(self._connect_to_file("rw")))
            with self._bind_connection(connection):
                self._prepare_database()
            on_error.pop_all()
        return connection

    def _prepare_database(self) -> None:
        version = schema.read_format_version(self)
        if version == 0:
            self.path.chmod(0o600)
            self._file_identity = self._get_file_identity()
        for pragma in _PRAGMAS:
            self.query(f"PRAGMA {pragma}")
        self._is_synchronous_full = False
        if version < len(schema.MIGRATIONS):
            with self.transaction(), ExitStack() as cleanup:
                if version and self.locks.acquire_lock(MAINTENANCE_LOCK):
                    cleanup.callback(self.locks.release_lock, MAINTENANCE_LOCK)
                schema.apply_migrations(self, SqliteStorageSaver(self))

    def _connect_to_file(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=0.02, isolation_level=None, check_same_thread=False)

    def _get_file_identity(self) -> tuple[int, int]:
        status = os.stat(self.label)  # noqa: PTH116  # Runs before every transaction, and pathlib is slower.
        return status.st_ino, status.st_mode

    def _has_file_changed(self, connection: sqlite3.Connection) -> bool:
        try:
            return self._get_file_identity() != self._file_identity
        except FileNotFoundError:
            return True

    def _begin_transaction(self, connection: sqlite3.Connection, durable: bool) -> None:
        if durable != self._is_synchronous_full:
            self._execute_sql(connection, f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._is_synchronous_full = durable
        self._execute_sql(connection, "BEGIN IMMEDIATE")

    def _execute_sql(self, connection: sqlite3.Connection, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Retry on SQLITE_BUSY for as long as other connections commit or the maintenance lock is held."""
        started_at = progress_at = time.monotonic()
        data_version: list[Any] = []
        while True:
            try:
                return connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                previous_version = data_version
                with suppress(sqlite3.OperationalError):
                    data_version = connection.execute("PRAGMA data_version").fetchall()
                now = time.monotonic()
                has_new_commit = previous_version and previous_version != data_version
                if has_new_commit or (sql != "VACUUM" and self.locks.is_locked(MAINTENANCE_LOCK)):
                    self.progress_at = progress_at = now
                if now - progress_at > LOCK_TIMEOUT_SECONDS or now - started_at > _MAX_WAIT_SECONDS:
                    raise
            time.sleep(0.001)  # SQLite skips its own busy timeout where waiting could deadlock.


class SqliteStorageSaver(StorageSaver, SqliteSaver):
    @property
    def conn(self) -> sqlite3.Connection:  # type: ignore[override]
        """The stock `list` opens a second cursor on it, while it holds the first."""
        with self._database.connection() as connection:
            return cast(sqlite3.Connection, connection)

    def setup(self) -> None:
        # The stock setup() commits the open transaction, so it runs on a scratch database whose schema is then copied.
        with SqliteSaver.from_conn_string(":memory:") as template:
            template.setup()
            for (statement,) in template.conn.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"):
                self._database.query(statement)

    @contextmanager
    def cursor(self, transaction: bool = True) -> Generator[sqlite3.Cursor]:
        scope = self._database.transaction() if transaction else self._read_snapshot()
        with scope, self._database.connection() as connection, closing(connection.cursor()) as cursor:
            yield cursor

    @contextmanager
    def _read_snapshot(self) -> Iterator[None]:
        """Start reading through `query`, which retries on SQLITE_BUSY as the stock saver's statements do not."""
        with self._database.connection() as connection:
            connection.execute("SAVEPOINT snapshot")
            try:
                self._database.query("PRAGMA schema_version")
                yield
            finally:
                if connection.in_transaction:  # Some errors roll it back.
                    connection.execute("RELEASE snapshot")


class _OpenFile(NamedTuple):
    descriptor: int
    locked_offsets: set[int]


_open_files: dict[Path, _OpenFile] = {}
_open_files_mutex = threading.Lock()


def _reset_lock_files() -> None:
    global _open_files_mutex
    _open_files_mutex = threading.Lock()
    while _open_files:
        os.close(_open_files.popitem()[1].descriptor)


os.register_at_fork(after_in_child=_reset_lock_files)


def _get_lock_offset(name: str) -> int:
    return 1 + hash_lock_name(name) % 2**40  # Within the largest offset of any common file system.


class LockFile:
    """Named locks as POSIX record locks on single bytes of one empty file, which exists only while some are held.

    The filelock package does not fit: it needs a descriptor for each lock, so 1,000 live runs would all but exhaust a
    limit of 1,024. Record locks share one descriptor, can be tested without being acquired, end with their process and
    are not inherited by a child. But they do not exclude their own process, and closing any descriptor of the file
    releases them all, hence the process-wide `_open_files`.
    """

    def __init__(self, database_path: Path) -> None:
        self._database_path = database_path

    @cached_property
    def _path(self) -> Path:
        return Path(f"{os.path.realpath(self._database_path)}-locks")

    def acquire_lock(self, name: str) -> bool:
        offset = _get_lock_offset(name)
        with self._borrow_file() as file:
            if offset in file.locked_offsets:
                return False
            try:
                fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            except _CONTENTION_ERRORS:
                return False
            file.locked_offsets.add(offset)
            return True

    def release_lock(self, name: str) -> None:
        offset = _get_lock_offset(name)
        with self._borrow_file() as file:
            file.locked_offsets.discard(offset)
            fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, offset)

    def is_locked(self, name: str) -> bool:
        if self._path not in _open_files and not self._path.exists():
            return False
        offset = _get_lock_offset(name)
        with self._borrow_file() as file:
            os.lseek(file.descriptor, offset, os.SEEK_SET)
            try:
                os.lockf(file.descriptor, os.F_TEST, 1)
            except _CONTENTION_ERRORS:
                return True
            return offset in file.locked_offsets

    @contextmanager
    def _borrow_file(self) -> Iterator[_OpenFile]:
        with _open_files_mutex:
            file = _open_files[self._path] = _open_files.get(self._path) or self._open_file()
            try:
                yield file
            finally:
                if not file.locked_offsets:
                    self._close_file(_open_files.pop(self._path))

    def _open_file(self) -> _OpenFile:
        """Each process that has the file open holds a shared lock on byte 0, so that only the last one deletes it."""
        if not self._path.parent.exists():
            _create_directory(self._database_path.parent)
        while True:
            descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_SH, 1)
            if os.fstat(descriptor).st_nlink:
                return _OpenFile(descriptor, set())
            os.close(descriptor)

    def _close_file(self, file: _OpenFile) -> None:
        with suppress(OSError):
            fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1)  # Otherwise two that close together would block each other.
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
            if os.fstat(file.descriptor).st_nlink:
                self._path.unlink()
        os.close(file.descriptor)
