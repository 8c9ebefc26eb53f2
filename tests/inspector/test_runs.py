import re
import sqlite3
import time
from contextlib import closing
from html import unescape

import pytest
import yaml

from loopwright import AgentError
from loopwright.storage import RunRecord, open_storage
from support.inspector import AGENT_YAML, get_page_text, run_agent, submit_decision
from support.provider import call, error, text, usage


def get_run_ids(response):
    return re.findall(r'href="/run\?id=([^&"]+)', response.text)


def store_run(storage, id, agent="risk", **fields):
    storage.runs.start(RunRecord(id, agent, id, **{"status": "finished", **fields}))


@pytest.fixture
def storage(project):
    with closing(open_storage("sqlite:///.loopwright/state.db", project)) as storage:
        yield storage


def test_an_empty_project_shows_empty_states_and_creates_no_storage(client, project):
    assert "No runs yet" in get_page_text(client.get("/"))
    assert "Nothing is waiting" in get_page_text(client.get("/approvals"))
    assert "Nothing to review" in get_page_text(client.get("/review"))
    assert "There is no run nope" in get_page_text(client.get("/run?id=nope"))
    assert not (project / ".loopwright").exists()


def test_runs_and_charts_follow_the_filters_in_either_database(client, file, storage_url):
    file.write_text(f"{AGENT_YAML}storage: {storage_url}\n")
    with closing(open_storage(storage_url, file.parent)) as storage:
        store_run(storage, "a", iterations=2, call_count=4, tool_errors=1, cost_usd=1.5)
        store_run(storage, "b", iterations=5, call_count=6, cost_usd=0.25, halted="max_iterations")
        store_run(storage, "c", "other", iterations=2, cost_usd=7.0)
        store_run(storage, "old", cost_usd=100.0, started_at=time.time() - 40 * 86400)

    assert get_run_ids(client.get("/?agent=risk")) == ["b", "a", "old"]
    assert get_run_ids(client.get("/?outcome=complete")) == ["c", "a", "old"]
    assert get_run_ids(client.get("/?agent=risk&outcome=max_iterations")) == ["b"]
    assert "All agents other risk Any" in get_page_text(client.get("/"))
    charts = get_page_text(client.get("/charts?agent=risk"))
    for expected in ("Cost $1.75", "Steps per run 3.5", "Tool error rate 10.0%", "Complete 1", "Max iterations 1"):
        assert expected in charts
    assert "Cost $0.25" in get_page_text(client.get("/charts?outcome=max_iterations&period=24h"))
    assert "Cost $108.75" in get_page_text(client.get("/charts?period=90d"))
    assert set(get_run_ids(client.get("/review?agent=risk"))) == {"a", "b", "old"}


def test_a_cost_that_is_not_known_is_never_charted_as_zero(client, storage):
    store_run(storage, "a", cost_usd=None)
    assert "$0.00" not in get_page_text(client.get("/charts"))


def test_pagination_lists_each_run_of_two_storages_once(client, file, project, storage):
    file.write_text(f"{AGENT_YAML}storage: sqlite:///second.db\n")
    with closing(open_storage("sqlite:///second.db", project)) as second:
        for index in range(120):
            store_run(second if index % 3 else storage, f"{index:03}", started_at=1000 + index // 7)
    run_ids, url = [], "/"
    while url:
        page = client.get(url)
        run_ids += get_run_ids(page)
        older = re.search(r'href="([^"]+)">Older', page.text)
        url = older and unescape(older[1])
    assert run_ids == [f"{index:03}" for index in reversed(range(120))]


def test_a_damaged_storage_is_reported_while_the_others_still_show(client, file, project, storage):
    file.write_text(f"{AGENT_YAML}storage: sqlite:///second.db\n")
    (project / "second.db").write_text("This is no database." * 100)
    store_run(storage, "a")
    page = client.get("/")
    assert get_run_ids(page) == ["a"] and "second.db" in get_page_text(page)


def test_the_list_reads_no_more_with_100000_runs_than_with_1000(client, storage, monkeypatch):
    """SQLite's instruction count is a deterministic proxy for time."""
    instructions, connect = [], sqlite3.connect

    def connect_with_counter(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: instructions.append(100), 100)
        return connection

    def count_instructions(first, last):
        with closing(connect(".loopwright/state.db")) as database, database:
            database.execute(
                "WITH RECURSIVE n (i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n WHERE i < ?) INSERT INTO runs"
                " SELECT i, 'agent' || (i % 5), i, NULL, 'finished', i, i, 0, NULL, iif(i % 3, NULL, 'deadline'),"
                " 1, 1, 0, 1, 1, 1, 0, NULL, 1, 0, '', 'order ' || i, NULL, NULL FROM n",
                (first, last),
            )
            database.execute(
                "INSERT OR IGNORE INTO run_contents SELECT runs.id, c.memory_key, c.source, c.host, c.request,"
                " c.result FROM runs, run_contents AS c WHERE c.id = 'model'"
            )
        instructions.clear()
        for query in (
            "",
            "agent=agent1",
            "outcome=deadline",
            "outcome=complete",
            "before=500",
            "after=500",
            "q=order",
            "until=1970-01-01T00:10",
        ):
            assert len(get_run_ids(client.get(f"/?{query}"))) == 50
        return sum(instructions)

    monkeypatch.setattr(sqlite3, "connect", connect_with_counter)
    store_run(storage, "model")
    small_count, large_count = count_instructions(1, 1000), count_instructions(1001, 100_000)
    assert 0 < large_count < 2 * small_count


def test_a_run_shows_each_step_with_its_arguments_result_tokens_and_cost(client, file, provider):
    provider.script(call("backoffice_getKyc", player_id="player_13"), text("Forged.", usage=usage(20_000, 345)))
    result = run_agent(file)
    page = get_page_text(client.get("/run", params={"id": result.run_id}))
    assert '"player_id": "player_13"' in page and "The ID card is forged." in page
    assert "20,000 tokens in, 345 out" in page and f"Cost ${result.usage.cost_usd:.4f}" in page
    assert "Output Forged." in page


def test_each_sub_agents_steps_are_nested_under_its_call(client, file, provider):
    (file.parent / "lead.yaml").write_text(
        "instructions: Lead.\nbase_url: ${PROVIDER_URL}\napi_key: ${PROVIDER_KEY}\ntools: [agent: risk.yaml]"
    )

    def build_reply(body):
        return f"About {body['messages'][-1]['content']}" if len(body["messages"]) == 2 else "Both are done."

    provider.script([call("risk", input="Ann"), call("risk", input="Bob")], build_reply)
    page = client.get("/run", params={"id": run_agent(file.parent / "lead.yaml").run_id}).text
    rows = re.findall(r'(?s)<span class="step">(.*?)<span class="muted">(.*?)</span>', page)
    assert [(row.count("indent"), preview) for row, preview in rows] == [
        (0, "risk, risk"),
        (0, "input: Ann"),
        (1, "About Ann"),
        (0, "input: Bob"),
        (1, "About Bob"),
        (0, "Both are done."),
    ]


def test_a_failed_run_shows_its_error(client, file, provider):
    provider.script(error(400, "No such model"))
    with pytest.raises(AgentError):
        run_agent(file, run_id="a/../b?c")
    page = get_page_text(client.get(unescape(re.search(r'href="(/run\?[^"]+)', client.get("/").text)[1])))
    assert "Provider error" in page and "No such model" in page


def test_a_marked_run_leaves_the_sample_and_can_be_found_by_its_mark(client, storage):
    store_run(storage, "a", started_at=5)
    store_run(storage, "b")
    client.post("/run/mark?id=a", data={"review": "bad"}).raise_for_status()
    assert get_run_ids(client.get("/review")) == ["b"]
    assert get_run_ids(client.get("/?outcome=bad")) == ["a"]
    assert storage.prune(older_than_seconds=3600) == 1


def test_a_sampled_run_becomes_an_eval_case(client, file, provider):
    provider.script(call("backoffice_getKyc", player_id="player_7"), "Verified.")
    run_agent(file, "Is player_7 verified?")
    link = unescape(re.search(r'href="(/run/case[^"]+)', client.get("/review").text)[1])
    assert "backoffice_getKyc" in get_page_text(client.get(link))
    cases = yaml.safe_load(client.get(f"{link}&download=1").text)
    assert cases["agent"] == "../risk.yaml"
    assert cases["cases"][0]["input"] == "Is player_7 verified?"


def test_a_stored_question_is_labeled_filtered_and_needs_an_answer(client, file, storage):
    question = {"id": "q", "name": "ask", "args": {}, "description": "<b>Which?</b>"}
    result = {"runId": "a", "pending": [question | {"allowed_decisions": ["respond", "reject"]}]}
    store_run(storage, "a", status="paused", halted="awaiting_input", source=str(file), result=result)
    store_run(storage, "b", status="paused", halted="awaiting_approval")

    assert get_run_ids(client.get("/?outcome=awaiting_input")) == ["a"]
    assert get_run_ids(client.get("/?outcome=awaiting_approval")) == ["b"]
    page = client.get("/run?id=a")
    assert 'class="badge waiting">Awaiting input' in page.text
    assert "ask <b>Which?</b> Answer Decline Your answer" in get_page_text(page)
    assert "The answer to ask is empty" in submit_decision(client, result, "respond", answer=" ").text
    assert "one of: respond, reject" in submit_decision(client, result, "approve").text
