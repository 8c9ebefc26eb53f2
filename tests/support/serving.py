"""A sample project with its mock provider and API, and server processes that run it on loopback."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from support.http_api import MockAPI, MockResponse
from support.provider import Provider, call, raw_call

TOOL_RESULT = "balance-73519"
"""Returned by the read operation, and absent from every final answer."""
EMAIL = "ann@example.com"
DESCRIPTION = "Answers questions about an account."

_NOTE = {"type": "object", "properties": {"note": {"type": "string"}}}
_DESCRIPTION = {
    "openapi": "3.1.0",
    "info": {"title": "Bank", "version": "1"},
    "paths": {
        "/account": {
            "get": {"operationId": "read", "parameters": [{"name": "id", "in": "query", "schema": {"type": "string"}}]}
        },
        "/notes": {
            "post": {"operationId": "post", "requestBody": {"content": {"application/json": {"schema": _NOTE}}}}
        },
    },
}
_GATED = {"policy": {"rules": [{"side_effect": "write", "action": "require_approval"}]}}
AGENTS = {
    "desk": _GATED | {"description": DESCRIPTION},
    "keyed": _GATED | {"memory_key": "{{player}}"},
    "unattended": {"memory_key": "{{player}}"},
    "no_details": {"hide_step_details": True},
    "no_steps": {"show_steps_to_user": False},
    "masked": {"guardrails": {"output": ["pii"]}},
}


def build_reply(body):
    """Follow the command in the input: `read`, `post NOTE`, `call TOOL JSON` or `mail`. Echo any other input."""
    last = body["messages"][-1]
    verb, _, rest = last["content"].partition(" ")
    if last["role"] == "tool":
        return "That is all done."
    if verb == "read":
        return call("bank_read", id="account-90210")
    if verb == "post":
        return call("bank_post", note=rest)
    if verb == "call":
        return raw_call(*rest.split(" ", 1))
    return f"Write to {EMAIL} today." if verb == "mail" else f"You said: {last['content']}"


class SampleProject:
    def __init__(self, directory, provider, api):
        self.directory, self.provider, self.api = directory, provider, api
        (directory / "bank.json").write_text(json.dumps(_DESCRIPTION))
        common = provider.settings | {
            "instructions": "Help.",
            "connections": {"bank": {"openapi": "bank.json", "base_url": api.url}},
            "tools": ["bank.read", "bank.post"],
        }
        lines = ["from loopwright import Agent"]
        for name, settings in AGENTS.items():
            (directory / f"{name}.yaml").write_text(json.dumps(common | settings | {"name": name}))
            lines.append(f"{name} = Agent.from_file({str(directory / name)!r} + '.yaml').graph")
        (directory / "served.py").write_text("\n".join(lines))
        self.write_config()

    def write_config(self, graphs=(), **options):
        graphs = {name: f"./served.py:{name}" for name in AGENTS} | dict(graphs)
        (self.directory / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs, **options}))

    def get_posted_notes(self):
        return [request.json()["note"] for request in self.api.requests if request.method == "POST"]

    def get_last_prompt(self):
        return [message["content"] for message in self.provider.requests[-1]["messages"][1:]]


@contextmanager
def open_project(directory):
    with Provider(build_reply) as provider, MockAPI() as api:
        api.answers["/account"] = MockResponse({"found": TOOL_RESULT})
        yield SampleProject(directory, provider, api)
    assert not provider.refusals


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after timeout={timeout} s."
        time.sleep(0.1)
    return result


class ServerProcess:
    """Runs `command` on a free port of 127.0.0.1, in its own process group."""

    def __init__(self, command, directory, **environment):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log = directory / f"server-{port}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                cwd=directory,
                env=os.environ | {"XDG_CACHE_HOME": str(directory / ".cache")} | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            wait_until(self._is_responding)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _is_responding(self):
        assert self.process.poll() is None, self.output
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/info")
