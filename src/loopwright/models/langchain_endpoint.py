"""The endpoints on a stock LangChain chat model: the user's own, or one that `init_chat_model` builds."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from pydantic import SecretStr, ValidationError

from loopwright.core.errors import ConfigError
from loopwright.core.tool import ToolSpec
from loopwright.models.completion import Completion
from loopwright.models.endpoint import Endpoint, OnDelta, Prompt
from loopwright.models.errors import ModelCallError, convert_exception
from loopwright.models.providers import PROVIDERS, ProviderProfile
from loopwright.models.schemas import format_tools
from loopwright.models.workarounds import REASONING_REFUSAL
from loopwright.settings.provider import ModelSettings, Price, ProviderSettings
from loopwright.utils.secrets import SecretRedactor

MAX_TOKENS_FIELDS = ("max_tokens", "max_output_tokens", "num_predict")
BASE_URL_FIELDS = ("base_url", "api_base", "anthropic_api_url", "openai_api_base", "groq_api_base", "endpoint")
SETTING_FIELDS = {"stop": ("stop", "stop_sequences"), "seed": ("seed", "random_seed")}


class ChatModelEndpoint(Endpoint):
    """A user's own LangChain chat model."""

    # Its own ids are kept where possible, since an integration may store signatures under them.
    call_id_pattern = re.compile(r"[A-Za-z0-9_-]{1,40}")
    key_setting = "the chat model's api_key"

    def __init__(self, settings: ProviderSettings, prices: Mapping[str, Price], secrets: SecretRedactor) -> None:
        if not hasattr(chat := settings.model, "_get_ls_params"):
            raise ConfigError(f"model must be a model id or a LangChain chat model, not {type(chat).__name__}.")
        identity = chat._get_ls_params()
        name, provider = identity.get("ls_model_name") or chat._llm_type, identity.get("ls_provider") or "langchain"
        super().__init__(name, provider, settings, prices, secrets)
        self._attach_chat(chat)
        if self._max_tokens_field and not self._max_output_tokens:
            self._max_output_tokens = max(getattr(chat, self._max_tokens_field) or 0, 0)
            self._reset_limits()

    def _attach_chat(self, chat: Any) -> None:
        strict_turns = self.provider in ("mistral", "mistralai", "openai")
        self.profile = PROVIDERS["groq"] if self.provider == "groq" else ProviderProfile(strict_turns=strict_turns)
        fields = type(chat).model_fields
        self._max_tokens_field = next((field for field in MAX_TOKENS_FIELDS if field in fields), None)
        changes = _convert_model_settings(self._settings.model_settings, chat)
        if self._settings.temperature is not None and "temperature" in fields:
            changes["temperature"] = self._settings.temperature
        self._set_chat(chat.model_copy(update=changes) if changes else chat)
        values = vars(getattr(chat, "bound", chat))
        self.base_url = self.base_url or next(
            (url for key in BASE_URL_FIELDS if isinstance(url := values.get(key), str)), None
        )
        self._credentials = tuple(value.get_secret_value() for value in values.values() if isinstance(value, SecretStr))
        for credential in self._credentials:
            self._secrets.add(credential)

    def _set_chat(self, chat: Any) -> None:
        self.chat = chat
        self._bind_chat = lru_cache(maxsize=16)(partial(type(self)._bind_chat, self))  # type: ignore[method-assign]

    def load_model_info(self) -> None:
        super().load_model_info()
        self.context_window = (getattr(self.chat, "profile", None) or {}).get("max_input_tokens") or self.context_window

    async def generate_completion(self, prompt: Prompt, on_delta: OnDelta | None, callbacks: Any) -> Completion:
        chat = self.chat  # A concurrent call may replace it.
        try:
            return await super().generate_completion(prompt, on_delta, callbacks)
        except Exception as exception:
            error = convert_exception(exception)
            if re.search(REASONING_REFUSAL, error.detail, re.I) and _is_effort_unset(chat):
                self._set_chat(chat.model_copy(update={"reasoning_effort": "none"}))
                error.kind, error.retry_after = "transient", 0
            error.redact_secrets(self._secrets)
            raise error from None

    def suggest_fix(self, error: ModelCallError) -> str:
        return super().suggest_fix(error).replace("model and base_url", "the chat model's settings")

    def _restore_fields(self, chat: Any, messages: list[BaseMessage]) -> Any:
        """ChatDeepSeek reads `reasoning_content` but does not send it. Its SDK lets `extra_body` replace `messages`."""
        if self.provider != "deepseek":
            return chat
        converted = self.chat._get_request_payload(messages)["messages"]
        for message, fields in zip(messages, converted, strict=True):
            if isinstance(message, AIMessage):
                fields["reasoning_content"] = message.additional_kwargs.get("reasoning_content", "")
        return chat.bind(extra_body={**(self.chat.extra_body or {}), "messages": converted})

    def _bind_chat(self, tools: tuple[ToolSpec, ...], output_tokens: int) -> Any:
        field = self._max_tokens_field
        chat = self.chat.model_copy(update={field: output_tokens}) if field else self.chat
        try:
            return chat.bind_tools(format_tools(tools, self.profile.validates_calls)) if tools else chat
        except NotImplementedError:
            raise ModelCallError("permanent", "this chat model cannot call tools") from None


class IntegrationEndpoint(ChatModelEndpoint):
    """A model id at a provider that `init_chat_model` knows. Its package is imported by `prepare_endpoint`."""

    key_setting = "api_key"

    def __init__(self, settings: ProviderSettings, prices: Mapping[str, Price], secrets: SecretRedactor) -> None:
        if not (name := (settings.model or "").strip()):
            raise ConfigError(f'The provider "{settings.provider}" has no default model. Set model.')
        Endpoint.__init__(self, name, settings.provider, settings, prices, secrets)
        self.chat, self.base_url = None, settings.base_url
        self._api_key = settings.api_key.get_secret_value().strip() if settings.api_key else None
        secrets.add(self._api_key)

    def prepare_endpoint(self) -> None:
        from langchain.chat_models import init_chat_model

        connection = {"base_url": self._settings.base_url, "api_key": self._api_key}
        options: dict[str, Any] = {key: value for key, value in connection.items() if value}
        try:
            chat = init_chat_model(self.name, model_provider=self.provider, max_retries=0, **options)
        except Exception as error:  # An ImportError names the package, and a ValidationError the missing variable.
            reason = self._secrets.redact(_describe_error(error))
            raise ConfigError(f'Cannot use the provider "{self.provider}": {reason}') from None
        # An integration may ignore an argument, and would then send the conversation to its default host.
        values = [value.get_secret_value() if isinstance(value, SecretStr) else value for value in vars(chat).values()]
        accepted = {value.rstrip("/") for value in values if isinstance(value, str)}
        if ignored := [key for key, value in options.items() if value.rstrip("/") not in accepted]:
            raise ConfigError(f'The provider "{self.provider}" does not accept {ignored[0]}. Remove that setting.')
        self._attach_chat(chat)
        super().prepare_endpoint()

    def suggest_fix(self, error: ModelCallError) -> str:
        return error.suggest_fix(self.key_setting)


def _is_effort_unset(chat: Any) -> bool:
    """Whether `chat` has the field `reasoning_effort`, and the user has set no effort in any of its options."""
    fields = vars(chat)
    options = fields, fields.get("model_kwargs") or {}, fields.get("extra_body") or {}
    is_set = any(option.get(name) for option in options for name in ("reasoning_effort", "reasoning"))
    return "reasoning_effort" in fields and not is_set


def _describe_error(error: Exception) -> str:
    """The text of a ValidationError would quote its input, which holds the key."""
    if isinstance(error, ValidationError):
        return "; ".join(" ".join([*map(str, item["loc"]), item["msg"]]) for item in error.errors())
    return str(error)


def _convert_model_settings(settings: ModelSettings, chat: Any) -> dict[str, Any]:
    """Return the fields of `chat` that apply `settings`. Raises ConfigError for one that it cannot apply."""
    fields, changes = type(chat).model_fields, dict[str, Any]()
    extras: dict[str, Any] = {"extra_body": settings.extra_body, "extra_headers": settings.get_headers()}
    for name, value in (settings.get_parameters() | {key: value for key, value in extras.items() if value}).items():
        if field := next((field for field in SETTING_FIELDS.get(name, (name,)) if field in fields), None):
            changes[field] = {**(getattr(chat, field) or {}), **value} if name in extras else value
        # Integrations on the SDKs of OpenAI, Anthropic and Groq pass `model_kwargs` to each request.
        elif name in extras and {"model_kwargs", "default_headers"} <= fields.keys():
            changes["model_kwargs"] = changes.get("model_kwargs", chat.model_kwargs) | {name: value}
        else:
            raise ConfigError(f"{type(chat).__name__} does not support model_settings.{name}. Remove that setting.")
    return changes
