"""Saves and creates agent files. Each is validated first, and then written atomically."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from loopwright.core.errors import ConfigError
from loopwright.inspector.editor.catalog import CatalogEntry, list_operations, list_project_tools
from loopwright.inspector.editor.fields import Submission, apply_fields, get_setting
from loopwright.inspector.editor.layout import list_agent_fields
from loopwright.inspector.editor.merge import merge_changes
from loopwright.inspector.editor.tool_cards import apply_tool_edits
from loopwright.inspector.editor.validation import (
    check_edits,
    load_tools,
    remove_unedited_tools,
    reword_errors,
)
from loopwright.inspector.editor.yaml_patch import dump_yaml, patch_document
from loopwright.inspector.project import AgentFile
from loopwright.inspector.request_context import ConflictError, FormFields
from loopwright.settings.loading import MAX_AGENT_FILE_BYTES, load_settings
from loopwright.settings.provider import ProviderSettings
from loopwright.tools.bound import BoundTool
from loopwright.tools.lock import check_lock, get_lock_path, read_lock_format, write_lock

_INHERITED_SETTINGS = {*ProviderSettings.model_fields, "connections", "storage", "capabilities", "guardrails"}
_write_lock = threading.Lock()


def save_agent(file: AgentFile, opened: AgentFile | None, form: FormFields, agent_files: Sequence[AgentFile]) -> bool:
    """Apply `form`, which shows the version `opened`, to `file`. Return whether the unedited tools were checked too."""
    if opened is None:
        raise ConfigError(
            f"Nothing was saved: {file.label} has changed since this page opened. Copy your edits, and reload."
        )
    if opened.content != file.content and "merge" not in form:
        raise _create_conflict_error(file)
    if not file.data:
        raise ConfigError(f"Nothing was saved: the file on disk is no longer valid. {file.error}")
    data = merge_changes(opened.data, _apply_form(opened, form, agent_files), file.data)
    if data == file.data:
        return True
    if (name := str(data.get("name", file.path.stem))) != file.name:
        _require_unused_name(name, [other for other in agent_files if other.path != file.path])
    if get_setting(data, "memory_key"):
        data = data | {"name": data.get("name", name)}  # Memory requires a name, and runs are stored under this one.

    lock = get_lock_path(file.path)
    with file.redact_environment(), reword_errors(data):
        check_edits(file, data)
        tools, is_complete = _load_available_tools(file, data)
        remote_tools = [tool.tool for tool in tools if tool.tool.operation]
        added = set()
        if lock.exists() and is_complete:  # It is rewritten whole, so a tool can join only if all others were checked.
            with suppress(ConfigError):
                old_operations = {tool.tool.operation for tool in load_tools(file.path, file.data)}
                added = {tool.operation for tool in remote_tools} - old_operations
        check_lock(lock, [tool for tool in remote_tools if tool.operation not in added])
    content = patch_document(file.content, file.path, file.data, data)
    with _write_lock, write_temporary_file(file.path, content, mode_source=file.path) as temporary_file:
        if file.path.read_bytes() != file.content:
            raise _create_conflict_error(file)
        if added:  # Otherwise the lock check would reject the new tools on load.
            # A newer format would pin text of the other tools that nobody has reviewed.
            write_lock(lock, remote_tools, read_lock_format(file.path))
        temporary_file.replace(file.path)
    return is_complete


def _apply_form(file: AgentFile, form: FormFields, agent_files: Sequence[AgentFile]) -> dict[str, Any]:
    @cache
    def load_catalog(connection: str | None) -> dict[str, CatalogEntry]:
        entries = list_operations(file, connection) if connection else list_project_tools(file, agent_files)
        return {entry.source: entry for entry in entries}

    def find_tool(source: str) -> CatalogEntry:
        connection = source.partition(".")[0]
        entry = load_catalog(None).get(source) or (
            connection in file.connections and load_catalog(connection).get(source)
        )
        if not entry:
            raise ConfigError(f'Tools: the project and its connections offer no operation or tool "{source}".')
        return entry

    submission = Submission(form, lambda source: find_tool(source).entry)
    data = apply_fields(list_agent_fields(), file.data, submission, "")
    apply_tool_edits(data, submission, find_tool)
    return data


def _load_available_tools(file: AgentFile, data: dict[str, Any]) -> tuple[list[BoundTool], bool]:
    """Return the tools of `data` and True. If `file` already fails to load, return the edited tools and False."""
    try:
        return load_tools(file.path, data), True
    except ConfigError as error:
        try:
            load_tools(file.path, file.data)
        except ConfigError:
            return load_tools(file.path, remove_unedited_tools(file.data, data)), False
        raise error


def _create_conflict_error(file: AgentFile) -> ConflictError:
    return ConflictError(
        f"Nothing was saved: {file.label} has changed since this page opened. Apply your edits to the newer file, "
        "or reload to discard them. Where both changed one setting, yours is kept."
    )


def _require_unused_name(name: str, others: Sequence[AgentFile]) -> None:
    if any(other.name.lower() == name.lower() for other in others):
        raise ConfigError(f'Name: "{name}" is taken. Choose another.')


@contextmanager
def write_temporary_file(path: Path, content: bytes, *, mode_source: Path) -> Iterator[Path]:
    """Yield a temporary file on the file system of `path`, with `content` and the permissions of `mode_source`."""
    if len(content) > MAX_AGENT_FILE_BYTES:
        raise ConfigError(f"Nothing was saved: an agent file may hold at most {MAX_AGENT_FILE_BYTES:,} bytes.")
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as directory:
            temporary_file = Path(directory, "draft")
            with temporary_file.open("wb") as output:
                output.write(content)
                output.flush()
                os.fsync(output.fileno())
            temporary_file.chmod(mode_source.stat().st_mode)
            yield temporary_file
    except OSError as error:
        raise ConfigError(f"{path.name} cannot be written: {error.strerror}.") from None


def create_agent(origin: AgentFile, name: str, instructions: str, others: Sequence[AgentFile]) -> Path:
    """Create an agent file with the connections of `origin`, in its directory so that relative paths resolve."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise ConfigError('Name: start with a letter, and use up to 64 letters, digits, "_" and "-".')
    path = origin.path.with_name(f"{name}.yaml")
    _require_unused_name(name, others)
    if path.exists():
        raise ConfigError(f"Name: the file {path.name} exists. Choose another.")
    if not origin.data:
        raise ConfigError(origin.error)
    data = {"name": name, "instructions": instructions.strip()}
    data |= {key: value for key, value in origin.data.items() if to_snake(key) in _INHERITED_SETTINGS}
    with origin.redact_environment(), reword_errors(data):
        load_settings(origin.source, {"api_key": None, "connections": {}})
        if policy := origin.data.get("policy"):
            data["policy"] = _remove_tool_rules(policy)
        load_tools(path, data | {"connections": {}})
    with write_temporary_file(path, dump_yaml(data).encode(), mode_source=origin.path) as temporary_file:
        path.hardlink_to(temporary_file)  # Unlike a rename, it never replaces a file.
    return path


def _remove_tool_rules(policy: dict[str, Any]) -> Any:
    """A rule may name only tools that the agent has. If a removed rule was restrictive, gate every write instead."""
    origin_rules = policy.get("rules") or []
    rules = [rule for rule in origin_rules if not rule.get("tool")]
    denies_by_default = str(policy.get("default")).strip().lower() == "deny"  # An approval rule would then permit more.
    if not denies_by_default and any(rule.get("tool") and rule["action"].lower() != "allow" for rule in origin_rules):
        rules.append({"side_effect": "write", "action": "require_approval"})
    return policy | {"rules": rules}
