"""The tools that the editor offers: a connection's operations, and the project's agents and Python tools."""

import ast
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Operation, Schema, Tool
from loopwright.inspector.project import AgentFile
from loopwright.settings.loading import load_settings
from loopwright.settings.tools import ToolEntry, to_tool_entry
from loopwright.tools.connections import Connections, is_glob
from loopwright.utils.json_schema import get_properties
from loopwright.utils.secrets import SecretRedactor

MAX_PACKAGE_DEPTH = 3
_SKIPPED_DIRECTORIES = {"tests", "node_modules", "build", "dist", "__pycache__"}
_CLASSIFYING_KEYS = {"side_effect", "sideEffect", "capability", "untrusted", "open_world", "openWorld"}


@dataclass
class CatalogEntry:
    source: str
    """`connection.operation`, `module:function`, or the relative path of an agent file."""
    entry: Any
    """What selecting it adds to `tools`."""
    description: str = ""
    operation: Operation | None = None
    schema: Schema = field(default_factory=dict)
    tool: Tool | None = None
    globs: dict[int, str] = field(default_factory=dict)
    """The globs that select it unless their `exclude` names it, by their index in `tools`."""

    @property
    def parameters(self) -> list[str]:
        return list(get_properties(self.schema, self.schema))


def get_tool_source(entry: Any) -> str:
    settings = to_tool_entry(entry)
    if agent := settings.get("agent"):
        return Path(str(agent)).as_posix()
    return str(settings.get("use") or settings.get("python"))


def list_operations(file: AgentFile, name: str) -> list[CatalogEntry]:
    """Open only the connection `name`, so that an unavailable one does not affect the others."""
    redactor, only_connection = SecretRedactor(), {name: file.connections.get(name)}
    try:
        with file.redact_environment():
            settings = load_settings(file.source, {"api_key": None, "connections": only_connection})
            with closing(Connections(settings, file.source, redactor)) as connections:
                entries = _read_operations(connections, name)
                for index, glob in enumerate(settings.tools):
                    for source in _select_glob(connections, name, glob) & entries.keys():
                        entries[source].globs[index] = str(glob.use)
    except ConfigError as error:
        raise ConfigError(redactor.redact(str(error))) from None
    return list(entries.values())


def _read_operations(connections: Connections, name: str) -> dict[str, CatalogEntry]:
    connection, entries = connections.connect(name), {}
    for operation in connection.operations:
        if is_glob(ToolEntry(use=(source := f"{name}.{operation.id}"))):
            continue  # A name that contains a wildcard would select other operations too.
        # As a plain string, a name with a colon would be parsed as `module:function`.
        entry = entries[source] = CatalogEntry(source, {"use": source} if ":" in source else source, "", operation)
        with suppress(ConfigError):  # The error is reported if the operation is selected.
            tool = connection.get_tool(operation.id)
            entry.tool, entry.description, entry.schema = tool, tool.description, tool.parameters
    return entries


def _select_glob(connections: Connections, name: str, glob: ToolEntry) -> set[str]:
    if is_glob(glob) and str(glob.use).partition(".")[0] == name:
        wildcards = [pattern for pattern in glob.exclude if "*" in pattern or "?" in pattern]
        with suppress(ConfigError):  # The error is reported on save.
            return {str(tool.operation) for tool in connections.select(glob.model_copy(update={"exclude": wildcards}))}
    return set()


def matches_glob(entry: CatalogEntry, glob: ToolEntry) -> bool:
    """Whether the pattern and tags of `glob` match `entry`, even if it is excluded or destructive."""
    if not (entry.operation and is_glob(glob)):
        return False
    pattern = str(glob.use) if "." in str(glob.use) else f"{glob.use}.*"
    has_tag = any(fnmatchcase(tag.lower(), expected.lower()) for tag in entry.operation.tags for expected in glob.tags)
    return fnmatchcase(entry.source.lower(), pattern.lower()) and (has_tag or not glob.tags)


def list_project_tools(file: AgentFile, agent_files: Sequence[AgentFile]) -> list[CatalogEntry]:
    """Return the other agents, the functions that any agent lists, and those decorated with `@tool`."""
    entries = {entry.source: entry for entry in _iter_decorated_functions(file.source.root)}
    for other in agent_files:
        if other.path != file.path and other.data:
            path = Path(os.path.relpath(other.path, file.path.parent)).as_posix()
            entries[path] = CatalogEntry(path, {"agent": path}, str(other.data.get("description") or other.name))
        for settings in map(to_tool_entry, other.tools if other.source.root == file.source.root else ()):
            if isinstance(source := settings.get("python"), str):
                entry = entries.setdefault(source, CatalogEntry(source, {"python": source}))
                # Without these, a destructive function would escape the policy rules on its class.
                entry.entry |= {key: value for key, value in settings.items() if key in _CLASSIFYING_KEYS}
    return list(entries.values())


def _iter_decorated_functions(root: Path) -> Iterator[CatalogEntry]:
    """Parse the modules under `root`. Importing them would execute code that no agent file names."""
    for path in _iter_modules(root, MAX_PACKAGE_DEPTH):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.parse(content).body if b"tool" in (content := path.read_bytes()) else ():
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _has_tool_decorator(node):
                    source = f"{module}:{node.name}"
                    schema = {"properties": {arg.arg: Schema() for arg in (*node.args.args, *node.args.kwonlyargs)}}
                    yield CatalogEntry(source, {"python": source}, ast.get_docstring(node) or "", schema=schema)


def _has_tool_decorator(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any(ast.unparse(node).partition("(")[0].split(".")[-1] == "tool" for node in function.decorator_list)


def _iter_modules(directory: Path, depth: int) -> Iterator[Path]:
    for path in sorted(directory.glob("*")):
        if path.is_symlink() or not path.stem.isidentifier() or path.name in _SKIPPED_DIRECTORIES:
            continue
        if path.suffix == ".py":
            yield path
        elif depth and path.is_dir() and not os.path.exists(path / "pyvenv.cfg"):  # noqa: PTH110 - It never raises.
            yield from _iter_modules(path, depth - 1)
