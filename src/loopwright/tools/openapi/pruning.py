"""Builds the schema that the model sees, reducing the detail of the largest arguments until it fits a size limit."""

import heapq
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopwright.core.tool import Schema
from loopwright.tools.openapi.coercion import dump_json
from loopwright.tools.openapi.schemas import (
    BOUND_KEYWORDS,
    COUNT_KEYWORDS,
    SCALAR_TYPES,
    Discriminator,
    SchemaNormalizer,
    get_types,
)

# More subschemas than this cannot fit, so rendering stops early.
MAX_SUBSCHEMAS = 400
# Among arguments this small, the largest is only the most informative.
MIN_PRUNABLE_BYTES = 200
MAX_RENDER_DEPTH = 24
# Larger bounds only restate the integer's width. They cost tokens, and some serializers overflow on them.
MAX_SHOWN_BOUND = 2**31 - 1
_LINK_OR_TAG = re.compile(r"\[([^\[\]]+)\]\([^()\s]+\)|</?(?:p|a|em|strong|code)\b[^<>]*>")
_COPIED_KEYWORDS = {"type", "format", "pattern", "default", "multipleOf", "uniqueItems"}.union(
    BOUND_KEYWORDS, COUNT_KEYWORDS
)


class SchemaPruner:
    def __init__(self, shapes: SchemaNormalizer, *, shows_discriminators: bool = False) -> None:
        self._shows_discriminators = shows_discriminators
        self._shapes = shapes
        self._rendered: dict[tuple[Any, ...], tuple[int, Schema]] = {}  # Operations share most arguments.
        self._keyword_caches: list[dict[int, Schema]] = [{} for _ in DETAIL_LEVELS]

    def prune_schema(self, root: Schema, descriptions: Mapping[str, str], max_bytes: int) -> Schema:
        """Prune `root` to `max_bytes`. The result is never stricter than `root`, since some providers enforce it.

        `descriptions` overrides the arguments' own schema descriptions, by argument name.
        """
        arguments = root["properties"]
        max_schemas = max(8, min(MAX_SUBSCHEMAS, 20 * MAX_SUBSCHEMAS // (len(arguments) or 1)))
        levels, properties = {}, {}
        for name, raw in arguments.items():
            levels[name], properties[name] = self._render_argument(raw, descriptions.get(name, ""), 0, max_schemas)
        is_open = root["additionalProperties"] is not False
        schema = {"type": "object", "properties": properties, "additionalProperties": is_open}
        if root["required"]:
            schema["required"] = root["required"]

        serialized = dump_json(schema)
        if serialized.isascii() and 2 * len(serialized) < max_bytes:  # Most are far below the limit.
            return schema
        excess = estimate_size(schema) - max_bytes
        largest = sorted((-estimate_size(value), name) for name, value in properties.items()) if excess > 0 else []
        while excess > 0 and largest and -largest[0][0] > MIN_PRUNABLE_BYTES:
            negative_size, name = heapq.heappop(largest)
            if levels[name] < len(DETAIL_LEVELS):
                text, level = descriptions.get(name, ""), levels[name] + 1
                levels[name], properties[name] = self._render_argument(arguments[name], text, level, max_schemas)
                size = estimate_size(properties[name])
                excess += size + negative_size
                heapq.heappush(largest, (-size, name))
        if excess > 0:
            _drop_trailing_arguments(schema, excess)
        return schema

    def _render_argument(self, raw: Any, text: str, level: int, max_schemas: int) -> tuple[int, Schema]:
        """Render `raw` at detail `level`, or at the first coarser level that needs at most `max_schemas` subschemas."""
        shape = self._shapes.of(raw)
        text = text or self._shapes.get_description(raw)
        key = id(shape), text, level, max_schemas, "discriminator" in shape and str(raw.get("$ref"))
        if result := self._rendered.get(key):
            return result
        if level == len(DETAIL_LEVELS):
            return level, _reduce_to_type(shape)
        try:
            detail, keyword_cache = DETAIL_LEVELS[level], self._keyword_caches[level]
            renderer = _SchemaRenderer(self._shapes, detail, max_schemas, keyword_cache, self._shows_discriminators)
            result = level, renderer.render_schema(raw, detail.depth, text)
        except _TooManySchemas:
            result = self._render_argument(raw, text, level + 1, max_schemas)
        self._rendered[key] = result
        return result


def estimate_size(value: Any) -> int:
    """Estimate the JSON size with escapes and spaces, plus the nulls and pattern text that providers are sent."""
    text = dump_json(value)
    if not text.isascii():
        text = json.dumps(value, separators=(",", ":"))
    overhead = 6 * text.count('"type"') + 9 * text.count('"pattern"')
    if union_count := text.count('"anyOf"'):  # An `anyOf` without null is wrapped in another.
        overhead += 24 * max(0, union_count - text.count('{"type":"null"}'))
    return len(text) + text.count(",") + text.count(":") + overhead


def _drop_trailing_arguments(schema: Schema, excess: int) -> None:
    """Save `excess` bytes: reduce optional arguments to their type, then remove them, then the required ones."""
    properties, required = schema["properties"], dict.fromkeys(schema.get("required", ()))
    for is_required in (False, True):
        names = [name for name in reversed(properties) if (name in required) == is_required]
        for name in names:
            if excess <= 0:
                return
            original, properties[name] = properties[name], _reduce_to_type(properties[name])
            excess -= estimate_size(original) - estimate_size(properties[name])
        for name in names:
            if excess <= 0:
                break
            excess -= estimate_size({name: properties.pop(name)}) + (estimate_size(name) if is_required else 0)
            required.pop(name, None)
            schema["additionalProperties"] = True
    if "required" in schema:
        schema["required"] = list(required)


class _DetailLevel(NamedTuple):
    depth: int
    """How many levels of nested objects list their properties."""
    argument_description_chars: int
    nested_description_chars: int
    max_enum_values: int


DETAIL_LEVELS = (
    _DetailLevel(10, 600, 240, 1000),
    _DetailLevel(6, 400, 70, 400),
    _DetailLevel(4, 300, 0, 60),
    _DetailLevel(3, 200, 0, 30),
    _DetailLevel(2, 160, 0, 20),
    _DetailLevel(1, 120, 0, 20),
    _DetailLevel(0, 60, 0, 10),
)


class _TooManySchemas(Exception):
    """The argument needs more subschemas than the renderer may emit."""


@dataclass(slots=True)
class _SchemaRenderer:
    """Renders one argument at one detail level, with its references inlined."""

    shapes: SchemaNormalizer
    detail: _DetailLevel
    remaining: int
    keyword_cache: dict[int, Schema]
    """Each shape's rendered keywords at this detail level, shared between renderers."""
    shows_discriminators: bool
    ancestors: list[int] = field(default_factory=list)

    def render_schema(self, raw: Any, depth: int, text: str = "", union: Discriminator | None = None) -> Schema:
        """`union` is the discriminator of the union that `raw` is a variant of."""
        self.remaining -= 1
        if self.remaining < 0:
            raise _TooManySchemas
        shape = self.shapes.of(raw)
        if id(shape) in self.ancestors or len(self.ancestors) > MAX_RENDER_DEPTH:
            return _reduce_to_type(shape)
        if id(shape) not in self.keyword_cache:
            self.keyword_cache[id(shape)] = self.render_keywords(shape)
        schema = self.keyword_cache[id(shape)].copy()
        text = text or self.shapes.get_description(raw)
        if not text and len(shape.get("enum", ())) == 1:
            text = shape.get("title", "")
        max_chars = self.detail.nested_description_chars if self.ancestors else self.detail.argument_description_chars
        if text and max_chars and (text := truncate_description(text, max_chars)):
            schema["description"] = f"{text} {schema['description']}" if "description" in schema else text
        if shape.get("type") in SCALAR_TYPES and "anyOf" not in shape:
            return schema
        self.ancestors.append(id(shape))
        if "items" in shape or "array" in get_types(shape):  # Gemini rejects an array without `items`.
            schema["items"] = {} if "prefixItems" in shape else self.render_schema(shape.get("items"), depth)
        if "prefixItems" in shape:
            schema["prefixItems"] = [self.render_schema(item, depth) for item in shape["prefixItems"]]
        if "properties" in shape:
            schema.setdefault("type", "object")
        if depth > 0:
            self.add_properties(shape, schema, depth - 1)
        own = shape.get("discriminator") if self.shows_discriminators else None
        if depth > 0 and union and ("properties" in shape or "anyOf" not in shape):
            _describe_discriminator(shape, schema, union.name, union.get_values(raw))
        elif depth > 0 and own and own.name in schema.get("properties", ()):
            _describe_discriminator(shape, schema, own.name, own.get_values(raw, is_variant=False))
        if "anyOf" in shape and "enum" not in shape:
            variants = [self.render_schema(variant, depth, union=own) for variant in shape["anyOf"]]
            schema = self.add_variants(schema, variants)
        self.ancestors.pop()
        return schema

    def render_keywords(self, shape: Schema) -> Schema:
        schema = {key: value for key, value in shape.items() if key in _COPIED_KEYWORDS and _is_informative(key, value)}
        values = shape.get("enum", ())
        if len(values) > self.detail.max_enum_values:
            examples = truncate_description(", ".join(map(str, values[:8])), 200)
            schema["description"] = f"One of {len(values)} values, such as {examples}"
        elif values:
            schema["enum"] = list(values)
        return schema

    def add_properties(self, shape: Schema, schema: Schema, depth: int) -> None:
        if "properties" in shape or "required" in shape:
            properties, required = self.shapes.get_writable_properties(shape)
            if properties:
                schema["properties"] = {name: self.render_schema(raw, depth) for name, raw in properties.items()}
            if required:
                schema["required"] = required
        if shape.get("additionalProperties") and "patternProperties" not in shape:
            schema["additionalProperties"] = self.render_schema(shape["additionalProperties"], depth) or True

    def add_variants(self, schema: Schema, variants: list[Schema]) -> Schema:
        if not all(variants):
            return schema
        if not any("properties" in variant for variant in variants):
            variants = list({repr(variant): variant for variant in variants}.values())
        if len(variants) == 1 and schema.keys() & variants[0].keys() <= {"description", "type"}:
            return variants[0] | schema
        return schema | {"anyOf": variants}


def _describe_discriminator(shape: Schema, schema: Schema, name: str, values: list[str]) -> None:
    """Add `values` to the description of the property `name`, unless its own `enum` says as much."""
    properties = schema.get("properties", {})
    if not values or (name not in properties and shape.get("additionalProperties") is False):
        return
    rendered = properties.get(name, {})
    if "enum" not in rendered or set(values) < set(map(str, rendered["enum"])):
        text = truncate_description(f"Set to {' or '.join(map(dump_json, values))}.", 400)
        rendered = rendered | {"description": f"{text} {rendered.get('description', '')}".strip()}
        schema["properties"] = properties | {name: rendered}


def _reduce_to_type(shape: Schema) -> Schema:
    schema: Schema = {"type": shape["type"]} if "type" in shape else {}
    return schema | {"items": {}} if "array" in get_types(shape) else schema


def truncate_description(text: str, max_chars: int) -> str:
    """Strip link targets and tags, and truncate to about `max_chars`, at a sentence end if one is near."""
    text = text[: 3 * max_chars]
    if "](" in text or "</" in text:
        text = _LINK_OR_TAG.sub(lambda match: match[1] or "", text)
    if "  " in text or not text.isprintable():
        text = " ".join(text.split())
    text = text.strip()
    if len(text) <= max_chars:
        return text
    sentence_end = text.rfind(". ", max_chars // 2, max_chars + 1)
    return text[: sentence_end + 1] if sentence_end > 0 else text[:max_chars].rsplit(" ", 1)[0] + "..."


def _is_informative(key: str, value: Any) -> bool:
    if key == "pattern":
        return len(value) <= 120
    if key == "format":
        return value not in ("int32", "int64", "float", "double")
    if key in BOUND_KEYWORDS:
        return bool(abs(value) < MAX_SHOWN_BOUND)
    return key != "maxLength" or value < 2000
