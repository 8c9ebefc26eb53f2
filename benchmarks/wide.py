"""CPU milliseconds for each entry point, at a typical size and at ten times that, with default storage."""

import argparse
import json
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from starlette.testclient import TestClient

from benchmarks.contestants.loopwright import build_settings
from benchmarks.harness import assert_equal, isolate_environment, print_table
from benchmarks.provider import Script, start_provider
from benchmarks.workloads import build_tools
from loopwright import Agent, tool
from loopwright.inspector import create_app

LOOPWRIGHT = str(Path(sys.executable).with_name("loopwright"))
SAMPLE_COUNT = 3
REPETITIONS = 5
Job = Callable[[], None]


@dataclass(frozen=True)
class Scenario:
    title: str
    unit: str
    base_size: int
    prepare: Callable[[str, int], Any]
    """Takes the provider's URL and a size, and returns a context manager that yields the job."""


SCENARIOS: dict[str, Scenario] = {}
servers: list[subprocess.Popen] = []
"""The running servers, whose CPU time is included."""


def register_scenario(title: str, base_size: int, unit: str) -> Callable:
    def register_factory(prepare: Callable[[str, int], Iterator[Job]]) -> None:
        SCENARIOS[prepare.__name__.removeprefix("prepare_")] = Scenario(title, unit, base_size, contextmanager(prepare))

    return register_factory


@register_scenario("`run`, the sync API", 5, "rounds")
def prepare_sync(url: str, rounds: int) -> Iterator[Job]:
    yield _build_run_job(_build_agent(url), Script(rounds=rounds))


@register_scenario("`agent.graph.invoke`", 5, "rounds")
def prepare_graph(url: str, rounds: int) -> Iterator[Job]:
    compiled, script = _build_agent(url).graph, Script(rounds=rounds)
    yield lambda: assert_equal("The answer", compiled.invoke({"input": script.prompt})["output"], script.build_answer())


@register_scenario("`loopwright run`, with its start", 5, "rounds")
def prepare_cli(url: str, rounds: int) -> Iterator[Job]:
    script = Script(rounds=rounds, tool="api_look_up")
    command = [LOOPWRIGHT, "run", _write_agent_file(url), script.prompt]
    yield lambda: assert_equal("The answer", _run_command(command), script.build_answer())


@register_scenario("`loopwright serve`, one run", 5, "rounds")
def prepare_server(url: str, rounds: int) -> Iterator[Job]:
    script = Script(rounds=rounds, tool="api_look_up")
    request = {"assistant_id": "agent", "input": {"input": script.prompt}}
    with _start_server(_write_agent_file(url)) as client:
        yield lambda: assert_equal(
            "The answer", client.post("/runs/wait", json=request).json()["output"], script.build_answer()
        )


@register_scenario("5 OpenAPI calls", 1000, "rows in each result")
def prepare_openapi(url: str, rows: int) -> Iterator[Job]:
    yield _build_run_job(Agent.from_file(_write_agent_file(url, rows)), Script(rounds=5, tool="api_look_up"))


@register_scenario("5 MCP calls", 1000, "rows in each result")
def prepare_mcp(url: str, rows: int) -> Iterator[Job]:
    launch = {"command": sys.executable, "args": ["-P", str(Path(__file__).with_name("mcp_server.py")), str(rows)]}
    with _build_agent(url, connections={"api": {"mcp": launch}}, tools=["api.look_up"]) as agent:
        yield _build_run_job(agent, Script(rounds=5, tool="api_look_up"))


@register_scenario("Pause and resume", 5, "approvals")
def prepare_approvals(url: str, calls: int) -> Iterator[Job]:
    agent, script = _build_agent(url, tools=[tool(build_tools(1)[0], side_effect="destructive")]), Script(1, calls)

    def pause_and_resume() -> None:
        paused = agent.run(script.prompt)
        assert_equal(
            "The answer", agent.resume(paused.run_id, [{"type": "approve"}] * calls).output, script.build_answer()
        )

    yield pause_and_resume


@register_scenario("Sub-agents", 5, "at once")
def prepare_subagents(url: str, calls: int) -> Iterator[Job]:
    subagent = _build_agent(url, name="subagent", description="Looks records up.")
    yield _build_run_job(
        _build_agent(url, tools=[subagent]), Script(1, calls, tool="subagent", task=Script(rounds=1).prompt)
    )


@register_scenario("Structured output", 1000, "items")
def prepare_structured(url: str, words: int) -> Iterator[Job]:
    schema = {"type": "object", "properties": {"words": {"type": "array", "items": {"type": "string"}}}}
    agent, script = _build_agent(url, output_schema=schema), Script(words=words, structured=True)
    yield lambda: assert_equal("The output", agent.run(script.prompt).output, {"words": script.build_answer().split()})


@register_scenario("Reading a timeline", 5, "rounds")
def prepare_timeline(url: str, rounds: int) -> Iterator[Job]:
    agent = _build_agent(url)
    run_id = agent.run(Script(rounds=rounds).prompt).run_id
    yield lambda: assert_equal("Calls", sum(event.type == "tool_finished" for event in agent.timeline(run_id)), rounds)


@register_scenario("The Inspector's page for a run", 5, "rounds")
def prepare_run_page(url: str, rounds: int) -> Iterator[Job]:
    run_id = Agent.from_file(_write_agent_file(url)).run(Script(rounds=rounds, tool="api_look_up").prompt).run_id
    yield _build_page_job(f"/run?id={run_id}", f"record-{rounds - 1}-0")


@register_scenario("The Inspector's list of runs", 100, "runs stored")
def prepare_list_page(url: str, runs: int) -> Iterator[Job]:
    agent = Agent.from_file(_write_agent_file(url))
    run_ids = [agent.run(Script().prompt).run_id for _ in range(runs)]
    yield _build_page_job("/", run_ids[-1])


def _build_unbounded_settings(url: str) -> dict[str, Any]:
    return build_settings(url) | {"max_iterations": 1000, "iteration_ceiling": 1000}


def _build_agent(url: str, **changes: Any) -> Agent:
    return Agent(**_build_unbounded_settings(url) | {"tools": build_tools(5, result_bytes=500)} | changes)


def _write_agent_file(url: str, rows: int = 20) -> str:
    key = {"name": "key", "in": "path", "required": True, "schema": {"type": "string"}}
    paths = {"/records/{key}": {"get": {"operationId": "look_up", "parameters": [key]}}}
    Path("api.json").write_text(json.dumps({"openapi": "3.1.0", "info": {"title": "Records"}, "paths": paths}))
    connections = {"api": {"openapi": "api.json", "base_url": f"{url}/api/{rows}"}}
    Path("agent.yaml").write_text(
        json.dumps(_build_unbounded_settings(url) | {"connections": connections, "tools": ["api.look_up"]})
    )
    return "agent.yaml"


def _build_run_job(agent: Agent, script: Script) -> Job:
    return lambda: assert_equal("The answer", agent.run(script.prompt).output, script.build_answer())


def _build_page_job(path: str, expected: str) -> Job:
    client = TestClient(create_app(Path.cwd(), token="benchmark"), "http://127.0.0.1")
    client.get("/?token=benchmark")
    return lambda: assert_equal(f"{expected} on {path}", expected in client.get(path).text, True)


def _run_command(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def _start_server(file: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [LOOPWRIGHT, "serve", file, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        servers.append(process)
        try:
            assert_equal("The server's start", any(line.startswith(b"Inspector:") for line in process.stdout), True)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
                yield client
        finally:
            servers.remove(process)
            process.kill()


def read_cpu_seconds() -> float:
    """Sum this process, its finished commands and its LangGraph server, but not the provider or MCP servers."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    pids = [str(server.pid) for server in servers]
    # The LangGraph server keeps its threads and queue in a child process.
    pids += [child for pid in pids for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    threads = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    server_seconds = sum(int(file.read_text().split()[0]) for file in threads) / 1e9
    return time.process_time() + commands.ru_utime + commands.ru_stime + server_seconds


def measure_job(scenario: Scenario, url: str, size: int) -> float:
    samples = []
    with TemporaryDirectory() as project, chdir(project), scenario.prepare(url, size) as job:
        job()
        for _ in range(SAMPLE_COUNT):
            started = read_cpu_seconds()
            job()
            samples.append((read_cpu_seconds() - started) * 1000)
    return median(samples)


def build_row(scenario: Scenario, url: str) -> list[object]:
    """Interleave the two sizes, so that a change in load affects both equally."""
    samples = [
        [measure_job(scenario, url, scenario.base_size * factor) for factor in (1, 10)] for _ in range(REPETITIONS)
    ]
    base, large = map(median, zip(*samples, strict=True))
    return [scenario.title, f"{scenario.base_size:,} {scenario.unit}", base, large, f"{large / base:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=__doc__)
    parser.add_argument("-s", "--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    names = parser.parse_args().scenarios
    isolate_environment()
    with start_provider() as url:
        rows = (build_row(SCENARIOS[name], url) for name in names)
        print_table(["Job", "Usual size", "Usual, ms", "Ten times the size, ms", "Growth"], rows)


if __name__ == "__main__":
    main()
