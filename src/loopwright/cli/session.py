"""Executes runs in the foreground: displays their progress, prompts for decisions and reports their results."""

import json
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from loopwright.agent import Agent
from loopwright.cli import terminal
from loopwright.cli.dependencies import DependencyOptions
from loopwright.cli.inputs import Decision, prompt_for_decisions
from loopwright.cli.loading import open_agent, resolve_overrides
from loopwright.cli.options import ExitCode
from loopwright.cli.rendering import (
    ProgressDisplay,
    Request,
    format_output,
    list_warnings,
    render_request,
    render_summary,
)
from loopwright.cli.terminal import format_command, is_interactive, print_note, stderr
from loopwright.core.errors import AgentError, RunError, StorageError
from loopwright.core.result import FAILURES, Result
from loopwright.runtime.expiry import is_expired
from loopwright.settings.loading import Source, load_settings
from loopwright.settings.templates import iter_references
from loopwright.storage.memory import get_memory_thread_id
from loopwright.utils.concurrency import run_in_background
from loopwright.utils.documents import decode_text

RunFunction = Callable[..., Coroutine[Any, Any, Result]]


class Session:
    def __init__(
        self, agent: Agent, file: Path, dependencies: DependencyOptions | None = None, /, **overrides: str | None
    ) -> None:
        """`overrides` are the options that `agent` was loaded with, which a printed `resume` command must repeat."""
        self._agent = agent
        self._file = file
        self._overrides = overrides
        self._dependencies = dependencies or DependencyOptions()
        self._dependency_keywords = self._dependencies.load_keywords(agent.definition.source.root)
        self._was_interrupted = False

    def start_run(self, input: Any, **options: Any) -> Result:
        return self._execute_with_prompts(partial(self._agent.arun, input, **options))

    def resume_run(
        self, run_id: str, pending: list[Request], decisions: list[Decision] | None, **limits: Any
    ) -> Result:
        return self._execute_with_prompts(partial(self._agent.aresume, run_id, decisions, **limits), run_id, pending)

    def report_result(self, result: Result, *, as_json: bool = False) -> ExitCode:
        """Print the status on stderr and the output on stdout."""
        self.print_status(result)
        if as_json:
            terminal.print_json(result.to_dict())
        elif result.output is not None:
            if stderr.is_terminal:
                stderr.print()
            print(format_output(result), flush=True)
        return self.get_exit_code(result)

    def print_status(self, result: Result) -> None:
        if result.pending and not is_interactive():
            for request in result.pending:
                stderr.print(render_request(request))
            stderr.print()
        stderr.print(render_summary(result))
        if result.halted in FAILURES:
            terminal.print_error(result.reason)
            if result.halted == "storage_error":
                self._print_resume_command(result.run_id)
        elif result.pending:
            for options in _list_decision_options(result.pending):
                self._print_resume_command(result.run_id, "--request", result.pending[0]["id"][:8], *options)
        elif result.halted and (result.reason or "") not in str(result.output):
            print_note(f"  {result.reason}")
        for warning in list_warnings(result):
            print_note(f"  {warning}", "yellow")

    def get_exit_code(self, result: Result) -> ExitCode:
        if result.halted is None:
            return ExitCode.DOUBTFUL if result.doubtful else ExitCode.COMPLETE
        if result.pending:
            return ExitCode.PAUSED
        if result.halted in FAILURES:
            return ExitCode.FAILED
        return ExitCode.INTERRUPTED if self._was_interrupted else ExitCode.HALTED

    def _execute_with_prompts(
        self, function: RunFunction, run_id: str | None = None, pending: Sequence[Request] = ()
    ) -> Result:
        result = self._execute_with_progress(function, run_id, pending)
        while result.pending and is_interactive() and (decisions := prompt_for_decisions(result.pending)):
            resume = partial(self._agent.aresume, result.run_id, decisions)
            try:
                result = self._execute_with_progress(resume, result.run_id, result.pending)
            except RunError as error:  # Such as an invalid edit, after which the request is still open.
                terminal.print_error(error)
        return result

    def _execute_with_progress(self, function: RunFunction, run_id: str | None, pending: Sequence[Request]) -> Result:
        for request in filter(is_expired, pending):
            print_note(f"The request for {request['name']} has expired, so it counts as rejected.", "yellow")
        try:
            with (
                redirect_stdout(sys.stderr),  # What a tool prints is not part of the output.
                closing(ProgressDisplay(run_id, pending)) as display,
                run_in_background(function(on_event=display.handle_event, **self._dependency_keywords)) as future,
            ):
                try:
                    return future.result()
                except KeyboardInterrupt:
                    if display.run_id is None:
                        raise
                    self._was_interrupted = True
                    self._agent.cancel(display.run_id)
                    return future.result()
        except AgentError as error:
            if error.result is None:
                raise
            return error.result

    def _print_resume_command(self, run_id: str, *options: str) -> None:
        overrides, storage = dict(self._overrides), self._agent.definition.storage
        if storage and overrides.get("storage"):
            overrides["storage"] = "URL" if storage.password else storage.url
        arguments = ["resume", run_id, "--agent", str(self._file.resolve()), *self._dependencies.list_arguments()]
        for name, value in overrides.items():
            arguments += [f"--{name.replace('_', '-')}", value] if value else []
        print_note(f"  {format_command(*arguments, *options)}", "bold")


def _list_decision_options(pending: list[Request]) -> list[list[str]]:
    """Return the alternative `resume` options that decide all of `pending`. TEXT is a placeholder for a response."""
    can_approve = ["approve" in request["allowed_decisions"] for request in pending]
    alternatives = [["--approve"]] if all(can_approve) else []
    if len(pending) == 1 and "respond" in pending[0]["allowed_decisions"]:
        alternatives.append(["--respond", "TEXT"])
    if not alternatives:
        decisions = [{"type": "approve"} if flag else {"type": "respond", "message": "TEXT"} for flag in can_approve]
        alternatives.append(["--decisions", json.dumps(decisions)])
    return [*alternatives, ["--reject"]]


def run_chat(
    file: Path, overrides: dict[str, str | None], dependencies: DependencyOptions, **run_options: Any
) -> ExitCode:
    """Execute one run for each line. Piped input stops at the first incomplete run, since later lines depend on it."""
    keywords = resolve_overrides(file, **overrides)
    settings = load_settings(Source.from_path(file), keywords)
    with ExitStack() as stack:
        if settings.input_field is not None and "input" not in iter_references(settings.input_field):
            keywords["input_field"] = None  # Otherwise the model would never receive the user's line.
        if not settings.memory_key:
            keywords |= {"name": settings.name, "memory_key": f"chat-{uuid4()}"}
        if not settings.storage:
            keywords["storage"] = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/chat.db"
        agent = stack.enter_context(open_agent(file, keywords))
        if not settings.memory_key:
            stack.callback(_delete_chat_memory, agent, keywords["memory_key"])

        session = Session(agent, file, dependencies, **overrides)
        if is_interactive():
            print_note(f"Chatting with {settings.title or settings.name}. Exit with /exit or Ctrl-D.", "dim")
        for line in filter(None, map(str.strip, _iter_chat_lines())):
            if line.lower() in ("/exit", "/quit"):
                break
            result = session.start_run(line, **run_options)
            if result.pending and not settings.storage:
                print_note("This agent has no storage, so the run cannot wait for a decision.", "yellow")
                agent.cancel(result.run_id)
                result = agent.resume(result.run_id)
            if (exit_code := session.report_result(result)) and not is_interactive():
                return exit_code
    return ExitCode.COMPLETE


def _iter_chat_lines() -> Iterator[str]:
    if not is_interactive():
        yield from (decode_text(line, "standard input") for line in sys.stdin.buffer)
        return
    try:
        while True:
            stderr.print()
            yield terminal.read_line("> ")
    except (EOFError, KeyboardInterrupt):
        stderr.print()


def _delete_chat_memory(agent: Agent, key: str) -> None:
    """Delete the memory of the generated `key`, which is unreachable after the chat. Its runs are kept."""
    storage = agent.definition.storage
    with suppress(StorageError):
        if storage and storage.exists():
            storage.checkpointer.delete_thread(get_memory_thread_id(agent.settings.name, key))
