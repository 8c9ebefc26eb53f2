"""The project that `loopwright init` writes. Its files are strings, since package data omits hidden files."""

import shlex
from pathlib import Path

from rich.text import Text

from loopwright.cli.terminal import escape_text, stdout
from loopwright.core.errors import ConfigError

_AGENT = """\
name: assistant
description: Answers questions about dates.
instructions: >-
  You answer questions about dates. Use the tools, and never count days yourself. Answer in one sentence.

# groq, openrouter, openai (any compatible server), or local, which needs no key.
provider: groq
max_iterations: 8

tools:
  - python: tools.dates:today
  - python: tools.dates:days_between

# To give it operations of your own API, list them with `loopwright tools shop.yaml`, then add:
#
#   - shop.getOrder
# connections:
#   shop: {openapi: shop.yaml, base_url: "${SHOP_URL}", auth: {type: bearer, token: "${SHOP_TOKEN}"}}
"""

_TOOLS = '''\
"""A tool is a function. The model reads its name, its docstring and its types."""

from datetime import date

from loopwright import tool


@tool(side_effect="read")
def today() -> str:
    """Get the current date, as YYYY-MM-DD, and its day of the week."""
    return date.today().strftime("%Y-%m-%d, %A")


@tool(side_effect="read")
def days_between(start: date, end: date) -> int:
    """Count the days from one date to another. The count is negative if the end comes first."""
    return (end - start).days
'''

_GRAPH = """\
from pathlib import Path

from loopwright import Agent

graph = Agent.from_file(Path(__file__).parents[1] / "config" / "assistant.yaml").graph
"""

_LANGGRAPH = """\
{
  "dependencies": ["."],
  "graphs": {"assistant": "./graphs/assistant.py:graph"},
  "env": ".env"
}
"""

_CASES = """\
agent: assistant.yaml
cases:
  - name: counts with the tool
    input: How many days are there from 2024-02-01 to 2024-03-01?
    traces:
      - any_order: [days_between]
    output: {contains: "29"}
"""

_ENV = """\
# Copy this file to .env, and fill in the key of the provider that you use.
GROQ_API_KEY=
# OPENROUTER_API_KEY=
# OPENAI_API_KEY=
"""

_FILES = {
    "config/assistant.yaml": _AGENT,
    "config/assistant.cases.yaml": _CASES,
    "tools/dates.py": _TOOLS,
    "graphs/assistant.py": _GRAPH,
    "langgraph.json": _LANGGRAPH,
    ".env.example": _ENV,
    ".gitignore": ".env\n.loopwright/\n.langgraph_api/\n.venv/\n__pycache__/\n",
}

_HINTS_IF_KEPT = {
    "langgraph.json": 'to serve the agent, its graphs need "assistant": "./graphs/assistant.py:graph"',
    ".gitignore": "make sure that it lists .env and .loopwright/",
}

_NEXT_STEPS = {
    "cp -n .env.example .env": "then put your key in it; with no key, add --provider local to a run",
    "loopwright check config/assistant.yaml": "",
    'loopwright run config/assistant.yaml "How many days are left in this year?"': "",
}


def create_project(directory: Path) -> None:
    for name, content in _FILES.items():
        if _create_file(directory / name, content):
            stdout.print(Text.assemble(("  created  ", "green"), name))
        else:
            hint = f"  {_HINTS_IF_KEPT.get(name, '')}".rstrip()
            stdout.print(Text.assemble(("  kept     ", "yellow"), name, (hint, "dim")))
    stdout.print("\nNext", style="bold")
    if directory.resolve() != Path.cwd():
        stdout.print(escape_text(f"  cd {shlex.quote(str(directory))}"))
    for command, comment in _NEXT_STEPS.items():
        stdout.print(Text.assemble(f"  {command}", (comment and f"  # {comment}", "dim")))


def _create_file(path: Path, content: str) -> bool:
    """Return False, and write nothing, if `path` exists."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() or path.is_symlink():
            return False
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"Cannot create {path}: {error.strerror}: {error.filename}. Choose another DIR.") from None
    return True
