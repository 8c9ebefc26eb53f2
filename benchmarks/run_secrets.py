"""CPU milliseconds for a run that calls an HTTP API with each user's token, against one with a fixed token."""

import argparse
import asyncio
import time
from collections.abc import Iterator
from itertools import count
from secrets import token_urlsafe
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.contestants.loopwright import build_settings
from benchmarks.harness import assert_equal, isolate_environment, print_table
from benchmarks.provider import Script, start_provider
from loopwright import Agent

SCRIPT = Script(rounds=5, tool="api_get_record")
RUNS_PER_SAMPLE = 20
TEMPLATE = "{{secrets.token}}"

user_ids = count()


async def fetch_secrets(user: str, variables: dict[str, Any]) -> dict[str, str]:
    return {"token": token_urlsafe()}


def fetch_secrets_sync(user: str, variables: dict[str, Any]) -> dict[str, str]:
    return {"token": token_urlsafe()}


VARIANTS = {
    "Fixed token": (token_urlsafe(), None),
    "`secrets`": (TEMPLATE, None),
    "Async provider": (TEMPLATE, fetch_secrets),
    "Sync provider": (TEMPLATE, fetch_secrets_sync),
}


def build_agent(url: str, storage: str | None, token: str, provider: Any) -> Agent:
    operations = {"get_record": {"path": "/records/{key}"}}
    api = {"base_url": f"{url}/api/3", "auth": {"type": "bearer", "token": token}, "operations": operations}
    settings = build_settings(url) | {"storage": storage, "secrets_provider": provider}
    return Agent(connections={"api": {"http": api}}, tools=["api.get_record"], **settings)


async def measure_sample(agent: Agent) -> float:
    """Every run has a new user and a new token, so that no cache helps."""
    passes_secrets = agent.definition.secret_names and not agent.settings.secrets_provider
    started = time.process_time()
    for _ in range(RUNS_PER_SAMPLE):
        secrets = {"token": token_urlsafe()} if passes_secrets else None
        result = await agent.arun(SCRIPT.prompt, user=f"user-{next(user_ids)}", secrets=secrets)
        assert_equal("the answer", result.output, SCRIPT.build_answer())
    return (time.process_time() - started) * 1000 / RUNS_PER_SAMPLE


async def measure_variants(url: str, storage: str | None, sample_count: int) -> list[float]:
    """Return each variant's median. Samples are interleaved, and the first of each is a warm-up."""
    agents = [build_agent(url, storage, *variant) for variant in VARIANTS.values()]
    samples = [[await measure_sample(agent) for agent in agents] for _ in range(sample_count + 1)]
    for agent in agents:
        agent.close()
    return [median(column) for column in zip(*samples[1:], strict=True)]


def iter_rows(sample_count: int) -> Iterator[list[object]]:
    with start_provider() as url, TemporaryDirectory() as directory:
        for title, storage in {"No storage": None, "SQLite": f"sqlite:///{directory}/state.db"}.items():
            baseline, *others = asyncio.run(measure_variants(url, storage, sample_count))
            yield [title, f"{baseline:.2f}", *(f"{other:.2f} ({other / baseline - 1:+.0%})" for other in others)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.run_secrets", description=__doc__)
    parser.add_argument("-n", "--samples", type=int, default=15, help="samples per variant; default: 15")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error(f"--samples must be at least 1, got {options.samples}")
    isolate_environment()
    print_table(["5 API calls", *VARIANTS], iter_rows(options.samples))


if __name__ == "__main__":
    main()
