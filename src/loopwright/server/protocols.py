"""Adapts the server's MCP and A2A endpoints to agents.

langgraph-api has no extension point for any of this, so three of its functions are wrapped. Other graphs are
unaffected, except that an A2A failure gives its message for them too.
"""

from typing import Any
from uuid import uuid4

import mcp_types as types
from langgraph_api import graph as graph_registry  # type: ignore[import-untyped]
from langgraph_api.api import a2a  # type: ignore[import-untyped]
from langgraph_api.api.mcp._outcome import Completed  # type: ignore[import-untyped]

from loopwright.graph.builder import AgentGraphBuilder
from loopwright.utils.json_values import to_text

_RESULT_KEYS = ("output", "halted", "runId", "usage")

_register_graph = graph_registry.register_graph
_build_state_result = Completed.tool_result
_create_task_response = a2a._create_task_response


def install_adapters() -> None:
    """Call after the server has read its configuration, and before it loads the graphs."""
    graph_registry.register_graph = _register_with_description
    Completed.tool_result = _build_tool_result
    a2a._create_task_response = _create_task_with_status_message


async def _register_with_description(graph_id: str, graph: Any, config: Any, *, description: str | None = None) -> None:
    """The assistant's description is that of its MCP tool and A2A card. One in langgraph.json takes precedence."""
    if isinstance(builder := getattr(graph, "builder", None), AgentGraphBuilder):
        description = description or builder.agent.settings.description
    await _register_graph(graph_id, graph, config, description=description)


def _build_tool_result(outcome: Any) -> Any:
    """Return an agent's output and why it halted. The server would return the whole state, with every message."""
    state = outcome.output
    if not _is_agent_output(state):
        return _build_state_result(outcome)
    texts = [] if state["output"] is None else [to_text(state["output"])]
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=text) for text in texts + _list_warnings(state)],
        structured_content={key: state[key] for key in (*_RESULT_KEYS, "doubtful") if key in state},
        is_error=bool(state["halted"]) and state["output"] is None,
    )


async def _create_task_with_status_message(*, result: dict[str, Any], **options: Any) -> Any:
    """The server would report only an exception's class, and nothing of a halt or an unknown outcome."""
    if (error := result.get("__error__")) and error.get("message") and not a2a._is_cancel_error(error):
        result = result | {"__error__": {"error": f"{error['error']}: {error['message']}"}}
    response = await _create_task_response(result=result, **options)
    task = response["result"]["task"]
    if task["status"]["state"] == "TASK_STATE_COMPLETED" and (warnings := _list_warnings(result)):
        parts = [{"kind": "text", "text": warning} for warning in warnings]
        ids = {"messageId": str(uuid4()), "taskId": task["id"], "contextId": task["contextId"]}
        task["status"]["message"] = {"kind": "message", "role": "ROLE_AGENT", "parts": parts, **ids}
    return response


def _is_agent_output(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= set(_RESULT_KEYS)


def _list_warnings(state: Any) -> list[str]:
    if not _is_agent_output(state):
        return []
    warnings = [f"The agent halted before it finished: {state['halted']}."] if state["halted"] else []
    return warnings + [f"A call of {name} may or may not have taken effect." for name in state.get("doubtful", ())]
