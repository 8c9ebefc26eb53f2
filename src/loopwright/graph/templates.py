"""Renders a run's templates. What identifies a user comes from the real values; what the model reads is masked."""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.definition import AgentDefinition
from loopwright.graph.runtime import AgentRuntime
from loopwright.runtime.context import RunRequest
from loopwright.runtime.state import PrivateState
from loopwright.settings.templates import Bindings, build_scope, iter_references, render_template, resolve_references
from loopwright.utils.json_values import map_json, to_json, to_text
from loopwright.utils.secrets import REDACTED


def bind_identifiers(agent: AgentDefinition, request: RunRequest, record: dict[str, Any]) -> Bindings:
    """Resolve the references that no model reads, from the input as it was before the guardrails."""
    # A model may have written an upstream output, so its fields are reachable only as `{{input.NAME}}`.
    fields = request.caller_input if request.source == "upstream" else record["input"]
    scope = build_scope(record["input"], record["variables"], request.user, fields=fields or {})
    templates: dict[str, Any] = {"memory_key": agent.settings.memory_key}
    for tool in agent.registry.restricted:
        for name, restriction in tool.settings.restrictions.items():
            templates[f"The restriction on {tool.name}'s {name}"] = [restriction.force, restriction.allow]
    if request.source != "upstream":
        for name, entry in agent.settings.default_information_tools.items():
            templates[f"The information tool {name}"] = entry.parameters
    bindings = Bindings()
    for setting, template in templates.items():
        for path, value in resolve_references(template, scope, setting).items():
            if invalid := set(_list_scalars(value)).intersection(request.unrepresentable):
                raise ConfigError(f"{setting} refers to {{{{{path}}}}}, which is {min(invalid)} and identifies nobody.")
            # Redacted, it would be the same for every user.
            if REDACTED in (to_text(value) if setting == "memory_key" else _list_scalars(value)):
                raise ConfigError(f"{setting} refers to {{{{{path}}}}}, which holds a secret, and so cannot be stored.")
            # A key is stripped, so "ann " would read the memory of "ann".
            if setting == "memory_key" and path == "user" and request.user and request.user != request.user.strip():
                raise ConfigError(f"memory_key refers to {{{{user}}}}, and user={value!r} has surrounding whitespace.")
            bindings[path] = value
    return bindings


async def mask_variable(value: Any, agents: Iterable[AgentDefinition]) -> Any:
    """A sub-agent inherits its ancestors' variables, so their input guardrails apply too."""
    for agent in agents:
        value = await agent.variable_guardrails.apply("input", value)
    return value


async def mask_identifiers(runtime: AgentRuntime, private: PrivateState, request: RunRequest) -> dict[str, str]:
    """Return what the model sees in place of each restricted value that an input guardrail would rewrite."""
    scope, masked = build_scope(private.input, private.variables, private.user), dict[str, str]()
    agents = [agent for agent in (runtime.agent, *runtime.ancestor_agents) if agent.settings.guardrails.input]
    for path, value in (private.bindings or {}).items() if agents else ():
        shown = value
        with suppress(ConfigError):
            if request.source != "upstream":
                shown = resolve_references(f"{{{{{path}}}}}", scope, path)[path]
        shown = await mask_variable(shown, agents)
        masked |= dict(zip(_list_scalars(value), _list_scalars(shown), strict=False))
    return {real: shown for real, shown in masked.items() if real != shown}


async def render_instructions(runtime: AgentRuntime, private: PrivateState, template: str) -> str:
    bindings = resolve_references(template, build_scope(private.input, private.variables, private.user), "instructions")
    agents = [runtime.agent, *runtime.ancestor_agents]
    masked = Bindings({path: await mask_variable(value, agents) for path, value in bindings.items()})
    return to_text(render_template(template, masked, "instructions"))


def render_memory_key(template: str, bindings: Bindings) -> tuple[str, str | None]:
    """Return the key, and its owner if different values can render the same key, as (a-b, c) and (a, b-c) do."""
    key = to_text(render_template(template, bindings, "memory_key", require_nonempty=True)).strip()
    parts = [to_text(bindings[path]).strip() for path in iter_references(template)]
    return key, sha256(to_json(parts).encode()).hexdigest()[:16] if len(parts) > 1 else None


def _list_scalars(value: Any) -> Iterable[str]:
    scalars: list[str] = []
    map_json(value, lambda scalar: scalars.append(to_text(scalar)))
    return scalars
