"""A user's program type-checks: its keywords, its output, its events and the docs' examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
PROGRAM = """
from typing import Any, assert_type

from pydantic import BaseModel

from loopwright import Agent, tool


class Guest(BaseModel):
    name: str


agent: Agent[Guest] = Agent(instructions="Go.", output_schema=Guest, max_iterations=3)
assert_type(agent.run("Hi").output, Guest | None)
assert_type(agent.resume("id").output, Guest | None)
assert_type(Agent(instructions="Go.", output_schema=list[Guest]).run().output, list[Guest] | None)
assert_type(Agent.from_file("agent.yaml", output_schema=Guest), Agent[Guest])
assert_type(Agent(instructions="Go.", output_schema={"type": "object"}), Agent[Any])
for event in agent.stream("Hi"):
    if event.type == "text_delta":
        assert_type(event.text, str)
    elif event.type == "tool_started":
        print(event.text)  # error

Agent(instrucions="Go.")  # error
Agent(instructions="Go.", max_iterations="ten")  # error
Agent.from_file("agent.yaml", max_iteration=3)  # error
agent.run("Hi", variable={})  # error
tool(print, side_effect="reed")  # error
tool(timeuot=3)  # error
"""


def run_mypy(paths):
    # Each page reuses names such as `agent` for values of other types.
    options = ["--config-file=", "--check-untyped-defs", "--allow-redefinition", "--local-partial-types"]
    options.append(f"--cache-dir={REPOSITORY / '.mypy_cache/examples'}")
    return subprocess.run([sys.executable, "-m", "mypy", *options, *paths], capture_output=True, text=True)


def run_pyright(paths):
    path = os.environ["PYRIGHT_DIRECTORY"] + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # No update check.
    command = ["pyright", "--pythonpath", sys.executable, *paths]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("run_checker", [run_mypy, pytest.param(run_pyright, marks=pytest.mark.integration)])
def test_checker_reports_the_mistakes_and_nothing_else(run_checker, project):
    sources = {"program.py": PROGRAM}
    for page in REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md"):
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
            sources[f"page_{page.stem.replace('-', '_')}.py"] = "\n".join(blocks)
    for name, source in sources.items():
        (project / name).write_text(source)

    checked = run_checker(list(sources))
    reported = set(re.findall(r"(\w+\.py):(\d+):(?:\d+ -)? error", checked.stdout))
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = {("program.py", str(number)) for number, line in lines if line.endswith("# error")}
    assert reported == expected, checked.stdout + checked.stderr
