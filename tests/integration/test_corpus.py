"""Published descriptions from the directories in OPENAPI_CORPUS, each with their operation counts in counts.json."""

import json
import os
import re
from pathlib import Path

import jsonschema_rs
import pytest

from loopwright import Agent
from loopwright.core.tool import ToolContext, ToolSpec
from loopwright.models.schemas import encode_tools, normalize_tool_schema
from loopwright.settings.openapi import OpenAPISettings
from loopwright.tools.openapi import OpenAPIConnection
from loopwright.utils.secrets import SecretRedactor
from support.http_api import MockAPI
from support.provider import call

DIRECTORIES = [Path(path).resolve() for path in os.environ.get("OPENAPI_CORPUS", "").split(os.pathsep) if path]
CORPUS = {
    file: (directory, count)
    for directory in DIRECTORIES
    for file, count in json.loads((directory / "counts.json").read_text()).items()
}
COUNTS = {file: count for file, (_, count) in CORPUS.items()}
TOKEN = "token-of-the-test"

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not COUNTS, reason="OPENAPI_CORPUS is not set")]


@pytest.fixture
def api():
    with MockAPI() as server:
        yield server


def create_connection(file, api):
    settings = OpenAPISettings(openapi=file, base_url=api.url, auth={"type": "bearer", "token": TOKEN})
    directory = CORPUS[file][0]
    return OpenAPIConnection("api", settings, directory=directory, root=directory, secrets=SecretRedactor())


def generate_example(schema, root, optional_levels):
    """Generate a value for `schema`, including optional properties down to `optional_levels`."""
    if not isinstance(schema, dict):
        return "x"
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema and "enum" not in schema:
        variant = next((option for option in schema["anyOf"] if option.get("type") != "null"), schema["anyOf"][0])
        variant = root["$defs"][variant["$ref"].rpartition("/")[2]] if "$ref" in variant else variant
        merged = {key: value for key, value in schema.items() if key != "anyOf"} | variant
        if "properties" in schema:
            base_properties, variant_properties = schema["properties"], variant.get("properties", {})
            merged["properties"] = base_properties | {
                name: base_properties.get(name, {}) | inner for name, inner in variant_properties.items()
            }
        merged["required"] = schema.get("required", []) + variant.get("required", [])
        return generate_example(merged, root, optional_levels)
    if "enum" in schema:
        return schema["enum"][0]
    json_type = schema.get("type", "object" if "properties" in schema else "string")
    json_type = json_type if isinstance(json_type, str) else json_type[0]
    if json_type == "object":
        properties = schema.get("properties", {})
        names = [*schema.get("required", []), *(properties if optional_levels > 0 else ())]
        return {name: generate_example(properties.get(name), root, optional_levels - 1) for name in names}
    if json_type == "array":
        length = max(schema.get("minItems", 0), int(optional_levels >= 0))
        return [generate_example(schema.get("items"), root, optional_levels) for _ in range(length)]
    if json_type in ("integer", "number"):
        return min(schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1), schema.get("maximum", 2**40))
    return {"boolean": True, "null": None}.get(json_type, "1" * max(1, schema.get("minLength", 1)))


@pytest.mark.parametrize("file", COUNTS)
async def test_every_operation_becomes_small_valid_tool_that_sends_request(file, api, caplog):
    connection = create_connection(file, api)
    tools = [connection.get_tool(operation.id) for operation in connection.operations]
    assert len({tool.name for tool in tools}) == len(tools) == COUNTS[file]
    assert not caplog.records

    for tool in tools:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name)
        assert len(json.dumps([tool.name, tool.description, tool.parameters])) <= 16_000, tool.name
        assert len(encode_tools((ToolSpec(tool.name, tool.description, tool.parameters),), True)) <= 16_000, tool.name
        full_schema = tool.full_parameters()
        validator, model_validator = map(
            jsonschema_rs.Draft202012Validator, (full_schema, normalize_tool_schema(tool.parameters))
        )
        for optional_levels in (0, 2):
            arguments = generate_example(full_schema, full_schema, optional_levels)
            errors = [error.message for error in validator.iter_errors(arguments)]
            # `generate_example` does not try to satisfy these constraints.
            assert all(
                re.search("does not match|non-unique|less than 1 property|'anyOf'|not allowed for", error)
                for error in errors
            ), tool.name
            if not errors and arguments.keys() >= set(tool.parameters.get("required", ())):
                model_validator.validate(arguments)
            api.requests.clear()
            await tool.call(arguments, ToolContext("run", idempotency_key="key"))
            [request] = api.requests
            assert request.headers["Authorization"] == f"Bearer {TOKEN}"
            assert "{" not in request.target, tool.name


async def test_stripe_nested_forms_use_brackets(api):
    tool = create_connection("stripe.yaml", api).get_tool("PostCheckoutSessions")
    arguments = {"success_url": "u", "line_items": [{"price": "p", "quantity": 2}], "metadata": {"a": "b"}}
    jsonschema_rs.validate(tool.full_parameters(), arguments)
    await tool.call(arguments, ToolContext("run"))
    form = api.requests[0].body.decode().replace("%5B", "[").replace("%5D", "]")
    assert form == "success_url=u&line_items[0][price]=p&line_items[0][quantity]=2&metadata[a]=b"


def test_slack_token_is_never_an_argument(api):
    slack = create_connection("slack.json", api)
    assert not [
        operation.id
        for operation in slack.operations
        if "token" in slack.get_tool(operation.id).full_parameters()["properties"]
    ]


@pytest.mark.parametrize("file", [file for file, count in COUNTS.items() if count > 128])
def test_tool_search_reaches_every_operation_within_groq_limit(file, api, provider):
    operations = [entry.id for entry in create_connection(file, api).operations]
    names = [f"api_{number}" for number in range(len(operations))]
    tools = [{"use": f"api.{entry}", "name": name} for entry, name in zip(operations, names, strict=True)]
    connections = {"api": {"openapi": CORPUS[file][0] / file, "base_url": api.url}}
    agent = Agent(instructions="Go.", connections=connections, tools=tools, storage=None, **provider.settings)
    offered = set()
    for start in range(0, len(names), 3):
        provider.script([call("tool_search", query=name) for name in names[start : start + 3]], "Found.")
        agent.run()
        offered |= {entry["function"]["name"] for entry in provider.requests.pop()["tools"]}
    assert offered == {*names, "tool_search"}
