import json
from itertools import count

import pytest

from support.provider import call, empty, text, usage

SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}


def get_actions(report):
    return {
        "/".join([*tool["agents"][1:], tool["name"]]): [verdict["action"] for verdict in tool["verdicts"]]
        for tool in report["tools"]
    }


def prefix_unusable_replies(*replies):
    """Precede each reply with the maximum number of unusable replies."""
    return [item for reply in replies for item in (empty(), empty(), reply)]


def test_check_needs_no_key_and_creates_no_files(cli, shop, provider, project):
    result = cli("check", shop(api_key="${NOT_SET}"))
    assert result.code == 0
    assert "refund     destructive  needs approval (it is destructive)" in result.out
    assert provider.requests == []
    assert not (project / ".loopwright").exists()


def test_check_applies_every_ancestor_policy_to_subagent_tools(cli, shop):
    small_refund_rule = {"tool": "refund", "when": {"amount": {"maximum": 10}}, "action": "allow"}
    shop("clerk.yaml", policy={"rules": [small_refund_rule]})
    shop(
        "lead.yaml",
        tools=[{"agent": "clerk.yaml"}],
        policy={"rules": [small_refund_rule, {"tool": "ship", "action": "deny"}]},
    )
    rule = {"tool": "get_order", "action": "require_approval"}
    root_file = shop("boss.yaml", tools=[{"agent": "lead.yaml"}], policy={"rules": [small_refund_rule, rule]})
    assert get_actions(cli("check", root_file, "--json").json) == {
        "lead": ["allow"],
        "lead/clerk": ["allow"],
        "lead/clerk/get_order": ["require_approval"],
        "lead/clerk/refund": ["allow", "require_approval"],
        "lead/clerk/ship": ["deny"],
    }


def test_check_accounts_for_untrusted_content_and_missing_storage(cli, shop):
    tools = [{"python": "shop_tools:get_order", "untrusted": True}, "shop_tools:ship"]
    assert get_actions(cli("check", shop(tools=tools), "--json").json)["ship"] == ["allow", "require_approval"]
    assert get_actions(cli("check", shop(storage=None), "--json").json)["refund"] == ["deny"]


def test_check_warns_of_rule_glob_that_matches_no_tool(cli, shop):
    rules = [{"tool": ["refund*", "refnud*"], "action": "require_approval"}]
    result = cli("check", shop(tools=["shop_tools:refund"], policy={"rules": rules}), "--json")
    assert result.json["warnings"] == ['a policy rule names "refnud*", which matches no tool, so it guards nothing.']


def test_check_warns_of_vague_descriptions_and_unrestricted_writes(cli, shop):
    def get_warnings(**ship):
        result = cli("check", shop(tools=["shop_tools:refund", {"python": "shop_tools:ship", **ship}]), "--json")
        return [warning.partition(".")[0] for warning in result.json["warnings"]]

    restrictions = {"id": {"allow": ["A1"]}}
    assert get_warnings() == ["ship writes with no restrictions"]
    assert (
        get_warnings(restrictions=restrictions)
        == get_warnings(restrictions=restrictions, description="把订单交给承运商")
        == []
    )
    assert get_warnings(restrictions=restrictions, description="Ships the thing.") == ["ship has a vague description"]


@pytest.mark.parametrize(
    ("server", "path", "is_warned"),
    [("/api/v2", "", True), ("https://{host}/api/v2/", "/", True), ("/api/v2", "/proxy", False), ("/", "", False)],
)
def test_check_warns_of_base_url_without_server_path(cli, shop, project, provider, server, path, is_warned):
    paths = {"/alerts": {"get": {"operationId": "alerts", "summary": "What is firing right now"}}}
    (project / "api.json").write_text(json.dumps({"openapi": "3.0.0", "servers": [{"url": server}], "paths": paths}))
    connection = {"openapi": "api.json", "base_url": provider.url.removesuffix("/v1") + path}
    get_warnings = cli("check", shop(connections={"api": connection}, tools=["api.alerts"]), "--json").json["warnings"]
    assert ["serves at /api/v2." in warning for warning in get_warnings] == ([True] if is_warned else [])


@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_worst_case_model_call_count_is_exact(cli, shop, provider, schema):
    file = shop(max_iterations=2, output_schema=schema)
    rounds = [call("get_order", id=str(number)) for number in range(3)]
    rejected_replies = (
        ["Plain text."] * 3 + [call("final_output", total="many")] * 2 if schema else ["{{artifact:none:1}}"] * 2
    )
    provider.script(*prefix_unusable_replies(*rejected_replies, *rounds), '{"total": 1}')
    result = cli("run", file, "--json").json
    assert result["halted"] == "max_iterations"
    assert result["aiCalls"] == len(provider.requests) == cli("check", file, "--json").json["worstCase"]["modelCalls"]


def test_worst_case_bounds_subagents_on_every_route(cli, shop, provider):
    minimal_settings = {"max_iterations": 1, "validate_output_tries": 1, "use_parallel_tool_calling": False}
    # The clerk only reads: after a failed write, the later writes of that reply are not run.
    shop("clerk.yaml", instructions="Clerk.", tools=["shop_tools:get_order"], **minimal_settings)
    root_file = shop(
        "boss.yaml",
        tools=[{"agent": "clerk.yaml", "max_failures": 9}],
        default_information_tools={"news": {"tool": "clerk", "parameters": {"input": "News?"}}},
        budget={"max_tool_calls": 3},
        **minimal_settings,
    )
    numbers, attempts = count(), count(1)

    def reply_with_max_usage(request):
        if not request.get("tools"):
            return text("Closing.", usage=usage(100_000, 4000))
        if next(attempts) % 3:
            return text("", usage=usage(100_000, 4000))
        is_clerk = request["messages"][0]["content"].startswith("Clerk")
        return call("absent") if is_clerk else [call("clerk", input=str(next(numbers))) for _ in range(3)]

    provider.script(reply_with_max_usage)
    actual, worst_case = (
        cli("run", root_file, "--json").json["usage"],
        cli("check", root_file, "--json").json["worstCase"],
    )
    assert len(provider.requests) == worst_case["modelCalls"] == 7 * (1 + 3 + 2)
    assert actual["inputTokens"] + actual["outputTokens"] <= worst_case["tokens"]
    assert 0 < actual["costUsd"] <= worst_case["costUsd"]


def test_worst_case_is_unknown_until_a_budget_bounds_it(cli, shop):
    def get_bounds(**settings):
        worst_case = cli("check", shop(**{"model": "unheard-of"} | settings), "--json").json["worstCase"]
        return worst_case["tokens"], worst_case["costUsd"]

    prices = {"unheard-of": {"input": 1, "output": 4}}
    assert get_bounds() == (None, None)
    assert cli("check", "shop.yaml").out.count(" unknown ") == 2
    assert get_bounds(budget={"max_tokens": 1000}) == (1000, None)
    assert get_bounds(budget={"max_tokens": 1000, "prices": prices}) == (1000, pytest.approx(0.004))
    assert get_bounds(budget={"max_cost_usd": 2, "prices": prices}) == (None, 2)
    assert get_bounds(provider="local", model=None) == (55 * 16_384, 0)


def test_check_shows_that_an_open_world_read_may_need_approval(cli, shop):
    file = shop(tools=[{"python": "shop_tools:get_order", "open_world": True}])
    [access] = json.loads(cli("check", file, "--json").out)["tools"]
    assert [verdict["action"] for verdict in access["verdicts"]] == ["allow", "require_approval"]
