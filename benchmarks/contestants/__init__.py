"""The runtimes under comparison. Each has a factory, `async def (config: AgentConfig) -> RunFunction`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

INSTRUCTIONS = "You are a careful assistant. Use the tools, then answer."
MODEL = "openai/gpt-oss-120b"
API_KEY = "benchmark-key"
MAX_ROUNDS = 25
MAX_TURNS = 1000
"""More than any workload has, so that every contestant sends the whole history."""

RunFunction = Callable[[str, str], Awaitable[str]]
"""Takes the input and the memory key, and returns the answer."""


@dataclass(frozen=True)
class AgentConfig:
    url: str
    tools: list[Callable[..., str]]
    streams: bool = False
    database: Path | None = None
    """The SQLite file for memory or for durable writes. With None, nothing is stored."""
    durable_writes: bool = False
    """The tools are writes, and the run's state must be on disk before each call."""


@dataclass(frozen=True)
class Contestant:
    title: str
    factory: str
    role: Literal["baseline", "peer", "loopwright", "variant"]
    """A variant runs only when it is selected by name."""
    supports_durable_writes: bool = False


CONTESTANTS = {
    "bare": Contestant("Bare HTTP loop", "bare:build_loop", "baseline"),
    "agno": Contestant("agno", "peers:build_agno", "peer"),
    "openai_agents": Contestant("openai-agents", "peers:build_openai_agents", "peer"),
    "create_agent": Contestant("create_agent", "peers:build_langchain_agent", "peer", True),
    "pydantic_ai": Contestant("pydantic-ai", "peers:build_pydantic_ai", "peer"),
    "loopwright": Contestant("`Agent.arun`", "loopwright:build_arun", "loopwright", True),
    "loopwright_graph": Contestant("`agent.graph`", "loopwright:build_graph", "loopwright", True),
    "loopwright_undeclared": Contestant("`Agent.arun`, undeclared", "loopwright:build_undeclared", "variant", True),
}


async def build_contestant(name: str, config: AgentConfig) -> RunFunction:
    return await resolve_name(f"{__name__}.{CONTESTANTS[name].factory}")(config)
