"""The settings of one tool, and the entries that say where tools come from."""

import os
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from loopwright.settings.base import OneOrMany, Section, SideEffect
from loopwright.settings.templates import validate_template

Template = Annotated[Any, AfterValidator(validate_template)]


class Restriction(Section):
    allow: Annotated[list[Template], OneOrMany, Field(min_length=1)] | None = None
    """The only values that the model may pass. Templates."""
    force: Template = None
    """The value that the tool gets, whatever the model passes. A template."""
    hide: bool = False
    """Keep a forced parameter out of the schema, errors and events."""

    @property
    def forced(self) -> bool:
        return "force" in self.model_fields_set

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if self.forced == (self.allow is not None):
            raise ValueError("give either `allow: [...]` or `force: value`")
        if self.hide and not self.forced:
            raise ValueError("`hide` needs `force`, or nobody could supply the value")
        return self


def _validate_jmespath(expression: str) -> str:
    import jmespath

    jmespath.compile(expression)  # Its errors are ValueErrors.
    return expression


JMESPath = Annotated[str, AfterValidator(_validate_jmespath)]


class Pagination(Section):
    cursor_parameter: str | None = None
    """The parameter that takes the next page's cursor, by name or dotted path."""
    cursor_path: JMESPath | None = None
    """Where a response holds that cursor, in JMESPath."""
    page_parameter: str | None = None
    """The parameter that takes a page number, by name or dotted path."""
    first_page: NonNegativeInt | None = None
    """The first page's number. Default: the parameter's `default`, else its `minimum`, else 1."""
    items_path: JMESPath | None = None
    """Where a response holds its items, in JMESPath. Default: the response, or its only list."""
    max_pages: PositiveInt = 100
    """The most pages that one call fetches."""

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if (self.cursor_parameter is None) != (self.cursor_path is None):
            raise ValueError("give `cursor_parameter` and `cursor_path` together")
        if self.cursor_parameter is not None and self.page_parameter is not None:
            raise ValueError("give either `cursor_parameter` or `page_parameter`")
        if self.first_page is not None and self.page_parameter is None:
            raise ValueError("`first_page` needs `page_parameter`")
        return self


def _to_pagination(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class ToolSettings(Section):
    name: str | None = None
    """What the model calls it. Default: the function's name, or `connection_operation`."""
    description: str | None = None
    """Replaces the tool's own description."""
    parameter_descriptions: dict[str, str] = Field(default_factory=dict)
    """Replaces the descriptions of these parameters."""
    progress_message: str | None = None
    """What viewers see while it runs."""
    side_effect: SideEffect | None = None
    """`read`, `write` or `destructive`. An undeclared tool counts as a write, but may run in parallel."""
    timeout: PositiveFloat = 30
    """Seconds for one attempt. A sub-agent has the rest of the run's time unless this is set."""
    retries: NonNegativeInt = 2
    """Further attempts after a transient error, for reads and idempotent tools only."""
    max_failures: PositiveInt = 3
    """After this many outages (timeouts, 5xx, crashes) with no success between, the tool is withdrawn for the run."""
    idempotent: bool = False
    """Safe to send again with the same `Idempotency-Key`."""
    restrictions: dict[str, Restriction] = Field(default_factory=dict)
    """Limits on parameters, by name or dotted path."""
    return_directly: bool = False
    """A successful result is the run's output, with no further model call."""
    require_usage: bool = False
    """The run cannot complete until this tool has succeeded."""
    use_artifact_storage: bool = False
    """The model sees only a token, a size and a shape, and passes the result on by its token."""
    capability: str | None = None
    """What the agent's `capabilities` must include. Default for a remote tool: `connection.side_effect`."""
    untrusted: bool = False
    """Its results may hold untrusted content. Once it is read, every call that is not a read needs approval."""
    open_world: bool = False
    """Its arguments reach third parties. It implies `untrusted`, and needs approval after untrusted content."""
    repeatable: bool = False
    """Identical calls are intended: each one runs, and none counts as a loop."""
    multi_segment: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """For an HTTP API's operation: the path parameters that may hold `/`."""
    paginate: Annotated[
        Pagination | None, BeforeValidator(_to_pagination, json_schema_input_type=Pagination | bool | None)
    ] = None
    """For an HTTP API's read: one call fetches every page into one list. `true` follows `Link: rel="next"`."""

    @model_validator(mode="after")
    def _derive_untrusted(self) -> Self:
        if self.open_world and not self.untrusted:
            if "untrusted" in self.model_fields_set:
                raise ValueError("`open_world: true` implies `untrusted`, so it cannot go with `untrusted: false`")
            vars(self)["untrusted"] = True  # The model is frozen.
        return self


class ToolEntry(ToolSettings):
    use: str | None = None
    """`connection.operation`, or a glob such as `git.*`."""
    python: Any = None
    """`module:function`, imported from the project root."""
    agent: Any = None
    """Another agent's file."""
    tags: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """With a glob: only operations that have one of these tags."""
    exclude: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """With a glob: operations to leave out, by name or glob."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(source is not None for source in (self.use, self.python, self.agent)) != 1:
            raise ValueError("a tool needs exactly one of `use`, `python` and `agent`")
        if (self.tags or self.exclude) and self.use is None:
            raise ValueError("`tags` and `exclude` select operations, so they go with `use`")
        return self


def to_tool_entry(value: Any) -> Any:
    """The entry that a tool's short form stands for."""
    if isinstance(value, dict | ToolEntry):
        return value
    if isinstance(value, os.PathLike):
        return {"agent": value}
    if isinstance(value, str):
        return {"python" if ":" in value else "use": value}
    return {"python": value}


AnyTool = Annotated[ToolEntry, BeforeValidator(to_tool_entry)]


class InformationTool(Section):
    tool: AnyTool
    """A listed tool's name, or any tool entry."""
    label: str | None = None
    """The heading that the model sees. Default: the entry's name."""
    description: str | None = None
    """Tells the model what the value is."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The arguments. Templates."""
    available_on_loop: Annotated[list[PositiveInt], OneOrMany] | None = None
    """The loops, from 1, before which it runs. Default: every loop."""
