"""The stock savers on our database, and the memory threads in them."""

import operator
from contextlib import contextmanager
from datetime import date
from typing import Annotated, Any, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from storage.format_1.write_fixtures import LARGE_INTEGER

from loopwright.core.errors import StorageError
from loopwright.storage import RunRecord, Turn, open_storage
from loopwright.storage.checkpointer import create_thread_config
from loopwright.storage.memory import get_memory_thread_id

EDGE_CASES = {
    "integer": -(10**30),
    "float": 1e22,
    "infinity": float("inf"),
    "text": "a\0b \ud83d",
    "nested": {"key \ud83d": ["\udc00", "\0loopwright:integer:1", "\0integer:1"]},
    "escape": "\0loopwright:integer:1",
    "messages": [AIMessage("\ud83d", tool_calls=[{"name": "refund", "args": {"amount": 10**30}, "id": "1"}])],
    "send": Send("node", {"amount": 10**30}),
}


class State(TypedDict):
    question: Any
    answers: Annotated[list, operator.add]


def create_graph(saver):
    """Return a graph that interrupts in a subgraph, so that it stores checkpoints and writes in two namespaces."""
    child = StateGraph(State).add_node("ask", lambda state: {"answers": [interrupt(state["question"])]})
    parent = StateGraph(State).add_node("child", child.add_edge(START, "ask").compile())
    return parent.add_edge(START, "child").compile(checkpointer=saver)


def count_rows(storage, thread_id):
    database = storage._database
    sql = "SELECT count(*) FROM {} WHERE thread_id = ?"
    return sum(database.query(sql.format(table), thread_id)[0][0] for table in database.checkpoint_tables)


@contextmanager
def open_stock_saver(url):
    if url.startswith("sqlite"):
        context = SqliteSaver.from_conn_string(url.removeprefix("sqlite:///"))
    else:
        from langgraph.checkpoint.postgres import PostgresSaver

        context = PostgresSaver.from_conn_string(f"{url}?options=-csearch_path%3Dloopwright")
    with context as saver:
        saver.setup()
        yield saver


def test_graph_pauses_and_resumes_after_reconnecting(storage):
    graph, config = create_graph(storage.checkpointer), create_thread_config("run")
    graph.invoke({"question": EDGE_CASES["nested"]}, config)
    storage.close()
    assert graph.get_state(config).interrupts[0].value == EDGE_CASES["nested"]
    assert graph.invoke(Command(resume=LARGE_INTEGER), config)["answers"] == [LARGE_INTEGER]
    assert [state.metadata["step"] for state in graph.get_state_history(config, limit=2)] == [1, 0]


def test_deleting_a_namespace_or_a_thread_leaves_the_others(storage):
    saver = storage.checkpointer
    for thread_id in "run", "other":
        create_graph(saver).invoke({"question": "?"}, create_thread_config(thread_id))

    def get_namespaces():
        return {
            item.config["configurable"]["checkpoint_ns"] for item in saver.list({"configurable": {"thread_id": "run"}})
        }

    (child_namespace,) = get_namespaces() - {""}
    saver.delete_namespace("run", child_namespace)
    assert get_namespaces() == {""}
    saver.delete_namespace("run", "")
    assert count_rows(storage, "run") == 0 < count_rows(storage, "other")
    saver.delete_thread("other")
    assert count_rows(storage, "other") == 0


@pytest.mark.parametrize(
    "erase",
    [
        pytest.param(lambda storage: storage.forget([("risk", "42")]), id="forget"),
        pytest.param(lambda storage: storage.prune(0), id="prune"),
        pytest.param(lambda storage: storage.delete_run("run"), id="delete_run"),
    ],
)
def test_erasing_a_run_deletes_its_thread_and_its_sub_agents(storage, erase):
    storage.runs.start(RunRecord("run", "risk", "run", status="finished", memory_key="42"))
    storage.runs.start(RunRecord("child", "clerk", "run", "run"))
    for thread_id in "run", "child", "other":
        create_graph(storage.checkpointer).invoke({"question": "?"}, create_thread_config(thread_id))
    erase(storage)
    assert count_rows(storage, "run") == count_rows(storage, "child") == 0 < count_rows(storage, "other")


def test_checkpoint_and_claim_commit_atomically(storage):
    with pytest.raises(ZeroDivisionError), storage.transaction(durable=True):
        storage.checkpointer.put_values("run", {"node": "tool"})
        assert storage.checkpointer.get_values("run") == {"node": "tool"}
        storage.ledger.claim("run", "key", "refund")
        raise ZeroDivisionError
    assert (count_rows(storage, "run"), storage.ledger.list_claims("run")) == (0, [])


def test_values_that_the_stock_serializer_rejects_or_alters_round_trip(storage):
    for name, value in EDGE_CASES.items():
        storage.checkpointer.put_values(name, {"data": value})
        assert repr(storage.checkpointer.get_values(name)["data"]) == repr(value)


def test_any_json_value_round_trips(project):
    saver = open_storage("sqlite:///state.db", project).checkpointer
    text = st.lists(st.sampled_from([*"\0a:é\ud83d\ude00😀", "\0loopwright:"])).map("".join)
    leaves = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | text

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=8))
    def check_round_trip(value):
        saver.put_values("run", {"data": value})
        assert repr(saver.get_values("run")["data"]) == repr(value)

    check_round_trip()


def test_unserializable_state_is_a_storage_error(storage):
    with pytest.raises(StorageError, match="cannot be stored"):
        storage.checkpointer.put_values("run", {"data": object()})


def test_write_to_a_locked_database_is_a_storage_error(storage, lock_database):
    storage.checkpointer.put_values("run", {"node": "model"})
    with lock_database():
        assert storage.checkpointer.get_values("run") == {"node": "model"}
        with pytest.raises(StorageError, match="lock"):
            storage.checkpointer.delete_thread("run")


def test_stock_saver_reads_a_keys_memory_as_one_checkpoint_of_messages(storage):
    turns = [
        Turn(run_id=text, messages=[HumanMessage(text), ToolMessage("ok", tool_call_id="1")], untrusted=text == "b")
        for text in "abc"
    ]
    for turn in turns:
        storage.memory.append("risk", "42", turn, 2)
    assert storage.memory.load("risk", "42", 5) == turns[1:]
    with open_stock_saver(storage.url) as saver:
        (stored,) = saver.list(None)
    assert stored.config["configurable"]["thread_id"] == get_memory_thread_id("risk", "42")
    assert stored.checkpoint["channel_values"]["messages"] == turns[1]["messages"] + turns[2]["messages"]


def test_escaped_messages_in_memory_survive_later_appends(storage):
    turns = [Turn(run_id=run_id, messages=EDGE_CASES["messages"], untrusted=False) for run_id in "abc"]
    for turn in turns:
        storage.memory.append("risk", "42", turn, 5)
    assert storage.memory.load("risk", "42", 5) == turns


def test_memory_keeps_other_message_types_extra_fields_and_nested_objects(storage):
    artifact = {"created": date(2026, 1, 2)}
    messages = [SystemMessage("a"), HumanMessage("b", custom=1), ToolMessage("c", tool_call_id="1", artifact=artifact)]
    storage.memory.append("risk", "42", Turn(run_id="run", messages=messages, untrusted=False), 5)
    assert storage.memory.load("risk", "42", 5)[0]["messages"] == messages


def test_stock_schema_is_the_one_that_format_2_creates(storage):
    """If a new release of a saver fails this, its tables need a migration of ours."""
    storage.checkpointer.put_values("run", {})
    if storage.url.startswith("sqlite"):
        sql = "SELECT count(*) FROM pragma_table_info(?)"
        assert [storage._database.query(sql, table) for table in ("checkpoints", "writes")] == [[(7,)], [(9,)]]
    else:
        assert storage._database.query("SELECT max(v) FROM checkpoint_migrations") == [(9,)]
