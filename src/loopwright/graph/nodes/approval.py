"""`approval`: pauses the run for a person, and records their decisions. The `tool` node acts on them."""

from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt

from loopwright.core.errors import RunError
from loopwright.core.events import ApprovalDecided
from loopwright.governance.approvals import (
    Decision,
    PendingRequest,
    build_interrupt_value,
    build_public_request,
    group_by_interrupt,
    parse_interrupt_decisions,
)
from loopwright.graph.langgraph_compat import consume_resume_value, interrupt_for_each
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.tool_pipeline.call import RETRY_SUFFIX, get_claim_digest
from loopwright.graph.tool_pipeline.execution import record_write
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.middleware.base import ToolCallResult
from loopwright.runtime.conversation import fingerprint_call
from loopwright.runtime.expiry import is_expired, list_public_requests
from loopwright.runtime.questions import is_question
from loopwright.runtime.state import EDITED, RunState
from loopwright.utils.json_values import from_json, stringify_large_integers, to_json, to_text
from loopwright.utils.messages import RawToolCall

EXPIRED = "The request for approval expired with no answer. Do not try it again."


async def request_approval(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    context = runtime.context
    with StateDraft(state, runtime) as draft:
        private = draft.private
        await context.recorder.synchronize()  # A run that has just been cancelled should end, not wait.
        context.cancellation.raise_if_stopped()
        open_calls = {fingerprint_call(call): call for call in draft.conversation.get_open_calls()}
        decisions: list[tuple[PendingRequest, Decision]] = []
        if private.pending and list(open_calls) == private.paused_calls:
            try:
                decisions = await _wait_for_decisions(draft, runtime)
            except GraphInterrupt:
                await ToolPipeline(draft, runtime).notify_approvers()
                runtime.publish_result(private)
                raise
        else:  # The calls were edited, so a decision on the old requests does not cover them.
            consume_resume_value(runtime.config)

        private.pending, runtime.authorized_calls = [], []
        private.pauses += 1
        decisions = [(request, context.redactor.redact_value(decision)) for request, decision in decisions]
        for request, decision in decisions:
            if is_question(request) and "value" not in request and decision.get("message") is not None:
                decision["message"] = await context.guardrails.apply("input", decision["message"])  # A user wrote it.
            await _apply_decision(draft, open_calls[request["call_id"]], request, decision, runtime)
        if decisions and not context.parent:
            context.events.emit(ApprovalDecided(decisions=[{**d, "name": request["name"]} for request, d in decisions]))
    return draft.to_update() | {"halted": None}


async def _wait_for_decisions(draft: StateDraft, runtime: AgentRuntime) -> list[tuple[PendingRequest, Decision]]:
    """A malformed answer interrupts again. Raising would leave it in the checkpoint, for every later resume to read."""
    pending, rejection = draft.private.pending, Decision(type="reject", message=EXPIRED)
    expired_ids = {request["id"] for request in list_public_requests(draft.private) if is_expired(request)}
    if len(expired_ids) == len(pending):
        consume_resume_value(runtime.config)
        return [(request, rejection) for request in pending]
    groups = group_by_interrupt(stringify_large_integers(list(map(build_public_request, pending))))
    values = {
        id: group[0]["value"] if "value" in group[0] else build_interrupt_value(group) for id, group in groups.items()
    }
    has_questions = any("value" in request for request in pending)
    decisions: dict[str, Decision] = {}
    answers = interrupt_for_each(runtime.config, values) if has_questions else {}
    while not decisions:
        for id, answer in (answers or {id: interrupt(value) for id, value in values.items()}).items():
            try:
                parsed = dict(zip((r["id"] for r in groups[id]), _parse_answer(answer, groups[id]), strict=True))
                for request in pending:
                    if edit := parsed[request["id"]].get("edited_action") if request["id"] in parsed else None:
                        name = to_text(edit.get("name") or request["name"])
                        await ToolPipeline(draft, runtime).check_edit(request, name, edit["args"])
                decisions |= parsed
                runtime.decision_error = None
            except RunError as error:
                runtime.decision_error = str(error)
                values[id] = values[id] | {"error": str(error)}
        if has_questions and not decisions:
            raise GraphInterrupt([Interrupt(value, id) for id, value in values.items()])
    decisions |= dict.fromkeys(expired_ids & decisions.keys(), rejection)
    return [(request, decisions[request["id"]]) for request in pending if request["id"] in decisions]


def _parse_answer(answer: Any, requests: list[dict[str, Any]]) -> list[Decision]:
    if "value" not in requests[0]:
        if isinstance(answer, str) and len(requests) == 1 and is_question(requests[0]):
            return [Decision(type="respond", message=answer)]
        return parse_interrupt_decisions(answer.get("decisions") if isinstance(answer, dict) else None, requests)
    match answer:  # Any resume value is the tool's answer, except a decision that is meant for the request.
        case {"decisions": [{"type": "respond", "message": message}]}:
            answer = message
        case {"decisions": [{"type": "reject", "id": id} as decision]} if id == requests[0]["id"]:
            return [Decision(type="reject", message=to_text(decision.get("message") or ""))]
    return [Decision(type="respond", message=from_json(to_json(answer)))]


async def _apply_decision(
    draft: StateDraft, call: RawToolCall, request: PendingRequest, decision: Decision, runtime: AgentRuntime
) -> None:
    private, key, subject = draft.private, request["call_id"], request["about"]
    if request["kind"] == "subagent":
        private.subagent_decisions[key] = [*private.subagent_decisions.get(key, ()), decision | {"id": subject}]
    elif request["kind"] == "unknown_outcome":
        await _resolve_unknown_outcome(draft, request, decision, runtime)
    elif decision["type"] == "approve":
        private.approvals[key] = subject
    elif decision["type"] == "respond":
        interrupted = private.interrupted_calls[key]
        private.interrupted_calls[key] = interrupted | {
            "answers": interrupted["answers"] | {subject: decision["message"]}
        }
    elif decision["type"] == "reject" and decision.get("message") == EXPIRED:
        private.decided_results[key] = vars(ToolCallResult(f"Not run. {EXPIRED}", "rejected"))
    elif decision["type"] == "reject":
        summary = (
            "Stopped: a person declined to answer its question."
            if is_question(request)
            else "Not run: a person rejected it."
        )
        text = f"{summary} {to_text(decision.get('message') or 'Do not try it again.')}"
        private.decided_results[key] = vars(ToolCallResult(text, "rejected"))
    else:
        edit = decision["edited_action"]
        edited = RawToolCall(call.id, to_text(edit.get("name") or call.name), to_json(edit["args"]))
        draft.conversation.replace_call(edited)
        private.approvals[fingerprint_call(edited)] = EDITED


async def _resolve_unknown_outcome(
    draft: StateDraft, request: PendingRequest, decision: Decision, runtime: AgentRuntime
) -> None:
    private, claim, digest = draft.private, request["about"], get_claim_digest(request["about"])
    private.used_claims.append(claim)
    private.retry_claims.pop(digest, None)
    if decision["type"] == "approve":
        private.retry_claims[digest] = claim + RETRY_SUFFIX  # A new claim, so that a second crash asks again.
        private.approvals[request["call_id"]] = digest
        return
    message, tool = to_text(decision.get("message") or ""), runtime.agent.registry.tools.get(request["name"])
    if decision["type"] == "respond":
        result = ToolCallResult(message or "Its result was lost in a crash. A person recorded that it took effect.")
        private.succeeded_tools.append(request["name"])
        await runtime.context.recorder.complete_claim(claim, vars(result))
    else:
        text = (
            f"The outcome is unknown: it may or may not have taken effect. A person chose not to resend it. {message}"
        )
        result = ToolCallResult(text.strip(), "unknown")
        private.doubtful.append(tool.aliases[-1] if tool else request["name"])
    record_write(private, digest, result)
    private.decided_results[request["call_id"]] = vars(result)
    private.tool_calls += 1
