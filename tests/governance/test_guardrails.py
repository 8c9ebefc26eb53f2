import asyncio

import pytest

from loopwright import Agent, Blocked, tool
from loopwright.governance.pii import mask_pii
from loopwright.testing import call
from support.bank import create_teller
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message
from support.stored import dump_database
from support.subprocesses import APPROVE_WRITES

EMAIL = "ann.lee@example.org"
echo = tool(lambda text="": f"Echo: {text}", name="echo", side_effect="write")
STAGES = ["input", "arguments", "observations", "output"]


def run_all_stages(**guardrails):
    agent = create_scripted_agent(
        call("echo", text=f"to {EMAIL}"), f"Wrote to {EMAIL}.", tools=[echo], guardrails=guardrails
    )
    return agent, agent.run(f"Write to {EMAIL}.")


@pytest.mark.parametrize("stage", STAGES)
def test_pii_is_masked_at_the_stage_named_and_no_other(stage):
    agent, result = run_all_stages(**{stage: "pii"})
    assert get_last_message(agent, 0) == f"Write to {'[email]' if stage == 'input' else EMAIL}."
    assert get_last_message(agent, 1) == f"Echo: to {'[email]' if stage in ('arguments', 'observations') else EMAIL}"
    assert result.output == f"Wrote to {'[email]' if stage == 'output' else EMAIL}."


def raise_blocked(value):
    raise Blocked("Not allowed.")


async def hang(value):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("stage", "ai_calls", "tool_calls"), list(zip(STAGES, [0, 1, 1, 2], [0, 0, 1, 1], strict=True))
)
@pytest.mark.parametrize(
    "guardrail", [raise_blocked, lambda _: False, lambda _: 1 / 0, {"regex": "@"}, {"max_length": 5}]
)
def test_a_guardrail_that_blocks_or_raises_halts_the_run_there(stage, ai_calls, tool_calls, guardrail):
    _, result = run_all_stages(**{stage: [guardrail]})
    assert (result.halted, result.ai_calls, result.tool_calls) == ("guardrail", ai_calls, tool_calls)
    assert stage in result.reason
    assert "Wrote to" not in str(result.output)


def test_a_guardrail_that_hangs_halts_the_run(monkeypatch):
    monkeypatch.setattr("loopwright.governance.guardrails.TIMEOUT_SECONDS", 0.05)
    assert run_all_stages(input=[hang])[1].halted == "guardrail"


def test_guardrails_rewrite_in_order_and_none_or_true_passes():
    async def to_uppercase(text):
        return text.upper()

    rewriters = [lambda _: None, {"regex": "Wrote", "replace": r"\1"}, lambda _: True, to_uppercase]
    assert run_all_stages(output=rewriters)[1].output == rf"\1 TO {EMAIL.upper()}."


def test_rewritten_arguments_are_what_the_policy_evaluates():
    policy = {"rules": [{"when": {"text": "bad"}, "action": "deny"}]}
    agent = create_scripted_agent(
        call("echo", text="good"), tools=[echo], policy=policy, guardrails={"arguments": lambda _: {"text": "bad"}}
    )
    assert agent.run().halted == "policy_denied"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4111 1111 1111 1111, 4111111111111111", "[card], [card]"),
        ("GB82 WEST 1234 5698 7654 32.", "[iban]."),
        ("BE68 5390 0754 7034 EUR, since 2024 4111 1111 1111 1111", "[iban] EUR, since 2024 [card]"),
        ("078-05-1120", "[ssn]"),
        ("+44 20 7946 0958 or (555) 123-4567", "[phone] or [phone]"),
        ("from 192.0.2.1.", "from [ip]."),
        (r'"Hi\nann@example.org"', r'"Hi\n[email]"'),
        *((text, text) for text in ["4111111111111112", "2030-01-02 10:00:00", "1798919188123", "v1.2.3.4.5", "a@b"]),
    ],
)
def test_pii_is_distinguished_from_other_numbers(text, expected):
    assert mask_pii(text) == expected


def test_pii_is_masked_in_the_keys_and_numbers_of_a_structured_output():
    reply = call("final_output", cards={EMAIL: 4111111111111111, "count": 1})
    schema = {"type": "object", "properties": {"cards": {"type": "object"}}}
    result = create_scripted_agent(reply, output_schema=schema, guardrails={"output": "pii"}).run()
    assert result.output == {"cards": {"[email]": "[card]", "count": 1}}


@pytest.mark.parametrize("guardrail", ["pii", {"regex": "@"}])
async def test_streaming_does_not_bypass_an_output_guardrail(provider, guardrail):
    provider.script(lambda _: f"Write to {EMAIL} today.")
    agent = Agent(instructions="Help.", guardrails={"output": [guardrail]}, **provider.settings)
    events = [event async for event in agent.astream("Go")]
    assert "".join(event.text for event in events if event.type == "text_delta") == events[-1].result.output
    chunks = [
        chunk async for chunk in agent.graph.astream({"input": "Go"}, stream_mode=["messages", "custom", "values"])
    ]
    assert "example.org" not in repr([events, chunks])


def test_a_direct_result_and_a_halted_runs_summary_pass_the_output_guardrail():
    read_email = tool(lambda: EMAIL, name="read_email", side_effect="read")
    direct = create_scripted_agent(
        call("read_email"), tools=[tool(read_email, return_directly=True)], guardrails={"output": "pii"}
    ).run()
    halted = create_scripted_agent(lambda _: call("read_email"), tools=[read_email], guardrails={"output": "pii"}).run()
    assert (direct.output, halted.halted) == ("[email]", "loop_detected")
    assert "[email]" in halted.output
    assert EMAIL not in halted.output


def test_a_blocked_observation_is_withheld_and_its_write_is_recorded_and_never_repeated(bank):
    guardrails = {"observations": {"regex": "receipt"}}
    agent = create_teller(
        bank.url, lambda _: call("bank_pay", to="ann"), guardrails=guardrails, pay={"idempotent": True}
    )
    result = agent.run("Go", run_id="job")
    assert agent.resume("job") == result
    assert (result.halted, result.calls[0].status, bank.paid) == ("guardrail", "ok", ["ann"])
    assert "receipt" not in repr([result.to_record(), agent.timeline("job")]) + dump_database()


@pytest.mark.parametrize("stage", ["input", "observations"])
def test_what_a_guardrail_masked_is_never_stored(stage):
    read_email = tool(lambda: EMAIL if stage == "observations" else "", name="read_email", side_effect="read")
    settings = {"tools": [read_email, echo], "policy": APPROVE_WRITES, "guardrails": {stage: "pii"}, "memory_key": "k"}
    agent = create_scripted_agent(call("read_email"), call("echo"), "Done.", name="a", **settings)
    paused = agent.run(EMAIL if stage == "input" else "Go")
    stored_while_paused = dump_database()
    assert agent.resume(paused.run_id, [{"type": "approve"}]).output == "Done."
    assert "[email]" in stored_while_paused
    assert EMAIL not in stored_while_paused + dump_database()


def test_a_parents_guardrails_apply_to_its_sub_agents_calls():
    read_email = tool(lambda: EMAIL, name="read_email", side_effect="read")
    subagent = create_scripted_agent(
        call("read_email"), call("echo", text="DROP TABLE"), name="subagent", tools=[read_email, echo]
    )
    guardrails = {"observations": "pii", "arguments": {"regex": "DROP"}}
    result = create_scripted_agent(call("subagent", input="Go"), tools=[subagent], guardrails=guardrails).run()
    assert result.halted == "guardrail"
    assert [child.status for child in result.calls[0].children] == ["ok", "denied"]
    assert EMAIL not in dump_model_requests(subagent)
