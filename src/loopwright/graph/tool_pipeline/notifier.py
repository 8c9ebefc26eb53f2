"""`approval_notifier`: reports each pause once. It is the operator's call, so no policy or approval applies."""

import logging
from typing import Any

from loopwright.core.errors import StorageError, ToolError
from loopwright.graph.runtime import AgentRuntime
from loopwright.graph.tool_pipeline.authorization import apply_restrictions
from loopwright.graph.tool_pipeline.call import ToolCall
from loopwright.graph.tool_pipeline.execution import Executor
from loopwright.runtime.context import compute_hash
from loopwright.runtime.expiry import list_public_requests
from loopwright.runtime.notification import select_arguments
from loopwright.runtime.recorder import NOTIFICATION_PREFIX
from loopwright.runtime.state import PrivateState
from loopwright.tools.bound import BoundTool
from loopwright.utils.json_values import to_json

MAX_ARGUMENT_CHARS = 500

log = logging.getLogger("loopwright")


async def send_notification(tool: BoundTool, private: PrivateState, runtime: AgentRuntime, executor: Executor) -> None:
    """A failure is logged, and the run still pauses. As for any write, the ledger prevents a second call."""
    recorder = runtime.context.recorder
    claim = NOTIFICATION_PREFIX + compute_hash([request["id"] for request in private.pending])
    try:
        await tool.load_schema()
        arguments = apply_restrictions(tool, select_arguments(tool, _describe_pause(private, runtime)), runtime.tools)
        existing = await recorder.claim_write(claim, tool.name)
        if existing and (existing.outcome or not tool.settings.idempotent):
            return
        call = ToolCall(claim, tool.name, tool, arguments, "information", arguments=arguments, claim=claim)
        await executor.call_tool(call, tool)
        await recorder.complete_claim(claim, {})
    except (ToolError, StorageError) as error:
        reason = runtime.context.redactor.redact_text(str(error))
        log.warning("The approval_notifier %s failed for run %s: %s", tool.name, private.run_id, reason)


def _describe_pause(private: PrivateState, runtime: AgentRuntime) -> dict[str, Any]:
    *_, root = runtime.context.iter_ancestors()  # The run that takes the decisions.
    name, pending = runtime.agent.settings.name, list_public_requests(private)
    lines = [f"- {request['description']} {to_json(request['args'])[:MAX_ARGUMENT_CHARS]}" for request in pending]
    message = "\n".join([f"Run {root.run_id} of {name} is waiting for a person.", *lines])
    return {"run_id": root.run_id, "agent": name, "user": private.user or "", "pending": pending, "message": message}
