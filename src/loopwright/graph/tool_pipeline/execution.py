"""Claims an authorized call in the ledger, executes it, and records what it means for later calls."""

import time
from copy import deepcopy
from functools import partial

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command
from uuid_utils import NAMESPACE_URL, uuid5

from loopwright.core.errors import StorageError, ToolError
from loopwright.core.events import ToolStarted
from loopwright.core.result import UNKNOWN_OUTCOME_PROMPT, RunHalted
from loopwright.core.tool import ToolContext
from loopwright.graph.langgraph_compat import isolate_tool_call
from loopwright.graph.runtime import AgentRuntime
from loopwright.graph.tool_pipeline.authorization import Authorizer
from loopwright.graph.tool_pipeline.call import (
    BUILT_IN_TOOLS,
    RETRY_SUFFIX,
    SEARCH_TOOL,
    CallPaused,
    ToolCall,
    get_claim_digest,
)
from loopwright.graph.tool_pipeline.subagents import call_subagent
from loopwright.middleware.base import MiddlewareContext, ToolCallRequest, ToolCallResult, compose_hooks
from loopwright.middleware.recovery_hints import NOT_FOUND
from loopwright.runtime.questions import UserQuestion
from loopwright.runtime.state import PrivateState
from loopwright.storage import Claim
from loopwright.telemetry.callbacks import trace_tool_call
from loopwright.tools.artifacts import read_artifact, to_stored_value
from loopwright.tools.bound import BoundTool, call_with_retries
from loopwright.utils.json_values import from_json, to_text

MAX_RESULT_CHARS = 20_000_000
MAX_ERROR_CHARS = 4000

DRY_RUN = "Dry run: this call was recorded and not made. Go on as if it had succeeded."
UNKNOWN = "The outcome is unknown: it may or may not have taken effect."
INTERRUPTED = f"An earlier attempt at this call was interrupted. {UNKNOWN} Do not repeat it."
REFUSALS = (
    LookupError,
    ValueError,
    PermissionError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)
"""What a working Python tool raises for arguments that it cannot serve."""


class Executor:
    def __init__(self, runtime: AgentRuntime, authorizer: Authorizer, middleware_context: MiddlewareContext) -> None:
        self._runtime = runtime
        self._context = runtime.context
        self._authorizer = authorizer
        self._middleware_context = middleware_context
        self._private = middleware_context.private

    async def execute_call(self, call: ToolCall) -> None:
        """Afterwards `call` has a result, unless it waits for a person or the run has halted."""
        tool, private, context = call.tool, self._private, self._context
        assert tool
        self._authorizer.check_duplicate(call)
        # Checked again, since an earlier call may have changed the decision. That never holds for a model's read.
        is_authorized = tool.reads and call.caller == "model"
        if call.result or not (is_authorized or self._authorizer.check_approval(call)):
            return
        is_resumed = call.fingerprint in private.subagent_usage or call.fingerprint in private.interrupted_calls
        try:
            context.cancellation.raise_if_stopped()
            if call.caller == "model" and not is_resumed:
                context.budget.count_tool_call()
        except RunHalted as halt:
            private.halt(halt)
            return
        arguments, message = call.visible_arguments, tool.settings.progress_message
        context.events.emit(
            ToolStarted(call_id=call.id, name=call.name, arguments=arguments, message=message, caller=call.caller)
        )
        started_at = time.perf_counter()
        async with trace_tool_call(self._runtime.callbacks, call.name, arguments) as trace:
            call.result = await self._execute_once(call, tool)
            trace.output = call.result.text if call.result else None
        call.duration_ms = round((time.perf_counter() - started_at) * 1000)
        if call.result:
            self._record_effects(call, tool, call.result)

    async def reconcile_claim(self, call: ToolCall, claim: Claim) -> None:
        """Find the outcome of a call that began before the run stopped. Nothing is sent."""
        tool = call.tool
        assert tool
        if tool.subagent:  # The run has ended, so the sub-agent is cancelled, and reports what it did.
            call.result = await self._invoke_tool(call, tool)
        elif claim.outcome:
            call.result = _load_result(claim.outcome)
        call.result = call.result or ToolCallResult(INTERRUPTED, "unknown")
        self._record_effects(call, tool, call.result)

    async def _execute_once(self, call: ToolCall, tool: BoundTool) -> ToolCallResult | None:
        private, recorder = self._private, self._context.recorder
        if private.dry_run and not tool.reads and not tool.subagent:
            return ToolCallResult(DRY_RUN, "dry_run")
        if tool.reads or private.dry_run:
            return await self._invoke_tool(call, tool)
        try:
            existing = await recorder.claim_write(call.claim, tool.name)
        except RunHalted as halt:
            private.halt(halt)
            return None
        if existing and not tool.subagent:  # A sub-agent's own record and ledger say how far it got.
            if existing.outcome:
                return _load_result(existing.outcome)
            if not tool.settings.idempotent:
                if not self._authorizer.can_pause(call):
                    return ToolCallResult(INTERRUPTED, "unknown")
                self._authorizer.request_decision(call, "unknown_outcome", UNKNOWN_OUTCOME_PROMPT, call.claim)
                return None

        result = await self._invoke_tool(call, tool)
        is_repeat = bool(existing) or call.claim in private.used_claims
        if result is None:
            if tool.subagent or is_repeat:  # If this run ends first, the claim must be reconciled.
                recorder.claims[call.claim] = Claim(call.claim, tool.name, None)
            else:  # As in any LangGraph graph, a tool that calls `interrupt()` runs again from its start.
                await recorder.release_claim(call.claim)
            return None
        if result.status == "failed" and is_repeat and not tool.subagent:  # It says nothing about the first attempt.
            result = _create_failure(tool, result.text, may_have_run=True)
        if result.status != "unknown":  # An unfinished claim means an unknown outcome.
            await recorder.complete_claim(call.claim, vars(result))
        return result

    async def _invoke_tool(self, call: ToolCall, tool: BoundTool) -> ToolCallResult | None:
        try:
            if tool in BUILT_IN_TOOLS:
                return ToolCallResult(self._call_built_in(call))
            result = await self._call_interruptibly(call, tool)
        except CallPaused:
            return None
        except RunHalted as halt:
            self._private.halt(halt)
            if tool.reads:
                return ToolCallResult(f"Cut short. {halt.reason}", "failed")
            return ToolCallResult(f"{halt.reason} {UNKNOWN}", "unknown")
        except ToolError as error:
            call.is_outage = _is_outage(error)
            result = _create_failure(tool, str(error), may_have_run=error.may_have_run)
        except (GraphBubbleUp, StorageError):
            raise
        except Exception as error:  # A bug in middleware, in a library or in this package must not end the run.
            call.is_outage = True
            result = _create_failure(tool, f"{type(error).__name__}: {error}", may_have_run=True)
        return await self._sanitize_result(tool, result)

    def _call_built_in(self, call: ToolCall) -> str:
        agent = self._runtime.agent
        if call.tool is SEARCH_TOOL:
            return agent.tool_search.search_tools(call.arguments["query"], self._middleware_context)
        return read_artifact(call.arguments, self._private.artifacts, agent.settings.max_observation_chars)

    async def _call_interruptibly(self, call: ToolCall, tool: BoundTool) -> ToolCallResult:
        """Turn each `interrupt()` by the tool or by middleware into a question."""
        resumed = self._private.interrupted_calls.get(call.fingerprint)
        with isolate_tool_call(self._runtime.config, call.fingerprint or call.id, resumed) as namespace:
            try:
                return await self._call_through_middleware(call, tool)
            except GraphInterrupt as raised:
                if not self._authorizer.can_pause(call):
                    raise ToolError("It needs an answer from a person, and this run cannot wait for one.") from None
                self._private.interrupted_calls[call.fingerprint] = resumed or {"namespace": namespace, "answers": {}}
                for question in raised.args[0]:
                    text = str(to_text(question.value))
                    fields = {} if isinstance(question.value, UserQuestion) else {"value": question.value}
                    self._authorizer.request_decision(call, "question", text, question.id, **fields)
                raise CallPaused from None

    async def _call_through_middleware(self, call: ToolCall, tool: BoundTool) -> ToolCallResult:
        if not (hooks := self._runtime.agent.hooks["wrap_tool_call"]):
            return await self.call_tool(call, tool)
        results: list[ToolCallResult] = []
        may_have_run = False

        async def handler(request: ToolCallRequest) -> ToolCallResult:
            nonlocal may_have_run
            if (request.name, request.arguments) != (call.name, call.arguments):
                raise ToolError("Not run: middleware changed the call after it was authorized.")
            if may_have_run and not (tool.reads or tool.settings.idempotent):
                raise ToolError("Middleware tried to send this write a second time.")
            may_have_run = True
            try:
                results.append(await self.call_tool(call, tool))
            except (ToolError, GraphInterrupt) as error:
                may_have_run = getattr(error, "may_have_run", False) or bool(results)
                raise
            return results[-1]

        request = ToolCallRequest(call.id, call.name, deepcopy(call.arguments), call.caller, self._middleware_context)
        try:
            result = await self._runtime.run_hooks(partial(compose_hooks(hooks, handler), request))
        except ToolError as error:
            error.may_have_run |= may_have_run
            raise
        except Exception as error:
            # After a write was sent, `interrupt()` is a failure too: its answer would send the write again.
            if isinstance(error, RunHalted | StorageError) or (
                isinstance(error, GraphBubbleUp) and (tool.reads or not may_have_run)
            ):
                raise
            raise ToolError(f"{type(error).__name__}: {error}", may_have_run=may_have_run) from error
        if not result.ok and may_have_run and not tool.reads and all(actual.ok for actual in results):
            raise ToolError(result.text, may_have_run=True)  # A write that is reported as failed would be sent again.
        if not results:
            return ToolCallResult(result.text, result.status, result.is_json)
        is_json = result.is_json and (result.text == results[-1].text or _is_json(result.text))
        return results[-1].override(
            text=result.text, status=result.status, is_json=is_json, attachments=result.attachments
        )

    async def call_tool(self, call: ToolCall, tool: BoundTool) -> ToolCallResult:
        """Make the call with its timeout and retries, but with no middleware, claim or event."""
        private, cancellation = self._private, self._context.cancellation
        key = f"{private.run_id}:{call.id}"
        if call.claim:
            key = str(uuid5(NAMESPACE_URL, f"{private.run_id}|{call.claim.rstrip(RETRY_SUFFIX)}"))
        if tool.subagent:
            return await call_subagent(call, key, private, self._runtime, self._authorizer)

        messages = self._middleware_context.conversation.public_messages
        state = {"messages": messages, "input": private.input, "variables": private.variables}
        call_id = call.id if call.caller == "model" else ""
        context = ToolContext(private.run_id, private.user, private.variables, key, state, call_id, self._runtime.deps)
        try:
            work = partial(call_with_retries, tool, call.arguments, context, cancellation.deadline)
            with self._runtime.secrets.bind():
                value = await cancellation.run_with_deadline(work)
        except ParentCommand as raised:  # From a graph that the tool invoked.
            value = Command(graph=Command.PARENT, update=raised.args[0].update, goto=raised.args[0].goto)
        if isinstance(value, Command) and value.graph == Command.PARENT:
            value = self._hand_off(call, value)
        value, references = await self._runtime.attachments.extract_from_result(value, is_shown=call.caller == "model")
        return ToolCallResult(**to_stored_value(value), attachments=references)

    def _hand_off(self, call: ToolCall, command: Command[object]) -> object:
        """Keep `command` for the end of the run, and return the call's result."""
        if not self._runtime.has_parent_graph or call.caller != "model":
            raise ToolError("It hands off to a parent graph, and this run has none.", may_have_run=True)
        if self._private.handoff:
            raise ToolError("Another call of this reply has already handed off.", may_have_run=True)
        self._private.handoff = {"goto": command.goto, "update": command.update}
        messages = command.update.get("messages", ()) if isinstance(command.update, dict) else ()
        results = [m.content for m in messages if isinstance(m, ToolMessage) and m.tool_call_id == call.id]
        return results[-1] if results else "Handed off."

    async def _sanitize_result(self, tool: BoundTool, result: ToolCallResult) -> ToolCallResult:
        """Make `result` safe for the model, the events and storage alike."""
        is_error = result.status != "ok"
        if not is_error and len(result.text) > MAX_RESULT_CHARS:
            problem = f"Its result is {len(result.text) / 1e6:.0f} MB, and the limit is 20 MB."
            # A write that is reported as failed would be sent again.
            return (
                ToolCallResult(f"{problem} Ask for less.", "failed")
                if tool.reads
                else ToolCallResult(f"Done. {problem}")
            )

        text = self._context.redactor.redact_text(to_text(result.text))
        if is_error and (restrictions := self._runtime.tools.restrictions.get(tool)):
            text = self._runtime.tools.mask_values(restrictions.redact_hidden(text))
        try:
            text = to_text(await self._context.apply_guardrails("observations", text))
        except RunHalted as halt:
            return result.override(
                text="A guardrail withheld the result.", is_json=False, blocked=halt.reason, attachments=()
            )
        if is_error and len(text) > MAX_ERROR_CHARS:  # Only now: half of a secret would not be recognized.
            text = f"{text[:MAX_ERROR_CHARS]}…"
        return result if text == result.text else result.override(text=text, is_json=result.is_json and _is_json(text))

    def _record_effects(self, call: ToolCall, tool: BoundTool, result: ToolCallResult) -> None:
        private = self._private
        if result.status == "not_run":
            return
        private.read_untrusted |= result.untrusted or (tool.settings.untrusted and result.status != "dry_run")
        private.doubtful += result.doubtful
        if call.claim:
            private.used_claims.append(call.claim)
            private.retry_claims.pop(call.digest, None)
        if not tool.reads and (result.status != "failed" or result.doubtful):  # A sub-agent may halt after a write.
            record_write(private, call.digest, result if tool.writes else None)
        if result.ok:
            private.succeeded_tools.append(tool.name)
        elif result.status == "unknown" and tool.settings.idempotent:
            private.retry_claims[call.digest] = call.claim
        elif result.status == "unknown":
            private.doubtful.append(tool.aliases[-1])
            for other in self._runtime.authorized_calls:  # They were approved before this outcome was known.
                if other.name == tool.name and other is not call:
                    private.approvals.pop(other.fingerprint, None)
        if call.caller == "model":
            private.tool_calls += 1
            if result.ok:
                private.consecutive_failures.pop(tool.name, None)
            elif call.is_outage or tool.subagent:
                private.consecutive_failures[tool.name] = private.consecutive_failures.get(tool.name, 0) + 1
        if result.blocked:
            private.halt(RunHalted("guardrail", result.blocked))


def record_write(private: PrivateState, digest: str, result: ToolCallResult | None) -> None:
    """A call that may have changed something was sent. `result` is given if its tool is declared to write."""
    if (result is None or result.ok) and not any(get_claim_digest(key) == digest for key in private.repeats):
        # A new write is progress, after which the same check with the same result is not a loop.
        private.repeats = {key: (0, iteration) for key, (_, iteration) in private.repeats.items()}
    private.superseded_writes |= dict.fromkeys(private.completed_writes)
    private.superseded_writes.pop(digest, None)
    private.completed_writes = {digest: vars(result)} if result and result.ok else {}


def _is_outage(error: ToolError) -> bool:
    """A library's or an application's own exception class, such as one for HTTP 422, is a refusal unless transient."""
    is_built_in = error.__cause__ and type(error.__cause__).__module__ == "builtins"
    is_crash = is_built_in and not isinstance(error.__cause__, REFUSALS) and not NOT_FOUND.search(str(error))
    return bool(error.passing or error.may_have_run or is_crash)


def _load_result(outcome: str) -> ToolCallResult:
    return ToolCallResult(**from_json(outcome) or {"text": "Done earlier. Its result has been erased."})


def _create_failure(tool: BoundTool, message: str, *, may_have_run: bool) -> ToolCallResult:
    if tool.reads or not may_have_run:
        return ToolCallResult(message, "failed")
    is_idempotent = tool.settings.idempotent
    advice = "It is safe to call it again." if is_idempotent else "Do not send it again: check, or report it."
    return ToolCallResult(f"{UNKNOWN} {advice} The cause: {message}", "unknown")


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True
