"""What was stored in format 1 opens and resumes, with each write made once and the whole history sent to the model."""

import multiprocessing
import sqlite3
from contextlib import closing

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from storage.format_1.write_fixtures import (
    APPROVE,
    HOST_DUMP,
    HOST_THREADS,
    LARGE_INTEGER,
    LONG_STATEMENT,
    create_cashier,
    create_hosted_graph,
    create_manager,
)

from loopwright.core.errors import StorageError
from loopwright.storage import schema
from loopwright.storage.checkpointer import create_thread_config
from loopwright.testing import call

MEMORY = [
    ("human", "I am Ada."),
    ("ai", "get_balance"),
    ("tool", "balance 12"),
    ("ai", "Hello, Ada."),
    ("human", "I live in Turin."),
    ("ai", "Noted."),
]
REFUND_STEPS = [
    ("ai", "get_balance"),
    ("tool", "balance 12"),
    ("ai", "add_note"),
    ("tool", "noted first"),
    ("ai", "refund"),
    ("tool", "refunded 7"),
]


def get_last_request(agent):
    """Return the type of each message in the last model request, with its text or the name of the tool it calls."""
    messages = [message for message in agent.settings.model.requests[-1] if message.type != "system"]
    calls = [tool_call for message in messages if message.type == "ai" for tool_call in message.tool_calls]
    assert [message.tool_call_id for message in messages if message.type == "tool"] == [item["id"] for item in calls]
    return [(message.type, message.text or message.tool_calls[0]["name"]) for message in messages]


@pytest.fixture
def writes():
    return []


def test_memory_reaches_the_model(format_1_url, writes):
    with create_cashier(format_1_url, ["You are Ada."], writes.append, memory_key="{{player}}") as agent:
        assert agent.run("Who am I?", variables={"player": "42"}).memory == {"key": "42", "turns": 2}
    assert get_last_request(agent) == [*MEMORY, ("human", "Who am I?")]
    assert int(agent.settings.model.requests[-1][2].tool_calls[0]["args"]["account"]) == LARGE_INTEGER


def test_finished_run_keeps_its_result_and_timeline(format_1_url, writes):
    with create_cashier(format_1_url, [], writes.append, memory_key="{{player}}") as agent:
        event_types = [event.type for event in agent.timeline("finished")]
        result = agent.run("I am Ada.", variables={"player": "42"}, run_id="finished")
    assert (event_types[0], event_types[-1], event_types.count("tool_finished")) == ("run_started", "run_finished", 1)
    assert (result.output, result.tool_calls) == ("Hello, Ada.", 1)


def test_paused_run_resumes_and_is_remembered(format_1_url, writes):
    with create_cashier(format_1_url, ["Refunded.", "Yes."], writes.append, memory_key="{{player}}") as agent:
        result = agent.resume("paused", decisions=APPROVE)
        resumed_request = get_last_request(agent)
        assert agent.run("Done?", variables={"player": "42"}).memory == {"key": "42", "turns": 3}
        assert [event.type for event in agent.timeline("paused")].count("tool_finished") == 2
    assert (result.output, result.halted, result.tool_calls, writes) == ("Refunded.", None, 2, [7])
    steps = [("ai", "refund"), ("tool", "refunded 5"), ("ai", "refund"), ("tool", "refunded 7")]
    assert resumed_request == [*MEMORY, ("human", "Refund me twice."), *steps]
    assert get_last_request(agent) == [*resumed_request, ("ai", "Refunded."), ("human", "Done?")]


def test_paused_run_can_be_rejected(format_1_url, writes):
    with create_cashier(format_1_url, ["Only one."], writes.append, memory_key="{{player}}") as agent:
        assert agent.resume("paused", decisions=[{"type": "reject"}]).output == "Only one."
    assert writes == []


def test_paused_sub_agent_resumes(format_1_url, writes):
    cashier = create_cashier(format_1_url, ["Refunded."], writes.append)
    with create_manager(format_1_url, ["Ada has her refund."], cashier) as manager:
        result = manager.resume("delegated", decisions=APPROVE)
    assert (result.output, result.halted, writes) == ("Ada has her refund.", None, [7])
    assert get_last_request(cashier) == [("human", "Refund Ada."), *REFUND_STEPS]
    assert get_last_request(manager) == [("human", "Ada wants a refund."), ("ai", "cashier"), ("tool", "Refunded.")]


@pytest.mark.parametrize(("decision", "expected_writes"), [("approve", ["second"]), ("reject", [])])
def test_write_interrupted_by_a_crash_is_resent_only_if_approved(format_1_url, writes, decision, expected_writes):
    with create_cashier(format_1_url, ["Noted."], writes.append) as agent:
        paused = agent.resume("crashed")
        assert (paused.halted, writes) == ("awaiting_approval", [])
        (request,) = paused.pending
        assert (request["name"], request["args"]) == ("add_note", {"text": "second"})
        assert agent.resume("crashed", decisions=[{"type": decision, "id": request["id"]}]).output == "Noted."
    assert writes == expected_writes
    expected = [("human", "Note it."), ("ai", "add_note"), ("tool", "noted first"), ("ai", "add_note")]
    assert get_last_request(agent)[:-1] == expected


def test_paused_run_keeps_a_long_result(format_1_url, writes):
    with create_cashier(format_1_url, ["Refunded."], writes.append) as agent:
        result = agent.resume("long", decisions=APPROVE)
    assert (result.output, writes) == ("Refunded.", [7])
    assert [tool_call.result for tool_call in result.calls] == [LONG_STATEMENT, "refunded 7"]
    request = get_last_request(agent)
    assert request[:2] == [("human", "Check, then refund."), ("ai", "get_statement")]
    assert "row row row" in request[2][1]
    assert request[3:] == REFUND_STEPS[-2:]


@pytest.mark.parametrize("thread_id", HOST_THREADS)
def test_paused_thread_in_a_hosts_saver_resumes_and_continues(format_1_url, writes, thread_id):
    config = {"configurable": {"thread_id": thread_id}}
    replies = ["Refunded.", call("get_balance", account=1), "It is 12."]
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.executescript(HOST_DUMP.read_text())
        agent, graph = create_hosted_graph(thread_id, format_1_url, replies, writes.append, SqliteSaver(connection))
        with agent:
            assert len(graph.get_state(config).interrupts) == 1
            resumed = graph.invoke(Command(resume={"decisions": APPROVE}), config)
            resumed_request = get_last_request(agent)
            continued = graph.invoke({"messages": [("user", "And my balance?")]}, config)
    assert (resumed["messages"][-1].text, continued["messages"][-1].text, writes) == ("Refunded.", "It is 12.", [7])
    assert resumed_request == [("human", "I am Ada."), ("ai", "Hello, Ada."), ("human", "Refund me."), *REFUND_STEPS]
    user_texts = [text for message_type, text in get_last_request(agent) if message_type == "human"]
    assert user_texts == ["I am Ada.", "Refund me.", "And my balance?"]
    assert ("noted first" in repr(resumed["messages"])) == (thread_id != "hidden")


def test_migration_turns_each_unfinished_run_into_one_checkpoint(format_1_url, storage):
    (stored,) = storage.checkpointer.list(create_thread_config("long"))
    values = stored.checkpoint["channel_values"]
    assert stored.metadata == {"source": "loop", "step": 0, "parents": {}}
    assert values.keys() == stored.checkpoint["channel_versions"].keys() == {"run", "next_node"}
    assert (values["next_node"], values["run"]["calls"][0]["text"]) == ("approval", LONG_STATEMENT)
    assert [artifact["text"] for artifact in values["run"]["artifacts"].values()] == [LONG_STATEMENT]
    assert storage.checkpointer.get_values("paused")["run"]["variables"]["account"] == LARGE_INTEGER
    assert len(list(storage.checkpointer.list(None))) == 6  # One key's memory, four runs and a sub-agent's run.
    turns = storage.memory.load("cashier", "42", 20)
    assert [(turn["run_id"], turn["messages"][-1].text) for turn in turns] == [
        ("finished", "Hello, Ada."),
        ("second", "Noted."),
    ]


def execute_sql(url, sql):
    """Run `sql` as another client would, without migrating. Return its rows."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True, options="-csearch_path=loopwright")
    with closing(connection):
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def test_migration_converts_more_threads_than_fit_in_one_page(format_1_url, storage):
    execute_sql(
        format_1_url,
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 600)"
        " INSERT INTO checkpoints SELECT 'copy ' || n, namespace, id, content FROM numbers, checkpoints"
        " WHERE thread_id = 'crashed'",
    )
    assert storage.checkpointer.get_values("copy 99") == storage.checkpointer.get_values("crashed") != {}
    assert execute_sql(format_1_url, "SELECT count(DISTINCT thread_id) FROM checkpoints") == [(606,)]


def test_damaged_checkpoint_does_not_block_the_migration(format_1_url, storage, caplog):
    execute_sql(format_1_url, "UPDATE checkpoints SET content = substr(content, 1, 50) WHERE thread_id = 'crashed'")
    assert storage.checkpointer.get_values("crashed") == {}
    assert storage.checkpointer.get_values("paused")["next_node"] == "approval"
    assert "damaged checkpoint of thread_id='crashed'" in caplog.text


def test_migration_that_fails_at_its_end_leaves_format_1(format_1_url, storage, monkeypatch):
    sql = "SELECT thread_id, namespace, content FROM checkpoints ORDER BY 1, 2"
    expected = execute_sql(format_1_url, sql)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, lambda database, saver: database.query("INVALID")])
    with pytest.raises(StorageError, match="INVALID"):
        storage.runs.get("paused")
    assert execute_sql(format_1_url, sql) == expected
    assert execute_sql(format_1_url, "SELECT version FROM loopwright_format") == [(1,)]


def test_concurrent_processes_migrate_once(format_1_url, storage):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(4)
    processes = [fork.Process(target=lambda: (barrier.wait(), storage.runs.get("paused"))) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(storage.checkpointer.list(None))) == 6


def test_migrated_runs_can_be_searched_and_their_calls_are_counted(format_1_url, storage):
    record = {record.id: record for record in storage.runs.find(text="i am ADA")}["finished"]
    assert (record.call_count, record.tool_errors, record.doubtful) == (1, 0, False)
    assert storage.runs.find(text="i am Bob") == []
    assert "finished" in [record.id for record in storage.runs.find(text="42")]
