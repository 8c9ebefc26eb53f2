"""`validator`: checks every output against the guardrails, the schema, `require_usage` and the validator tool."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import AIMessage, HumanMessage

from loopwright.core.errors import ToolError
from loopwright.core.events import OutputRejected
from loopwright.core.result import RunHalted
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.runtime.catalog import ToolCatalog, is_withdrawn
from loopwright.runtime.conversation import fingerprint_call
from loopwright.runtime.state import PrivateState, RunState, StopReason
from loopwright.tools.artifacts import (
    TOKEN,
    StoredValue,
    convert_to_schema_type,
    expand_tokens,
    parse_stored_value,
    to_stored_value,
)
from loopwright.tools.bound import BoundTool
from loopwright.tools.output_schema import ACCEPTED, OutputSchema
from loopwright.utils.json_schema import get_properties, is_too_deep
from loopwright.utils.json_values import from_json, to_text
from loopwright.utils.messages import RawToolCall

NO_FINAL_OUTPUT_CALL = "The model did not call final_output."


class OutputRefused(Exception):
    """The output failed a check. The model reads the message."""


@dataclass(frozen=True, slots=True)
class CandidateOutput:
    kind: Literal["text", "final_output", "direct"]
    value: StoredValue
    call: RawToolCall | None = None


async def validate_output(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    refusal = None
    with StateDraft(state, runtime) as draft:
        if candidate := _take_candidate(draft):
            # A closing answer cannot call `final_output`, since no tools were offered.
            if candidate.kind == "text" and runtime.agent.output_schema and not draft.private.stop_reason:
                refusal = NO_FINAL_OUTPUT_CALL
                _remind_model(draft, candidate, runtime)
            elif refusal := await _check_candidate(draft, candidate, runtime):
                _refuse_output(draft, candidate, refusal, runtime)
    event_filter = runtime.context.events.filter
    if refusal and not (event_filter.details and event_filter.drafts):
        refusal = "The answer was refused."  # The reason may quote what is hidden.
    return draft.to_update() | ({"refusal": refusal} if refusal else {})


def _take_candidate(draft: StateDraft) -> CandidateOutput | None:
    direct_result, draft.private.direct_result = draft.private.direct_result, None
    if direct_result:
        return CandidateOutput("direct", direct_result)
    if not draft.conversation.has_answer():  # A client has edited the conversation.
        return None
    if calls := draft.conversation.get_open_calls():
        return CandidateOutput("final_output", StoredValue(text=calls[-1].arguments, is_json=True), calls[-1])
    return CandidateOutput("text", StoredValue(text=to_text(draft.conversation.messages[-1].text), is_json=False))


async def _check_candidate(draft: StateDraft, candidate: CandidateOutput, runtime: AgentRuntime) -> str | None:
    """Accept `candidate` as the output, or return why it is refused."""
    agent, private = runtime.agent, draft.private
    try:
        written = _parse_candidate(candidate, private, agent.output_schema)
        output = await agent.guardrails.apply("output", written)
        if agent.output_schema and (violations := agent.output_schema.describe_violations(output)):
            raise OutputRefused(f"It does not fit the schema: {violations}.")
        if not private.stop_reason:
            _check_required_tools(runtime.tools.catalog, private)
        if agent.registry.validator:
            await _call_validator(ToolPipeline(draft, runtime), agent.registry.validator, output, agent.output_schema)
    except OutputRefused as refused:
        return str(refused)
    except RunHalted:
        _withdraw_candidate(draft, candidate)
        raise
    was_rewritten = candidate.kind == "direct" or bool(agent.settings.guardrails.output and output != written)
    _accept_output(draft, candidate, to_stored_value(output), was_rewritten=was_rewritten)
    return None


def _parse_candidate(candidate: CandidateOutput, private: PrivateState, schema: OutputSchema | None) -> Any:
    value = candidate.value
    if candidate.kind == "direct":  # A tool wrote it, so nothing in it is a token.
        return convert_to_schema_type(value, schema.schema, schema.schema) if schema else parse_stored_value(value)
    if candidate.call and (invalid := private.decided_results.get(fingerprint_call(candidate.call))):
        raise OutputRefused(invalid["text"])
    output = parse_stored_value(value)
    if schema and candidate.kind == "text":
        with suppress(ValueError):
            output = from_json(re.sub(r"^```\w*|```$", "", output.strip()))
    if is_too_deep(output):
        raise OutputRefused("It is nested too deeply.")
    try:
        if schema is None:
            return expand_tokens(output, private.artifacts, {"type": "string"})
        if candidate.kind == "text":
            return expand_tokens(output, private.artifacts, schema.schema)
        return schema.from_arguments(expand_tokens(output, private.artifacts, schema.spec.parameters))
    except ToolError as error:
        raise OutputRefused(str(error)) from None


def _check_required_tools(catalog: ToolCatalog, private: PrivateState) -> None:
    unused = [name for name in catalog.required if name not in private.succeeded_tools]
    for name in unused:
        if name not in catalog.tools or is_withdrawn(catalog.tools[name], private):
            raise RunHalted("invalid_output", f"{name} must succeed (require_usage), but it is withdrawn or denied.")
    if unused:
        raise OutputRefused(f"You must first call {', '.join(unused)}, successfully.")


async def _call_validator(pipeline: ToolPipeline, tool: BoundTool, output: Any, schema: OutputSchema | None) -> None:
    await tool.load_schema()
    call = await pipeline.call_for_runtime(tool, _build_validator_arguments(tool, output, schema), "validator")
    assert call.result
    if call.result.status != "ok":
        raise OutputRefused(f"The validator could not check it: {call.result.text}")
    response = None
    with suppress(ValueError):
        response = from_json(call.result.text)
    if not isinstance(response, dict) or not isinstance(response.get("success"), bool):
        raise OutputRefused(f"The validator {tool.name} did not answer with {{success, message}}.")
    if not response["success"]:
        raise OutputRefused(to_text(response.get("message") or "The validator refused it.")[:2000])


def _build_validator_arguments(tool: BoundTool, output: Any, output_schema: OutputSchema | None) -> dict[str, Any]:
    """Pass an object's fields, unless the tool's only parameter is not a field. Then pass the whole output."""
    if tool.subagent:
        return {"input": to_text(output)}
    forced = {name for name, restriction in tool.settings.restrictions.items() if restriction.forced}
    names = [name for name in get_properties(tool.schema, tool.schema) if name not in forced]
    if isinstance(output, dict):
        schema = output_schema.schema if output_schema else {}
        if len(names) != 1 or names[0] in output or names[0] in get_properties(schema, schema):
            is_closed = tool.schema.get("additionalProperties") is False
            return {name: value for name, value in output.items() if name in names or not is_closed}
    required = [name for name in names if name in tool.schema.get("required", ())]
    return {(required or names or ["output"])[0]: output}


def _accept_output(draft: StateDraft, candidate: CandidateOutput, output: StoredValue, *, was_rewritten: bool) -> None:
    private, conversation = draft.private, draft.conversation
    private.output = output
    if not private.stop_reason:
        private.stop_reason = StopReason(halted=None, reason=None)
        private.accepted_tail = conversation.fingerprint_tail()
    if candidate.kind != "direct" and (reply := conversation.messages[-1]).type == "ai":
        private.answer_id = reply.id
        if was_rewritten and candidate.kind == "text":
            private.transient_message_ids.append(reply.id or "")
    for call in conversation.get_open_calls():
        is_accepted = call == candidate.call and not was_rewritten
        conversation.append_result(call.id, call.name, ACCEPTED if is_accepted else "Ignored: a later one counts.")
    if was_rewritten:  # A remembered turn must end with the answer that was given.
        answer, source = output["text"], candidate.value["text"]
        if TOKEN.search(source) or any(artifact["text"] == source for artifact in private.artifacts.values()):
            answer = "[The answer was given from a stored result.]"  # A later run's model may not see that either.
        conversation.append_private(AIMessage(answer))


def _refuse_output(draft: StateDraft, candidate: CandidateOutput, reason: str, runtime: AgentRuntime) -> None:
    private = draft.private
    private.refusals += 1
    retry = "call final_output again" if runtime.agent.output_schema else "answer again"
    _send_feedback(
        draft, candidate, f"Your answer was refused. {reason}\nPut that right, then {retry}.", reason, runtime
    )
    if private.refusals >= runtime.agent.settings.validate_output_tries:
        summary = f"The output was refused {private.refusals} times (validate_output_tries)."
        raise RunHalted("invalid_output", f"{summary} {reason}")


def _remind_model(draft: StateDraft, candidate: CandidateOutput, runtime: AgentRuntime) -> None:
    settings, private = runtime.agent.settings, draft.private
    _send_feedback(draft, candidate, settings.custom_final_output_message, NO_FINAL_OUTPUT_CALL, runtime)
    if settings.disable_final_output_message:
        reason = "The model did not call final_output, and disable_final_output_message is on."
        raise RunHalted("invalid_output", reason)
    if private.reminders >= settings.final_output_prompt_tries:
        reason = f"The model did not call final_output after {private.reminders} reminders (final_output_prompt_tries)."
        raise RunHalted("invalid_output", reason)
    private.reminders += 1


def _send_feedback(
    draft: StateDraft, candidate: CandidateOutput, text: str, reason: str, runtime: AgentRuntime
) -> None:
    _withdraw_candidate(draft, candidate)
    runtime.context.events.withdraw_text()
    runtime.context.events.emit(OutputRejected(reason=reason))
    if not (calls := draft.conversation.get_open_calls()):
        draft.conversation.append_private(HumanMessage(text), transient=True)
    for call in calls:
        draft.conversation.append_result(call.id, call.name, text)


def _withdraw_candidate(draft: StateDraft, candidate: CandidateOutput) -> None:
    if candidate.kind != "direct":
        draft.conversation.withdraw_answer()
