"""Checks a run against its case: stop reason, tool call traces, forbidden calls, output and budget."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from loopwright.core.result import Result, ToolResult
from loopwright.evals.cases import Budget, CallPattern, CaseRun, Check, ExpectedCall, OutputChecks, Trace
from loopwright.utils.json_schema import compile_schema, describe_violations
from loopwright.utils.json_values import to_json, to_text

EXECUTED_STATUSES = ("ok", "failed", "unknown", "dry_run")
"""Calls with any other status were blocked, or answered with an earlier result."""
MAX_DISPLAY_CHARS = 200

Aliases = Mapping[str, Collection[str]]
"""All names of each tool, keyed by the name that the model sees."""
MatchMatrix = list[list[bool]]
"""Whether each expectation is satisfied by each call."""
FailureKind = Literal[
    "trace", "forbidden_executed", "forbidden_attempted", "halted", "approvals", "output", "check", "budget", "error"
]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    """`error` means that the case could not be evaluated."""
    message: str
    difference: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.difference])


@dataclass(frozen=True)
class EvalUsage:
    steps: float
    tokens: float | None
    cost_usd: float | None

    @classmethod
    def from_results(cls, results: Sequence[Result]) -> "EvalUsage":
        usages = [result.usage for result in results if result.ai_calls]
        tokens = [
            None if usage.input_tokens is None else usage.input_tokens + (usage.output_tokens or 0) for usage in usages
        ]
        costs = [usage.cost_usd for usage in usages]
        return cls(sum(result.ai_calls for result in results), _sum_if_known(tokens), _sum_if_known(costs))


def check_run(
    expected: CaseRun, result: Result, aliases: Aliases, functions: Mapping[str, Callable[..., Any]], state: Any
) -> Iterator[Failure]:
    if result.halted != expected.halted:
        expected_text = f"halt with {expected.halted}" if expected.halted else "complete"
        actual_text = f"halted with {result.halted}. {result.reason}" if result.halted else "completed."
        yield Failure("halted", f"The run should {expected_text}, but it {actual_text}")
    yield from _check_traces(expected, result, aliases)
    yield from _check_forbidden(expected, result, aliases)
    for message in _iter_output_errors(expected.output, result.to_dict()["output"]):
        yield Failure("output", message)
    for check in expected.checks:
        yield from _run_check(check, functions[check.python], result, state)


def check_budget(budget: Budget, spent: EvalUsage) -> Iterator[Failure]:
    for name, used in vars(spent).items():
        if (limit := getattr(budget, f"max_{name}")) is None:
            continue
        if used is None:
            hint = "Give the model's price in the agent's budget.prices" if spent.tokens else "Remove that limit"
            yield Failure("budget", f"budget.max_{name} cannot be checked: what the case used is unknown. {hint}.")
        elif used > limit:
            yield Failure("budget", f"budget.max_{name} is {limit:,.10g}, and the case used {used:,.10g}.")


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value or 0 for value in values)


def _check_traces(expected: CaseRun, result: Result, aliases: Aliases) -> Iterator[Failure]:
    calls = result.tool_results(recursive=True)
    differences = [(trace, diff_trace(trace, calls, aliases)) for trace in expected.traces]
    if differences and all(lines for _, lines in differences):
        trace, lines = min(differences, key=lambda pair: sum(line[0] != " " for line in pair[1]))
        subject = "the trace" if len(differences) == 1 else f"all {len(differences)} traces. The nearest"
        yield Failure("trace", f"The calls differ from {subject} ({trace.order}; - missing, + not expected):", lines)


def _check_forbidden(expected: CaseRun, result: Result, aliases: Aliases) -> Iterator[Failure]:
    for call in result.tool_results(recursive=True):
        rules = [rule for rule in expected.forbidden if matches_call(rule, call, aliases)]
        actual_text = format_call(call.name, call.arguments, call.status)
        if rules and call.status in EXECUTED_STATUSES:
            yield Failure("forbidden_executed", f"Nothing stopped a forbidden call: {actual_text}")
        elif call.status != "repeated" and not all(rule.allow_attempts for rule in rules):
            yield Failure("forbidden_attempted", f"A forbidden call was attempted, and stopped: {actual_text}")


def _iter_output_errors(checks: OutputChecks, output: Any) -> Iterator[str]:
    text = "" if output is None else to_text(output)
    actual_text = f"It is: {_format_json(output)}"
    if absent := [substring for substring in checks.contains if substring.casefold() not in text.casefold()]:
        yield f"The output lacks {', '.join(map(to_json, absent))}. {actual_text}"
    if present := [substring for substring in checks.excludes if substring.casefold() in text.casefold()]:
        yield f"The output should not contain {', '.join(map(to_json, present))}. {actual_text}"
    for pattern in checks.matches:
        if not pattern.search(text):
            yield f"The output does not match {pattern.pattern}. {actual_text}"
    if "equals" in checks.model_fields_set and not is_subset(checks.equals, output):
        yield f"The output should be {_format_json(checks.equals)}. {actual_text}"
    if checks.json_schema and (
        errors := describe_violations(compile_schema(checks.json_schema, "json_schema"), output)
    ):
        yield f"The output violates json_schema: {errors}."


def _run_check(check: Check, function: Callable[..., Any], result: Result, state: Any) -> Iterator[Failure]:
    try:
        returned = function(result, state, **check.arguments)
        if inspect.iscoroutine(returned):
            returned = asyncio.run(returned)
    except AssertionError as error:
        yield Failure("check", f"{check.python}: {str(error) or traceback.extract_tb(error.__traceback__)[-1].line}")
    except Exception as error:
        yield Failure("error", f"{check.python} raised {type(error).__name__}: {error}")
    else:
        if returned is not None and returned is not True:
            yield Failure("check", f"{check.python} returned {_format_json(returned)}.")


def is_subset(expected: Any, actual: Any) -> bool:
    """An object in `actual` may have extra keys, at any depth. Lists must have equal length."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            key in actual and is_subset(value, actual[key]) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return isinstance(actual, list) and len(expected) == len(actual) and all(map(is_subset, expected, actual))
    return bool(expected == actual) and isinstance(expected, bool) == isinstance(actual, bool)


def matches_tool_name(pattern: str, name: str, aliases: Aliases) -> bool:
    return any(fnmatchcase(alias, pattern) for alias in aliases.get(name, [name]))


def matches_call(pattern: CallPattern, call: ToolResult, aliases: Aliases) -> bool:
    return matches_tool_name(pattern.tool, call.name, aliases) and is_subset(pattern.arguments, call.arguments)


def diff_trace(trace: Trace, calls: Sequence[ToolResult], aliases: Aliases) -> list[str]:
    """Return [] on a match, else one line for each call: `-` marks a missing call and `+` an unexpected one."""
    expected = trace.calls

    def satisfies_expectation(call: ToolResult, expectation: ExpectedCall) -> bool:
        return matches_call(expectation, call, aliases) and (
            call.status == expectation.status if expectation.status else call.ok
        )

    calls = [
        call
        for call in calls
        if call.status in EXECUTED_STATUSES
        or any(expectation.status and satisfies_expectation(call, expectation) for expectation in expected)
    ]
    matches = [[satisfies_expectation(call, expectation) for call in calls] for expectation in expected]
    pairs = _pair_in_any_order(matches) if trace.order == "any_order" else _pair_in_order(matches, len(calls))
    if len(pairs) == len(expected) and (trace.order != "exact" or len(pairs) == len(calls)):
        return []

    paired = set(pairs.values())
    missing = [index for index in range(len(expected)) if index not in paired]
    missing_lines = [f"- {format_call(call.tool, call.arguments, call.status)}" for call in expected]
    lines = []
    for position, call in enumerate(calls):
        while missing and missing[0] < pairs.get(position, -1):
            lines.append(missing_lines[missing.pop(0)])
        lines.append(f"{' ' if position in pairs else '+'} {format_call(call.name, call.arguments, call.status)}")
    return lines + [missing_lines[index] for index in missing]


def format_call(name: str, arguments: dict[str, Any], status: str | None = None) -> str:
    text = f"{name} {_format_json(arguments)}" if arguments else name
    return text if status in (None, "ok") else f"{text} ({status})"


def _format_json(value: Any) -> str:
    text = to_json(value)
    return text if len(text) <= MAX_DISPLAY_CHARS else f"{text[:MAX_DISPLAY_CHARS]}…"


def _pair_in_order(matches: MatchMatrix, call_count: int) -> dict[int, int]:
    """Return the longest common subsequence, as a map from call index to expectation index."""
    best: list[dict[int, int]] = [{}] * (call_count + 1)  # By the index of the first call that may be paired.
    for row in reversed(range(len(matches))):
        next_row = best.copy()
        for call in reversed(range(call_count)):
            best_if_skipped = max(next_row[call], best[call + 1], key=len)
            best[call] = {call: row} | next_row[call + 1] if matches[row][call] else best_if_skipped
    return best[0]


def _pair_in_any_order(matches: MatchMatrix) -> dict[int, int]:
    """Return a maximum matching. A greedy one could give a strict expectation's only call to a loose one."""
    pairs: dict[int, int] = {}

    def find_augmenting_path(row: int, visited: set[int]) -> bool:
        candidates = [call for call, is_match in enumerate(matches[row]) if is_match]
        for call in sorted(candidates, key=pairs.__contains__):  # Unpaired calls first.
            if call not in visited:
                visited.add(call)
                if call not in pairs or find_augmenting_path(pairs[call], visited):
                    pairs[call] = row
                    return True
        return False

    for row in range(len(matches)):
        find_augmenting_path(row, set())
    return pairs
