"""The run log: a summary row for each run, its large fields in a second table, its timeline, and their deletion."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from loopwright.core.result import SUCCESSES, TOOL_ERRORS
from loopwright.storage.database import BATCH_SIZE, Database, format_placeholders
from loopwright.storage.memory import get_memory_thread_id
from loopwright.storage.serializer import pack_json_text, pack_value, unpack_value
from loopwright.storage.usage import hash_user

Status = Literal["running", "paused", "finished"]

MAX_SEARCH_CHARS = 2000
"""How much of a run's request can be searched."""
MIN_ID_PREFIX_CHARS = 6
"""A shorter search text would match generated ids by chance."""


@dataclass(slots=True)
class RunRecord:
    id: str
    agent: str
    root_id: str
    """The root run, whose timeline holds this one's events. It equals `id` unless this is a sub-agent's run."""
    parent_id: str | None = None
    status: Status = "running"
    """A run that is `running` while no process holds its lock has crashed."""
    started_at: float = 0.0
    updated_at: float = 0.0
    memory_key: str | None = None
    source: str | None = None
    """The agent file, so that another process can resume the run."""
    host: dict[str, Any] | None = None
    """Set when a server or a parent graph holds the checkpoints: its thread and assistant."""
    request: dict[str, Any] = field(default_factory=dict)
    """What the run was started with: `input`, `variables`, `user`, `dry_run`."""
    result: dict[str, Any] | None = None
    """`Result.to_record()`, once the run has paused or finished."""
    cancel_requested: bool = False
    review: Literal["good", "bad"] | None = None
    # Copied out of the result, so that lists and charts need not parse it.
    halted: str | None = None
    iterations: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    """How many of the `call_count` calls failed."""
    tokens: int | None = None
    cost_usd: float | None = None
    duration_ms: int = 0
    call_count: int = 0
    """The calls that succeeded or failed, with those of sub-agents. Unlike `tool_calls`, it includes invalid ones."""
    doubtful: bool = False
    """A write may or may not have taken effect."""
    forgotten: bool = False
    """Its memory key was forgotten: it has no request, result or events, and cannot be resumed."""


class RunFilter(TypedDict, total=False):
    """None matches any value, except that `halted=None` selects the runs that completed."""

    agent: str | None
    status: Status | None
    halted: str | None
    review: str | None
    user_hash: str | None
    doubtful: bool | None
    is_running: bool | None
    since: float | None
    until: float | None
    """Unix times: the run started at or after `since`, and before `until`."""
    text: str | None
    """Part of the memory key, the user, the input or the variables, in any case; or the id, or a prefix of it."""


class EventBatch(NamedTuple):
    """Events that share a row, so that they compress well and cost one insert."""

    last_seq: int
    json: str
    """A list of objects, each with at least `seq`, `run_id` and `type`."""


class Totals(NamedTuple):
    """Sums over a group of runs."""

    group: str | int | None
    """An agent, a status, a stop reason, or the Unix time at which an hour or a UTC day starts."""
    runs: int
    iterations: int
    tool_calls: int
    tool_errors: int
    tokens: int | None
    cost_usd: float | None
    duration_ms: int
    call_count: int = 0


_CONTENT_COLUMNS = ("memory_key", "source", "host", "request", "result")
_SUMMARY_COLUMNS = tuple(column.name for column in fields(RunRecord) if column.name not in _CONTENT_COLUMNS)
_SELECT = f"SELECT {', '.join(_SUMMARY_COLUMNS + _CONTENT_COLUMNS)} FROM runs JOIN run_contents USING (id)"
_SELECT_WITHOUT_RESULT = _SELECT.replace(", result FROM", ", NULL FROM")  # A result holds every tool result.
_SELECT_TREES = (
    "WITH RECURSIVE tree (id, root_id) AS (SELECT id, root_id FROM runs WHERE {} UNION"
    " SELECT runs.id, runs.root_id FROM runs JOIN tree ON runs.parent_id = tree.id) SELECT * FROM tree"
)
_INSERT = (
    f"INSERT INTO runs ({', '.join(_SUMMARY_COLUMNS)}, memory_thread, key_text, request_text, user_hash)"
    f" VALUES ({format_placeholders(_SUMMARY_COLUMNS)}, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING id"
)
_GROUP_EXPRESSIONS = {
    "agent": "agent",
    "status": "status",
    "halted": "halted",
    "outcome": "coalesce(halted, CASE WHEN doubtful THEN 'doubtful' ELSE 'complete' END)",
    "hour": "CAST(round(started_at - 0.5) AS BIGINT) / 3600 * 3600",
    "day": "CAST(round(started_at - 0.5) AS BIGINT) / 86400 * 86400",
}


def _parse_record(row: Sequence[Any]) -> RunRecord:
    values = dict(zip(_SUMMARY_COLUMNS + _CONTENT_COLUMNS, row, strict=True))
    values |= {name: unpack_value(values[name]) for name in _CONTENT_COLUMNS if values[name] is not None}
    values |= {name: bool(values[name]) for name in ("cancel_requested", "doubtful", "forgotten")}
    return RunRecord(**values)


def _get_optional_thread_id(agent: str, key: str | None) -> str | None:
    return None if key is None else get_memory_thread_id(agent, key)


def _build_root_filter(filters: RunFilter) -> tuple[str, list[object]]:
    """Return a SQL condition that selects root runs, and its parameters."""
    comparisons = {"since": "started_at >= ?", "until": "started_at < ?", "is_running": "(status = 'running') = ?"}
    names = [name for name in RunFilter.__annotations__ if name != "text" and filters.get(name) is not None]
    conditions = ["parent_id IS NULL", *(comparisons.get(name, f"{name} = ?") for name in names)]
    values = [filters.get(name) for name in names]
    if "halted" in filters and filters["halted"] is None:
        conditions.append("halted IS NULL")
    if filters.get("status") in ("running", "paused"):
        conditions.append("status <> 'finished'")  # SQLite uses a partial index only if its condition appears.
    if text := build_search_text(filters.get("text")):
        pattern = re.sub(r"[%_!]", r"!\g<0>", text)
        conditions.append(
            "(key_text LIKE ? ESCAPE '!' OR request_text LIKE ? ESCAPE '!' OR lower(id) LIKE ? ESCAPE '!')"
        )
        values += [f"%{pattern}%", f"%{pattern}%", f"{pattern}%" if len(text) >= MIN_ID_PREFIX_CHARS else pattern]
    return " AND ".join(conditions), values


def build_search_text(text: str | None) -> str:
    """Normalize case and whitespace, and replace the characters that a text column rejects."""
    words = (text or "")[:MAX_SEARCH_CHARS].casefold().replace("\0", " ").split()
    return " ".join(words).encode(errors="replace").decode()


def summarize_request(request: dict[str, Any]) -> dict[str, Any]:
    scalars = _iter_scalars([request.get(name) for name in ("user", "input", "variables")])
    text = build_search_text(" ".join(text[:MAX_SEARCH_CHARS] for text in islice(scalars, MAX_SEARCH_CHARS // 2)))
    return {"request_text": text, "user_hash": hash_user(request.get("user"))}


def _iter_scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    elif value is not None:
        yield str(value)


def summarize_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the summary columns that derive from `result`. A call that was cancelled does not count."""
    cancellation = result["reason"] if result.get("halted") == "cancelled" else None
    statuses = [
        call["status"]
        for call in _iter_calls(result.get("calls", ()))
        if not (cancellation and cancellation in (call["error"] or ""))
    ]
    error_count = sum(status in TOOL_ERRORS for status in statuses)
    call_count = error_count + sum(status in SUCCESSES for status in statuses)
    return {
        "call_count": call_count,
        "tool_errors": error_count,
        "doubtful": bool(result.get("doubtful")),
        "input_tokens": result.get("usage", {}).get("input_tokens"),
    }


def _iter_calls(calls: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for call in calls:
        yield call
        yield from _iter_calls(call["children"])


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._query = database.query

    def start(self, record: RunRecord) -> RunRecord | None:
        """Store a new run. If its id is taken, change nothing and return the earlier record."""
        summary = {name: getattr(record, name) for name in _SUMMARY_COLUMNS}
        summary["started_at"] = record.started_at or time.time()
        summary["updated_at"] = record.updated_at or summary["started_at"]
        content = [pack_value(getattr(record, name)) for name in _CONTENT_COLUMNS]
        thread_id = _get_optional_thread_id(record.agent, record.memory_key)
        search_keys = build_search_text(record.memory_key), *summarize_request(record.request).values()
        with self._database.transaction():
            if not self._query(_INSERT, *summary.values(), thread_id, *search_keys):
                return self.get(record.id)
            self._query(f"INSERT INTO run_contents VALUES (?, {format_placeholders(content)})", record.id, *content)
            if record.parent_id and self.is_forgotten(record.parent_id):  # Its input may come from the erased turns.
                self.erase_contents("id = ?", record.id)
        return None

    def get(self, run_id: str) -> RunRecord | None:
        rows = self._query(f"{_SELECT} WHERE id = ?", run_id)
        return _parse_record(rows[0]) if rows else None

    def is_forgotten(self, run_id: str) -> bool:
        return bool(self._query("SELECT 1 FROM runs WHERE id = ? AND forgotten", run_id))

    def update(self, run_id: str, /, **changes: Any) -> None:
        if unknown := changes.keys() - {*_SUMMARY_COLUMNS, *_CONTENT_COLUMNS}:
            raise TypeError(f"A run has no field {unknown.pop()!r}")
        summary = {"updated_at": time.time()} | {name: changes[name] for name in _SUMMARY_COLUMNS if name in changes}
        if changes.get("result"):
            summary |= summarize_result(changes["result"])
        if "request" in changes:
            summary |= summarize_request(changes["request"])
        if "memory_key" in changes:
            summary["key_text"] = build_search_text(changes["memory_key"])
        content = {name: pack_value(changes[name]) for name in _CONTENT_COLUMNS if name in changes}
        with self._database.transaction():
            for agent, forgotten in self._update_row("runs", run_id, summary, returning="agent, forgotten"):
                if content:
                    self._update_row("run_contents", run_id, content)
                if "memory_key" in changes:
                    thread_id = _get_optional_thread_id(agent, changes["memory_key"])
                    self._update_row("runs", run_id, {"memory_thread": thread_id})
                if forgotten:  # It was forgotten while running, and has stored content since.
                    self.erase_contents("id = ?", run_id)

    def list_children(self, run_id: str) -> list[RunRecord]:
        rows = self._query(f"{_SELECT} WHERE parent_id = ? ORDER BY started_at, id", run_id)
        return [_parse_record(row) for row in rows]

    def request_cancel(self, run_id: str) -> None:
        self.update(run_id, cancel_requested=True)

    def find_cancel_requests(self, ids: Sequence[str]) -> set[str]:
        rows = self._database.query_ids("SELECT id FROM runs WHERE cancel_requested AND id IN ({ids})", ids)
        return {run_id for (run_id,) in rows}

    def append_events(self, root_id: str, events: EventBatch | None) -> None:
        if not events:
            return
        row = (root_id, events.last_seq, pack_json_text(events.json), root_id)
        with self._database.transaction():
            self._query(
                "INSERT INTO event_batches SELECT ?, ?, ?"
                " WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = ? AND forgotten) ON CONFLICT DO NOTHING",
                *row,
            )

    def get_last_seq(self, root_id: str) -> int:
        return self._query("SELECT max(last_seq) FROM event_batches WHERE root_id = ?", root_id)[0][0] or 0

    def list_events(self, run_id: str, *, after: int = 0, types: Collection[str] | None = None) -> list[dict[str, Any]]:
        """Return the events of a run and its descendants, in order."""
        root_ids = self._find_trees("id = ?", run_id)
        root_id = root_ids.get(run_id, run_id)
        rows = self._query("SELECT events FROM event_batches WHERE root_id = ? AND last_seq > ?", root_id, after)
        # Keyed by seq, since a batch that timed out may have been stored and then sent again.
        stored = {event["seq"]: event for (batch,) in rows for event in unpack_value(batch)}
        return [
            event
            for seq, event in sorted(stored.items())
            if seq > after
            and (root_id == run_id or event["run_id"] in root_ids)
            and (types is None or event["type"] in types)
        ]

    def find(
        self,
        *,
        limit: int = 50,
        before: str | RunRecord | None = None,
        after: RunRecord | None = None,
        with_results: bool = True,
        **filters: Unpack[RunFilter],
    ) -> list[RunRecord]:
        """Return root runs, newest first. For the next page, `before` is the last run on this one, or its id.

        For the previous page, `after` is the first run on this one.
        """
        where, values = _build_root_filter(filters)
        if isinstance(before, RunRecord):  # It may be in another storage.
            where, values = f"{where} AND (started_at, id) < (?, ?)", [*values, before.started_at, before.id]
        elif before is not None:
            where += " AND (started_at, id) < (SELECT started_at, id FROM runs WHERE id = ?)"
            values.append(before)
        if after:
            where, values = f"{where} AND (started_at, id) > (?, ?)", [*values, after.started_at, after.id]
        order = "ASC" if after else "DESC"
        page = f"SELECT id FROM runs WHERE {where} ORDER BY started_at {order}, id {order} LIMIT ?"
        select = _SELECT if with_results else _SELECT_WITHOUT_RESULT
        sql = f"{select} WHERE id IN ({page}) ORDER BY started_at DESC, id DESC"
        return [_parse_record(row) for row in self._query(sql, *values, limit)]

    def sample(self, limit: int, *, agent: str | None = None) -> list[RunRecord]:
        """Return a random sample of the finished root runs that have no review."""
        where, values = _build_root_filter({"agent": agent, "status": "finished"})
        ids = f"SELECT id FROM runs WHERE {where} AND review IS NULL AND NOT forgotten ORDER BY random() LIMIT ?"
        return [_parse_record(row) for row in self._query(f"{_SELECT} WHERE id IN ({ids})", *values, limit)]

    def count(self, **filters: Unpack[RunFilter]) -> int:
        where, values = _build_root_filter(filters)
        return int(self._query(f"SELECT count(*) FROM runs WHERE {where}", *values)[0][0])

    def list_agents(self) -> list[str]:
        """Return the names of the agents that have root runs, by a loose index scan: DISTINCT reads the whole index."""
        first = "SELECT min(agent) FROM runs WHERE parent_id IS NULL"
        rows = self._query(
            f"WITH RECURSIVE names (name) AS ({first}"
            f" UNION ALL SELECT ({first} AND agent > name) FROM names WHERE name IS NOT NULL)"
            " SELECT name FROM names WHERE name IS NOT NULL"
        )
        return [name for (name,) in rows]

    def find_ids_by_prefix(self, prefix: str) -> list[str]:
        """Return the first 50 ids that start with `prefix`, in order."""
        sql = "SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT 50"
        return [run_id for (run_id,) in self._query(sql, prefix, prefix + "\U0010ffff")]

    def get_totals(
        self, by: Literal["agent", "status", "halted", "outcome", "hour", "day"], **filters: Unpack[RunFilter]
    ) -> list[Totals]:
        """Return sums over the root runs, ordered by group. Reads no content."""
        where, values = _build_root_filter(filters)
        rows = self._query(
            f"SELECT {_GROUP_EXPRESSIONS[by]}, count(*), sum(iterations), sum(tool_calls), sum(tool_errors),"
            " CAST(sum(tokens) AS BIGINT), sum(cost_usd), CAST(sum(duration_ms) AS BIGINT), sum(call_count)"
            f" FROM runs WHERE {where} GROUP BY 1 ORDER BY 1 NULLS FIRST",
            *values,
        )
        return [Totals(*row) for row in rows]

    def erase_contents(self, condition: str, *parameters: object) -> int:
        """Erase the content of the runs that meet `condition` and of their descendants, and return their number.

        The summary rows and the claims stay, so that a repeated run id still repeats no write.
        """
        root_ids = self._find_trees(condition, *parameters)
        ids, query, null = list(root_ids), self._database.query_ids, pack_value(None)
        clear_columns = "memory_thread = NULL, key_text = '', request_text = ''"
        query(f"UPDATE runs SET forgotten = TRUE, {clear_columns} WHERE id IN ({{ids}})", ids)
        cancel_paused = "SET status = 'finished', halted = 'cancelled', updated_at = ? WHERE status = 'paused'"
        query(f"UPDATE runs {cancel_paused} AND id IN ({{ids}})", ids, time.time())
        clear_contents = "UPDATE run_contents SET memory_key = ?, request = ?, result = ? WHERE id IN ({ids})"
        query(clear_contents, ids, null, pack_value({}), null)
        query("UPDATE claims SET outcome = ? WHERE outcome IS NOT NULL AND run_id IN ({ids})", ids, pack_value("null"))
        self._delete_rows(ids, event_batches="root_id")
        for root_id in set(root_ids.values()) - root_ids.keys():  # These timelines lose only their sub-agents' events.
            for last_seq, events in self._query(
                "SELECT last_seq, events FROM event_batches WHERE root_id = ?", root_id
            ):
                remaining = pack_value([event for event in unpack_value(events) if event["run_id"] not in root_ids])
                sql = "UPDATE event_batches SET events = ? WHERE root_id = ? AND last_seq = ?"
                self._query(sql, remaining, root_id, last_seq)
        return len(ids)

    def delete_expired(self, cutoff: float, before_delete: Callable[..., None]) -> int:
        """Delete the root runs that finished by the Unix time `cutoff`, and return their number.

        `before_delete` gets the SQL condition and parameters that select each batch of runs and their descendants.
        """
        # A sub-agent with storage of its own has no parent here.
        has_parent = "EXISTS (SELECT 1 FROM runs AS parent WHERE parent.id = runs.parent_id)"
        is_expired = f"status = 'finished' AND updated_at <= ? AND NOT {has_parent}"
        root_ids = [run_id for (run_id,) in self._query(f"SELECT id FROM runs WHERE {is_expired}", cutoff)]
        deleted_count = 0
        for start in range(0, len(root_ids), BATCH_SIZE):  # A transaction each, so that live runs wait only briefly.
            batch = root_ids[start : start + BATCH_SIZE]
            condition = f"{is_expired} AND id IN ({format_placeholders(batch)})"
            before_delete(f"id IN (SELECT id FROM ({_SELECT_TREES.format(condition)}) AS trees)", cutoff, *batch)
            ids = self.delete(condition, cutoff, *batch)
            deleted_count += len(set(ids).intersection(batch))
        return deleted_count

    def delete(self, condition: str, *parameters: object) -> list[str]:
        """Delete the runs that meet `condition`, and their descendants. Return all their ids."""
        with self._database.transaction():
            ids = list(self._find_trees(condition, *parameters))
            self._delete_rows(ids, runs="id", run_contents="id", event_batches="root_id", claims="run_id")
        return ids

    def _find_trees(self, condition: str, *parameters: object) -> dict[str, str]:
        """Map the id of each run that meets `condition`, and of each of their descendants, to its root id."""
        return dict(self._query(_SELECT_TREES.format(condition), *parameters))

    def _update_row(self, table: str, run_id: str, values: dict[str, Any], returning: str = "id") -> list[Any]:
        sql = f"UPDATE {table} SET {', '.join(f'{name} = ?' for name in values)} WHERE id = ? RETURNING {returning}"
        return self._query(sql, *values.values(), run_id)

    def _delete_rows(self, run_ids: Sequence[str], **id_columns: str) -> None:
        """Delete the runs' checkpoints and attachments, and their rows in each table that `id_columns` names."""
        id_columns["attachments"] = "run_id"
        for table, column in (id_columns | dict.fromkeys(self._database.checkpoint_tables, "thread_id")).items():
            self._database.query_ids(f"DELETE FROM {table} WHERE {column} IN ({{ids}})", run_ids)
