"""Reports a run's tool calls to LangChain's callbacks, and so to LangSmith and `astream_events`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager

from loopwright.utils.json_values import to_json


@dataclass(slots=True)
class ToolTrace:
    output: str | None = None


@asynccontextmanager
async def trace_tool_call(callbacks: Any, name: str, arguments: dict[str, Any]) -> AsyncIterator[ToolTrace]:
    trace = ToolTrace()
    if callbacks is None:
        yield trace
        return
    manager = AsyncCallbackManager.configure(callbacks)
    span = await manager.on_tool_start({"name": name}, to_json(arguments), name=name, inputs=arguments)
    try:
        yield trace
    except BaseException as error:
        await span.on_tool_error(error)
        raise
    await span.on_tool_end(trace.output)
