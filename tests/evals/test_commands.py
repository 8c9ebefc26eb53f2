import json
import signal
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from loopwright import Agent, ConfigError
from loopwright.cli import app
from loopwright.core.errors import RunError
from loopwright.evals import case_from_run, run_cases
from support.provider import call, stall

EXPECTS_RIGHT = {"output": {"contains": "Right"}}


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def get_rows(table):
    return [" ".join(line.split()) for line in table.splitlines()]


def test_the_table_gives_the_pass_rate_and_each_failures_difference(write_cases, provider):
    provider.script("Right", call("lookup", id="[red]\x1b[2J"), "Wrong")
    result = invoke_cli("eval", write_cases(EXPECTS_RIGHT, {"traces": {"exact": "refund"}}, budget={"max_steps": 2}))
    assert result.exit_code == 1
    assert {
        "case_1 pass",
        "case_2 FAIL",
        "Pass rate 1/2 (50%)",
        "Steps per success (budget 2) 3.0 (over)",
        r'+ lookup {"id":"[red]\u001b[2J"}',
        "- refund",
    } <= set(get_rows(result.stdout))


@pytest.mark.parametrize(("threshold", "exit_code"), [(0.75, 0), (0.76, 1)])
def test_the_exit_code_follows_the_threshold(write_cases, provider, threshold, exit_code):
    provider.script("Right", "Right", "Wrong", "Right")
    result = invoke_cli("eval", write_cases(EXPECTS_RIGHT), "--repeats", 4, "--threshold", threshold)
    assert result.exit_code == exit_code
    assert "case_1 FAIL 3/4" in get_rows(result.stdout)


def test_a_stale_recording_fails_at_any_threshold(write_cases, provider):
    provider.script("Right")
    assert invoke_cli("eval", write_cases(EXPECTS_RIGHT), "--record", "recordings").exit_code == 0
    result = invoke_cli(
        "eval", write_cases(EXPECTS_RIGHT | {"input": "Stop"}), "--replay", "recordings", "--threshold", 0
    )
    assert result.exit_code == 1
    assert {"- user: Go", "+ user: Stop"} <= set(get_rows(result.stdout))


def test_json_includes_failed_trials_in_usage_per_success(write_cases, write_agent, provider):
    write_agent(model="m", budget={"prices": {"m": {"input": 2, "output": 2}}})
    provider.script("Right", "Wrong", "Right")
    [report] = json.loads(
        invoke_cli("eval", write_cases(EXPECTS_RIGHT, EXPECTS_RIGHT, EXPECTS_RIGHT), "--json").stdout
    )["agents"]
    tokens = sum(usage["total_tokens"] for usage in provider.billed)
    assert report["perSuccess"] == pytest.approx({"steps": 1.5, "tokens": tokens / 2, "costUsd": tokens / 1e6})
    assert [trial["runs"][0]["output"] for trial in report["trials"] if not trial["passed"]] == ["Wrong"]


def test_junit_stays_well_formed_whatever_the_model_says(write_cases, provider):
    provider.script("Right", "]]></failure>\x00\uffff&")
    invoke_cli("eval", write_cases(EXPECTS_RIGHT, EXPECTS_RIGHT), "--junit", "out/report.xml")
    [suite] = ElementTree.parse("out/report.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "1", "0")
    assert "]]></failure>" in suite.find("testcase[@name='case_2']/failure").text


def test_two_models_side_by_side_record_and_replay(write_cases, provider):
    provider.script(lambda request: "Right" if request["model"] == "big" else "Wrong")
    for mode in ("--record", "--replay"):
        result = invoke_cli(
            "eval", write_cases(EXPECTS_RIGHT), "--model", "big", "--model", "small", mode, "recordings"
        )
        assert {"Case big small", "case_1 pass FAIL"} <= set(get_rows(result.stdout))
    assert len(provider.requests) == 2


def test_two_agent_files_side_by_side(write_cases, write_agent, provider):
    write_agent("new.yaml", instructions="Right")
    provider.script(lambda request: request["messages"][0]["content"])
    result = invoke_cli("eval", write_cases(EXPECTS_RIGHT), "--agent", "agent.yaml", "--agent", "new.yaml")
    assert {"Case agent.yaml new.yaml", "case_1 FAIL pass"} <= set(get_rows(result.stdout))


def test_the_files_key_does_not_go_to_another_provider(write_cases, provider):
    cases = write_cases({})
    with pytest.raises(ConfigError, match="No key for openrouter"):
        invoke_cli("eval", cases, "--provider", "openrouter", "--base-url", provider.settings["base_url"])
    assert provider.requests == []


def test_ctrl_c_stops_the_running_case_and_starts_no_other(write_cases, provider):
    request_received = threading.Event()
    provider.script(lambda request: request_received.set() or stall())
    with subprocess.Popen([sys.executable, "-m", "loopwright", "eval", write_cases({}, {})]) as process:
        assert request_received.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert len(provider.requests) == 1


def test_a_stored_run_becomes_a_case_that_the_same_behavior_passes(write_agent, provider, project):
    def build_replies(order):
        read_calls = [call("lookup", id=order), call("lookup", id="missing"), call("lookup", id="a few words of prose")]
        return read_calls, call("refund", id=1), "Done"

    provider.script(*build_replies("1e3"), *build_replies("1e3"), *build_replies("other"))
    policy = {"rules": [{"tool": "refund", "action": "require_approval"}]}
    with Agent.from_file(write_agent(instructions="Help {{who}}.", policy=policy)) as agent:
        run_id = agent.run("Refund: \x1b no", variables={"who": "0o17"}).run_id
        agent.resume(run_id, [{"type": "edit", "edited_action": {"name": "refund", "args": {"id": 2}}}])

    assert invoke_cli("case", run_id[:8], "--output", "evals/new.yaml").exit_code == 0
    text = Path("evals/new.yaml").read_text()
    assert "agent: ../agent.yaml" in text
    assert "prose" not in text
    same, different = run_cases("evals/new.yaml", repeats=2).trials
    assert same.passed, same.failures
    assert [failure.kind for failure in different.failures] == ["trace"]
    assert provider.requests[3]["messages"] == provider.requests[0]["messages"]
    assert (project / "refunds.txt").read_text() == "2:10;"
    with pytest.raises(ConfigError, match="File exists"):
        invoke_cli("case", run_id, "--output", "evals/new.yaml")


def test_a_forgotten_run_gives_no_case(write_agent, provider):
    provider.script("Done")
    with Agent.from_file(write_agent(name="shop", memory_key="c1")) as agent:
        run_id = agent.run("Private").run_id
        agent.forget("c1")
        with pytest.raises(RunError, match="forgotten"):
            case_from_run(agent.definition.storage, run_id)
