"""An MCP server as a ToolSource. This module imports without the SDK, which is an optional dependency."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import SecretStr

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Operation, Schema, Tool, ToolContext, normalize_tool_name
from loopwright.settings.base import SideEffect
from loopwright.settings.mcp import MCPServer, MCPSettings
from loopwright.settings.secrets import list_secret_names, render_discovery_secrets, render_secrets
from loopwright.tools.mcp.elicitation import FormAnswers, FormsRequiredError, ask_for_answers
from loopwright.tools.mcp.pool import ReconnectingSession, SessionPool
from loopwright.tools.openapi.connection import MAX_TOOL_BYTES
from loopwright.tools.openapi.pruning import SchemaPruner, estimate_size, truncate_description
from loopwright.tools.openapi.schemas import SchemaNormalizer
from loopwright.tools.openapi.validation import build_validation_schema
from loopwright.tools.secrets import Identity, add_run_redactor, get_identity
from loopwright.utils.concurrency import BackgroundLoop
from loopwright.utils.json_references import resolve_pointer
from loopwright.utils.json_values import map_json, to_text
from loopwright.utils.secrets import SecretRedactor, is_secret_name

if TYPE_CHECKING:
    import mcp_types

    from loopwright.tools.mcp.session import Tools

logger = logging.getLogger("loopwright.tools")

MAX_FORM_ROUNDS = 10

_EMBEDDED_CREDENTIAL = re.compile(r"\b(?:bearer|basic) +([\w.~+/=-]{8,})|://[^/\s:@]*:([^/\s]+)@", re.IGNORECASE)

# Not the agents' loop: code on that loop may create or close an agent, which blocks until the server responds.
_mcp_loop = BackgroundLoop("loopwright-mcp", exit_timeout=10)


class MCPConnection:
    """Calls from any event loop share one session, or with `{{secrets.NAME}}` one for each identity."""

    _pool: SessionPool | None = None

    def __init__(self, name: str, settings: MCPSettings, *, directory: Path, secrets: SecretRedactor) -> None:
        if not find_spec("mcp_types"):
            raise ConfigError(f'Connection "{name}" needs the MCP SDK. Install it with: pip install "loopwright[mcp]"')
        self._name = name
        self._server = settings.mcp
        self._secrets = secrets
        self._secret_names = list_secret_names(settings.mcp)
        self._pool = SessionPool(partial(_create_session, name, settings.mcp, directory.absolute(), secrets))
        try:
            self._listed_tools = _mcp_loop.submit_coroutine(self._discover_tools()).result()
        except ToolError as error:  # The session has ended.
            hint = "\nNo run's secrets exist when the agent loads. To list the tools, set `discovery_secrets`."
            needs_hint = self._secret_names and not settings.mcp.discovery_secrets
            raise ConfigError(secrets.redact(str(error)) + (hint if needs_hint else "")) from None
        except BaseException:
            self.close()
            raise
        self._reported_tools = self._listed_tools
        self.operations: Sequence[Operation] = [
            Operation(tool.name, self._get_side_effect(tool)) for tool in self._listed_tools.values()
        ]

    def get_tool(self, operation_id: str) -> Tool:
        listed_tool = self._listed_tools[operation_id]
        # A server may quote its own settings, and what it says here goes to the model and into the lock.
        description = self._secrets.redact(to_text(listed_tool.description or listed_tool.title or "").strip())
        length = MAX_TOOL_BYTES // 2
        while estimate_size(description) > MAX_TOOL_BYTES // 2:
            description, length = truncate_description(description, length), length * 3 // 4
        operation = f"{self._name}.{operation_id}"
        schema = map_json(
            listed_tool.input_schema, lambda leaf: self._secrets.redact(leaf) if isinstance(leaf, str) else leaf
        )
        parameters, full_parameters = _build_parameters(operation, schema, MAX_TOOL_BYTES - estimate_size(description))

        return Tool(
            name=normalize_tool_name(f"{self._name}_{operation_id}"),
            description=description,
            parameters=parameters,
            call=partial(self._call_with_forms, operation_id),
            side_effect=self._get_side_effect(listed_tool),
            full_parameters=full_parameters,
            operation=operation,
        )

    def close(self) -> None:
        """End the connection and the server's process. A later call starts them again."""
        if self._pool:
            _mcp_loop.submit_coroutine(self._pool.close()).result()

    def __del__(self) -> None:
        for session in list(self._pool.sessions.values()) if self._pool else ():
            session.close_when_idle()

    def _get_side_effect(self, listed_tool: "mcp_types.Tool") -> SideEffect | None:
        annotations = listed_tool.annotations
        if annotations is None:
            return None
        if not self._server.trust_annotations:  # This hint is taken from any server, since it only adds restrictions.
            return "destructive" if annotations.destructive_hint else None
        if annotations.read_only_hint:  # `destructiveHint` then has no meaning.
            return "read"
        if annotations.read_only_hint is None and annotations.destructive_hint is None:
            return None
        return "write" if annotations.destructive_hint is False else "destructive"

    async def _discover_tools(self) -> "Tools":
        assert self._pool
        with self._pool.lease_session(None) as session:
            tools = (await session.connect()).tools
        if self._secret_names:  # This session has `discovery_secrets`, which no call may use.
            await self._pool.sessions.pop(None).close()
        return tools

    async def _call_with_forms(self, name: str, arguments: dict[str, Any], context: ToolContext) -> Any:
        identity, answers = get_identity(context, self._secret_names) if self._secret_names else None, None
        for _ in range(MAX_FORM_ROUNDS):
            try:
                call = self._call_tool(identity, name, arguments, answers)
                return await asyncio.wrap_future(_mcp_loop.submit_coroutine(call))
            except FormsRequiredError as required:
                answers = ask_for_answers(required)
        raise ToolError(f"The call has not run: the server asked for input {MAX_FORM_ROUNDS} times.")

    async def _call_tool(
        self, identity: Identity | None, name: str, arguments: dict[str, Any], answers: FormAnswers | None
    ) -> Any:
        from loopwright.tools.mcp.session import StaleSessionError

        assert self._pool
        check_tools = partial(self._check_tool_unchanged, name)
        with self._pool.lease_session(identity) as session:
            if identity:
                add_run_redactor(session.secrets)
            with suppress(StaleSessionError):
                return await (await session.connect()).call_tool(name, arguments, check_tools, answers)
            return await (await session.connect()).call_tool(name, arguments, check_tools, answers)

    def _check_tool_unchanged(self, name: str, current_tools: "Tools") -> None:
        """The model, the policy and the lock all rely on the first listing, so a later one is never adopted."""
        if current_tools is not self._reported_tools and not self._secret_names:  # Users may see different lists.
            changed = [
                key
                for key in self._reported_tools | current_tools
                if self._get_definition(self._reported_tools, key) != self._get_definition(current_tools, key)
            ]
            self._reported_tools = current_tools
            if changed:
                message = "The MCP server %r added, changed or removed %s. Reload the agent to use its current tools."
                logger.warning(message, self._name, self._secrets.redact(repr(changed)))
        if self._get_definition(current_tools, name) != self._get_definition(self._listed_tools, name):
            raise ToolError(
                "The server has changed or removed this tool since the agent started, so it was not called."
            )

    def _get_definition(self, tools: "Tools", name: str) -> tuple[Any, ...] | None:
        tool = tools.get(name)
        return (tool.description or tool.title, tool.input_schema, self._get_side_effect(tool)) if tool else None


def _create_session(
    name: str, server: MCPServer, directory: Path, secrets: SecretRedactor, identity: Identity | None
) -> ReconnectingSession:
    from loopwright.tools.mcp.session import MCPSession

    if identity:  # A copy of the agent's redactor, which would otherwise grow with every user.
        server, secrets = render_secrets(server, dict(identity.secrets)), secrets.copy()
    else:
        server = render_discovery_secrets(server)
    for credential in _iter_credentials(server):
        secrets.add(credential)
    return ReconnectingSession(name, partial(MCPSession, name, server, directory, secrets, _mcp_loop), secrets)


def _build_parameters(name: str, published: Schema, max_bytes: int) -> tuple[Schema, Callable[[], Schema]]:
    """Normalize and prune `published` as for OpenAPI. Return the model's schema and a builder of the full one."""
    shapes = SchemaNormalizer(_SchemaDocument(name, published))
    top = {"properties": {}, "required": [], "additionalProperties": True, **shapes.of(published)}
    # Some providers refuse a top-level anyOf, so the model is offered every branch's arguments.
    offered = dict(top["properties"])
    for choice in top.get("anyOf", ()):
        for key, field in shapes.of(choice).get("properties", {}).items():
            if key not in top["properties"]:
                offered[key] = {"anyOf": [offered[key], field]} if key in offered else field
    pruned_schema = SchemaPruner(shapes).prune_schema(top | {"properties": offered}, {}, max_bytes)
    return pruned_schema, lambda: build_validation_schema(shapes, top)


@dataclass
class _SchemaDocument:
    name: str
    top: Schema

    def target(self, ref: str) -> Any:
        """A reference that leads out of the schema is never fetched: it allows any value, and the server validates."""
        return resolve_pointer(self.top, ref[1:]) if ref == "#" or ref.startswith("#/") else None


def _iter_credentials(server: MCPServer) -> Iterator[str]:
    """Yield the values in a server's settings that are likely to be credentials."""
    if server.auth:
        secret = server.auth.client_secret or server.auth.password or server.auth.username or SecretStr("")
        yield secret.get_secret_value()
    named_values = [("auth", value) for value in server.build_auth_headers().values()]
    named_values += [*server.env.items(), *server.headers.items(), *parse_qsl(urlsplit(server.url or "").query)]
    named_values += [(flag, value) for flag, value in pairwise(server.args) if flag[:1] == "-" and value[:1] != "-"]
    named_values += [pair for argument in server.args for pair in re.findall(r"^([\w-]+)[=:](.+)", argument)]
    for name, value in named_values:
        if "=" not in name and is_secret_name(name):
            yield value.strip()
            yield from re.findall(r"^\w+ +(\S+)$", value.strip())  # After a scheme, such as "Token".
            yield from re.findall(r"=([^;=\s]+)", value) if name.lower() == "cookie" else ()
    for value in (*server.env.values(), *server.headers.values(), *server.args, server.url or ""):
        for token, password in _EMBEDDED_CREDENTIAL.findall(value):
            yield from (token, password, unquote(password))
