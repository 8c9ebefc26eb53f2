"""Credentials: how they are sent and redacted, and which redirects they follow."""

import asyncio
import base64
import json
from pathlib import Path
from urllib.parse import parse_qs, quote

import pytest

from loopwright import ConfigError, ToolContext, ToolError
from loopwright.utils.secrets import SecretRedactor
from support.descriptions import (
    TEXT,
    body,
    create_connection,
    get_argument_names,
    parameter,
    properties,
    write_operation,
)
from support.http_api import MockResponse

KEY = "s3cret-k3y"
BASIC = base64.b64encode(f"ann:{KEY}".encode()).decode()
AUTH_CASES = [
    ({"auth": {"type": "bearer", "token": f"{KEY}\n"}}, f"Authorization: Bearer {KEY}"),
    ({"auth": {"type": "Bearer", "token": f"Bearer {KEY}"}}, f"Authorization: Bearer {KEY}"),
    ({"auth": {"type": "basic", "username": "ann", "password": KEY}}, f"Authorization: Basic {BASIC}"),
    ({"auth": {"type": "apiKey", "header": "X-Shop", "value": KEY}}, f"X-Shop: {KEY}"),
    ({"auth": {"type": "api_key", "in": "query", "name": "k", "key": KEY}}, f"/things?k={KEY}"),
    ({"auth": {"type": "api-key", "in": "cookie", "name": "sid", "key": KEY}}, f"Cookie: sid={KEY}"),
    ({"headers": {"Authorization": f"Bot {KEY}"}}, f"Authorization: Bot {KEY}"),
]

PUNCTUATED_KEY = "SEKRET/ab+cd=123456"
QUERY_AUTH = {"type": "api_key", "name": "k", "in": "query", "key": PUNCTUATED_KEY}
BEARER_AUTH = {"type": "bearer", "token": PUNCTUATED_KEY}
PET_RESPONSE = MockResponse(properties(name=TEXT))


def format_request(request):
    return f"{request.target}\n{request.headers}"


def build_security_schemes(**by_name):
    return {"components": {"securitySchemes": by_name}}


@pytest.mark.parametrize(("settings", "expected"), AUTH_CASES)
def test_credential_reaches_api_but_not_model(api, call_operation, settings, expected):
    write_operation()
    api.answers["/things"] = lambda request: MockResponse({"echo": format_request(request)})
    observation = call_operation(**settings)
    assert expected in format_request(api.requests[0])
    assert "[redacted]" in observation
    assert KEY not in observation
    assert BASIC not in observation


@pytest.mark.parametrize(("settings", "expected"), AUTH_CASES)
def test_credential_follows_only_same_origin_redirects(api, other_host, call_operation, settings, expected):
    write_operation(path="/old")
    api.answers["/old"] = MockResponse(status=301, headers={"Location": "/things"})
    api.answers["/things"] = lambda request: MockResponse(
        status=302, headers={"Location": other_host.url + request.target}
    )
    call_operation(**settings)
    assert expected in format_request(api.requests[1])
    assert KEY not in format_request(other_host.requests[0])
    assert BASIC not in format_request(other_host.requests[0])


def test_key_in_path_is_redacted(api, call_operation, monkeypatch):
    key = f"123456:{KEY}"
    api.answers[f"/bot{key}/things"] = lambda request: MockResponse(f"Cannot GET {request.target}".encode(), 404)
    write_operation(top={"servers": [{"url": api.url + "/bot{token}"}]})
    assert "/bot[redacted]/things" in call_operation(base_url=None, server_variables={"token": key})
    monkeypatch.setenv("BOT_TOKEN", key)
    assert "/bot[redacted]/things" in call_operation(base_url=api.url + "/bot${BOT_TOKEN}")


@pytest.mark.parametrize("name", ["key", "code", "appid"])
def test_key_in_base_url_query_is_redacted(api, call_operation, name):
    write_operation()
    api.answers["/things"] = lambda request: MockResponse({"echo": request.target})
    assert f"{name}=[redacted]" in call_operation(base_url=f"{api.url}?{name}={KEY * 2}")
    assert "appid=252490" in call_operation(base_url=f"{api.url}?appid=252490")


def test_truncated_error_contains_no_credential_fragment(api, call_operation):
    write_operation()
    api.answers["/things"] = MockResponse(("x" * 1992 + KEY).encode(), 401)
    assert KEY[:6] not in call_operation(auth={"type": "bearer", "token": KEY})


def test_api_key_location_defaults_to_security_scheme(capture_request):
    write_operation(top=build_security_schemes(key={"type": "apiKey", "in": "query", "name": "appid"}))
    for auth in ({"key": KEY}, {"key": KEY, "name": "appid"}):
        request = capture_request(auth={"type": "api_key", **auth})
        assert (request.target, request.headers["appid"]) == (f"/things?appid={KEY}", None)
    write_operation()
    with pytest.raises(ConfigError, match=r"set auth\.name and auth\.in for the API key"):
        create_connection(auth={"type": "api_key", "key": KEY})


def test_credential_parameter_is_not_an_argument():
    hidden = [
        parameter("token", description="Authentication token. Requires a scope.", required=True),
        parameter("appid"),
        parameter("api_key"),
        *(parameter(name, "header") for name in ("Authorization", "X-Tenant", "Host", "X-HTTP-Method-Override")),
    ]
    visible = [parameter("key", description="The key of the project."), parameter("page_token")]
    write_operation(
        parameters=hidden + visible, top=build_security_schemes(key={"type": "apiKey", "in": "query", "name": "appid"})
    )
    tool = create_connection(headers={"x-tenant": "7"}).get_tool("op")
    for schema in (tool.parameters, tool.full_parameters()):
        assert (list(schema["properties"]), schema.get("required", [])) == (["key", "page_token"], [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auth": {"type": "bearer", "token": ""}}, 'needs "token"'),
        ({"auth": {"type": "bearer", "token": KEY, "password": KEY}}, 'not "password"'),
        ({"auth": {"type": "oauth2", "client_id": "a", "client_secret": KEY}}, 'needs "token_url"'),
        ({"headers": {"X-A": f"{KEY}\nX-B: 1"}}, "one line"),
        ({"base_url": "example.com"}, "absolute URL"),
        ({"base_url": f"https://ann:{KEY}@example.com"}, "type: basic"),
    ],
)
def test_invalid_setting_error_omits_credential(call_operation, settings, message):
    write_operation()
    with pytest.raises(ConfigError, match=message) as raised:
        call_operation(**settings)
    assert KEY not in str(raised.value)


class TestOAuth:
    @pytest.fixture
    def issuer(self, other_host):
        other_host.lifetime = 3600
        other_host.answers["/token"] = lambda _: MockResponse(
            {"access_token": f"issued-{len(other_host.requests)}", "expires_in": other_host.lifetime}
        )
        return other_host

    @pytest.fixture
    def secrets(self):
        return SecretRedactor()

    @pytest.fixture
    def call_tool(self, api, issuer, secrets):
        write_operation("post")
        auth = {"type": "oauth2", "tokenUrl": f"{issuer.url}/token", "clientId": "ann", "clientSecret": KEY}
        tool = create_connection(base_url=api.url, auth=auth | {"scopes": ["a", "b"]}, secrets=secrets).get_tool("op")
        return lambda: tool.call({}, ToolContext("run"))

    async def test_concurrent_calls_share_one_token(self, api, issuer, call_tool, secrets):
        await asyncio.gather(*(call_tool() for _ in range(4)))
        [request] = issuer.requests
        assert request.headers["Authorization"] == f"Basic {BASIC}"
        assert parse_qs(request.body.decode()) == {"grant_type": ["client_credentials"], "scope": ["a b"]}
        assert {request.headers["Authorization"] for request in api.requests} == {"Bearer issued-1"}
        assert secrets.redact(f"issued-1 {KEY} {BASIC}") == "[redacted] [redacted] [redacted]"

    async def test_expired_token_is_renewed_before_use(self, api, issuer, call_tool):
        issuer.lifetime = 0
        await call_tool()
        await call_tool()
        assert [request.headers["Authorization"] for request in api.requests] == ["Bearer issued-1", "Bearer issued-2"]

    async def test_revoked_token_is_renewed_once_for_all_calls(self, api, issuer, call_tool):
        api.answers["/things"] = lambda request: MockResponse(
            [], 401 if "issued-1" in request.headers["Authorization"] else 200
        )
        assert await asyncio.gather(*(call_tool() for _ in range(4))) == [[]] * 4
        assert len(issuer.requests) == 2

    async def test_write_is_not_sent_when_token_request_fails(self, api, issuer, call_tool):
        issuer.answers["/token"] = MockResponse(status=503)
        with pytest.raises(ToolError, match="OAuth2 token") as raised:
            await call_tool()
        assert (raised.value.passing, raised.value.may_have_run, api.requests) == (True, False, [])


def redirect_to(location):
    return MockResponse(status=302, headers={"Location": location})


def build_description_response(ref, **top):
    write_operation("post", requestBody=body({"$ref": ref}), top=top)
    return MockResponse(Path("api.json").read_bytes())


def get_authenticated_targets(server):
    return [request.target for request in server.requests if request.headers["Authorization"]]


def test_signed_url_is_followed_without_reencoding(api, other_host, call_operation):
    write_operation()
    link = "/a%2fb.json?sig=x%2By%3d&from=%2Fthings%3Fformat%3Djson%26version%3D2024-01-01"
    api.answers["/things"] = redirect_to(other_host.url + link)
    assert json.loads(call_operation(auth=QUERY_AUTH, base_url=f"{api.url}?format=json&version=2024-01-01")) == {
        "done": True
    }
    assert [request.target for request in other_host.requests] == [link]


def test_same_origin_redirect_may_contain_key(api, call_operation):
    write_operation()
    api.answers["/things"] = lambda request: redirect_to(f"/moved?from={quote(request.target, safe='')}")
    assert json.loads(call_operation(auth=QUERY_AUTH)) == {"done": True}


def test_cross_origin_ref_redirect_requires_allow_remote_refs(api, other_host):
    api.answers = {
        "/api.json": build_description_response("hop.json"),
        "/hop.json": redirect_to(f"{other_host.url}/pet.json"),
    }
    other_host.answers["/pet.json"] = PET_RESPONSE
    for settings in ({}, {"base_url": api.url, "auth": BEARER_AUTH}):
        with pytest.raises(ConfigError, match="allow_remote_refs"):
            get_argument_names(create_connection(f"{api.url}/api.json", **settings))
    assert not other_host.requests
    assert get_argument_names(create_connection(f"{api.url}/api.json", allow_remote_refs=True)) == ["name"]


def test_refs_resolve_against_final_url(api):
    api.answers = {
        "/docs/latest.json": redirect_to("/v2/api.json"),
        "/v2/api.json": build_description_response("pet.json"),
        "/v2/pet.json": redirect_to("/v2/pets/index.json"),
        "/v2/pets/index.json": MockResponse({"$ref": "#/Pet", "Pet": {"$ref": "cat.json"}}),
        "/v2/pets/cat.json": PET_RESPONSE,
    }
    assert get_argument_names(create_connection(f"{api.url}/docs/latest.json", base_url=api.url, auth=BEARER_AUTH)) == [
        "name"
    ]
    assert get_authenticated_targets(api) == list(api.answers)


def test_cross_origin_description_redirect_moves_neither_credential_nor_calls(api, other_host):
    api.answers["/latest.json"] = redirect_to(f"{other_host.url}/v2/api.json")
    other_host.answers = {
        "/v2/api.json": build_description_response("pet.json", servers=[{"url": "/v1"}]),
        "/v2/pet.json": PET_RESPONSE,
    }
    for base_url in (None, api.url, other_host.url):
        connection = create_connection(f"{api.url}/latest.json", base_url=base_url, auth=BEARER_AUTH)
        assert (get_argument_names(connection), connection.base_url) == (["name"], base_url or f"{api.url}/v1")
    assert not get_authenticated_targets(other_host)


def test_redirect_to_parent_path_does_not_widen_credential_scope(api):
    api.answers = {
        "/docs/api.json": redirect_to("/api.json"),
        "/api.json": build_description_response("/admin/reset"),
        "/admin/reset": PET_RESPONSE,
    }
    assert get_argument_names(create_connection(f"{api.url}/docs/api.json", base_url=api.url, auth=BEARER_AUTH)) == [
        "name"
    ]
    assert get_authenticated_targets(api) == ["/docs/api.json", "/api.json"]


def test_token_in_description_url_does_not_follow_redirect(api, other_host):
    api.answers["/api.json"] = redirect_to(f"{other_host.url}/login?next=%2Fapi.json%3Ftoken%3Dsekret-123456")
    with pytest.raises(ConfigError, match="holds a credential"):
        create_connection(f"{api.url}/api.json?token=sekret-123456")
    assert not other_host.requests


def test_other_host_cannot_change_credential_scope(api, other_host):
    other_host.answers["/hop"] = redirect_to(f"{api.url}/private/api.json")
    api.answers = {
        "/docs/api.json": redirect_to(f"{other_host.url}/hop"),
        "/private/api.json": build_description_response("pet.json"),
        "/private/pet.json": PET_RESPONSE,
    }
    assert get_argument_names(create_connection(f"{api.url}/docs/api.json", base_url=api.url, auth=BEARER_AUTH)) == [
        "name"
    ]
    assert get_authenticated_targets(api) == ["/docs/api.json"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda target: quote(target, safe=""),
        lambda target: quote(quote(target, safe=""), safe="").replace("2F", "2f"),
        lambda target: "".join(f"%25{byte:02x}" for byte in target.encode()),
        lambda target: "".join(f"%{'25' * 50}{byte:02x}" for byte in target.encode()),
    ],
)
@pytest.mark.parametrize("key", ["abc123def456", PUNCTUATED_KEY])
def test_cross_origin_redirect_with_encoded_key_is_refused(api, other_host, call_operation, encode, key):
    write_operation()
    api.answers["/things"] = lambda request: redirect_to(f"{other_host.url}/login?next={encode(request.target)}")
    observation = call_operation(auth=QUERY_AUTH | {"key": key})
    assert not other_host.requests
    assert "holds a credential" in observation


async def test_credential_in_path_does_not_follow_cross_origin_redirect(api, other_host):
    write_operation()
    secrets = SecretRedactor()
    secrets.add("123:abcdef")
    api.answers["/bot123:abcdef/things"] = lambda request: redirect_to(other_host.url + request.target)
    with pytest.raises(ToolError, match="holds a credential") as raised:
        await (
            create_connection(base_url=f"{api.url}/bot123:abcdef", secrets=secrets)
            .get_tool("op")
            .call({}, ToolContext("run"))
        )
    assert (raised.value.passing, other_host.requests) == (False, [])
