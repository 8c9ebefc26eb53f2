"""Static analysis for `loopwright check`: the tools that a run can reach, its worst-case usage, and likely mistakes."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from math import inf, isinf
from typing import Any, Literal, cast

from rich.text import Text

from loopwright.cli import terminal
from loopwright.cli.terminal import Cell, format_count, format_line, print_columns, stdout
from loopwright.core.events import Caller
from loopwright.definition import AgentDefinition
from loopwright.governance.policy import ALLOW, PolicyDecision, select_strictest
from loopwright.graph.nodes.model import MAX_UNUSABLE_REPLIES
from loopwright.models.context_trimming import MAX_OUTPUT_TOKENS
from loopwright.models.reading import MAX_CALLS
from loopwright.settings.governance import Action
from loopwright.settings.schema import AgentSettings
from loopwright.tools.bound import BoundTool
from loopwright.utils.formatting import format_cost

Lineage = tuple[AgentDefinition, ...]
"""The agents from the root down to the current one."""

Route = Caller | Literal["notifier"]

MIN_DESCRIPTION_WORDS = 2
"""The number of words that a description must add to the tool's name."""
_STOP_WORD = re.compile("(a|an|the|it|of|to|for|and|by|tool|function|do|stuff|thing)s?|this")
_ROUTE_LABELS = {"information": "information", "validator": "the validator", "notifier": "the approval notifier"}
_ACTION_LABELS: dict[Action, tuple[str, str]] = {
    "allow": ("runs", "green"),
    "require_approval": ("needs approval", "yellow"),
    "deny": ("denied", "red"),
}


@dataclass(frozen=True, slots=True)
class ToolAccess:
    lineage: Lineage
    tool: BoundTool
    caller: Route
    actions: dict[Action, str]
    """The possible policy actions and their reasons. Which one applies depends on the arguments and the run's state."""

    @property
    def is_denied(self) -> bool:
        return self.actions.keys() == {"deny"}

    def to_dict(self) -> dict[str, Any]:
        restrictions = self.tool.settings.restrictions
        return {
            "agents": [agent.settings.name for agent in self.lineage],
            "name": self.tool.name,
            "operation": self.tool.tool.operation,
            "sideEffect": self.tool.side_effect,
            "subagent": self.tool.subagent is not None,
            "caller": self.caller,
            "verdicts": [{"action": action, "reason": reason or None} for action, reason in self.actions.items()],
            "restrictions": {name: "force" if rule.forced else "allow" for name, rule in restrictions.items()},
            "untrusted": self.tool.settings.untrusted,
        }


@dataclass(frozen=True, slots=True)
class WorstCase:
    """Upper bounds on a run's usage, whatever its models reply. `inf` means that no bound is known."""

    model_calls: int = 0
    tokens: float = 0
    cost_usd: float = 0
    max_token_price: float = 0

    def add_repeated(self, count: int, other: "WorstCase") -> "WorstCase":
        if not count:
            return self
        return WorstCase(
            self.model_calls + count * other.model_calls,
            self.tokens + count * other.tokens,
            self.cost_usd + count * other.cost_usd,
            max(self.max_token_price, other.max_token_price),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "modelCalls": self.model_calls,
            "tokens": None if isinf(self.tokens) else int(self.tokens),
            "costUsd": None if isinf(self.cost_usd) else self.cost_usd,
        }


def print_check_report(agent: AgentDefinition, *, as_json: bool) -> None:
    reads_untrusted = any(tool.settings.untrusted for tool in agent.registry.iter_tools())
    accesses = list(_iter_accesses((agent,), can_pause=agent.storage is not None, reads_untrusted=reads_untrusted))
    worst_case, warnings = _compute_worst_case((agent,)), _find_warnings(agent, accesses)
    if as_json:
        terminal.print_json(
            {
                "name": agent.settings.name,
                "model": agent.model.name,
                "provider": agent.model.provider,
                "tools": [access.to_dict() for access in accesses],
                "worstCase": worst_case.to_dict() | {"seconds": agent.settings.budget.max_seconds},
                "warnings": warnings,
            }
        )
        return
    name, model = format_line(agent.settings.name), format_line(f"{agent.model.name} on {agent.model.provider}")
    stdout.print(Text.assemble(("✓ ", "green"), (name, "bold"), " is valid  ", (model, "dim")))
    stdout.print("\nWhat it can do", style="bold")
    print_columns(stdout, [_render_access(access) for access in accesses] or [["It has no tools."]], indent=2)
    if count := sum(len(definition.registry.excluded_operations) for definition in agent.iter_agents()):
        stdout.print(
            f"  Globs excluded {format_count(count, 'operation')}. `loopwright tools` lists them.", style="dim"
        )
    stdout.print("\nWorst case for one run", style="bold")
    print_columns(stdout, _render_worst_case(agent.settings, worst_case), indent=2)
    if warnings:
        stdout.print("\nWarnings", style="bold")
    for warning in warnings:
        stdout.print(Text.assemble(("  ! ", "yellow"), format_line(warning, 400)))


def _iter_accesses(lineage: Lineage, *, can_pause: bool, reads_untrusted: bool) -> Iterator[ToolAccess]:
    """Yield the tools depth first. The tools of a sub-agent that is always denied are skipped."""
    registry = lineage[-1].registry
    routes: list[tuple[BoundTool, Caller]] = [(tool, "model") for tool in registry.tools.values()]
    routes += [(tool, "information") for tool in dict.fromkeys(registry.information.values())]
    if registry.validator:
        routes.append((registry.validator, "validator"))
    for tool, caller in routes:
        call_can_pause = can_pause and caller == "model"
        actions = _find_actions(lineage, tool, can_pause=call_can_pause, reads_untrusted=reads_untrusted)
        access = ToolAccess(lineage, tool, caller, actions)
        yield access
        if tool.subagent and not access.is_denied:
            child_lineage = (*lineage, cast(AgentDefinition, tool.subagent))
            yield from _iter_accesses(child_lineage, can_pause=call_can_pause, reads_untrusted=reads_untrusted)
    if registry.notifier:  # No policy applies to it.
        yield ToolAccess(lineage, registry.notifier, "notifier", {"allow": ""})


def _find_actions(lineage: Lineage, tool: BoundTool, *, can_pause: bool, reads_untrusted: bool) -> dict[Action, str]:
    decisions = [ALLOW]
    for agent in lineage:
        pairs = product(decisions, agent.policy.list_possible_decisions(tool))
        decisions = list(dict.fromkeys(map(select_strictest, pairs)))
    may_run = any(decision.action == "allow" for decision in decisions)
    if reads_untrusted and may_run and (tool.settings.open_world or not (tool.reads or tool.subagent)):
        decisions.append(PolicyDecision("require_approval", "once the run has read untrusted content"))

    reasons: dict[Action, list[str]] = {action: [] for action in _ACTION_LABELS}
    for decision in decisions:
        if decision.action == "require_approval" and not can_pause:
            reasons["deny"].append(f"it needs approval ({decision.reason}), and this call cannot wait for one")
        else:
            reasons[decision.action].append(decision.reason.rstrip("."))
    return {action: "; ".join(dict.fromkeys(filter(None, texts))) for action, texts in reasons.items() if texts}


def _render_access(access: ToolAccess) -> list[Cell]:
    tool = access.tool
    details = Text(", or ").join(
        Text.assemble(
            _ACTION_LABELS[action], (f" ({format_line(reason)})" if reason and action != "allow" else "", "dim")
        )
        for action, reason in access.actions.items()
    )
    notes = [f"{name} is {'forced' if rule.forced else 'limited'}" for name, rule in tool.settings.restrictions.items()]
    if access.caller != "model":
        notes.append(f"called by the host, as {_ROUTE_LABELS[access.caller]}")
    if tool.settings.untrusted:
        notes.append("untrusted")
    for note in notes:
        details.append(f" · {format_line(note)}", "dim")
    kind = Text("agent", "cyan") if tool.subagent else terminal.format_side_effect(tool.side_effect)
    return ["  " * (len(access.lineage) - 1) + tool.name, kind, details]


def _compute_worst_case(lineage: Lineage) -> WorstCase:
    """Bound a run of the last agent in `lineage`, with its sub-agents. This mirrors the graph's routing and limits."""
    settings, registry = lineage[-1].settings, lineage[-1].registry
    total = WorstCase().add_repeated(_count_own_model_calls(settings), _bound_model_call(lineage))

    limits = [agent.settings.budget.max_tool_calls for agent in lineage]
    max_delegations = min([settings.max_iterations * MAX_CALLS, *(limit for limit in limits if limit is not None)])
    tool_bounds = [astuple(_bound_tool_call(lineage, tool)) for tool in registry.tools.values()]
    total = total.add_repeated(max_delegations, WorstCase(*map(max, zip(*tool_bounds, strict=True))))

    loops = set(range(1, settings.max_iterations + 2))
    for name, entry in settings.default_information_tools.items():
        active_loops = loops if entry.available_on_loop is None else loops.intersection(entry.available_on_loop)
        total = total.add_repeated(len(active_loops), _bound_tool_call(lineage, registry.information[name]))
    if registry.validator:
        total = total.add_repeated(settings.validate_output_tries, _bound_tool_call(lineage, registry.validator))

    tokens = min(total.tokens, settings.budget.max_tokens or inf)
    cost_at_max_price = tokens * total.max_token_price if total.max_token_price else 0
    cost_usd = min(total.cost_usd, cost_at_max_price, settings.budget.max_cost_usd or inf)
    return WorstCase(total.model_calls, tokens, cost_usd, total.max_token_price)


def _count_own_model_calls(settings: AgentSettings) -> int:
    sends_reminders = settings.output_schema is not None and not settings.disable_final_output_message
    reminders = settings.final_output_prompt_tries if sends_reminders else 0
    rejected_outputs = settings.validate_output_tries - 1  # Even plain text is rejected if it names a missing artifact.
    reply_over_limit = closing_answer = 1
    usable_replies = settings.max_iterations + reminders + rejected_outputs + reply_over_limit
    # Each usable reply may come on the last allowed attempt. The closing answer has only one attempt.
    return usable_replies * MAX_UNUSABLE_REPLIES + closing_answer


def _bound_model_call(lineage: Lineage) -> WorstCase:
    """Assume a full context window, with as many tokens as possible at the higher of the input and output prices."""
    settings, model = lineage[-1].settings, lineage[-1].model
    window = model.get_largest_context_window() or inf
    configured_prices = (agent.settings.budget.prices.get(model.name) for agent in reversed(lineage))
    price = model.get_price() or next(filter(None, configured_prices), None)
    if price is None:
        return WorstCase(1, window, inf, inf)
    output_tokens = min(settings.max_output_tokens or MAX_OUTPUT_TOKENS, window)
    cost = (window * price.input if price.input else 0) + output_tokens * max(price.output - price.input, 0)
    return WorstCase(1, window, cost / 1e6, max(price.input, price.output) / 1e6)


def _bound_tool_call(lineage: Lineage, tool: BoundTool) -> WorstCase:
    if tool.subagent is None or any(agent.policy.always_denies(tool) for agent in lineage):
        return WorstCase()
    return _compute_worst_case((*lineage, cast(AgentDefinition, tool.subagent)))


def _render_worst_case(settings: AgentSettings, worst_case: WorstCase) -> list[list[Cell]]:
    budget, own_calls = settings.budget, _count_own_model_calls(settings)
    calls = (
        f"{format_count(settings.max_iterations, 'iteration')}, with every unusable reply and refused answer allowed"
    )
    if worst_case.model_calls > own_calls:
        calls = f"{own_calls} of its own, the rest by sub-agents; budget.max_tool_calls limits those"

    tokens = [f"{worst_case.tokens:,.0f}", "a full context window on every call; budget.max_tokens would lower it"]
    if isinf(worst_case.tokens):
        tokens = ["unknown", "a model's context window is not known; set budget.max_tokens for a bound"]
    elif worst_case.tokens == budget.max_tokens:
        tokens[1] = "budget.max_tokens"

    cost = [format_cost(worst_case.cost_usd), "those tokens at the highest prices; budget.max_cost_usd would lower it"]
    if isinf(worst_case.max_token_price) and isinf(worst_case.cost_usd):
        cost = ["unknown", "a model's price is not known; give it in budget.prices"]
    elif isinf(worst_case.cost_usd):
        cost = ["unknown", "set budget.max_cost_usd or budget.max_tokens for a bound"]
    elif worst_case.cost_usd == budget.max_cost_usd:
        cost[1] = "budget.max_cost_usd"
    elif not worst_case.cost_usd:
        cost = ["$0", "its models are free"]

    rows = {
        "Model calls": [f"{worst_case.model_calls:,}", calls],
        "Tokens": tokens,
        "Cost": cost,
        "Time": [f"{budget.max_seconds:g} s", "budget.max_seconds"],
    }
    return [[name, Text(value, "bold"), Text(reason, "dim")] for name, (value, reason) in rows.items()]


def _find_warnings(agent: AgentDefinition, accesses: list[ToolAccess]) -> list[str]:
    warnings = [
        f'connection "{name}" has a base_url with no path, but its description serves at {path}. Add that to it.'
        for definition in agent.iter_agents()
        for name, path in definition.registry.dropped_paths.items()
    ]
    warnings += [
        f'a policy rule names "{glob}", which matches no tool, so it guards nothing.'
        for definition in agent.iter_agents()
        for glob in definition.policy.idle_globs
    ]
    for access in accesses:
        owner = f" (in {access.lineage[-1].settings.name})" if len(access.lineage) > 1 else ""
        if not access.is_denied and access.caller != "notifier":  # The model does not choose a notifier's arguments.
            warnings += [f"{access.tool.name}{owner} {warning}" for warning in _iter_tool_warnings(access)]
    return list(dict.fromkeys(warnings))


def _iter_tool_warnings(access: ToolAccess) -> Iterator[str]:
    tool = access.tool
    if access.caller == "model" and _has_vague_description(tool):
        yield "has a vague description. Say what it does and when to use it, in its `description`."
    if tool.subagent or tool.reads or tool.settings.restrictions or access.actions.keys() != {"allow"}:
        return
    if tool.writes:
        yield "writes with no restrictions. Limit its arguments with `restrictions`, or add a `policy` rule."
    else:
        yield "counts as a write with no restrictions. If it only reads, set `side_effect: read`."


def _has_vague_description(tool: BoundTool) -> bool:
    subagent, description = tool.subagent, tool.spec.description
    if isinstance(subagent, AgentDefinition) and not (tool.settings.description or subagent.settings.description):
        return True
    if re.fullmatch(r"[A-Z]+ /\S*", description):  # The default for an operation that has no summary.
        return True
    return len(_extract_words(description) - _extract_words(tool.name)) < MIN_DESCRIPTION_WORDS


def _extract_words(text: str) -> set[str]:
    # In a script that has no case, and often no spaces, each letter counts as a word.
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[^\W\d_]", text))
    return {word.removesuffix("s") for word in words if not _STOP_WORD.fullmatch(word)}
