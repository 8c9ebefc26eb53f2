"""A tool bound to one agent's settings, and how it is called: the timeout of each attempt, and safe retries."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random_exponential

from loopwright.core.errors import ConfigError, ToolError, suggest_name
from loopwright.core.tool import Schema, Tool, ToolContext, ToolSpec
from loopwright.settings.tools import Pagination, ToolSettings
from loopwright.tools.lock import VersionedTool
from loopwright.tools.subagent import SubAgent
from loopwright.utils.concurrency import track_threads
from loopwright.utils.json_schema import (
    COMBINATIONS,
    Validator,
    apply_defaults,
    compile_schema,
    describe_violations,
    get_items,
    get_properties,
    list_alternatives,
    resolve_reference,
)

if TYPE_CHECKING:
    from loopwright.tools.openapi.pagination import Paginator

ParameterPath = tuple[str, ...]

_PARAMETER_LOCATIONS = ("path", "query", "header", "cookie", "body")


class BoundTool:
    def __init__(
        self, tool: Tool, settings: ToolSettings, *, from_glob: bool = False, subagent: SubAgent | None = None
    ) -> None:
        self.tool = tool
        self.settings = settings
        self.from_glob = from_glob
        self.subagent = subagent
        self.name = settings.name or tool.name
        self.aliases = (self.name, tool.operation) if tool.operation else (self.name,)
        self.side_effect = settings.side_effect or tool.side_effect
        self.reads = self.side_effect == "read"
        self.writes = self.side_effect in ("write", "destructive")
        """Declared to write. A tool that declares nothing neither `reads` nor `writes`."""
        self.running_threads: list[str] = []
        """The idempotency key of each attempt whose thread is alive, which it may be long after its timeout."""
        self.capability = settings.capability
        if tool.operation and not self.capability:
            self.capability = f"{tool.operation.partition('.')[0]}.{self.side_effect or 'write'}"
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(f'"{self.name}" cannot name a tool: use up to 64 letters, digits, "_" and "-".')
        if settings.multi_segment and not tool.route:
            raise ConfigError(f"`multi_segment` is for the operations of an HTTP API, which {self.name} is not.")
        for name in (*settings.restrictions, *settings.parameter_descriptions):
            self.check_parameter(name)
        if tool.operation and settings.restrictions:
            restrictions = expand_parameter_aliases(settings.restrictions, self.schema)
            self.settings = settings.model_copy(update={"restrictions": restrictions})
        parameters = tool.parameters
        for name, description in settings.parameter_descriptions.items():
            describe = partial(_set_description, description)
            parameters = update_parameter(parameters, parse_parameter_path(name, self.schema), describe)
        self.paginator = self._create_paginator(settings.paginate) if settings.paginate else None
        suffix = "\nOne call returns the items of every page as one list." if self.paginator else ""
        self.spec = ToolSpec(self.name, settings.description or tool.description + suffix, parameters)

    def _create_paginator(self, settings: Pagination) -> "Paginator":
        from loopwright.tools.openapi.pagination import Paginator

        if not (isinstance(self.tool, VersionedTool) and self.tool.prepare_request):
            raise ConfigError(f"`paginate` is for the operations of an HTTP API, which {self.name} is not.")
        if not self.reads:
            raise ConfigError(f"`paginate` would send {self.name} many times. If it only reads, set side_effect: read.")
        path: ParameterPath = ()
        if (name := settings.cursor_parameter or settings.page_parameter) is not None:
            self.check_parameter(name)
            path = parse_parameter_path(name, self.schema)
            for restricted in self.settings.restrictions:
                if path[: len(prefix := parse_parameter_path(restricted, self.schema))] == prefix:
                    raise ConfigError(f'`paginate` sets "{name}", so "{restricted}" cannot have a restriction.')
        schema = inline_reference(get_schema_at(path, self.schema) or {}, self.schema)
        candidates = map(str, (settings.first_page, schema.get("default"), schema.get("minimum"), 1))
        return Paginator(settings, self.tool.prepare_request, path, int(next(filter(str.isdecimal, candidates))))

    @cached_property
    def schema(self) -> Schema:
        """The schema that arguments are validated against. The model may see a pruned one."""
        return self.tool.get_validation_schema()

    async def load_schema(self) -> None:
        """Call this before a run first needs `schema`: the deeper parts of an operation's may be in other files."""
        if self.tool.full_parameters and "schema" not in vars(self):
            self.schema = await asyncio.to_thread(self.tool.full_parameters)

    @cached_property
    def validator(self) -> Validator:
        return compile_schema(self.schema, f"The schema of {self.name}")

    def validate(self, arguments: dict[str, Any]) -> None:
        try:
            violations = describe_violations(self.validator, arguments)
        except ConfigError as error:
            raise ToolError(f"{error} It cannot be called.") from None
        if violations:
            raise ToolError(f"Invalid arguments for {self.name}: {violations}. Correct them and call it again.")

    def apply_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        filled: dict[str, Any] = apply_defaults(arguments, self.schema, self.schema)
        return filled

    def check_parameter(self, name: str) -> None:
        if not accepts_parameter(name, self.schema):
            known = get_properties(self.schema, self.schema)
            hint = suggest_name(name, known) or f" It has: {', '.join(known) or 'none'}."
            raise ConfigError(f'{self.name} has no parameter "{name}".{hint}')


def _set_description(description: str, parent: Schema, name: str) -> Schema:
    return update_property(parent, name, lambda schema: schema | {"description": description})


def parse_parameter_path(name: str, root: Schema) -> ParameterPath:
    return (name,) if name in get_properties(root, root) else tuple(name.split("."))


def get_fields(schema: Any, root: Schema) -> dict[str, Any]:
    """The properties of an object, or of a list's items."""
    return get_properties(get_items(schema, root), root) | get_properties(schema, root)


def get_schema_at(path: ParameterPath, root: Schema) -> Any:
    """None if there is no such parameter. An open object that lists no properties may hold any."""
    schema: Any = root
    for step in path:
        fields = get_fields(schema, root)
        alternatives = list_alternatives(get_items(schema, root) or schema, root)
        if step not in fields and (
            fields or any(alternative.get("additionalProperties") is False for alternative in alternatives)
        ):
            return None
        schema = fields.get(step, {})
    return schema


def accepts_parameter(name: str, root: Schema) -> bool:
    return get_schema_at(parse_parameter_path(name, root), root) is not None


def fold_name(name: str) -> str:
    """Many servers read `player_id`, `playerId` and `Player-ID` as one name."""
    return re.sub(r"[-_]", "", name.casefold())


def expand_parameter_aliases(by_name: dict[str, Any], root: Schema) -> dict[str, Any]:
    """The entries that apply to `root`, also under their aliases: restricting `id` must not leave `body_id` free."""
    implied = {alias: value for name, value in by_name.items() for alias in _find_parameter_aliases(name, root)}
    return implied | {name: value for name, value in by_name.items() if accepts_parameter(name, root)}


def _find_parameter_aliases(name: str, root: Schema) -> list[str]:
    """The parameters through which a request could carry `name`: in any spelling, and in any of its parts."""
    properties = get_properties(root, root)
    aliases = [key for key in properties if fold_name(key) == fold_name(name)]
    # An operation that takes `id` twice has an `id` and, say, a `body_id`.
    aliases += [
        alias for key in aliases for location in _PARAMETER_LOCATIONS if (alias := f"{location}_{key}") in properties
    ]
    body_fields = get_fields(properties.get("body"), root)
    return aliases + [f"body.{key}" for key in body_fields if fold_name(key) == fold_name(name)]


def update_parameter(root: Schema, path: ParameterPath, update: Callable[[Schema, str], Schema]) -> Schema:
    """Copy `root`, applying `update(parent, name)` to each object schema that could hold the parameter."""

    def visit_schema(schema: Any, path: ParameterPath, followed: tuple[str, ...] = ()) -> Any:
        if not isinstance(schema, dict) or schema.get("$ref") in followed:
            return schema
        if "$ref" in schema:
            followed = (*followed, schema["$ref"])
        schema = inline_reference(schema, root)  # Other parameters may share the definition.
        for keyword in COMBINATIONS:
            if keyword in schema:
                schema = schema | {keyword: [visit_schema(part, path, followed) for part in schema[keyword]]}
        if "items" in schema:
            schema = schema | {"items": visit_schema(schema["items"], path, followed)}
        name, rest = path[0], path[1:]
        if not rest:
            return update(schema, name)
        return update_property(schema, name, lambda inner: visit_schema(inner, rest))

    updated: Schema = visit_schema(root, path)
    return updated


def update_property(parent: Schema, name: str, update: Callable[[Schema], Schema]) -> Schema:
    properties = parent.get("properties", {})
    if not isinstance(properties.get(name), dict):
        return parent
    return parent | {"properties": properties | {name: update(properties[name])}}


def inline_reference(schema: Schema, root: Schema) -> Schema:
    """Replace the schema's `$ref` with its definition."""
    definition = resolve_reference(schema, root)
    if not isinstance(definition, dict):
        return schema
    return definition | {keyword: value for keyword, value in schema.items() if keyword != "$ref"}


# At most 0.25 s, then 0.5 s and so on. The fixed half keeps jitter from making a retry immediate.
_BACKOFF = wait_exponential(multiplier=0.125) + wait_random_exponential(multiplier=0.125)
_IF_TRANSIENT = retry_if_exception(lambda error: isinstance(error, ToolError) and error.passing)


async def call_with_retries(tool: BoundTool, arguments: dict[str, Any], context: ToolContext, deadline: float) -> Any:
    """Call `tool`. No retry is scheduled past `deadline`, which is in event loop time."""
    retry = partial(_retry_attempts, tool, context, deadline)
    if tool.paginator:
        return await tool.paginator.fetch_all(arguments, context, retry)
    return await retry(partial(tool.tool.call, arguments, context))


async def _retry_attempts(
    tool: BoundTool, context: ToolContext, deadline: float, attempt: Callable[[], Awaitable[Any]]
) -> Any:
    try:
        return await _call_once(tool, attempt, context)  # Outside tenacity, so that a success does not pay for it.
    except ToolError as error:
        if not (tool.reads or tool.settings.idempotent):
            raise
        last_error = error
    errors_to_replay = [last_error]  # The call above is tenacity's first attempt.

    async def attempt_call() -> Any:
        nonlocal last_error
        if errors_to_replay:
            raise errors_to_replay.pop()
        try:
            return await _call_once(tool, attempt, context)
        except ToolError as error:
            error.may_have_run |= last_error.may_have_run  # A later rejection does not undo an earlier attempt.
            last_error = error
            raise

    def should_stop(state: RetryCallState) -> bool:
        max_wait = min(deadline - asyncio.get_running_loop().time(), max(tool.settings.timeout, 5))
        return state.attempt_number > tool.settings.retries or state.upcoming_sleep > max_wait

    def get_wait_seconds(state: RetryCallState) -> float:
        return last_error.retry_after or _BACKOFF(state)

    return await AsyncRetrying(retry=_IF_TRANSIENT, wait=get_wait_seconds, stop=should_stop, reraise=True)(attempt_call)


async def _call_once(tool: BoundTool, attempt: Callable[[], Awaitable[Any]], context: ToolContext) -> Any:
    is_tracked, key = tool.settings.idempotent and not tool.reads, context.idempotency_key
    if is_tracked and key in tool.running_threads:
        message = f"{tool.name} timed out and is still running. It is not sent again until that attempt ends."
        raise ToolError(message, passing=True, may_have_run=True)
    try:
        async with asyncio.timeout(tool.settings.timeout):
            with track_threads(tool.running_threads, key) if is_tracked else nullcontext():
                return await attempt()
    except TimeoutError:
        message = f"{tool.name} timed out after {tool.settings.timeout:g} s."
        raise ToolError(message, passing=True, may_have_run=True) from None
