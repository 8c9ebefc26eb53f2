"""Commands that read, cancel or delete stored runs."""

import re
from typing import Annotated, Literal

from typer import Argument, Option

from loopwright.cli.options import AgentFile, AsJson, RunId, StorageAgentFile, StorageUrl
from loopwright.core.errors import ConfigError

_MAX_LIMIT = 1_000_000
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def runs(
    status: Annotated[
        Literal["running", "crashed", "paused", "expired", "finished"] | None,
        Option(case_sensitive=False, help="Only runs in this state."),
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Only runs of the agent with this name.")] = None,
    user: Annotated[
        str | None, Option("--user", metavar="NAME", help="Only this user's runs, followed by their spend.")
    ] = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=_MAX_LIMIT, help="How many to list.")] = 20,
    as_json: AsJson = False,
    agent_file: StorageAgentFile = None,
    storage_url: StorageUrl = None,
) -> None:
    """List runs, newest first."""
    from loopwright.cli.loading import find_storage
    from loopwright.cli.stored_runs import (
        RUN_COLUMNS,
        STORAGE_HINT,
        describe_storage,
        find_expired_runs,
        iter_spend_lines,
        render_run,
        serialize_run,
    )
    from loopwright.cli.terminal import print_columns, print_json, print_note, stdout
    from loopwright.storage.usage import hash_user

    storage = find_storage(storage_url, agent_file)
    if not storage.exists():
        records = []
    elif status == "expired":
        records, status = find_expired_runs(storage, agent=name, user_hash=hash_user(user)), "paused"
    elif status == "running" or status == "crashed":  # Both are stored as "running"; only the run lock differs.
        records = storage.runs.find(agent=name, user_hash=hash_user(user), status="running", limit=_MAX_LIMIT)
    else:
        records = storage.runs.find(agent=name, user_hash=hash_user(user), status=status, limit=limit)
    rows = [(record, state) for record in records if status in (state := storage.get_run_state(record), None)][:limit]

    if as_json:
        print_json([serialize_run(record, state) for record, state in rows])
    elif rows:
        print_columns(stdout, [render_run(record, state) for record, state in rows], header=RUN_COLUMNS)
    else:
        print_note(f"No {'such ' if status or name or user else ''}runs in {describe_storage(storage)}. {STORAGE_HINT}")
    if user is not None and not as_json and storage.exists():
        for line in iter_spend_lines(storage, user, name):
            stdout.print(line)


def show(
    run_id: RunId,
    follow: Annotated[bool, Option("--follow", "-f", help="Follow until the run ends, pauses or crashes.")] = False,
    after: Annotated[int, Option(metavar="SEQ", min=0, max=2**62, help="Only events whose seq is above this.")] = 0,
    type_names: Annotated[
        list[str] | None, Option("--type", metavar="TYPE", help="Only events of this type. Repeatable.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the events as a JSON list; with --follow, one on each line.")
    ] = False,
    agent_file: StorageAgentFile = None,
    storage_url: StorageUrl = None,
) -> None:
    """Print a run's timeline, with its sub-agents'."""
    from loopwright.cli.loading import find_storage
    from loopwright.cli.stored_runs import find_run, iter_events, parse_event_types, print_timeline
    from loopwright.cli.terminal import format_json, print_json

    types = parse_event_types(type_names) if type_names else None
    storage = find_storage(storage_url, agent_file)
    record = find_run(storage, run_id)
    events = iter_events(storage, record, after=after, types=types, follow=follow)
    if not as_json:
        print_timeline(storage, record, events, is_filtered=bool(types))
    elif follow:
        for event in events:
            print(format_json(event.to_dict()), flush=True)
    else:
        print_json([event.to_dict() for event in events])


def cancel(run_id: RunId, agent_file: StorageAgentFile = None, storage_url: StorageUrl = None) -> None:
    """Cancel a running, paused or crashed run."""
    from loopwright.cli.loading import find_storage
    from loopwright.cli.stored_runs import cancel_run, find_run
    from loopwright.cli.terminal import escape_text

    storage = find_storage(storage_url, agent_file)
    print(escape_text(cancel_run(storage, find_run(storage, run_id), agent_file)))


def forget(
    file: AgentFile,
    key: Annotated[str, Argument(metavar="KEY", help="The memory key, such as a player's id.")],
    storage_url: StorageUrl = None,
) -> None:
    """Erase a key's memory and the content of its runs."""
    from loopwright.cli.loading import load_keyless_agent
    from loopwright.cli.terminal import escape_text

    with load_keyless_agent(file, storage=storage_url) as agent:
        was_erased, name = agent.forget(key), agent.settings.name
    if was_erased:
        message = f'{name} has forgotten "{key}": its memory, and the content of its runs.'
    else:
        message = f'Nothing was erased: {name} has no memory and no run with the key "{key}".'
    print(escape_text(message))


def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="How long ago they ended: 90s, 30m, 12h, 30d or 8w.")],
    agent_file: StorageAgentFile = None,
    storage_url: StorageUrl = None,
) -> None:
    """Delete old finished runs.

    It deletes those of every agent in the storage. It keeps memory, and running, paused and crashed runs.
    """
    from loopwright.cli.loading import find_storage
    from loopwright.cli.stored_runs import describe_storage
    from loopwright.cli.terminal import escape_text, format_count

    # No capital M: it could mean months, and reading it as minutes would delete nearly everything.
    age = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdwSHDW])", older_than.strip())
    if age is None:
        raise ConfigError(f"--older-than {older_than}: give a number and a unit (s, m, h, d or w), as in 30d.")
    storage = find_storage(storage_url, agent_file)
    deleted_count = storage.prune(float(age[1]) * _SECONDS_PER_UNIT[age[2].lower()])
    print(escape_text(f"Deleted {format_count(deleted_count, 'run')} from {describe_storage(storage)}."))
