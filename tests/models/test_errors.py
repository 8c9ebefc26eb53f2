"""A transient error is retried, then goes to the fallbacks. A permanent one names the setting to change."""

import asyncio
import json
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from loopwright import AgentError, ConfigError
from loopwright.models.providers import PROVIDERS
from loopwright.utils import http
from support.provider import (
    KEY,
    Provider,
    call,
    cut,
    dropped,
    error,
    error_in_200,
    finish_error,
    html_error,
    no_choices,
    rate_limit,
    raw_call,
    reset,
    stall,
    stopped_early,
    text,
)
from support.replies import Fault

TRANSIENT_ERRORS = {
    **{str(status): error(status, retry_after=None) for status in (408, 409, 424, 429, 498, 500, 502, 503, 529)},
    "web page": html_error(),
    "web page as 200": html_error(200),
    "web page as 403": html_error(403),
    "reset": reset(),
    "no content": Fault(lambda exchange: exchange.send(204, "")),
    "no choices": no_choices(),
    "dropped in a call": dropped(raw_call("delete", '{"path": "/data')),
    "dropped after a call": dropped(call("delete", path="/data")),
    "dropped in an answer": dropped("It is safe to"),
    "error inside a 200": error_in_200(after="It is safe to"),
    "error as the finish reason": finish_error(["It is safe to", call("delete", path="/data")]),
    "stopped early": stopped_early("It is safe to"),
    "another shape": Fault(lambda exchange: exchange.send(200, {"choices": [7]})),
}


@pytest.mark.parametrize("name", TRANSIENT_ERRORS)
def test_transient_error_is_retried_with_the_same_request(any_harness, name):
    result = any_harness.run_script(TRANSIENT_ERRORS[name], "Done.")
    assert (result.output, result.halted, any_harness.executed) == ("Done.", None, [])
    first, second = any_harness.provider.requests
    assert first == second
    assert any_harness.streamed_text == ("Done." if any_harness.streams else "")


def test_stall_with_keep_alives_times_out_and_is_retried(any_harness, monkeypatch):
    flavour = any_harness.provider.flavour
    monkeypatch.setitem(
        PROVIDERS, flavour, replace(PROVIDERS[flavour], first_token_seconds=0.3, tokens_per_second=10**6)
    )
    assert any_harness.run_script(stall(), lambda _: "Done.").output == "Done."


def test_idle_openrouter_stream_hits_the_read_timeout(harness, monkeypatch):
    monkeypatch.setitem(PROVIDERS, "openrouter", replace(PROVIDERS["openrouter"], stream_read_timeout=0.3))
    harness.provider.flavour, harness.streams = "openrouter", True
    result = harness.run_script(text("Part of it", pause=30), lambda _: "Done.", budget={"max_seconds": 20})
    assert (result.output, harness.streamed_text) == ("Done.", "Done.")


@pytest.mark.parametrize(("start", "newline"), [("\ufeff", "\n"), ("", "\r\n"), ("", "\r")])
def test_a_stream_may_have_a_byte_order_mark_and_any_line_ending(harness, start, newline):
    def play(exchange):
        chunks = [{"delta": {"content": "All "}}, {"delta": {"content": "done."}, "finish_reason": "stop"}]
        events = [*(json.dumps({"choices": [chunk]}) for chunk in chunks), "[DONE]"]
        exchange.begin()
        for byte in (start + "".join(f"data: {event}{newline * 2}" for event in events)).encode():
            exchange.write(bytes([byte]))
        exchange.write("")

    harness.streams = True
    assert harness.run_script(Fault(play)).output == "All done."


@pytest.mark.parametrize(
    ("configured_limit", "expected_limits"), [(None, [4096, 2000, 4000, 4000]), (4096, [4096] * 4)]
)
def test_default_output_limit_is_lowered_once_under_a_small_quota(harness, configured_limit, expected_limits):
    limited = error(429, "Rate limit reached on tokens per minute (TPM): Limit 8000, Used 5000, Requested 4500.")
    harness.run_script(limited, cut("The files"), limited, "Done.", max_output_tokens=configured_limit)
    assert [request["max_completion_tokens"] for request in harness.provider.requests] == expected_limits


def test_long_retry_delay_is_logged(harness, monkeypatch, caplog):
    monkeypatch.setattr("loopwright.models.model.MIN_LOGGED_DELAY_SECONDS", 0.05)
    harness.run_script(rate_limit(0), rate_limit(0.05), "Done.")
    assert ["HTTP 429" in message for message in caplog.messages] == [True]


def test_groqs_422_is_retried(harness):
    assert harness.run_script(error(422), "Done.").output == "Done."


def test_retry_honors_retry_after(harness):
    times = []

    def reply(_):
        times.append(time.monotonic())
        return rate_limit(0.3) if len(times) == 1 else "Done."

    harness.run_script(reply)
    assert times[1] - times[0] >= 0.3


def test_retry_delay_beyond_the_deadline_fails_immediately(harness):
    with pytest.raises(AgentError, match="wait 3600 s"):
        harness.run_script(rate_limit(3600))


def test_fallback_is_tried_first_during_the_cooldown(any_harness):
    fallback = iter([call("read", path="/a"), "Done."])
    result = any_harness.run_script(
        lambda body: next(fallback) if body["model"] == "fallback" else error(503), fallback_models="fallback"
    )
    assert (result.output, result.model) == ("Done.", "fallback")
    assert [request["model"] for request in any_harness.provider.requests] == ["openai/gpt-oss-120b"] * 5 + [
        "fallback"
    ] * 2


def test_long_retry_delay_skips_to_the_fallback(harness):
    assert harness.run_script(rate_limit(120), "Done.", fallback_models=["fallback"]).model == "fallback"


def test_outage_fails_the_run_with_a_partial_result_and_the_cause(any_harness):
    with pytest.raises(AgentError, match=r"Out of GPUs.*fallback_models") as failure:
        any_harness.run_script(call("read", path="/a"), lambda _: error_in_200(raw="Out of GPUs"))
    assert (failure.value.result.halted, failure.value.result.tool_calls) == ("provider_error", 1)


@pytest.mark.parametrize(
    ("fault", "expected_advice"),
    [
        (error(401), "set api_key to a valid key"),
        (error(402), "add credit"),
        (error_in_200(402), "add credit"),
        (error(429, code="insufficient_quota"), "add credit"),
        (error(403), "may use this model"),
        (error(404), "check model and base_url"),
        (error(500, headers={"x-should-retry": "false"}), "check model and base_url"),
        (error(307, headers={"Location": "/elsewhere/v1/chat/completions"}), "base_url"),
    ],
)
def test_permanent_error_is_not_retried_and_names_the_setting(any_harness, fault, expected_advice):
    with pytest.raises(AgentError, match=expected_advice):
        any_harness.run_script(fault, fallback_models=["fallback"])
    assert len(any_harness.provider.requests) == 1


@pytest.mark.parametrize("fault", [error(404, code="model_not_found"), error(400, code="model_decommissioned")])
def test_a_retired_groq_model_is_sent_as_asked_and_the_error_names_its_successor(harness, fault):
    with pytest.raises(AgentError, match="openai/gpt-oss-120b"):
        harness.run_script(fault, model="llama-3.3-70b-versatile")
    assert harness.provider.requests[0]["model"] == "llama-3.3-70b-versatile"


def test_a_key_that_the_provider_echoes_stays_out_of_the_error(harness):
    with pytest.raises(AgentError, match="Invalid API Key") as failure:
        harness.run_script(api_key="sk-wrong-secret")
    assert "sk-wrong" not in str(failure.value)


def test_connection_error_names_base_url(harness):
    with Provider() as closed_server:
        pass
    with pytest.raises(AgentError, match="check base_url"):
        harness.run_script(base_url=closed_server.url)


def test_a_missing_key_names_its_variable_and_is_found_once_set(harness, monkeypatch):
    agent = harness.create_agent(api_key=None)
    with pytest.raises(ConfigError, match="GROQ_API_KEY"):
        harness.run_script(agent=agent)
    monkeypatch.setenv("GROQ_API_KEY", f"{KEY}\n")
    assert harness.run_script("Done.", agent=agent).output == "Done."


def test_a_compatible_server_needs_no_key(harness):
    harness.provider.flavour, harness.provider.api_key = "openai", None
    assert harness.run_script("Done.", api_key=None).output == "Done."
    assert "Authorization" not in harness.provider.headers[0]


@pytest.mark.parametrize("ending", ["/", "/chat/completions"])
def test_base_url_may_have_a_trailing_slash_or_the_full_path(harness, ending):
    assert harness.run_script("Done.", base_url=harness.provider.url + ending).output == "Done."


def test_base_url_without_a_scheme_is_a_settings_error(harness):
    with pytest.raises(ConfigError, match="base_url must be"):
        harness.run_script(base_url=harness.provider.url.removeprefix("http://"))


def test_a_stream_is_read_however_it_is_framed_and_split(harness):
    def play(exchange):
        deltas = [{"delta": {"content": part}} for part in ("Caf\u00e9 \ud83d", "\ude00")]
        chunks = [json.dumps({"choices": [choice]}) for choice in (*deltas, {"delta": {}, "finish_reason": "stop"})]
        chunks[0] = chunks[0].replace(r"\u00e9", "é").replace(": [", ":\r\ndata: [")
        exchange.begin()
        for byte in "".join(f": ping\r\nid: 1\r\ndata:{chunk}\r\n\r\n" for chunk in chunks).encode():
            exchange.write(bytes([byte]))
        exchange.write("")

    harness.streams = True
    assert harness.run_script(Fault(play)).output == "Café 😀"


@pytest.fixture
def proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


def test_requests_go_through_the_proxy_that_the_environment_names(harness, proxy):
    proxy("HTTP_PROXY", harness.provider.url.removesuffix("/v1"))
    assert harness.run_script("Done.", base_url="http://models.invalid/v1").output == "Done."
    assert harness.provider.headers[0]["Host"] == "models.invalid"


def test_no_proxy_hosts_and_loopback_bypass_the_proxy(proxy):
    proxy("HTTPS_PROXY", "proxy.invalid:3128")
    proxy("no_proxy", "corp.invalid")
    assert http.get_proxy_url("https://api.invalid/v1") == "http://proxy.invalid:3128"
    for url in ("https://api.corp.invalid/v1", "https://127.0.0.1:8000", "https://[::1]:80", "http://api.invalid"):
        assert http.get_proxy_url(url) is None


def test_retry_after_may_be_seconds_milliseconds_or_a_date():
    assert http.parse_retry_after({"retry-after": "2"}) == 2
    assert http.parse_retry_after({"retry-after": "2", "retry-after-ms": "1500"}) == 1.5
    assert 50 < http.parse_retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    assert [http.parse_retry_after({"retry-after": value}) for value in ("soon", "nan", "-1")] == [None, None, 0]


def test_a_session_is_closed_with_its_loop():
    assert asyncio.run(http.get_session()).closed
