import json
import threading
from pathlib import Path

import pytest

from loopwright.evals import run_cases
from support.provider import call, empty, error, raw_call


def get_outcomes(report):
    results = [result for trial in report.trials for result in trial.results]
    return [
        (result.output, result.halted, result.usage, [(c.name, c.status) for c in result.calls]) for result in results
    ]


def test_a_replay_needs_no_key_and_gives_the_same_report(write_cases, write_agent, provider, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", provider.settings["api_key"])
    write_agent("clerk.yaml", api_key="${SHOP_KEY}")
    write_agent(api_key="${SHOP_KEY}", tools=["shop:lookup", {"agent": "clerk.yaml"}])
    cases = write_cases({"output": {"contains": "Right"}})
    provider.script(
        empty(), raw_call("lookup", "{oops"), [call("lookup", id=1), call("lookup", id=2)], "Right", "Wrong"
    )
    recorded = run_cases(cases, repeats=2, record="recordings")
    monkeypatch.delenv("SHOP_KEY")
    replayed = run_cases(cases, repeats=2, concurrency=2, replay="recordings")
    assert [trial.passed for trial in replayed.trials] == [True, False]
    assert get_outcomes(replayed) == get_outcomes(recorded)


def test_sub_agents_replay_in_whatever_order_they_were_answered(write_cases, write_agent, provider):
    write_agent("clerk.yaml", tools=[])
    write_agent(tools=[{"agent": "clerk.yaml"}])
    second_request_received = threading.Event()

    def reply(request):
        last = request["messages"][-1]["content"]
        if last == "Go":
            return [call("clerk", input="First"), call("clerk", input="Second")]
        if last == "First":
            second_request_received.wait(10)
        second_request_received.set()
        return f"Did {last}"

    provider.script(reply)
    cases = write_cases({})
    run_cases(cases, record="recordings")
    recording = Path("recordings/case_1.json")
    request_count = len(provider.requests)
    report = run_cases(cases, replay="recordings")
    assert report.passed, report
    assert [result.result for result in report.trials[0].results[0].calls] == ["Did First", "Did Second"]
    assert len(provider.requests) == request_count == len(json.loads(recording.read_text())["exchanges"])


def test_a_changed_request_is_named_and_shown(write_cases, write_agent, provider):
    write_agent(instructions="Preamble. " * 50 + "Be brief.")
    provider.script("Done")
    run_cases(write_cases({}), record="recordings")
    write_agent(instructions="Preamble. " * 50 + "Be thorough.")
    [failure] = run_cases("cases.yaml", replay="recordings").trials[0].failures
    assert failure.message.startswith("Request 1, by agent, has changed")
    old, new = failure.difference
    assert old.startswith("- instructions: …")
    assert old.endswith("Be brief.")
    assert new.endswith("Be thorough.")


def test_a_changed_tool_result_is_a_mismatch(write_cases, write_agent, provider, write_file):
    write_file("stock.py", "from pathlib import Path\ndef count() -> str:\n    return Path('count.txt').read_text()")
    write_agent(tools=[{"python": "stock:count", "side_effect": "read"}])
    write_file("count.txt", "three")
    provider.script(call("count"), "Done")
    run_cases(write_cases({}), record="recordings")
    write_file("count.txt", "four")
    [failure] = run_cases("cases.yaml", replay="recordings").trials[0].failures
    assert failure.message.startswith("Request 2,")
    assert failure.difference == ["- result of count: three", "+ result of count: four"]


def test_a_fixtures_values_and_loopback_ports_may_change(write_cases, write_agent, provider, write_file):
    write_file(
        "fixture.py",
        """
        from itertools import count
        from loopwright.evals import Fixture
        numbers, now = count(5000), {}
        def fresh():
            now["port"] = next(numbers)
            yield Fixture(env={"SERVER": f"http://127.0.0.1:{now['port']}/v1"}, state=now)
        def where() -> str:
            return f"http://127.0.0.1:{now['port']}/v1 or localhost:{now['port']}"
        def is_current(result, state):
            return result.output == f"At http://127.0.0.1:{state['port']}/v1"
        """,
    )
    write_file("api.yaml", {"openapi": "3.1.0", "paths": {"/a": {"get": {"operationId": "a"}}}})
    connections = {"api": {"openapi": "api.yaml", "base_url": "${SERVER}"}}
    write_agent(connections=connections, tools=["api.a", {"python": "fixture:where", "side_effect": "read"}])
    provider.script(call("where"), lambda request: f"At {request['messages'][-1]['content'].split()[0]}")
    cases = write_cases({"checks": "fixture:is_current"}, fixture="fixture:fresh")
    assert run_cases(cases, record="recordings").passed
    report = run_cases(cases, replay="recordings")
    assert report.passed, report


@pytest.mark.parametrize(
    ("recorded", "replayed", "message"),
    [
        ({"earlier": {"input": "Go"}}, {}, "Request 2 of the recording, by agent, was not made"),
        ({}, {"earlier": {"input": "Go"}}, "beyond those in the recording"),
        ({}, {"name": "new"}, "There is no recording"),
    ],
)
def test_a_mismatched_recording_is_an_error(write_cases, provider, recorded, replayed, message):
    provider.script(lambda request: "Done")
    run_cases(write_cases(recorded), record="recordings")
    [trial] = run_cases(write_cases(replayed), replay="recordings").trials
    assert trial.is_error
    assert message in trial.failures[0].message


def test_a_providers_failure_does_not_replace_a_good_recording(write_cases, provider):
    provider.script("Done", error(401))
    cases = write_cases({})
    run_cases(cases, record="recordings")
    assert "Not recorded" in str(run_cases(cases, record="recordings"))
    assert run_cases(cases, replay="recordings").passed


def test_a_recording_holds_no_key(write_cases, provider):
    key = provider.settings["api_key"]
    provider.script("Done")
    run_cases(write_cases({"input": f"My key is {key}"}), record="recordings")
    text = Path("recordings/case_1.json").read_text()
    assert "My key is" in text
    assert key not in text
