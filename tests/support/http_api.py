"""A loopback HTTP server that records raw requests and returns the responses that a test configures."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email import message_from_bytes, policy
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CLOSE_CONNECTION = "hang up"


@dataclass
class RecordedRequest:
    method: str
    target: str
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)

    def parse_parts(self):
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        return [
            (part.get_param("name", header="Content-Disposition"), part.get_filename(), part.get_payload(decode=True))
            for part in message_from_bytes(head + self.body, policy=policy.HTTP).iter_parts()
        ]


@dataclass
class MockResponse:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


class MockAPI(ThreadingHTTPServer):
    """`answers` maps a path to an Answer, HANG_UP, or a function of the request that returns one of these."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answers = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.handle_request
        raise AttributeError(name)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = RecordedRequest(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        answer = self.server.answers.get(self.path.partition("?")[0], MockResponse({"done": True}))
        answer = answer(request) if callable(answer) else answer
        if answer == CLOSE_CONNECTION:
            self.close_connection = True
            return
        content = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(content), **answer.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *args):
        pass
