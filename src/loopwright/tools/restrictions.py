"""`allow`, `force` and `hide`, enforced on arguments and described in the model's schema."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Schema
from loopwright.settings.templates import Scope, iter_references, render_template
from loopwright.settings.tools import Restriction
from loopwright.tools.bound import (
    BoundTool,
    ParameterPath,
    fold_name,
    get_fields,
    get_schema_at,
    inline_reference,
    parse_parameter_path,
    update_parameter,
    update_property,
)
from loopwright.utils.json_schema import describe_violation_at, get_items, get_json_type, get_types, normalize_arguments
from loopwright.utils.json_values import from_json, to_json, to_text

_ABSENT = object()


@dataclass(frozen=True, slots=True)
class _ForcedValue:
    path: ParameterPath
    value: Any
    hidden: bool


@dataclass(frozen=True, slots=True)
class _AllowedValues:
    path: ParameterPath
    values: list[Any]
    optional: bool
    """The tool's own default is among the values, so the argument may be left out."""

    def allows_value(self, value: Any) -> bool:
        if value is _ABSENT:
            return self.optional
        # The type is compared too, since True == 1.
        return any(value == allowed and get_json_type(value) == get_json_type(allowed) for allowed in self.values)


class Restrictions:
    """One tool's restrictions, with the templates filled in for one run."""

    def __init__(self, tool: BoundTool, scope: Scope | None) -> None:
        """With `scope=None`, include only the restrictions that have no template references."""
        self._tool = tool
        self._forced: list[_ForcedValue] = []
        self._allowed: list[_AllowedValues] = []
        for name, restriction in tool.settings.restrictions.items():
            if scope is not None or not any(iter_references([restriction.force, restriction.allow])):
                self._add_restriction(name, restriction, scope or {})

    def enforce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        root = self._tool.schema
        for path in [rule.path for rule in self._forced] + [rule.path for rule in self._allowed]:
            arguments = _drop_aliases(arguments, path, root, root)
        for forced in self._forced:
            arguments = _set_value(arguments, forced.path, forced)
            if forced.value is None:
                arguments = normalize_arguments(arguments, root)
        for allowed in self._allowed:
            if not all(map(allowed.allows_value, _iter_values_at(arguments, allowed.path))):
                raise ToolError(f"{'.'.join(allowed.path)} must be one of {to_json(allowed.values)}.")
        return arguments

    def validate(self, arguments: dict[str, Any]) -> None:
        """The model cannot correct a forced value, and must not see a hidden one."""
        try:
            self._tool.validate(arguments)
        except ToolError:
            with suppress(ConfigError, ValueError):  # The error says that the check could not be made.
                if any(describe_violation_at(self._tool.validator, arguments, forced.path) for forced in self._forced):
                    raise ToolError(f"{self._tool.name} refuses a value that the host sets.") from None
            raise

    def remove_forced(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for forced in self._forced:
            arguments = _remove_value(arguments, forced.path)
        return arguments

    def remove_hidden(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for forced in self._forced:
            if forced.hidden:
                arguments = _remove_value(arguments, forced.path)
        return arguments

    def redact_hidden(self, error: str) -> str:
        """A service's error often quotes the request."""
        encodings = {text for forced in self._forced if forced.hidden for text in _iter_encodings(forced.value) if text}
        for text in sorted(encodings, key=len, reverse=True):
            error = re.sub(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", "[hidden]", error)
        return error

    def build_model_schema(self) -> Schema:
        """The schema that describes these restrictions to the model."""
        schema = self._tool.spec.parameters
        for forced in self._forced:
            schema = update_parameter(schema, forced.path, partial(_describe_forced, forced, schema))
        for allowed in self._allowed:
            schema = update_parameter(schema, allowed.path, partial(_describe_allowed, allowed, schema))
            for depth in range(0 if allowed.optional else len(allowed.path)):
                schema = update_parameter(schema, allowed.path[: depth + 1], _mark_required)
        if "$defs" in schema:  # A definition that was copied in to be limited still lists what is hidden.
            schema = schema | {"$defs": _get_used_definitions(schema)}
        return schema

    def _add_restriction(self, name: str, restriction: Restriction, scope: Scope) -> None:
        root, setting = self._tool.schema, f"The restriction on {self._tool.name}'s {name}"
        path = parse_parameter_path(name, root)
        schema = get_schema_at(path, root)
        types = get_types(schema, root)
        item_types = get_types(get_items(schema, root), root) if "array" in types else types
        template = restriction.force if restriction.forced else restriction.allow
        value = from_json(to_json(render_template(template, scope, setting, require_nonempty=True)))

        if not restriction.forced:
            values = [_coerce_type(item, item_types) for entry in value for item in _as_list(entry)]
            optional = isinstance(schema, dict) and schema.get("default", _ABSENT) in values
            self._allowed.append(_AllowedValues(path, values, optional))
            return
        value = _coerce_type(value, types)
        if types - {"null"} == {"array"} and value is not None:
            value = [_coerce_type(item, item_types) for item in _as_list(value)]
        self._forced.append(forced := _ForcedValue(path, value, hidden=restriction.hide or value is None))
        if self._tool.from_glob:  # One operation that the value does not fit should not stop the glob's others.
            return
        kind = get_json_type(value)
        if types and kind not in {*types, "null"} and not (kind == "number" and "integer" in types):
            raise ConfigError(f"{setting} forces a {kind}, but it takes: {', '.join(sorted(types))}.")
        # Other restrictions may yet change an object, and a message about one could quote its keys.
        is_plain = value is not None and not any(isinstance(item, dict) for item in _as_list(value))
        if is_plain and (violation := describe_violation_at(self._tool.validator, _set_value({}, path, forced), path)):
            raise ConfigError(f"{setting} forces what the tool refuses: {violation}.")


def check_allowed_values(tools: Sequence[BoundTool]) -> None:
    """Refuse a constant in an allow list that the parameter's schema rejects in all `tools` of one entry."""
    violations: dict[tuple[str, str], str | None] = {}
    for tool in tools:
        for name, restriction in tool.settings.restrictions.items():
            constants = [entry for entry in restriction.allow or () if not any(iter_references(entry))]
            for value in (item for entry in constants for item in _as_list(entry)):
                if violations.get(key := (name, to_json(value)), "") is not None:
                    violations[key] = _describe_violation(tool, name, value)
    for (name, text), violation in violations.items():
        if violation:
            raise ConfigError(f"The restriction on {name} allows {text}, which the tool refuses: {violation}.")


def _describe_violation(tool: BoundTool, name: str, value: Any) -> str | None:
    """Check one allowed value. For an array it is one item, so a constraint such as `minItems` does not apply."""
    value, root = from_json(to_json(render_template(value, {}, name))), tool.schema
    if value is None or isinstance(value, dict):
        return None
    path = parse_parameter_path(name, root)
    schema = get_schema_at(path, root)
    is_array = "array" in get_types(schema, root)
    value = _coerce_type(value, get_types(get_items(schema, root) if is_array else schema, root))
    arguments = _set_value({}, path, _ForcedValue(path, [value] if is_array else value, hidden=False))
    if is_array and all(error.instance_path != [*path, 0] for error in tool.validator.iter_errors(arguments)):
        return None
    return describe_violation_at(tool.validator, arguments, path)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _coerce_type(value: Any, types: set[str]) -> Any:
    """An id is 42 in one system and "42" in the next."""
    if types - {"null"} == {"string"} and isinstance(value, int | float):
        return to_json(value)
    if isinstance(value, str) and types and types.isdisjoint({"string", "array"}):
        with suppress(ValueError):
            return from_json(value)
    return value


def _iter_encodings(value: Any) -> Iterator[str]:
    """Each string and number in `value`, as it reads in text, in JSON and in a URL."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _iter_encodings(part)
    elif get_json_type(value) in ("string", "number"):
        text = to_text(value)
        yield from (text, to_json(text)[1:-1], json.dumps(text)[1:-1], quote(text, safe=""), quote_plus(text))


def _set_value(parent: Any, path: ParameterPath, forced: _ForcedValue) -> Any:
    if not path:
        return forced.value
    if parent == []:  # The value would be dropped, and to most tools no filter means everything.
        raise ToolError(f"{'.'.join(forced.path[: -len(path)])} needs at least one item.")
    if isinstance(parent, list):
        return [_set_value(item, path, forced) for item in parent]
    parent = parent if isinstance(parent, dict) else {}
    return parent | {path[0]: _set_value(parent.get(path[0]), path[1:], forced)}


def _remove_value(parent: Any, path: ParameterPath) -> Any:
    if isinstance(parent, list):
        return [_remove_value(item, path) for item in parent]
    if not isinstance(parent, dict) or path[0] not in parent:
        return parent
    if len(path) > 1:
        return parent | {path[0]: _remove_value(parent[path[0]], path[1:])}
    return {name: value for name, value in parent.items() if name != path[0]}


def _drop_aliases(parent: Any, path: ParameterPath, schema: Any, root: Schema) -> Any:
    """An open object takes any key, and its reader may take `Player` for `player`."""
    if isinstance(parent, list) and path:
        return [_drop_aliases(item, path, schema, root) for item in parent]
    if not isinstance(parent, dict) or not path:
        return parent
    step, fields = path[0], get_fields(schema, root)
    return {
        name: _drop_aliases(value, path[1:], fields.get(step), root) if name == step else value
        for name, value in parent.items()
        if name == step or name in fields or fold_name(name) != fold_name(step)
    }


def _iter_values_at(parent: Any, path: ParameterPath) -> Iterator[Any]:
    """An empty list counts as absent: to most tools, either means everything."""
    if isinstance(parent, list):
        for item in parent or [_ABSENT]:
            yield from _iter_values_at(item, path)
    elif not path:
        yield parent
    else:
        yield from _iter_values_at(parent.get(path[0], _ABSENT) if isinstance(parent, dict) else _ABSENT, path[1:])


def _describe_forced(forced: _ForcedValue, root: Schema, parent: Schema, name: str) -> Schema:
    if name in parent.get("properties", ()) or name in parent.get("required", ()):
        parent = parent | {"required": [key for key in parent.get("required", ()) if key != name]}
    if forced.hidden and "properties" in parent:
        return parent | {"properties": _remove_value(parent["properties"], (name,))}
    return update_property(parent, name, lambda schema: inline_reference(schema, root) | {"enum": [forced.value]})


def _describe_allowed(allowed: _AllowedValues, root: Schema, parent: Schema, name: str) -> Schema:
    def add_enum(schema: Schema) -> Schema:
        schema = inline_reference(schema, root)
        if "array" not in get_types(schema, root):
            return schema | {"enum": allowed.values}
        items = schema.get("items")
        return schema | {"items": (items if isinstance(items, dict) else {}) | {"enum": allowed.values}}

    return update_property(parent, name, add_enum)


def _mark_required(parent: Schema, name: str) -> Schema:
    if name not in parent.get("properties", ()):
        return parent
    return parent | {"required": [*(key for key in parent.get("required", ()) if key != name), name]}


def _get_used_definitions(schema: Schema) -> dict[str, Any]:
    definitions: dict[str, Any] = schema["$defs"]
    used: dict[str, Any] = {}
    pending = [{keyword: value for keyword, value in schema.items() if keyword != "$defs"}]
    while pending:
        for name in re.findall(r'"#/\$defs/([^"/]+)', to_json(pending.pop())):
            if name in definitions and name not in used:
                used[name] = definitions[name]
                pending.append(used[name])
    return used
