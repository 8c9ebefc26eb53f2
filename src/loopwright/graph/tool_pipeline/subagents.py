"""A call of a sub-agent: a run of its own graph, within the parent's budget, policy and deadline."""

from typing import Any, cast

from loopwright.core.errors import ConfigError, RunError, ToolError
from loopwright.core.result import Result
from loopwright.definition import AgentDefinition
from loopwright.governance.budget import derive_budget_usage
from loopwright.graph.runtime import AgentRuntime
from loopwright.graph.tool_pipeline.authorization import Authorizer
from loopwright.graph.tool_pipeline.call import CallPaused, ToolCall
from loopwright.middleware.base import ToolCallResult
from loopwright.runtime.context import RunRequest
from loopwright.runtime.state import PrivateState
from loopwright.tools.artifacts import to_stored_value
from loopwright.utils.json_values import to_json, to_text


async def call_subagent(
    call: ToolCall, run_id: str, private: PrivateState, parent: AgentRuntime, authorizer: Authorizer
) -> ToolCallResult:
    """`run_id` derives from the call, so making the call again resumes that run or replays its result."""
    assert call.tool
    agent, settings = cast(AgentDefinition, call.tool.subagent), call.tool.settings
    try:
        flags: dict[str, Any] = {"user": private.user, "dry_run": private.dry_run, "untrusted": private.untrusted}
        flags["unrepresentable"] = parent.request.unrepresentable if parent.request else ()
        flags["references"] = private.attachments
        request = RunRequest.create(call.arguments["input"], private.variables, **flags)
    except ConfigError as error:
        raise ToolError(str(error)) from None
    runtime = AgentRuntime(agent, run_id, request, parent.run_subagent, parent)
    context = runtime.context
    context.recorder.forwards_pauses = call.caller == "model"
    context.budget.spent = private.subagent_usage.pop(call.fingerprint, context.budget.spent).copy()
    if private.stop_reason:
        context.cancellation.cancel()
    if "timeout" in settings.model_fields_set:
        context.cancellation.apply_tool_timeout(settings.timeout)
    try:
        result = await parent.run_subagent(runtime, private.subagent_decisions.pop(call.fingerprint, None))
    except (ConfigError, RunError) as error:
        message = f"The agent {call.name} could not run: {error}"
        raise ToolError(message, may_have_run=bool(context.recorder.claims)) from None
    if runtime.result is None:  # A stored result, whose usage the parent's budget may have lost in a crash.
        executed = [c for c in result.tool_results(recursive=True) if c.status in ("ok", "failed", "unknown")]
        context.budget.restore(derive_budget_usage(result.usage, len(executed)))

    if result.pending:
        private.subagent_usage[call.fingerprint] = context.budget.spent.copy()
        for pending in result.pending:
            fields = {key: value for key, value in pending.items() if key != "description"}
            description = f"{agent.settings.name}: {pending['description']}"
            authorizer.request_decision(call, "subagent", description, pending["id"], **fields)
        raise CallPaused
    private.context_trimmed |= result.context_trimmed
    call_result, doubtful = ToolCallResult(**to_stored_value(result.output)), list(result.doubtful)
    if result.halted:
        work = "" if result.output is None else f"\nIts work so far:\n{to_text(result.output)}"
        text = f"The agent {call.name} halted before it finished ({result.halted}). {result.reason}{work}"
        call_result = ToolCallResult(text, "failed")
        if doubtful or _has_written(agent, result):  # Given the task again, it would write again.
            doubtful.append(call.name)
    children = to_json([child.to_dict() for child in result.calls])
    return call_result.override(children=children, untrusted=result.untrusted, doubtful=doubtful)


def _has_written(agent: AgentDefinition, result: Result) -> bool:
    write_tools = {tool.name for tool in agent.registry.iter_tools() if not tool.reads and not tool.subagent}
    return any(call.status == "ok" and call.name in write_tools for call in result.tool_results(recursive=True))
