"""Numbers a run's events, filters them for viewers, and delivers them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from loopwright.core.events import Event, ModelFinished, ReasoningDelta, TextDelta, TextWithdrawn
from loopwright.telemetry.otel import is_sdk_configured

if TYPE_CHECKING:
    from loopwright.telemetry.otel_spans import SpanRecorder

_STEP_TYPES = {"tool_started", "tool_finished", "approval_requested", "approval_decided"}


@dataclass(frozen=True, slots=True)
class EventFilter:
    steps: bool
    details: bool
    drafts: bool
    """Whether the model's text is visible before it is validated. False under an output guardrail."""

    def intersect(self, outer: "EventFilter") -> "EventFilter":
        return EventFilter(self.steps and outer.steps, self.details and outer.details, self.drafts and outer.drafts)

    def apply(self, event: Event) -> Event | None:
        if not self.steps:
            if event.parent_run_id or event.type in _STEP_TYPES:
                return None
            if isinstance(event, ModelFinished):
                event = replace(event, calls=[])
        is_draft = event.type == "output_rejected" or (event.parent_run_id and event.type == "run_finished")
        if not self.details or (is_draft and not self.drafts):
            return event.without_details()
        if isinstance(event, ModelFinished) and not self.drafts:
            return replace(event, text=None)
        return event


SHOW_ALL = EventFilter(steps=True, details=True, drafts=True)

Listener = Callable[[Event], None]


class EventEmitter:
    """A sub-agent's events go to the root run's listeners, in one sequence with the root run's own."""

    def __init__(self, run_id: str, agent: str, event_filter: EventFilter, parent: "EventEmitter | None") -> None:
        self.filter: EventFilter = event_filter.intersect(parent.filter) if parent else event_filter
        self.viewer: Listener | None = None
        """Receives the events that pass `filter`, and the streamed text."""
        self.streams_text = False
        self.seq = 0
        self._run_id, self._agent, self._parent = run_id, agent, parent
        self._root: EventEmitter | None = (parent._root or parent) if parent else None
        self._listeners: list[Listener] = []
        self._streamed: list[str] = []
        self._tracer: SpanRecorder | None = parent._tracer if parent else None

    def add_listener(self, listener: Listener) -> None:
        """`listener` receives every event unfiltered, except the streamed text."""
        self._listeners.append(listener)

    def start_tracing(self, redact: Callable[[str], str]) -> None:
        """Report the run to OpenTelemetry, if an SDK is configured."""
        if not self._parent and is_sdk_configured():
            from loopwright.telemetry.otel_spans import SpanRecorder

            self._tracer = recorder = SpanRecorder(redact)
            self.add_listener(recorder.handle_event)

    def abandon_run(self, error: Exception | None) -> None:
        """End the run's spans, if no `run_finished` has."""
        if self._tracer:
            self._tracer.abandon_run(self._run_id, error)

    def emit(self, event: Event) -> None:
        root = self._root or self
        if not root.viewer and not root._listeners:
            return
        self._stamp_event(event)
        for listener in root._listeners:
            listener(event)
        if root.viewer and (filtered := self.filter.apply(event)):
            root.viewer(filtered)

    def emit_text(self, delta: str) -> None:
        if self.viewer and delta:
            self._streamed.append(delta)
            self.viewer(self._stamp_event(TextDelta(text=delta)))

    def emit_reasoning(self, delta: str) -> None:
        if self.viewer and self.filter == SHOW_ALL:  # Reasoning may quote any step, and the draft.
            self.viewer(self._stamp_event(ReasoningDelta(text=delta)))

    def withdraw_text(self) -> None:
        if self.viewer and self._streamed:
            self.viewer(self._stamp_event(TextWithdrawn(text="".join(self._streamed))))
        self._streamed = []

    def keep_text(self) -> None:
        """The text so far came with tool calls. It is not the answer, and need not be withdrawn."""
        self._streamed = []

    def finish_text(self, answer: str) -> None:
        """Leave the viewer with exactly `answer`, which artifacts or guardrails may have changed from the draft."""
        if "".join(self._streamed).strip() != answer.strip():
            self.withdraw_text()
            self.emit_text(answer)

    def _stamp_event(self, event: Event) -> Event:
        root = self._root or self
        event.seq = root.seq = root.seq + 1
        event.time, event.run_id, event.agent = time.time(), self._run_id, self._agent
        event.parent_run_id = self._parent._run_id if self._parent else None
        return event
