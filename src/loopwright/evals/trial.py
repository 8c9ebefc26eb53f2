"""A trial: one execution of one case, on a new agent with its own storage and fixture."""

import os
from collections import ChainMap
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import Any

from loopwright.agent import Agent
from loopwright.core.errors import AgentError, RunError
from loopwright.core.result import Result
from loopwright.definition import AgentDefinition, EvalOverrides
from loopwright.evals.cases import Approval, Case, CaseRun, Fixture, Suite, open_fixture
from loopwright.evals.judging import EvalUsage, Failure, check_budget, check_run, format_call, matches_tool_name
from loopwright.evals.recording import ModelFactory
from loopwright.settings.loading import Source
from loopwright.utils.concurrency import run_in_background


@dataclass(frozen=True)
class EvalTarget:
    """An agent configuration to evaluate."""

    label: str
    source: Source
    keywords: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class TrialEnvironment:
    agent: Agent
    fixture: Fixture
    models: ModelFactory

    @property
    def aliases(self) -> dict[str, set[str]]:
        aliases: dict[str, set[str]] = {}
        for tool in self.agent.definition.registry.iter_tools():
            aliases.setdefault(tool.name, {tool.name}).update(tool.aliases)
        return aliases


class _TrackedEnviron(ChainMap[str, str]):
    """`os.environ` overlaid with the fixture's `env`. `unread` holds the fixture's names that nothing has read."""

    def __init__(self, fixture: Fixture) -> None:
        super().__init__(dict(fixture.env), os.environ)
        self.unread = set(fixture.env)

    def __getitem__(self, name: str) -> str:
        self.unread.discard(name)
        return super().__getitem__(name)


@contextmanager
def open_trial(
    suite: Suite, target: EvalTarget, create_models: Callable[[Fixture], ModelFactory], *, skip_api_key: bool
) -> Iterator[TrialEnvironment]:
    """With `skip_api_key`, the variable in an `api_key: ${NAME}` need not be set."""
    with open_fixture(suite) as fixture, TemporaryDirectory(prefix="loopwright-eval-") as directory:
        env, models = _TrackedEnviron(fixture), create_models(fixture)
        overrides = EvalOverrides(
            f"sqlite:///{directory}/state.db", env, {"api_key": None} if skip_api_key else {}, models
        )
        with Agent.from_definition(AgentDefinition(target.source, target.keywords, eval_overrides=overrides)) as agent:
            if env.unread:  # The case would run against the service that the agent file names instead.
                names = ", ".join(f"${{{name}}}" for name in sorted(env.unread))
                message = f"the fixture sets {names}, which {target.label} never reads. Use the same names in both."
                raise suite.source.create_error(("fixture",), message)
            yield TrialEnvironment(agent, fixture, models)


@dataclass(frozen=True)
class Trial:
    case: str
    repeat: int
    failures: Sequence[Failure]
    results: Sequence[Result] = ()
    """One for each run of the case."""

    @property
    def title(self) -> str:
        return self.case if self.repeat == 1 else f"{self.case} (repeat {self.repeat})"

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def is_error(self) -> bool:
        return any(failure.kind == "error" for failure in self.failures)

    @property
    def spent(self) -> EvalUsage:
        return EvalUsage.from_results(self.results)

    @property
    def seconds(self) -> float:
        return sum(result.duration_ms for result in self.results) / 1000


def run_trial(suite: Suite, case: Case, repeat: int, environment: TrialEnvironment, stop_signal: Future[Any]) -> Trial:
    """Execute and check each run of `case`. The active run is cancelled when `stop_signal` completes."""
    results, failures, is_dry = [], [], (case.writes or suite.file.writes) == "dry"
    for run_number, run in enumerate(case.runs, 1):
        result, run_failures = _execute_run(run, is_dry, environment, stop_signal)
        if result.halted in ("provider_error", "storage_error") and result.halted != run.halted:
            run_failures = [Failure("error", str(result.reason))]
        else:
            run_failures += check_run(run, result, environment.aliases, suite.functions, environment.fixture.state)
        results.append(result)
        prefix = f"Run {run_number}: " if case.earlier else ""
        failures += [replace(failure, message=prefix + failure.message) for failure in run_failures]
    budget = suite.file.budget.model_copy(update=case.budget.model_dump(exclude_unset=True))
    failures += check_budget(budget, EvalUsage.from_results(results))
    recording_failure = environment.models.finish()
    return Trial(case.name, repeat, [recording_failure] if recording_failure else failures, results)


def _execute_run(
    run: CaseRun, is_dry: bool, environment: TrialEnvironment, stop_signal: Future[Any]
) -> tuple[Result, list[Failure]]:
    agent, approvals = environment.agent, list(run.approvals)
    result = _wait_for_result(
        agent.arun(run.input, variables=run.variables, user=run.user, dry_run=is_dry), stop_signal
    )
    # A request with no scripted approval leaves the run paused, which the `halted` check reports.
    while result.pending and len(approvals) >= len(result.pending):
        answers = [(approvals.pop(0), request) for request in result.pending]
        for approval, request in answers:
            if approval.tool and not matches_tool_name(approval.tool, request["name"], environment.aliases):
                detail = format_call(request["name"], request["args"])
                return result, [Failure("approvals", f"The next approval is for {approval.tool}, not for {detail}.")]
        decisions = [_build_decision(approval, request) for approval, request in answers]
        try:
            result = _wait_for_result(agent.aresume(result.run_id, decisions), stop_signal)
        except RunError as error:
            return result, [Failure("approvals", f"The decision was refused. {error}")]
    if approvals and not result.pending:
        detail = f"{len(run.approvals) - len(approvals)} approval(s), and the case answers {len(run.approvals)}"
        return result, [Failure("approvals", f"The run asked for {detail}.")]
    return result, []


def _build_decision(approval: Approval, request: dict[str, Any]) -> dict[str, Any]:
    decision = {"id": request["id"]} | approval.model_dump(include={"type", "message"}, exclude_none=True)
    if approval.arguments is not None:
        decision["edited_action"] = {"name": request["name"], "args": request["args"] | approval.arguments}
    return decision


def _wait_for_result(coroutine: Coroutine[Any, Any, Result], stop_signal: Future[Any]) -> Result:
    with run_in_background(coroutine) as future:
        wait([future, stop_signal], return_when=FIRST_COMPLETED)
        if not future.done():
            raise CancelledError
        try:
            return future.result()
        except AgentError as error:
            if error.result is None:
                raise
            return error.result
