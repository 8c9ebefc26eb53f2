import io
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from loopwright.cli import main
from support.command_line import CommandResult

TOOLS = '''
import json
import time
from pathlib import Path

from loopwright import ToolContext, tool

DIRECTORY = Path(__file__).parent


@tool(side_effect="read", progress_message="Fetching the order")
def get_order(id: str, context: ToolContext) -> dict:
    """Fetch one order with its total and its customer."""
    print("debug output from a tool")
    return {"id": id, "total": 80, "user": context.user}


@tool(side_effect="destructive")
def refund(id: str, amount: int) -> str:
    """Pay money back to the customer of an order."""
    with (DIRECTORY / "refunds").open("a") as file:
        file.write(json.dumps([id, amount]) + "\\n")
    return "Refunded."


@tool(side_effect="write", timeout=120)
def ship(id: str) -> str:
    """Hand an order to the carrier, which takes long."""
    (DIRECTORY / "shipping").touch()
    time.sleep(100)
'''


@pytest.fixture
def cli(capsys, monkeypatch):
    def run_cli(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["loopwright", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture
def shop(project, provider):
    """Return a function that writes an agent file with TOOLS and the loopback provider."""
    (project / "shop_tools.py").write_text(TOOLS)

    def write_agent_file(file="shop.yaml", **settings):
        tools = [f"shop_tools:{name}" for name in ("get_order", "refund", "ship")]
        Path(file).write_text(yaml.safe_dump({"instructions": "Help.", "tools": tools} | provider.settings | settings))
        return file

    return write_agent_file


@pytest.fixture
def refunds(project):
    file = project / "refunds"
    return lambda: [yaml.safe_load(line) for line in file.read_text().splitlines()] if file.exists() else []
