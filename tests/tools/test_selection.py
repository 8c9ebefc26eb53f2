import pytest

from loopwright import Agent, ConfigError
from loopwright.testing import call
from support import provider as wire
from support.descriptions import write_description
from support.http_api import MockAPI, MockResponse
from support.scripted import create_scripted_agent, get_offered_tools


@pytest.fixture
def api():
    write_description(
        {
            "/pets": {
                "get": {"operationId": "listPets", "tags": ["Pets"]},
                "post": {"operationId": "addPet", "tags": ["Pets"]},
            },
            "/pets/all": {"delete": {"operationId": "removePets", "tags": ["Pets"]}},
            "/orders": {"get": {"operationId": "listOrders", "tags": ["Store"]}},
            "/admin/users": {"get": {"operationId": "listUsers", "tags": ["admin"]}},
        }
    )
    with MockAPI() as server:
        server.connections = {"api": {"openapi": "api.json", "base_url": server.url}}
        yield server


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ("api.*", "listPets addPet listOrders"),
        ("api.list*", "listPets listOrders"),
        ({"use": "api.*", "tags": ["pets"]}, "listPets addPet"),
        ({"use": "api.*", "exclude": ["add*", "api.listOrders"]}, "listPets"),
        ({"use": "api.*", "tags": "pe*"}, "listPets addPet"),
        ("api.removePets", "removePets"),
        ("api.listUsers", "listUsers"),
    ],
)
def test_operations_are_selected_by_name_glob_and_tag(api, entry, names):
    agent = create_scripted_agent("Ok.", tools=[entry], connections=api.connections)
    agent.run()
    assert list(get_offered_tools(agent)) == [f"api_{name}" for name in names.split()]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("api.listpets", 'no operation "listpets". Did you mean "listPets"'),
        ("apy.listPets", 'no connection "apy". Did you mean "api"'),
        ({"use": "api.*", "tags": ["pet"]}, 'no tag "pet"'),
        ({"use": "api.*", "exclude": ["adPet"]}, 'Did you mean "addPet"'),
        ("api.remove*", "selects nothing"),
    ],
)
def test_empty_selection_is_a_config_error(api, entry, message):
    with pytest.raises(ConfigError, match=message):
        create_scripted_agent(tools=[entry], connections=api.connections)


@pytest.mark.parametrize(("entry", "halted"), [("api.addPet", None), ("api.*", "awaiting_approval")])
def test_write_needs_approval_only_when_selected_by_glob(api, entry, halted):
    assert (
        create_scripted_agent(call("api_addPet"), "Ok.", tools=[entry], connections=api.connections).run().halted
        == halted
    )
    assert len(api.requests) == (halted is None)


def test_tools_beyond_the_provider_limit_are_found_by_search(api, provider):
    paths = {f"/things/{n}": {"get": {"operationId": f"getThing{n}", "summary": f"Get thing {n}"}} for n in range(300)}
    write_description(paths | {"/issues": {"get": {"operationId": "issues/list", "summary": "List repository issues"}}})
    provider.script(wire.call("tool_search", query="listing an issue"), wire.call("api_issues_list"), "None open.")
    Agent(instructions="Go.", tools=["api.*"], connections=api.connections, **provider.settings).run()
    names = [[spec["function"]["name"] for spec in request["tools"]] for request in provider.requests]
    assert names[:2] == [["tool_search"], ["tool_search", "api_issues_list"]]
    assert [request.target for request in api.requests] == ["/issues"]


def test_tool_list_over_the_token_limit_is_replaced_by_search(api, provider):
    write_description(
        {f"/{n}": {"get": {"operationId": f"get{n}", "summary": "Get a thing. " * 40}} for n in range(100)}
    )
    provider.tokens_per_minute = 8000
    provider.script(wire.call("tool_search", query="api_get7"), wire.call("api_get7"), "Got it.")
    result = Agent(instructions="Go.", tools=["api.*"], connections=api.connections, **provider.settings).run()
    assert (result.output, [request.target for request in api.requests]) == ("Got it.", ["/7"])


def test_exclude_without_a_glob_is_rejected(api):
    with pytest.raises(ConfigError, match="go with a glob"):
        create_scripted_agent(tools=[{"use": "api.addPet", "exclude": "addPet"}], connections=api.connections)


def test_search_finds_a_plural_by_a_singular_that_ends_in_s(api):
    write_description({f"/{name}": {"get": {"operationId": f"list{name}"}} for name in ("Addresses", "Pets")})
    replies = call("tool_search", query="address"), "Ok."
    agent = create_scripted_agent(*replies, tools=["api.*"], connections=api.connections, tool_search=True)
    assert "api_listAddresses" in agent.run().calls[0].result


@pytest.mark.parametrize(
    "name", ["X-PAT", "X-Auth-Token", "X-OAuth", "sessionid", "apikey", "X-Basicauth", "X-Authorisation", "tokenid"]
)
def test_credential_header_is_redacted_from_results(api, name):
    api.answers["/pets"] = MockResponse(b"c0ffee-c0ffee, by Robertson", headers={"Content-Type": "text/plain"})
    connection = api.connections["api"] | {"headers": {name: "c0ffee-c0ffee", "X-Author": "Robertson"}}
    result = create_scripted_agent(
        call("api_listPets"), "Ok.", tools=["api.listPets"], connections={"api": connection}
    ).run()
    assert "[redacted], by Robertson" in str(result.calls[0].result)
