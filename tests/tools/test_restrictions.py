import json
import sys
from pathlib import Path

import jsonschema_rs
import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from loopwright import ConfigError, ToolError, tool
from loopwright.testing import call
from support import mcp_server
from support.descriptions import body, parameter, properties, write_description, write_operation
from support.http_api import MockAPI
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message, get_offered_tools

ONLY_THIS_PLAYER = {"player": {"force": "{{player}}", "hide": True}}
VARIABLES = {"player": "player_42"}
TEXT = {"type": "string"}


def echo(player: str, limit: int = 5) -> list:
    """Look a player up."""
    return [player, limit]


@pytest.fixture
def api():
    with MockAPI() as server:
        yield server


def create_api_agent(api):
    return {"api": {"openapi": "api.json", "base_url": api.url}}


def test_forced_value_overrides_the_argument_and_takes_its_type():
    restrictions = {"player": {"force": "{{id}}"}, "limit": {"force": "{{limit}}"}}
    agent = create_scripted_agent(
        call("echo", player="other", limit=99), "Ok.", tools=[tool(echo, restrictions=restrictions)]
    )
    assert agent.run(variables={"id": 42, "limit": "3"}).tool_results()[0].result == ["42", 3]
    assert get_offered_tools(agent)["echo"]["parameters"]["properties"]["player"]["enum"] == ["42"]


def test_hidden_value_is_absent_from_schema_errors_and_events():
    def fail(player: str, limit: int) -> None:
        raise ToolError(f"No such record: /players/{player}/kyc")

    replies = call("fail", limit="x"), call("fail", limit=1), "It failed."
    agent = create_scripted_agent(*replies, tools=[tool(fail, restrictions=ONLY_THIS_PLAYER)])
    events = list(agent.stream("Go", variables=VARIABLES))
    assert "/players/[hidden]/kyc" in get_last_message(agent)
    assert "player_42" not in repr(events) + repr(agent.timeline(events[0].run_id)) + dump_model_requests(agent)
    assert list(get_offered_tools(agent)["fail"]["parameters"]["properties"]) == ["limit"]


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [
        ({"player": "a"}, True),
        ({"player": "b", "limit": 1}, True),
        ({"player": "c"}, False),
        ({"player": "a", "limit": 2}, False),
    ],
)
def test_only_allowed_values_reach_the_tool(arguments, runs):
    restrictions = {"player": {"allow": ["{{team}}"]}, "limit": {"allow": [1, 5]}}
    agent = create_scripted_agent(call("echo", **arguments), "Ok.", tools=[tool(echo, restrictions=restrictions)])
    assert agent.run(variables={"team": ["a", "b"]}).tool_calls == runs
    assert ("must be one of" in get_last_message(agent)) != runs


@pytest.mark.parametrize("arguments", [{}, {"players": None}, {"players": []}, {"players": ["a", "c"]}])
def test_omitted_argument_does_not_bypass_an_allow_list(arguments):
    def search(players: list[str] | None = None) -> str:
        return "everyone"

    agent = create_scripted_agent(
        call("search", **arguments), "Ok.", tools=[tool(search, restrictions={"players": {"allow": ["a"]}})]
    )
    assert agent.run().tool_calls == 0


def test_dotted_path_applies_to_objects_and_list_items():
    class Line(BaseModel):
        account: str
        amount: int

    def pay(lines: list[Line]) -> list:
        return [line.account for line in lines]

    restricted = tool(pay, restrictions={"lines.account": {"force": "mine", "hide": True}})
    agent = create_scripted_agent(
        call("pay", lines=[{"amount": 1}, {"amount": 2, "account": "x"}]), "Ok.", tools=[restricted]
    )
    assert agent.run().tool_results()[0].result == ["mine", "mine"]
    assert "account" not in repr(get_offered_tools(agent))


def test_artifact_bypasses_neither_force_nor_allow():
    source = tool(lambda: "intruder", name="source", use_artifact_storage=True)
    forced = tool(echo, name="forced", restrictions=ONLY_THIS_PLAYER)
    allowed = tool(echo, name="allowed", restrictions={"player": {"allow": ["a"]}})
    token = "{{artifact:source:1}}"
    replies = call("source"), [call("forced", player=token), call("allowed", player=token)], "Ok."
    _, first, second = (
        create_scripted_agent(*replies, tools=[source, forced, allowed]).run(variables={"player": token}).tool_results()
    )
    assert (first.result, second.status) == ([token, 5], "failed")


@pytest.mark.parametrize("route", ["echo", echo])
def test_restriction_applies_to_information_tools_and_validators(route):
    agent = create_scripted_agent(
        "Ok.",
        tools=[tool(echo, restrictions=ONLY_THIS_PLAYER)],
        default_information_tools={"who": {"tool": route, "parameters": {"player": "other"}}},
    )
    agent.run(variables=VARIABLES)
    assert '["player_42",5]' in get_last_message(agent)

    check = tool(lambda text, player: {"success": player == "player_42"}, name="check", restrictions=ONLY_THIS_PLAYER)
    assert create_scripted_agent("Ok.", validator=check).run(variables=VARIABLES).output == "Ok."


@pytest.mark.parametrize("variables", [{}, {"player": None}, {"player": " "}])
def test_forced_reference_without_a_value_is_rejected_before_any_model_call(variables):
    agent = create_scripted_agent(tools=[tool(echo, restrictions=ONLY_THIS_PLAYER)])
    with pytest.raises(ConfigError, match=r"\{\{player\}\}"):
        agent.run(variables=variables)


def test_unknown_parameter_is_a_config_error():
    with pytest.raises(ConfigError, match=r'no parameter "playr"\. Did you mean "player"'):
        create_scripted_agent(tools=[tool(echo, restrictions={"playr": {"force": 1}})])


def test_glob_restriction_applies_to_an_operation_also_listed_by_name(api):
    by_player = {"parameters": [parameter("player")]}
    write_description(
        {
            f"/{name}": {"get": {"operationId": name, **more}}
            for name, more in [("a", by_player), ("b", by_player), ("c", {})]
        }
    )
    tools = [{"use": "api.*", "restrictions": ONLY_THIS_PLAYER}, {"use": "api.b", "name": "renamed"}]
    replies = call("api_a", player="x"), call("renamed", player="x"), call("api_c"), "Ok."
    create_scripted_agent(*replies, tools=tools, connections=create_api_agent(api)).run(variables=VARIABLES)
    assert [request.target for request in api.requests] == ["/a?player=player_42", "/b?player=player_42", "/c"]


def test_forced_value_that_violates_the_schema_is_rejected_before_any_model_call(api):
    write_operation(parameters=[parameter("kind", schema={"enum": ["file", "folder"]})])

    def agent(value):
        tools = [{"use": "api.op", "restrictions": {"kind": {"force": value, "hide": True}}}]
        return create_scripted_agent("Ok.", tools=tools, connections=create_api_agent(api))

    with pytest.raises(ConfigError, match=r"kind forces what the tool refuses: .*not one of"):
        agent("fil")
    with pytest.raises(ConfigError, match="kind forces what the tool refuses"):
        agent("{{kind}}").run(variables={"kind": "fil"})
    assert agent("{{kind}}").run(variables={"kind": "file"}).output == "Ok."


def test_forced_value_that_is_conditionally_valid_is_accepted(api):
    short_unless_signed = {"if": {"required": ["author"]}, "else": {"properties": {"text": {"maxLength": 2}}}}
    write_operation("post", requestBody=body(properties(author=TEXT, text=TEXT) | short_unless_signed))
    tools = [{"use": "api.op", "restrictions": {"text": {"force": "hello"}}}]
    create_scripted_agent(call("api_op", author="me"), "Ok.", tools=tools, connections=create_api_agent(api)).run()
    assert api.requests[0].json() == {"author": "me", "text": "hello"}


def test_forced_object_is_validated_with_its_nested_restrictions(api):
    write_operation(
        "post", requestBody=body(properties(filter=properties(status=TEXT, owner=TEXT) | {"required": ["owner"]}))
    )
    limits = {"filter": {"force": {"status": "open"}}, "filter.owner": {"force": "{{player}}"}}
    agent = create_scripted_agent(
        call("api_op"), "Ok.", tools=[{"use": "api.op", "restrictions": limits}], connections=create_api_agent(api)
    )
    agent.run(variables=VARIABLES)
    assert api.requests[0].json() == {"filter": {"status": "open", "owner": "player_42"}}


def test_hidden_value_that_violates_an_items_schema_stays_hidden(api):
    rows = {"type": "array", "items": properties(status={"enum": ["open"]})}
    write_operation("post", requestBody=body(properties(rows=rows)))
    tools = [{"use": "api.op", "restrictions": {"rows.status": {"force": "bad", "hide": True}}}]
    result = create_scripted_agent(
        call("api_op", rows=[{}]), "Ok.", tools=tools, connections=create_api_agent(api)
    ).run()
    assert (result.calls[0].error, api.requests) == ("api_op refuses a value that the host sets.", [])


def test_hidden_value_that_one_glob_operation_rejects_stays_hidden(api):
    schemas = {"a": TEXT, "b": {"type": "integer"}}
    write_description(
        {
            f"/{op}": {"get": {"operationId": op, "parameters": [parameter("player", schema=schema)]}}
            for op, schema in schemas.items()
        }
    )
    tools = [{"use": "api.*", "restrictions": ONLY_THIS_PLAYER}]
    agent = create_scripted_agent(call("api_a"), call("api_b"), "Ok.", tools=tools, connections=create_api_agent(api))
    result = agent.run(variables=VARIABLES)
    assert [request.target for request in api.requests] == ["/a?player=player_42"]
    assert result.tool_results()[1].error == "api_b refuses a value that the host sets."


def test_restriction_applies_to_the_same_name_in_the_body(api):
    write_operation(
        "put", "/{player}", parameters=[parameter("player", "path")], requestBody=body(properties(player=TEXT))
    )
    tools = [{"use": "api.op", "restrictions": ONLY_THIS_PLAYER}]
    create_scripted_agent(call("api_op", body_player="x"), "Ok.", tools=tools, connections=create_api_agent(api)).run(
        variables=VARIABLES
    )
    assert (api.requests[0].target, api.requests[0].json()) == ("/player_42", {"player": "player_42"})


def test_names_descriptions_and_progress_messages_can_be_overridden():
    settings = {"description": "Find.", "parameter_descriptions": {"player": "An id."}, "progress_message": "Finding"}
    agent = create_scripted_agent(call("find", player="a"), "Ok.", tools=[tool(echo, name="find", **settings)])
    started = next(event for event in agent.stream() if event.type == "tool_started")
    spec = get_offered_tools(agent)["find"]
    assert (spec["description"], spec["parameters"]["properties"]["player"]["description"]) == ("Find.", "An id.")
    assert started.message == "Finding"


@pytest.mark.parametrize("alias", ["Player_ID", "playerId", "player-id"])
@pytest.mark.parametrize("restriction", [{"force": "me"}, {"allow": ["me"]}])
def test_alias_in_an_open_body_does_not_bypass_a_restriction(api, alias, restriction):
    write_operation("post", requestBody=body(properties(player_id=TEXT) | {"additionalProperties": True}))
    tools = [{"use": "api.op", "restrictions": {"player_id": restriction}}]
    reply = call("api_op", player_id="me", note="kept", **{alias: "other"})
    create_scripted_agent(reply, "Ok.", tools=tools, connections=create_api_agent(api)).run()
    assert api.requests[0].json() == {"player_id": "me", "note": "kept"}


def test_glob_restriction_applies_to_every_alias(api):
    spelled = {"a": "player_id", "b": "playerId"}
    write_description(
        {f"/{op}": {"get": {"operationId": op, "parameters": [parameter(name)]}} for op, name in spelled.items()}
    )
    tools = [{"use": "api.*", "restrictions": {"player_id": {"force": "me"}}}]
    create_scripted_agent(call("api_b", playerId="other"), "Ok.", tools=tools, connections=create_api_agent(api)).run()
    assert api.requests[0].target == "/b?playerId=me"


class Condition(BaseModel):
    owner: str = ""


Conditions = TypeAliasType("Conditions", "Condition | list[Conditions]")


def test_restriction_applies_inside_a_recursive_union():
    def search(where: Conditions) -> list:
        return where

    tools = [tool(search, restrictions={"where.owner": {"force": "me", "hide": True}})]
    result = create_scripted_agent(call("search", where=[{"owner": "x"}, [{}]]), "Ok.", tools=tools).run()
    assert result.tool_results()[0].result == [{"owner": "me"}, [{"owner": "me"}]]


def test_restriction_applies_inside_a_single_body_argument(api):
    rows = {"type": "array", "items": properties(player=TEXT)}
    write_operation("put", "/{player}", parameters=[parameter("player", "path")], requestBody=body(rows))
    tools = [{"use": "api.op", "restrictions": ONLY_THIS_PLAYER}]
    reply = call("api_op", body=[{"player": "x"}])
    create_scripted_agent(reply, "Ok.", tools=tools, connections=create_api_agent(api)).run(variables=VARIABLES)
    assert api.requests[0].json() == [{"player": "player_42"}]


@pytest.mark.parametrize("arguments", [{"filters": []}, {}])
def test_empty_or_absent_list_does_not_bypass_a_forced_item_value(arguments):
    def search(filters: list[dict] | None = None) -> list:
        return filters

    agent = create_scripted_agent(
        call("search", **arguments), "Ok.", tools=[tool(search, restrictions={"filters.owner": {"force": "me"}})]
    )
    assert agent.run().tool_calls == 0


@pytest.mark.parametrize(("forced", "sent"), [(42, ["42"]), ([1, 2], ["1", "2"]), (("{{player}}",), ["player_42"])])
def test_forced_value_is_coerced_to_a_list(forced, sent):
    def search(players: list[str]) -> list:
        return players

    agent = create_scripted_agent(
        call("search"), "Ok.", tools=[tool(search, restrictions={"players": {"force": forced}})]
    )
    assert agent.run(variables=VARIABLES).tool_results()[0].result == sent


def test_forced_null_omits_an_optional_argument():
    tools = [tool(echo, restrictions={"limit": {"force": None}})]
    result = create_scripted_agent(call("echo", player="a", limit=99), "Ok.", tools=tools).run()
    assert result.tool_results()[0].result == ["a", 5]


def test_forced_value_of_the_wrong_type_is_rejected_before_any_model_call():
    agent = create_scripted_agent(tools=[tool(echo, restrictions={"limit": {"force": "{{n}}", "hide": True}})])
    with pytest.raises(ConfigError, match=r"echo's limit.*integer") as refusal:
        agent.run(variables={"n": "private"})
    assert "private" not in str(refusal.value)


@pytest.mark.parametrize("hidden", ['a"b@c.example', ['a"b@c.example', "d"]])
def test_hidden_value_is_redacted_in_every_encoding(hidden):
    def fail(who) -> None:
        raise ToolError('GET /users/a%22b%40c.example said {"unknown": "a\\"b@c.example"}')

    agent = create_scripted_agent(
        call("fail"), "Ok.", tools=[tool(fail, restrictions={"who": {"force": hidden, "hide": True}})]
    )
    agent.run()
    assert get_last_message(agent) == 'Error: GET /users/[hidden] said {"unknown": "[hidden]"}'


def test_offered_schema_accepts_an_allowed_value_of_an_optional_list():
    def search(players: list[str] | None = None) -> str:
        return "found"

    agent = create_scripted_agent("Ok.", tools=[tool(search, restrictions={"players": {"allow": ["a"]}})])
    agent.run()
    offered_schema = jsonschema_rs.validator_for(get_offered_tools(agent)["search"]["parameters"])
    assert [offered_schema.is_valid({"players": [name]}) for name in "ab"] == [True, False]


def test_changing_fields_of_a_shared_model_preserves_its_other_fields():
    class Account(BaseModel):
        owner: str
        iban: str
        note: str

    def move(source: Account, target: Account) -> str:
        return "moved"

    settings = {
        "restrictions": {"source.owner": {"force": "me", "hide": True}},
        "parameter_descriptions": {"source.iban": "Ours."},
    }
    agent = create_scripted_agent("Ok.", tools=[tool(move, **settings)])
    agent.run()
    source = get_offered_tools(agent)["move"]["parameters"]["properties"]["source"]["properties"]
    assert source == {"iban": {"type": "string", "description": "Ours."}, "note": TEXT}


def test_restriction_applies_to_a_pruned_parameter(api):
    crowd = [parameter(f"option_{n}") for n in range(900)]
    write_operation(parameters=[*crowd, parameter("player"), parameter("region")])
    tools = [{"use": "api.op", "restrictions": ONLY_THIS_PLAYER | {"region": {"allow": ["eu"]}}}]
    replies = call("api_op", region="us"), call("api_op", player="x", region="eu"), "Ok."
    agent = create_scripted_agent(*replies, tools=tools, connections=create_api_agent(api))
    agent.run(variables=VARIABLES)
    assert "option_899" not in get_offered_tools(agent)["api_op"]["parameters"]["properties"]
    assert [request.target for request in api.requests] == ["/things?player=player_42&region=eu"]


def test_unknown_glob_parameter_is_an_error_despite_an_open_schema():
    listed = [{"name": "kyc", "inputSchema": properties(player=TEXT)}, {"name": "ping", "inputSchema": properties()}]
    Path("tools.json").write_text(json.dumps(listed))
    server = {"command": sys.executable, "args": [mcp_server.__file__, "plain", "tools.json"]}
    with pytest.raises(ConfigError, match='has a parameter "playr"'):
        create_scripted_agent(
            tools=[{"use": "s.*", "restrictions": {"playr": {"force": "me"}}}], connections={"s": {"mcp": server}}
        )


def test_host_tool_restriction_applies_when_the_function_is_also_listed():
    information = {"now": {"tool": tool(echo, restrictions=ONLY_THIS_PLAYER), "parameters": {"player": "other"}}}
    agent = create_scripted_agent("Ok.", tools=[echo], default_information_tools=information)
    agent.run(variables=VARIABLES)
    assert '["player_42",5]' in get_last_message(agent)
