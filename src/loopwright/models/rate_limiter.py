"""Paces the requests of all runs in this process that share a provider's rate limit."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Hashable
from weakref import WeakValueDictionary

MAX_TRACKED_REQUESTS = 2000
MIN_WINDOW_SECONDS = 1.0


class RateLimiter:
    """Delays nothing until a 429. Then it queues every request, and releases them at the rate that was accepted.

    The limit lapses once the queue is empty. Callers may be on different threads and event loops.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._send_times: deque[float] = deque(maxlen=MAX_TRACKED_REQUESTS)
        self._waiter_count = 0
        self._paused_until = self._next_slot = self._min_rate = 0.0
        self._accepted_rate = 1.0
        self._window_seconds = MIN_WINDOW_SECONDS

    @property
    def is_limiting(self) -> bool:
        return bool(self._waiter_count) or time.monotonic() < self._paused_until

    def record_request(self) -> float:
        """Count a request that is about to be sent, and return the time."""
        with self._lock:
            self._send_times.append(now := time.monotonic())
        return now

    def record_rejection(self, sent_at: float, delay: float) -> None:
        """The request of `sent_at` got a 429: pause for `delay` seconds, and measure the rate that was accepted."""
        with self._lock:
            now = time.monotonic()
            if now >= self._paused_until:  # A spurious 429 at most halves the rate of a queue.
                self._min_rate = self._compute_rate(now) / 2 if self._waiter_count else 0
            if sent_at in self._send_times:
                self._send_times.remove(sent_at)
            window = self._window_seconds = max(delay, MIN_WINDOW_SECONDS)
            accepted_count = sum(send_time > now - window for send_time in self._send_times)
            self._accepted_rate = max(max(accepted_count, 1) / window, self._min_rate)
            self._paused_until = self._next_slot = max(self._paused_until, now + delay)

    async def wait_for_slot(self) -> None:
        with self._lock:
            if not self._waiter_count:  # Cancelled waiters leave unused slots.
                self._next_slot = self._paused_until
            self._waiter_count += 1
        try:
            paused_until = None
            while paused_until != self._paused_until:  # A new pause voids the slots that were reserved before it.
                paused_until = self._paused_until
                await asyncio.sleep(paused_until - time.monotonic())
                if paused_until == self._paused_until:
                    await asyncio.sleep(self._reserve_slot() - time.monotonic())
        finally:
            with self._lock:
                self._waiter_count -= 1

    def _reserve_slot(self) -> float:
        with self._lock:
            slot = max(self._next_slot, time.monotonic())
            self._next_slot = slot + 1 / self._compute_rate(slot)
        return slot

    def _compute_rate(self, at: float) -> float:
        """Stay just below the accepted rate at first, then probe for a higher one, as TCP's CUBIC does."""
        window_count = (at - self._paused_until) / self._window_seconds
        return self._accepted_rate * (0.9 + (window_count / 12) ** 3)


_limiters: WeakValueDictionary[Hashable, RateLimiter] = WeakValueDictionary()
_registry_lock = threading.Lock()


def get_rate_limiter(key: Hashable) -> RateLimiter:
    with _registry_lock:
        return _limiters.setdefault(key, RateLimiter())
