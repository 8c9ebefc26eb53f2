"""Many runs share a provider's rate limit, and many event loops leak no sockets."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.provider import call, rate_limit


@pytest.mark.timeout(120)
async def test_200_runs_finish_at_10_requests_per_second(harness):
    harness.provider.script(lambda _: "Done.").requests_per_second = 10
    first, second = harness.create_agent(), harness.create_agent()
    results, outputs = await asyncio.gather(
        asyncio.gather(*(first.arun("Go") for _ in range(100))),
        asyncio.gather(*(second.graph.ainvoke({"input": "Go"}) for _ in range(100))),
    )
    assert {result.output for result in results} == {output["output"] for output in outputs} == {"Done."}
    assert harness.provider.rate_limited_count < 230


def test_limiter_is_shared_between_event_loops(harness):
    harness.provider.script(lambda _: "Done.").requests_per_second = 10
    agent = harness.create_agent()
    with ThreadPoolExecutor(30) as pool:
        results = list(pool.map(lambda _: asyncio.run(agent.arun("Go")), range(30)))
    assert {result.output for result in results} == {"Done."}
    assert harness.provider.rate_limited_count <= 25


def test_single_run_is_not_paced_after_its_retry(harness):
    times = []

    def reply(_):
        times.append(time.monotonic())
        return (
            rate_limit(0.1) if len(times) == 1 else call("read", path=f"/{len(times)}") if len(times) < 9 else "Done."
        )

    harness.run_script(reply)
    assert times[-1] - times[1] < 2


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # asyncio warns of each transport that a closed loop had.
@pytest.mark.parametrize("hosted", [False, True])
def test_event_loops_that_are_closed_by_hand_leak_no_sockets(harness, hosted, caplog):
    harness.provider.script(lambda _: "Done.")
    agent, descriptor_counts = harness.create_agent(), []
    for _ in range(25):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(agent.graph.ainvoke({"input": "Go"}) if hosted else agent.arun("Go"))
        loop.close()
        descriptor_counts.append(len(list(Path("/dev/fd").iterdir())))
    gc.collect()
    assert descriptor_counts[-1] <= descriptor_counts[2] + 3
    assert caplog.messages == []
