"""A scripted chat model, for testing agents with no provider.

model = ScriptedModel([call("get_incident", id="42"), "The database was down."])
result = Agent(instructions="...", tools=[get_incident], model=model).run("What broke?")
assert "42" in model.requests[-1][-1].text
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from loopwright.utils.json_values import to_json

__all__ = ["ScriptedModel", "call"]

Reply: TypeAlias = "str | ToolCall | list[ToolCall] | AIMessage | Exception | Callable[[list[BaseMessage]], Reply]"


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls one tool. A list of these is one reply with several calls."""
    return ToolCall(name=name, args=arguments, id=None, type="tool_call")


class ScriptedModel(BaseChatModel):
    """Returns its replies in order. A function maps the messages to a reply; as the last item, it repeats."""

    replies: list[Any]
    requests: list[list[BaseMessage]] = Field(default_factory=list)
    """The messages of each request."""
    offered: list[list[dict[str, Any]]] = Field(default_factory=list)
    """The tools of each request, as `{name, description, parameters}`."""

    def __init__(self, replies: Sequence[Reply], **kwargs: Any) -> None:
        kwargs["replies"] = list(replies)
        super().__init__(**kwargs)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool)["function"] for tool in tools])

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._get_next_reply(messages, kwargs.get("tools", [])))])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._get_next_reply(messages, kwargs.get("tools", []))
        for word in re.findall(r"\s*\S+|\s+", reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [
            tool_call_chunk(name=tool_call["name"], args=to_json(tool_call["args"]), id=tool_call["id"], index=index)
            for index, tool_call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk(content="", tool_call_chunks=calls, usage_metadata=reply.usage_metadata)
        yield ChatGenerationChunk(message=last, generation_info=reply.response_metadata)

    def _get_next_reply(self, messages: list[BaseMessage], tools: list[dict[str, Any]]) -> AIMessage:
        self.requests.append(messages)
        self.offered.append(tools)
        if not self.replies:
            raise AssertionError(f"The script has no reply for request {len(self.requests)}.")
        reply = self.replies[0] if len(self.replies) == 1 and _is_function(self.replies[0]) else self.replies.pop(0)
        while _is_function(reply):
            reply = reply(messages)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, AIMessage):
            return reply
        if isinstance(reply, str):
            return AIMessage(reply)
        calls = reply if isinstance(reply, list) else [reply]
        return AIMessage(
            "", tool_calls=[tool_call | {"id": tool_call["id"] or f"call_{uuid4().hex[:12]}"} for tool_call in calls]
        )


def _is_function(reply: Any) -> bool:
    return callable(reply) and not isinstance(reply, str)  # A message's `.text` is a string that can be called.
