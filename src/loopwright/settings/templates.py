r"""`{{path.to.value}}` references, with `\{{` for a literal `{{`. No expressions, and no value is scanned again."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from loopwright.core.errors import ConfigError, suggest_name
from loopwright.utils.json_values import map_json, to_text

REFERENCE = re.compile(r"(?<!\\)\{\{\s*+([\w$@-]++(?:\.[\w$@-]++|\[\d++\])*+)\s*+\}\}")
_ESCAPE_OR_REFERENCE = re.compile(rf"\\\{{\{{|{REFERENCE.pattern}")
_STEP = re.compile(r"[^.\[\]]+")

Scope = Mapping[str, Any]


class Bindings(dict[str, Any]):
    """A scope whose references are resolved already: its keys are whole paths."""


def build_scope(input: Any, variables: Mapping[str, Any], user: str | None, *, fields: Any = None) -> Scope:
    """No field of the input can override a variable, and nothing can override `user`. `fields` defaults to `input`."""
    fields = input if fields is None else fields
    input_entry, user_entry = {} if input is None else {"input": input}, {} if user is None else {"user": user}
    return {
        **(fields if isinstance(fields, Mapping) else {}),
        **input_entry,
        "variables": variables,
        **variables,
        **user_entry,
    }


def resolve_references(template: Any, scope: Scope, setting: str) -> Bindings:
    return Bindings({path: _resolve_path(path, scope, setting) for path in iter_references(template)})


def render_template(template: Any, scope: Scope, setting: str, *, require_nonempty: bool = False) -> Any:
    """Render each string in `template`. With `require_nonempty`, a reference that is null or empty is an error."""

    def resolve_match(match: re.Match[str]) -> Any:
        value = _resolve_path(match[1], scope, setting)
        if require_nonempty and (value in (None, [], {}) or (isinstance(value, str) and not value.strip())):
            raise ConfigError(f"{setting} refers to {match[0]}, which is empty. Give it a value.")
        return value

    def render_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, str) or "{{" not in leaf:
            return leaf
        if whole_match := REFERENCE.fullmatch(leaf.strip()):
            return resolve_match(whole_match)
        return _ESCAPE_OR_REFERENCE.sub(lambda match: to_text(resolve_match(match)) if match[1] else "{{", leaf)

    return map_json(template, render_leaf)


def iter_references(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield from REFERENCE.findall(template)
    elif isinstance(template, dict | list | tuple):
        for part in template.values() if isinstance(template, dict) else template:
            yield from iter_references(part)


def validate_template(template: Any) -> Any:
    """For settings where a mistyped reference, taken as plain text, would give every run the same value."""

    def validate_leaf(leaf: Any) -> None:
        if isinstance(leaf, str) and re.search(r"\{\{|\}\}", re.sub(r"\\\{\{(.*?\}\})?", "", REFERENCE.sub("", leaf))):
            raise ValueError(f"{leaf!r} is not a template. Write a reference as {{{{path.to.value}}}}")

    map_json(template, validate_leaf)
    return template


def validate_key_template(template: str | None) -> str | None:
    if match := re.search(r"(?<!\{)\{[\w. ]+\}(?!\})", template or ""):
        raise ValueError(f"{match[0]} is constant text, which all runs would share. Write {{{match[0]}}}")
    validate_template(template)
    return template


def _resolve_path(path: str, scope: Scope, setting: str) -> Any:
    if isinstance(scope, Bindings) and path in scope:
        return scope[path]
    value: Any = scope
    for step in _STEP.findall(path):
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list | tuple) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            value = value[int(step)]
        else:
            hint = suggest_name(step, map(str, value)) if isinstance(value, Mapping) else ""
            raise ConfigError(
                f'{setting} refers to {{{{{path}}}}}, but the variables and input have no "{step}" there.{hint} '
                f"Pass it in `variables`, or with --var {path}=VALUE."
            )
    return value
