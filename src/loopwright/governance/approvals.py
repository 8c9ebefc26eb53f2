"""Requests for a person's decision, in the format that LangChain's own UIs read."""

from typing import Any, Literal, NotRequired, TypedDict

from loopwright.core.errors import RunError
from loopwright.utils.formatting import get_request_kind
from loopwright.utils.json_schema import is_too_deep
from loopwright.utils.json_values import from_json, to_json, to_text

RequestKind = Literal["call", "unknown_outcome", "question", "subagent"]


class PendingRequest(TypedDict):
    id: str
    call_id: str
    """The fingerprint of the call that waits."""
    kind: RequestKind
    name: str
    arguments: str
    """JSON text."""
    description: str
    allowed_decisions: list[str]
    about: str
    """What a decision covers: a digest of the final arguments, a claim, an interrupt, or a sub-agent's request."""
    value: NotRequired[str]
    """Only for a question: the JSON text of what the tool passed to `interrupt()`."""


class Decision(TypedDict):
    type: Literal["approve", "edit", "reject", "respond"]
    id: NotRequired[str]
    edited_action: NotRequired[dict[str, Any]]
    message: NotRequired[Any]


def build_public_request(request: PendingRequest) -> dict[str, Any]:
    return {
        "id": request["id"],
        "name": request["name"],
        "args": from_json(request["arguments"]),
        "description": request["description"],
        "allowed_decisions": request["allowed_decisions"],
        **({"value": from_json(request["value"])} if "value" in request else {}),
    }


def build_interrupt_value(requests: list[dict[str, Any]]) -> dict[str, Any]:
    requests = list(map(_add_answer_argument, requests))
    return {
        "action_requests": [{key: request[key] for key in ("name", "args", "description")} for request in requests],
        "review_configs": [{"action_name": r["name"], "allowed_decisions": r["allowed_decisions"]} for r in requests],
    }


def _add_answer_argument(request: dict[str, Any]) -> dict[str, Any]:
    """Agent Chat UI has no control for `respond`, but shows a text box for each argument of an editable request."""
    if get_request_kind(request) != "question":
        return request
    return request | {"args": request["args"] | {"answer": ""}, "allowed_decisions": ["respond", "edit", "reject"]}


def parse_interrupt_decisions(decisions: Any, requests: list[dict[str, Any]]) -> list[Decision]:
    """Parse the decisions on `build_interrupt_value(requests)`. An edit of a question becomes a response."""
    parsed = parse_decisions(decisions, list(map(_add_answer_argument, requests)))
    return [
        _convert_to_response(decision, request) if get_request_kind(request) == "question" else decision
        for decision, request in zip(parsed, requests, strict=True)
    ]


def _convert_to_response(decision: Decision, request: dict[str, Any]) -> Decision:
    name = request["name"]
    if decision["type"] == "respond" and decision.get("message") is None:
        raise RunError(f'A response to {name} needs "message".')
    if decision["type"] != "edit":
        return decision
    edit = decision.pop("edited_action")
    answer = edit["args"].pop("answer", None)
    if (edit.get("name") or name, request["args"] | edit["args"]) != (name, request["args"]):
        raise RunError(f'An edit of {name} may change only "answer".')
    if answer is None or not to_text(answer).strip():
        raise RunError(f'An edit of {name} needs text in "answer". To decline the question, reject it.')
    decision["type"], decision["message"] = "respond", answer
    return decision


def group_by_interrupt(requests: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each question is one interrupt, and all other requests share one. Its id derives from its first request's."""
    others = [request for request in requests if "value" not in request]
    groups = [others, *([request] for request in requests if "value" in request)]
    return {group[0]["id"].replace("-", ""): group for group in groups if group}


def build_resume_value(decisions: Any, requests: list[dict[str, Any]]) -> dict[str, Any]:
    """Check `decisions`, and return the value of `Command(resume=...)`. Those with ids may leave an interrupt open."""
    groups = group_by_interrupt(requests)
    if not any("value" in request for request in requests):
        return {"decisions": parse_decisions(decisions, requests)}
    if isinstance(decisions, list) and decisions and all(isinstance(d, dict) and "id" in d for d in decisions):
        groups = {
            id: group for id, group in groups.items() if any(r["id"] == d["id"] for r in group for d in decisions)
        }
    requests = [request for request in requests if any(request in group for group in groups.values())]
    by_id = {r["id"]: d | {"id": r["id"]} for r, d in zip(requests, parse_decisions(decisions, requests), strict=True)}
    return {id: {"decisions": [by_id[request["id"]] for request in group]} for id, group in groups.items()}


def are_decisions_stale(decisions: Any, requests: list[dict[str, Any]]) -> bool:
    """Whether the ids in `decisions` show that they answer an earlier pause."""
    ids = [None, *(request["id"] for request in requests)]
    return isinstance(decisions, list) and any(isinstance(d, dict) and d.get("id") not in ids for d in decisions)


def parse_decisions(decisions: Any, requests: list[dict[str, Any]]) -> list[Decision]:
    """Check that there is one well-formed decision for each request, in order."""
    if not isinstance(decisions, list) or len(decisions) != len(requests):
        names = ", ".join(request["name"] for request in requests)
        raise RunError(f"Give a list of {len(requests)} decision(s), one for each waiting call, in order: {names}.")
    for decision, request in zip(decisions, requests, strict=True):
        name, allowed = request["name"], request["allowed_decisions"]
        if not isinstance(decision, dict) or decision.get("type") not in allowed:
            raise RunError(f'The decision on {name} must be {{"type": ...}} with one of: {", ".join(allowed)}.')
        if decision.get("id", request["id"]) != request["id"]:
            raise RunError(f"The decision on {name} has the id of another request.")
        edit = decision.get("edited_action")
        if decision["type"] == "edit" and not (isinstance(edit, dict) and isinstance(edit.get("args"), dict)):
            raise RunError(f'An edit of {name} needs "edited_action": {{"name": ..., "args": {{...}}}}.')
        if decision["type"] == "approve" and (edit or "args" in decision):
            raise RunError(f'An approval runs {name} as it was shown. To change it, use {{"type": "edit", ...}}.')
        if decision["type"] == "respond" and "value" in request and decision.get("message") is None:
            raise RunError(f'A response to {name} needs "message".')
        if is_too_deep(decision):
            raise RunError(f"The decision on {name} is nested too deeply.")
    copies: list[Decision] = from_json(to_json(decisions))  # They go into a checkpoint.
    return copies
