"""Invokes the graph on the agent's own storage, with `thread_id=run_id`: for `Agent`, and for each sub-agent."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from langgraph.types import Command

from loopwright.core.errors import RunError, StorageError
from loopwright.core.events import RunFinished
from loopwright.core.result import Result
from loopwright.definition import AgentDefinition
from loopwright.governance.approvals import are_decisions_stale, build_resume_value
from loopwright.graph.builder import AgentGraph, build_graph
from loopwright.graph.langgraph_compat import create_thread_config, detach_from_outer_graph
from loopwright.graph.runtime import AgentRuntime
from loopwright.runtime.checkpointer import BufferedSaver
from loopwright.runtime.context import RunRequest, compute_hash
from loopwright.runtime.continuation import CONTINUABLE_HALTS, create_continuation_error, get_halted
from loopwright.runtime.expiry import is_expired
from loopwright.runtime.recorder import active_runs
from loopwright.runtime.state import PrivateState
from loopwright.settings.governance import Continuation
from loopwright.storage import EventBatch, RunRecord, Storage
from loopwright.storage.locks import get_run_lock_name
from loopwright.utils.concurrency import run_sync
from loopwright.utils.json_values import to_json


class AgentRunner:
    def __init__(self, agent: AgentDefinition) -> None:
        self._agent = agent
        self._subagent_runners: dict[AgentDefinition, AgentRunner] = {}

    @cached_property
    def graph(self) -> AgentGraph:
        return build_graph(self._agent, self._run_subagent)

    def create_runtime(self, run_id: str, request: RunRequest | None) -> AgentRuntime:
        return AgentRuntime(self._agent, run_id, request, self._run_subagent)

    async def execute_run(self, runtime: AgentRuntime, decisions: Any = None) -> Result:
        """Start or resume a run, and return when it finishes or pauses. With no request, the run must exist."""
        try:
            await runtime.preload_secrets()
            record = await runtime.context.recorder.open(runtime.create_record() if runtime.request else None)
            if record:
                return await self._resume_run(runtime, record, decisions)
            if runtime.request is None:
                raise _create_unknown_run_error(runtime.context.run_id)
            return await self._invoke_graph(runtime, {})
        finally:
            await runtime.close()

    def cancel_run(self, run_id: str) -> None:
        """Stop a run from another task, thread or process."""
        storage, active = self._agent.storage, active_runs.get(run_id)
        if active and active.configured_storage is storage:
            active.cancellation.loop.call_soon_threadsafe(active.cancellation.cancel)
            if active.storage:
                with suppress(StorageError):  # Stored too, in case the run pauses or crashes first.
                    active.storage.runs.request_cancel(run_id)
            return
        record = storage.runs.get(run_id) if storage and storage.exists() else None
        if storage is None or record is None:
            raise _create_unknown_run_error(run_id)
        if record.status == "finished":
            return
        if not record.parent_id:
            self._check_agent_name(record)
        storage.runs.request_cancel(run_id)
        if storage.locks.is_held(get_run_lock_name(run_id)) or record.parent_id:
            return  # The process that executes it will see the request.
        if record.host is not None or "input" not in record.request:  # Its last node cannot be run from here.
            cancel_stored_run(storage, run_id)
            return
        with suppress(RunError):  # Another process has just resumed it, and will see the request.
            run_sync(self._finalize_cancelled_run(run_id))

    async def _finalize_cancelled_run(self, run_id: str) -> None:
        await self.execute_run(self.create_runtime(run_id, None))

    async def _run_subagent(self, runtime: AgentRuntime, decisions: Any) -> Result:
        if runtime.agent not in self._subagent_runners:
            self._subagent_runners[runtime.agent] = AgentRunner(runtime.agent)
        return await self._subagent_runners[runtime.agent].execute_run(runtime, decisions)

    async def _resume_run(self, runtime: AgentRuntime, record: RunRecord, decisions: Any) -> Result:
        context = runtime.context
        command: Command[Any] | None = None
        self._check_ownership(runtime, record)
        if record.status == "finished" and not _may_continue(runtime, record, decisions):
            return _replay_result(runtime, record)
        context.recorder.require_lock()
        if record.status == "paused" and runtime.continuation:
            raise create_continuation_error(record.id, record.halted)
        if record.status == "paused" and not context.cancellation.is_cancelled:
            paused = _load_result(record)
            assert paused.pending
            is_waiting = decisions is None and not all(map(is_expired, paused.pending))
            if is_waiting or are_decisions_stale(decisions, paused.pending):
                return paused
            await runtime.secrets.require(record.request.get("user"), record.request.get("variables", {}))
            if decisions is not None:
                command = Command(resume=context.redactor.redact_value(build_resume_value(decisions, paused.pending)))

        if "input" in record.request:
            runtime.request = RunRequest.from_record(record.request)
            runtime.fingerprint = record.request.get("fingerprint") or runtime.fingerprint
        assert context.recorder.storage
        saver = BufferedSaver(context.recorder.storage, record.id, is_new=False)
        saved = await saver.aget_tuple(create_thread_config(record.id, saver))
        values = saved.checkpoint["channel_values"] if saved else {}
        private = values.get("private", {})
        runtime.is_metered |= bool(private.get("budget") or runtime.continuation)
        if private.get("is_finished"):
            context.recorder.saver = saver
            if record.status != "finished":  # It crashed as it halted, or before its continuation stored a step.
                state = PrivateState(**private)
                if not runtime.continuation and get_halted(state) != "provider_error":
                    context.budget.restore(state.budget_usage)
                    return runtime.publish_result(state)
            runtime.continuation = runtime.continuation or Continuation()
            return await self._invoke_graph(runtime, {})
        if record.status == "finished" or runtime.continuation:
            return _replay_result(runtime, record)
        if values.keys() & {"private", "run"}:  # Format 1 has the latter.
            if (
                command
                and values.get("private", {}).get("pauses")
                and not all("id" in decision for decision in decisions)
            ):
                raise RunError(
                    f"Run {record.id} has paused before, so a decision with no id may be a repeat of an earlier one. "
                    'Give each decision the "id" of its request in `pending`.'
                )
            context.recorder.saver = saver
            result = await self._invoke_graph(runtime, command)
            if command and runtime.decision_error:
                raise RunError(runtime.decision_error)
            return result
        if runtime.request is None:
            raise RunError(f"Cannot resume run_id={record.id!r}: its input is not stored. Run it again with this id.")
        return await self._invoke_graph(runtime, {})

    async def _invoke_graph(self, runtime: AgentRuntime, input: Any) -> Result:
        """A new run's `input` is empty, and `prepare` reads the request: no checkpoint may hold unchecked input."""
        context, recorder = runtime.context, runtime.context.recorder
        options: dict[str, Any] = {"agent_runtime": runtime, "stream_mode": []}
        if recorder.storage:
            recorder.saver = recorder.saver or BufferedSaver(recorder.storage, context.run_id, is_new=True)
            options["durability"] = "sync" if runtime.root_agent.needs_checkpoints or runtime.is_metered else "exit"
        context.events.start_tracing(context.redactor.redact_text)
        with detach_from_outer_graph():
            async for _ in self.graph.astream(input, create_thread_config(context.run_id, recorder.saver), **options):
                pass  # With no stream mode, there are no chunks.
        if runtime.result is None:
            raise RunError("A middleware hook called interrupt(). Under Agent.run, only wrap_tool_call and tools can.")
        return runtime.result

    def _check_agent_name(self, record: RunRecord) -> None:
        if record.agent != (name := self._agent.settings.name):
            raise RunError(f'Run {record.id} belongs to the agent "{record.agent}", not "{name}".')

    def _is_other_unnamed_agent(self, record: RunRecord) -> bool:
        """An agent may be edited while its run is paused, so only one with nothing in common is another."""
        stored, agent = record.request.get("fingerprint", {}), self._agent
        current = {"instructions": agent.settings.instructions, "tools": sorted(agent.registry.tools)}
        return all(name in stored and stored[name] != compute_hash(value) for name, value in current.items())

    def _check_ownership(self, runtime: AgentRuntime, record: RunRecord) -> None:
        self._check_agent_name(record)
        if runtime.request and not runtime.context.parent:
            runtime.check_repeated_request(record)
        elif self._is_other_unnamed_agent(record):
            raise RunError(f"Run {record.id} belongs to another unnamed agent. Give each agent a name.")
        if record.status != "finished" and record.host is not None:
            raise RunError(
                f"Run {record.id} was started by a server or a parent graph. Resume it there, on its thread."
            )
        if record.status != "finished" and record.parent_id and not runtime.context.parent:
            raise RunError(f"Run {record.id} is a sub-agent's. Resume its top run, {record.root_id}.")


def cancel_stored_run(storage: Storage, run_id: str) -> None:
    """End a paused or crashed run whose agent cannot be loaded, and its sub-agents' runs."""
    lock = storage.locks.acquire(get_run_lock_name(run_id))
    if lock is None:  # Another process has just resumed it, and will see the request.
        return
    try:
        with storage.transaction():
            records = list(filter(None, [storage.runs.get(run_id)]))
            for record in records:
                records += storage.runs.list_children(record.id)
            for record in reversed(records):
                if record.status != "finished":
                    _mark_cancelled(storage, record)
    finally:
        lock.release()


def _mark_cancelled(storage: Storage, record: RunRecord) -> None:
    result = None
    if record.status == "paused" and record.result:
        result = replace(_load_result(record), halted="cancelled", reason="The run was cancelled.", pending=None)
        seq = storage.runs.get_last_seq(record.root_id) + 1
        origin: dict[str, Any] = {"run_id": record.id, "agent": record.agent, "parent_run_id": record.parent_id}
        event = RunFinished(result=result, seq=seq, time=time.time(), **origin)
        storage.runs.append_events(record.root_id, EventBatch(seq, to_json([event.to_dict()])))
    storage.runs.update(record.id, status="finished", halted="cancelled", result=result and result.to_record())
    storage.checkpointer.delete_thread(record.id)


def _may_continue(runtime: AgentRuntime, record: RunRecord, decisions: Any) -> bool:
    """Whether to reopen a finished run. A repeated request or repeated decisions only get its result again."""
    if record.host is not None or record.parent_id or record.cancel_requested or runtime.request:
        return False
    if runtime.continuation:
        return record.halted in CONTINUABLE_HALTS
    return record.halted == "provider_error" and decisions is None


def _replay_result(runtime: AgentRuntime, record: RunRecord) -> Result:
    if runtime.continuation and (record.host is not None or record.parent_id):
        raise RunError(f"Run {record.id} is a sub-agent's or a thread's. Continue its top run, where that was started.")
    if runtime.continuation:
        raise create_continuation_error(record.id, record.halted)
    return _load_result(record)


def _load_result(record: RunRecord) -> Result:
    if record.result is None:
        raise RunError(f"Run {record.id} has ended, and its result is not kept: it was cancelled or forgotten.")
    return Result.from_record(record.result)


def _create_unknown_run_error(run_id: str) -> RunError:
    return RunError(f"There is no run {run_id} in this agent's storage.")
