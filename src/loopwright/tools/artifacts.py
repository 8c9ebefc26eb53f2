"""Artifacts: results that the model passes on by token, and reads in parts with `read_artifact`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, TypedDict

from loopwright.core.errors import ToolError
from loopwright.core.tool import Schema, ToolSpec
from loopwright.tools.json_query import evaluate_query
from loopwright.utils.documents import MAX_NESTING
from loopwright.utils.json_schema import get_additional_properties, get_items, get_properties, get_types, is_too_deep
from loopwright.utils.json_values import describe_shape, from_json, to_json, to_text

TOKEN = re.compile(r"\{\{\s*artifact:([\w-]{1,64}):(\d{1,9})\s*\}\}")
MAX_EXPANDED_CHARS = 50_000_000


class StoredValue(TypedDict):
    """A tool's result as text, which any checkpointer can hold."""

    text: str
    is_json: bool


Artifacts = Mapping[str, StoredValue]


def to_stored_value(value: Any) -> StoredValue:
    text = to_text(value)
    # A date or some bytes come out as a JSON string, which reads better without its quotes.
    if not isinstance(value, str) and text.startswith('"'):
        return StoredValue(text=from_json(text), is_json=False)
    return StoredValue(text=text, is_json=not isinstance(value, str))


def parse_stored_value(result: StoredValue) -> Any:
    return from_json(result["text"]) if result["is_json"] else result["text"]


def create_token(tool: str, artifacts: Artifacts) -> str:
    prefix = f"{{{{artifact:{tool}:"
    return f"{prefix}{1 + sum(token.startswith(prefix) for token in artifacts)}}}}}"


def describe_artifact(token: str, result: StoredValue, preview_chars: int) -> str:
    """What the model sees in place of the result."""
    text = result["text"]
    summary = (
        f"JSON: {describe_shape(parse_stored_value(result))}"
        if result["is_json"]
        else f"text in {text.count(chr(10)) + 1} lines"
    )
    note = (
        f"The result is stored as {token} ({len(text)} characters of {summary}). Write that token in an argument or in "
        "your answer, and the whole value takes its place. To look inside it, call read_artifact."
    )
    preview = text[: max(preview_chars - len(note) - 20, 0)]
    return f"{note}\nIt starts:\n{preview}" if preview else note


def expand_tokens(value: Any, artifacts: Artifacts, root: Schema) -> Any:
    """Replace tokens, once: what an artifact holds is never scanned. A lone token takes its schema's type."""
    remaining_chars = MAX_EXPANDED_CHARS

    def get_artifact(match: re.Match[str]) -> StoredValue:
        nonlocal remaining_chars
        result = _get_artifact(match, artifacts)
        remaining_chars -= len(result["text"])
        if remaining_chars < 0:
            raise ToolError(f"These tokens expand to more than {MAX_EXPANDED_CHARS} characters. Use fewer.")
        return result

    def expand_value(value: Any, schema: Any) -> Any:
        if isinstance(value, dict):
            properties, additional = get_properties(schema, root), get_additional_properties(schema, root)
            return {name: expand_value(item, properties.get(name, additional)) for name, item in value.items()}
        if isinstance(value, list):
            items = get_items(schema, root)
            return [expand_value(item, items) for item in value]
        if not isinstance(value, str):
            return value
        if whole_match := TOKEN.fullmatch(value.strip()):
            return convert_to_schema_type(get_artifact(whole_match), schema, root)
        return TOKEN.sub(lambda match: get_artifact(match)["text"], value)

    expanded = expand_value(value, root)
    if is_too_deep(expanded):
        raise ToolError(f"With its tokens expanded, it is nested deeper than the limit of {MAX_NESTING}.")
    return expanded


def convert_to_schema_type(result: StoredValue, schema: Any, root: Schema) -> Any:
    types = get_types(schema, root) - {"null"}
    if types == {"string"}:
        return result["text"]
    if types and "string" not in types:  # Many tools, MCP's above all, give their JSON as text.
        with suppress(ValueError):
            return from_json(result["text"])
    return parse_stored_value(result)


@lru_cache(maxsize=1024)
def allow_tokens_in_spec(spec: ToolSpec) -> ToolSpec:
    """Providers that check calls themselves would refuse a token where the schema expects a list or an object."""
    root = spec.parameters
    widened = {
        name: {"anyOf": [schema, {"type": "string", "description": "An artifact token."}]}
        for name, schema in root.get("properties", {}).items()
        if (types := get_types(schema, root)) & {"array", "object"} and "string" not in types
    }
    return (
        ToolSpec(spec.name, spec.description, root | {"properties": root["properties"] | widened}) if widened else spec
    )


def _get_artifact(match: re.Match[str] | None, artifacts: Artifacts) -> StoredValue:
    token = f"{{{{artifact:{match[1]}:{match[2]}}}}}" if match else ""
    if token not in artifacts:
        problem = f"Unknown artifact {token}" if match else "That is not an artifact token"
        raise ToolError(f"{problem}. This run has: {', '.join(artifacts) or 'none'}.")
    return artifacts[token]


READ_ARTIFACT = ToolSpec(
    "read_artifact",
    "Read part of a stored result, or compute over all of it: count, total, filter or sort its JSON with a query.",
    {
        "type": "object",
        "properties": {
            "token": {"type": "string", "description": "The artifact's token."},
            "query": {
                "type": "string",
                "description": "A JMESPath query. On a list: length(@), sum([?status=='paid'].amount), "
                "[?amount > `100`].id, max_by(@, &amount). On a list in an object: sum(items[*].amount).",
            },
            "path": {"type": "string", "description": "A JSON path, such as items[0].name or items[*].id."},
            "search": {"type": "string", "description": "Text to find."},
            "offset": {"type": "integer", "minimum": 0, "description": "The first character to read."},
            "length": {"type": "integer", "minimum": 1, "description": "How many characters to read."},
        },
        "required": ["token"],
        "additionalProperties": False,
    },
)
DEFAULT_LENGTH = 4000
MAX_MATCHES = 10
MATCH_CONTEXT_CHARS = 120


def read_artifact(arguments: dict[str, Any], artifacts: Artifacts, max_chars: int) -> str:
    name = arguments["token"].strip(" {}").removeprefix("artifact:")  # A model may leave out the braces.
    text = _get_artifact(TOKEN.fullmatch(f"{{{{artifact:{name}}}}}"), artifacts)["text"]
    if arguments.get("path"):
        text = evaluate_query(_convert_path_to_query(arguments["path"]), text)
    if arguments.get("query"):
        text = evaluate_query(arguments["query"], text)
    offset = min(int(arguments.get("offset", 0)), len(text))
    if arguments.get("search"):
        return _search_text(text, arguments["search"], offset)[:max_chars]
    end = offset + min(int(arguments.get("length", DEFAULT_LENGTH)), max_chars)
    continuation = f"\n[{len(text) - end} more characters; continue with offset {end}]" if end < len(text) else ""
    return text[offset:end] + continuation or f"Nothing there: it has {len(text)} characters."


def _search_text(text: str, query: str, offset: int) -> str:
    matches = list(islice(re.compile(re.escape(query), re.IGNORECASE).finditer(text, offset), MAX_MATCHES + 1))
    lines = [
        f"At {match.start()}: {text[max(match.start() - MATCH_CONTEXT_CHARS, 0) : match.end() + MATCH_CONTEXT_CHARS]}"
        for match in matches[:MAX_MATCHES]
    ]
    if len(matches) > MAX_MATCHES:
        lines.append(f"[more matches; continue with offset {matches[-1].start()}]")
    return "\n".join(lines) or "No match."


def _convert_path_to_query(path: str) -> str:
    """In a `path`, a name needs no quotes, and a number is either an index or a key."""
    query = "@"
    for step in re.findall(r"""[^./\[\]'"]+""", path.removeprefix("$")):
        if re.fullmatch(r"-?[0-9]+", step):
            query += f".not_null(@[{step}], (type(@) == 'object' && [{to_json(step)}])[0])"
        else:
            query += "[*]" if step == "*" else f".{to_json(step)}"
    return query
