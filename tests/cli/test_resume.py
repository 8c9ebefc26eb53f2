import json
import re
from pathlib import Path

import pytest

from support.command_line import find_printed_command, spawn_cli, wait_until
from support.provider import Provider, call, stall

REFUND = call("refund", id="A1", amount=80)


def get_last_observation(provider):
    return provider.requests[-1]["messages"][-1]["content"]


@pytest.fixture
def paused_run_id(cli, shop, provider):
    provider.script(REFUND, "Done.")
    return cli("run", shop(), "--json").json["runId"]


def test_pause_exits_with_4_and_prints_resume_command(cli, shop, provider, refunds):
    provider.script(REFUND, "Refunded it.")
    result = cli("run", shop("my shop.yaml"), "--model", "other-model", "--storage", "elsewhere.db")
    assert (result.code, result.out, refunds()) == (4, "", [])
    assert "amount: 80" in result.err
    resumed = cli(*find_printed_command(result, "--approve"))
    assert (resumed.code, resumed.out, refunds()) == (0, "Refunded it.\n", [["A1", 80]])
    assert provider.requests[-1]["model"] == "other-model"


def test_repeated_command_does_not_approve_next_pause(cli, shop, provider, refunds):
    provider.script(REFUND, call("refund", id="B2", amount=9000))
    approve = find_printed_command(cli("run", shop()), "--approve")
    assert [cli(*approve).code, cli(*approve).code] == [4, 4]
    assert refunds() == [["A1", 80]]


@pytest.mark.parametrize("options", [["--approve"], ["--decisions", '[{"type": "approve"}]']])
def test_later_pause_requires_request_option(cli, shop, provider, refunds, options):
    provider.script(REFUND, call("refund", id="B2", amount=9000), "Done.")
    cli("run", shop(), "--run-id", "job")
    first, repeated = cli("resume", "job", *options), cli("resume", "job", *options)
    assert (first.code, repeated.code, refunds()) == (4, 2, [["A1", 80]])
    assert "amount: 9000" in repeated.err
    request_id = re.search(r"add --request (\w+)", repeated.err)[1]
    assert (cli("resume", "job", *options, "--request", request_id).code, len(refunds())) == (0, 2)


def test_invalid_edit_leaves_request_open(cli, paused_run_id, refunds):
    result = cli("resume", paused_run_id, "--edit", '{"amuont": 1}')
    assert (result.code, refunds()) == (2, []) and "still open" in result.err
    assert (cli("resume", paused_run_id, "--approve").code, refunds()) == (0, [["A1", 80]])


def test_resume_resolves_id_prefix_and_recorded_agent_file(cli, paused_run_id, refunds):
    assert cli("resume", paused_run_id[:6]).code == 4
    assert cli("resume", paused_run_id[:6], "--approve").code == 0
    assert "already ended" in cli("resume", paused_run_id[:6], "--approve").err
    assert refunds() == [["A1", 80]]


def test_rejection_message_reaches_model(cli, paused_run_id, provider, refunds):
    assert cli("resume", paused_run_id, "--reject", "--message", "Too late.").code == 0
    assert "Too late." in get_last_observation(provider)
    assert refunds() == []


def test_edit_replaces_arguments(cli, paused_run_id, refunds):
    assert cli("resume", paused_run_id, "--edit", '{"id": "A1", "amount": 5}').code == 0
    assert refunds() == [["A1", 5]]


def test_decisions_option_decides_each_call(cli, shop, provider, refunds):
    provider.script([REFUND, call("refund", id="B2", amount=1)], "Done.")
    cli("run", shop(), "--run-id", "job")
    assert "--decisions" in cli("resume", "job", "--edit", "{}").err
    assert (
        cli("resume", "job", "--decisions", json.dumps([{"type": "approve", "id": "of-another-pause"}] * 2)).code == 4
    )
    assert cli("resume", "job", "--decisions", '[{"type": "reject"}, {"type": "approve"}]').code == 0
    assert refunds() == [["B2", 1]]


def test_malformed_decision_leaves_run_paused(cli, paused_run_id, refunds):
    invalid_options = [["--approve", "--reject"], ["--message", "x"], ["--edit", "{amount: 1}"], ["--edit", "[]"]]
    invalid_options += [["--decisions", value] for value in ("[]", "{}", '["approve"]', '[{"type": "maybe"}]')]
    assert [cli("resume", paused_run_id, *options).code for options in invalid_options] == [2] * len(invalid_options)
    assert (cli("runs", "--json").json[0]["status"], refunds()) == ("paused", [])


def test_moved_agent_file_requires_agent_option(cli, paused_run_id, refunds):
    Path("shop.yaml").rename("moved.yaml")
    Path("moved.yaml").write_text(Path("moved.yaml").read_text() + "name: shop\n")
    assert "--agent FILE" in cli("resume", paused_run_id, "--approve").err
    assert cli("resume", paused_run_id, "--approve", "--agent", "moved.yaml").code == 0


def test_resume_uses_env_file_of_the_runs_project(cli, shop, provider, project, monkeypatch):
    provider.script(REFUND, "Done.")
    Path(".env").write_text(f"GROQ_API_KEY={provider.api_key}")
    cli("run", shop(api_key=None), "--run-id", "job")
    (project / "other").mkdir()
    monkeypatch.chdir(project / "other")
    Path(".env").write_text(f"GROQ_API_KEY=wrong-key\nLOOPWRIGHT_STORAGE=sqlite:///{project}/.loopwright/state.db")
    assert cli("resume", "job", "--approve").out == "Done.\n"


@pytest.mark.parametrize(
    ("options", "code", "doubtful"),
    [(["--reject", "--message", "Do not ship"], 5, ["ship"]), (["--respond", ""], 0, None)],
)
def test_killed_run_is_listed_as_crashed_and_pauses_on_its_write(cli, shop, provider, options, code, doubtful):
    provider.script(call("ship", id="A1"), "Shipped.")
    with spawn_cli("run", shop(), "--run-id", "job") as process:
        wait_until(Path("shipping").exists)
        assert cli("runs", "--json").json[0]["status"] == "running"
        assert "still running" in cli("resume", "job").err
        process.kill()
    assert cli("runs", "--status", "running", "--json").json == []
    assert "crashed" in cli("runs", "--status", "crashed").out
    assert "loopwright resume job" in cli("show", "job").out

    assert [cli("resume", "job", "--approve").code for _ in range(2)] == [2, 2]  # No request is pending.
    resumed = cli("resume", "job")
    assert resumed.code == 4
    assert "outcome is unknown" in resumed.err

    result = cli("resume", "job", *options, "--json")
    assert (result.code, result.json["output"], result.json.get("doubtful")) == (code, "Shipped.", doubtful)
    assert cli("runs", "--json").json[0].get("doubtful") == doubtful
    assert ("doubtful" in cli("runs").out) == bool(doubtful)
    timeline = cli("show", "job").out
    assert ("may or may not have taken effect. Check" in timeline) == ("Complete" not in timeline) == bool(doubtful)
    assert ("confirmed by a person" in timeline) == (not doubtful)


def test_cancel_stops_run_in_another_process_and_its_follower(cli, shop, provider):
    provider.script(stall())
    with spawn_cli("run", shop(), "--run-id", "job") as process:
        wait_until(lambda: provider.requests)
        with spawn_cli("show", "job", "--follow", "--json") as follower:
            assert json.loads(follower.stdout.readline())["type"] == "run_started"
            assert cli("cancel", "job").code == 0
            assert json.loads(follower.stdout.readlines()[-1])["result"]["halted"] == "cancelled"
        assert process.wait() == 3


@pytest.mark.parametrize("invalid_content", ["", "tools: [shop_tools:gone]\n"])
def test_paused_run_is_cancelled_even_if_agent_fails_to_load(cli, paused_run_id, refunds, invalid_content):
    original = Path("shop.yaml").read_text()
    Path("shop.yaml").write_text(invalid_content or original)
    assert cli("cancel", paused_run_id, "--agent", "shop.yaml").out == f"Cancelled run {paused_run_id}.\n"
    assert "Halted (cancelled)" in cli("show", paused_run_id).out
    Path("shop.yaml").write_text(original)
    assert (cli("resume", paused_run_id, "--approve").code, refunds()) == (3, [])


def test_resume_does_not_switch_provider_implicitly(cli, shop, provider, refunds):
    with Provider(REFUND, "Done.", flavour="openai") as private:
        private.api_key = None
        provider_options = ["--provider", "openai", "--base-url", private.url]
        cli("run", shop(), "--run-id", "r", *provider_options)
        result = cli("resume", "r", "--approve")
        assert (result.code, refunds(), provider.requests) == (2, [], [])
        assert "on openai, but its agent file uses groq" in result.err
        assert cli("resume", "r", "--approve", *provider_options).out == "Done.\n"
