"""A tree of form fields. Each formats one setting's value, and applies a submitted form's edits to it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic.alias_generators import to_snake

from loopwright.core.errors import ConfigError
from loopwright.inspector.editor.catalog import get_tool_source
from loopwright.inspector.request_context import FormFields
from loopwright.utils.json_values import from_json, to_text

Kind = Literal["line", "text", "number", "boolean", "choice", "value", "lines", "tool", "group", "map", "list"]
"""`value` is JSON or else text. `lines` is a list of scalars. `list` is one of groups, which can only be extended."""


class Submission(NamedTuple):
    form: FormFields
    resolve_tool: Callable[[str], Any]
    """Returns the `tools` entry for a source that the page offers, and raises ConfigError for any other."""


@dataclass(frozen=True)
class Field:
    key: str
    label: str
    kind: Kind = "line"
    help: str = ""
    default: Any = None
    choices: tuple[Any, ...] = ()
    children: "tuple[Field, ...]" = ()
    """A group's fields, or the one field of each item of a collection."""

    def get_value(self, parent: Mapping[str, Any] | None) -> Any:
        return parent.get(find_key(parent, self.key)) if parent else None

    def can_edit(self, value: Any) -> bool:
        """A value of another shape is neither shown nor changed: it may name code, or hold a credential."""
        if value is None or self.kind in ("tool", "value", "list"):
            return True
        if self.kind in ("group", "map"):
            return isinstance(value, dict)
        items = to_list(value) if self.kind == "lines" else [value]
        return not any(isinstance(item, dict | list) for item in items)

    def format_value(self, value: Any) -> str:
        """Return what a browser submits when the field is unedited."""
        if self.kind == "boolean":
            is_on = str(self.default if value is None else value).lower() in ("true", "yes", "on", "y", "t", "1")
            return to_text(is_on)
        if self.kind == "lines":
            return "\n".join(map(self.children[0].format_value, to_list(value)))
        if value is None:
            return ""
        return get_tool_source(value) if self.kind == "tool" else re.sub(r"\r\n?", "\n", to_text(value))

    def apply_edits(self, value: Any, submission: Submission, name: str) -> Any:
        """Return `value` itself unless the input `name` was edited, so that the file keeps its own notation."""
        if not self.can_edit(value):
            return value
        if self.kind == "group":
            edited = apply_fields(self.children, value or {}, submission, f"{name}.")
            return value if edited == (value or {}) else edited or None
        if (text := submission.form.get(name)) is None:
            return value
        if self.kind in ("map", "list"):
            return self._apply_rows(value, submission, name)
        if text == self.format_value(value):
            return value
        if not text.strip():
            return None
        return submission.resolve_tool(text) if self.kind == "tool" else self._parse_text(text.strip())

    def _apply_rows(self, value: Any, submission: Submission, name: str) -> Any:
        """The inputs of a row are named `<name>.<index>`. Those of a new row have a generated suffix instead."""
        item_field, row_names = self.children[0], submission.form.getlist(f"{name}:rows")
        if self.kind == "list":
            added = [item for row in row_names if (item := item_field.apply_edits(None, submission, row))]
            return [*to_list(value), *added] if added else value
        old_rows = {f"{name}.{index}": pair for index, pair in enumerate((value or {}).items())}
        edited = {}
        for row in row_names:
            old_key, old_item = old_rows.get(row, ("", None))
            key, item = submission.form.get(f"{row}:key", ""), item_field.apply_edits(old_item, submission, row)
            key = old_key if key == str(old_key) else key.strip()
            if key == "" or key in edited:
                raise ConfigError(f"{self.label}: give each entry a name of its own, or remove it.")
            if item is None and old_item is None and row not in old_rows:
                raise ConfigError(f'{self.label}: "{key}" has no value. Give it one, or remove it.')
            edited[key] = item
        return value if edited == (value or {}) else edited or None

    def _parse_text(self, text: str) -> Any:
        match self.kind:
            case "boolean":
                return text == "true"
            case "lines":
                return [self.children[0]._parse_text(line.strip()) for line in text.split("\n") if line.strip()]
            case "choice":
                if text not in (choices := {to_text(choice): choice for choice in self.choices}):
                    raise ConfigError(f'{self.label}: "{text}" is not one of {", ".join(choices)}.')
                return choices[text]
            case "number":
                if not re.fullmatch(r"-?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)", text):
                    raise ConfigError(f'{self.label}: "{text}" is not a number such as 20 or 0.5.')
                return float(text) if "." in text else int(text)
            case "value":
                with suppress(ValueError):
                    return from_json(text)
        # Trailing whitespace would prevent writing the text as a YAML literal block.
        return "\n".join(line.rstrip() for line in text.split("\n"))


def apply_fields(fields: Iterable[Field], data: dict[str, Any], submission: Submission, prefix: str) -> dict[str, Any]:
    """Return a copy of `data` with the edits of the inputs named `<prefix><key>`. An emptied field loses its key."""
    edited = dict(data)
    for field in fields:
        key = find_key(data, field.key)
        if (value := field.apply_edits(data.get(key), submission, prefix + field.key)) is not data.get(key):
            set_value(edited, key, value)
    return edited


def find_key(data: Mapping[str, Any], key: str) -> str:
    """Return `key` as `data` spells it, which may be in camelCase."""
    return next((file_key for file_key in data if to_snake(str(file_key)) == key), key)


def get_setting(data: Mapping[str, Any], key: str) -> Any:
    return data.get(find_key(data, key))


def set_value(data: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        data.pop(key, None)
    else:
        data[key] = value


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
