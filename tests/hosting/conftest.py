import asyncio
import sqlite3

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from loopwright import Agent, tool


@pytest.fixture
def sent():
    """The notes that the `send` tool has sent."""
    return []


@pytest.fixture
def create_agent(provider, sent):
    """Create an agent that can `look_up` and `send`. With `gated=True`, sending needs approval."""

    @tool(side_effect="read")
    def look_up(n: int) -> str:
        """Look a number up."""
        return f"found-{n * 2}"

    @tool(side_effect="write")
    def send(note: str) -> str:
        """Send a note."""
        sent.append(note)
        return "sent"

    def create_agent(gated=False, **settings):
        if gated:
            settings["policy"] = {"rules": [{"tool": "send", "action": "require_approval"}]}
        return Agent(**{"instructions": "Help.", "tools": [look_up, send], **provider.settings, **settings})

    return create_agent


class Driver:
    """Runs graphs through their sync or their async methods, with a checkpointer that suits."""

    def __init__(self, is_sync):
        self.is_sync = is_sync
        # SqliteSaver has no async methods.
        self.saver = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False)) if is_sync else InMemorySaver()
        self.thread = {"configurable": {"thread_id": "thread"}}

    def with_checkpointer(self, graph):
        return graph.copy({"checkpointer": self.saver})

    def invoke(self, graph, *args, **options):
        return graph.invoke(*args, **options) if self.is_sync else asyncio.run(graph.ainvoke(*args, **options))

    def stream(self, graph, *args, **options):
        async def collect():
            return [chunk async for chunk in graph.astream(*args, **options)]

        return list(graph.stream(*args, **options)) if self.is_sync else asyncio.run(collect())


@pytest.fixture(params=["sync", "async"])
def host(request):
    return Driver(request.param == "sync")
