"""The peers, each used as its documentation recommends. Imports are local, so a process loads only its own peer."""

import sqlite3
from functools import cache

from benchmarks.contestants import API_KEY, INSTRUCTIONS, MAX_ROUNDS, MAX_TURNS, MODEL, AgentConfig, RunFunction


async def build_agno(config: AgentConfig) -> RunFunction:
    from agno.agent import Agent, RunEvent
    from agno.models.openai.like import OpenAILike

    memory = {}
    if config.database:
        from agno.db.sqlite import SqliteDb

        database = SqliteDb(db_file=str(config.database))
        memory = {"db": database, "add_history_to_context": True, "num_history_runs": MAX_TURNS}
    model = OpenAILike(id=MODEL, base_url=config.url, api_key=API_KEY)
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=config.tools, telemetry=False, **memory)

    async def run_agent(prompt: str, key: str) -> str:
        return (await agent.arun(prompt, session_id=key)).content

    async def stream_agent(prompt: str, key: str) -> str:
        events = agent.arun(prompt, session_id=key, stream=True)
        return "".join([event.content or "" async for event in events if event.event == RunEvent.run_content])

    return stream_agent if config.streams else run_agent


async def build_openai_agents(config: AgentConfig) -> RunFunction:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI
    from openai.types.responses import ResponseTextDeltaEvent

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=config.url, api_key=API_KEY))
    agent = Agent("benchmark", instructions=INSTRUCTIONS, model=model, tools=list(map(function_tool, config.tools)))

    @cache
    def get_session(key: str) -> SQLiteSession | None:
        return config.database and SQLiteSession(key, config.database)

    async def run_agent(prompt: str, key: str) -> str:
        return (await Runner.run(agent, prompt, session=get_session(key), max_turns=MAX_ROUNDS)).final_output

    async def stream_agent(prompt: str, key: str) -> str:
        events = Runner.run_streamed(agent, prompt).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return "".join([data.delta async for data in raw if isinstance(data, ResponseTextDeltaEvent)])

    return stream_agent if config.streams else run_agent


async def build_langchain_agent(config: AgentConfig) -> RunFunction:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    saver = None
    if config.database:
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver(await aiosqlite.connect(config.database))
    model = ChatOpenAI(model=MODEL, base_url=config.url, api_key=API_KEY)
    agent = create_agent(model, config.tools, system_prompt=INSTRUCTIONS, checkpointer=saver)
    durability = "sync" if config.durable_writes else None

    async def run_agent(prompt: str, key: str) -> str:
        state = await agent.ainvoke(
            {"messages": [("user", prompt)]}, {"configurable": {"thread_id": key}}, durability=durability
        )
        return state["messages"][-1].content

    async def stream_agent(prompt: str, key: str) -> str:
        chunks = agent.astream({"messages": [("user", prompt)]}, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])

    return stream_agent if config.streams else run_agent


async def build_pydantic_ai(config: AgentConfig) -> RunFunction:
    """pydantic-ai has no store. This keeps each run's new messages in SQLite, as its documented chat app does."""
    from pydantic_ai import Agent, ModelMessagesTypeAdapter
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=config.url, api_key=API_KEY))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=config.tools)
    database = config.database and sqlite3.connect(config.database)
    if database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE turns (key, messages)")

    async def run_agent(prompt: str, key: str) -> str:
        if not database:
            return (await agent.run(prompt)).output
        rows = database.execute("SELECT messages FROM turns WHERE key = ?", [key])
        history = [message for (stored,) in rows for message in ModelMessagesTypeAdapter.validate_json(stored)]
        result = await agent.run(prompt, message_history=history)
        with database:
            database.execute("INSERT INTO turns VALUES (?, ?)", [key, result.new_messages_json()])
        return result.output

    async def stream_agent(prompt: str, key: str) -> str:
        async with agent.run_stream(prompt) as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    return stream_agent if config.streams else run_agent
