"""`model_settings`, providers by name, fallbacks at another provider, and placeholder keys."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from langchain_openai import ChatOpenAI

from loopwright import Agent, AgentError, ConfigError
from support.provider import KEY, Provider, call, error

OPTIONS = {"reasoning_effort": "low", "seed": 0, "top_p": 0.5, "stop": ["END"]}
EXTRAS = {"extra_body": {"routing": {"order": ["a"], "top_k": 3}}, "extra_headers": {"X-Gateway-Token": "gw-81f3a9c2"}}


@pytest.mark.parametrize("flavour", ["groq", "openrouter", "openai"])
def test_model_settings_in_a_file_reach_the_request(provider, project, flavour):
    provider.script("Done.").flavour = flavour
    provider.extra_fields = {"routing"}
    settings = {"instructions": "Help.", "modelSettings": OPTIONS | EXTRAS, **provider.settings}
    (project / "agent.yaml").write_text(json.dumps(settings))
    Agent.from_file(project / "agent.yaml").graph.invoke({"input": "Go"})
    assert provider.requests[0].items() >= (OPTIONS | EXTRAS["extra_body"]).items()
    assert provider.headers[0]["X-Gateway-Token"] == "gw-81f3a9c2"


def test_model_settings_apply_to_a_chat_model(harness):
    harness.provider.flavour, harness.provider.extra_fields = "openai", {"routing"}
    model = ChatOpenAI(model="stock", base_url=harness.provider.url, api_key=KEY, max_retries=0)
    harness.run_script("Done.", model=model, model_settings=OPTIONS | EXTRAS)
    assert harness.provider.requests[0].items() >= (OPTIONS | EXTRAS["extra_body"]).items()
    assert harness.provider.headers[0]["X-Gateway-Token"] == "gw-81f3a9c2"


def test_credential_in_extra_headers_is_redacted(harness):
    with pytest.raises(AgentError, match=r"Bad token \[redacted\]"):
        harness.run_script(
            error(401, "Bad token gw-81f3a9c2"), model_settings={"extra_headers": EXTRAS["extra_headers"]}
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_settings": {"topp": 1}}, 'Did you mean "top_p"'),
        ({"model_settings": {"extra_body": {"max_tokens": 9}}}, "Set max_output_tokens"),
        ({"model_settings": {"extra_headers": {"X-A": "a\nb"}}}, "control character"),
        ({"provider": "antropic"}, 'Did you mean "anthropic"'),
        ({"provider": "anthropic"}, "Set model"),
        ({"provider": "cohere", "model": "command"}, "pip install langchain-cohere"),
        ({"provider": "anthropic", "model": "claude", "model_settings": {"seed": 1}}, "model_settings.seed"),
        ({"fallback_models": [{"modle": "a"}]}, r'fallback_models\.0: unknown key "modle"'),
    ],
)
def test_invalid_setting_names_the_cause(harness, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        harness.run_script(**settings)


class MessagesHandler(BaseHTTPRequestHandler):
    """Anthropic's /v1/messages: calls `read` with signed thinking, then answers."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers, body))
        thinking = {"type": "thinking", "thinking": "Read it.", "signature": "c2ln"}
        tool_use = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": self.server.arguments}
        is_first = len(body["messages"]) == 1
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        reply["content"] = [thinking, tool_use] if is_first else [{"type": "text", "text": "Done."}]
        reply |= {"stop_reason": "tool_use" if is_first else "end_turn"}
        data = json.dumps(reply | {"usage": {"input_tokens": 50, "output_tokens": 5}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("size", "expected_blocks"), [(10, ["thinking", "tool_use"]), (50_000, ["tool_use"])])
def test_provider_by_name_runs_tools_and_drops_stale_thinking(harness, size, expected_blocks):
    with HTTPServer(("127.0.0.1", 0), MessagesHandler) as server:
        server.requests, server.arguments = [], {"path": "/a", "size": size}
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            result = harness.run_script(
                provider="anthropic",
                model="claude-sonnet-4-5",
                base_url=f"http://127.0.0.1:{server.server_port}",
                model_settings={"stop": "END", **EXTRAS},
            )
        finally:
            server.shutdown()
    assert (result.output, result.provider, harness.executed) == ("Done.", "anthropic", [("read", "/a")])
    assert result.usage.cost_usd > 0
    headers, body = server.requests[1]
    assert (headers["Authorization"], headers["X-Gateway-Token"]) == (f"Bearer {KEY}", "gw-81f3a9c2")
    assert (body["max_tokens"], body["stop_sequences"], body["routing"]["top_k"]) == (4096, ["END"], 3)
    assert [block["type"] for block in body["messages"][1]["content"]] == expected_blocks


@pytest.mark.parametrize("failure", [error(503), error(402), error(429, code="insufficient_quota")])
def test_fallback_at_another_provider_is_reported_under_its_own_name(harness, failure):
    harness.streams = True
    with Provider(call("read", path="/a"), lambda _: "Done.", flavour="openrouter") as other:
        other.api_key = "sk-other-9876543210"
        fallback = other.settings | {"model": "spare", "api_key": other.api_key}
        agent = harness.create_agent(
            fallback_models=[fallback], model_settings={"seed": 1, "extra_headers": {"X-A": "a"}}
        )
        result = harness.run_script(lambda _: failure, agent=agent)
        output = agent.graph.invoke({"input": "Go"})
    assert (result.model, result.provider) == (output["model"], output["provider"]) == ("spare", "openrouter")
    assert {event.provider for event in harness.events if event.type == "model_finished"} == {"openrouter"}
    assert ("seed" in other.requests[0], "X-A" in other.headers[0], other.refusals) == (False, False, [])


def test_key_is_inherited_only_at_the_same_url(harness):
    harness.provider.flavour = "openai"
    with Provider("Done.", flavour="openai") as other:
        other.api_key = None
        fallbacks = [{"model": "same"}, {"model": "spare", "base_url": other.url}]
        assert harness.run_script(lambda _: error(503), fallback_models=fallbacks).model == "spare"
    assert {body["model"] for body in harness.provider.requests} == {"openai/gpt-oss-120b", "same"}
    assert "Authorization" not in other.headers[0]


@pytest.mark.parametrize(
    ("api_key", "is_secret"),
    [
        *((key, False) for key in ("ollama", "lm-studio", "not-needed", "sk-no-key-required", "placeholder")),
        *((key, True) for key in (KEY, "ollama-7f3a9c", "swordfish")),
    ],
)
def test_placeholder_key_is_not_redacted(harness, api_key, is_secret):
    harness.provider.api_key = None
    harness.provider.script(lambda _: "Done.")
    agent = harness.create_agent(api_key=api_key)
    agent.run(f"How do I start {api_key}?")
    agent.graph.invoke({"input": f"How do I start {api_key}?"})
    inputs = [body["messages"][-1]["content"] for body in harness.provider.requests]
    assert inputs == [f"How do I start {'[redacted]' if is_secret else api_key}?"] * 2
