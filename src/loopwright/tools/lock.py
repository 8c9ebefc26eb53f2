"""The lock file. It pins the definitions of connections' tools, since a description can instruct the model."""

import json
import shlex
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import unified_diff
from hashlib import sha256
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Tool
from loopwright.utils.json_values import escape_control_characters, from_json, to_json

LOCK_FORMAT = 2
"""Format 2 shows the model more of an API's description than format 1 did, and so pins more."""
MAX_SHOWN_LINES = 200

Entries = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class VersionedTool(Tool):
    """A tool whose definition depends on the lock's format, so that the model sees nothing that is not pinned."""

    lock_format: int
    build_for_format: Callable[[int], Tool]
    prepare_request: Callable[..., Any] | None = None
    """Builds a call's request without sending it, for `paginate`."""
    multi_segment: tuple[str, ...] = ()
    """The path parameters that the description allows to hold "/"."""


def read_lock_format(agent_file: Path | None) -> int:
    with suppress(ConfigError):  # check_lock reports it, and write_lock replaces the file.
        if agent_file and (lock := _read_lock(get_lock_path(agent_file))):
            return int(lock["format"])
    return LOCK_FORMAT


def get_lock_path(agent_file: Path) -> Path:
    return agent_file.with_name(f"{agent_file.name}.lock")


def write_lock(path: Path, tools: Sequence[Tool], lock_format: int = LOCK_FORMAT) -> list[str]:
    """Pin `tools`, and return lines that say what changed: none if nothing did."""
    try:
        before, is_corrupt = (_read_lock(path) or {}).get("tools", {}), False
    except ConfigError:
        before, is_corrupt = {}, True
    after = _build_entries(tools, lock_format)
    _write_atomically(path, "\n".join(_format_lines({"format": lock_format, "tools": after})) + "\n")
    report = [f"replaced {path.name}, which could not be read"] if is_corrupt else []
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after:
            report.append(f"{'added' if name in after else 'removed'} {escape_control_characters(name)}")
        elif difference := _diff_entries(before[name], after[name]):
            report += [f"changed {escape_control_characters(name)}", *difference]
    return report


def check_lock(path: Path, tools: Sequence[Tool]) -> None:
    """Refuse a tool that differs from its locked entry. With no lock there is nothing to check."""
    lock = _read_lock(path)
    if lock is None:
        return
    report, pinned = [], lock["tools"]
    for name, entry in _build_entries(tools, lock["format"]).items():
        if difference := _diff_entries(pinned.get(name), entry):
            status = "has changed" if name in pinned else "is new"
            report += [f"{escape_control_characters(name)} {status}:", *difference]
    if len(report) > MAX_SHOWN_LINES:
        report[MAX_SHOWN_LINES:] = [f"… and {len(report) - MAX_SHOWN_LINES} more lines"]
    if report:
        advice = f"Read the difference. If you trust it, run: {_format_lock_command(path)}"
        raise ConfigError("\n".join([f"{path}: these tools are not as they were locked.", *report, advice]))


def _format_lock_command(path: Path) -> str:
    return shlex.join(["loopwright", "lock", str(path.with_suffix(""))])


def _build_entries(tools: Sequence[Tool], lock_format: int) -> Entries:
    entries: Entries = {}
    for tool in tools:
        if isinstance(tool, VersionedTool) and tool.lock_format != lock_format:
            tool = tool.build_for_format(lock_format)
        lines = tool.description.split("\n")
        entry: dict[str, Any] = {"class": tool.side_effect, "description": lines, "parameters": tool.parameters}
        if tool.route:
            entry["route"] = tool.route()
        if isinstance(tool, VersionedTool) and tool.multi_segment:
            entry["multi_segment"] = tool.multi_segment
        if tool.full_parameters:  # Too long to review, and never shown to a model.
            entry["unpruned_sha256"] = sha256(_to_canonical_json(tool.full_parameters())).hexdigest()
        entries[tool.operation or tool.name] = from_json(to_json(entry))
    return entries


def _read_lock(path: Path) -> dict[str, Any] | None:
    try:
        lock = from_json(path.read_text(encoding="utf-8-sig"))
        if not isinstance(lock, dict) or lock.get("format") not in (1, 2) or not isinstance(lock.get("tools"), dict):
            raise ValueError("it is not a lock of format 1 or 2")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} cannot be read: {error}. Restore it, or regenerate it with: {_format_lock_command(path)}"
        ) from None
    return lock


def _write_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")
        temporary_path.replace(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _diff_entries(before: Any, after: Any) -> list[str]:
    if _to_canonical_json(before) == _to_canonical_json(after):  # Not ==, to which true is 1.
        return []
    lines = list(unified_diff([] if before is None else _format_lines(before), _format_lines(after), n=2, lineterm=""))
    return ["  …" if line.startswith("@@") else f"  {line}" for line in lines[3:]]


def _to_canonical_json(data: Any) -> bytes:
    return json.dumps(data, sort_keys=True).encode()


def _format_lines(data: Any) -> list[str]:
    text = json.dumps(data, indent=2, sort_keys=True, ensure_ascii=False)
    return [escape_control_characters(line) for line in text.split("\n")]
