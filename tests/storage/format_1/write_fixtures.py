"""Write storage.sql and host.sql, which stand for the databases that users of storage format 1 have.

Run it only with the Python of a checkout of commit ef3201d. The tests import its agents to resume those runs.
"""

import multiprocessing
import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from loopwright import Agent, tool
from loopwright.testing import ScriptedModel, call

STORAGE_DUMP = Path(__file__).with_name("storage.sql")
HOST_DUMP = Path(__file__).with_name("host.sql")
HOST_THREADS = ["visible", "hidden", "nested"]
LONG_STATEMENT = "row " * 4001 + "closing balance 12"
LARGE_INTEGER = 10**30
APPROVE = [{"type": "approve"}]


def create_cashier(storage_url, replies, on_write, **settings):
    """Return an agent whose tools call `on_write` with the argument of each write."""

    @tool(side_effect="read")
    def get_balance(account: int) -> str:
        """Return an account's balance."""
        return "balance 12"

    @tool(side_effect="read")
    def get_statement() -> str:
        """Return the full statement."""
        return LONG_STATEMENT

    @tool(side_effect="write")
    def add_note(text: str) -> str:
        """Add a note to the account."""
        on_write(text)
        return f"noted {text}"

    @tool(side_effect="destructive")
    def refund(amount: int) -> str:
        """Pay money back."""
        on_write(amount)
        return f"refunded {amount}"

    return Agent(
        name="cashier",
        description="Serves players.",
        instructions="Serve the player.",
        tools=[get_balance, get_statement, add_note, refund],
        model=ScriptedModel(replies),
        storage=storage_url,
        **settings,
    )


def create_manager(storage_url, replies, cashier):
    model = ScriptedModel(replies)
    return Agent(name="manager", instructions="Delegate.", tools=[cashier], model=model, storage=storage_url)


def create_hosted_graph(thread_id, storage_url, replies, on_write, saver):
    """Return the agent of one of HOST_THREADS, and the graph that runs it on `saver`."""
    agent = create_cashier(storage_url, replies, on_write, hide_step_details=thread_id == "hidden")
    if thread_id != "nested":
        return agent, agent.graph.copy({"checkpointer": saver})
    parent = StateGraph(MessagesState).add_node("cashier", agent.graph).add_edge(START, "cashier")
    return agent, parent.compile(checkpointer=saver)


def create_refund_replies():
    """Return the replies of a run that reads, writes, and then pauses before a refund."""
    return [call("get_balance", account=1), call("add_note", text="first"), call("refund", amount=7)]


def write_runs(url):
    def ignore(value):
        pass

    replies = [call("get_balance", account=LARGE_INTEGER), "Hello, Ada.", "Noted."]
    replies += [call("refund", amount=5), call("refund", amount=7)]
    with create_cashier(url, replies, ignore, memory_key="{{player}}") as agent:
        agent.run("I am Ada.", variables={"player": "42"}, run_id="finished")
        agent.run("I live in Turin.", variables={"player": "42"}, run_id="second")
        agent.run("Refund me twice.", variables={"player": "42", "account": LARGE_INTEGER}, run_id="paused")
        assert agent.resume("paused", decisions=APPROVE).pending

    cashier = create_cashier(url, create_refund_replies(), ignore)
    with create_manager(url, [call("cashier", input="Refund Ada.")], cashier) as manager:
        assert manager.run("Ada wants a refund.", run_id="delegated").pending

    with create_cashier(url, [call("get_statement"), call("refund", amount=7)], ignore) as agent:
        assert agent.run("Check, then refund.", run_id="long").pending

    def crash_during_second_write():
        replies = [call("add_note", text="first"), call("add_note", text="second")]
        create_cashier(url, replies, lambda text: text == "second" and os._exit(9)).run("Note it.", run_id="crashed")

    process = multiprocessing.get_context("fork").Process(target=crash_during_second_write)
    process.start()
    process.join()
    assert process.exitcode == 9


def write_host_threads(url, saver):
    for thread_id in HOST_THREADS:
        agent, graph = create_hosted_graph(thread_id, url, ["Hello, Ada.", *create_refund_replies()], str, saver)
        config = {"configurable": {"thread_id": thread_id}}
        with agent:
            graph.invoke({"messages": [("user", "I am Ada.")]}, config, durability="exit")
            assert graph.invoke({"messages": [("user", "Refund me.")]}, config, durability="exit")["__interrupt__"]


def dump_database(database_path, dump_path):
    with closing(sqlite3.connect(database_path)) as connection:
        dump_path.write_text("\n".join(connection.iterdump()) + "\n")


def main():
    with tempfile.TemporaryDirectory() as directory:
        storage_path, host_path = Path(directory, "state.db"), Path(directory, "host.db")
        write_runs(f"sqlite:///{storage_path}")
        with SqliteSaver.from_conn_string(str(host_path)) as saver:
            write_host_threads(f"sqlite:///{storage_path}", saver)
        dump_database(storage_path, STORAGE_DUMP)
        dump_database(host_path, HOST_DUMP)


if __name__ == "__main__":
    main()
