"""Keeps credentials out of everything that a run shows or stores."""

from collections.abc import Callable, Iterable
from typing import Any

from loopwright.utils.json_values import map_json, to_json
from loopwright.utils.secrets import SecretRedactor


class RunRedactor:
    """One for a run and its sub-agents, since a service may echo a credential that another of them sent it."""

    def __init__(self, redactors: Iterable[SecretRedactor]) -> None:
        self._redactors = list(redactors)

    def add(self, redactor: SecretRedactor) -> None:
        if redactor not in self._redactors:
            self._redactors.append(redactor)

    def redact_text(self, text: str) -> str:
        for redactor in self._redactors:
            text = redactor.redact(text)
        return text

    def redact_value(self, value: Any) -> Any:
        return map_text(value, self.redact_text)

    def dump_json(self, value: Any) -> str:
        text = to_json(value)
        # Replacing within the JSON text could break it, if a credential is all digits.
        return text if self.redact_text(text) == text else to_json(self.redact_value(value))


def map_text(value: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to everything in JSON data that can contain text: strings, keys and integers."""

    def transform_leaf(leaf: Any) -> Any:
        if type(leaf) is int and (text := transform(str(leaf))) != str(leaf):
            return text
        return transform(leaf) if isinstance(leaf, str) else leaf

    return map_json(value, transform_leaf, keys=True)
