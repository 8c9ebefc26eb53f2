"""The streamable HTTP transport: the SDK's, with a size limit and with the HTTP status that it would hide."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from mcp.client.oauth import Challenge
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from loopwright.settings.mcp import MCPServer
from loopwright.tools.mcp.oauth import create_oauth
from loopwright.tools.openapi.transport import MAX_RESPONSE_BYTES
from loopwright.utils.concurrency import run_in_thread
from loopwright.utils.http import get_proxy_url, parse_retry_after
from loopwright.utils.secrets import SecretRedactor

CONNECT_TIMEOUT_SECONDS = 10
# Node and uvicorn disconnect after 5 idle seconds, and a call sent just then would have an unknown outcome.
KEEPALIVE_SECONDS = 4


class ResponseTooLargeError(httpx2.RequestError):
    """The SDK fails only the one request on a RequestError, and returns it as the cause."""


class HTTPStatusError(httpx2.RequestError):
    def __init__(self, response: httpx2.Response) -> None:
        self.status = response.status_code
        self.retry_after = parse_retry_after(response.headers)
        # The protocol says 404 for a session that the server no longer has, but many servers say 400.
        self.session_lost = MCP_SESSION_ID in response.request.headers and (
            self.status == 404 or (self.status == 400 and "session" in response.text.lower())
        )
        body = "" if "html" in response.headers.get("content-type", "") else response.text
        if "resource_metadata=" in response.headers.get("www-authenticate", ""):
            body += ' The server supports OAuth, which "auth: {type: oauth2}" enables'
        super().__init__(f"HTTP {self.status} {response.reason_phrase}. {body}".strip())


@asynccontextmanager
async def open_http_streams(server: MCPServer, secrets: SecretRedactor) -> AsyncIterator[Any]:
    """The SDK follows a redirect only within the origin, so the headers reach no other host."""
    async with (
        await run_in_thread(partial(_create_client, server, secrets)) as client,
        streamable_http_client(
            server.url or "", http_client=client, max_sse_event_size=MAX_RESPONSE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _create_client(server: MCPServer, secrets: SecretRedactor) -> httpx2.AsyncClient:
    async def register_access_token(request: httpx2.Request) -> None:
        secrets.add(request.headers.get("Authorization", "").removeprefix("Bearer "))

    headers = httpx2.Headers(server.headers)
    headers.update(server.build_auth_headers())
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=KEEPALIVE_SECONDS)
    return httpx2.AsyncClient(
        headers=headers,
        transport=httpx2.AsyncHTTPTransport(proxy=get_proxy_url(server.url or ""), limits=limits),
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS),
        auth=create_oauth(server) if server.uses_oauth else None,
        event_hooks={"request": [register_access_token], "response": [partial(_check_response, server)]},
    )


async def _check_response(server: MCPServer, response: httpx2.Response) -> None:
    if response.request.method != "POST":
        return
    # Here the bytes are counted after decompression.
    response.aiter_bytes = partial(_iter_limited_bytes, response)  # type: ignore[method-assign,assignment]
    if server.uses_oauth and Challenge.from_response(response, server.url or ""):
        return  # The SDK gets a new token, and resends the request.
    # An older server may refuse the version probe in any way; the SDK then tries the older handshake.
    if response.is_error and response.request.headers.get("mcp-method") != "server/discover":
        await response.aread()
        error = HTTPStatusError(response)
        is_protocol_error = error.status == 400 and '"jsonrpc"' in response.text
        if error.session_lost or not is_protocol_error:
            raise error


async def _iter_limited_bytes(response: httpx2.Response, chunk_size: int | None = None) -> AsyncIterator[bytes]:
    size = 0
    async with aclosing(httpx2.Response.aiter_bytes(response, chunk_size)) as chunks:
        async for chunk in chunks:
            size += len(chunk)
            if size > MAX_RESPONSE_BYTES:
                raise ResponseTooLargeError("the response is over the limit of 20 MB")
            yield chunk
