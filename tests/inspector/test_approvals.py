import subprocess
import sys
from contextlib import closing

import pytest

from loopwright import Agent
from loopwright.evals import run_cases
from loopwright.storage import open_storage
from support.inspector import AGENT_YAML, add_question_tool, get_page_text, run_agent, submit_decision, wait_for_page
from support.provider import call

TOOLS = '''
import os
from pathlib import Path

def pay(amount: float, urgent: bool, to: dict, tags: list[str]) -> str:
    """Pay."""
    Path("paid").write_text(repr((amount, urgent, to, tags)))
    return "Paid."

def wire() -> str:
    """Wire money, and crash."""
    with open("wired", "a") as log:
        log.write("once")
    os._exit(1)
'''


def build_flag_call(reason="Forged ID"):
    return call("backoffice_flagPlayer", player_id="player_13", reason=reason)


def get_run_url(paused):
    return f"/run?id={paused['runId']}"


@pytest.fixture
def paused(file, provider):
    provider.script(build_flag_call(), "All done.")
    return run_agent(file).to_dict()


def test_an_approved_write_executes_once(client, paused, service):
    assert "reason Forged ID" in get_page_text(client.get("/approvals"))
    submit_decision(client, paused, "approve").raise_for_status()
    assert "Approved backoffice_flagPlayer" in wait_for_page(client, get_run_url(paused), "Output All done.")
    assert "no longer pending" in submit_decision(client, paused, "approve").text
    assert service.flags == [{"id": 1, "player_id": "player_13", "reason": "Forged ID"}]


def test_a_rejected_write_does_not_execute_and_the_model_gets_the_message(client, paused, service, provider):
    submit_decision(client, paused, "reject", message="Wrong player.").raise_for_status()
    wait_for_page(client, get_run_url(paused), "Output All done.")
    assert service.flags == [] and "Wrong player." in provider.requests[-1]["messages"][-1]["content"]


def test_a_stale_page_cannot_approve_a_later_pause(client, paused, provider, service):
    provider.script(build_flag_call("A second reason"))
    submit_decision(client, paused, "reject").raise_for_status()
    wait_for_page(client, "/approvals", "A second reason")
    assert submit_decision(client, paused, "approve").status_code == 400
    assert service.flags == []


def test_an_edit_keeps_each_arguments_type_and_preserves_unedited_values(client, file, project, provider):
    (project / "paying.py").write_text(TOOLS)
    file.write_text(AGENT_YAML.replace("tools:\n", "tools:\n  - paying:pay\n"))
    provider.script(call("pay", amount=90, urgent=True, to={"iban": "007", "note": "a\r\nb"}, tags=["x"]), "Sent.")
    paused = run_agent(file).to_dict()

    assert submit_decision(client, paused, "edit", _0='"9"').text == "amount must be a number, such as 12.5."
    submit_decision(client, paused, "edit", _0="9.5", _1="false", _2="008", _3="a\nb").raise_for_status()
    wait_for_page(client, get_run_url(paused), "Output Sent.")
    assert (project / "paid").read_text() == repr((9.5, False, {"iban": "008", "note": "a\r\nb"}, ["x"]))


def test_an_approver_sees_characters_that_would_hide_text(client, file, provider):
    provider.script(build_flag_call("safe\u202eevil"))
    run_agent(file)
    assert r"reason safe\u202eevil" in get_page_text(client.get("/approvals"))


def test_a_sub_agents_request_is_decided_on_its_root_run(client, file, provider, service):
    parent_file = file.with_name("lead.yaml")
    parent_file.write_text(
        "instructions: Go.\nbase_url: ${PROVIDER_URL}\napi_key: ${PROVIDER_KEY}\ntools: [agent: risk.yaml]"
    )
    provider.script(call("risk", input="Check"), build_flag_call(), "Flagged.", "All done.")
    paused = run_agent(parent_file).to_dict()
    submit_decision(client, paused, "edit", _1="Reworded").raise_for_status()
    assert "Interrupted" not in wait_for_page(client, get_run_url(paused), "Output All done.")
    assert [flag["reason"] for flag in service.flags] == ["Reworded"]


def test_an_agent_that_no_longer_loads_reports_the_error_and_stays_paused(client, paused, monkeypatch):
    monkeypatch.delenv("BACKOFFICE_TOKEN")
    assert "BACKOFFICE_TOKEN is not set" in submit_decision(client, paused, "approve").text
    assert "Forged ID" in get_page_text(client.get("/approvals"))


def test_a_run_is_not_resumed_on_another_provider(client, file, paused, service):
    file.write_text(f"{AGENT_YAML}provider: openai\n")
    assert "on groq, but its agent file uses openai" in submit_decision(client, paused, "approve").text
    assert service.flags == []


def test_a_run_whose_file_is_outside_the_project_is_not_resumed(client, paused, project, tmp_path_factory, service):
    outside = tmp_path_factory.mktemp("outside") / "risk.yaml"
    outside.write_text(AGENT_YAML)
    with closing(open_storage("sqlite:///.loopwright/state.db", project)) as storage:
        storage.runs.update(paused["runId"], source=str(outside))
    assert "is not in this project" in submit_decision(client, paused, "approve").text
    assert "Send decision" not in get_page_text(client.get("/approvals")) and service.flags == []


def test_a_servers_run_names_the_thread_to_resume(client, paused, project):
    with closing(open_storage("sqlite:///.loopwright/state.db", project)) as storage:
        storage.runs.update(paused["runId"], host={"thread_id": "t-17", "assistant_id": "a", "nested": False})
    assert "on thread t-17" in get_page_text(client.get("/approvals"))
    assert "on thread t-17" in submit_decision(client, paused, "approve").text


@pytest.mark.parametrize("overrides", [{}, {"max_iterations": 3}], ids=["from its file", "changed in Python"])
def test_a_paused_run_can_be_cancelled(client, file, provider, service, overrides):
    provider.script(build_flag_call())
    with Agent.from_file(file, **overrides) as agent:
        run_id = agent.run("Go").run_id
    client.post(f"/run/cancel?id={run_id}").raise_for_status()
    assert "risk Cancelled" in get_page_text(client.get(f"/run?id={run_id}"))
    assert "Nothing is waiting" in get_page_text(client.get("/approvals")) and service.flags == []


def test_a_run_whose_agent_no_longer_loads_can_still_be_cancelled(client, file, paused, monkeypatch, service):
    with Agent.from_file(file) as agent:
        monkeypatch.delenv("BACKOFFICE_TOKEN")
        client.post(f"/run/cancel?id={paused['runId']}").raise_for_status()
        assert agent.timeline(paused["runId"])[-1].result.halted == "cancelled"
    assert "Nothing is waiting" in get_page_text(client.get("/approvals")) and service.flags == []


def test_a_crashed_run_is_shown_as_such_and_resumes_without_repeating_its_write(client, file, project, provider):
    (project / "wiring.py").write_text(TOOLS)
    file.write_text(AGENT_YAML.replace("tools:\n", "tools:\n  - wiring:wire\n").partition("# A person")[0])
    provider.script(call("wire"), "Wired.")
    script = f"from loopwright import Agent; Agent.from_file({str(file)!r}).run('Go', run_id='r')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 1

    assert "Crashed" in get_page_text(client.get("/"))
    client.post("/run/resume?id=r").raise_for_status()
    wait_for_page(client, "/run?id=r", "It took effect")
    with Agent.from_file(file) as agent:
        paused = agent.timeline("r", types=["run_finished"])[-1].result.to_dict()
    submit_decision(client, paused, "respond").raise_for_status()
    wait_for_page(client, "/run?id=r", "Output Wired.")
    assert (project / "wired").read_text() == "once"


@pytest.fixture
def asking_file(file):
    return add_question_tool(file)


def test_a_question_is_shown_and_its_tool_receives_the_answer(client, asking_file, provider):
    provider.script(call("ask_country"), "Done.")
    paused = run_agent(asking_file).to_dict()
    assert "Which country? Answer Decline" in get_page_text(client.get("/approvals"))
    assert "risk Awaiting input" in get_page_text(client.get(get_run_url(paused)))

    submit_decision(client, paused, "respond", answer="Malta").raise_for_status()
    page_text = wait_for_page(client, get_run_url(paused), "Output Done.")
    assert "Answered ask_country" in page_text and "Interrupted" not in page_text
    assert "Country: Malta" in provider.requests[-1]["messages"][-1]["content"]


def test_a_question_can_be_declined(client, asking_file, provider):
    provider.script(call("ask_country"), "Done.")
    paused = run_agent(asking_file).to_dict()
    submit_decision(client, paused, "reject", answer="Malta").raise_for_status()
    assert "Interrupted" not in wait_for_page(client, get_run_url(paused), "Output Done.")
    assert "Malta" not in provider.requests[-1]["messages"][-1]["content"]


def test_a_question_and_an_approval_in_one_pause_are_decided_together(client, asking_file, provider, service):
    parent_file = asking_file.with_name("lead.yaml")
    parent_file.write_text(
        "instructions: Go.\nbase_url: ${PROVIDER_URL}\napi_key: ${PROVIDER_KEY}\n"
        "tools: [{agent: risk.yaml, side_effect: read}]"  # Writes would run, and pause, one at a time.
    )
    replies = {"Go": [call("risk", input="Ask"), call("risk", input="Flag")]}
    replies |= {"Ask": call("ask_country"), "Flag": build_flag_call()}
    provider.script(lambda request: replies.get(request["messages"][-1]["content"], "Done."))
    paused = run_agent(parent_file).to_dict()
    page_text = get_page_text(client.get("/approvals"))
    assert "Answer Decline" in page_text and "Approve Edit Reject" in page_text

    question, approval = (request["id"] for request in paused["pending"])
    form = {"request": [question, approval], f"{approval}|type": "approve"}
    form |= {f"{question}|type": "respond", f"{question}|answer": "Malta"}
    client.post("/run/decide", params={"id": paused["runId"]}, data=form).raise_for_status()
    assert "Country: Malta" in wait_for_page(client, get_run_url(paused), "Output Done.")
    assert len(service.flags) == 1


def test_a_run_with_an_answered_question_becomes_a_passing_eval_case(client, asking_file, provider, project):
    provider.script(*[call("ask_country"), "Done."] * 2)
    paused = run_agent(asking_file).to_dict()
    submit_decision(client, paused, "respond", answer="Malta").raise_for_status()
    wait_for_page(client, get_run_url(paused), "Output Done.")

    cases_file = project / "config/evals/case.yaml"
    cases_file.parent.mkdir()
    cases_file.write_text(client.get("/run/case", params={"id": paused["runId"], "download": 1}).text)
    report = run_cases(cases_file)
    assert report.passed, report
    assert "Country: Malta" in provider.requests[-1]["messages"][-1]["content"]
