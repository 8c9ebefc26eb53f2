import json
import re

import pytest
import yaml

from loopwright.cli.starter import create_project
from support.inspector import AGENT_PATH, AGENT_YAML, click_button
from support.provider import KEY, call

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

GLOB_YAML = AGENT_YAML.replace("  - backoffice.getKyc   # Identity\n", "").replace(
    "use: backoffice.flagPlayer\n    timeout: 20", "use: backoffice.*\n    restrictions: {player_id: {force: player_7}}"
)


def open_editor(page, path=AGENT_PATH):
    page.goto(f"/agent?file={path}")
    expect(page.get_by_text("Reading the connection")).to_have_count(0)


def save(page):
    click_button(page, "Save")
    expect(page.get_by_role("status")).to_contain_text("Saved.")


def expect_refusal(page, message):
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text(message)


def get_setting(parent, key):
    return parent.locator(f'[data-setting="{key}"]').first


def add_row(parent, label, name=None):
    """Add a row to the collection `label`, and return the row."""
    button = parent.get_by_role("button", name=f"Add to {label}").last
    button.click()
    row = button.locator("xpath=../../div[@class='item'][last()]")
    if name:
        row.get_by_label(f"Name in {label}").first.fill(name)
    return row


def get_operation(page, name):
    return page.locator(".operation", has_text=name).get_by_role("checkbox")


def write_api(file, operations):
    paths = {f"/{name}": {"get": {"operationId": name, **operation}} for name, operation in operations.items()}
    file.with_name("api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    connection = '  api: {openapi: api.json, base_url: "${BACKOFFICE_URL}"}\n'
    file.write_text(AGENT_YAML.replace("connections:\n", f"connections:\n{connection}"))


def test_an_agent_made_from_the_starter_gets_tools_and_every_kind_of_setting(page, project, provider):
    create_project(project)
    starter = project / "config/assistant.yaml"
    starter.write_text(starter.read_text() + "base_url: ${PROVIDER_URL}\napi_key: ${PROVIDER_KEY}\n")
    (project / "checks.py").write_text(
        "from loopwright import tool\n\n@tool\ndef check(days: int, kind: str) -> dict:\n"
        "    return {'success': days > 0, 'message': 'Count again.'}\n"
    )
    page.goto("/agents")
    page.get_by_label("Name").fill("planner")
    page.get_by_label("Instructions").fill("Plan.")
    page.get_by_label("Connections and model from").select_option("config/assistant.yaml")
    click_button(page, "Create agent")

    for source in "tools.dates:days_between", "assistant.yaml":
        get_operation(page, source).check()
    page.get_by_label("Input field").fill("Trip: {{trip}}")
    page.get_by_label("Warning", exact=True).fill("Finish now.")
    page.get_by_label("Use parallel tool calling").uncheck()
    page.get_by_label("Hide step details").check()
    page.get_by_label("Final output prompt tries").fill("1")
    page.get_by_label("Validator", exact=True).select_option("checks:check")
    add_row(page, "Information tools", "now").get_by_label("Tool", exact=True).select_option("tools.dates:today")
    add_row(page, "Fields", "days").get_by_label("Type").first.select_option("integer")
    kind = add_row(page, "Fields", "kind")
    kind.get_by_label("Type").first.select_option("string")
    kind.get_by_label("Allowed values").first.fill("work\n007\n5")
    stops = add_row(page, "Fields", "stops")
    stops.get_by_label("Required").uncheck()
    stops.get_by_label("Type").first.select_option("array")
    get_setting(stops, "items").get_by_label("Type").select_option("object")
    add_row(get_setting(stops, "items"), "Fields", "city").get_by_label("Type").first.select_option("string")
    rule = add_row(page, "Rules")
    rule.get_by_label("Action").select_option("require_approval")
    rule.get_by_label("Tool", exact=True).fill("assistant")
    save(page)

    stop_schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    expected = {
        "tools": [{"python": "tools.dates:days_between"}, {"agent": "assistant.yaml"}],
        "input_field": "Trip: {{trip}}",
        "warning_threshold_message": "Finish now.",
        "use_parallel_tool_calling": False,
        "hide_step_details": True,
        "final_output_prompt_tries": 1,
        "validator": {"python": "checks:check"},
        "default_information_tools": {"now": {"tool": {"python": "tools.dates:today"}}},
        "policy": {"rules": [{"action": "require_approval", "tool": ["assistant"]}]},
        "output_schema": {
            "type": "object",
            "properties": {
                "days": {"type": "integer"},
                "kind": {"type": "string", "enum": ["work", "007", "5"]},
                "stops": {"type": "array", "items": stop_schema},
            },
            "required": ["days", "kind"],
        },
    }
    content = (project / "config/planner.yaml").read_text()
    assert {key: yaml.safe_load(content).get(key) for key in expected} == expected
    save(page)
    assert (project / "config/planner.yaml").read_text() == content

    provider.script(call("final_output", days=0, kind="work"), call("final_output", days=3, kind="work"))
    page.get_by_label("trip", exact=True).fill("Malta")
    click_button(page, "Run")
    expect(page.locator("#texts")).to_contain_text('"days": 3')
    assert "Trip: Malta" in str(provider.requests[0]) and "Count again." in str(provider.requests[1])


def test_edits_are_applied_to_a_file_that_changed_on_disk(page, file):
    open_editor(page)
    page.get_by_label("Instructions").fill("Mine.")
    page.locator("#tools summary").last.click()
    page.locator("#tools .tool").last.get_by_label("Retries").fill("0")
    theirs = AGENT_YAML.replace("tools:\n", "tools:\n  - backoffice.listFlags\n").replace("timeout: 20", "timeout: 5")
    file.write_text(theirs)
    expect_refusal(page, "has changed since")
    assert file.read_text() == theirs
    click_button(page, "Apply my edits to the newer file")
    expect(page.get_by_role("status")).to_have_text("Saved.")
    expected = theirs.replace("timeout: 5\n", "timeout: 5\n    retries: 0\n").replace("Review the player.", "Mine.")
    assert file.read_text().split() == expected.split()


def test_a_mistyped_template_is_refused_by_its_fields_name(page, file):
    open_editor(page)
    page.get_by_label("Instructions").fill("Help {{customer name}} with {{order_id}.")
    expect_refusal(page, "Instructions: '{{customer name}}' is not a template")
    page.get_by_label("Instructions").fill('Reply like {"a": {"b": 1}}.')
    page.get_by_label("Memory key").fill("{customer}")
    expect_refusal(page, re.compile(r"^Memory key: .*\{\{customer\}\}"))
    page.get_by_label("Memory key").fill("{{customer}}")
    page.locator('[name="budget.max_tokens"]').fill("0")
    expect_refusal(page, "Budget, Max tokens: should be greater than 0")
    assert file.read_text() == AGENT_YAML
    page.locator('[name="budget.max_tokens"]').fill("")
    save(page)


def test_an_allow_list_that_the_schema_rejects_is_refused(page, file):
    schemas = {"state": {"type": "string", "enum": ["sold", "open"]}, "count": {"type": "integer"}}
    write_api(file, {"find": {"parameters": [{"name": n, "in": "query", "schema": s} for n, s in schemas.items()]}})
    open_editor(page)
    get_operation(page, "find").check()
    (card := page.locator("#tools .tool").last).locator("summary").click()
    card.get_by_role("button", name="Add a restriction").click()
    card.get_by_label("Rule").select_option("allow")
    for parameter, values in ("state", "sould"), ("count", "1, 2"):
        card.get_by_label("Parameter", exact=True).fill(parameter)
        card.get_by_label("Value", exact=True).fill(values)
        expect_refusal(page, values)
    card.get_by_label("Value", exact=True).fill("1\n2")
    save(page)


def test_a_globs_operations_are_ticked_can_be_excluded_and_keep_its_restriction(page, file, provider, run):
    file.write_text(GLOB_YAML)
    open_editor(page)
    expect(get_operation(page, "getKyc")).to_be_checked()
    get_operation(page, "listDeposits").uncheck()
    get_operation(page, "closeAccount").check()
    page.locator(".operation", has_text="flagPlayer").get_by_role("button", name="Name it").click()
    save(page)
    expect(page.get_by_text("Reading the connection")).to_have_count(0)
    expect(get_operation(page, "listDeposits")).not_to_be_checked()

    provider.script("Done.")
    run(file)
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in provider.requests[0]["tools"]}
    assert "backoffice_listDeposits" not in tools
    for name in "getKyc", "closeAccount", "flagPlayer":
        assert set(tools[f"backoffice_{name}"]["properties"]["player_id"]["enum"]) - {None} == {"player_7"}
    get_operation(page, "listDeposits").check()
    save(page)
    assert "listDeposits" not in file.read_text()


def test_a_description_keeps_its_lines(page, file):
    file.write_text(f"{AGENT_YAML}description: |\n  First line\n  Second line\n")
    open_editor(page)
    description = page.get_by_label("Description", exact=True)
    description.fill(description.input_value().replace("First", "1st"))
    save(page)
    assert yaml.safe_load(file.read_text())["description"] == "1st line\nSecond line"


def test_a_second_click_on_the_same_spot_unticks_and_removing_a_saved_tool_asks_first(page, file):
    open_editor(page)
    (checkbox := get_operation(page, "listDeposits")).scroll_into_view_if_needed()
    box = checkbox.bounding_box()
    for expected_count in 3, 2:
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        expect(page.locator(".operation :checked")).to_have_count(expected_count)
    for answer, expected_count in ("dismiss", 2), ("accept", 1):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        page.get_by_role("button", name="Remove", exact=True).first.click()
        expect(page.locator(".operation :checked")).to_have_count(expected_count)


def test_an_operation_of_a_large_api_is_found_by_its_description(page, file):
    operations = {f"op{index}": {"summary": f"Create an organization issue {index}"} for index in range(873)}
    parameters = [{"name": name, "in": "query", "schema": {"type": "string"}} for name in ("owner", "repo")]
    write_api(file, operations | {"issuesNew": {"summary": "Create an issue", "parameters": parameters}})
    open_editor(page)
    page.get_by_label("Search operations").fill("Create an issue")
    page.locator(".operation:visible").check()
    page.locator("#tools summary").last.click()
    click_button(page, "Add a restriction")
    expect(page.locator("#parameters option")).to_have_text(["owner", "repo"])


def test_try_it_keeps_its_input_offers_sub_agents_variables_and_reads_a_new_key(page, file, project, provider):
    file.with_name("helper.yaml").write_text("instructions: Help in {{language}}.")
    settings = AGENT_YAML.replace("PROVIDER_KEY", "LATE_KEY").replace("tools:\n", "tools:\n  - agent: helper.yaml\n")
    file.write_text(f'{settings}memory_key: "{{{{account}}}}"\n')
    provider.script(lambda request: "Noted.")
    open_editor(page)
    values = {"Input": "I am Ann", "language": "French", "account": "7"}
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("Title").fill("Risk")
    save(page)
    for label, value in values.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    click_button(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("LATE_KEY is not set")

    (project / ".env").write_text(f"LATE_KEY={KEY}\n")
    expect(page.get_by_text("A dry run reads the memory and adds nothing")).to_be_visible()
    page.get_by_label("Dry run").uncheck()
    for _ in range(2):
        click_button(page, "Run")
        expect(page.locator("h1")).to_contain_text("Complete")
        open_editor(page)
    assert str(provider.requests[-1]["messages"]).count("I am Ann") == 2


def test_an_unavailable_connection_does_not_block_the_rest(page, file):
    connection = "  broken: {mcp: {command: no-such-program}}\n"
    settings = AGENT_YAML.replace("connections:\n", f"connections:\n{connection}")
    file.write_text(settings.replace("tools:\n", "tools:\n  - broken.search\n"))
    open_editor(page)
    expect(page.locator(".operations")).to_contain_text("no-such-program")
    page.get_by_label("Instructions").fill("Edited.")
    get_operation(page, "listFlags").check()
    save(page)
    expect(page.get_by_role("status")).to_contain_text("were not checked")
    saved = yaml.safe_load(file.read_text())
    assert (saved["instructions"], saved["tools"][::3]) == ("Edited.", ["broken.search", "backoffice.listFlags"])
