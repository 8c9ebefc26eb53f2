"""Upgrades the state of a run that storage format 1 checkpointed."""

from collections.abc import Sequence
from typing import Any, cast

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from loopwright.core.result import upgrade_request
from loopwright.middleware.information_tools import ITERATION, SECTIONS
from loopwright.middleware.tool_search import FOUND_TOOLS
from loopwright.runtime.conversation import RUN_START, fingerprint_call
from loopwright.runtime.state import PrivateState
from loopwright.tools.output_schema import FINAL_OUTPUT
from loopwright.utils.messages import RawToolCall, convert_format_1_message, get_raw_tool_calls, replace_tool_calls

_RENAMED_FIELDS = {
    "id": "run_id",
    "informed_loop": "started_iterations",
    "ai_calls": "model_calls",
    "warned": "warning_sent",
    "seconds": "elapsed_seconds",
    "spent": "budget_usage",
    "answered_by": "responding_model",
    "failures": "consecutive_failures",
    "calls": "finished_calls",
    "succeeded": "succeeded_tools",
    "claimed": "used_claims",
    "written": "completed_writes",
    "resend": "retry_claims",
    "ending": "stop_reason",
}
_FIELDS_BY_CALL_ID = {
    "approved": "approvals",
    "settled": "decided_results",
    "forwarded": "subagent_decisions",
    "delegated": "subagent_usage",
}


def upgrade_run_state(run: dict[str, Any], thread: Sequence[AnyMessage]) -> PrivateState:
    """`thread` is a host's `messages` channel, which in format 1 was a copy for display."""
    open_calls = {call["id"]: RawToolCall(call["id"], **call["function"]) for call in run["open_calls"]}
    keys = {id: fingerprint_call(call) for id, call in open_calls.items()}
    fields = {_RENAMED_FIELDS.get(name, name): value for name, value in run.items()}
    private = PrivateState(**{name: value for name, value in fields.items() if name in vars(PrivateState())})
    for old_name, name in _FIELDS_BY_CALL_ID.items():
        setattr(private, name, {keys[id]: value for id, value in run[old_name].items() if id in keys})
    private.pending = [cast(Any, upgrade_request(r) | {"call_id": keys[r["call_id"]]}) for r in run["pending"]]
    private.paused_calls = list(keys.values())
    private.history = [list(map(convert_format_1_message, turn)) for turn in run["history"]]
    private.middleware_data = {
        SECTIONS: run["information"],
        ITERATION: run["informed_loop"],
        FOUND_TOOLS: run["found_tools"],
    }
    if (draft := run["draft"]) and draft["kind"] == "direct":
        private.direct_result = {"text": draft["text"], "is_json": draft["is_json"]}

    messages = list(map(convert_format_1_message, run["messages"]))
    if open_calls:  # A person's edit changed the open call, and not the reply.
        index, reply = next((i, m) for i, m in reversed(list(enumerate(messages))) if isinstance(m, AIMessage))
        messages[index] = replace_tool_calls(reply, (open_calls.get(c.id, c) for c in get_raw_tool_calls(reply)))
    private.has_output_schema = any(call.name == FINAL_OUTPUT for call in open_calls.values())
    _link_messages(private, messages, thread)
    private.transient_message_ids = [messages[index].id or "" for index in run["asides"]]
    return private


def _link_messages(private: PrivateState, messages: list[AnyMessage], thread: Sequence[AnyMessage]) -> None:
    """Make each displayed step the placeholder of its real message, and every other real message private."""
    displayed = {_get_step_key(message): message for message in thread}
    anchor = RUN_START
    for index, message in enumerate(messages):
        placeholder = (key := _get_step_key(message)) and displayed.get(key)
        if placeholder:
            anchor = message.id = placeholder.id or ""
            private.last_message_id = anchor
            private.hidden_messages[anchor] = [placeholder, message]
        else:
            message.id = f"{private.run_id}-{index}"
            private.private_messages.setdefault(anchor, []).append(message)
    private.earlier_message_ids = [m.id or "" for m in thread if m.id not in private.hidden_messages]


def _get_step_key(message: AnyMessage) -> tuple[str, str | None] | None:
    if isinstance(message, ToolMessage):
        return "result", message.tool_call_id
    calls = [call for call in getattr(message, "tool_calls", ()) if call["name"] != FINAL_OUTPUT]
    return ("calls", calls[0]["id"]) if calls else None
