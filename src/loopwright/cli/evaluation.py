"""Runs an eval at the terminal: builds its targets, and prints its progress, failures and summary table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from rich.box import SIMPLE_HEAD
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from loopwright.cli.loading import resolve_overrides
from loopwright.cli.terminal import escape_text, format_line, stderr, stdout
from loopwright.evals.cases import Suite
from loopwright.evals.report import Report
from loopwright.evals.runner import EvalPlan, create_target
from loopwright.evals.trial import EvalTarget, Trial

_METRICS = {"steps": ("Steps", "{:.1f}"), "tokens": ("Tokens", "{:,.0f}"), "cost_usd": ("Cost", "${:.4f}")}
_DIFF_STYLES = {"-": "red", "+": "green"}


def build_targets(
    suite: Suite, agent_files: list[Path], models: list[str], **overrides: str | None
) -> list[EvalTarget]:
    """Return a target for each pair of agent file and model, labeled by what distinguishes it from the others."""
    unique_files: list[Path | None] = [*dict.fromkeys(agent_files)]
    unique_models: list[str | None] = [*dict.fromkeys(models)]
    targets = []
    for file, model in product(unique_files or [None], unique_models or [None]):
        target = create_target(suite, file, {})
        assert target.source.file
        keywords = resolve_overrides(target.source.file, model=model, **overrides)
        label = " on ".join(filter(None, [str(file) if len(unique_files) > 1 else None, model]))
        targets.append(replace(target, label=label or target.label, keywords=keywords))
    return targets


def run_with_progress(plan: EvalPlan) -> list[Report]:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("", total=len(plan.targets) * len(plan.cases) * plan.repeats)

        def report_trial(target: EvalTarget, trial: Trial) -> None:
            prefix = f"{format_line(target.label)}: " if len(plan.targets) > 1 else ""
            stderr.print(Text.assemble(_render_status([trial]), f"  {prefix}{trial.title}"))
            progress.advance(task)

        return plan.run(report_trial)


def print_reports(reports: Sequence[Report]) -> None:
    for report in reports:
        for trial in report.trials:
            if trial.failures:
                title = f"{report.label}: {trial.title}" if len(reports) > 1 else trial.title
                stdout.print(Text(f"\n{format_line(title)}", "bold"))
            for failure in trial.failures:
                stdout.print("  " + escape_text(failure.message).replace("\n", "\n    "))
                for line in failure.difference:
                    stdout.print(Text(f"    {escape_text(line)}", _DIFF_STYLES.get(line[0], "dim")))
    stdout.print(_build_table(reports), soft_wrap=False)


def _build_table(reports: Sequence[Report]) -> Table:
    table = Table(box=SIMPLE_HEAD)
    table.add_column("Case", overflow="fold")
    for report in reports:
        table.add_column(Text(format_line(report.label)), justify="right", overflow="fold")
    for name in dict.fromkeys(trial.case for trial in reports[0].trials):
        trials_by_report = ([trial for trial in report.trials if trial.case == name] for report in reports)
        table.add_row(name, *map(_render_status, trials_by_report))
    table.add_row()
    rates = (f"{report.passes}/{len(report.trials)} ({report.pass_rate:.0%})" for report in reports)
    table.add_row("Pass rate", *rates, style="bold")
    for name, (title, template) in _METRICS.items():
        limit = getattr(reports[0].budget, f"max_{name}")
        budget = f" (budget {template.format(limit).removesuffix('.0')})" if limit else ""
        table.add_row(
            f"{title} per success{budget}", *(_render_metric(report, name, template, limit) for report in reports)
        )
    return table


def _render_metric(report: Report, name: str, template: str, limit: float | None) -> Text:
    value = getattr(report.per_success, name, None)
    if value is None:
        return Text("unknown" if report.passes else "-", "dim")
    return Text(f"{template.format(value)} (over)", "red") if limit and value > limit else Text(template.format(value))


def _render_status(trials: Sequence[Trial]) -> Text:
    pass_count = sum(trial.passed for trial in trials)
    ratio = f" {pass_count}/{len(trials)}" if len(trials) > 1 else ""
    if pass_count == len(trials):
        return Text(f"pass{ratio}", "green")
    return Text(f"{'ERROR' if any(trial.is_error for trial in trials) else 'FAIL'}{ratio}", "red")
