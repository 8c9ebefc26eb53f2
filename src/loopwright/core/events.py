"""The events of a run, from which the stream, the terminal output, the timeline and the spans derive."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, dataclass_transform, get_args

from loopwright.core.result import CallStatus, Result, Usage

Caller = Literal["model", "information", "validator"]


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
@dataclass(kw_only=True)
class BaseEvent:
    type: str = ""
    # Set by EventEmitter.
    seq: int = 0
    time: float = 0.0
    run_id: str = ""
    agent: str = ""
    parent_run_id: str | None = None

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True)(cls)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def without_details(self) -> Self:
        """Return this event as `hide_step_details` shows it: with step names, but no arguments or results."""
        return self


class RunStarted(BaseEvent):
    type: Literal["run_started"] = "run_started"
    input: Any
    model: str
    provider: str
    dry_run: bool

    def without_details(self) -> Self:
        return replace(self, input=None)


class IterationStarted(BaseEvent):
    type: Literal["iteration_started"] = "iteration_started"
    iteration: int


class ModelStarted(BaseEvent):
    type: Literal["model_started"] = "model_started"
    model: str
    provider: str


class TextDelta(BaseEvent):
    type: Literal["text_delta"] = "text_delta"
    text: str


class ReasoningDelta(BaseEvent):
    type: Literal["reasoning_delta"] = "reasoning_delta"
    text: str


class TextWithdrawn(BaseEvent):
    """Discard the text streamed since the last reply that called tools: it is not part of the answer."""

    type: Literal["text_withdrawn"] = "text_withdrawn"
    text: str


@dataclass(frozen=True, slots=True)
class ResponseMetadata:
    """What OpenTelemetry reports about a model call, besides its usage."""

    server_url: str | None = None
    response_id: str | None = None
    response_model: str | None = None
    """The name that the provider reports, which may be more specific than the one requested."""
    finish_reasons: tuple[str, ...] = ()
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class ContextTrimmed(BaseEvent):
    """The model did not see all of this run's results in the request that has just been answered."""

    type: Literal["context_trimmed"] = "context_trimmed"
    result_count: int
    """The tool results that were shortened or dropped."""


class ModelFinished(BaseEvent):
    type: Literal["model_finished"] = "model_finished"
    model: str
    usage: Usage
    duration_ms: int
    text: str | None = None
    calls: list[dict[str, str]] = field(default_factory=list)
    """Each as `{id, name, arguments}`, with the arguments as the model wrote them."""
    error: str | None = None
    """Why there was no usable reply."""
    provider: str = ""
    """The provider of `model`, which is a fallback's own."""
    metadata: ResponseMetadata = field(default_factory=ResponseMetadata, compare=False, repr=False)
    """Neither stored nor sent to clients."""

    def to_dict(self) -> dict[str, Any]:
        usage = self.usage
        totals = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_usd": usage.cost_usd}
        return {key: value for key, value in vars(self).items() if key != "metadata"} | {"usage": totals}

    def without_details(self) -> Self:
        calls = [call | {"arguments": "{}"} for call in self.calls]
        return replace(self, calls=calls, text=None, error=self.error and "The reply was not usable.")


class ToolStarted(BaseEvent):
    type: Literal["tool_started"] = "tool_started"
    call_id: str
    name: str
    arguments: dict[str, Any] | None
    message: str | None = None
    """The tool's `progress_message`."""
    caller: Caller = "model"

    def without_details(self) -> Self:
        return replace(self, arguments=None)


class ToolFinished(BaseEvent):
    """Emitted for every call. A call that was not executed has no preceding `tool_started`."""

    type: Literal["tool_finished"] = "tool_finished"
    call_id: str
    name: str
    arguments: dict[str, Any] | None
    status: CallStatus
    observation: str | None
    """The content of the tool message."""
    duration_ms: int = 0
    caller: Caller = "model"

    def without_details(self) -> Self:
        return replace(self, arguments=None, observation=None)


class ApprovalRequested(BaseEvent):
    type: Literal["approval_requested"] = "approval_requested"
    pending: list[dict[str, Any]]

    def without_details(self) -> Self:
        return replace(self, pending=[{"id": call["id"], "name": call["name"]} for call in self.pending])


class ApprovalDecided(BaseEvent):
    type: Literal["approval_decided"] = "approval_decided"
    decisions: list[dict[str, Any]]
    """Each decision, with the `name` of its tool."""

    def without_details(self) -> Self:
        return replace(self, decisions=[{key: item[key] for key in ("type", "name")} for item in self.decisions])


class WarningSent(BaseEvent):
    type: Literal["warning_sent"] = "warning_sent"
    message: str


class OutputRejected(BaseEvent):
    type: Literal["output_rejected"] = "output_rejected"
    reason: str | None

    def without_details(self) -> Self:
        return replace(self, reason=None)


class RunFinished(BaseEvent):
    """Also sent when a run pauses, with `result.halted` set to `awaiting_approval`."""

    type: Literal["run_finished"] = "run_finished"
    result: Result

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"result": replace(self.result, calls=()).to_record()}

    def without_details(self) -> Self:
        result = replace(self.result, calls=())
        if self.parent_run_id:  # To its parent, a sub-agent's whole run is one step.
            result = replace(result, output=None, reason=None, pending=None, memory=None)
        return replace(self, result=result)


Event = (
    RunStarted
    | IterationStarted
    | ModelStarted
    | TextDelta
    | ReasoningDelta
    | TextWithdrawn
    | ContextTrimmed
    | ModelFinished
    | ToolStarted
    | ToolFinished
    | ApprovalRequested
    | ApprovalDecided
    | WarningSent
    | OutputRejected
    | RunFinished
)
"""A type checker narrows it by `type`."""
EVENT_TYPES: dict[str, type[Event]] = {cls.type: cls for cls in get_args(Event)}


def parse_event(data: dict[str, Any]) -> Event:
    if "usage" in data:
        data = data | {"usage": Usage(**data["usage"])}
    if "result" in data:
        data = data | {"result": Result.from_record(data["result"])}
    return EVENT_TYPES[data["type"]](**data)
