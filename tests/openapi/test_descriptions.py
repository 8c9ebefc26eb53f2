"""Loading a description: operations, servers, references, the cache and the lock file."""

import json
import re
import stat
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from loopwright import Agent, ConfigError
from loopwright.cli.listing import list_description_tools
from loopwright.testing import call
from loopwright.tools.lock import write_lock
from support.descriptions import (
    TEXT,
    body,
    create_connection,
    get_argument_names,
    properties,
    ref,
    write_description,
    write_operation,
)
from support.http_api import MockResponse
from support.scripted import create_scripted_agent

REGIONAL_SERVER = {"url": "https://{region}.example.com/v1/", "variables": {"region": {"default": "us"}}}

TENANT_SERVER = {"url": "http://{host}/{tenant}", "variables": {"host": {"default": "127.0.0.1"}}}


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def test_missing_duplicate_and_long_ids_give_valid_unique_names():
    ids = ["list", "list", "list_2", "a/b", "a.b", "x" * 90 + "1", "x" * 90 + "2", "一覧", "作成", None]
    write_description({f"/p{n}/{{id}}": {"get": {"operationId": name}} for n, name in enumerate(ids)})
    connection = create_connection()
    assert [operation.id for operation in connection.operations] == ["list", "list_3", *ids[2:-1], "get_p9_id"]
    names = {connection.get_tool(operation.id).name for operation in connection.operations}
    assert len(names) == len(ids)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)


def test_method_sets_side_effect_and_extensions_cannot_lower_it():
    read_only_extensions = {"x-side-effect": "read", "x-read-only": True, "x-openai-isConsequential": False}
    things = dict.fromkeys(("get", "post", "patch", "delete"), read_only_extensions)
    write_description(
        {
            "/things": things | {"additionalOperations": {"COPY": {}}},
            "/auth.revoke": {"get": {}},
            "/admin/users": {"get": {}},
            "/hooks": {"get": {"tags": ["enterprise-admin"]}},
            "/badminton/{admin}": {"get": {}},
        }
    )
    operations = create_connection().operations
    assert [operation.side_effect for operation in operations[:6]] == [
        "read",
        "write",
        "write",
        "destructive",
        "write",
        "write",
    ]
    assert [operation.id for operation in operations if operation.admin] == ["get_admin_users", "get_hooks"]


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("/{queue}/#Action=DeleteQueue", "GET_DeleteQueue", "write"),
        ("/#Action=RunInstances", "GET_RunInstances", "write"),
        ("/#Action=DescribeInstances", "GET_DescribeInstances", "read"),
        ("/api/Users/Delete/{id}", "Users_Delete", "write"),
        ("/users/deleteAll", None, "write"),
        ("/orders/{id}", "cancelOrder", "write"),
        ("/system/update", "getUpdate", "read"),
        ("/AddOnResults", "ListAddOnResult", "read"),
        ("/delete-requests", None, "read"),
        ("/delete_user", None, "write"),
        ("/delete-user/{id}", None, "write"),
        ("/user/delete.json", None, "write"),
        ("/orders/{id}/cancel", "getOrderCancel", "write"),
        ("/logout", None, "write"),
        ("/deleteList.cgi", None, "write"),
        ("/sendMail.ashx", "Mail_Get_Send", "write"),
        ("/kill_switch", "getKillSwitch", "read"),
        ("/users/{id}", "UsersController_remove", "write"),
        ("/pages/{id}", "getPageToPublish", "read"),
        ("/deleted_users", None, "read"),
        ("/restart_count", "apps_get_restarts", "read"),
    ],
)
def test_get_with_write_name_is_classified_as_write(path, name, expected):
    write_description({path: {"get": {"operationId": name}}})
    assert create_connection().operations[0].side_effect == expected


def test_unreadable_operation_is_reported_and_others_stay_usable(other_host, caplog):
    write_file("bad.yaml", "a: [")
    remote = {"$ref": f"{other_host.url}/thing.json"}
    write_description(
        {
            "/fine": {"get": {"operationId": "fine"}},
            "/remote": {"post": {"operationId": "remote", "requestBody": body(remote)}},
            "/mistyped": {"get": {"operationId": "mistyped", "parameters": [{"$ref": "bad.yaml"}]}},
            "/item": remote,
            "/missing": {"get": {"$ref": "missing.yaml"}},
        }
    )
    settings = {"instructions": "Go.", "connections": {"api": {"openapi": "api.json", "base_url": other_host.url}}}
    registry = Agent(tools=["api.*"], **settings).definition.registry
    assert list(registry.tools) == ["api_fine"]
    assert [excluded.operation for excluded in registry.excluded_operations] == ["api.remote", "api.mistyped"]
    assert all(cause in caplog.text for cause in ("'/item'", "allow_remote_refs", "bad.yaml:", "missing.yaml"))
    assert [tool["operation"] for tool in list_description_tools("api.json", None, [], [], include_all=True).tools] == [
        "fine"
    ]
    for entry in ("api.remote", "api.rem*"):
        with pytest.raises(ConfigError, match="allow_remote_refs"):
            Agent(tools=[entry], **settings)
    assert not other_host.requests


def test_forbidden_ref_below_rendered_depth_does_not_fail_run(capture_request, other_host):
    schema = {"$ref": f"{other_host.url}/thing.json"}
    for _ in range(15):
        schema = properties(inner=schema) | {"required": []}
    write_operation("post", requestBody=body(schema))
    assert capture_request({"inner": {}}).json() == {"inner": {}}
    assert not other_host.requests


@pytest.mark.parametrize(
    ("version", "top", "settings", "expected"),
    [
        ("3.1.0", {"servers": [REGIONAL_SERVER]}, {}, "https://us.example.com/v1"),
        ("3.1.0", {"servers": [REGIONAL_SERVER]}, {"server_variables": {"region": "eu"}}, "https://eu.example.com/v1"),
        (
            "3.1.0",
            {"servers": [{"url": "http://example.com"}, {"url": "https://example.com"}]},
            {},
            "https://example.com",
        ),
        ("3.1.0", {"servers": [{"url": "https://{tenant}.example.com"}]}, {}, None),
        ("3.1.0", {"servers": [{"url": "/v1"}]}, {}, None),
        ("3.1.0", {"servers": [{"url": "api/v1"}]}, {}, None),
        ("3.1.0", {}, {}, None),
        (
            "3.0.0",
            {"servers": [{"url": "https://{{host}}"}]},
            {"server_variables": {"host": "a.test"}},
            "https://a.test",
        ),
        ("2.0", {"host": "example.com", "basePath": "/v2", "schemes": ["http", "https"]}, {}, "https://example.com/v2"),
    ],
)
def test_base_url_defaults_to_description_server(version, top, settings, expected):
    write_operation(version=version, top=top)
    assert create_connection(**settings).base_url == expected


def test_agent_requires_base_url_and_known_server_variables(call_operation):
    write_operation(top={"servers": [{"url": "/v1"}]})
    with pytest.raises(ConfigError, match=r"Set base_url, as in https://example\.com/v1"):
        call_operation(base_url=None)
    write_operation(top={"servers": [REGIONAL_SERVER]})
    with pytest.raises(ConfigError, match='Did you mean "region"'):
        call_operation(server_variables={"regoin": "eu"})


def test_operation_server_is_used_unless_base_url_is_set(api, other_host, call_operation):
    write_operation(servers=[{"url": other_host.url}], top={"servers": [{"url": api.url}]})
    call_operation()
    assert (len(api.requests), len(other_host.requests)) == (1, 0)
    call_operation(base_url=None)
    assert (len(api.requests), len(other_host.requests)) == (1, 1)


def test_refs_resolve_against_containing_file():
    write_file("spec/api.yaml", "openapi: 3.0.0\npaths:\n  /things:\n    post: {$ref: my ops/create.yaml}")
    write_file(
        "spec/my ops/create.yaml", {"operationId": "op", "requestBody": body({"$ref": "../../shared.yaml#/a~1b"})}
    )
    write_file("shared.yaml", {"a/b": {"$ref": "#/Thing"}, "Thing": properties(name=TEXT)})
    assert get_argument_names(create_connection("spec/api.yaml")) == ["name"]


@pytest.mark.parametrize("route", ["path", "link", "uri"])
def test_file_outside_project_requires_allow_outside_refs(tmp_path_factory, route):
    outside = tmp_path_factory.mktemp("outside") / "thing.json"
    write_file(outside, properties(name=TEXT))
    Path("link.json").symlink_to(outside)
    target = {"path": f"../{outside.parent.name}/thing.json", "link": "link.json", "uri": outside.as_uri()}[route]
    write_operation("post", requestBody=body({"$ref": target}))
    with pytest.raises(ConfigError, match="allow_outside_refs"):
        get_argument_names(create_connection())
    assert get_argument_names(create_connection(allow_outside_refs=True)) == ["name"]


def test_remote_ref_requires_allow_remote_refs_and_gets_no_credential(api, other_host):
    other_host.answers["/thing.json"] = MockResponse(properties(name=TEXT))
    write_operation("post", requestBody=body({"$ref": f"{other_host.url}/thing.json"}))
    with pytest.raises(ConfigError, match="allow_remote_refs"):
        get_argument_names(create_connection())
    assert not other_host.requests
    settings = {"base_url": api.url, "auth": {"type": "bearer", "token": "s3cret"}, "allow_remote_refs": True}
    assert get_argument_names(create_connection(**settings)) == ["name"]
    assert other_host.requests[0].headers["Authorization"] is None


def test_remote_description_can_reference_own_host_but_no_local_file(api):
    write_file("local.json", properties(private=TEXT))
    parts = [{"$ref": "thing.json"}, {"$ref": Path("local.json").resolve().as_uri()}]
    write_operation("post", requestBody=body({"allOf": parts}), top={"servers": [{"url": "/v1"}]})
    api.answers = {
        "/docs/api": MockResponse(Path("api.json").read_bytes()),
        "/docs/thing.json": MockResponse(properties(name=TEXT)),
    }
    connection = create_connection(f"{api.url}/docs/api", allow_outside_refs=True)
    assert (get_argument_names(connection), connection.base_url) == (["name"], f"{api.url}/v1")


def test_redirect_to_login_page_suggests_authentication(api):
    api.answers = {
        "/api.json": MockResponse(status=302, headers={"Location": "/login"}),
        "/login": MockResponse(b"<html>"),
    }
    with pytest.raises(ConfigError, match=r"perhaps to log in. Download it first"):
        create_connection(f"{api.url}/api.json")
    with pytest.raises(ConfigError, match=r"perhaps to log in. Check the credential"):
        create_connection(f"{api.url}/api.json", auth={"type": "bearer", "token": "stale"}, base_url=api.url)


def test_protected_description_is_fetched_with_api_credential(api):
    write_operation()
    content = Path("api.json").read_bytes()
    api.answers["/api.json"] = lambda request: MockResponse(content, 200 if request.headers["Authorization"] else 401)
    auth = {"type": "bearer", "token": "s3cret"}
    with pytest.raises(ConfigError, match=r"HTTP 401.*base_url"):
        create_connection(f"{api.url}/api.json", auth=auth)
    assert len(create_connection(f"{api.url}/api.json", auth=auth, base_url=api.url).operations) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!DOCTYPE html>\n<html>", "a web page"),
        ("name: agent", "not an OpenAPI description"),
        ("[1]", "not an OpenAPI"),
        ("info: {schema: 'https://schema.getpostman.com/json/collection/v2.1.0/'}", "a Postman collection"),
    ],
)
def test_non_openapi_file_is_identified_in_error(content, message):
    write_file("api.yaml", content)
    with pytest.raises(ConfigError, match=message):
        create_connection("api.yaml")


def test_description_over_50_mb_is_refused():
    with Path("api.json").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ConfigError, match="limit of 50 MB"):
        create_connection()


def test_cache_is_private_tracks_edits_and_survives_corruption():
    def load_operation_id(operation):
        write_file(
            "api.yaml", f"openapi: 3.0.0\npaths: {{/a: {{get: {{operationId: {operation}}}}}}}\n" + "#\n" * 20_000
        )
        return create_connection("api.yaml").operations[0].id

    assert load_operation_id("first") == "first"
    [entry] = (user_cache_path("loopwright") / "openapi").iterdir()
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    entry.write_text(entry.read_text().replace("first", "cached"))
    assert (load_operation_id("first"), load_operation_id("second")) == ("cached", "second")
    entry.write_text('{"openapi": ')
    assert load_operation_id("first") == "first"


def test_file_needed_only_for_validation_is_fetched_during_run(api):
    schema, arguments = {"$ref": "leaf.json"}, "not a number"
    for _ in range(14):  # Deeper than the model is shown.
        schema, arguments = properties(inner=schema), {"inner": arguments}
    write_operation("post", requestBody=body(schema))
    api.answers = {
        "/api.json": MockResponse(Path("api.json").read_bytes()),
        "/leaf.json": MockResponse({"type": "integer"}),
    }
    connections = {"api": {"openapi": f"{api.url}/api.json", "base_url": api.url}}
    agent = create_scripted_agent(call("api_op", **arguments), "Ok.", tools=["api.op"], connections=connections)
    assert [request.target for request in api.requests] == ["/api.json"]
    assert 'not of type "integer"' in agent.run().calls[0].error


def test_ref_in_literal_data_of_secondary_file_is_not_rebased(capture_request):
    data = {"$ref": "x"}
    schema = {"type": "object", "enum": [data], "default": data}
    write_file("parts/thing.json", properties(link=schema, properties=schema, fixed={"type": "object", "const": data}))
    write_operation("post", requestBody=body({"$ref": "parts/thing.json"}))
    assert "file:" not in json.dumps(create_connection().get_tool("op").parameters)
    arguments = dict.fromkeys(("link", "properties", "fixed"), data)
    assert capture_request(arguments).json() == arguments


@pytest.mark.parametrize("name", ["enum", "default", "example"])
@pytest.mark.parametrize("location", ["properties", "own file", "group"])
def test_schema_named_like_keyword_keeps_its_ref(name, location):
    named = {name: {"$ref": "count.json"}}
    things = {
        "properties": properties(**named, schema=TEXT),
        "own file": {"properties": {"$ref": "named.json"}},
        "group": properties(**{name: {"$ref": f"#/Group/{name}"}}) | {"Group": named},
    }
    write_file("parts/count.json", {"type": "integer"})
    write_file("parts/named.json", named)
    write_file("parts/thing.json", things[location])
    write_operation("post", requestBody=body({"$ref": "parts/thing.json"}))
    assert create_connection().get_tool("op").parameters["properties"][name] == {"type": "integer"}


def test_pointer_missing_from_secondary_file_resolves_in_root(caplog):
    thing = properties(a=ref("A"), b=ref("B"), c={"$ref": "missing.json#/components/schemas/A"})
    write_file("thing.json", thing | {"components": {"schemas": {"B": TEXT}}})
    schemas = {"A": {"type": "integer"}, "B": {"type": "integer"}}
    write_operation("post", requestBody=body({"$ref": "thing.json"}), top={"components": {"schemas": schemas}})
    rendered = create_connection().get_tool("op").parameters["properties"]
    assert [rendered[name].get("type") for name in "abc"] == ["integer", "string", None]
    assert "missing.json#/components/schemas/A' points at nothing. A schema there is read as any value" in caplog.text


@pytest.fixture
def load_agent(provider):
    """Lock the original description, and return a function that loads an agent against that lock."""
    write_operation(top={"servers": [TENANT_SERVER]})
    write_lock(Path("agent.yaml.lock"), [create_connection(server_variables={"tenant": "ours"}).get_tool("op")])

    def load_agent(tenant):
        connection = f"{{openapi: api.json, server_variables: {{tenant: {tenant}}}}}"
        Path("agent.yaml").write_text(f"instructions: Go.\nconnections: {{api: {connection}}}\ntools: [api.op]")
        return Agent.from_file("agent.yaml", storage=None, **provider.settings)

    return load_agent


@pytest.mark.parametrize(
    ("path", "host", "expected_url"),
    [("/other", "127.0.0.1", "127.0.0.1/{tenant}/other"), ("/things", "localhost", "localhost/{tenant}/things")],
)
def test_description_change_cannot_reroute_locked_tool(load_agent, path, host, expected_url):
    load_agent("another").close()  # Configured server variables are not locked.
    write_operation(path=path, top={"servers": [TENANT_SERVER | {"variables": {"host": {"default": host}}}]})
    with pytest.raises(ConfigError, match=r"api\.op has changed") as raised:
        load_agent("ours")
    assert f'+  "route": "GET http://{expected_url}"' in str(raised.value)
