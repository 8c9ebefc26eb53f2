"""What the loopback provider can send: valid replies, invalid model output and provider errors."""

import json
import re
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

CHARS_PER_TOKEN = 4
_call_numbers = count(1)


def count_tokens(body):
    sent = json.dumps(
        [body.get("input") or body["messages"], body.get("tools", [])], separators=(",", ":"), ensure_ascii=False
    )
    return len(sent.encode()) // CHARS_PER_TOKEN


def get_output_limit(body):
    return body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, handler, provider, body):
        self.handler, self.provider, self.body = handler, provider, body
        self.streams = bool(body.get("stream"))

    def send(self, status, payload, headers=None, content_type="application/json"):
        data = payload.encode() if isinstance(payload, str) else json.dumps(payload).encode()
        self.begin(status, {"Content-Type": content_type, "Content-Length": len(data), **(headers or {})})
        self.handler.wfile.write(data)

    def begin(self, status=200, headers=None):
        self.handler.send_response(status)
        for name, value in (headers or {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}).items():
            self.handler.send_header(name, str(value))
        self.handler.end_headers()

    def write(self, part):
        """One HTTP chunk. An empty one ends the response."""
        data = part.encode() if isinstance(part, str) else part
        self.handler.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, payload, name=None):
        self.write((f"event: {name}\n" if name else "") + f"data: {json.dumps(payload)}\n\n")

    def build_envelope(self, kind, choices, **extra):
        return {
            "id": "chatcmpl-1",
            "object": kind,
            "created": 1,
            "model": self.body["model"],
            "choices": choices,
        } | extra

    def delta(self, delta, finish=None, **extra):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        self.event(self.build_envelope("chat.completion.chunk", [choice], **extra))

    def reset_connection(self):
        self.handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.handler.close_connection = True


@dataclass
class Fault:
    play: Callable[[Exchange], None]


@dataclass
class ScriptedReply:
    """A reply from the model. `usage` is computed from the request unless given; False sends none."""

    content: str | None = None
    calls: list = field(default_factory=list)
    finish: str | None = None
    usage: dict | bool | None = None
    reasoning_details: list | None = None
    reasoning_content: str | None = None
    first_call_fields: dict = field(default_factory=dict)
    pause: float = 0  # Seconds between streamed words.

    def play(self, exchange):
        reply = self._truncate_to(get_output_limit(exchange.body))
        finish = reply.finish or ("tool_calls" if reply.calls else "stop")
        token_usage = self.usage
        if token_usage is None:
            token_usage = usage(count_tokens(exchange.body), max(1, reply._count_chars() // CHARS_PER_TOKEN))
        exchange.provider.billed.append(token_usage)
        if "input" in exchange.body:
            return reply._play_responses_api(exchange, token_usage)
        billing = {"usage": token_usage} if token_usage else {}
        if not exchange.streams:
            choice = {"index": 0, "message": reply.message(), "finish_reason": finish}
            return exchange.send(200, exchange.build_envelope("chat.completion", [choice], **billing))
        reply.start_stream(exchange)
        if exchange.provider.flavour == "groq":
            exchange.delta({}, finish, x_groq={"id": "req_1", **billing})
        else:
            exchange.delta({}, finish)
            if exchange.provider.flavour == "openrouter":
                exchange.delta({"content": ""}, finish, **billing)
            elif exchange.body.get("stream_options", {}).get("include_usage"):
                exchange.event(exchange.build_envelope("chat.completion.chunk", [], **billing))
        exchange.write("data: [DONE]\n\n")
        return exchange.write("")

    def message(self):
        calls = [
            {
                "id": id or f"call_{next(_call_numbers)}",
                "type": "function",
                "function": {"name": name, "arguments": raw},
            }
            for name, raw, id in self.calls
        ]
        calls[:1] = [tool_call | self.first_call_fields for tool_call in calls[:1]]
        optional = {
            "tool_calls": calls,
            "reasoning_details": self.reasoning_details,
            "reasoning_content": self.reasoning_content,
        }
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}

    def start_stream(self, exchange):
        """Everything but the end."""
        exchange.begin()
        if exchange.provider.flavour == "openrouter":
            exchange.write(": OPENROUTER PROCESSING\n\n")
        exchange.delta({"role": "assistant", "content": ""})
        for detail in self.reasoning_details or ():
            for word in _split_words(detail.get("text")):
                exchange.delta({"reasoning_details": [detail | {"text": word, "signature": None}]})
            exchange.delta({"reasoning_details": [{key: detail[key] for key in detail if key != "text"}]})
        for word in _split_words(self.reasoning_content):
            exchange.delta({"content": None, "reasoning_content": word})
        for word in _split_words(self.content):
            exchange.delta({"content": word})
            exchange.provider.closing.wait(self.pause)
        for index, tool_call in enumerate(self.message().get("tool_calls", ())):
            raw = tool_call["function"]["arguments"]
            half = len(raw) if exchange.provider.flavour == "groq" else len(raw) // 2
            first = tool_call | {"index": index, "function": tool_call["function"] | {"arguments": raw[:half]}}
            exchange.delta({"tool_calls": [first]})
            if raw[half:]:
                exchange.delta({"tool_calls": [{"index": index, "function": {"arguments": raw[half:]}}]})

    def _play_responses_api(self, exchange, token_usage):
        output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "ZW5jcnlwdGVk"}]
        if self.content:
            phase = "commentary" if self.calls else "final_answer"
            content = [{"type": "output_text", "text": self.content, "annotations": []}]
            output.append({"type": "message", "id": "msg_1", "role": "assistant", "phase": phase, "content": content})
        for tool_call in self.message().get("tool_calls", ()):
            output.append({"type": "function_call", "id": "fc_1", "call_id": tool_call["id"], **tool_call["function"]})
        status = {None: "completed", "error": "failed"}.get(self.finish, "incomplete")
        reason = "max_output_tokens" if self.finish == "length" else self.finish
        response = {
            "id": "resp_1",
            "object": "response",
            "model": f"{exchange.body['model']}-snapshot",
            "status": status,
            "error": {"code": "server_error", "message": "The model failed."} if status == "failed" else None,
            "incomplete_details": {"reason": reason} if status == "incomplete" else None,
            "output": output,
            "usage": {
                key.replace("prompt", "input").replace("completion", "output"): value
                for key, value in token_usage.items()
            },
        }
        if not exchange.streams:
            return exchange.send(200, response)
        deltas = {"reasoning_summary_text": self.reasoning_content, "output_text": self.content}
        events = [
            {"type": f"response.{name}.delta", "delta": word} for name in deltas for word in _split_words(deltas[name])
        ]
        events += [{"type": "response.output_item.done", "item": item} for item in output]
        exchange.begin()
        for event in (*events, {"type": f"response.{status}", "response": response}):
            exchange.event(event, event["type"])
        return exchange.write("")

    def _count_chars(self):
        return len(self.content or "") + sum(len(name) + len(raw) for name, raw, _ in self.calls)

    def _truncate_to(self, limit):
        if limit is None or self._count_chars() <= limit * CHARS_PER_TOKEN:
            return self
        content = self.content and self.content[: limit * CHARS_PER_TOKEN]
        remaining_chars, calls = limit * CHARS_PER_TOKEN - len(content or ""), []
        for name, raw, id in self.calls:
            if remaining_chars >= len(name):
                calls.append((name, raw[: remaining_chars - len(name)], id))
            remaining_chars -= len(name) + len(raw)
        return replace(self, content=content, calls=calls, finish="length")


def _split_words(content):
    return re.findall(r"\s*\S+|\s+", content or "")


def to_reply(reply):
    if isinstance(reply, str):
        return ScriptedReply(reply)
    if isinstance(reply, list):
        parts = [to_reply(part) for part in reply]
        content = "".join(part.content or "" for part in parts) or None
        return ScriptedReply(content, [tool_call for part in parts for tool_call in part.calls])
    return reply


def usage(input_tokens, output_tokens, *, cached=0, cost=None):
    counts = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    details = {"total_tokens": input_tokens + output_tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    return counts | details | ({} if cost is None else {"cost": cost})


def text(content, **options):
    return ScriptedReply(content, **options)


def call(name, /, **arguments):
    return raw_call(name, json.dumps(arguments))


def raw_call(name, arguments, *, id=None, **options):
    """A call whose arguments are exactly this text."""
    return ScriptedReply(calls=[(name, arguments, id)], **options)


def slow(seconds, reply):
    def play(exchange):
        exchange.provider.closing.wait(seconds)
        to_reply(reply).play(exchange)

    return Fault(play)


# Invalid model output


def cut(reply):
    """`reply`, ended by the token cap."""
    return replace(to_reply(reply), finish="length")


def empty():
    return ScriptedReply("")


def tool_use_failed(generation="", message="Failed to call a function. Please adjust your prompt."):
    body = {"message": message, "type": "invalid_request_error", "code": "tool_use_failed"}
    body["failed_generation"] = generation
    return _create_failure(
        ScriptedReply(),
        lambda exchange: exchange.event({"error": body}, "error"),
        lambda exchange: exchange.send(400, {"error": body}),
    )


# Provider errors


def error(status, message="Something went wrong", *, code=None, retry_after=0, headers=None):
    """By default it asks for no wait, so that tests of retries are quick. With None the client backs off."""
    headers = ({} if retry_after is None else {"retry-after": retry_after}) | (headers or {})
    body = {"error": {"message": message, "type": "invalid_request_error" if status < 500 else "error", "code": code}}
    return Fault(lambda exchange: exchange.send(status, body, headers))


def rate_limit(retry_after=0):
    return error(429, "Rate limit reached. Try again.", code="rate_limit_exceeded", retry_after=retry_after)


def too_large(limit=8000, requested=9000):
    message = f"Request too large for model on tokens per minute (TPM): Limit {limit}, Requested {requested}, please"
    return error(413, f"{message} reduce your message size and try again.", code="rate_limit_exceeded")


def overflow(limit=None, requested=None):
    def play(exchange):
        message = "Please reduce the length of the messages or completion."
        if limit and exchange.provider.flavour != "groq":
            message = f"This model's maximum context length is {limit} tokens. However, you requested {requested}."
        error(400, message, code="context_length_exceeded").play(exchange)

    return Fault(play)


def html_error(status=502):
    return Fault(
        lambda exchange: exchange.send(
            status, "<html><body><h1>Bad gateway</h1></body></html>", content_type="text/html"
        )
    )


def reset():
    return Fault(Exchange.reset_connection)


def stall():
    """Never answers, but keeps the connection busy with comments or white space."""

    def play(exchange):
        exchange.begin()
        while not exchange.provider.closing.wait(0.05):
            exchange.write(": PROCESSING\n\n" if exchange.streams else "\n")
        exchange.reset_connection()

    return Fault(play)


def dropped(reply):
    """`reply` begins; then the stream ends with no finish reason, or the body stops half-way."""
    say = to_reply(reply)
    return _create_failure(
        say,
        lambda exchange: None,
        lambda exchange: exchange.send(200, json.dumps({"choices": [{"message": say.message()}]})[:-9]),
    )


def no_choices():
    return _create_failure(
        ScriptedReply(),
        lambda exchange: exchange.write("data: [DONE]\n\n"),
        lambda exchange: exchange.send(200, {"choices": None}),
    )


def error_in_200(code=502, raw="The upstream provider is overloaded", *, after=""):
    """OpenRouter's way to fail once it has sent its headers."""
    body = {"error": {"code": code, "message": "Provider returned error", "metadata": {"raw": raw}}}
    return _create_failure(
        to_reply(after), lambda exchange: exchange.delta({}, "error", **body), lambda exchange: exchange.send(200, body)
    )


def finish_error(reply):
    return replace(to_reply(reply), finish="error")


def stopped_early(reply):
    """Groq's way to end a stream before the model has finished."""
    stop = {"id": "req_1", "error": "over_capacity"}
    return _create_failure(
        to_reply(reply), lambda exchange: exchange.delta({}, "stop", x_groq=stop), error(498, "Over capacity").play
    )


def _create_failure(start, end_stream, send_whole):
    def play(exchange):
        if not exchange.streams:
            return send_whole(exchange)
        start.start_stream(exchange)
        end_stream(exchange)
        return exchange.write("")

    return Fault(play)
