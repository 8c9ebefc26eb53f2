"""Access control for every HTTP and WebSocket route, applied before the project's own authentication.

The server's authentication skips its meta routes, `/ui`, custom routes and requests that claim to come from Studio.
"""

import hmac
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

INSPECTOR_PATH = "/inspector"
_BEARER_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


class AccessControlMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, cors: Mapping[str, Any]) -> None:
        self._app = app
        self._token = token
        self._cors = CORSMiddleware(app, **cors)
        detail = "Send the server's token as `Authorization: Bearer TOKEN`."
        # Without CORS headers, Studio could not distinguish a missing token from an unreachable server.
        self._unauthorized = CORSMiddleware(JSONResponse({"detail": detail}, 401, _BEARER_CHALLENGE), **cors)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The server calls itself in process, for MCP and A2A, with a `root_path` that no external request can set.
        is_external = scope["type"] != "lifespan" and scope.get("root_path") != "/noauth"
        response = self._intercept_request(HTTPConnection(scope)) if is_external else None
        if response and scope["type"] == "websocket":
            response = WebSocketClose()
        await (response or self._app)(scope, receive, send)

    def _intercept_request(self, request: HTTPConnection) -> ASGIApp | None:
        """Return the response to a denied or preflight request, or None if the request may proceed."""
        headers = request.headers
        # DNS rebinding: without a token, a web page could call the server through its own host name.
        if not self._token and not is_loopback(request.url.hostname):
            return _build_forbidden("Without LOOPWRIGHT_TOKEN, the Host header must be 127.0.0.1 or localhost.")
        if request.scope["path"].startswith(f"{INSPECTOR_PATH}/"):
            return None  # The Inspector checks its own token.
        origin = headers.get("Origin")
        if origin and request.scope.get("method") == "OPTIONS" and "Access-Control-Request-Method" in headers:
            return self._cors.preflight_response(headers)  # Browsers send no credentials with a preflight request.
        if self._token:
            scheme, _, bearer = headers.get("Authorization", "").partition(" ")
            candidates = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")
            if not any(hmac.compare_digest(candidate.encode(), self._token.encode()) for candidate in candidates):
                return self._unauthorized
        elif origin and origin.partition("://")[2] != headers.get("Host") and not self._cors.is_allowed_origin(origin):
            # CORS alone would hide the response from the page, but still start the run.
            return _build_forbidden(f"Origin {origin!r} is not in `http.cors.allow_origins` of langgraph.json.")
        return None


def _build_forbidden(detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, 403)
