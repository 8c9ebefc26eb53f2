"""The form that continues a run that a limit halted, or that failed on its provider."""

from dataclasses import dataclass
from typing import Any

from loopwright.core.errors import ConfigError, RunError
from loopwright.inspector import control
from loopwright.inspector.project import StoredRun
from loopwright.inspector.request_context import FormFields, RequestContext, create_action_route
from loopwright.runtime.continuation import BUDGET_KEYS, CONTINUABLE_HALTS
from loopwright.utils.json_values import from_json

_LIMIT_LABELS = {
    "max_iterations": "Extra iterations",
    "max_tokens": "New total of tokens",
    "max_cost": "New total in dollars",
    "max_tool_calls": "New total of tool calls",
    "deadline": "New total of seconds",
}
"""By stop reason."""


@dataclass(frozen=True)
class ContinuationForm:
    limit_label: str | None
    """None for a failure, which is retried with the same limits."""
    resume_blocker: str | None

    @classmethod
    def from_run(cls, context: RequestContext, run: StoredRun) -> "ContinuationForm | None":
        """Return None if the run cannot be continued anywhere."""
        record = run.record
        if run.state not in CONTINUABLE_HALTS or record.parent_id or record.forgotten or record.cancel_requested:
            return None
        return cls(_LIMIT_LABELS.get(run.state), control.get_resume_blocker(context, run))


def continue_run(context: RequestContext, form: FormFields) -> str:
    run = context.get_run()
    # A form that is sent twice must not continue a later halt too.
    if not ContinuationForm.from_run(context, run) or form.get("updated_at") != str(run.record.updated_at):
        raise RunError("This run has changed since the page was loaded, so it was not continued. Reload the page.")
    control.resume_run(context, run, None, **_parse_limits(run.state, form.get("limit", "")))
    return context.build_run_url(run)


def _parse_limits(halted: str, text: str) -> dict[str, Any]:
    if halted not in _LIMIT_LABELS:
        return {}
    try:
        limit = from_json(text)
    except ValueError:
        limit = None
    if type(limit) not in (int, float):
        raise ConfigError(f'{_LIMIT_LABELS[halted]} must be a number, not "{text}".')
    return {"budget": {BUDGET_KEYS[halted]: limit}} if halted in BUDGET_KEYS else {"extra_iterations": limit}


ROUTES = [create_action_route("/run/continue", continue_run)]
