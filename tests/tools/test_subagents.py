import asyncio
import shutil
import threading
from itertools import pairwise
from pathlib import Path

import pytest
from pydantic import BaseModel

from loopwright import Agent, ConfigError, ToolContext, tool
from loopwright.testing import call
from support import provider as wire
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message, get_offered_tools

REPOSITORY = Path(__file__).parents[2]


@tool(side_effect="read")
def dig(context: ToolContext, depth: int = 0) -> list:
    return ["inner detail", context.user, context.variables]


def test_parent_receives_only_the_output_and_each_call_has_a_new_history():
    child = create_scripted_agent(call("dig"), "First.", "Second.", name="digger", description="Digs.", tools=[dig])
    parent = create_scripted_agent(call("digger", input="one"), call("digger", input="two"), "Both.", tools=[child])
    result = parent.run("Go", user="ops", variables={"a": 1})

    assert get_offered_tools(parent)["digger"]["description"] == "Digs."
    assert "inner detail" not in dump_model_requests(parent)
    assert [message.text for message in child.settings.model.requests[-1]] == ["Help.", "two"]
    assert [tool_result.name for tool_result in result.tool_results()] == ["digger", "digger"]
    assert [tool_result.result for tool_result in result.tool_results("dig", recursive=True)] == [
        ["inner detail", "ops", {"a": 1}]
    ]


def test_structured_output_is_data_and_tool_settings_apply():
    class Finding(BaseModel):
        score: int

    child = create_scripted_agent(call("final_output", score=3), name="scorer", output_schema=Finding)
    settings = {"name": "rate", "return_directly": True, "restrictions": {"input": {"force": "Rate {{who}}"}}}
    assert create_scripted_agent(call("rate"), tools=[tool(child, **settings)]).run(variables={"who": "me"}).output == {
        "score": 3
    }
    assert get_last_message(child) == "Rate me"


def test_halt_or_failure_is_reported_to_the_parent():
    halting = create_scripted_agent(
        call("dig"), call("dig", depth=1), "Half of it.", name="halting", tools=[dig], max_iterations=1
    )
    failing = create_scripted_agent("", "", "", name="failing")
    parent = create_scripted_agent(
        [call("halting", input="x"), call("failing", input="x")], "Neither.", tools=[halting, failing]
    )
    first, second = parent.run().tool_results()
    assert "max_iterations" in first.error and "Half of it." in first.error
    assert "invalid_output" in second.error


def test_subagents_run_in_parallel_and_events_carry_the_parent_run_id():
    barrier = threading.Barrier(2, timeout=5)
    meet = tool(lambda: barrier.wait(), name="meet")
    children = [create_scripted_agent(call("meet"), name, name=name, tools=[meet]) for name in "ab"]
    events = list(create_scripted_agent([call("a", input="x"), call("b", input="x")], "Met.", tools=children).stream())

    top = events[-1]
    assert [item.status for item in top.result.tool_results("meet", recursive=True)] == ["ok", "ok"]
    assert {(item.agent, item.parent_run_id) for item in events} == {
        ("agent", None),
        ("a", top.run_id),
        ("b", top.run_id),
    }
    assert "".join(item.text for item in events if item.type == "text_delta") == "Met."


def test_subagent_inherits_the_remaining_time():
    async def wait() -> None:
        await asyncio.sleep(30)

    child = create_scripted_agent(call("wait"), name="child", tools=[tool(wait, side_effect="read")])
    result = create_scripted_agent(call("child", input="x"), tools=[child], budget={"max_seconds": 1}).run()
    assert result.halted == "deadline"


def test_side_effect_is_the_strongest_of_its_tools():
    reader = create_scripted_agent("Read.", name="reader", tools=[dig])
    writer = create_scripted_agent(name="writer", tools=[dig, tool(lambda: 1, name="post", side_effect="write")])
    parent = create_scripted_agent(
        [call("reader", input="x"), call("writer", input="x")], "Ok.", tools=[reader, writer]
    )
    assert [tool_result.status for tool_result in parent.run().tool_results()] == ["ok", "not_run"]


def write_chain(*names):
    for name, child_entry in pairwise(names):
        Path(f"{name}.yaml").write_text(f"instructions: Go.\ntools:\n  - agent: {child_entry}.yaml\n")


def test_cycle_between_files_is_a_config_error():
    write_chain("a", "b", "c", "a")
    with pytest.raises(ConfigError, match=r"a\.yaml:3: .*a\.yaml -> b\.yaml -> c\.yaml -> a\.yaml"):
        Agent.from_file("a.yaml")


def test_nesting_limit_is_five():
    write_chain(*"abcdefg")
    Path("g.yaml").write_text("instructions: Go.")
    assert Agent.from_file("b.yaml").settings.name == "b"
    with pytest.raises(ConfigError, match="at most 5 deep"):
        Agent.from_file("a.yaml")


def test_example_orchestrator_rejects_a_nonexistent_deploy(provider, project):
    shutil.copytree(REPOSITORY / "tools", project / "tools")
    for name in "incident_review", "metrics_analyst", "deploy_analyst":
        shutil.copy(REPOSITORY / "config" / f"{name}.yaml", project)
    report = {"service": "checkout", "errors_began": "14:30", "deploy_id": "d-117", "action": "roll_back"}
    provider.script(
        *(wire.call("metrics_analyst", input="checkout"), wire.call("get_error_rates", service="checkout"), "14:30"),
        *(wire.call("deploy_analyst", input="checkout"), wire.call("list_deploys", service="checkout"), "d-117"),
        wire.call("final_output", **report | {"deploy_id": "d-999"}),
        wire.call("final_output", **report),
    )
    assert Agent.from_file("incident_review.yaml", **provider.settings).run("Checkout is failing.").output == report


def test_file_without_a_model_inherits_it_at_any_depth(provider):
    write_chain("a", "b", "c")
    Path("c.yaml").write_text("instructions: Go.\ntemperature: 0\nmodel:\n")
    provider.script(wire.call("b", input="x"), wire.call("c", input="x"), "From c.", "From b.", "From a.")
    assert Agent.from_file("a.yaml", model="big", temperature=1, **provider.settings).run().output == "From a."
    assert {request["model"] for request in provider.requests} == {"big"}
    assert [request["temperature"] for request in provider.requests] == [1, 1, 0, 1, 1]


def test_file_with_its_own_base_url_never_inherits_the_api_key(provider):
    with wire.Provider("From b.", flavour="openai") as other:
        other.api_key = None
        write_chain("a", "b")
        Path("b.yaml").write_text(f"instructions: Go.\nprovider: openai\nmodel: small\nbase_url: {other.url}\n")
        provider.script(wire.call("b", input="x"), "From a.")
        Agent.from_file("a.yaml", model="big", **provider.settings).run()
    assert [request["model"] for request in other.requests] == ["small"]
    assert wire.KEY not in str([dict(headers) for headers in other.headers])
