"""What a node works with: the agent's definition, this run's context, and a working copy of the state."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, Self, TypeVar

from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig

from loopwright.core.errors import ConfigError, RunError
from loopwright.core.events import ApprovalRequested, RunFinished
from loopwright.core.result import SUCCESSES, Halted, Result, RunHalted, ToolResult
from loopwright.definition import AgentDefinition
from loopwright.governance.budget import BudgetTracker, describe_missing_price
from loopwright.governance.redaction import RunRedactor
from loopwright.graph.langgraph_compat import get_call_callbacks
from loopwright.graph.secrets import RunSecrets
from loopwright.graph.state import StateUpdate
from loopwright.graph.streaming import StreamPublisher
from loopwright.middleware.base import HOOK_GRACE_SECONDS
from loopwright.runtime.attachments import AttachmentStore
from loopwright.runtime.cancellation import Cancellation
from loopwright.runtime.catalog import RunTools, ToolCatalog
from loopwright.runtime.context import RunContext, RunRequest, compute_hash
from loopwright.runtime.continuation import is_continuable
from loopwright.runtime.conversation import Conversation
from loopwright.runtime.expiry import list_public_requests
from loopwright.runtime.questions import is_question
from loopwright.runtime.recorder import RunRecorder
from loopwright.runtime.state import FinishedCall, PrivateState, RunState, StopReason
from loopwright.runtime.user_budget import UserLimit
from loopwright.settings.governance import Continuation
from loopwright.settings.provider import Price
from loopwright.settings.schema import AgentSettings
from loopwright.storage import RunRecord
from loopwright.telemetry.emitter import EventEmitter
from loopwright.tools.artifacts import parse_stored_value
from loopwright.utils.json_values import from_json, stringify_large_integers

UNNAMED = AgentSettings.model_fields["name"].default

T = TypeVar("T")
SubagentRunner = Callable[["AgentRuntime", Any], Awaitable[Result]]
"""Executes a sub-agent's run, given the decisions on its pending requests."""


class AgentRuntime:
    """Lasts for one invocation of the graph. Nothing in it is checkpointed."""

    def __init__(
        self,
        agent: AgentDefinition,
        run_id: str,
        request: RunRequest | None,
        run_subagent: SubagentRunner,
        parent: "AgentRuntime | None" = None,
    ) -> None:
        self.agent = agent
        self.request = request
        self.run_subagent = run_subagent
        self.context: RunContext = _create_context(agent, run_id, parent.context if parent else None)
        self.root_agent: AgentDefinition = parent.root_agent if parent else agent
        self.ancestor_agents: list[AgentDefinition] = [parent.agent, *parent.ancestor_agents] if parent else []
        self.secrets: RunSecrets = (
            parent.secrets.get_subagent_secrets(agent) if parent else RunSecrets(agent, self.context.redactor)
        )
        self.deps: Any = parent.deps if parent else None
        policies = [ancestor.policy for ancestor in self.context.iter_ancestors()]
        self.tools = RunTools(ToolCatalog(agent.registry, policies) if parent else agent.catalog)
        self.model = agent.model
        self.price: Price | None = None
        self.user_limits: Sequence[UserLimit] = parent.user_limits if parent else ()
        if agent.settings.user_budget and agent.storage:
            limit = UserLimit(agent.settings.user_budget, agent.storage, agent.settings.name, run_id)
            self.user_limits = [*self.user_limits, limit]
        self.publisher = StreamPublisher()
        self.config: RunnableConfig = {}
        """The current node's config."""
        self.is_metered: bool = parent.is_metered if parent else agent.is_metered or bool(request and request.budget)
        self.continuation: Continuation | None = None
        """Set if this invocation continues a finished run."""
        self.has_parent_graph = False
        self.is_active = False
        self.decision_error: str | None = None
        """Why `approval` refused the latest decisions."""
        self.public_messages: list[AnyMessage] = []
        """The `messages` channel after the latest node."""
        self.authorized_calls: list[Any] = []
        """The calls as `model` checked them, so that `tool` need not run the guardrails again."""
        self.result: Result | None = None
        """Set once the run has paused or finished."""

    @property
    def callbacks(self) -> Any:
        return get_call_callbacks(self.config)

    def set_dependencies(self, secrets: Any, deps: Any) -> None:
        self.secrets.set_values(secrets)
        self.deps = deps

    async def preload_secrets(self) -> None:
        """Call this before `create_record`, so that a secret which the input quotes is redacted there."""
        if (request := self.request) and (request.input is not None or request.variables or request.history):
            await self.secrets.load(request.user, request.variables)

    @cached_property
    def attachments(self) -> AttachmentStore:
        return AttachmentStore(self.context.recorder)

    def build_request_record(self) -> dict[str, Any]:
        assert self.request
        record = self.request.to_record(self.context.redactor)
        references = [*self.request.references, *(map(self.attachments.create_reference, self.request.attachments))]
        return record | {"references": references} if references else record

    async def activate(self, private: PrivateState) -> None:
        """Derive what is not checkpointed from `private` and from today's settings, and start the clock."""
        context = self.context
        if not (private.user or "").strip() and any(agent.settings.user_budget for agent in self.agent.iter_agents()):
            raise ConfigError("user_budget needs the run's user: pass user= or --user, or give the server `auth`.")
        private.has_output_schema = self.agent.output_schema is not None
        self.tools.render_restrictions(private)
        if private.budget:
            self._apply_budget(private.budget)
        if not (private.stop_reason or context.cancellation.is_cancelled):
            await self.secrets.require(private.user, private.variables)
        if private.model:
            self.model = self.agent.model.with_name(private.model)
        with suppress(RunHalted):  # A cancellation interrupts a model's download. The next check halts the run.
            await context.cancellation.run_with_deadline(self._prepare_models)
        context.budget.restore(private.budget_usage)
        context.cancellation.start_clock(private.elapsed_seconds)
        self.is_active = True

    def _apply_budget(self, limits: dict[str, Any]) -> None:
        tracker = self.context.budget
        budget = tracker.budget = tracker.budget.model_copy(update=limits)
        tracker.limits_cost |= bool(budget.max_cost_usd)
        tracker.limits_models |= tracker.limits_cost or bool(budget.max_tokens)
        self.context.cancellation.set_max_seconds(budget.max_seconds)

    async def _prepare_models(self) -> None:
        # Sub-agents' too, so that a missing key is found before any model is paid, and a download is not timed.
        for agent in self.agent.iter_agents():
            await (self.model if agent is self.agent else agent.model).ensure_ready()
        self.price = self.context.budget.get_configured_price(self.model.name)
        if self.context.budget.limits_cost or any(limit.budget.max_cost_usd for limit in self.user_limits):
            self.price = await asyncio.to_thread(self.model.get_price) or self.price
            if self.price is None:
                raise ConfigError(describe_missing_price(self.model.name))

    async def run_hooks(self, work: Callable[[], Awaitable[T]]) -> T:
        """The built-in middleware observes the deadline itself. A user's may not."""
        if not self.agent.settings.middleware:
            return await work()
        return await self.context.cancellation.run_with_deadline(work, grace_seconds=HOOK_GRACE_SECONDS)

    def create_record(self, host: dict[str, Any] | None = None) -> RunRecord:
        context, request = self.context, self.request
        *_, root = context.iter_ancestors()
        # Input that the guardrails have yet to check is recorded later, by `prepare`.
        content = self.build_request_record() if request and not self.agent.settings.guardrails.input else {}
        return RunRecord(
            id=context.run_id,
            agent=self.agent.settings.name,
            root_id=root.run_id,
            parent_id=context.parent.run_id if context.parent else None,
            source=str(self.agent.file) if self.agent.file else None,
            host=host,
            request=content | {"fingerprint": self.fingerprint},
        )

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Hashes of what must be the same when a run id is repeated."""
        agent, request = self.agent, self.request
        assert request
        input = request.caller_input if request.source == "upstream" else request.input  # An output may vary by retry.
        parts = {"user": request.user, "input": input, "variables": request.variables}
        parts |= {"messages": request.history} if request.history else {}
        if agent.settings.name == UNNAMED:  # Unnamed agents can be told apart only by their settings.
            parts |= {"instructions": agent.settings.instructions, "tools": sorted(agent.registry.tools)}
            parts["output_schema"] = agent.output_schema and agent.output_schema.schema
        digests = " ".join(attachment.digest for attachment in request.attachments)
        return {name: compute_hash(value) for name, value in parts.items()} | {"attachments": digests}

    def check_repeated_request(self, record: RunRecord) -> None:
        """Refuse to give a run's result, or its recorded writes, to a different request."""
        request, stored = self.request, record.request.get("fingerprint")
        assert request
        if record.request.get("dry_run", request.dry_run) != request.dry_run:
            raise RunError(f"Run {record.id} was {'not ' * request.dry_run}a dry run. Give this one its own run_id.")
        if stored:
            differences = [name for name, value in self.fingerprint.items() if stored.get(name, value) != value]
            if ("messages" in stored) != bool(request.history) and (request.history or request.input is not None):
                differences.append("messages")
        else:  # Format 1 has no fingerprint, and holds the input as the guardrails left it.
            current = request.to_record(self.context.redactor)
            names = ["user", "variables", *([] if self.agent.settings.guardrails.input else ["input"])]
            differences = [name for name in names if record.request.get(name, current[name]) != current[name]]
        # A bare repeat only asks for the run.
        if request.input is None and not (request.variables or request.attachments):
            differences = [name for name in differences if name not in ("input", "variables", "attachments")]
        if differences:
            raise RunError(
                f"run_id={record.id!r} belongs to a run with different {' and '.join(differences)}. "
                "Give each request its own run_id, or call resume() to continue that run."
            )
        self.fingerprint = stored or self.fingerprint

    def build_result(self, private: PrivateState) -> Result:
        stop_reason = private.stop_reason or _describe_pause(private)
        unresolved = (digest.partition(":")[0] for digest in private.retry_claims)
        return Result(
            output=parse_stored_value(private.output) if private.output else None,
            halted=stop_reason["halted"],
            reason=stop_reason["reason"] and self.context.redactor.redact_text(stop_reason["reason"]),
            iterations=private.iterations,
            ai_calls=private.model_calls,
            tool_calls=private.tool_calls,
            model=private.responding_model or self.model.name,
            provider=private.responding_provider or self.model.provider,
            duration_ms=round(private.elapsed_seconds * 1000),
            run_id=private.run_id,
            usage=self.context.budget.usage,
            memory=private.memory,
            pending=None if private.stop_reason else list_public_requests(private) or None,
            untrusted=private.untrusted if private.memory else private.read_untrusted,
            doubtful=tuple(dict.fromkeys([*private.doubtful, *unresolved])),
            context_trimmed=private.context_trimmed,
            calls=tuple(map(_build_tool_result, private.list_finished_calls())),
        )

    def publish_result(self, private: PrivateState) -> Result:
        """Announce that the run has paused or finished. The invocation stores the result when it closes."""
        context = self.context
        result = self.result = self.build_result(private)
        if result.pending and not context.parent:
            context.events.emit(ApprovalRequested(pending=result.pending))
        context.events.emit(RunFinished(result=result))
        context.recorder.keeps_checkpoint = not context.parent and is_continuable(private)
        if context.recorder.saver and not (result.pending or context.recorder.keeps_checkpoint):
            context.recorder.saver.discard()
        return result

    async def close(self) -> None:
        await self.context.recorder.close(self.result, has_subagents=bool(self.agent.registry.subagents))


class StateDraft:
    """A node's working copy of the state. As a context manager, it turns RunHalted into the run's stop reason."""

    def __init__(self, state: RunState, runtime: AgentRuntime) -> None:
        private = state["private"]
        self.private = private.replace(
            middleware_data=deepcopy(private.middleware_data) if private.middleware_data else {}
        )
        self.conversation = Conversation(state["messages"], self.private, runtime.context.events.filter)
        self._runtime = runtime
        runtime.context.working_state = self.private

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, RunHalted):
            self.private.halt(error)
        return isinstance(error, RunHalted)

    def to_update(self, *, with_result: bool = False) -> StateUpdate:
        """A paused run also publishes the result keys, so that a client sees `halted` and `pending`."""
        private, context = self.private, self._runtime.context
        private.elapsed_seconds = context.cancellation.elapsed_seconds
        private.budget_usage = context.budget.spent.copy()
        update: StateUpdate = {"private": private}
        if with_result or (private.pending and not private.stop_reason):
            update |= stringify_large_integers((self._runtime.result or self._runtime.build_result(private)).to_dict())
        if self.conversation.updates:
            update["messages"] = self.conversation.updates
        messages = self._runtime.public_messages = self.conversation.public_messages
        private.last_message_id = messages[-1].id if messages else None
        return update


def _create_context(agent: AgentDefinition, run_id: str, parent: RunContext | None) -> RunContext:
    settings = agent.settings
    cancellation = Cancellation(settings.budget.max_seconds, parent.cancellation if parent else None)
    budget = BudgetTracker(settings.budget, parent.budget if parent else None)
    events = EventEmitter(run_id, settings.name, agent.event_filter, parent.events if parent else None)
    redactor = parent.redactor if parent else RunRedactor(member.secrets for member in agent.iter_agents())
    recorder = RunRecorder(run_id, agent.storage, cancellation, events, redactor, parent.recorder if parent else None)
    return RunContext(run_id, cancellation, budget, events, recorder, redactor, agent.policy, agent.guardrails, parent)


def _describe_pause(private: PrivateState) -> StopReason:
    if not private.pending:
        return StopReason(halted=None, reason=None)
    names = ", ".join(request["name"] for request in private.pending)
    only_questions = all(map(is_question, private.pending))
    halted: Halted = "awaiting_input" if only_questions else "awaiting_approval"
    return StopReason(
        halted=halted, reason=f"Waiting for {'an answer to' if only_questions else 'a decision on'} {names}."
    )


def _build_tool_result(call: FinishedCall) -> ToolResult:
    succeeded, children = call["status"] in SUCCESSES, call.get("children")
    return ToolResult(
        name=call["name"],
        arguments=from_json(call["arguments"]),
        status=call["status"],
        result=parse_stored_value(call) if succeeded else None,
        error=None if succeeded else call["text"],
        call_id=call["id"],
        children=tuple(map(ToolResult.from_dict, from_json(children))) if children else (),
    )
