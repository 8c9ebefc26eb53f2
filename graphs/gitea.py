import asyncio
from functools import cache
from pathlib import Path
from typing import Any

from loopwright import Agent

load_agent = cache(Agent.from_file)


async def graph() -> Any:
    """Load the agent on first use, since it needs a server that the other examples do not."""
    return (await asyncio.to_thread(load_agent, Path(__file__).parents[1] / "config" / "gitea.yaml")).graph
