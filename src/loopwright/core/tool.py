"""The interfaces that every kind of tool implements."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, NoReturn, Protocol

Schema = dict[str, Any]
SideEffect = Literal["read", "write", "destructive"]

_INVALID_NAME_CHARACTERS = re.compile(r"[^A-Za-z0-9_-]+")


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Run metadata. A Python tool receives it through a parameter of this type, which is hidden from the model."""

    run_id: str
    user: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    idempotency_key: str = ""
    """The same for every attempt at one call, across retries and crashes."""
    graph_state: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The graph's public state, which a LangChain tool receives as `InjectedState`."""
    tool_call_id: str = ""
    """The id that the model gave this call. Empty for a validator or an information tool."""
    deps: Any = field(default=None, repr=False, compare=False)
    """The object given as `run(deps=...)`, or a parent graph's runtime context. It is never stored."""


@dataclass(eq=False)
class ToolSpec:
    """A tool as the model sees it. Created once per agent and hashed by identity, so it can be a cache key."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    """The name that the model sees, unless the agent overrides it."""
    description: str
    parameters: Schema
    """A self-contained JSON Schema (2020-12) of an object, as the model sees it."""
    call: Callable[[dict[str, Any], ToolContext], Awaitable[Any]]
    """Makes one attempt with validated arguments. The caller handles timeouts, retries and redaction."""
    side_effect: SideEffect | None = None
    full_parameters: Callable[[], Schema] | None = None
    """Builds the schema that arguments are validated against, if `parameters` was pruned."""
    operation: str | None = None
    """`connection.operation`, for a connection's tool."""
    route: Callable[[], str] | None = None
    """Returns an API operation's method and URL, for the lock file."""

    def get_validation_schema(self) -> Schema:
        return self.full_parameters() if self.full_parameters else self.parameters


@dataclass(frozen=True, slots=True)
class Operation:
    """An entry in a connection's catalog: enough to select it without building its tool."""

    id: str
    side_effect: SideEffect | None = None
    tags: tuple[str, ...] = ()
    admin: bool = False


class ToolSource(Protocol):
    """A collection of tools, such as an API or an MCP server. `connections` takes any instance.

    Both members are used while the agent loads, and may block. An agent never closes an instance that it was given.
    """

    @property
    def operations(self) -> Sequence[Operation]: ...

    def get_tool(self, operation_id: str) -> Tool: ...


async def reject_direct_call(arguments: dict[str, Any], context: ToolContext) -> NoReturn:
    """The `call` of a sub-agent or a built-in tool, which the graph runs itself since they need the run's state."""
    raise TypeError("Only the graph can run this tool.")


def normalize_tool_name(name: str) -> str:
    """`name` as every provider accepts it. A digest keeps it unique if it is shortened or loses letters."""
    normalized = _INVALID_NAME_CHARACTERS.sub("_", name).strip("_") or "tool"
    loses_letters = not name.isascii() and any(char.isalnum() and not char.isascii() for char in name)
    if len(normalized) <= 64 and not loses_letters:
        return normalized
    digest = sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{normalized}_{digest}" if len(normalized) <= 57 else f"{normalized[:20]}_{digest}_{normalized[-36:]}"
