"""Loopwright as a user installs it, in a clean virtual environment. `make test-install` runs this file."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from langgraph_sdk import get_sync_client

from support.provider import KEY, call
from support.serving import ServerProcess, open_project

REPOSITORY = Path(__file__).parents[2]

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GROQ_API_KEY": KEY})
    assert process.returncode == 0, process.stderr
    return process.stdout


def create_environment(directory):
    run_command(sys.executable, "-m", "venv", directory)
    return directory / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", output_directory, REPOSITORY)
    return next(output_directory.glob("*.whl"))


@pytest.fixture(scope="module")
def base_bin(tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def server_bin(tmp_path_factory, wheel):
    """With no constraints file, so pip resolves the newest releases that pyproject.toml allows."""
    bin_directory = create_environment(tmp_path_factory.mktemp("server"))
    run_command(bin_directory / "pip", "install", "--no-compile", f"{wheel}[server]")
    return bin_directory


def test_the_wheel_contains_the_whole_package_and_nothing_else(wheel):
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = REPOSITORY / "src"
    files = (path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packaged == {str(path.relative_to(source)) for path in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installation_without_extras_runs_an_agent_and_the_demo(origin, wheel, base_bin, provider):
    run_command(base_bin / "pip", "uninstall", "--yes", "loopwright")
    package = wheel if origin == "wheel" else f"git+file://{REPOSITORY}"
    run_command(base_bin / "pip", "install", "--no-compile", "--constraint", REPOSITORY / "constraints.txt", package)
    loopwright, options = base_bin / "loopwright", ("--base-url", provider.url)

    run_command(loopwright, "init")
    provider.script(call("days_between", start="2024-02-01", end="2024-03-01"), "It is 29.")
    output = run_command(loopwright, "run", "config/assistant.yaml", "Days?", "--json", *options)
    assert json.loads(output)["toolCalls"] == 1

    provider.script(call("backoffice_getKyc"), call("backoffice_postMessage", text="High risk."), "Posted.")
    assert "Posted to the channel\n  High risk." in run_command(loopwright, "demo", *options)


def test_an_unconstrained_installation_runs_an_agent(server_bin, project):
    with open_project(project):
        result = json.loads(run_command(server_bin / "loopwright", "run", "desk.yaml", "read", "--json"))
    assert (result["output"], result["toolCalls"]) == ("That is all done.", 1)


@pytest.mark.parametrize("command", ["loopwright serve", "langgraph dev --no-browser --no-reload"])
def test_an_unconstrained_installation_serves_an_agent(server_bin, project, command):
    executable, *arguments = command.split()
    with (
        open_project(project) as sample,
        ServerProcess([server_bin / executable, *arguments], project) as server,
        get_sync_client(url=server.url) as client,
    ):
        thread = client.threads.create()["thread_id"]
        client.runs.wait(thread, "desk", input={"input": "post once"})
        assert sample.get_posted_notes() == []
        state = client.runs.wait(thread, "desk", command={"resume": {"decisions": [{"type": "approve"}]}})
        assert (state["output"], sample.get_posted_notes()) == ("That is all done.", ["once"])
