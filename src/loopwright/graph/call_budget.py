"""One model call's reservation, against the run's `budget` and then against each `user_budget`."""

from functools import partial

from loopwright.core.result import Usage
from loopwright.governance.budget import Reservation
from loopwright.graph.runtime import AgentRuntime
from loopwright.middleware.base import ModelRequest
from loopwright.runtime.user_budget import UserReservation


class CallBudget:
    def __init__(self, runtime: AgentRuntime) -> None:
        self._runtime = runtime
        self._tracker = runtime.context.budget
        self._reservation: Reservation | None = None
        self._user_reservation: UserReservation | None = None

    async def reserve_tokens(self, request: ModelRequest) -> Reservation | None:
        """Return what the call may use, or None if no limit applies. Raises RunHalted or StorageError."""
        runtime, model = self._runtime, self._runtime.model
        if not (self._tracker.limits_models or runtime.user_limits):
            return None
        output_tokens = min(model.max_output_tokens, request.max_output_tokens or model.max_output_tokens)
        input_tokens = model.estimate_input_tokens(request)
        reserve = partial(self._tracker.reserve_tokens, input_tokens, output_tokens, runtime.price)
        self._reservation = reservation = await runtime.context.cancellation.run_with_deadline(reserve)
        if not runtime.user_limits:
            return reservation
        assert request.context.user is not None
        self._user_reservation = UserReservation(
            runtime.user_limits, request.context.user, runtime.context, reservation
        )
        try:
            await self._user_reservation.acquire()
        except BaseException:
            self._tracker.release_reservation(reservation, None)
            raise
        return self._user_reservation.granted

    async def charge_failed_attempt(self) -> None:
        """Count an attempt that may have been billed, and raise RunHalted if its retry would pass a limit."""
        assert self._reservation
        if self._user_reservation:
            await self._user_reservation.complete(Usage())
        self._tracker.charge_failed_attempt(self._reservation)
        if self._user_reservation:
            await self._user_reservation.acquire(self._user_reservation.granted.output_tokens)

    async def release_reservation(self, usage: Usage | None) -> None:
        """Charge `usage`, or the whole reservation if it has no counts. None charges nothing."""
        self._tracker.release_reservation(self._reservation, usage)
        if self._user_reservation:
            await self._user_reservation.complete(usage)
