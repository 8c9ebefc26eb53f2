"""A run's events as steps on one time axis, which excludes the time spent paused or crashed."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from typing import Any, Literal

from loopwright.core import events
from loopwright.core.result import Usage
from loopwright.utils.formatting import format_decision, format_duration, get_decision_kind, get_request_kind

StepKind = Literal["model", "tool", "agent", "note"]

MIN_DOWNTIME_SECONDS = 1


@dataclass
class Step:
    kind: StepKind
    name: str
    depth: int
    start: float
    seq: int
    seconds: float = 0
    state: str = "running"
    preview: Any = None
    usage: Usage | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Waterfall:
    def __init__(self, timeline: Sequence[events.Event], now: float | None) -> None:
        """`now` is the current time while the run is running, and None otherwise."""
        self._steps: dict[str, list[Step]] = {}
        """Keyed by run id."""
        self._parents: dict[str, str | None] = {}
        self._depths: dict[str, int] = {}
        self._open_steps: dict[tuple[str, str], Step] = {}
        self._origin = 0.0
        self._paused_at: float | None = None
        self._pause_reason = ""
        self._pending: list[dict[str, Any]] = []
        """The requests of the last pause."""
        self._downtime = _find_downtime(timeline)
        self.seconds = 0.0
        for event in timeline:
            self._advance_clock(event)
            self._handle_event(event)
        if now and self._steps and not self._paused_at:
            self.seconds = max(self.seconds, now - self._origin)
        self.steps = self._sort_steps(next(iter(self._steps))) if self._steps else []
        for step in self._open_steps.values():
            step.seconds = self.seconds - step.start
            kinds = {get_request_kind(request) for request in self._pending if request["name"] == step.name}
            paused_state = (
                "unknown"
                if "unknown_outcome" in kinds
                else "awaiting_input"
                if "question" in kinds
                else self._pause_reason
            )
            step.state = "running" if now else paused_state if self._paused_at else "interrupted"
        for run_id, steps in self._steps.items():
            if steps and steps[0].kind == "agent":
                steps[0].usage = _sum_usage(self._sort_steps(run_id))
        usage = _sum_usage(self.steps)
        self.tokens = None if usage.input_tokens is None else usage.input_tokens + (usage.output_tokens or 0)
        self.cost = usage.cost_usd

    def to_percent(self, seconds: float) -> float:
        """Return `seconds` as a percentage of the axis."""
        return round(100 * seconds / self.seconds, 2) if self.seconds else 0

    def _advance_clock(self, event: events.Event) -> None:
        if not self._steps:
            self._origin = event.time
        if self._paused_at:
            pause_seconds = event.time - self._paused_at
            self._origin += pause_seconds
            self._paused_at = None
            self._add_step(event, "note", "Waited for a person", state="ok", preview=format_duration(pause_seconds))
        if downtime := self._downtime.get(event.seq):
            self._origin += downtime
        self.seconds = max(self.seconds, event.time - self._origin)
        if event.run_id not in self._steps:
            parent = event.parent_run_id
            self._steps[event.run_id], self._parents[event.run_id] = [], parent
            self._depths[event.run_id] = self._depths.get(parent or "", -1) + 1
        if downtime:
            self._add_note(event, "Resumed after a crash", format_duration(downtime), {})

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.RunStarted() if self._depths[event.run_id]:
                self._link_subagent_call(event)
            case events.RunFinished() if event.result.pending and not self._depths[event.run_id]:
                self._paused_at, self._pause_reason = event.time, str(event.result.halted)
                self._pending = event.result.pending
            case events.RunFinished() if event.result.halted == "cancelled":
                for step in self._steps[event.run_id]:
                    if step.state == "failed" and str(event.result.reason) in str(step.details):
                        step.state = "cancelled"
            case events.ModelStarted():
                self._begin_step(event, "model", "model", event.model)
            case events.ModelFinished():
                step = self._end_step(event, "model", "model", event.model, event.duration_ms)
                step.state, step.usage = "failed" if event.error else "ok", event.usage
                step.preview = event.error or ", ".join(call["name"] for call in event.calls) or event.text
                calls = "\n".join(f"{call['name']} {call['arguments']}" for call in event.calls)
                step.details = {"Text": event.text or None, "Calls": calls or None, "Error": event.error}
            case events.ToolStarted(arguments=arguments):
                key = f"call {event.call_id}"
                self._begin_step(event, key, "tool", event.name, preview=arguments, details={"Arguments": arguments})
            case events.ToolFinished():
                step = self._end_step(event, f"call {event.call_id}", "tool", event.name, event.duration_ms)
                is_confirmed = step.state == "unknown" and event.status == "ok"
                step.state, step.preview = "confirmed" if is_confirmed else event.status, event.arguments
                step.details = {"Arguments": event.arguments, "Result": event.observation}
            case events.ApprovalDecided():
                for decision in event.decisions:
                    self._add_decision(event, decision)
            case events.WarningSent():
                self._add_note(event, "Warning sent", event.message, {"Message": event.message})
            case events.OutputRejected():
                self._add_note(event, "Output rejected", event.reason, {"Reason": event.reason})

    def _add_decision(self, event: events.Event, decision: dict[str, Any]) -> None:
        if get_decision_kind(decision, self._pending) == "unknown_outcome":
            for key, step in self._open_steps.items():
                if step.kind == "tool" and step.name == decision["name"] and step.state == "running":
                    step.state = "unknown"
                    if decision["type"] == "approve":  # The second attempt is a step of its own.
                        del self._open_steps[key]
                    break
            if decision["type"] != "approve":  # The write's own step shows the outcome.
                return
        details = {"New arguments": decision.get("edited_action", {}).get("args"), "Message": decision.get("message")}
        self._add_note(event, format_decision(decision, self._pending).capitalize(), decision["name"], details)

    def _add_step(self, event: events.Event, kind: StepKind, name: str, **fields: Any) -> Step:
        step = Step(kind, name, self._depths[event.run_id], event.time - self._origin, event.seq, **fields)
        self._steps[event.run_id].append(step)
        return step

    def _add_note(self, event: events.Event, name: str, preview: Any, details: dict[str, Any]) -> None:
        self._add_step(event, "note", name, state="ok", preview=preview, details=details)

    def _begin_step(self, event: events.Event, key: str, kind: StepKind, name: str, **fields: Any) -> None:
        if open_step := self._open_steps.get((event.run_id, key)):
            if kind == "tool":  # The call continues after a pause or a crash.
                return
            open_step.state = "interrupted"
        self._open_steps[event.run_id, key] = self._add_step(event, kind, name, **fields)

    def _end_step(self, event: events.Event, key: str, kind: StepKind, name: str, duration_ms: int) -> Step:
        step = self._open_steps.pop((event.run_id, key), None) or self._add_step(event, kind, name)
        step.name, step.seconds = name, self.seconds - step.start if step.kind == "agent" else duration_ms / 1000
        return step

    def _link_subagent_call(self, event: events.RunStarted) -> None:
        """No event links a sub-agent's run to the call that started it, so match the call by name or input."""
        parent = event.parent_run_id or ""
        calls = [step for (run_id, _), step in self._open_steps.items() if run_id == parent and step.kind == "tool"]
        calls = [step for step in calls if step.name == event.agent] or calls
        calls = [step for step in calls if step.preview == {"input": event.input}] or calls
        if len(calls) == 1:
            calls[0].kind = "agent"
            self._steps[parent].remove(calls[0])
            self._steps[event.run_id].append(calls[0])
        else:
            self._add_note(event, event.agent, event.input, {"Input": event.input})

    def _sort_steps(self, run_id: str) -> list[Step]:
        """Sub-agents may run concurrently. Keep the steps of each together, positioned by its first event."""
        groups = [[step] for step in self._steps[run_id]]
        groups += [self._sort_steps(child) for child, parent in self._parents.items() if parent == run_id]
        return [step for group in sorted(filter(None, groups), key=lambda group: group[0].seq) for step in group]


def _sum_usage(steps: list[Step]) -> Usage:
    usages = [astuple(step.usage) for step in steps if step.usage and step.kind == "model"]
    columns = ([value for value in column if value is not None] for column in zip(*usages, strict=True))
    return Usage(*(sum(column) if column else None for column in columns))


def _find_downtime(timeline: Sequence[events.Event]) -> dict[int, float]:
    """Return the seconds for which the run was down before an event, by its `seq`.

    No event marks a crash. But a result's duration excludes downtime, so the difference from the wall time is
    attributed to the longest gaps that no step's duration explains.
    """
    downtime, gaps, wall_seconds = {}, list[tuple[float, int]](), 0.0
    for previous, event in pairwise(timeline):
        if not (isinstance(previous, events.RunFinished) and previous.run_id == timeline[0].run_id):
            wall_seconds += event.time - previous.time
            gaps.append((event.time - previous.time - getattr(event, "duration_ms", 0) / 1000, event.seq))
        if isinstance(event, events.RunFinished) and event.run_id == timeline[0].run_id:
            for gap_seconds, seq in sorted(gaps, reverse=True):
                if (seconds := min(gap_seconds, wall_seconds - event.result.duration_ms / 1000)) < MIN_DOWNTIME_SECONDS:
                    break
                downtime[seq] = seconds
                wall_seconds -= seconds
            gaps.clear()
    return downtime
