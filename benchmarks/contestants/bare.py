"""The baseline: an aiohttp loop with no validation."""

import json
import sqlite3

import aiohttp

from benchmarks.contestants import INSTRUCTIONS, MODEL, AgentConfig, RunFunction

PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string"}, "limit": {"type": "integer"}, "archived": {"type": "boolean"}},
    "required": ["key"],
}


async def build_loop(config: AgentConfig) -> RunFunction:
    session = aiohttp.ClientSession(config.url)
    tools = {tool.__name__: tool for tool in config.tools}
    specs = [
        {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": PARAMETERS}}
        for name, tool in tools.items()
    ]
    database = config.database and sqlite3.connect(config.database)
    if database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE turns (key, messages)")

    async def call_model(messages: list[dict]) -> dict:
        body = {"model": MODEL, "messages": messages, "tools": specs, "stream": config.streams}
        async with session.post("/chat/completions", json=body) as response:
            if not config.streams:
                return (await response.json())["choices"][0]["message"]
            chunks = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
        return {"role": "assistant", "content": text}

    async def run_agent(prompt: str, key: str) -> str:
        history = [{"role": "system", "content": INSTRUCTIONS}]
        for (stored,) in database.execute("SELECT messages FROM turns WHERE key = ?", [key]) if database else ():
            history += json.loads(stored)
        turn = [{"role": "user", "content": prompt}]
        while True:
            turn.append(reply := await call_model(history + turn))
            if not reply.get("tool_calls"):
                break
            for call in reply["tool_calls"]:
                result = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                turn.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if database:
            with database:
                database.execute("INSERT INTO turns VALUES (?, ?)", [key, json.dumps(turn)])
        return reply["content"]

    return run_agent
