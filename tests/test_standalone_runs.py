"""`Agent.run` bypasses some of LangGraph's tracing and checkpointing. These guarantees must still hold."""

import sqlite3
from contextlib import closing

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langgraph.config import get_config

from loopwright import Agent, AgentError, tool
from support.provider import call


def test_a_tracer_sees_every_node_of_a_run(provider):
    def look_up() -> str:
        """Look it up."""
        return "found"

    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name=None, **details):
            chain_names.append(name)

    chain_names = []
    provider.script(call("look_up"), "Done.")
    agent = Agent(instructions="Help.", tools=[look_up], **provider.settings)
    result = RunnableLambda(lambda text: agent.run(text), name="caller").invoke("Go", {"callbacks": [Tracer()]})
    assert result.output == "Done."
    assert chain_names == ["caller", "agent", "prepare", "model", "tool", "model", "validator", "final_output"]


def test_a_tool_finds_langgraphs_config_for_its_own_node(provider):
    def get_node_name() -> str:
        """Say where this runs."""
        return get_config()["metadata"]["langgraph_node"]

    provider.script(call("get_node_name"), call("get_node_name"), "Done.")
    result = Agent(instructions="Help.", tools=[get_node_name], **provider.settings).run("Go")
    assert [tool_call.result for tool_call in result.calls] == ["tool", "tool"]


def test_a_run_whose_key_could_not_be_recorded_at_first_is_still_forgotten(provider, project):
    with closing(sqlite3.connect(project / "state.db", check_same_thread=False)) as other_connection:

        def lock_the_database(text):
            other_connection.execute("BEGIN IMMEDIATE")

        def unlock_and_answer(body):
            other_connection.rollback()
            return "Noted."

        provider.script(unlock_and_answer)
        settings = provider.settings | {"storage": f"sqlite:///{project / 'state.db'}"}
        guardrails = {"input": [lock_the_database]}
        agent = Agent(name="clerk", instructions="Help.", memory_key="ann", guardrails=guardrails, **settings)
        result = agent.run("A private matter")
    assert "A private matter" in repr(agent.timeline(result.run_id))
    agent.forget("ann")
    assert agent.timeline(result.run_id) == []


def test_a_run_fails_and_can_be_resumed_if_storage_fails_just_before_the_pause(provider, project):
    refunds = []

    @tool(side_effect="destructive")
    def refund() -> str:
        """Pay money back."""
        refunds.append("sent")
        return "refunded"

    with closing(sqlite3.connect(project / "state.db", check_same_thread=False)) as other_connection:

        def lock_and_refund(body):
            other_connection.execute("BEGIN EXCLUSIVE")
            return call("refund")

        provider.script(lock_and_refund, call("refund"))
        storage = f"sqlite:///{project / 'state.db'}"
        agent = Agent(instructions="Help.", tools=[refund], **provider.settings | {"storage": storage})
        with pytest.raises(AgentError, match="locked"):
            agent.run("Go", run_id="job")
    assert (agent.resume("job").halted, refunds) == ("awaiting_approval", [])
