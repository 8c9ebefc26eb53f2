"""What a run starts from, and the parts of it that cannot be checkpointed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, Self

from langchain_core.messages import convert_to_messages, messages_to_dict

from loopwright.core.errors import ConfigError
from loopwright.core.result import RunHalted
from loopwright.governance.budget import BudgetTracker
from loopwright.governance.guardrails import Guardrails, Stage
from loopwright.governance.policy import Policy
from loopwright.governance.redaction import RunRedactor
from loopwright.runtime.cancellation import Cancellation
from loopwright.runtime.recorder import RunRecorder
from loopwright.runtime.state import PrivateState
from loopwright.runtime.variables import validate_variables
from loopwright.telemetry.emitter import EventEmitter
from loopwright.utils.attachments import Attachment, Reference, list_media_blocks
from loopwright.utils.documents import MAX_NESTING, MB
from loopwright.utils.json_schema import is_too_deep
from loopwright.utils.json_values import from_json, map_json, to_json

MAX_INPUT_BYTES = 5 * MB

_UNREPRESENTABLE = re.compile(r'"(NaN|NaT|-?Infinity|<NA>|<[^" ]* [^"]*>|\*{10}|b\'\*{10}\')"')


@dataclass(frozen=True, slots=True)
class RunRequest:
    input: Any
    variables: dict[str, Any]
    user: str | None = None
    dry_run: bool = False
    untrusted: bool = False
    """The input comes from a run that read untrusted content."""
    source: Literal["input", "messages", "upstream"] = "input"
    """Whether `input` was given as such, is the thread's last message, or is an upstream node's output."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the graph's context replaces."""
    caller_input: Any = None
    """The state's `input`, when the run works on an upstream output."""
    upstream_halt: RunHalted | None = None
    """Why the upstream agent left no output."""
    unrepresentable: Sequence[str] = ()
    """The strings that stand for values with no JSON form, such as NaN, a SecretStr or a default repr."""
    bindings: dict[str, Any] | None = None
    """From the record of an earlier attempt, whose `input` the guardrails have rewritten."""
    budget: Mapping[str, Any] = field(default_factory=dict)
    """The limits that the caller set below the agent's."""
    history: Sequence[dict[str, Any]] = ()
    """The messages before `input` that `Agent.run` was given, in the form of `messages_to_dict`."""
    attachments: Sequence[Attachment] = ()
    references: Sequence[Reference] = ()
    """Attachments that are already stored: the parent run's, or those of an earlier attempt."""

    @classmethod
    def create(cls, input: Any, variables: Mapping[str, Any] | None, **fields: Any) -> Self:
        """Copy `input` and `variables` as JSON, so that the run is the same after a restart as before it."""
        if not isinstance(variables, Mapping | None):
            raise ConfigError(f"variables must map names to values, not be a {type(variables).__name__}.")
        if is_too_deep(input) or is_too_deep(variables):
            raise ConfigError(f"The input or the variables are nested deeper than the limit of {MAX_NESTING}.")
        validate_variables(variables or {})
        text = to_json([input, variables or {}])
        if (size := len(text.encode())) > MAX_INPUT_BYTES:
            raise ConfigError(f"The input and variables are {size / MB:.1f} MB, and the limit is 5 MB. Send less.")
        if suspects := set(_UNREPRESENTABLE.findall(text)):
            map_json([input, variables], lambda leaf: suspects.discard(leaf) if isinstance(leaf, str) else None)
            fields["unrepresentable"] = [*fields.get("unrepresentable", ()), *suspects]
        return cls(*from_json(text), **fields)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(**{key: value for key, value in record.items() if key != "fingerprint"})

    def to_record(self, redactor: RunRedactor) -> dict[str, Any]:
        input, variables = from_json(redactor.dump_json([self.input, self.variables]))
        flags: dict[str, Any] = {"user": self.user, "dry_run": self.dry_run, "untrusted": self.untrusted}
        flags |= {"budget": self.budget} if self.budget else {}
        flags |= {"history": from_json(redactor.dump_json(self.history))} if self.history else {}
        return {"input": input, "variables": variables, "unrepresentable": self.unrepresentable, **flags}


@dataclass(eq=False)
class RunContext:
    run_id: str
    cancellation: Cancellation
    budget: BudgetTracker
    events: EventEmitter
    recorder: RunRecorder
    redactor: RunRedactor
    policy: Policy
    guardrails: Guardrails
    parent: "RunContext | None"
    working_state: PrivateState | None = None
    """The current node's copy of the state, which a sub-agent reads and can halt."""

    def iter_ancestors(self) -> Iterator["RunContext"]:
        """Yield this run, its parent, and so on to the top run."""
        yield self
        if self.parent:
            yield from self.parent.iter_ancestors()

    def halt_up_to(self, owner: "RunContext", halt: RunHalted) -> None:
        """A rule that stops a run stops its owner's, whichever sub-agent broke it."""
        for context in self.iter_ancestors():
            if context.working_state:
                context.working_state.halt(halt)
            if context is owner:
                return

    async def apply_guardrails(self, stage: Stage, value: Any) -> Any:
        """Apply this agent's guardrails to a call's arguments or result, and then its ancestors'."""
        for owner in self.iter_ancestors():
            try:
                value = await owner.guardrails.apply(stage, value)
            except RunHalted as halt:
                self.halt_up_to(owner, halt)
                raise
        return value


def split_chat_messages(messages: Any, input: Any) -> tuple[list[dict[str, Any]], Any, list[dict[str, Any]]]:
    """Return the history, the input and its media blocks. A final user message is the input unless there is one."""
    try:
        parsed = convert_to_messages(messages if isinstance(messages, list | tuple) else [messages])
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise ConfigError(f"messages must be a list of chat messages: {str(error).splitlines()[0]}") from None
    if unknown := {message.type for message in parsed} - {"human", "ai", "tool", "system"}:
        raise ConfigError(f"messages cannot hold a message of type {min(unknown)!r}.")
    blocks = []
    if input is None and parsed and parsed[-1].type == "human":
        blocks = list_media_blocks(parsed[-1])
        input = str(parsed.pop().text)
    history = messages_to_dict([m.model_copy(update={"id": f"history-{index}"}) for index, m in enumerate(parsed)])
    if len((text := to_json(history)).encode()) > MAX_INPUT_BYTES:
        raise ConfigError("messages is larger than the limit of 5 MB. Send fewer turns.")
    return from_json(text), input, blocks


def compute_hash(value: Any) -> str:
    return sha256(to_json(_canonicalize(value)).encode()).hexdigest()[:32]


def _canonicalize(value: Any) -> Any:
    """Stored claims depend on this exact form: sorted keys, and 2.0 as 2."""
    if isinstance(value, dict):
        return {key: _canonicalize(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonicalize(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
