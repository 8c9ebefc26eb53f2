"""Conventions and mistakes of specific generators and publishers, each in a minimal description."""

from pathlib import Path

import pytest

from loopwright import ConfigError
from loopwright.utils.documents import parse_document
from support.descriptions import TEXT, body, create_connection, parameter, properties, ref, write_operation

BINARY = {"type": "string", "format": "binary"}
BOOK_PATTERN = "shelves/[^/]+/books/[^/]+"

SWAGGER_HEADER = "swagger: '2.0'\ninfo: {version: 7.10}"
SURROGATE_PAIR = r"\ud83d\ude00"


@pytest.mark.parametrize(
    "path", ["/a/{id:int}", "/a/{id:[0-9]{1,3}}", "/a/{id?}", "/a/{*id}", "/a/{{id}}", "/a/:id", "/a/{id}{?page,size}"]
)
def test_framework_route_syntax_is_parsed(capture_request, path):
    write_operation("get", path, parameters=[parameter("id", "path")])
    assert capture_request({"id": "7/8"}).target == "/a/7%2F8"


@pytest.mark.parametrize(
    ("path", "schema"), [("/v1/{name=shelves/*/books/*}:get", TEXT), ("/v1/{name}:get", {"pattern": BOOK_PATTERN})]
)
def test_grpc_resource_name_keeps_slashes_and_must_match_pattern(api, call_operation, capture_request, path, schema):
    write_operation("get", path, version="2.0", parameters=[{"name": "name", "in": "path", **schema}])
    for name in ("shelves/1/books/..", "shelves/1/books/2/pages/3", "admin/shelves/1/books/2", "shelves/1"):
        assert call_operation({"name": name}).startswith("Error")
    assert not api.requests
    assert capture_request({"name": "shelves/a b/books/2?"}).target == "/v1/shelves/a%20b/books/2%3F:get"


def test_azure_api_version_defaults_to_info_version(capture_request):
    version = {"name": "api-version", "in": "query", "required": True, "type": "string"}
    write_operation(version="2.0", parameters=[version], top={"info": {"version": "2024-03-01"}})
    assert capture_request().target == "/things?api-version=2024-03-01"


@pytest.mark.parametrize("discriminator", ["kind", {"propertyName": "kind", "mapping": {"cat": ref("Cat")["$ref"]}}])
def test_base_type_accepts_subtype_properties(capture_request, discriminator):
    pet = properties(kind=TEXT) | {"discriminator": discriminator, "additionalProperties": False}
    schemas = {"Pet": pet, "Cat": {"allOf": [ref("Pet"), properties(lives={"type": "integer"})]}}
    write_operation("post", requestBody=body(ref("Pet")), top={"components": {"schemas": schemas}})
    assert capture_request({"kind": "cat", "lives": 9}).json() == {"kind": "cat", "lives": 9}
    assert ("lives" in create_connection().get_tool("op").parameters["properties"]) == ("mapping" in discriminator)


def test_fastapi_optional_file_list_is_sent_after_other_parts(capture_request):
    files = {"anyOf": [{"type": "array", "items": BINARY}, {"type": "null"}]}
    write_operation("post", requestBody=body(properties(files=files, note=TEXT), "multipart/form-data"))
    assert capture_request({"files": ["one"], "note": "n"}).parse_parts() == [
        ("note", None, b"n"),
        ("files", "files", b"one"),
    ]


def test_body_with_only_an_example_is_described_by_it():
    write_operation("post", requestBody=body({"type": "object", "example": {"title": "Hello"}}))
    assert '{"title": "Hello"}' in create_connection().get_tool("op").parameters["properties"]["body"]["description"]


def test_google_and_aws_credentials_and_method_override_are_not_arguments():
    names = [("oauth_token", "query"), ("X-Amz-Security-Token", "header"), ("_method", "query"), ("pageToken", "query")]
    write_operation(parameters=[parameter(*entry) for entry in names])
    assert list(create_connection().get_tool("op").parameters["properties"]) == ["pageToken"]


@pytest.mark.parametrize("in_json", [{"file": BINARY}, {}], ids=["django", "discord"])
def test_multipart_is_used_only_when_call_has_file(capture_request, in_json):
    form = body(properties(note=TEXT, file=TEXT | {"contentEncoding": "binary"}), "multipart/form-data")
    write_operation(
        "post", requestBody={"content": body(properties(note=TEXT, **in_json))["content"] | form["content"]}
    )
    assert capture_request({"note": "n"}).json() == {"note": "n"}
    upload = {"note": "n", "file": {"filename": "a.txt", "content": "hi"}}
    assert capture_request(upload).parse_parts() == [("note", None, b"n"), ("file", "a.txt", b"hi")]


def test_multipart_variant_drops_no_value_and_hides_method_override(api, call_operation, capture_request):
    schema = properties(tags={"type": "array"}, files={"type": "array", "items": BINARY}, _method=TEXT)
    content = body(schema)["content"] | body(schema, "multipart/form-data")["content"]
    write_operation("post", requestBody={"content": content})
    assert 'cannot set "tags"' in call_operation({"tags": [], "files": ["hi"]})
    assert call_operation({"_method": "DELETE", "files": ["hi"]}).startswith("Error")
    assert not api.requests
    assert capture_request({"tags": [], "files": []}).json() == {"tags": [], "files": []}


def test_swagger_file_body_is_multipart_if_operation_consumes_it(capture_request):
    write_operation(
        "post", version="2.0", parameters=[parameter("f", "body", BINARY)], consumes=["multipart/form-data"]
    )
    assert capture_request({"file": "hi"}).parse_parts() == [("file", "file", b"hi")]


def test_json_string_is_not_treated_as_file_of_same_name(capture_request):
    form = body(properties(logo=BINARY), "multipart/form-data")
    write_operation("post", requestBody={"content": body(properties(logo=TEXT))["content"] | form["content"]})
    assert capture_request({"logo": "a.png"}).json() == {"logo": "a.png"}


@pytest.mark.parametrize("schema", [TEXT | {"format": "file"}, {}])
def test_file_part_has_filename_for_any_declaration(capture_request, schema):
    encoding = {"file": {"contentType": "image/png"}}
    write_operation("post", requestBody=body(properties(file=schema), "multipart/form-data", encoding=encoding))
    assert capture_request({"file": "hi"}).parse_parts() == [("file", "file", b"hi")]


def test_file_content_type_is_used_if_operation_accepts_it(capture_request):
    write_operation("put", requestBody={"content": {"image/png": {}, "image/jpeg": {}}})
    for content_type, expected in (("image/jpeg", "image/jpeg"), ("text/html", "image/png")):
        assert (
            capture_request({"body": {"content": "hi", "content_type": content_type}}).headers["Content-Type"]
            == expected
        )


@pytest.mark.parametrize(
    ("parameters", "arguments", "expected"),
    [
        ([parameter("data", "body", BINARY)], {"body": {"content": "hi"}}, b"hi"),
        ([{"name": "ids", "in": "body", "type": "array", "items": TEXT}], {"body": ["a"]}, b'["a"]'),
        ([parameter("a", "body"), parameter("b", "body")], {"a": "1", "b": "2"}, b'{"a":"1","b":"2"}'),
    ],
)
def test_nonstandard_swagger_body_is_sent_as_intended(capture_request, parameters, arguments, expected):
    write_operation("post", version="2.0", parameters=parameters, top={"consumes": ["application/json"]})
    assert capture_request(arguments).body == expected


@pytest.mark.parametrize(
    ("path", "arguments", "expected"),
    [
        ("/t?q={q}&limit={limit}", {"q": "x"}, "/t?q=x"),
        ("/t?q={q}&id={id}", {"q": "x", "id": "7"}, "/t?id=7&q=x"),
        ("/t?q={term}+repo:a", {"term": "x"}, "/t?q=x+repo:a"),
        ("/t?q=", {"q": "x"}, "/t?q=x"),
        ("/t?q=list", {}, "/t?q=list"),
    ],
)
def test_query_parameter_also_in_path_is_sent_once(capture_request, path, arguments, expected):
    write_operation("get", path, parameters=[parameter("q"), parameter("limit")])
    assert capture_request(arguments).target == expected


def test_argument_cannot_override_query_value_in_path(api, call_operation):
    write_operation("get", "/?Action=DescribeInstances", parameters=[parameter("Action")])
    assert call_operation({"Action": "TerminateInstances"}).startswith("Error")
    assert not api.requests


def test_ref_to_parameter_list_is_expanded_and_missing_location_is_logged(capture_request, caplog):
    paging = [parameter("page"), parameter("size"), {"name": "sort"}]
    write_operation(parameters={"$ref": "#/x-paging"}, top={"x-paging": paging})
    assert capture_request({"page": "1", "size": "9"}).target == "/things?page=1&size=9"
    assert "'sort' cannot be sent" in caplog.text


def test_resource_name_can_be_declared_with_content(capture_request):
    name = {"name": "name", "in": "path", "content": {"text/plain": {"schema": {"pattern": BOOK_PATTERN}}}}
    write_operation("get", "/v1/{name}", parameters=[name])
    assert capture_request({"name": "shelves/1/books/2"}).target == "/v1/shelves/1/books/2"


@pytest.mark.parametrize(
    "operation",
    [
        {"parameters": [parameter("Accept", "header", TEXT | {"default": "text/x-v2"}, required=True)]},
        {"responses": {"200": {"$ref": "#/components/responses/Ok"}, "default": {"content": {"text/json": {}}}}},
        {"responses": {"default": {"content": {"text/x-v2": {}}}}},
    ],
)
def test_accept_header_matches_declared_response_type(capture_request, operation):
    write_operation(**operation, top={"components": {"responses": {"Ok": {"content": {"text/x-v2": {}}}}}})
    assert capture_request().headers["Accept"].partition(",")[0] == "text/x-v2"


def test_gateway_key_header_is_hidden_but_operand_key_is_an_argument():
    headers = [parameter(name, "header") for name in ("Ocp-Apim-Subscription-Key", "DD-API-KEY", "X-Partition-Key")]
    revoked = [parameter(name, description="The API key to revoke.") for name in ("key", "api_key")]
    credential = parameter("apikey", description="Your API key, used to look up your account.")
    write_operation("delete", parameters=[*headers, *revoked, credential])
    assert list(create_connection().get_tool("op").parameters["properties"]) == ["X-Partition-Key", "key", "api_key"]


def write_yaml_operation(operation, header="openapi: 3.1.0"):
    Path("api.yaml").write_text(f"{header}\npaths:\n  /things:\n    get:\n      operationId: op\n      {operation}\n")


def write_yaml_parameter(schema, location="query", **options):
    write_yaml_operation(f"parameters: [{{name: v, in: {location}, required: true, schema: {{{schema}}}}}]", **options)


@pytest.mark.parametrize("schema", ["default: 2.10, type: string", "type: [string, 'null'], const: 2.10"])
def test_string_typed_decimal_keeps_source_text_when_cached(capture_request, schema):
    write_yaml_parameter(schema, "header", header="openapi: 3.1.0\n#" + "." * 40_000)
    assert [capture_request(openapi="api.yaml").headers["v"] for _ in range(2)] == ["2.10", "2.10"]


def test_string_enum_keeps_trailing_zeros(capture_request):
    write_yaml_parameter("type: string, enum: [1.1, 1.10]")
    assert capture_request({"v": "1.10"}, openapi="api.yaml").target == "/things?v=1.10"


def test_info_version_keeps_trailing_zero(capture_request):
    write_yaml_operation("parameters: [{name: api-version, in: query, type: string, required: true}]", SWAGGER_HEADER)
    assert capture_request(openapi="api.yaml").target == "/things?api-version=7.10"


def test_server_variable_keeps_trailing_zero(api, capture_request):
    write_yaml_operation(
        "", f"openapi: 3.1.0\nservers: [{{url: '{api.url}/{{v}}', variables: {{v: {{default: 1.10}}}}}}]"
    )
    assert capture_request(openapi="api.yaml", base_url=None).target == "/1.10/things"


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ("type: number, minimum: .50, maximum: +2.50, multipleOf: 0.10", {"minimum": 0.5, "multipleOf": 0.1}),
        ("type: integer, enum: [1.00, 2.00], default: 2.00", {"enum": [1, 2], "default": 2}),
        ("enum: [0.25, 0.50]", {"enum": [0.25, 0.5]}),
        ("allOf: [{type: number}], enum: [0.25, 0.50], default: 0.50", {"enum": [0.25, 0.5], "default": 0.5}),
        ("type: array, items: {type: number}, default: [0.50]", {"default": [0.5]}),
        ("x-text: {type: string, enum: &both [0.50, 1]}, enum: *both", {"enum": [0.5, 1]}),
    ],
)
def test_other_decimals_are_numbers(schema, expected):
    write_yaml_parameter(schema)
    assert create_connection("api.yaml").get_tool("op").parameters["properties"]["v"].items() >= expected.items()


def test_decimal_outside_descriptions_is_text_only_as_a_string_schema_s_value():
    document = parse_document(b"type: string\ndefault: 2.10\nprice: 2.10", "agent.yaml")
    assert (document["default"], document["price"]) == ("2.10", 2.1)


def test_surrogate_pair_is_joined_only_in_double_quotes():
    write_yaml_operation(f"summary: \"Smile {SURROGATE_PAIR}\"\n      description: 'Write {SURROGATE_PAIR}'")
    description = create_connection("api.yaml").get_tool("op").description
    assert "Smile 😀" in description and f"Write {SURROGATE_PAIR}" in description


@pytest.mark.parametrize(
    ("summary", "invalid_escape"), [("a", r"\ud83d"), (SURROGATE_PAIR, r"\ude00\ud83d"), ("a", r"\UFFFFFFFF")]
)
def test_invalid_escape_is_refused_with_line_number(summary, invalid_escape):
    write_yaml_operation(f'summary: "{summary}"\n      description: "{invalid_escape}"')
    with pytest.raises(ConfigError, match=r"api\.yaml:7: not valid YAML: found invalid Unicode character escape"):
        create_connection("api.yaml")
