from pathlib import Path

import pytest

from support.provider import call


def get_last_conversation(provider):
    return [message["content"] for message in provider.requests[-1]["messages"][1:]]


def test_reading_empty_project_creates_no_files(cli, project):
    assert cli("runs", "--json").json == []
    assert "No runs" in cli("runs").err
    assert [cli(command, "abc").code for command in ("show", "resume", "cancel")] == [2, 2, 2]
    assert cli("prune", "--older-than", "1d").code == 0
    assert list(project.iterdir()) == []


def test_runs_are_listed_newest_first_and_ambiguous_prefix_is_rejected(cli, shop, provider):
    provider.script("One.", "Two.", call("refund", id="A1", amount=1))
    for run_id in ("job-1", "job-10", "job-2"):
        cli("run", shop(), "--run-id", run_id)
    rows = [line.split()[:3] for line in cli("runs", "--limit", 2).out.splitlines()[1:]]
    assert rows == [["job-2", "shop", "awaiting_approval"], ["job-10", "shop", "complete"]]
    assert cli("runs", "--name", "other", "--json").json == []
    assert "job-1, job-10, job-2" in cli("show", "job").err
    assert cli("show", "job-1").out.endswith("One.\n")


def test_storage_is_resolved_from_option_agent_file_or_project(cli, shop, provider, project, monkeypatch):
    provider.script("One.", "Two.")
    Path("pyproject.toml").touch()
    cli("run", shop(), "--run-id", "default")
    cli("run", shop(storage="sqlite:///own.db"), "--run-id", "own")
    (project / "subdirectory").mkdir()
    monkeypatch.chdir(project / "subdirectory")

    def list_run_ids(*options):
        return [run["runId"] for run in cli("runs", "--json", *options).json]

    assert list_run_ids() == ["default"]
    assert list_run_ids("--agent", "../shop.yaml") == list_run_ids("--storage", "../own.db") == ["own"]
    monkeypatch.setenv("LOOPWRIGHT_STORAGE", "sqlite:///own.db")
    assert list_run_ids() == ["own"]


def test_show_prints_hidden_steps_and_nests_subagents(cli, shop, provider):
    provider.script(call("clerk", input="Look"), call("get_order", id="A1"), "80.", "It is 80.")
    root_file = shop("boss.yaml", tools=[{"agent": shop("clerk.yaml")}], show_steps_to_user=False)
    run_id = cli("run", root_file, "--json").json["runId"]
    assert '│   clerk → get_order  Fetching the order · id="A1"' in cli("show", run_id[:8]).out

    finished = cli("show", run_id, "--json", "--type", "tool_finished").json
    assert [event["name"] for event in finished] == ["get_order", "clerk"]
    assert cli("show", run_id, "--json", "--type", "tool_finished", "--after", finished[0]["seq"]).json == finished[1:]
    assert 'Did you mean "tool_finished"' in cli("show", run_id, "--type", "tool_finish").err


def test_prune_deletes_only_old_finished_runs(cli, shop, provider):
    provider.script("One.", call("refund", id="A1", amount=1))
    cli("run", shop(), "--run-id", "finished")
    cli("run", shop(), "--run-id", "paused")
    assert [cli("prune", "--older-than", age).code for age in ("30", "6M", "-1d", "soon")] == [2] * 4
    assert cli("prune", "--older-than", "30d").out.startswith("Deleted 0 runs")
    assert cli("prune", "--older-than", "0s").out.startswith("Deleted 1 run ")
    assert [run["runId"] for run in cli("runs", "--json").json] == ["paused"]


def test_forget_erases_one_keys_memory_and_runs(cli, shop, provider):
    provider.script(lambda request: "Noted.")
    file = shop(name="shop", memory_key="{{who}}")
    for user_id in ("007", "7"):
        cli("run", file, "A secret", "--var", f"who={user_id}", "--run-id", f"of-{user_id}")
    assert "has forgotten" in cli("forget", file, "007").out
    assert "Nothing was erased" in cli("forget", file, "007").out
    assert "secret" not in cli("show", "of-007").out
    assert [
        cli("run", file, "--var", f"who={user_id}", "--json").json["memory"]["turns"] for user_id in ("007", "7")
    ] == [0, 1]


@pytest.mark.parametrize("settings", [{}, {"storage": None}, {"input_field": "Review {{absent}}"}])
def test_chat_without_memory_key_remembers_only_its_own_turns(cli, shop, provider, settings):
    provider.script("Hello Ann.", "Ann.", "No idea.")
    chat = cli("chat", shop(**settings), stdin=b"I am Ann\n\nWho am I?\n/exit\nUnsent\n")
    assert (chat.code, chat.out) == (0, "Hello Ann.\nAnn.\n")
    assert get_last_conversation(provider) == ["I am Ann", "Hello Ann.", "Who am I?"]
    cli("chat", shop(**settings), stdin=b"Who am I?\n")
    assert get_last_conversation(provider) == ["Who am I?"]


def test_chat_with_memory_key_continues_previous_conversation(cli, shop, provider):
    provider.script("Hello Ann.", "Ann.")
    for line in (b"I am Ann", b"Who am I?"):
        cli("chat", shop(name="shop", memory_key="{{who}}"), "--var", "who=ann", stdin=line)
    assert get_last_conversation(provider) == ["I am Ann", "Hello Ann.", "Who am I?"]


def test_piped_chat_line_never_answers_an_approval(cli, shop, provider, refunds):
    provider.script(call("refund", id="A1", amount=80))
    assert (cli("chat", shop(), stdin=b"Refund it\na\n").code, refunds()) == (4, [])
