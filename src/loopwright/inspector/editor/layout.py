"""Generates the editor's fields from the settings schema. None of them names code, an address or a credential."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from loopwright.inspector.editor.fields import Field, Kind
from loopwright.inspector.editor.output_schema import OUTPUT_SCHEMA_FIELD
from loopwright.settings.schema import AgentSettings

_EXCLUDED_PATHS = re.compile(
    r"""
    (.*[._])?(url|key|token|headers|body|provider|python|command)(?<!memory_key)
    | connections | storage | tools
    | tools\.(use|agent|restrictions)
    | tools\.(name|side_effect|capability)  # Changing one could exempt the tool from a policy rule.
    """,
    re.VERBOSE,
)
_MULTILINE_KEYS = re.compile(r"instructions|description|(?!progress).*_message")

_SECTION_KEYS = {
    "Task": r"instructions|description|input_field|title|name",
    "Tools": r"tool_search|use_parallel.*|writes_wait.*|max_observation_chars|ask_user|code_mode",
    "Information": r"default_information_tools",
    "Model": r"model.*|temperature|max_output_tokens|fallback_models",
    "Limits": r".*iteration.*|warning_.*|.*budget",
    "Memory": r"memory_.*",
    "Output": r"output_schema|.*final_output.*|.*validat.*",
    "Safety": r"policy|capabilities|guardrails|approval_.*|context_overrides",
    "Display": r".*_steps?_.*",
    "Other": r".*",
}

_CONDITION_FIELDS = (
    Field("exclusiveMinimum", "Is above", "number"),
    Field("exclusiveMaximum", "Is below", "number"),
    Field("enum", "Is one of", "lines", children=(Field("", "Value", "value"),)),
)
_MODEL_HELP = "A model's id, such as openai/gpt-oss-120b."
_OVERRIDES: dict[str, dict[str, Any]] = {
    "instructions": {"help": "The goal and system prompt. {{path}} inserts a variable."},
    "input_field": {"kind": "text"},
    "model": {"kind": "line", "help": _MODEL_HELP},
    "fallback_models": {"help": "The ids of models to try, in order, once retries are exhausted."},
    "fallback_models.*": {"kind": "line"},
    "max_iterations": {"label": "Iterations"},
    "max_output_tokens": {"label": "Tokens in a reply"},
    "warning_threshold_iteration": {"label": "Warn after iteration"},
    "warning_threshold_message": {"label": "Warning"},
    "memory_window": {"label": "Turns remembered"},
    "budget.max_cost_usd": {"label": "Max cost in dollars"},
    "default_information_tools": {"label": "Information tools"},
    "default_information_tools.*.tool": {"help": ""},
    "default_information_tools.*.parameters.*": {"kind": "value"},
    "policy.rules": {"help": "Here a rule can only be added. Change or remove one in the file."},
    "policy.rules.*.action": {"choices": ("require_approval", "deny"), "help": ""},
    "policy.rules.*.side_effect": {"kind": "choice", "choices": ("read", "write", "destructive")},
    "policy.rules.*.when": {"help": "Conditions on arguments, by name. All must hold."},
    "policy.rules.*.when.*": {"kind": "group", "children": _CONDITION_FIELDS},
    "tools.description": {"label": "Description for the model"},
    "tools.require_usage": {"label": "Must be used before the run ends"},
}
"""By path, where `*` is an item of a collection. A setting that has no type in the schema needs a `kind` here."""


@cache
def get_sections() -> dict[str, list[Field]]:
    """Return the agent's fields by section. Within one, they are in the order of the schema."""
    sections: dict[str, list[Field]] = {title: [] for title in _SECTION_KEYS}
    for field in _build_children(_get_schema(), ""):
        title = next(title for title, pattern in _SECTION_KEYS.items() if re.fullmatch(pattern, field.key))
        sections[title].append(field)
    sections["Output"].insert(0, OUTPUT_SCHEMA_FIELD)
    return {title: fields for title, fields in sections.items() if fields}


def list_agent_fields() -> list[Field]:
    return [field for fields in get_sections().values() for field in fields]


@cache
def get_tool_fields(*, is_glob: bool) -> list[Field]:
    fields = _build_children(_get_schema()["$defs"]["ToolEntry"], "tools.")
    return [field for field in fields if is_glob or field.key not in ("tags", "exclude")]


@cache
def _get_schema() -> dict[str, Any]:
    return AgentSettings.model_json_schema()


def _build_children(schema: dict[str, Any], prefix: str) -> tuple[Field, ...]:
    return tuple(filter(None, (_build_field(child, prefix + key) for key, child in schema["properties"].items())))


def _build_field(schema: Any, path: str, item_label: str = "") -> Field | None:
    schema, key = schema if isinstance(schema, dict) else {}, path.rpartition(".")[2]
    if _EXCLUDED_PATHS.fullmatch(path) or "`module:" in schema.get("description", ""):
        return None
    overrides = _OVERRIDES.get(path, {})
    label = overrides.get("label") or item_label or key.replace("_", " ").capitalize()
    field = Field(key, label, help=schema.get("description", "").replace("`", ""), default=schema.get("default"))
    if "kind" in overrides:
        return replace(field, **overrides)
    variants = [variant for variant in schema.get("anyOf", [schema]) if variant.get("type") != "null"]
    typed_field = _apply_type(field, variants, path)
    return typed_field and replace(typed_field, **overrides)


def _apply_type(field: Field, variants: list[dict[str, Any]], path: str) -> Field | None:
    """Of a union, the field edits the first variant. Return None if that has no type."""
    schema = variants[0]
    if reference := schema.get("$ref", "").rpartition("/")[2]:
        if reference == "ToolEntry":
            return replace(field, kind="tool")
        schema = _get_schema()["$defs"][reference]
    choices = tuple(schema.get("enum") or ([schema["const"]] if "const" in schema else ()))
    has_boolean = any(variant.get("type") == "boolean" for variant in variants)
    if choices or (has_boolean and not isinstance(field.default, bool)):
        return replace(field, kind="choice", choices=(*choices, True, False) if has_boolean else choices)
    if "properties" in schema:
        return replace(field, kind="group", children=_build_children(schema, f"{path}."))
    if schema.get("type") in ("array", "object"):
        item = _build_field(schema.get("items") or schema.get("additionalProperties"), f"{path}.*", field.label)
        if item is None:
            return None
        kind: Kind = "map" if schema["type"] == "object" else "list" if item.kind == "group" else "lines"
        return replace(field, kind=kind, children=(item,))
    string_kind: Kind = "text" if _MULTILINE_KEYS.fullmatch(field.key) else "line"
    kinds: dict[Any, Kind] = {"string": string_kind, "integer": "number", "number": "number", "boolean": "boolean"}
    return replace(field, kind=kinds[schema["type"]]) if schema.get("type") in kinds else None
