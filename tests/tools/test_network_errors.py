"""What a Python tool's network error means for a write: a plain failure, or an unknown outcome."""

import asyncio
import socket
import struct
import threading
import urllib.request
from contextlib import ExitStack, contextmanager

import aiohttp
import httpx
import httpx2
import pytest
import requests
from langchain_core.tools import ToolException
from langchain_core.tools import tool as langchain_tool

from loopwright import ToolContext, ToolError, tool
from loopwright.testing import call
from loopwright.tools.python import build_python_tool
from support.scripted import create_scripted_agent, get_last_message

TIMEOUT = 0.3


async def post_with_aiohttp(url):
    timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout) as session, session.post(url, raise_for_status=True) as response:
        return await response.read()


async def post_with_async_httpx(url):
    async with httpx.AsyncClient(timeout=TIMEOUT) as client:
        return (await client.post(url)).raise_for_status()


CLIENTS = {
    "urllib": lambda url: urllib.request.urlopen(url, b"", timeout=TIMEOUT).read(),
    "requests": lambda url: requests.post(url, timeout=TIMEOUT).raise_for_status(),
    "httpx": lambda url: httpx.post(url, timeout=TIMEOUT).raise_for_status(),
    "httpx2": lambda url: httpx2.post(url, timeout=TIMEOUT).raise_for_status(),
    "async httpx": lambda url: asyncio.run(post_with_async_httpx(url)),
    "aiohttp": lambda url: asyncio.run(post_with_aiohttp(url)),
}
RESPONSES = {
    "reset": b"",
    "closed": b"",
    "truncated": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx",
    **{status: b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % status for status in (404, 429, 504)},
}


@pytest.fixture(autouse=True)
def bypass_proxies(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def serve_fault(fault):
    def respond():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(RESPONSES[fault])
            if fault == "reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.socket() as listener, ExitStack() as stack:
        listener.bind(("127.0.0.1", 0))
        if fault != "refused":
            listener.listen(0)
        if fault == "connect timeout":  # A full backlog leaves further connection attempts unanswered.
            for _ in range(3):
                filler = stack.enter_context(socket.socket())
                filler.setblocking(False)
                filler.connect_ex(listener.getsockname())
        if fault in RESPONSES:
            threading.Thread(target=respond, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


async def get_flags(function):
    with pytest.raises(ToolError) as raised:
        await build_python_tool(function).call({}, ToolContext("run"))
    return raised.value.passing, raised.value.may_have_run


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("fault", "is_transient", "may_have_run"),
    [
        *((fault, True, True) for fault in ("read timeout", "reset", "closed", "truncated", 504)),
        *((fault, True, False) for fault in ("refused", "connect timeout", 429)),
        (404, False, False),
    ],
)
async def test_network_error_is_classified(client, fault, is_transient, may_have_run):
    with serve_fault(fault) as url:
        assert await get_flags(lambda: CLIENTS[client](url)) == (is_transient, may_have_run)


@pytest.mark.parametrize("client", CLIENTS)
async def test_refused_second_attempt_does_not_hide_a_first_that_was_sent(client):
    def pay():
        try:
            CLIENTS[client](first_url)
        except Exception:
            CLIENTS[client](second_url)

    with serve_fault("reset") as first_url, serve_fault("refused") as second_url:
        assert await get_flags(pay) == (True, True)


def raise_chained(error):
    raise RuntimeError("The payment failed.") from error


def raise_unchained(error):
    raise ToolError("The payment failed.") from None


def raise_grouped(error):
    raise ExceptionGroup("payments", [ValueError(), error])


def raise_tool_exception(error):
    raise ToolException("The payment failed.")


@pytest.mark.parametrize("wrap", [raise_chained, raise_unchained, raise_grouped, raise_tool_exception])
@pytest.mark.parametrize(("fault", "may_have_run"), [("reset", True), ("connect timeout", False)])
async def test_wrapped_error_is_classified_by_its_cause(wrap, fault, may_have_run):
    def pay():
        """Pay."""
        try:
            CLIENTS["requests"](url)
        except requests.RequestException as error:
            wrap(error)

    with serve_fault(fault) as url:
        assert (await get_flags(langchain_tool(pay) if wrap is raise_tool_exception else pay))[1] is may_have_run


@pytest.fixture(params=["run", "graph"])
def execute(request):
    return lambda agent: agent.run("go") if request.param == "run" else agent.graph.invoke({"input": "go"})


@pytest.mark.parametrize(("fault", "expected_attempts"), [("read timeout", 1), ("refused", 2)])
def test_write_is_sent_again_only_if_it_never_arrived(execute, fault, expected_attempts):
    attempts = []

    @tool(side_effect="write")
    def pay():
        attempts.append(url)
        CLIENTS["requests"](url)

    with serve_fault(fault) as url:
        execute(create_scripted_agent(call("pay"), call("pay"), "done", tools=[pay]))
    assert len(attempts) == expected_attempts


def test_idempotent_write_is_not_resent_while_its_thread_is_alive(execute):
    release, threads = threading.Event(), []

    @tool(side_effect="write", idempotent=True, timeout=0.3, retries=1, max_failures=9)
    def save():
        threads.append(threading.current_thread())
        release.wait(30)
        return "saved"

    def finish_first_attempt(messages):
        assert len(threads) == 1 and "still running" in messages[-1].text
        release.set()
        return call("save")

    agent = create_scripted_agent(call("save"), call("save"), finish_first_attempt, "done", tools=[save])
    execute(agent)
    assert len(threads) == 2 and get_last_message(agent).startswith("saved")
