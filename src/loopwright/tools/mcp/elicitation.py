"""Asks a person to fill in an MCP server's form, through the pause that any tool's `interrupt()` causes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langgraph.types import interrupt

from loopwright.core.errors import ConfigError, ToolError
from loopwright.tools.openapi.coercion import as_dict
from loopwright.utils.json_schema import compile_schema, describe_violations
from loopwright.utils.json_values import from_json

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


class FormsRequiredError(ToolError):
    """The call has not run. The server needs `forms` (elicitation parameters, by key) and its `state` sent back."""

    def __init__(self, message: str, forms: dict[str, dict[str, Any]], state: str | None) -> None:
        super().__init__(message)
        self.forms = forms
        self.state = state


@dataclass(frozen=True)
class FormAnswers:
    results: dict[str, dict[str, Any]]
    state: str | None


def ask_for_answers(required: FormsRequiredError) -> FormAnswers:
    """Raises GraphInterrupt until every form has an answer. The call then starts again, and gets a fresh state."""
    return FormAnswers({key: _ask_for_result(form) for key, form in required.forms.items()}, required.state)


def _ask_for_result(form: dict[str, Any]) -> dict[str, Any]:
    schema = as_dict(form.get("requestedSchema"))
    fields = as_dict(schema.get("properties"))
    try:
        validator = compile_schema(schema | {"type": "object", "additionalProperties": False}, "The server's form")
    except ConfigError as error:
        raise ToolError(f"The call has not run. {error}") from None
    question = {"question": form.get("message"), "schema": schema}
    while True:
        answer = interrupt(question)
        if fields:
            content = _parse_content(answer, fields)
            if not (problem := describe_violations(validator, content)):
                return {"action": "accept", "content": content}
        elif isinstance(is_confirmed := _parse_value(answer, "boolean"), bool):
            return {"action": "accept", "content": {}} if is_confirmed else {"action": "decline"}
        else:
            problem = "Answer yes or no."
        question = question | {"error": problem}


def _parse_content(answer: Any, fields: dict[str, Any]) -> Any:
    """The answer is an object, its JSON text, or for a form with one field that field's value."""
    content = _parse_value(answer, "object")
    if len(fields) > 1 or (isinstance(content, dict) and content.keys() == fields.keys()):
        return content
    return {name: _parse_value(answer, as_dict(field).get("type")) for name, field in fields.items()}


def _parse_value(answer: Any, type_name: Any) -> Any:
    if not isinstance(answer, str) or type_name == "string":
        return answer
    if type_name == "boolean":
        return _BOOLEANS.get(answer.strip().lower(), answer)
    with suppress(ValueError):
        return from_json(answer)
    return answer
