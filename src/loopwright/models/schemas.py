"""Tool schemas in a form that every provider accepts. Arguments are still checked against the originals."""

import json
from functools import lru_cache
from typing import Any

from loopwright.core.tool import Schema, ToolSpec
from loopwright.utils.json_references import resolve_pointer
from loopwright.utils.json_values import to_json

SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"}
SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
NEGATING_KEYWORDS = {"oneOf", "not", "if"}
UNSUPPORTED_ROOT_KEYWORDS = {"$schema", "$ref", "oneOf", "anyOf", "allOf", "enum", "const", "not"}


def encode_tools(specs: tuple[ToolSpec, ...], nullable: bool) -> bytes:
    """Return the `tools` of a request. With `nullable`, each optional argument may also be null."""
    return b"[%s]" % b",".join(_encode_tool(spec, nullable) for spec in specs)


@lru_cache(maxsize=128)
def format_tools(specs: tuple[ToolSpec, ...], nullable: bool) -> Any:
    return json.loads(encode_tools(specs, nullable))


def normalize_tool_schema(parameters: Schema, nullable: bool = False) -> Schema:
    flat = _flatten_to_object(parameters, parameters)
    normalized: Schema = _make_portable(flat, nullable, may_loosen=not _has_negation(flat))
    return normalized


@lru_cache(maxsize=4096)
def _encode_tool(spec: ToolSpec, nullable: bool) -> bytes:
    parameters = normalize_tool_schema(spec.parameters, nullable)
    function = {"name": spec.name, "description": spec.description or spec.name, "parameters": parameters}
    return to_json({"type": "function", "function": function}).encode()


def _flatten_to_object(schema: Any, root: Schema, visited: tuple[str, ...] = ()) -> Schema:
    """Return an object schema that admits whatever `schema` does. Claude and OpenAI refuse root alternatives."""
    schema = schema if isinstance(schema, dict) else {}
    parts = [_flatten_to_object(part, root, visited) for part in schema.get("allOf", ())]
    if (reference := schema.get("$ref")) and reference not in visited:
        target = resolve_pointer(root, reference.partition("#")[2])
        parts.append(_flatten_to_object(target, root, (*visited, reference)))
    for choices in filter(None, (schema.get("oneOf"), schema.get("anyOf"))):
        parts.append(_merge_alternatives([_flatten_to_object(choice, root, visited) for choice in choices]))

    merged = {key: value for key, value in schema.items() if key not in UNSUPPORTED_ROOT_KEYWORDS}
    merged |= {"type": "object", "properties": dict(schema.get("properties", {}))}
    for part in parts:
        for name, added in part["properties"].items():
            existing = merged["properties"].get(name)
            merged["properties"][name] = (
                added | existing if isinstance(existing, dict) and isinstance(added, dict) else added
            )
        if required := part.get("required"):
            merged["required"] = list(dict.fromkeys([*merged.get("required", ()), *required]))
    return merged


def _merge_alternatives(choices: list[Schema]) -> Schema:
    variants_by_name: dict[str, dict[str, Any]] = {}
    for choice in choices:
        for name, subschema in choice["properties"].items():
            variants_by_name.setdefault(name, {})[to_json(subschema)] = subschema
    distinct = {name: list(variants.values()) for name, variants in variants_by_name.items()}
    properties = {name: options[0] if len(options) == 1 else {"anyOf": options} for name, options in distinct.items()}
    required = [choice.get("required", ()) for choice in choices]
    return {"properties": properties, "required": [key for key in required[0] if all(key in keys for keys in required)]}


def _has_negation(node: Any) -> bool:
    """Whether loosening a subschema could make `node` stricter, as when two choices of a `oneOf` overlap."""
    if isinstance(node, list):
        return any(map(_has_negation, node))
    if not isinstance(node, dict):
        return False
    inner = [node[key] for key in node.keys() & SUBSCHEMA_KEYWORDS]
    inner += [child for key in node.keys() & SCHEMA_MAP_KEYWORDS for child in node[key].values()]
    return not NEGATING_KEYWORDS.isdisjoint(node) or _has_negation(inner)


def _make_portable(node: Any, nullable: bool, may_loosen: bool) -> Any:
    if isinstance(node, list):
        return [_make_portable(item, nullable, may_loosen) for item in node]
    if not isinstance(node, dict):
        return node
    schema = dict(node)
    for key in node.keys() & SUBSCHEMA_KEYWORDS:
        schema[key] = _make_portable(node[key], nullable, may_loosen)
    for key in node.keys() & SCHEMA_MAP_KEYWORDS:
        schema[key] = {name: _make_portable(child, nullable, may_loosen) for name, child in node[key].items()}

    # Providers compile a pattern in dialects of their own, and refuse the whole request if that fails.
    if may_loosen and isinstance(schema.get("pattern"), str):
        schema["description"] = f"{schema.get('description') or ''} Pattern: {schema.pop('pattern')}".lstrip()
    # Gemini refuses an array without `items`.
    if "array" in _get_types(schema) and not isinstance(schema.get("items"), dict):
        positions = schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems")
        schema["items"] = {"anyOf": positions} if positions else {}
    if nullable and "properties" in schema:
        required = set(schema.get("required") or ())
        schema["properties"] = {
            name: child if name in required else _allow_null(child) for name, child in schema["properties"].items()
        }
    return schema


def _allow_null(schema: Any) -> Any:
    if not isinstance(schema, dict) or {"type": "null"} in schema.get("anyOf", ()):
        return schema
    if schema.keys() & {"$ref", "const", "oneOf", "anyOf", "allOf", "not"}:
        return {"anyOf": [schema, {"type": "null"}]}
    widened = dict(schema)
    if "type" in schema and "null" not in _get_types(schema):
        widened["type"] = [*_get_types(schema), "null"]
    if "enum" in schema and None not in schema["enum"]:
        widened["enum"] = [*schema["enum"], None]
    return widened


def _get_types(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]
