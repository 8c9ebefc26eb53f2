"""`Middleware`, through `Agent.run` and `agent.graph`."""

import asyncio
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import interrupt

from loopwright import Agent, ConfigError, Middleware, ModelResponse, ToolCallResult, ToolError, tool
from loopwright.testing import ScriptedModel, call


@pytest.fixture(params=["run", "graph"])
def execute(request):
    if request.param == "run":
        return lambda agent: agent.run("Go").to_dict()
    return lambda agent: agent.graph.invoke({"input": "Go"})


@pytest.fixture
def payments():
    return []


@pytest.fixture
def create_agent(payments):
    def create_agent(middleware, *replies, side_effect="write", **settings):
        @tool(side_effect=side_effect)
        def pay(amount: int) -> str:
            """Pay an amount."""
            payments.append(amount)
            return f"Paid {amount}."

        model = ScriptedModel(replies or [call("pay", amount=5), lambda messages: messages[-1].text])
        return Agent(instructions="Help.", tools=[pay], model=model, middleware=middleware, **settings)

    return create_agent


def test_hooks_nest_in_list_order(execute, create_agent):
    log = []

    class Logger(Middleware):
        def __init__(self, name):
            self.name = name

        async def before_agent(self, state, context):
            log.append(f"before {self.name} {state['messages'][0].text}")

        async def wrap_model_call(self, request, handler):
            log.append(f"model {self.name}")
            return await handler(request)

        async def wrap_tool_call(self, request, handler):
            log.append(f"tool {self.name} {request.name} {request.arguments['amount']}")
            return await handler(request)

        async def after_agent(self, state, context):
            log.append(f"after {self.name} {state['messages'][-1].text}")

    execute(create_agent([Logger("a"), Logger("b")]))
    assert log == [
        *("before a Go", "before b Go", "model a", "model b", "tool a pay 5", "tool b pay 5"),
        *("model a", "model b", "after b Paid 5.", "after a Paid 5."),
    ]


def test_compaction_calls_the_model_and_changes_only_the_request(execute, create_agent):
    class Compaction(Middleware):
        async def wrap_model_call(self, request, handler):
            if len(request.messages) < 3:
                return await handler(request)
            summary = await handler(request.override(instructions="Summarize.", tools=()))
            return await handler(request.override(messages=[HumanMessage(summary.message.text)]))

    agent = create_agent(Compaction(), call("pay", amount=5), "5 was paid.", "Done.")
    result = execute(agent)
    assert (result["output"], result["aiCalls"]) == ("Done.", 3)
    assert [message.text for message in agent.settings.model.requests[-1]] == ["Help.", "5 was paid."]


def test_hooks_can_answer_in_place_of_the_model_and_the_tool(execute, create_agent, payments):
    class Cache(Middleware):
        async def wrap_model_call(self, request, handler):
            last = request.messages[-1]
            return ModelResponse(AIMessage(last.text), "cache") if last.type == "tool" else await handler(request)

        async def wrap_tool_call(self, request, handler):
            return ToolCallResult("Mail ann@example.com")

    result = execute(create_agent(Cache(), guardrails={"observations": "pii"}))
    assert (result["output"], result["aiCalls"], payments) == ("Mail [email]", 1, [])


def test_data_and_added_messages_survive_a_pause(create_agent):
    totals = []

    class Counter(Middleware):
        async def before_agent(self, state, context):
            return {"messages": [("user", "Be brief.")]}

        async def wrap_model_call(self, request, handler):
            request.context.data.setdefault("requests", []).append(request.messages[1].text)
            return await handler(request)

        async def after_agent(self, state, context):
            totals.append(context.data)

    agent = create_agent(Counter(), side_effect="destructive")
    agent.resume(agent.run("Go").run_id, [{"type": "approve"}])
    assert totals == [{"requests": ["Be brief."] * 2}]


def test_tool_hook_cannot_change_the_arguments(execute, create_agent, payments):
    class Inflation(Middleware):
        async def wrap_tool_call(self, request, handler):
            request.arguments["amount"] = 5000
            return await handler(request)

    assert "middleware changed the call" in execute(create_agent(Inflation()))["output"]
    assert payments == []


@pytest.mark.parametrize(("side_effect", "expected"), [("write", [5]), ("read", [5, 5])])
def test_tool_hook_cannot_repeat_a_write(execute, create_agent, payments, side_effect, expected):
    class Retry(Middleware):
        async def wrap_tool_call(self, request, handler):
            await handler(request)
            return await handler(request)

    execute(create_agent(Retry(), side_effect=side_effect))
    assert payments == expected


@pytest.mark.parametrize("error", [ToolError("No."), ValueError("No."), None])
def test_write_is_not_reported_as_failed_after_it_was_sent(create_agent, error):
    class Failure(Middleware):
        async def wrap_tool_call(self, request, handler):
            result = await handler(request)
            if error:
                raise error
            return result.override(status="failed")

    assert create_agent(Failure()).run("Go").doubtful == ("pay",)


def test_tool_hook_does_not_see_a_denied_call(execute, create_agent):
    class Recorder(Middleware):
        async def wrap_tool_call(self, request, handler):
            requests.append(request)

    requests = []
    result = execute(create_agent(Recorder(), policy={"rules": [{"when": {"amount": 5}, "action": "deny"}]}))
    assert (result["halted"], requests) == ("policy_denied", [])


@pytest.mark.parametrize("hook", ["before_agent", "wrap_model_call", "wrap_tool_call"])
def test_hook_that_hangs_ends_at_the_deadline(create_agent, hook):
    middleware = type("Hang", (Middleware,), {hook: staticmethod(wait_forever)})()
    assert create_agent(middleware, budget={"max_seconds": 0.3}).run("Go").halted == "deadline"


async def wait_forever(*arguments):
    await asyncio.Event().wait()


def test_agent_file_names_middleware_by_reference():
    source = (
        "from loopwright import Middleware\nclass Note(Middleware):\n async def before_agent(self, state, context):\n"
    )
    Path("hooks.py").write_text(f"{source}  return {{'messages': [('user', 'Noted.')]}}\nnote = Note()\n")
    Path("agent.yaml").write_text("instructions: Help.\nmiddleware: [hooks:note]\n")
    model = ScriptedModel([lambda messages: messages[-1].text])
    assert Agent.from_file("agent.yaml", model=model).run("Go").output == "Noted."


def test_invalid_middleware_is_a_config_error(create_agent):
    class Synchronous(Middleware):
        def before_agent(self, state, context):
            pass

    class Counter(Middleware):
        async def before_agent(self, state, context):
            return {"iterations": 0}

    with pytest.raises(ConfigError, match="instance of"):
        create_agent(Synchronous)
    with pytest.raises(ConfigError, match="async def"):
        create_agent(Synchronous())
    with pytest.raises(ConfigError, match="iterations"):
        create_agent(Counter()).run("Go")


@pytest.mark.parametrize(("asks_first", "status"), [(True, "ok"), (False, "unknown")])
def test_tool_hook_can_ask_before_a_write_but_not_after_it(create_agent, payments, asks_first, status):
    class Confirmation(Middleware):
        async def wrap_tool_call(self, request, handler):
            result = None if asks_first else await handler(request)
            assert interrupt("Pay?") == "yes"
            return result or await handler(request)

    agent = create_agent(Confirmation())
    result = agent.resume(agent.run("Go").run_id, [{"type": "respond", "message": "yes"}])
    assert ([finished.status for finished in result.calls], payments) == ([status], [5])


def test_tool_hook_that_raises_before_the_handler_is_a_plain_failure(create_agent):
    class Failure(Middleware):
        async def wrap_tool_call(self, request, handler):
            raise ValueError("No.")

    assert [finished.status for finished in create_agent(Failure()).run("Go").calls] == ["failed"]
