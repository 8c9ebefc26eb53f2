"""The tools that a run may offer to its model."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from loopwright.core.tool import ToolSpec
from loopwright.governance.policy import Policy
from loopwright.governance.redaction import map_text
from loopwright.models.tokens import estimate_tool_tokens
from loopwright.runtime.state import PrivateState
from loopwright.settings.templates import Bindings, build_scope
from loopwright.tools.bound import BoundTool
from loopwright.tools.registry import ToolRegistry
from loopwright.tools.restrictions import Restrictions
from loopwright.tools.search import ToolIndex
from loopwright.utils.json_values import map_json


class ToolCatalog:
    """The tools of which some call could pass every one of `policies`."""

    def __init__(self, registry: ToolRegistry, policies: Sequence[Policy]) -> None:
        listed = registry.tools.values()
        self.registry = registry
        self.tools = {tool.name: tool for tool in listed if not any(p.always_denies(tool) for p in policies)}
        self.required = [tool.name for tool in listed if tool.settings.require_usage]

    @cached_property
    def index(self) -> ToolIndex:
        return ToolIndex([tool.spec for tool in self.tools.values()])

    @cached_property
    def token_count(self) -> int:
        return estimate_tool_tokens([tool.spec for tool in self.tools.values()])


class RunTools:
    """A catalog, with its restrictions rendered for one run."""

    def __init__(self, catalog: ToolCatalog) -> None:
        self.catalog = catalog
        self.restrictions: dict[BoundTool, Restrictions] = {}
        self._restricted_specs: dict[BoundTool, ToolSpec] = {}
        self._masked_values: dict[str, str] = {}

    def render_restrictions(self, private: PrivateState) -> None:
        self._masked_values = private.masked_values
        scope = build_scope(private.input, private.variables, private.user)
        # The scope also serves a restriction that was added to the agent while the run was paused.
        scope = Bindings({**scope, **(private.bindings or {})})
        for tool in self.catalog.registry.restricted:
            restrictions = self.restrictions[tool] = Restrictions(tool, scope)
            parameters = self.mask_values(restrictions.build_model_schema())
            self._restricted_specs[tool] = ToolSpec(tool.name, tool.spec.description, parameters)

    def mask_values(self, data: Any) -> Any:
        """Hide from the model the restricted values that the input guardrails hide from it."""

        def mask_text(text: str) -> str:
            for real, masked in self._masked_values.items():
                text = text.replace(real, masked)
            return text

        return map_text(data, mask_text) if self._masked_values else data

    def unmask_values(self, arguments: dict[str, Any], tool: BoundTool) -> dict[str, Any]:
        """The model chooses an allowed value by its masked form. A form that several values share stays masked."""
        counts = Counter(self._masked_values.values())
        real_values = {masked: real for real, masked in self._masked_values.items() if counts[masked] == 1}
        names = {name.partition(".")[0] for name in tool.settings.restrictions} if real_values else set()
        return arguments | {
            name: map_json(arguments[name], lambda leaf: real_values.get(leaf, leaf))
            for name in names & arguments.keys()
        }

    def list_specs(self, private: PrivateState) -> list[ToolSpec]:
        """The order is stable, since providers cache a prompt by its prefix."""
        tools = list(self.catalog.tools.values())
        if private.consecutive_failures:
            tools = [tool for tool in tools if not is_withdrawn(tool, private)]
        return [self._restricted_specs.get(tool, tool.spec) for tool in tools]


def is_withdrawn(tool: BoundTool, private: PrivateState) -> bool:
    return private.consecutive_failures.get(tool.name, 0) >= tool.settings.max_failures
