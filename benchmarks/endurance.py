"""Sequential runs, concurrent runs, and many turns on one key, all with default storage and undeclared tools."""

import argparse
import asyncio
import gc
import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contestants import AgentConfig, build_contestant
from benchmarks.contestants.loopwright import build_settings
from benchmarks.harness import assert_equal, call_in_new_process, isolate_environment, print_table
from benchmarks.provider import Script, start_provider
from benchmarks.workloads import build_tools, executed_calls
from loopwright import Agent

SEQUENTIAL_RUNS = 10_000
CONCURRENT_RUNS = 1000
TURN_COUNT = 200
Row = list[str]


async def run_sequentially(url: str) -> list[Row]:
    agent, script, readings = Agent(tools=build_tools(5), **build_settings(url)), Script(rounds=1), {}
    for run_count in range(1, SEQUENTIAL_RUNS + 1):
        assert_equal("The answer", (await agent.arun(script.prompt)).output, script.build_answer())
        executed_calls.clear()
        if run_count in (SEQUENTIAL_RUNS // 10, SEQUENTIAL_RUNS):
            gc.collect()
            readings[run_count] = f"{_read_resident_bytes() / 1e6:.1f} MB resident, {_count_open_files()} open files"
    return [[f"After {run_count:,} runs in one process", reading] for run_count, reading in readings.items()]


async def run_concurrently(url: str) -> list[Row]:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(4 * CONCURRENT_RUNS, hard_limit), hard_limit)
    )  # One connection per run.
    agent, script = Agent(tools=build_tools(5), **build_settings(url)), Script(rounds=5)
    started = time.perf_counter()
    results = await asyncio.gather(*(agent.arun(script.prompt) for _ in range(CONCURRENT_RUNS)))
    seconds = time.perf_counter() - started
    assert_equal("The answers", {result.output for result in results}, {script.build_answer()})
    assert_equal("Tool calls", len(executed_calls), CONCURRENT_RUNS * script.tool_calls)
    assert_equal("The last events", {agent.timeline(result.run_id)[-1].type for result in results}, {"run_finished"})
    return [[f"{CONCURRENT_RUNS:,} runs of 5 rounds at once", f"All complete and stored in {seconds:.1f} s"]]


async def measure_loopwright_storage(url: str) -> list[Row]:
    agent, script = (
        Agent(name="desk", memory_key="customer", tools=build_tools(5), **build_settings(url)),
        Script(rounds=1),
    )
    for turn in range(TURN_COUNT):
        answer = script.build_answer(earlier_turns=min(turn, agent.settings.memory_window))
        assert_equal("The answer", (await agent.arun(script.prompt)).output, answer)
    return [[f"Storage after {TURN_COUNT} turns on one key, Loopwright", _format_disk_usage()]]


async def measure_create_agent_storage(url: str) -> list[Row]:
    run, script = (
        await build_contestant("create_agent", AgentConfig(url, build_tools(5), database=Path("state.db"))),
        Script(rounds=1),
    )
    for turn in range(TURN_COUNT):
        assert_equal("The answer", await run(script.prompt, "customer"), script.build_answer(earlier_turns=turn))
    return [[f"Storage after {TURN_COUNT} turns on one key, create_agent", _format_disk_usage()]]


TRIALS = {
    "sequential": [run_sequentially],
    "concurrent": [run_concurrently],
    "turns": [measure_loopwright_storage, measure_create_agent_storage],
}


def _read_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _count_open_files() -> int:
    return len(list(Path("/proc/self/fd").iterdir()))


def _format_disk_usage() -> str:
    """Call while the database is open, so that its write-ahead log counts."""
    return f"{sum(file.stat().st_size for file in Path().rglob('*') if file.is_file()) / 1e6:.1f} MB"


def _run_in_empty_project(trial, url: str) -> list[Row]:
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        return asyncio.run(trial(url))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("-t", "--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    trials = [trial for name in parser.parse_args().trials for trial in TRIALS[name]]
    isolate_environment()
    with start_provider() as url:
        rows = (row for trial in trials for row in call_in_new_process(_run_in_empty_project, trial, url))
        print_table(["Trial", "Result"], rows)


if __name__ == "__main__":
    main()
