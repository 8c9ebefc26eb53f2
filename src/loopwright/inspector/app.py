"""The Inspector's ASGI application and its access control."""

import hmac
from collections.abc import Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from loopwright.core.errors import ConfigError
from loopwright.inspector import approval_routes, continuation_routes, run_routes
from loopwright.inspector.editor import routes as editor_routes
from loopwright.inspector.project import Project
from loopwright.inspector.rendering import get_mount_path, render_template

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
KEY_HEADER = "X-Inspector-Key"
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(root: Path, *, token: str, files: Sequence[Path] = (), in_server: bool = False) -> Starlette:
    """Create the Inspector for the project at `root` and any extra agent `files`. Sign in at `/?token=...`.

    Set `in_server` when it is mounted in the LangGraph server. That server then validates the Host header, and the
    Inspector can resume its threads.
    """
    if not token:
        raise ConfigError("Cannot create the Inspector: `token` is empty.")
    static_files = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    routes = [
        *run_routes.ROUTES,
        *approval_routes.ROUTES,
        *continuation_routes.ROUTES,
        *editor_routes.ROUTES,
        static_files,
    ]
    app = Starlette(routes=routes, middleware=[Middleware(AccessMiddleware, token=token, check_host=not in_server)])
    app.state.project = Project(root, files)
    app.state.in_server = in_server
    return app


class AccessMiddleware(BaseHTTPMiddleware):
    """Authenticates every request.

    The sign-in token is exchanged for two secrets. The cookie grants read access. Browsers send a cookie to every port
    of a host, so a write also needs the key, which the page keeps in local storage, where no other port can read it.
    """

    def __init__(self, app: ASGIApp, token: str, check_host: bool) -> None:
        super().__init__(app)
        self._token = token
        self._check_host = check_host
        # Derived, so that neither reveals the token, which may also authenticate to the server.
        self._cookie = hmac.digest(token.encode(), b"cookie", "sha256").hex()
        self._key = hmac.digest(token.encode(), b"key", "sha256").hex()

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        if self._check_host and request.url.hostname not in LOOPBACK_HOSTS:
            response: Response = PlainTextResponse("The Inspector accepts only a loopback Host header.", 403)
        elif request.method == "GET" and _matches_secret(request.query_params.get("token"), self._token):
            response = await run_in_threadpool(self._sign_in, request)
        else:
            response = self._check_access(request) or await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        return response

    def _sign_in(self, request: Request) -> Response:
        response = render_template(request, "sign_in.html", key=self._key)
        response.set_cookie(
            _get_cookie_name(request),
            self._cookie,
            path=get_mount_path(request) or "/",
            httponly=True,
            samesite="strict",
            secure=request.url.scheme == "https",
        )
        return response

    def _check_access(self, request: Request) -> Response | None:
        if not _matches_secret(request.cookies.get(_get_cookie_name(request)), self._cookie):
            return PlainTextResponse("Not signed in. Open the URL with the token that the Inspector printed.", 401)
        if _is_cross_origin(request):
            return PlainTextResponse("The Inspector refuses cross-origin requests. Enter its URL directly.", 403)
        if request.method not in ("GET", "HEAD") and not _matches_secret(request.headers.get(KEY_HEADER), self._key):
            return PlainTextResponse(f"Invalid {KEY_HEADER}. Open the Inspector's printed URL in this browser.", 403)
        return None


def _matches_secret(candidate: str | None, secret: str) -> bool:
    return candidate is not None and hmac.compare_digest(candidate.encode(), secret.encode())


def _get_cookie_name(request: Request) -> str:
    """Include the port, or two Inspectors on one host would overwrite each other's cookie."""
    return f"loopwright_inspector_{request.url.port or ''}"


def _is_cross_origin(request: Request) -> bool:
    # Another loopback port is "same-site", so a SameSite cookie does not block it.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("Host")
