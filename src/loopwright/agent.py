"""`Agent`, the public interface."""

import asyncio
import os
import queue
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

import anyio
from langchain_core.messages import AnyMessage, MessageLikeRepresentation
from uuid_utils import uuid4

from loopwright.core.errors import ConfigError, RunError, raise_on_failure
from loopwright.core.events import Event, RunStarted, parse_event
from loopwright.core.result import OutputT, Result, Usage
from loopwright.definition import AgentDefinition
from loopwright.graph.builder import AgentGraph
from loopwright.graph.runner import AgentRunner
from loopwright.graph.runtime import AgentRuntime
from loopwright.graph.streaming import EventCallback
from loopwright.runtime.context import RunRequest, split_chat_messages
from loopwright.runtime.continuation import lower_budget
from loopwright.settings.governance import Continuation
from loopwright.settings.keywords import AgentKeywords
from loopwright.settings.loading import Source
from loopwright.settings.schema import AgentSettings
from loopwright.storage.memory import MEMORY_THREAD_PREFIX
from loopwright.storage.usage import get_period_start, to_timestamp
from loopwright.telemetry.emitter import Listener
from loopwright.tools.lock import write_lock
from loopwright.utils.attachments import AttachmentSource, read_attachments
from loopwright.utils.concurrency import run_in_background, run_sync
from loopwright.utils.json_values import from_json, to_json, to_text

T = TypeVar("T")
FilePath = str | os.PathLike[str]
Decisions = Sequence[Mapping[str, Any]]


class RunOptions(TypedDict, total=False):
    """See `Agent.arun`."""

    variables: Mapping[str, Any] | None
    attachments: Sequence[AttachmentSource] | None
    run_id: str | None
    user: str | None
    messages: Sequence[MessageLikeRepresentation] | None
    dry_run: bool
    budget: Mapping[str, Any] | None
    secrets: Mapping[str, Any] | None
    deps: Any


class Agent(Generic[OutputT]):
    """A goal and some tools. The keywords are the keys of the agent file."""

    @overload
    def __init__(self, *, output_schema: type[OutputT], **settings: Unpack[AgentKeywords]) -> None: ...
    @overload
    def __init__(self, *, output_schema: Any = None, **settings: Unpack[AgentKeywords]) -> None: ...
    def __init__(self, **settings: Any) -> None:
        self.definition = AgentDefinition(Source.from_path(None), settings)

    @overload
    @classmethod
    def from_file(
        cls, path: FilePath, /, *, output_schema: type[T], **overrides: Unpack[AgentKeywords]
    ) -> "Agent[T]": ...
    @overload
    @classmethod
    def from_file(cls, path: FilePath, /, *, output_schema: Any = ..., **overrides: Unpack[AgentKeywords]) -> Self: ...
    @classmethod
    def from_file(cls, path: FilePath, /, **overrides: Any) -> "Agent[Any]":
        return cls.from_definition(AgentDefinition(Source.from_path(path), overrides))

    @classmethod
    def from_definition(cls, definition: AgentDefinition) -> Self:
        agent = cls.__new__(cls)
        agent.definition = definition
        return agent

    @property
    def settings(self) -> AgentSettings:
        return self.definition.settings

    @property
    def graph(self) -> AgentGraph:
        """The compiled graph. It works alone, as a node of another graph, and on the LangGraph server."""
        return self._runner.graph

    def run(
        self, input: Any = None, *, on_event: Listener | None = None, **options: Unpack[RunOptions]
    ) -> Result[OutputT]:
        """Run to the end, a halt or a pause. The options are those of `arun`."""
        return run_sync(self.arun(input, on_event=on_event, **options))

    async def arun(
        self,
        input: Any = None,
        *,
        variables: Mapping[str, Any] | None = None,
        attachments: Sequence[AttachmentSource] | None = None,
        run_id: str | None = None,
        user: str | None = None,
        messages: Sequence[MessageLikeRepresentation] | None = None,
        dry_run: bool = False,
        budget: Mapping[str, Any] | None = None,
        secrets: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
    ) -> Result[OutputT]:
        """Repeating a `run_id` returns that run's result. `on_event` gets what `astream` would yield."""
        history, input, blocks = ([], input, []) if messages is None else split_chat_messages(messages, input)
        if history and self.settings.memory_key:
            raise ConfigError("With memory_key, the history comes from memory. Pass only the newest of messages.")
        request = RunRequest.create(input, variables, user=_validate_user(user), dry_run=dry_run, history=history)
        if budget is not None and (requested := _parse_limits(budget=budget).budget):
            request = replace(request, budget=lower_budget(self.settings.budget, requested))
        if attachments or blocks:
            request = replace(request, attachments=await asyncio.to_thread(read_attachments, attachments or (), blocks))
        runtime = self._runner.create_runtime(str(uuid4()) if run_id is None else _validate_run_id(run_id), request)
        runtime.set_dependencies(secrets, deps)
        runtime.context.recorder.is_replayable = run_id is not None
        return await self._execute_run(runtime, None, on_event)

    def stream(self, input: Any = None, **options: Unpack[RunOptions]) -> Iterator[Event]:
        """The events of a run, ending with `run_finished`. Leaving early cancels the run."""
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        with run_in_background(self.arun(input, on_event=events.put, **options)) as future:
            future.add_done_callback(lambda _: events.put(None))
            yield from iter(events.get, None)
            future.result()

    async def astream(self, input: Any = None, **options: Unpack[RunOptions]) -> AsyncIterator[Event]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self.arun(input, on_event=events.put_nowait, **options))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            await task
        finally:
            task.cancel()
            await _wait_for_cleanup(task)

    def resume(
        self,
        run_id: str,
        decisions: Decisions | None = None,
        *,
        extra_iterations: int | None = None,
        budget: Mapping[str, Any] | None = None,
        secrets: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
    ) -> Result[OutputT]:
        """Continue a paused run, with one decision for each of `result.pending`; or with none, a crashed or failed one.

        A run that a limit halted continues with `extra_iterations`, or with a `budget` of new totals.
        """
        return run_sync(
            self.aresume(
                run_id,
                decisions,
                extra_iterations=extra_iterations,
                budget=budget,
                secrets=secrets,
                deps=deps,
                on_event=on_event,
            )
        )

    async def aresume(
        self,
        run_id: str,
        decisions: Decisions | None = None,
        *,
        extra_iterations: int | None = None,
        budget: Mapping[str, Any] | None = None,
        secrets: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
    ) -> Result[OutputT]:
        runtime = self._runner.create_runtime(_validate_run_id(run_id), None)
        if extra_iterations is not None or budget is not None:
            if decisions is not None:
                raise ConfigError("decisions are for a paused run, and extra_iterations and budget for a halted one.")
            runtime.continuation = _parse_limits(extra_iterations=extra_iterations, budget=budget)
        runtime.set_dependencies(secrets, deps)
        return await self._execute_run(
            runtime, list(decisions) if isinstance(decisions, tuple) else decisions, on_event
        )

    def cancel(self, run_id: str) -> None:
        """Stop a run, here or in another process, running or paused. It ends with `halted` set to "cancelled"."""
        self._runner.cancel_run(_validate_run_id(run_id))

    def timeline(self, run_id: str, after: int = 0, *, types: Collection[str] | None = None) -> list[Event]:
        """The stored events of a run and its sub-agents whose `seq` is above `after`. It may still be running."""
        storage = self.definition.storage
        if storage is None or not storage.exists():
            return []
        stored = storage.runs.list_events(
            _validate_run_id(run_id), after=after, types=[types] if isinstance(types, str) else types
        )
        return [parse_event(event) for event in stored]

    def get_memory(self, key: object) -> list[AnyMessage]:
        """The messages that this agent remembers for a rendered `memory_key`, oldest first, after any summary."""
        storage, settings = self.definition.storage, self.settings
        if storage is None or not storage.exists():
            return []
        for spelling in _list_key_spellings(key):
            window = self.definition.history_window
            if turns := storage.memory.load(settings.name, spelling, window, with_summary=settings.memory_summary):
                return [message for turn in turns for message in turn["messages"]]
        return []

    def get_usage(self, *, user: str | None = None, since: date | None = None) -> Usage:
        """This agent's spend, with its sub-agents'. `since` defaults to the start of the `user_budget` period."""
        storage, budget = self.definition.storage, self.settings.user_budget
        if storage is None:
            raise ConfigError("get_usage needs storage, which is None.")
        start = to_timestamp(since) if since is not None else get_period_start(budget.period) if budget else 0
        user = _validate_user(user)
        return storage.usage.get_usage(self.settings.name, user, start) if storage.exists() else Usage(0, 0, 0.0)

    def forget(self, key: object) -> bool:
        """Erase a key's memory, in sub-agents too, and the stored content of its runs. Return whether there was any."""
        agents = list(self.definition.iter_agents())
        pairs = [(agent.settings.name, spelling) for agent in agents for spelling in _list_key_spellings(key)]
        storages = list(dict.fromkeys(agent.storage for agent in agents if agent.storage))
        return sum(storage.forget(pairs, storages) for storage in storages) > 0

    def close(self) -> None:
        """Release connections and stop MCP servers. Using the agent again reopens them."""
        self.definition.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    @cached_property
    def _runner(self) -> AgentRunner:
        return AgentRunner(self.definition)

    async def _execute_run(self, runtime: AgentRuntime, decisions: Any, on_event: Listener | None) -> Result[OutputT]:
        context = runtime.context
        callback = EventCallback(on_event, context, self.settings.name) if on_event else None
        if callback:
            context.events.viewer, context.events.streams_text = callback.handle_event, True
        task = asyncio.create_task(self._runner.execute_run(runtime, decisions))
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            context.cancellation.cancel()  # The run still reaches `final_output`, which stores its record and memory.
            await _wait_for_cleanup(task)
            raise
        if self.definition.output_schema and result.output is not None:
            result = replace(result, output=self.definition.output_schema.build_instance(result.output))
        if callback:
            callback.finish(result)
        return raise_on_failure(result)


def write_lock_files(path: FilePath) -> list[str]:
    """Pin the remote tools of an agent file and of its sub-agents' files, and return a description of the changes."""
    changes: list[str] = []
    AgentDefinition(Source.from_path(path), {}, handle_lock=lambda *entry: changes.extend(write_lock(*entry))).close()
    return changes


def check_run_provider(agent: Agent, run_id: str) -> None:
    """Before resuming from an agent file: a run's history must not move to another provider unasked."""
    provider = agent.definition.model.provider
    for started in agent.timeline(run_id, types=[RunStarted.type])[:1]:
        if isinstance(started, RunStarted) and started.provider != provider:
            raise RunError(
                f"Run {run_id} began with {started.model} on {started.provider}, but its agent file uses {provider}. "
                "Choose with `loopwright resume --provider`, and give any --model and --base-url again."
            )


async def _wait_for_cleanup(task: asyncio.Task[Result]) -> None:
    # Under anyio, a cancelled scope interrupts every await. Unlike `gather`, `wait` never cancels the task again.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    with anyio.CancelScope(shield=True):
        await asyncio.wait([task])


def _list_key_spellings(key: object) -> list[str]:
    """A template renders a variable by its JSON form, and `user` by `str`."""
    return list(dict.fromkeys([to_text(from_json(to_json(key))).strip(), str(key).strip()]))


def _parse_limits(**limits: Any) -> Continuation:
    return Source.from_path(None).parse(Continuation, limits)


def _validate_user(user: object) -> str | None:
    if user is None or isinstance(user, str):
        return user
    # NaN, an address that a later object can reuse, or the mask of a SecretStr.
    if user != user or re.search(r" at 0x\w+>|\*{10}", str(user)):
        raise ConfigError(f"user={user!r} identifies nobody. Pass a string or an id.")
    return str(user)


def _validate_run_id(run_id: object) -> str:
    text = str(run_id)
    if not 0 < len(text) <= 200 or not text.isprintable():
        raise ConfigError(f"A run id is 1 to 200 printable characters. Got run_id={text[:210]!r}.")
    if text.startswith(MEMORY_THREAD_PREFIX):
        raise ConfigError(f"run_id={text!r} starts with {MEMORY_THREAD_PREFIX!r}, which is reserved for memory.")
    return text
