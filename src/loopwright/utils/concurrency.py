"""Running async code from sync code, and sync code from async code."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread

T = TypeVar("T")

CLEANUP_TIMEOUT_SECONDS = 5


class BackgroundLoop:
    """An event loop that starts on first use. At exit its tasks are cancelled and get `exit_timeout` to clean up.

    AnyIO's BlockingPortal cannot replace it: a SystemExit in one task stops the portal for every caller, a forked
    child inherits a portal without a thread, and leaving one joins its thread with no timeout.
    """

    _loop: asyncio.AbstractEventLoop | None

    def __init__(self, thread_name: str, exit_timeout: float) -> None:
        self._thread_name = thread_name
        self._exit_timeout = exit_timeout
        self._reset()
        if hasattr(os, "register_at_fork"):  # A forked child inherits the loop but not its thread.
            os.register_at_fork(after_in_child=self._reset)

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread().name == self._thread_name

    def submit_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule `coroutine` from any thread, with the caller's context variables."""
        with self._start_lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_forever, args=(self._loop,), name=self._thread_name, daemon=True).start()
                atexit.register(self._shut_down)
        return asyncio.run_coroutine_threadsafe(self._run_tracked(coroutine), self._loop)

    def create_detached_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that outlives its caller and inherits no context variables. Call only on this loop."""
        return self._track_task(asyncio.create_task(coroutine, context=Context()))

    def _reset(self) -> None:
        self._start_lock = threading.Lock()
        self._loop = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def _track_task(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_tracked(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._track_task(task)
        return await coroutine

    def _shut_down(self) -> None:
        if self._loop:
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._cancel_tasks(), self._loop).result(self._exit_timeout)

    async def _cancel_tasks(self) -> None:
        """Cancel abandoned tasks, such as that of a partly read stream, then close the HTTP sessions."""
        for task in self._tasks:
            if not task.cancelling():  # A second cancellation would interrupt its cleanup.
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.get_running_loop().shutdown_asyncgens()


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These two stop a loop. The task that raised one passes it to its own caller, and other tasks must continue.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


_agent_loop = BackgroundLoop("loopwright", CLEANUP_TIMEOUT_SECONDS)
submit_coroutine = _agent_loop.submit_coroutine


@contextmanager
def run_in_background(coroutine: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run `coroutine` on the agents' loop. Leaving early, by Ctrl-C too, cancels it and waits for its cleanup."""
    if _agent_loop.is_current_thread:
        coroutine.close()
        raise RuntimeError("A blocking call inside an async tool would hang the run. Await arun() instead of run().")
    finished = threading.Event()

    async def run_and_signal() -> T:
        try:
            return await coroutine
        finally:
            finished.set()

    future = submit_coroutine(run_and_signal())
    try:
        yield future
    finally:
        # The garbage collector may close a stream on any thread.
        if future.cancel() and not _agent_loop.is_current_thread:
            finished.wait(CLEANUP_TIMEOUT_SECONDS)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    with run_in_background(coroutine) as future:
        return future.result()


_thread_tracker: ContextVar[tuple[list[str], str] | None] = ContextVar("thread_tracker", default=None)


@contextmanager
def track_threads(running: list[str], label: str) -> Iterator[None]:
    """Keep `label` in `running` for as long as a function that `run_in_thread` starts in this block runs."""
    token = _thread_tracker.set((running, label))
    try:
        yield
    finally:
        _thread_tracker.reset(token)


async def run_in_thread(function: Callable[[], T]) -> T:
    """Run `function` with the caller's context variables. Cancellation abandons it: a thread cannot be stopped."""
    running, label = _thread_tracker.get() or ([], "")

    def call_tracked() -> T:
        running.append(label)
        try:
            return function()
        finally:
            running.remove(label)

    # Not asyncio.to_thread: a few hung calls fill its executor, which is also joined at exit. AnyIO's workers are
    # daemon threads, and with one limiter per call no call waits for another.
    return await to_thread.run_sync(call_tracked, abandon_on_cancel=True, limiter=CapacityLimiter(1))
