"""The calls of one reply, taken together. This is the pipeline's interface to the nodes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import uuid4

from loopwright.core.errors import ConfigError, RunError, ToolError, suggest_name
from loopwright.core.events import Caller
from loopwright.core.tool import ToolSpec
from loopwright.governance.approvals import PendingRequest
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.tool_pipeline.authorization import Authorizer, check_arguments
from loopwright.graph.tool_pipeline.call import READ_ARTIFACT_TOOL, SEARCH_TOOL, ToolCall, get_claim_digest
from loopwright.graph.tool_pipeline.execution import Executor
from loopwright.graph.tool_pipeline.notifier import send_notification
from loopwright.graph.tool_pipeline.reporting import Reporter
from loopwright.middleware.base import MiddlewareContext, ToolCallResult
from loopwright.middleware.recovery_hints import DEFERRED
from loopwright.runtime.catalog import RunTools, is_withdrawn
from loopwright.runtime.conversation import fingerprint_call
from loopwright.runtime.state import FinishedCall, PrivateState
from loopwright.tools.bound import BoundTool
from loopwright.utils.json_values import from_json
from loopwright.utils.messages import RawToolCall

ALREADY_HANDLED = "Not run again: this call already had a result, which was removed from the conversation."


class ToolPipeline:
    """Lasts for one node, and changes that node's `draft`."""

    def __init__(self, draft: StateDraft, runtime: AgentRuntime) -> None:
        agent, context = runtime.agent, runtime.context
        self._private = private = draft.private
        self._conversation = draft.conversation
        self._runtime = runtime
        gates_dry_runs = agent.eval_overrides is not None
        self._authorizer = Authorizer(private, context, runtime.tools, gates_dry_runs=gates_dry_runs)
        self._reporter = Reporter(private, context.events, agent.settings.max_observation_chars)

    @property
    def middleware_context(self) -> MiddlewareContext:
        # Not cached: it refers to this pipeline, and a reference cycle would keep the run's state alive.
        private, runtime = self._private, self._runtime
        return MiddlewareContext(
            run_id=private.run_id,
            user=private.user,
            variables=private.variables,
            data=private.middleware_data,
            private=private,
            conversation=self._conversation,
            tools=runtime.tools,
            model=runtime.model,
            recorder=runtime.context.recorder,
            call_tool=self._call_information_tool,
        )

    def list_tool_specs(self) -> list[ToolSpec]:
        schema = self._runtime.agent.output_schema
        return [*self._runtime.tools.list_specs(self._private), *([schema.spec] if schema else ())]

    def start_reply(self, invalid_calls: Mapping[str, str]) -> None:
        """Forget what was decided about the previous reply's calls."""
        private, self._runtime.authorized_calls = self._private, []
        private.approvals, private.interrupted_calls, private.subagent_decisions = {}, {}, {}
        private.expiry_times = {}
        private.decided_results = {
            fingerprint_call(call): vars(ToolCallResult(invalid_calls[call.id], "failed"))
            for call in (self._conversation.get_open_calls() if invalid_calls else ())
            if call.id in invalid_calls
        }

    async def authorize_tool_calls(self) -> list[ToolCall]:
        """Return the open calls. Each is ready to run, has a result, or is among the pending requests."""
        private, runtime, steps = self._private, self._runtime, self._conversation.get_open_steps()
        calls: list[ToolCall] = runtime.authorized_calls
        if not private.pending and [call.fingerprint for call in calls] == list(map(fingerprint_call, steps)):
            self._authorizer.reply_claims = [call.claim for call in calls]
            return calls

        private.pending = []
        calls = runtime.authorized_calls = await self._evaluate_calls(steps)
        if private.stop_reason:
            self.record_results(calls)
            return []
        self._mark_ordered_writes(calls)
        defers_writes = runtime.agent.settings.writes_wait_for_reads and any(map(self._is_new_read, calls))
        follows_write, failure, rejection = False, None, None
        for call in calls:
            if call.result is None and not follows_write:  # After another write, it may no longer be a duplicate.
                self._authorizer.check_duplicate(call)
            if call.result is None and defers_writes and self._is_undecided_write(call):
                call.result = ToolCallResult(DEFERRED, "not_run")
            elif call.result is None and failure and call.is_ordered_write:
                _skip_call(call, failure)
            elif call.result is None and rejection and self._is_undecided_write(call):  # The person did not see it.
                _skip_call(call, rejection)
            elif call.result is None:
                self._authorizer.check_approval(call)
            follows_write |= call.result is None and not (call.tool and call.tool.reads)
            failure = failure or (call if self._is_failed_write(call) else None)
            if call.result and call.result.status == "rejected" and call.is_ordered_write:
                rejection = call
        await self.prepare_pause()
        return calls

    async def execute_in_order(self, calls: list[ToolCall]) -> None:
        executor, failure = self._create_executor(), None
        for call in calls:
            if self._private.stop_reason:
                return
            if failure and call.is_ordered_write:
                _skip_call(call, failure)
            else:
                await executor.execute_call(call)
            failure = failure or (call if self._is_failed_write(call) else None)
            if call.result is None:  # It waits for a person, and so do the calls after it.
                return
            if not self._reporter.becomes_artifact(call):  # Artifacts are numbered later, in the order of the calls.
                self._reporter.report_result(call)

    def record_results(self, calls: list[ToolCall]) -> None:
        """Add the result of each call that has one to the conversation and to the run's result."""
        self._runtime.authorized_calls = []
        for call in calls:
            if not (result := call.result):
                continue
            if (result.status, result.text) == ("not_run", DEFERRED):
                # The model would copy its guessed arguments into the second attempt, ignoring the real results.
                self._conversation.replace_call(RawToolCall(call.id, call.name, "{}"))
            observation = self._reporter.report_result(call)
            self._conversation.append_result(call.id, call.name, observation, result.status, result.attachments)
            self._private.approvals.pop(call.fingerprint, None)
            if call.claim:  # If a client removes the result, the call is open again. It must not be sent again.
                self._private.decided_results[call.fingerprint] = vars(ToolCallResult(ALREADY_HANDLED, "not_run"))
            finished = FinishedCall(
                id=call.id,
                name=call.name,
                arguments=self._runtime.context.redactor.dump_json(call.visible_arguments),
                status=result.status,
                text=result.text,
                is_json=result.is_json,
                children=result.children,
            )
            token = call.artifact_token
            self._private.finished_calls.append(finished | {"text": "", "artifact": token} if token else finished)

    async def prepare_pause(self) -> None:
        """Raises StorageError if there are pending requests, and nothing could resume the run."""
        private, recorder = self._private, self._runtime.context.recorder
        if private.pending and not private.stop_reason:
            await recorder.synchronize()
            if not recorder.has_host_checkpointer:
                recorder.raise_if_unavailable()
            private.paused_calls = list(map(fingerprint_call, self._conversation.get_open_calls()))
            private.pending.sort(key=lambda request: private.paused_calls.index(request["call_id"]))

    async def notify_approvers(self) -> None:
        agent = self._runtime.agent
        if agent.registry.notifier and not (self._private.dry_run or agent.eval_overrides):
            await send_notification(agent.registry.notifier, self._private, self._runtime, self._create_executor())

    async def check_edit(self, request: PendingRequest, name: str, arguments: dict[str, Any]) -> None:
        """Raise RunError if an approver's edit breaks the tool's schema or a restriction."""
        private, runtime = self._private, self._runtime
        candidates = [runtime.tools]
        if request["kind"] == "subagent":
            candidates = [
                RunTools(agent.catalog) for agent in runtime.agent.iter_agents() if agent is not runtime.agent
            ]
        problem = f'there is no tool "{name}".'
        for tools in candidates:
            if tool := tools.catalog.registry.tools.get(name):
                if tools is not runtime.tools:
                    with suppress(ConfigError):  # A reference to the sub-agent's own input is checked by the sub-agent.
                        tools.render_restrictions(PrivateState(variables=private.variables, user=private.user))
                try:
                    return await check_arguments(tool, arguments, tools, private)
                except ToolError as error:
                    problem = str(error)
        raise RunError(f"The edit of {request['name']} is refused, and the request is still open: {problem}")

    async def call_for_runtime(self, tool: BoundTool, arguments: dict[str, Any], caller: Caller) -> ToolCall:
        """Call an information tool or the validator. It takes the same path as a call by the model."""
        call = ToolCall(f"{caller}_{uuid4().hex[:8]}", tool.name, tool, arguments, caller)
        await self._authorizer.evaluate_call(call, has_tokens=False)
        if call.result is None:
            await self._create_executor().execute_call(call)
        call.result = call.result or ToolCallResult("Not run: the run stopped first.", "not_run")
        self._reporter.report_result(call)
        return call

    async def reconcile_claims(self) -> None:
        """A run that stops after a crash or a pause still reports the writes that it had begun."""
        claims = self._runtime.context.recorder.claims
        if unused := {key: claim for key, claim in claims.items() if key not in self._private.used_claims}:
            for call in await self._evaluate_calls(self._conversation.get_open_steps()):
                if claim := unused.pop(call.claim, None):
                    await self._create_executor().reconcile_claim(call, claim)
                    self.record_results([call])
            self._private.doubtful += [claim.tool for claim in unused.values()]

    def close_open_calls(self, reason: str) -> None:
        """Give every open call a result. A provider refuses a conversation in which a call has none."""
        calls = list(map(self._parse_call, self._conversation.get_open_steps()))
        for call in calls:
            if call.tool and (restrictions := self._runtime.tools.restrictions.get(call.tool)):
                call.visible_arguments = restrictions.remove_hidden(call.visible_arguments)
            if call.fingerprint not in self._private.decided_results:
                call.result = ToolCallResult(f"Not run: {reason}.", "not_run")
        self.record_results(calls)
        for answer in self._conversation.get_open_calls():
            self._conversation.append_result(answer.id, answer.name, f"Not accepted: {reason}.", "not_run")

    async def _call_information_tool(self, tool: BoundTool, arguments: dict[str, Any]) -> str:
        return self._reporter.report_result(await self.call_for_runtime(tool, arguments, "information"))

    def _create_executor(self) -> Executor:
        return Executor(self._runtime, self._authorizer, self.middleware_context)

    async def _evaluate_calls(self, steps: list[RawToolCall]) -> list[ToolCall]:
        self._authorizer.reply_claims = []
        calls = list(map(self._parse_call, steps))
        for step, call in zip(steps, calls, strict=True):
            if call.result is None:
                await self._authorizer.evaluate_call(call, has_tokens="artifact:" in step.arguments)
        return calls

    def _parse_call(self, step: RawToolCall) -> ToolCall:
        tool = self._find_tool(step.name)
        call = ToolCall(step.id, step.name, tool, from_json(step.arguments), fingerprint=fingerprint_call(step))
        if decided := self._private.decided_results.get(call.fingerprint):
            call.result = ToolCallResult(**decided)
        elif tool is None:
            call.result = ToolCallResult(self._describe_unknown_tool(step.name), "failed")
        elif is_withdrawn(tool, self._private):
            text = f"Not run: {step.name} failed too often and is withdrawn. Go on without it."
            call.result = ToolCallResult(text, "not_run")
        return call

    def _find_tool(self, name: str) -> BoundTool | None:
        agent = self._runtime.agent
        if name == SEARCH_TOOL.name and agent.tool_search.is_active(self.middleware_context):
            return SEARCH_TOOL
        return READ_ARTIFACT_TOOL if name == READ_ARTIFACT_TOOL.name else agent.registry.tools.get(name)

    def _describe_unknown_tool(self, name: str) -> str:
        names = [spec.name for spec in self.list_tool_specs()]
        names += [READ_ARTIFACT_TOOL.name] if self._private.artifacts else []
        advice = f"The tools are: {', '.join(names)}." if names else "Answer without tools."
        if self._find_tool(SEARCH_TOOL.name) is SEARCH_TOOL:
            names, advice = [SEARCH_TOOL.name, *names], "Find tools with tool_search."
        return f'There is no tool "{name}".{suggest_name(name, [*names, *self._runtime.tools.catalog.tools])} {advice}'

    def _is_new_read(self, call: ToolCall) -> bool:
        """A model that repeats its whole reply has seen these results, and deferring its write again would not end."""
        return bool(call.tool and call.tool.reads) and call.digest not in map(get_claim_digest, self._private.repeats)

    def _is_undecided_write(self, call: ToolCall) -> bool:
        return bool(call.tool and call.tool.writes) and call.fingerprint not in self._private.approvals

    def _mark_ordered_writes(self, calls: list[ToolCall]) -> None:
        """A tool that declares nothing is ordered beside a declared write. An unknown tool may be anything."""
        has_write = any(call.tool and call.tool.writes for call in calls)
        orders_undeclared = has_write or not self._runtime.agent.settings.use_parallel_tool_calling
        for call in calls:
            call.is_ordered_write = call.tool is None or (orders_undeclared and not call.tool.reads)

    def _is_failed_write(self, call: ToolCall) -> bool:
        """A rejection is no failure: the calls that the same person approved still run."""
        if not (result := call.result) or result.status == "rejected":
            return False
        return (not result.ok or bool(result.doubtful)) and call.is_ordered_write


def _skip_call(call: ToolCall, failure: ToolCall) -> None:
    text = f"Not run: {failure.name} came before it and did not succeed. Call it again if it is still right to."
    call.result = ToolCallResult(text, "not_run")
