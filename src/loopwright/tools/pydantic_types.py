"""Python types as JSON Schemas for the model, and the model's JSON as values of those types."""

import operator
import typing
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from loopwright.core.tool import Schema
from loopwright.utils.json_schema import SchemaView
from loopwright.utils.json_values import ExactFloat, from_json, may_hold_long_number, stringify_large_integers, to_json

_DECIMAL_SCHEMA = {"format": "decimal"}


def adapt_annotation(annotation: Any, adapted: dict[Any, Any] | None = None) -> Any:
    """Rewrite what pydantic does not read: `Annotated[T, "description"]`, and before Python 3.12 typing.TypedDict."""
    adapted = {} if adapted is None else adapted
    if typing.is_typeddict(annotation):
        return adapted.get(annotation) or _copy_typed_dict(annotation, adapted)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        metadata = [Field(description=item) if type(item) is str else item for item in arguments[1:]]
        return Annotated[(adapt_annotation(arguments[0], adapted), *metadata)]
    members = tuple(adapt_annotation(argument, adapted) for argument in arguments)
    if members == arguments:
        return annotation
    return (
        reduce(operator.or_, members) if origin is UnionType else origin[members[0] if len(members) == 1 else members]
    )


def get_typed_dict_fields(source: Any) -> dict[str, Any]:
    """Each field's type, in `Required` or `NotRequired`. With postponed annotations, `__required_keys__` is wrong."""
    default = {True: Required, False: NotRequired}
    return {
        name: hint if get_origin(hint) in default.values() else default[name in source.__required_keys__][hint]
        for name, hint in get_type_hints(source, include_extras=True).items()
    }


def _copy_typed_dict(source: Any, adapted: dict[Any, Any]) -> Any:
    fields = get_typed_dict_fields(source)
    copy = adapted[source] = TypedDict(source.__name__, fields)  # type: ignore[operator]
    copy.__doc__ = source.__doc__
    if hasattr(source, "__pydantic_config__"):
        copy.__pydantic_config__ = source.__pydantic_config__
    # Only now, since a field may refer to this very class.
    copy.__annotations__.update({name: adapt_annotation(hint, adapted) for name, hint in fields.items()})
    return copy


def convert_value(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Validate `value` as JSON, so that strict models accept dates and the result shares nothing with `value`."""
    text = to_json(value)
    # Pydantic rounds a JSON number to a float before it builds a Decimal, but reads a string exactly.
    if may_hold_long_number(text) and stringify_large_integers(value) != value:
        schema = adapter.json_schema(schema_generator=_DecimalMarker)
        text = to_json(_quote_decimals(from_json(text), SchemaView(schema, schema)))
    return adapter.validate_json(text)


class _DecimalMarker(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> Schema:
        return dict(_DECIMAL_SCHEMA)


def _quote_decimals(value: Any, view: SchemaView) -> Any:
    if isinstance(value, dict):
        return {name: _quote_decimals(item, view.get_child(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_quote_decimals(item, view.get_child(index)) for index, item in enumerate(value)]
    if isinstance(value, ExactFloat) and any(_DECIMAL_SCHEMA.items() <= part.items() for part in view.alternatives):
        return str(value)
    return value


def describe_validation_error(error: ValidationError, root_name: str) -> str:
    """Describe `error` without quoting values, some of which may be hidden from the model."""
    details = error.errors()[:5]
    return "; ".join(f"{'.'.join(map(str, detail['loc'])) or root_name}: {detail['msg']}" for detail in details)


def compact_schema(generated: Schema) -> Schema:
    """Save tokens on pydantic's schema: drop titles and inline definitions used once. Also forbid unknown keys."""
    schema = deepcopy(generated)
    nodes = list(_iter_subschemas(schema))
    for node in nodes:
        node.pop("title", None)
        node.pop("discriminator", None)  # OpenAPI's keyword; the `const` in each branch says the same.
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    reference_counts = Counter(node["$ref"] for node in nodes if "$ref" in node)
    definitions = schema.pop("$defs", {})
    used_once = {f"#/$defs/{name}": name for name in definitions if reference_counts[f"#/$defs/{name}"] == 1}
    for node in nodes:
        while node.get("$ref") in used_once:
            node.update(definitions.pop(used_once.pop(node.pop("$ref"))) | node)
    schema.pop("description", None)
    return {**schema, "$defs": definitions} if definitions else schema


def _iter_subschemas(schema: Any) -> Iterator[Schema]:
    """Every schema within `schema`, innermost first, and no data: a default may have a key called "title"."""
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties", "$defs", "definitions"):
            children = list(value.values())
        elif keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            children = value
        else:
            children = [value] if keyword in ("items", "additionalProperties", "propertyNames") else []
        for child in children:
            yield from _iter_subschemas(child)
    yield schema
