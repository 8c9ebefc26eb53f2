"""`loopwright inspect` in Chromium."""

import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from loopwright.demo.service import BackOffice
from support.inspector import AGENT_PATH, AGENT_YAML, add_question_tool, click_button, create_project, run_agent
from support.provider import call, stall

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.integration, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]

MARKUP = '</pre></textarea>"><img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def service():
    with BackOffice() as service:
        yield service


@pytest.fixture
def file(project, provider, service, monkeypatch):
    return create_project(project, provider, service, monkeypatch)


@pytest.fixture
def page(browser, file):
    """Signed in by the printed link. A script's error or a breach of the content security policy fails the test."""
    command = [sys.executable, "-c", "from loopwright.cli import main; main()", "inspect", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as inspector:
        try:
            link = inspector.stdout.readline().split()[-1]
            with browser.new_context(base_url=link.partition("?")[0]) as context:
                page, errors = context.new_page(), []
                page.on("pageerror", errors.append)
                page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
                page.on("dialog", lambda dialog: dialog.accept())
                page.goto(link)
                expect(page.get_by_text("No runs yet")).to_be_visible()
                assert "token" not in page.url
                yield page
                assert errors == []
        finally:
            inspector.terminate()


def test_a_live_run_is_watched_step_by_step_and_cancelled(page, file, provider):
    is_watching = threading.Event()

    def reply_once_watched(body):
        is_watching.wait(60)
        return call("backoffice_listDeposits", player_id="player_13")

    file.write_text(AGENT_YAML.replace("tools:\n", "tools:\n  - backoffice.listDeposits\n"))
    provider.script(call("backoffice_getKyc", player_id="player_13"), reply_once_watched, stall())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_agent, file)
        page.get_by_role("link", name="risk").click()
        expect(page.locator("h1")).to_contain_text("Running")
        page.locator(".tool summary").click()
        is_watching.set()

        expect(page.locator(".tool summary b")).to_have_text(["backoffice_getKyc", "backoffice_listDeposits"])
        expect(page.get_by_text("The ID card is forged.")).to_be_visible()
        click_button(page, "Cancel run")
        expect(page.locator("h1")).to_contain_text("Cancelled")
        assert future.result().halted == "cancelled"


def test_a_write_is_edited_and_another_approved_from_the_inbox(page, file, provider, service):
    page.get_by_role("link", name="Approvals").click()
    provider.script(
        [call("backoffice_flagPlayer", player_id=player, reason="Fraud") for player in ("player_13", "player_42")],
        "Both are flagged.",
    )
    with ThreadPoolExecutor() as pool:
        run_id = pool.submit(run_agent, file).result().run_id

    first, second = page.locator(".request").first, page.locator(".request").last
    first.get_by_label("Approve").check()
    second.get_by_label("Edit").check()
    second.get_by_label("reason").fill("Expired passport")
    assert service.flags == []
    click_button(page, "Send decisions")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    page.goto(f"/run?id={run_id}")
    expect(page.locator("h1")).to_contain_text("Complete")
    assert [flag["reason"] for flag in service.flags] == ["Fraud", "Expired passport"]
    page.get_by_role("link", name="Review").click()
    click_button(page, "Good")
    expect(page.get_by_role("button", name="Good", pressed=True)).to_be_visible()
    page.get_by_role("link", name="Make a case").click()
    expect(page.locator("pre")).to_contain_text("Expired passport")


def test_an_agent_is_built_and_run_in_the_editor(page, file, provider):
    page.get_by_role("link", name="Agents").click()
    page.get_by_label("Name").fill("deposits")
    page.get_by_label("Instructions").fill("Sum up the deposits.")
    click_button(page, "Create agent")

    page.get_by_label("Search operations").fill("backoffice deposits")
    expect(page.locator(".operation:visible")).to_have_text([re.compile(r"listDeposits[\s\S]*Read")])
    page.locator(".operation:visible").check()
    page.locator("#tools summary").click()
    click_button(page, "Add a restriction")
    page.get_by_label("Parameter", exact=True).fill("player_id")
    page.get_by_label("Rule", exact=True).select_option("hide")
    page.get_by_label("Value", exact=True).fill("{{player}}")
    page.get_by_label("Must be used").check()
    page.get_by_label("Iterations").fill("99")
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("above Iteration ceiling")
    page.get_by_label("Iterations").fill("4")
    click_button(page, "Save")
    expect(page.get_by_role("status")).to_have_text("Saved.")

    saved = yaml.safe_load(file.with_name("deposits.yaml").read_text())
    restrictions = {"player_id": {"force": "{{player}}", "hide": True}}
    assert saved["tools"] == [{"use": "backoffice.listDeposits", "require_usage": True, "restrictions": restrictions}]
    assert saved["max_iterations"] == 4

    provider.script(call("backoffice_listDeposits"), "16,700 euros.")
    page.get_by_label("Input", exact=True).fill("How much?")
    page.get_by_label("player", exact=True).fill("player_13")
    click_button(page, "Run")
    expect(page.locator("#texts")).to_contain_text("16,700 euros.")
    assert "9500" in provider.requests[-1]["messages"][-1]["content"]


def test_the_editor_changes_only_edited_settings(page, file):
    settings = """untrusted: yes
    repeatable: false
    description: "\\nTwo\\r\\nlines "
    restrictions: {reason: {allow: [1, "a b"]}, player_id: {force: player_7, hide: true}}"""
    before = AGENT_YAML.replace("timeout: 20", settings) + "description: |\n  Two\n  lines\n"
    file.write_text(before)
    page.goto(f"/agent?file={AGENT_PATH}")
    expect(page.locator(".operation :checked")).to_have_count(2)
    page.locator(".operation", has_text="getKyc").uncheck()
    for is_checked in (False, True):
        page.locator(".operation", has_text="flagPlayer").set_checked(is_checked)
    for is_checked in (True, False):
        page.locator(".operation", has_text="closeAccount").set_checked(is_checked)
    click_button(page, "Save")
    expect(page.get_by_role("status")).to_have_text("Saved.")
    assert file.read_text() == before.replace("  - backoffice.getKyc   # Identity\n", "")


def test_model_and_tool_text_stays_text_and_fits_a_phone(page, file, provider):
    file.write_text(AGENT_YAML.replace("Review the player.", repr(MARKUP)))
    provider.script(
        call("backoffice_getKyc", player_id=MARKUP),
        MARKUP * 5,
        call("backoffice_flagPlayer", player_id="x" * 300, reason=MARKUP),
    )
    with ThreadPoolExecutor(1) as pool:
        runs = [f"/run?id={result.run_id}" for result in pool.map(run_agent, [file] * 2, [MARKUP] * 2)]
    page.set_viewport_size({"width": 360, "height": 700})
    for url in ("/", *runs, "/approvals", "/review", "/agents", f"/agent?file={AGENT_PATH}"):
        page.goto(url)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, url


def test_a_page_on_another_loopback_port_cannot_act_with_the_browsers_cookie(page, file, provider, service):
    provider.script(call("backoffice_flagPlayer", player_id="player_13", reason="Fraud"))
    with ThreadPoolExecutor() as pool:
        target = f"{page.url}run/cancel?id={pool.submit(run_agent, file).result().run_id}"
    page.goto(f"{service.url}/flags")
    page.set_content(f'<form method="post" action="{target}"><button>Go</button></form>')
    click_button(page, "Go")
    expect(page.get_by_text("refuses cross-origin requests")).to_be_visible()
    page.goto("/")
    expect(page.locator("tbody")).to_contain_text("Awaiting approval")


def test_a_question_is_answered_from_the_inbox(page, file, provider):
    provider.script(call("ask_country"), "Done.")
    with ThreadPoolExecutor() as pool:
        run_id = pool.submit(run_agent, add_question_tool(file)).result().run_id
    page.goto("/approvals")
    expect(page.get_by_label("Your answer")).to_be_hidden()
    page.get_by_role("radio", name="Answer").check()
    page.get_by_label("Your answer").fill("Malta")
    click_button(page, "Send decision")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    page.goto(f"/run?id={run_id}")
    expect(page.locator("h1")).to_contain_text("Complete")
    assert "Country: Malta" in provider.requests[-1]["messages"][-1]["content"]
