"""The model as the graph sees it: one response for each request, after retries and fallbacks, or a ProviderError."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from hashlib import sha256

from loopwright.core.errors import ConfigError, ProviderError
from loopwright.core.model import CallOptions, ChatRequest, ModelResponse
from loopwright.core.result import Usage
from loopwright.models.attachments import list_refused
from loopwright.models.completion import Delta
from loopwright.models.conversation import PORTABLE_CALL_ID, CallIdAllocator, assemble_messages, normalize_turns
from loopwright.models.endpoint import Endpoint, Prompt
from loopwright.models.errors import ModelCallError
from loopwright.models.langchain_endpoint import ChatModelEndpoint, IntegrationEndpoint
from loopwright.models.provider_endpoint import LocalEndpoint, ProviderEndpoint
from loopwright.models.rate_limiter import RateLimiter
from loopwright.models.reading import create_response, describe_refused_call
from loopwright.models.thinking import drop_thinking
from loopwright.models.tokens import estimate_request_tokens
from loopwright.settings.provider import BUILT_IN_PROVIDERS, Price, ProviderSettings
from loopwright.utils.attachments import Attachment
from loopwright.utils.json_values import fix_surrogates
from loopwright.utils.secrets import SecretRedactor

MAX_RETRIES = 4
MAX_RATE_LIMIT_RETRIES = 8
MAX_TRIMS = 8
BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 20.0
MAX_DELAY_WITH_FALLBACK_SECONDS = 20.0
MIN_LOGGED_DELAY_SECONDS = 10.0
# For this long after its retries ran out, a model is tried last, so that an outage does not slow every step.
COOLDOWN_SECONDS = 60

logger = logging.getLogger("loopwright.models")


class Model:
    def __init__(self, settings: ProviderSettings, *, prices: Mapping[str, Price], secrets: SecretRedactor) -> None:
        self._settings, self._prices, self._secrets = settings, prices, secrets
        fallbacks = map(settings.resolve_fallback, settings.fallback_models)
        self._endpoints = list(map(self._create_endpoint, (settings, *fallbacks)))
        self._primary = self._endpoints[0]
        self._ready: Future[None] | None = None
        self.name = self._primary.name
        self.provider, self.base_url = self._primary.provider, self._primary.base_url

    @property
    def context_window(self) -> int | None:
        """The tokens that a request may hold, once `ensure_ready` has returned. Lower after a context overflow."""
        return self._primary.limits.total

    @property
    def max_output_tokens(self) -> int:
        """The highest output token limit that the next request may have."""
        return max(endpoint.limits.output for endpoint in self._endpoints)

    def with_name(self, name: str) -> "Model":
        """Return another model at the same URL, with the same key."""
        if name == self.name:
            return self
        # For a local model a name is a download or a path, which is not for a caller to choose.
        if type(self._primary) not in (ProviderEndpoint, IntegrationEndpoint) or self.provider == "huggingface":
            raise ConfigError(f'This agent runs on "{self.name}", and a caller cannot change that. Leave model unset.')
        return Model(self._settings.model_copy(update={"model": name}), prices=self._prices, secrets=self._secrets)

    def estimate_input_tokens(self, request: ChatRequest) -> int:
        """Estimate the tokens of `request` before trimming, erring on the high side."""
        turns = normalize_turns(request, CallIdAllocator(PORTABLE_CALL_ID), source=None)
        return estimate_request_tokens(assemble_messages(request, turns, strict_turns=False), request.tools)

    def get_price(self) -> Price | None:
        """Return the highest price among the model and its fallbacks, or None if any is unknown. May block."""
        prices = [price for endpoint in self._load_endpoints() if (price := endpoint.pricing.get_max_price())]
        if len(prices) < len(self._endpoints):
            return None
        return Price(input=max(price.input for price in prices), output=max(price.output for price in prices))

    def get_largest_context_window(self) -> int | None:
        """Return the largest window among the model and its fallbacks, or None if any is unknown. May block."""
        windows = [endpoint.context_window for endpoint in self._load_endpoints()]
        return max(filter(None, windows)) if all(windows) else None

    def _load_endpoints(self) -> list[Endpoint]:
        for endpoint in self._endpoints:
            if endpoint.context_window is None:
                endpoint.load_model_info()
        return self._endpoints

    async def ensure_ready(self) -> None:
        """Check the key, load the price list and start a local model. After a failure, the next call tries again."""
        ready = self._ready
        if ready is None or (ready.done() and ready.exception()):
            ready = self._ready = Future()
            ready.set_running_or_notify_cancel()  # One cancelled run must not cancel it for the others.
            # A daemon, unlike a pool's thread, lets Ctrl-C end the process in the middle of a download.
            threading.Thread(target=self._prepare_endpoints, args=(ready,), daemon=True).start()
        elif ready.done():
            return
        await asyncio.wrap_future(ready)

    async def generate_response(self, request: ChatRequest, options: CallOptions) -> ModelResponse:
        await self.ensure_ready()
        call = _ModelCall(request, options)
        now = time.monotonic()
        endpoints = sorted(self._endpoints, key=lambda endpoint: endpoint.cooldown_until > now)
        failures = []
        while endpoints:
            endpoint = endpoints.pop(0)
            try:
                return await call.call_with_retries(endpoint, has_fallback=bool(endpoints))
            except ModelCallError as error:
                if error.kind == "invalid_tool_call":
                    problem = describe_refused_call(error.detail, request)
                    return create_response(endpoint.name, Usage(), problem=problem, provider=endpoint.provider)
                advice = endpoint.suggest_fix(error)
                failures.append(f"{endpoint.name} on {endpoint.provider} failed ({error}): {advice}")
                if error.is_out_of_credit:  # The other models of the account have none either.
                    endpoints = [other for other in endpoints if other.account != endpoint.account]
                elif error.kind == "permanent" and endpoint is self._primary:
                    break  # A fallback would hide a misconfiguration.
                if error.kind == "transient" or (error.is_out_of_credit and endpoints):
                    endpoint.cooldown_until = time.monotonic() + COOLDOWN_SECONDS
        raise ProviderError(self._secrets.redact("; then ".join(failures)) + ".", billed=call.has_unreported_charge)

    def _create_endpoint(self, settings: ProviderSettings) -> Endpoint:
        if not isinstance(settings.model, str | None):
            return ChatModelEndpoint(settings, self._prices, self._secrets)
        if settings.provider not in BUILT_IN_PROVIDERS:
            return IntegrationEndpoint(settings, self._prices, self._secrets)
        endpoint_class = LocalEndpoint if settings.provider == "local" else ProviderEndpoint
        endpoint = endpoint_class(settings, self._prices, self._secrets)
        if settings.base_url and settings.base_url != self._settings.base_url:
            endpoint.source += f"@{sha256(settings.base_url.encode()).hexdigest()[:8]}"  # One id at two servers.
        return endpoint

    def _prepare_endpoints(self, ready: Future[None]) -> None:
        try:
            for endpoint in self._endpoints:
                endpoint.prepare_endpoint()
        except BaseException as error:
            ready.set_exception(error)
        else:
            ready.set_result(None)


class _ModelCall:
    """The attempts at one request, on every endpoint that is tried."""

    def __init__(self, request: ChatRequest, options: CallOptions) -> None:
        self._request, self._options = request, options
        self.has_unreported_charge = self._has_emitted_text = False

    async def call_with_retries(self, endpoint: Endpoint, *, has_fallback: bool) -> ModelResponse:
        """Back off after a transient error, and trim a prompt that is too large. Raises the last ModelCallError."""
        retry_count = trim_count = 0
        omitted: list[Attachment] = []
        prompt = endpoint.build_prompt(self._request)
        limiter = endpoint.rate_limiter
        while True:
            if limiter.is_limiting:
                await _wait_for_slot(limiter, MAX_DELAY_WITH_FALLBACK_SECONDS if has_fallback else None)
            sent_at = limiter.record_request()
            try:
                return await self._make_attempt(endpoint, prompt, retry_count)
            except ModelCallError as error:
                self.has_unreported_charge = error.billed or self._has_emitted_text
                self._withdraw_text()
                endpoint.limits.record_error(error, prompt.input_tokens, prompt.output_tokens)
                suspects = list_refused(error, prompt.messages)
                omitted += (optional := [attachment for attachment in suspects if not attachment.is_required])
                refused, prompt = prompt, endpoint.build_prompt(self._request, omitted)
                is_smaller = prompt.input_tokens < refused.input_tokens or prompt.output_tokens < refused.output_tokens
                if error.kind in ("context_overflow", "output_limit") and is_smaller and trim_count < MAX_TRIMS:
                    trim_count += 1
                elif optional:
                    continue
                elif suspects:
                    error.kind = "unreadable_attachment"
                    raise
                elif error.kind == "stale_thinking":
                    prompt.messages = list(map(drop_thinking, prompt.messages))
                    if prompt.messages == refused.messages:
                        raise
                elif (delay := self._compute_delay(error, retry_count, has_fallback)) is not None:
                    retry_count += 1
                    if delay >= MIN_LOGGED_DELAY_SECONDS:
                        logger.warning("Waiting %.0f s to retry %s (%r).", delay, endpoint.name, str(error))
                    if error.status == 429:
                        limiter.record_rejection(sent_at, delay)
                    else:
                        await asyncio.sleep(delay)
                else:
                    raise

    def _compute_delay(self, error: ModelCallError, retry_count: int, has_fallback: bool) -> float | None:
        """Return the seconds to wait before the next attempt, or None if there is to be none."""
        backoff = min(BACKOFF_SECONDS * 2**retry_count, MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        delay = backoff if error.retry_after is None else error.retry_after + backoff / 10
        max_retries = MAX_RATE_LIMIT_RETRIES if error.status == 429 and not has_fallback else MAX_RETRIES
        max_delay = min(self._get_remaining_seconds(), MAX_DELAY_WITH_FALLBACK_SECONDS if has_fallback else delay)
        return delay if error.kind == "transient" and retry_count < max_retries and delay <= max_delay else None

    async def _make_attempt(self, endpoint: Endpoint, prompt: Prompt, retry_count: int) -> ModelResponse:
        if self.has_unreported_charge and self._options.on_failed_attempt:
            await self._options.on_failed_attempt()
        timeout = endpoint.profile.compute_timeout(prompt.output_tokens, retry_count, self._get_remaining_seconds())
        on_delta = self._emit_delta if self._options.listener else None
        try:
            # On the whole attempt, since keep-alive comments would reset a read timeout indefinitely.
            async with asyncio.timeout(timeout):
                completion = await endpoint.generate_completion(prompt, on_delta, self._options.callbacks)
        except TimeoutError:
            raise ModelCallError("transient", f"no complete reply within {timeout or 0:.0f} s", billed=True) from None
        return endpoint.build_response(completion, self._request, prompt)

    def _get_remaining_seconds(self) -> float:
        return self._options.deadline - asyncio.get_running_loop().time()

    def _emit_delta(self, delta: Delta) -> None:
        assert self._options.listener
        if delta.reasoning:
            self._options.listener.emit_reasoning(fix_surrogates(delta.reasoning))
        if delta.text:
            self._has_emitted_text = True
            self._options.listener.emit_text(fix_surrogates(delta.text))

    def _withdraw_text(self) -> None:
        if self._has_emitted_text and self._options.listener:
            self._has_emitted_text = False
            self._options.listener.withdraw_text()


async def _wait_for_slot(limiter: RateLimiter, timeout: float | None) -> None:
    try:
        async with asyncio.timeout(timeout):
            await limiter.wait_for_slot()
    except TimeoutError:
        raise ModelCallError("transient", f"queued behind the rate limit for {timeout} s", status=429) from None
