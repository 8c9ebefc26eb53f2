"""Generates an eval case from a stored run."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from loopwright.core.errors import RunError
from loopwright.core.result import Result, ToolResult
from loopwright.storage import RunRecord, Storage
from loopwright.utils.formatting import get_decision_kind

HEADER_COMMENT = """\
# Generated from a stored run, so it expects what that run did. Edit it to say what a good run must do.
# Free-text arguments are omitted, since a model phrases them differently in each run.
"""
MAX_ARGUMENT_WORDS = 3


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML writes YAML 1.1, and would not quote some strings that are numbers in 1.2, such as 1e3.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\.?\d[\w.+-]*$"), list("-+.0123456789"))


def case_from_run(storage: Storage, run_id: str, output_directory: Path | None = None) -> str:
    """Return the run as a cases file. The agent's path is relative to `output_directory`, if given."""
    record = storage.runs.get(run_id) if storage.exists() else None
    if record is None:
        raise RunError(f"There is no run {run_id} in this storage.")
    if record.forgotten:
        raise RunError(f"Run {run_id} has been forgotten, so its input is gone.")
    if record.request.get("references"):
        raise RunError(f"Run {run_id} has attachments, which an eval case cannot hold.")
    if record.result is None or record.status == "running":
        raise RunError(f"Run {run_id} has no result yet. Let it finish, or resume it.")
    result = Result.from_record(record.result)
    approvals, interrupted_tools = _load_approvals(storage, record)
    calls = [
        replace(call, status="ok") if call.status == "unknown" and call.name in interrupted_tools else call
        for call in result.tool_results(recursive=True)
        if call.status not in ("repeated", "not_run")
    ]
    case = {
        "name": re.sub(r"\W+", "_", f"{record.agent[:60]}_{record.id[:8]}"),
        "input": record.request.get("input"),
        "variables": record.request.get("variables") or None,
        "user": record.request.get("user"),
        "approvals": approvals or None,
        "traces": [{"exact": list(map(_build_expected_call, calls))}],
        "halted": result.halted,
    }
    comments, file = HEADER_COMMENT, dict[str, Any]()
    if source := record.source:
        file["agent"] = os.path.relpath(source, output_directory.resolve()) if output_directory else source
    else:
        comments += "# The agent was made or changed in Python. Name its file with `agent:`, or pass it to run_cases.\n"
    if turns := (result.memory or {}).get("turns"):
        comments += f"# The run remembered {turns} earlier turn(s). A case starts with none: add them as `earlier:`.\n"
    file["cases"] = [{key: value for key, value in case.items() if value is not None}]
    return comments + yaml.dump(file, Dumper=_Dumper, sort_keys=False, width=120)


def _build_expected_call(call: ToolResult) -> dict[str, Any] | str:
    expected: dict[str, Any] = {"tool": call.name}
    if arguments := _drop_free_text(call.arguments):
        expected["arguments"] = arguments
    if not call.ok:
        expected["status"] = call.status
    return expected if len(expected) > 1 else call.name


def _drop_free_text(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _drop_free_text(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
        if not (isinstance(value, str) and len(value.split()) > MAX_ARGUMENT_WORDS)
    }


def _load_approvals(storage: Storage, record: RunRecord) -> tuple[list[dict[str, Any]], set[str]]:
    """Return the approvals, and the tools whose write a crash interrupted. A case never crashes, so it asks no more."""
    approvals, interrupted_tools, pending = [], set(), list[dict[str, Any]]()
    for event in storage.runs.list_events(record.root_id, types=["run_finished", "approval_decided"]):
        if event["run_id"] == record.id and event["type"] == "run_finished":
            pending = event["result"]["pending"] or []
        for decision in event.get("decisions", ()) if event["run_id"] == record.id else ():
            if get_decision_kind(decision, pending) == "unknown_outcome":
                interrupted_tools.add(decision["name"])
                continue
            approval = {"type": decision["type"], "tool": decision["name"]}
            if decision["type"] == "edit":
                approval["arguments"] = decision["edited_action"]["args"]
            if decision.get("message"):
                approval["message"] = decision["message"]
            approvals.append(approval)
    return approvals, interrupted_tools
