"""Shared by the benchmarks: worker processes with telemetry off, assertions and Markdown tables."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def isolate_environment() -> None:
    """Disable telemetry and the user's storage setting, in this process and its children."""
    os.environ.update(TELEMETRY_OFF)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every startup time would include compilation.
    for name in list(os.environ):
        if name.startswith("OTEL_") or name == "LOOPWRIGHT_STORAGE":
            del os.environ[name]


@contextmanager
def open_worker_process() -> Iterator[Callable[..., Any]]:
    """Yield a function that calls its arguments in one new process."""
    existing = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            yield lambda function, *arguments: pool.submit(function, *arguments).result()
        finally:
            for process in set(multiprocessing.active_children()) - existing:
                process.kill()  # A peer's open database would block its exit.


def call_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with open_worker_process() as call:
        return call(function, *arguments)


def assert_equal(label: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"{label}: expected {expected!r:.200}, got {actual!r:.200}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as `rows` yields it."""
    print("|", " | ".join(headings), "|")
    print("|---" * len(headings) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(map(_format_cell, row)), "|", flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{2 if value < 1 else 1 if value < 100 else 0}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
