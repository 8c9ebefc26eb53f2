"""The docs' examples run, their links resolve, and the generated files are current."""

import json
import re
import runpy
import shutil
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

import loopwright
from loopwright.settings.loading import Source, load_settings
from loopwright.settings.schema import AgentSettings
from support.provider import KEY, call

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EDITOR_SCHEMA = jsonschema_rs.validator_for(json.loads((REPOSITORY / "src/loopwright/agent.schema.json").read_text()))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def parametrize_pages(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if find_code_blocks(page, language)], ids=lambda page: page.name
    )


def build_example(schema):
    if "properties" in schema:
        return {name: build_example(subschema) for name, subschema in schema["properties"].items()}
    return schema["enum"][0] if "enum" in schema else {"array": [], "string": "text"}.get(schema.get("type"), 1)


def build_reply(body):
    tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", [])}
    return (
        call("final_output", **build_example(tools["final_output"]["parameters"]))
        if "final_output" in tools
        else "Done."
    )


@pytest.fixture
def example_project(project, provider, monkeypatch):
    """A project with the repository's examples, the environment variables in the docs, and a loopback provider."""
    for directory in "config", "tools":
        shutil.copytree(REPOSITORY / directory, project / directory)
    shutil.copytree(project / "config", project, dirs_exist_ok=True)
    (project / "pyproject.toml").touch()
    for name in re.findall(r"\$\{(\w+)\}", "".join(page.read_text() for page in PAGES)):
        monkeypatch.setenv(name, provider.url if "URL" in name else KEY)
    provider.script(build_reply)

    class LoopbackAgent(loopwright.Agent):
        def __init__(self, **settings):
            super().__init__(**settings if "model" in settings else settings | provider.settings)

        @classmethod
        def from_file(cls, path, **overrides):
            return super().from_file(path, **overrides if "model" in overrides else overrides | provider.settings)

    monkeypatch.setattr(loopwright, "Agent", LoopbackAgent)


@parametrize_pages("python")
def test_python_examples_run(page, example_project):
    for block in find_code_blocks(page, "yaml"):
        if match := re.match(r"# (\S+\.yaml)\n", block):
            Path(match[1]).write_text(block)
    namespace = {"__name__": "__main__"}
    for block in find_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


@parametrize_pages("yaml")
def test_yaml_examples_pass_loader_and_editor_schema(page, example_project):
    for block in find_code_blocks(page, "yaml"):
        data = yaml.safe_load(block)
        if isinstance(data, dict) and "cases" not in data and data.keys() & AgentSettings.model_fields.keys():
            data = {"name": "example", "instructions": "Go."} | data
            load_settings(Source.from_path(None), data)
            EDITOR_SCHEMA.validate(data)


def test_editor_schema_accepts_example_agents_and_rejects_unknown_keys():
    for path in (REPOSITORY / "config").glob("*.yaml"):
        if not path.is_symlink():
            EDITOR_SCHEMA.validate(yaml.safe_load(path.read_text()))
    assert EDITOR_SCHEMA.is_valid({"instructions": "Go.", "maxIterations": 3})
    assert not EDITOR_SCHEMA.is_valid({"instructions": "Go.", "tools": [{"use": "a.b", "timeuot": 3}]})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_page_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_generated_files_are_current():
    for path, generate in runpy.run_path(str(REPOSITORY / "scripts/write_reference.py"))["FILES"].items():
        assert (REPOSITORY / path).read_text() == generate(), "Run `make docs`."
