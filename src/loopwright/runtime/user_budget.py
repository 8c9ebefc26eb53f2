"""`user_budget`: each model call reserves its worst case in storage, so concurrent processes share one ceiling."""

import asyncio
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from uuid_utils import uuid4

from loopwright.core.errors import StorageError
from loopwright.core.result import RunHalted, Usage
from loopwright.governance.budget import MIN_OUTPUT_TOKENS, Reservation
from loopwright.runtime.context import RunContext
from loopwright.settings.governance import UserBudget
from loopwright.storage import Storage
from loopwright.storage.locks import get_run_lock_name
from loopwright.storage.usage import Balance, get_period_start

POLL_SECONDS = 0.1, 0.4
"""The range of the delay before a run looks again at the reservations of others."""

log = logging.getLogger("loopwright")


@dataclass(frozen=True, slots=True)
class UserLimit:
    """An agent's `user_budget`, for one of its runs and that run's sub-agents."""

    budget: UserBudget
    storage: Storage
    agent: str
    run_id: str


class UserReservation:
    """One model call's entries in the usage ledger. Those of a process that crashes stay charged in full."""

    def __init__(self, limits: Sequence[UserLimit], user: str, context: RunContext, requested: Reservation) -> None:
        self.granted = requested
        self._limits = limits
        self._user = user
        self._context = context
        self._entries: list[tuple[Storage, str]] = []

    async def acquire(self, min_output_tokens: int = MIN_OUTPUT_TOKENS) -> None:
        """Reserve `granted`, which is lowered to what remains. Raises RunHalted or StorageError."""
        try:
            for limit in self._limits:
                while not await limit.storage.run(self._try_reserve, limit, min_output_tokens):
                    delay = partial(asyncio.sleep, random.uniform(*POLL_SECONDS))
                    await self._context.cancellation.run_with_deadline(delay)
        except (RunHalted, StorageError):
            await self.complete(None)
            raise

    async def complete(self, usage: Usage | None) -> None:
        """Charge `usage`, or the whole reservation if it has no counts. None charges nothing."""
        entries, self._entries = self._entries, []
        for storage, entry_id in entries:
            try:
                await storage.run(storage.usage.complete_reservation, entry_id, usage and self._fill_usage(usage))
            except StorageError as error:
                log.warning("Run %s stays charged for its whole reservation: %s", self._context.run_id, error)

    def _try_reserve(self, limit: UserLimit, min_output_tokens: int) -> bool:
        """Return False if a running call holds what this one needs, since it will release most of that."""
        storage, entry_id = limit.storage, str(uuid4())
        with storage.usage.lock_balance(limit.agent, self._user, get_period_start(limit.budget.period)) as balance:
            granted = _clamp_reservation(self.granted, limit.budget, balance)
            if granted.limit and granted.output_tokens < self.granted.output_tokens:
                other_ids = (run_id for run_id in balance.pending_run_ids if run_id != self._context.run_id)
                if any(storage.locks.is_held(get_run_lock_name(run_id)) for run_id in other_ids):
                    return False
                if granted.output_tokens < min_output_tokens:
                    raise granted.limit
            self.granted = granted
            usage = self._fill_usage(Usage())
            storage.usage.add_reservation(entry_id, limit.agent, self._user, limit.run_id, self._context.run_id, usage)
        self._entries.append((storage, entry_id))
        return True

    def _fill_usage(self, usage: Usage) -> Usage:
        """Take the counts and the cost that the provider did not report from the reservation."""
        granted, cost = self.granted, usage.cost_usd
        counts = granted.input_tokens, granted.output_tokens
        if usage.input_tokens is not None:
            counts = usage.input_tokens, usage.output_tokens or 0
        return Usage(*counts, granted.compute_cost(*counts) if cost is None and granted.price else cost)


def _clamp_reservation(requested: Reservation, budget: UserBudget, balance: Balance) -> Reservation:
    granted, suffix = requested, f"this {budget.period} (UTC), which leaves too little for the next reply."
    if budget.max_tokens and granted.tokens > (remaining_tokens := budget.max_tokens - balance.tokens):
        reason = f"user_budget.max_tokens is {budget.max_tokens} and the user has used {balance.tokens} {suffix}"
        output_tokens = remaining_tokens - granted.input_tokens
        granted = replace(granted, output_tokens=output_tokens, limit=RunHalted("max_tokens", reason))
    if budget.max_cost_usd and granted.cost_usd > (remaining_usd := budget.max_cost_usd - balance.cost_usd):
        spent = f"the user has spent {balance.cost_usd:.4g}"
        reason = f"user_budget.max_cost_usd is {budget.max_cost_usd:g} and {spent} {suffix}"
        remaining_usd -= granted.compute_cost(granted.input_tokens, 0)
        output_tokens = int(remaining_usd / granted.compute_cost(0, 1)) if remaining_usd > 0 else 0
        granted = replace(granted, output_tokens=output_tokens, limit=RunHalted("max_cost", reason))
    return granted
