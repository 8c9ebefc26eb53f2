from textwrap import dedent

import pytest
import yaml

SHOP = '''
from pathlib import Path
from typing import Any

from loopwright import tool


@tool(side_effect="read")
def lookup(id: Any, options: dict | None = None) -> str:
    """Look up an order."""
    if id == "missing":
        raise KeyError(id)
    return f"order {id}"


@tool(side_effect="write")
def refund(id: int, amount: int = 10) -> str:
    """Refund an order."""
    with Path("refunds.txt").open("a") as file:
        file.write(f"{id}:{amount};")
    return "refunded"
'''


@pytest.fixture
def write_file(project):
    def write_file(name, content):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(content) if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
        return path

    return write_file


@pytest.fixture
def write_agent(write_file, provider):
    """Return a function that writes an agent with order tools. agent.yaml is written up front."""

    def write_agent(file="agent.yaml", **settings):
        tools = ["shop:lookup", "shop:refund"]
        return write_file(file, {"instructions": "Help with orders.", "tools": tools, **provider.settings, **settings})

    write_file("shop.py", SHOP)
    write_file("pyproject.toml", "")
    write_agent()
    return write_agent


@pytest.fixture
def write_cases(write_file, write_agent):
    def write_cases(*cases, **settings):
        named_cases = [{"name": f"case_{number}", "input": "Go", **case} for number, case in enumerate(cases, 1)]
        return write_file("cases.yaml", {"agent": "agent.yaml", **settings, "cases": named_cases})

    return write_cases
