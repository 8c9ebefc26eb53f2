"""The budget options of `run`, and continuing a run with `resume`."""

import json

from support.provider import call, error

LOOKUPS = [call("get_order", id=order_id) for order_id in ("A1", "A2")]


def test_higher_budget_continues_a_run_with_a_lower_one(cli, shop, provider):
    provider.script(*LOOKUPS, LOOKUPS[1], "Done.")
    halted = cli("run", shop(), "--run-id", "job", "--max-tool-calls", "1", "--json")
    assert json.loads(halted.out)["halted"] == "max_tool_calls"
    assert "is for a paused run" in cli("resume", "job", "--approve", "--max-tool-calls", "2").err
    result = json.loads(cli("resume", "job", "--max-tool-calls", "2", "--json").out)
    assert (result["output"], result["toolCalls"]) == ("Done.", 2)


def test_extra_iterations_continue_a_halted_run(cli, shop, provider):
    provider.script(*LOOKUPS, "Partly done.", LOOKUPS[1], "Done.")
    assert cli("run", shop(max_iterations=1), "--run-id", "job").out == "Partly done.\n"
    assert cli("resume", "job", "--extra-iterations", "1").out == "Done.\n"


def test_failed_run_is_retried_unless_a_decision_is_repeated(cli, shop, provider):
    provider.script(error(401, "Invalid API key"), "Done.")
    cli("run", shop(), "--run-id", "job")
    assert "already ended" in cli("resume", "job", "--approve").err
    assert cli("resume", "job").out == "Done.\n"


def test_respond_answers_ask_user(cli, shop, provider):
    provider.script(call("ask_user", question="Which size?"), "Done.")
    assert "Which size?" in cli("run", shop(ask_user=True), "--run-id", "job").err
    assert cli("resume", "job", "--respond", "XL").out == "Done.\n"
    assert provider.requests[-1]["messages"][-1]["content"] == "XL"
