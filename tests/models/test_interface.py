"""What the graph relies on in `Model`, with and without LangChain's callback machinery."""

import asyncio
import json

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from loopwright.core.model import CallOptions, ChatRequest
from loopwright.core.result import Usage
from loopwright.core.tool import ToolSpec
from loopwright.models.model import Model
from loopwright.settings.provider import ProviderSettings
from loopwright.utils.messages import PROVIDER_FIELDS, get_raw_tool_calls
from loopwright.utils.secrets import SecretRedactor
from support.provider import KEY, cut, dropped, error_in_200, finish_error, raw_call, text, usage
from support.replies import Fault

TOOLS = [ToolSpec("pay", "Pay.", {"type": "object", "properties": {}})]
ARGUMENTS = '{ "account":123456789012345678901234567890,  "amount": 1.10 }'


class Caller:
    def __init__(self, provider, *, streams=False, callbacks=None):
        self.provider, self.streams, self.callbacks = provider, streams, callbacks
        self.deltas = []
        self.configure_model()

    def configure_model(self, **settings):
        self.model = Model(ProviderSettings(**self.provider.settings | settings), prices={}, secrets=SecretRedactor())

    def emit_text(self, delta):
        self.deltas.append(delta)

    def emit_reasoning(self, delta):
        pass

    def withdraw_text(self):
        self.deltas.clear()

    async def send_messages(self, *messages):
        request = ChatRequest(instructions="Pay.", messages=[HumanMessage("Go"), *messages], tools=TOOLS)
        options = CallOptions(asyncio.get_running_loop().time() + 60, self if self.streams else None, self.callbacks)
        return await self.model.generate_response(request, options)


@pytest.fixture(params=["direct", "direct-stream", "traced", "traced-stream"])
def caller(request, provider):
    provider.flavour = "openrouter"
    callbacks = [BaseCallbackHandler()] if "traced" in request.param else None
    return Caller(provider, streams="stream" in request.param, callbacks=callbacks)


def reload_message(message):
    serializer = JsonPlusSerializer()
    stored = serializer.dumps_typed({"channel_values": {"messages": [message]}})
    return serializer.loads_typed(stored)["channel_values"]["messages"][0]


@pytest.mark.parametrize("flavour", ["groq", "openrouter"])
async def test_stored_arguments_are_sent_back_as_written_until_they_are_edited(caller, flavour):
    caller.provider.script(raw_call("pay", ARGUMENTS), "Done.", "Done.").flavour = flavour
    caller.configure_model()
    message = reload_message((await caller.send_messages()).message)
    result = ToolMessage("paid", tool_call_id=message.tool_calls[0]["id"])
    await caller.send_messages(message, result)
    message.tool_calls[0]["args"] = {"amount": 5}
    result.content = "paid 5"
    await caller.send_messages(message, result)
    sent = [request["messages"][2:] for request in caller.provider.requests[1:]]
    assert [(reply["tool_calls"][0]["function"]["arguments"], result["content"]) for reply, result in sent] == [
        (ARGUMENTS, "paid"),
        ('{"amount":5}', "paid 5"),
    ]


async def test_response_has_usage_cost_model_name_and_reasoning(caller):
    details = [{"type": "reasoning.text", "index": 0, "text": "Let me think.", "signature": "c2ln"}]
    caller.provider.script(text("All done.", usage=usage(30, 4, cost=0.25), reasoning_details=details), "Done.")
    response = await caller.send_messages()
    assert (response.message.content, response.usage) == ("All done.", Usage(30, 4, 0.25))
    assert response.message.usage_metadata == {"input_tokens": 30, "output_tokens": 4, "total_tokens": 34}
    assert response.message.response_metadata["model_name"] == "openai/gpt-oss-120b"
    await caller.send_messages(reload_message(response.message), HumanMessage("Again"))
    assert caller.provider.requests[1]["messages"][2]["reasoning_details"] == details


async def test_errors_are_retried_and_invalid_calls_are_reported(caller):
    partial = raw_call("pay", '{"amount": 10')
    caller.provider.script(dropped(partial), error_in_200(after="Paid"), finish_error("Paid"), partial, cut(partial))
    response = await caller.send_messages()
    ((call_id, _, arguments),) = get_raw_tool_calls(response.message)
    assert (arguments, caller.deltas) == ("{}", [])
    assert "not valid JSON" in response.invalid_calls[call_id]
    response = await caller.send_messages()
    assert (response.truncated, response.message.tool_calls) == (True, [])


@pytest.mark.parametrize(("depth", "is_valid"), [(190, True), (253, False), (1000, False)])
async def test_deeply_nested_arguments_leave_a_storable_message(caller, depth, is_valid):
    caller.provider.script(raw_call("pay", '{"a":' + "[" * depth + "]" * depth + "}"))
    response = await caller.send_messages()
    assert reload_message(response.message) == response.message
    assert bool(response.invalid_calls) != is_valid


@pytest.mark.parametrize("fields", [7, ["x"], {"role": "system"}, {"reasoning_details": 7, "thinking": [1]}])
async def test_malformed_provider_fields_are_not_sent(caller, fields):
    caller.provider.script("Done.")
    metadata = {PROVIDER_FIELDS: {"source": "openrouter:openai/gpt-oss-120b", "fields": fields}}
    await caller.send_messages(AIMessage("Hello.", response_metadata=metadata), HumanMessage("Again"))
    assert caller.provider.requests[0]["messages"][2] == {"role": "assistant", "content": "Hello."}


@pytest.mark.parametrize("temperature", [None, 0])
@pytest.mark.parametrize(("flavour", "model"), [("groq", "any"), ("openai", "o1"), ("openai", "gpt-5")])
async def test_request_has_the_configured_parameters_and_no_stock_defaults(provider, flavour, model, temperature):
    provider.script("Done.").flavour = flavour
    caller = Caller(provider)
    caller.configure_model(model=model, temperature=temperature)
    await caller.send_messages()
    parameters = {key: value for key, value in provider.requests[0].items() if key not in ("messages", "tools")}
    expected = {"model": model, "max_completion_tokens" if flavour == "groq" else "max_tokens": 4096}
    assert parameters == expected | ({} if temperature is None else {"temperature": 0})


async def test_deltas_of_one_network_read_are_joined_after_the_first(provider):
    choices = [*({"delta": {"content": word}} for word in ("It ", "is ", "done.")), {"finish_reason": "stop"}]
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    provider.script(Fault(lambda exchange: exchange.send(200, body, content_type="text/event-stream")))
    caller = Caller(provider, streams=True)
    await caller.send_messages()
    assert caller.deltas == ["It ", "is done."]


async def test_inherited_streaming_handler_does_not_complete_a_truncated_call(provider):
    provider.script(raw_call("pay", '{"amount": 10')).flavour = "openai"
    caller = Caller(provider)
    caller.configure_model(model=ChatOpenAI(model="stock", base_url=provider.url, api_key=KEY, max_retries=0))

    async def call_model(_):
        return await caller.send_messages()

    events = [event async for event in RunnableLambda(call_model).astream_events(None)]
    assert len(events[-1]["data"]["output"].invalid_calls) == 1
