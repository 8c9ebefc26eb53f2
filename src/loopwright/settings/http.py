"""The settings of an `http` connection: an API whose operations are written in the agent file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from loopwright.core.errors import suggest_name
from loopwright.settings.base import Section, create_key_error
from loopwright.settings.openapi import Auth, Headers, SingleLine

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_LOCATIONS = ("path", "query", "header", "cookie")
_PARAMETER_KEYS = ("in", "required", "description", "style", "explode", "allowReserved", "x-multi-segment")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_CONTAINER_KEYWORDS: dict[str, tuple[Any, str]] = {
    "properties": (dict, "a mapping"),
    "enum": (list, "a list"),
    "required": (list | bool, "a list of names, or true"),
}
_SCHEMA_KEYWORDS = (
    *("type", "title", "description", "format", "enum", "const", "default", "example", "examples", "nullable"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "properties", "required", "minProperties", "maxProperties"),
    *("discriminator", "xml", *_SUBSCHEMA_KEYWORDS),
)


def _parse_schema(value: Any, label: str) -> dict[str, Any]:
    """Expand a bare type name. Refuse a mistyped keyword or type, which a description's reader would ignore."""
    if not isinstance(value, dict | str | None):
        raise ValueError(f'{label} must be a type, such as "string", or a JSON Schema')
    schema: dict[str, Any] = {"type": value} if isinstance(value, str) else dict(value or {})
    for key, item in schema.items():
        items = item if isinstance(item, list) else [item]
        if key not in _SCHEMA_KEYWORDS:
            raise ValueError(f'{label} has the unsupported keyword "{key}".{suggest_name(str(key), _SCHEMA_KEYWORDS)}')
        if key == "type" and not all(name in _TYPES for name in items):
            raise ValueError(f'{label} has the type "{item}". The types are: {", ".join(_TYPES)}')
        if key in _CONTAINER_KEYWORDS and not isinstance(item, _CONTAINER_KEYWORDS[key][0]):
            raise ValueError(f"{key} of {label} must be {_CONTAINER_KEYWORDS[key][1]}")
        if key == "properties":
            schema[key] = {name: _parse_schema(child, f'"{name}"') for name, child in item.items()}
        elif key in _SUBSCHEMA_KEYWORDS and not isinstance(item, bool):
            parsed = [_parse_schema(child, f"{key} of {label}") for child in items]
            schema[key] = parsed if isinstance(item, list) else parsed[0]
    return schema


def _is_schema(value: dict[str, Any]) -> bool:
    """Whether `value` is a JSON Schema, as opposed to a map from names to schemas."""
    if value.get("type") in ("object", "array") or isinstance(value.get("properties"), dict):
        return True
    is_map = all(isinstance(item, dict | None) or item in _TYPES for item in value.values())
    return value.keys() <= {"type"} if is_map else value.keys() <= set(_SCHEMA_KEYWORDS)


class HTTPOperation(Section):
    method: Annotated[
        Literal["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY"],
        BeforeValidator(lambda value: str(value).strip().upper()),
    ] = "GET"
    """The HTTP method, which also sets the tool's class."""
    path: SingleLine
    """What follows `base_url`, such as `/orders/{id}`."""
    description: str = ""
    """What the model reads about the operation."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """By name: a type or a JSON Schema, with optional `required` and `in`. Default location: the path, or the query."""
    body: Any = None
    """A JSON Schema, or the properties by name."""
    content_type: SingleLine = "application/json"
    """The body's media type."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _parse_parameters(cls, value: Any) -> Any:
        """Return OpenAPI parameters by name. A list of these, and an object's schema, are accepted too."""
        required: list[str] = []
        if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
            value = {item["name"]: {key: item[key] for key in item if key != "name"} for item in value}
        elif isinstance(value, dict) and value.get("type", "object") == "object" and "properties" in value:
            value, required = value["properties"], value.get("required") or []
        if not isinstance(value, dict):
            return value
        parameters = {}
        for name, item in value.items():
            schema = dict(item) if isinstance(item, dict) else {"schema": item}
            own_keys = [key for key in _PARAMETER_KEYS if key in schema and not isinstance(schema[key], list)]
            parameter = {"required": name in required} | {key: schema.pop(key) for key in own_keys}
            if parameter.get("in", "query") not in _LOCATIONS:
                raise create_key_error(name, f'"{name}": `in` must be one of {", ".join(_LOCATIONS)}.')
            schema = schema["schema"] if schema.keys() == {"schema"} else schema
            parameters[name] = parameter | {"schema": _parse_schema(schema or "string", f'"{name}"')}
        return parameters

    @field_validator("body")
    @classmethod
    def _parse_body(cls, value: Any) -> Any:
        if isinstance(value, dict) and not _is_schema(value):
            value = {"type": "object", "properties": value}
        return None if value is None else _parse_schema(value, "the body")

    @model_validator(mode="after")
    def _validate_path(self) -> Self:
        if "://" in self.path.partition("?")[0]:
            raise create_key_error("path", "path is what follows base_url, such as /orders/{id}, and not a URL.")
        for name, parameter in self.parameters.items():
            if parameter.get("in") == "path" and f"{{{name}}}" not in self.path:
                raise create_key_error("path", f'path lacks "{{{name}}}", which is declared as a path parameter.')
        if "content_type" in self.model_fields_set and self.body is None:
            raise create_key_error("content_type", "content_type needs `body`.")
        return self


class HTTPService(Section):
    base_url: SingleLine
    """What precedes each operation's path."""
    operations: dict[str, HTTPOperation] = Field(min_length=1)
    """The operations, by name."""
    auth: Auth | None = None
    """The credential, as for an OpenAPI connection."""
    headers: Headers = Field(default_factory=dict, repr=False)
    """Sent with every request."""


class HTTPSettings(Section):
    http: HTTPService
    """The API. Its keys `base_url`, `auth` and `headers` may also stand beside `http`."""

    @model_validator(mode="before")
    @classmethod
    def _nest_sibling_keys(cls, data: Any) -> Any:
        """An OpenAPI connection has these keys at its top level, so they are accepted there."""
        if not isinstance(data, dict) or not isinstance(data.get("http"), dict):
            return data
        siblings = {key: data[key] for key in ("base_url", "baseUrl", "auth", "headers") if key in data}
        for key in siblings.keys() & data["http"].keys():
            raise create_key_error(key, f'"{key}" is given both in `http` and beside it. Keep one.')
        return {key: data[key] for key in data if key not in siblings} | {"http": data["http"] | siblings}
