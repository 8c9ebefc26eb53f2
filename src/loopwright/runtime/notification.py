"""Which arguments an `approval_notifier` gets."""

from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.tools.bound import BoundTool
from loopwright.utils.json_schema import get_properties

FIELD_NAMES = ("run_id", "agent", "user", "pending", "message")


def check_notifier(tool: BoundTool, *, has_storage: bool) -> None:
    """At a pause, a mistake would only show in the log."""
    if tool.subagent:
        raise ConfigError("approval_notifier takes a function or an operation, not an agent.")
    if not has_storage:
        raise ConfigError("approval_notifier needs storage, which records that a pause was reported.")
    if len(names := _list_other_parameters(tool)) > 1:
        raise ConfigError(
            f"approval_notifier can fill in only one of {tool.name}'s parameters {', '.join(names)}. "
            f"Force the others with `restrictions`, or use the names {', '.join(FIELD_NAMES)}."
        )


def select_arguments(tool: BoundTool, fields: dict[str, Any]) -> dict[str, Any]:
    """Pass the fields that the tool names. Another required parameter gets the message if it is text, or all fields."""
    properties = get_properties(tool.schema, tool.schema)
    if not properties and tool.schema.get("additionalProperties") is not False:
        return fields
    arguments = {name: value for name, value in fields.items() if name in properties}
    for name in _list_other_parameters(tool):
        is_text = isinstance(schema := properties.get(name), dict) and schema.get("type") == "string"
        arguments[name] = fields["message"] if is_text else fields
    return arguments


def _list_other_parameters(tool: BoundTool) -> list[str]:
    forced = [name for name, restriction in tool.settings.restrictions.items() if restriction.forced]
    return [name for name in tool.schema.get("required", ()) if name not in (*FIELD_NAMES, *forced)]
