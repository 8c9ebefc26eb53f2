"""Tool loops work with the rules of current OpenAI, Claude, Gemini and DeepSeek models."""

import json
from dataclasses import replace

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_openai import ChatOpenAI

from loopwright import AgentError
from loopwright.models.providers import PROVIDERS
from support.provider import KEY, Provider, call, cut, error, finish_error, raw_call, text, usage
from support.strictness import Claude, DeepSeek, Gemini, ReasoningGpt

MEMORY = {"name": "files", "memory_key": "k", "storage": "sqlite:///state.db"}


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def gateway(request, harness):
    harness.provider.flavour, harness.streams = "openai", request.param
    return harness


@pytest.fixture
def openai_host(gateway, monkeypatch):
    """The loopback server stands in for OpenAI's own host."""
    monkeypatch.setitem(PROVIDERS, "openai", replace(PROVIDERS["openai"], base_url=gateway.provider.url))
    gateway.provider.family = ReasoningGpt()
    return gateway


def take_refusals(provider):
    refusals, provider.refusals = provider.refusals, []
    return refusals


def count_thinking_blocks(provider):
    return [sum("reasoning_details" in message for message in body["messages"]) for body in provider.requests]


def test_openai_host_uses_the_responses_api_and_gets_its_reasoning_back(openai_host):
    options = {"reasoning_effort": "high", "extra_body": {"reasoning": {"summary": "auto"}}}
    answer = text("Done.", usage=usage(70, 5, cached=20))
    result = openai_host.run_script(["Reading.", call("read", path="/a")], answer, model_settings=options)
    assert (result.output, openai_host.executed) == ("Done.", [("read", "/a")])
    assert result.usage.input_tokens == openai_host.provider.billed[0]["prompt_tokens"] + 70
    body = openai_host.provider.requests[1]
    assert (body["store"], body["reasoning"]) == (False, {"effort": "high", "summary": "auto"})
    reasoning, message, tool_call, tool_result = body["input"][2:]
    assert (reasoning["encrypted_content"], message["phase"]) == ("ZW5jcnlwdGVk", "commentary")
    assert (tool_call["arguments"], tool_result["type"]) == ('{"path": "/a"}', "function_call_output")


@pytest.mark.parametrize(
    "reply",
    [
        cut(raw_call("delete", '{"path": "/data')),
        raw_call("delete", '{"path": "/data'),
        finish_error(call("delete", path="/data")),
        text("It is safe to", finish="content_filter"),
        text("It is safe to", finish="reasoning_deadline_exceeded"),
    ],
)
def test_responses_api_is_read_strictly(openai_host, reply):
    assert (openai_host.run_script(reply, "Done.").output, openai_host.executed) == ("Done.", [])


def test_parameters_that_the_responses_api_lacks_select_chat_completions(openai_host):
    openai_host.run_script("Done.", model_settings={"seed": 7, "reasoning_effort": "none"})
    assert openai_host.provider.requests[0].keys() >= {"messages", "seed", "max_completion_tokens"}


def test_chat_model_gets_one_retry_with_reasoning_disabled(gateway):
    gateway.provider.family = ReasoningGpt()
    model = ChatOpenAI(model="gateway", base_url=gateway.provider.url, api_key=KEY, max_retries=0)
    assert gateway.run_script(call("read", path="/a"), "Done.", model=model).output == "Done."
    assert (len(take_refusals(gateway.provider)), model.reasoning_effort) == (1, None)


@pytest.mark.parametrize(
    ("options", "expected_requests"),
    [({"reasoning_effort": "low"}, 1), ({"extra_body": {"reasoning_effort": "low"}}, 1), ({}, 2)],
)
def test_chat_models_refused_reasoning_effort_names_the_setting(gateway, options, expected_requests):
    gateway.provider.family = ReasoningGpt(accepts_none=False)
    model = ChatOpenAI(model="gateway", base_url=gateway.provider.url, api_key=KEY, max_retries=0, **options)
    with pytest.raises(AgentError, match="reasoning_effort in model_settings"):
        gateway.run_script(model=model)
    assert len(take_refusals(gateway.provider)) == expected_requests


def test_gateway_gets_one_retry_with_reasoning_disabled(gateway):
    gateway.provider.family = ReasoningGpt()
    assert gateway.run_script(call("read", path="/a"), "Done.").output == "Done."
    assert len(take_refusals(gateway.provider)) == 1


@pytest.mark.parametrize(("options", "expected_requests"), [({"reasoning_effort": "low"}, 1), ({}, 2)])
def test_refused_reasoning_effort_names_the_setting(gateway, options, expected_requests):
    gateway.provider.family = ReasoningGpt(accepts_none=False)
    with pytest.raises(AgentError, match="reasoning_effort in model_settings"):
        gateway.run_script(model_settings=options)
    assert len(take_refusals(gateway.provider)) == expected_requests


@pytest.mark.parametrize(("family", "expected"), [(Gemini, "signature-1"), (DeepSeek, "Thought after 2 messages.")])
def test_opaque_fields_go_back_only_to_their_model(gateway, family, expected):
    gateway.provider.family = family()
    gateway.run_script([call("read", path="/a"), call("read", path="/b")], "Done.", **MEMORY)
    gateway.run_script("Again.", **MEMORY)
    assert [expected in json.dumps(body) for body in gateway.provider.requests] == [False, True, True]
    with Provider("Once more.") as groq:
        assert gateway.run_script(**MEMORY, **groq.settings).output == "Once more."


@pytest.mark.parametrize("family", [Gemini, DeepSeek, Claude])
@pytest.mark.parametrize("callbacks", [None, [BaseCallbackHandler()]])
def test_opaque_fields_go_back_through_the_graph(harness, family, callbacks):
    harness.provider.flavour, harness.provider.family = "openrouter", family()
    harness.provider.script(call("read", path="/a"), "Done.")
    assert harness.create_agent().graph.invoke({"input": "Go"}, {"callbacks": callbacks})["output"] == "Done."


@pytest.mark.parametrize("family", [Gemini, DeepSeek])
def test_calls_of_another_model_get_placeholder_fields(gateway, family):
    gateway.run_script(call("read", path="/a"), "Done.", model="earlier", **MEMORY)
    gateway.provider.family = family()
    assert gateway.run_script(call("read", path="/b"), "Again.", **MEMORY).output == "Again."
    assert len(take_refusals(gateway.provider)) == 1


def test_deepseek_integration_gets_its_reasoning_back(gateway):
    gateway.provider.family = DeepSeek()
    gateway.run_script(call("read", path="/a"), "Done.", provider="deepseek", model="deepseek-v4-pro")
    assert gateway.provider.requests[1]["messages"][2]["reasoning_content"] == "Thought after 2 messages."


@pytest.fixture
def claude(gateway):
    gateway.provider.flavour, gateway.provider.family = "openrouter", Claude()
    return gateway


def test_thinking_is_dropped_when_a_first_artifact_changes_the_tools(claude):
    reads = call("read", path="/a"), call("read", path="/large", size=50_000), call("read", path="/b")
    claude.run_script(*reads, "Done.")
    assert count_thinking_blocks(claude.provider) == [0, 1, 0, 1]


def test_thinking_is_dropped_when_the_instructions_change(claude):
    agent = claude.create_agent(instructions="Help {{input}}.", **MEMORY)
    for name in ("Ann", "Ann", "Bob"):
        claude.run_script("Done.", agent=agent, input=name)
    assert count_thinking_blocks(claude.provider) == [0, 1, 0]


def test_thinking_is_dropped_when_earlier_messages_change(claude):
    agent = claude.create_agent(memory_window=1, max_iterations=2, **MEMORY)
    claude.run_script("", call("read", path="/a"), "Done.", agent=agent)
    claude.run_script("Done.", agent=agent)
    result = claude.run_script(*[call("read", path=f"/{index}") for index in range(3)], "So far.", agent=agent)
    assert (result.output, result.halted) == ("So far.", "max_iterations")


def test_refused_thinking_is_dropped_and_the_request_retried(claude):
    refusal = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    assert claude.run_script(call("read", path="/a"), refusal, "Done.").output == "Done."
    assert count_thinking_blocks(claude.provider) == [0, 1, 0]


def test_signed_reasoning_of_other_models_survives_a_change_of_tools(claude):
    claude.provider.family = Gemini()
    details = [{"type": "reasoning.encrypted", "index": 0, "format": "google-gemini-v1", "data": "c2ln"}]
    claude.run_script(raw_call("read", '{"path": "/a", "size": 50000}', reasoning_details=details), "Done.")
    assert count_thinking_blocks(claude.provider) == [0, 1]
