"""Claude accepts a thinking block only after the system prompt, the tools and the messages that preceded it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

from loopwright.core.tool import ToolSpec
from loopwright.models.conversation import PromptMessage
from loopwright.models.schemas import encode_tools
from loopwright.utils.json_values import to_json

THINKING_FIELDS = ("thinking", "reasoning_details")


def has_bound_thinking(fields: dict[str, Any], model: str) -> bool:
    """Whether the provider fields that `model` wrote hold Claude's thinking. A gateway may rename the model."""
    return any(
        "claude" in model.lower() or "anthropic" in str(block.get("format")) or "thinking" in str(block.get("type"))
        for name in THINKING_FIELDS
        for block in fields.get(name, ())
    )


def compute_prefix_digest(messages: Sequence[PromptMessage], tools: tuple[ToolSpec, ...]) -> str:
    return sha256(encode_tools(tools, False) + b"".join(map(_encode_message, messages))).hexdigest()


def drop_stale_thinking(messages: list[PromptMessage], tools: tuple[ToolSpec, ...]) -> list[PromptMessage]:
    """Return `messages` without the thinking whose prefix has changed."""
    if not any(message.prefix_digest for message in messages):
        return messages
    digest, kept = sha256(encode_tools(tools, False)), []
    for message in messages:
        kept.append(message if message.prefix_digest in ("", digest.hexdigest()) else drop_thinking(message))
        digest.update(_encode_message(kept[-1]))
    return kept


def drop_thinking(message: PromptMessage) -> PromptMessage:
    fields = json.loads(message.provider_fields or "{}")
    fields = {name: value for name, value in fields.items() if name not in THINKING_FIELDS}
    return replace(message, provider_fields=to_json(fields) if fields else "", prefix_digest="")


def _encode_message(message: PromptMessage) -> bytes:
    digests = (attachment.digest for attachment in message.attachments)
    return repr((message.role, message.content, message.calls, message.provider_fields, *digests)).encode()
