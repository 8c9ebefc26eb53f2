"""Client CPU milliseconds for one run: Loopwright, its peers and a bare HTTP loop, on nine workloads."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

from benchmarks.contestants import CONTESTANTS
from benchmarks.harness import isolate_environment, open_worker_process, print_table
from benchmarks.provider import start_provider
from benchmarks.workloads import MEDIAN_TURN, WORKLOADS, Workload, measure_sample, start_workload


def measure_workload(workload: Workload, workers: dict[str, Callable], url: str, directory: Path) -> dict[str, float]:
    """Return each contestant's median. Samples are interleaved, so that a change in load affects all equally."""
    if workload.durable_writes:
        workers = {name: call for name, call in workers.items() if CONTESTANTS[name].supports_durable_writes}
    directory.mkdir()
    for name, call in workers.items():
        call(start_workload, name, workload, url, directory)
    samples = [
        {name: call(measure_sample, workload.runs_per_sample) for name, call in workers.items()}
        for _ in range(workload.sample_count)
    ]
    return {name: median(sample[name] for sample in samples) for name in workers}


def iter_rows(workloads: dict[str, Workload], names: list[str], compared: list[str]) -> Iterator[list[object]]:
    """Yield the times of `names`, then the fastest peer's time divided by that of each name in `compared`."""
    all_ratios = []
    with ExitStack() as stack:
        directory, url = Path(stack.enter_context(TemporaryDirectory())), stack.enter_context(start_provider())
        workers = {name: stack.enter_context(open_worker_process()) for name in names}
        for key, workload in workloads.items():
            times = measure_workload(workload, workers, url, directory / key)
            peer_times = [time for name, time in times.items() if CONTESTANTS[name].role == "peer"]
            ratios = [min(peer_times) / times[name] for name in compared if peer_times]
            if ratios and not workload.durable_writes:  # Only one peer runs that workload.
                all_ratios.append(ratios)
            cells = [f"{ratio:.1f}x" for ratio in ratios] or ["-"] * len(compared)
            yield [workload.title, *(times.get(name, "-") for name in names), *cells]
    if all_ratios:
        means = (f"**{geometric_mean(column):.1f}x**" for column in zip(*all_ratios, strict=True))
        yield ["Geometric mean, without durable writes", *[""] * len(names), *means]


def main() -> None:
    defaults = [name for name, contestant in CONTESTANTS.items() if contestant.role != "variant"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("-c", "--contestants", nargs="+", choices=CONTESTANTS, default=defaults)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-n", "--samples", type=int, help="samples per workload; default: 15, history 9, concurrent 3")
    parser.add_argument("--async-tools", action="store_true", help="give every contestant async tools, not sync ones")
    options = parser.parse_args()
    workloads = {key: replace(WORKLOADS[key], async_tools=options.async_tools) for key in options.workloads}
    if options.samples is not None:
        workloads = {key: replace(workload, sample_count=options.samples) for key, workload in workloads.items()}
        if options.samples < 1:
            parser.error(f"--samples must be at least 1, got {options.samples}")
        if any(workload.count_warmup_runs() < 1 for workload in workloads.values()):
            parser.error(f"--samples {options.samples} is too many to center `history` on turn {MEDIAN_TURN}")
    isolate_environment()
    names = [name for name in CONTESTANTS if name in options.contestants]
    has_peer = any(CONTESTANTS[name].role == "peer" for name in names)
    compared = [name for name in names if has_peer and CONTESTANTS[name].role in ("loopwright", "variant")]
    headings = [CONTESTANTS[name].title for name in names] + [
        f"Fastest peer / {CONTESTANTS[name].title}" for name in compared
    ]
    print_table(["Workload", *headings], iter_rows(workloads, names, compared))


if __name__ == "__main__":
    main()
