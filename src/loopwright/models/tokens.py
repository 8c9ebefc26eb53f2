"""Token estimates without a tokenizer. They err on the high side."""

from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters

import orjson

from loopwright.core.tool import ToolSpec
from loopwright.models.conversation import PromptMessage
from loopwright.models.schemas import encode_tools

WORD_BYTES = f"{ascii_letters} ".encode()
# What a chat template adds to a request, to a message, and to a tool call with its result.
REQUEST_OVERHEAD_TOKENS = 100
MESSAGE_OVERHEAD_TOKENS = 10
CALL_OVERHEAD_TOKENS = 45


def estimate_request_tokens(messages: Sequence[PromptMessage], tools: Sequence[ToolSpec]) -> int:
    return REQUEST_OVERHEAD_TOKENS + estimate_message_tokens(*messages) + estimate_tool_tokens(tools)


def estimate_message_tokens(*messages: PromptMessage) -> int:
    calls = [call.name + call.arguments for message in messages for call in message.calls]
    texts = [message.content + message.provider_fields for message in messages]
    overhead = MESSAGE_OVERHEAD_TOKENS * len(messages) + CALL_OVERHEAD_TOKENS * len(calls)
    overhead += sum(attachment.tokens for message in messages for attachment in message.attachments)
    return overhead + _estimate_tokens(orjson.dumps(texts + calls)) if messages else 0


def estimate_tool_tokens(specs: Sequence[ToolSpec]) -> int:
    return _estimate_schema_tokens(tuple(specs)) if specs else 0


@lru_cache(maxsize=128)
def _estimate_schema_tokens(specs: tuple[ToolSpec, ...]) -> int:
    return _estimate_tokens(encode_tools(specs, False))


def _estimate_tokens(data: bytes) -> int:
    """Words tokenize compactly. Digits, punctuation and other scripts do not."""
    dense_bytes = len(data.translate(None, WORD_BYTES))
    return int((len(data) - dense_bytes) / 3.5 + dense_bytes / 1.5) + 1
