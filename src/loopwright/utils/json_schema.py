"""Checking JSON values against JSON Schemas."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property, partial
from itertools import islice
from typing import Any, NoReturn, TypeVar

import jsonschema_rs

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Schema
from loopwright.utils.documents import MAX_NESTING
from loopwright.utils.json_references import MAX_CHECKS, MAX_PATH, References, resolve_pointer, suppress_branch_errors
from loopwright.utils.json_values import ExactFloat, from_json, map_json, to_json

T = TypeVar("T")

COMBINATIONS = ("allOf", "anyOf", "oneOf")
MAX_CHOICES_CHARS = 2000
_CONDITIONAL = {"then", "else", "unevaluatedProperties"}
_BOUND_DIRECTIONS = {"maximum": 1, "exclusiveMaximum": -1, "minimum": -1, "exclusiveMinimum": 1}
_JSON_TYPES = {bool: "boolean", str: "string", list: "array", dict: "object"} | dict.fromkeys(
    (int, float, ExactFloat), "number"
)
_NON_STRING_STARTS = frozenset("-0123456789[{tfnTF")


class Validator:
    def __init__(self, schema: Schema, compilable: Schema) -> None:
        self.schema = schema
        self._compilable = compilable
        self._compiled = _create_validator(compilable)

    def is_valid(self, value: Any) -> bool:
        return self._run_check(lambda compiled, instance: compiled.is_valid(instance), value)

    def iter_errors(self, value: Any) -> Iterator[jsonschema_rs.ValidationError]:
        return self._run_check(lambda compiled, instance: compiled.iter_errors(instance), value)

    def _run_check(self, check: Callable[["jsonschema_rs.Validator", Any], T], value: Any) -> T:
        """jsonschema_rs refuses an ExactFloat but reads a Decimal. Converting up front would copy every value."""
        try:
            return check(self._compiled, value)
        except ValueError as error:
            if ExactFloat.__name__ not in str(error):
                raise
        decimals: list[Decimal] = []
        value, compiled = _convert_exact_floats(value, decimals), self._compiled
        if exponents := [int(number.as_tuple().exponent) for number in decimals if float(number).is_integer()]:
            compiled = _create_validator(_shift_bounds(self._compilable, Decimal(f"1e{min(*exponents, -20) - 1}")))
        return check(compiled, value)


def _convert_exact_floats(value: Any, decimals: list[Decimal]) -> Any:
    """Copy `value` with a Decimal for each ExactFloat, and append those to `decimals`."""

    def convert_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, ExactFloat):
            return leaf
        decimals.append(leaf.to_decimal())
        return decimals[-1]

    return map_json(value, convert_leaf)


def _shift_bounds(node: Any, offset: Decimal) -> Any:
    """Move each integer bound by `offset`, which is too small to change the result for any number in the value.

    jsonschema_rs compares a number with an integer bound as a float, but with a fractional bound exactly.
    """
    if isinstance(node, list):
        return [_shift_bounds(item, offset) for item in node]
    if not isinstance(node, dict):
        return node
    shifted: Schema = {}
    for key, item in node.items():
        if key in _BOUND_DIRECTIONS and type(item) in (int, float) and item % 1 == 0:
            is_exclusive = node.get(f"exclusive{key.title()}") is True  # Draft 4.
            direction = -_BOUND_DIRECTIONS[key] if is_exclusive else _BOUND_DIRECTIONS[key]
            shifted[key] = Context(prec=MAX_PREC).fma(direction, offset, Decimal(str(item)))
        elif key == "properties" and isinstance(item, dict):
            shifted[key] = {name: _shift_bounds(schema, offset) for name, schema in item.items()}
        else:
            shifted[key] = item if key in ("const", "enum") else _shift_bounds(item, offset)
    return shifted


def _create_validator(schema: Schema) -> "jsonschema_rs.Validator":
    # The mask keeps values out of messages: they may be huge, or hidden from the model.
    create = partial(
        jsonschema_rs.validator_for, retriever=_reject_remote_reference, validate_formats=False, mask="the value"
    )
    try:
        return create(schema)
    except ValueError as error:
        if ExactFloat.__name__ not in str(error):
            raise
    return create(_convert_exact_floats(schema, []))


def _reject_remote_reference(uri: str) -> NoReturn:
    raise ValueError(f"a schema may not refer to {uri}")


def compile_schema(schema: Schema, label: str) -> Validator:
    if is_too_deep(schema):
        raise ConfigError(f"{label} nests past the limit of {MAX_NESTING} levels.")
    references = References(schema)
    if references.get_max_path_length() > MAX_PATH:
        raise ConfigError(f"{label} has $refs that lead past the limit of {MAX_PATH:,} schemas.")
    if references.find_unsafe_schemas():
        raise ConfigError(f"{label} has $refs that check one value in a cycle, or over {MAX_CHECKS:,} times.")
    compilable = suppress_branch_errors(schema) if references.can_suppress_branch_errors() else schema
    try:
        return Validator(schema, compilable)
    except Exception as error:  # Its errors share no base class.
        raise ConfigError(f"{label} is not a valid JSON Schema: {str(error).splitlines()[0]}") from None


def describe_violations(validator: Validator, value: Any) -> str | None:
    """The first few ways in which `value` violates the schema, as text for the model."""
    try:
        if validator.is_valid(value):
            return None
    except ValueError as error:  # The value is past one of the library's limits.
        return str(error)
    violations = [
        f"{'.'.join(map(str, error.instance_path))[:200]}: {_describe_error(validator, error)}".removeprefix(": ")
        for error in islice(validator.iter_errors(value), 5)
    ]
    return "; ".join(violations)


def describe_violation_at(validator: Validator, value: Any, path: tuple[str, ...]) -> str | None:
    """How the part of `value` at `path` violates the schema, whatever else `value` might hold."""
    for error in validator.iter_errors(value):
        names = tuple(step for step in error.instance_path if isinstance(step, str))
        if names[: len(path)] == path and _CONDITIONAL.isdisjoint(error.evaluation_path):
            return _describe_error(validator, error)
    return None


def _describe_error(validator: Validator, error: jsonschema_rs.ValidationError) -> str:
    """The library names only two values of an enum, and none of one inside `anyOf`."""
    if error.kind.name == "enum":
        return f"the value is not one of {_format_choices(error.kind.as_dict()['options'])}"
    view = SchemaView(validator.schema, validator.schema)
    for step in error.instance_path:
        view = view.get_child(step)
    if error.kind.name in ("anyOf", "oneOf") and view.choices:
        return f"{error.message}. Its listed values are {_format_choices(view.choices)}"
    return error.message[:300]


def _format_choices(choices: Any) -> str:
    texts: list[str] = []
    length = 0
    for choice in choices:
        if (length := length + len(text := to_json(choice)) + 2) > MAX_CHOICES_CHARS:
            return ", ".join([*texts, f"… ({len(choices)} in all)"])
        texts.append(text)
    return ", ".join(texts)


def get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def is_too_deep(value: Any) -> bool:
    """Whether `value` is nested beyond the limit, or holds itself."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = list({id(item): item for item in children if isinstance(item, dict | list)}.values())
    return bool(level)


def resolve_reference(schema: Schema, root: Schema) -> Any:
    """What the schema's `$ref` points at, if that is within `root`."""
    reference = schema.get("$ref")
    return resolve_pointer(root, reference[1:]) if isinstance(reference, str) and reference.startswith("#") else None


def list_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """`schema` and whatever it refers to or combines, each once."""
    alternatives: dict[int, Schema] = {}
    pending = [schema]
    for alternative in pending:
        if isinstance(alternative, dict) and id(alternative) not in alternatives:
            alternatives[id(alternative)] = alternative
            pending += [part for keyword in COMBINATIONS for part in alternative.get(keyword, ())]
            pending.append(resolve_reference(alternative, root))
    return list(alternatives.values())


def get_types(schema: Any, root: Schema) -> set[str]:
    declared = _iter_keyword_values(schema, root, "type")
    return {name for names in declared for name in ([names] if isinstance(names, str) else names)}


def get_properties(schema: Any, root: Schema) -> dict[str, Any]:
    """A property that several alternatives have may take the form of any of them."""
    properties: dict[str, Any] = {}
    for alternative in list_alternatives(schema, root):
        for name, subschema in alternative.get("properties", {}).items():
            properties[name] = {"anyOf": [properties[name], subschema]} if name in properties else subschema
    return properties


def get_items(schema: Any, root: Schema) -> Any:
    return next(_iter_keyword_values(schema, root, "items"), None)


def get_additional_properties(schema: Any, root: Schema) -> Any:
    return next(_iter_keyword_values(schema, root, "additionalProperties"), None)


def _iter_keyword_values(schema: Any, root: Schema, keyword: str) -> Iterator[Any]:
    return (alternative[keyword] for alternative in list_alternatives(schema, root) if keyword in alternative)


class SchemaView:
    """What a schema says about one position in a value. It caches its answers: a value may hold a million rows."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self.alternatives = list_alternatives(schema, root)
        self._schema = schema
        self._root = root
        self._children: dict[str | int | None, SchemaView] = {}

    @cached_property
    def properties(self) -> dict[str, Any]:
        return get_properties(self._schema, self._root)

    @cached_property
    def choices(self) -> list[Any]:
        return [choice for alternative in self.alternatives for choice in _get_choices(alternative) or ()]

    @cached_property
    def admits_null(self) -> bool:
        return self.admits_value(None)

    @cached_property
    def admits_any_string(self) -> bool:
        return not self.choices and self.admits_value("")

    def admits_value(self, value: Any) -> bool:
        """Whether `value` passes the keywords `type`, `enum` and `const`."""
        kind = get_json_type(value)
        kinds = {kind, "integer"} if kind == "number" else {kind}
        results: dict[int, bool] = {}

        def check_schema(schema: Any) -> bool:
            if not isinstance(schema, dict):
                return schema is not False
            if id(schema) not in results:
                results[id(schema)] = True  # Ends a cycle.
                types, choices = schema.get("type", kind), _get_choices(schema)
                results[id(schema)] = (
                    not kinds.isdisjoint([types] if isinstance(types, str) else types)
                    and (choices is None or any(item == value and get_json_type(item) == kind for item in choices))
                    and all(map(check_schema, [resolve_reference(schema, self._root), *schema.get("allOf", ())]))
                    and all(any(map(check_schema, schema[key])) for key in ("anyOf", "oneOf") if key in schema)
                )
            return results[id(schema)]

        return check_schema(self._schema)

    def get_child(self, step: str | int) -> "SchemaView":
        """The view of a property or an item, which may take the form that any alternative gives it."""
        key = min(step, self._prefix_length) if isinstance(step, int) else step if step in self.properties else None
        if key not in self._children:
            schemas = [_get_child_schema(alternative, step) for alternative in self.alternatives]
            schemas = [schema for schema in schemas if schema is not None]
            self._children[key] = SchemaView({"anyOf": schemas} if schemas else None, self._root)
        return self._children[key]

    @cached_property
    def _prefix_length(self) -> int:
        return max((len(alternative.get("prefixItems", ())) for alternative in self.alternatives), default=0)


def _get_choices(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _get_child_schema(schema: Schema, step: str | int) -> Any:
    if isinstance(step, int):
        prefix = schema.get("prefixItems", ())
        return prefix[step] if step < len(prefix) else schema.get("items")
    if step in schema.get("properties", ()):
        return schema["properties"][step]
    if patterns := schema.get("patternProperties"):
        return {"anyOf": [*patterns.values(), schema.get("additionalProperties", True)]}
    return schema.get("additionalProperties")


def normalize_arguments(arguments: Any, schema: Schema) -> Any:
    """Repair two habits of models, where `schema` leaves one reading.

    A null that the schema refuses means an omitted property. A string that it refuses is read as JSON.
    """
    return _normalize_value(arguments, SchemaView(schema, schema), 0) if _may_need_repair(arguments) else arguments


def _normalize_value(value: Any, view: SchemaView, depth: int) -> Any:
    if not view.alternatives:
        return value
    if depth > MAX_NESTING:
        raise ToolError(f"The arguments are nested deeper than the limit of {MAX_NESTING}.")
    if isinstance(value, str):
        value = _convert_string(value, view)
    if isinstance(value, list):
        return [_normalize_value(item, view.get_child(index), depth + 1) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            name: _normalize_value(item, view.get_child(name), depth + 1)
            for name, item in value.items()
            if item is not None or name not in view.properties or view.get_child(name).admits_null
        }
    return value


def _may_need_repair(arguments: Any) -> bool:
    """Most calls have none of these values, and then the schema is not read."""
    pending = [arguments]
    for value in pending:
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value is None or (isinstance(value, str) and value.lstrip()[:1] in _NON_STRING_STARTS):
            return True
    return False


def _convert_string(text: str, view: SchemaView) -> Any:
    stripped = text.strip()
    if stripped[:1] in _NON_STRING_STARTS and not view.admits_any_string and not view.admits_value(text):
        with suppress(ValueError):
            value = from_json(stripped.lower() if stripped.lower() in ("true", "false") else stripped)
            if view.admits_value(value) and not is_too_deep(value):
                return value
    return text


def apply_defaults(value: Any, schema: Any, root: Schema) -> Any:
    if not isinstance(value, dict):
        return value
    filled = dict(value)
    for name, part in get_properties(schema, root).items():
        if name in value:
            filled[name] = apply_defaults(value[name], part, root)
        elif defaults := list(_iter_keyword_values(part, root, "default")):
            filled[name] = defaults[0]
    return filled
