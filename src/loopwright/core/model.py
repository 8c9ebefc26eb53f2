"""A request to a model, and its response."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from langchain_core.messages import AIMessage, AnyMessage

from loopwright.core.events import ResponseMetadata
from loopwright.core.result import Usage
from loopwright.core.tool import ToolSpec


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    instructions: str
    history: Sequence[Sequence[AnyMessage]] = ()
    """Earlier turns, oldest first. They may come from a caller, so they may be malformed."""
    messages: Sequence[AnyMessage]
    """This run's messages, starting with the user's input. They are checkpointed: never mutate one."""
    tools: Sequence[ToolSpec] = ()
    max_output_tokens: int | None = None
    """The budget's limit, applied on top of the model's own setting."""

    def override(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied."""
        return replace(self, **changes)


@dataclass(frozen=True, slots=True)
class ModelResponse:
    message: AIMessage
    """Ready to append to the conversation, with unique call ids. It has no calls if there is a `problem`."""
    model: str
    usage: Usage = field(default_factory=Usage)
    problem: str | None = None
    """Why the reply cannot be used, phrased for the model."""
    truncated: bool = False
    """The `problem` is that the output token limit cut the reply off."""
    invalid_calls: Mapping[str, str] = field(default_factory=dict)
    """By call id, why its arguments could not be parsed. Such a call has `{}` in `message` and must not run."""
    trimmed_result_count: int = 0
    """How many of this run's tool results were shortened or dropped to fit the request into the context window."""
    provider: str | None = None
    """None stands for the agent's own provider."""
    metadata: ResponseMetadata = field(default_factory=ResponseMetadata)


class TextListener(Protocol):
    def emit_text(self, delta: str) -> None: ...

    def emit_reasoning(self, delta: str) -> None: ...

    def withdraw_text(self) -> None:
        """Discard the text emitted so far, which came from a failed attempt."""


@dataclass(slots=True)
class CallOptions:
    deadline: float
    """On the running loop's clock. No retry waits beyond it, and the caller cancels the call then."""
    listener: TextListener | None = None
    """If set, the reply is streamed."""
    callbacks: Any = None
    """LangChain callbacks, if any handler is attached."""
    on_failed_attempt: Callable[[], Awaitable[None]] | None = None
    """Called before a retry when the failed attempt may have been billed. It may raise, to stop the retries."""
