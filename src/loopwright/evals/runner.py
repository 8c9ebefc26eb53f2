"""Runs every selected case against every target agent."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from loopwright.agent import Agent
from loopwright.core.errors import AgentError, ConfigError, suggest_name
from loopwright.evals.cases import Case, Fixture, Suite
from loopwright.evals.judging import Failure
from loopwright.evals.recording import ModelFactory, Player, Recorder
from loopwright.evals.report import Report
from loopwright.evals.trial import EvalTarget, Trial, open_trial, run_trial
from loopwright.settings.loading import Source
from loopwright.tools.registry import BUILT_IN_NAMES
from loopwright.utils.concurrency import run_sync

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class EvalPlan:
    suite: Suite
    cases: Sequence[Case]
    targets: Sequence[EvalTarget]
    repeats: int = 1
    concurrency: int = 1
    record: Path | None = None
    replay: Path | None = None

    def __post_init__(self) -> None:
        if self.record and self.replay:
            raise ConfigError("`record` and `replay` cannot both be set.")
        if self.repeats < 1 or self.concurrency < 1:
            raise ConfigError(f"repeats={self.repeats} and concurrency={self.concurrency} must both be at least 1.")
        if self.record and self.record.is_file():
            raise ConfigError(f"`record` must be a directory, but {self.record} is a file.")
        if self.replay and not self.replay.is_dir():
            raise ConfigError(f"`replay` directory {self.replay} does not exist. Create it with --record.")

    def run(self, on_trial: Callable[[EvalTarget, Trial], object] = lambda *_: None) -> list[Report]:
        self._validate_targets()
        stop_signal: Future[None] = Future()
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            # Grouped by target, since a provider caches the most recent prompt.
            futures = {
                pool.submit(self._run_trial, target, case, repeat, stop_signal): target
                for target in self.targets
                for case in self.cases
                for repeat in range(1, self.repeats + 1)
            }
            for future in as_completed(futures):
                on_trial(futures[future], future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop_signal.set_result(None)
            pool.shutdown()
        budget = self.suite.file.budget
        return [
            Report(target.label, budget, [future.result() for future in futures if futures[future] is target])
            for target in self.targets
        ]

    def _run_trial(self, target: EvalTarget, case: Case, repeat: int, stop_signal: Future[None]) -> Trial:
        try:
            create_models = partial(self._create_models, target, case, repeat)
            with open_trial(self.suite, target, create_models, skip_api_key=bool(self.replay)) as environment:
                return run_trial(self.suite, case, repeat, environment, stop_signal)
        except Exception as error:  # Keep the other trials' results, which have already cost tokens.
            prefix = "" if isinstance(error, ConfigError | AgentError) else f"{type(error).__name__}: "
            return Trial(case.name, repeat, [Failure("error", f"{prefix}{error}")])

    def _create_models(self, target: EvalTarget, case: Case, repeat: int, fixture: Fixture) -> ModelFactory:
        file = Path(f"{case.name}.json" if repeat == 1 else f"{case.name}.{repeat}.json")
        if len(self.targets) > 1:
            file = str(self.targets.index(target) + 1) / file
        if self.record:
            return Recorder(self.record / file, fixture.env)
        return Player(self.replay / file, fixture.env) if self.replay else ModelFactory()

    def _validate_targets(self) -> None:
        names = set(BUILT_IN_NAMES)
        for target in self.targets:
            with open_trial(self.suite, target, lambda _: ModelFactory(), skip_api_key=bool(self.replay)) as trial:
                names = names.union(*trial.aliases.values())
                for agent in () if self.replay else trial.agent.definition.iter_agents():
                    run_sync(agent.model.ensure_ready())
        # A misspelled name under `forbidden` would let every run pass.
        for case in self.cases:
            for key, pattern in _iter_tool_references(case):
                if not any(fnmatchcase(name, pattern) for name in names):
                    key_path = ("cases", self.suite.file.cases.index(case), key)
                    raise self.suite.source.create_error(
                        key_path, f'the agent has no tool "{pattern}".{suggest_name(pattern, names)}'
                    )


def run_cases(
    path: StrPath,
    *,
    agent: Agent | StrPath | None = None,
    only: Collection[str] = (),
    repeats: int = 1,
    concurrency: int = 1,
    record: StrPath | None = None,
    replay: StrPath | None = None,
    **overrides: Any,
) -> Report:
    """Run a cases file. `agent` replaces the one that it names, and `overrides` are settings of the agent."""
    suite = Suite.load(path)
    cases, target = select_cases(suite, only), create_target(suite, agent, overrides)
    directories = (Path(directory) if directory else None for directory in (record, replay))
    return EvalPlan(suite, cases, [target], repeats, concurrency, *directories).run()[0]


def create_target(suite: Suite, agent: Agent | StrPath | None, overrides: dict[str, Any]) -> EvalTarget:
    if isinstance(agent, Agent):
        return EvalTarget(agent.settings.name, agent.definition.source, {**agent.definition.keywords, **overrides})
    if agent is None:
        if suite.file.agent is None:
            raise suite.source.create_error((), "name the agent's file, with `agent:` here or with --agent.")
        agent = suite.source.directory / Path(suite.file.agent).expanduser()
    return EvalTarget(Path(agent).stem, Source.from_path(agent), overrides)


def select_cases(suite: Suite, only: Collection[str]) -> list[Case]:
    """Return the cases that match the names or globs in `only`, or all cases if it is empty."""
    patterns = [only] if isinstance(only, str) else only or ["*"]
    names = [case.name for case in suite.file.cases]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ConfigError(f'There is no case "{pattern}".{suggest_name(pattern, names)}')
    return [case for case in suite.file.cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]


def _iter_tool_references(case: Case) -> Iterator[tuple[str, str]]:
    for run in case.runs:
        yield from (("traces", call.tool) for trace in run.traces for call in trace.calls)
        yield from (("forbidden", call.tool) for call in run.forbidden)
        yield from (("approvals", approval.tool) for approval in run.approvals if approval.tool)
