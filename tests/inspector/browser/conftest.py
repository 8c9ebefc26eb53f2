"""The Inspector in Chromium. Each test runs on SQLite and on PostgreSQL."""

import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import uvicorn

from loopwright.inspector import create_app
from loopwright.storage import open_storage
from support.inspector import TOKEN, run_agent

TIMEOUT_MS = 30_000


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=TIMEOUT_MS)
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def storage(storage_url, project, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_STORAGE", storage_url)
    with closing(open_storage(storage_url, project)) as storage:
        yield storage


@pytest.fixture
def page(browser, project, file, storage):
    """A signed-in page. A script's error or a breach of the content security policy fails the test."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(create_app(project, token=TOKEN), log_config=None, ws="none"))
    base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    with mock.patch.dict(os.environ), browser.new_context(base_url=base_url, timezone_id="Asia/Tokyo") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.goto(f"/?token={TOKEN}")
        page.get_by_text("No runs yet").wait_for()
        yield page
    server.should_exit = True
    thread.join()
    assert errors == []


@pytest.fixture
def run(storage):
    """`run_agent` on another thread, since Playwright runs an event loop on this one."""
    with ThreadPoolExecutor() as pool:
        yield lambda *arguments, **options: pool.submit(run_agent, *arguments, **options).result()
