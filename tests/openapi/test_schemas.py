import json

import jsonschema_rs
import pytest

from loopwright import Agent, ConfigError
from loopwright.models.schemas import normalize_tool_schema
from support.descriptions import TEXT, body, create_connection, parameter, properties, ref, write_operation

INTEGER = {"type": "integer"}


def build_tool(schema, required=True, **schemas):
    write_operation("post", requestBody=body(schema, required=required), top={"components": {"schemas": schemas}})
    return create_connection().get_tool("op")


def is_accepted(tool, arguments):
    is_valid = jsonschema_rs.Draft202012Validator(tool.full_parameters()).is_valid(arguments)
    assert (
        jsonschema_rs.Draft202012Validator(normalize_tool_schema(tool.parameters)).is_valid(arguments) or not is_valid
    )
    return is_valid


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "nullable": True, "enum": ["a"]}, None, "b"),
        ({"allOf": [properties(a=TEXT)], "nullable": True}, None, {"a": 1}),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.1, 0),
        ({"type": "Int", "maximum": "10", "multipleOf": 0, "minLength": -1}, 10, 11),
        ({"type": "string", "pattern": "[unclosed"}, "a", 1),
        ({"type": "object", "patternProperties": {"[unclosed": TEXT}, "additionalProperties": False}, {"a": 1}, 1),
        ({"type": "string", "pattern": "/^a+$/"}, "aa", "b"),
        ({"type": "string", "pattern": "/^a+$/i"}, "aA", "b"),
        ({"type": "string", "format": "int-or-string"}, 8080, True),
        ({"type": "object", "oneOf": [TEXT, INTEGER]}, 1, {}),
        ({"type": "string", "enum": [1, True]}, "true", "2"),
        ({"type": "array", "enum": ["a"], "items": TEXT}, ["a"], ["b"]),
        ({"type": "array", "items": [TEXT, INTEGER]}, ["a", 1], [1]),
        ({"type": "file", "enum": [], "required": True, "properties": None}, "a", 1),
        (properties(a=TEXT | {"required": True}), {"a": ""}, {}),
        (properties(id=TEXT | {"readOnly": True}, a=TEXT) | {"required": ["id", "a"]}, {"a": ""}, {}),
        ({"oneOf": [properties(a=TEXT), properties(b=TEXT)]}, {"a": ""}, "a"),
        ({"allOf": [properties(a=TEXT) | {"additionalProperties": False}, properties(b=TEXT)]}, {"b": ""}, {"c": ""}),
        ({"allOf": [{"pattern": "a", "maxLength": 5}, {"pattern": "b", "maxLength": 9}]}, "ab", "b"),
        ({"type": "object", "default": {"$ref": "https://example.com/x"}, "example": {"$ref": "#/x"}}, {}, 1),
        (properties(**{"$ref": TEXT}), {"$ref": "a"}, {"$ref": 1}),
        ({"properties": ref("Fields")}, {"a": "a"}, {"a": 1}),
        ({"$ref": "#/$defs/Inner", "$defs": {"Inner": TEXT}}, "a", 1),
    ],
)
def test_malformed_schema_validates_as_intended(schema, valid, invalid):
    tool = build_tool(properties(value=schema), Fields={"a": TEXT})
    assert is_accepted(tool, {"value": valid})
    assert not is_accepted(tool, {"value": invalid})


def test_defaults_are_coerced_in_both_schemas():
    write_operation(parameters=[parameter("limit", schema=INTEGER | {"default": "20"})])
    tool = create_connection().get_tool("op")
    assert tool.parameters["properties"] == tool.full_parameters()["properties"] == {"limit": INTEGER | {"default": 20}}


def get_offered_tool(provider, **entry):
    connections = {"api": {"openapi": "api.json", "base_url": provider.settings["base_url"]}}
    provider.script("Done.")
    tools = [{"use": "api.op", **entry}]
    Agent(instructions="Go.", connections=connections, tools=tools, storage=None, **provider.settings).run()
    return provider.requests[0]["tools"][0]


def test_pattern_is_shown_as_text_and_enforced(provider):
    branch = TEXT | {"pattern": "^refs/"}
    tool = build_tool(properties(a=branch, b={"description": "Theirs.", "oneOf": [branch]}) | {"required": ["a", "b"]})
    assert get_offered_tool(provider, parameter_descriptions={"a": "Mine."})["function"]["parameters"][
        "properties"
    ] == {
        "a": TEXT | {"description": "Mine. Pattern: ^refs/"},
        "b": TEXT | {"description": "Theirs. Pattern: ^refs/"},
    }
    assert [is_accepted(tool, {"a": value, "b": "refs/a"}) for value in ("refs/heads/main", "main")] == [True, False]


def test_schemas_differing_only_in_description_keep_their_own():
    variants = {
        "own": TEXT | {"description": "Own."},
        "none": TEXT,
        "referred": ref("Id"),
        "subtype": {"allOf": [ref("Id")]},
    }
    variants["overridden"] = ref("Id") | {"description": "Nearer."}
    tool = build_tool(properties(**variants, inner=properties(**variants)), Id=TEXT | {"description": "An id."})
    rendered = tool.parameters["properties"]
    for level in (rendered, rendered["inner"]["properties"]):
        assert [level[name].get("description") for name in variants] == ["Own.", None, "An id.", "An id.", "Nearer."]


def test_shared_long_enum_is_emitted_once():
    zones = TEXT | {"description": "A zone.", "enum": [f"zone-{n}" for n in range(500)]}
    tool = build_tool(properties(**{f"p{n}": ref("Zone") for n in range(50)}), Zone=zones)
    assert json.dumps(tool.full_parameters()).count("zone-499") == 1


def test_integers_beyond_64_bits_stay_exact():
    tool = build_tool(properties(a={"enum": [2**70]}, b={"enum": [2**70 + 1]}))
    assert tool.parameters["properties"] == {"a": {"enum": [2**70]}, "b": {"enum": [2**70 + 1]}}


def test_circular_schema_is_rendered_once_and_validated_to_any_depth():
    tool = build_tool(properties(tree=ref("Tree")), Tree=properties(name=TEXT, child=ref("Tree")))
    assert tool.parameters["properties"]["tree"] == properties(name=TEXT, child={"type": "object"})
    assert is_accepted(tool, {"tree": {"child": {"child": {"child": {"name": "a"}}}}})
    assert not is_accepted(tool, {"tree": {"child": {"child": {"child": {"name": 1}}}}})


def test_parent_that_lists_its_subtypes_does_not_loop():
    pet = properties(name=TEXT) | {"oneOf": [ref("Cat"), ref("Dog")]}
    cat, dog = (
        {"allOf": [ref("Pet"), properties(**{sound: TEXT}), {"required": [sound]}]} for sound in ("purr", "bark")
    )
    tool = build_tool(ref("Pet"), Pet=pet, Cat=cat, Dog=dog)
    assert list(tool.parameters["properties"]) == ["name", "purr", "bark"]
    assert is_accepted(tool, {"name": "Rex", "bark": "loud"})
    assert not is_accepted(tool, {"name": "Rex"})


def test_optional_body_requires_properties_once_any_is_given():
    tool = build_tool(properties(a=TEXT, b=TEXT) | {"required": ["a"]}, required=False)
    validator = jsonschema_rs.Draft202012Validator(tool.full_parameters())
    assert [validator.is_valid(arguments) for arguments in ({}, {"a": ""}, {"b": ""})] == [True, True, False]
    assert tool.parameters["required"] == ["a"]


def test_broken_ref_is_logged_and_accepts_any_value(caplog):
    tool = build_tool(properties(a=ref("Gone"), b=ref("Loop")), Loop=ref("Loop"))
    assert is_accepted(tool, {"a": 1, "b": 1})
    assert "schemas/Gone' points at nothing" in caplog.text


def test_huge_schema_is_pruned_for_model_and_fully_validated():
    levels = {
        f"L{n}": properties(**{f"p{i}": ref(f"L{n + 1}") | {"description": "長い説明。" * 50} for i in range(12)})
        for n in range(8)
    }
    small = TEXT | {"description": "Kept whole. " * 20 + "End."}
    zones = TEXT | {"enum": [f"zone-{n}" for n in range(5000)]}
    tool = build_tool(properties(big=ref("L0"), small=small, zone=zones), L8=INTEGER, **levels)
    assert len(json.dumps([tool.description, tool.parameters])) < 16_000
    assert tool.parameters["properties"]["small"] == small
    for leaf, zone, is_valid in ((1, "zone-4999", True), ("one", "zone-1", False), (1, "nowhere", False)):
        for _ in range(8):
            leaf = {"p11": leaf}
        assert is_accepted(tool, {"big": leaf, "zone": zone}) is is_valid


def test_thousands_of_arguments_fit_and_required_ones_are_kept():
    tool = build_tool(properties(**{f"field_{n}": TEXT for n in range(3000)}) | {"required": ["field_2999"]})
    assert len(json.dumps(tool.parameters)) < 16_000
    assert "field_2999" in tool.parameters["properties"]
    assert is_accepted(tool, {"field_2999": "", "field_2998": ""})


def test_trailing_optional_arguments_lose_descriptions_first():
    fillers = {f"field_{n}": TEXT | {"description": "A custom field."} for n in range(250)}
    track = TEXT | {"enum": ["in", "out"], "description": "Which side of the call to stream."}
    tool = build_tool(properties(first=track, **fillers, needed=track) | {"required": ["needed"]})
    rendered = tool.parameters["properties"]
    assert rendered["first"] == rendered["needed"] == track
    assert rendered["field_0"] == fillers["field_0"]
    assert rendered["field_249"] == TEXT


def test_required_arguments_are_pruned_after_optional_ones():
    mode = TEXT | {"enum": ["a", "b"], "description": "How."}
    tool = build_tool(properties(**{f"f{n}": TEXT for n in range(1000)}, mode=mode) | {"required": ["mode"]})
    assert tool.parameters["properties"]["mode"] == mode


@pytest.mark.parametrize(
    ("count", "schema"),
    [(3000, TEXT), (300, TEXT | {"pattern": "^a"}), (250, {"anyOf": [{"minimum": 1}, {"minLength": 1}]})],
)
def test_tool_is_within_16_kb_as_sent_to_groq(provider, count, schema):
    build_tool(properties(**{f"f{n}": schema for n in range(count)}))
    assert 8_000 < len(json.dumps(get_offered_tool(provider), separators=(",", ":"))) <= 16_000


def test_long_schema_cycle_does_not_crash_validator():
    tool = build_tool(ref("S0"), **{f"S{n}": properties(next=ref(f"S{(n + 1) % 5000}")) for n in range(5000)})
    assert not is_accepted(tool, {"next": {"next": {"next": 1}}})


def test_refs_nested_beyond_limit_are_refused():
    with pytest.raises(ConfigError, match="limit of 200"):
        build_tool(ref("S0"), **{f"S{n}": {"allOf": [ref(f"S{n + 1}")]} for n in range(500)})
