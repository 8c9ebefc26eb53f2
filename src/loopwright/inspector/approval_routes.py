"""The inbox of paused runs, and the form that submits decisions on them."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from starlette.responses import Response

from loopwright.core.errors import ConfigError, RunError
from loopwright.governance.approvals import parse_decisions
from loopwright.inspector import control
from loopwright.inspector.project import MAX_RUNNING_RUNS, StoredRun
from loopwright.inspector.rendering import iter_leaves
from loopwright.inspector.request_context import FormFields, RequestContext, create_action_route, create_page_route
from loopwright.runtime.expiry import is_expired
from loopwright.utils.formatting import get_request_kind
from loopwright.utils.json_values import from_json, to_json, to_text
from loopwright.utils.secrets import REDACTED

PAGE_SIZE = 25

_DECISION_LABELS = {
    "question": {"respond": "Answer", "reject": "Decline"},
    "unknown_outcome": {"approve": "Send it again", "respond": "It took effect", "reject": "Do not send it"},
}
"""By the kind of request. Other decisions are labeled with their type."""


@dataclass(frozen=True)
class Argument:
    path: tuple[str, ...]
    value: Any

    @property
    def label(self) -> str:
        return ".".join(self.path)

    @property
    def text(self) -> str:
        """The value as a browser submits it when the field is unedited."""
        return to_text(self.value).replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")

    @property
    def kind(self) -> str:
        return {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(self.value), "JSON")

    def parse_text(self, text: str) -> Any:
        if text == self.text:
            return self.value
        if self.kind == "text":
            return text
        with suppress(ValueError):
            if self.kind in ("JSON", Argument(self.path, value := from_json(text)).kind):
                return value
        expected = {"number": "a number, such as 12.5", "boolean": "true or false", "JSON": "valid JSON"}
        raise ConfigError(f"{self.label} must be {expected[self.kind]}.")


def _apply_edits(arguments: dict[str, Any], form: Mapping[str, str], prefix: str) -> dict[str, Any]:
    """The form identifies each field by its index in `iter_leaves`."""
    result = deepcopy(arguments)
    for index, argument in enumerate(starmap(Argument, iter_leaves(arguments))):
        parent = result
        for name in argument.path[:-1]:
            parent = parent[name]
        parent[argument.path[-1]] = value = argument.parse_text(form.get(f"{prefix}|{index}", argument.text))
        if REDACTED in to_json(value):
            raise ConfigError(f"{argument.label} holds a hidden credential, which an edit would send as {REDACTED}.")
    return result


@dataclass(frozen=True)
class RequestForm:
    """The section of an approval card for one entry of `pending`."""

    request: dict[str, Any]

    @property
    def arguments(self) -> list[Argument]:
        return list(starmap(Argument, iter_leaves(self.request["args"])))

    @property
    def is_expired(self) -> bool:
        return is_expired(self.request)

    @property
    def decision_labels(self) -> dict[str, str]:
        allowed = self.request["allowed_decisions"]
        labels = _DECISION_LABELS.get(get_request_kind(self.request), {})
        return {decision: labels.get(decision, decision.capitalize()) for decision in allowed}


@dataclass(frozen=True)
class ApprovalCard:
    run: StoredRun
    forms: list[RequestForm]
    resume_blocker: str | None
    """Why the run cannot be resumed here, and where to resume it instead."""

    @property
    def is_expired(self) -> bool:
        return all(form.is_expired for form in self.forms)

    @classmethod
    def from_run(cls, context: RequestContext, run: StoredRun) -> "ApprovalCard":
        return cls(run, list(map(RequestForm, run.pending)), control.get_resume_blocker(context, run))


def list_approvals(context: RequestContext) -> Response:
    before = context.history.get_run(context.query["before"]).record if "before" in context.query else None
    runs = context.history.find_runs(PAGE_SIZE + 1, status="paused", before=before)
    approvals = [ApprovalCard.from_run(context, run) for run in runs[:PAGE_SIZE]]
    running = context.history.find_runs(MAX_RUNNING_RUNS, status="running", with_results=False)
    crashed_runs = [run for run in running if run.state == "crashed"][:PAGE_SIZE]
    has_more = len(runs) > PAGE_SIZE
    return context.render_template("approvals.html", approvals=approvals, crashed_runs=crashed_runs, has_more=has_more)


def submit_decisions(context: RequestContext, form: FormFields) -> str:
    run = context.get_run()
    if not run.pending or form.getlist("request") != [request["id"] for request in run.pending]:
        raise RunError("This request is no longer pending, so no decision was sent. Reload the page.")
    decisions = [_parse_decision(request, form) for request in run.pending]
    parse_decisions(decisions, run.pending)
    control.resume_run(context, run, decisions)
    return context.build_url("/approvals") if "from_inbox" in form else context.build_run_url(run)


def _parse_decision(request: dict[str, Any], form: FormFields) -> dict[str, Any]:
    id = request["id"]
    decision = {"id": id, "type": form.get(f"{id}|type")}
    if is_expired(request) and decision["type"] != "reject":
        raise RunError(f"The request for {request['name']} has expired, so no decision was sent. Reload the page.")
    if decision["type"] == "edit":
        decision["edited_action"] = {"name": request["name"], "args": _apply_edits(request["args"], form, id)}
    if decision["type"] == "reject" and (message := form.get(f"{id}|message", "").strip()):
        decision["message"] = message
    if decision["type"] == "respond":
        if not (answer := form.get(f"{id}|answer", "")).strip() and get_request_kind(request) == "question":
            raise RunError(f"The answer to {request['name']} is empty. Type one, or decline the question.")
        decision["message"] = answer
    return decision


ROUTES = [
    create_page_route("/approvals", list_approvals),
    create_action_route("/run/decide", submit_decisions),
]
