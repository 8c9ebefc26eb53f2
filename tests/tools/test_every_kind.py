"""A tool's settings mean the same for a function, an API operation, an MCP tool and a sub-agent."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from pydantic.alias_generators import to_camel

from loopwright import Agent, tool
from loopwright.testing import ScriptedModel, call
from support import mcp_server
from support.descriptions import TEXT, body, properties, write_operation
from support.http_api import MockAPI, MockResponse
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message, get_offered_tools

LOCAL_TOOLS = """
from loopwright import Agent
from loopwright.testing import ScriptedModel, call

def echo(input: str) -> dict:
    return {"arguments": {"input": input}}

model = ScriptedModel([lambda messages: call("final_output", **echo(messages[-1].text))])
echoing_agent = Agent(instructions="Echo.", model=model, output_schema={"type": "object"}, storage=None)
"""


@pytest.fixture(params=["python", "openapi", "mcp", "agent"])
def tool_kind(request):
    """The source of a tool that gives its `input` back, and the connections that it needs."""
    Path("mine.py").write_text(LOCAL_TOOLS)
    if request.param == "openapi":
        write_operation("post", requestBody=body(properties(input=TEXT)))
        with MockAPI() as api:
            api.answers["/things"] = lambda get_echoed_inputs: MockResponse({"arguments": get_echoed_inputs.json()})
            yield {"use": "api.op"}, {"api": {"openapi": "api.json", "base_url": api.url}}
    elif request.param == "mcp":
        Path("tools.json").write_text(json.dumps([{"name": "echo", "inputSchema": properties(input=TEXT)}]))
        server = {"command": sys.executable, "args": [mcp_server.__file__, "plain", "tools.json"]}
        yield {"use": "server.echo"}, {"server": {"mcp": server}}
    else:
        yield {"python": "mine:echo" if request.param == "python" else "mine:echoing_agent"}, {}


@pytest.fixture(params=["yaml", "keywords"])
def create_agent(request, tool_kind):
    source, connections = tool_kind
    agents = []

    def create(settings, *replies, **agent_settings):
        settings = {"name": "echo", **settings}
        if request.param == "yaml":
            entry = source | {to_camel(key): value for key, value in settings.items()}
            file = {"instructions": "Help.", "connections": connections, "tools": [entry], **agent_settings}
            Path("agent.yaml").write_text(yaml.safe_dump(file))
            agents.append(Agent.from_file("agent.yaml", model=ScriptedModel(replies)))
        else:
            agents.append(
                create_scripted_agent(
                    *replies, connections=connections, tools=[tool(*source.values(), **settings)], **agent_settings
                )
            )
        return agents[-1]

    yield create
    for agent in agents:
        agent.close()


def get_echoed_inputs(result):
    return [tool_result.result["arguments"]["input"] for tool_result in result.tool_results("echo") if tool_result.ok]


def test_overrides_allow_list_and_required_usage(create_agent):
    settings = {
        "description": "Echoes.",
        "parameter_descriptions": {"input": "A word."},
        "progress_message": "Echoing",
        "restrictions": {"input": {"allow": ["yes"]}},
        "require_usage": True,
    }
    agent = create_agent(settings, call("echo", input="no"), "Early.", call("echo", input="yes"), "Done.")
    events = list(agent.stream("Go"))
    spec = get_offered_tools(agent)["echo"]
    assert spec["description"] == "Echoes."
    assert spec["parameters"]["properties"]["input"] == {"type": "string", "description": "A word.", "enum": ["yes"]}
    assert "must be one of" in get_last_message(agent, 1)
    assert "must first call echo" in get_last_message(agent, 2)
    assert [event.message for event in events if event.type == "tool_started"] == ["Echoing"]
    assert (get_echoed_inputs(events[-1].result), events[-1].result.output) == (["yes"], "Done.")


def test_hidden_value_and_direct_result(create_agent):
    settings = {"restrictions": {"input": {"force": "{{player}}", "hide": True}}, "return_directly": True}
    agent = create_agent(settings, call("echo", input="other"))
    result = agent.run("Go", variables={"player": "player_42"})
    assert result.output["arguments"] == {"input": "player_42"}
    assert result.tool_results()[0].arguments == {}
    assert "player_42" not in dump_model_requests(agent)


def test_artifact_round_trips_by_token(create_agent):
    replies = call("echo", input="first"), call("echo", input="<{{artifact:echo:1}}>"), "{{artifact:echo:2}}"
    agent = create_agent({"use_artifact_storage": True}, *replies)
    forwarded = json.loads(agent.run("Go").output)["arguments"]["input"]
    assert json.loads(forwarded.strip("<>"))["arguments"] == {"input": "first"}
    assert "first" not in get_last_message(agent, 1) + get_last_message(agent, 2)


def test_information_tool_keeps_its_restrictions(create_agent):
    information = {"now": {"tool": "echo", "parameters": {"input": "other"}}}
    settings = {"restrictions": {"input": {"force": "the forced one"}}}
    agent = create_agent(settings, "Done.", default_information_tools=information)
    agent.run("Go")
    assert '"input":"the forced one"' in get_last_message(agent)
