"""Recognizes a failure that an API reports in the body of a 2xx response.

The difficulty is that data has the same fields: a build has `success`, and a job has `status`. A body is an error
envelope only if it holds no payload, which is any non-empty field that envelopes do not have.
"""

import re
from enum import Enum, auto
from typing import Any

from loopwright.tools.openapi.coercion import as_dict, as_list, as_text

# Names are compared in lower case, without "_" and "-".
_SUCCESS_FLAGS = ("success", "ok", "issuccess", "succeeded", "successful")
_ERROR_FIELDS = ("error", "errors", "usererrors", "errormessage", "errormessages", "errcode")
_STATUS_ALIASES = ("result", "stat")
_FAILURE_STATUSES = ("error", "fail", "failed", "failure")
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
_ENVELOPE_FIELD = re.compile(
    r"err.*|usererrors|warnings?|messages?|msg|reason|details?|description|hint|(http)?(status)?(code)?|timestamp"
    r"|(request|trace|correlation|clientmutation)id|(response)?meta(data)?|extensions|(api)?version|jsonrpc|typename"
    r"|doc(s|umentation)?url"
)
_GRAPHQL_DOCUMENT = re.compile(r'(?:\s|#.*+)*+(?:(?:query|mutation|fragment)\b|\{\s*+[^\s"])')
_FIRST_MUTATION = re.compile(r"\bmutation\b[^{]{0,2000}+\{\s*(\w+)")
_PROGRESS_FIELD = re.compile(r"id|uuid|data|results?|items|.*(created|updated|inserted|deleted|processed|sent|succe).*")


class Failure(Enum):
    REJECTED = auto()
    PARTIAL = auto()
    """A write failed, but some of it may have taken effect."""


def _find_graphql_query(arguments: dict[str, Any]) -> str:
    """Return the GraphQL document among a call's arguments, or an empty string."""
    query = arguments.get("query") or as_dict(arguments.get("body")).get("query")
    return query if isinstance(query, str) and _GRAPHQL_DOCUMENT.match(query) else ""


def detect_failure(body: Any, arguments: dict[str, Any], *, is_read: bool) -> Failure | None:
    if not isinstance(body, dict):
        return None
    query = _find_graphql_query(arguments)
    is_read = is_read or bool(query and "mutation" not in query)
    if "data" in body and body.keys() <= {"data", "errors", "extensions"}:
        return _detect_data_failure(body["data"], body.get("errors"), is_read, query)
    fields = {re.sub("[_-]", "", name).lower(): value for name, value in body.items()}
    if "jsonrpc" in fields:
        return Failure.REJECTED if fields.get("error") else None

    flags = [fields.pop(name) for name in _SUCCESS_FLAGS if name in fields]
    if any(arguments.get(name) is False for name in _SUCCESS_FLAGS):  # The response echoes what the call recorded.
        return None
    flags = [flag.lower() if isinstance(flag, str) else flag for flag in flags]
    for name in _STATUS_ALIASES:
        if "status" not in fields and as_text(fields.get(name)).lower() in _FAILURE_STATUSES:
            fields["status"] = fields.pop(name)
    status = as_text(fields.get("status")).lower()
    if True in flags or "true" in flags or (not flags and status in ("ok", "success")):
        return None
    has_error = any(fields.get(name) for name in _ERROR_FIELDS)
    is_flagged = False in flags or "false" in flags
    payload = [name for name in fields if fields[name] not in _EMPTY_VALUES and not _ENVELOPE_FIELD.fullmatch(name)]
    if is_read:
        if payload or (status.isalpha() and status not in _FAILURE_STATUSES):
            # It describes something, unless it is an error of Slack's, which has fields such as `needed`.
            is_failure = body.get("ok") is False and has_error and not {"id", "name"} & fields.keys()
        else:  # A job's status may be "failed", and a read may list errors.
            is_only_error = not status and (fields.get("error") or fields.get("errcode") or (query and has_error))
            is_failure = bool(is_flagged or is_only_error or status in ("error", "fail"))
        return Failure.REJECTED if is_failure else None

    has_http_error = any(re.fullmatch(r"[45]\d\d", str(fields.get(name))) for name in ("code", "status", "statuscode"))
    if has_http_error and payload == ["path"]:  # Spring's envelope repeats the request's path.
        payload = []
    has_error |= has_http_error or (type(fields.get("errorcode")) is int and fields["errorcode"] not in (0, 200))
    has_reason = has_error or any(fields.get(name) for name in ("message", "msg", "reason", "errorcode"))
    # A write may return a record, such as a job, whose own status is "failed".
    is_record = "id" in payload or (payload not in ([], ["data"]) and not has_reason)
    has_failure_status = status in _FAILURE_STATUSES and not is_record
    if not (is_flagged or has_failure_status or (has_error and not payload)):
        return None
    if not payload or status == "fail":  # JSend's `fail` has the validation errors as its data.
        return Failure.REJECTED
    return Failure.REJECTED if has_reason and not any(map(_PROGRESS_FIELD.fullmatch, payload)) else Failure.PARTIAL


def _detect_data_failure(data: Any, errors: Any, is_read: bool, query: str) -> Failure | None:
    """Classify GraphQL's `{data, errors}`, which other APIs use too. Each field of `data` is one query or mutation."""
    results = list(data.values()) if isinstance(data, dict) else as_list(data)
    if is_read:  # Partial data is returned with its errors.
        return Failure.REJECTED if errors and all(result is None for result in results) else None
    # A mutation may report its own errors in its result, as with Shopify's `userErrors`.
    failures = [detect_failure(result, {}, is_read=False) if query else None for result in results]
    if errors:
        failures = [Failure.REJECTED if result is None else own for result, own in zip(results, failures, strict=True)]
    if not any(failures) and (not errors or (data and isinstance(data, dict))):
        return None
    # An error below the top level comes from reading the result of a mutation that has already run. Mutations run in
    # order, so an error in a later one that nulls all of `data` hides the results of those before it.
    paths = [path for error in as_list(errors) if (path := as_list(as_dict(error).get("path")))]
    first = _FIRST_MUTATION.search(query)
    has_run = any(len(path) > 1 or (data is None and first and path[0] != first[1]) for path in paths)
    return Failure.PARTIAL if has_run or set(failures) - {Failure.REJECTED} else Failure.REJECTED
