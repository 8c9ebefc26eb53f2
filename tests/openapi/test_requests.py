import base64
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.descriptions import TEXT, body, parameter, properties, write_operation

FORM = "application/x-www-form-urlencoded"
BINARY = {"type": "string", "format": "binary"}
LIST = ["blue", "black"]
OBJECT = {"R": 100, "G": 200}


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "expected"),
    [
        ("path", "simple", False, LIST, "/blue,black"),
        ("path", "simple", False, OBJECT, "/R,100,G,200"),
        ("path", "simple", True, OBJECT, "/R=100,G=200"),
        ("path", "label", False, LIST, "/.blue,black"),
        ("path", "simple", True, LIST, "/blue,black"),
        ("path", "label", False, "blue", "/.blue"),
        ("path", "label", False, OBJECT, "/.R,100,G,200"),
        ("path", "label", True, LIST, "/.blue.black"),
        ("path", "matrix", False, "", "/;c"),
        ("path", "matrix", True, "blue", "/;c=blue"),
        ("path", "matrix", False, OBJECT, "/;c=R,100,G,200"),
        ("query", "form", True, "", "/?c="),
        ("query", "form", False, OBJECT, "/?c=R,100,G,200"),
        ("query", "spaceDelimited", False, OBJECT, "/?c=R%20100%20G%20200"),
        ("query", "pipeDelimited", False, OBJECT, "/?c=R%7C100%7CG%7C200"),
        ("path", "label", True, OBJECT, "/.R=100.G=200"),
        ("path", "matrix", False, LIST, "/;c=blue,black"),
        ("path", "matrix", True, LIST, "/;c=blue;c=black"),
        ("path", "matrix", True, OBJECT, "/;R=100;G=200"),
        ("query", "form", True, LIST, "/?c=blue&c=black"),
        ("query", "form", True, OBJECT, "/?R=100&G=200"),
        ("query", "form", False, ["a,b", "c"], "/?c=a%2Cb,c"),
        ("query", "form", True, [True, 5.0, 1e-7, "a&b=é +"], "/?c=true&c=5&c=0.0000001&c=a%26b%3D%C3%A9%20%2B"),
        ("query", "spaceDelimited", False, LIST, "/?c=blue%20black"),
        ("query", "pipeDelimited", False, LIST, "/?c=blue%7Cblack"),
        ("query", "deepObject", True, OBJECT, "/?c%5BR%5D=100&c%5BG%5D=200"),
    ],
)
def test_parameter_is_serialized_in_its_style(capture_request, location, style, explode, value, expected):
    path = "/{c}" if location == "path" else "/"
    write_operation("get", path, parameters=[parameter("c", location, {}, style=style, explode=explode)])
    assert capture_request({"c": value}).target == expected


@pytest.mark.parametrize(
    ("explode", "value", "expected"),
    [(True, "a/b==; x", "c=a/b==%3B%20x"), (True, OBJECT, "R=100; G=200"), (False, LIST, "c=blue,black")],
)
def test_cookie_style_is_verbatim_but_cannot_add_cookie(capture_request, explode, value, expected):
    write_operation(version="3.2.0", parameters=[parameter("c", "cookie", {}, style="cookie", explode=explode)])
    assert capture_request({"c": value}).headers["Cookie"] == expected


def test_headers_cookies_json_and_reserved_characters_are_serialized(capture_request):
    write_operation(
        parameters=[
            parameter("X-Ids", "header", {}),
            parameter("Version", "header", {"default": "2025-01"}, required=True),
            parameter("theme", "cookie"),
            {"name": "filter", "in": "query", "content": {"application/json": {"schema": {}}}},
            parameter("at", allowReserved=True),
        ]
    )
    request = capture_request({"X-Ids": [1, 2], "theme": "a; admin=1", "filter": {"a": 1}, "at": "a/b:c&d"})
    assert request.target == "/things?filter=%7B%22a%22%3A1%7D&at=a/b:c%26d"
    assert (request.headers["X-Ids"], request.headers["Version"]) == ("1,2", "2025-01")
    assert request.headers["Cookie"] == "theme=a%3B%20admin%3D1"


def test_swagger_collections_and_forms_are_serialized(capture_request):
    def build_array_parameter(name, location, **extra):
        return {"name": name, "in": location, "type": "array", "items": TEXT, **extra}

    parameters = [
        build_array_parameter("a", "query"),
        build_array_parameter("b", "query", collectionFormat="multi"),
        build_array_parameter("c", "formData"),
    ]
    write_operation("post", version="2.0", parameters=parameters)
    request = capture_request({"a": LIST, "b": LIST, "c": LIST})
    assert (request.target, request.body) == ("/things?a=blue,black&b=blue&b=black", b"c=blue,black")
    assert request.headers["Content-Type"] == FORM


def test_openapi_3_2_query_method_and_querystring_are_supported(capture_request):
    querystring = {"name": "q", "in": "querystring", "content": {FORM: {"schema": properties(a=TEXT)}}}
    write_operation("query", version="3.2.0", parameters=[querystring], requestBody=body(properties(b=TEXT)))
    request = capture_request({"q": {"a": "1"}, "b": "2"})
    assert (request.method, request.target, request.json()) == ("QUERY", "/things?a=1", {"b": "2"})


def test_path_argument_stays_one_segment(capture_request):
    write_operation("get", "/files/{name}/meta")
    assert capture_request({"name": "../a/b?c#d%2F"}).target == "/files/..%2Fa%2Fb%3Fc%23d%252F/meta"


@pytest.mark.parametrize("name", ["..", ".", ""])
def test_dot_or_empty_path_argument_is_refused(api, call_operation, name):
    write_operation("get", "/files/{name}/meta")
    assert "part of the path" in call_operation({"name": name})
    assert not api.requests


def test_header_argument_cannot_inject_header(api, call_operation):
    write_operation(parameters=[parameter("X-Note", "header")])
    assert "line breaks" in call_operation({"X-Note": "a\r\nX-Admin: 1"})
    assert not api.requests


def test_base_url_path_and_query_are_kept(api, capture_request):
    write_operation("get", "/things?view=full#variant", parameters=[parameter("a")])
    assert (
        capture_request({"a": "1"}, base_url=f"{api.url}/v 1/?version=2").target
        == "/v%201/things?view=full&a=1&version=2"
    )


def test_conflicting_and_unportable_names_map_to_their_locations(capture_request):
    parameters = [parameter("id", "path"), parameter("id"), parameter("Sent<"), parameter("tags[]")]
    write_operation("post", "/things/{id}", parameters=parameters, requestBody=body(properties(id=TEXT)))
    request = capture_request({"id": "1", "query_id": "2", "body_id": "3", "Sent_lt": "4", "tags": "5"})
    assert (unquote(request.target), request.json()) == ("/things/1?id=2&Sent<=4&tags[]=5", {"id": "3"})


@pytest.mark.parametrize(
    ("schema", "media_type", "value", "expected"),
    [
        ({"type": "array"}, "application/json", [1, 2**70], b"[1,1180591620717411303424]"),
        (TEXT, "application/json", "X", b'"X"'),
        ({"type": "object"}, "application/merge-patch+json", {"a": None}, b'{"a":null}'),
        (TEXT, "text/plain", "é\n", "é\n".encode()),
        (properties(a=TEXT), "application/xml", "<a/>", b"<a/>"),
        (BINARY, "image/png", {"content": base64.b64encode(b"\x89\0").decode(), "encoding": "base64"}, b"\x89\0"),
    ],
)
def test_body_without_named_properties_is_one_argument(capture_request, schema, media_type, value, expected):
    write_operation("post", requestBody=body(schema, media_type))
    request = capture_request({"body": value})
    assert (request.headers["Content-Type"], request.body) == (media_type, expected)


def test_form_uses_brackets_for_deep_object_and_json_otherwise(capture_request):
    encoding = {"items": {"style": "deepObject", "explode": True}}
    write_operation("post", requestBody=body(properties(items={}, meta={}, to={}), FORM, encoding=encoding))
    request = capture_request({"items": [{"price": {"id": "p"}}, {"tax": []}], "meta": {"a": 1}, "to": LIST})
    assert unquote(request.body) == 'items[0][price][id]=p&items[1][tax]=&meta={"a":1}&to=blue&to=black'


def test_multipart_form_sends_files_and_never_reads_from_disk(capture_request):
    Path("private.txt").write_text("not for upload")
    schema = properties(files={"type": "array", "items": BINARY}, meta={}, note=TEXT)
    write_operation("post", requestBody=body(schema, "multipart/form-data"))
    files = [{"filename": 'a"\r\n.txt', "content": "one"}, "private.txt"]
    assert capture_request({"files": files, "meta": {"a": 1}, "note": "é"}).parse_parts() == [
        ("meta", None, b'{"a":1}'),
        ("note", None, "é".encode()),
        ("files", "a%22%0D%0A.txt", b"one"),
        ("files", "files", b"private.txt"),
    ]


def test_only_writes_send_idempotency_key_and_empty_body(capture_request):
    write_operation("post", requestBody=body(properties(a=TEXT), required=False))
    write = capture_request()
    write_operation("get", requestBody=body(properties(a=TEXT), required=False))
    read = capture_request()
    assert (bool(write.headers["Idempotency-Key"]), write.body) == (True, b"{}")
    assert (read.headers["Idempotency-Key"], read.body) == (None, b"")


def test_undeclared_argument_requires_additional_properties(api, call_operation, capture_request):
    write_operation("post", requestBody=body(properties(a=TEXT)))
    assert "extra" in call_operation({"extra": 1})
    assert not api.requests
    write_operation("post", requestBody=body(properties(a=TEXT) | {"additionalProperties": True}))
    assert capture_request({"a": "1", "extra": 1}).json() == {"a": "1", "extra": 1}


@pytest.mark.parametrize("arguments", [{"Player": "2"}, {"filter": {"player": "2"}}, {"filter": {"player[]": "2"}}])
def test_undeclared_name_cannot_shadow_another_argument(api, call_operation, arguments):
    open_body = body(properties(a=TEXT) | {"additionalProperties": True})
    write_operation("post", parameters=[parameter("player"), parameter("filter", schema={})], requestBody=open_body)
    assert "stand in for" in call_operation(arguments)
    assert not api.requests
