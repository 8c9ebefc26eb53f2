"""The list of runs, the page of one run, and the review sample."""

import random
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, get_args

from starlette.responses import Response

from loopwright.core.errors import ConfigError, RunError
from loopwright.core.events import parse_event
from loopwright.core.result import Halted
from loopwright.inspector import control
from loopwright.inspector.approval_routes import ApprovalCard
from loopwright.inspector.charts import PERIODS, build_charts, select_period
from loopwright.inspector.continuation_routes import ContinuationForm
from loopwright.inspector.rendering import format_label
from loopwright.inspector.request_context import FormFields, RequestContext, create_action_route, create_page_route
from loopwright.inspector.waterfall import Waterfall

PAGE_SIZE = 50
SAMPLE_SIZE = 5


OUTCOMES: dict[str, tuple[str, dict[str, Any]]] = {
    "complete": ("Complete", {"status": "finished", "halted": None, "doubtful": False}),
    "doubtful": ("Doubtful write", {"doubtful": True}),
    "running": ("Running or crashed", {"status": "running"}),
    **{reason: (format_label(reason), {"halted": reason}) for reason in get_args(Halted)},
    "awaiting_approval": ("Awaiting approval", {"status": "paused", "halted": "awaiting_approval"}),
    "awaiting_input": ("Awaiting input", {"status": "paused", "halted": "awaiting_input"}),
    "good": ("Marked good", {"review": "good"}),
    "bad": ("Marked bad", {"review": "bad"}),
}
"""The options of the stop reason filter: a title, and the filters of the storage query."""


def list_runs(context: RequestContext) -> Response:
    cursors = {
        name: context.history.get_run(context.query[name]).record
        for name in ("before", "after")
        if name in context.query
    }
    runs = context.history.find_runs(PAGE_SIZE + 1, with_results=False, **cursors, **_parse_filters(context))
    is_backward, has_more = "after" in cursors, len(runs) > PAGE_SIZE
    return context.render_template(
        "runs.html",
        runs=runs[-PAGE_SIZE:] if is_backward else runs[:PAGE_SIZE],
        has_newer=has_more if is_backward else "before" in cursors,
        has_older=is_backward or has_more,
        selected={name: context.query.get(name, "") for name in ("q", "agent", "outcome", "period", "since", "until")},
        times={name: _parse_time(context, name) for name in ("since", "until")},
        outcomes=OUTCOMES,
        periods=PERIODS,
    )


def show_charts(context: RequestContext) -> Response:
    """A separate request, so that the list does not wait for aggregates over every run."""
    filters = _parse_filters(context)
    period = select_period(context.query.get("period", ""), filters["since"], filters["until"])
    charts, reasons = build_charts(context.history, period, filters)
    return context.render_template("charts.html", charts=charts, reasons=reasons, period=period)


def _parse_filters(context: RequestContext) -> dict[str, Any]:
    _, filters = OUTCOMES.get(context.query.get("outcome", ""), ("", {}))
    times = {name: _parse_time(context, name) for name in ("since", "until")}
    return {"agent": context.query.get("agent") or None, "text": context.query.get("q"), **times, **filters}


def _parse_time(context: RequestContext, name: str) -> float | None:
    if not (text := context.query.get(name)):
        return None
    with suppress(ValueError):
        if 1970 <= (value := datetime.fromisoformat(text)).year < 3000:
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    raise ConfigError(f'`{name}` must be a time from 1970 on, such as 2026-05-01T09:30, not "{text}".')


def show_run(context: RequestContext) -> Response:
    run = context.get_run()
    timeline = [parse_event(event) for event in run.storage.runs.list_events(run.record.id)]
    return context.render_template(
        "run.html",
        run=run,
        waterfall=Waterfall(timeline, time.time() if run.state == "running" else None),
        approval=ApprovalCard.from_run(context, run) if run.pending else None,
        continuation=ContinuationForm.from_run(context, run),
        resume_blocker=control.get_resume_blocker(context, run) if run.state == "crashed" else None,
    )


def cancel_run(context: RequestContext, form: FormFields) -> str:
    run = context.get_run()
    control.cancel_run(context, run)
    return context.build_run_url(run)


def resume_run(context: RequestContext, form: FormFields) -> str:
    run = context.get_run()
    if run.state != "crashed":
        raise RunError(f"Only a crashed run can be resumed here, and its state is {run.state}. Reload the page.")
    control.resume_run(context, run, None)
    return context.build_run_url(run)


def show_review_sample(context: RequestContext) -> Response:
    agent = context.query.get("agent") or None
    if run_ids := context.query.getlist("run")[:SAMPLE_SIZE]:
        runs = context.history.query_runs(lambda storage: map(storage.runs.get, run_ids))
        runs.sort(key=lambda run: run_ids.index(run.record.id))
    else:
        candidates = context.history.query_runs(lambda storage: storage.runs.sample(SAMPLE_SIZE, agent=agent))
        runs = random.sample(candidates, min(len(candidates), SAMPLE_SIZE))
    return context.render_template(
        "review.html",
        runs=runs,
        permalink=context.build_url("/review", agent=agent, run=[run.record.id for run in runs]),
        agent=agent,
        marks={mark: context.history.count_runs(agent=agent, review=mark) for mark in ("good", "bad")},
    )


def mark_run(context: RequestContext, form: FormFields) -> str:
    run, review = context.get_run(), form.get("review")
    if review not in ("good", "bad"):
        raise ConfigError(f'`review` must be "good" or "bad", not {review!r}.')
    # Pruning uses `updated_at`, so a review must not change it.
    run.storage.runs.update(run.record.id, review=review, updated_at=run.record.updated_at)
    return context.build_run_url(run)


def show_eval_case(context: RequestContext) -> Response:
    from loopwright.evals import case_from_run

    run = context.get_run()
    text = case_from_run(run.storage, run.record.id, context.project.root / "config" / "evals")
    if "download" in context.query:
        headers = {"Content-Disposition": 'attachment; filename="case.yaml"'}
        return Response(text, media_type="application/yaml", headers=headers)
    return context.render_template("case.html", run=run, text=text)


ROUTES = [
    create_page_route("/", list_runs),
    create_page_route("/charts", show_charts),
    create_page_route("/run", show_run),
    create_action_route("/run/cancel", cancel_run),
    create_action_route("/run/resume", resume_run),
    create_page_route("/review", show_review_sample),
    create_action_route("/run/mark", mark_run),
    create_page_route("/run/case", show_eval_case),
]
