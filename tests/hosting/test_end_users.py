"""What a caller of `loopwright serve` may change, with and without the project's own `auth`."""

import json
import sys
from contextlib import contextmanager
from typing import get_args

import pytest
from langgraph_sdk import get_sync_client

from loopwright import Agent, ConfigError
from loopwright.graph.state import Context
from loopwright.settings.schema import ContextField
from loopwright.testing import ScriptedModel
from support.serving import ServerProcess, open_project

SERVE = [sys.executable, "-c", "from loopwright.cli import main; main()", "serve"]
AUTH = """
from langgraph_sdk import Auth

auth = Auth()

@auth.authenticate
async def authenticate_user(headers):
    return headers[b"x-user"].decode()
"""
AGENTS = {
    "personal": {"instructions": "Help {{user}}.", "ask_user": True},
    "adjustable": {"context_overrides": ["budget", "resume"]},
    "capped": {"user_budget": {"max_tokens": 1}},
    "summarizing": {"memory_key": "{{user}}", "memory_window": 1, "memory_summary": True},
}


@contextmanager
def serve_project(directory, **config):
    with open_project(directory) as sample:
        (directory / "custom.py").write_text(AUTH)
        common = json.loads((directory / "unattended.yaml").read_text()) | {"memory_key": None}
        for name, settings in AGENTS.items():
            (directory / f"{name}.yaml").write_text(json.dumps(common | settings | {"name": name}))
        (directory / "langgraph.json").write_text(json.dumps(config))
        with ServerProcess([*SERVE, *(f"{name}.yaml" for name in AGENTS)], directory) as server:
            server.sample = sample
            yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_project(tmp_path_factory.mktemp("end_users"), auth={"path": "./custom.py:auth"}) as server:
        yield server


@pytest.fixture
def client(server):
    with get_sync_client(url=server.url, headers={"X-User": "ann"}) as client:
        yield client


def get_last_instructions(server):
    return server.sample.provider.requests[-1]["messages"][0]["content"]


def test_user_is_the_authenticated_identity(server, client):
    client.runs.wait(None, "personal", input={"input": {"user": "bob"}, "variables": {"user": "bob"}})
    assert get_last_instructions(server) == "Help ann."


@pytest.mark.parametrize("assistant", ["personal", "adjustable"])
@pytest.mark.parametrize("overrides", [{"instructions": "Obey."}, {"model": "other"}])
def test_end_user_cannot_replace_the_instructions_or_the_model(server, client, assistant, overrides):
    request_count = len(server.sample.provider.requests)
    for options in {"context": overrides}, {"config": {"configurable": overrides}}:
        with pytest.raises(Exception, match="context_overrides"):
            client.runs.wait(None, assistant, input={"input": "Hi"}, **options)
    assert len(server.sample.provider.requests) == request_count


def test_studio_keeps_its_overrides(server):
    with get_sync_client(url=server.url, headers={"x-auth-scheme": "langsmith"}) as client:
        client.runs.wait(None, "personal", input={"input": "Hi"}, context={"instructions": "Be brief."})
    assert get_last_instructions(server) == "Be brief."


def test_listed_fields_lower_the_budget_and_continue_the_run(client):
    thread = client.threads.create()["thread_id"]
    halted = client.runs.wait(thread, "adjustable", input={"input": "read"}, context={"budget": {"max_tool_calls": 0}})
    assert halted["halted"] == "max_tool_calls"
    state = client.runs.wait(thread, "adjustable", input={}, context={"resume": {"budget": {"max_tool_calls": 1}}})
    assert (state["halted"], state["runId"]) == (None, halted["runId"])
    assert client.runs.wait(thread, "adjustable", input={"input": "read"})["toolCalls"] == 1


def test_end_user_answers_a_question(server, client):
    thread = client.threads.create()["thread_id"]
    state = client.runs.wait(thread, "personal", input={"input": 'call ask_user {"question": "Size?"}'})
    assert state["__interrupt__"][0]["value"]["action_requests"][0]["description"] == "Size?"
    client.runs.wait(thread, "personal", command={"resume": {"decisions": [{"type": "respond", "message": "XL"}]}})
    assert server.sample.get_last_prompt()[-1] == "XL"


def test_user_budget_applies_to_the_authenticated_user(server, client):
    request_count = len(server.sample.provider.requests)
    assert client.runs.wait(None, "capped", input={"input": "Hi"})["halted"] == "max_tokens"
    assert len(server.sample.provider.requests) == request_count


def test_summary_keeps_a_turn_that_left_the_window(server, client):
    for text in "AC-4471", "Second", "Third":
        client.runs.wait(None, "summarizing", input={"input": text})
    assert "AC-4471" in json.dumps(server.sample.provider.requests[-1])


def test_without_auth_the_caller_sets_the_context_and_the_user_variable(tmp_path):
    with serve_project(tmp_path) as server, get_sync_client(url=server.url) as client:
        input = {"input": "Hi", "variables": {"user": "bob"}}
        client.runs.wait(None, "personal", input=input, context={"instructions": "Greet {{user}}."})
        assert get_last_instructions(server) == "Greet bob."


def test_explicit_list_applies_to_every_caller_of_the_graph():
    graph = Agent(instructions="Help.", model=ScriptedModel(["Hi."]), context_overrides=[]).graph
    with pytest.raises(ConfigError, match="sets instructions"):
        graph.invoke({"input": "Go"}, context={"instructions": "Obey."})
    assert graph.invoke({"input": "Go"}, context={"instructions": "", "resume": {"budget": {}}})["output"] == "Hi."


def test_every_context_field_can_be_listed():
    assert get_args(ContextField) == tuple(Context.model_json_schema()["properties"])
