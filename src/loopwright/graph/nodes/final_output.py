"""`final_output`: the only exit. It closes open calls, builds the result and runs the `after_agent` hooks."""

from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages

from loopwright.core.result import FAILURES, Result, RunHalted
from loopwright.definition import AgentDefinition
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.runtime.conversation import UNTRUSTED, Conversation
from loopwright.runtime.state import FinishedCall, PrivateState, RunState
from loopwright.tools.artifacts import to_stored_value
from loopwright.utils.json_values import to_text

MAX_SUMMARIZED_CALLS = 30


async def finalize_run(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    agent, context, draft = runtime.agent, runtime.context, StateDraft(state, runtime)
    private, pipeline = draft.private, ToolPipeline(draft, runtime)
    private.halt(RunHalted("cancelled", "A client sent the run to final_output."))
    assert private.stop_reason
    await pipeline.reconcile_claims()
    pipeline.close_open_calls("the run stopped first")
    private.pending, private.direct_result, private.is_finished = [], None, True

    halted = private.stop_reason["halted"]
    if halted and draft.conversation.messages:
        private.last_step_id = private.last_step_id or draft.conversation.messages[-1].id
    # A summary would fit no schema and has passed no validator, so with either the output stays null.
    is_checked = agent.output_schema or agent.registry.validator
    if halted:
        private.handoff = None
    if halted and halted not in FAILURES and not private.output and private.instructions and not is_checked:
        with suppress(RunHalted):
            summary = context.redactor.redact_text(_summarize_halt(private, agent))
            private.output = to_stored_value(await agent.guardrails.apply("output", summary))
    runtime.publisher.start_message(private.answer_id)
    output = private.output
    context.events.finish_text(output["text"] if output and not output["is_json"] else "")

    for hook in agent.hooks["after_agent"]:
        final_state = RunState(messages=list(draft.conversation.messages), private=private)
        with suppress(RunHalted):
            await runtime.run_hooks(partial(hook, final_state, pipeline.middleware_context))
    private.elapsed_seconds = context.cancellation.elapsed_seconds
    result = runtime.publish_result(private)
    if private.handoff:
        private.handoff = private.handoff | {"update": _complete_handoff(private.handoff["update"], draft.conversation)}
    else:
        _publish_answer(draft, result, runtime)
    return draft.to_update(with_result=True)


def _complete_handoff(update: Any, conversation: Conversation) -> Any:
    """Replace the tool's own result message with the last reply and all of its results, as clients may see them."""
    reply = conversation.get_last_reply()
    if not (reply and isinstance(update, dict) and isinstance(update.get("messages"), list)):
        return update
    call_ids, messages = {call["id"] for call in reply.tool_calls}, convert_to_messages(update["messages"])
    step = [m for m in conversation.public_messages if m.id == reply.id or getattr(m, "tool_call_id", "") in call_ids]
    for index, message in enumerate(messages):
        if getattr(message, "tool_call_id", "") in call_ids:
            missing = [m for m in step if m.id not in {included.id for included in messages}]
            return update | {"messages": [*messages[:index], *missing, *messages[index + 1 :]]}
    return update


def _publish_answer(draft: StateDraft, result: Result, runtime: AgentRuntime) -> None:
    """End `messages` with the output. It keeps the id of the model's reply, so that a UI can regenerate it."""
    text = f"Stopped: {result.halted}." if result.output is None else to_text(result.output)
    answer_id = draft.private.answer_id
    reply = next((m for m in reversed(draft.conversation.public_messages) if m.id == answer_id), None)
    answer = AIMessage(text, id=answer_id or runtime.publisher.message_id)
    if result.halted and result.output is None:
        answer.response_metadata["halted"] = result.halted
    if result.untrusted:
        answer.response_metadata[UNTRUSTED] = True
    if reply is None or reply.content != text:
        runtime.publisher.finish_message(answer)
    if isinstance(reply, AIMessage):
        answer.usage_metadata = reply.usage_metadata
        answer.response_metadata = reply.response_metadata | answer.response_metadata
    draft.conversation.updates.append(answer)


def _summarize_halt(private: PrivateState, agent: AgentDefinition) -> str:
    assert private.stop_reason
    lines, calls = [f"Stopped before finishing. {private.stop_reason['reason']}"], private.list_finished_calls()
    if calls and agent.event_filter.steps:
        lines.append("Calls so far:" if len(calls) <= MAX_SUMMARIZED_CALLS else f"The last of {len(calls)} calls:")
        lines += [_describe_call(call, agent) for call in calls[-MAX_SUMMARIZED_CALLS:]]
    return "\n".join(lines)


def _describe_call(call: FinishedCall, agent: AgentDefinition) -> str:
    status = {"unknown": "outcome unknown"}.get(call["status"], call["status"].replace("_", " "))
    if not agent.event_filter.details:
        return f"- {call['name']}: {status}"
    tool = agent.registry.tools.get(call["name"])
    shows_result = call["status"] == "ok" and not (tool and tool.settings.use_artifact_storage)
    outcome = _shorten_text(call["text"]) if shows_result else status
    return f"- {call['name']} {_shorten_text(call['arguments'])}: {outcome}"


def _shorten_text(text: str) -> str:
    return " ".join(text[:200].split()) + ("…" if len(text) > 200 else "")
