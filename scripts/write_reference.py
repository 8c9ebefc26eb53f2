"""Writes the reference, the editor schema and the typed keywords from the settings classes. Run `make docs`."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.alias_generators import to_camel

from loopwright.settings.schema import AgentSettings
from loopwright.settings.tools import Pagination, ToolEntry, ToolSettings

ROOT = Path(__file__).parents[1]
SECTION_TITLES = {
    "AgentSettings": "Top level",
    "ModelSettings": "`model_settings`",
    "FallbackModel": "An entry of `fallback_models`",
    "ToolEntry": "An entry of `tools`",
    "Restriction": "A restriction",
    "Pagination": "`paginate`",
    "InformationTool": "An entry of `default_information_tools`",
    "OpenAPISettings": "An OpenAPI connection",
    "Auth": "`auth`",
    "HTTPSettings": "An `http` connection",
    "HTTPService": "`http`",
    "HTTPOperation": "An entry of `http.operations`",
    "MCPSettings": "An MCP connection",
    "MCPServer": "`mcp`",
    "MCPAuth": "`mcp.auth`",
    "Budget": "`budget`",
    "UserBudget": "`user_budget`",
    "Price": "An entry of `budget.prices`",
    "PolicySettings": "`policy`",
    "Rule": "An entry of `policy.rules`",
    "GuardrailSettings": "`guardrails`",
    "GuardrailEntry": "A guardrail",
}
STRING_SHORTHAND_SECTIONS = {"ToolEntry", "GuardrailEntry"}
# These accept aliases of their fields, which an editor must not flag as errors.
ALIASED_SECTIONS = {"Auth", "HTTPSettings", "MCPAuth", "MCPSettings"}
SPECIAL_TYPES = {
    Any: "Any",
    NoneType: "None",
    SecretStr: "str | SecretStr",
    ToolEntry: "Any",
    Pagination: "bool | Mapping[str, Any]",
}
MAX_LITERALS = 5  # More would not fit on a line.


def get_sections() -> dict[str, Any]:
    schema = AgentSettings.model_json_schema()
    return {"AgentSettings": schema, **schema.pop("$defs")}


def render_reference() -> str:
    lines = [
        "# Settings",
        "",
        "Every key of the [agent file](agent-file.md). `make docs` writes this page from the code.",
    ]
    for name, section in sorted(get_sections().items(), key=lambda item: list(SECTION_TITLES).index(item[0])):
        lines += ["", f"## {SECTION_TITLES[name]}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        required = section.get("required", [])
        for key, field in sorted(section["properties"].items(), key=lambda item: item[0] not in required):
            default = "" if field.get("default") is None else f"`{json.dumps(field['default']).strip(chr(34))}`"
            lines.append(f"| `{key}` | {'required' if key in required else default} | {field['description']} |")
    return "\n".join(lines) + "\n"


def render_json_schema() -> str:
    definitions = {name: _build_input_schema(name, section) for name, section in get_sections().items()}
    root_schema = definitions.pop("AgentSettings")
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Loopwright agent"}
    return json.dumps(header | root_schema | {"$defs": definitions}, indent=1) + "\n"


def _build_input_schema(name: str, section: dict[str, Any]) -> dict[str, Any]:
    fields = {
        alias: _relax_schema(field) for key, field in section["properties"].items() for alias in (key, to_camel(key))
    }
    return {
        "type": ["object", "string"] if name in STRING_SHORTHAND_SECTIONS else "object",
        "properties": fields,
        "required": section.get("required", []),
        "additionalProperties": name in ALIASED_SECTIONS,
    }


def _relax_schema(schema: Any) -> Any:
    """Accept a single value in place of a list, and a number in place of a string."""
    if isinstance(schema, list):
        return [_relax_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    relaxed = {
        "anyOf" if key == "oneOf" else key: _relax_schema(value) for key, value in schema.items() if key != "title"
    }
    if relaxed.get("type") == "string" and "enum" not in relaxed:
        relaxed["type"] = ["string", "number"]
    if relaxed.get("type") == "array":
        items = relaxed.pop("items")
        del relaxed["type"]
        relaxed["anyOf"] = [{"type": "array", "items": items}, items]
    return relaxed


def render_keywords() -> str:
    lines = [
        '"""The keywords of `Agent` and `tool`, for type checkers. `make docs` writes this file from the settings."""',
        "",
        "from collections.abc import Iterable, Mapping",
        "from typing import Any, Literal, TypedDict",
        "",
        "from pydantic import SecretStr",
    ]
    for name, section in ("AgentKeywords", AgentSettings), ("ToolKeywords", ToolSettings):
        lines += ["", "", f"class {name}(TypedDict, total=False):"]
        for key, field in section.model_fields.items():
            if key != "output_schema":  # `Agent` declares it, to infer the output's type.
                lines.append(f"    {key}: {_format_type(field.annotation)}")
    return "\n".join(lines) + "\n"


def _format_type(annotation: Any) -> str:
    """Return the type of what a caller may pass for a field of type `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is Literal:
        return f"Literal{json.dumps(arguments)}" if len(arguments) <= MAX_LITERALS else "str"
    if origin in (Union, UnionType):
        members = dict.fromkeys(map(_format_type, arguments))
        return "Any" if "Any" in members else " | ".join(members)
    if origin is list:  # A single item stands for a list.
        return "Any" if (item := _format_type(arguments[0])) == "Any" else f"Iterable[{item}]"
    if origin is dict:
        return f"Mapping[str, {_format_type(arguments[1])}]"
    if annotation in SPECIAL_TYPES:
        return SPECIAL_TYPES[annotation]
    return "Mapping[str, Any]" if issubclass(annotation, BaseModel) else str(annotation.__name__)


FILES = {
    "docs/settings.md": render_reference,
    "src/loopwright/agent.schema.json": render_json_schema,
    "src/loopwright/settings/keywords.py": render_keywords,
}

if __name__ == "__main__":
    for path, render in FILES.items():
        (ROOT / path).write_text(render())
