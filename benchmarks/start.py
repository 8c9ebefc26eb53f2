"""Wall seconds from launching a process to its first result, and for `loopwright --help`."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import assert_equal, isolate_environment, print_table
from benchmarks.provider import Script, start_provider

SAMPLE_COUNT = 7
SCRIPT = Script(rounds=1)
FIRST_RESULT_PROGRAM = """
import asyncio, sys
from benchmarks.contestants import AgentConfig, build_contestant
from benchmarks.workloads import build_tools

async def main(name, url, prompt):
    run = await build_contestant(name, AgentConfig(url, build_tools(5)))
    print(await run(prompt, "key"), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def time_until_output(expected: str, command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        found = any(expected in line for line in process.stdout)
        seconds = time.perf_counter() - started
        process.stdout.read()
    assert_equal(f"{expected} in the output of {command}", (found, process.returncode), (True, 0))
    return seconds


def main() -> None:
    isolate_environment()
    with start_provider() as url:
        python = [sys.executable, "-c", FIRST_RESULT_PROGRAM]
        starts = {
            "First result, create_agent": (SCRIPT.build_answer(), [*python, "create_agent", url, SCRIPT.prompt]),
            "First result, Loopwright": (SCRIPT.build_answer(), [*python, "loopwright_undeclared", url, SCRIPT.prompt]),
            "`loopwright --help`": ("demo", [str(Path(sys.executable).with_name("loopwright")), "--help"]),
        }
        samples = [{title: time_until_output(*start) for title, start in starts.items()} for _ in range(SAMPLE_COUNT)]
    print_table(
        ["Start", "Seconds"], [[title, f"{median(sample[title] for sample in samples):.2f}"] for title in starts]
    )


if __name__ == "__main__":
    main()
