"""The `Middleware` class, and what its hooks receive."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

from loopwright.core.events import Caller
from loopwright.core.model import ChatRequest, ModelResponse
from loopwright.core.result import SUCCESSES, CallStatus
from loopwright.models.model import Model
from loopwright.runtime.catalog import RunTools
from loopwright.runtime.conversation import Conversation
from loopwright.runtime.recorder import RunRecorder
from loopwright.runtime.state import PrivateState, RunState
from loopwright.tools.bound import BoundTool
from loopwright.utils.attachments import Reference

Request = TypeVar("Request")
Response = TypeVar("Response")

HOOK_NAMES = ("before_agent", "wrap_model_call", "wrap_tool_call", "after_agent")
HOOK_GRACE_SECONDS = 1
"""How long a user's hook may outlast the run's deadline, so that the call inside it ends first and is reported."""


@dataclass(frozen=True, slots=True)
class MiddlewareContext:
    run_id: str
    user: str | None
    variables: Mapping[str, Any]
    data: dict[str, Any]
    """JSON data that lasts for the run. It is checkpointed, and hidden from clients."""

    # For the built-in middleware.
    private: PrivateState = field(repr=False)
    conversation: Conversation = field(repr=False)
    tools: RunTools = field(repr=False)
    model: Model = field(repr=False)
    recorder: RunRecorder = field(repr=False)
    call_tool: Callable[[BoundTool, dict[str, Any]], Awaitable[str]] = field(repr=False)
    """Calls an information tool through the tool pipeline, and returns the observation."""


@dataclass(frozen=True, kw_only=True)
class ModelRequest(ChatRequest):
    context: MiddlewareContext
    is_closing: bool = False
    """The iteration limit was reached, and this request asks for an answer without tools."""
    is_summary: bool = False
    """This request updates the `memory_summary`. Its reply is neither streamed nor added to the conversation."""


@dataclass(frozen=True, slots=True)
class ToolCallRequest:
    call_id: str
    name: str
    arguments: dict[str, Any]
    """A copy of the final arguments, forced values included."""
    caller: Caller
    context: MiddlewareContext


@dataclass(frozen=True)
class ToolCallResult:
    text: str
    """The result, or the error for the model."""
    status: CallStatus = "ok"
    is_json: bool = False
    blocked: str | None = None
    """Why a guardrail withheld the result."""
    children: str | None = None
    """A sub-agent's calls, as JSON."""
    untrusted: bool = False
    doubtful: Sequence[str] = ()
    attachments: Sequence[Reference] = ()
    """References to the result's images and PDFs."""

    @property
    def ok(self) -> bool:
        return self.status in SUCCESSES

    def override(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied."""
        return replace(self, **changes)


ModelHandler = Callable[[ModelRequest], Awaitable[ModelResponse]]
ToolHandler = Callable[[ToolCallRequest], Awaitable[ToolCallResult]]


class Middleware:
    """Override any of the hooks. One instance serves every run, so keep a run's own data in `context.data`."""

    async def before_agent(self, state: RunState, context: MiddlewareContext) -> dict[str, Any] | None:
        """Runs in `prepare`. Return `{"messages": [...]}` to add messages after the input."""
        return None

    async def wrap_model_call(self, request: ModelRequest, handler: ModelHandler) -> ModelResponse:
        """Each call of `handler` is one model call, which the budget counts."""
        return await handler(request)

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolCallResult:
        """Wraps only the execution, after restrictions, the policy, approval and the ledger's claim."""
        return await handler(request)

    async def after_agent(self, state: RunState, context: MiddlewareContext) -> None:
        """Runs in `final_output`, when the run completes, halts or fails. It does not run at a pause."""


def select_hooks(middleware: Sequence[Middleware], name: str) -> list[Any]:
    """Return the bound hooks called `name`, leaving out those that are not overridden."""
    return [getattr(item, name) for item in middleware if getattr(type(item), name) is not getattr(Middleware, name)]


def compose_hooks(
    hooks: Sequence[Callable[..., Awaitable[Response]]], handler: Callable[[Request], Awaitable[Response]]
) -> Callable[[Request], Awaitable[Response]]:
    """Wrap `handler` in `hooks`. The first hook is the outermost."""
    for hook in reversed(hooks):
        handler = partial(_call_hook, hook, handler)
    return handler


def _call_hook(hook: Callable[..., Awaitable[Response]], handler: object, request: object) -> Awaitable[Response]:
    return hook(request, handler)
