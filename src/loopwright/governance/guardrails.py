"""Checks on input, arguments, observations and output. Each one passes, rewrites or stops."""

import asyncio
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import regex  # type: ignore[import-untyped]

from loopwright.core.errors import ConfigError
from loopwright.core.result import RunHalted
from loopwright.governance.pii import mask_pii
from loopwright.governance.redaction import map_text
from loopwright.settings.governance import GuardrailEntry, GuardrailSettings
from loopwright.settings.loading import Source
from loopwright.utils.concurrency import run_in_thread
from loopwright.utils.importing import import_object
from loopwright.utils.json_values import to_text

Stage = Literal["input", "arguments", "observations", "output"]
Guardrail = Callable[[Any], Any]

# The run's deadline does not apply: a result that arrived before it must still be checked.
TIMEOUT_SECONDS = 30
_MAX_GIL_SECONDS = 0.005
_REGEX_FLAGS = ("ASCII", "DOTALL", "IGNORECASE", "MULTILINE", "VERBOSE")  # `re` and `regex` number them differently.


class Blocked(Exception):
    """Raised by a guardrail to stop the run. The message becomes the result's `reason`."""


class Guardrails:
    def __init__(self, settings: GuardrailSettings, source: Source) -> None:
        self._stages: dict[Stage, list[Guardrail]] = {}
        for stage in get_args(Stage):
            with source.locate_errors("guardrails", stage):
                self._stages[stage] = [_build_guardrail(entry, source) for entry in getattr(settings, stage)]

    async def apply(self, stage: Stage, value: Any) -> Any:
        for guardrail in self._stages[stage]:
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    result = await run_in_thread(partial(guardrail, value))
                    if inspect.isawaitable(result):
                        result = await result
            except Blocked as blocked:
                raise RunHalted("guardrail", f"A guardrail stopped the {stage}: {blocked}") from None
            except TimeoutError:
                raise RunHalted("guardrail", f"A guardrail on the {stage} timed out.") from None
            except Exception as error:  # Fail closed. The exception's message may quote the value.
                raise RunHalted("guardrail", f"A guardrail on the {stage} raised {type(error).__name__}.") from error
            if result is False:
                raise RunHalted("guardrail", f"A guardrail stopped the {stage}.")
            if result is not None and result is not True:
                value = result
        return value


def _build_guardrail(entry: GuardrailEntry, source: Source) -> Guardrail:
    if entry.pii:
        return partial(map_text, transform=partial(mask_pii, kinds=None if entry.pii is True else entry.pii))
    if entry.regex:
        return partial(map_text, transform=partial(_apply_regex, _compile_regex(entry.regex), entry.replace))
    if entry.max_length:
        return partial(_check_length, entry.max_length)
    function: Guardrail = import_object(entry.python, source.root) if isinstance(entry.python, str) else entry.python
    if not callable(function):
        raise ConfigError(f"a guardrail must be a function, not {type(function).__name__}.")
    return function


def _compile_regex(pattern: re.Pattern[str]) -> Any:
    """A user's pattern cannot be run in chunks, so it runs on `regex`, which can release the GIL and time out."""
    flags = sum(regex.RegexFlag[name] for name in _REGEX_FLAGS if pattern.flags & re.RegexFlag[name])
    try:
        return regex.compile(pattern.pattern, flags)
    except regex.error as error:
        raise ConfigError(f"regex={pattern.pattern!r} is invalid: {error}.") from None


def _apply_regex(pattern: Any, replacement: str | None, text: str) -> str:
    match_text = (
        partial(pattern.search, text) if replacement is None else partial(pattern.sub, lambda _: replacement, text)
    )
    try:  # Reacquiring the GIL after each of many short strings would be slow.
        result = match_text(concurrent=False, timeout=_MAX_GIL_SECONDS)
    except TimeoutError:
        result = match_text(concurrent=True, timeout=TIMEOUT_SECONDS)
    if replacement is not None:
        return str(result)
    if result:
        raise Blocked("it matches a forbidden pattern.")
    return text


def _check_length(limit: int, value: Any) -> None:
    if (length := len(to_text(value))) > limit:
        raise Blocked(f"it has {length} characters, and max_length is {limit}.")
