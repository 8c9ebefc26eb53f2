"""The nine workloads, their tools, and the runner that times one in a contestant's worker process."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Literal

from benchmarks.contestants import AgentConfig, build_contestant
from benchmarks.harness import assert_equal
from benchmarks.provider import Script

MEDIAN_TURN = 60
executed_calls: list[str] = []


@dataclass(frozen=True)
class Workload:
    title: str
    script: Script
    tool_count: int = 5
    result_bytes: int = 50
    async_tools: bool = False
    streams: bool = False
    memory: Literal["new key", "one key"] | None = None
    durable_writes: bool = False
    concurrency: int = 1
    warmup_runs: int = 3
    sample_count: int = 15
    runs_per_sample: int = 5

    def count_warmup_runs(self) -> int:
        """On one key, every run lengthens the history, so the warm-up centers the samples on MEDIAN_TURN."""
        if self.memory == "one key":
            return MEDIAN_TURN - (self.sample_count * self.runs_per_sample + 1) // 2
        return self.warmup_runs


WORKLOADS = {
    "rounds": Workload("5 tool rounds, 5 tools", Script(rounds=5)),
    "long": Workload("22 rounds, 2 KB results", Script(rounds=22), result_bytes=2000, runs_per_sample=2),
    "tools": Workload("5 rounds, 100 tools", Script(rounds=5), tool_count=100, runs_per_sample=3),
    "parallel": Workload("8 parallel calls", Script(rounds=1, calls=8)),
    "stream": Workload("500 streamed tokens", Script(words=500), streams=True, runs_per_sample=3),
    "memory": Workload("5 rounds with SQLite memory", Script(rounds=5), memory="new key"),
    "history": Workload("60th turn on one key", Script(rounds=1), memory="one key", sample_count=9, runs_per_sample=3),
    "concurrent": Workload(
        "100 runs at once", Script(rounds=5), concurrency=100, warmup_runs=1, sample_count=3, runs_per_sample=1
    ),
    "writes": Workload("5 durable writes", Script(rounds=5), durable_writes=True),
}


class WorkloadRunner:
    def __init__(self, name: str, workload: Workload, url: str, directory: Path) -> None:
        self._name, self._workload, self._run_count = name, workload, 0
        database = directory / f"{name}.db" if workload.memory or workload.durable_writes else None
        tools = build_tools(workload.tool_count, workload.result_bytes)
        if workload.async_tools:
            tools = list(map(_make_async, tools))
        config = AgentConfig(url, tools, workload.streams, database, workload.durable_writes)
        self._loop = asyncio.new_event_loop()
        self._run_agent = self._loop.run_until_complete(build_contestant(name, config))

    def measure_runs(self, batch_count: int) -> float:
        """Return the mean CPU milliseconds of one run, in all threads."""
        executed_calls.clear()
        run_count, started = batch_count * self._workload.concurrency, time.process_time()
        self._loop.run_until_complete(self._run_batches(batch_count))
        elapsed = time.process_time() - started
        assert_equal(f"{self._name}'s tool calls", len(executed_calls), run_count * self._workload.script.tool_calls)
        return elapsed * 1000 / run_count

    async def _run_batches(self, batch_count: int) -> None:
        for _ in range(batch_count):
            await asyncio.gather(*(self._run_turn() for _ in range(self._workload.concurrency)))

    async def _run_turn(self) -> None:
        script, index = self._workload.script, self._run_count
        self._run_count += 1
        key, earlier_turns = ("customer", index) if self._workload.memory == "one key" else (f"customer-{index}", 0)
        answer = await self._run_agent(script.prompt, key)
        assert_equal(f"{self._name}'s answer", answer, script.build_answer(earlier_turns=earlier_turns))


_runners: list[WorkloadRunner] = []
"""State of the worker process. Earlier runners stay referenced, so that their finalizers are not timed."""


def start_workload(name: str, workload: Workload, url: str, directory: Path) -> None:
    _runners.append(WorkloadRunner(name, workload, url, directory))
    _runners[-1].measure_runs(workload.count_warmup_runs())


def measure_sample(batch_count: int) -> float:
    return _runners[-1].measure_runs(batch_count)


def build_tools(count: int, result_bytes: int = 50) -> list[Callable[..., str]]:
    return [_build_tool(f"look_up_{index}", result_bytes) for index in range(count)]


def _make_async(function: Callable[..., str]) -> Callable[..., Awaitable[str]]:
    async def call(*arguments: object, **keywords: object) -> str:
        return function(*arguments, **keywords)

    wraps(function)(call).__signature__ = signature(function)
    del call.__wrapped__  # A contestant that unwraps it would take it for a sync function.
    return call


def _build_tool(name: str, result_bytes: int) -> Callable[..., str]:
    def look_up(key: str, limit: int = 10, archived: bool = False) -> str:
        """Look a record up.

        Args:
            key: The record's key.
            limit: The most rows to return.
            archived: Whether to include archived rows.
        """
        executed_calls.append(key)
        return (f"{key} is open. " * result_bytes)[:result_bytes]

    look_up.__name__ = look_up.__qualname__ = name
    return look_up
