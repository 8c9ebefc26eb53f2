"""Builds the unpruned schema that a call's arguments are validated against."""

from collections import deque
from functools import lru_cache
from typing import Any

import jsonschema_rs

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Schema
from loopwright.tools.openapi.coercion import logger
from loopwright.tools.openapi.schemas import (
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    SchemaNormalizer,
)
from loopwright.utils.json_references import IN_PLACE_APPLICATORS, References

# The sum of the definitions' heights bounds the longest path through them, and the validator crashes on a very long
# one. Beyond this sum, the most distant definitions validate only `type`.
MAX_TOTAL_HEIGHT = 600
_ANNOTATION_KEYWORDS = ("description", "title", "readOnly", "discriminator")


def build_validation_schema(shapes: SchemaNormalizer, root: Schema) -> Schema:
    """Return `root` as a self-contained schema, with the schemas that it references under `$defs`."""
    schema = _SchemaBuilder(shapes).build_schema(root)
    # The API validates circular constraints.
    for cyclic_schema in References(schema).find_unsafe_schemas() if "$defs" in schema else ():
        for key in ("$ref", *IN_PLACE_APPLICATORS):
            cyclic_schema.pop(key, None)
    return schema


@lru_cache(maxsize=4096)
def _is_valid_pattern(pattern: str) -> bool:
    try:
        jsonschema_rs.Draft202012Validator({"pattern": pattern})
    except ValueError:
        return False
    return True


class _SchemaBuilder:
    def __init__(self, shapes: SchemaNormalizer) -> None:
        self.shapes = shapes
        self.names: dict[int, str] = {}
        self.pending: deque[tuple[str, Schema]] = deque()
        self.height = 0

    def build_schema(self, root: Schema) -> Schema:
        schema = self.expand_shape(root, 0)
        definitions: dict[str, Schema] = {}
        total_height = self.height
        while self.pending:
            name, shape = self.pending.popleft()
            self.height = 0
            if total_height >= MAX_TOTAL_HEIGHT:
                shape = {"type": shape["type"]} if "type" in shape else {}
            definitions[name] = self.expand_shape(shape, 1)
            total_height += self.height
        return schema | {"$defs": definitions} if definitions else schema

    def build_subschema(self, raw: Any, depth: int) -> Schema | bool:
        if isinstance(raw, bool):
            return raw
        try:
            shape = self.shapes.of(raw)
            if "required" in shape:
                self.shapes.get_writable_properties(shape)  # Resolves the properties now, inside this try block.
        except ConfigError as error:  # Below the depth shown to the model, so possibly first resolved during a run.
            logger.warning("%s That part of the arguments is not validated.", error)
            return True
        is_shared = isinstance(raw, dict) and ("$ref" in raw or "allOf" in raw)
        if not is_shared or (shape.keys().isdisjoint(SUBSCHEMA_KEYWORDS) and len(shape.get("enum", ())) < 100):
            return self.expand_shape(shape, depth)
        if id(shape) not in self.names:
            self.names[id(shape)] = f"schema{len(self.names) + 1}"
            self.pending.append((self.names[id(shape)], shape))
        # Restrictions and policy rules read `type` and `default` from the argument itself.
        inlined: Schema = {key: shape[key] for key in ("type", "default") if key in shape}
        return {"$ref": f"#/$defs/{self.names[id(shape)]}", **inlined}

    def expand_shape(self, shape: Schema, depth: int) -> Schema:
        schema: Schema = {}
        if not all(map(_is_valid_pattern, shape.get("patternProperties", ()))):
            shape = shape | {"patternProperties": {"": {}}}
        for key, value in shape.items():
            if key in SCHEMA_KEYWORDS:
                schema[key] = self.build_subschema(value, depth + 1)
            elif key in SCHEMA_LIST_KEYWORDS:
                schema[key] = [self.build_subschema(raw, depth + 1) for raw in value]
            elif key in SCHEMA_MAP_KEYWORDS:
                schema[key] = {name: self.build_subschema(raw, depth + 1) for name, raw in value.items()}
            elif key not in _ANNOTATION_KEYWORDS and (key != "pattern" or _is_valid_pattern(value)):
                schema[key] = value
        if not SUBSCHEMA_KEYWORDS.isdisjoint(shape):
            self.height = max(self.height, depth)
        if "required" in shape and depth > 0:
            schema["required"] = self.shapes.get_writable_properties(shape)[1]
            if shape.get("additionalProperties") is False:
                schema["properties"] = {name: {} for name in schema["required"]} | schema.get("properties", {})
        return schema
