"""Reads JSON and YAML files into plain data, with line numbers in errors."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import from_json

from loopwright.core.errors import ConfigError
from loopwright.utils import json_values

MAX_NESTING = 200
MB = 1024 * 1024

_NESTING_ERROR = f"nesting exceeds the limit of {MAX_NESTING} levels."

_KEYWORD_VALUES = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
# Digits with a leading zero stay a string: 007 is an id or a postal code, and a number would lose the zeros.
_NUMBER = re.compile(
    r"(?P<integer>[-+]?(0|[1-9][0-9]*)|0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<real>[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?)"
    r"|(?P<special>[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))"
)
# In a file that a user writes, these stay strings too: a phone number, a hexadecimal id, a commit such as 1234e56.
_IDENTIFIER = re.compile(r"\+.*|0[ox].*|(?=.{7})[0-9]+[eE][0-9]+|[0-9]+[eE][0-9]{3,}")
_JSON_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")
# Keys whose values are strings, although 2.10 looks like a number.
_STRING_KEY = re.compile(r"(?i:(.*[_-])?(version|release|revision|tag|id)s?)|.*[a-z](Version|Id)s?|args")
_STRING_MAPPING_KEYS = ("headers", "extra_headers", "extraHeaders", "server_variables", "serverVariables", "env")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(\w+)")

_INVALID_ESCAPE_ERROR = "found invalid Unicode character escape code"  # libyaml's message.

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:]+')
# Valid in YAML 1.2, but libyaml rejects them or reads line breaks. They are parsed as private-use placeholders.
_TO_PLACEHOLDER = {code: 0x100000 + code for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
_FROM_PLACEHOLDER = {placeholder: code for code, placeholder in _TO_PLACEHOLDER.items()}

_SYNTAX_HINTS = {
    "^ *\t": "Indent with spaces, not tabs.",
    "\xa0": "There is a non-breaking space here. Replace it with a plain one.",
    "^```": "Remove the Markdown fence.",
    "^ *(//|/\\*)": "Remove the comment.",
}


def read_document(path: Path | str, *, max_bytes: int, file_kind: str, unique_keys: bool = False) -> Any:
    """Read and parse `path`. `file_kind` names the kind of file in error messages, such as "agent file"."""
    data = read_bytes(path, max_bytes=max_bytes, file_kind=file_kind)
    return parse_document(data, str(path), unique_keys=unique_keys)


def read_bytes(path: Path | str, *, max_bytes: int, file_kind: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: cannot read the {file_kind}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: the {file_kind} is larger than the limit of {max_bytes / MB:.3g} MB.")
    return data


def parse_document(data: bytes, name: str, *, unique_keys: bool = False, is_description: bool = False) -> Any:
    """Parse JSON, or YAML with 1.2 scalars. Keys are strings. The last duplicate key wins, unless `unique_keys`.

    With `is_description`, YAML may contain surrogate pairs, and a decimal keeps its source text where the API
    description means a string.
    """
    if data.startswith(b"{") and not unique_keys:
        with suppress(ValueError):  # Decoding a big file can take twice as long as parsing it.
            return from_json(data, allow_inf_nan=False)
    text = decode_text(data, name)
    has_json_suffix = name.lower().endswith(".json")
    if re.match(r"\s*\S" if has_json_suffix else r"\s*[\[{]", text):
        try:
            document = from_json(text, allow_inf_nan=False)  # Its own nesting limit is the same as ours.
        except ValueError as error:
            if has_json_suffix:
                problem, _, position = str(error).partition(" at line ")
                line = int(position.partition(" ")[0] or 1)
                hint = _find_syntax_hint(text.replace("\t", " "), line)
                message = _NESTING_ERROR if "recursion" in problem else f"not valid JSON: {problem}.{hint}"
                raise ConfigError(f"{name}:{line}: {message}") from None
        else:
            if not unique_keys:
                return document
            _DocumentBuilder(name, len(text), unique_keys).build_document(_iter_json_events(text))
            with suppress(ValueError):  # It refuses 1e999.
                return json_values.from_json(text)
            return document
    try:
        return _parse_yaml(text, name, unique_keys, is_description)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # Newer libyaml releases enforce their own limit first.
            raise ConfigError(f"{name}:{line}: {_NESTING_ERROR}") from None
        start = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = _find_syntax_hint(text, line)
        raise ConfigError(f"{name}:{line}: not valid YAML: {error.problem}{start}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: not valid YAML: {error.reason}.") from None


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _find_syntax_hint(text: str, line: int) -> str:
    """Return a likely cause on `line` or the line before it, since the parsers' messages give none."""
    nearby_text = "\n".join(text.split("\n", line)[max(line - 2, 0) : line])[:2000]
    hints = (f" {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, nearby_text, re.MULTILINE))
    return next(hints, "")


def _parse_yaml(text: str, name: str, unique_keys: bool, is_description: bool) -> Any:
    def build_document(events: Iterable[Any]) -> Any:
        return _DocumentBuilder(name, len(text), unique_keys, is_description).build_document(events)

    try:
        return build_document(_iter_yaml_events(text))
    except yaml.scanner.ScannerError as error:
        # libyaml rejects a block scalar that starts with a tab, and the surrogate pairs that Java generators emit.
        may_be_surrogate_pair = is_description and error.problem == _INVALID_ESCAPE_ERROR
        if not may_be_surrogate_pair and "where an indentation space is expected" not in str(error.problem):
            raise
        try:
            return build_document(map(_join_surrogates, _iter_yaml_events(text, yaml.BaseLoader)))
        except ConfigError:
            raise
        except (ValueError, OverflowError):  # Raised by the Python parser for an escape above U+10FFFF.
            raise error from None


def find_line_number(path: Path | str, keys: Sequence[str | int]) -> int:
    """Return the line of the longest prefix of `keys` in the file, matching snake_case or camelCase."""
    line = 1
    with suppress(OSError, ValueError, yaml.YAMLError):  # The caller is already reporting a more specific error.
        text = decode_text(Path(path).read_bytes(), str(path))
        events = _iter_json_events(text) if str(path).lower().endswith(".json") else _iter_yaml_events(text)
        node = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        for key in map(_normalize_key, keys):
            if not isinstance(node, yaml.CollectionStartEvent):
                break
            children = _iter_children(events)
            if isinstance(node, yaml.MappingStartEvent):
                names = islice(children, 0, None, 2)
                match = next((name for name in names if _normalize_key(getattr(name, "value", "")) == key), None)
                node = match and next(children, None)
            else:
                match = node = next((item for index, item in enumerate(children) if str(index) == key), None)
            line = match.start_mark.line + 1 if match else line
    return line


def _iter_children(events: Iterator[Any]) -> Iterator[Any]:
    """Yield the first event of each child of the collection that has just started."""
    depth = 0
    for event in events:
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth < 0:
            return
        if depth == 0 and isinstance(event, yaml.NodeEvent):
            yield event
        depth += isinstance(event, yaml.CollectionStartEvent)


def _normalize_key(key: str | int) -> str:
    return str(key).replace("_", "").lower()


@dataclass(slots=True)
class _OpenCollection:
    """A sequence or mapping whose end event has not been reached."""

    value: Any
    start: Any
    expanded_before: int
    key: str | None = None
    merged: Any = None
    height: int = 1


class _DocumentBuilder:
    """Builds data iteratively. PyYAML's own composer recurses in C, and crashes on deep nesting."""

    def __init__(self, name: str, size: int, unique_keys: bool, is_description: bool = False) -> None:
        self.name = name
        self.unique_keys = unique_keys
        self.is_description = is_description
        # Keyed by id, since 2.1 == 2.10. Storing the number keeps its id from being reused.
        self.decimal_texts: dict[int, tuple[float, str]] = {}
        self.expanded_size = size
        self.max_expanded_size = max(10 * size, 5 * MB)
        self.anchors: dict[str, tuple[Any, int, int]] = {}

    def build_document(self, events: Iterable[Any]) -> Any:
        documents: list[Any] = []
        current = _OpenCollection(documents, None, 0)
        parents: list[_OpenCollection] = []
        for event in events:
            event_type = type(event)
            expects_key = current.key is None and type(current.value) is dict
            if event_type is yaml.ScalarEvent:
                value = event.value if expects_key else self.parse_scalar(event)
                if event.anchor:
                    self.anchors[event.anchor] = value, len(event.value), 0
            elif event_type is yaml.MappingStartEvent or event_type is yaml.SequenceStartEvent:
                if len(parents) >= MAX_NESTING:
                    raise self.create_error(event, _NESTING_ERROR)
                if event.tag:
                    self.parse_tag(event)
                parents.append(current)
                current = _OpenCollection({} if event_type is yaml.MappingStartEvent else [], event, self.expanded_size)
                continue
            elif event_type is yaml.MappingEndEvent or event_type is yaml.SequenceEndEvent:
                collection, current = current, parents.pop()
                value = self.close_collection(collection, event)
                current.height = max(current.height, collection.height + 1)
                expects_key = current.key is None and type(current.value) is dict
            elif event_type is yaml.AliasEvent:
                value, height = self.resolve_alias(event, parents, current)
                current.height = max(current.height, height + 1)
            else:
                continue

            if expects_key:
                current.key = self.parse_key(value, current, event)
            elif current.key == "<<" and isinstance(value, dict | list):
                current.key, current.merged = None, current.merged or []
                current.merged += value if isinstance(value, list) else [value]
            elif current.key is not None:
                current.value[current.key], current.key = value, None
            elif parents:
                current.value.append(value)
            elif value is not None:
                if documents:
                    raise self.create_error(event, 'a second document follows "---". Keep one document in a file.')
                documents.append(value)
        if not documents:
            raise ConfigError(f"{self.name}:1: the file is empty.")
        return documents[0]

    def parse_key(self, key: Any, mapping: _OpenCollection, event: Any) -> str:
        if isinstance(key, dict | list):
            raise self.create_error(event, "a key must be a string. If this is a {{template}}, put quotes around it.")
        if self.unique_keys and str(key) in mapping.value:
            raise self.create_error(event, f'the key "{key}" is given twice. Keep one.')
        return str(key)

    def parse_scalar(self, event: Any) -> Any:
        text = event.value
        is_typed = self.parse_tag(event) in ("int", "float", "bool", "null") if event.tag else event.implicit[0]
        if not is_typed:
            return text
        number = None if text[:1].isalpha() else _NUMBER.fullmatch(text)
        if not number:
            return _KEYWORD_VALUES.get(text, text)
        if not (self.is_description or event.tag) and _IDENTIFIER.fullmatch(text):
            return text
        if len(text) > 3000:  # Python limits int-string conversion to 4300 digits.
            raise self.create_error(event, "this number is too long. Put quotes around it.")
        if number["integer"]:
            return int(text, 0)
        real = float(text if number["real"] else text.replace(".", ""))
        if text != repr(real):
            if not self.is_description and _JSON_DECIMAL.fullmatch(text) and math.isfinite(real):
                real = json_values.from_json(text)
            self.decimal_texts[id(real)] = real, text
        return real

    def parse_tag(self, event: Any) -> str | None:
        standard = _STANDARD_TAG.fullmatch(event.tag)
        if not standard:
            raise self.create_error(event, f'the tag "{event.tag}" is not supported. If it is text, quote it.')
        return standard[1]

    def close_collection(self, collection: _OpenCollection, event: Any) -> Any:
        value = collection.value
        if collection.merged:
            if not all(isinstance(source, dict) for source in collection.merged):
                raise self.create_error(collection.start, '"<<" can only merge mappings.')
            value = {key: item for source in (*reversed(collection.merged), value) for key, item in source.items()}
        if self.decimal_texts and type(value) is dict:
            self.restore_decimal_texts(value)
        if collection.start.anchor:
            source_size = event.end_mark.index - collection.start.start_mark.index
            alias_size = self.expanded_size - collection.expanded_before
            self.anchors[collection.start.anchor] = value, source_size + alias_size, collection.height
        return value

    def restore_decimal_texts(self, mapping: dict[str, Any]) -> None:
        """Restore unquoted decimals that are meant as strings: version 2.10 is not version 2.1."""
        targets: list[tuple[Any, set[str]]] = [(mapping.get("info"), {"version"})]
        if mapping.get("type") in ("string", ["string", "null"]):  # A schema without its own `type` may be numeric.
            targets.append((mapping, {"default", "const", "enum"}))
        if "url" in mapping and isinstance(mapping.get("variables"), dict):
            targets += [(variable, {"default", "enum"}) for variable in mapping["variables"].values()]
        for key, value in mapping.items() if not self.is_description else ():
            if key in _STRING_MAPPING_KEYS and isinstance(value, dict):
                targets.append((value, set(value)))
            elif _STRING_KEY.fullmatch(key):
                targets += [(mapping, {key}), (value, {"force", "allow"})]
        for target, keys in targets:
            for key in target.keys() & keys if isinstance(target, dict) else ():
                target[key] = self.get_source_text(target[key])

    def get_source_text(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.get_source_text, value))
        return self.decimal_texts[id(value)][1] if id(value) in self.decimal_texts else value

    def resolve_alias(self, event: Any, parents: list[_OpenCollection], current: _OpenCollection) -> tuple[Any, int]:
        if event.anchor not in self.anchors:
            if any(parent.start and parent.start.anchor == event.anchor for parent in (*parents, current)):
                hint = 'A value cannot contain itself. For a recursive schema, use "$ref".'
                raise self.create_error(event, f'"*{event.anchor}" is inside "&{event.anchor}" itself. {hint}')
            raise self.create_error(event, f'no "&{event.anchor}" precedes "*{event.anchor}". If it is text, quote it.')
        value, size, height = self.anchors[event.anchor]
        self.expanded_size += size
        if self.expanded_size > self.max_expanded_size:
            raise self.create_error(event, "alias expansion exceeds the limit of 10 times the file's size or 5 MB.")
        if len(parents) + height > MAX_NESTING:
            raise self.create_error(event, _NESTING_ERROR)
        return value, height

    def create_error(self, event: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self.name}:{event.start_mark.line + 1}: {problem}")


def _iter_json_events(text: str) -> Iterator[Any]:
    """Yield YAML events for valid JSON: the JSON parser reports no line numbers, and libyaml rejects some JSON."""
    mark: Any = yaml.Mark("", 0, 0, 0, None, 0)
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)
        elif token in "{[":
            yield (yaml.MappingStartEvent if token == "{" else yaml.SequenceStartEvent)(None, None, True, mark, mark)
        elif token in "]}":
            yield yaml.SequenceEndEvent(mark, mark)
        else:
            yield yaml.ScalarEvent(None, None, (False, True), from_json(token) if token[0] == '"' else "", mark, mark)


def _iter_yaml_events(text: str, parser: Any = yaml.CBaseLoader) -> Iterator[Any]:
    def restore_placeholders(event: Any) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            event.value = event.value.translate(_FROM_PLACEHOLDER)
        return event

    if any(chr(code) in text for code in _TO_PLACEHOLDER):
        return map(restore_placeholders, iter(parser(text.translate(_TO_PLACEHOLDER)).get_event, None))
    return iter(parser(text).get_event, None)


def _join_surrogates(event: Any) -> Any:
    """The Python parser reads the two escapes of a surrogate pair as two characters."""
    if hasattr(event, "value"):
        try:
            event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise yaml.scanner.ScannerError(None, None, _INVALID_ESCAPE_ERROR, event.start_mark) from None
    return event
