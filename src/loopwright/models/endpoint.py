"""One chat model with its limits and its price: builds its prompts and validates its replies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import ensure_config

from loopwright.core.events import ResponseMetadata
from loopwright.core.model import ChatRequest, ModelResponse
from loopwright.core.result import Usage
from loopwright.core.tool import ToolSpec
from loopwright.models import reading, thinking
from loopwright.models.attachments import get_profile_key, omit_unreadable
from loopwright.models.completion import (
    TRUNCATION_REASONS,
    Completion,
    Delta,
    read_completion,
    read_delta,
    read_finish_reasons,
)
from loopwright.models.context_trimming import (
    DEFAULT_OUTPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    TokenLimits,
    count_trimmed_results,
    trim_messages,
)
from loopwright.models.conversation import (
    PORTABLE_CALL_ID,
    CallIdAllocator,
    PromptMessage,
    assemble_messages,
    normalize_turns,
)
from loopwright.models.errors import ModelCallError
from loopwright.models.providers import ModelPricing, ProviderProfile, find_model_info
from loopwright.models.rate_limiter import RateLimiter, get_rate_limiter
from loopwright.models.tokens import estimate_request_tokens
from loopwright.settings.provider import Price, ProviderSettings
from loopwright.utils.attachments import PDF, Attachment
from loopwright.utils.secrets import SecretRedactor, is_secret_name

OnDelta = Callable[[Delta], None]


@dataclass(slots=True)
class Prompt:
    """A request that was normalized for one model, and trimmed to its limits."""

    messages: list[PromptMessage]
    tools: tuple[ToolSpec, ...]
    input_tokens: int
    """An estimate."""
    output_tokens: int
    call_ids: CallIdAllocator
    trimmed_result_count: int


class Endpoint(ABC):
    chat: Any
    """The LangChain chat model, once `prepare_endpoint` has returned."""
    call_id_pattern = PORTABLE_CALL_ID
    key_setting: str
    profile: ProviderProfile

    def __init__(
        self, name: str, provider: str, settings: ProviderSettings, prices: Mapping[str, Price], secrets: SecretRedactor
    ) -> None:
        self.name, self.provider, self._settings = name, provider, settings
        self.pricing = ModelPricing(prices.get(name))
        self.context_window: int | None = None
        self.cooldown_until = 0.0
        self.base_url: str | None = None
        self._max_output_tokens, self._secrets = settings.max_output_tokens, secrets
        for header, value in settings.model_settings.get_headers().items():
            if is_secret_name(header):
                secrets.add(value.removeprefix("Bearer "))
        # Reasoning is signed by the model that wrote it, and any other model refuses it.
        self.source = f"{provider}:{name}"
        self._credentials: tuple[str, ...] = ()
        self._reset_limits()

    @property
    def account(self) -> Hashable:
        """Equal for endpoints that share credit, once `prepare_endpoint` has returned."""
        return self.provider, self.base_url, self._credentials

    @cached_property
    def rate_limiter(self) -> RateLimiter:
        return get_rate_limiter((self.account, self.name))  # Providers limit each model separately.

    def load_model_info(self) -> None:
        """Find the price and the context window. Blocks."""
        self.pricing.listed = find_model_info(self.name, self.provider, self.base_url)
        self.context_window = self.pricing.listed.context_window if self.pricing.listed else None

    def prepare_endpoint(self) -> None:
        """Do whatever must precede the first call. Blocks."""
        self.load_model_info()
        self._reset_limits()

    def build_prompt(self, request: ChatRequest, refused: Collection[Attachment] = ()) -> Prompt:
        """`refused` are attachments to leave out. Raises ModelCallError if a required one cannot be sent."""
        if time.monotonic() > self.limits.expires_at:
            self._reset_limits()
        call_ids = CallIdAllocator(self.call_id_pattern)
        turns = normalize_turns(request, call_ids, self.source)
        omit_unreadable(turns, lambda attachment: attachment not in refused and self._can_read(attachment))
        output_tokens = self.limits.output
        if request.max_output_tokens is not None:
            output_tokens = max(min(output_tokens, request.max_output_tokens), 1)
        tokens_to_trim = 0
        # Assembly changes the size, so one pass may not trim enough. Each further pass is more aggressive.
        for trim_factor in range(1, 6):
            trimmed = trim_messages(turns, tokens_to_trim) if tokens_to_trim else turns
            messages = assemble_messages(request, trimmed, strict_turns=self.profile.strict_turns)
            input_tokens = estimate_request_tokens(messages, request.tools)
            if (excess := self.limits.count_excess_tokens(input_tokens, output_tokens)) <= 0:
                break
            tokens_to_trim += excess * trim_factor
        output_tokens = self.limits.clamp_output_tokens(input_tokens, output_tokens)
        trimmed_count = 0 if trimmed is turns else count_trimmed_results(turns[-1], trimmed[-1])
        messages = thinking.drop_stale_thinking(messages, tools := tuple(request.tools))
        return Prompt(messages, tools, input_tokens, output_tokens, call_ids, trimmed_count)

    async def generate_completion(self, prompt: Prompt, on_delta: OnDelta | None, callbacks: Any) -> Completion:
        """Make one attempt, streamed if there is an `on_delta`. Raises ModelCallError."""
        messages = [message.to_langchain() for message in prompt.messages]
        # The graph feeds stream_mode="messages" itself, once guardrails have seen the text.
        config = ensure_config({"tags": ["nostream"], "callbacks": callbacks})
        chat = self._restore_fields(self._bind_chat(prompt.tools, prompt.output_tokens), messages)
        if not (on_delta or self._would_stream(config["callbacks"])):
            return read_completion([await chat.ainvoke(messages, config)])
        parts: list[AIMessage] = []
        try:
            async for part in chat.astream(messages, config):
                parts.append(part)
                if on_delta:
                    on_delta(read_delta(part))
        except Exception:
            if not read_finish_reasons(parts) & TRUNCATION_REASONS:  # The error only reports the truncated call.
                raise
        return read_completion(parts)

    def build_response(self, completion: Completion, request: ChatRequest, prompt: Prompt) -> ModelResponse:
        """Validate `completion`. Raises ModelCallError if its finish reason reports a failure."""
        completion.check_finish_reasons()
        tokens = completion.usage
        has_cost = self.provider == "openrouter" and tokens.reported_cost is not None
        cost = tokens.reported_cost if has_cost else self.pricing.compute_cost(tokens)
        usage = Usage(tokens.input, tokens.output, cost)
        metadata = ResponseMetadata(
            self.base_url,
            completion.response_id,
            completion.response_model,
            tuple(sorted(completion.finish_reasons)),
            tokens.cache_read,
            tokens.cache_write,
            tokens.reasoning,
        )
        create_response = partial(
            reading.create_response,
            self.name,
            usage,
            provider=self.provider,
            metadata=metadata,
            trimmed_result_count=prompt.trimmed_result_count,
        )
        if reading.is_truncated(completion, prompt.output_tokens):
            self.limits.record_truncation(prompt.output_tokens)
            return create_response(problem=reading.TRUNCATED_REPLY, truncated=True)
        if problem := reading.find_problem(completion, request):
            return create_response(problem=problem)
        origin = {"source": self.source}
        if thinking.has_bound_thinking(completion.provider_fields, self.name):
            origin["prefix_digest"] = thinking.compute_prefix_digest(prompt.messages, prompt.tools)
        message, invalid_calls = reading.build_message(completion, request, prompt.call_ids, origin)
        return create_response(message, invalid_calls=invalid_calls)

    def suggest_fix(self, error: ModelCallError) -> str:
        return error.suggest_fix(self.key_setting)

    @abstractmethod
    def _bind_chat(self, tools: tuple[ToolSpec, ...], output_tokens: int) -> Any:
        """Return the chat model with these tools and this output token limit."""

    def _can_read(self, attachment: Attachment) -> bool:
        """A model that has no LangChain profile is tried."""
        if self.provider == "local" or (self.provider == "groq" and attachment.mime_type == PDF):
            return False
        return (getattr(self.chat, "profile", None) or {}).get(get_profile_key(attachment)) is not False

    def _restore_fields(self, chat: Any, messages: list[BaseMessage]) -> Any:
        """Return `chat`, bound to send any provider fields of `messages` that its integration would drop."""
        return chat

    def _would_stream(self, callbacks: Any) -> bool:
        """Whether `ainvoke` would stream. It would then join the chunks, and complete a truncated call as valid."""
        run_manager = SimpleNamespace(handlers=getattr(callbacks, "handlers", callbacks) or ())
        is_streaming = getattr(self.chat, "streaming", False)
        return bool(is_streaming or self.chat._should_stream(async_api=True, run_manager=run_manager))

    def _reset_limits(self) -> None:
        configured = self._max_output_tokens
        self.limits = TokenLimits(
            configured or DEFAULT_OUTPUT_TOKENS, configured or MAX_OUTPUT_TOKENS, self.context_window
        )
