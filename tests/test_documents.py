import codecs
import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from loopwright.core.errors import ConfigError
from loopwright.utils.documents import MAX_NESTING, find_line_number, parse_document, read_document
from loopwright.utils.json_values import to_json

DATA = {"name": "café 😀", "steps": [1, {"id": 123456789012345678901234567890}], "text": "a\nb\n"}
AS_YAML = "name: café 😀\nsteps:\n  - 1\n  - id: 123456789012345678901234567890\ntext: |\n  a\n  b\n"


def parse_text(text, name="a.yaml", **options):
    return parse_document(text.encode(), name, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yaml", AS_YAML), ("a.json", json.dumps(DATA, indent="\t")), ("a.yaml", json.dumps(DATA, indent="\t"))],
)
def test_result_is_independent_of_encoding_and_newlines(name, text, newline, encoding):
    assert parse_document(text.replace("\n", newline).encode(encoding), name, unique_keys=True) == DATA


def test_scalars_follow_yaml_1_2_and_keys_are_strings():
    text = "on: no\n200: 2024-01-02\nnull: [12:30, 007, 1_000, =, 1e3, 0x1F, ~, TRUE, '1', !!str 2, -.inf]"
    values = ["12:30", "007", "1_000", "=", 1000.0, "0x1F", None, True, "1", "2", float("-inf")]
    assert parse_text(text) == {"on": "no", "200": "2024-01-02", "null": values}


def test_valid_yaml_that_libyaml_misreads_is_parsed():
    assert parse_text('a: "x\x80\x85y"\nb: one\u2028two') == {"a": "x\x80\x85y", "b": "one\u2028two"}
    assert parse_text("a: |-\n  \t\n  text\n") == {"a": "\t\ntext"}


def test_sibling_keys_override_merged_mapping():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    assert parse_text(text, unique_keys=True)["c"] == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "# nothing\n", "a.yaml:1: the file is empty"),
        ("a.json", " \n", "a.json:1: the file is empty"),
        ("a.yaml", "a: 1\nb: 2\na: 3", 'a.yaml:3: the key "a" is given twice'),
        ("a.json", '{"a": {"b": "{",\n\t"\\u0062": 2}}', 'a.json:2: the key "b" is given twice'),
        ("a.json", '{"a": 1,\n}', "a.json:2: not valid JSON: trailing comma"),
        ("a.json", '{"a": 1},\n{"a": 2}', "a.json:1: not valid JSON"),
        ("a.yaml", "a:\n\tb: 1", "a.yaml:2: .* Indent with spaces"),
        ("a.yaml", "a:\xa01\nb: 2", "non-breaking space"),
        ("a.json", '{\n\t// why\n"a": 1}', "a.json:2: .* Remove the comment"),
        ("a.yaml", "a: 1\nkey: {{player.id}}", "a.yaml:2: .* put quotes"),
        ("a.yaml", "a: 1\n---\nb", "a.yaml:3: a second document"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "a.yaml:1: the tag"),
        ("a.yaml", "a: &a [*a]", r'a.yaml:1: "\*a" is inside "&a" itself'),
        ("a.yaml", "a: &a\n  b: {c: *a}", r'a.yaml:2: "\*a" is inside "&a" itself'),
        ("a.yaml", "a: *bold", "a.yaml:1: no .* If it is text, quote it"),
        ("a.yaml", "a: 1\nb: \x01", "a.yaml:2: not valid YAML"),
        ("a.yaml", "a: " + "9" * 5000, "too long"),
    ],
)
def test_invalid_file_error_has_line_number(name, text, message):
    with pytest.raises(ConfigError, match=message):
        parse_text(text, name, unique_keys=True)


def test_non_unicode_encoding_is_refused():
    with pytest.raises(ConfigError, match=r"a.yaml:2: .*UTF-8"):
        parse_document("a: 1\nb: café".encode("cp1252"), "a.yaml")


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_nesting_is_accepted_up_to_limit(name):
    assert parse_text("[" * MAX_NESTING + "1" + "]" * MAX_NESTING, name)
    for depth in (MAX_NESTING + 1, 300_000):
        with pytest.raises(ConfigError, match="limit of 200"):
            parse_text("[" * depth + "1" + "]" * depth, name)


def test_aliases_cannot_bypass_limits():
    wide = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    with pytest.raises(ConfigError, match="alias expansion exceeds the limit"):
        parse_text(wide)
    deep = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_NESTING))
    with pytest.raises(ConfigError, match="limit of 200"):
        parse_text(deep)


def test_missing_or_oversized_file_is_named_in_error(tmp_path):
    path = tmp_path / "agent.yaml"
    with pytest.raises(ConfigError, match=r"agent\.yaml: cannot read the agent file: No such file"):
        read_document(path, max_bytes=2**20, file_kind="agent file")
    path.write_text("#" * (2**20 + 1))
    with pytest.raises(ConfigError, match="limit of 1 MB"):
        read_document(path, max_bytes=2**20, file_kind="agent file")


def test_line_number_is_found_for_snake_or_camel_case_key(tmp_path):
    as_yaml, as_json = tmp_path / "a.yaml", tmp_path / "a.json"
    as_yaml.write_bytes(codecs.BOM_UTF8 + b"name: x\r\ntools:\r\n  - a\r\n  - use: b\r\n    maxFailures: 0\r\n")
    as_json.write_text('{"name": "\\ud83d\\ude00",\n\t"tools": [\n"a",\n{"use": "b",\n"maxFailures": 0}]}')
    for path in (as_yaml, as_json):
        assert find_line_number(path, ["tools", 1, "max_failures"]) == 5
        assert find_line_number(path, ["tools", 1, "missing"]) == 4
        assert find_line_number(path, ["use"]) == 1


STRINGS = st.text("abc é\n:#-'\"", max_size=8)
VALUES = st.recursive(
    st.booleans() | st.integers() | STRINGS,
    lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(STRINGS, VALUES))
def test_dumped_yaml_and_json_round_trip(data):
    assert parse_text(yaml.safe_dump(data), unique_keys=True) == data
    assert parse_text(json.dumps(data), "a.json", unique_keys=True) == data


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"[]{}:,-?|>\"'\n\t !#%", "&a ", "*a", "<<: ", "a: ", "1", "---\n"])).map("".join))
def test_any_text_gives_plain_data_or_config_error(text):
    with contextlib.suppress(ConfigError):
        data = parse_text(text, unique_keys=True)
        assert json.loads(json.dumps(data)) == data


@pytest.mark.parametrize("text", ["+441234567890", "+44", "+1.5551234567", "0x00ff", "0o17", "1234e56", "7e999", "007"])
def test_identifier_that_looks_like_a_number_stays_text(text):
    assert parse_text(f"a: {text}") == {"a": text}


def test_numbers_stay_numbers():
    assert parse_text("[-5, 0.50, .5, 1e6, 2.5e-3, !!int +7]") == [-5, 0.5, 0.5, 1e6, 0.0025, 7]
    assert parse_text("a: [+5, 0x1F]", is_description=True) == {"a": [5, 31]}


def test_decimal_stays_text_where_a_string_is_meant():
    text = "apiVersion: 2.10\nheaders: {X-Api: 1.50}\nmcp: {args: [--python, 3.10]}\ncall: {args: {price: 1.50}}"
    expected = {"apiVersion": "2.10", "headers": {"X-Api": "1.50"}, "mcp": {"args": ["--python", "3.10"]}}
    assert parse_text(text) == expected | {"call": {"args": {"price": 1.5}}}
    assert parse_text("conversion: 0.10\nid: {force: 1.10}") == {"conversion": 0.1, "id": {"force": "1.10"}}


@pytest.mark.parametrize(("name", "text"), [("a.yaml", "- 9876543210.987654321"), ("a.json", "[9876543210.987654321]")])
def test_decimal_keeps_every_digit(name, text):
    assert to_json(parse_text(text, name, unique_keys=True)) == "[9876543210.987654321]"
