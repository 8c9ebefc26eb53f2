"""Converts any value to JSON or text that a model can read and a database can store."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from types import NoneType
from typing import Any

import orjson
from pydantic import BaseModel

MAX_ITEMS = 100_000
"""How much is read of an iterator, which may be endless."""
MAX_DEPTH = 200
MAX_INTEGER_BITS = 13_000  # Python neither prints nor parses more than 4,300 digits.
MAX_SHAPE_CHARS = 400

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[- ]){0,39}\d{0,2}")
# Variation selectors and fillers count as printable, but show as nothing and can carry a hidden message.
_INVISIBLE = re.compile(r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


class ExactFloat(float):
    """A JSON number with more digits than a float holds. Arithmetic rounds it; `str` and `to_json` do not."""

    __slots__ = ("_text",)
    __hash__ = float.__hash__

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return self.to_decimal() == other.to_decimal() if isinstance(other, ExactFloat) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def is_integer(self) -> bool:
        return self.to_decimal() == self.to_decimal().to_integral_value()

    def to_decimal(self) -> Decimal:
        return Decimal(self._text)


_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", ExactFloat: "number", NoneType: "null"}


def to_json(value: Any) -> str:
    """Compact JSON for any value. What JSON cannot hold is described in a string."""
    try:
        data = orjson.dumps(value, default=_convert_unsupported, option=orjson.OPT_PASSTHROUGH_DATACLASS)
        # orjson writes NaN and the infinities as null, which would read as "no value".
        if b"null" not in data or orjson.loads(data) == value:
            return data.decode()
    except Exception:
        pass
    return orjson.dumps(_to_json_value(value, set())).decode()


def to_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return fix_surrogates(value) if isinstance(value, str) else to_json(value)


def from_json(text: str) -> Any:
    """Parse JSON, keeping every digit of a number. Raises ValueError, for NaN and the infinities too."""
    if not may_hold_long_number(text):
        return orjson.loads(text)
    try:
        return json.loads(text, parse_float=_parse_float, parse_constant=_parse_float)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def may_hold_long_number(text: str) -> bool:
    """Whether `text` has 16 digits in a row, apart from a decimal point. A float holds any 15."""
    return b"0" * 16 in text.encode(errors="replace").translate(_DIGITS_TO_ZERO, delete=b".")


def map_json(value: Any, transform: Callable[[Any], Any], keys: bool = False) -> Any:
    """Copy `value`, applying `transform` to every leaf and, with `keys`, to every dict key. Tuples become lists."""
    if isinstance(value, dict):
        return {transform(key) if keys else key: map_json(item, transform, keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_json(item, transform, keys) for item in value]
    return transform(value)


def stringify_large_integers(value: Any) -> Any:
    """Replace each ExactFloat and integer beyond 64 bits with its digits: LangGraph's serializer raises on one."""
    return map_json(value, lambda leaf: str(leaf) if _is_long_number(leaf) else leaf)


def _is_long_number(value: Any) -> bool:
    return isinstance(value, ExactFloat) or (isinstance(value, int) and not -(2**63) <= value < 2**64)


def describe_shape(value: Any) -> str:
    """The form of JSON data without its values, such as `[120 x {id: number, tags: [2 x string]}]`."""
    text = _format_shape(value, depth=4)
    return text if len(text) <= MAX_SHAPE_CHARS else text[: MAX_SHAPE_CHARS - 1] + "…"


def escape_control_characters(text: str) -> str:
    """`text` with JSON's escapes for whatever could control a terminal or hide from a reviewer."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(
        char if char.isprintable() and not _INVISIBLE.match(char) else json.dumps(char)[1:-1] for char in text
    )


def drain_iterator(items: Iterator[Any]) -> list[Any]:
    """The items of an iterator, ending in a note if there were too many."""
    drained = list(islice(items, MAX_ITEMS + 1))
    return drained if len(drained) <= MAX_ITEMS else [*drained[:MAX_ITEMS], f"<cut after {MAX_ITEMS} items>"]


def _parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:30]} is not a number that JSON allows")
    # A value that underflows to zero may have an exponent that Decimal refuses.
    if len(text) <= 16 or not value or repr(value) == text or Decimal(repr(value)) == Decimal(text):
        return value
    # Without trailing zeros, equal numbers have equal digests.
    return ExactFloat(text if "e" in text.lower() else re.sub(r"\.$", ".0", text.rstrip("0")))


def fix_surrogates(text: str) -> str:
    """`text` as a plain str, with its surrogate pairs joined and U+FFFD for any lone half."""
    if type(text) is str and text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _to_json_value(value: Any, parents: set[int]) -> Any:
    """`value` in JSON's own types. `parents` holds the ids of the containers around it."""
    try:
        if value is None or isinstance(value, str | int | float):
            return _convert_scalar(value)
        if id(value) in parents:
            return "<circular reference>"
        if len(parents) >= MAX_DEPTH:
            return "<nested too deeply>"
        parents.add(id(value))
        try:
            if isinstance(value, dict | Mapping):
                return _convert_mapping(value, parents)
            if type(value) in (list, tuple):
                return [_to_json_value(item, parents) for item in value]
            return _to_json_value(simplify_object(value), parents)
        finally:
            parents.remove(id(value))
    except Exception as error:
        return f"<{type(value).__name__} that could not be read: {type(error).__name__}>"


def _convert_scalar(value: str | float | None) -> Any:
    if isinstance(value, str):
        return fix_surrogates(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return f"<{'a negative' if value < 0 else 'an'} integer of about {int(math.log10(abs(value))) + 1} digits>"
    if _is_long_number(value):
        return orjson.Fragment(str(value))
    return float(value) if isinstance(value, float) else value  # orjson refuses a subclass, such as NumPy's.


def _convert_mapping(mapping: Mapping[Any, Any], parents: set[int]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for key, item in mapping.items():
        name = to_text(_to_json_value(key, parents))
        while name in converted:  # 1 and "1" are different keys, and neither value may be lost.
            name = f"{name} ({len(converted) + 1})"
        converted[name] = _to_json_value(item, parents)
    return converted


def simplify_object(value: Any) -> Any:
    """One step from an object towards JSON. Attributes are never enumerated: they may hold credentials."""
    value_type = type(value)
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, warnings=False)
    if dataclasses.is_dataclass(value_type):
        return _get_public_fields(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return _decode_bytes(bytes(value))
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, to_text(item)))
    for method in ("_asdict", "to_dict", "tolist"):  # Named tuples and database rows; pandas; NumPy.
        if hasattr(value_type, method):
            return getattr(value, method)()
    if isinstance(value, Collection) and hasattr(value_type, "keys"):  # sqlite3.Row
        return dict(value)
    if isinstance(value, Collection | Iterator):
        return drain_iterator(iter(value))
    if isinstance(value, BaseException):
        return f"{value_type.__name__}: {value}"
    # The default repr holds an address, which would make equal results look different.
    return re.sub(r" at 0x[0-9a-fA-F]+>$", ">", str(value))


def _convert_unsupported(value: Any) -> Any:
    return orjson.Fragment(str(value)) if isinstance(value, ExactFloat) else _get_public_fields(value)


def _get_public_fields(value: Any) -> dict[str, Any]:
    """A dataclass's public fields. Raises TypeError for anything else."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(type(value)) if field.name[0] != "_"}


def _decode_bytes(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return f"<{len(data)} bytes of binary data>"


def _format_shape(value: Any, depth: int) -> str:
    if isinstance(value, list):
        if not value or not depth:
            return f"[{len(value)} items]"
        return f"[{len(value)} x {_format_shape(value[0], depth - 1)}]"
    if isinstance(value, dict):
        if not value or not depth:
            return f"{{{len(value)} keys}}"
        first_items = list(islice(value.items(), 20))
        # Keys such as ids and addresses are data.
        if not all(_FIELD_NAME.fullmatch(str(key)) for key, _ in first_items):
            return f"{{{len(value)} keys: {_format_shape(first_items[0][1], depth - 1)}}}"
        fields = ", ".join(f"{key}: {_format_shape(item, depth - 1)}" for key, item in first_items)
        omitted_count = len(value) - len(first_items)
        return f"{{{fields}, … {omitted_count} more}}" if omitted_count else f"{{{fields}}}"
    return _TYPE_NAMES.get(type(value), "value")
