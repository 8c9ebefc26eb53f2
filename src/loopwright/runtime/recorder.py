"""A run's use of storage: its lock, its record, its timeline, its checkpoints and its claims."""

import asyncio
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from loopwright.core.errors import RunError, StorageError
from loopwright.core.events import Event
from loopwright.core.result import Result
from loopwright.governance.redaction import RunRedactor
from loopwright.runtime.cancellation import Cancellation
from loopwright.runtime.checkpointer import BufferedSaver
from loopwright.storage import Claim, EventBatch, Lock, RunRecord, Storage
from loopwright.storage.locks import get_run_lock_name
from loopwright.telemetry.emitter import EventEmitter
from loopwright.utils.json_values import to_json

HEARTBEAT_SECONDS = 0.2
"""How soon events reach other processes, and their cancellations reach this one. It grows with the number of runs."""
NOTIFICATION_PREFIX = "@notification:"
"""Starts the claims of `approval_notifier`, which are not among the run's writes. No tool name contains "@"."""

log = logging.getLogger("loopwright")

active_runs: "weakref.WeakValueDictionary[str, RunRecorder]" = weakref.WeakValueDictionary()
"""The runs that this process is executing, by id."""


class RunRecorder:
    """A sub-agent's run is stored in its top run's storage. Methods are best-effort unless they say that they raise."""

    def __init__(
        self,
        run_id: str,
        storage: Storage | None,
        cancellation: Cancellation,
        events: EventEmitter,
        redactor: RunRedactor,
        parent: "RunRecorder | None",
    ) -> None:
        self.run_id = run_id
        self.cancellation = cancellation
        self.configured_storage: Storage | None = parent.configured_storage if parent else storage
        self.storage: Storage | None = parent.storage if parent else storage
        self.outage: str | None = parent.outage if parent else None
        """Why the run continues without its configured storage."""
        self.is_replayable: bool = bool(parent and (parent.is_replayable or parent.storage))
        """The run may be executed again under the same id, so no write may go unclaimed."""
        self.claims: dict[str, Claim] = {}
        """The claims of earlier attempts at this run, and those of its paused sub-agents."""
        self.saver: BufferedSaver | None = None
        self.keeps_checkpoint = False
        """The run has finished, but can be continued from its last checkpoint."""
        self.has_host_checkpointer = False
        self.forwards_pauses = True
        """False for a sub-agent that serves as a validator or an information tool, whose caller cannot pause."""
        self._events = events
        self._redactor = redactor
        self._parent = parent
        self._root_id: str = parent._root_id if parent else run_id
        self._unsaved_events: list[Event] = parent._unsaved_events if parent else []
        self._tree: weakref.WeakSet[RunRecorder] = parent._tree if parent else weakref.WeakSet()
        self._tree.add(self)
        # Storage has several threads, and a late heartbeat must not store a checkpoint that `close` has deleted.
        self._write_lock: threading.Lock = parent._write_lock if parent else threading.Lock()
        self._unsaved_changes: dict[str, Any] = {}
        self._failure: str | None = None
        self._lock: Lock | None = None
        self._heartbeat: asyncio.TimerHandle | None = None

    @property
    def can_pause(self) -> bool:
        """Whether the run is configured to have a checkpoint from which it can be resumed."""
        if self._parent and not (self.forwards_pauses and self._parent.can_pause):
            return False
        return self.has_host_checkpointer or self.saver is not None or self.outage is not None

    async def open(self, record: RunRecord | None) -> RunRecord | None:
        """Take the run's lock, store `record` if the id is new, and otherwise return the existing record.

        With no `record`, an unknown id changes nothing, and a storage failure is raised.
        """
        if self.run_id in active_runs and not self.storage:
            raise self._create_running_error()
        existing = None
        if self.storage:
            try:
                self._lock, existing = await self.storage.run(self._open_sync, self.storage, record)
            except StorageError as error:
                if record is None:
                    raise
                log.warning("Run %s continues without storage: %s", self.run_id, error)
                self.storage, self.outage = None, str(error)
        if record or existing:
            active_runs[self.run_id] = self
        if existing and existing.cancel_requested:
            self.cancellation.cancel()
        if self._lock and not self._parent:
            self._events.add_listener(self._unsaved_events.append)
            self._schedule_heartbeat()
        return existing

    def _open_sync(self, storage: Storage, record: RunRecord | None) -> tuple[Lock | None, RunRecord | None]:
        if record is None and not (storage.exists() and storage.runs.get(self.run_id)):
            return None, None
        lock = storage.locks.acquire(get_run_lock_name(self.run_id))
        existing = storage.runs.start(record) if lock and record else storage.runs.get(self.run_id)
        if lock is None and not (existing and existing.status == "finished" and not existing.host):
            raise self._create_running_error()
        if lock and existing:
            self._load_claims_sync(storage)
            if not self._parent:
                self._events.seq = storage.runs.get_last_seq(self.run_id)
        return lock, existing

    def require_lock(self) -> None:
        """A finished run opens without its lock, which is enough only to replay its result."""
        if self._lock is None:
            raise self._create_running_error()

    async def load_claims(self) -> None:
        await self._run_best_effort(self._load_claims_sync)

    def _load_claims_sync(self, storage: Storage) -> None:
        claims = storage.ledger.list_claims(self.run_id)
        self.claims = {claim.key: claim for claim in claims if not claim.key.startswith(NOTIFICATION_PREFIX)}

    def raise_if_unavailable(self) -> None:
        if failure := self.outage or self._failure:
            raise StorageError(failure)

    async def mark_running(self) -> None:
        """Raises on failure: if the record stayed paused, the same decisions could answer a later request."""
        if storage := self.storage:
            await storage.run(lambda: storage.runs.update(self.run_id, status="running", halted=None))

    async def update_record(self, **changes: Any) -> None:
        """`close` retries a failed update: without its memory key, `forget` would miss the run."""
        self._unsaved_changes |= changes
        await self._run_best_effort(self._save_changes)

    def update_record_sync(self, **changes: Any) -> None:
        """Apply `changes` to the run record. Call only from a storage worker thread."""
        assert self.storage
        self._unsaved_changes |= changes
        with self._log_failure():
            self._save_changes(self.storage)

    async def synchronize(self) -> None:
        """Store the new events and checkpoints, and apply any cancellation that another process requested."""
        if self.storage:
            with self._log_failure():
                await self._flush(self.storage)

    async def claim_write(self, key: str, tool: str) -> Claim | None:
        """Claim a write, or return the existing claim. Raises StorageError, or RunHalted if the run has stopped."""
        if storage := self.storage:
            return await self._flush(storage, lambda: storage.ledger.claim(self.run_id, key, tool))
        if self.outage and self.is_replayable:
            raise StorageError(self.outage)
        return None

    async def complete_claim(self, key: str, result: dict[str, Any]) -> None:
        """If this fails, the claim stays unfinished and a resume asks a person, which is safe."""
        text = to_json(result)
        await self._run_best_effort(lambda storage: storage.ledger.complete_claim(self.run_id, key, text))

    async def release_claim(self, key: str) -> None:
        self.claims.pop(key, None)
        await self._run_best_effort(lambda storage: storage.ledger.release_claim(self.run_id, key))

    async def delete_run(self) -> None:
        """Leave no trace of a run that was refused before it began."""
        if self.saver:
            self.saver.discard()
        if not self._parent:
            self._unsaved_events.clear()
        await self._run_best_effort(lambda storage: storage.delete_run(self.run_id))

    async def close(self, result: Result | None, *, has_subagents: bool) -> None:
        """Store how the run ended or paused, and release it. With no `result`, it is left as after a crash."""

        def write(storage: Storage) -> None:
            with self._write_lock, storage.transaction():
                storage.runs.append_events(self._root_id, events)
                self._save_changes(storage)
                if self.saver:
                    self.saver.flush()
                if result:
                    storage.runs.update(self.run_id, **_summarize_result(result))
                if result and not result.pending:
                    if self.saver and not self.keeps_checkpoint:
                        storage.checkpointer.delete_thread(self.run_id)
                    if has_subagents:
                        _abandon_children(storage, self.run_id)
            if self._lock:  # Here and not on the event loop, so that another process can resume the run at once.
                self._lock.release()

        try:
            if self.storage and self._lock and (result or self._unsaved_events):
                with self._log_failure(), self._take_events() as events:
                    await self.storage.run(write, self.storage)
        finally:
            self._release()

    def _release(self) -> None:
        self._tree.discard(self)
        if self.saver:
            self.saver.discard()
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None
        if self._lock:
            self._lock.release()
            self._lock = None
        if active_runs.get(self.run_id) is self:
            del active_runs[self.run_id]

    def _schedule_heartbeat(self) -> None:
        # A timer, since most runs end before it is due. Weak, so that a run which its host drops releases its lock.
        delay, reference = HEARTBEAT_SECONDS + len(active_runs) / 200, weakref.WeakMethod(self._start_heartbeat)
        self._heartbeat = self.cancellation.loop.call_later(delay, lambda: (start := reference()) and start())

    def _start_heartbeat(self) -> None:
        self._heartbeat_task = asyncio.create_task(self._send_heartbeat())

    async def _send_heartbeat(self) -> None:
        await self.synchronize()
        if self._heartbeat:
            self._schedule_heartbeat()

    async def _flush(self, storage: Storage, claim: Callable[[], Claim | None] | None = None) -> Claim | None:
        """`claim` is called in the same transaction, unless the run turns out to be stopped."""
        tree, ancestors = {recorder.run_id: recorder for recorder in self._tree}, list(self._iter_ancestors())

        def write() -> tuple[set[str], bool, Claim | None]:
            savers = [recorder.saver for recorder in tree.values() if recorder.saver]
            with self._write_lock:
                with storage.transaction(durable=bool(claim)) if claim or savers else nullcontext():
                    storage.runs.append_events(self._root_id, events)
                    callbacks = [saver.flush() for saver in savers]
                    cancelled = storage.runs.find_cancel_requests(list(tree))
                    is_stopped = any(run.cancellation.is_stopped or run.run_id in cancelled for run in ancestors)
                    existing = claim() if claim and not is_stopped else None
                for mark_flushed in callbacks:
                    mark_flushed()
            return cancelled, is_stopped, existing

        with self._take_events() as events:
            cancelled, is_stopped, existing = await storage.run(write)
        for run_id in cancelled:
            tree[run_id].cancellation.cancel()
        if claim and is_stopped:
            raise self.cancellation.create_halt()
        return existing

    @contextmanager
    def _take_events(self) -> Iterator[EventBatch | None]:
        """Yield the events to store now. If that fails, they join the next batch."""
        events = self._unsaved_events.copy()
        self._unsaved_events.clear()
        try:
            text = self._redactor.dump_json([event.to_dict() for event in events])
            yield EventBatch(max(event.seq for event in events), text) if events else None
        except StorageError:
            self._unsaved_events[:0] = events
            raise

    def _save_changes(self, storage: Storage) -> None:
        if self._unsaved_changes:
            storage.runs.update(self.run_id, **self._unsaved_changes)
            self._unsaved_changes = {}

    def _iter_ancestors(self) -> Iterator["RunRecorder"]:
        yield self
        if self._parent:
            yield from self._parent._iter_ancestors()

    async def _run_best_effort(self, work: Callable[[Storage], object]) -> None:
        if self.storage:
            with self._log_failure():
                await self.storage.run(work, self.storage)

    @contextmanager
    def _log_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            log.warning("Run %s could not be recorded: %s", self.run_id, error)
            self._failure = str(error)
        else:
            self._failure = None

    def _create_running_error(self) -> RunError:
        return RunError(
            f"Cannot start or resume run_id={self.run_id!r}: it is still running, in this process or another. "
            f"Wait for it to finish, or call cancel({self.run_id!r})."
        )


def _summarize_result(result: Result) -> dict[str, Any]:
    usage = result.usage
    return {
        "status": "paused" if result.pending else "finished",
        "result": result.to_record(),
        "halted": result.halted,
        "iterations": result.iterations,
        "tool_calls": result.tool_calls,
        "tokens": None if usage.input_tokens is None else usage.input_tokens + (usage.output_tokens or 0),
        "cost_usd": usage.cost_usd,
        "duration_ms": result.duration_ms,
    }


def _abandon_children(storage: Storage, run_id: str) -> None:
    """Nothing will resume a sub-agent that its parent left unfinished."""
    for child in storage.runs.list_children(run_id):
        if child.status != "finished":
            storage.runs.update(child.id, status="finished", halted="cancelled", result=None)
            storage.checkpointer.delete_thread(child.id)
            _abandon_children(storage, child.id)
