"""`loopwright expire`: resumes the paused runs whose requests have all expired."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from loopwright.agent import Agent, check_run_provider
from loopwright.cli.options import ExitCode
from loopwright.cli.stored_runs import find_expired_runs
from loopwright.cli.terminal import format_line, print_error
from loopwright.core.errors import AgentError, ConfigError, RunError
from loopwright.storage import RunRecord


def resume_expired_runs(agent: Agent, file: Path, *, checks_provider: bool) -> ExitCode:
    """Print one line for each run, oldest first. An error in one run does not stop the others."""
    if (storage := agent.definition.storage) is None:
        raise ConfigError(f"{file} stores no runs: its storage is set to none.")
    exit_code = ExitCode.COMPLETE
    for record in reversed(find_expired_runs(storage, agent=agent.settings.name)):
        try:
            _check_origin(record, file)
            if checks_provider:
                check_run_provider(agent, record.id)
            with redirect_stdout(sys.stderr):  # What a tool prints is not part of the output.
                result = agent.resume(record.id)
            print(format_line(record.id, 200), result.halted or "complete")
        except (ConfigError, AgentError) as error:
            print_error(f"Run {record.id}: {error}")
            exit_code = ExitCode.FAILED
    return exit_code


def _check_origin(record: RunRecord, file: Path) -> None:
    """An agent with the same name but other settings may have a stricter policy than `file`."""
    if record.host is not None:
        raise RunError(f"it belongs to a server or a parent graph. Resume thread {record.host['thread_id']} there.")
    if record.source is None or Path(record.source).resolve() != file.resolve():
        origin = record.source or "settings in Python"
        raise RunError(f"it was started from {origin}, not from {file}. Resume it from there.")
