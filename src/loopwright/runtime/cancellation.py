"""A run's clock, its deadline and its cancellation."""

import asyncio
import math
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from loopwright.core.result import RunHalted

T = TypeVar("T")


class Cancellation:
    """Cancelling a run cancels its sub-agents, and no sub-agent's deadline is later than its parent's."""

    def __init__(self, max_seconds: float, parent: "Cancellation | None") -> None:
        self.loop = asyncio.get_running_loop()
        self.deadline = math.inf
        self.is_cancelled: bool = bool(parent and parent.is_cancelled)
        self._max_seconds = max_seconds
        self._limit_name = "budget.max_seconds"
        self._parent = parent
        self._children: weakref.WeakSet[Cancellation] = weakref.WeakSet()
        self._started_at = time.perf_counter()
        self._timers: dict[asyncio.Timeout, float] = {}
        if parent:
            parent._children.add(self)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._started_at

    @property
    def is_stopped(self) -> bool:
        return self.is_cancelled or self.loop.time() >= self.deadline

    def set_max_seconds(self, max_seconds: float) -> None:
        """Call before `start_clock`."""
        self._max_seconds = max_seconds

    def apply_tool_timeout(self, timeout: float) -> None:
        if timeout < self._max_seconds:
            self._max_seconds, self._limit_name = timeout, "its timeout as a tool"

    def start_clock(self, elapsed_seconds: float) -> None:
        self._started_at = time.perf_counter() - elapsed_seconds
        parent_deadline = self._parent.deadline if self._parent else math.inf
        self.deadline = min(self.loop.time() + self._max_seconds - elapsed_seconds, parent_deadline)

    def cancel(self) -> None:
        """Interrupt whatever the run is awaiting. Call it on the run's event loop."""
        self.is_cancelled = True
        for timer, grace_seconds in self._timers.items():
            if not timer.expired():
                timer.reschedule(self.loop.time() + grace_seconds)
        for child in self._children:
            child.cancel()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise self.create_halt()

    async def run_with_deadline(self, work: Callable[[], Awaitable[T]], *, grace_seconds: float = 0) -> T:
        """Await `work`, and raise RunHalted `grace_seconds` after the deadline or a cancellation."""
        if not grace_seconds:
            self.raise_if_stopped()
        stops_at = self.loop.time() if self.is_stopped else self.deadline
        try:
            async with asyncio.timeout_at(stops_at + grace_seconds) as timer:
                self._timers[timer] = grace_seconds
                return await work()
        except TimeoutError:
            if timer.expired():
                raise self.create_halt() from None
            raise
        finally:
            del self._timers[timer]

    def create_halt(self) -> RunHalted:
        if self.is_cancelled:
            return RunHalted("cancelled", "The run was cancelled.")
        if self._parent and self.deadline == self._parent.deadline:
            return self._parent.create_halt()
        return RunHalted("deadline", f"The run used up its {self._max_seconds:g} seconds ({self._limit_name}).")
