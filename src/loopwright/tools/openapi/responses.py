"""Converts an HTTP response into a tool result or a `ToolError`."""

import math
import re
import time
from contextlib import suppress
from typing import Any

from w3lib.encoding import html_to_unicode

from loopwright.core.errors import ToolError
from loopwright.tools.openapi.coercion import as_dict, as_text, to_text
from loopwright.tools.openapi.failures import Failure, detect_failure
from loopwright.tools.openapi.transport import REDIRECT_STATUSES, Response
from loopwright.utils import http
from loopwright.utils.attachments import create_media_block
from loopwright.utils.json_values import from_json
from loopwright.utils.secrets import SecretRedactor, is_secret_name

MAX_ERROR_CHARS = 2000
SECONDARY_RATE_LIMIT_SECONDS = 60  # What GitHub asks for when it sends no header.

_HTML_TAG = re.compile(r"<[^<>]*>")
_BINARY = object()

_NEXT_PAGE = re.compile(r"next.?(page|cursor|token|link|offset|range)|continuation|cursor", re.IGNORECASE)
_PAGING = re.compile(rf"{_NEXT_PAGE.pattern}|total|has.?more|page.?count|^x-pagination|^content-range$", re.IGNORECASE)
_PAGE_COUNT = re.compile(r"(total.?pages|page.?count)$", re.IGNORECASE)
_ITEM_COUNT = re.compile(r"(x-)?(wp-|pagination-)?total.?(count|items|records|results)?|content-range", re.IGNORECASE)
_HAS_MORE = re.compile(r"has.?more", re.IGNORECASE)
_POLLING_HEADERS = ("operation-location", "azure-asyncoperation")
_TRANSPORT_HEADERS = ("connection", "keep-alive", "transfer-encoding", "date", "server", "vary")
_IDENTIFIER = re.compile(r"(id|key|name|slug|number)$", re.IGNORECASE)


def read_body(response: Response, arguments: dict[str, Any], secrets: SecretRedactor, *, is_read: bool) -> Any:
    """Return the decoded body. Raise ToolError if the status or the body reports a failure."""
    body = _decode_body(response)
    if response.status >= 300 and response.status not in (303, 304):
        raise build_response_error(response, secrets)
    if failure := detect_failure(body, arguments, is_read=is_read):
        # 201 and 202 say that something was created or queued, whatever the body says.
        raise build_response_error(
            response, secrets, is_partial=failure is Failure.PARTIAL or response.status in (201, 202)
        )
    return body


def build_observation(response: Response, arguments: dict[str, Any], secrets: SecretRedactor, *, is_read: bool) -> Any:
    """Return the decoded body, wrapped in an envelope only if the status or the headers add information."""
    body = read_body(response, arguments, secrets, is_read=is_read)
    headers = {str(name): value for name, value in response.headers.items() if value and "cookie" not in name.lower()}
    paging = _get_paging_headers(response, headers, body)
    sections = {"links": response.links, "paging": paging, "headers": _get_informative_headers(response, headers)}
    metadata = {name: section for name, section in sections.items() if section}
    is_data = response.status in (200, 201) and response.body and body is not _BINARY
    if is_data and not metadata and not _has_unreported_location(response, body):
        return body

    observation: dict[str, Any] = {"status": response.status}
    if location := response.headers.get("Location"):
        observation["location"] = location
    observation |= metadata
    if body is _BINARY:
        observation |= {"content_type": response.content_type, "bytes": len(response.body)}
        if block := create_media_block(response.body):
            return [observation, block]
    elif response.body:
        observation["body"] = body
    return observation


def build_response_error(response: Response, secrets: SecretRedactor, *, is_partial: bool = False) -> ToolError:
    status, body = response.status, _decode_body(response)
    text = f"{len(response.body)} bytes of {response.content_type}" if body is _BINARY else to_text(body)
    if status in REDIRECT_STATUSES and (location := response.headers.get("Location")):
        text = f"it redirects to {location}, and a write is never sent a second time."
    # Redact before truncating or reformatting, which could leave part of a credential unmatched.
    text = secrets.redact(text)[: 50 * MAX_ERROR_CHARS]
    if response.content_type == "text/html":
        text = _HTML_TAG.sub(" ", text.partition("<body")[2].partition(">")[2] or text)
    text = " ".join(text.split())
    text = text if len(text) <= MAX_ERROR_CHARS else text[:MAX_ERROR_CHARS] + "..."
    heading = f"HTTP {status} {response.reason}".strip()
    if status < 300:
        outcome = "reported errors, and may have applied part of the call" if is_partial else "refused the call"
        heading = f"The API {outcome} (HTTP {status})"

    retry_after = http.parse_retry_after(response.headers)
    # GitHub reports its rate limits with 403 as well as 429, and with 200 for GraphQL.
    is_exhausted = response.headers.get("X-RateLimit-Remaining") == "0"
    is_secondary = status in (403, 429) and "secondary rate limit" in text.lower()
    may_be_limit = status == 403 or (status == 200 and not is_partial and "rate limit" in text.lower())
    is_rate_limited = status == 429 or (may_be_limit and (retry_after is not None or is_exhausted or is_secondary))
    if is_rate_limited and retry_after is None:
        retry_after = _parse_rate_limit_reset(response) if is_exhausted or not is_secondary else None
        retry_after = SECONDARY_RATE_LIMIT_SECONDS if is_secondary and retry_after is None else retry_after
    if retry_after:  # Before the body, so that truncation keeps it.
        heading += f" ({'rate limited: ' if is_rate_limited else ''}retry in {math.ceil(retry_after)} seconds)"
    return ToolError(
        f"{heading}: {text}" if text else heading,
        passing=is_rate_limited or status == 408 or status >= 500,
        may_have_run=is_partial or status >= 500 or status in (301, 302),
        retry_after=retry_after,
    )


def _parse_rate_limit_reset(response: Response) -> float | None:
    """Return the seconds until the limit resets. APIs send a delay, or a Unix time in seconds or milliseconds."""
    for name in ("X-RateLimit-Reset", "X-Rate-Limit-Reset", "RateLimit-Reset"):
        if re.fullmatch(r"[0-9]{1,13}(\.[0-9]+)?", value := response.headers.get(name, "")):
            seconds = float(value) / 1000 if float(value) > 1e12 else float(value)
            return max(seconds - time.time(), 0) if seconds > 1e9 else seconds
    return None


def _decode_body(response: Response) -> Any:
    content_type = response.content_type
    is_json = "json" in content_type or "Content-Type" not in response.headers
    is_text = content_type.startswith("text/") or content_type.endswith(("json", "xml"))
    # Without a charset, w3lib reads a declaration in the body, and JSON may merely quote one.
    charset = response.charset or ("" if is_text and not is_json else "utf-8")
    _, text = html_to_unicode(f"{content_type}; charset={charset}", response.body)
    if "\0" in text or content_type == "application/pdf" or (not is_text and "\ufffd" in text):
        return _BINARY
    with suppress(ValueError):
        return from_json(text) if is_json else text
    return text


def _get_paging_headers(response: Response, headers: dict[str, str], body: Any) -> dict[str, str]:
    """Return the paging headers, or nothing if `body` is complete or already contains the total."""
    headers = {name: value for name, value in headers.items() if _PAGING.search(name)}
    signals = {_indicates_more_pages(name, value, body) for name, value in headers.items()} - {None}
    is_ambiguous = not signals and any(name.lower().startswith("x-pagination") for name in headers)
    return headers if response.links or response.status == 206 or any(signals) or is_ambiguous else {}


def _get_informative_headers(response: Response, headers: dict[str, str]) -> dict[str, str]:
    """Return the polling headers of an asynchronous job, or the resource's headers for HEAD and OPTIONS."""
    if response.method in ("HEAD", "OPTIONS") and not response.body:
        return {
            name: headers[name] for name in headers if not (name.lower() in _TRANSPORT_HEADERS or is_secret_name(name))
        }
    included = (*_POLLING_HEADERS, "retry-after") if response.status == 202 else _POLLING_HEADERS
    return {name: value for name, value in headers.items() if name.lower() in included}


def _has_unreported_location(response: Response, body: Any) -> bool:
    """Whether a 201 has a Location, and `body` contains neither that URL nor the id at its end."""
    location = response.headers.get("Location")
    if response.status != 201 or not location:
        return False
    if re.search(rf"{re.escape(location)}(?![\w/-])", str(body)):
        return False
    fields = as_dict(as_dict(body).get("data")) | as_dict(body)
    last_segment = location.rstrip("/").rpartition("/")[2]
    return not any(_IDENTIFIER.search(name) and as_text(value) == last_segment for name, value in fields.items())


def _indicates_more_pages(name: str, value: str, body: Any) -> bool | None:
    """Return None if the header is inconclusive."""
    if _NEXT_PAGE.search(name):
        return True
    if _HAS_MORE.search(name):
        return value.lower() in ("true", "1")
    if _PAGE_COUNT.search(name):
        return value not in ("0", "1")
    total = value.rpartition("/")[2]
    # Some servers send a byte range with the whole file.
    if not (_ITEM_COUNT.fullmatch(name) and total.isdigit()) or value.startswith("bytes"):
        return None
    counts = (len(part) if isinstance(part, list) else part for part in (body, *as_dict(body).values()))
    return total not in map(as_text, counts)
