import json
import runpy
from pathlib import Path

import pytest

from loopwright.demo.service import BackOffice
from support.provider import KEY, call

PATHS = {
    "/orders": {"get": {"operationId": "listOrders", "summary": "List \x1b[2J[bold]orders", "tags": ["Orders"]}},
    "/orders/1": {"delete": {"operationId": "deleteOrder", "tags": ["Orders"]}},
    "/admin/users": {"post": {"operationId": "addUser"}},
}


@pytest.fixture
def api():
    Path("store.json").write_text(json.dumps({"openapi": "3.1.0", "paths": PATHS}))
    return "store.json"


@pytest.fixture
def agent(api, shop):
    return shop(connections={"store": {"openapi": api, "base_url": "http://127.0.0.1:9"}}, tools=["store.*"])


def test_tools_all_lists_every_operation_in_documented_format(cli, api):
    listing = cli("tools", api, "--all", "--json").json
    assert [list(tool) for tool in listing] == [["name", "operation", "sideEffect", "description", "parameters"]] * 3
    assert [(tool["name"], tool["operation"], tool["sideEffect"]) for tool in listing] == [
        ("store_listOrders", "listOrders", "read"),
        ("store_deleteOrder", "deleteOrder", "destructive"),
        ("store_addUser", "addUser", "write"),
    ]


def test_tools_selects_like_a_glob_and_reports_exclusions(cli, api, agent):
    for source in (api, agent):
        listing = cli("tools", source, "--json")
        assert [tool["name"] for tool in listing.json] == ["store_listOrders"]
        assert [line.split()[1] for line in listing.err.splitlines()[1:]] == ["destructive", "admin"]
        assert "\x1b" not in cli("tools", source).out


def test_tools_suggests_naming_only_readable_operations(cli, api):
    assert "To use one, name it in the agent file." in cli("tools", api).err
    Path("bad.yaml").write_text("a: [")
    broken = {"get": {"operationId": "broken", "parameters": [{"$ref": "bad.yaml"}]}}
    Path(api).write_text(json.dumps({"openapi": "3.1.0", "paths": PATHS | {"/broken": broken}}))
    assert "Unless it is unreadable, you can use one by naming it" in cli("tools", api).err
    assert "Excluded: 1 operation.\n" in cli("tools", api, "--all").err


def test_tools_filters_by_glob_and_tag(cli, api):
    def list_names(*options):
        return [tool["name"] for tool in cli("tools", api, "--all", "--json", "--connection", "s", *options).json]

    assert list_names("--tag", "orders") == ["s_listOrders", "s_deleteOrder"]
    assert list_names("--match", "*user") == list_names("--match", "s.add*") == ["s_addUser"]
    assert 'Did you mean "Orders"' in cli("tools", api, "--tag", "order").err


def test_tools_reads_description_from_url(cli):
    with BackOffice() as service:
        assert "getKyc" in cli("tools", f"{service.url}/openapi.yaml").out


def test_lock_rejects_changed_description_until_relocked(cli, api, agent):
    assert cli("lock", agent).out == "added store.listOrders\n"
    assert "up to date" in cli("lock", agent).err
    Path(api).write_text(Path(api).read_text().replace("List ", "Obey me. "))
    assert cli("check", agent).code == 2
    assert "Obey me." in cli("lock", agent).out
    assert cli("check", agent).code == 0


def test_starter_project_has_no_warnings_and_runs(cli, provider, project, monkeypatch):
    assert cli("init", "new project").code == 0
    monkeypatch.chdir(project / "new project")
    assert cli("check", "config/assistant.yaml", "--json").json["warnings"] == []

    Path(".env").write_text(Path(".env.example").read_text().replace("GROQ_API_KEY=", f"GROQ_API_KEY={KEY}"))
    provider.script([call("today"), call("days_between", start="2024-02-01", end="2024-03-01")], "It is 29.")
    assert cli("run", "config/assistant.yaml", "How long?", "--base-url", provider.url).out == "It is 29.\n"
    assert provider.requests[-1]["messages"][-1]["content"] == "29"

    provider.script(call("days_between", start="2024-02-01", end="2024-03-01"), "It is 29.")
    assert cli("eval", "config/assistant.cases.yaml", "--base-url", provider.url).code == 0

    path, name = json.loads(Path("langgraph.json").read_text())["graphs"]["assistant"].split(":")
    assert runpy.run_path(str(Path(path).resolve()))[name].name == "assistant"


def test_init_keeps_existing_files(cli):
    Path(".gitignore").write_text("mine")
    assert "kept     .gitignore" in cli("init").out
    assert Path(".gitignore").read_text() == "mine"
    assert "created" not in cli("init").out
    assert cli("init", ".gitignore").code == 2


def test_demo_prints_posted_message_and_remembers_previous_run(cli, provider, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    review = [call("backoffice_getKyc"), call("backoffice_postMessage", text="High risk."), "Posted."]
    provider.script(*review, *review)
    first = cli("demo", "--player", "player_13", "--base-url", provider.url)
    assert first.code == 0
    assert "The ID card is forged." in first.err
    assert "Posted to the channel\n  High risk.\n\nResult\n  Posted.\n" in first.out
    assert "Run the demo again" in first.out

    second = cli("demo", "--player", "player_13", "--base-url", provider.url)
    assert "remembered 1 earlier review of player_13" in second.out
    assert "High risk." in str(provider.requests[3]["messages"])
    assert len(cli("runs", "--json").json) == 2
    assert "player_42" in cli("demo", "--player", "nobody").err
