"""Reads an operation's parameters, body and media types into one model for Swagger 2.0 and OpenAPI 3."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from loopwright.tools.openapi.coercion import as_dict, as_list, as_text, dump_json, is_true, logger
from loopwright.tools.openapi.description import Description
from loopwright.tools.openapi.operations import Endpoint, find_placeholders, strip_unsent_parts
from loopwright.tools.openapi.schemas import SCALAR_TYPES
from loopwright.utils.json_references import resolve_pointer

_BODY_LOCATIONS = {"body", "formdata"}
_NON_PATH_LOCATIONS = {"query", "header", "cookie", "querystring"}
_LOCATIONS = {"path", *_NON_PATH_LOCATIONS, *_BODY_LOCATIONS}
_COLLECTION_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_QUERY_PAIR = re.compile(r"(?<=[?&])(?P<name>[^=&?{}/]++)=(?P<value>[^&]*+)&?")
_RESOURCE_PATTERN = re.compile(r"[\w-]+(?:/(?:[\w-]+|\*))+")  # A gRPC resource name, such as shelves/*/books/*.
_HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

DELIMITERS = {"spaceDelimited": " ", "tabDelimited": "\t", "pipeDelimited": "|"}
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
JSON = "application/json"
BINARY = "application/octet-stream"


@dataclass(slots=True)
class Field:
    """A parameter, a body property or the whole body. Instances are shared between operations: never mutate one."""

    name: str
    location: str
    schema: Any = None
    required: bool = False
    description: str = ""
    style: str = "form"
    """An OpenAPI style, or `json` for a value that is sent as JSON text."""
    explode: bool = True
    allow_reserved: bool = False
    resource_pattern: str = ""
    """For a gRPC resource name in the path, its required segments, such as `shelves/*/books/*`."""
    multi_segment: bool = False
    """Whether the description allows "/" in this path parameter."""
    item_delimiters: tuple[str, ...] = ()
    """For nested Swagger arrays, the delimiter of each inner level, outermost first."""
    form: "RequestBody | None" = None
    """For a `querystring` parameter, how its properties are encoded."""


@dataclass(frozen=True, slots=True)
class RequestBody:
    media_type: str
    schema: Any
    required: bool
    description: str = ""
    encoding: dict[str, Any] = field(default_factory=dict)
    media_types: tuple[str, ...] = ()
    """Every media type that the operation accepts."""
    multipart_variant: "RequestBody | None" = None
    """The multipart alternative to this body, used when a call includes a file."""

    @property
    def kind(self) -> str:
        return get_media_kind(self.media_type)

    def get_form_field(self, name: str) -> Field:
        """Return the serialization settings of the form property `name`."""
        encoding = as_dict(self.encoding.get(name))
        if "json" in as_text(encoding.get("contentType")) and not encoding.keys() & {"style", "explode"}:
            return Field(name, "body", style="json")
        style, explode, allow_reserved = _read_style("body", encoding)
        delimiters = tuple(map(str, as_list(encoding.get("x-item-delimiters"))))
        return Field(name, "body", None, False, "", style, explode, allow_reserved, item_delimiters=delimiters)


def _read_style(location: str, spec: dict[str, Any]) -> tuple[str, bool, bool]:
    style = as_text(spec.get("style") or ("simple" if location in ("path", "header") else "form"))
    return style, is_true(spec.get("explode", style in ("form", "cookie"))), is_true(spec.get("allowReserved", False))


FieldsByKey = dict[tuple[str, str], Field]
"""Keyed by (location, name)."""


class ParameterReader:
    """Caches each parameter declaration, since many operations repeat the same ones."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._cache: dict[str, FieldsByKey] = {}

    def read_inputs(self, endpoint: Endpoint) -> tuple[str, list[Field], RequestBody | None]:
        """Return the path template, the parameters and the request body."""
        declared: FieldsByKey = {}
        for node in (*as_list(endpoint.path_item.get("parameters")), *as_list(endpoint.spec.get("parameters"))):
            if (key := dump_json(node)) not in self._cache:
                self._cache[key] = self._read_declaration(node)
            declared |= self._cache[key]
        path = _deduplicate_query(endpoint.path, declared) if "?" in endpoint.path else endpoint.path

        # The template determines the path parameters: descriptions omit some and declare stale ones.
        fields = []
        for name, pattern in find_placeholders(path).items():
            undeclared = Field(name, "path", {"type": ["string", "integer"]}, True, style="simple", explode=False)
            declaration = declared.get(("path", name), undeclared)
            pattern = pattern or as_text(as_dict(declaration.schema).get("pattern")).strip("^$").replace("[^/]+", "*")
            is_resource_name = _RESOURCE_PATTERN.fullmatch(pattern)
            fields.append(replace(declaration, resource_pattern=pattern) if is_resource_name else declaration)
        fields += [parameter for parameter in declared.values() if parameter.location in _NON_PATH_LOCATIONS]
        if request_body := endpoint.spec.get("requestBody"):
            return path, fields, _read_request_body(self._description, self._description.resolve(request_body))
        parts = [parameter for parameter in declared.values() if parameter.location in _BODY_LOCATIONS]
        return path, fields, _read_swagger_body(self._description, endpoint, parts) if parts else None

    def _read_declaration(self, node: Any) -> FieldsByKey:
        description, declared = self._description, {}
        ref = as_dict(node).get("$ref")
        target = description.target(ref) if isinstance(ref, str) else None
        for spec in map(description.resolve, target if isinstance(target, list) else [node]):  # Bundlers accept a list.
            name, location = as_text(spec.get("name")), as_text(spec.get("in")).lower()
            if (location, name) == ("query", "api-version") and description.is_swagger:
                # Azure requires it on every call, but gives its value only in `info.version`.
                spec = {"default": as_dict(description.document.get("info")).get("version")} | spec
            is_valid = _HTTP_TOKEN.fullmatch(name) if location in ("header", "cookie") else name or location == "body"
            if location in _LOCATIONS and is_valid:
                parameter = _build_field(name, location, spec, description.is_swagger)
                declared[location, name.lower() if location == "header" else name] = parameter
            elif name:
                logger.warning("%s: parameter %r cannot be sent in %r. Skipping it.", description.name, name, location)
        return declared


def _deduplicate_query(path: str, declared: FieldsByKey) -> str:
    """Remove one copy of a query parameter that is both declared and in `path`. A value set by `path` wins."""
    path = strip_unsent_parts(path)
    for pair in reversed(list(_QUERY_PAIR.finditer(path))):
        name = pair["name"]
        if ("query", name) in declared and ("path", name) not in declared and pair["value"] in ("", f"{{{name}}}"):
            path = path[: pair.start()] + path[pair.end() :]
        else:
            declared.pop(("query", name), None)
    return path.rstrip("?&")


def _build_field(name: str, location: str, spec: dict[str, Any], is_swagger: bool) -> Field:
    if location in _BODY_LOCATIONS:  # `schema` keeps the whole declaration, to be merged into one body later.
        return Field(name, location, spec)
    if content := as_dict(spec.get("content")):
        media_type = min(content, key=_rank_media_type)
        schema = as_dict(content[media_type]).get("schema")
        style, explode, allow_reserved = "json" if get_media_kind(media_type) == "json" else "form", True, False
    else:
        schema = _get_parameter_schema(spec)
        style, explode, allow_reserved = _read_style(location, _convert_collection_format(spec) if is_swagger else spec)
    required, text = location == "path" or is_true(spec.get("required")), as_text(spec.get("description"))
    parameter = Field(name, location, schema, required, text, style, explode, allow_reserved)
    parameter.multi_segment = location == "path" and (allow_reserved or is_true(spec.get("x-multi-segment")))
    if is_swagger:
        parameter.item_delimiters = tuple(_list_item_delimiters(spec))
    if location == "querystring":
        parameter.form = RequestBody(
            FORM, schema, required, encoding=as_dict(as_dict(content.get(FORM)).get("encoding"))
        )
    return parameter


def _convert_collection_format(spec: dict[str, Any]) -> dict[str, Any]:
    collection_format = as_text(spec.get("collectionFormat"))
    return {"style": _COLLECTION_STYLES.get(collection_format), "explode": collection_format == "multi"}


def _list_item_delimiters(spec: dict[str, Any]) -> list[str]:
    items = as_dict(spec.get("items"))
    if items.get("type") != "array":
        return []
    return [DELIMITERS.get(_convert_collection_format(items)["style"], ","), *_list_item_delimiters(items)]


def _get_parameter_schema(spec: dict[str, Any]) -> Any:
    """Swagger 2.0 puts a schema's keywords on the parameter itself."""
    return spec.get("schema") or {key: value for key, value in spec.items() if key not in ("required", "readOnly")}


def _read_swagger_body(description: Description, endpoint: Endpoint, parts: list[Field]) -> RequestBody:
    consumes = list(map(as_text, as_list(endpoint.spec.get("consumes", description.document.get("consumes")))))
    if form := [part.schema for part in parts if part.location == "formdata"]:
        kinds, form_schema = set(map(get_media_kind, consumes)), _build_object_schema(form)
        has_file = any("file" in (spec.get("type"), as_dict(spec.get("items")).get("type")) for spec in form)
        media_type = MULTIPART if has_file or ("multipart" in kinds and "form" not in kinds) else FORM
        encoding = {
            as_text(spec["name"]): _convert_collection_format(spec) | {"x-item-delimiters": _list_item_delimiters(spec)}
            for spec in form
        }
        return RequestBody(media_type, form_schema, bool(form_schema["required"]), encoding=encoding)
    spec = parts[-1].schema
    schema = _get_parameter_schema(spec) if "type" in spec else spec.get("schema")
    # Several scalar body parameters are the properties of one object.
    types = [as_dict(_get_parameter_schema(part.schema)).get("type") for part in parts]
    if len(parts) > 1 and all(name in SCALAR_TYPES for name in types):
        schema = _build_object_schema([part.schema for part in parts])
        spec = {"required": bool(schema["required"])}
    elif as_dict(schema).get("format") == "binary" or as_dict(schema).get("type") == "file":
        consumes = [media for media in consumes if get_media_kind(media) in ("raw", "multipart")] or [BINARY]
    content = {media: {"schema": schema} for media in consumes or [JSON]}
    return _read_request_body(description, spec | {"content": content})


def _build_object_schema(parameters: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {as_text(spec.get("name")): spec for spec in parameters}
    required = [name for name, spec in by_name.items() if is_true(spec.get("required"))]
    properties = {name: _get_parameter_schema(spec) for name, spec in by_name.items()}
    return {"type": "object", "properties": properties, "required": required}


def _read_request_body(description: Description, spec: dict[str, Any]) -> RequestBody:
    content = as_dict(spec.get("content")) or {JSON: {}}
    media_type = min(content, key=_rank_media_type)
    media = description.resolve(content[media_type])
    if "*" in media_type or not is_valid_media_type(media_type):
        is_binary = description.resolve(media.get("schema")).get("type") in ("string", "file")
        media_type = BINARY if is_binary or not media_type.startswith(("*", "application")) else JSON
    required, text = is_true(spec.get("required")), as_text(spec.get("description"))
    schema = as_dict(media.get("schema"))
    if (example := schema.get("example", media.get("example"))) and schema.keys() <= {"type", "example"}:
        # Postman exports an example in place of a schema.
        text = f"{text} For example: {as_text(example) or json.dumps(example)}".strip()
    forms = {other: content[other] for other in content if get_media_kind(other) == "multipart"}
    multipart = _read_request_body(description, {"content": forms}) if 0 < len(forms) < len(content) else None
    encoding = as_dict(media.get("encoding"))
    return RequestBody(media_type, media.get("schema"), required, text, encoding, tuple(content), multipart)


@lru_cache(maxsize=64)
def get_media_kind(media_type: str) -> str:
    essence = media_type.partition(";")[0].strip().lower()
    if essence.endswith(("/json", "+json", "/x-json")) or essence.startswith("application/x-amz-json"):
        return "json"
    return {FORM: "form", MULTIPART: "multipart"}.get(essence, "raw")


def _rank_media_type(media_type: str) -> tuple[int, bool, bool]:
    # If both patch formats are accepted, their shared schema describes the merge patch.
    rank = ("json", "form", "multipart", "raw").index(get_media_kind(media_type))
    return rank, "json-patch" in media_type, media_type != JSON


def is_valid_media_type(media_type: str) -> bool:
    return media_type.isascii() and media_type.isprintable() and "/" in media_type


def build_accept_header(description: Description, endpoint: Endpoint) -> str:
    media_types = as_list(endpoint.spec.get("produces", description.document.get("produces")))
    responses = as_dict(endpoint.spec.get("responses"))
    for status in [status for status in responses if status.startswith("2")] or ["default"]:
        response = as_dict(responses.get(status))
        if (ref := as_text(response.get("$ref"))).startswith("#"):  # Avoid loading another file during a run.
            response = as_dict(resolve_pointer(description.document, ref[1:]))
        media_types = [*media_types, *as_dict(response.get("content"))]
    valid_types = filter(is_valid_media_type, map(as_text, media_types))
    return f"{min(valid_types, key=lambda media: (media != JSON, 'json' not in media), default=JSON)}, */*;q=0.8"
