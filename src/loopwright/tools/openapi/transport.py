"""The HTTP transport: sends a request without retries, and applies the redirect policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, unquote_plus, urlsplit

import aiohttp
from aiohttp.http_exceptions import ContentEncodingError
from yarl import URL

from loopwright.core.errors import ToolError
from loopwright.utils import http
from loopwright.utils.documents import MB
from loopwright.utils.secrets import SecretRedactor

SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"}
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
MAX_RESPONSE_BYTES = 20 * MB
MAX_REDIRECTS = 5
MAX_URL_DECODE_PASSES = 10
# Link and Content-Security-Policy headers can exceed aiohttp's default of 8 KB.
MAX_HEADER_BYTES = 64 * 1024

_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.ConnectionTimeoutError)


@dataclass(slots=True)
class Request:
    method: str
    url: str
    """Already percent-encoded."""
    headers: dict[str, str] = field(default_factory=dict)
    cookies: list[str] = field(default_factory=list)
    body: bytes | None = None
    secret_query: list[str] = field(default_factory=list)
    """`name=value` pairs that, like the headers and cookies, are dropped on a cross-origin redirect."""
    secrets: SecretRedactor = field(default_factory=SecretRedactor)
    """A cross-origin redirect whose URL contains one of these is refused."""
    allowed_origins: tuple[str, ...] = ()
    """If not empty, a redirect to any other origin is returned instead of followed."""


@dataclass(frozen=True, slots=True)
class Response:
    method: str
    status: int
    reason: str
    headers: Mapping[str, str]
    links: dict[str, str]
    content_type: str
    charset: str | None
    body: bytes
    redirects: tuple[str, ...] = ()
    """The redirect targets that were followed, ending with the final URL."""


def is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and bool(URL(text).host)
    except ValueError:
        return False


def encode_url(url: str) -> str:
    """Percent-encode a URL from the settings or the description."""
    return str(URL(url))


def is_same_origin(url: str | URL, other: str | URL) -> bool:
    first, second = URL(url), URL(other)
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


async def send_request(request: Request, max_bytes: int = MAX_RESPONSE_BYTES) -> Response:
    """Follow redirects for safe methods only: following the redirect of a write could repeat the write."""
    url = URL(request.url, encoded=True)
    headers = dict(request.headers)
    if request.cookies:
        headers["Cookie"] = "; ".join(request.cookies)
    method, body, secret_query = request.method, request.body, request.secret_query
    redirects: tuple[str, ...] = ()
    for _ in range(MAX_REDIRECTS + 1):
        response = await _send_once(method, _append_query(url, secret_query), headers, body, max_bytes)
        location = response.headers.get("Location")
        if method not in SAFE_METHODS or response.status not in REDIRECT_STATUSES or not location:
            return replace(response, redirects=redirects)
        target = _resolve_redirect(url, location, request.secret_query)
        if request.allowed_origins and not any(is_same_origin(target, origin) for origin in request.allowed_origins):
            return response
        if response.status == 303 and method != "HEAD":
            method, body = "GET", None
        if not is_same_origin(url, target):
            if _contains_credential(str(target), request.secrets):
                raise ToolError(
                    "The API redirected to another host, perhaps to log in. "
                    "That address holds a credential, so it was not followed."
                )
            headers, body, secret_query = {"Accept": "*/*"}, None, []
        url, redirects = target, (*redirects, str(target))
    raise ToolError(f"The API redirected more than {MAX_REDIRECTS} times.")


def _append_query(url: URL, pairs: list[str]) -> URL:
    return URL(f"{url}{'&' if url.raw_query_string else '?'}{'&'.join(pairs)}", encoded=True) if any(pairs) else url


def _resolve_redirect(url: URL, location: str, secret_query: list[str]) -> URL:
    try:
        # Re-encoding would break the signature of a signed download link.
        target = url.join(URL(location, encoded=location.isascii() and " " not in location)).with_fragment(None)
        if not is_url(str(target)):
            raise ValueError(location)
    except ValueError:
        raise ToolError("The API redirected to something other than an http(s) address.") from None
    # Servers often copy the whole query into the Location header, including the API key.
    base, _, query = str(target.with_user(None)).partition("?")
    secrets = {unquote_plus(pair) for pair in secret_query}
    pairs = [pair for pair in query.split("&") if unquote_plus(pair) not in secrets]
    return _append_query(URL(base, encoded=True), pairs)


def _contains_credential(url: str, secrets: SecretRedactor) -> bool:
    """Check every decoding of `url`: a login redirect nests the original URL, encoded again at each hop."""
    for _ in range(MAX_URL_DECODE_PASSES):
        if secrets.redact(url) != url:
            return True
        if (decoded := unquote(url)) == url:
            return False
        url = decoded
    return True


async def _send_once(method: str, url: URL, headers: dict[str, str], body: bytes | None, max_bytes: int) -> Response:
    client = await http.get_session()
    try:
        async with client.request(
            method,
            url,
            headers=headers,
            data=body,
            skip_auto_headers=("Content-Type",),
            allow_redirects=False,
            proxy=http.get_proxy_url(str(url)),
            middlewares=(_prevent_resend,),
            max_field_size=MAX_HEADER_BYTES,
        ) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > max_bytes:
                    raise ToolError(
                        f"HTTP {response.status}, but the response is larger than the limit of {max_bytes // MB} MB.",
                        may_have_run=method not in SAFE_METHODS,
                    )
    except (aiohttp.ClientError, OSError) as error:
        raise _build_transport_error(error, url) from None
    reason, links, content_type = response.reason or "", _parse_paging_links(response), response.content_type
    return Response(
        method, response.status, reason, response.headers, links, content_type, response.charset, bytes(content)
    )


async def _prevent_resend(request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Convert a connection error before aiohttp sees it, since aiohttp would silently resend a PUT or DELETE."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectionError as error:
        raise _build_transport_error(error, request.url) from None


def _build_transport_error(error: Exception, url: URL) -> ToolError:
    # aiohttp's messages can contain the full URL or a proxy's password.
    host = url.host_port_subcomponent
    if isinstance(error, aiohttp.ClientSSLError):
        return ToolError(f"No secure connection to {host}: {error.os_error}.")
    if isinstance(error, aiohttp.InvalidURL):
        return ToolError(f"The address of {host}, or of its proxy, is not valid.")
    if _is_decoding_error(error):
        return ToolError(f"{host} answered, but its Content-Encoding is wrong or not supported.", may_have_run=True)
    cause = getattr(error, "strerror", None) or type(error).__name__
    if isinstance(error, _CONNECT_ERRORS):
        return ToolError(f"Could not connect to {host}: {cause}.", passing=True)
    return ToolError(
        f"The connection to {host} broke after the request was sent: {cause}.", passing=True, may_have_run=True
    )


def _is_decoding_error(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ContentEncodingError) or _is_decoding_error(error.__cause__))


def _parse_paging_links(response: aiohttp.ClientResponse) -> dict[str, str]:
    try:
        return {
            relation: str(link["url"])
            for link in response.links.values()
            for key, value in link.items()
            for relation in str(value).lower().split()
            if key.lower() == "rel" and relation in ("next", "prev", "previous", "first", "last")
        }
    except ValueError:
        return {}
