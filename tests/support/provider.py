"""A chat-completions server on loopback that refuses invalid requests, as the real ones do.

    from support.provider import call, text, error

    def test_it(provider):
        provider.script(call("lookup", id=1), [call("a"), call("b")], error(503), "The answer.")
        result = Agent(instructions="...", tools=[...], **provider.settings).run("Go")
        assert provider.requests[-1]["messages"][-1]["role"] == "tool"

A reply is a string, `text(...)`, `call(...)`, a list of calls, a fault (see support/replies.py, all importable from
here), or a function of the request's body that returns one of these. Each request takes the next reply; a function as
the last item answers all the rest. Replies stream if the request asks. `provider.flavour` is "groq" (the default),
"openrouter" or "openai": set it before reading `provider.settings`. `provider.requests` holds the bodies of the
accepted requests, and `provider.billed` their usage. The fixture fails a test that leaves anything in
`provider.refusals`: an invalid request, or one past the end of the script. Outside pytest: `with Provider() as p`.
"""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.replies import (
    Exchange,
    ScriptedReply,
    call,
    count_tokens,
    cut,
    dropped,
    empty,
    error,
    error_in_200,
    finish_error,
    get_output_limit,
    html_error,
    no_choices,
    overflow,
    rate_limit,
    raw_call,
    reset,
    slow,
    stall,
    stopped_early,
    text,
    to_reply,
    too_large,
    tool_use_failed,
    usage,
)
from support.strictness import ModelFamily, find_request_error, find_responses_error

__all__ = [
    "KEY",
    "Provider",
    "ScriptedReply",
    "call",
    "cut",
    "dropped",
    "empty",
    "error",
    "error_in_200",
    "finish_error",
    "html_error",
    "no_choices",
    "overflow",
    "rate_limit",
    "raw_call",
    "reset",
    "slow",
    "stall",
    "stopped_early",
    "text",
    "too_large",
    "tool_use_failed",
    "usage",
]

KEY = "sk-loopback-0123456789"


class Provider:
    def __init__(self, *replies, flavour="groq"):
        self.flavour = flavour
        self.api_key = KEY  # None accepts any caller.
        self.context_window = None  # A larger request, output cap included, overflows.
        self.tokens_per_minute = None  # A larger request, output cap included, gets Groq's 413.
        self.requests_per_second = None  # More in any second get a 429 with `retry-after: 1`.
        self.family = ModelFamily()  # See support/strictness.py.
        self.extra_fields = set()  # Request fields that this server accepts beyond its flavour's.
        self.rate_limited_count = 0
        self._accept_times = []
        self.requests = []
        self.headers = []
        self.billed = []
        self.oversized = []
        self.refusals = []
        self.closing = threading.Event()
        self._replies = list(replies)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def settings(self):
        """The keywords that point an Agent here."""
        return {"provider": self.flavour, "base_url": self.url, "api_key": KEY}

    def script(self, *replies):
        """Replace the replies still to come. Takes them one by one; a list is one reply with several calls."""
        self._replies = list(replies)
        return self

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _select_reply(self, path, headers, body):
        is_responses_api = self.flavour == "openai" and path.endswith("/v1/responses")
        if not (is_responses_api or path.endswith("/v1/chat/completions")):
            return error(404, f"Unknown request URL: POST {path}", code="unknown_url")
        if self.api_key and headers.get("Authorization") != f"Bearer {self.api_key}":
            return error(401, f"Invalid API Key: {headers.get('Authorization')}", code="invalid_api_key")
        if is_responses_api:
            reason = find_responses_error(body)
        else:
            reason = find_request_error(body, self.flavour, self.family, self.extra_fields)
        if reason:
            return self._refuse_request(reason)
        size = count_tokens(body) + (get_output_limit(body) or 0)
        for limit, fault in ((self.tokens_per_minute, too_large), (self.context_window, overflow)):
            if limit and size > limit:
                self.oversized.append(body)
                return fault(limit, size)
        with self._lock:
            if self._is_over_rate_limit():
                self.rate_limited_count += 1
                return rate_limit(1)
            self.requests.append(body)
            self.headers.append(headers)
            if not self._replies:
                return self._refuse_request(f"the script has no reply for request {len(self.requests)}")
            is_repeating = len(self._replies) == 1 and callable(self._replies[0])
            reply = self._replies[0] if is_repeating else self._replies.pop(0)
        try:
            reply = to_reply(reply(body) if callable(reply) else reply)
            return self.family.sign_reply(reply, body) if isinstance(reply, ScriptedReply) else reply
        except Exception as failure:
            return self._refuse_request(f"the script raised {failure!r}")

    def _is_over_rate_limit(self):
        if self.requests_per_second is None:
            return False
        now = time.monotonic()
        self._accept_times = [accept_time for accept_time in self._accept_times if accept_time > now - 1]
        if len(self._accept_times) >= self.requests_per_second:
            return True
        self._accept_times.append(now)
        return False

    def _refuse_request(self, reason):
        self.refusals.append(reason)
        return error(400, reason)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # A cancelled run disconnects.
            super().handle()

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        body, provider = json.loads(data), self.server.provider
        provider._select_reply(self.path, self.headers, body).play(Exchange(self, provider, body))

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with Provider() as server:
        yield server
    assert not server.refusals, f"The provider refused: {server.refusals}"
