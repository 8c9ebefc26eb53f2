"""Memory and forgetting, as an agent's user sees them."""

import asyncio
import multiprocessing
import os
import sqlite3
import zlib
from contextlib import closing, suppress

import pytest

from loopwright import Agent, tool
from loopwright.core.errors import StorageError
from loopwright.storage import RunRecord
from loopwright.testing import ScriptedModel, call


@tool(side_effect="read")
def look_up(player: str) -> str:
    """Fetch a player's file."""
    return f"The file of {player}. " * 20


def echo_user_messages(messages):
    return "|".join(message.content for message in messages if message.type == "human")


def create_agent(url, replies=(echo_user_messages,) * 50, *, name="risk", **settings):
    model = ScriptedModel(list(replies))
    return Agent(name=name, instructions="Review.", memory_key="{{player}}", model=model, storage=url, **settings)


def run_for_player(agent, text, player="42", **options):
    return agent.run(text, variables={"player": player}, **options)


def list_database_files(project):
    return [project / f".loopwright/state.db{suffix}" for suffix in ("", "-wal", "-shm")]


def read_database_bytes(project):
    """Return the bytes of the database's files, and of everything compressed in them."""
    data = b"".join(path.read_bytes() for path in list_database_files(project))
    parts = [data]
    for tail in data.split(b"x\x01")[1:]:
        with suppress(zlib.error):
            parts.append(zlib.decompressobj().decompress(b"x\x01" + tail))
    return b"".join(parts)


def test_a_key_remembers_its_own_turns_within_the_window(storage_url):
    with create_agent(storage_url, memory_window=2) as agent:
        results = [run_for_player(agent, text) for text in "abcd"]
        assert run_for_player(agent, "e", player="43").output == "e"
    assert [result.output for result in results] == ["a", "a|b", "a|b|c", "b|c|d"]
    assert results[-1].memory == {"key": "42", "turns": 2}
    assert run_for_player(create_agent(storage_url), "f").output == "c|d|f"
    assert run_for_player(create_agent(storage_url, name="other"), "g").output == "g"


def test_nul_surrogates_and_large_integers_survive_a_pause(storage_url):
    calls = []

    @tool(side_effect="destructive")
    def close(account: int, note: str) -> str:
        """Close an account."""
        calls.append((account, note))
        return "closed"

    forced = {name: {"force": "{{" + name + "}}", "hide": True} for name in ("account", "note")}
    tools = [tool(close, restrictions=forced)]
    variables = {"player": "a\0'b", "account": 10**30, "note": "a\0b", "unused": "\ud83d"}
    paused = create_agent(storage_url, [call("close")], tools=tools).run("Close it.", variables=variables)
    result = create_agent(storage_url, ["Done."], tools=tools).resume(paused.run_id, decisions=[{"type": "approve"}])
    assert calls == [(10**30, "a\0b")]
    assert result.memory == {"key": "a\0'b", "turns": 0}


def test_twenty_runs_from_four_processes_keep_twenty_turns(storage_url):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(4)

    async def run_five_times():
        agent = create_agent(storage_url, ["ok"] * 5)
        barrier.wait()
        await asyncio.gather(*(agent.arun(f"{os.getpid()}-{number}", variables={"player": 42}) for number in range(5)))

    workers = [fork.Process(target=lambda: asyncio.run(run_five_times())) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    remembered = run_for_player(create_agent(storage_url), "last").output.split("|")[:-1]
    assert sorted(remembered) == sorted(f"{worker.pid}-{number}" for worker in workers for number in range(5))


async def test_a_thousand_runs_at_once_lose_no_turn(storage_url, storage):
    agent = create_agent(storage_url, ["ok"] * 1000, memory_window=100)
    runs = (agent.arun(str(number), variables={"player": number % 10}) for number in range(1000))
    assert [result.memory for result in await asyncio.gather(*runs) if "error" in result.memory] == []
    assert [len(storage.memory.load("risk", str(key), 1000)) for key in range(10)] == [100] * 10


def test_memory_stops_growing_and_200_turns_fit_in_under_2_megabytes(project):
    def measure_checkpoints():
        with closing(sqlite3.connect(project / ".loopwright/state.db")) as connection:
            return connection.execute("SELECT count(*), sum(length(checkpoint)) FROM checkpoints").fetchone()

    replies = ([call("look_up", player="42")] * 2 + ["Low risk."]) * 200
    agent = create_agent("sqlite:///.loopwright/state.db", replies, tools=[look_up])
    for _ in range(20):
        run_for_player(agent, "Review.")
    row_count, size = measure_checkpoints()
    for _ in range(180):
        run_for_player(agent, "Review.")
    assert sum(path.stat().st_size for path in list_database_files(project)) < 1_900_000
    assert measure_checkpoints() == (row_count, pytest.approx(size, rel=0.05))


def test_a_run_answers_while_the_database_is_locked(storage_url, lock_database):
    agent = create_agent(storage_url)
    run_for_player(agent, "before")
    with lock_database():
        result = run_for_player(agent, "during")
    assert result.output.endswith("during")
    assert "lock" in result.memory["error"]
    assert run_for_player(agent, "after").output == "before|after"


def execute_script(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


CORRUPTIONS = {
    "not a database": lambda path: path.write_bytes(b"Dear diary, " * 500),
    "malformed": lambda path: path.write_bytes(path.read_bytes()[:10_000]),
    "read-only": lambda path: path.chmod(0o444),
    "another program's": lambda path: (path.unlink(), execute_script(path, "CREATE TABLE runs (miles)")),
    "Upgrade Loopwright": lambda path: execute_script(path, "UPDATE loopwright_format SET version = 99"),
}


@pytest.mark.parametrize("reason", CORRUPTIONS)
def test_run_answers_and_does_not_modify_an_unusable_file(project, reason):
    path = project / "data/state.db"
    with create_agent(f"sqlite:///{path}") as agent:
        run_for_player(agent, "before")
    CORRUPTIONS[reason](path)
    before = {file.name: (file.read_bytes(), file.stat().st_mode) for file in path.parent.iterdir()}
    with create_agent(f"sqlite:///{path}") as agent:
        result = run_for_player(agent, "after")
    assert result.output == "after"
    assert reason in result.memory["error"]
    assert {file.name: (file.read_bytes(), file.stat().st_mode) for file in path.parent.iterdir()} == before


def test_forgetting_erases_one_keys_memory_and_timelines(storage_url):
    agent = create_agent(storage_url)
    forgotten, retained = run_for_player(agent, "a"), run_for_player(agent, "b", player="43")
    agent.forget("42")
    assert agent.timeline(forgotten.run_id) == []
    assert agent.timeline(retained.run_id)[-1].type == "run_finished"
    assert [run_for_player(agent, "c").output, run_for_player(agent, "d", player="43").output] == ["c", "b|d"]


def test_forgotten_text_is_gone_from_the_files(project):
    def create_clerk():
        replies = [call("look_up", player="Quillon"), "Quillon is fine."] * 30
        return Agent(
            name="clerk", description="Digs.", instructions="Dig.", tools=[look_up], model=ScriptedModel(replies)
        )

    replies = [call("clerk", input="About Quillon"), "Quillon: low risk.", "Marbeck: low risk."] * 30
    agent = create_agent("sqlite:///.loopwright/state.db", replies, tools=[create_clerk()])
    for _ in range(30):
        run_for_player(agent, "Review Quillon.", player="key-of-Quillon")
        run_for_player(agent, "Review Marbeck.", player="key-of-Marbeck")
    agent.forget("key-of-Quillon")
    content = read_database_bytes(project)
    assert b"Marbeck: low risk." in content
    assert b"Quillon" not in content


def test_run_whose_key_is_forgotten_while_it_runs_stores_nothing(storage_url, storage):
    @tool(side_effect="read")
    def wait() -> str:
        """Let something else happen."""
        agent.forget("42")
        return "waited"

    agent = create_agent(storage_url, ["noted", call("wait"), echo_user_messages, echo_user_messages], tools=[wait])
    run_for_player(agent, "a secret")
    result = run_for_player(agent, "during")
    assert result.output == "a secret|during"
    assert agent.timeline(result.run_id) == []
    assert storage.runs.get(result.run_id).result is None
    assert run_for_player(agent, "after").output == "after"


def test_smaller_window_does_not_truncate_the_memory_of_an_agent_with_the_same_name(storage_url, storage):
    large, small = create_agent(storage_url, memory_window=4), create_agent(storage_url, memory_window=1)
    for text in "ab":
        run_for_player(large, text)
    assert run_for_player(small, "c").output == "b|c"
    assert run_for_player(large, "d").output == "a|b|c|d"
    for text in "efghi":
        small.graph.invoke({"input": text, "variables": {"player": "42"}})
    assert len(storage.memory.load("risk", "42", 100)) == 4
    assert run_for_player(large, "j").output == "f|g|h|i|j"


def test_smaller_window_does_not_truncate_migrated_memory(format_1_url, storage):
    storage.memory.append("cashier", "42", {"run_id": "new", "messages": [], "untrusted": False}, 1)
    assert len(storage.memory.load("cashier", "42", 20)) == 3


def create_delegating_agent(name, subagent, **settings):
    def delegate(messages):
        return call(subagent.settings.name, input=messages[-1].text) if messages[-1].type == "human" else "Done."

    return Agent(name=name, instructions="Delegate.", model=ScriptedModel([delegate]), tools=[subagent], **settings)


def create_family(storage_url, clerk_url, **clerk_settings):
    """Return a root agent, and its grandchild, which has one memory for all players."""
    model = ScriptedModel([echo_user_messages])
    clerk = Agent(
        name="clerk", instructions="File.", memory_key="all", model=model, storage=clerk_url, **clerk_settings
    )
    middle = create_delegating_agent("middle", clerk)
    return create_delegating_agent("risk", middle, memory_key="{{player}}", storage=storage_url), clerk


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("shares_storage", [True, False])
def test_forgetting_erases_the_turns_of_sub_agents(storage_url, storage, project, shares_storage, is_pruned):
    agent, clerk = create_family(storage_url, storage_url if shares_storage else "sqlite:///clerk.db")
    run_for_player(agent, "other", player="43")
    run_for_player(agent, "Quillon")
    agent.graph.invoke({"input": "Quillon again", "variables": {"player": "42"}})
    assert len(clerk.definition.storage.memory.load("clerk", "all", 20)) == 3
    if is_pruned:
        assert storage.prune(0) == 3
    agent.forget("42")
    assert not storage.forget([("risk", "42"), ("clerk", "42")], [clerk.definition.storage])
    assert clerk.run("next").output == "other|next"
    if not shares_storage:
        assert not any(b"Quillon" in path.read_bytes() for path in project.glob("clerk.db*"))


def test_forgetting_can_be_repeated_after_a_sub_agents_storage_fails(storage_url, storage, project):
    agent, clerk = create_family(storage_url, "sqlite:///clerk.db")
    run_for_player(agent, "secret")
    (project / "clerk.db").chmod(0o400)
    with pytest.raises(StorageError, match="read-only"):
        storage.forget([("risk", "42")], [clerk.definition.storage])
    (project / "clerk.db").chmod(0o600)
    assert storage.forget([("risk", "42")], [clerk.definition.storage])
    assert clerk.run("next").output == "next"


def test_pruning_keeps_links_only_to_turns_that_are_still_remembered(storage_url, storage):
    agent, _ = create_family(storage_url, storage_url, memory_window=2)
    for text in "abcde":
        run_for_player(agent, text)
    storage.prune(0)
    assert storage._database.query("SELECT count(*) FROM subagent_turns") == [(2,)]


@pytest.mark.parametrize("clerk_url", [None, "sqlite:///clerk.db"])
def test_sub_agent_that_starts_after_its_parents_key_is_forgotten_adds_no_turn(storage_url, clerk_url):
    forget_key = tool(lambda: agent.forget("42"), name="forget_key", side_effect="read")
    _, clerk = create_family(storage_url, clerk_url or storage_url)
    replies = [call("forget_key"), call("clerk", input="secret"), "Done."]
    agent = create_agent(storage_url, replies, tools=[forget_key, clerk])
    assert run_for_player(agent, "Go").calls[1].result == "secret"
    assert clerk.run("next").output == "next"


def test_forgetting_erases_the_requests_fingerprint(storage_url, storage, project):
    request = {"input": "Hello", "fingerprint": "digest-of-the-request"}
    storage.runs.start(RunRecord("run", "risk", "run", memory_key="42", request=request))
    assert storage.runs.get("run").request == request
    create_agent(storage_url).forget("42")
    assert storage.runs.get("run").request == {}
    if storage_url.startswith("sqlite"):
        assert b"digest-of-the-request" not in read_database_bytes(project)
