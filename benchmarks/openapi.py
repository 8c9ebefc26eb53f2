"""CPU seconds to build a tool for every operation in a large API description, against FastMCP's `from_openapi`.

OPENAPI_CORPUS names a directory of descriptions, whose counts.json gives the number of operations in each.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.harness import assert_equal, call_in_new_process, isolate_environment, print_table
from benchmarks.provider import start_provider

MIN_OPERATIONS = 100
MAX_SAMPLES = 11
TIME_BUDGET_SECONDS = 10
STRIPE = "stripe.yaml"
STRIPE_TOOLS = ["stripe.GetCustomers", "stripe.GetCharges", "stripe.PostRefunds"]


def start_cpu_timer() -> float:
    """Collect first, so that a full collection triggered by the imports is not charged to either contestant."""
    gc.collect()
    return time.process_time()


def load_loopwright(file: Path, url: str, cache: str) -> tuple[float, int]:
    """Return the CPU seconds and the tool count."""
    from loopwright.settings.openapi import OpenAPISettings
    from loopwright.tools.connections import build_readable_tools
    from loopwright.tools.openapi import OpenAPIConnection
    from loopwright.utils.secrets import SecretRedactor

    os.environ["XDG_CACHE_HOME"] = cache
    settings = OpenAPISettings(openapi=file.name, base_url=url)
    started = start_cpu_timer()
    connection = OpenAPIConnection("api", settings, directory=file.parent, root=file.parent, secrets=SecretRedactor())
    tools = build_readable_tools(connection, [operation.id for operation in connection.operations], [])
    gc.collect(0)  # Include the collection that was deferred while the collector was disabled.
    return time.process_time() - started, len(tools)


def load_fastmcp(file: Path, url: str) -> tuple[float, int]:
    import fastmcp.server.providers.openapi
    import httpx2
    import yaml

    logging.disable()
    client = httpx2.AsyncClient(base_url=url)
    started = start_cpu_timer()
    text = file.read_text()
    description = json.loads(text) if file.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    try:
        server = fastmcp.FastMCP.from_openapi(description, client)
    except ValueError:
        return 0.0, 0
    return time.process_time() - started, len(asyncio.run(server.list_tools()))


def start_stripe_agent(file: Path, url: str, cache: str) -> float:
    from loopwright import Agent

    os.environ["XDG_CACHE_HOME"] = cache
    started = time.process_time()
    Agent(instructions="Help.", connections={"stripe": {"openapi": str(file), "base_url": url}}, tools=STRIPE_TOOLS)
    return time.process_time() - started


def compare_load_times(file: Path, operations: int, url: str) -> list[object]:
    loopwright_times, fastmcp_times = [], []
    while len(loopwright_times) < MAX_SAMPLES and sum(fastmcp_times) < TIME_BUDGET_SECONDS:
        with TemporaryDirectory() as empty_cache:
            seconds, tools = call_in_new_process(load_loopwright, file, url, empty_cache)
        assert_equal(f"Tools from {file.name}", tools, operations)
        loopwright_times.append(seconds)
        seconds, fastmcp_tools = call_in_new_process(load_fastmcp, file, url)
        fastmcp_times.append(seconds)
    loopwright_seconds, fastmcp_seconds = median(loopwright_times), median(fastmcp_times)
    if not fastmcp_tools:
        return [file.stem, operations, f"{loopwright_seconds:.3f}", "refuses it", ""]
    assert_equal(f"FastMCP's tools from {file.name}", fastmcp_tools, operations)
    return [
        file.stem,
        operations,
        f"{loopwright_seconds:.3f}",
        f"{fastmcp_seconds:.3f}",
        f"{fastmcp_seconds / loopwright_seconds:.1f}x",
    ]


def measure_stripe_startup(file: Path, url: str) -> list[object]:
    with TemporaryDirectory() as cache:
        first, *later = (call_in_new_process(start_stripe_agent, file, url, cache) for _ in range(4))
    return ["Three Stripe operations", first, median(later)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.openapi", description=__doc__)
    parser.add_argument("names", nargs="*", help="files in the corpus; default: all of 100 operations or more")
    names = parser.parse_args().names
    if not os.environ.get("OPENAPI_CORPUS"):
        parser.error("set OPENAPI_CORPUS to the directory of descriptions")
    corpus = Path(os.environ["OPENAPI_CORPUS"].split(os.pathsep)[0]).resolve()
    counts = json.loads((corpus / "counts.json").read_text())
    names = names or [name for name, count in counts.items() if count >= MIN_OPERATIONS]
    isolate_environment()
    with start_provider() as url:
        rows = (compare_load_times(corpus / name, counts[name], url) for name in names)
        print_table(["Description", "Operations", "Loopwright, s", "FastMCP, s", "FastMCP / Loopwright"], rows)
        if STRIPE in names:
            print()
            print_table(["Agent", "First start, s", "Once cached, s"], [measure_stripe_startup(corpus / STRIPE, url)])


if __name__ == "__main__":
    main()
