"""The HTTP client that models and connections share."""

import asyncio
import atexit
import math
import os
import socket
import time
from collections.abc import AsyncGenerator, Mapping
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache, partial
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]  # Absent from typeshed.
from weakref import WeakSet

import aiohttp

LOOPBACK_HOSTS = "localhost,127.0.0.1,::1"

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


async def get_session() -> aiohttp.ClientSession:
    """The running loop's session. It keeps no cookies and sets no timeout: each caller has a deadline of its own."""
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        sockets: WeakSet[socket.socket] = WeakSet()
        client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=partial(_create_socket, sockets)),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": "loopwright"},
        )
        finalizer = _close_with_loop(loop, client, sockets)
        _sessions[loop] = client, finalizer
        await anext(finalizer)
        await _close_abandoned_sessions()
    return _sessions[loop][0]


async def _close_abandoned_sessions() -> None:
    """Close the session of each loop that was closed without `shutdown_asyncgens`."""
    for loop in list(_sessions):
        if loop.is_closed() and (entry := _sessions.pop(loop, None)):
            await entry[1].aclose()


@atexit.register
def _close_abandoned_sessions_at_exit() -> None:
    if any(loop.is_closed() for loop in list(_sessions)):
        asyncio.run(_close_abandoned_sessions())


def _create_socket(sockets: WeakSet[socket.socket], address_info: aiohttp.AddrInfoType) -> socket.socket:
    sockets.add(created := socket.socket(*address_info[:3]))
    return created


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, client: aiohttp.ClientSession, sockets: WeakSet[socket.socket]
) -> AsyncGenerator[None, None]:
    # A loop has no shutdown hook, but it does finalize the async generators that were started on it.
    try:
        yield
    finally:
        _sessions.pop(loop, None)
        if loop.is_closed():  # Then aiohttp cannot close its transports.
            for open_socket in sockets:
                open_socket.close()
        await client.close()


def get_proxy_url(url: str) -> str | None:
    """The proxy that the environment names for `url`. Loopback addresses are always reached directly."""
    scheme = "https" if url[:6].lower() == "https:" else "http"
    proxy = _get_proxy_variable(f"{scheme}_proxy") or _get_proxy_variable("all_proxy")
    if not proxy or _is_exempt(urlsplit(url).netloc, _get_proxy_variable("no_proxy")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


@lru_cache(maxsize=256)
def _is_exempt(authority: str, no_proxy: str) -> bool:
    address = urlsplit(f"//{authority}")
    host = f"{address.hostname}:{address.port or ''}"
    return any(proxy_bypass_environment(host, {"no": hosts}) for hosts in (LOOPBACK_HOSTS, no_proxy))


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks us to wait, given as a number or as a date."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if (value := headers.get(name)) is None:
            continue
        try:
            seconds = float(value) / units_per_second
        except ValueError:
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - time.time() if date and date[0] <= 9999 else math.nan
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    return None
