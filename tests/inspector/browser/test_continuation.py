"""Continuing a halted or failed run from its page, and expired requests in the inbox."""

import time

import pytest

from loopwright import AgentError
from support.inspector import AGENT_YAML, click_button
from support.provider import call, error

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

FLAG = call("backoffice_flagPlayer", player_id="player_13", reason="Fraud")
LOOKUP = call("backoffice_getKyc", player_id="player_7")
UNGATED_YAML = AGENT_YAML.partition("# A person")[0]


def test_halted_run_continues_once_for_each_form(page, file, provider, service, run):
    file.write_text(f"{UNGATED_YAML}max_iterations: 1\n")
    provider.script(FLAG, LOOKUP, "First part.", LOOKUP, FLAG, "Second part.", "All done.")
    run(file, run_id="job")
    stale_page = page.context.new_page()
    for tab in page, stale_page:
        tab.goto("/run?id=job")
    for text, message in ("many", "must be a number"), ("99", "iteration_ceiling"):
        page.get_by_label("Extra iterations").fill(text)
        click_button(page, "Continue")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Extra iterations").fill("1")
    click_button(page, "Continue")
    expect(page.locator("#texts")).to_contain_text("Second part.")

    stale_page.get_by_label("Extra iterations").fill("1")
    click_button(stale_page, "Continue")
    expect(stale_page.get_by_role("alert")).to_contain_text("has changed")
    page.get_by_label("Extra iterations").fill("2")
    click_button(page, "Continue")
    expect(page.locator("h1")).to_contain_text("Complete")
    expect(page.locator("#continue")).to_have_count(0)
    assert len(service.flags) == 1


def test_failed_run_is_retried_and_a_budget_is_raised(page, file, provider, service, run):
    file.write_text(f"{UNGATED_YAML}budget: {{max_tool_calls: 1}}\n")
    provider.script(FLAG, error(401, "Invalid API key"))
    with pytest.raises(AgentError):
        run(file, run_id="job")
    provider.script(LOOKUP, LOOKUP, "All done.")
    page.goto("/run?id=job")
    click_button(page, "Retry")
    page.get_by_label("New total of tool calls").fill("1")
    click_button(page, "Continue")
    expect(page.get_by_role("alert")).to_contain_text("higher max_tool_calls")
    page.get_by_label("New total of tool calls").fill("2")
    click_button(page, "Continue")
    expect(page.locator("h1")).to_contain_text("Complete")
    assert len(service.flags) == 1


def test_expired_request_cannot_be_approved_in_the_inbox(page, file, provider, service, run):
    file.write_text(AGENT_YAML.replace("require_approval", "require_approval, expires_after: 2"))
    provider.script(FLAG, "Not flagged.")
    run(file, run_id="job")
    time.sleep(2)
    page.goto("/approvals")
    expect(page.locator(".request .badge")).to_have_text("Expired")
    expect(page.get_by_role("radio")).to_have_count(0)
    page.locator("[value=reject]").evaluate("input => input.value = 'approve'")  # As from a page loaded in time.
    click_button(page, "End the wait")
    expect(page.get_by_role("alert")).to_contain_text("has expired")

    page.reload()
    click_button(page, "End the wait")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    page.goto("/run?id=job")
    expect(page.locator("#texts")).to_contain_text("Not flagged.")
    assert (service.flags, "expired" in provider.requests[-1]["messages"][-1]["content"]) == ([], True)
