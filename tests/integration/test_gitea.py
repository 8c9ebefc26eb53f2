import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

from loopwright import Agent
from loopwright.testing import ScriptedModel, call

pytestmark = pytest.mark.integration

AGENT_FILE = Path(__file__).parents[2] / "config/gitea.yaml"
NOBODY_UID = 65534
APP_INI = """
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
"""


def fetch_url(url, token=""):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(url, headers={"Authorization": f"token {token}"} if token else {})
    ) as response:
        return response.read()


def wait_until_healthy(url, server, log):
    while server.poll() is None:
        try:
            return fetch_url(f"{url}/api/healthz")
        except OSError:
            time.sleep(0.2)
    pytest.fail(f"Gitea stopped:\n{log.read_text()}")


@pytest.fixture
def gitea():
    """Start a Gitea server, and yield its URL and the token of its only user."""
    executable = shutil.which(os.environ.get("GITEA", "gitea"))
    assert executable, "Install it with scripts/install-gitea, and set GITEA to the path that it prints."
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # Gitea refuses to run as root, and other users cannot access pytest's temporary directories.
    with tempfile.TemporaryDirectory() as home:
        config, log = Path(home, "app.ini"), Path(home, "log.txt")
        config.write_text(APP_INI.format(port=port))
        options = {"cwd": home, "env": {"HOME": home, "PATH": f"{Path(executable).parent}:{os.defpath}"}}
        if os.geteuid() == 0:
            options |= {"user": NOBODY_UID, "group": NOBODY_UID, "extra_groups": []}
            for path in (home, config):
                os.chown(path, NOBODY_UID, NOBODY_UID)
        command = [executable, "--work-path", home, "--config", config]

        def run_gitea(arguments):
            return subprocess.check_output([*command, *arguments.split()], text=True, **options)

        run_gitea("migrate")
        run_gitea(
            "admin user create --username tester --email t@example.com --random-password --must-change-password=false"
        )
        scopes = "write:issue,write:repository,write:user"
        token = run_gitea(f"admin user generate-access-token --username tester --raw --scopes {scopes}").split()[-1]
        with (
            log.open("w") as log_file,
            subprocess.Popen([*command, "web"], stdout=log_file, stderr=log_file, **options) as server,
        ):
            try:
                wait_until_healthy(f"http://127.0.0.1:{port}", server, log)
                yield f"http://127.0.0.1:{port}", token
            finally:
                server.kill()


def test_example_agent_creates_repo_issue_and_attachment(gitea, monkeypatch):
    url, token = gitea
    monkeypatch.setenv("GITEA_URL", url)
    monkeypatch.setenv("GITEA_TOKEN", token)
    repo = {"owner": "tester", "repo": "shop"}
    log = {"filename": "log.txt", "content": "KeyError: 'sku'\r\nin café.py\n"}

    def attach_to_new_issue(messages):
        number = json.loads(messages[-1].content)["number"]
        return call("gitea_issueCreateIssueAttachment", **repo, index=number, attachment=log)

    model = ScriptedModel(
        [
            call("gitea_repoGet", **repo),
            call("gitea_createCurrentUserRepo", name="shop"),
            call("gitea_issueCreateIssue", **repo, title="Checkout fails", body="The cart was empty."),
            attach_to_new_issue,
            "Filed.",
        ]
    )
    with Agent.from_file(AGENT_FILE, model=model) as agent:
        assert agent.run("Checkout fails in shop.").output == "Filed."

    assert "HTTP 404" in model.requests[1][-1].content
    assert token not in str(model.requests)
    assert json.loads(fetch_url(f"{url}/api/v1/repos/tester/shop", token))["private"] is True
    [issue] = json.loads(fetch_url(f"{url}/api/v1/repos/tester/shop/issues", token))
    [attachment] = issue["assets"]
    assert (issue["title"], attachment["name"]) == ("Checkout fails", "log.txt")
    assert fetch_url(attachment["browser_download_url"], token).decode() == log["content"]
