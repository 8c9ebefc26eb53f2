"""Tool results as JSON, and schemas whose `$ref`s could crash or stall the validator."""

import itertools
import json
import sqlite3
from collections import namedtuple
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from loopwright import Agent, ConfigError
from loopwright.testing import ScriptedModel, call
from loopwright.utils.json_values import describe_shape, from_json, to_json, to_text
from support.descriptions import body, write_operation
from support.http_api import MockAPI
from support.one_call import observe_call


@dataclass
class Deposit:
    amount: float
    note: str | None = None


class Account(BaseModel):
    opened: date
    password: SecretStr


class Color(Enum):
    RED = "red"


class Broken:
    def __repr__(self):
        raise RuntimeError


class Client:
    def __init__(self):
        self.api_key = "hunter2-hunter2"


def build_cycle():
    items = [1]
    items.append(items)
    return items


def fetch_row():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("select 1 as id").fetchone()


@pytest.mark.parametrize(
    ("create_value", "expected"),
    [
        (lambda: {"a": [1, None, "é"]}, '{"a":[1,null,"é"]}'),
        (lambda: [float("nan"), float("-inf"), None], '["NaN","-Infinity",null]'),
        (lambda: {"id": 2**200}, f'{{"id":{2**200}}}'),
        (lambda: [-(10**100_000)], '["<a negative integer of about 100001 digits>"]'),
        (lambda: [b"text", b"\xff\xd8\x00"], '["text","<3 bytes of binary data>"]'),
        (lambda: Deposit(float("inf")), '{"amount":"Infinity","note":null}'),
        (lambda: Account(opened="2024-01-02", password="x"), '{"opened":"2024-01-02","password":"**********"}'),
        (lambda: {10, 9, "a"}, '[9,10,"a"]'),
        (
            lambda: [Decimal("0.10"), Color.RED, PurePosixPath("/a"), timedelta(hours=1)],
            '["0.10","red","/a","1:00:00"]',
        ),
        (lambda: (n * n for n in range(3)), "[0,1,4]"),
        (lambda: {1: "a", "1": "b", (2, 3): "c", None: "d"}, '{"1":"a","1 (2)":"b","[2,3]":"c","null":"d"}'),
        (lambda: namedtuple("Point", "x y")(1, 2), '{"x":1,"y":2}'),
        (fetch_row, '{"id":1}'),
        (build_cycle, '[1,"<circular reference>"]'),
        (lambda: "cut \ud83d", "cut \ufffd"),
        (lambda: [1, Broken()], '[1,"<Broken that could not be read: RuntimeError>"]'),
    ],
)
def test_any_return_value_is_serialized_for_the_model(create_value, expected):
    def fetch():
        return create_value()

    assert observe_call(fetch) == expected


@pytest.mark.parametrize("create_value", [lambda: "x" * 5_000_000, itertools.count, lambda: range(10**30)])
def test_huge_or_infinite_result_is_truncated(create_value):
    def fetch():
        return create_value()

    assert 0 < len(observe_call(fetch)) < 20_000


def test_attributes_of_an_unknown_object_are_not_exposed():
    assert to_json(Client()).endswith('.Client object>"')


def test_deeply_nested_data_is_truncated():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    assert "<nested too deeply>" in str(from_json(to_json(deep)))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**400), 10**400) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text()) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
ANYTHING = st.recursive(
    st.floats() | st.binary() | st.decimals() | st.datetimes() | st.complex_numbers() | st.text(st.characters()),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.floats() | st.binary(), inner) | st.iterables(inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None)
@given(JSON)
def test_json_round_trip_is_exact(value):
    assert json.dumps(from_json(to_json(value))) == json.dumps(value)


@settings(derandomize=True, database=None, deadline=None)
@given(ANYTHING)
def test_any_value_becomes_strict_json(value):
    text = to_json(value)
    assert json.loads(text.encode(), parse_constant=pytest.fail) == from_json(text)


@pytest.mark.parametrize("text", ["NaN", "[1e999]", f"[{10**30}, NaN]", f"[{10**30}, 1e999]", "[" * 10**5 + "1" * 30])
def test_invalid_json_is_rejected(text):
    with pytest.raises(ValueError, match=r"."):
        from_json(text)


def test_text_is_unchanged():
    assert to_text('say "hi"\n') == 'say "hi"\n'


def test_shape_has_types_and_no_values():
    assert (
        describe_shape([{"id": 7, "tags": ["a", "b"], "seen": None}] * 3)
        == "[3 x {id: number, tags: [2 x string], seen: null}]"
    )
    assert describe_shape({"ann@example.com": {"age": 31}, "bo@example.com": {"age": 40}}) == "{2 keys: {age: number}}"
    wide = {letter * 30: {letter * 30: 1 for letter in "abcdefgh"} for letter in "abcdefgh"}
    assert len(describe_shape(wide)) == 400


def build_reference(number):
    return {"$ref": f"#/$defs/{number}"}


def build_schema(definitions):
    return {
        "type": "object",
        "properties": {"a": build_reference(0)},
        "$defs": {str(n): definition for n, definition in enumerate(definitions)},
    }


def build_cycle(length):
    return build_schema({"properties": {"next": build_reference((n + 1) % length)}} for n in range(length))


UNSAFE_DEFINITIONS = {
    "a long ring": build_cycle(2000),
    "doubling choices": build_schema(
        [*({"anyOf": [build_reference(n + 1), build_reference(n + 1)]} for n in range(40)), {"type": "string"}]
    ),
    "itself": build_schema([{"allOf": [build_reference(0)], "unevaluatedProperties": False}]),
    "itself by name": build_schema([{"$anchor": "me", "allOf": [{"$ref": "#me"}], "unevaluatedProperties": False}]),
    "each other": build_schema({"anyOf": [build_reference(other) for other in range(20)]} for _ in range(20)),
}


@pytest.mark.parametrize("name", UNSAFE_DEFINITIONS)
def test_output_schema_with_unsafe_references_is_rejected(name):
    with pytest.raises(ConfigError, match=r"output_schema has \$refs"):
        Agent(instructions="Go.", output_schema=UNSAFE_DEFINITIONS[name])


def test_output_schema_may_be_recursive_up_to_the_limit():
    model = ScriptedModel([call("final_output", a={"next": {}})])
    assert Agent(instructions="Go.", model=model, output_schema=build_cycle(999)).run().output == {"a": {"next": {}}}


@pytest.mark.parametrize("name", UNSAFE_DEFINITIONS)
def test_operation_with_unsafe_references_is_callable(name):
    write_operation(
        "post", requestBody=body(UNSAFE_DEFINITIONS[name]), top={"$defs": UNSAFE_DEFINITIONS[name]["$defs"]}
    )
    with MockAPI() as api:
        connections = {"api": {"openapi": "api.json", "base_url": api.url}}
        assert observe_call("api.op", {"a": {}}, name="api_op", connections=connections) == '{"done":true}'


def test_error_deep_in_a_recursive_union_is_reported_and_corrected():
    def build_nested(leaf):
        for _ in range(30):
            leaf = {"op": "and", "args": [leaf]}
        return leaf

    operators = [
        {"type": "object", "properties": {"op": {"const": name}, "args": {"items": build_reference(0)}}}
        for name in ("or", "and")
    ]
    schema = build_schema([{"anyOf": [*operators, {"type": "string"}]}])
    model = ScriptedModel([call("final_output", a=build_nested(1)), call("final_output", a=build_nested("x"))])
    assert Agent(instructions="Go.", model=model, output_schema=schema).run().output == {"a": build_nested("x")}
    assert "a: the value is not valid under any of the schemas" in model.requests[-1][-1].content
