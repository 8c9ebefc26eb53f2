import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from loopwright import Agent, tool
from loopwright.testing import call
from support import provider as wire
from support.scripted import create_scripted_agent, dump_model_requests, get_last_message, get_offered_tools

ROWS = [{"id": n, "note": f"row number {n}"} for n in range(2000)]
TOKEN = "{{artifact:export:1}}"


@tool(side_effect="read")
def export() -> list:
    return ROWS


def count(rows: list) -> int:
    return len(rows)


def test_long_result_is_previewed_and_passed_on_in_full(provider):
    provider.script(wire.call("export"), wire.call("count", rows=TOKEN), "Counted.")
    result = Agent(instructions="Count.", tools=[export, count], **provider.settings).run()
    observation = provider.requests[1]["messages"][-1]["content"]
    assert TOKEN in observation and '"row number 0"' in observation and len(observation) <= 16_000
    assert result.tool_results("count")[0].result == 2000
    assert result.tool_results("export")[0].result == ROWS
    # A provider that checks calls itself must let the token through where a list is expected.
    assert '"string"' in str(provider.requests[1]["tools"][1]).replace("'", '"')


def test_artifact_storage_shows_only_token_size_and_shape():
    agent = create_scripted_agent(call("export"), f"Here: {TOKEN}", tools=[tool(export, use_artifact_storage=True)])
    assert agent.run().output.startswith('Here: [{"id":0,"note":"row number 0"}')
    assert "2000 x {id: number, note: string}" in get_last_message(agent)
    assert "row number" not in dump_model_requests(agent)
    assert ("read_artifact" in get_offered_tools(agent, 0), "read_artifact" in get_offered_tools(agent, 1)) == (
        False,
        True,
    )


def test_tokens_are_numbered_in_call_order():
    @tool(use_artifact_storage=True)
    async def slow(n: int) -> str:
        await asyncio.sleep(0.03 / n)
        return f"value {n}"

    replies = [call("slow", n=1), call("slow", n=2)], "{{artifact:slow:1}}, {{artifact:slow:2}}"
    assert create_scripted_agent(*replies, tools=[slow]).run().output == "value 1, value 2"


def test_token_expands_to_text_or_data_by_output_schema():
    schema = {"type": "object", "properties": {"rows": {"type": "array"}, "text": {"type": "string"}}}
    agent = create_scripted_agent(
        call("export"), call("final_output", rows=TOKEN, text=TOKEN), tools=[export], output_schema=schema
    )
    output = agent.run().output
    assert output["rows"] == ROWS and output["text"].startswith('[{"id":0')


def test_direct_result_is_the_value_not_its_token():
    direct = tool(export, return_directly=True, use_artifact_storage=True)
    assert create_scripted_agent(call("export"), tools=[direct]).run().output == ROWS


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"path": "[1999].note"}, "row number 1999"),
        ({"path": "$[*].id", "length": 6}, "[0,1,2"),
        ({"search": "NUMBER 1234"}, '{"id":1234,"note":"row number 1234"}'),
        ({"offset": 2, "length": 4}, '"id"'),
        ({"path": "[0].name"}, 'There is no "name"'),
    ],
)
def test_artifact_is_readable_in_parts(arguments, expected):
    agent = create_scripted_agent(
        call("export"), call("read_artifact", token=TOKEN, **arguments), "Ok.", tools=[export]
    )
    agent.run()
    assert expected in get_last_message(agent) and len(get_last_message(agent)) < 500


ORDERS = {
    "items": [
        {"id": 1, "status": "paid", "amount": 0.1},
        {"id": 2, "status": "open", "amount": 500},
        {"id": 3, "status": "paid", "amount": 0.2},
    ],
    "by-id": {"7": {"count": 0}},
}


def read_value(value, **arguments):
    source = tool(lambda: value, name="export", use_artifact_storage=True)
    agent = create_scripted_agent(
        call("export"), call("read_artifact", token=TOKEN, **arguments), "Ok.", tools=[source]
    )
    return agent.run().tool_results("read_artifact")[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"query": "sum(items[?status=='paid'].amount)"}, "0.3"),
        ({"query": "items[?amount > `100`].id"}, "[2]"),
        ({"query": "length(items[?status=='void'])"}, "0"),
        ({"query": "max_by(items, &amount).{order: id}"}, '{"order":2}'),
        ({"query": "join(', ', items[*].status)"}, "paid, open, paid"),
        ({"path": "items", "query": "length(@)"}, "3"),
        ({"path": "/items/-1/id"}, "3"),
        ({"path": "$['by-id'].7.count"}, "0"),
        ({"path": "items.*.id"}, "[1,2,3]"),
    ],
)
def test_query_computes_over_the_whole_artifact(arguments, expected):
    assert read_value(ORDERS, **arguments).result == expected


def test_query_keeps_every_digit():
    text = "[0.12345678901234567891, 12345678901234567890123]"
    assert read_value(text, query="sum(@)").result == "12345678901234567890123.12345678901234567891"
    assert read_value(text, query="min(@)").result == "0.12345678901234567891"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("sum(items[*].amont)", 'no "amont"'),
        ('items[?status=="paid"]', 'no "paid"'),
        ("items[?amount > 100]", "numbers in backticks"),
        ("items[?amount > '100']", "numbers in backticks"),
        ("sum([*].amount)", "The artifact is {items: [3 x"),
        ("total(items)", "Unknown function"),
        ("items[::0]", "step cannot be zero"),
        ("(" * 900 + "@" + ")" * 900, "not valid JMESPath"),
        ("@" * 2001, "limit of 2000 characters"),
        (" | ".join(["[@, @]"] * 60), "limit of 2,000,000 steps"),
    ],
    ids=lambda value: value[:30],
)
def test_faulty_query_is_an_error_that_names_the_cause(query, expected):
    result = read_value(ORDERS, query=query)
    assert result.status == "failed" and expected in result.error


def test_query_on_text_is_an_error():
    assert "not JSON" in read_value("plain text", query="length(@)").error


def test_unknown_token_is_an_error_in_arguments_and_output():
    agent = create_scripted_agent(call("count", rows=TOKEN), TOKEN, "None.", tools=[count])
    result = agent.run()
    assert (result.output, result.tool_calls) == ("None.", 0)
    assert "Unknown artifact" in get_last_message(agent, 1) and "Unknown artifact" in get_last_message(agent, 2)


def test_text_inside_a_result_is_never_expanded():
    injected_text = tool(lambda: f"see {TOKEN}", name="planted", use_artifact_storage=True)
    replies = [call("export"), call("planted")], call("keep", text="{{artifact:planted:1}}"), "{{artifact:planted:1}}"
    result = create_scripted_agent(*replies, tools=[export, injected_text, tool(lambda text: text, name="keep")]).run()
    assert result.output == result.tool_results("keep")[0].result == f"see {TOKEN}"


def test_artifacts_persist_across_pause_and_restart():
    tools = [export, tool(count, side_effect="destructive")]
    paused = create_scripted_agent(call("export"), call("count", rows=TOKEN), tools=tools).run()
    result = create_scripted_agent("Done.", tools=tools).resume(paused.run_id, [{"type": "approve"}])
    assert result.tool_results("count")[0].result == 2000


def test_token_in_memory_is_expired():
    agent = create_scripted_agent(call("export"), "Stored.", "Again.", tools=[export], name="a", memory_key="k")
    agent.run()
    agent.run()
    remembered = repr(agent.settings.model.requests[-1])
    assert TOKEN not in remembered and "expired artifact" in remembered


def test_token_is_converted_to_the_schema_type_at_any_depth():
    def as_text() -> str:
        return "[1, 2]"

    def send(files: list[dict[str, str]], numbers: list[int]) -> list:
        return [json.loads(files[0]["content"]) == ROWS, numbers]

    send_call = call("send", files=[{"content": TOKEN}], numbers="{{artifact:as_text:1}}")
    tools = [export, tool(as_text, use_artifact_storage=True), send]
    result = create_scripted_agent([call("export"), call("as_text")], send_call, "Ok.", tools=tools).run()
    assert result.tool_results("send")[0].result == [True, [1, 2]]


def test_paused_run_stores_a_long_result_once():
    write_call = tool(count, side_effect="destructive")
    create_scripted_agent(call("export"), call("count", rows=[]), tools=[export, write_call]).run()
    with closing(sqlite3.connect(".loopwright/state.db")) as database:
        contents = [content for (content,) in database.execute("SELECT checkpoint FROM checkpoints")]
    assert sum(content.count(b"row number 1999") for content in contents) == 1


def test_token_that_exceeds_the_nesting_limit_is_rejected():
    def nested(value):
        for _ in range(150):
            value = {"in": value}
        return value

    tools = [tool(lambda: nested(1), name="export", use_artifact_storage=True)]
    replies = call("export"), call("final_output", **nested(TOKEN)), call("final_output", flat=1)
    agent = create_scripted_agent(*replies, tools=tools, output_schema={"type": "object"})
    assert agent.run().output == {"flat": 1}
    assert "limit of 200" in get_last_message(agent)


def test_hidden_direct_result_is_absent_from_later_runs():
    tools = [tool(lambda: "private", name="export", use_artifact_storage=True, return_directly=True)]
    agent = create_scripted_agent(call("export"), "Ok.", tools=tools, name="a", memory_key="k")
    assert (agent.run().output, agent.run().memory["turns"]) == ("private", 1)
    assert "private" not in dump_model_requests(agent)
