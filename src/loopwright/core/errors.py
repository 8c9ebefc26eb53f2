"""Every exception that Loopwright raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

from loopwright.core.result import FAILURES, Result


class ConfigError(ValueError):
    """The settings or the input are wrong. Raised before any model call."""


class AgentError(RuntimeError):  # Of other kinds, the LangGraph server says only "An internal error occurred".
    """A run failed. `result` holds the work so far."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class RunError(AgentError):
    """A run cannot be resumed, cancelled or read: it is unknown, still running, or the decisions do not fit it."""


class StorageError(AgentError):
    """The database is unreachable, locked, damaged, read-only or of a newer format."""


class ProviderError(Exception):
    """No model could reply, even after retries and fallbacks. The message says what to change."""

    def __init__(self, message: str, *, billed: bool = False) -> None:
        super().__init__(message)
        self.billed = billed
        """Whether the provider may have billed the last attempt."""


class ToolError(Exception):
    """A call failed. The model reads the message.

    `passing` marks a fault that a retry could cure. `may_have_run` marks one that struck after the request was sent,
    so that a write's outcome is unknown.
    """

    def __init__(
        self, message: str, *, passing: bool = False, may_have_run: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.passing = passing
        self.may_have_run = may_have_run
        self.retry_after = retry_after


def raise_on_failure(result: Result) -> Result:
    """Return `result` if the run completed or hit a limit. Raise AgentError if it failed."""
    if result.halted in FAILURES:
        raise AgentError(result.reason or result.halted, result)
    return result


def suggest_name(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""
