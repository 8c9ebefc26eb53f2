"""The endpoints that a model id builds at Groq, OpenRouter, OpenAI, a compatible server or on this CPU."""

import os
import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from loopwright.core.errors import ConfigError
from loopwright.core.tool import ToolSpec
from loopwright.models import local
from loopwright.models.completion import Completion
from loopwright.models.conversation import get_message_key
from loopwright.models.endpoint import Endpoint, OnDelta, Prompt
from loopwright.models.errors import ModelCallError
from loopwright.models.providers import DEFAULT_MODEL, PROVIDERS
from loopwright.models.schemas import format_tools
from loopwright.models.workarounds import rename_max_tokens
from loopwright.settings.provider import Price, ProviderSettings
from loopwright.utils.secrets import SecretRedactor

if TYPE_CHECKING:
    from loopwright.models.transport import TransportChatModel

MAX_CACHED_CHARS = 8_000_000
CACHE_ENTRY_CHARS = 500  # The memory that an entry takes besides its text.


class ProviderEndpoint(Endpoint):
    """A model id at Groq, OpenRouter or any chat-completions server."""

    chat: "TransportChatModel"
    default_model = DEFAULT_MODEL

    def __init__(self, settings: ProviderSettings, prices: Mapping[str, Price], secrets: SecretRedactor) -> None:
        self.profile = profile = PROVIDERS[settings.provider]
        super().__init__(
            (settings.model or "").strip() or self.default_model, settings.provider, settings, prices, secrets
        )
        self.key_setting = "api_key" if settings.api_key else profile.key_variable
        self.base_url: str = (settings.base_url or "").strip() or profile.base_url
        self._is_openai_host = self.provider == "openai" and _is_openai_url(self.base_url)
        self._parameters = settings.model_settings.get_parameters() | settings.model_settings.extra_body
        # The Responses API has neither of these parameters.
        self._uses_responses_api = self._is_openai_host and self._parameters.keys().isdisjoint(("seed", "stop"))
        if self._uses_responses_api:
            self.source += ":responses"
        self._converted_messages: dict[Hashable, dict[str, Any]] = {}
        self._cached_chars = 0
        secrets.add(self._get_api_key())

    def prepare_endpoint(self) -> None:
        self.chat = self._connect_chat()
        super().prepare_endpoint()

    async def generate_completion(self, prompt: Prompt, on_delta: OnDelta | None, callbacks: Any) -> Completion:
        if callbacks is not None:
            return await super().generate_completion(prompt, on_delta, callbacks)
        # With no handler to notify, `ainvoke` would only add 0.4 ms.
        return await self.chat.send_payload(self._build_payload(prompt), on_delta)

    def suggest_fix(self, error: ModelCallError) -> str:
        advice = super().suggest_fix(error)
        if self.provider == "groq" and error.code.startswith("model_") and self.name != DEFAULT_MODEL:
            return f'{advice}, such as "{DEFAULT_MODEL}", which Groq names as the successor to llama-3.3-70b-versatile'
        return advice

    def _bind_chat(self, tools: tuple[ToolSpec, ...], output_tokens: int) -> Any:
        return self.chat.bind(**self._build_call_kwargs(tools, output_tokens))

    def _build_payload(self, prompt: Prompt) -> dict[str, Any]:
        """Have the chat model convert only the new messages: converting all of them would double a run's CPU time."""
        if self._cached_chars > MAX_CACHED_CHARS:
            self._converted_messages, self._cached_chars = {}, 0
        cache = self._converted_messages  # Another thread may replace it.
        keys = list(map(get_message_key, prompt.messages))
        missing = {key: message for key, message in zip(keys, prompt.messages, strict=True) if key not in cache}
        messages = [message.to_langchain() for message in missing.values()]
        payload = self.chat.build_payload(messages, **self._build_call_kwargs(prompt.tools, prompt.output_tokens))
        cache.update(zip(missing, payload["messages"], strict=True))
        self._cached_chars += sum(message.count_chars() + CACHE_ENTRY_CHARS for message in missing.values())
        return payload | {"messages": [cache[key] for key in keys]}

    def _build_call_kwargs(self, tools: tuple[ToolSpec, ...], output_tokens: int) -> dict[str, Any]:
        kwargs: dict[str, Any] = {"max_tokens": output_tokens}
        return kwargs | {"tools": format_tools(tools, self.profile.validates_calls)} if tools else kwargs

    def _get_api_key(self) -> str:
        configured = self._settings.api_key.get_secret_value().strip() if self._settings.api_key else ""
        return configured or os.environ.get(self.profile.key_variable, "").strip()

    def _connect_chat(self) -> "TransportChatModel":
        api_key = self._get_api_key()
        if not api_key and (self.provider != "openai" or self._is_openai_host):
            raise ConfigError(
                f"No key for {self.provider}: set {self.profile.key_variable} or api_key. "
                'To run a model on this machine with no key, set provider to "local".'
            )
        return self._create_chat(self.base_url, api_key, self._settings.temperature)

    def _create_chat(self, base_url: str, api_key: str, temperature: float | None) -> "TransportChatModel":
        self._secrets.add(api_key)
        if not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError(f"{self.key_setting} holds a line break or a non-ASCII character. Copy the key again.")
        url = _build_url(base_url, "/responses" if self._uses_responses_api else "/chat/completions")
        # Each of these takes up to a second to import.
        if self.provider == "groq":
            from loopwright.models.chat_groq import LoopwrightChatGroq as ChatModel
        else:
            from loopwright.models.chat_openai import LoopwrightChatOpenAI as ChatModel  # type: ignore[assignment]
        from loopwright.models.transport import Transport

        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        headers |= {name.title(): value for name, value in self._settings.model_settings.get_headers().items()}
        self._credentials = (api_key,)
        transport = Transport(
            url, headers, self._parameters, self.provider, self.profile, self._uses_responses_api, self._secrets
        )
        # OpenAI's reasoning models refuse max_tokens, while many compatible servers know nothing else.
        if self._is_openai_host or self.profile.uses_max_completion_tokens:
            transport.workarounds = (rename_max_tokens,)
        return ChatModel.create_model(self.name, transport, temperature)


class LocalEndpoint(ProviderEndpoint):
    default_model = local.DEFAULT_MODEL

    def load_model_info(self) -> None:
        self.pricing.configured = self.pricing.configured or Price(input=0, output=0)
        self.context_window = self.context_window or local.CONTEXT_WINDOW  # Until the server reports its own.

    def _connect_chat(self) -> "TransportChatModel":
        server = local.serve(self.name)
        self.context_window = server.context_window
        return self._create_chat(server.base_url, server.api_key, self._settings.temperature or 0)


def _is_openai_url(base_url: str) -> bool:
    """Whether `base_url` is on OpenAI's own host, or on a regional one such as eu.api.openai.com."""
    host = urlsplit(PROVIDERS["openai"].base_url).netloc
    return re.match(rf"https?://(\w+\.)?{re.escape(host)}(:443)?(/|$)", base_url, re.I) is not None


def _build_url(base_url: str, path: str) -> str:
    try:
        parts = urlsplit(base_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(
            "base_url must be an http:// or https:// URL with no user name, such as http://localhost:8000/v1."
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") + path).geturl()
