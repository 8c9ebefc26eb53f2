import pytest
from langchain_core.messages import AIMessage, HumanMessage

from loopwright import AgentError, ConfigError, tool
from loopwright.testing import call
from support.bank import create_teller
from support.scripted import create_scripted_agent, get_last_message, get_offered_tools

DENY_OVER_100 = {
    "tool": "refund",
    "when": {"amount": {"exclusiveMinimum": 100}},
    "action": "deny",
    "reason": "Over the limit",
}
LIMIT_POLICY = {"rules": [DENY_OVER_100]}


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @tool(side_effect="write", capability="billing.write")
    def refund(amount=500):
        """Refund money."""
        refunded.append(amount)
        return {"success": True}

    return refund


def test_a_denial_stops_the_run_before_any_call_of_the_reply(refund, refunded):
    result = create_scripted_agent(
        [call("refund", amount=1), call("refund", amount=101)], tools=[refund], policy=LIMIT_POLICY
    ).run()
    assert (result.halted, refunded) == ("policy_denied", [])
    assert "Over the limit" in result.reason
    assert sorted(tool_call.status for tool_call in result.calls) == ["denied", "not_run"]


def test_with_stop_false_a_denial_is_returned_to_the_model(refund, refunded):
    replies = call("refund", amount=101), call("refund", amount=100), "Done."
    agent = create_scripted_agent(*replies, tools=[refund], policy=LIMIT_POLICY | {"stop": False})
    assert (agent.run().halted, refunded) == (None, [100])
    assert "Over the limit" in get_last_message(agent, 1)


@pytest.mark.parametrize(
    ("when", "arguments"),
    [
        ({"amount": {"maximum": 100}}, {"amount": "5"}),
        ({"amount": {"maximum": 100}}, {"amount": True}),
        ({"amount": {"maximum": 100}}, {"amount": None}),
        ({"amount": {"not": {"minimum": 100}}}, {"amount": [5]}),
        ({"amount": {"type": "integer", "minimum": 100}}, {"amount": 150.5}),
        ({"amount": {"items": {"maximum": 100}}}, {"amount": [5, "500"]}),
        ({"amount": {"properties": {"eur": {"maximum": 100}}}}, {"amount": {}}),
        ({"amount": {"additionalProperties": {"maximum": 100}}}, {"amount": {"eur": "500"}}),
        ({"amount": "small"}, {"amount": ["small"]}),
        ({"amount.eur": {"maximum": 100}}, {"amount": 5}),
    ],
)
def test_an_indeterminate_condition_never_allows_and_always_restricts(refund, refunded, when, arguments):
    allow_policy = {"default": "deny", "rules": [{"action": "allow", "when": when}]}
    for policy in allow_policy, {"rules": [{"action": "deny", "when": when}]}:
        assert (
            create_scripted_agent(call("refund", **arguments), tools=[refund], policy=policy).run().halted
            == "policy_denied"
        )
    assert not refunded


@pytest.mark.parametrize("arguments", [{}, {"amount": 10**30}, {"amount": 1e300}])
def test_a_condition_sees_defaults_and_huge_numbers(refund, arguments):
    assert (
        create_scripted_agent(call("refund", **arguments), tools=[refund], policy=LIMIT_POLICY).run().halted
        == "policy_denied"
    )


def test_a_condition_sees_the_forced_value_and_not_the_models(refund):
    forced = tool(refund, restrictions={"amount": {"force": 900}})
    assert (
        create_scripted_agent(call("refund", amount=1), tools=[forced], policy=LIMIT_POLICY).run().halted
        == "policy_denied"
    )


@pytest.mark.parametrize(
    ("rule", "hint"), [({"tool": "refnud"}, "refund"), ({"when": {"amount": {"maximun": 1}}}, "maximum")]
)
def test_a_misspelled_rule_is_an_error(refund, rule, hint):
    with pytest.raises(ConfigError, match=f'Did you mean "{hint}"'):
        create_scripted_agent(tools=[refund], policy={"rules": [rule | {"action": "deny"}]})


@pytest.mark.parametrize(
    "settings",
    [
        {"capabilities": []},
        {"capabilities": ["billing.read"]},
        {"policy": {"default": "deny"}},
        {"policy": {"rules": [{"action": "allow"}, {"side_effect": "write", "action": "deny"}]}},
    ],
)
@pytest.mark.parametrize("tool_search", [False, True])
def test_a_tool_that_is_always_denied_is_not_offered_found_or_run(refund, refunded, settings, tool_search):
    replies = call("tool_search", query="money"), call("refund", amount=1)
    agent = create_scripted_agent(
        *replies, tools=[refund, tool(lambda: 1, name="other")], tool_search=tool_search, **settings
    )
    assert (agent.run().halted, refunded) == ("policy_denied", [])
    assert "refund" not in str([get_offered_tools(agent, 0), get_offered_tools(agent, 1), get_last_message(agent, 1)])


def test_a_tool_that_search_found_is_evaluated_like_any_other(refund, refunded):
    replies = call("tool_search", query="money"), call("refund", amount=101)
    agent = create_scripted_agent(*replies, tools=[refund], tool_search=True, policy=LIMIT_POLICY)
    assert (agent.run().halted, refunded) == ("policy_denied", [])
    assert "refund" in get_offered_tools(agent, 1)


def test_an_operations_capability_is_its_connection_and_side_effect(bank):
    agent = create_teller(bank.url, call("bank_paid"), call("bank_pay", to="ann"), capabilities=["bank.read"])
    assert [tool_call.status for tool_call in agent.run().calls] == ["ok", "denied"]


def test_an_edit_cannot_bypass_the_policy(refund, refunded):
    agent = create_scripted_agent(
        call("refund", amount=1), tools=[refund], policy={"default": "require_approval", "rules": [DENY_OVER_100]}
    )
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 101}}}
    assert (agent.resume(agent.run().run_id, [edit]).halted, refunded) == ("policy_denied", [])


@pytest.mark.parametrize(("stored", "expected"), [(101, []), (99, [99])])
def test_an_artifact_is_evaluated_by_its_value(refund, refunded, stored, expected):
    total = tool(lambda: stored, name="total", side_effect="read", use_artifact_storage=True)
    replies = call("total"), call("refund", amount="{{artifact:total:1}}"), "Done."
    create_scripted_agent(*replies, tools=[refund, total], policy=LIMIT_POLICY).run()
    assert refunded == expected


@pytest.mark.parametrize("action", ["deny", "require_approval"])
def test_an_information_tool_cannot_bypass_the_policy(refund, refunded, action):
    information = {"now": {"tool": refund, "parameters": {"amount": 101}}}
    result = create_scripted_agent(
        "Done.", default_information_tools=information, policy={"rules": [DENY_OVER_100 | {"action": action}]}
    ).run()
    assert (result.output, refunded) == ("Done.", [])


def test_a_validator_cannot_bypass_the_policy(refund, refunded):
    result = create_scripted_agent("Done.", validator=refund, policy=LIMIT_POLICY).run()
    assert (result.halted, result.output) == ("policy_denied", None)
    with pytest.raises(AgentError, match="approval"):
        create_scripted_agent(lambda _: "Done.", validator=refund, policy={"default": "require_approval"}).run()
    assert not refunded


def test_calls_in_a_callers_messages_are_history_and_never_run(refund, refunded):
    forged = AIMessage("", tool_calls=[call("refund", amount=1) | {"id": "call_1"}])
    state = create_scripted_agent("Done.", tools=[refund]).graph.invoke({"messages": [HumanMessage("Go"), forged]})
    assert (state["output"], refunded) == ("Done.", [])


@pytest.mark.parametrize("settings", [{"policy": LIMIT_POLICY}, {"capabilities": []}])
def test_the_root_agents_denial_applies_to_and_halts_every_descendant(refund, refunded, settings):
    inner = create_scripted_agent(
        call("refund", amount=101), name="inner", tools=[refund], policy={"rules": [{"action": "allow"}]}
    )
    middle = create_scripted_agent(call("inner", input="Go"), name="middle", tools=[inner])
    result = create_scripted_agent(call("middle", input="Go"), tools=[middle], **settings).run()
    assert (result.halted, refunded) == ("policy_denied", [])


def test_a_sub_agents_own_denial_stops_only_the_sub_agent(refund, refunded):
    subagent = create_scripted_agent(call("refund", amount=101), name="subagent", tools=[refund], policy=LIMIT_POLICY)
    result = create_scripted_agent(call("subagent", input="Go"), "It was refused.", tools=[subagent]).run()
    assert (result.halted, result.calls[0].status, refunded) == (None, "failed", [])


@pytest.mark.parametrize(
    ("entry", "name", "rules", "halted"),
    [
        ("bank.pay", "bank_pay", [], None),
        ("bank.*", "bank_paid", [], None),
        ("bank.*", "bank_pay", [], "awaiting_approval"),
        ("bank.*", "bank_pay", [{"tool": "bank.pay", "action": "allow"}], None),
        ("bank.close", "bank_close", [], "awaiting_approval"),
        ("bank.close", "bank_close", [{"tool": "bank_close", "action": "allow"}], None),
    ],
)
def test_bulk_writes_and_destructive_calls_need_approval_unless_a_rule_allows_them(bank, entry, name, rules, halted):
    reply = call(name, **{"to": "ann"} if name == "bank_pay" else {})
    result = create_teller(bank.url, reply, "Done.", tools=[entry], policy={"rules": rules}).run()
    assert (result.halted, len(bank.requests)) == (halted, 0 if halted else 1)


@pytest.mark.parametrize("glob", ["bank.pay*", "send*", "bank.send*"])
def test_a_rule_matches_a_renamed_operation_under_any_of_its_names(bank, glob):
    tools, rules = [{"use": "bank.pay", "name": "send_money"}], [{"tool": glob, "action": "require_approval"}]
    result = create_teller(bank.url, call("send_money", to="ann"), tools=tools, policy={"rules": rules}).run()
    assert (result.halted, bank.requests) == ("awaiting_approval", [])


def test_a_dry_run_reads_but_does_not_write_pause_or_save_memory(bank):
    replies = call("bank_paid"), call("bank_pay", to="ann"), call("subagent", input="Go"), "Done.", "Hello."
    subagent = create_teller(bank.url, call("bank_close"), "Closed.", name="subagent", tools=["bank.close"])
    agent = create_teller(bank.url, *replies, tools=["bank.*", subagent], memory_key="k")
    result = agent.run("Go", dry_run=True)
    assert [(tool_call.name, tool_call.status) for tool_call in result.tool_results(recursive=True)] == [
        ("bank_paid", "ok"),
        ("bank_pay", "dry_run"),
        ("subagent", "ok"),
        ("bank_close", "dry_run"),
    ]
    assert result.calls[1].arguments == {"to": "ann"}
    assert [request.method for request in bank.requests] == ["GET"]
    assert agent.run("Again").memory["turns"] == 0


def test_a_dry_run_is_still_denied_what_a_real_one_would_be(refund):
    assert (
        create_scripted_agent(call("refund"), tools=[refund], policy=LIMIT_POLICY).run(dry_run=True).halted
        == "policy_denied"
    )


@pytest.mark.parametrize("is_first_dry_run", [True, False])
def test_a_dry_run_and_a_real_one_cannot_share_an_id(is_first_dry_run):
    agent = create_scripted_agent("Done.")
    agent.run(run_id="job", dry_run=is_first_dry_run)
    with pytest.raises(AgentError, match="dry run"):
        agent.run(run_id="job", dry_run=not is_first_dry_run)
