"""The tables, and the migrations that bring a database of an older format up to date."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import ormsgpack

from loopwright.core.errors import StorageError
from loopwright.storage.checkpointer import StorageSaver
from loopwright.storage.database import Database
from loopwright.storage.memory import MEMORY_THREAD_PREFIX, build_memory_channels
from loopwright.storage.runs import build_search_text, summarize_request, summarize_result
from loopwright.storage.serializer import decode_escape, map_state, unpack_value
from loopwright.utils.messages import convert_format_1_message

log = logging.getLogger("loopwright")

_FORMAT_1_DEFAULT_WINDOW = 20
_FORMAT_1_TABLES = """
CREATE TABLE loopwright_format (version INTEGER NOT NULL);
INSERT INTO loopwright_format VALUES (0);

CREATE TABLE runs (
    id {text} PRIMARY KEY,
    agent {text} NOT NULL,
    root_id {text} NOT NULL,
    parent_id {text},
    status {text} NOT NULL,
    started_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    cancel_requested BOOLEAN NOT NULL,
    review {text},
    halted {text},
    iterations INTEGER NOT NULL,
    tool_calls INTEGER NOT NULL,
    tool_errors INTEGER NOT NULL,
    tokens BIGINT,
    cost_usd DOUBLE PRECISION,
    duration_ms BIGINT NOT NULL,
    forgotten BOOLEAN NOT NULL,
    memory_thread {text}
);
CREATE INDEX runs_by_time ON runs (started_at, id) WHERE parent_id IS NULL;
CREATE INDEX runs_by_agent ON runs (agent, started_at) WHERE parent_id IS NULL;
CREATE INDEX runs_by_halt ON runs (halted, started_at) WHERE parent_id IS NULL AND halted IS NOT NULL;
CREATE INDEX runs_unfinished ON runs (status, started_at) WHERE parent_id IS NULL AND status <> 'finished';
CREATE INDEX runs_by_parent ON runs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_memory ON runs (memory_thread) WHERE memory_thread IS NOT NULL;

CREATE TABLE run_contents (
    id {text} PRIMARY KEY,
    memory_key BYTEA NOT NULL,
    source BYTEA NOT NULL,
    host BYTEA NOT NULL,
    request BYTEA NOT NULL,
    result BYTEA NOT NULL
);

CREATE TABLE event_batches (
    root_id {text} NOT NULL,
    last_seq BIGINT NOT NULL,
    events BYTEA NOT NULL,
    PRIMARY KEY (root_id, last_seq)
);

CREATE TABLE claims (
    run_id {text} NOT NULL,
    key {text} NOT NULL,
    position INTEGER NOT NULL,
    tool {text} NOT NULL,
    outcome BYTEA,
    PRIMARY KEY (run_id, key)
);

CREATE TABLE checkpoints (
    thread_id {text} NOT NULL,
    namespace {text} NOT NULL,
    id {text} NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (thread_id, namespace)
)
"""
_SUBAGENT_TURNS_TABLE = """
CREATE TABLE subagent_turns (
    ancestor_thread {text} NOT NULL,
    memory_thread {text} NOT NULL,
    run_id {text} NOT NULL,
    PRIMARY KEY (ancestor_thread, memory_thread, run_id)
);
CREATE INDEX subagent_turns_by_thread ON subagent_turns (memory_thread)
"""
_USAGE_TABLE = """
CREATE TABLE usage_entries (
    id {text} PRIMARY KEY,
    agent {text} NOT NULL,
    user_hash {text} NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    run_id {text} NOT NULL,
    pending_run_id {text},
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost_usd DOUBLE PRECISION
);
CREATE INDEX usage_by_user ON usage_entries (agent, user_hash, created_at);
CREATE INDEX usage_by_run ON usage_entries (run_id);
CREATE INDEX runs_by_user ON runs (user_hash, started_at) WHERE user_hash IS NOT NULL
"""
_ATTACHMENTS_TABLE = """
CREATE TABLE attachments (
    run_id {text} NOT NULL,
    digest {text} NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run_id, digest)
)
"""


def _execute_script(database: Database, script: str) -> None:
    for statement in script.format(text=database.text_type).split(";"):
        database.query(statement)


_FORMAT_2_RUN_COLUMNS = (
    "call_count INTEGER NOT NULL DEFAULT 0",
    "doubtful BOOLEAN NOT NULL DEFAULT FALSE",
    "key_text {text} NOT NULL DEFAULT ''",
    "request_text {text} NOT NULL DEFAULT ''",
    "user_hash {text}",
    "input_tokens BIGINT",
)


def _create_format_1(database: Database, saver: StorageSaver) -> None:
    _execute_script(database, _FORMAT_1_TABLES)


def _migrate_to_format_2(database: Database, saver: StorageSaver) -> None:
    """Move memory and the state of unfinished runs to the stock saver's tables, one thread at a time."""
    database.query("ALTER TABLE checkpoints RENAME TO format_1_checkpoints")  # The stock saver uses the same name.
    saver.setup()
    _execute_script(database, _SUBAGENT_TURNS_TABLE)
    _execute_script(database, _ATTACHMENTS_TABLE)
    for (thread_id,) in database.query("SELECT thread_id FROM format_1_checkpoints WHERE namespace = ''"):
        try:
            values = _read_format_1_thread(database, thread_id)
        except (ValueError, LookupError) as error:  # Format 1 could not read it either, and it must not block the rest.
            log.warning("Dropped the damaged checkpoint of thread_id=%r from %s: %s", thread_id, database.label, error)
            continue
        if "turns" in values:
            for turn in values["turns"]:
                turn["messages"] = [convert_format_1_message(message) for message in turn["messages"]]
            window = max(len(values["turns"]), _FORMAT_1_DEFAULT_WINDOW)  # Format 1 did not store it.
            saver.put_values(MEMORY_THREAD_PREFIX + thread_id, build_memory_channels(values["turns"], window))
        else:  # The graph upgrades this state when it loads it.
            saver.put_values(thread_id, {"run": values["run"], "next_node": values["node"]})
        database.progress_at = time.monotonic()
    database.query("DROP TABLE format_1_checkpoints")
    database.query("UPDATE runs SET memory_thread = ? || memory_thread", MEMORY_THREAD_PREFIX)  # NULL stays NULL.
    _add_summary_columns(database)
    _execute_script(database, _USAGE_TABLE)


def _add_summary_columns(database: Database) -> None:
    for column in _FORMAT_2_RUN_COLUMNS:
        database.query(f"ALTER TABLE runs ADD COLUMN {column.format(text=database.text_type)}")
    # A forgotten run has no result to count.
    database.query(
        "UPDATE runs SET call_count = CASE WHEN tool_errors > tool_calls THEN tool_errors ELSE tool_calls END"
    )
    for (run_id,) in database.query("SELECT id FROM runs WHERE NOT forgotten"):
        for row in database.query("SELECT memory_key, request, result FROM run_contents WHERE id = ?", run_id):
            with suppress(StorageError):  # A damaged record is reported when it is read.
                memory_key, request, result = map(unpack_value, row)
                values = {"key_text": build_search_text(memory_key), **summarize_request(request)}
                values |= summarize_result(result) if result else {}
                assignments = ", ".join(f"{name} = ?" for name in values)
                database.query(f"UPDATE runs SET {assignments} WHERE id = ?", *values.values(), run_id)
        database.progress_at = time.monotonic()


def _read_format_1_thread(database: Database, thread_id: str) -> dict[str, Any]:
    """Return the thread's values. A tool result's long text was stored apart, in a namespace named by its digest."""

    @cache
    def read_namespace(namespace: str) -> dict[str, Any]:
        sql = "SELECT content FROM format_1_checkpoints WHERE thread_id = ? AND namespace = ?"
        content = database.query(sql, thread_id, namespace)[0][0]
        checkpoint, _ = ormsgpack.unpackb(content[1:], option=ormsgpack.OPT_NON_STR_KEYS)
        values: dict[str, Any] = checkpoint["channel_values"]
        is_escaped = content[:1] == b"e"
        return map_state(values, partial(decode_escape, prefix="\0")) if is_escaped else values

    values = read_namespace("")
    if run := values.get("run"):
        for result in *run["calls"], *run["artifacts"].values(), *run["written"].values():
            digests = {name: value for name, value in result.items() if isinstance(value, bytes)}
            result.update({name: read_namespace(digest.hex())["text"] for name, digest in digests.items()})
    return values


MIGRATIONS: list[Callable[[Database, StorageSaver], object]] = [_create_format_1, _migrate_to_format_2]
"""Item N takes format N to format N + 1. To change the format, append one: never edit a released one."""


def read_format_version(database: Database) -> int:
    """Return the format's version, or 0 for an empty database. Raise if it is another program's or a newer format."""
    tables = database.list_tables()
    if not tables:
        return 0
    rows = database.query("SELECT version FROM loopwright_format") if "loopwright_format" in tables else []
    if not rows:
        raise database.create_error("it holds another program's tables. Give `storage` a database of its own.")
    version = int(rows[0][0])
    if version > len(MIGRATIONS):
        raise database.create_error(
            f"it has format {version}, and this Loopwright reads formats up to {len(MIGRATIONS)}. Upgrade Loopwright."
        )
    return version


def apply_migrations(database: Database, saver: StorageSaver) -> None:
    """Call within a transaction that excludes other processes, one of which may have migrated the database first."""
    for migration in MIGRATIONS[read_format_version(database) :]:
        migration(database, saver)
    database.query("UPDATE loopwright_format SET version = ?", len(MIGRATIONS))
