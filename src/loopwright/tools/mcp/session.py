"""One session with an MCP server, from handshake to shutdown."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client import NotificationFilter
from mcp.client.oauth import OAuthError, OAuthUnavailableError
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from loopwright.core.errors import ToolError
from loopwright.settings.mcp import MCPServer
from loopwright.tools.mcp.elicitation import FormAnswers, FormsRequiredError
from loopwright.tools.mcp.http import HTTPStatusError, ResponseTooLargeError, open_http_streams
from loopwright.tools.mcp.oauth import describe_oauth_error
from loopwright.tools.mcp.results import describe_input_requests, extract_value, normalize_response
from loopwright.tools.mcp.stdio import SHUTDOWN_TIMEOUT_SECONDS, StdioTransport
from loopwright.tools.openapi.coercion import as_dict, as_list
from loopwright.utils.concurrency import BackgroundLoop
from loopwright.utils.json_values import escape_control_characters
from loopwright.utils.secrets import SecretRedactor

MAX_TOOLS = 10_000
MAX_TOOL_PAGES = 1_000
MAX_DEFERRALS = 10
DEFERRAL_SECONDS = 0.2
RESUBSCRIBE_SECONDS = 30

Tools = dict[str, types.Tool]

_CLIENT_INFO = types.Implementation(name="loopwright", version=version("loopwright"))
_NOT_RUN_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.MISSING_REQUIRED_CLIENT_CAPABILITY)

# Without a handler, Python prints the SDK's tracebacks for errors that we report ourselves.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class StaleSessionError(ToolError):
    """The server did not run the call, because it lost the session or changed the tool. One more attempt is safe."""


class MCPSession:
    """Create and use it only on `loop`."""

    def __init__(
        self, name: str, server: MCPServer, directory: Path, secrets: SecretRedactor, loop: BackgroundLoop
    ) -> None:
        self.tools: Tools = {}
        self._is_list_stale = False
        self._may_miss_changes = False
        self._list_lock = asyncio.Lock()
        self._name = name
        self._secrets = secrets
        self._server = server
        self._directory = directory
        self._stdio: StdioTransport | None = None
        self._client: Client | None = None
        self._failure = "the connection was closed"
        self._active_call_count = 0
        self._is_closing = False
        self._handshake_done = asyncio.Event()
        # The SDK must be entered and left by one task. That is not a caller's, which may be cancelled at any time.
        self._task = loop.create_detached_task(self._run_session())
        self._task.add_done_callback(lambda _: self._handshake_done.set())

    @property
    def is_usable(self) -> bool:
        """Whether it is connected or connecting, in this process."""
        if self._is_closing or self._task.done() or self._task.get_loop() is not asyncio.get_running_loop():
            return False
        return not (self._client and self._stdio and self._stdio.has_exited)

    async def wait_for_handshake(self) -> str | None:
        """Return the reason why the handshake failed, or None if it succeeded."""
        await self._handshake_done.wait()
        if self._client:
            return None
        last_lines = list(self._stdio.last_lines) if self._stdio else []
        lines = "".join(f"\n  {escape_control_characters(line)}" for line in last_lines)
        return f"{escape_control_characters(self._failure).rstrip('.')}.{lines and ' Its last output:'}{lines}"

    async def call_tool(
        self, name: str, arguments: dict[str, Any], check_tools: Callable[[Tools], None], answers: FormAnswers | None
    ) -> Any:
        """Call the tool `name`, unless `check_tools` raises ToolError for the server's current tools."""
        client, is_sent = self._client, False
        assert client
        self._active_call_count += 1
        try:
            await self._refresh_tools(client)
            check_tools(self.tools)
            is_sent = True
            return extract_value(await _send_call(client, name, arguments, answers))
        except ToolError:
            raise
        except Exception as error:
            tool_error = self._convert_error(error)
            tool_error.may_have_run &= is_sent
            raise tool_error from None
        finally:
            self._active_call_count -= 1
            if self._is_closing:
                self.close_when_idle()

    async def _refresh_tools(self, client: Client) -> None:
        async with self._list_lock:
            if self._is_list_stale or self._may_miss_changes:
                self._is_list_stale = False  # First, since a notification may arrive during the listing.
                try:
                    self.tools = await _list_tools(client)
                except BaseException:
                    self._is_list_stale = True
                    raise

    def _handle_notification(self, message: Any) -> Any:
        """Runs before any later response is delivered, which a `message_handler` does not."""
        self._is_list_stale |= message.method == "notifications/tools/list_changed"
        return message

    async def _subscribe_to_tool_changes(self, client: Client) -> None:
        """Since protocol version 2026-07-28, a server sends `list_changed` only on a subscription."""
        capability = client.server_capabilities.tools
        while client.protocol_version in MODERN_PROTOCOL_VERSIONS and capability and capability.list_changed:
            self._may_miss_changes = True
            with suppress(Exception):  # Without a subscription, the tools are listed before every call.
                async with client.listen(tools_list_changed=True) as subscription:
                    self._is_list_stale, self._may_miss_changes = True, not subscription.honored.tools_list_changed
                    async for _ in subscription:
                        pass
            self._may_miss_changes = True
            await asyncio.sleep(RESUBSCRIBE_SECONDS)

    def close_when_idle(self) -> None:
        """Close once the calls in flight have ended. Callable from any thread, and a no-op in a forked child."""
        self._is_closing = True
        if not self._active_call_count:
            self._task.get_loop().call_soon_threadsafe(self._cancel_task)

    async def close(self) -> None:
        self._is_closing = True
        if self._task.get_loop() is asyncio.get_running_loop():  # In a forked child, the server is the parent's.
            self._cancel_task()
            await asyncio.wait([self._task])

    def _cancel_task(self) -> None:
        if not self._task.cancelling():  # A second cancellation would interrupt the shutdown.
            self._task.cancel()

    async def _run_session(self) -> None:
        try:
            async with asyncio.timeout(self._server.startup_timeout) as timeout:
                try:
                    await self._connect_and_wait("auto", timeout)
                except* ConnectionClosedError:
                    if not self._stdio or self._handshake_done.is_set():
                        raise
                    # Some older servers exit when their first message is the newer protocol's version probe.
                    await self._connect_and_wait("legacy", timeout)
        except TimeoutError:
            self._failure = f'it did not answer within {self._server.startup_timeout:g} s ("startup_timeout")'
        except Exception as error:
            self._failure = self._describe_error(error)
        finally:
            self._client = None

    async def _connect_and_wait(self, mode: str, timeout: asyncio.Timeout) -> None:
        self._stdio = StdioTransport(self._server, self._directory) if self._server.command else None
        transport = self._stdio.open_streams() if self._stdio else open_http_streams(self._server, self._secrets)
        # A result that violates its own schema is still the result of a call that ran.
        async with Client(
            transport,
            mode=mode,
            client_info=_CLIENT_INFO,
            cache=None,
            validate_tool_results=False,
            middleware=[normalize_response, _accept_elicitation, NotificationFilter(self._handle_notification)],
        ) as client:
            self.tools = await _list_tools(client)
            timeout.reschedule(None)
            self._client = client
            self._handshake_done.set()
            with suppress(asyncio.CancelledError):  # The close signal; the SDK then shuts down normally.
                await self._subscribe_to_tool_changes(client)
                await asyncio.Future()
            if not self._stdio:  # Stopping a process has its own timeouts.
                timeout.reschedule(asyncio.get_running_loop().time() + SHUTDOWN_TIMEOUT_SECONDS)

    def _convert_error(self, error: Exception) -> ToolError:
        message, cause = self._describe_error(error), error.__cause__
        if isinstance(error, ValidationError):
            return ToolError("the server's answer is not a valid MCP result", may_have_run=True)
        if isinstance(error, OAuthError):
            return ToolError(message, passing=isinstance(error, OAuthUnavailableError), retry_after=error.retry_after)
        if isinstance(cause, HTTPStatusError):
            if cause.session_lost:
                self.close_when_idle()
                return StaleSessionError(message, passing=True)
            is_transient = cause.status in (408, 429) or cause.status >= 500
            return ToolError(
                message, passing=is_transient, may_have_run=cause.status >= 500, retry_after=cause.retry_after
            )
        if isinstance(error, ConnectionClosedError):
            too_large = isinstance(cause, ResponseTooLargeError) or bool(self._stdio and self._stdio.overflowed)
            unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            # A response that broke off can fail to reconnect too, and the call has then been sent.
            unsent = unsent and "SSE stream" not in error.message
            return ToolError(message, passing=not too_large, may_have_run=not unsent)
        if not isinstance(error, MCPError):
            return ToolError(message, may_have_run=True)
        if error.code == types.URL_ELICITATION_REQUIRED:
            requests = as_list(as_dict(error.data).get("elicitations"))
            return ToolError(describe_input_requests([{"message": message}, *requests]))
        if error.code == types.HEADER_MISMATCH:  # The headers are derived from the tool's schema.
            self._is_list_stale = True
            return StaleSessionError(message)
        return ToolError(message, may_have_run=error.code not in _NOT_RUN_CODES)

    def _describe_error(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OAuthError):
            return describe_oauth_error(error, self._name)
        if not isinstance(error, ConnectionClosedError):
            return str(error) or type(error).__name__
        cause = error.__cause__
        if self._stdio:
            return "the response is over the limit of 20 MB" if self._stdio.overflowed else "the server has exited"
        if isinstance(cause, HTTPStatusError | ResponseTooLargeError):
            return str(cause)
        if isinstance(cause, httpx2.ConnectError):
            return f"{httpx2.URL(self._server.url or '').netloc.decode()} cannot be reached: {cause}"
        return error.message


async def _accept_elicitation(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """A server withholds its forms and its sign-in URL from a client that does not declare this capability.

    Not declared in the older handshake, where a server would wait for the answer in the middle of a call.
    """
    if message.method == "tools/call" and types.CLIENT_CAPABILITIES_META_KEY in message.meta:
        message = message.with_meta({types.CLIENT_CAPABILITIES_META_KEY: {"elicitation": {"form": {}, "url": {}}}})
    return await send(message)


async def _list_tools(client: Client) -> Tools:
    tools: Tools = {}
    used_cursors: set[str | None] = set()
    cursor = None
    while len(tools) <= MAX_TOOLS and len(used_cursors) <= MAX_TOOL_PAGES:
        used_cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # An empty string is a valid cursor, but some servers end the list with one, and then reject it.
            if cursor == "" and not isinstance(error, ConnectionClosedError):
                return tools
            raise
        has_new_tools = any(tool.name not in tools for tool in page.tools)
        tools |= {tool.name: tool for tool in page.tools}
        # Some servers repeat the cursor on the last page.
        if (cursor := page.next_cursor) is None or (cursor in used_cursors and not has_new_tools):
            return tools
    raise ValueError(f"its list of tools does not end within {MAX_TOOLS:,} tools and {MAX_TOOL_PAGES:,} pages")


async def _send_call(
    client: Client, name: str, arguments: dict[str, Any], answers: FormAnswers | None
) -> types.CallToolResult:
    """Not `Client.call_tool`, which discards input requests, and resends a call after the tool's schema changed."""
    state = answers.state if answers else None
    responses: Any = answers and {key: types.ElicitResult(**result) for key, result in answers.results.items()}
    for _ in range(MAX_DEFERRALS):
        result = await client.session.call_tool(
            name, arguments, input_responses=responses, request_state=state, allow_input_required=True
        )
        if isinstance(result, types.CallToolResult):
            return result
        if result.input_requests:
            raise _create_input_error(result.input_requests, result.request_state)
        state = result.request_state  # With no request, the server only asks for the call to be repeated.
        await asyncio.sleep(DEFERRAL_SECONDS)
    raise ToolError(f"The call has not run: the server deferred it {MAX_DEFERRALS} times.", passing=True)


def _create_input_error(requests: types.InputRequests, state: str | None) -> ToolError:
    """Forms can be answered. A sign-in URL, a sampling request or a request for roots is only reported."""
    parameters = {
        key: as_dict(request.model_dump(mode="json", by_alias=True, exclude_none=True).get("params"))
        for key, request in requests.items()
    }
    message = describe_input_requests(list(parameters.values()))
    if all(isinstance(request.params, types.ElicitRequestFormParams) for request in requests.values()):
        return FormsRequiredError(message, parameters, state)
    return ToolError(message)
