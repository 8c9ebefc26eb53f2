"""Limits on tokens, cost and tool calls. A sub-agent's usage also counts against its ancestors' budgets."""

import asyncio
from dataclasses import dataclass
from typing import Final, TypedDict

from loopwright.core.result import RunHalted, Usage
from loopwright.settings.governance import Budget
from loopwright.settings.provider import Price

# A reply limited to fewer tokens is useless, so its input is not worth paying for.
MIN_OUTPUT_TOKENS = 16
_COUNTER_KEYS: Final = ("input_tokens", "output_tokens", "cost_usd", "tokens", "dollars", "tool_calls")


class BudgetUsage(TypedDict):
    # As providers reported them; None until one has.
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    unpriced: bool
    """Some reply had no known price, so the total has none."""
    # What counts against the limits: the same, with the whole reservation where nothing was reported.
    tokens: int
    dollars: float
    tool_calls: int


def create_empty_usage() -> BudgetUsage:
    return BudgetUsage(
        input_tokens=None, output_tokens=None, cost_usd=None, unpriced=False, tokens=0, dollars=0.0, tool_calls=0
    )


def derive_budget_usage(usage: Usage, tool_calls: int) -> BudgetUsage:
    """Rebuild the counters from a stored result, which lacks the charges for unreported usage."""
    spent = create_empty_usage()
    _add_usage(spent, usage, None)
    spent["tool_calls"] = tool_calls
    return spent


def describe_missing_price(model: str, section: str = "budget") -> str:
    return (
        f'{section}.max_cost_usd needs the price of "{model}" and of its fallbacks, and one is not known. Give it in '
        f'dollars for a million tokens, as budget.prices: {{"{model}": {{input: 0.15, output: 0.60}}}}.'
    )


@dataclass(frozen=True, slots=True, eq=False)
class Reservation:
    input_tokens: int
    output_tokens: int
    price: Price | None
    limit: RunHalted | None = None
    """The budget limit that reduced `output_tokens`, if any."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost_usd(self) -> float:
        return self.compute_cost(self.input_tokens, self.output_tokens)

    def compute_cost(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.price.input + output_tokens * self.price.output) / 1e6 if self.price else 0.0


class BudgetTracker:
    def __init__(self, budget: Budget, parent: "BudgetTracker | None") -> None:
        self.budget = budget
        self.spent = create_empty_usage()
        self._reservations: list[Reservation] = []
        self._lineage: list[BudgetTracker] = [self, *(parent._lineage if parent else ())]
        self._released: asyncio.Event = parent._released if parent else asyncio.Event()
        self.limits_cost = any(tracker.budget.max_cost_usd for tracker in self._lineage)
        self.limits_models = self.limits_cost or any(tracker.budget.max_tokens for tracker in self._lineage)

    @property
    def usage(self) -> Usage:
        spent = self.spent
        return Usage(spent["input_tokens"], spent["output_tokens"], None if spent["unpriced"] else spent["cost_usd"])

    def restore(self, spent: BudgetUsage) -> None:
        """Restore `spent` from a checkpoint. The ancestors have counted `self.spent`, so they get the difference."""
        for tracker in self._lineage[1:]:
            tracker.spent["unpriced"] |= spent["unpriced"]
            for key in _COUNTER_KEYS:
                if difference := (spent[key] or 0) - (self.spent[key] or 0):
                    tracker.spent[key] = (tracker.spent[key] or 0) + difference
        self.spent = spent.copy()

    def get_configured_price(self, model: str) -> Price | None:
        return next((tracker.budget.prices[model] for tracker in self._lineage if model in tracker.budget.prices), None)

    def count_tool_call(self) -> None:
        for tracker in self._lineage:
            limit = tracker.budget.max_tool_calls
            if limit is not None and tracker.spent["tool_calls"] >= limit:
                raise RunHalted("max_tool_calls", f"budget.max_tool_calls is {limit}, and all have been used.")
        for tracker in self._lineage:
            tracker.spent["tool_calls"] += 1

    async def reserve_tokens(self, input_tokens: int, output_tokens: int, price: Price | None) -> Reservation:
        """Reserve tokens for one model call, with `output_tokens` clamped to the remaining budget."""
        requested = Reservation(input_tokens, output_tokens, price)
        while (granted := self._clamp_reservation(requested)).limit:
            # A parallel sub-agent will release most of its reservation: wait for that before clamping.
            if any(tracker._reservations for tracker in self._lineage):
                self._released.clear()
                await self._released.wait()
            elif granted.output_tokens < MIN_OUTPUT_TOKENS:
                raise granted.limit
            else:
                break
        for tracker in self._lineage:
            tracker._reservations.append(granted)
        return granted

    def charge_failed_attempt(self, reservation: Reservation) -> None:
        """Count an attempt that may have been billed in full, and halt if that exceeds a limit."""
        for tracker in self._lineage:
            _add_usage(tracker.spent, Usage(), reservation)
        if limit := self._clamp_reservation(Reservation(0, 0, reservation.price)).limit:
            raise limit

    def release_reservation(self, reservation: Reservation | None, usage: Usage | None) -> None:
        """Release the reservation, and count what the reply used, if there was one."""
        for tracker in self._lineage:
            if reservation:
                tracker._reservations.remove(reservation)
            if usage:
                _add_usage(tracker.spent, usage, reservation)
        if reservation:
            self._released.set()

    def _clamp_reservation(self, requested: Reservation) -> Reservation:
        output, limit = requested.output_tokens, None
        for tracker in self._lineage:
            budget, spent = tracker.budget, tracker.spent
            if budget.max_tokens:
                remaining_tokens = (
                    budget.max_tokens - spent["tokens"] - sum(other.tokens for other in tracker._reservations)
                )
                if remaining_tokens < requested.input_tokens + output:
                    output = remaining_tokens - requested.input_tokens
                    reason = f"budget.max_tokens is {budget.max_tokens} and {spent['tokens']} are used"
                    limit = RunHalted("max_tokens", f"{reason}, which leaves too few for the next reply.")
            if budget.max_cost_usd and requested.price:
                reserved_usd = sum(other.cost_usd for other in tracker._reservations)
                remaining_usd = budget.max_cost_usd - spent["dollars"] - reserved_usd
                remaining_usd -= requested.compute_cost(requested.input_tokens, 0)
                if remaining_usd < requested.compute_cost(0, output):
                    output = int(remaining_usd / requested.compute_cost(0, 1)) if remaining_usd > 0 else 0
                    reason = f"budget.max_cost_usd is {budget.max_cost_usd:g} and {spent['dollars']:.4g} is spent"
                    limit = RunHalted("max_cost", f"{reason}, which leaves too little for the next reply.")
        return Reservation(requested.input_tokens, output, requested.price, limit)


def _add_usage(spent: BudgetUsage, usage: Usage, reservation: Reservation | None) -> None:
    if usage.input_tokens is None:
        if reservation:
            spent["tokens"] += reservation.tokens
            spent["dollars"] += reservation.cost_usd
        return
    input_tokens, output_tokens, cost = usage.input_tokens, usage.output_tokens or 0, usage.cost_usd
    if cost is None and reservation and reservation.price:
        cost = reservation.compute_cost(input_tokens, output_tokens)
    spent["input_tokens"] = (spent["input_tokens"] or 0) + input_tokens
    spent["output_tokens"] = (spent["output_tokens"] or 0) + output_tokens
    spent["cost_usd"] = (spent["cost_usd"] or 0) + (cost or 0.0)
    spent["unpriced"] |= cost is None
    spent["tokens"] += input_tokens + output_tokens
    spent["dollars"] += cost or 0.0
