"""An agent's connections, each opened when a tool first names it, and the selection of their operations."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from loopwright.core.errors import ConfigError, suggest_name
from loopwright.core.tool import Operation, Tool, ToolSource
from loopwright.settings.http import HTTPSettings
from loopwright.settings.loading import Source
from loopwright.settings.mcp import MCPSettings
from loopwright.settings.openapi import OpenAPISettings
from loopwright.settings.schema import AgentSettings
from loopwright.settings.secrets import list_secret_names
from loopwright.settings.tools import ToolEntry
from loopwright.tools.custom_source import CustomSource
from loopwright.tools.lock import read_lock_format
from loopwright.utils.garbage_collection import pause_garbage_collection
from loopwright.utils.importing import import_object
from loopwright.utils.secrets import SecretRedactor, is_secret_name

if TYPE_CHECKING:
    from loopwright.tools.openapi import OpenAPIConnection

logger = logging.getLogger("loopwright.tools")

MIN_URL_SECRET_LENGTH = 12  # A shorter password, such as "postgres", may be in an address by chance.


@dataclass(frozen=True, slots=True)
class ExcludedOperation:
    operation: str
    reason: str


def is_glob(entry: ToolEntry) -> bool:
    return entry.use is not None and ("." not in entry.use or "*" in entry.use or "?" in entry.use)


def get_bulk_exclusion_reason(operation: Operation) -> str | None:
    if operation.side_effect == "destructive":
        return "destructive"
    return "admin" if operation.admin else None


@pause_garbage_collection()
def build_readable_tools(
    connection: ToolSource, operation_ids: Iterable[str], excluded: list[ExcludedOperation], prefix: str = ""
) -> dict[str, Tool]:
    """By operation id. One that cannot be read is reported under `prefix`, and the rest stay usable."""
    tools = {}
    for operation_id in operation_ids:
        try:
            tools[operation_id] = connection.get_tool(operation_id)
        except ConfigError as error:
            logger.warning("%r is left out. %s", prefix + operation_id, error)
            excluded.append(ExcludedOperation(prefix + operation_id, "unreadable"))
    return tools


class Connections:
    def __init__(self, settings: AgentSettings, source: Source, secrets: SecretRedactor) -> None:
        self._settings = settings.connections
        self._source = source
        self._secrets = secrets
        self._connections: dict[str, ToolSource] = {}
        self._apis: dict[str, OpenAPIConnection] = {}
        self._close_callbacks: list[Callable[[], None]] = []
        self.excluded_operations: list[ExcludedOperation] = []
        self.secret_names: dict[str, str] = {}
        """By the name of each secret that a run must supply: an open connection that refers to it."""
        self.dropped_paths: dict[str, str] = {}
        """By connection: the path that its description's server has, and its `base_url` lacks."""

    def select(self, entry: ToolEntry, *keys: str | int) -> list[Tool]:
        """The tools that `entry` selects. `keys` locate it in the agent file."""
        name, _, pattern = (entry.use or "").partition(".")
        if name not in self._settings:
            hint = suggest_name(name, self._settings) or ' Write "connection.operation", or "python: module:function".'
            if pattern.endswith(("yaml", "yml", "json")):
                hint = f' For a sub-agent, write "agent: {entry.use}".'
            raise self._source.create_error(keys, f'there is no connection "{name}".{hint}')
        with self._source.locate_errors("connections", name):
            connection = self.connect(name)
        with self._source.locate_errors(*keys):
            if is_glob(entry):
                selected_ids = self._select_by_glob(name, pattern or "*", entry)
                tools = build_readable_tools(connection, selected_ids, self.excluded_operations, f"{name}.")
                # If none is readable, get_tool raises with the reason.
                tools = tools or {selected_ids[0]: connection.get_tool(selected_ids[0])}
            elif entry.tags or entry.exclude:
                raise ConfigError(f'`tags` and `exclude` go with a glob, such as "{name}.*".')
            elif pattern in (known_ids := [operation.id for operation in connection.operations]):
                tools = {pattern: connection.get_tool(pattern)}
            else:
                problem = f'connection "{name}" has no operation "{pattern}".{suggest_name(pattern, known_ids)}'
                raise ConfigError(f"{problem}\n{self._format_listing_hint(name, known_ids)}")
            if name in self._apis:
                self._apis[name].apply_tool_settings(tools, entry)
            elif entry.multi_segment:
                raise ConfigError(f'`multi_segment` is for the operations of an HTTP API, which "{name}" is not.')
            return list(tools.values())

    def close(self) -> None:
        """Close the connections that were opened from settings. A user's ToolSource may be shared, and stays open."""
        for close_connection in self._close_callbacks:
            close_connection()

    def connect(self, name: str) -> ToolSource:
        if name not in self._connections:
            self._connections[name] = self._create_connection(name, self._settings[name])
        return self._connections[name]

    def _create_connection(self, name: str, settings: object) -> ToolSource:
        directory, root = self._source.directory, self._source.root
        operations = None
        if isinstance(settings, HTTPSettings):
            http, operations = settings.http, settings.http.operations
            for variable in self._find_secret_variables(http.model_dump_json(include={"operations"})):
                hint = "Put it in `auth`, `headers` or `base_url`."
                raise ConfigError(f"`operations` holds ${{{variable}}}, which the model and the lock would see. {hint}")
            settings = OpenAPISettings(openapi=name, base_url=http.base_url, auth=http.auth, headers=http.headers)
        if not isinstance(settings, MCPSettings | OpenAPISettings):
            return CustomSource(name, import_object(settings, root) if isinstance(settings, str) else settings)
        self._register_url_secrets(settings)
        for secret_name in list_secret_names(settings.mcp if isinstance(settings, MCPSettings) else settings):
            self.secret_names.setdefault(secret_name, name)
        if isinstance(settings, MCPSettings):
            from loopwright.tools.mcp import MCPConnection

            server = MCPConnection(name, settings, directory=directory, secrets=self._secrets)
            self._close_callbacks.append(server.close)
            return server
        from loopwright.tools.openapi import OpenAPIConnection

        api = OpenAPIConnection(
            name, settings, directory=directory, root=root, secrets=self._secrets, operations=operations
        )
        api.lock_format = read_lock_format(self._source.file)
        api.require_base_url()
        self._apis[name] = api
        if api.dropped_path:
            self.dropped_paths[name] = api.dropped_path
        return api

    def _register_url_secrets(self, settings: MCPSettings | OpenAPISettings) -> None:
        """Some services take their key in the path, as in /bot123:abc, where only its variable's name identifies it."""
        if isinstance(settings, MCPSettings):
            parts = [settings.mcp.url]
        else:
            parts = [settings.base_url, *settings.server_variables.values()]
        for name in self._find_secret_variables(" ".join(filter(None, parts))):
            self._secrets.add(self._source.env[name])

    def _find_secret_variables(self, text: str) -> list[str]:
        """Return the names of the secret environment variables whose values are in `text`."""
        return [
            name
            for name, value in self._source.env.items()
            if len(value) >= MIN_URL_SECRET_LENGTH and value in text and is_secret_name(name) and "://" not in value
        ]

    def _select_by_glob(self, name: str, pattern: str, entry: ToolEntry) -> list[str]:
        operations = self._connections[name].operations
        known_ids = [operation.id for operation in operations]
        tags = {tag.lower() for operation in operations for tag in operation.tags}
        for tag in entry.tags:
            if not any(_matches_any(candidate, [tag]) for candidate in tags):
                raise ConfigError(f'connection "{name}" has no tag "{tag}".{suggest_name(tag, tags)}')
        excluded = [candidate.removeprefix(f"{name}.") for candidate in entry.exclude]
        for candidate in excluded:  # A mistyped exclusion would let the operation in.
            if "*" not in candidate and not any(_matches_any(operation_id, [candidate]) for operation_id in known_ids):
                hint = suggest_name(candidate, known_ids)
                raise ConfigError(f'exclude names "{candidate}", which "{name}" does not have.{hint}')

        selected_ids = []
        for operation in operations:
            is_tagged = not entry.tags or any(_matches_any(tag, entry.tags) for tag in operation.tags)
            if is_tagged and _matches_any(operation.id, [pattern]):
                reason = "excluded" if _matches_any(operation.id, excluded) else get_bulk_exclusion_reason(operation)
                if reason:
                    self.excluded_operations.append(ExcludedOperation(f"{name}.{operation.id}", reason))
                else:
                    selected_ids.append(operation.id)
        if not selected_ids:
            raise ConfigError(
                f'"{entry.use}" selects nothing. Destructive and admin operations must be named one by one.\n'
                + self._format_listing_hint(name, known_ids)
            )
        return selected_ids

    def _format_listing_hint(self, name: str, known_ids: list[str]) -> str:
        settings = self._settings[name]
        if not isinstance(settings, OpenAPISettings):
            return f"It has: {', '.join(known_ids[:100])}."
        return f"List them with: loopwright tools {self._source.format_path(str(settings.openapi))} --all"


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
