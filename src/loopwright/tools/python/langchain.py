"""Builds a tool from a LangChain tool."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import ensure_config, get_async_callback_manager_for_config
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, ToolException
from langchain_core.tools import Tool as SingleInputTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.pydantic import model_json_schema
from langgraph.config import get_store
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.types import Command
from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Schema, Tool, ToolContext, normalize_tool_name
from loopwright.tools.pydantic_types import compact_schema
from loopwright.tools.python.errors import convert_errors, create_arguments_error
from loopwright.tools.python.function import is_context_annotation, run_function


def build_langchain_tool(source: BaseTool) -> Tool:
    source = _accept_field_names(source)
    injected = _get_injected_parameters(source)
    # Only a ToolCall input gets an id and an error status, but its result comes back flattened to text.
    needs_tool_call = bool(source.handle_tool_error or source.handle_validation_error) or any(
        _has_marker(annotation, InjectedToolCallId) for annotation in injected.values()
    )
    on_loop = _is_async(source)
    direct_call = None if needs_tool_call or injected else _build_direct_call(source)

    async def call(arguments: dict[str, Any], context: ToolContext) -> Any:
        values = {name: value for name, value in arguments.items() if name not in injected}
        for name, annotation in injected.items():
            values |= _inject_argument(source, name, annotation, context)
        handled_errors: list[ToolException] = []
        if direct_call and not get_async_callback_manager_for_config(ensure_config()).handlers:
            function = partial(direct_call, values)
        else:
            request = {"type": "tool_call", "name": source.name, "id": _get_call_id(context), "args": values}
            target = _record_handled_errors(source, handled_errors) if source.handle_tool_error else source
            function = partial(target.ainvoke if on_loop else target.invoke, request if needs_tool_call else values)
        try:
            return _extract_content(await run_function(function, on_loop=on_loop), handled_errors)
        except ToolException as error:
            raise ToolError(str(error)) from error
        except ValidationError as error:
            if error.title != getattr(source.args_schema, "__name__", None):
                raise
            raise create_arguments_error(error) from None

    schema = _build_schema(source, injected)
    return Tool(normalize_tool_name(source.name), source.description, schema, lambda *args: convert_errors(call(*args)))


def _accept_field_names(source: BaseTool) -> BaseTool:
    """LangChain offers an aliased field under its name, but validates it under its alias and then drops it."""
    model = source.args_schema
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return source
    if not any(field.validation_alias for field in model.model_fields.values()):
        return source
    namespace = {"model_config": ConfigDict(validate_by_name=True), "__doc__": model.__doc__}
    return source.model_copy(update={"args_schema": type(model.__name__, (model,), namespace)})


def _record_handled_errors(source: BaseTool, errors: list[ToolException]) -> BaseTool:
    """Return a copy that appends to `errors` what `handle_tool_error` handles: the cause may be a write's timeout."""

    def handle_error(error: ToolException) -> Any:
        errors.append(error)
        handler = source.handle_tool_error
        return handler(error) if callable(handler) else handler if isinstance(handler, str) else str(error)

    copy = source.model_copy(update={"handle_tool_error": handle_error})
    vars(copy).update(_run=source._run, _arun=source._arun)  # A stateful tool must still update `source`.
    return copy


def _build_schema(source: BaseTool, injected: dict[str, Any]) -> Schema:
    if isinstance(source, SingleInputTool) and source.args_schema is None:
        return compact_schema({"type": "object", "properties": source.args, "required": list(source.args)})
    if isinstance(source.args_schema, dict):
        return {"type": "object", "properties": {}, **source.args_schema}
    try:
        schema = dict(model_json_schema(source.tool_call_schema))  # type: ignore[arg-type]
    except PydanticUserError as error:
        raise ConfigError(f'Tool "{source.name}": its arguments have no JSON Schema. {error.message}') from None
    schema["properties"] = {name: field for name, field in schema["properties"].items() if name not in injected}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if name not in injected]
    return compact_schema(schema)


def _get_function(source: BaseTool) -> Any:
    return getattr(source, "coroutine", None) or getattr(source, "func", None) or source._run


def _is_async(source: BaseTool) -> bool:
    """Whether the tool has async code of its own. LangChain's default uses an executor that hung calls would fill."""
    if type(source)._arun in (StructuredTool._arun, SingleInputTool._arun):
        return getattr(source, "coroutine", None) is not None
    return type(source)._arun is not BaseTool._arun


def _get_injected_parameters(source: BaseTool) -> dict[str, Any]:
    annotations: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # With an args_schema, the function's own types need not resolve.
        annotations = get_type_hints(_get_function(source), include_extras=True)
        annotations.pop("return", None)
    if not isinstance(source.args_schema, dict):
        annotations |= get_all_basemodel_annotations(source.get_input_schema())
    return {
        name: annotation
        for name, annotation in annotations.items()
        if is_context_annotation(annotation) or _is_runtime(annotation) or _has_marker(annotation, InjectedToolArg)
    }


def _is_runtime(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is ToolRuntime


def _has_marker(annotation: Any, marker: type) -> bool:
    return any(issubclass(item if inspect.isclass(item) else type(item), marker) for item in get_args(annotation)[1:])


def _inject_argument(source: BaseTool, name: str, annotation: Any, context: ToolContext) -> dict[str, Any]:
    if _has_marker(annotation, InjectedState):
        return _inject_state(source, name, annotation, context)
    if is_context_annotation(annotation):
        return {name: context}
    if _is_runtime(annotation):
        return {name: _build_tool_runtime(context)}
    if _has_marker(annotation, InjectedStore):
        return {name: get_store()}
    if _has_marker(annotation, InjectedToolCallId):
        return {name: _get_call_id(context)}
    return {name: context.variables[name]} if name in context.variables else {}


def _inject_state(source: BaseTool, name: str, annotation: Any, context: ToolContext) -> dict[str, Any]:
    field = next((marker.field for marker in get_args(annotation) if isinstance(marker, InjectedState)), None)
    if not field:
        return {name: dict(context.graph_state)}
    if field in context.graph_state:
        return {name: context.graph_state[field]}
    parameter = inspect.signature(_get_function(source)).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        raise ToolError(f'Parameter "{name}" needs the state field "{field}", which the graph state does not have.')
    return {}


def _get_call_id(context: ToolContext) -> str:
    # A validator or an information tool has no call id from the model, and LangChain requires one.
    return context.tool_call_id or context.idempotency_key or context.run_id


def _build_tool_runtime(context: ToolContext) -> Any:
    runtime: Any = get_runtime()
    return ToolRuntime(
        state=dict(context.graph_state),
        context=runtime.context if context.deps is None else context.deps,
        config=ensure_config(),
        stream_writer=runtime.stream_writer,
        tool_call_id=_get_call_id(context),
        store=runtime.store,
    )


def _build_direct_call(source: BaseTool) -> Callable[[dict[str, Any]], Any] | None:
    """Return a much cheaper equivalent of `invoke` for a plain `@tool` function, or None for any other tool."""
    model, function = source.args_schema, _get_function(source)
    is_plain = type(source) is StructuredTool and source.response_format == "content"
    is_plain = is_plain and not (source.callbacks or source.verbose)
    if not (is_plain and isinstance(model, type) and issubclass(model, BaseModel)):
        return None
    if inspect.signature(function).parameters.keys() != model.model_fields.keys():
        return None
    return lambda arguments: function(**dict(model.model_validate(arguments)))


def _extract_content(result: Any, handled_errors: list[ToolException]) -> Any:
    if isinstance(result, Command) and result.graph != Command.PARENT and isinstance(result.update, dict):
        messages = result.update.get("messages", ())
        result = next((message for message in messages if isinstance(message, ToolMessage)), result)
    if not isinstance(result, ToolMessage):
        return result
    if result.status == "error":
        raise ToolError(result.text or "The tool failed.") from next(iter(handled_errors), None)
    return result.content
