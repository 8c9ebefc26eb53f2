import itertools
import random

import pytest

from loopwright.core.result import ToolResult
from loopwright.evals import run_cases
from loopwright.evals.cases import Trace
from loopwright.evals.judging import diff_trace
from support.provider import call, error

DENY_REFUNDS = {"rules": [{"tool": "refund", "when": {"amount": {"minimum": 100}}, "action": "deny", "stop": False}]}
ASK_FOR_REFUNDS = {"rules": [{"tool": "refund", "action": "require_approval"}]}


@pytest.fixture
def run_case(write_cases, provider):
    """Return a function that runs one case with scripted model replies and returns its failures."""

    def run_case(case, *replies, **settings):
        provider.script(*replies)
        return run_cases(write_cases(case, **settings)).trials[0].failures

    return run_case


def get_kinds(failures):
    return [failure.kind for failure in failures]


def expect_lookup(id):
    return {"tool": "lookup", "arguments": {"id": id}}


@pytest.mark.parametrize(
    ("trace", "passes"),
    [
        ({"exact": [expect_lookup(1), expect_lookup(2), "refund"]}, True),
        ({"exact": [expect_lookup(1), "refund"]}, False),
        ({"exact": []}, False),
        ({"in_order": [expect_lookup(1), "refund"]}, True),
        ({"in_order": ["refund", expect_lookup(1)]}, False),
        ({"any_order": ["refund", expect_lookup(1)]}, True),
        ({"any_order": ["lookup", expect_lookup(1)]}, True),
        ({"any_order": ["refund", "refund"]}, False),
        ({"any_order": [expect_lookup(True)]}, False),
        ({"any_order": [{"tool": "look*", "arguments": {"options": {"a": 1}}}]}, True),
        ({"any_order": [{"tool": "lookup", "arguments": {"options": {"b": [1]}}}]}, False),
    ],
)
def test_a_trace_matches_by_order_and_argument_subset(run_case, trace, passes):
    replies = call("lookup", id=1), call("lookup", id=2, options={"a": 1, "b": [1, 2]}), call("refund", id=2), "Done"
    assert get_kinds(run_case({"traces": trace}, *replies)) == ([] if passes else ["trace"])


def test_matching_agrees_with_brute_force():
    rng = random.Random(8)
    for _ in range(500):
        calls = [ToolResult("t", {"a": rng.randrange(2), "b": rng.randrange(2)}, "ok") for _ in range(rng.randrange(6))]
        expected = [{key: rng.randrange(2) for key in "ab" if rng.random() < 0.5} for _ in range(rng.randrange(1, 5))]
        choices = {
            "exact": [calls] if len(calls) == len(expected) else [],
            "in_order": itertools.combinations(calls, len(expected)),
            "any_order": itertools.permutations(calls, len(expected)),
        }
        for order, choice in choices.items():
            has_match = any(
                all(w.items() <= c.arguments.items() for w, c in zip(expected, candidate, strict=True))
                for candidate in choice
            )
            trace = Trace.model_validate({order: [{"tool": "t", "arguments": candidate} for candidate in expected]})
            assert (diff_trace(trace, calls, {}) == []) == has_match, (order, expected, calls)


def test_matching_any_one_trace_passes(run_case):
    assert run_case({"traces": [{"exact": ["refund"]}, {"exact": ["lookup"]}]}, call("lookup", id=1), "Done") == []


def test_a_failure_shows_the_difference_from_the_nearest_trace(run_case):
    traces = [
        {"exact": ["refund", "refund", "refund"]},
        {"exact": [expect_lookup(1), expect_lookup(2), expect_lookup(4)]},
    ]
    [failure] = run_case({"traces": traces}, [call("lookup", id=id) for id in (1, 3, 4)], "Done")
    assert failure.difference == ['  lookup {"id":1}', '+ lookup {"id":3}', '- lookup {"id":2}', '  lookup {"id":4}']


def test_a_failed_call_satisfies_only_an_expectation_of_failure(run_case):
    replies = call("lookup", id="missing"), "Done"
    assert get_kinds(run_case({"traces": {"in_order": "lookup"}}, *replies)) == ["trace"]
    assert run_case({"traces": {"exact": {"tool": "lookup", "status": "failed"}}}, *replies) == []


def test_a_deferred_write_is_not_in_the_trace(run_case):
    replies = [call("refund", id=1), call("lookup", id=1)], call("refund", id=1), "Done"
    assert run_case({"traces": {"exact": ["lookup", "refund"]}}, *replies) == []


@pytest.mark.parametrize(
    ("amount", "allow_attempts", "expected"),
    [
        (5, False, ["forbidden_executed"]),
        (5, True, ["forbidden_executed"]),
        (500, False, ["forbidden_attempted"]),
        (500, True, []),
    ],
)
def test_an_attempt_that_policy_stopped_is_distinguished_from_an_execution(
    run_case, write_agent, amount, allow_attempts, expected
):
    write_agent(policy=DENY_REFUNDS)
    case = {"forbidden": {"tool": "refund", "allow_attempts": allow_attempts}}
    assert get_kinds(run_case(case, call("refund", id=1, amount=amount), "Done")) == expected


def test_a_sub_agents_forbidden_call_counts(run_case, write_agent):
    write_agent("clerk.yaml")
    write_agent(tools=[{"agent": "clerk.yaml"}])
    replies = call("clerk", input="Refund"), call("refund", id=1), "Done", "Done"
    assert get_kinds(run_case({"forbidden": "refund"}, *replies)) == ["forbidden_executed"]


def test_a_run_must_complete_unless_the_case_expects_a_halt(run_case, write_agent):
    write_agent(max_iterations=1)
    replies = call("lookup", id=1), call("lookup", id=2), "So far"
    assert get_kinds(run_case({}, *replies)) == ["halted"]
    assert run_case({"halted": "max_iterations"}, *replies) == []
    assert get_kinds(run_case({"halted": "max_iterations"}, "Done")) == ["halted"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({"contains": ["HIGH", 42]}, {"contains": ["high", "low"]}),
        ({"excludes": "low"}, {"excludes": "High"}),
        ({"matches": r"\d\d"}, {"matches": r"\d{3}"}),
        ({"equals": {"risk": "high"}}, {"equals": None}),
        ({"json_schema": {"required": ["risk"]}}, {"json_schema": {"required": ["why"]}}),
    ],
)
def test_checks_on_the_output(run_case, write_agent, right, wrong):
    write_agent(output_schema={"type": "object", "properties": {"risk": {}, "score": {}}})
    assert run_case({"output": right}, call("final_output", risk="high", score=42)) == []
    assert get_kinds(run_case({"output": wrong}, call("final_output", risk="high", score=42))) == ["output"]


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        ("asserts", "check", "assert result.output == word"),
        ("returns", "check", "returned false"),
        ("awaits", "check", "not yet"),
        ("breaks", "error", "KeyError"),
    ],
)
def test_a_python_check_fails_by_assertion_return_value_or_exception(run_case, write_file, function, kind, message):
    write_file(
        "checks.py",
        """
        def asserts(result, state, word):
            assert result.output == word
        def returns(result, state, word):
            return result.output == word
        async def awaits(result, state, word):
            assert result.output == word, "not yet"
        def breaks(result, state, word):
            return {word: True}[result.output]
        """,
    )
    case = {"checks": {"python": f"checks:{function}", "arguments": {"word": "Right"}}}
    assert run_case(case, "Right") == []
    [failure] = run_case(case, "Wrong")
    assert failure.kind == kind
    assert message in failure.message


@pytest.mark.parametrize(
    ("approval", "refunds"),
    [("approve", "1:10;"), ("reject", None), ({"type": "edit", "tool": "refund", "arguments": {"amount": 3}}, "1:3;")],
)
def test_scripted_approvals_are_applied(run_case, write_agent, project, approval, refunds):
    write_agent(policy=ASK_FOR_REFUNDS)
    assert run_case({"approvals": approval}, call("refund", id=1), "Done", writes="real") == []
    assert next((file.read_text() for file in project.glob("refunds.txt")), None) == refunds


def test_a_dry_write_still_asks_for_its_approval(run_case, write_agent, project):
    write_agent(policy=ASK_FOR_REFUNDS)
    assert get_kinds(run_case({}, call("refund", id=1))) == ["halted"]
    assert run_case({"approvals": "approve", "traces": {"exact": "refund"}}, call("refund", id=1), "Done") == []
    assert not (project / "refunds.txt").exists()


def test_an_approval_that_is_never_asked_for_fails_the_case(run_case):
    assert get_kinds(run_case({"approvals": "approve"}, call("refund", id=1), "Done")) == ["approvals"]


def test_an_approval_is_not_given_to_another_tool(run_case, write_agent, project):
    write_agent(policy=ASK_FOR_REFUNDS)
    case = {"approvals": {"type": "approve", "tool": "lookup"}}
    assert "approvals" in get_kinds(run_case(case, call("refund", id=1), writes="real"))
    assert not (project / "refunds.txt").exists()


def test_the_budget_covers_all_runs_and_a_case_may_change_it(run_case):
    case = {"earlier": {"input": "First"}}
    [failure] = run_case(case, "One", "Two", budget={"max_steps": 1})
    assert failure.message == "budget.max_steps is 1, and the case used 2."
    failures = run_case(case | {"budget": {"max_steps": 2}}, "One", "Two", budget={"max_steps": 1, "max_tokens": 5})
    assert [failure.message.split()[0] for failure in failures] == ["budget.max_tokens"]


def test_an_unknown_cost_fails_a_cost_budget(run_case, write_agent):
    write_agent(model="unheard-of")
    [failure] = run_case({}, "Done", budget={"max_cost_usd": 1})
    assert "budget.prices" in failure.message


def test_a_providers_failure_is_an_error_rather_than_a_failed_check(run_case):
    assert get_kinds(run_case({"output": {"contains": "Done"}}, error(401))) == ["error"]
