"""`tool(...)`: a tool's settings, given in Python."""

import os
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Unpack, overload

from loopwright.core.errors import ConfigError
from loopwright.settings.keywords import ToolKeywords
from loopwright.settings.loading import Source
from loopwright.settings.template_placement import check_template_placement
from loopwright.settings.tools import ToolSettings, to_tool_entry


class DeclaredTool:
    """A function, LangChain tool or agent with settings attached. It can still be called as before."""

    def __init__(self, source: Any, settings: dict[str, Any]) -> None:
        update_wrapper(self, source, updated=())
        self.source = source
        self.settings = settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.source(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "DeclaredTool":
        bind = getattr(self.source, "__get__", None)
        return DeclaredTool(bind(instance, owner), self.settings) if bind else self


def get_explicit_settings(settings: ToolSettings) -> dict[str, Any]:
    """The settings that were set explicitly, and so override those from elsewhere."""
    return {name: getattr(settings, name) for name in settings.model_fields_set & ToolSettings.model_fields.keys()}


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Later settings win, but restricting one parameter never frees another."""
    return base | overrides | {"restrictions": base.get("restrictions", {}) | overrides.get("restrictions", {})}


@overload
def tool(source: None = None, /, **settings: Unpack[ToolKeywords]) -> Callable[[Any], DeclaredTool]: ...
@overload
def tool(source: str | os.PathLike[str], /, **settings: Unpack[ToolKeywords]) -> Any: ...
@overload
def tool(source: Any, /, **settings: Unpack[ToolKeywords]) -> DeclaredTool: ...
def tool(source: Any = None, /, **settings: Any) -> Any:
    """Attach settings to a tool: `@tool(side_effect="read")`, `tool(fn, ...)` or `tool("api.getKyc", ...)`."""
    origin = Source.from_path(None)
    if not isinstance(source, str | os.PathLike):  # Otherwise the result is an entry, which the agent checks.
        settings = check_template_placement(settings, origin.create_error, ("tool",))
    validated = get_explicit_settings(origin.parse(ToolSettings, settings))
    if isinstance(source, str) and source.isidentifier():  # As LangChain's decorator takes it.
        raise ConfigError(f'"{source}" is not a function or an operation. To name a tool, write tool(name="{source}").')
    if isinstance(source, str | os.PathLike):
        return to_tool_entry(source) | validated

    def declare_tool(source: Any) -> DeclaredTool:
        if isinstance(source, DeclaredTool):
            return DeclaredTool(source.source, merge_settings(source.settings, validated))
        return DeclaredTool(source, validated)

    return declare_tool if source is None else declare_tool(source)
