"""Computes a call's final arguments, and decides whether it runs, is denied, or waits for a person."""

from itertools import count
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from loopwright.core.errors import ToolError
from loopwright.core.result import RunHalted
from loopwright.governance.approvals import PendingRequest, RequestKind
from loopwright.governance.policy import select_strictest
from loopwright.graph.tool_pipeline.call import BUILT_IN_TOOLS, ToolCall, compute_digest
from loopwright.middleware.base import ToolCallResult
from loopwright.runtime.catalog import RunTools
from loopwright.runtime.context import RunContext
from loopwright.runtime.expiry import compute_expiry, record_expiry
from loopwright.runtime.questions import QUESTION_DECISIONS
from loopwright.runtime.state import EDITED, PrivateState
from loopwright.tools.artifacts import expand_tokens
from loopwright.tools.bound import BoundTool
from loopwright.utils.documents import MAX_NESTING
from loopwright.utils.json_schema import is_too_deep, normalize_arguments

POSSIBLE_DUPLICATE = (
    "Not run: this very call already succeeded earlier in this run, before another write. If it is really meant to "
    "take effect a second time, make the same call again. Otherwise go on without it."
)

_ALLOWED_DECISIONS = {
    "call": ["approve", "edit", "reject"],
    "unknown_outcome": ["approve", "reject", "respond"],
    "question": QUESTION_DECISIONS,
}


class Authorizer:
    def __init__(
        self,
        private: PrivateState,
        context: RunContext,
        tools: RunTools,
        *,
        gates_dry_runs: bool,
    ) -> None:
        self._private = private
        self._context = context
        self._tools = tools
        self._gates_dry_runs = gates_dry_runs
        self.reply_claims: list[str] = []
        """The claims of the latest reply's calls."""

    async def evaluate_call(self, call: ToolCall, *, has_tokens: bool) -> None:
        """Give `call` its final arguments, its policy decision and its claim, or else a result."""
        tool = call.tool
        assert tool
        try:
            await self._finalize_arguments(call, tool, has_tokens=has_tokens and tool not in BUILT_IN_TOOLS)
        except ToolError as error:
            call.result = ToolCallResult(self._tools.mask_values(str(error)), "failed")
            return
        except RunHalted as halt:
            call.result = ToolCallResult(f"Not run. {halt.reason}", "denied")
            self._private.halt(halt)
            return

        call.digest = compute_digest(tool.name, call.arguments)
        if tool in BUILT_IN_TOOLS:  # They reach nothing beyond the run's own state.
            return
        decisions = {run: run.policy.evaluate_call(tool, call.arguments) for run in self._context.iter_ancestors()}
        call.decision = select_strictest(decisions.values())
        if call.decision.action == "deny":
            reason = f"{call.name} is denied: {call.decision.reason.rstrip('.')}."
            call.result = ToolCallResult(f"Not run. {reason} Do not try another way to do it.", "denied")
            for owner, decision in decisions.items():
                if decision.action == "deny" and decision.stop and call.caller != "information":
                    self._context.halt_up_to(owner, RunHalted("policy_denied", reason))
        elif not tool.reads or tool.subagent:
            call.claim = self._select_claim(call.digest)
            if call.caller == "model":
                self.reply_claims.append(call.claim)

    def check_duplicate(self, call: ToolCall) -> None:
        """Give `call` a result if it repeats a declared write that succeeded, unless the repeat is meant."""
        tool, private = call.tool, self._private
        if not (tool and tool.writes and call.caller == "model") or tool.settings.repeatable:
            return
        if completed := private.completed_writes.get(call.digest):
            call.result = ToolCallResult(**completed).override(status="repeated")
        elif call.digest in private.superseded_writes and not tool.settings.idempotent:
            handed_back_in = private.superseded_writes[call.digest]
            if handed_back_in is None or handed_back_in == private.iterations:
                private.superseded_writes[call.digest] = private.iterations
                call.result = ToolCallResult(POSSIBLE_DUPLICATE, "not_run")

    def check_approval(self, call: ToolCall) -> bool:
        """Return whether `call` may run now. If not, it has a result or is among the pending requests."""
        tool, private = call.tool, self._private
        assert tool
        if private.dry_run and not tool.reads and not tool.subagent and not self._gates_dry_runs:
            return True  # It will be recorded and not sent, so there is nothing to approve.
        reason = self._get_approval_reason(call, tool)
        if reason is None or private.approvals.get(call.fingerprint) in (call.digest, EDITED):
            return True
        if self.can_pause(call):
            seconds, description = call.decision.expires_after, f"{call.name} needs approval: {reason.rstrip('.')}."
            fields = {"expires_at": compute_expiry(seconds)} if seconds else {}
            self.request_decision(call, "call", description, call.digest, **fields)
        else:
            text = f"Not run: it needs approval ({reason}), and this run cannot wait for one."
            call.result = ToolCallResult(text, "denied")
        return False

    def can_pause(self, call: ToolCall) -> bool:
        return call.caller == "model" and self._context.recorder.can_pause

    def request_decision(
        self, call: ToolCall, kind: RequestKind, description: str, subject: str, **fields: Any
    ) -> None:
        """Add a pending request. `fields` replace keys of its public form."""
        private, redactor = self._private, self._context.redactor
        restrictions = call.tool and self._tools.restrictions.get(call.tool)
        # With artifacts expanded: the person decides on what the tool will receive.
        arguments = restrictions.remove_hidden(call.arguments) if restrictions else call.arguments
        # A question keeps its id while other questions are answered.
        occasion = call.fingerprint if "value" in fields else private.pauses
        request = PendingRequest(
            # A sub-agent's request keeps its id, which that agent's notifier has reported.
            id=fields.get("id") or str(uuid5(NAMESPACE_URL, f"{private.run_id}|{occasion}|{call.id}|{subject}")),
            call_id=call.fingerprint,
            kind=kind,
            name=fields.get("name", call.name),
            arguments=redactor.dump_json(fields.get("args", arguments)),
            description=redactor.redact_text(description),
            allowed_decisions=fields.get("allowed_decisions") or _ALLOWED_DECISIONS[kind],
            about=subject,
        )
        if "value" in fields:
            request["value"] = redactor.dump_json(fields["value"])
        if "expires_at" in fields:
            record_expiry(private, request, fields["expires_at"])
        private.pending.append(request)

    async def _finalize_arguments(self, call: ToolCall, tool: BoundTool, *, has_tokens: bool) -> None:
        if is_too_deep(call.visible_arguments):
            call.visible_arguments = {}
            raise ToolError(f"The arguments are nested deeper than the limit of {MAX_NESTING}.")
        await tool.load_schema()
        if restrictions := self._tools.restrictions.get(tool):  # What the model wrote for a forced value cannot fail.
            call.visible_arguments = restrictions.remove_forced(call.visible_arguments)
        arguments = call.visible_arguments
        if has_tokens:
            arguments = expand_tokens(arguments, self._private.artifacts, tool.schema)
        # First, or a value written as a JSON string would pass the guardrails in another form than the tool gets.
        arguments = await self._context.apply_guardrails("arguments", normalize_arguments(arguments, tool.schema))
        if not isinstance(arguments, dict):
            reason = f"A guardrail on the arguments returned a {type(arguments).__name__}, not a dict."
            raise RunHalted("guardrail", reason)
        call.arguments = apply_restrictions(tool, arguments, self._tools)
        if not has_tokens:
            visible = restrictions.remove_hidden(call.arguments) if restrictions else call.arguments
            call.visible_arguments = self._tools.mask_values(visible)

    def _select_claim(self, digest: str) -> str:
        if (retry := self._private.retry_claims.get(digest)) and retry not in self.reply_claims:
            return retry
        claims = (f"{digest}:{occurrence}" for occurrence in count(1))
        return next(c for c in claims if c not in self._private.used_claims and c not in self.reply_claims)

    def _get_approval_reason(self, call: ToolCall, tool: BoundTool) -> str | None:
        private, claims = self._private, self._context.recorder.claims
        if call.claim in claims and call.claim not in private.used_claims:
            return None  # An earlier attempt at this run passed this check. The ledger has its outcome.
        if call.decision.action == "require_approval":
            return call.decision.reason
        if tool.settings.open_world and private.untrusted and call.caller != "information":  # No model wrote those.
            return "this run has read untrusted content, and the arguments reach a third party"
        if tool.reads:
            return None
        # An ancestor's unknown outcomes count too, or starting a new sub-agent would clear them.
        states = [run.working_state for run in self._context.iter_ancestors() if run.working_state]
        if any(tool.aliases[-1] in state.doubtful for state in states):
            return "an earlier call of it in this run may or may not have taken effect"
        if private.untrusted and not tool.subagent:  # A sub-agent inherits the mark, and asks about its own writes.
            return "this run has read untrusted content"
        if claims and (unmatched := claims.keys() - {*private.used_claims, *self.reply_claims}):
            names = ", ".join(sorted({claims[key].tool for key in unmatched}))
            return f"this run was restarted after it had already called {names}, and this call is different"
        return None


async def check_arguments(tool: BoundTool, arguments: dict[str, Any], tools: RunTools, private: PrivateState) -> None:
    """Raise ToolError if `arguments` break the schema or a restriction."""
    await tool.load_schema()
    if tool.settings.restrictions and tool not in tools.restrictions:
        return
    if restrictions := tools.restrictions.get(tool):
        arguments = restrictions.remove_forced(arguments)
    arguments = expand_tokens(arguments, private.artifacts, tool.schema)
    apply_restrictions(tool, normalize_arguments(arguments, tool.schema), tools)


def apply_restrictions(tool: BoundTool, arguments: dict[str, Any], tools: RunTools) -> dict[str, Any]:
    restrictions = tools.restrictions.get(tool)
    arguments = restrictions.enforce(tools.unmask_values(arguments, tool)) if restrictions else arguments
    (restrictions or tool).validate(arguments)
    return arguments
