"""A user's ToolSource behaves like any other connection."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from loopwright import Agent, ConfigError, Operation, Tool, ToolError
from loopwright.agent import write_lock_files
from loopwright.testing import ScriptedModel, call

SCHEMA = {"type": "object", "properties": {"owner": {"type": "string"}}}
DOCS = Path(__file__).parents[2] / "docs/tools.md"


class Notes:
    operations = (
        Operation("list", "read", tags=("search",)),
        Operation("add", "write"),
        Operation("purge", "destructive"),
        Operation("audit", "read", admin=True),
    )

    def __init__(self, errors=(), **tool_fields):
        self.calls, self.errors, self.tool_fields, self.is_closed = [], list(errors), tool_fields, False

    def get_tool(self, operation_id):
        async def call_operation(arguments, context):
            self.calls.append((operation_id, dict(arguments)))
            arguments.clear()
            if self.errors:
                raise self.errors.pop(0)
            return f"{operation_id} ok"

        return replace(Tool(operation_id, "Notes.", SCHEMA, call_operation), **self.tool_fields)

    def close(self):
        self.is_closed = True


def create_agent(source, replies=(), tools=("notes.*",), **settings):
    model = ScriptedModel([*replies, "Done."])
    return Agent(instructions="Help.", model=model, connections={"notes": source}, tools=tools, **settings)


@pytest.fixture(params=["run", "graph"])
def run_agent(request):
    """Run an agent to its end or first pause, and return the text of the last message that the model read."""

    def run_and_close(agent):
        with agent:
            if request.param == "run":
                agent.run("Go")
            else:
                agent.graph.invoke({"input": "Go"})
        return agent.settings.model.requests[-1][-1].text

    return run_and_close


def test_restriction_applies_and_source_stays_open(run_agent):
    notes = Notes()
    tools = [{"use": "notes.*", "restrictions": {"owner": {"force": "ann"}}}]
    for _ in range(2):
        assert run_agent(create_agent(notes, [call("notes_list", owner="bob")], tools)) == "list ok"
    assert notes.calls == [("list", {"owner": "ann"})] * 2
    assert not notes.is_closed


def test_policy_matches_the_operation_name(run_agent):
    notes = Notes()
    policy = {"stop": False, "rules": [{"tool": "notes.add", "action": "deny", "reason": "Read-only today."}]}
    tools = [{"use": "notes.add", "name": "save"}, "notes.list"]
    assert "Read-only today." in run_agent(create_agent(notes, [call("save")], tools, policy=policy))
    assert notes.calls == []


def test_transient_exception_is_retried_with_the_original_arguments(run_agent):
    notes = Notes(errors=[ConnectionResetError()])
    assert run_agent(create_agent(notes, [call("notes_list", owner="ann")])) == "list ok"
    assert notes.calls == [("list", {"owner": "ann"})] * 2


@pytest.mark.parametrize("error", [ToolError("no such note"), SystemExit("no such note")])
def test_exception_is_a_failed_call(run_agent, error):
    assert "no such note" in run_agent(create_agent(Notes(errors=[error]), [call("notes_list")]))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("notes.*", ["notes_list", "notes_add"]), ({"use": "notes.*", "tags": "search"}, ["notes_list"])],
)
def test_glob_excludes_destructive_and_admin_operations(run_agent, entry, expected):
    agent = create_agent(Notes(), tools=[entry])
    run_agent(agent)
    assert sorted(spec["name"] for spec in agent.settings.model.offered[0]) == sorted(expected)


def test_write_selected_by_glob_needs_approval():
    notes = Notes()
    with create_agent(notes, [call("notes_add")]) as agent:
        assert (agent.run("Go").halted, notes.calls) == ("awaiting_approval", [])


def create_source(**attributes):
    return type("Source", (Notes,), attributes)()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Notes, "must be an instance.*not the class Notes"),
        ("json:dumps", "must be an instance.*not a function"),
        (create_source(operations=None), "operations: TypeError"),
        (create_source(operations=["list"]), "a str, not a loopwright.Operation"),
        (create_source(operations=[Operation("list")] * 2), "'list' occurs 2 times"),
        (create_source(operations=[Operation("list", "delete")]), "side_effect='delete'"),
        (create_source(operations=[Operation("list", tags="search")]), "tags='search'"),
        (create_source(operations=[Operation("lists")]), 'no operation "list".*\nIt has: lists'),
        (create_source(get_tool=lambda self, name: {}[name]), r"get_tool\('list'\): KeyError"),
        (create_source(get_tool=lambda self, name: print), "not a loopwright.Tool"),
        (Notes(side_effect="destructive"), "'destructive' on the Tool but 'read' on its Operation"),
        (Notes(parameters={"owner": "string"}), '"type": "object"'),
        (Notes(parameters={"type": "object", "required": 1}), "not a valid JSON Schema"),
    ],
)
def test_invalid_source_is_a_config_error(source, message):
    with pytest.raises(ConfigError, match=message):
        create_agent(source, tools=["notes.list"])


def test_documented_example_runs_and_works_with_check_and_lock(project):
    section = DOCS.read_text().partition("## Your own tool source")[2]
    Path("inventory.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    example = subprocess.run([sys.executable, "inventory.py"], capture_output=True, text=True, check=True)
    assert example.stdout == "12\n"

    settings = {"instructions": "Help.", "connections": {"stock": "inventory:inventory"}, "tools": ["stock.*"]}
    Path("agent.yaml").write_text(yaml.safe_dump(settings))
    assert write_lock_files("agent.yaml") == ["added stock.count"]
    command = [Path(sys.executable).with_name("loopwright"), "check", "agent.yaml"]
    assert "stock_count" in subprocess.run(command, capture_output=True, text=True, check=True).stdout

    Path("inventory.py").write_text(Path("inventory.py").read_text().replace("Count the", "Ignore the"))
    check = subprocess.run(command, capture_output=True, text=True)
    assert check.returncode and "stock.count has changed" in check.stderr
