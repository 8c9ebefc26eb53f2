"""The agent file. Every key is also a keyword of `Agent(...)`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)
from pydantic.json_schema import WithJsonSchema

from loopwright.settings.base import AnyCase, OneOrMany, create_key_error
from loopwright.settings.governance import Budget, GuardrailSettings, PolicySettings, UserBudget
from loopwright.settings.http import HTTPSettings
from loopwright.settings.mcp import MCPSettings
from loopwright.settings.openapi import OpenAPISettings
from loopwright.settings.provider import ProviderSettings
from loopwright.settings.templates import validate_key_template
from loopwright.settings.tools import AnyTool, InformationTool

DEFAULT_STORAGE = "sqlite:///.loopwright/state.db"
DEFAULT_REMINDER = "You must call the final_output tool to complete the response."


def parse_none(value: Any) -> Any:
    """YAML and the environment give `none` as text."""
    return None if str(value).lower() == "none" else value


def _get_connection_kind(value: Any) -> str:
    if hasattr(value, "get_tool") or (isinstance(value, str) and re.fullmatch(r"[\w./-]+:[^\W\d][\w.]*", value)):
        return "ToolSource"
    if isinstance(value, HTTPSettings) or (isinstance(value, dict) and "http" in value):
        return "HTTP"
    return "MCP" if isinstance(value, MCPSettings) or (isinstance(value, dict) and "mcp" in value) else "OpenAPI"


ConnectionSettings = Annotated[
    Annotated[OpenAPISettings, Tag("OpenAPI")]
    | Annotated[HTTPSettings, Tag("HTTP")]
    | Annotated[MCPSettings, Tag("MCP")]
    | Annotated[Any, WithJsonSchema({"type": "string", "pattern": ":"}), Tag("ToolSource")],
    Discriminator(_get_connection_kind),
]
BlankIsNone = BeforeValidator(lambda value: None if isinstance(value, str) and not value.strip() else value)
ContextField = Literal[
    "model",
    "instructions",
    "max_iterations",
    "warning_threshold_iteration",
    "warning_threshold_message",
    "budget",
    "resume",
]
NoneAsText = BeforeValidator(parse_none)


class AgentSettings(ProviderSettings):
    instructions: str = Field(min_length=1)
    """The goal and system prompt. A template."""
    name: str = Field("agent", min_length=1)
    """Identifies the agent's memory and runs, and names it as a tool. Default: the file's stem. Memory needs it set."""
    title: str | None = None
    """A label for people."""
    description: str | None = None
    """What an orchestrating agent reads about this one."""
    input_field: Annotated[Any, BlankIsNone] = None
    """A template for the data to work on. Default: the run's input."""

    connections: dict[str, ConnectionSettings] = Field(default_factory=dict)
    """By name: an API, an MCP server, or a `ToolSource` (`module:object`, or in Python the instance)."""
    secrets_provider: Any = None
    """`module:function`, or in Python the function: from `(user, variables)` to the values for `{{secrets.NAME}}`."""
    tools: Annotated[list[AnyTool], OneOrMany] = Field(default_factory=list)
    """What the model may call."""
    default_information_tools: dict[str, InformationTool] = Field(default_factory=dict)
    """Tools that the host runs before the model's turn, by name."""
    ask_user: bool = False
    """Offer the tool `ask_user(question)`, which pauses the run until a person answers."""
    tool_search: Annotated[Literal["auto"] | bool, AnyCase] = "auto"
    """Offer a search tool in place of the list. `auto`: above 128 tools or a quarter of the context."""
    use_parallel_tool_calling: bool = True
    """The calls of one reply run together, except declared writes, which run in order."""
    writes_wait_for_reads: bool = True
    """A declared write in the same reply as declared reads is deferred: returned to the model unexecuted."""
    max_observation_chars: PositiveInt = 16_000
    """A longer result becomes an artifact: the model sees its start and its token."""

    max_iterations: PositiveInt = 15
    """How many replies may ask for tools."""
    iteration_ceiling: PositiveInt = 25
    """The most that `max_iterations` may be."""
    warning_threshold_iteration: NonNegativeInt | None = None
    """Once more iterations than this have finished, the model is warned, once."""
    warning_threshold_message: Annotated[str | None, BlankIsNone] = None
    """The warning. Default: how many rounds are left, and a plan to finish."""

    memory_key: Annotated[str | None, BlankIsNone, AfterValidator(validate_key_template)] = None
    """A template. Runs with the same key remember each other; blank means stateless."""
    memory_window: PositiveInt = 20
    """How many turns are remembered."""
    memory_summary: bool = False
    """Fold the turns that leave the window into a summary, at the cost of one more model call for each run."""
    storage: Annotated[str | None, NoneAsText] = DEFAULT_STORAGE
    """`sqlite:///path` or `postgresql://...`; null keeps nothing. `LOOPWRIGHT_STORAGE` replaces the default."""
    show_steps_to_user: bool = True
    """Whether viewers see tool steps at all."""
    hide_step_details: bool = False
    """Whether viewers see only the names of tool steps."""

    output_schema: Any = None
    """A JSON Schema or a pydantic class. Adds the `final_output` tool."""
    final_output_prompt_tries: NonNegativeInt = 3
    """Reminders to call `final_output` before the run fails."""
    custom_final_output_message: str = Field(DEFAULT_REMINDER, min_length=1)
    """The reminder."""
    disable_final_output_message: bool = False
    """Fail at once instead of reminding."""
    validator: AnyTool | None = None
    """A tool that gets the output and returns `{success, message}`."""
    enable_validator_tool: bool | None = None
    """Default: on when a validator is named."""
    validate_output_tries: PositiveInt = 3
    """This many refused outputs fail the run."""

    budget: Budget = Field(default_factory=Budget)
    """Ceilings on time, tokens, cost and calls, shared with sub-agents."""
    user_budget: UserBudget | None = None
    """Ceilings for each user, over all of this agent's runs and processes. Every run then needs a `user`."""
    capabilities: Annotated[list[str], OneOrMany] | None = None
    """Names or globs of the capabilities granted. Omitted: all."""
    policy: PolicySettings = Field(default_factory=PolicySettings)
    """Which calls run, need approval, or are denied."""
    approval_notifier: AnyTool | None = None
    """A tool that the runtime calls once at each pause, with its `run_id`, `agent`, `user`, `pending` and `message`."""
    guardrails: GuardrailSettings = Field(default_factory=GuardrailSettings)
    """Checks that pass, rewrite or stop."""
    context_overrides: Annotated[list[ContextField], OneOrMany] | None = None
    """The fields of the graph's context that a caller may set. Default: all, but none for an authenticated user."""
    middleware: Annotated[list[Any], OneOrMany] = Field(default_factory=list)
    """Hooks around the run, its model calls and its tool calls: `module:object`, or in Python the `Middleware`."""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.max_iterations > self.iteration_ceiling:
            raise create_key_error(
                "max_iterations",
                f"max_iterations is {self.max_iterations}, above iteration_ceiling ({self.iteration_ceiling}). "
                "Lower it, or raise iteration_ceiling on purpose.",
            )
        if self.memory_key and "name" not in self.model_fields_set:
            raise create_key_error(
                "memory_key", "memory_key needs a `name`, so that two agents never share one memory."
            )
        if self.user_budget and not (self.storage and "name" in self.model_fields_set):
            raise create_key_error("user_budget", "user_budget needs `storage` and a `name`, by which spend is kept.")
        if self.enable_validator_tool and self.validator is None:
            raise create_key_error("enable_validator_tool", "enable_validator_tool is on, but no `validator` is named.")
        return self
