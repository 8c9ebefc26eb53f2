import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from loopwright.evals import run_cases
from loopwright.storage import RunRecord
from support.inspector import AGENT_YAML, click_button, run_agent
from support.provider import call, text, usage

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

TOOLS = '''
import os
import time
from pathlib import Path
from typing import Annotated

from pydantic import Field

from loopwright import ToolError, tool

@tool(side_effect="write")
def wire() -> str:
    """Wire money. The first attempt kills the process."""
    with open("wired", "a") as log:
        log.write("once")
    return os._exit(1) if os.environ.get("CRASH") else "Wired."

@tool(side_effect="write")
def notify() -> str:
    """Notify, with an unknown outcome."""
    raise ToolError("The connection was reset.", may_have_run=True)

@tool(side_effect="destructive")
def refund(amount: Annotated[int, Field(le=100)]) -> str:
    """Refund."""
    Path("refunded").write_text(str(amount))
    return "Refunded."

@tool(side_effect="read")
def wait() -> str:
    """Wait."""
    Path("waiting").touch()
    time.sleep(20)
'''
LEAD_YAML = "instructions: Lead.\nbase_url: ${PROVIDER_URL}\napi_key: ${PROVIDER_KEY}\ntools: [agent: risk.yaml]"
GOOD_CALL = call("backoffice_getKyc", player_id="player_7")
INVALID_CALL = call("backoffice_getKyc")


@pytest.fixture
def tools_file(file, project):
    (project / "desk.py").write_text(TOOLS)
    tools = "".join(f"  - desk:{name}\n" for name in ("wire", "notify", "refund", "wait"))
    file.write_text(AGENT_YAML.replace("tools:\n", f"tools:\n{tools}").partition("# A person")[0])
    return file


def store_run(storage, id, **fields):
    storage.runs.start(RunRecord(id, "risk", id, **{"status": "finished", **fields}))


def get_figure(page, title):
    return page.locator(".charts section", has_text=title).locator(".large")


def expect_outcomes(page, *outcomes):
    expect(page.locator(".breakdown li")).to_have_text(list(outcomes))


def test_the_error_rate_counts_invalid_calls_and_those_of_sub_agents(page, file, provider, run):
    file.with_name("lead.yaml").write_text(LEAD_YAML)
    provider.script(INVALID_CALL, GOOD_CALL, "Done.")
    run(file)
    provider.script(
        call("risk", input="Check"),
        INVALID_CALL,
        GOOD_CALL,
        call("backoffice_getKyc", player_id="player_13"),
        "Done.",
        "Done.",
    )
    run(file.with_name("lead.yaml"))
    for agent, expected in ("risk", "50.0%"), ("lead", "25.0%"):
        page.goto(f"/?agent={agent}")
        expect(get_figure(page, "Tool error rate")).to_have_text(expected)


def test_cancelling_asks_first_and_a_cancelled_step_is_no_error(page, tools_file, provider):
    provider.script(GOOD_CALL, call("wait"))
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_agent, tools_file)
        page.get_by_role("link", name="risk").click()
        expect(page.locator(".tool b")).to_have_text(["backoffice_getKyc", "wait"])
        with page.expect_event("dialog") as dialog:
            page.once("dialog", lambda dialog: dialog.dismiss())
            click_button(page, "Cancel run")
        assert "cannot be resumed" in dialog.value.message
        page.wait_for_timeout(1000)
        assert not future.done()
        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, "Cancel run")
        expect(page.locator(".tool .badge")).to_have_text(["Cancelled"])
    page.goto("/")
    expect(get_figure(page, "Tool error rate")).to_have_text("0.0%")


def test_paused_and_crashed_runs_are_counted_and_the_charts_follow_the_list(page, storage):
    for index in range(4):
        store_run(storage, f"killed-{index}", status="running")
    for index in range(2):
        store_run(storage, f"paused-{index}", status="paused", halted="awaiting_approval", iterations=3, cost_usd=1.0)
    page.goto("/?outcome=running")
    expect_outcomes(page, "Crashed 4")
    page.goto("/")
    expect_outcomes(page, "Crashed 4", "Awaiting approval 2")
    expect(get_figure(page, "Steps per run")).to_have_text("3.0")

    page.get_by_label("Search runs").fill("half typed")
    store_run(storage, "new", cost_usd=0.5)
    expect_outcomes(page, "Crashed 4", "Awaiting approval 2", "Complete 1")
    expect(get_figure(page, "Cost")).to_have_text("$2.50")
    expect(page.get_by_label("Search runs")).to_have_value("half typed")
    page.goto("/approvals")
    expect(page.locator("#crashed a")).to_have_count(4)


def test_a_doubtful_write_is_never_shown_as_complete(page, tools_file, provider, run):
    provider.script(call("notify"), "Notified.")
    run(tools_file)
    page.goto("/?outcome=complete")
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.goto("/")
    expect_outcomes(page, "Doubtful write 1")
    page.get_by_role("link", name="risk").click()
    expect(page.locator("h1 .badge")).to_have_text(["Doubtful write"])
    expect(page.locator("#head")).to_contain_text("notify may or may not have taken effect")


@pytest.mark.parametrize(
    ("choice", "outcome", "step_states"),
    [
        ("It took effect", "Complete", ["Confirmed by a person"]),
        ("Do not send it", "Doubtful write", ["Outcome unknown"]),
    ],
)
def test_a_crashed_write_is_one_step_without_the_downtime(
    page, tools_file, provider, project, choice, outcome, step_states
):
    provider.script(*[call("wire"), "Wired."] * 2)
    script = f"import os, loopwright; os.environ['CRASH'] = '1'; loopwright.Agent.from_file({str(tools_file)!r})"
    assert subprocess.run([sys.executable, "-c", f"{script}.run('Go', run_id='r')"]).returncode == 1
    crashed_at = time.time()
    page.goto("/run?id=r")
    page.wait_for_timeout(3000)
    downtime = time.time() - crashed_at
    click_button(page, "Resume")
    page.get_by_role("radio", name=choice).check()
    click_button(page, "Send decision")

    expect(page.locator("h1 .badge")).to_have_text([outcome])
    expect(page.locator("details.tool")).to_have_count(1)
    expect(page.locator("details.tool .badge")).to_have_text(step_states)
    expect(page.locator(".note b")).to_have_text(["Resumed after a crash", "Waited for a person"])
    length, unit = page.locator(".ticks span").last.inner_text().split()
    assert unit == "ms" or float(length) < downtime
    assert (project / "wired").read_text() == "once"

    page.get_by_role("link", name="Make a case").click()
    (cases_file := project / "config/evals/case.yaml").parent.mkdir()
    cases_file.write_text(page.locator("pre").inner_text())
    with ThreadPoolExecutor() as pool:
        assert (report := pool.submit(run_cases, cases_file).result()).passed, report


def test_an_invalid_edit_is_reported_and_survives_sending_another_card(page, tools_file, provider, project, run):
    provider.script(call("refund", amount=10), call("refund", amount=20), "Done.", "Done.")
    tools_file.write_text(tools_file.read_text() + 'memory_key: "{{account}}"\n')
    for user in "ann", "bob":
        run(tools_file, user=user, variables={"account": f"{user}-account"})
    page.goto("/approvals")
    anns_card, bobs_card = (page.locator(".approval", has_text=f"memory {user}-account") for user in ("ann", "bob"))
    expect(anns_card).to_contain_text("for ann")
    anns_card.get_by_label("Edit").check()
    anns_card.get_by_label("amount").fill("500")
    anns_card.get_by_role("button").click()
    expect(anns_card.get_by_role("alert")).to_contain_text("100")

    bobs_card.get_by_label("Reject").check()
    bobs_card.get_by_role("button").click()
    expect(bobs_card).to_have_count(0)
    expect(anns_card.get_by_label("amount")).to_have_value("500")
    assert not (project / "refunded").exists()
    anns_card.get_by_label("amount").fill("50")
    anns_card.get_by_role("button").click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    page.goto("/")
    expect_outcomes(page, "Complete 2")
    assert (project / "refunded").read_text() == "50"


def test_runs_are_found_by_key_user_id_and_input(page, file, provider, run, storage):
    file.write_text(f'{AGENT_YAML}memory_key: "{{{{account}}}}"\n')
    provider.script(lambda request: "Done.")
    run(file, "Où est ma\nCOMMANDE à 100%?", user="ann@example.com", variables={"account": 7}, run_id="job-first")
    run(file, {"account": "acme_eu"}, user="bob", run_id="job-second")
    page.reload()
    for query, user in {"ACME_": "bob", "ann@": "ann", "job-sec": "bob", "ma commande À": "ann", "%": "ann"}.items():
        page.get_by_label("Search runs").fill(query)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_text([re.compile(f"for {user}.* memory ")])
        expect_outcomes(page, "Complete 1")
    storage.forget([("risk", "acme_eu")])
    for query in "acme", "bob":
        page.goto(f"/?q={query}")
        expect(page.get_by_text("No run matches")).to_be_visible()


def test_a_time_range_is_paged_both_ways(page, storage):
    start = datetime(2026, 5, 1, tzinfo=UTC).timestamp()
    for index in range(130):
        store_run(storage, f"{index:03}", started_at=start + 60 * index, request={"input": f"#{index}"})
    page.reload()
    page.get_by_label("From").fill("2026-05-01T09:10")  # Tokyo is 9 hours ahead of UTC.
    page.get_by_label("Until").fill("2026-05-01T11:00")
    click_button(page, "Search")
    expect_outcomes(page, "Complete 110")
    for link, first, last in ("Older", 69, 20), ("Older", 19, 10), ("Newer", 69, 20), ("Newer", 119, 70):
        page.get_by_role("link", name=link).click()
        expect(page.locator("tbody td:first-child .muted")).to_have_text([f"#{i}" for i in range(first, last - 1, -1)])
    expect(page.get_by_role("link", name="Newer")).to_have_count(0)
    expect(page.get_by_label("From")).to_have_value("2026-05-01T09:10")


def test_the_review_sample_survives_back_and_its_count_follows_the_marks(page, storage):
    for index in range(60):
        store_run(storage, f"run-{index}", request={"input": f"Input {index}"})
    page.get_by_role("link", name="Review").click()
    expect(inputs := page.locator(".sample pre")).to_have_count(5)
    sample = inputs.all_inner_texts()
    page.get_by_role("button", name="Bad").first.click()
    expect(page.get_by_role("link", name="1 marked bad")).to_be_visible()
    page.locator(".sample h2 a").last.click()
    expect(page.locator("h1")).to_contain_text("risk")
    page.go_back()
    expect(inputs).to_have_text(sample)
    click_button(page, "Draw again")
    expect(inputs).not_to_have_text(sample)


def test_a_selection_survives_the_updates_of_a_live_run(page, file, provider):
    is_selected = threading.Event()
    provider.script(GOOD_CALL, lambda request: is_selected.wait(60) and "Done.")
    with ThreadPoolExecutor() as pool:
        pool.submit(run_agent, file)
        page.get_by_role("link", name="risk").click()
        page.locator(".tool.ok summary").click()
        page.locator(".tool pre").last.select_text()
        is_selected.set()
        expect(page.locator("#texts")).to_contain_text("Done.")
    assert "All documents are valid." in page.evaluate("getSelection().toString()")


def test_a_sub_agents_row_shows_its_tokens_and_cost(page, file, provider, run):
    file.with_name("lead.yaml").write_text(LEAD_YAML)
    provider.script(call("risk", input="Check"), text("Checked.", usage=usage(20_000, 345)), "Done.")
    page.goto(f"/run?id={run(file.with_name('lead.yaml')).run_id}")
    expect(page.locator("details.agent .extra")).to_have_text(["20,345", re.compile(r"\$0\.00[1-9]")])
