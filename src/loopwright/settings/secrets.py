"""`{{secrets.NAME}}` in a connection's `auth` and `headers`."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import SecretStr

from loopwright.settings.base import create_key_error

SECRET_REFERENCE = re.compile(r"(?<!\\)\{\{\s*secrets\.([\w-]+)\s*\}\}")

S = TypeVar("S", bound=Any)
"""The settings of a connection, which have `auth` and `headers`."""


def list_secret_names(settings: Any) -> list[str]:
    return sorted(_find_names([*settings.headers.values(), *dict(settings.auth or {}).values()]))


def render_secrets(settings: S, values: Mapping[str, str]) -> S:
    """Return a copy with `values` in place. A header, or the `auth`, that refers to any other secret is omitted."""
    headers = {
        name: _render_value(value, values).strip()
        for name, value in settings.headers.items()
        if _find_names(value) <= values.keys()
    }
    auth, templates = None, {key: value for key, value in settings.auth or () if _find_names(value)}
    if settings.auth and _find_names(list(templates.values())) <= values.keys():
        auth = settings.auth.model_copy(update={key: _render_value(value, values) for key, value in templates.items()})
    rendered: S = settings.model_copy(update={"auth": auth, "headers": headers})
    return rendered


def render_discovery_secrets(settings: S) -> S:
    """Return the settings with which a connection lists its tools, before any run has supplied secrets."""
    values = {name: value.get_secret_value() for name, value in settings.discovery_secrets.items()}
    return render_secrets(settings, values)


def validate_discovery_secrets(settings: S) -> S:
    for name in sorted(settings.discovery_secrets.keys() - list_secret_names(settings)):
        message = f'discovery_secrets has "{name}", but neither `auth` nor `headers` refers to {{{{secrets.{name}}}}}.'
        raise create_key_error("discovery_secrets", message)
    return settings


def _find_names(value: Any) -> set[str]:
    if isinstance(value, list):
        return {name for item in value for name in _find_names(item)}
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    return set(SECRET_REFERENCE.findall(text)) if isinstance(text, str) else set()


def _render_value(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_render_value(item, values) for item in value]
    if isinstance(value, SecretStr):
        return SecretStr(_render_value(value.get_secret_value(), values))
    return SECRET_REFERENCE.sub(lambda match: values[match[1]], value)
