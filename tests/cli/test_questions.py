"""Pauses caused by a tool that calls LangGraph's `interrupt`."""

import json

import pytest

from support.command_line import Terminal, find_printed_command
from support.provider import call

QUESTION_TOOL = '''
from langgraph.types import interrupt

from loopwright import tool


@tool(side_effect="read")
def ask_customer(question: str) -> str:
    """Put a question to the customer and return the reply."""
    return f"The customer said: {interrupt(question)}"
'''
QUESTION = call("ask_customer", question="Which size?")
REFUND = call("refund", id="A1", amount=80)


def get_observations(provider):
    return [message["content"] for message in provider.requests[-1]["messages"] if message["role"] == "tool"]


@pytest.fixture
def agent_file(shop, project):
    (project / "question_tools.py").write_text(QUESTION_TOOL)
    return shop(tools=["question_tools:ask_customer", "shop_tools:refund"])


@pytest.fixture
def question_pause(cli, agent_file, provider):
    provider.script(QUESTION, "Done.")
    return cli("run", agent_file, "--run-id", "job")


@pytest.fixture
def mixed_agent_file(agent_file, shop, provider):
    """One sub-agent asks a question and another needs an approval. Both only read, so they run concurrently."""
    asker = shop("asker.yaml", instructions="Ask.", tools=["question_tools:ask_customer"])
    policy = {"rules": [{"tool": "get_order", "action": "require_approval"}]}
    reader = shop("reader.yaml", instructions="Get.", tools=["shop_tools:get_order"], policy=policy)
    delegations = [call("asker", input="Go"), call("reader", input="Go")]
    first_replies = {"Ask.": QUESTION, "Get.": call("get_order", id="A1"), "Help": delegations}

    def build_reply(request):
        observations = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        return " ".join(observations) or first_replies[request["messages"][0]["content"][:4]]

    provider.script(build_reply)
    return shop(tools=[{"agent": asker}, {"agent": reader}])


def test_question_exits_with_4_and_prints_respond_command(cli, question_pause, provider):
    assert (question_pause.code, question_pause.out) == (4, "")
    assert "? ask_customer\n  Which size?\n" in question_pause.err
    assert "Awaiting input" in question_pause.err
    assert "--approve" not in question_pause.err
    resumed = cli(*find_printed_command(question_pause, "--respond TEXT")[:-1], "Large")
    assert (resumed.code, resumed.out) == (0, "Done.\n")
    assert get_observations(provider) == ["The customer said: Large"]


def test_runs_and_show_list_question(cli, question_pause):
    assert cli("runs", "--status", "paused").out.splitlines()[1].split()[:3] == ["job", "shop", "awaiting_input"]
    [request] = cli("runs", "--json").json[0]["pending"]
    assert (request["description"], request["allowed_decisions"]) == ("Which size?", ["respond", "reject"])
    assert "? ask_customer\n  Which size?\n" in cli("show", "job").out
    cli("resume", "job", "--respond", "Large")
    timeline = cli("show", "job").out
    assert "Asked for input  ask_customer" in timeline
    assert "Decided  ask_customer answered" in timeline


def test_reject_declines_question(cli, question_pause, provider):
    assert cli(*find_printed_command(question_pause, "--reject"), "--message", "No idea.").code == 0
    [observation] = get_observations(provider)
    assert "No idea." in observation
    assert "The customer said" not in observation


def test_invalid_decision_leaves_question_pending(cli, question_pause):
    invalid_options = [["--approve"], ["--edit", "{}"], ["--respond", " "], ["--respond", "Large", "--reject"]]
    assert [cli("resume", "job", *options).code for options in invalid_options] == [2] * len(invalid_options)
    assert "allows: respond, reject" in cli("resume", "job", "--approve").err
    assert cli("runs", "--json").json[0]["halted"] == "awaiting_input"


def test_respond_does_not_decide_approval(cli, agent_file, provider, refunds):
    provider.script(REFUND)
    cli("run", agent_file, "--run-id", "job")
    result = cli("resume", "job", "--respond", "yes")
    assert (result.code, refunds()) == (2, [])
    assert "--respond does not apply to refund" in result.err


def test_repeated_command_does_not_answer_next_question(cli, agent_file, provider):
    provider.script(QUESTION, call("ask_customer", question="Which color?"))
    command = find_printed_command(cli("run", agent_file), "--respond TEXT")
    assert [cli(*command).code, cli(*command).code] == [4, 4]
    assert cli("runs", "--json").json[0]["pending"][0]["description"] == "Which color?"


def test_mixed_pause_requires_decisions_option(cli, mixed_agent_file):
    paused = cli("run", mixed_agent_file, "--run-id", "job")
    assert paused.code == 4
    assert "Awaiting approval and input" in paused.err
    for options in (["--approve"], ["--respond", "Large"]):
        result = cli("resume", "job", *options)
        assert result.code == 2
        assert "--decisions" in result.err

    *command, template = find_printed_command(paused, "]'")
    assert json.loads(template) == [{"type": "respond", "message": "TEXT"}, {"type": "approve"}]
    resumed = cli(*command, template.replace("TEXT", "Large"))
    assert resumed.code == 0
    assert '"total":80' in resumed.out
    assert "The customer said: Large" in resumed.out


def test_prompt_offers_allowed_decisions_of_each_request(mixed_agent_file):
    with Terminal("run", mixed_agent_file) as terminal:
        terminal.expect("? ask_customer").expect("  re[s]pond, [r]eject, [l]ater? ").send_keys("a\n")
        terminal.expect("letters in brackets").expect("[l]ater? ").send_keys("s\n")
        terminal.expect("Response: ").send_keys("\n")
        terminal.expect("is empty").expect("[l]ater? ").send_keys("s\n")
        terminal.expect("Response: ").send_keys("Large\n")
        terminal.expect("? get_order").expect("  [a]pprove, [e]dit, [r]eject, [l]ater? ").send_keys("a\n")
        assert terminal.expect("The customer said: Large").wait_for_exit() == 0
        assert '"total":80' in terminal.text
