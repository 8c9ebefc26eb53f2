"""Lists the tools of an API description or of an agent."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from loopwright.cli import terminal
from loopwright.cli.loading import load_keyless_agent
from loopwright.cli.terminal import Cell, format_count, format_line, print_columns, print_note, stderr, stdout
from loopwright.core.errors import ConfigError, suggest_name
from loopwright.core.tool import Tool, ToolSpec, normalize_tool_name
from loopwright.models.schemas import normalize_tool_schema
from loopwright.settings.loading import Source
from loopwright.settings.openapi import OpenAPISettings
from loopwright.tools.connections import ExcludedOperation, build_readable_tools, get_bulk_exclusion_reason
from loopwright.tools.openapi import OpenAPIConnection
from loopwright.tools.openapi.cache import parse_cached
from loopwright.tools.openapi.description import MAX_DESCRIPTION_BYTES
from loopwright.tools.openapi.transport import is_url
from loopwright.utils.documents import read_bytes
from loopwright.utils.secrets import SecretRedactor


class Listing(NamedTuple):
    tools: list[dict[str, Any]]
    exclusions: list[ExcludedOperation]


def is_agent_file(source: str) -> bool:
    if is_url(source):
        return False
    document = parse_cached(read_bytes(source, max_bytes=MAX_DESCRIPTION_BYTES, file_kind="file"), source)
    keys = document.keys() if isinstance(document, dict) else set()
    return bool(keys & {"instructions", "tools", "connections"}) and not keys & {"openapi", "swagger"}


def list_agent_tools(file: Path, globs: Sequence[str]) -> Listing:
    with load_keyless_agent(file) as agent:
        registry, matches_glob = agent.definition.registry, _build_matcher(globs)
        tools = [
            _serialize_tool(tool.spec, tool.tool.operation, tool.side_effect)
            for tool in registry.tools.values()
            if matches_glob(*tool.aliases)
        ]
        exclusions = [excluded for excluded in registry.excluded_operations if matches_glob(excluded.operation)]
    return Listing(tools, exclusions)


def list_description_tools(
    source: str, name: str | None, globs: Sequence[str], tags: Sequence[str], *, include_all: bool
) -> Listing:
    """List the operations of `source`. Unless `include_all`, exclude those that a glob in an agent file excludes."""
    name = name or normalize_tool_name(Path(urlsplit(source).path if is_url(source) else source).stem or "api")
    root = Path.cwd() if is_url(source) else Source.from_path(source).root
    settings = Source.from_path(None).parse(OpenAPISettings, {"openapi": source})
    connection = OpenAPIConnection(name, settings, directory=Path(), root=root, secrets=SecretRedactor())

    known_tags = sorted({tag for operation in connection.operations for tag in operation.tags})
    for tag in tags:
        if not _build_matcher([tag])(*known_tags):
            hint = suggest_name(tag, known_tags) or f" It has: {', '.join(known_tags[:100]) or 'none'}."
            raise ConfigError(f'The description has no tag "{tag}".{hint}')

    matches_glob, matches_tag = _build_matcher(globs), _build_matcher(tags)
    operation_ids, exclusions = [], []
    for operation in connection.operations:
        if not (matches_glob(operation.id, f"{name}.{operation.id}") and matches_tag(*operation.tags)):
            continue
        if not include_all and (reason := get_bulk_exclusion_reason(operation)):
            exclusions.append(ExcludedOperation(operation.id, reason))
        else:
            operation_ids.append(operation.id)
    tools = build_readable_tools(connection, operation_ids, exclusions)
    return Listing([_serialize_tool(tool, id, tool.side_effect) for id, tool in tools.items()], exclusions)


def print_listing(listing: Listing, *, first_column: str, as_json: bool) -> None:
    tools, exclusions = listing
    if as_json:
        terminal.print_json(tools)
    else:
        rows: list[list[Cell]] = []
        for tool in tools:
            side_effect = terminal.format_side_effect(tool["sideEffect"])
            rows.append([format_line(tool[first_column]), side_effect, format_line(tool["description"], 100)])
        if rows:
            print_columns(stdout, rows, header=[first_column.upper(), "CLASS", "DESCRIPTION"], crop=True)
        print_note(f"\n{format_count(len(rows), 'tool')}.", "dim")
    if reasons := {excluded.reason for excluded in exclusions}:
        hint = "" if "unreadable" in reasons else " To use one, name it in the agent file."
        if reasons > {"unreadable"}:
            hint = " Unless it is unreadable, you can use one by naming it in the agent file."
        print_note(f"Excluded: {format_count(len(exclusions), 'operation')}.{hint}", "yellow")
        print_columns(stderr, [[format_line(excluded.operation), excluded.reason] for excluded in exclusions], indent=2)


def _serialize_tool(tool: Tool | ToolSpec, operation: str | None, side_effect: str | None) -> dict[str, Any]:
    fields = {"name": tool.name, "operation": operation, "sideEffect": side_effect, "description": tool.description}
    return fields | {"parameters": normalize_tool_schema(tool.parameters)}


def _build_matcher(globs: Sequence[str]) -> Callable[..., bool]:
    """Return a predicate that is true if any of its arguments matches any of `globs`, or if `globs` is empty."""
    return lambda *names: not globs or any(fnmatchcase(name.lower(), glob.lower()) for name in names for glob in globs)
