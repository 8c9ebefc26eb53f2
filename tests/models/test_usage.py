from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from loopwright.models.providers import ModelPricing, TokenUsage
from support.provider import call, text, usage


def get_listed_cost(model, provider, **tokens):
    return float(genai_prices.calc_price(genai_prices.Usage(**tokens), model, provider_id=provider).total_price)


@pytest.mark.parametrize("flavour", ["groq", "openrouter", "openai"])
@pytest.mark.parametrize("streams", [False, True])
def test_tokens_are_the_providers_own_count(harness, flavour, streams):
    harness.provider.flavour, harness.streams = flavour, streams
    used = harness.run_script(call("read", path="/a"), "Done.").to_dict()["usage"]
    assert used["inputTokens"] == sum(billed_usage["prompt_tokens"] for billed_usage in harness.provider.billed)
    assert used["outputTokens"] == sum(billed_usage["completion_tokens"] for billed_usage in harness.provider.billed)


@pytest.mark.parametrize(
    ("flavour", "model", "cached"),
    [("groq", "openai/gpt-oss-120b", 200_000), ("openrouter", "google/gemini-2.5-pro", 0)],
)
def test_cost_follows_the_price_list_with_its_cache_rates_and_tiers(harness, flavour, model, cached):
    harness.provider.flavour = flavour
    result = harness.run_script(text("Done.", usage=usage(300_000, 100, cached=cached)), model=model)
    expected = get_listed_cost(model, flavour, input_tokens=300_000, output_tokens=100, cache_read_tokens=cached)
    assert result.to_dict()["usage"]["costUsd"] == pytest.approx(expected)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("is_byok", "expected"), [(False, 0.25), (True, 2.25)])
def test_openrouters_own_figure_is_the_cost(harness, streams, is_byok, expected):
    harness.provider.flavour, harness.streams = "openrouter", streams
    billed_usage = usage(10, 10, cost=0.25) | {"is_byok": is_byok, "cost_details": {"upstream_inference_cost": 2}}
    assert harness.run_script(text("Done.", usage=billed_usage)).to_dict()["usage"]["costUsd"] == expected


def test_a_users_price_overrides_the_list(harness):
    budget = {"prices": {"openai/gpt-oss-120b": {"input": 2, "output": 10}}}
    result = harness.run_script(text("Done.", usage=usage(1000, 100)), budget=budget)
    assert result.to_dict()["usage"]["costUsd"] == pytest.approx(0.003)


def test_unknown_usage_is_null(harness):
    assert harness.run_script("Done.", model="unlisted").to_dict()["usage"]["costUsd"] is None
    assert set(harness.run_script(text("Done.", usage=False)).to_dict()["usage"].values()) == {None}


def test_every_listed_model_costs_what_the_price_list_says():
    counts = TokenUsage(input=9000, output=700, cache_read=5000, cache_write=300)
    tokens = genai_prices.Usage(input_tokens=9000, output_tokens=700, cache_read_tokens=5000, cache_write_tokens=300)
    models = [model for provider in get_snapshot().providers for model in provider.models]
    assert len(models) > 500
    for model in models:
        expected = model.get_prices(datetime.now(UTC)).calc_price(tokens)["total_price"]
        assert ModelPricing(listed=model).compute_cost(counts) == pytest.approx(float(expected)), model.id


def test_out_of_range_cost_is_ignored(harness):
    harness.provider.flavour = "openrouter"
    result = harness.run_script(text("Done.", usage=usage(10, 1, cost=10**30)), model="nobody/unlisted")
    assert result.to_dict()["usage"]["costUsd"] is None
