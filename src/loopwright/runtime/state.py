"""The part of a run's state that a client can neither read nor write."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from langchain_core.messages import AnyMessage

from loopwright.core.result import CallStatus, Halted, RunHalted
from loopwright.governance.approvals import Decision, PendingRequest
from loopwright.governance.budget import BudgetUsage, create_empty_usage
from loopwright.tools.artifacts import StoredValue
from loopwright.utils.attachments import Reference

STATE_VERSION = 2
EDITED = "edited"
"""In `approvals`, in place of a digest: the approver wrote the call's arguments."""


class StopReason(TypedDict):
    halted: Halted | None
    reason: str | None


class FinishedCall(StoredValue):
    """One of the model's calls, as `result.tool_results()` reports it."""

    id: str
    name: str
    arguments: str
    status: CallStatus
    children: NotRequired[str | None]
    artifact: NotRequired[str]
    """The token of the artifact that holds `text`, so that a checkpoint stores a long result once."""


class Summary(TypedDict):
    text: str
    turn_count: int
    """How many of the history's first turns it replaces."""
    digest: str
    """The hash of those turns, or empty if there are none."""


class InterruptedCall(TypedDict):
    """A call whose tool called `interrupt()`."""

    namespace: str
    answers: dict[str, Any]
    """By interrupt id."""


@dataclass(kw_only=True)
class PrivateState:
    """Only data that any checkpointer can store. Every field has a default, so a stored thread survives a new one.

    An instance in a graph's state is never mutated, and neither is an item of one of its containers.
    """

    version: int = STATE_VERSION

    # Set by `prepare`.
    run_id: str = ""
    user: str | None = None
    input: Any = None
    variables: dict[str, Any] = field(default_factory=dict)
    attachments: list[Reference] = field(default_factory=list)
    """Those of the input, which sub-agents get too."""
    dry_run: bool = False
    is_recorded: bool = True
    """The run has a record in storage. If that record is gone later, it was pruned."""
    instructions: str = ""
    model: str | None = None
    """The caller's override, if any."""
    max_iterations: int = 0
    budget: dict[str, Any] = field(default_factory=dict)
    """The limits that replace the agent's for this run."""
    warning_threshold: int | None = None
    warning_message: str | None = None
    has_output_schema: bool = False
    bindings: dict[str, Any] | None = None
    """By path, the real values of the references in the memory key and the restrictions."""
    masked_values: dict[str, str] = field(default_factory=dict)
    """What the model sees in place of those of `bindings` that an input guardrail rewrites."""
    memory_owner: str | None = None
    memory: dict[str, Any] | None = None
    history: list[list[AnyMessage]] | None = None
    """Earlier turns. None means that they are the thread's earlier messages."""
    history_run_ids: list[str] = field(default_factory=list)
    """With `memory_summary`: the id of the stored summary, if any, and those of the turns in `history`."""
    summary: Summary | None = None
    summary_attempted: bool = False

    # How `messages` differs from what the model reads. See conversation.py.
    earlier_message_ids: list[str] = field(default_factory=list)
    untrusted_message_ids: list[str] = field(default_factory=list)
    last_message_id: str | None = None
    hidden_messages: dict[str, list[AnyMessage]] = field(default_factory=dict)
    """By message id: the placeholder in `messages`, and the real message."""
    private_messages: dict[str, list[AnyMessage]] = field(default_factory=dict)
    """Messages that have no placeholder, by the id of the public message that they follow."""
    transient_message_ids: list[str] = field(default_factory=list)
    """Messages that only steer this run, and would mislead a later run that remembered them."""
    checked_inputs: dict[str, str | bool] = field(default_factory=dict)
    """By a user message's fingerprint: True if it passed the guardrails, False if blocked, or its rewritten text."""

    # Counters.
    started_iterations: int = 0
    iterations: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    unusable_replies: int = 0
    reminders: int = 0
    refusals: int = 0
    pauses: int = 0
    warning_sent: bool = False
    elapsed_seconds: float = 0.0
    budget_usage: BudgetUsage = field(default_factory=create_empty_usage)
    responding_model: str | None = None
    responding_provider: str | None = None
    context_trimmed: bool = False
    consecutive_failures: dict[str, int] = field(default_factory=dict)
    repeats: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By call and result: in how many iterations they occurred, and the latest of those."""

    # The latest reply's calls. The keys are call fingerprints, so an edited call inherits nothing.
    pending: list[PendingRequest] = field(default_factory=list)
    paused_calls: list[str] = field(default_factory=list)
    """The calls that were open when `pending` was computed."""
    expiry_times: dict[str, str] = field(default_factory=dict)
    """When each request expires, in ISO 8601. See expiry.py."""
    approvals: dict[str, str] = field(default_factory=dict)
    decided_results: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The results of calls that must not run: rejected, unparseable, or confirmed by a person."""
    interrupted_calls: dict[str, InterruptedCall] = field(default_factory=dict)
    subagent_decisions: dict[str, list[Decision]] = field(default_factory=dict)
    subagent_usage: dict[str, BudgetUsage] = field(default_factory=dict)
    """What each paused sub-agent has spent, which `budget_usage` already includes."""

    # What the run has done.
    finished_calls: list[FinishedCall] = field(default_factory=list)
    artifacts: dict[str, StoredValue] = field(default_factory=dict)
    succeeded_tools: list[str] = field(default_factory=list)
    used_claims: list[str] = field(default_factory=list)
    completed_writes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By digest, the results of the declared writes that succeeded, if no other write has been sent since."""
    superseded_writes: dict[str, int | None] = field(default_factory=dict)
    """By digest, the other successful writes: in which iteration a repeat was handed back to the model, if one was."""
    retry_claims: dict[str, str] = field(default_factory=dict)
    """By digest, the claim with which to resend a call whose outcome is unknown."""
    doubtful: list[str] = field(default_factory=list)
    read_untrusted: bool = False
    inherited_untrusted: bool = False
    middleware_data: dict[str, Any] = field(default_factory=dict)

    # How it ends.
    direct_result: StoredValue | None = None
    """The result of a `return_directly` tool, awaiting validation."""
    output: StoredValue | None = None
    answer_id: str | None = None
    """The id of the reply that became the output."""
    accepted_tail: str | None = None
    """The fingerprint of the last public message when the output was accepted."""
    handoff: dict[str, Any] | None = None
    """The `goto` and `update` of a tool's `Command(graph=Command.PARENT)`."""
    last_step_id: str | None = None
    """The last message before a halted run's closing request or summary. A continuation removes those after it."""
    stop_reason: StopReason | None = None
    is_finished: bool = False

    @property
    def untrusted(self) -> bool:
        return self.read_untrusted or self.inherited_untrusted

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied. Its containers are copies too, so it can be mutated."""
        fields = vars(self)
        return type(self)(**fields | {name: fields[name].copy() for name in _CONTAINER_FIELDS} | changes)

    def list_finished_calls(self) -> list[FinishedCall]:
        """Return `finished_calls`, each with its whole text."""
        return [
            call | {"text": self.artifacts[call["artifact"]]["text"]} if "artifact" in call else call
            for call in self.finished_calls
        ]

    def halt(self, halt: RunHalted) -> None:
        """Record why the run stops. The first reason is the one that is reported."""
        self.stop_reason = self.stop_reason or StopReason(halted=halt.halted, reason=halt.reason)


_CONTAINER_FIELDS = [name for name, value in vars(PrivateState()).items() if isinstance(value, list | dict)]


class RunState(TypedDict):
    """The channels that nodes, routes and middleware read."""

    messages: list[AnyMessage]
    private: PrivateState
