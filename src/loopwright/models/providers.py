"""How providers differ, and what their models cost. Prices come from the list that genai-prices ships."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from loopwright.settings.provider import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

DEFAULT_MODEL = "openai/gpt-oss-120b"
TOKEN_RATES = ("input_mtok", "cache_read_mtok", "cache_write_mtok", "output_mtok")


@dataclass(frozen=True, slots=True)
class ProviderProfile:
    base_url: str = ""
    key_variable: str = ""
    uses_max_completion_tokens: bool = False
    validates_calls: bool = False
    """It validates calls itself, so a schema must allow the null that models send for an omitted argument."""
    strict_turns: bool = False
    """Any model may be behind it. Mistral needs roles to alternate, and Bedrock refuses past calls without tools."""
    needs_stream_options: bool = False
    """A stream reports its usage only if `stream_options` asks for it."""
    first_token_seconds: float | None = 60
    tokens_per_second: float = 30
    """With `first_token_seconds`, the slowest reply that does not time out. None there disables the timeout."""
    stream_read_timeout: float | None = None
    """Set if it sends keep-alive comments, so that a stream that is idle for this long is dead."""

    def compute_timeout(self, output_tokens: int, retry_count: int, remaining_seconds: float) -> float | None:
        """Allow a slow model to reach its output limit, and longer on a retry, but leave time for one more attempt."""
        if self.first_token_seconds is None:
            return None
        seconds = (self.first_token_seconds + output_tokens / self.tokens_per_second) * (1 + retry_count)
        return min(seconds, max(remaining_seconds / 2, self.first_token_seconds))


PROVIDERS = {
    "groq": ProviderProfile(
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        uses_max_completion_tokens=True,
        validates_calls=True,
        first_token_seconds=15,
        tokens_per_second=200,
    ),
    "openrouter": ProviderProfile(
        "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", strict_turns=True, stream_read_timeout=45
    ),
    "openai": ProviderProfile(
        "https://api.openai.com/v1", "OPENAI_API_KEY", strict_turns=True, needs_stream_options=True
    ),
    "local": ProviderProfile(needs_stream_options=True, first_token_seconds=None),
}


@dataclass(slots=True)
class TokenUsage:
    input: int | None = None
    """Includes cached tokens."""
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    reported_cost: float | None = None
    reasoning: int = 0
    """Included in `output`."""


@dataclass(slots=True)
class ModelPricing:
    configured: Price | None = None
    """The user's own price, which overrides the list."""
    listed: "ModelInfo | None" = None

    def compute_cost(self, usage: TokenUsage) -> float | None:
        if usage.input is None or usage.output is None:
            return None
        if self.configured:
            return (usage.input * self.configured.input + usage.output * self.configured.output) / 1e6
        if not self.listed:
            return None
        prices = self.listed.get_prices(datetime.now(UTC))
        read = min(usage.cache_read, usage.input)
        written = min(usage.cache_write, usage.input - read)
        if rates := _get_flat_rates(prices):
            counts = usage.input - read - written, read, written, usage.output
            return float(sum(count * rate for count, rate in zip(counts, rates, strict=True)) / 1_000_000)
        from genai_prices import Usage

        tokens = Usage(
            input_tokens=usage.input, output_tokens=usage.output, cache_read_tokens=read, cache_write_tokens=written
        )
        return float(prices.calc_price(tokens)["total_price"])

    def get_max_price(self) -> Price | None:
        """Return the price in the highest tier, with nothing cached."""
        if self.configured or not self.listed:
            return self.configured
        from genai_prices.types import TieredPrices

        prices = self.listed.get_prices(datetime.now(UTC))
        input_rate, output_rate = (
            max(rate.base, *(tier.price for tier in rate.tiers)) if isinstance(rate, TieredPrices) else rate or 0
            for rate in (prices.input_mtok, prices.output_mtok)
        )
        return Price(input=float(input_rate), output=float(output_rate))


def find_model_info(model: str, provider: str, base_url: str | None) -> "ModelInfo | None":
    """Find `model` in the price list. The first call blocks for a third of a second."""
    from genai_prices.data_snapshot import get_snapshot

    # "openai" stands for any compatible server, so only the URL says whose prices apply.
    provider_id, url = (None, base_url) if provider == "openai" and base_url else (provider, None)
    try:
        return get_snapshot().find_provider_model(model, None, provider_id, url)[1]
    except LookupError:
        return None


def _get_flat_rates(prices: "ModelPrice") -> list[Decimal] | None:
    """Return the `TOKEN_RATES`, unless `prices` has tiers or other charges.

    Most prices are flat, and the list's general calculation takes nearly as long as sending the request.
    """
    rates = {name: rate for name, rate in vars(prices).items() if rate is not None}
    is_flat = all(name in TOKEN_RATES and isinstance(rate, Decimal) for name, rate in rates.items())
    if not (is_flat and "input_mtok" in rates and "output_mtok" in rates):
        return None
    return [rates.get(name, rates["input_mtok"]) for name in TOKEN_RATES]
