"""The `http` connection, and path parameters that hold several segments."""

import json
from pathlib import Path

import pytest
import yaml

from loopwright import Agent, ConfigError, tool
from loopwright.agent import write_lock_files
from loopwright.testing import ScriptedModel
from support.descriptions import TEXT, parameter, properties, write_description, write_operation
from support.one_call import observe_call

TOKEN = "token-of-the-test"


@pytest.fixture
def call_http(api):
    def call_http(operation, arguments, **connection):
        connections = {"api": {"http": {"base_url": f"{api.url}/v1", "operations": {"op": operation}}, **connection}}
        return observe_call("api.op", arguments, name="api_op", connections=connections)

    return call_http


def load_agent(operations, tools=("api",), **http):
    connections = {"api": {"http": {"base_url": "http://127.0.0.1:9", "operations": operations, **http}}}
    settings = {"instructions": "Go.", "connections": connections, "tools": list(tools)}
    Path("agent.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return Agent.from_file("agent.yaml", model=ScriptedModel([]), storage=None)


@pytest.mark.parametrize(
    "parameters",
    [
        {"id": "integer", "q": {"type": "string", "required": True}},
        {"id": {"type": "integer", "in": "path"}, "q": {"required": True, "description": "Text."}},
        properties(id={"type": "integer"}, q=TEXT) | {"required": ["q"]},
        [parameter("id", "path", {"type": "integer"}), parameter("q", required=True)],
    ],
)
def test_parameters_are_validated_and_sent(api, call_http, parameters):
    operation = {"path": "/orders/{id}", "parameters": parameters}
    assert "Invalid arguments" in call_http(operation, {"id": 7})
    assert "Invalid arguments" in call_http(operation, {"id": "x", "q": "a"})
    assert json.loads(call_http(operation, {"id": 7, "q": "a b"})) == {"done": True}
    assert [(request.method, request.target) for request in api.requests] == [("GET", "/v1/orders/7?q=a%20b")]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "title": {"type": "string", "required": True}},
        properties(type="string", title=TEXT) | {"required": ["title"]},
    ],
)
def test_body_is_a_schema_or_its_properties(api, call_http, schema):
    operation = {"method": "post", "path": "notes", "body": schema, "parameters": {"X-Team": {"in": "header"}}}
    assert "Invalid arguments" in call_http(operation, {"type": "a"})
    call_http(operation, {"type": "a", "title": "b", "X-Team": "c"}, auth={"type": "bearer", "token": TOKEN})
    [request] = api.requests
    assert (request.target, request.json()) == ("/v1/notes", {"type": "a", "title": "b"})
    assert (request.headers["Authorization"], request.headers["X-Team"]) == (f"Bearer {TOKEN}", "c")
    assert request.headers["Idempotency-Key"]


def test_content_type_selects_the_encoding(api, call_http):
    form = {"method": "POST", "path": "/a", "body": {"a": "string"}, "contentType": "application/x-www-form-urlencoded"}
    call_http(form, {"a": "b c"})
    call_http({"method": "PUT", "path": "/a", "body": "string", "content_type": "text/markdown"}, {"body": "# A"})
    assert [request.body for request in api.requests] == [b"a=b%20c", b"# A"]


def test_operations_are_classified_and_locked():
    operations = {
        "list": {"path": "/a", "description": "List them."},
        "add": {"method": "POST", "path": "/a"},
        "addAnother": {"method": "POST", "path": "/a"},
        "erase": {"method": "DELETE", "path": "/a"},
    }
    with load_agent(operations) as agent:
        classes = {name: bound.side_effect for name, bound in agent.definition.registry.tools.items()}
    assert classes == {"api_list": "read", "api_add": "write", "api_addAnother": "write"}
    assert write_lock_files("agent.yaml") == ["added api.add", "added api.addAnother", "added api.list"]
    load_agent(operations).close()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ({"path": "https://example.com/a"}, "not a URL"),
        ({"method": "FETCH", "path": "/a"}, r"connections\.api\.http\.operations\.op\.method: should be 'GET'"),
        ({"path": "/a", "parameters": {"q": "strng"}}, 'has the type "strng"'),
        ({"path": "/a", "parameters": {"q": {"requierd": True}}}, 'Did you mean "required"'),
        ({"path": "/a", "parameters": {"q": {"in": "body"}}}, "`in` must be one of"),
        ({"path": "/a", "parameters": {"q": {"in": "path"}}}, "path lacks"),
        ({"path": "/a", "parameters": ["q"]}, "should be a mapping"),
        ({"path": "/a", "body": properties(a={"$ref": "other.yaml"})}, "unsupported keyword"),
        ({"path": "/a", "body": {"type": "object", "properties": ["a"]}}, "must be a mapping"),
        ({"path": "/a", "parameters": {"q": {"enum": "a, b"}}}, "must be a list"),
        ({"path": "/a", "content_type": "text/plain"}, "needs `body`"),
    ],
)
def test_invalid_operation_is_refused_with_its_line(operation, message):
    with pytest.raises(ConfigError, match=rf"agent\.yaml:\d\d?: .*{message}"):
        load_agent({"op": operation})


def test_secret_in_an_operation_is_refused(monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", TOKEN)
    with pytest.raises(ConfigError, match=r"holds \$\{BOT_TOKEN\}") as raised:
        load_agent({"op": {"path": "/bot${BOT_TOKEN}/getMe"}})
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("declaration", "entry"),
    [
        ({}, {"multi_segment": ["path"]}),
        ({"x-multi-segment": True}, {}),
        ({"allowReserved": True}, {}),
        ({"schema": TEXT | {"format": "path"}}, {}),
    ],
)
def test_multi_segment_parameter_keeps_its_slashes(capture_request, declaration, entry):
    write_operation(path="/{vault}/{path}", parameters=[parameter("path", "path") | declaration])
    request = capture_request({"vault": "a/b", "path": "Work/plan b?#%2e.md"}, entry=entry)
    assert request.target == "/a%2Fb/Work/plan%20b%3F%23%252e.md"


@pytest.mark.parametrize("path", ["..", "a/../b", "./a", "a/..", "a\\..\\b", "/a", "a//b", ""])
def test_multi_segment_parameter_cannot_leave_its_prefix(api, call_operation, path):
    write_operation(path="/files/{path}")
    assert "cannot" in call_operation({"path": path}, entry={"multi_segment": "path"})
    assert not api.requests


def test_multi_segment_parameter_cannot_reach_another_operation(api, call_operation):
    write_description({"/branches/{name}": {"get": {"operationId": "op"}}, "/branches/{branch}/keys": {"get": {}}})
    for name in ("main/keys", "fix/a/keys/"):
        assert "another operation" in call_operation({"name": name}, entry={"multi_segment": "name"})
    for name in ("keys", "fix/keys.md", "fix/"):
        call_operation({"name": name}, entry={"multi_segment": "name"})
    assert [request.target for request in api.requests] == ["/branches/keys", "/branches/fix/keys.md", "/branches/fix/"]


def test_multi_segment_of_glob_applies_where_the_parameter_exists(api):
    operations = {"read": {"path": "/files/{path}"}, "list": {"path": "/files"}}
    connections = {"api": {"http": {"base_url": api.url, "operations": operations}}}
    observe_call(tool("api.*", multi_segment=["path"]), {"path": "a/b"}, name="api_read", connections=connections)
    assert api.requests[0].target == "/files/a/b"
    with pytest.raises(ConfigError, match=r'not a path parameter\. Did you mean "path"'):
        load_agent(operations, [{"use": "api.*", "multi_segment": ["paht"]}])
