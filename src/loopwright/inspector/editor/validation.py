"""Checks edited settings before they are saved, and words errors in the terms of the page."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.definition import AgentDefinition
from loopwright.inspector.editor.catalog import get_tool_source
from loopwright.inspector.editor.fields import find_key, get_setting, to_list
from loopwright.inspector.editor.layout import get_tool_fields, list_agent_fields
from loopwright.inspector.project import AgentFile
from loopwright.settings.loading import Source, load_settings
from loopwright.settings.provider import ProviderSettings
from loopwright.settings.templates import REFERENCE, validate_template
from loopwright.tools.bound import BoundTool
from loopwright.utils.json_values import to_json, to_text

_MODEL_ID = re.compile(r"(?!.*//)[\w@][\w.:/@+-]*", re.ASCII)
_ACTIONS_BY_STRICTNESS = ["allow", "require_approval", "deny"]
# Unlike a memory key, a prompt may hold JSON, and so `}}`.
_BROKEN_REFERENCE = re.compile(r"(?<!\\)\{\{[^{}\n]{0,60}\}{0,2}|\{ *[\w.]+ *\}\}")
_COMMAND_LINE_HINT = re.compile(r"\s*(Pass it in `variables`|List them with: loopwright).*")


def check_edits(file: AgentFile, data: dict[str, Any]) -> None:
    """Refuse what a file may hold but the page may not put there. `data` is the edited content of `file`."""
    for key in ProviderSettings.model_fields:
        if (value := get_setting(data, key)) != get_setting(file.data, key):
            _check_model_setting(file, key, value)
    for key in "instructions", "input_field", "default_information_tools":
        old_text, text = (REFERENCE.sub("", to_text(get_setting(version, key))) for version in (file.data, data))
        for fragment in _BROKEN_REFERENCE.findall(text):
            try:
                validate_template("" if fragment in old_text else fragment)
            except ValueError as error:
                raise ConfigError(f"{key}: {error}.") from None
    _check_only_tightens(file.data, data)


def _check_model_setting(file: AgentFile, key: str, value: Any) -> None:
    if key in ("model", "fallback_models"):
        if load_settings(file.source, {"api_key": None, "connections": {}}).provider == "local":
            raise ConfigError(f"{key}: for the local provider it names a download or a file. Restore its value.")
        if not all(_MODEL_ID.fullmatch(model) for model in to_list(value)):
            raise ConfigError(f"{key}: give a model's id, such as openai/gpt-oss-120b.")
    if "${" in to_json(value):
        raise ConfigError(f'{key}: remove "${{", which would send an environment variable to the provider.')


def _check_only_tightens(old: dict[str, Any], new: dict[str, Any]) -> None:
    old_policy, policy = old.get("policy") or {}, new.get("policy") or {}
    if policy != old_policy:
        old_default, default = (str(item.get("default") or "allow").strip().lower() for item in (old_policy, policy))
        if old_default in _ACTIONS_BY_STRICTNESS[_ACTIONS_BY_STRICTNESS.index(default) + 1 :]:
            raise ConfigError(f"policy: the default can only be made stricter here. Restore {old_default}.")
        added_rules = [rule for rule in to_list(policy.get("rules")) if rule not in to_list(old_policy.get("rules"))]
        if old_default == "deny" and any(rule.get("action") != "deny" for rule in added_rules):
            raise ConfigError("policy: it denies by default, so an approval rule would permit more. Remove the rule.")
    granted, old_granted = to_list(new.get("capabilities")), to_list(old.get("capabilities"))
    if "capabilities" in old and granted != old_granted and not (granted and set(granted) <= set(old_granted)):
        raise ConfigError("capabilities: here lines can only be removed, and one must remain: none would grant all.")


def load_tools(path: Path, data: dict[str, Any]) -> list[BoundTool]:
    """Validate `data` as the agent file at `path`, as a run would, and return its tools."""
    source = Source.from_path(path)
    unsaved = Source(None, source.directory, source.root)
    keyless = {key: value for key, value in data.items() if key != find_key(data, "api_key")}
    with closing(AgentDefinition(unsaved, {"name": path.stem} | keyless, ancestor_files=(path,))) as agent:
        return agent.registry.own_tools


def remove_unedited_tools(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return `new` with only the tools, rules and connections that the edits need."""
    data = {key: value for key, value in new.items() if key not in ("tools", "connections")}
    for name in "validator", "enable_validator_tool":
        if get_setting(old, "validator") == get_setting(new, "validator") is not None:
            data.pop(find_key(data, name), None)
    information_key = find_key(new, "default_information_tools")
    old_information, information = old.get(information_key) or {}, new.get(information_key) or {}
    data[information_key] = {name: entry for name, entry in information.items() if entry != old_information.get(name)}
    if isinstance(policy := new.get("policy"), dict):
        old_rules = to_list((old.get("policy") or {}).get("rules"))
        data["policy"] = policy | {"rules": [rule for rule in to_list(policy.get("rules")) if rule not in old_rules]}

    references = to_json([data.get("policy"), data[information_key], data.get("validator")])
    data["tools"] = [
        entry
        for entry in to_list(new.get("tools"))
        if entry not in to_list(old.get("tools")) or re.split(r"[.:]", get_tool_source(entry))[-1] in references
    ]
    references += to_json(data["tools"])
    connections = new.get("connections") or {}
    return data | {"connections": {name: value for name, value in connections.items() if f'"{name}' in references}}


@contextmanager
def reword_errors(data: dict[str, Any]) -> Iterator[None]:
    """Name the settings in a `ConfigError` by their labels, and remove advice that needs a terminal."""
    try:
        yield
    except ConfigError as error:
        fields = {field.key: field for field in list_agent_fields()}
        message = re.sub(r"^[\w.]+(?=:| is )", lambda match: _format_path(match[0], data), str(error))
        message = re.sub(
            r"(?<![\w{.'\"])`?([a-z]+_\w+)`?",
            lambda match: fields[match[1]].label if match[1] in fields else match[0],
            message,
        )
        raise ConfigError(_COMMAND_LINE_HINT.sub("", message)) from None


def _format_path(path: str, data: dict[str, Any]) -> str:
    keys, labels, fields = path.split("."), list[str](), list_agent_fields()
    if match := re.match(r"tools\.(\d+)", path):
        labels += map(get_tool_source, to_list(data.get("tools"))[int(match[1]) :][:1])
        keys, fields = keys[2:], get_tool_fields(is_glob=True)
    elif not any(field.key == keys[0] for field in fields):
        return path
    for key in keys:
        field = next((field for field in fields if field.key in (key, "*")), None)
        labels.append(field.label if field and field.key != "*" else f"#{int(key) + 1}" if key.isdecimal() else key)
        fields = list(field.children) if field else []
    return ", ".join(labels)
