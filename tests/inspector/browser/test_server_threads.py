import re
import sys
import time

import pytest
from langgraph_sdk import get_sync_client

from support.inspector import AGENT_PATH, click_button
from support.provider import call
from support.serving import ServerProcess, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

SERVE = [sys.executable, "-c", "from loopwright.cli import main; main()", "serve", AGENT_PATH]


def test_an_invalid_edit_is_reported_and_cancelling_ends_the_thread(page, project, file, provider, service):
    file.write_text(file.read_text().replace("timeout: 20", "restrictions: {reason: {allow: [Fraud]}}"))
    provider.script(call("backoffice_flagPlayer", player_id="player_13", reason="Fraud"))
    with ServerProcess(SERVE, project) as server, get_sync_client(url=server.url) as client:
        thread_id = client.threads.create()["thread_id"]
        client.runs.wait(thread_id, "risk", input={"input": "Go"})
        page.goto(re.search(r"Inspector: (\S+)", server.output)[1])
        page.get_by_role("link", name="risk").click()
        page.get_by_label("Edit").check()
        page.get_by_label("reason").fill("Other")
        click_button(page, "Send decision")
        expect(page.get_by_role("alert")).to_contain_text("still open")

        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, "Cancel run")
        expect(page.locator("h1")).to_contain_text("Cancelled")
        wait_until(lambda: client.threads.get(thread_id)["status"] == "idle")
        state = client.threads.get_state(thread_id)
        assert (state["values"]["halted"], state["interrupts"], service.flags) == ("cancelled", [], [])


def test_question_is_answered_and_expired_waits_are_ended_on_a_server(page, project, file, provider, service):
    file.write_text(
        file.read_text().replace("require_approval", "require_approval, expires_after: 3") + "ask_user: true"
    )
    flag = call("backoffice_flagPlayer", player_id="player_13", reason="Fraud")
    provider.script(*[call("ask_user", question=text) for text in ("Who?", "Why?")], flag, "Expired.", flag, "Again.")
    with ServerProcess(SERVE, project) as server, get_sync_client(url=server.url) as client:
        thread_id = client.threads.create()["thread_id"]
        [interrupt] = client.runs.wait(thread_id, "risk", input={"input": "Go"})["__interrupt__"]
        edit = {"name": "ask_user", "args": interrupt["value"]["action_requests"][0]["args"] | {"answer": "player_13"}}
        client.runs.wait(
            thread_id, "risk", command={"resume": {"decisions": [{"type": "edit", "edited_action": edit}]}}
        )
        assert provider.requests[-1]["messages"][-1]["content"] == "player_13"

        page.goto(re.search(r"Inspector: (\S+)", server.output)[1])
        page.get_by_role("link", name="Approvals").click()
        page.get_by_label("Answer", exact=True).check()
        page.get_by_label("Your answer").fill("Fraud")
        click_button(page, "Send decision")
        wait_until(lambda: len(provider.requests) == 3)
        time.sleep(4)
        assert client.runs.wait(thread_id, "risk")["output"] == "Expired."

        client.runs.wait(thread_id, "risk", input={"input": "Again"})
        time.sleep(3)
        page.reload()
        click_button(page, "End the wait")
        wait_until(lambda: client.threads.get_state(thread_id)["values"]["output"] == "Again.")
        assert service.flags == []
