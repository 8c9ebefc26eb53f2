"""Serializes a call's validated arguments into an HTTP request: parameter styles, forms and files."""

import base64
import mimetypes
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote

from loopwright.core.errors import ToolError
from loopwright.tools.openapi.coercion import as_dict, as_text, to_text
from loopwright.tools.openapi.operations import PLACEHOLDER, get_placeholder_name, strip_unsent_parts
from loopwright.tools.openapi.parameters import BINARY, DELIMITERS, JSON, MULTIPART, Field, RequestBody
from loopwright.tools.openapi.signature import WHOLE_BODY, Signature
from loopwright.tools.openapi.transport import SAFE_METHODS, Request, encode_url
from loopwright.utils.json_values import to_json

_PATH_SAFE_CHARACTERS = "/%:@!$&'()*+,;=?"

# Even with allowReserved, characters that would end a value or change its meaning stay encoded.
_ALLOWED_RESERVED_CHARACTERS = ":/?@!$'()*,[]"

Encoder = Callable[[str], str]
percent_encode: Encoder = partial(quote, safe="")
_encode_cookie_value: Encoder = partial(quote, safe="!#$%&'()*+/:<=>?@[]^`{|}")  # All that is valid in a cookie.
_escape_part_name: Encoder = partial(re.compile(r'["\\\x00-\x1f]').sub, lambda match: percent_encode(match[0]))

_FILE_KEYS = {"filename", "content", "encoding", "content_type"}


def build_request(
    server_url: str, method: str, target: str, signature: Signature, arguments: dict[str, Any], reserved: Iterable[str]
) -> Request:
    """`target` comes from `build_path`. No argument may override the `reserved` parameters of the connection."""
    base, _, base_query = encode_url(server_url).partition("?")
    path, _, path_query = target.partition("?")
    query = [part for part in (base_query, path_query) if part]
    used_names = [*reserved, *(name for name, _ in parse_qsl("&".join(query))), "_method"]
    request = Request(method, "")

    for name, field in signature.fields.items():
        if (value := arguments.get(name)) is None:
            continue
        if field.location == "header":
            request.headers[field.name] = _join_values(field, value, str, DELIMITERS.get(field.style, ","))
            if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", request.headers[field.name]):
                raise ToolError(f'"{name}" is sent as a header, so it cannot hold line breaks or control characters.')
        elif field.location == "querystring" and (field.style == "json" or not isinstance(value, dict)):
            query.append(percent_encode(to_json(value) if field.style == "json" else to_text(value)))
        elif field.form:
            _check_names(list(value), signature, used_names, field.name)
            for key in value.keys() & field.form.encoding.keys():
                _check_names(_list_exploded_keys(field.form.get_form_field(key), value[key]), signature, used_names)
            query += filter(None, [_encode_form(field.form, value)])
        elif field.location in ("query", "cookie"):
            _check_names(_list_exploded_keys(field, value), signature, used_names, field.name)
            encode = _encode_cookie_value if field.style == field.location == "cookie" else percent_encode
            pairs = [f"{percent_encode(key)}={text}" for key, text in _serialize_pairs(field, value, encode)]
            (request.cookies if field.location == "cookie" else query).extend(pairs)

    request.url = f"{base.rstrip('/')}{path}{'?' if query else ''}{'&'.join(query)}"
    _add_body(request, signature, arguments, used_names)
    return request


def build_path(template: str, signature: Signature, arguments: dict[str, Any], multi_segment: Collection[str]) -> str:
    """`multi_segment` names the parameters in which "/" separates segments."""
    fields = {
        field.name: (field, arguments.get(name)) for name, field in signature.fields.items() if field.location == "path"
    }
    template = "/" + strip_unsent_parts(template).removeprefix("/")
    path, end, offsets = "", 0, {}
    for placeholder in PLACEHOLDER.finditer(template):
        path += quote(template[end : placeholder.start()], safe=_PATH_SAFE_CHARACTERS)
        name = offsets[len(path)] = get_placeholder_name(placeholder)
        field, value = fields[name]
        if name in multi_segment and isinstance(value, str):
            # Some servers treat a backslash as a separator, or collapse an empty segment.
            if {".", ".."} & set(re.split(r"[/\\]", value)) or "//" in path[-1:] + value:
                raise ToolError(f'"{name}" is a relative path: it cannot start with "/", or hold "//", "." or "..".')
            path += quote(value, safe="/")
        else:
            path += _serialize_path_value(field, value)
        end = placeholder.end()
    path += quote(template[end:], safe=_PATH_SAFE_CHARACTERS)
    for start, name in offsets.items():
        segment = re.split("[/?]", path[path.rfind("/", 0, start) + 1 :])[0]
        # Encoding the dots is not enough: servers and proxies decode them and then traverse the path.
        if segment in ("", ".", ".."):
            raise ToolError(f'"{name}" is part of the path, so it cannot be empty, "." or "..".')
    return path


def _add_body(request: Request, signature: Signature, arguments: dict[str, Any], used_names: list[str]) -> None:
    body, fields = signature.body, signature.fields
    value: Any = {}
    for name, item in arguments.items():
        field = fields.get(name)
        if field is None:
            if signature.additional_properties is False:
                raise ToolError(f'There is no argument "{name}".')
            _check_names([name], signature, used_names)
            value[name] = item
        elif field.location == "body":
            value[field.name] = item
    whole_body = [item for name, item in arguments.items() if name in fields and fields[name].location == WHOLE_BODY]
    if body is None or not (whole_body or value or (signature.sends_empty_body and request.method not in SAFE_METHODS)):
        return
    value = whole_body[0] if whole_body else value
    properties, files = as_dict(value), signature.file_properties
    if body.multipart_variant and any(properties.get(name) not in (None, []) for name in files):
        body = body.multipart_variant
        for name, item in properties.items():
            if name not in files and item in (None, []):  # These clear a value in JSON, but a form omits them.
                raise ToolError(f'A call that holds a file cannot set "{name}" to null or []. Do that in another call.')
    for name in properties.keys() & body.encoding.keys() if body.kind != "json" and not whole_body else ():
        _check_names(_list_exploded_keys(body.get_form_field(name), properties[name]), signature, used_names, name)
    request.headers["Content-Type"], request.body = _encode_body(body, value, files)


def _list_exploded_keys(field: Field, value: Any) -> list[str]:
    """An exploded object's keys become parameters of their own."""
    return list(as_dict(value)) if field.explode and field.style not in ("deepObject", "json") else []


def _check_names(names: list[str], signature: Signature, used_names: list[str], own_name: str = "") -> None:
    """Reject a model-chosen name that collides with a credential or with a possibly restricted argument."""
    if not names:
        return
    other_names = [field.name for field in (*signature.fields.values(), *signature.hidden) if field.name != own_name]
    collisions = set(map(_normalize_name, (*used_names, *other_names)))
    for name in names:
        if not collisions.isdisjoint(map(_normalize_name, (name, name.partition("[")[0]))):
            raise ToolError(f'"{name}" cannot be given there: it would stand in for another argument.')


def _normalize_name(name: str) -> str:
    """Go matches JSON keys case-insensitively, and PHP converts dots and spaces in names to underscores."""
    return re.sub(r"[. ]", "_", name.strip()).casefold()


def _serialize_path_value(field: Field, value: Any) -> str:
    if field.resource_pattern:
        # The pattern fixes the segments' count and literals, so that the value cannot address another operation.
        segments = (text := to_text(value)).split("/")
        if not re.fullmatch(field.resource_pattern.replace("*", "[^/]+"), text) or {".", ".."} & set(segments):
            raise ToolError(f'"{field.name}" must have the form {field.resource_pattern}, with one name for each "*".')
        return "/".join(map(percent_encode, segments))
    name = percent_encode(field.name)
    if field.style == "label":
        return "." + _join_values(field, value, percent_encode, "." if field.explode else ",")
    if field.style != "matrix":
        return _join_values(field, value, percent_encode, percent_encode(DELIMITERS.get(field.style, "")) or ",")
    if field.explode and isinstance(value, dict):
        return ";" + _join_values(field, value, percent_encode, ";")
    text = _join_values(field, value, percent_encode, f";{name}=" if field.explode else ",")
    return f";{name}={text}" if text else f";{name}"


def _serialize_pairs(field: Field, value: Any, encode: Encoder = percent_encode) -> list[tuple[str, str]]:
    """Return (name, value) pairs for a query, a form or cookies. Only the values are encoded."""
    if field.allow_reserved and encode is percent_encode:
        encode = partial(quote, safe=_ALLOWED_RESERVED_CHARACTERS)
    if field.style == "deepObject":
        pairs = list(_iter_deep_object_pairs(field.name, value))
    elif field.style == "json" or not field.explode or not isinstance(value, dict | list):
        return [(field.name, _join_values(field, value, encode, encode(DELIMITERS.get(field.style, "")) or ","))]
    elif isinstance(value, list):
        pairs = [(field.name, _join_nested(item, field.item_delimiters)) for item in value]
    else:
        pairs = [(key, item) for key, nested in value.items() for item in _wrap_in_list(nested)]
    return [(name, encode(to_text(item))) for name, item in pairs]


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _join_values(field: Field, value: Any, encode: Encoder, delimiter: str) -> str:
    if field.style == "json":
        return encode(to_json(value))
    if not isinstance(value, dict):
        return delimiter.join(encode(_join_nested(item, field.item_delimiters)) for item in _wrap_in_list(value))
    separator = "=" if field.explode else delimiter
    return delimiter.join(encode(key) + separator + encode(to_text(item)) for key, item in value.items())


def _join_nested(value: Any, delimiters: tuple[str, ...]) -> str:
    if delimiters and isinstance(value, list):
        return delimiters[0].join(_join_nested(item, delimiters[1:]) for item in value)
    return to_text(value)


def _iter_deep_object_pairs(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield pairs such as `items[0][price]=1`, as Stripe, Rails and PHP expect. An empty container has no value."""
    if not isinstance(value, dict | list) or not value:
        yield name, None if isinstance(value, dict | list) else value
        return
    for key, nested in value.items() if isinstance(value, dict) else enumerate(value):
        if "[" in str(key) or "]" in str(key):
            raise ToolError(f'The key "{key}" in "{name}" cannot hold brackets. Use a nested object.')
        yield from _iter_deep_object_pairs(f"{name}[{key}]", nested)


def _encode_body(body: RequestBody, value: Any, files: Collection[str]) -> tuple[str, bytes]:
    """Return the content type and the encoded body. `files` names the properties that hold files."""
    if body.kind == "json":
        return body.media_type, to_json(value).encode()
    if body.kind == "raw":
        content_type = _get_file_content_type(value)
        is_accepted = content_type and (body.media_type == BINARY or content_type in body.media_types)
        return content_type if is_accepted else body.media_type, _get_file_content(value)
    if body.kind == "multipart":
        return _encode_multipart(body, value, files)
    return body.media_type, (_encode_form(body, value) if isinstance(value, dict) else to_text(value)).encode()


def _encode_form(body: RequestBody, value: dict[str, Any]) -> str:
    pairs = []
    for name, item in value.items():
        if isinstance(item, dict) and not _has_style(body, name):
            pairs.append((name, percent_encode(to_json(item))))
        elif item is not None:
            pairs += _serialize_pairs(body.get_form_field(name), item)
    return "&".join(f"{percent_encode(name)}={text}" for name, text in pairs)


def _has_style(body: RequestBody, name: str) -> bool:
    """Without an explicit style, OpenAPI serializes an object in a form as JSON."""
    return not as_dict(body.encoding.get(name)).keys().isdisjoint(("style", "explode"))


def _encode_multipart(body: RequestBody, value: Any, files: Collection[str]) -> tuple[str, bytes]:
    if not isinstance(value, dict):
        raise ToolError("The body must be an object, with a property for each part of the form.")
    boundary = secrets.token_hex(16)
    chunks = []
    for key, item in sorted(value.items(), key=lambda part: part[0] in files):  # Box and S3 ignore parts after a file.
        for name, filename, content_type, content in _iter_parts(body, key, item, key in files):
            headers = f'--{boundary}\r\nContent-Disposition: form-data; name="{_escape_part_name(name)}"'
            headers += f'; filename="{_escape_part_name(filename)}"' if filename else ""
            headers += f"\r\nContent-Type: {content_type}" if content_type else ""
            chunks += [f"{headers}\r\n\r\n".encode(), content, b"\r\n"]
    return f"{MULTIPART}; boundary={boundary}", b"".join([*chunks, f"--{boundary}--\r\n".encode()])


def _iter_parts(body: RequestBody, name: str, value: Any, is_file: bool) -> Iterator[tuple[str, str, str, bytes]]:
    declared = as_text(as_dict(body.encoding.get(name)).get("contentType")).partition(",")[0]
    declared = declared if "*" not in declared and declared.isprintable() else ""
    items = _wrap_in_list(value)
    if value is None:
        return
    if is_file or all({"filename", "content"} <= as_dict(item).keys() <= _FILE_KEYS for item in items):
        for item in items:
            filename = as_text(as_dict(item).get("filename")) or name
            # Use the built-in table: loading the system's would block on disk I/O.
            guessed_type = mimetypes.types_map.get("." + filename.rpartition(".")[2].lower())
            content_type = _get_file_content_type(item) or declared or guessed_type or BINARY
            yield name, filename, content_type, _get_file_content(item)
    elif _has_style(body, name):
        for part_name, text in _serialize_pairs(body.get_form_field(name), value, str):
            yield part_name, "", "", text.encode()
    else:
        for item in [value] if "json" in declared else items:
            yield name, "", declared or (JSON if isinstance(item, dict | list) else ""), to_text(item).encode()


def _get_file_content(file: Any) -> bytes:
    """Take the content from the argument only. A path is sent as text, so the model cannot upload local files."""
    if not isinstance(file, dict):
        return to_text(file).encode()
    content = to_text(file.get("content"))
    if file.get("encoding") != "base64":
        return content.encode()
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError:
        raise ToolError('The content is not valid base64. For plain text, leave "encoding" out.') from None


def _get_file_content_type(file: Any) -> str:
    content_type = as_text(as_dict(file).get("content_type"))
    if content_type and not re.fullmatch(r"[\w.+-]+/[ -~]+", content_type, re.ASCII):
        raise ToolError('"content_type" must be a media type, such as text/plain.')
    return content_type
