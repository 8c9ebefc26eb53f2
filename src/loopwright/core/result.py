"""What a run gives back."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

OutputT = TypeVar("OutputT", default=Any, covariant=True)
Halted = Literal[
    "max_iterations",
    "max_tokens",
    "max_cost",
    "max_tool_calls",
    "deadline",
    "loop_detected",
    "policy_denied",
    "guardrail",
    "cancelled",
    "awaiting_approval",
    "awaiting_input",
    "invalid_output",
    "provider_error",
    "storage_error",
]
FAILURES = ("invalid_output", "provider_error", "storage_error")

UNKNOWN_OUTCOME_PROMPT = (
    "The run was interrupted during this call, so its outcome is unknown. Check the system. Approve to send it again, "
    "respond to record that it took effect, or reject to do neither."
)

CallStatus = Literal["ok", "failed", "unknown", "repeated", "dry_run", "denied", "rejected", "not_run"]
SUCCESSES = ("ok", "repeated", "dry_run")
TOOL_ERRORS = ("failed", "unknown")


class RunHalted(Exception):
    """Ends the run early, from wherever a limit is met. It never reaches the caller, who gets a result."""

    def __init__(self, halted: Halted, reason: str) -> None:
        super().__init__(reason)
        self.halted = halted
        self.reason = reason


@dataclass(slots=True)
class Usage:
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """One call that the model asked for, and what came of it."""

    name: str
    arguments: dict[str, Any]
    status: CallStatus
    result: Any = None
    error: str | None = None
    call_id: str = ""
    children: "tuple[ToolResult, ...]" = ()
    """A sub-agent's own calls."""

    @property
    def ok(self) -> bool:
        return self.status in SUCCESSES

    def to_dict(self) -> dict[str, Any]:
        return _fields_of(self) | {"children": [child.to_dict() for child in self.children]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "ToolResult":
        return replace(cls(**data), children=tuple(map(cls.from_dict, data["children"])))


@dataclass(frozen=True, slots=True)
class Result(Generic[OutputT]):
    output: OutputT | None
    halted: Halted | None
    reason: str | None
    """Why the run halted, in a sentence."""
    iterations: int
    ai_calls: int
    tool_calls: int
    model: str
    provider: str
    duration_ms: int
    run_id: str
    usage: Usage
    memory: dict[str, Any] | None = None
    pending: list[dict[str, Any]] | None = None
    """While paused: each call that awaits a decision, as `{id, name, args, description, allowed_decisions}`."""
    untrusted: bool = False
    """The run read from an untrusted tool, so its output may hold untrusted content."""
    doubtful: tuple[str, ...] = ()
    """The tools of which a call may or may not have taken effect."""
    context_trimmed: bool = False
    """The model did not see all of this run's results, since they did not fit its context window."""
    calls: tuple[ToolResult, ...] = field(default=(), repr=False)

    @property
    def result(self) -> OutputT | None:
        return self.output

    def tool_results(self, name: str | None = None, recursive: bool = False) -> list[ToolResult]:
        """The calls in order, optionally only those of one tool, and optionally with those of sub-agents."""

        def flatten_calls(calls: tuple[ToolResult, ...]) -> list[ToolResult]:
            return [item for call in calls for item in (call, *(flatten_calls(call.children) if recursive else ()))]

        return [call for call in flatten_calls(self.calls) if name in (None, call.name)]

    def to_dict(self) -> dict[str, Any]:
        output = _dump_output(self.output)
        return {
            "output": output,
            "result": output,
            "iterations": self.iterations,
            "aiCalls": self.ai_calls,
            "toolCalls": self.tool_calls,
            "halted": self.halted,
            "model": self.model,
            "provider": self.provider,
            "durationMs": self.duration_ms,
            **({"memory": self.memory} if self.memory else {}),
            "runId": self.run_id,
            "usage": {
                "inputTokens": self.usage.input_tokens,
                "outputTokens": self.usage.output_tokens,
                "costUsd": self.usage.cost_usd,
            },
            **({"doubtful": list(self.doubtful)} if self.doubtful else {}),
            **({"contextTrimmed": True} if self.context_trimmed else {}),
            **({"pending": self.pending} if self.pending else {}),
        }

    def to_record(self) -> dict[str, Any]:
        """Everything, as it is stored."""
        calls = [call.to_dict() for call in self.calls]
        return _fields_of(self) | {"usage": _fields_of(self.usage), "doubtful": list(self.doubtful), "calls": calls}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Result":
        calls = tuple(map(ToolResult.from_dict, record["calls"]))
        record = record | {"pending": record["pending"] and list(map(upgrade_request, record["pending"]))}
        return replace(cls(**record), usage=Usage(**record["usage"]), doubtful=tuple(record["doubtful"]), calls=calls)


def upgrade_request(request: dict[str, Any]) -> dict[str, Any]:
    """In storage format 1, a write with an unknown outcome allowed only `approve` and `reject`."""
    if request["allowed_decisions"] != ["approve", "reject"]:
        return request
    description = request["description"].partition("The run was interrupted")[0] + UNKNOWN_OUTCOME_PROMPT
    return request | {"allowed_decisions": ["approve", "reject", "respond"], "description": description}


def _fields_of(instance: Any) -> dict[str, Any]:
    # dataclasses.asdict would copy every result, however large.
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


def _dump_output(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_dump_output, value))
    if isinstance(value, dict):
        return {_dump_output(key): _dump_output(item) for key, item in value.items()}
    from pydantic_core import to_jsonable_python  # `loopwright --help` must not import pydantic.

    return to_jsonable_python(value, by_alias=True)
