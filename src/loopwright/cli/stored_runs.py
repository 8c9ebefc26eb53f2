"""Finds, lists, displays and cancels the runs in a storage."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.text import Text

from loopwright.cli.loading import load_keyless_agent
from loopwright.cli.rendering import EventRenderer, format_output, list_warnings, render_request
from loopwright.cli.terminal import Cell, format_command, format_line, format_run_id, stdout
from loopwright.core.errors import ConfigError, RunError, suggest_name
from loopwright.core.events import EVENT_TYPES, Event, parse_event
from loopwright.core.result import FAILURES, Result, Usage
from loopwright.runtime.expiry import is_expired
from loopwright.storage import RunRecord, Storage
from loopwright.storage.usage import get_period_start
from loopwright.utils.formatting import format_cost, format_duration

RUN_COLUMNS = ["RUN", "AGENT", "STATE", "STARTED", "TOOL CALLS", "TOKENS", "COST", "TIME"]
STORAGE_HINT = "To use another storage, give --agent FILE or --storage URL."
CANCEL_TIMEOUT_SECONDS = 5
FOLLOW_INTERVAL_SECONDS = 0.25
_STATE_COLORS = {"complete": "green", "running": "cyan"} | dict.fromkeys(("crashed", *FAILURES), "red")


def find_run(storage: Storage, prefix: str) -> RunRecord:
    if not prefix.strip() or not prefix.isprintable():
        raise ConfigError("Give a run's id, or a prefix of it. List them with: loopwright runs")
    ids = storage.runs.find_ids_by_prefix(prefix) if storage.exists() else []
    if len(ids) > 1 and prefix not in ids:
        # A sub-agent's id may start with its parent's.
        ids = [record.id for record in filter(None, map(storage.runs.get, ids)) if record.parent_id is None] or ids
        if len(ids) > 1:
            raise RunError(f'Several runs start with "{prefix}": {", ".join(ids[:5])}. Give a longer prefix.')
    record = storage.runs.get(ids[0]) if ids else None
    if record is None:
        raise RunError(f"There is no run {prefix} in {describe_storage(storage)}. {STORAGE_HINT}")
    return record


def find_agent_file(record: RunRecord, override: Path | None) -> Path:
    if override:
        return override
    if record.source is None:
        raise ConfigError(f"Run {record.id} has no recorded agent file. Give it with --agent FILE.")
    if not Path(record.source).is_file():
        raise ConfigError(f"{record.source} no longer exists. Give its new path with --agent FILE.")
    return Path(record.source)


def describe_storage(storage: Storage) -> str:
    """Return the storage's location, without any password."""
    return storage.url.removeprefix("sqlite:///") if storage.url.startswith("sqlite:") else "the PostgreSQL database"


def has_expired(record: RunRecord) -> bool:
    """Whether the run is paused and all of its requests have expired, so that it resumes with no decision."""
    pending = (record.result or {}).get("pending") if record.status == "paused" else None
    return bool(pending and all(map(is_expired, pending)))


def find_expired_runs(storage: Storage, **filters: Any) -> list[RunRecord]:
    records = storage.runs.find(status="paused", limit=sys.maxsize, **filters) if storage.exists() else []
    return list(filter(has_expired, records))


def serialize_run(record: RunRecord, state: str) -> dict[str, Any]:
    return {
        "runId": record.id,
        "agent": record.agent,
        "status": state,
        "halted": record.halted,
        "startedAt": datetime.fromtimestamp(record.started_at, UTC).isoformat(timespec="seconds"),
        "iterations": record.iterations,
        "toolCalls": record.tool_calls,
        "tokens": record.tokens,
        "costUsd": record.cost_usd,
        "durationMs": record.duration_ms,
        **({"expired": True} if has_expired(record) else {}),
        **({"threadId": record.host["thread_id"]} if record.host else {}),
        **({"doubtful": (record.result or {}).get("doubtful", [])} if record.doubtful else {}),
        **({"pending": Result.from_record(record.result).pending} if state == "paused" and record.result else {}),
    }


def render_run(record: RunRecord, state: str) -> list[Cell]:
    has_totals = record.status != "running"
    label = (record.halted or "complete") if has_totals else state
    if has_expired(record):
        label = "expired"
    if record.doubtful:
        label = "doubtful" if label == "complete" else f"{label},doubtful"
    return [
        format_run_id(record.id) if stdout.is_terminal else format_line(record.id),
        format_line(record.agent, 40),
        Text(label, _STATE_COLORS.get(label, "yellow")),
        f"{datetime.fromtimestamp(record.started_at):%Y-%m-%d %H:%M}",
        str(record.tool_calls) if has_totals else "-",
        "-" if record.tokens is None else f"{record.tokens:,}",
        "-" if record.cost_usd is None else format_cost(record.cost_usd),
        format_duration(record.duration_ms / 1000) if has_totals else "-",
    ]


def iter_spend_lines(storage: Storage, user: str, name: str | None) -> Iterator[str]:
    """Yield the user's spend in both of the periods that a `user_budget` may have, for each agent."""

    def format_usage(usage: Usage) -> str:
        tokens = f"{(usage.input_tokens or 0) + (usage.output_tokens or 0):,} tokens"
        return tokens if usage.cost_usd is None else f"{tokens}, {format_cost(usage.cost_usd)}"

    for agent in [name] if name else storage.usage.list_agents(user):
        today = format_usage(storage.usage.get_usage(agent, user, get_period_start("day")))
        month = format_usage(storage.usage.get_usage(agent, user, get_period_start("month")))
        yield f"{format_line(agent, 40)}: today {today}; this month {month} (UTC)"


def parse_event_types(arguments: list[str]) -> set[str]:
    types = {name.strip().lower() for argument in arguments for name in argument.split(",")}
    for name in types - EVENT_TYPES.keys():
        hint = suggest_name(name, EVENT_TYPES) or f" The types are: {', '.join(EVENT_TYPES)}."
        raise ConfigError(f'There is no event type "{name}".{hint}')
    return types


def iter_events(
    storage: Storage, record: RunRecord, *, after: int, types: set[str] | None, follow: bool
) -> Iterator[Event]:
    """Yield the stored events. This is the operator's view, which the settings for viewers do not filter."""
    while True:
        # Read the state before the events, so that the final events are not missed.
        should_poll = follow and storage.get_run_state(record) == "running"
        for data in storage.runs.list_events(record.id, after=after):
            after = data["seq"]
            if types is None or data["type"] in types:
                yield parse_event(data)
        if not should_poll:
            return
        time.sleep(FOLLOW_INTERVAL_SECONDS)
        record = storage.runs.get(record.id) or record


def print_timeline(storage: Storage, record: RunRecord, events: Iterable[Event], *, is_filtered: bool) -> None:
    renderer = EventRenderer(verbose=True)
    for event in events:
        if line := renderer.render_event(event) or (Text(f"  {event.type}") if is_filtered else None):
            timestamp = time.strftime("%H:%M:%S", time.localtime(event.time))
            stdout.print(Text.assemble((f"{event.seq:>4} {timestamp}  ", "dim"), line))
    if not is_filtered:
        _print_current_state(storage, storage.runs.get(record.id) or record)


def _print_current_state(storage: Storage, record: RunRecord) -> None:
    state = storage.get_run_state(record)
    if record.forgotten:
        stdout.print("Its content was erased when its memory key was forgotten.")
    elif state == "running":
        stdout.print("\nIt is still running.")
    elif state == "crashed":
        stdout.print(f"\nIt crashed. Resume it with: {format_command('resume', record.root_id)}")
    elif record.result is None:
        stdout.print("\nIt was cancelled.")
    elif (result := Result.from_record(record.result)).pending:
        for request in result.pending:
            stdout.print(render_request(request))
        instruction = "End the wait with" if has_expired(record) else "Decide with"
        stdout.print(f"\n{instruction}: {format_command('resume', record.root_id)}")
    elif result.output is not None:
        stdout.print(f"\n{format_output(result)}")
    elif result.reason:
        stdout.print(f"\n{format_line(result.reason, 2000)}")
    for warning in list_warnings(Result.from_record(record.result)) if record.result else ():
        stdout.print(format_line(warning, 2000), style="yellow")


def cancel_run(storage: Storage, record: RunRecord, agent_file: Path | None) -> str:
    """Cancel the run, even if its agent no longer loads, and return a message that describes the result."""
    from loopwright.graph.runner import cancel_stored_run  # Slow to import, and `runs` and `show` do not need it.

    if record.status == "finished":
        return f"Run {record.id} had already ended."
    storage.runs.request_cancel(record.id)
    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while storage.get_run_state(record) == "running" and time.monotonic() < deadline:
        time.sleep(0.1)
    record = storage.runs.get(record.id) or record
    if record.status != "finished" and not record.parent_id and storage.get_run_state(record) != "running":
        try:  # Prefer the agent's own finalization, which writes a summary of the work and a turn in memory.
            with load_keyless_agent(find_agent_file(record, agent_file), storage=storage.url) as agent:
                agent.cancel(record.id)
        except (ConfigError, RunError):
            cancel_stored_run(storage, record.id)
        record = storage.runs.get(record.id) or record

    if record.status != "finished":
        return f"Cancellation of run {record.id} was requested. It will stop as soon as it can."
    if record.halted != "cancelled":
        return f"Run {record.id} ended before it could be cancelled."
    tool_names = sorted({claim.tool for claim in storage.ledger.list_claims(record.id) if claim.outcome is None})
    warning = f" A call of {', '.join(tool_names)} may or may not have taken effect." if tool_names else ""
    return f"Cancelled run {record.id}.{warning}"
