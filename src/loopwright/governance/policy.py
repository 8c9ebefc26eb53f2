"""Decides whether a tool call is allowed, requires approval, or is denied."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from loopwright.core.errors import ConfigError, suggest_name
from loopwright.settings.governance import Action, Rule
from loopwright.settings.loading import Source
from loopwright.settings.schema import AgentSettings
from loopwright.tools.bound import BoundTool
from loopwright.utils.json_schema import compile_schema, get_json_type

_TYPE_TESTED_BY = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("pattern", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("items", "contains", "minItems", "maxItems", "uniqueItems"), "array"),
    **dict.fromkeys(("properties", "required", "additionalProperties", "minProperties", "maxProperties"), "object"),
}
_KEYWORDS = {*_TYPE_TESTED_BY, "type", "const", "enum", "not", "anyOf", "allOf", "oneOf", "description"}


class Condition:
    def __init__(self, path: str, schema: Any) -> None:
        if not isinstance(schema, dict):
            schema = {"enum": schema if isinstance(schema, list) else [schema]}
        self._validator = compile_schema(schema, f"when.{path}")
        _check_keywords(schema, path)
        self._path = path
        self._schema = schema

    def evaluate(self, arguments: dict[str, Any]) -> bool | None:
        """Return None if indeterminate: the argument is absent, or not of the type that the schema tests."""
        value: Any = arguments
        for segment in [self._path] if self._path in arguments else self._path.split("."):
            if not isinstance(value, dict) or segment not in value:
                return None
            value = value[segment]
        return self._validator.is_valid(value) if _is_applicable(self._schema, value) else None


def _is_applicable(schema: Any, value: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    json_type = get_json_type(value)
    json_types = {json_type, "integer"} if json_type == "number" and value % 1 == 0 else {json_type}
    if "type" in schema and json_types.isdisjoint(_to_list(schema["type"])):
        return False
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and json_type not in map(get_json_type, choices):
        return False
    if any(_TYPE_TESTED_BY[keyword] != json_type for keyword in schema if keyword in _TYPE_TESTED_BY):
        return False
    if not all(
        name in value and _is_applicable(subschema, value[name])
        for name, subschema in schema.get("properties", {}).items()
    ):
        return False
    if "additionalProperties" in schema:
        extra_values = [item for name, item in value.items() if name not in schema.get("properties", {})]
        if not all(_is_applicable(schema["additionalProperties"], item) for item in extra_values):
            return False
    if not all(_is_applicable(schema[key], item) for key in ("items", "contains") if key in schema for item in value):
        return False
    return all(_is_applicable(subschema, value) for subschema in _list_subschemas(schema))


def _check_keywords(schema: Any, path: str) -> None:
    if not isinstance(schema, dict):
        return
    for keyword in schema.keys() - _KEYWORDS:
        hint = suggest_name(keyword, _KEYWORDS) or f" Use: {', '.join(sorted(_KEYWORDS))}."
        raise ConfigError(f'when.{path}: "{keyword}" is not a keyword that a rule can test.{hint}')
    nested_schemas = map(schema.get, ("items", "contains", "additionalProperties"))
    for subschema in (*_list_subschemas(schema), *schema.get("properties", {}).values(), *nested_schemas):
        _check_keywords(subschema, path)


def _list_subschemas(schema: dict[str, Any]) -> list[Any]:
    return [
        subschema for keyword in ("not", "anyOf", "allOf", "oneOf") for subschema in _to_list(schema.get(keyword, []))
    ]


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_STRICTNESS = {"allow": 0, "require_approval": 1, "deny": 2}


@dataclass(frozen=True, slots=True)
class PolicyDecision:
    action: Action
    reason: str = ""
    stop: bool = False
    expires_after: float | None = None


ALLOW = PolicyDecision("allow")


def select_strictest(decisions: Iterable[PolicyDecision]) -> PolicyDecision:
    def get_strictness(decision: PolicyDecision) -> tuple[int, float, bool]:
        return _STRICTNESS[decision.action], -(decision.expires_after or math.inf), decision.stop

    return max(decisions, key=get_strictness)


class Policy:
    def __init__(
        self,
        settings: AgentSettings,
        source: Source,
        tools: Sequence[BoundTool],
        built_in_tools: Collection[BoundTool] = (),
    ) -> None:
        """`tools` are all that the policy governs, sub-agents' included. `policy.default` skips `built_in_tools`."""
        self._built_in_tools = built_in_tools
        self._settings = settings.policy
        self._capabilities = settings.capabilities
        self.may_ask = "require_approval" in (settings.policy.default, *(rule.action for rule in settings.policy.rules))
        self._rules: list[tuple[Rule, list[Condition]]] = []
        self.idle_globs: list[str] = []
        """The rules' globs that match no tool: a mistake, or a guard against future tools."""
        for index, rule in enumerate(settings.policy.rules):
            with source.locate_errors("policy", "rules", index):
                self.idle_globs += _find_unmatched_globs(rule, tools)
                self._rules.append((rule, [Condition(path, schema) for path, schema in rule.when.items()]))

    def evaluate_call(self, tool: BoundTool, arguments: dict[str, Any]) -> PolicyDecision:
        """`arguments` are the final ones; the tool's defaults are filled in here."""
        matched = []
        for rule, conditions in self._find_rules(tool):
            values = tool.apply_defaults(arguments) if conditions else arguments
            results = [condition.evaluate(values) for condition in conditions]
            # An indeterminate condition matches only in a rule that restricts.
            if all(results) if rule.action == "allow" else False not in results:
                matched.append(rule)
        return self._decide_call(tool, matched)

    def list_possible_decisions(self, tool: BoundTool) -> list[PolicyDecision]:
        """Return the decisions that calls of `tool` could get, depending on their arguments."""
        rules = [rule for rule, _ in self._find_rules(tool)]
        unconditional = [rule for rule in rules if not rule.when]
        return [
            self._decide_call(tool, unconditional),
            *(self._decide_call(tool, [*unconditional, rule]) for rule in rules if rule.when),
        ]

    def always_denies(self, tool: BoundTool) -> bool:
        return all(decision.action == "deny" for decision in self.list_possible_decisions(tool))

    def _find_rules(self, tool: BoundTool) -> list[tuple[Rule, list[Condition]]]:
        return [(rule, conditions) for rule, conditions in self._rules if _covers_tool(rule, tool)]

    def _decide_call(self, tool: BoundTool, matched: list[Rule]) -> PolicyDecision:
        policy, granted = self._settings, self._capabilities
        if granted is not None and tool.capability and not _matches_any(granted, [tool.capability]):
            return PolicyDecision("deny", f'the capability "{tool.capability}" is not granted', policy.stop)
        if matched:
            return select_strictest(
                PolicyDecision(
                    rule.action,
                    rule.reason or "a rule of the policy says so",
                    policy.stop if rule.stop is None else rule.stop,
                    rule.expires_after,
                )
                for rule in matched
            )
        if policy.default != "allow" and tool not in self._built_in_tools:
            return PolicyDecision(policy.default, "no rule of the policy allows it", policy.stop)
        if tool.subagent:  # Each of its own calls is evaluated separately.
            return ALLOW
        if tool.side_effect == "destructive":
            return PolicyDecision("require_approval", "it is destructive")
        if tool.from_glob and not tool.reads:
            return PolicyDecision("require_approval", "it was selected in bulk and may change something")
        return ALLOW


def _covers_tool(rule: Rule, tool: BoundTool) -> bool:
    if rule.tool is not None and not _matches_any(rule.tool, _get_tool_names(tool)):
        return False
    if rule.side_effect is None:
        return True
    if tool.subagent and rule.tool is None and rule.action == "require_approval":
        return False  # Its own writes require approval instead.
    effect = tool.side_effect or "write"
    restricts_writes = rule.action != "allow" and "write" in rule.side_effect
    return effect in rule.side_effect or (effect == "destructive" and restricts_writes)


def _get_tool_names(tool: BoundTool) -> tuple[str, ...]:
    """Return the names that a rule can match. A renamed operation also matches as `connection.new_name`."""
    if tool.tool.operation and tool.settings.name:
        return (*tool.aliases, f"{tool.tool.operation.partition('.')[0]}.{tool.name}")
    return tool.aliases


def _matches_any(patterns: Iterable[str], names: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns for name in names)


def _find_unmatched_globs(rule: Rule, tools: Sequence[BoundTool]) -> list[str]:
    """Return the rule's globs that match no tool. Raise for an unknown literal name, which would guard nothing."""
    names = [name for tool in tools for name in _get_tool_names(tool)]
    unmatched = [pattern for pattern in rule.tool or () if not _matches_any([pattern], names)]
    for pattern in unmatched:
        if not set(pattern) & set("*?["):
            raise ConfigError(f'the rule names "{pattern}", but no tool has that name.{suggest_name(pattern, names)}')
    return unmatched
