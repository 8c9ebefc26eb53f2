"""The charts above the list of runs."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from loopwright.inspector.project import MAX_RUNNING_RUNS, RunHistory
from loopwright.inspector.rendering import UNKNOWN, format_optional_cost
from loopwright.storage import Totals

MAX_COLUMNS = 120


class Period(NamedTuple):
    title: str
    unit: Literal["hour", "day"]
    column_count: int


PERIODS = {
    "30d": Period("Last 30 days", "day", 30),
    "24h": Period("Last 24 hours", "hour", 24),
    "90d": Period("Last 90 days", "day", 90),
}
_UNITS = {"hour": (3600, "%H:00 UTC"), "day": (86400, "%b %d")}


class Column(NamedTuple):
    time_label: str
    value_label: str
    height: float
    """As a percentage of the tallest column."""


@dataclass(frozen=True)
class Chart:
    title: str
    value_label: str
    """For the whole period."""
    peak: str
    columns: list[Column]


def _compute_cost(groups: list[Totals]) -> float | None:
    costs = [group.cost_usd for group in groups if group.cost_usd is not None]
    return sum(costs) if costs else None


def _compute_steps_per_run(groups: list[Totals]) -> float | None:
    return sum(group.iterations for group in groups) / sum(group.runs for group in groups) if groups else None


def _compute_error_rate(groups: list[Totals]) -> float | None:
    calls = sum(group.call_count for group in groups)
    return sum(group.tool_errors for group in groups) / calls if calls else None


_METRICS: list[tuple[str, Callable[[list[Totals]], float | None], Callable[[float], str]]] = [
    ("Cost", _compute_cost, format_optional_cost),
    ("Steps per run", _compute_steps_per_run, "{:.1f}".format),
    ("Tool error rate", _compute_error_rate, "{:.1%}".format),
]


def select_period(name: str, since: float | None, until: float | None) -> Period:
    """Return the period that covers the time range, or the one called `name` if the range has no start."""
    if since is None:
        return PERIODS.get(name, PERIODS["30d"])
    end = until or time.time()
    unit: Literal["hour", "day"] = "hour" if end - since <= 3 * 86400 else "day"
    seconds = _UNITS[unit][0]
    return Period("", unit, max(1, min(int((end - 0.001) // seconds - since // seconds) + 1, MAX_COLUMNS)))


def build_charts(history: RunHistory, period: Period, filters: dict[str, Any]) -> tuple[list[Chart], Counter[str]]:
    """Return the charts and the count of each outcome. A running or crashed run has no totals to chart."""
    seconds, time_format = _UNITS[period.unit]
    last = int(filters["until"] - 0.001 if filters["until"] else time.time()) // seconds * seconds
    starts = range(last - (period.column_count - 1) * seconds, last + 1, seconds)
    filters = filters | {"since": starts[0] if filters["since"] is None else filters["since"]}

    groups = history.query_storages(lambda storage: storage.runs.get_totals(period.unit, is_running=False, **filters))
    by_start = defaultdict(list)
    for group in groups:
        by_start[group.group].append(group)
    charts = []
    for title, compute_metric, format_metric in _METRICS:
        values = {start: compute_metric(by_start[start]) for start in starts}
        peak, overall = max(value or 0 for value in values.values()), compute_metric(groups)
        columns = [
            Column(
                time.strftime(time_format, time.gmtime(start)),
                UNKNOWN if value is None else format_metric(value),
                100 * value / peak if value else 0,
            )
            for start, value in values.items()
        ]
        labels = (UNKNOWN, UNKNOWN) if overall is None else (format_metric(overall), format_metric(peak))
        charts.append(Chart(title, *labels, columns))

    outcomes = Counter[str]()
    for group in history.query_storages(
        lambda storage: storage.runs.get_totals("outcome", is_running=False, **filters)
    ):
        outcomes[str(group.group)] += group.runs
    if filters.get("status") in (None, "running"):
        filters["status"] = "running"
        outcomes.update(run.state for run in history.find_runs(MAX_RUNNING_RUNS, with_results=False, **filters))
        if unchecked_count := max(history.count_runs(**filters) - MAX_RUNNING_RUNS, 0):
            outcomes["running_or_crashed"] = unchecked_count
    return charts, outcomes
