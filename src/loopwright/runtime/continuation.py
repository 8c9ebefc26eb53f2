"""Reopens a run that a limit halted or that failed on the provider, and computes a run's own limits."""

from typing import Any

from loopwright.core.errors import RunError
from loopwright.runtime.state import PrivateState
from loopwright.settings.governance import Budget, Continuation, RunBudget
from loopwright.settings.schema import AgentSettings

BUDGET_KEYS = {
    "max_tokens": "max_tokens",
    "max_cost": "max_cost_usd",
    "max_tool_calls": "max_tool_calls",
    "deadline": "max_seconds",
}
"""By stop reason, the key of the limit that was reached."""
CONTINUABLE_HALTS = ("max_iterations", *BUDGET_KEYS, "provider_error")


def get_halted(private: PrivateState) -> str | None:
    return private.stop_reason["halted"] if private.stop_reason else None


def is_continuable(private: PrivateState) -> bool:
    """A run that stopped in `prepare` has no conversation to continue."""
    return get_halted(private) in CONTINUABLE_HALTS and private.started_iterations > 0


def lower_budget(budget: Budget, requested: RunBudget) -> dict[str, Any]:
    """Return those of the `requested` limits that are below the agent's `budget`."""
    limits = requested.model_dump(exclude_none=True)
    return {key: limit for key, limit in limits.items() if getattr(budget, key) is None or limit < getattr(budget, key)}


def create_continuation_error(run_id: str, halted: str | None) -> RunError:
    return RunError(
        f"Cannot continue run_id={run_id!r}, whose halted is {halted!r}. A run can continue only from its stored "
        f"history, after one of: {', '.join(CONTINUABLE_HALTS)}."
    )


def reopen_run(
    private: PrivateState, continuation: Continuation, settings: AgentSettings, *, is_hosted: bool
) -> PrivateState:
    """Return the state with its new limits and no stop reason. Raise RunError if it could make no progress."""
    halted, extra_iterations = get_halted(private), continuation.extra_iterations or 0
    if not is_continuable(private):
        raise create_continuation_error(private.run_id, halted)
    if halted == "max_iterations" and not extra_iterations:
        raise RunError(f"Run {private.run_id} reached max_iterations={private.max_iterations}. Give extra_iterations.")
    # A client gets no more than a new run on its thread would.
    key = "max_iterations" if is_hosted else "iteration_ceiling"
    max_extra = max(getattr(settings, key) - (private.max_iterations - private.iterations), 0)
    if extra_iterations > max_extra:
        raise RunError(
            f"extra_iterations={extra_iterations} would leave more iterations than {key}="
            f"{getattr(settings, key)}. Give at most {max_extra}."
        )
    limits = continuation.budget.model_dump(exclude_none=True) if continuation.budget else {}
    _check_limits(private, limits, settings.budget, is_hosted=is_hosted)
    return private.replace(
        max_iterations=private.max_iterations + extra_iterations,
        budget=private.budget | limits,
        started_iterations=private.iterations,
        stop_reason=None,
        output=None,
        answer_id=None,
        accepted_tail=None,
        is_finished=False,
    )


def _check_limits(private: PrivateState, limits: dict[str, Any], budget: Budget, *, is_hosted: bool) -> None:
    usage = private.budget_usage
    used = {
        "max_tokens": usage["tokens"],
        "max_cost_usd": usage["dollars"],
        "max_tool_calls": usage["tool_calls"],
        "max_seconds": private.elapsed_seconds,
    }
    if key := BUDGET_KEYS.get(get_halted(private) or ""):
        limit = (private.budget | limits).get(key, getattr(budget, key))
        if limit is not None and limit <= used[key]:
            raise RunError(
                f"Run {private.run_id} has used {used[key]:g} of budget.{key}={limit:g}. "
                f"Give a budget with a higher {key}, which is the total for the whole run."
            )
    for key, limit in limits.items() if is_hosted else ():
        # A client gets no more than a new run on its thread would.
        if (allowance := getattr(budget, key)) is not None and limit > used[key] + allowance:
            raise RunError(
                f"budget.{key}={limit:g} is above {used[key] + allowance:g}, "
                f"which is what the run has used plus the agent's own budget.{key}."
            )
