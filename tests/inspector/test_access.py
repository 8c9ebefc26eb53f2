import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from loopwright.inspector import create_app
from support.inspector import AGENT_PATH, TOKEN, sign_in


def list_paths(client, method):
    routes = [route for route in client.app.routes if method in getattr(route, "methods", ["GET"])]
    return [route.path_format.format(path="page.js") for route in routes]


def test_every_route_needs_the_token(anonymous_client):
    for method in ("GET", "POST"):
        status_codes = {
            anonymous_client.request(method, f"{path}?token=wröng").status_code
            for path in list_paths(anonymous_client, method)
        }
        assert status_codes == {401}


def test_the_link_is_exchanged_for_a_cookie_that_is_not_the_token(anonymous_client):
    response = anonymous_client.get(f"/?token={TOKEN}")
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie
    assert TOKEN not in cookie + response.text
    assert anonymous_client.get("/").status_code == 200


def test_the_cookie_alone_does_not_authorize_writes(client):
    key = client.headers.pop("X-Inspector-Key")
    assert {client.post(path).status_code for path in list_paths(client, "POST")} == {403}
    assert all(key not in client.get(path, params={"file": AGENT_PATH}).text for path in list_paths(client, "GET"))


@pytest.mark.parametrize(
    "headers",
    [{"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://127.0.0.1:3000"}],
)
def test_a_cross_origin_request_is_refused_even_on_another_loopback_port(client, headers):
    assert client.get("/", headers=headers).status_code == 403
    assert client.post("/agents/create", headers=headers).status_code == 403


def test_a_dns_rebinding_host_is_refused(anonymous_client):
    assert anonymous_client.get(f"/?token={TOKEN}", headers={"Host": "rebound.example:2025"}).status_code == 403


def test_pages_may_run_only_their_own_scripts_and_cannot_be_framed(client):
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'; script-src 'self';" in policy and "frame-ancestors 'none'" in policy


def test_mounted_under_a_path_its_links_and_cookie_stay_there(project, file):
    server = Starlette(routes=[Mount("/inspector", create_app(project, token=TOKEN, in_server=True))])
    client = sign_in(TestClient(server), f"/inspector/?token={TOKEN}")
    assert [cookie.path for cookie in client.cookies.jar] == ["/inspector"]
    page = client.get("/inspector/agents").text
    assert page.count('href="/') == page.count('href="/inspector/') > 5


def test_no_path_from_a_request_reaches_the_disk(client, project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "other.yaml"
    outside.write_text("instructions: Private words.")
    (project / "config/link.yaml").symlink_to(outside)
    for name in (str(outside), "config/link.yaml", "config/../pyproject.toml"):
        assert client.get("/agent", params={"file": name}).status_code == 404
    assert "Private words" not in client.get("/agents").text
    assert client.get("/static/..%2Fapp.py").status_code == 404
