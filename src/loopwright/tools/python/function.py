"""Builds a tool from a function's signature and docstring, and runs the function."""

import inspect
import json
import typing
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Schema, Tool, ToolContext, normalize_tool_name
from loopwright.tools.pydantic_types import adapt_annotation, compact_schema, convert_value, get_typed_dict_fields
from loopwright.tools.python.docstrings import parse_docstring
from loopwright.tools.python.errors import convert_errors, create_arguments_error
from loopwright.utils.concurrency import run_in_thread
from loopwright.utils.json_values import MAX_ITEMS, drain_iterator, from_json


def build_function_tool(function: Callable[..., Any]) -> Tool:
    if not callable(function) or inspect.isclass(function):
        actual = f"the class {function.__name__}" if inspect.isclass(function) else f"a {type(function).__name__}"
        raise ConfigError(f"A tool must be a function, a callable object or a LangChain tool, not {actual}.")
    inner, bound = _unwrap_partials(function)
    original_name = getattr(inner, "__name__", type(inner).__name__)
    name = normalize_tool_name(original_name)
    parameters = _get_parameters(name, function, inner, bound)
    context_names = [parameter.name for parameter in parameters if is_context_annotation(parameter.annotation)]
    visible = [parameter for parameter in parameters if parameter.name not in context_names]
    adapter, schema = _build_arguments_adapter(name, visible, bound)
    named = {parameter.name for parameter in parameters if parameter.kind is not Parameter.VAR_KEYWORD}
    description, descriptions = parse_docstring(
        _get_docstring(function, inner), {*named, *bound, *schema["properties"]}
    )
    for key, field in schema["properties"].items():
        if descriptions.get(key):
            field.setdefault("description", descriptions[key])
    if not description and not original_name.isascii():  # `name` has lost its meaning.
        description = original_name

    positional = {
        parameter.name: parameter.default for parameter in parameters if parameter.kind is Parameter.POSITIONAL_ONLY
    }
    on_loop = is_async(function)

    async def call(arguments: dict[str, Any], context: ToolContext) -> Any:
        if overridden := bound & arguments.keys():  # Through **kwargs, they would replace what a partial has fixed.
            raise ToolError(f"Invalid arguments. {min(overridden)}: no such parameter")
        try:
            values = convert_value(adapter, arguments) | dict.fromkeys(context_names, context)
        except ValidationError as error:
            raise create_arguments_error(error) from None
        positional_values = [values.pop(key, default) for key, default in positional.items()]
        return await run_function(partial(function, *positional_values, **values), on_loop=on_loop)

    return Tool(name, description, schema, lambda arguments, context: convert_errors(call(arguments, context)))


def is_context_annotation(annotation: Any) -> bool:
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return any(is_context_annotation(member) for member in get_args(annotation))
    return annotation is ToolContext


def _unwrap_partials(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """Return the inner function and its bound keywords, which are often credentials and so are hidden."""
    bound: set[str] = set()
    while isinstance(function, partial):
        bound.update(function.keywords)
        function = function.func
    return function, bound


def _get_parameters(name: str, function: Callable[..., Any], inner: Any, bound: set[str]) -> list[Parameter]:
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError, NameError) as error:
        raise ConfigError(f'Tool "{name}": its signature cannot be read ({error}). Wrap it in a function.') from None
    inner = inspect.unwrap(inner)
    code = inner if inspect.isroutine(inner) else inspect.unwrap(type(inner).__call__)
    # ToolContext is often imported only for the type checker.
    namespace = {"ToolContext": ToolContext, **getattr(code, "__globals__", {})}
    with suppress(TypeError, ValueError):
        namespace.update(inspect.getclosurevars(code).nonlocals)
    unbound = (parameter for parameter in signature.parameters.values() if parameter.name not in bound)
    return [_resolve_annotation(name, parameter, namespace) for parameter in unbound]


def _resolve_annotation(name: str, parameter: Parameter, namespace: Mapping[str, Any]) -> Parameter:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        raise ConfigError(
            f'Tool "{name}": a model passes arguments by name, so it cannot fill *{parameter.name}. '
            "Take a list instead; if a decorator added it, use functools.wraps there."
        )
    if parameter.annotation is Parameter.empty:
        return parameter.replace(annotation=Any)
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        annotation = get_type_hints(holder, {}, namespace, include_extras=True)["it"]
        return parameter.replace(annotation=adapt_annotation(annotation))
    except Exception as error:
        raise ConfigError(
            f'Tool "{name}": the type of "{parameter.name}" cannot be resolved ({error}). '
            "Define or import it at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _build_arguments_adapter(
    name: str, parameters: list[Parameter], hidden: set[str]
) -> tuple[TypeAdapter[Any], Schema]:
    """Return the adapter that converts the model's arguments, and their schema."""
    with suppress(PydanticUserError):
        return _build_adapter(parameters, hidden)
    supported = []
    for parameter in parameters:
        try:
            _build_adapter([parameter], hidden)
            supported.append(parameter)
        except PydanticUserError as error:
            is_typed_dict = error.code == "typed-dict-version"  # Inside a dataclass or a model.
            if is_typed_dict or (parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_KEYWORD):
                advice = "Use JSON types, a dataclass or a pydantic model, or bind it with functools.partial."
                raise ConfigError(
                    f'Tool "{name}": a model cannot write "{parameter.name}", of type '
                    f"{inspect.formatannotation(parameter.annotation)}. {error.message if is_typed_dict else advice}"
                ) from None
    return _build_adapter(supported, hidden)


def _build_adapter(parameters: list[Parameter], hidden: set[str]) -> tuple[TypeAdapter[Any], Schema]:
    # A TypedDict, unlike a model, allows any name and leaves an omitted argument to the function's own default.
    fields: dict[str, Any] = {}
    extra_keys: dict[str, Any] = {"closed": True}
    for parameter in parameters:
        annotation = parameter.annotation
        if parameter.kind is not Parameter.VAR_KEYWORD:
            fields[parameter.name] = _get_field_type(parameter)
        elif get_origin(annotation) in (typing.Unpack, typing_extensions.Unpack):
            unpacked = get_typed_dict_fields(get_args(annotation)[0])
            fields |= {key: adapt_annotation(hint) for key, hint in unpacked.items() if key not in hidden}
        else:
            extra_keys = {"extra_items": annotation}
    adapter: TypeAdapter[Any] = TypeAdapter(TypedDict("Arguments", fields, **extra_keys))  # type: ignore[operator]
    schema = compact_schema(adapter.json_schema())
    for parameter in parameters:
        field = schema["properties"].get(parameter.name)
        if field is not None and not isinstance(parameter.default, FieldInfo | type):
            with suppress(ValueError):  # A default with no JSON form, such as a sentinel, is omitted.
                field["default"] = from_json(json.dumps(to_jsonable_python(parameter.default)))
    return adapter, schema


def _get_field_type(parameter: Parameter) -> Any:
    if isinstance(parameter.default, FieldInfo):
        return Annotated[parameter.annotation, parameter.default]
    return parameter.annotation if parameter.default is Parameter.empty else NotRequired[parameter.annotation]


def _get_docstring(function: Any, inner: Any) -> str:
    if function is not inner and "__doc__" in vars(function):  # A partial that was given one of its own.
        inner = function
    elif inspect.isfunction(method := type(inner).__call__) and method.__doc__:
        inner = method
    return inspect.getdoc(inner) or ""


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


async def run_function(function: Callable[[], Any], *, on_loop: bool) -> Any:
    """Call `function`, await its result if that is awaitable, and drain it if it is an iterator."""

    def call_and_drain() -> Any:  # On one thread: a database cursor works on no other.
        return drain_iterator(result) if isinstance(result := function(), Iterator) else result

    result = function() if on_loop else await run_in_thread(call_and_drain)
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterator):
        items = []
        async for item in result:
            items.append(item)
            if len(items) > MAX_ITEMS:
                break
        result = iter(items)
    if isinstance(result, Iterator):
        result = await run_in_thread(partial(drain_iterator, result))
    return result
