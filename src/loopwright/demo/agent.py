"""Starts the back office and loads the agent that works against it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopwright import Agent
from loopwright.demo.service import OPENAPI_FILE, BackOffice

AGENT_FILE = Path(__file__).with_name("player_risk.yaml")
_API_KEY_VARIABLES = {"groq": "GROQ_API_KEY", "openrouter": "OPENROUTER_API_KEY"}


@dataclass(frozen=True)
class Demo:
    agent: Agent
    service: BackOffice


def build_variables(player_id: str) -> dict[str, Any]:
    return {"trigger": {"data": {"player_id": player_id}}}


@contextmanager
def open_demo(**overrides: Any) -> Iterator[Demo]:
    """Start a new service and load the agent, with `overrides` as its settings."""
    with BackOffice() as service:
        auth = {"type": "bearer", "token": service.token}
        settings = {
            "provider": next((name for name, key in _API_KEY_VARIABLES.items() if os.environ.get(key)), "local"),
            "connections": {"backoffice": {"openapi": str(OPENAPI_FILE), "base_url": service.url, "auth": auth}},
            # The default path is relative to the agent file, which is inside the installed package.
            "storage": f"sqlite:///{Path.cwd() / '.loopwright' / 'state.db'}",
            **overrides,
        }
        with Agent.from_file(AGENT_FILE, **settings) as agent:
            yield Demo(agent, service)
