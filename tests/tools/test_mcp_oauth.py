"""OAuth for MCP connections, against the official SDK's authorization server on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loopwright import Agent, ConfigError
from loopwright.testing import ScriptedModel, call
from support.oauth_server import CLIENT_ID, CLIENT_SECRET, serve_with_oauth
from support.serving import find_free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="redirects the token store with XDG_DATA_HOME")

CREDENTIALS = {"type": "oauth2", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "scopes": "notes"}


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """Also sets a browser that follows redirects, as one does for a user who is signed in."""
    browser = tmp_path / "browser"
    browser.write_text(f"#!{sys.executable}\nimport sys, urllib.request\nurllib.request.urlopen(sys.argv[1]).read()")
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def server():
    with serve_with_oauth() as server:
        yield server


def write_agent(url, auth=None, file="agent.yaml"):
    connection = {"mcp": {"url": url}, "auth": auth or {"type": "oauth2"}}
    settings = {"instructions": "Work.", "connections": {"notes": connection}, "tools": ["notes.whoami"]}
    Path(file).write_text(json.dumps(settings))


def load_agent(**overrides):
    def build_reply(messages):
        return messages[-1].text if messages[-1].type == "tool" else call("notes_whoami")

    return Agent.from_file("agent.yaml", model=ScriptedModel([build_reply] * 10), **overrides)


def run_login(*arguments):
    command = [sys.executable, "-m", "loopwright", "login", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=90, env=os.environ)
    return process.returncode, process.stdout + process.stderr


@pytest.mark.parametrize("endpoint_key", ["issuer", "token_url"])
@pytest.mark.parametrize("auth_method", ["client_secret_basic", "client_secret_post"])
def test_client_credentials_token_is_reused_renewed_and_redacted(server, data_directory, endpoint_key, auth_method):
    server.add_client(auth_method)
    endpoint = server.issuer if endpoint_key == "issuer" else f"{server.issuer}/token"
    write_agent(server.url, CREDENTIALS | {endpoint_key: endpoint, "audience": "notes-api"})
    with load_agent() as agent:
        outputs = [agent.run("Go").output, agent.run("Go").output]
        [request] = server.client_credentials_requests
        server.access_tokens.clear()
        outputs.append(agent.run("Go").output)

    assert outputs == [f"{CLIENT_ID} with [redacted]"] * 3
    assert (len(server.client_credentials_requests), server.call_count) == (2, 3)
    assert (request["scope"], request["resource"], request["audience"]) == ("notes", server.url, "notes-api")
    assert not data_directory.exists()


def test_rejected_client_secret_is_reported_at_startup(server):
    server.add_client()
    write_agent(server.url, CREDENTIALS | {"issuer": server.issuer, "client_secret": "outdated-secret"})
    with pytest.raises(ConfigError, match="invalid_client") as raised:
        load_agent()
    assert "outdated-secret" not in str(raised.value)


def test_client_secret_goes_only_to_the_configured_issuer(server):
    with serve_with_oauth() as other:
        other.add_client()
        server.add_client()
        write_agent(server.url, CREDENTIALS | {"issuer": other.issuer})
        with pytest.raises(ConfigError, match="rejected"):
            load_agent()
    assert other.client_credentials_requests and not server.client_credentials_requests


def test_login_stores_a_private_token_that_agents_use_and_refresh(server, data_directory):
    write_agent(server.url)
    Path("unrelated.yaml").write_text("instructions: Work.\nbase_url: ${UNSET_VARIABLE}")
    with pytest.raises(ConfigError, match="Run: loopwright login notes"):
        load_agent()

    exit_code, output = run_login("notes")
    assert (exit_code, 'Signed in to "notes".' in output) == (0, True)
    assert not any(token in output for token in server.access_tokens | server.refresh_tokens)
    store = data_directory / "loopwright/oauth"
    assert {path.stat().st_mode & 0o077 for path in (store, *store.iterdir())} == {0}

    for _ in range(2):  # The second agent needs the refresh token that the first one stored.
        with load_agent() as agent:
            assert agent.run("Go").output == "ann with [redacted]"
            server.access_tokens.clear()
            assert agent.run("Go").output == "ann with [redacted]"
    assert server.call_count == 4


def test_running_agent_asks_for_a_login_and_then_uses_it(server):
    write_agent(server.url)
    run_login("notes")
    with load_agent() as agent:
        assert run_login("notes", "--logout")[0] == 0
        assert not server.refresh_tokens
        result = agent.run("Go")
        assert ("Run: loopwright login notes" in result.output, result.doubtful, server.call_count) == (True, (), 0)

        run_login("notes")
        assert agent.run("Go").output == "ann with [redacted]"


def test_login_with_a_registered_client():
    with serve_with_oauth(allows_registration=False) as server:
        write_agent(server.url)
        exit_code, output = run_login("notes")
        assert (exit_code, 'Set "client_id"' in output) == (1, True)

        redirect_uri = f"http://127.0.0.1:{find_free_port()}/callback"
        server.add_client(redirect_uris=[redirect_uri])
        keys = {"grant": "authorization_code", "issuer": server.issuer, "redirect_uri": redirect_uri}
        write_agent(server.url, CREDENTIALS | keys)
        assert run_login("notes", "--agent", "agent.yaml")[0] == 0
        with load_agent() as agent:
            assert agent.run("Go").output == "ann with [redacted]"


def test_denied_login_fails_and_stores_no_token(server):
    write_agent(server.url)
    server.denies_access = True
    exit_code, output = run_login("notes")
    assert (exit_code, "access_denied" in output, "Traceback" in output) == (1, True, False)
    with pytest.raises(ConfigError, match="loopwright login"):
        load_agent()


def test_login_names_what_is_wrong_with_the_connection(server):
    def get_usage_error(*arguments):
        exit_code, output = run_login(*arguments)
        assert exit_code == 2
        return output

    write_agent(server.url, CREDENTIALS | {"issuer": server.issuer})
    write_agent(server.url, {"type": "bearer", "token": "static"}, "other.yaml")
    assert 'no connection "absent"' in get_usage_error("absent")
    assert "Select one with --agent" in get_usage_error("notes")
    assert "needs no login" in get_usage_error("notes", "--agent", "agent.yaml")
    assert "auth: {type: oauth2}" in get_usage_error("notes", "--agent", "other.yaml")


def test_server_that_needs_oauth_names_the_setting(server):
    with pytest.raises(ConfigError, match=r"(?s)HTTP 401.*auth: \{type: oauth2\}"):
        Agent(
            instructions="Work.",
            connections={"s": {"mcp": {"url": server.url}}},
            tools=["s.*"],
            model=ScriptedModel([]),
        )


@pytest.mark.parametrize(
    ("auth", "message"),
    [
        (CREDENTIALS, 'needs "issuer"'),
        (CREDENTIALS | {"client_secret": ""}, 'needs "client_secret"'),
        ({"type": "oauth2", "grant": "client_credentials"}, 'needs "client_secret"'),
        ({"type": "oauth2", "client_secret": CLIENT_SECRET}, 'needs "client_id"'),
        ({"type": "oauth2", "audience": "notes-api"}, 'but not "audience"'),
        ({"type": "bearer", "token": "static", "issuer": "x"}, 'but not "issuer"'),
        ({"type": "oauth2", "redirect_uri": "http://127.0.0.1:1/callback"}, 'needs "issuer"'),
    ],
)
def test_invalid_auth_is_refused(server, auth, message):
    write_agent(server.url, auth)
    with pytest.raises(ConfigError, match=message):
        load_agent()
