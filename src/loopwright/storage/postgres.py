"""PostgreSQL: a schema named `loopwright`, shared by any number of machines."""

import os
import select
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row
from psycopg_pool import ConnectionPool, PoolClosed

from loopwright.core.errors import ConfigError, StorageError
from loopwright.storage import schema
from loopwright.storage.checkpointer import StorageSaver
from loopwright.storage.database import (
    LOCK_TIMEOUT_SECONDS,
    ConnectionSource,
    Database,
    SharedConnection,
    inherited_connections,
)
from loopwright.storage.locks import hash_lock_name
from loopwright.storage.serializer import Boxed

_Connection = psycopg.Connection[Any]

_POOL_SIZE = 4
_CONNECT_TIMEOUT_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 0.5  # A pool's threads stop at once, unless one is connecting.
_DEFAULT_PARAMETERS: dict[str, Any] = {
    "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
    "keepalives_idle": 15,
    "tcp_user_timeout": 30_000,
    "client_encoding": "utf8",
    "autocommit": True,
}
_SESSION_SETTINGS = f"""
    SET search_path = loopwright;
    SET lock_timeout = {LOCK_TIMEOUT_SECONDS * 1000:.0f};
    SET synchronous_commit = off;
    SET default_transaction_isolation = 'read committed';
    SET idle_session_timeout = 0;
    SET idle_in_transaction_session_timeout = '30s';
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3
"""  # The last line frees the locks of a machine that lost power.
_SELECT_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'loopwright'"


def _parse_url(url: str) -> dict[str, Any]:
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):  # Its message may quote the password.
        parameters = None
    # An unescaped @ or / in a password leaves part of it in another field, from where it would reach messages.
    if (
        parameters is None
        or "@" in f"{parameters.get('host')}{parameters.get('dbname')}"
        or not set(str(parameters.get("port", ""))) <= set("0123456789,")
    ):
        raise ConfigError(
            "storage: invalid PostgreSQL URL. Write postgresql://user:password@host:5432/database,"
            " with any @, / or % in the password percent-encoded."
        )
    return parameters


def _configure_session(connection: _Connection) -> None:
    connection.execute(_SESSION_SETTINGS)


def _is_disconnected(connection: _Connection) -> bool:
    """Check an idle connection without a round trip: a server sends it data only to end the session."""
    if connection.closed:
        return True
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


class PostgresDatabase(Database):
    driver_error = psycopg.Error
    text_type = 'TEXT COLLATE "C"'
    checkpoint_tables = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
    worker_count = _POOL_SIZE
    connection_wait_seconds = _CONNECT_TIMEOUT_SECONDS  # Another thread may be connecting, or creating the tables.
    locks: "AdvisoryLocks"

    def __init__(self, url: str) -> None:
        self.parameters = parameters = _DEFAULT_PARAMETERS | _parse_url(url)
        port = f":{parameters['port']}" if "port" in parameters else ""
        label = f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"
        super().__init__(label, parameters.get("password"))
        self.locks = AdvisoryLocks(self)
        self.sources = [_ReopeningPool(self), self.locks]

    def exists(self) -> bool:
        return bool(self.locks.query(_SELECT_TABLES))  # Opening the pool would create the tables.

    def list_tables(self) -> set[str]:
        return {name for (name,) in self.query(_SELECT_TABLES)}

    def lock_until_commit(self, name: str) -> None:
        self.query("SELECT pg_advisory_xact_lock(?)", -hash_lock_name(name))  # Named locks use the positive keys.

    def compact(self) -> None:
        # VACUUM FULL would block every run until it ends.
        self.query("VACUUM (SKIP_LOCKED) " + ", ".join(f'"{name}"' for name in self.list_tables()))

    def create_error(self, reason: object) -> StorageError:
        text = str(reason)
        if self.password:
            text = text.replace(self.password, "***").replace(quote(self.password, safe=""), "***")
        return super().create_error(text)

    def open_connection(self) -> _Connection:
        connection = psycopg.connect(**self.parameters)
        _configure_session(connection)
        return connection

    def prepare_database(self) -> None:
        """Check the format and migrate, on a direct connection: a pool reports any failure to connect as a timeout."""
        with self.open_connection() as connection, self._bind_connection(connection):
            self.locks.renew_locks()  # Whatever ended the previous pool has probably ended their session too.
            if schema.read_format_version(self) < len(schema.MIGRATIONS):
                with self.transaction():
                    self.lock_until_commit("format")
                    if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'loopwright'"):
                        self.query("CREATE SCHEMA loopwright")
                    schema.apply_migrations(self, PostgresStorageSaver(self))

    def _begin_transaction(self, connection: _Connection, durable: bool) -> None:
        connection.execute("BEGIN; SET LOCAL synchronous_commit = on" if durable else "BEGIN")

    def _execute_sql(self, connection: _Connection, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        cursor = connection.execute(sql.replace("?", "%s"), parameters or None, binary=bool(parameters))
        return cursor.fetchall() if cursor.rownumber is not None else []


class _ReopeningPool(ConnectionSource):
    """A psycopg pool that is replaced as soon as one of its connections is lost.

    The pool's own recovery backs off for seconds after a server restart, which is longer than a run waits for storage.
    """

    _database: PostgresDatabase
    _pool: ConnectionPool | None = None

    @contextmanager
    def borrow_connection(self) -> Iterator[_Connection]:
        pool, connection = self._get_live_connection()
        try:
            yield connection
        finally:
            if connection.closed:
                pool.close(_CLOSE_TIMEOUT_SECONDS)
            pool.putconn(connection)

    def close(self) -> None:
        if self._pool:
            self._pool.close(_CLOSE_TIMEOUT_SECONDS)

    def reset_state(self) -> None:
        super().reset_state()
        inherited_connections.append(self._pool)
        self._pool = None

    def _get_live_connection(self) -> tuple[ConnectionPool, _Connection]:
        while True:
            pool = self._open_pool()  # Raises if the server is down.
            with suppress(PoolClosed):  # Another thread closed it.
                connection = pool.getconn(timeout=_CONNECT_TIMEOUT_SECONDS)
                if not _is_disconnected(connection):
                    return pool, connection
                pool.close(_CLOSE_TIMEOUT_SECONDS)
                pool.putconn(connection)

    def _open_pool(self) -> ConnectionPool:
        with self._hold_mutex():
            if self._pool is None or self._pool.closed:
                self._database.prepare_database()
                self._pool = ConnectionPool(
                    kwargs=self._database.parameters,
                    configure=_configure_session,
                    min_size=1,
                    max_size=_POOL_SIZE,
                    num_workers=1,
                    open=True,
                )
            return self._pool


class AdvisoryLocks(SharedConnection):
    """Session-level advisory locks, on a dedicated connection that stays open for as long as any is held."""

    _database: PostgresDatabase

    def __init__(self, database: PostgresDatabase) -> None:
        super().__init__(database, self._open_session, _is_disconnected)
        self._held_keys: set[int] = set()

    def query(self, sql: str, *parameters: object) -> list[Any]:
        try:
            with self.borrow_connection() as connection:
                return list(connection.execute(sql, parameters))
        except self._database.error_types as error:
            raise self._database.create_error(error) from None

    def acquire_lock(self, name: str) -> bool:
        key = hash_lock_name(name)
        with self._hold_mutex():
            if key in self._held_keys or not self.query("SELECT pg_try_advisory_lock(%s)", key)[0][0]:
                return False
            self._held_keys.add(key)
            return True

    def release_lock(self, name: str) -> None:
        key = hash_lock_name(name)
        try:
            with self._hold_mutex():
                self._held_keys.discard(key)
                self.query("SELECT pg_advisory_unlock(%s)", key)
        except StorageError:
            self._held_keys.discard(key)
            super().close()  # Ending the session is the only other way to release it.

    def is_locked(self, name: str) -> bool:
        sql = (
            "SELECT 1 FROM pg_locks JOIN pg_database ON database = pg_database.oid WHERE datname = current_database()"
            " AND locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = %s"
        )
        return bool(self.query(sql, hash_lock_name(name)))

    def renew_locks(self) -> None:
        """Reacquire the held locks if their session has ended."""
        if self._held_keys:
            self.query("SELECT 1")

    def close(self) -> None:
        if self._mutex.acquire(blocking=False):
            if not self._held_keys:
                super().close()
            self._mutex.release()

    def reset_state(self) -> None:
        if self._connection is not None and not self._connection.closed:
            # The child's copy of the socket would keep the session, and its locks, alive after the parent exits.
            with Path(os.devnull).open() as null_device:
                os.dup2(null_device.fileno(), self._connection.fileno(), inheritable=False)
        self._held_keys = set()
        super().reset_state()

    def _open_session(self) -> _Connection:
        connection = self._database.open_connection()
        for key in list(self._held_keys):  # They ended with the previous session, but their runs are still live.
            connection.execute("SELECT pg_try_advisory_lock(%s)", [key])
        return connection


class PostgresStorageSaver(StorageSaver, PostgresSaver):
    # An index cannot be built concurrently within a transaction, and need not be on an empty table.
    MIGRATIONS = [statement.replace(" CONCURRENTLY", "") for statement in PostgresSaver.MIGRATIONS]  # noqa: RUF012
    pipe = None

    def setup(self) -> None:
        PostgresSaver.setup(self)

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> RunnableConfig:
        # The stock saver inlines scalars as JSONB, which rejects NUL, lone surrogates and NaN, and makes 1e22 an int.
        values = {
            channel: Boxed(value) if isinstance(value, str | float) else value
            for channel, value in checkpoint["channel_values"].items()
        }
        return super().put(config, checkpoint | {"channel_values": values}, *args, **kwargs)

    @contextmanager
    def _cursor(self, *, pipeline: bool = False) -> Generator[psycopg.Cursor[DictRow]]:
        """The stock saver passes `pipeline=True` for its writes."""
        with (
            self._database.transaction() if pipeline else nullcontext(),
            self._database.connection() as connection,
            connection.cursor(binary=True, row_factory=dict_row) as cursor,
        ):
            yield cursor
