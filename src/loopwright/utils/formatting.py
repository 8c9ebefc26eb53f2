"""Formats costs, durations and decisions for display."""

from typing import Any, Literal

RequestKind = Literal["call", "unknown_outcome", "question"]

DECISION_LABELS: dict[RequestKind, dict[str, str]] = {
    "call": {"approve": "approved", "edit": "edited", "reject": "rejected"},
    "unknown_outcome": {"approve": "sent again", "respond": "confirmed by a person", "reject": "not sent again"},
    "question": {"respond": "answered", "reject": "declined"},
}


def get_request_kind(request: dict[str, Any]) -> RequestKind:
    """Classify an entry of `Result.pending` by the decisions that it allows."""
    allowed = request.get("allowed_decisions", ("approve", "edit"))  # `hide_step_details` removes them.
    return "call" if "edit" in allowed else "unknown_outcome" if "approve" in allowed else "question"


def get_decision_kind(decision: dict[str, Any], pending: list[dict[str, Any]]) -> RequestKind:
    """Classify the request in `pending` that a decision of an `approval_decided` event answers."""
    requests = [request for request in pending if request["id"] == decision.get("id")]
    requests = requests or [request for request in pending if request["name"] == decision["name"]]
    return get_request_kind(requests[0] if requests else {})


def format_decision(decision: dict[str, Any], pending: list[dict[str, Any]]) -> str:
    return DECISION_LABELS[get_decision_kind(decision, pending)].get(decision["type"], "answered")


def format_cost(amount: float) -> str:
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
