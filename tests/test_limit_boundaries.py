"""`user_budget` and the attachment limit, at their boundaries."""

from base64 import encodebytes

import pytest

from loopwright import Agent, AgentError, ConfigError
from loopwright.utils.attachments import MAX_ATTACHMENT_BYTES
from support.media import create_png
from support.provider import dropped, error


@pytest.fixture
def agent(provider):
    provider.flavour = "openai"
    limits = {"user_budget": {"max_tokens": 100_000}, "max_output_tokens": 1000}
    with Agent(name="desk", instructions="Help.", model="gpt-5-mini", **limits, **provider.settings) as agent:
        yield agent


def test_last_attempt_of_a_failed_call_is_charged_if_it_may_have_been_billed(agent, provider, monkeypatch):
    monkeypatch.setattr("loopwright.models.model.BACKOFF_SECONDS", 0)
    provider.script(lambda _: dropped("A false start"))
    with pytest.raises(AgentError):
        agent.run("Hi", user="ann", on_event=lambda event: None)
    assert agent.get_usage(user="ann").output_tokens == 1000 * len(provider.requests)


def test_refused_request_is_not_charged(agent, provider):
    provider.script(error(403, "The account is suspended."))
    with pytest.raises(AgentError):
        agent.run("Hi", user="ann")
    assert agent.get_usage(user="ann").output_tokens == 0


@pytest.mark.parametrize("user", ["", " "])
def test_blank_user_is_refused_since_all_such_runs_would_share_a_ceiling(agent, user):
    with pytest.raises(ConfigError, match="needs the run's user"):
        agent.run("Hi", user=user)


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_line_breaks_in_base64_do_not_count_toward_the_size_limit(agent, provider, line_break):
    def create_block(size):
        return {
            "type": "image",
            "base64": encodebytes(create_png().ljust(size, b"\0")).decode().replace("\n", line_break),
        }

    provider.script("A picture.")
    assert agent.run("Look", user="ann", attachments=[create_block(MAX_ATTACHMENT_BYTES)]).output == "A picture."
    with pytest.raises(ConfigError, match="limit is 20 MB"):
        agent.run("Look", user="ann", attachments=[create_block(MAX_ATTACHMENT_BYTES + 1)])
