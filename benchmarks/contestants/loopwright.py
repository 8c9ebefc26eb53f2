"""Loopwright, through `Agent.arun` and through `agent.graph`."""

from typing import Any

from benchmarks.contestants import API_KEY, INSTRUCTIONS, MAX_ROUNDS, MAX_TURNS, AgentConfig, RunFunction
from loopwright import Agent, tool


def build_settings(url: str) -> dict[str, Any]:
    """Keep the default provider and model, so that each reply is priced as in real use."""
    return {"instructions": INSTRUCTIONS, "base_url": url, "api_key": API_KEY, "max_iterations": MAX_ROUNDS}


async def build_arun(config: AgentConfig, *, declare_side_effects: bool = True) -> RunFunction:
    agent = _build_agent(config, declare_side_effects=declare_side_effects)

    async def run_agent(prompt: str, key: str) -> str:
        return (await agent.arun(prompt, variables={"key": key})).output

    async def stream_agent(prompt: str, key: str) -> str:
        return "".join([event.text async for event in agent.astream(prompt) if event.type == "text_delta"])

    return stream_agent if config.streams else run_agent


async def build_undeclared(config: AgentConfig) -> RunFunction:
    """A tool with no `side_effect` is treated as a write: with storage, each call is claimed on disk."""
    return await build_arun(config, declare_side_effects=False)


async def build_graph(config: AgentConfig) -> RunFunction:
    graph, durability = _build_agent(config).graph, None
    if config.durable_writes:  # The host supplies the checkpointer: the same one that create_agent gets.
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver(await aiosqlite.connect(config.database.with_suffix(".threads.db")))
        graph, durability = graph.copy({"checkpointer": saver}), "sync"

    async def run_agent(prompt: str, key: str) -> str:
        thread = {"configurable": {"thread_id": key}} if config.durable_writes else None
        state = await graph.ainvoke({"input": prompt, "variables": {"key": key}}, thread, durability=durability)
        return state["output"]

    async def stream_agent(prompt: str, key: str) -> str:
        chunks = graph.astream({"input": prompt}, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks if chunk.type != "human"])

    return stream_agent if config.streams else run_agent


def _build_agent(config: AgentConfig, *, declare_side_effects: bool = True) -> Agent:
    settings = build_settings(config.url) | {"storage": config.database and f"sqlite:///{config.database}"}
    if config.database and not config.durable_writes:
        settings |= {"name": "benchmark", "memory_key": "{{key}}", "memory_window": MAX_TURNS}
    side_effect = "write" if config.durable_writes else "read"
    tools = [tool(function, side_effect=side_effect) if declare_side_effects else function for function in config.tools]
    return Agent(tools=tools, **settings)
