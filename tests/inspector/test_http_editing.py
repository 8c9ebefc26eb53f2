import re

from support.inspector import AGENT_PATH

AGENT_YAML = """\
instructions: Keep notes.
connections:
  notes:
    http:
      base_url: http://127.0.0.1:9
      operations:
        read: {path: "/notes/{path}"}
        add: {method: POST, path: /notes, description: Add a note., body: {title: string}}
tools:
  - {use: notes.read, multi_segment: [path]}
"""


def test_editor_lists_and_adds_operations_of_an_http_connection(client, file):
    file.write_text(AGENT_YAML)
    page = client.get("/agent", params={"file": AGENT_PATH}).text
    form = {"version": re.search(r'name="version" value="(\w+)"', page)[1], "add": "notes.add"}
    client.post("/agent/save", params={"file": AGENT_PATH}, data=form).raise_for_status()
    assert file.read_text() == AGENT_YAML + "  - notes.add\n"
