"""LangChain's callbacks see our own calls, and its chat models are read as strictly as our own subclasses."""

import json
import subprocess
import sys

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_groq import ChatGroq
from langchain_openai import ChatOpenAI

from loopwright import AgentError, ConfigError
from support.provider import KEY, call, cut, dropped, error, overflow, raw_call, reset, text, tool_use_failed


class Recorder(BaseCallbackHandler):
    def __init__(self):
        self.started, self.replies, self.errors = [], [], []

    def on_chat_model_start(self, serialized, messages, **details):
        self.started.append({"model": serialized, "messages": messages[0], **details})

    def on_llm_end(self, response, **_):
        self.replies.append(response.generations[0][0].message)

    def on_llm_error(self, error, **_):
        self.errors.append(error)


class FakeToolModel(FakeMessagesListChatModel):
    def bind_tools(self, tools):
        return self


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stock_harness(request, harness):
    """A harness whose model is the stock ChatOpenAI."""
    harness.provider.flavour, harness.streams = "openai", request.param
    harness.model = ChatOpenAI(
        model="stock", base_url=harness.provider.url, api_key=KEY, max_retries=0, stream_usage=True
    )
    return harness


@pytest.mark.parametrize("flavour", ["groq", "openrouter"])
def test_callbacks_see_each_attempt_but_never_the_key(harness, flavour):
    harness.provider.flavour, recorder = flavour, Recorder()
    harness.provider.script(error(500, f"Bad luck, {KEY}"), raw_call("read", "[1]"), call("read", path="/a"), "Done.")
    assert harness.create_agent().graph.invoke({"input": "Go"}, {"callbacks": [recorder]})["output"] == "Done."
    assert (len(recorder.started), len(recorder.errors)) == (4, 1)
    assert recorder.started[0]["metadata"]["ls_model_name"] == "openai/gpt-oss-120b"
    assert recorder.replies[1].tool_calls[0]["args"] == {"path": "/a"}
    assert recorder.replies[2].usage_metadata["input_tokens"] == harness.provider.billed[2]["prompt_tokens"]
    assert KEY not in repr(vars(recorder))


@pytest.mark.parametrize("flavour", ["groq", "openrouter"])
async def test_astream_events_has_the_tokens_and_a_cut_call_still_does_not_run(harness, flavour):
    harness.provider.flavour = flavour
    harness.provider.script(
        dropped(raw_call("delete", '{"path": "/data')), cut(raw_call("delete", '{"pa')), text("All is well.", pause=0.2)
    )
    events = [event async for event in harness.create_agent().graph.astream_events({"input": "Go"})]
    tokens = [event["data"]["chunk"].content for event in events if event["event"] == "on_chat_model_stream"]
    assert [token for token in tokens if token] == ["All", " is", " well."]
    assert not harness.executed


@pytest.mark.parametrize(("flavour", "sdk"), [("groq", "groq"), ("openrouter", "openai")])
def test_run_imports_only_the_provider_in_use(provider, flavour, sdk):
    provider.script("Done.").flavour = flavour
    program = f"""
import sys
from loopwright import Agent
print(Agent(instructions="Answer.", storage=None, **{provider.settings}).run("Go").output)
print(*sorted(sys.modules.keys() & {{"langchain_groq", "langchain_openai", "groq", "openai"}}))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["Done.", *sorted([sdk, f"langchain_{sdk}"])]


def test_any_chat_model_runs_tools_and_reports_usage(stock_harness):
    result = stock_harness.run_script(
        call("read", path="/a"), "Done.", model=stock_harness.model, max_output_tokens=300
    )
    assert (result.output, result.model, result.provider, stock_harness.executed) == (
        "Done.",
        "stock",
        "openai",
        [("read", "/a")],
    )
    assert result.to_dict()["usage"]["inputTokens"] == sum(
        billed_usage["prompt_tokens"] for billed_usage in stock_harness.provider.billed
    )
    assert stock_harness.provider.requests[0]["max_completion_tokens"] == 300


@pytest.mark.parametrize(
    "reply",
    [
        cut(raw_call("delete", '{"path": "/data')),
        raw_call("delete", '{"path": "/data'),
        dropped(raw_call("delete", '{"path": "/data')),
        tool_use_failed(),
        error(503),
        reset(),
        overflow(),
    ],
)
def test_any_chat_model_recovers_from_errors_and_invalid_replies(stock_harness, reply):
    assert stock_harness.run_script(reply, "Done.", model=stock_harness.model).output == "Done."
    assert not stock_harness.executed


async def test_a_chat_model_that_streams_for_a_handler_cannot_complete_a_cut_call(stock_harness):
    stock_harness.provider.script(raw_call("delete", '{"path": "/data'), "Done.")
    async for _ in stock_harness.create_agent(model=stock_harness.model).graph.astream_events({"input": "Go"}):
        pass
    assert "not valid JSON" in stock_harness.last_prompt_text
    assert not stock_harness.executed


def test_chat_model_permanent_error_is_not_retried_and_is_redacted(stock_harness):
    with pytest.raises(AgentError, match="valid key") as failure:
        stock_harness.run_script(error(401, f"Bad key {KEY}"), model=stock_harness.model, api_key=None)
    assert KEY not in str(failure.value)


def test_a_chat_model_can_be_the_fallback(harness):
    fallback = ChatGroq(model="fallback", base_url=harness.provider.url.removesuffix("/v1"), api_key=KEY, max_retries=0)
    result = harness.run_script(
        lambda body: "Done." if body["model"] == "fallback" else error(503), fallback_models=[fallback]
    )
    assert (result.output, result.model) == ("Done.", "fallback")
    assert "Tidy up." in json.dumps(harness.provider.requests[-1])


def test_invalid_model_object_is_a_config_error(harness):
    with pytest.raises(ConfigError, match="model id or a LangChain chat model"):
        harness.run_script(model=object())


def test_a_chat_model_gets_its_thinking_and_signatures_back(harness):
    thinking = {"type": "thinking", "thinking": "I should read it.", "signature": "c2ln"}
    calls = [{"id": "toolu_01", "name": "read", "args": {"path": "/a"}}]
    signed = AIMessage([thinking], tool_calls=calls, additional_kwargs={"signatures": {"toolu_01": "c2ln"}})
    recorder = Recorder()
    model = FakeToolModel(responses=[signed, AIMessage("Done.")], callbacks=[recorder])
    assert harness.run_script(model=model).output == "Done."
    sent = recorder.started[1]["messages"][2]
    assert (sent.content, sent.additional_kwargs) == ([thinking], signed.additional_kwargs)
    assert sent.tool_calls[0]["id"] == "toolu_01"


def test_chat_model_without_tool_support_is_reported(harness):
    with pytest.raises(AgentError, match="cannot call tools"):
        harness.run_script(model=FakeMessagesListChatModel(responses=[]))


def test_model_override_keeps_the_url_and_the_key(harness):
    harness.provider.script("Done.")
    assert harness.create_agent().graph.invoke({"input": "Go"}, context={"model": "another"})["model"] == "another"
    assert harness.provider.requests[0]["model"] == "another"


def test_cached_tokens_are_read_from_the_raw_usage(stock_harness):
    counts = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1010, "num_cached_tokens": 900}
    stock_harness.provider.script(text("Done.", usage=counts))
    model = stock_harness.model.model_copy(update={"disable_streaming": True})
    events = stock_harness.create_agent(model=model).stream("Go")
    assert [event.metadata.cache_read_tokens for event in events if event.type == "model_finished"] == [900]
