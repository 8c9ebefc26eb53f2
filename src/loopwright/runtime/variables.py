"""Refuses a variable that has no JSON form, since the run would get a description of it instead."""

import math
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl

from loopwright.core.errors import ConfigError
from loopwright.utils.json_values import MAX_DEPTH, simplify_object

_TEXT_TYPES = (date, time, timedelta, UUID, PurePath, Fraction, AnyUrl)
_ADDRESS_TYPES = (IPv4Address, IPv6Address, IPv4Network, IPv6Network)


def validate_variables(variables: Mapping[str, Any]) -> None:
    for name, value in variables.items():
        _validate_value(value, (name,), depth=0)


def _validate_value(value: Any, path: tuple[Any, ...], depth: int) -> None:
    if value is None or isinstance(value, str | int):
        return
    if depth > MAX_DEPTH:
        raise _create_error(path[:1], "a circular or too deeply nested value")
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _validate_value(item, (*path, key), depth + 1)
    elif isinstance(value, float | Decimal):
        if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
            raise _create_error(path, str(value))
    elif not isinstance(value, (*_TEXT_TYPES, *_ADDRESS_TYPES)):
        _validate_value(_convert_object(value, path), path, depth + 1)


def _convert_object(value: Any, path: tuple[Any, ...]) -> Any:
    error = _create_error(path, f"of type {type(value).__name__}")
    if isinstance(value, Iterator):  # Reading a file or a cursor would consume it.
        raise error
    try:
        converted = simplify_object(value)
    except Exception as cause:
        raise error from cause
    is_text = isinstance(value, Enum) or (isinstance(value, bytes | bytearray) and converted.encode() == value)
    if isinstance(converted, str) and not is_text:
        raise error
    return converted


def _create_error(path: tuple[Any, ...], description: str) -> ConfigError:
    return ConfigError(
        f"The variable {'.'.join(map(str, path))} is {description}, which has no JSON form. Convert it, "
        "or pass an object for tools in run(deps=...) and a credential in run(secrets=...)."
    )
