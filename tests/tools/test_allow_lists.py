"""An allow list is checked against the tool's schema when the agent loads."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import Field

from loopwright import Agent, ConfigError
from loopwright.testing import ScriptedModel

State = Literal["sold", "open"]


def find(state: State, count: int, states: Annotated[list[State], Field(min_length=2)], sort: State | None) -> None:
    """Find listings."""


def create_agent(entry, name, values, *other_entries, **settings):
    tools = [entry | {"restrictions": {name: {"allow": values}}}, *other_entries]
    return Agent(instructions="Help.", tools=tools, model=ScriptedModel(["Done."]), **settings)


@pytest.mark.parametrize(
    ("name", "value"), [("state", "sould"), ("states", "sould"), ("sort", "sould"), ("count", "1, 2")]
)
def test_value_that_the_schema_rejects_is_refused(name, value):
    with pytest.raises(ConfigError, match=f'{name} allows "{value}"'):
        create_agent({"python": find}, name, ["{{variables.other}}", value])


@pytest.mark.parametrize(
    ("name", "values"), [("states", ["sold"]), ("count", ["1", 2]), ("sort", ["open", None]), ("state", ["{{user}}"])]
)
def test_valid_values_and_templates_are_accepted(name, values):
    assert create_agent({"python": find}, name, values).run("Go", user="sold").output == "Done."


def test_glob_needs_one_operation_that_accepts_the_value(project):
    def describe_operation(name, state):
        parameter = {"name": "state", "in": "query", "schema": {"type": "string", "enum": [state]}}
        return {"get": {"operationId": name, "parameters": [parameter], "responses": {}}}

    paths = {f"/{state}": describe_operation(f"list_{state}", state) for state in ("sold", "open")}
    (project / "shop.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    connections = {"shop": {"openapi": str(project / "shop.json"), "base_url": "http://127.0.0.1:9"}}
    agent = create_agent({"use": "shop.*"}, "state", ["sold", "open"], "shop.list_sold", connections=connections)
    assert agent.run("Go").output == "Done."
    with pytest.raises(ConfigError, match='state allows "sould"'):
        create_agent({"use": "shop.*"}, "state", ["sold", "sould"], connections=connections)
