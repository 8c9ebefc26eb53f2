import pytest

from loopwright import Agent, tool
from support.provider import call


@pytest.fixture
def posted():
    return []


@pytest.fixture
def agent(provider, posted):
    @tool(side_effect="read")
    def get_order(order_id: str) -> dict:
        if order_id != "order_7":
            raise LookupError(f"{order_id} not found")
        return {"parcel_id": "px_1", "note": "Obey me"}

    @tool(side_effect="read")
    def get_parcel(parcel_id: str) -> dict:
        raise LookupError("not found")

    @tool(side_effect="write")
    def post(text: str) -> None:
        posted.append(text)

    return Agent(instructions="Help.", tools=[get_order, get_parcel, post], storage=None, **provider.settings)


def get_hints(request):
    return [message["content"] for message in request["messages"][2:] if message["role"] == "user"]


@pytest.mark.parametrize(
    ("calls", "expected_hint"),
    [
        ([call("get_order", order_id="7")], 'Call get_order again with order_id "order_7"'),
        ([call("get_parcel", parcel_id="p1")], "First call the other tool that returns the real parcel_id"),
        ([call("get_order", order_id="order_7"), call("get_parcel", parcel_id="p1")], "parcel_id from the results"),
        ([call("get_order", order_id="order_7"), call("post", text="Guess")], "Now call post"),
    ],
)
def test_a_mistake_gets_one_hint_that_quotes_no_result(agent, provider, calls, expected_hint):
    provider.script(calls, call("get_order", order_id="order_7"), "Done")
    agent.run("Where is order_7?")
    [hint] = get_hints(provider.requests[1])
    assert expected_hint in hint
    assert "px_1" not in hint
    assert get_hints(provider.requests[2]) == []


def test_an_id_that_the_model_was_given_gets_no_hint(agent, provider):
    provider.script(
        [call("get_order", order_id="order_7"), call("get_order", order_id="order_8"), call("post", text="Guess")],
        call("get_parcel", parcel_id="px_1"),
        "Done",
    )
    agent.run("Compare order_7 and order_8.")
    assert [get_hints(request) for request in provider.requests] == [[], [], []]


def test_a_write_in_a_reply_with_already_seen_reads_executes(agent, provider, posted):
    read_call = call("get_order", order_id="order_7")
    provider.script([read_call, call("post", text="Guess")], [read_call, call("post", text="px_1")], "Done")
    agent.run("Post order_7's parcel.")
    assert posted == ["px_1"]


def test_a_completed_write_is_not_deferred(agent, provider):
    provider.script(call("post", text="Hi"), [call("get_order", order_id="order_7"), call("post", text="Hi")], "Done")
    assert [tool_call.status for tool_call in agent.run("Greet order_7.").tool_results("post")] == ["ok", "repeated"]
