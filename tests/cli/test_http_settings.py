"""The command line with an `http` connection, and with a variables file."""

from pathlib import Path

HTTP = {
    "base_url": "http://127.0.0.1:9",
    "operations": {"read": {"path": "/notes/{id}", "description": "Read a note."}},
}


def test_check_tools_and_lock_accept_an_http_connection(cli, shop):
    file = shop(connections={"notes": {"http": HTTP}}, tools=["notes.read"])
    assert [tool["name"] for tool in cli("tools", file, "--json").json] == ["notes_read"]
    assert cli("lock", file).code == 0
    assert '"route": "GET /notes/{id}"' in Path(f"{file}.lock").read_text()
    assert cli("check", file).code == 0


def test_variables_file_keeps_identifiers_as_written(cli, shop, provider):
    Path("vars.yaml").write_text("phone: +441234567890\nwallet: 0x00ff\ncommit: 1234e56\napp_version: 3.10\n")
    provider.script("Done.")
    cli("run", shop(instructions="{{phone}} {{wallet}} {{commit}} {{app_version}}"), "go", "--vars", "vars.yaml")
    assert provider.requests[0]["messages"][0]["content"].startswith("+441234567890 0x00ff 1234e56 3.10")
