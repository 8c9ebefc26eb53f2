"""Another agent, as a tool."""

from collections.abc import Iterable
from typing import Protocol

from loopwright.core.tool import Tool, normalize_tool_name, reject_direct_call
from loopwright.settings.base import SideEffect
from loopwright.settings.schema import AgentSettings

MAX_DEPTH = 5

_SIDE_EFFECT_ORDER: list[SideEffect | None] = ["read", None, "write", "destructive"]
_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The task, with every fact it needs. It sees nothing else."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


class SubAgent(Protocol):
    settings: AgentSettings


def build_subagent_tool(settings: AgentSettings, side_effects: Iterable[SideEffect | None]) -> Tool:
    return Tool(
        name=normalize_tool_name(settings.name),
        description=settings.description or f"Hands a task to the agent {settings.title or settings.name}.",
        parameters=_PARAMETERS,
        call=reject_direct_call,
        side_effect=max(side_effects, key=_SIDE_EFFECT_ORDER.index, default="read"),
    )
