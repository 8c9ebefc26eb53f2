"""Coercions for untyped JSON. Published descriptions are often malformed, so a wrong type reads as absent."""

import json
import logging
from decimal import Decimal
from typing import Any

import orjson

from loopwright.utils.json_values import to_json

logger = logging.getLogger("loopwright.openapi")


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return str(value) if isinstance(value, (int, float)) else ""


def is_true(value: Any) -> bool:
    return value is True or value in ("true", "yes")


def dump_json(value: Any) -> str:
    """Serialize `value` with orjson. Also a cache key, since generated descriptions repeat the same schemas."""
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # An integer beyond 64 bits.
        return json.dumps(value, separators=(",", ":"))


def to_text(value: Any) -> str:
    if isinstance(value, float):  # Never 5.0 for an integer, nor 1e-07.
        text = format(Decimal(repr(value)), "f")  # Decimal.normalize would round to 28 digits.
        return text.rstrip("0").rstrip(".") if "." in text else text
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)
