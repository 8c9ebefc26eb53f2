"""How a connection gets the secrets of the run that calls it.

They travel in a context variable, since a ToolContext is given to users' tools and can reach their traces.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from loopwright.core.tool import ToolContext
from loopwright.utils.secrets import SecretRedactor

RedactorCallback = Callable[[SecretRedactor], None]

_current_run: ContextVar[tuple[Mapping[str, str], RedactorCallback]] = ContextVar("run_secrets")


@dataclass(frozen=True, slots=True)
class Identity:
    """The key of a session or a cached token. Two users never share one, even if their secrets are equal."""

    user: str | None
    secrets: tuple[tuple[str, str], ...] = field(repr=False)


@contextmanager
def bind_secrets(values: Mapping[str, str], add_redactor: RedactorCallback) -> Iterator[None]:
    token = _current_run.set((values, add_redactor))
    try:
        yield
    finally:
        _current_run.reset(token)


def get_identity(context: ToolContext, secret_names: Sequence[str]) -> Identity:
    values, _ = _current_run.get()
    return Identity(context.user, tuple((name, values[name]) for name in secret_names))


def add_run_redactor(redactor: SecretRedactor) -> None:
    """Have the current run redact what a connection derived from its secrets, such as an access token."""
    _, add_redactor = _current_run.get()
    add_redactor(redactor)
