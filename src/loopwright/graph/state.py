"""The graph's input, output, state and context schemas."""

from typing import Annotated, Any

from langchain_core.messages import AnyMessage
from langgraph.channels import EphemeralValue
from langgraph.graph import add_messages
from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic can publish no other kind.

from loopwright.core.result import Halted
from loopwright.graph.langgraph_compat import PrivateChannel
from loopwright.runtime.state import PrivateState
from loopwright.settings.governance import Continuation, RunBudget

StateUpdate = dict[str, Any]


class InputState(TypedDict, total=False):
    # Ephemeral, so that a later run on the thread never inherits them.
    input: Annotated[Any, EphemeralValue]
    variables: Annotated[dict[str, Any], EphemeralValue]
    messages: Annotated[list[AnyMessage], add_messages]
    output: SkipJsonSchema[Any]
    halted: SkipJsonSchema[Any]
    """These two are an upstream node's."""


class OutputState(TypedDict, total=False):
    output: Any
    result: Any
    iterations: int
    aiCalls: int
    toolCalls: int
    halted: Halted | None
    model: str
    provider: str
    durationMs: int
    memory: dict[str, Any]
    runId: str
    usage: dict[str, Any]
    doubtful: Annotated[list[str], EphemeralValue]
    contextTrimmed: Annotated[bool, EphemeralValue]
    pending: Annotated[list[dict[str, Any]], EphemeralValue]
    messages: Annotated[list[AnyMessage], add_messages]
    """What the model reads. An edit takes effect."""


class LoopState(TypedDict, total=False):
    """What every node after `prepare` reads."""

    messages: Annotated[list[AnyMessage], add_messages]
    private: Annotated[PrivateState, PrivateChannel]
    """Counters, spend, approvals and hidden content. One channel, since each adds to the cost of every step."""


class AgentState(InputState, OutputState, LoopState, total=False):
    refusal: Annotated[str, EphemeralValue]
    """Why `validator` has just refused an answer."""


class Context(BaseModel):
    """What a caller may change for one run. Leave a field empty to keep the agent's setting."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = Field(default=None, description="A model id at the agent's provider.")
    instructions: str | None = Field(
        default=None, description="The goal and system prompt.", json_schema_extra={"langgraph_type": "prompt"}
    )
    max_iterations: int | None = Field(default=None, ge=1, description="Can lower the agent's cap, never raise it.")
    warning_threshold_iteration: int | None = Field(
        default=None, ge=0, description="Warn after more iterations than this."
    )
    warning_threshold_message: str | None = Field(default=None, description="The warning.")
    budget: RunBudget | None = Field(default=None, description="Can lower the agent's budget, never raise it.")
    resume: Continuation | None = Field(default=None, description="Continue the thread's halted run. Give no input.")
    secrets: SkipJsonSchema[Any] = Field(default=None, exclude=True, repr=False)
    deps: SkipJsonSchema[Any] = Field(default=None, exclude=True, repr=False)

    @field_validator("budget", "resume")
    @classmethod
    def _drop_empty_section(cls, section: BaseModel | None) -> BaseModel | None:
        """A form submits the sections that were left blank."""
        return None if section is None or section.model_dump(exclude_none=True) in ({}, {"budget": {}}) else section
