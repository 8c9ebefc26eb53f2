"""Normalizes schemas lazily, one level at a time, so that a tool costs only the schemas that it uses.

A *shape* is a schema whose own keywords are valid JSON Schema 2020-12, with `$ref` and `allOf` merged in. Its
subschemas are still raw. Schemas that differ only in their description share one shape, so never mutate a shape, and
read descriptions with `get_description`.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Schema
from loopwright.tools.openapi.coercion import as_dict, as_list, as_text, dump_json, is_true

MAX_REF_DEPTH = 200
ANY_SCHEMA: Schema = {}

_TYPE_ALIASES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    **dict.fromkeys(("file", "str", "text", "date", "datetime", "date-time", "uuid"), "string"),
    **dict.fromkeys(("int", "long", "int32", "int64"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    "bool": "boolean",
    "list": "array",
    "none": "null",
}
SCALAR_TYPES = ("string", "integer", "number", "boolean")
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
SCHEMA_LIST_KEYWORDS = ("anyOf", "allOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
SUBSCHEMA_KEYWORDS = frozenset((*SCHEMA_KEYWORDS, *SCHEMA_LIST_KEYWORDS, *SCHEMA_MAP_KEYWORDS))
_NON_LEAF_KEYWORDS = SUBSCHEMA_KEYWORDS | {"$ref", "oneOf"}
BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

_JAVASCRIPT_REGEX = re.compile(r"/(\^.*)/([giu]*)", re.DOTALL)
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class RefResolver(Protocol):
    """The source of the schemas: an API description, or the input schema of an MCP tool."""

    name: str

    def target(self, ref: str) -> Any: ...


class Discriminator(NamedTuple):
    """A shape's `discriminator`. It is described to the model but not validated, since many are inaccurate."""

    name: str
    mapping: dict[str, Any]

    def get_values(self, raw: Any, *, is_variant: bool = True) -> list[str]:
        """Return the values that select the schema `raw`. A variant that is not mapped is selected by its name."""
        ref = as_text(as_dict(raw).get("$ref"))
        name = ref.rpartition("/")[2]
        values = [value for value, target in self.mapping.items() if ref and as_text(target).rpartition("/")[2] == name]
        return values or (list(filter(None, [name])) if is_variant else list(self.mapping))


class SchemaNormalizer:
    def __init__(self, document: RefResolver) -> None:
        self._document = document
        self._shapes_by_id: dict[int, Schema] = {}
        self._retained: list[Any] = []  # Keeps each raw schema alive, so that its id is not reused.
        self._leaf_shapes: dict[str, Schema] = {}
        self._described_shapes: dict[int, Schema] = {}
        self._writable_cache: dict[tuple[int, int], tuple[Schema, tuple[dict[str, Any], list[str]]]] = {}
        self._intersections: dict[tuple[int, int], Schema] = {}

    def of(self, raw: Any, ancestors: tuple[int, ...] = ()) -> Schema:
        if (shape := self._shapes_by_id.get(id(raw))) is not None:
            return shape
        if not isinstance(raw, dict) or id(raw) in ancestors:
            return ANY_SCHEMA
        if _NON_LEAF_KEYWORDS.isdisjoint(raw):
            leaf = raw.copy()
            leaf.pop("description", None)
            key = dump_json(leaf)
            shape = self._leaf_shapes.get(key) or self._leaf_shapes.setdefault(key, self._build_shape(leaf, ancestors))
        else:
            shape = self._build_shape(raw, ancestors)
        self._shapes_by_id[id(raw)] = shape
        self._retained.append(raw)
        return shape

    def get_description(self, raw: Any) -> str:
        """Return the schema's own description, or else the inherited one."""
        text = raw.get("description") if isinstance(raw, dict) else None
        return text if isinstance(text, str) else self.of(raw).get("description", "")

    def _build_shape(self, raw: dict[str, Any], ancestors: tuple[int, ...]) -> Schema:
        if len(ancestors) > MAX_REF_DEPTH:
            raise ConfigError(f"{self._document.name}: $ref and allOf depth exceeds the limit of {MAX_REF_DEPTH}.")
        shape = _normalize_keywords(raw)
        if isinstance(shape.get("properties", ANY_SCHEMA).get("$ref"), str):  # Invalid there, but bundlers accept it.
            siblings = {name: subschema for name, subschema in shape["properties"].items() if name != "$ref"}
            shape["properties"] = as_dict(self._resolve_ref(shape["properties"])) | siblings
        if "discriminator" in raw and "anyOf" not in shape:
            shape |= _build_subtype_keywords(as_dict(raw["discriminator"]))
        discriminator = as_dict(raw.get("discriminator"))
        if name := as_text(discriminator.get("propertyName")):
            shape["discriminator"] = Discriminator(name, as_dict(discriminator.get("mapping")))
        if "$ref" in raw or "allOf" in raw:
            parts = [self._resolve_ref(raw), *as_list(raw.get("allOf"))]
            own, shape = shape, ANY_SCHEMA
            for part in parts:
                base = self._get_base_shape(part, (*ancestors, id(raw)))
                shape = self._merge_shapes(shape, self._drop_subtype_union(base, raw))
            shape = self._merge_shapes(shape, own)
        return _make_nullable(shape) if is_true(raw.get("nullable", raw.get("x-nullable"))) else shape

    def get_writable_properties(self, shape: Schema) -> tuple[dict[str, Any], list[str]]:
        """Return the properties and the required names of an object, excluding `readOnly` ones."""
        key = id(shape.get("properties")), id(shape.get("required"))
        if key not in self._writable_cache:
            declared = shape.get("properties", {})
            properties = {name: raw for name, raw in declared.items() if "readOnly" not in self.of(raw)}
            required = [name for name in shape.get("required", ()) if name in properties or name not in declared]
            # If every property of a request is read-only, the flags are a mistake.
            self._writable_cache[key] = shape, (properties or declared, required)
        return self._writable_cache[key][1]

    def _get_base_shape(self, part: Any, ancestors: tuple[int, ...]) -> Schema:
        """Return `part` with its description. All subtypes get the same object, so it is emitted only once."""
        shape = self.of(part, ancestors)
        if id(part) in ancestors or "description" in shape or not (text := self.get_description(part)):
            return shape
        return self._described_shapes.setdefault(id(part), shape | {"description": text})

    def _resolve_ref(self, raw: Any) -> Any:
        ref = as_dict(raw).get("$ref")
        return self._document.target(ref) if isinstance(ref, str) else None

    def _drop_subtype_union(self, parent: Schema, subtype: Any) -> Schema:
        """If Pet is `anyOf` Cat or Dog, and Cat extends Pet, then Cat must not inherit that `anyOf`."""
        if any(self._resolve_ref(variant) is subtype for variant in parent.get("anyOf", ())):
            return {key: value for key, value in parent.items() if key != "anyOf"}
        return parent

    def _merge_shapes(self, first: Schema, second: Schema) -> Schema:
        """Merge as authors intend: `additionalProperties: false` in one part allows the other's properties."""
        if not first or not second:
            return first or second
        merged = first | second
        unmerged = [*first.get("allOf", ()), *second.get("allOf", ())]
        for key in [key for key in first if key in second and first[key] is not second[key]]:
            left, right = first[key], second[key]
            if key == "properties":
                overlap = {name: self._intersect(left[name], right[name]) for name in right if name in left}
                merged[key] = left | right | overlap
            elif key == "items":
                merged[key] = self._intersect(left, right)
            elif key == "required":
                merged[key] = list(dict.fromkeys(left + right))
            elif key == "enum":
                allowed = set(map(repr, left))
                merged[key] = [value for value in right if repr(value) in allowed] or right
            elif key == "type":
                shared = [name for name in get_types(first) if name in get_types(second)]
                merged[key] = shared[0] if len(shared) == 1 else shared or left
            elif key in BOUND_KEYWORDS or key in COUNT_KEYWORDS:
                merged[key] = max(left, right) if "min" in key.lower() else min(left, right)
            elif key in ("anyOf", "not", "pattern", "multipleOf", "dependentRequired"):
                unmerged.append({key: left})
            elif key == "if":
                branches = ("if", "then", "else")
                unmerged.append({name: first[name] for name in branches if name in first})
                merged = {name: value for name, value in merged.items() if name in second or name not in branches}
        if unmerged:
            merged["allOf"] = list({id(part): part for part in unmerged}.values())
        return merged

    def _intersect(self, left: Any, right: Any) -> Any:
        if left is right:
            return left
        return self._intersections.setdefault((id(left), id(right)), {"allOf": [left, right]})


def _build_subtype_keywords(discriminator: dict[str, Any]) -> Schema:
    """A discriminator without `oneOf` accepts any subtype, including the subtype's own properties."""
    refs = dict.fromkeys(ref for ref in map(as_text, as_dict(discriminator.get("mapping")).values()) if "#" in ref)
    variants = {"anyOf": [*({"$ref": ref} for ref in refs), {"type": "object"}]} if refs else {}
    return {"additionalProperties": True, **variants}


def _make_nullable(shape: Schema) -> Schema:
    shape = dict(shape)
    if "type" in shape and "null" not in get_types(shape):
        shape["type"] = [*get_types(shape), "null"]
    if "enum" in shape and None not in shape["enum"]:
        shape["enum"] = [*shape["enum"], None]
    if "anyOf" in shape:
        shape["anyOf"] = [*shape["anyOf"], {"type": "null"}]
    return shape


def _normalize_keywords(raw: dict[str, Any]) -> Schema:
    """Convert the keywords of `raw`, in any dialect and with common mistakes, to JSON Schema 2020-12.

    Subschemas stay raw, and the caller handles `$ref`, `allOf` and `nullable`. Compiling a pattern is slow, so only the
    validation schema checks patterns; the model receives them as text.
    """
    schema: Schema = {}
    for key, value in raw.items():
        if key in _KEYWORD_PARSERS and (value := _KEYWORD_PARSERS[key](value)) is not None:
            schema[key] = value
    if _is_binary(raw):
        schema["format"] = "binary"
    if raw.get("format") == "int-or-string":  # Kubernetes reads "80" as a port name, and 80 as a number.
        schema["type"] = ["integer", "string"]
    if "oneOf" in schema:
        # Published variants often overlap, and a strict oneOf would then reject every value.
        variants = schema.pop("oneOf")
        schema |= {"allOf": [{"anyOf": variants}]} if "anyOf" in schema else {"anyOf": variants}
    if schema.get("type") == "object" and "anyOf" in schema:
        variant_types = [as_dict(variant).get("type") for variant in schema["anyOf"]]
        if any(name in variant_types for name in (*SCALAR_TYPES, "array")):
            del schema["type"]  # Java and .NET generators declare any value as an object.
    if isinstance(items := raw.get("items"), list) and items:
        schema |= {"items": items[0]} if len(items) == 1 else {"prefixItems": items}
    if "properties" in schema:
        flagged = [name for name, item in schema["properties"].items() if as_dict(item).get("required") is True]
        if flagged:
            schema["required"] = _parse_names([*schema.get("required", []), *flagged])
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if bound in schema and raw.get(exclusive) is True:
            schema[exclusive] = schema.pop(bound)
    if "enum" in raw or "const" in raw or "default" in raw:
        _normalize_enum_and_default(raw, schema)
    return schema


def get_types(schema: Schema) -> list[str]:
    return as_list(schema.get("type"))


def _normalize_enum_and_default(raw: dict[str, Any], schema: Schema) -> None:
    """Coerce to the declared type: `type: string` with `enum: [1, 2]` means "1" and "2", or nothing is valid."""
    types = get_types(schema)
    allowed = [raw["const"]] if "const" in raw else raw.get("enum")
    if isinstance(allowed, list) and allowed:
        if types == ["array"] and not any(isinstance(value, list) for value in allowed):
            schema["items"] = {"allOf": [schema.get("items", {}), {"enum": allowed}]}
        elif values := [
            coerced for value in allowed if (coerced := _coerce_value(value, types)) is not None or value is None
        ]:
            schema["enum"] = list({repr(value): value for value in values}.values())
    default = _coerce_value(raw.get("default"), types)
    if default is not None and default in schema.get("enum", [default]):
        schema["default"] = default


def _coerce_value(value: Any, types: list[str]) -> Any:
    """Convert `value` to one of `types`, or return None."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    json_type = _JSON_TYPES.get(type(value), "number")
    if not types or json_type in types or (json_type == "integer" and "number" in types):
        return value
    if json_type == "number" and "integer" in types and value.is_integer():
        return int(value)
    if json_type not in ("array", "object") and "string" in types:
        return json.dumps(value)
    if json_type == "string":
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value.lower())
            return _coerce_value(parsed, types) if isinstance(parsed, int | float) else None
    return None


def _is_binary(raw: dict[str, Any]) -> bool:
    if "file" in (raw.get("type"), raw.get("format")) or raw.get("contentEncoding") == "binary":
        return True
    media = str(raw.get("contentMediaType", "text/plain"))
    return "contentEncoding" not in raw and "json" not in media and not media.startswith("text/")


def _parse_type(value: Any) -> str | list[str] | None:
    if isinstance(value, str):
        return _TYPE_ALIASES.get(value.lower())
    names = list(dict.fromkeys(_TYPE_ALIASES.get(str(name).lower(), "") for name in as_list(value)))
    if not names or "" in names:
        return None
    return names if len(names) > 1 else names[0]


def _parse_number(value: Any) -> Any:
    return _coerce_value(value, ["number"])


def _parse_count(value: Any) -> int | None:
    count: int | None = _coerce_value(value, ["integer"])
    return count if count is not None and 0 <= count < 2**31 else None


def _parse_names(value: Any) -> list[str] | None:
    if not isinstance(value, list):
        return None
    return list(dict.fromkeys(str(name) for name in value if isinstance(name, str | int))) or None


def _parse_pattern(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    if literal := _JAVASCRIPT_REGEX.fullmatch(value):
        return f"(?i){literal[1]}" if "i" in literal[2] else literal[1]
    return value


_KEYWORD_PARSERS: dict[str, Any] = {
    **dict.fromkeys(("description", "title", "format"), lambda value: value if isinstance(value, str) else None),
    **dict.fromkeys(("uniqueItems", "readOnly"), lambda value: is_true(value) or None),
    **dict.fromkeys(SCHEMA_KEYWORDS, lambda value: value if isinstance(value, dict | bool) else None),
    **dict.fromkeys(("anyOf", "oneOf", "prefixItems"), lambda value: (isinstance(value, list) and value) or None),
    **dict.fromkeys(SCHEMA_MAP_KEYWORDS, lambda value: value if isinstance(value, dict) else None),
    **dict.fromkeys(BOUND_KEYWORDS, _parse_number),
    **dict.fromkeys(COUNT_KEYWORDS, _parse_count),
    "type": _parse_type,
    "required": _parse_names,
    "pattern": _parse_pattern,
    "multipleOf": lambda value: _parse_number(value) if (_parse_number(value) or 0) > 0 else None,
    "dependentRequired": lambda value: (
        {name: _parse_names(others) or [] for name, others in value.items()} if isinstance(value, dict) else None
    ),
}
