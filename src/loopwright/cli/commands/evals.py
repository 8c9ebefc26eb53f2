"""Commands that run and create eval cases."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from loopwright.cli.options import AsJson, BaseUrl, ExitCode, Provider, RunId, StorageAgentFile, StorageUrl
from loopwright.core.errors import ConfigError


def eval(
    cases_file: Annotated[Path, Argument(metavar="CASES", help="The cases file.", show_default=False)],
    only: Annotated[list[str] | None, Option("--case", metavar="NAME", help="Run only this case, or glob.")] = None,
    agent_files: Annotated[
        list[Path] | None, Option("--agent", metavar="FILE", help="Use this agent file. Give two to compare them.")
    ] = None,
    models: Annotated[
        list[str] | None, Option("--model", metavar="ID", help="Use this model. Give two to compare them.")
    ] = None,
    provider: Provider = None,
    base_url: BaseUrl = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Run each case this many times.")] = 1,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Run this many cases at once.")] = 1,
    threshold: Annotated[float, Option(min=0, max=1, metavar="RATE", help="Exit with 1 below this pass rate.")] = 1,
    record: Annotated[Path | None, Option(metavar="DIR", help="Save the model's replies here.")] = None,
    replay: Annotated[Path | None, Option(metavar="DIR", help="Use the saved replies, and no model.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as JUnit XML.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent on test cases, and report the results."""
    from loopwright.cli.evaluation import build_targets, print_reports, run_with_progress
    from loopwright.cli.loading import load_env
    from loopwright.cli.terminal import print_json, stderr
    from loopwright.evals.cases import Suite
    from loopwright.evals.report import to_junit
    from loopwright.evals.runner import EvalPlan, select_cases

    load_env(cases_file)
    suite = Suite.load(cases_file)
    targets = build_targets(suite, agent_files or [], models or [], provider=provider, base_url=base_url)
    reports = run_with_progress(
        EvalPlan(suite, select_cases(suite, only or ()), targets, repeats, concurrency, record, replay)
    )

    failures = [
        f"{report.label} is below the threshold of {threshold:.4g}."
        for report in reports
        if not report.pass_rate >= threshold
    ]
    if error_count := sum(trial.is_error for report in reports for trial in report.trials):
        failures = [f"{error_count} case(s) could not be evaluated, which fails the eval at any threshold."]
    if as_json:
        agents = [report.to_dict() for report in reports]
        print_json({"passed": not failures, "threshold": threshold, "agents": agents})
    else:
        print_reports(reports)
    if junit:
        _write_file(junit, to_junit(reports), mode="w", hint="Give --junit another path.")
    if failures:
        stderr.print(*failures, sep="\n", style="red")
        raise Exit(ExitCode.FAILED)


def case(
    run_id: RunId,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write a new file here.")] = None,
    agent_file: StorageAgentFile = None,
    storage_url: StorageUrl = None,
) -> None:
    """Turn a stored run into a case for `eval`."""
    from loopwright.cli.loading import find_storage
    from loopwright.cli.stored_runs import find_run
    from loopwright.cli.terminal import print_note
    from loopwright.evals import case_from_run

    storage = find_storage(storage_url, agent_file)
    text = case_from_run(storage, find_run(storage, run_id).id, output and output.parent)
    if output is None:
        print(text, end="")
    else:
        _write_file(output, text, mode="x", hint="Give --output the path of a new file.")
        print_note(f"Wrote {output}. Run it with: loopwright eval {output}")


def _write_file(path: Path, text: str, *, mode: str, hint: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. {hint}") from None
