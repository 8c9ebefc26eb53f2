import json
from pathlib import Path

import pytest

from loopwright import Agent, ConfigError, tool
from loopwright.testing import ScriptedModel
from support.scripted import create_scripted_agent, get_last_message


def load_agent(text, name="risk.yaml", **overrides):
    Path(name).write_text(text)
    return Agent.from_file(name, **overrides)


def test_yaml_json_and_keywords_are_equivalent_in_either_case_style():
    from_yaml = load_agent("instructions: Go.\nmax_iterations: 4\nbudget: {max_tokens: 9}\nprovider: OpenRouter")
    data = {"instructions": "Go.", "maxIterations": 4, "budget": {"maxTokens": 9}, "provider": "openrouter"}
    from_json = load_agent(json.dumps(data), "risk.json")
    assert (
        from_yaml.settings.model_dump()
        == from_json.settings.model_dump()
        == Agent(name="risk", **data).settings.model_dump()
    )


@pytest.mark.parametrize(("text", "kind"), [("openapi: 3.1.0", "an API description"), ("cases: []", "eval cases")])
def test_error_identifies_another_kind_of_file(text, kind):
    with pytest.raises(ConfigError, match=f"{kind}, where an agent file is needed"):
        load_agent(text)


def test_keyword_overrides_the_file_in_either_case_style():
    assert load_agent("instructions: Go.\nmaxIterations: 4", max_iterations=2).settings.max_iterations == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_iteration: 3", r'risk.yaml:2: unknown key "max_iteration". Did you mean "max_iterations"\?'),
        ("budget:\n  max_seconds: 1\n  maxTokns: 3", r'risk.yaml:4: budget: .*Did you mean "max_tokens"'),
        ("max_iterations: 26", r"risk.yaml:2: max_iterations is 26, above iteration_ceiling \(25\)"),
        ("maxIterations: 0", r"risk.yaml:2: max_iterations: should be greater than 0"),
        ("tools:\n  - {python: os:getcwd, require_approval: true}", r"risk.yaml:3: .*asked for by a rule: policy"),
        ("max_iterations: true", r"risk.yaml:2: max_iterations"),
        ("max_iterations: 2\nmaxIterations: 3", r"risk.yaml:2: .*twice"),
        ("memory_key: {{a}}", r"risk.yaml:2: .*"),
        ('memory_key: "{{player id}}"', r"risk.yaml:2: memory_key: .*not a template"),
        ("tools:\n  - python: os:getcwd\n  - python: nowhere:f", r"risk.yaml:4: .*nowhere"),
        ("tools:\n  - python: os:getcwd\n  - python: os:getcwd", r'risk.yaml:4: another tool is named "getcwd"'),
        ("connections:\n  a:\n    openapi: x\n    base_url: ${UNSET_URL}", r"risk.yaml:5: .*UNSET_URL is not set"),
        ("connections:\n  a:\n    openapi: x\n    baseurl: y", r'risk.yaml:5: .*Did you mean "base_url"'),
        ("policy:\n  rules:\n    - {tool: refnd, action: deny}", r'risk.yaml:4: the rule names "refnd"'),
    ],
)
def test_error_gives_file_line_and_fix(text, message):
    with pytest.raises(ConfigError, match=message):
        load_agent(f"instructions: Go.\n{text}\n")


def test_blank_keys_take_their_defaults():
    blank = load_agent("instructions: Go.\ntools:\nconnections:\nmemory_key: ''\nbudget:\nmax_iterations:\nprovider:\n")
    assert (blank.settings.memory_key, blank.settings.max_iterations, blank.settings.tools) == (None, 15, [])


def test_oversized_agent_file_is_rejected():
    with pytest.raises(ConfigError, match="1 MB"):
        load_agent("instructions: " + "a" * 1_100_000)


def test_memory_key_requires_a_name():
    with pytest.raises(ConfigError, match="needs a `name`"):
        load_agent("instructions: Go.\nmemory_key: k")


@pytest.mark.parametrize("key", ["{customer}", "{tenant}-{{user}}"])
def test_memory_key_with_single_braces_is_rejected(key):
    with pytest.raises(ConfigError, match="constant text"):
        Agent(name="desk", instructions="Help.", memory_key=key)


def test_only_connections_and_provider_settings_read_the_environment(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter22")
    settings = load_agent("instructions: Say ${SECRET}.\napi_key: ${SECRET}\nmodel: ${UNSET:-small}").settings
    assert (settings.instructions, settings.api_key.get_secret_value(), settings.model) == (
        "Say ${SECRET}.",
        "hunter22",
        "small",
    )


def test_imports_and_storage_start_at_the_project_root(project):
    (project / "app/config").mkdir(parents=True)
    (project / "app/langgraph.json").write_text("{}")
    (project / "app/mine.py").write_text("def ping() -> str:\n    return 'pong'\n")
    load_agent("instructions: Go.\ntools: [mine:ping]", "app/config/a.yaml", model=ScriptedModel(["Ok."])).run()
    assert (project / "app/.loopwright/state.db").exists()


def test_templates_resolve_references_without_rescanning():
    agent = create_scripted_agent(
        "Ok.", instructions="{{ a.list[1].b }} {{a.list.0}} {{input.q}} {{1+1}}", input_field="{{a}}"
    )
    variables = {"a": {"list": [True, {"b": "{{secret}}"}]}, "secret": "no"}
    agent.run({"q": 7}, variables=variables)
    assert agent.settings.model.requests[0][0].text == "{{secret}} true 7 {{1+1}}"
    assert json.loads(get_last_message(agent)) == variables["a"]


def test_missing_reference_is_reported_and_the_run_id_stays_unused():
    agent = create_scripted_agent("Ok.", instructions="Review {{trigger.player_id}}.")
    with pytest.raises(ConfigError, match=r'\{\{trigger.player_id\}\}.*Did you mean "playerId"'):
        agent.run(variables={"trigger": {"playerId": 1}}, run_id="r")
    assert agent.run(variables={"trigger": {"player_id": 1}}, run_id="r").output == "Ok."


@pytest.mark.parametrize("empty", [None, "", " "])
def test_memory_key_with_an_empty_reference_is_rejected(empty):
    with pytest.raises(ConfigError, match="memory_key"):
        create_scripted_agent(name="a", memory_key="player_{{id}}").run(variables={"id": empty})


def test_input_over_the_limits_is_rejected():
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ConfigError, match="5 MB"):
        create_scripted_agent().run("a" * 5_300_000)
    with pytest.raises(ConfigError, match="200"):
        create_scripted_agent().run(deep)


def ping() -> str:
    return "pong"


@pytest.mark.parametrize(
    "tools",
    [
        ping,
        (ping,),
        {"a": ping}.values(),
        [{"python": ping, "sideEffect": "READ"}],
        [tool(ping, sideEffect="read")],
        [tool("os:path.basename", name="ping")],
        [Path("ping.yaml")],
        [{"agent": Path("ping.yaml")}],
        [tool(Path("ping.yaml"), timeout=5)],
        [{"agent": tool(create_scripted_agent(), name="ping")}],
    ],
)
def test_tools_accept_any_iterable_or_a_single_entry(tools):
    Path("ping.yaml").write_text("instructions: Pong.")
    assert list(create_scripted_agent(tools=tools).definition.registry.tools) == ["ping"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ["helper.yaml"]}, "agent: helper.yaml"),
        ({"tools": [{"agent": ping}]}, "an agent file or an Agent"),
        ({"tools": [ping], "validator": "pong"}, 'Did you mean "ping"'),
        ({"default_information_tools": {"a": {"tool": ping, "parameters": {"x": 1}}}}, 'ping has no parameter "x"'),
        ({"tools": [{"python": ping, "restrictions": {"a": {"force": {"b": "{{c d}}"}}}}]}, "not a template"),
        ({"budget": 5}, "budget: should be a mapping"),
        ({"custom_final_output_message": ""}, "custom_final_output_message"),
    ],
)
def test_misspelled_setting_gets_a_suggestion(settings, message):
    with pytest.raises(ConfigError, match=message):
        create_scripted_agent(**settings)


def test_bare_name_is_rejected_as_a_tool():
    with pytest.raises(ConfigError, match='name="search"'):
        tool("search")


def test_blank_name_defaults_to_the_file_stem():
    assert load_agent("instructions: Go.\nname:").settings.name == "risk"


def test_environment_variables_expand_inside_a_tuple():
    assert list(Agent(instructions="Go.", fallback_models=("${UNSET:-b}",)).settings.fallback_models) == ["b"]


@pytest.mark.parametrize(
    ("text", "location"),
    [
        ("capabilities:\n  # - crm.read", "2: capabilities"),
        ("policy:", "2: policy"),
        ("policy:\n  default:", "3: policy.default"),
        ("policy:\n  rules:", "3: policy.rules"),
        ("policy:\n  rules:\n    - action: allow\n      tool:\n        # - search", "5: policy.rules.0.tool"),
        ("policy:\n  rules:\n    - action: allow\n      sideEffect:", "5: policy.rules.0.sideEffect"),
        ("policy:\n  rules:\n    - action: allow\n      when:", "5: policy.rules.0.when"),
        ("guardrails:", "2: guardrails"),
        ("guardrails:\n  output:", "3: guardrails.output"),
        ("tools:\n  - use: crm.*\n    tags:", "4: tools.0.tags"),
        ("tools:\n  - use: crm.*\n    exclude:", "4: tools.0.exclude"),
        ("tools:\n  use: crm.*\n  restrictions:", "4: tools.restrictions"),
        ("tools:\n  - use: crm.*\n    restrictions:\n      a.b:\n        allow:", "6: tools.0.restrictions.a.b.allow"),
        ("validator:\n  use: crm.check\n  restrictions:", "4: validator.restrictions"),
    ],
)
def test_null_that_would_lift_a_restriction_is_rejected(text, location):
    with pytest.raises(ConfigError, match=f"risk.yaml:{location} has no value"):
        load_agent(f"instructions: Go.\n{text}\n")


def test_none_in_python_means_the_default():
    policy = {"rules": [{"action": "deny", "tool": None}]}
    agent = load_agent("instructions: Go.\ncapabilities:", capabilities=None, policy=policy)
    assert (agent.settings.capabilities, agent.settings.policy.rules[0].tool) == (None, None)
