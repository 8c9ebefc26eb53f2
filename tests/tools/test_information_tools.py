from itertools import count

import pytest

from loopwright import Agent, ConfigError
from support.provider import call


def noop(n: int) -> int:
    return n


def run_agent(provider, **information):
    provider.script(call("noop", n=1), call("noop", n=2), "Done.")
    agent = Agent(instructions="Go.", tools=[noop], default_information_tools=information, **provider.settings)
    result = agent.run(variables={"zone": "UTC"})
    return result, [request["messages"][-1]["content"] for request in provider.requests]


def test_each_iteration_replaces_the_value_after_an_unchanged_prefix(provider):
    ticks = count(1)

    def clock(zone: str) -> str:
        return f"tick {next(ticks)} {zone}"

    entry = {"tool": clock, "label": "Time", "description": "Now.", "parameters": {"zone": "{{zone}}"}}
    result, last_messages = run_agent(provider, time=entry)
    assert [item.splitlines()[-1] for item in last_messages] == ["tick 1 UTC", "tick 2 UTC", "tick 3 UTC"]
    assert "## Time\nNow." in last_messages[0]
    second, third = (request["messages"] for request in provider.requests[1:])
    assert third[: len(second) - 1] == second[:-1] and "tick 2" not in repr(third)
    assert result.tool_calls == 2


def test_runs_only_before_the_listed_iterations(provider):
    ticks = count(1)
    _, last_messages = run_agent(provider, time={"tool": lambda: f"tick {next(ticks)}", "available_on_loop": [2]})
    assert ["tick 1" in item for item in last_messages] == [False, True, True]
    assert next(ticks) == 2


def test_failure_does_not_end_the_run(provider):
    result, last_messages = run_agent(provider, broken={"tool": lambda: 1 / 0})
    assert (result.output, result.halted) == ("Done.", None)
    assert "ZeroDivisionError" in last_messages[0]


def test_missing_reference_is_rejected_before_any_model_call(provider):
    with pytest.raises(ConfigError, match="nowhere"):
        run_agent(provider, late={"tool": "noop", "parameters": {"n": "{{nowhere}}"}, "available_on_loop": 3})
    assert not provider.requests
