"""One agent serves many users, each with their own secrets and dependencies."""

import asyncio
import base64
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Any, TypedDict
from uuid import UUID

import pytest
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from langgraph_sdk import get_sync_client
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import SecretStr

from loopwright import Agent, ConfigError, ToolContext, tool
from loopwright.telemetry import otel_spans
from loopwright.testing import ScriptedModel, call
from loopwright.tools.openapi import auth as openapi_auth
from support import provider as mock_provider
from support.command_line import COMMAND, CommandResult, find_printed_command
from support.http_api import MockAPI, MockResponse
from support.serving import ServerProcess
from support.stored import dump_database

TEMPLATE = "{{secrets.token}}"
BEARER = {"type": "bearer", "token": TEMPLATE}
TOKEN = "t0ken/ann+4f9a1c"
GATED = {"rules": [{"tool": "shop_pay", "action": "require_approval"}]}
APPROVE = [{"type": "approve"}]
PROVIDER_MODULE = (
    "def get_secrets(user, variables):\n    return {'token': f't0ken-of-{user}'}\n\nDATABASE = 'the pool'\n"
)


@pytest.fixture
def api():
    """Its responses echo the request's credentials."""

    def echo_request(request):
        return MockResponse({"target": request.target, "headers": dict(request.headers)})

    MockAPI.request_queue_size, default_size = 256, MockAPI.request_queue_size
    with MockAPI() as api:
        MockAPI.request_queue_size = default_size
        api.answers = {"/me": echo_request, "/pay": echo_request}
        yield api


def build_settings(api, **connection):
    operations = {"me": {"path": "/me"}, "pay": {"method": "POST", "path": "/pay"}}
    shop = {"http": {"base_url": api.url, "operations": operations}, **(connection or {"auth": BEARER})}
    return {"name": "desk", "instructions": "Help.", "connections": {"shop": shop}, "tools": ["shop.me", "shop.pay"]}


def call_named_tool(messages):
    """Call the tool that the input's first word names, and answer with its result."""
    name = messages[-1].text.split()[0]
    if messages[-1].type == "tool":
        return messages[-1].text
    return call(name, input="shop_me") if name == "clerk" else call(name)


def create_agent(settings, **overrides):
    return Agent(**{"instructions": "Help.", "model": ScriptedModel([call_named_tool])} | settings | overrides)


def list_sent_tokens(api):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in api.requests]


def fetch_secrets(user, variables):
    return {"token": f"t0ken-of-{user or variables['account']}"}


BASIC = base64.b64encode(f"ann:{TOKEN}".encode()).decode()


@pytest.mark.parametrize(
    ("connection", "header", "expected"),
    [
        ({"auth": BEARER}, "Authorization", f"Bearer {TOKEN}"),
        ({"auth": {"type": "basic", "username": "ann", "password": TEMPLATE}}, "Authorization", f"Basic {BASIC}"),
        ({"auth": {"type": "api_key", "name": "X-Key", "key": "{{ secrets.token }}"}}, "X-Key", TOKEN),
        ({"auth": {"type": "api_key", "cookie": "id", "key": TEMPLATE}}, "Cookie", f"id={TOKEN}"),
        ({"auth": {"type": "api_key", "query": "key", "key": TEMPLATE}}, None, "/me?key=t0ken%2Fann%2B4f9a1c"),
        ({"headers": {"X-Tenant": "{{secrets.pin}}:" + TEMPLATE}}, "X-Tenant", f"7391:{TOKEN}"),
    ],
)
def test_secret_reaches_the_api_and_nothing_else(api, connection, header, expected):
    agent, events = create_agent(build_settings(api, **connection)), []
    secrets = {"token": SecretStr(f"{TOKEN}\n"), "pin": "7391"}
    result = agent.run(f"shop_me with {TOKEN}", secrets=secrets, on_event=events.append)

    [request] = api.requests
    assert (request.headers[header] if header else request.target) == expected
    assert "[redacted]" in result.output and "7391:" not in result.output
    visible = repr([result, events, agent.settings.model.requests]) + dump_database()
    assert "4f9a1c" not in visible and BASIC not in visible


def test_openapi_description_is_fetched_with_discovery_secrets_and_calls_are_not(api):
    parameter = {"name": "X-Key", "in": "header", "schema": {"type": "string"}}
    description = {
        "openapi": "3.1.0",
        "paths": {"/me": {"get": {"operationId": "me", "parameters": [parameter]}}},
        "components": {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}},
    }
    api.answers["/spec"] = lambda request: MockResponse(description, 200 if request.headers["X-Tenant"] else 401)
    shop = {"openapi": f"{api.url}/spec", "base_url": api.url, "auth": {"type": "api_key", "key": TEMPLATE}}
    shop["headers"] = {"X-Tenant": "{{secrets.tenant}}"}
    with pytest.raises(ConfigError, match=r"HTTP 401.*discovery_secrets"):
        create_agent({"connections": {"shop": shop}, "tools": ["shop.me"]})
    assert "{{" not in str(api.requests[0].headers)

    shop["discovery_secrets"] = {"tenant": "the-service"}
    agent = create_agent({"connections": {"shop": shop}, "tools": ["shop.me"]})
    with pytest.raises(ConfigError, match=r"secrets\.tenant"):
        agent.run("shop_me", secrets={"token": TOKEN})
    agent.run("shop_me", secrets={"token": TOKEN, "tenant": "acme"})
    assert (api.requests[-1].headers["X-Key"], api.requests[-1].headers["X-Tenant"]) == (TOKEN, "acme")
    assert agent.settings.model.offered[0][0]["parameters"]["properties"] == {}


def test_oauth_token_is_cached_for_one_user_in_a_bounded_cache(api, monkeypatch):
    monkeypatch.setattr(openapi_auth, "MAX_CACHED_IDENTITIES", 2)
    numbers = count(1)
    api.answers["/token"] = lambda request: MockResponse(
        {"access_token": f"access-{next(numbers)}", "expires_in": 3600}
    )
    auth = {"type": "oauth2", "token_url": f"{api.url}/token", "client_id": "desk", "client_secret": TEMPLATE}
    agent = create_agent(build_settings(api, auth=auth))
    runs = [("ann", TOKEN), ("ann", TOKEN), ("bob", TOKEN), ("ann", "rotated-secret"), ("ann", TOKEN)]
    outputs = [agent.run("shop_me", user=user, secrets={"token": secret}).output for user, secret in runs]

    sent = [request.headers["Authorization"] for request in api.requests if request.target == "/me"]
    assert sent == [f"Bearer access-{number}" for number in (1, 1, 2, 3, 4)]
    assert "access-" not in "".join(outputs) + dump_database()


def test_redirect_that_holds_a_secret_is_not_followed_to_another_origin(api):
    with MockAPI() as other:
        api.answers["/me"] = MockResponse(status=302, headers={"Location": f"{other.url}/login?token={TOKEN}"})
        result = create_agent(build_settings(api)).run("shop_me", secrets={"token": TOKEN})
        assert "holds a credential" in result.output and not other.requests


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        (None, r'Connection "shop" of agent "desk" needs \{\{secrets.token\}\}.*missing'),
        ({"tokn": TOKEN}, 'Did you mean "tokn"'),
        ({"token": " "}, "missing or empty"),
        ({"token": None}, "missing or empty"),
        ({"token": f"{TOKEN}\r\nX-Admin: 1"}, "one line"),
        ({"token": [TOKEN]}, "must be a string, not a list"),
        (TOKEN, "must map names to values"),
    ],
)
def test_unusable_secret_is_an_error_before_any_model_call(api, secrets, message):
    agent = create_agent(build_settings(api))
    parent = create_agent({"tools": [tool(agent, name="clerk")]})
    for start in (
        lambda: agent.run("shop_me", secrets=secrets, run_id="r"),
        lambda: parent.run("clerk", secrets=secrets),
        lambda: agent.graph.invoke({"input": "shop_me"}, context={"secrets": secrets}),
    ):
        with pytest.raises(ConfigError, match=message) as raised:
            start()
        assert TOKEN not in str(raised.value)
    assert not (agent.settings.model.requests or parent.settings.model.requests or api.requests)
    assert agent.run("shop_me", secrets={"token": TOKEN}, run_id="r").halted is None


def test_resume_needs_the_secrets_again_but_cancel_and_a_stored_result_do_not(api):
    agent = create_agent(build_settings(api), policy=GATED)
    paused = agent.run("shop_pay", secrets={"token": TOKEN})
    with pytest.raises(ConfigError, match="missing"):
        agent.resume(paused.run_id, APPROVE)
    assert agent.resume(paused.run_id).pending == paused.pending
    assert TOKEN not in dump_database()

    finished = agent.resume(paused.run_id, APPROVE, secrets={"token": "renewed-token"})
    assert list_sent_tokens(api) == ["renewed-token"]
    assert agent.run("shop_pay", run_id=paused.run_id).output == finished.output

    paused = agent.run("shop_pay", secrets={"token": TOKEN})
    agent.cancel(paused.run_id)
    assert agent.resume(paused.run_id).halted == "cancelled"


def test_halted_run_continues_only_with_its_secrets(api):
    model = ScriptedModel([call("shop_me"), call("shop_pay"), "Out of rounds.", call("shop_pay"), "Paid."])
    agent = create_agent(build_settings(api), model=model, max_iterations=1)
    halted = agent.run("Pay.", secrets={"token": TOKEN})
    with pytest.raises(ConfigError, match="missing"):
        agent.resume(halted.run_id, extra_iterations=2)
    assert agent.resume(halted.run_id, extra_iterations=2, secrets={"token": "renewed-token"}).output == "Paid."
    assert list_sent_tokens(api) == [TOKEN, "renewed-token"]


def test_thread_can_be_resumed_after_an_attempt_that_had_no_secrets(api):
    agent = create_agent(build_settings(api), policy=GATED, context_overrides=[])
    graph, config = agent.graph.copy({"checkpointer": InMemorySaver()}), {"configurable": {"thread_id": "1"}}
    context, resume = {"secrets": {"token": TOKEN}}, Command(resume={"decisions": APPROVE})
    graph.invoke({"input": "shop_pay"}, config, context=context)
    with pytest.raises(ConfigError, match="missing"):
        graph.invoke(resume, config)
    assert graph.invoke(resume, config, context=context)["halted"] is None
    assert list_sent_tokens(api) == [TOKEN]


@pytest.mark.parametrize("is_async", [False, True])
def test_provider_serves_a_run_and_its_resume_by_another_agent_object(api, is_async):
    calls = []

    def get_secrets(user, variables):
        calls.append((user, variables))
        return fetch_secrets(user, variables)

    async def get_secrets_async(user, variables):
        return get_secrets(user, variables)

    settings = build_settings(api) | {
        "policy": GATED,
        "secrets_provider": get_secrets_async if is_async else get_secrets,
    }
    paused = create_agent(settings).run("shop_pay t0ken-of-ann", user="ann", variables={"plan": "pro"})
    create_agent(settings).resume(paused.run_id, [{"type": "approve", "message": "t0ken-of-ann"}])
    create_agent(settings).run("shop_me", user="ann", secrets={"token": TOKEN})

    assert calls == [("ann", {"plan": "pro"})] * 2
    assert list_sent_tokens(api) == ["t0ken-of-ann", TOKEN]
    assert "t0ken" not in dump_database()


def test_provider_failure_is_reported_without_its_text(api):
    def raise_error(user, variables):
        raise ValueError(TOKEN)

    with pytest.raises(ConfigError, match=r"^secrets_provider raised ValueError for user='ann'\.$"):
        create_agent(build_settings(api), secrets_provider=raise_error).run("shop_me", user="ann")
    with pytest.raises(ConfigError, match="two arguments"):
        create_agent(build_settings(api), secrets_provider=lambda user: {})


def test_subagent_inherits_secrets_unless_its_own_provider_overrides_them(api):
    for provider in None, fetch_secrets:
        clerk = create_agent(build_settings(api), name="clerk", secrets_provider=provider)
        parent = create_agent(build_settings(api), tools=["shop.me", clerk])
        assert "[redacted]" in parent.run("clerk", user="ann", secrets={"token": TOKEN}).output
        parent.run("shop_me", user="ann", secrets={"token": TOKEN})
    assert list_sent_tokens(api) == [TOKEN, TOKEN, "t0ken-of-ann", TOKEN]
    assert "t0ken" not in dump_database()


def test_memory_key_that_holds_a_secret_is_refused_since_all_users_would_share_it(api):
    agent = create_agent(build_settings(api), memory_key="{{key}}")
    with pytest.raises(ConfigError, match="holds a secret"):
        agent.run("shop_me", variables={"key": TOKEN}, secrets={"token": TOKEN})


def test_graph_takes_secrets_from_its_context_or_the_provider_and_checkpoints_none(api):
    saver = InMemorySaver()
    agent = create_agent(build_settings(api), policy=GATED, secrets_provider=fetch_secrets)
    graph = agent.graph.copy({"checkpointer": saver})
    for thread_id, context in ("1", {"secrets": {"token": TOKEN}}), ("2", None):
        config = {"configurable": {"thread_id": thread_id}}
        graph.invoke({"input": "shop_pay", "variables": {"account": "bob"}}, config, context=context)
        resume = Command(resume={"decisions": APPROVE})
        chunks = list(graph.stream(resume, config, context=context, stream_mode=["debug", "values", "custom"]))
        assert "[redacted]" in repr(chunks) and "t0ken" not in repr(chunks)
    assert list_sent_tokens(api) == [TOKEN, "t0ken-of-bob"]
    assert "t0ken" not in repr([saver.storage, saver.writes, saver.blobs]) + dump_database()


@pytest.mark.parametrize("context", [{"secrets": {"token": TOKEN}}, {"deps": {"role": "admin"}}])
def test_context_that_a_server_passes_on_cannot_hold_secrets_or_deps(api, context):
    config = {"configurable": {"assistant_id": "desk", "graph_id": "desk"}}
    with pytest.raises(ConfigError, match="A server stores"):
        create_agent(build_settings(api)).graph.invoke({"input": "shop_me"}, config, context=context)


@pytest.fixture
def spans(monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    exporter, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracing)
    # The API's proxy tracer would keep this provider for the rest of the process.
    monkeypatch.setattr(otel_spans, "_tracer", tracing.get_tracer("loopwright"))
    return exporter


async def test_200_concurrent_runs_of_50_users_cross_no_token_memory_or_stream(api, spans):
    owners = {f"t0ken-{os.urandom(8).hex()}": f"user-{index:02}" for index in range(50)}

    def describe_owner(request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        return MockResponse({"owner": owners[token], "token": token})

    def build_reply(messages):
        return " ".join(message.text for message in messages) if messages[-1].type == "tool" else call("shop_me")

    api.answers["/me"] = describe_owner
    model = ScriptedModel([build_reply])
    agent = create_agent(build_settings(api), model=model, memory_key="{{user}}")

    async def collect_events(token, user):
        return [event async for event in agent.astream(f"I am {user}.", user=user, secrets={"token": token})]

    requests = list(owners.items()) * 4
    streams = await asyncio.gather(*(collect_events(*request) for request in requests))

    for (_, user), events in zip(requests, streams, strict=True):
        assert f'"owner":"{user}","token":"[redacted]"' in events[-1].result.output
        text = json.dumps([event.to_dict() for event in events])
        assert [other for other in owners.values() if other in text] == [user]
        assert len({event.run_id for event in events}) == 1
    for token, user in owners.items():
        remembered = (await agent.arun("Again.", user=user, secrets={"token": token})).output
        assert [other for other in owners.values() if other in remembered] == [user]
        assert remembered.count(f"I am {user}.") >= 4
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    for text in dump_database(), repr(streams), exported, repr(model.requests):
        assert "[redacted]" in text and "t0ken-" not in text


def write_project(api, provider, **settings):
    def build_reply(body):
        last = body["messages"][-1]
        return last["content"] if last["role"] == "tool" else mock_provider.call(last["content"])

    provider.script(build_reply)
    Path("vault.py").write_text(PROVIDER_MODULE)
    Path("desk.yaml").write_text(json.dumps(build_settings(api) | provider.settings | {"policy": GATED} | settings))


def run_command(*arguments, **environment):
    options = {"capture_output": True, "text": True, "timeout": 90, "env": os.environ | environment}
    process = subprocess.run([*COMMAND, *arguments], stdin=subprocess.DEVNULL, **options)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def test_command_line_reads_secrets_from_the_environment_and_repeats_the_option(api, provider):
    Path("pool.py").write_text("from loopwright import ToolContext\ndef get_pool(c: ToolContext):\n    return c.deps\n")
    write_project(api, provider, tools=["shop.pay", "pool:get_pool"])
    refused = run_command("run", "desk.yaml", "shop_pay", "--secret", f"token={TOKEN}")
    assert refused.code == 2 and TOKEN not in refused.err

    paused = run_command("run", "desk.yaml", "shop_pay", "--secret", "token=SHOP", SHOP=TOKEN)
    resumed = run_command(*find_printed_command(paused, "--approve"), SHOP=TOKEN)
    assert (resumed.code, list_sent_tokens(api)) == (0, [TOKEN])
    assert TOKEN not in repr([paused, resumed, provider.requests]) + dump_database()

    options = ["--secret", "token=SHOP", "--deps", "vault:DATABASE"]
    assert run_command("run", "desk.yaml", "get_pool", *options, SHOP=TOKEN).out == "the pool\n"


def test_server_uses_the_provider_with_the_authenticated_user(api, provider, project):
    write_project(api, provider, secrets_provider="vault:get_secrets")
    Path("served.py").write_text(
        "from langgraph_sdk import Auth\nfrom loopwright import Agent\n"
        "desk, auth = Agent.from_file('desk.yaml').graph, Auth()\n"
        "@auth.authenticate\nasync def authenticate_user(headers):\n    return headers.get(b'x-user', b'-').decode()\n"
    )
    config = {"dependencies": ["."], "graphs": {"desk": "./served.py:desk"}, "auth": {"path": "./served.py:auth"}}
    Path("langgraph.json").write_text(json.dumps(config))
    with ServerProcess([*COMMAND, "serve"], project) as server:
        for user in "ann", "bob":
            with get_sync_client(url=server.url, headers={"X-User": user}) as client:
                thread_id = client.threads.create()["thread_id"]
                client.runs.wait(thread_id, "desk", input={"input": "shop_pay"})
                state = client.runs.wait(thread_id, "desk", command={"resume": {"decisions": APPROVE}})
                assert "[redacted]" in state["output"]
                assert "t0ken" not in repr(client.threads.get_history(thread_id)) + server.output
        with get_sync_client(url=server.url, headers={"X-User": "cy"}) as client:  # It drops undeclared context keys.
            client.runs.wait(None, "desk", input={"input": "shop_me"}, context={"secrets": {"token": "chosen"}})
    assert list_sent_tokens(api) == ["t0ken-of-ann", "t0ken-of-bob", "t0ken-of-cy"]
    assert "t0ken" not in dump_database()


def test_deps_reach_tools_and_subagents_and_are_given_again_on_resume():
    received = []

    def shop_me(context: ToolContext):
        received.append(context.deps)

    @langchain_tool
    def shop_pay(runtime: ToolRuntime[Any]) -> None:
        """Pay."""
        received.append(runtime.context)

    clerk = create_agent({"name": "clerk", "tools": [shop_me]})
    agent = create_agent({"tools": [shop_me, shop_pay, clerk], "policy": GATED})
    with closing(sqlite3.connect(":memory:")) as database:
        agent.run("shop_me", deps=database)
        list(agent.stream("clerk", deps=database))
        agent.resume(agent.run("shop_pay").run_id, APPROVE, deps=database)
        agent.graph.invoke({"input": "clerk"}, context={"deps": database})
        agent.run("shop_me")
    assert received == [database] * 4 + [None]
    assert "sqlite3.Connection" not in dump_database()


@dataclass
class Services:
    pool: object


@pytest.mark.parametrize("context", [Services(object()), {"pool": object(), "secrets": 1}])
def test_deps_are_the_context_of_a_parent_graph(context):
    received = []

    def shop_me(tool_context: ToolContext):
        received.append(tool_context.deps)

    class State(TypedDict):
        input: Any

    parent = StateGraph(State, context_schema=Services if isinstance(context, Services) else None)
    parent.add_node("desk", create_agent({"tools": [shop_me]}).graph).add_edge(START, "desk")
    parent.compile().invoke({"input": "shop_me"}, context=context)
    assert received == [context]


def build_connection(**settings):
    return {"connections": {"shop": {"openapi": "shop.yaml", **settings}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (build_connection(auth={"type": "bearer", "token": "{{variables.token}}"}), "auth.token has .* takes only"),
        (build_connection(headers={"X-User": "{{user}}"}), "takes only"),
        (build_connection(headers={"X-Key": "{{secrets.a.b}}"}), "takes only"),
        (build_connection(headers={"X-Key": "{{secrets.token}"}), "takes only"),
        (build_connection(auth={"type": "api_key", "key": "k", "name": TEMPLATE}), "allowed only"),
        (build_connection(baseUrl="https://{{tenant}}.example.com"), "baseUrl takes no template"),
        (build_connection(discovery_secrets={"token": "t"}), "neither `auth` nor `headers`"),
        ({"connections": {"git": {"mcp": {"command": "git", "env": {"KEY": TEMPLATE}}}}}, "allowed only"),
        ({"instructions": f"Use {TEMPLATE}."}, "allowed only"),
        ({"tools": [{"use": "a.b", "restrictions": {"key": {"force": TEMPLATE}}}]}, "allowed only"),
        ({"tools": [{"use": "a.b", "description": "For {{user}}."}]}, "tools.0.description takes no template"),
        ({"api_key": TEMPLATE}, "allowed only"),
        ({"model": "{{model}}"}, "takes no template"),
        ({"storage": "sqlite:///{{tenant}}.db"}, "takes no template"),
        ({"policy": {"rules": [{"tool": "{{name}}", "action": "deny"}]}}, "takes no template"),
    ],
)
def test_misplaced_template_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        create_agent(settings)


def test_check_reports_a_misplaced_template_with_its_line():
    Path("desk.yaml").write_text("instructions: Help.\ndescription: For {{user}}.\n")
    result = run_command("check", "desk.yaml")
    assert result.code == 2 and "desk.yaml:2: description takes no template" in result.err


def test_escaped_reference_is_literal_text_in_a_setting_that_takes_no_template():
    with pytest.raises(ConfigError, match="progress_message takes no template"):
        tool(progress_message="Fetching {{id}}")
    agent = create_agent({"tools": [tool(lambda: "Sent.", name="send", description=r"Fills in \{{name}}.")]})
    agent.run("send")
    assert agent.settings.model.offered[0][0]["description"] == "Fills in {{name}}."


class Handle:
    def __str__(self):
        return "Handle(host=db)"


@pytest.mark.parametrize(
    "value",
    [object(), Handle(), print, sys, iter([1]), SecretStr("s"), b"\xff", float("nan"), Services(object()), {len}],
)
def test_variable_with_no_json_form_is_refused(value):
    agent = create_agent({})
    for start in agent.run, lambda input, **state: agent.graph.invoke({"input": input, **state}):
        with pytest.raises(ConfigError, match=r"The variable app\.0.* has no JSON form.*deps"):
            start("Go", variables={"app": [value]})
    assert not agent.settings.model.requests


def test_variable_with_a_conventional_json_form_is_converted():
    values = [
        date(2027, 1, 8),
        Decimal("1.50"),
        UUID(int=0),
        Path("a"),
        Enum("Plan", {"PRO": "pro"}).PRO,
        Services({1}),
    ]
    agent = create_agent({"instructions": "{{values}}", "model": ScriptedModel(["Done."])})
    agent.run("Go", variables={"values": values})
    expected = f'["2027-01-08","1.50","{UUID(int=0)}","a","pro",{{"pool":[1]}}]'
    assert agent.settings.model.requests[0][0].text.startswith(expected)
