import pytest

from loopwright import Agent, AgentError, tool
from loopwright.testing import call
from support.bank import TOKEN, create_teller
from support.http_api import MockResponse
from support.provider import KEY, error
from support.scripted import create_scripted_agent, dump_model_requests
from support.stored import dump_database
from support.subprocesses import APPROVE_WRITES


@pytest.mark.parametrize("status", [200, 400, 500])
def test_a_credential_that_a_service_echoes_reaches_no_model_event_result_or_file(bank, status):
    bank.faults = [lambda _: MockResponse({"you sent": f"Bearer {TOKEN}", "padding": "x" * 1000}, status)]
    agent, events = create_teller(bank.url, call("bank_pay", to="ann"), "Done.", memory_key="k"), []
    result = agent.run("Go", on_event=events.append)
    for content in dump_model_requests(agent), repr(events), repr(result.to_record()), dump_database():
        assert "[redacted]" in content
        assert TOKEN not in content


def test_a_credential_in_the_input_or_in_a_decision_is_not_stored(bank):
    agent, events = (
        create_teller(bank.url, call("bank_pay", to="ann"), call("bank_pay", to="bob"), policy=APPROVE_WRITES),
        [],
    )
    run_id = agent.run(f"Use {TOKEN}", variables={"note": TOKEN}, on_event=events.append).run_id
    agent.resume(run_id, [{"type": "reject", "message": f"Not with {TOKEN}"}], on_event=events.append)
    assert "Not with [redacted]" in dump_database()
    assert TOKEN not in dump_model_requests(agent) + repr(events) + dump_database()


def test_a_sub_agents_credential_is_redacted_from_its_parents_tools_too(bank):
    def crash():
        raise ValueError(f"BANK_TOKEN={TOKEN}")

    agent = create_scripted_agent(call("crash"), "Done.", tools=[crash, create_teller(bank.url)])
    assert agent.run().calls[0].error == "ValueError: BANK_TOKEN=[redacted]"


def test_the_providers_key_is_redacted_from_its_errors(provider):
    provider.script(error(401, f"Bad key {KEY}"))
    with pytest.raises(AgentError, match="redacted") as raised:
        Agent(instructions="Help.", **provider.settings).run("Go")
    assert KEY not in str(raised.value) + dump_database()


def test_a_credential_of_digits_corrupts_no_record(bank):
    connections = {"bank": {"openapi": "api.json", "base_url": bank.url, "auth": {"type": "bearer", "token": "123456"}}}
    tools = ["bank.paid", tool(lambda n: "Noted.", name="note")]
    agent = create_teller(bank.url, call("note", n=1234567), "Done.", connections=connections, tools=tools)
    result = agent.run("Go")
    [event] = agent.timeline(result.run_id, types=["tool_finished"])
    assert result.calls[0].arguments == event.arguments == {"n": "[redacted]7"}
