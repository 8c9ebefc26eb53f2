"""Classifies a failed model call, and suggests a fix for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.exceptions import ContextOverflowError

from loopwright.utils.http import parse_retry_after
from loopwright.utils.json_values import fix_surrogates
from loopwright.utils.secrets import SecretRedactor

ErrorKind = Literal[
    "transient",  # Back off and retry.
    "context_overflow",  # Trim the input and retry.
    "output_limit",  # Lower the output token limit and retry.
    "stale_thinking",  # Drop Claude's thinking blocks and retry.
    "invalid_tool_call",  # Report it to the model.
    "unreadable_attachment",  # Report it, unless a fallback reads it.
    "permanent",  # Report it to the user.
]

INVALID_TOOL_CALL = re.compile(
    r"tool_use_failed|output_parse_failed|tool call validation failed|failed to call a function", re.I
)
CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|maximum context|(prompt|input) (is )?too long|request too large"
    r"|reduce the length of the messages|exceeds the maximum number of tokens"
    r"|maximum prompt length|exceeded model token limit|`inputs` (tokens \+|must have less than)"  # xAI, Moonshot, TGI
    r"|prompt exceeds max length|range of input length|maximum allowed input length|prompt token count of \d+ exceeds"
    r"|input tokens exceed the configured limit|input length( \d+)? exceeds",
    re.I,
)
TOKEN_LIMIT = re.compile(
    r"(?:\bLimit|(?:context|prompt) length is|context size \(|tokens >|tokens allowed \(|token limit:|must be <="
    r"|must have less than|should be \[1,|(?:the|configured) limit of) ?(\d{3,9})"
)
REQUESTED_TOKENS = re.compile(r"requested:? (?:about )?(\d{1,9})", re.I)
OUTPUT_LIMIT = re.compile(
    r"max_(?:completion_|output_)?tokens.{0,80}?(?:less than or equal to|at most|\d >) `?(\d{1,9})"
    r"|max_tokens.{0,40}?\[1, ?(\d{1,9})\]"  # DeepSeek, Qwen, Z.ai
    r"|maximum tokens you requested exceeds the model limit of (\d{1,9})"  # Bedrock
)
EXCLUSIVE_OUTPUT_LIMIT = re.compile(r"maxOutputTokens value.{0,80}? to (\d{1,9})")  # Gemini
NETWORK_ERROR_CLASS = re.compile(r"Timeout|Connect|TransportError|JSONDecodeError")
# These concern the request or the account even when a proxy sends them as an HTML page.
CLIENT_ERROR_STATUSES = {401, 402, 404, 405, 407, 413}
STALE_THINKING = re.compile(r"Invalid .?signature.? in .?thinking|bound to a different conversation")
OUT_OF_CREDIT = re.compile(r"insufficient_quota|exceeded_current_quota|credit balance is too low")
MAX_DETAIL_CHARS = 400


@dataclass(eq=False)
class ModelCallError(Exception):
    kind: ErrorKind
    detail: str
    status: int | None = None
    code: str = ""
    billed: bool = False
    """The model may have started generating."""
    retry_after: float | None = None
    token_limit: int | None = None
    requested_tokens: int | None = None
    """The provider's count for the request, including its output token limit."""

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.detail}" if self.status else self.detail

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or OUT_OF_CREDIT.search(f"{self.code} {self.detail}") is not None

    def redact_secrets(self, secrets: SecretRedactor) -> None:
        # Redact before truncating, or part of a key could remain.
        self.detail = fix_surrogates(secrets.redact(self.detail)[:MAX_DETAIL_CHARS])
        self.code = secrets.redact(self.code)
        self.args = ()

    def suggest_fix(self, key_setting: str) -> str:
        """Return advice that names the setting to change. `key_setting` is where the API key came from."""
        if self.kind == "context_overflow":
            return (
                "shorten the input or the instructions, offer fewer tools, or set model to one that allows more tokens"
            )
        if self.kind == "unreadable_attachment":
            return "set model to one that reads this type of file, or remove the attachment"
        if self.status == 429 and self.kind == "transient":
            delay = f" {self.retry_after:.0f} s" if self.retry_after else ""
            return f"wait{delay}, raise the account's rate limit, or set fallback_models"
        if self.kind == "transient":
            return "try again later, check base_url, or set fallback_models"
        if self.is_out_of_credit:
            return "add credit to the account, or lower max_output_tokens"
        if self.status == 401:
            return f"set {key_setting} to a valid key"
        if self.status == 403:
            return f"check that the key in {key_setting} may use this model for this input"
        if self.code in ("model_not_found", "model_decommissioned"):
            return "set model to one that the provider serves"
        if "reasoning_effort" in self.detail:
            return "change reasoning_effort in model_settings, or set model to one that supports it with tools"
        return "check model and base_url"


def parse_error_object(
    body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelCallError:
    """Classify a provider's error object. `status` is None if it arrived inside an HTTP 200."""
    body = body if isinstance(body, dict) else {"message": body}
    code = str(body.get("code") or body.get("type") or "")
    metadata = body.get("metadata")
    cause = metadata.get("raw") if isinstance(metadata, dict) else None
    detail = ": ".join(str(part) for part in (body.get("message") or body.get("detail"), cause) if part)
    detail = " ".join(detail.split()) or "no reason given"
    error = ModelCallError("permanent", detail, status, code, billed=status is None)
    if status is None and (inner_status := re.fullmatch(r"[45]\d\d", str(body.get("status_code", code)))):
        error.status = int(inner_status[0])

    text = f"{code} {detail}"[: 10 * MAX_DETAIL_CHARS]
    token_counts = _search_integer(TOKEN_LIMIT, text), _search_integer(REQUESTED_TOKENS, text)
    if INVALID_TOOL_CALL.search(text):
        error.kind = "invalid_tool_call"
    elif error.status in (401, 402, 403, 404) or error.is_out_of_credit:
        error.kind = "permanent"
    elif error.status == 413 or CONTEXT_OVERFLOW.search(text):
        error.kind = "context_overflow"
        error.token_limit, error.requested_tokens = token_counts
    elif STALE_THINKING.search(text):
        error.kind = "stale_thinking"
    elif output_limit := _search_integer(OUTPUT_LIMIT, text):
        error.kind, error.token_limit = "output_limit", output_limit
    elif exclusive_limit := _search_integer(EXCLUSIVE_OUTPUT_LIMIT, text):
        error.kind, error.token_limit = "output_limit", exclusive_limit - 1
    elif headers and headers.get("x-should-retry") == "false":
        error.kind = "permanent"
    elif error.status is None or error.status in (408, 409, 424, 429) or error.status >= 498:
        error.kind, error.retry_after = "transient", parse_retry_after(headers or {})
        if "tokens per minute" in text:
            error.token_limit, error.requested_tokens = token_counts
    return error


def parse_error_page(text: str, status: int, headers: Mapping[str, str]) -> ModelCallError:
    """Classify an error response that is not JSON, which usually comes from a gateway."""
    error = parse_error_object(re.sub(r"<[^<>]*>", " ", text), status, headers)
    is_html = text.lstrip().startswith("<")
    if error.kind == "permanent" and is_html and status >= 400 and status not in CLIENT_ERROR_STATUSES:
        error.kind = "transient"
    return error


def convert_exception(exception: Exception) -> ModelCallError:
    """Classify what a LangChain integration or its SDK raised."""
    if isinstance(exception, ModelCallError):
        return exception
    response = getattr(exception, "response", None)
    status = getattr(exception, "status_code", None) or getattr(response, "status_code", None)
    status = status if isinstance(status, int) and status != 200 else None
    # The SDKs keep the error object as `body`. ChatOpenAI raises one that came inside a 200 as a ValueError.
    body = getattr(exception, "body", None) or next(iter(exception.args), None)
    description = body.get("error", body) if isinstance(body, dict) else f"{type(exception).__name__}: {exception}"
    error = parse_error_object(description, status, getattr(response, "headers", None))
    is_network_error = any(NETWORK_ERROR_CLASS.search(base.__name__) for base in type(exception).__mro__)
    is_retryable = is_network_error or getattr(exception, "is_retryable", False)
    if isinstance(exception, ContextOverflowError):
        error.kind = "context_overflow"
    elif error.kind == "transient" and not (status or isinstance(body, dict) or is_retryable):
        error.kind = "permanent"
    return error


def _search_integer(pattern: re.Pattern[str], text: str) -> int | None:
    """Return the number in the group that matched."""
    return int(match[match.lastindex or 0]) if (match := pattern.search(text)) else None
