"""A reply before validation: accumulated from a provider's JSON, or read from a chat model's messages."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks

from loopwright.models.conversation import select_provider_fields
from loopwright.models.errors import ModelCallError, parse_error_object
from loopwright.models.providers import TokenUsage
from loopwright.utils.json_values import fix_surrogates, to_json
from loopwright.utils.messages import RawToolCall

FINISH_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
TRUNCATION_REASONS = {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
FAILURE_REASONS = {"error", "insufficient_system_resource", "aborted", "abort", "network_error", "cancelled", "timeout"}
FAILURE_REASONS |= {"repetition", "malformed_model_output", "error_limit", "error_toxic"}  # vLLM, Bedrock, Cohere
MALFORMED_CALL_REASONS = {"malformed_function_call", "malformed_tool_use"}  # Gemini, Bedrock
THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
CACHED_TOKENS_KEYS = ("num_cached_tokens", "prompt_cache_hit_tokens", "cached_tokens")  # Mistral, DeepSeek, Moonshot
RAW_COMPLETION = "raw_completion"
"""The key in `response_metadata` of what LangChain's own fields would repair or lose."""


class Delta(NamedTuple):
    text: str
    reasoning: str


@dataclass
class Completion:
    text: str = ""
    calls: list[RawToolCall] = field(default_factory=list)
    """As the model wrote them: an id, a name or the arguments may be invalid."""
    finish_reasons: set[str] = field(default_factory=set)
    """In lower case. OpenRouter sends its own and the upstream provider's."""
    usage: TokenUsage = field(default_factory=TokenUsage)
    provider_fields: dict[str, Any] = field(default_factory=dict)
    """Opaque fields that must be sent back with this message."""
    response_id: str | None = None
    response_model: str | None = None

    def check_finish_reasons(self) -> None:
        if self.finish_reasons & MALFORMED_CALL_REASONS:
            raise ModelCallError("invalid_tool_call", "the call was malformed")
        if (failures := self.finish_reasons & FAILURE_REASONS) and not self.finish_reasons & TRUNCATION_REASONS:
            raise ModelCallError("transient", f'the reply ended with finish_reason="{min(failures)}"', billed=True)

    def build_message_fields(self, model: str) -> dict[str, Any]:
        """Return the metadata of a LangChain message, from which `read_completion` restores this object."""
        raw = vars(self) | {"finish_reasons": sorted(self.finish_reasons), "usage": asdict(self.usage)}
        metadata = {"model_name": model, "finish_reason": min(self.finish_reasons, default="stop"), RAW_COMPLETION: raw}
        usage_metadata = build_usage_metadata(self.usage.input, self.usage.output)
        if usage_metadata:
            usage_metadata["input_token_details"] = {"cache_read": self.usage.cache_read}
        return {"response_metadata": metadata, "usage_metadata": usage_metadata}


def build_usage_metadata(input_tokens: int | None, output_tokens: int | None) -> Any:
    if input_tokens is None or output_tokens is None:
        return None
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}


def read_completion(parts: Sequence[AIMessage]) -> Completion:
    """Read a chat model's whole message, or the chunks of its stream."""
    if raw := parts[-1].response_metadata.get(RAW_COMPLETION):
        restored = {"finish_reasons": set(raw["finish_reasons"]), "usage": TokenUsage(**raw["usage"])}
        return Completion(**raw | restored)

    chunks = [part for part in parts if isinstance(part, AIMessageChunk)]
    message = add_ai_message_chunks(*chunks) if chunks else parts[-1]
    completion = Completion(str(message.text), _read_calls(message), read_finish_reasons(parts))
    completion.check_finish_reasons()
    for metadata in (part.response_metadata for part in parts):  # Joining chunks would repeat these strings.
        completion.response_id = metadata.get("id") or completion.response_id
        completion.response_model = metadata.get("model_name") or completion.response_model
    if usage := message.usage_metadata:
        details = usage.get("input_token_details", {})
        read, written = details.get("cache_read") or 0, details.get("cache_creation") or 0
        if not read and isinstance(raw_usage := message.response_metadata.get("token_usage"), dict):
            read = parse_usage(raw_usage).cache_read  # ChatMistralAI reports cached tokens only here.
        output = max(usage["output_tokens"], usage["total_tokens"] - usage["input_tokens"])
        reasoning = usage.get("output_token_details", {}).get("reasoning") or output - usage["output_tokens"]
        completion.usage = TokenUsage(usage["input_tokens"], output, read, written, reasoning=reasoning)
    blocks = message.content if isinstance(message.content, list) else []
    thinking = [block for block in blocks if isinstance(block, dict) and block.get("type") in THINKING_BLOCK_TYPES]
    extras = message.additional_kwargs
    completion.provider_fields = select_provider_fields(
        {"thinking": thinking, "additional_kwargs": extras, "reasoning_content": extras.get("reasoning_content")}
    )
    return completion


def read_delta(part: AIMessage) -> Delta:
    """Return the text and the reasoning of a chat model's chunk."""
    is_plain = isinstance(part.content, str) and not part.additional_kwargs
    blocks = () if is_plain else part.content_blocks
    return Delta(
        str(part.text), "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning")
    )


def read_finish_reasons(parts: Sequence[AIMessage]) -> set[str]:
    reasons = [part.response_metadata.get(key) for part in parts for key in FINISH_REASON_KEYS]
    # The Responses API.
    reasons += [(part.response_metadata.get("incomplete_details") or {}).get("reason") for part in parts]
    return _normalize_finish_reasons(*reasons)


def _normalize_finish_reasons(*reasons: Any) -> set[str]:
    """Gemini's compatible endpoint joins two in one, as in "content_filter: RECITATION"."""
    return {name.strip() for reason in reasons if reason for name in str(reason).lower().split(":")}


def _read_calls(message: AIMessage) -> list[RawToolCall]:
    """Return the calls with their arguments as the model wrote them, wherever the integration kept that text."""
    if isinstance(message, AIMessageChunk) and (chunks := message.tool_call_chunks):
        return [RawToolCall(chunk["id"] or "", chunk["name"] or "", chunk["args"] or "") for chunk in chunks]
    # orjson would write NaN as null, and so repair a call that must be refused.
    valid = [(call, to_json(call["args"])) for call in message.tool_calls]
    # Empty arguments are valid, but a call that the integration could not parse must not run.
    invalid = [(call, call["args"] or "?") for call in message.invalid_tool_calls]
    return [RawToolCall(call["id"] or "", call["name"] or "", arguments) for call, arguments in (*valid, *invalid)]


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    extra_content: dict[str, Any] = field(default_factory=dict)


class CompletionBuilder:
    """Accumulates one chat-completions body, or the chunks of a stream."""

    def __init__(self) -> None:
        self.finish_reasons: set[str] = set()
        self.text_fragments: list[str] = []
        self._calls: list[_PartialCall] = []
        self._calls_by_index: dict[Any, _PartialCall] = {}
        self._reasoning_details: list[dict[str, Any]] = []
        self._details_by_index: dict[Any, dict[str, Any]] = {}
        self._reasoning_content: list[str] = []
        self._fields: dict[str, Any] = {}
        self._usage = TokenUsage()
        self._identity: list[str | None] = [None, None]
        self._pending_text: list[str] = []
        self._pending_reasoning: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not (self.finish_reasons or self.text_fragments or self._calls)

    @property
    def is_truncated(self) -> bool:
        return not self.finish_reasons.isdisjoint(TRUNCATION_REASONS)

    def build_completion(self) -> Completion:
        text = fix_surrogates("".join(self.text_fragments))
        calls = [RawToolCall(call.id, call.name, "".join(call.fragments)) for call in self._calls]
        fields = self._fields | {"reasoning_details": self._reasoning_details}
        if self._reasoning_content:
            fields["reasoning_content"] = "".join(self._reasoning_content)
        if any(call.extra_content for call in self._calls):
            fields["call_extra_content"] = [call.extra_content for call in self._calls]
        return Completion(
            text, calls, self.finish_reasons, self._usage, select_provider_fields(fields), *self._identity
        )

    def take_delta(self) -> Delta | None:
        """Return what was added since the previous call, if anything."""
        delta = Delta("".join(self._pending_text), "".join(self._pending_reasoning))
        self._pending_text, self._pending_reasoning = [], []
        return delta if any(delta) else None

    def add_payload(self, payload: dict[str, Any]) -> None:
        """Add a whole response or one chunk."""
        groq_fields = payload.get("x_groq") or {}
        choice = (payload.get("choices") or [{}])[0]
        if usage := payload.get("usage") or groq_fields.get("usage") or choice.get("usage"):
            self._usage = parse_usage(usage)
        if reason := choice.get("finish_reason"):
            self.finish_reasons |= _normalize_finish_reasons(reason, choice.get("native_finish_reason"))
        # After "length", an error only reports the call that was cut off.
        if (error := payload.get("error") or groq_fields.get("error") or choice.get("error")) and not self.is_truncated:
            raise parse_error_object(error)
        if not self._identity[1]:
            self._add_identity(payload)

        part, is_delta = choice.get("delta") or choice.get("message") or {}, bool(choice.get("delta"))
        for call in part.get("tool_calls") or ():
            self._add_call(call, is_delta=is_delta)
        if len(part) > 1 or "content" not in part:  # Most chunks hold nothing but content.
            self._add_reasoning(part, is_delta=is_delta)
        text = part.get("content") or part.get("refusal") or ""
        if not isinstance(text, str):  # Mistral's reasoning models send a list of blocks.
            thoughts = [item for block in text if block["type"] == "thinking" for item in block.get("thinking", ())]
            self._pending_reasoning += [item.get("text", "") if isinstance(item, dict) else item for item in thoughts]
            text = "".join(block["text"] for block in text if block["type"] == "text")
        self._add_text(text)

    def _add_identity(self, payload: dict[str, Any]) -> None:
        self._identity = [value if isinstance(value := payload.get(key), str) else None for key in ("id", "model")]

    def _add_text(self, text: str) -> None:
        if text:
            self.text_fragments.append(text)
            self._pending_text.append(text)

    def _add_reasoning(self, part: dict[str, Any], *, is_delta: bool) -> None:
        details = part.get("reasoning_details") or ()
        for detail in details:
            self._add_reasoning_detail(detail, is_delta=is_delta)
        if isinstance(content := part.get("reasoning_content"), str):
            self._reasoning_content.append(content)
        if extra_content := part.get("extra_content"):
            self._fields["extra_content"] = extra_content
        # A gateway may send the same text in more than one of these.
        detail_text = "".join(detail.get("text") or detail.get("summary") or "" for detail in details)
        if isinstance(reasoning := content or part.get("reasoning") or detail_text, str):
            self._pending_reasoning.append(reasoning)

    def _add_call(self, part: dict[str, Any], *, is_delta: bool) -> None:
        function = part.get("function") or {}
        call_id, name = str(part.get("id") or ""), str(function.get("name") or "")
        call = self._calls_by_index.get(part.get("index")) if is_delta else None
        # Some servers give every call the same index, or none. Then only a new id or name shows where one begins.
        if call is None or (name and call.name and (name != call.name or call_id not in ("", call.id))):
            call = self._calls_by_index[part.get("index")] = _PartialCall()
            self._calls.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.extra_content |= part.get("extra_content") or {}
        if (arguments := function.get("arguments")) is not None:
            is_text = isinstance(arguments, str)
            call.fragments.append(arguments if is_text else json.dumps(arguments, ensure_ascii=False))

    def _add_reasoning_detail(self, part: dict[str, Any], *, is_delta: bool) -> None:
        detail = self._details_by_index.get(identity := (part.get("type"), part.get("index")))
        # An encrypted block arrives whole, and two of them may share an index.
        if not is_delta or detail is None or "data" in part:
            self._reasoning_details.append(dict(part))
            self._details_by_index.setdefault(identity, self._reasoning_details[-1])
            return
        for key, value in part.items():
            if value:
                detail[key] = (detail.get(key) or "") + value if key in ("text", "summary") else value


def parse_usage(usage: dict[str, Any]) -> TokenUsage:
    """Read the usage of chat completions or of the Responses API."""
    input_tokens = _parse_count(usage.get("prompt_tokens", usage.get("input_tokens")))
    output_tokens = _parse_count(usage.get("completion_tokens", usage.get("output_tokens")))
    input_details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    output_details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    unlisted_tokens = 0
    # Gemini and xAI bill reasoning as output, but count it only in the total.
    if input_tokens is not None and (total := _parse_count(usage.get("total_tokens"))):
        unlisted_tokens = max(total - input_tokens - (output_tokens or 0), 0)
        output_tokens = (output_tokens or 0) + unlisted_tokens
    mistral_details = usage.get("prompt_token_details") or {}
    cached_counts = [details.get("cached_tokens") for details in (input_details, mistral_details)]
    cached_counts += map(usage.get, CACHED_TOKENS_KEYS)
    cost = usage.get("cost") if isinstance(usage.get("cost"), int | float) else None
    if cost is not None and usage.get("is_byok"):  # Then OpenRouter's figure is only its fee.
        cost += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return TokenUsage(
        input_tokens,
        output_tokens,
        next(filter(None, map(_parse_count, cached_counts)), 0),
        _parse_count(input_details.get("cache_write_tokens")) or 0,
        cost if cost is not None and 0 <= cost < 2**32 else None,
        _parse_count(output_details.get("reasoning_tokens")) or unlisted_tokens,
    )


def _parse_count(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**32 else None
