"""Converts a Python tool's exceptions to ToolErrors that say whether to retry, and whether a write may have run."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Iterator
from typing import Any
from urllib.error import URLError

from pydantic import ValidationError

from loopwright.core.errors import ToolError
from loopwright.tools.pydantic_types import describe_validation_error
from loopwright.utils.json_values import to_text

MAX_ERROR_CHARS = 2000

logger = logging.getLogger("loopwright.tools")

# Exception classes by package and name, so that no client library has to be installed or imported.
_CONNECT_ERRORS = {
    "builtins": {"ConnectionRefusedError"},
    "socket": {"gaierror"},
    "urllib3": {"ConnectTimeoutError"},  # The base class of its other connect errors.
    "requests": {"ConnectTimeout", "ProxyError"},
    "httpx": {"ConnectError", "ConnectTimeout", "PoolTimeout"},
    "aiohttp": {"ClientConnectorError", "ConnectionTimeoutError"},
}
_INTERRUPTED_ERRORS = {
    "builtins": {"TimeoutError", "ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError"},
    "asyncio": {"IncompleteReadError"},
    "http": {"IncompleteRead", "BadStatusLine"},
    "ssl": {"SSLEOFError"},
    "smtplib": {"SMTPServerDisconnected"},
    "subprocess": {"TimeoutExpired"},
    "urllib3": {"ReadTimeoutError", "ProtocolError"},
    "requests": {"Timeout", "ConnectionError", "ChunkedEncodingError"},
    "httpx": {"TimeoutException", "NetworkError", "RemoteProtocolError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
}
_TLS_REFUSALS = {"ssl": {"SSLCertVerificationError"}}
_STATUS_ERRORS = {
    "urllib": {"HTTPError"},
    "xmlrpc": {"ProtocolError"},
    "requests": {"HTTPError"},
    "httpx": {"HTTPStatusError"},
    "aiohttp": {"ClientResponseError"},
}
_TRANSPORT_PACKAGES = {*_CONNECT_ERRORS, *_INTERRUPTED_ERRORS, "urllib", "httpcore", "anyio", "contextlib"}


async def convert_errors(awaitable: Awaitable[Any]) -> Any:
    """Convert what `awaitable` raises to a ToolError, except for interrupts, cancellation and Ctrl-C."""
    try:
        return await awaitable
    except BaseException as error:
        if _is_control_flow(error):
            raise
        is_transient, may_have_run = _classify_exception(error)
        if isinstance(error, ToolError):
            error.may_have_run |= may_have_run
            raise
        logger.debug("A tool raised an exception", exc_info=True)
        raise ToolError(_describe_exception(error), passing=is_transient, may_have_run=may_have_run) from error


def create_arguments_error(error: ValidationError) -> ToolError:
    return ToolError(f"Invalid arguments. {describe_validation_error(error, 'arguments')}")


def _classify_exception(error: BaseException) -> tuple[bool, bool]:
    """Whether `error` is transient, and whether a request may have been processed."""
    is_transient = may_have_run = False
    for failure in _split_failures(error):
        if any(map(_is_connect_error, failure)):
            is_transient = True
        elif not any(_is_instance(part, _TLS_REFUSALS) for part in failure):
            statuses = [_get_http_status(part) for part in failure if _is_instance(part, _STATUS_ERRORS)]
            may_have_run |= max(statuses, default=0) >= 500
            may_have_run |= any(_is_instance(part, _INTERRUPTED_ERRORS) for part in failure)
            is_transient |= may_have_run or 408 in statuses or 429 in statuses
            is_transient |= any(isinstance(part, ConnectionError) for part in failure)
    return is_transient, may_have_run


def _split_failures(error: BaseException) -> Iterator[list[BaseException]]:
    """Group the chain of `error` by request: a refused second attempt must not hide a first one that timed out."""
    roots, seen = [error], {id(error)}
    for root in roots:
        failure = [root]
        for part in failure:
            wrapped = [item for item in (part.__cause__, *part.args) if isinstance(item, BaseException)]
            separate = list(part.exceptions) if isinstance(part, BaseExceptionGroup) else []
            if context := part.__context__:
                (wrapped if _was_caught_by_transport(context) else separate).append(context)
            for linked, target in ((wrapped, failure), (separate, roots)):
                target += [item for item in linked if id(item) not in seen]
                seen.update(map(id, linked))
        yield failure


def _was_caught_by_transport(error: BaseException) -> bool:
    module = error.__traceback__.tb_frame.f_globals.get("__name__", "") if error.__traceback__ else ""
    return _get_package(module) in _TRANSPORT_PACKAGES


def _is_connect_error(error: BaseException) -> bool:
    # urllib wraps what fails before the request is complete. A read timeout comes out as a bare TimeoutError.
    is_urllib_timeout = isinstance(error, URLError) and isinstance(error.reason, TimeoutError)
    return is_urllib_timeout or _is_instance(error, _CONNECT_ERRORS)


def _is_instance(error: BaseException, classes: dict[str, set[str]]) -> bool:
    return any(cls.__name__ in classes.get(_get_package(cls.__module__), ()) for cls in type(error).__mro__)


def _get_package(module: str) -> str:
    return module.partition(".")[0].removesuffix("2")  # httpx2 and httpcore2 have their predecessors' classes.


def _get_http_status(error: Any) -> int:
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    status = status or getattr(error, "errcode", None)
    return status if isinstance(status, int) else 0


def _is_control_flow(error: BaseException) -> bool:
    from langgraph.errors import GraphBubbleUp

    if isinstance(error, asyncio.CancelledError):  # A tool also gets one by awaiting a cancelled task of its own.
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    if isinstance(error, KeyboardInterrupt):  # Only the main thread gets a real one.
        return threading.current_thread() is threading.main_thread()
    return isinstance(error, GraphBubbleUp | GeneratorExit)


def _describe_exception(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    try:
        text = to_text(str(error)).strip()
    except Exception:
        text = ""
    if len(text) > MAX_ERROR_CHARS:
        # Cut between words: half of a credential would escape redaction.
        text = " ".join([*text[:MAX_ERROR_CHARS].split()[:-1], "…"])
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
