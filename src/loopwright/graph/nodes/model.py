"""`model`: gets one reply, within the run's budget and deadline, and authorizes its tool calls."""

import time
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage

from loopwright.core.errors import ProviderError
from loopwright.core.events import ContextTrimmed, IterationStarted, ModelFinished, ModelStarted, ResponseMetadata
from loopwright.core.model import CallOptions, ModelResponse
from loopwright.core.result import RunHalted, Usage
from loopwright.graph.call_budget import CallBudget
from loopwright.graph.routing import is_iteration_limit_reached
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.middleware.base import ModelRequest, compose_hooks
from loopwright.runtime.state import RunState
from loopwright.tools.artifacts import READ_ARTIFACT, allow_tokens_in_spec
from loopwright.utils.json_values import to_json, to_text
from loopwright.utils.messages import get_raw_tool_calls

MAX_UNUSABLE_REPLIES = 3
CLOSING_REQUEST = (
    "You have reached the limit on tool use, and no tools are available now. Give your best answer from what you "
    "have so far, and say plainly what is not done."
)


async def call_model(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    with StateDraft(state, runtime) as draft:
        private, pipeline = draft.private, ToolPipeline(draft, runtime)
        is_reopened = draft.conversation.is_edited_since_output()
        if is_reopened:
            private.stop_reason = private.output = private.answer_id = private.accepted_tail = None
        if private.stop_reason or (is_reopened and draft.conversation.has_answer()):
            pass
        elif not draft.conversation.has_open_calls():
            await _request_next_step(draft, pipeline, runtime)
        elif is_iteration_limit_reached(private):
            await _request_closing_answer(draft, pipeline, runtime)
    return draft.to_update()


async def _request_next_step(draft: StateDraft, pipeline: ToolPipeline, runtime: AgentRuntime) -> None:
    private = draft.private
    if private.started_iterations <= private.iterations:
        private.started_iterations = private.iterations + 1
        runtime.context.events.emit(IterationStarted(iteration=private.started_iterations))
    try:
        response = await _request_reply(draft, pipeline, runtime, is_closing=False)
    except ProviderError as error:
        raise RunHalted("provider_error", str(error)) from None
    if response.problem:
        _report_unusable_reply(draft, response, response.problem)
        return
    private.unusable_replies = 0
    _append_reply(draft, response, runtime)
    pipeline.start_reply(response.invalid_calls)
    if not draft.conversation.has_answer() and not is_iteration_limit_reached(private):
        await pipeline.authorize_tool_calls()


async def _request_closing_answer(draft: StateDraft, pipeline: ToolPipeline, runtime: AgentRuntime) -> None:
    limit, schema = draft.private.max_iterations, runtime.agent.output_schema
    draft.private.halt(RunHalted("max_iterations", f"The model still wanted tools after max_iterations ({limit})."))
    pipeline.close_open_calls("the limit on tool use was reached")
    draft.private.last_step_id = draft.conversation.messages[-1].id
    form = f" Reply with nothing but JSON that fits this schema: {to_json(schema.schema)}" if schema else ""
    draft.conversation.append_private(HumanMessage(CLOSING_REQUEST + form), transient=True)
    try:
        response = await _request_reply(draft, pipeline, runtime, is_closing=True)
    except ProviderError:
        return
    has_steps = any(draft.conversation.is_step(call["name"]) for call in response.message.tool_calls)
    if not response.problem and not has_steps:
        _append_reply(draft, response, runtime)


async def _request_reply(
    draft: StateDraft, pipeline: ToolPipeline, runtime: AgentRuntime, *, is_closing: bool
) -> ModelResponse:
    agent, context, conversation = runtime.agent, runtime.context, draft.conversation

    async def check_input(text: str) -> str:
        return context.redactor.redact_text(to_text(await context.guardrails.apply("input", text)))

    await conversation.check_inputs(check_input, agent.history_window)
    request = ModelRequest(
        instructions=draft.private.instructions,
        history=conversation.get_history(agent.history_window),
        messages=list(conversation.messages),
        tools=() if is_closing else pipeline.list_tool_specs(),
        context=pipeline.middleware_context,
        is_closing=is_closing,
    )
    handler = compose_hooks(agent.hooks["wrap_model_call"], partial(_send_request, runtime))
    return await runtime.run_hooks(partial(handler, request))


async def _send_request(runtime: AgentRuntime, request: ModelRequest) -> ModelResponse:
    """The innermost handler: reserves budget, calls the model, and emits the events."""
    model, private, conversation = runtime.model, request.context.private, request.context.conversation
    cancellation, events = runtime.context.cancellation, runtime.context.events
    if private.stop_reason and not request.is_closing:  # An information tool has halted the run.
        raise RunHalted(private.stop_reason["halted"] or "cancelled", private.stop_reason["reason"] or "")
    if private.artifacts and not (request.is_closing or request.is_summary):
        request = request.override(tools=[*map(allow_tokens_in_spec, request.tools), READ_ARTIFACT])
    request = await runtime.attachments.load_request(request, requires_input=runtime.context.parent is None)
    listener = events if events.streams_text and events.filter.drafts and not request.is_summary else None
    options = CallOptions(cancellation.deadline, listener, runtime.callbacks)
    cancellation.raise_if_stopped()
    budget = CallBudget(runtime)
    if granted := await budget.reserve_tokens(request):
        request = request.override(max_output_tokens=granted.output_tokens)
        options.on_failed_attempt = budget.charge_failed_attempt

    events.withdraw_text()  # Middleware may have discarded an earlier reply.
    runtime.publisher.start_message()
    events.emit(ModelStarted(model=model.name, provider=model.provider))
    private.model_calls += 1
    started_at = time.perf_counter()
    usage: Usage | None = Usage()  # An interrupted reply may still be billed.

    def emit_finished(**fields: Any) -> None:
        events.emit(ModelFinished(duration_ms=round((time.perf_counter() - started_at) * 1000), **fields))

    try:
        response = await cancellation.run_with_deadline(partial(model.generate_response, request, options))
        usage = response.usage
    except (ProviderError, RunHalted) as error:
        is_billed = cancellation.is_stopped or (isinstance(error, ProviderError) and error.billed)
        usage = Usage() if is_billed else None
        events.withdraw_text()
        metadata = ResponseMetadata(server_url=model.base_url)
        emit_finished(model=model.name, provider=model.provider, usage=Usage(), error=str(error), metadata=metadata)
        raise
    finally:
        await budget.release_reservation(usage)

    private.responding_model, private.responding_provider = response.model, response.provider or model.provider
    if response.trimmed_result_count:
        private.context_trimmed = True
        events.emit(ContextTrimmed(result_count=response.trimmed_result_count))
    steps = [call._asdict() for call in get_raw_tool_calls(response.message) if conversation.is_step(call.name)]
    if response.problem:
        events.withdraw_text()
    elif steps:
        events.keep_text()
    emit_finished(
        model=response.model,
        provider=private.responding_provider,
        usage=response.usage,
        text=None if request.is_summary else str(response.message.text) or None,
        calls=steps,
        error=response.problem,
        metadata=response.metadata,
    )
    if response.truncated and granted and granted.limit:
        raise granted.limit
    return response


def _append_reply(draft: StateDraft, response: ModelResponse, runtime: AgentRuntime) -> None:
    changes = {"id": runtime.publisher.message_id, "response_metadata": dict(response.message.response_metadata)}
    if isinstance(public := draft.conversation.append(response.message.model_copy(update=changes)), AIMessage):
        runtime.publisher.finish_message(public)
    runtime.publisher.start_message()  # Middleware may answer the next request without calling the model.


def _report_unusable_reply(draft: StateDraft, response: ModelResponse, problem: str) -> None:
    draft.private.unusable_replies += 1
    if draft.private.unusable_replies >= MAX_UNUSABLE_REPLIES:
        remedy = "Raise max_output_tokens." if response.truncated else "Try another model, or simpler tools."
        reason = f"{response.model} gave {MAX_UNUSABLE_REPLIES} unusable replies in a row. {remedy} The last: {problem}"
        raise RunHalted("invalid_output", reason)
    draft.conversation.append_private(HumanMessage(problem), transient=True)
