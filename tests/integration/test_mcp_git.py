import os
import shutil
import subprocess
from pathlib import Path

import pytest

from loopwright import Agent
from loopwright.testing import ScriptedModel, call

pytestmark = pytest.mark.integration

EXAMPLE = Path(__file__).parents[2] / "config/git.yaml"


def run_git(*arguments):
    return subprocess.run(["git", "-C", "repo", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def server():
    program = shutil.which(os.environ.get("MCP_SERVER_GIT", "mcp-server-git"))
    assert program, "Install it with scripts/install-mcp-server-git, and set MCP_SERVER_GIT to the path that it prints."
    return program


@pytest.fixture
def repo(project):
    directory = project / "repo"
    directory.mkdir()
    run_git("init")
    for key, value in {"user.name": "Test", "user.email": "test@example.com"}.items():
        run_git("config", key, value)
    run_git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Lay the keel")
    (directory / "sail.txt").write_text("canvas")
    return directory


def test_the_example_agent_reads_a_repository_and_cannot_change_it(server, repo, monkeypatch):
    monkeypatch.setenv("MCP_SERVER_GIT", server)
    monkeypatch.setenv("GIT_REPOSITORY", str(repo))
    model = ScriptedModel([[call("git_git_log"), call("git_git_status")], call("git_git_add", files=["."]), "done"])
    with Agent.from_file(EXAMPLE, model=model, storage=None) as agent:
        assert agent.run("What is new?").output == "done"
    log, status = (message.content for message in model.requests[1][-2:])
    assert "Lay the keel" in log and run_git("rev-parse", "HEAD").strip() in log
    assert "sail.txt" in status
    assert run_git("status", "--porcelain") == "?? sail.txt\n"


def test_agent_commits_after_approval(server, repo):
    model = ScriptedModel(
        [
            call("git_git_add", repo_path=str(repo), files=["sail.txt"]),
            call("git_git_commit", repo_path=str(repo), message="Raise the sail"),
            "done",
        ]
    )
    connections = {"git": {"mcp": {"command": server, "args": ["-r", str(repo)]}}}
    with Agent(instructions="Commit.", model=model, connections=connections, tools=["git.git_add", "git.*"]) as agent:
        paused = agent.run("Commit the sail.")
        assert paused.halted == "awaiting_approval"
        assert run_git("log", "--format=%s") == "Lay the keel\n"
        assert agent.resume(paused.run_id, decisions=[{"type": "approve"}]).output == "done"
    assert run_git("log", "--format=%s") == "Raise the sail\nLay the keel\n"
    assert run_git("status", "--porcelain") == ""
