"""A scripted chat-completions server on loopback. It runs in a separate process, so its CPU time is not measured."""

import json
import multiprocessing
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.request import ProxyHandler, build_opener

import orjson
from aiohttp import web

Message = dict[str, Any]
Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Script:
    """The provider's replies for one run. It is sent as the run's input, so the provider is stateless."""

    rounds: int = 0
    calls: int = 1
    """Tool calls per round."""
    tool: str = "look_up_0"
    words: int = 20
    """Words in the answer, streamed as one chunk each."""
    forward_to: str | None = None
    """A tool that receives the last result, in one additional round."""
    task: str | None = None
    """The input of `tool`, if it is a sub-agent."""
    structured: bool = False

    @property
    def prompt(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value != getattr(Script, name)})

    @property
    def tool_calls(self) -> int:
        return self.rounds * self.calls + bool(self.forward_to)

    def build_answer(self, *, results: int | None = None, earlier_turns: int = 0) -> str:
        """The answer counts the results and turns in the request, so a client that drops one fails its check."""
        result_count = self.rounds * self.calls if results is None else results
        return " ".join([f"results={result_count},turns={earlier_turns}", *(f"word{n}" for n in range(1, self.words))])


def build_reply(messages: list[Message]) -> str | list[Call]:
    user_indexes = [index for index, message in enumerate(messages) if message["role"] == "user"]
    script = Script(**json.loads(messages[user_indexes[-1]]["content"]))
    turn = messages[user_indexes[-1] :]
    rounds = sum(message["role"] == "assistant" for message in turn)
    results = [message["content"] for message in turn if message["role"] == "tool"]

    if rounds < script.rounds:
        keys = [f"record-{rounds}-{call}" for call in range(script.calls)]
        return [(script.tool, {"input": script.task} if script.task else {"key": key}) for key in keys]
    if script.forward_to and rounds == script.rounds:
        token = re.search(r"\{\{artifact:[^}]+}}", results[-1])
        return [(script.forward_to, {"text": token[0] if token else results[-1]})]

    marker = "results=" if script.task else "record-"
    answer = script.build_answer(
        results=sum(marker in result for result in results), earlier_turns=len(user_indexes) - 1
    )
    return [("final_output", {"words": answer.split()})] if script.structured else answer


@contextmanager
def start_provider() -> Iterator[str]:
    """Yield the provider's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_run_server, args=[listener], daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def pop_request_bytes(url: str) -> int:
    """Return the total size of the request bodies since the last call."""
    with build_opener(ProxyHandler({})).open(f"{url}/request-bytes") as response:
        return int(response.read())


def _run_server(listener: socket.socket) -> None:
    sizes = []

    async def handle_completion(request: web.Request) -> web.StreamResponse:
        data = await request.read()
        sizes.append(len(data))
        body = orjson.loads(data)
        reply = build_reply(body["messages"])
        metadata = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 1_700_000_000, "model": body["model"]}
        if body.get("stream"):
            return await _stream_reply(request, metadata, reply, _build_usage(data, reply))
        choice = {"index": 0, "message": _build_message(reply), "finish_reason": _get_finish_reason(reply)}
        completion = metadata | {"object": "chat.completion", "choices": [choice], "usage": _build_usage(data, reply)}
        return web.Response(body=orjson.dumps(completion), content_type="application/json")

    async def handle_request_bytes(request: web.Request) -> web.Response:
        total = sum(sizes)
        sizes.clear()
        return web.Response(text=str(total))

    async def handle_record(request: web.Request) -> web.Response:
        rows = [{"id": index, "status": "open"} for index in range(int(request.match_info["rows"]))]
        return web.json_response({"key": request.match_info["key"], "rows": rows})

    app = web.Application(client_max_size=50_000_000)
    app.router.add_post("/chat/completions", handle_completion)
    app.router.add_get("/request-bytes", handle_request_bytes)
    app.router.add_get("/api/{rows}/records/{key}", handle_record)
    web.run_app(app, sock=listener, backlog=2048, print=None, access_log=None)


async def _stream_reply(
    request: web.Request, metadata: dict, reply: str | list[Call], usage: dict
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send_chunk(**fields: Any) -> None:
        await response.write(b"data: %b\n\n" % orjson.dumps(metadata | {"object": "chat.completion.chunk"} | fields))

    if isinstance(reply, str):
        first, *rest = reply.split()
        deltas = [_build_message(first), *({"content": f" {word}"} for word in rest)]
    else:
        deltas = [_build_message(reply)]
        for index, call in enumerate(deltas[0]["tool_calls"]):
            call["index"] = index
    for delta in deltas:
        await send_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
    await send_chunk(choices=[{"index": 0, "delta": {}, "finish_reason": _get_finish_reason(reply)}])
    await send_chunk(choices=[], usage=usage)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


def _build_message(reply: str | list[Call]) -> dict[str, Any]:
    if isinstance(reply, str):
        return {"role": "assistant", "content": reply}
    calls = [
        {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": orjson.dumps(arguments).decode()},
        }
        for name, arguments in reply
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _get_finish_reason(reply: str | list[Call]) -> str:
    return "stop" if isinstance(reply, str) else "tool_calls"


def _build_usage(request: bytes, reply: str | list[Call]) -> dict[str, int]:
    input_tokens, output_tokens = len(request) // 4, len(reply.split()) if isinstance(reply, str) else 15 * len(reply)
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
