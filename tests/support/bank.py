"""A bank on loopback whose transfers cannot be undone, its agents, and processes in which to run them."""

import json
import multiprocessing
import threading
from http.client import HTTPConnection
from urllib.parse import parse_qsl, urlsplit

from loopwright import Agent
from loopwright.testing import ScriptedModel
from support.descriptions import parameter, write_description
from support.http_api import MockAPI, MockResponse

TOKEN = "bank-token-5f2c9e71"

# Each process is forked from one that has made the slow imports, and that has no threads.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["pytest", "genai_prices.data", "loopwright.agent", "loopwright.testing", "loopwright.tools.openapi"]
)


class Bank(MockAPI):
    """`paid` lists the payees in order. `faults` holds what to do about the next transfers, in place of a plain 200."""

    def __init__(self):
        self.paid, self.keys, self.faults = [], [], []
        self._connections = 0
        self._changed = threading.Condition()
        super().__init__()
        self.answers = {"/transfers": self._transfer, "/paid": lambda _: MockResponse(self.paid)}
        arguments = [parameter("to", required=True), parameter("memo")]
        write_description(
            {
                "/transfers": {"post": {"operationId": "pay", "parameters": arguments}},
                "/paid": {"get": {"operationId": "paid"}},
                "/account": {"delete": {"operationId": "close"}},
            }
        )

    def _transfer(self, request):
        def pay():
            self.paid.append(dict(parse_qsl(urlsplit(request.target).query))["to"])
            return MockResponse({"receipt": len(self.paid)})

        self.keys.append(request.headers["Idempotency-Key"])
        return self.faults.pop(0)(pay) if self.faults else pay()

    def process_request(self, *arguments):
        self._count(1)
        super().process_request(*arguments)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self._count(-1)

    def _count(self, change):
        with self._changed:
            self._connections += change
            self._changed.notify_all()

    def wait_until_idle(self):
        """A dead process's last request may still be on its way. Connections are accepted in order."""
        fetch_payees(self.url)
        with self._changed:
            assert self._changed.wait_for(lambda: not self._connections, 30)


def fetch_payees(url):
    connection = HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("GET", "/paid")
        return json.load(connection.getresponse())
    finally:
        connection.close()


def create_teller(url, *replies, pay=None, **settings):
    """An agent with `bank_pay` and `bank_paid`. `pay` holds further settings for the first."""
    bank = {"openapi": "api.json", "base_url": url, "auth": {"type": "bearer", "token": TOKEN}}
    defaults = {
        "name": "teller",
        "instructions": "Pay.",
        "model": ScriptedModel(replies),
        "connections": {"bank": bank},
        "tools": [{"use": "bank.pay", **(pay or {})}, "bank.paid"],
    }
    return Agent(**defaults | settings)


def script_by_index(*replies):
    """Select the reply by the number of earlier ones in the conversation, so that any process can continue it."""
    return lambda messages: replies[sum(message.type == "ai" for message in messages)]


def start_process(target, *arguments):
    process = processes.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process
