"""What each user has spent. A model call under `user_budget` is a row, which outlives `forget` and its run's record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime
from hashlib import sha256
from typing import Literal, NamedTuple

from loopwright.core.errors import ConfigError
from loopwright.core.result import Usage
from loopwright.storage.database import Database

_TOTALS = "CAST(sum(input_tokens) AS BIGINT), CAST(sum(output_tokens) AS BIGINT), sum(cost_usd)"


class Balance(NamedTuple):
    """A user's spend, including reservations."""

    tokens: int
    cost_usd: float
    pending_run_ids: list[str]
    """The runs that hold a reservation."""


def hash_user(user: str | None) -> str | None:
    """Spend is kept after `forget`, so it does not name the user."""
    return None if user is None else sha256(user.encode(errors="surrogatepass")).hexdigest()


def get_period_start(period: Literal["day", "month"]) -> float:
    start = datetime.fromtimestamp(time.time(), UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return (start if period == "day" else start.replace(day=1)).timestamp()


def to_timestamp(since: date) -> float:
    """A date, or a datetime with no time zone, is in UTC."""
    if not isinstance(since, date):
        raise ConfigError(f"since must be a date or a datetime, not {since!r}.")
    moment = since if isinstance(since, datetime) else datetime(since.year, since.month, since.day)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class UsageLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def lock_balance(self, agent: str, user: str, since: float) -> Iterator[Balance]:
        """Open a transaction in which no other process can reserve for this user."""
        key, rows = hash_user(user), "FROM usage_entries WHERE agent = ? AND user_hash = ? AND created_at >= ?"
        with self._database.transaction():
            self._database.lock_until_commit(f"usage:{agent}:{key}")
            # One statement, so that a call which ends meanwhile is either pending or counted as reported.
            sql = f"SELECT pending_run_id, {_TOTALS} {rows} GROUP BY pending_run_id"
            groups = self._database.query(sql, agent, key, since)
            yield Balance(
                tokens=sum(input_tokens + output_tokens for _, input_tokens, output_tokens, _ in groups),
                cost_usd=sum(cost or 0.0 for *_, cost in groups),
                pending_run_ids=[run_id for run_id, *_ in groups if run_id],
            )

    def add_reservation(self, entry_id: str, agent: str, user: str, run_id: str, holder_id: str, usage: Usage) -> None:
        """Call within `lock_balance`. `holder_id` is the run that calls the model: `run_id` or a descendant."""
        self._database.query(
            "INSERT INTO usage_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(entry_id, agent, hash_user(user), time.time(), run_id, holder_id),
            *(usage.input_tokens, usage.output_tokens, usage.cost_usd),
        )

    def complete_reservation(self, entry_id: str, usage: Usage | None) -> None:
        """Replace a reservation with `usage`, or delete it if nothing was billed."""
        with self._database.transaction():
            if usage is None:
                self._database.query("DELETE FROM usage_entries WHERE id = ?", entry_id)
            else:
                self._database.query(
                    "UPDATE usage_entries SET pending_run_id = NULL, input_tokens = ?, output_tokens = ?, cost_usd = ?"
                    " WHERE id = ?",
                    *(usage.input_tokens, usage.output_tokens, usage.cost_usd, entry_id),
                )

    def get_usage(self, agent: str, user: str | None, since: float) -> Usage:
        """Sum the agent's entries, and the records of those of its runs that have none."""
        condition = "agent = ?" if user is None else "agent = ? AND user_hash = ?"
        values = [agent, *([] if user is None else [hash_user(user)]), since]
        [(input_tokens, output_tokens, cost)] = self._database.query(
            f"SELECT {_TOTALS} FROM ("
            f"SELECT input_tokens, output_tokens, cost_usd FROM usage_entries WHERE {condition} AND created_at >= ?"
            " UNION ALL SELECT coalesce(input_tokens, 0), tokens - coalesce(input_tokens, 0), cost_usd FROM runs"
            f" WHERE {condition} AND started_at >= ? AND tokens IS NOT NULL"
            " AND NOT EXISTS (SELECT 1 FROM usage_entries WHERE run_id = runs.id)) AS entries",
            *values * 2,
        )
        return Usage(0, 0, 0.0) if input_tokens is None else Usage(input_tokens, output_tokens, cost)

    def list_agents(self, user: str) -> list[str]:
        sql = "SELECT agent FROM usage_entries WHERE user_hash = ? UNION SELECT agent FROM runs WHERE user_hash = ?"
        return sorted(agent for (agent,) in self._database.query(sql, *[hash_user(user)] * 2))

    def delete_expired(self, cutoff: float) -> None:
        """Delete the entries before the Unix time `cutoff`, except those that a budget may still count."""
        with self._database.transaction():
            sql = "DELETE FROM usage_entries WHERE created_at < ?"
            self._database.query(sql, min(cutoff, get_period_start("month")))
