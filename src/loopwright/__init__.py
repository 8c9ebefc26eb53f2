"""Loopwright: an agent loop that is always bounded, never repeats a write by accident, and says why it stopped."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopwright.agent import Agent
    from loopwright.core.errors import AgentError, ConfigError, RunError, ToolError
    from loopwright.core.events import Event
    from loopwright.core.model import ModelResponse
    from loopwright.core.result import Result, ToolResult
    from loopwright.core.tool import Operation, Tool, ToolContext, ToolSource
    from loopwright.governance.guardrails import Blocked
    from loopwright.middleware.base import Middleware, ModelRequest, ToolCallRequest, ToolCallResult
    from loopwright.tools.declaration import tool

__all__ = [
    "Agent",
    "AgentError",
    "Blocked",
    "ConfigError",
    "Event",
    "Middleware",
    "ModelRequest",
    "ModelResponse",
    "Operation",
    "Result",
    "RunError",
    "Tool",
    "ToolCallRequest",
    "ToolCallResult",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolSource",
    "tool",
]

# Importing LangGraph takes a second, which `loopwright --help` should not pay.
_EXPORT_MODULES = {
    "Agent": "agent",
    "AgentError": "core.errors",
    "Blocked": "governance.guardrails",
    "ConfigError": "core.errors",
    "Event": "core.events",
    "Middleware": "middleware.base",
    "ModelRequest": "middleware.base",
    "ModelResponse": "core.model",
    "Operation": "core.tool",
    "Result": "core.result",
    "RunError": "core.errors",
    "Tool": "core.tool",
    "ToolCallRequest": "middleware.base",
    "ToolCallResult": "middleware.base",
    "ToolContext": "core.tool",
    "ToolError": "core.errors",
    "ToolResult": "core.result",
    "ToolSource": "core.tool",
    "tool": "tools.declaration",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
    return getattr(import_module(f"loopwright.{_EXPORT_MODULES[name]}"), name)
