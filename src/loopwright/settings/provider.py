"""The settings that choose a model and its provider."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    JsonValue,
    PositiveInt,
    SecretStr,
    Tag,
    WithJsonSchema,
    field_validator,
)

from loopwright.core.errors import suggest_name
from loopwright.settings.base import AnyCase, OneOrMany, Section

BUILT_IN_PROVIDERS = ("groq", "openrouter", "openai", "local")
MODEL_CHOICE_KEYS = ("provider", "model", "base_url", "api_key", "model_settings", "fallback_models")
"""These belong together: a key or a model's id means nothing at another provider, and a key must not reach one."""
# Budgets and the strict parser rely on these fields of a request.
RESERVED_BODY_KEYS = {"model", "messages", "input", "tools", "stream", "n"}
RESERVED_BODY_KEYS |= {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def _check_provider_name(name: str) -> str:
    if name in BUILT_IN_PROVIDERS:
        return name
    from langchain.chat_models.base import _BUILTIN_PROVIDERS

    names = sorted({*BUILT_IN_PROVIDERS, *_BUILTIN_PROVIDERS})
    if name not in names:
        hint = suggest_name(name, names) or f" The providers are: {', '.join(names)}."
        raise ValueError(f'unknown provider "{name}".{hint}')
    return name


ProviderName = Annotated[str, AnyCase, AfterValidator(_check_provider_name)]


class Price(Section):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    """Dollars for a million input tokens."""
    output: float = Field(ge=0)
    """Dollars for a million output tokens."""


class ModelSettings(Section):
    """Request options, as opposed to the choice of a model."""

    reasoning_effort: Annotated[str | None, AnyCase] = None
    """How much the model reasons, such as `none`, `low` or `high`. The values depend on the model."""
    seed: int | None = None
    """The seed for sampling."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    """The probability mass for nucleus sampling."""
    stop: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Sequences that end a reply."""
    extra_body: Annotated[dict[str, JsonValue], WithJsonSchema({"type": "object"})] = Field(default_factory=dict)
    """More fields for the request body."""
    extra_headers: dict[str, SecretStr] = Field(default_factory=dict)
    """More request headers."""

    @field_validator("extra_body")
    @classmethod
    def _check_body_keys(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(body.keys() & RESERVED_BODY_KEYS):
            hint = " Set max_output_tokens on the agent." if reserved[0].startswith("max_") else ""
            raise ValueError(f'cannot hold "{reserved[0]}", which the agent controls.{hint}')
        return body

    @field_validator("extra_headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.get_secret_value().isprintable()):
                raise ValueError(f"the header {name!r} has an invalid name, or a control character in its value")
        return headers

    def get_parameters(self) -> dict[str, Any]:
        """Return the options that are set, apart from `extra_body` and `extra_headers`."""
        return self.model_dump(exclude_defaults=True, exclude={"extra_body", "extra_headers"})

    def get_headers(self) -> dict[str, str]:
        return {name: value.get_secret_value() for name, value in self.extra_headers.items()}


class FallbackModel(Section):
    """A fallback. At another provider or URL, it inherits neither `api_key` nor `model_settings`."""

    provider: ProviderName | None = None
    """Default: the agent's."""
    model: str | None = None
    """A model id. Default: the provider's."""
    base_url: str | None = None
    """Default: that of `provider` if it is given, otherwise the agent's."""
    api_key: SecretStr | None = None
    """Default: the provider's environment variable."""
    model_settings: ModelSettings | None = None
    """Options for every request to this model."""


# The loader leaves a tag with brackets out of an error's location.
Fallback = Annotated[
    Annotated[FallbackModel, Tag("[mapping]")] | Annotated[Any, WithJsonSchema({"type": "string"}), Tag("[model]")],
    Discriminator(lambda value: "[mapping]" if isinstance(value, dict | FallbackModel) else "[model]"),
]


class ProviderSettings(Section):
    provider: ProviderName = "groq"
    """`groq`, `openrouter`, `openai` (or any compatible server), `local`, or a LangChain name such as `anthropic`."""
    model: Any = None
    """A model id, or in Python any LangChain chat model. Default: `openai/gpt-oss-120b`; locally, SmolLM3-3B."""
    base_url: str | None = None
    """What precedes `/chat/completions`. Default: the provider's."""
    api_key: SecretStr | None = None
    """Default: `GROQ_API_KEY`, `OPENROUTER_API_KEY` or `OPENAI_API_KEY`."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Default: the provider's."""
    max_output_tokens: PositiveInt | None = None
    """The most that one reply may hold."""
    model_settings: ModelSettings = Field(default_factory=ModelSettings)
    """Options for every request to the model."""
    fallback_models: Annotated[list[Fallback], OneOrMany] = Field(default_factory=list)
    """Models to try in order once retries are exhausted: ids, or `{provider, model, base_url, api_key}`."""

    def resolve_fallback(self, fallback: Any) -> Self:
        """Return these settings with `fallback`, an item of `fallback_models`, as the model."""
        if isinstance(fallback, str):
            return self.model_copy(update={"model": fallback})
        changes = {"model": fallback, "api_key": None, "model_settings": ModelSettings()}
        if isinstance(fallback, FallbackModel):
            provider = fallback.provider or self.provider
            base_url = fallback.base_url or (None if fallback.provider else self.base_url)
            changes = {} if (provider, base_url) == (self.provider, self.base_url) else changes
            changes |= {key: value for key, value in fallback if value is not None}
            changes |= {"model": fallback.model, "base_url": base_url}
        return self.model_copy(update=changes)

    def inherit_from(self, parent: "ProviderSettings") -> Self:
        """Return a sub-agent's settings: with the model of `parent`, unless these settings choose one."""
        explicit_keys = {key for key in self.model_fields_set if getattr(self, key) is not None}
        if explicit_keys.intersection(MODEL_CHOICE_KEYS) - {"model_settings"}:
            return self
        return self.model_copy(
            update={key: getattr(parent, key) for key in ProviderSettings.model_fields.keys() - explicit_keys}
        )
