"""Builds an agent's tools from its settings."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol, cast

from loopwright.core.errors import ConfigError, suggest_name
from loopwright.core.tool import Schema, Tool
from loopwright.settings.loading import Key, Source
from loopwright.settings.schema import AgentSettings
from loopwright.settings.tools import InformationTool, ToolEntry, ToolSettings
from loopwright.tools.bound import BoundTool, accepts_parameter, expand_parameter_aliases, parse_parameter_path
from loopwright.tools.connections import Connections, ExcludedOperation, is_glob
from loopwright.tools.declaration import DeclaredTool, get_explicit_settings, merge_settings
from loopwright.tools.python import build_python_tool
from loopwright.tools.restrictions import Restrictions, check_allowed_values
from loopwright.tools.search import MAX_TOOLS, TOOL_SEARCH
from loopwright.tools.subagent import SubAgent, build_subagent_tool
from loopwright.utils.importing import import_object
from loopwright.utils.json_schema import get_properties
from loopwright.utils.secrets import SecretRedactor

BUILT_IN_NAMES = ("final_output", "read_artifact", "tool_search")


class _LoadedAgent(SubAgent, Protocol):
    registry: "ToolRegistry"


@dataclass(frozen=True)
class _Selection:
    """A tool with the settings of the entry that selected it."""

    identity: Any
    """Equal for two entries that mean the same function, operation or agent."""
    tool: Tool
    settings: dict[str, Any]
    keys: tuple[Key, ...]
    from_glob: bool = False
    subagent: SubAgent | None = None


class ToolRegistry:
    def __init__(
        self,
        settings: AgentSettings,
        source: Source,
        secrets: SecretRedactor,
        load_agent: Callable[[str | SubAgent], _LoadedAgent],
    ) -> None:
        self._source = source
        self._load_agent = load_agent
        self._connections = Connections(settings, source, secrets)
        self._listed: dict[str, _Selection] = {}
        self.tools: dict[str, BoundTool] = {}
        """What the model may call, by name."""
        try:
            self._register_tools(settings.tools, settings.tool_search)
            self.information = {
                name: self._bind_information_tool(name, entry)
                for name, entry in settings.default_information_tools.items()
            }
            validator = settings.validator if settings.enable_validator_tool is not False else None
            self.validator = self._bind_host_tool(validator, "validator") if validator else None
            # A write, whatever it declares, so that it is not retried after a timeout.
            notifier = settings.approval_notifier and settings.approval_notifier.model_copy(
                update={"side_effect": "write"}
            )
            self.notifier = self._bind_host_tool(notifier, "approval_notifier") if notifier else None
        except BaseException:
            self._connections.close()
            raise
        host_tools = [*self.information.values(), *filter(None, [self.validator, self.notifier])]
        self.own_tools = list(dict.fromkeys([*self.tools.values(), *host_tools]))
        self.dropped_paths = self._connections.dropped_paths
        self.secret_names = self._connections.secret_names
        self.restricted = [tool for tool in self.own_tools if tool.settings.restrictions]
        self.subagents = [cast(_LoadedAgent, tool.subagent) for tool in self.own_tools if tool.subagent]
        self.depth: int = max((agent.registry.depth + 1 for agent in self.subagents), default=0)

    @property
    def excluded_operations(self) -> list[ExcludedOperation]:
        """The operations that a glob matched but did not select, and why."""
        selected = {tool.tool.operation for tool in self.tools.values()}
        excluded = dict.fromkeys(self._connections.excluded_operations)
        return [exclusion for exclusion in excluded if exclusion.operation not in selected]

    def iter_tools(self) -> Iterator[BoundTool]:
        """Every tool that a run could reach, through sub-agents too."""
        yield from self.own_tools
        for agent in self.subagents:
            yield from agent.registry.iter_tools()

    def close(self) -> None:
        self._connections.close()

    def _register_tools(self, entries: list[ToolEntry], tool_search: str | bool) -> None:
        selections = [
            selection for index, entry in enumerate(entries) for selection in self._select_tools(entry, "tools", index)
        ]
        named = {selection.identity for selection in selections if selection.tool.operation and not selection.from_glob}
        # A glob's settings, above all its restrictions, also apply where the operation is listed by name.
        glob_settings: dict[Any, dict[str, Any]] = {}
        for selection in selections:
            if selection.from_glob:
                earlier = glob_settings.get(selection.identity, {})
                glob_settings[selection.identity] = merge_settings(earlier, selection.settings)
        for selection in selections:
            inherited = glob_settings.get(selection.identity, {}) if selection.tool.operation else {}
            if not selection.from_glob:
                self._register_tool(replace(selection, settings=merge_settings(inherited, selection.settings)))
            elif selection.identity not in named:
                named.add(selection.identity)
                self._register_tool(replace(selection, settings=inherited))
        self._check_allow_lists(selections)
        is_search_on = len(self.tools) > MAX_TOOLS if tool_search == "auto" else tool_search
        if is_search_on and (conflicting := self._listed.get(TOOL_SEARCH.name)):
            message = 'a built-in tool is named "tool_search" too. Give this one a `name`, or set tool_search: false.'
            raise self._source.create_error(conflicting.keys, message)

    def _check_allow_lists(self, selections: list[_Selection]) -> None:
        """Check each entry's own lists. One that is inherited from a glob may hold values for other operations."""
        restricted = (selection for selection in selections if selection.settings.get("restrictions"))
        for keys, group in groupby(restricted, lambda selection: selection.keys):
            tools = [self._bind_tool(selection) for selection in group]
            with self._source.locate_errors(*keys):
                check_allowed_values(tools)

    def _register_tool(self, selection: _Selection) -> None:
        tool = self._bind_tool(selection)
        if tool.name in self.tools or (tool.name in BUILT_IN_NAMES and tool.name != TOOL_SEARCH.name):
            raise self._source.create_error(selection.keys, self._describe_name_conflict(tool))
        self.tools[tool.name] = tool
        self._listed[tool.name] = selection

    def _describe_name_conflict(self, tool: BoundTool) -> str:
        owner, operation = "a built-in tool", tool.tool.operation
        if other := self.tools.get(tool.name):
            owner = f'"{other.tool.operation}"' if other.tool.operation not in (None, operation) else "another tool"
        if not (tool.from_glob and operation):
            return f'{owner} is named "{tool.name}" too. Give this one a `name`.'
        return (
            f'{owner} and "{operation}" are both named "{tool.name}". '
            f"Add `exclude: [{operation.partition('.')[2]}]` to this glob, "
            f"or add the entry `{{use: {operation}, name: another_name}}`."
        )

    def _bind_information_tool(self, name: str, entry: InformationTool) -> BoundTool:
        keys = ("default_information_tools", name)
        tool = self._bind_host_tool(entry.tool, *keys)
        # At run time a mistyped parameter would only show in the prompt, where nobody looks.
        for parameter in entry.parameters if tool.schema.get("additionalProperties") is False else ():
            with self._source.locate_errors(*keys, "parameters", parameter):
                tool.check_parameter(parameter)
        return tool

    def _bind_host_tool(self, entry: ToolEntry, *keys: Key) -> BoundTool:
        """A validator or information tool. One that is also listed keeps its listed settings on this route."""
        if entry.use in self._listed:
            name, requested = entry.use, get_explicit_settings(entry)
        elif is_glob(entry):
            hint = suggest_name(entry.use or "", self.tools) or " Name exactly one tool."
            raise self._source.create_error(keys, f'no listed tool is named "{entry.use}".{hint}')
        else:
            [selection] = self._select_tools(entry, *keys)
            matching_names = [name for name, listed in self._listed.items() if listed.identity == selection.identity]
            if not matching_names:
                # A validator or information tool is a read, unless it declares a side effect.
                defaults = {} if selection.tool.side_effect or selection.subagent else {"side_effect": "read"}
                return self._bind_tool(replace(selection, settings=defaults | selection.settings))
            name, requested = matching_names[0], selection.settings
        listed = self._listed[name]
        # In rising precedence: `tool(...)`, the entry in `tools`, this entry's own keys.
        settings = merge_settings(merge_settings(requested, listed.settings), get_explicit_settings(entry))
        if settings == merge_settings({}, listed.settings) and not listed.from_glob:
            return self.tools[name]
        return self._bind_tool(replace(listed, settings=settings, keys=keys, from_glob=False))

    def _bind_tool(self, selection: _Selection) -> BoundTool:
        with self._source.locate_errors(*selection.keys):
            settings = ToolSettings(**selection.settings)
            tool = BoundTool(selection.tool, settings, from_glob=selection.from_glob, subagent=selection.subagent)
            if not tool.from_glob:
                Restrictions(tool, None)  # Raises for a restriction that would be refused in every run.
            return tool

    def _select_tools(self, entry: ToolEntry, *keys: Key) -> list[_Selection]:
        settings = get_explicit_settings(entry)
        if entry.use is None:
            with self._source.locate_errors(*keys):
                return [self._select_local_tool(entry, settings, keys)]
        tools = self._connections.select(entry, *keys)
        if not is_glob(entry):
            return [_Selection(tools[0].operation, tools[0], settings, keys)]
        with self._source.locate_errors(*keys):
            tool_settings = _distribute_settings(settings, tools)
        return [
            _Selection(tool.operation, tool, own_settings, keys, True)
            for tool, own_settings in zip(tools, tool_settings, strict=True)
        ]

    def _select_local_tool(self, entry: ToolEntry, settings: dict[str, Any], keys: tuple[Key, ...]) -> _Selection:
        source = entry.python if entry.agent is None else entry.agent
        if isinstance(entry.python, str):
            source = import_object(source, self._source.root)
        if isinstance(source, DeclaredTool):
            source, settings = source.source, merge_settings(source.settings, settings)
        if hasattr(source, "definition"):
            agent = self._load_agent(source.definition)
        elif entry.agent is None:
            return _Selection(source, build_python_tool(source), settings, keys)
        elif isinstance(source, str | os.PathLike):
            agent = self._load_agent(str(source))
        else:
            raise ConfigError(f"`agent` takes an agent file or an Agent, not a {type(source).__name__}.")
        tool = build_subagent_tool(agent.settings, (tool.side_effect for tool in agent.registry.own_tools))
        return _Selection(agent, tool, settings, keys, subagent=agent)


def _distribute_settings(settings: dict[str, Any], tools: list[Tool]) -> list[dict[str, Any]]:
    """A glob's settings for each of its tools: those about a parameter go to the tools that have it."""
    if "name" in settings:
        raise ConfigError("`name` renames one tool, so it cannot go with a glob.")
    tool_settings = [dict(settings) for _ in tools]
    for key in settings.keys() & {"restrictions", "parameter_descriptions"}:
        schemas = [tool.get_validation_schema() for tool in tools]
        for name in settings[key]:
            if not any(_declares_parameter(name, schema) for schema in schemas):
                raise ConfigError(f'none of the selected operations has a parameter "{name}".')
        for own_settings, schema in zip(tool_settings, schemas, strict=True):
            own_settings[key] = expand_parameter_aliases(settings[key], schema)
    return tool_settings


def _declares_parameter(name: str, schema: Schema) -> bool:
    """A tool that takes anything would hide a mistyped name."""
    return accepts_parameter(name, schema) and parse_parameter_path(name, schema)[0] in get_properties(schema, schema)
