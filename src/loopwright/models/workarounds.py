"""Changes to a chat-completions request that a server asks for in an HTTP 400. `Transport` retries with each once."""

import re
from collections.abc import Callable
from typing import Any

Payload = dict[str, Any]
Workaround = Callable[[Payload], Payload]

REASONING_REFUSAL = r"tools with reasoning_effort are not supported|set reasoning_effort to .none"
# Google documents this value for a call that another model wrote.
PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def rename_max_tokens(payload: Payload) -> Payload:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in payload.items()}


def disable_reasoning(payload: Payload) -> Payload:
    """GPT-5.6 and later refuse tools at any other effort. An effort that the user set is never replaced."""
    return {"reasoning_effort": "none"} | payload if "tools" in payload and "reasoning" not in payload else payload


def add_reasoning_content(payload: Payload) -> Payload:
    """DeepSeek requires the field even in messages that it did not write."""
    return _map_replies(payload, lambda message: {"reasoning_content": ""} | message)


def remove_reasoning_content(payload: Payload) -> Payload:
    return _map_replies(payload, lambda message: {key: message[key] for key in message if key != "reasoning_content"})


def add_thought_signatures(payload: Payload) -> Payload:
    """Gemini requires a signature on the first call of each reply."""

    def sign_first_call(message: Payload) -> Payload:
        if not (calls := message.get("tool_calls")):
            return message
        return message | {"tool_calls": [{"extra_content": PLACEHOLDER_SIGNATURE} | calls[0], *calls[1:]]}

    return _map_replies(payload, sign_first_call)


def _map_replies(payload: Payload, transform: Workaround) -> Payload:
    messages = [transform(message) if message["role"] == "assistant" else message for message in payload["messages"]]
    return payload | {"messages": messages}


WORKAROUNDS: dict[str, Workaround] = {
    r"Use 'max_completion_tokens'": rename_max_tokens,
    REASONING_REFUSAL: disable_reasoning,
    r"reasoning_content.{0,40}(must be passed back|is missing)|Missing .reasoning_content": add_reasoning_content,
    r"reasoning_content.{0,40}(unsupported|not (permitted|allowed))": remove_reasoning_content,
    r"missing a .?thought_signature": add_thought_signatures,
}


def find_workaround(error_detail: str, payload: Payload) -> Workaround | None:
    """Return the workaround that `error_detail` asks for, unless it would leave the refused `payload` unchanged."""
    matches = (workaround for pattern, workaround in WORKAROUNDS.items() if re.search(pattern, error_detail, re.I))
    return next((workaround for workaround in matches if workaround(payload) != payload), None)
