"""Flattens an operation's parameters and body into the arguments of a tool."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from loopwright.core.tool import Schema
from loopwright.tools.openapi.coercion import as_dict, as_list, as_text
from loopwright.tools.openapi.operations import NameAllocator
from loopwright.tools.openapi.parameters import Field, RequestBody, get_media_kind, is_valid_media_type
from loopwright.tools.openapi.schemas import SchemaNormalizer, get_types
from loopwright.utils.json_values import to_json

IsHidden = Callable[[str, str, str, bool], bool]
"""Takes a field's location, name and description, and whether the body is a form."""

WHOLE_BODY = "whole_body"
FILE_SCHEMA: Schema = {
    "description": "A file: its text, or an object.",
    "type": ["string", "object"],
    "properties": {
        "filename": {"type": "string"},
        "content": {"type": "string"},
        "encoding": {"enum": ["utf-8", "base64"], "description": "How content is written. Default: utf-8."},
        "content_type": {"type": "string"},
    },
    "required": ["content"],
    "additionalProperties": False,
}
FILE_LIST_SCHEMA: Schema = {"type": "array", "items": FILE_SCHEMA}

# Anthropic rejects a request if any argument name does not match this.
_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

_IDEMPOTENCY_HEADER = re.compile(r"[\w-]*idempoten(cy|ce|t)([_-]?(key|token|id))?|paypal-request-id", re.IGNORECASE)

_CONSTRAINT_KEYWORDS = ("anyOf", "allOf", "then", "else", "if", "not")
# Body constraints that are circular, or have more parts than this, are left for the API to enforce.
MAX_CONSTRAINT_PARTS = 200
MAX_UNION_DEPTH = 3


class Signature:
    def __init__(
        self,
        shapes: SchemaNormalizer,
        parameters: list[Field],
        body: RequestBody | None,
        is_hidden: IsHidden,
        lock_format: int,
    ) -> None:
        self._lock_format = lock_format
        self._shapes = shapes
        self.body = body
        self._body_shape = shapes.of(body.schema) if body else {}
        self.is_flat = False
        self.additional_properties: Any = False
        """The schema of undeclared body properties, or False if none are allowed."""
        self.file_properties: dict[str, Schema] = {}
        """The schemas of the body's properties that hold files."""
        self.idempotency_headers = [
            field
            for field in parameters
            if lock_format > 1 and field.location == "header" and _IDEMPOTENCY_HEADER.fullmatch(field.name)
        ]
        fields = [*parameters, *(self._build_body_fields(body) if body else ())]
        has_form = body is not None and (body.kind != "json" or body.multipart_variant is not None)
        self.hidden = [field for field in fields if is_hidden(field.location, field.name, field.description, has_form)]
        self.hidden += self.idempotency_headers
        self.fields = _assign_argument_names([field for field in fields if field not in self.hidden])
        self.sends_empty_body = self.is_flat and body and (body.required or not self._body_shape.get("required"))
        self.accept_header = ""
        """The default of a declared Accept parameter, which some APIs use for versioning."""
        for field in self.hidden:
            if (field.location, field.name.lower()) == ("header", "accept"):
                value = as_text(_get_implied_value(shapes.of(field.schema), field))
                self.accept_header = value if is_valid_media_type(value) else ""
        self.defaults = {
            name: value
            for name, field in self.fields.items()
            if (field.location == "header" or field.name == "api-version")
            and (value := _get_implied_value(shapes.of(field.schema), field)) is not None
        }
        """Values sent when the model omits them. APIs declare their version this way."""

    def apply_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: value for name, value in self.defaults.items() if arguments.get(name) is None}

    def build_idempotency_headers(self, key: str) -> dict[str, str]:
        headers = {}
        for field in self.idempotency_headers:
            max_length = self._shapes.of(field.schema).get("maxLength", len(key))
            headers[field.name] = key if len(key) <= max_length else sha256(key.encode()).hexdigest()[:max_length]
        return headers

    def build_model_schema(self) -> Schema:
        properties = {name: field.schema for name, field in self.fields.items()}
        required = [name for name, field in self.fields.items() if field.required and name not in self.defaults]
        additional = self.additional_properties
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": additional}

    def get_descriptions(self) -> dict[str, str]:
        descriptions = {}
        for name, field in self.fields.items():
            text = field.description
            if name != field.name and field.location != WHOLE_BODY:
                text = f'The {field.location}\'s "{field.name}". {text}'
            descriptions[name] = f"In the form {field.resource_pattern}. {text}" if field.resource_pattern else text
        return descriptions

    def build_validation_schema(self) -> Schema:
        schema = self.build_model_schema()
        if not self.is_flat or self.body is None:
            return schema
        names = {field.name: name for name, field in self.fields.items() if field.location == "body"}
        files = self.file_properties if self._lock_format > 1 else {}
        constraints = _translate_constraints(self._shapes, self._body_shape, names, files)
        if not self.body.required and names:
            # The constraints of an optional body apply only if one of its properties is given.
            required_names = [name for name in schema["required"] if self.fields[name].location == "body"]
            schema["required"] = [name for name in schema["required"] if self.fields[name].location != "body"]
            if required_names or constraints:
                is_absent = {"properties": dict.fromkeys(names.values(), False)}
                constraints = {"if": is_absent, "else": {"allOf": [constraints], "required": required_names}}
        return schema | constraints

    def _build_body_fields(self, body: RequestBody) -> list[Field]:
        shape = self._body_shape
        is_object = get_types(shape) in ([], ["object"], ["object", "null"])
        if body.kind == "raw":
            is_text = body.media_type.startswith("text/") or "xml" in body.media_type or "json" in body.media_type
            text = f"{body.description} Sent as {body.media_type}.".strip()
            return [Field("body", WHOLE_BODY, {"type": "string"} if is_text else FILE_SCHEMA, body.required, text)]
        if body.kind == "multipart" and not is_object:
            file_schema = FILE_LIST_SCHEMA if "array" in get_types(shape) else FILE_SCHEMA
            self.file_properties = {"file": file_schema}
            return [Field("file", "body", file_schema, required=True)]
        form = body if body.kind == "multipart" else body.multipart_variant
        is_empty = shape.get("additionalProperties") is False and not shape.keys() & {"anyOf", "patternProperties"}
        if not is_object or not (shape.get("properties") or is_empty):
            if form and is_object and self._lock_format > 1:
                self._find_files(form, collect_properties(self._shapes, self._shapes.of(form.schema)))
            schema = self._add_files(body.schema) if self.file_properties else body.schema or {"type": "object"}
            return [Field("body", WHOLE_BODY, schema, body.required, body.description)]

        self.is_flat = True
        self.additional_properties = "patternProperties" in shape or shape.get("additionalProperties", False)
        required = dict.fromkeys(self._shapes.get_writable_properties(shape)[1])
        properties = collect_properties(self._shapes, shape)
        properties |= {name: {} for name in required if name not in properties}
        if form:
            form_shape = self._shapes.of(form.schema)
            parts = collect_properties(self._shapes, form_shape)
            if self._lock_format == 1:
                parts = self._shapes.get_writable_properties(form_shape)[0]
            self._find_files(form, parts | properties)
            requires_file = self.file_properties.keys() & form_shape.get("required", ())
            if requires_file and form is not body and self._lock_format > 1:
                # The form's file takes the place of a JSON property, such as `image` for `image_url`.
                required = {name: None for name in required if name in parts}
            properties |= {name: parts[name] for name in self.file_properties if name not in properties}
        descriptions = {name: self._shapes.get_description(raw) for name, raw in properties.items()}
        if "discriminator" in shape and self._lock_format > 1 and (name := shape["discriminator"].name) in properties:
            descriptions[name] = f"{self._describe_variants(shape)} {descriptions[name]}".strip()
        return [
            Field(name, "body", self.file_properties.get(name, raw), name in required, descriptions[name])
            for name, raw in properties.items()
        ]

    def _describe_variants(self, shape: Schema) -> str:
        """The variants' properties are offered side by side, so say which of them go with each discriminator value."""
        discriminator, variants = shape["discriminator"], []
        for variant in shape.get("anyOf", ()):
            properties = self._shapes.get_writable_properties(self._shapes.of(variant))[0]
            declared = self._shapes.of(properties.get(discriminator.name)).get("enum", ())
            values = declared if len(declared) == 1 else discriminator.get_values(variant)
            names = ", ".join(name for name in properties if name not in shape.get("properties", ()))
            if values:
                variants.append(" or ".join(map(to_json, values)) + (f" (with {names})" if names else ""))
        values = discriminator.get_values(self.body and self.body.schema, is_variant=False)
        return f"One of: {', '.join(variants or map(to_json, values))}." if variants or values else ""

    def _find_files(self, form: RequestBody, properties: dict[str, Any]) -> None:
        for name, raw in properties.items():
            if schema := self._get_file_schema(form, name, raw):
                self.file_properties[name] = schema

    def _add_files(self, raw: Any, ancestors: tuple[int, ...] = ()) -> Any:
        """Return the union `raw` with the file properties declared at its top, and allowed in each variant."""
        shape = self._shapes.of(raw)
        if id(shape) in ancestors or len(ancestors) > MAX_UNION_DEPTH:
            return raw
        properties, is_closed = shape.get("properties", {}), shape.get("additionalProperties") is False
        allowed: Schema = {name: {} for name in self.file_properties if name in properties or is_closed}
        schema = shape | {"properties": properties | (allowed if ancestors else self.file_properties)}
        for key in shape.keys() & {"anyOf", "allOf"}:
            schema[key] = [self._add_files(variant, (*ancestors, id(shape))) for variant in shape[key]]
        return schema

    def _get_file_schema(self, form: RequestBody, name: str, raw: Any) -> Schema | None:
        """Return the argument schema of a multipart property that holds files, and otherwise None."""
        shape = self._shapes.of(raw)
        variants = [shape, *map(self._shapes.of, shape.get("anyOf", ()))]
        if any(self._shapes.of(variant.get("items")).get("format") == "binary" for variant in variants):
            return FILE_LIST_SCHEMA
        media_type = as_text(as_dict(form.encoding.get(name)).get("contentType"))
        is_untyped_part = not shape and media_type and get_media_kind(media_type) == "raw"  # OpenAPI 3.1's convention.
        is_file = is_untyped_part or any(variant.get("format") == "binary" for variant in variants)
        return FILE_SCHEMA if is_file else None


def _assign_argument_names(fields: list[Field]) -> dict[str, Field]:
    """The first field with a name keeps it. Later ones are prefixed with their location, as in `body_name`."""
    declared = {field.name: field for field in fields}
    if len(declared) == len(fields) and all(map(_PORTABLE_NAME.fullmatch, declared)):
        return declared
    allocator = NameAllocator()
    named: dict[str, Field] = {}
    for field in fields:
        name = field.name
        if not _PORTABLE_NAME.fullmatch(name) or name in named:
            name = name.replace("<", "_lt").replace(">", "_gt")
            name = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:50] or "argument"
            if name in declared:
                name = f"{'request' if field.location == WHOLE_BODY else field.location}_{name}"
            name = allocator.allocate(name, reserved=declared)
        named[name] = field
    return named


def _get_implied_value(shape: Schema, field: Field) -> Any:
    sole_value = shape["enum"][0] if field.required and len(shape.get("enum", ())) == 1 else None
    return shape.get("default", sole_value)


def collect_properties(shapes: SchemaNormalizer, shape: Schema) -> dict[str, Any]:
    """Return the writable properties of `shape`, followed by those that only its variants declare."""
    schemas: dict[str, list[Any]] = {}
    parts, seen = [shape], {id(shape)}
    for part in parts:
        for variant in (shapes.of(raw) for key in ("anyOf", "allOf", "then", "else") for raw in as_list(part.get(key))):
            if id(variant) not in seen:
                seen.add(id(variant))
                parts.append(variant)
                for name, raw in shapes.get_writable_properties(variant)[0].items():
                    schemas.setdefault(name, []).append(raw)
    properties = shapes.get_writable_properties(shape)[0]
    merged = {name: variants[0] if len(variants) == 1 else {"anyOf": variants} for name, variants in schemas.items()}
    return properties | {name: raw for name, raw in merged.items() if name not in properties}


def _translate_constraints(shapes: SchemaNormalizer, body: Schema, names: dict[str, str], files: Schema) -> Schema:
    """Restate the constraints across `body`'s properties for the arguments. `names` maps property to argument."""
    part_count = 0

    def translate_part(raw: Any) -> Schema:
        nonlocal part_count
        part_count += 1
        if part_count > MAX_CONSTRAINT_PARTS:
            return {}
        shape = shapes.of(raw)
        properties, required = shapes.get_writable_properties(shape)
        return {
            "properties": {
                names[name]: files.get(name, schema) for name, schema in properties.items() if name in names
            },
            "required": [names[name] for name in required if name in names],
            **translate_keywords(shape),
        }

    def translate_keywords(shape: Schema) -> Schema:
        constraints: Schema = {}
        for key in filter(shape.__contains__, _CONSTRAINT_KEYWORDS):
            value = shape[key]
            constraints[key] = list(map(translate_part, value)) if isinstance(value, list) else translate_part(value)
        if "not" in constraints and not any(constraints["not"].values()):  # An empty `not` would reject every call.
            del constraints["not"]
        for name, dependents in shape.get("dependentRequired", {}).items():
            if name in names:
                arguments = [names[dependent] for dependent in dependents if dependent in names]
                constraints.setdefault("dependentRequired", {})[names[name]] = arguments
        return constraints

    constraints = translate_keywords(body)
    return constraints if part_count <= MAX_CONSTRAINT_PARTS else {}
