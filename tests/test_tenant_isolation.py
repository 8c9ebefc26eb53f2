"""The ids that one tenant chooses do not reach another tenant's memory."""

import sqlite3
from contextlib import closing

import pytest

from loopwright import Agent, ConfigError
from loopwright.testing import ScriptedModel


@pytest.fixture
def agent():
    with Agent(
        name="desk", instructions="Help.", memory_key="{{user}}", model=ScriptedModel([lambda _: "Hi."])
    ) as agent:
        agent.run("My account is 4711.", user="ann")
        yield agent


def test_run_id_cannot_overwrite_a_memory_thread(agent):
    with closing(sqlite3.connect(".loopwright/state.db")) as database:
        [(thread_id,)] = database.execute("SELECT thread_id FROM checkpoints")
    with pytest.raises(ConfigError, match="reserved for memory"):
        agent.run("Hello", user="bob", run_id=thread_id)
    assert [message.text for message in agent.get_memory("ann")] == ["My account is 4711.", "Hi."]


@pytest.mark.parametrize("user", ["ann ", " ann", "ann\n", "ann\N{NO-BREAK SPACE}"])
def test_user_with_surrounding_whitespace_does_not_share_a_memory(agent, user):
    with pytest.raises(ConfigError, match="surrounding whitespace"):
        agent.run("What is my account?", user=user)
    assert len(agent.get_memory("ann")) == 2
