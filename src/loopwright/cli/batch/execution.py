"""Executes a batch's rows with bounded concurrency, and reports the totals."""

import asyncio
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from loopwright.agent import Agent
from loopwright.cli.batch.attempts import ERROR, RowRunner
from loopwright.cli.batch.results import ResultFile
from loopwright.cli.batch.rows import iter_rows
from loopwright.cli.options import ExitCode
from loopwright.cli.terminal import format_count, format_line, print_columns, print_note, stderr, stdout
from loopwright.core.errors import AgentError, ConfigError, RunError
from loopwright.core.result import FAILURES
from loopwright.utils.concurrency import run_sync
from loopwright.utils.formatting import format_cost

MAX_SHOWN_ERRORS = 5


def run_batch(
    agent: Agent,
    root: Path,
    rows_file: Path,
    output_file: Path,
    concurrency: int,
    options: dict[str, Any],
    dependencies: dict[str, Any],
) -> ExitCode:
    """Both files are validated before the first run. `root` is the project's root."""
    if (storage := agent.definition.storage) is None:
        raise ConfigError("A batch needs storage, so that it repeats no write. Give --storage.")
    runner, output_file = RowRunner(agent, storage, options, dependencies), output_file.resolve()
    # The path is relative so that a project can be moved.
    batch_key = [Path(os.path.relpath(output_file, root.resolve())).as_posix(), options["user"], options["dry_run"]]
    with _lock_output(output_file), closing(ResultFile(output_file)) as results:
        results.load_rows(iter_rows(rows_file), batch_key)
        if not results.row_count:
            raise ConfigError(f"{rows_file} has no rows. The first line of a CSV file names its columns.")
        results.load_results()
        results.rewrite()
        try:
            with redirect_stdout(sys.stderr), _stop_on_interrupt() as stop_requested:
                skipped_count = run_sync(_execute_rows(runner, results, concurrency, stop_requested))
        finally:
            results.rewrite()
        exit_code = _report_totals(results, skipped_count)
    return ExitCode.INTERRUPTED if stop_requested.is_set() else exit_code


async def _execute_rows(
    runner: RowRunner, results: ResultFile, concurrency: int, stop_requested: threading.Event
) -> int:
    """Return the number of rows that were already complete."""
    rows, skipped_count = results.iter_rows(), 0
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal)
    task_id = progress.add_task("", total=results.row_count)

    async def consume_rows() -> None:
        nonlocal skipped_count
        try:
            while not stop_requested.is_set() and (row := next(rows, None)):
                if row.result and row.result["halted"] is None:
                    skipped_count += 1
                else:
                    results.append_result(row, await runner.run_row(row))
                progress.advance(task_id)
        except Exception:
            stop_requested.set()  # The other rows finish: a cancelled run cannot be resumed.
            raise

    with progress:
        errors = await asyncio.gather(*(consume_rows() for _ in range(concurrency)), return_exceptions=True)
    if error := next(filter(None, errors), None):
        raise error
    return skipped_count


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    if path.exists() and not path.is_file():
        raise ConfigError(f"--output {path} is not a regular file.")
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), blocking=False):
            yield
    except Timeout:
        raise RunError(f"Another batch is writing {path}. Wait for it to finish.") from None
    except OSError as error:
        raise AgentError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def _stop_on_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event. A second one kills the process, which leaves its runs resumable."""
    stop_requested = threading.Event()

    def request_stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop_requested.set()
        print_note("Waiting for the running rows. Press Ctrl-C again to exit now.", "yellow")

    previous_handler = signal.signal(signal.SIGINT, request_stop)
    try:
        yield stop_requested
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _report_totals(results: ResultFile, skipped_count: int) -> ExitCode:
    counts, cost = Counter[str](), 0.0
    token_count = unpriced_count = doubtful_count = error_count = paused_count = 0
    for row in results.iter_rows():
        result = row.result or {"halted": "not_started"}
        counts[result["halted"] or "complete"] += 1
        if usage := result.get("usage"):
            token_count += (usage["inputTokens"] or 0) + (usage["outputTokens"] or 0)
            cost += usage["costUsd"] or 0
            unpriced_count += usage["costUsd"] is None and result["aiCalls"] > 0
        doubtful_count += "doubtful" in result
        paused_count += "pending" in result
        if "error" in result and (error_count := error_count + 1) <= MAX_SHOWN_ERRORS:
            print_note(f"Row {row.number}: {format_line(result['error'], 400)}", "red")

    skipped = f" ({skipped_count:,} already complete)" if skipped_count else ""
    total_cost = format_cost(cost)
    if unpriced_count:
        total_cost = (
            f"{total_cost} plus {format_count(unpriced_count, 'row')} of unknown cost" if cost else "cost unknown"
        )
    stdout.print(
        f"{format_count(results.row_count, 'row')}{skipped}, {format_count(token_count, 'token')}, {total_cost}"
    )
    print_columns(stdout, [[reason, f"{count:,}"] for reason, count in counts.most_common()], indent=2)
    if paused_count:
        print_note("Decide each paused row with `loopwright resume RUN`, then repeat this command.", "yellow")
    if doubtful_count:
        rows = format_count(doubtful_count, "row")
        print_note(f'In {rows}, a write may or may not have taken effect: see "doubtful" in the output.', "yellow")

    if counts.keys() & {*FAILURES, ERROR}:
        return ExitCode.FAILED
    if paused_count:
        return ExitCode.PAUSED
    if counts.keys() - {"complete"}:
        return ExitCode.HALTED
    return ExitCode.DOUBTFUL if doubtful_count else ExitCode.COMPLETE
