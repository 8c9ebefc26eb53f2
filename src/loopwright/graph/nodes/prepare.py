"""`prepare`: checks the input, renders the templates and runs the `before_agent` hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from langchain_core.messages import AnyMessage, HumanMessage, convert_to_messages, messages_from_dict, messages_to_dict

from loopwright.core.errors import ConfigError
from loopwright.core.events import RunStarted
from loopwright.graph.attachments import create_input_message
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.templates import (
    bind_identifiers,
    mask_identifiers,
    mask_variable,
    render_instructions,
    render_memory_key,
)
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.runtime.context import RunRequest
from loopwright.runtime.conversation import UNTRUSTED, Conversation, get_tool_names, split_turns
from loopwright.runtime.state import PrivateState, RunState
from loopwright.settings.templates import Bindings, build_scope, render_template
from loopwright.utils.json_values import to_text

NO_INPUT = "Carry out your instructions."
LIMIT_RAISED = "The limit has been raised. Continue the task, and make any call again that it kept from running."


async def prepare_run(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    request, thread, task = runtime.request, state["messages"], None
    assert request
    private = _create_private_state(request, state, runtime)
    with StateDraft({"messages": thread, "private": private}, runtime) as draft:
        if request.upstream_halt:
            raise request.upstream_halt
        checked_task = await _check_input(draft.private, request, runtime)
        await _render_templates(draft.private, request, runtime)
        await runtime.activate(draft.private)

        message = await create_input_message(checked_task, draft, runtime)
        if request.source == "messages":
            draft.conversation.set_checked_text(draft.conversation.public_messages[-1], message.text)
        elif request.source == "input" and request.input is not None:
            _append_checked_message(draft, message)
        else:
            draft.conversation.append_private(message)
        task = checked_task
        await _run_before_hooks(draft, runtime)

    started = RunStarted(input=task, model=runtime.model.name, provider=runtime.model.provider, dry_run=request.dry_run)
    runtime.context.events.emit(started)
    return draft.to_update(with_result=True) | {"halted": None}  # Replaces the result of the thread's previous run.


async def continue_run(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    """Prepare a reopened run: remove its closing answer or summary, so that the model reads only its steps."""
    draft = StateDraft(state, runtime)
    draft.conversation.truncate_after(draft.private.last_step_id)
    draft.private.last_step_id = None
    if runtime.continuation and runtime.continuation.model_dump(exclude_none=True):
        draft.conversation.append_private(HumanMessage(LIMIT_RAISED), transient=True)
    return draft.to_update(with_result=True) | {"halted": None}


def _create_private_state(request: RunRequest, state: RunState, runtime: AgentRuntime) -> PrivateState:
    settings, overrides, is_upstream = runtime.agent.settings, request.overrides, request.source == "upstream"
    earlier = state["messages"][:-1] if request.source == "messages" else state["messages"]
    earlier = _parse_history(request.history) if request.history else earlier
    untrusted_ids = _find_untrusted_messages(earlier, state["private"], runtime)
    return PrivateState(
        run_id=runtime.context.run_id,
        user=request.user,
        dry_run=request.dry_run,
        is_recorded=runtime.context.recorder.storage is not None,
        model=overrides.get("model") or None,
        max_iterations=min(overrides.get("max_iterations", settings.max_iterations), settings.max_iterations),
        budget=dict(request.budget),
        warning_threshold=overrides.get("warning_threshold_iteration", settings.warning_threshold_iteration),
        warning_message=overrides.get("warning_threshold_message") or settings.warning_threshold_message,
        history=[] if is_upstream else None,
        summary=state["private"].summary if settings.memory_summary and not settings.memory_key else None,
        earlier_message_ids=[message.id or "" for message in earlier],
        untrusted_message_ids=untrusted_ids,
        read_untrusted=request.untrusted or (is_upstream and bool(untrusted_ids)),
        inherited_untrusted=bool(untrusted_ids) and not is_upstream,
    )


async def _check_input(private: PrivateState, request: RunRequest, runtime: AgentRuntime) -> str:
    """Apply the input guardrails, and return the text of the run's first message."""
    settings, context = runtime.agent.settings, runtime.context
    record = runtime.build_request_record()
    private.variables = record["variables"]
    if request.input is not None:
        private.input = await context.guardrails.apply("input", record["input"])
    task = private.input
    if settings.input_field is not None:
        field = render_template(
            settings.input_field, build_scope(private.input, private.variables, private.user), "input_field"
        )
        task = await context.guardrails.apply("input", await mask_variable(field, runtime.ancestor_agents))
    if request.history:
        record["history"] = await _check_history(private, record["history"], runtime)
    private.bindings = request.bindings or dict(bind_identifiers(runtime.agent, request, record))
    if settings.guardrails.input:
        checked = {"input": private.input, "bindings": private.bindings, "fingerprint": runtime.fingerprint}
        await context.recorder.update_record(request=record | checked)
    text = "" if task is None else to_text(task)
    return context.redactor.redact_text(text) if text.strip() else NO_INPUT


async def _check_history(private: PrivateState, history: list[dict[str, Any]], runtime: AgentRuntime) -> list[Any]:
    """Set `private.history` to the turns that pass the input guardrails, and return them for the run record."""
    conversation, window = Conversation(_parse_history(history), private), runtime.agent.history_window

    async def check_input(text: str) -> str:
        return to_text(await runtime.context.guardrails.apply("input", text))

    await conversation.check_inputs(check_input, window)
    private.history = conversation.get_history(window)
    return messages_to_dict([message for turn in private.history for message in turn])


def _parse_history(history: Sequence[dict[str, Any]]) -> list[AnyMessage]:
    return cast(list[AnyMessage], messages_from_dict(history))


async def _render_templates(private: PrivateState, request: RunRequest, runtime: AgentRuntime) -> None:
    agent, settings = runtime.agent, runtime.agent.settings
    instructions = await render_instructions(
        runtime, private, request.overrides.get("instructions") or settings.instructions
    )
    private.instructions = runtime.context.redactor.redact_text(instructions)
    if agent.registry.restricted or settings.default_information_tools:
        private.masked_values = await mask_identifiers(runtime, private, request)
    if settings.memory_key:
        key, private.memory_owner = render_memory_key(settings.memory_key, Bindings(private.bindings or {}))
        private.memory = {"key": key, "turns": 0}
    scope = build_scope(private.input, private.variables, private.user)
    for name, entry in settings.default_information_tools.items():  # Finds a missing reference before any call.
        render_template(entry.parameters, scope, f"The information tool {name}")


async def _run_before_hooks(draft: StateDraft, runtime: AgentRuntime) -> None:
    for hook in runtime.agent.hooks["before_agent"]:
        state = RunState(messages=list(draft.conversation.messages), private=draft.private)
        update = await runtime.run_hooks(partial(hook, state, ToolPipeline(draft, runtime).middleware_context)) or {}
        if unknown := update.keys() - {"messages"}:
            raise ConfigError(f'{hook.__qualname__} returned the key {min(unknown)!r}. Only "messages" is supported.')
        for message in convert_to_messages(update.get("messages", ())):
            draft.conversation.append_private(message.model_copy(), transient=True)  # type: ignore[arg-type]


def _append_checked_message(draft: StateDraft, message: HumanMessage) -> None:
    draft.conversation.append(message)
    draft.conversation.set_checked_text(message, message.text)


def _find_untrusted_messages(thread: list[AnyMessage], previous: PrivateState, runtime: AgentRuntime) -> list[str]:
    """A client can edit the mark out of a message, so the thread's previous run is consulted too."""
    recent = [message for turn in split_turns(thread, runtime.agent.history_window) for message in turn]
    if not recent:
        return []
    names = {tool.name for tool in runtime.agent.registry.own_tools if tool.settings.untrusted}
    ids = {*previous.untrusted_message_ids, previous.last_message_id if previous.read_untrusted else None}
    return [
        m.id or "" for m in recent if m.id in ids or m.response_metadata.get(UNTRUSTED) or get_tool_names(m) & names
    ]
