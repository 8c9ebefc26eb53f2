"""Which settings take templates. In any other, a reference would be used as literal text, so it is refused."""

import re
from collections.abc import Callable
from typing import Any

from pydantic.alias_generators import to_snake

from loopwright.core.errors import ConfigError
from loopwright.settings.secrets import SECRET_REFERENCE
from loopwright.settings.templates import REFERENCE
from loopwright.utils.json_schema import is_too_deep

Keys = tuple[str | int, ...]
ErrorFactory = Callable[[Keys, str], ConfigError]

_TEMPLATE_SETTINGS = re.compile(
    r"(instructions|input_field|memory_key|default_information_tools/[^/]+/parameters"
    r"|.+/restrictions/[^/]+/(allow|force))(/.*)?"
)
# An API key's name decides which parameters the model sees, so it cannot vary between runs.
_SECRET_SETTINGS = re.compile(
    r"connections/[^/]+/((http|mcp)/)?(headers/.+|auth/(?!(type|name|in|location|header|query|cookie)$).+)"
)
_SECRET_MENTION = re.compile(r"\{\{\s*secrets\b")
_ESCAPED_REFERENCE = re.compile(r"\\(?=\{\{[^{}]+\}\})")


def check_template_placement(value: Any, create_error: ErrorFactory, keys: Keys = ()) -> Any:
    r"""Return the unparsed settings `value`, with `\{{name}}` unescaped in the settings that are never rendered."""
    return value if is_too_deep(value) else _check_value(value, create_error, keys)


def _check_value(value: Any, create_error: ErrorFactory, keys: Keys) -> Any:
    if type(value) is dict:
        return {key: _check_value(item, create_error, (*keys, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_check_value(item, create_error, (*keys, index)) for index, item in enumerate(value))
    if not isinstance(value, str) or "{{" not in value:
        return value
    path = "/".join(to_snake(str(key)).replace("/", "_") for key in keys)
    if problem := _find_problem(value, path):
        raise create_error(keys, f"{'.'.join(map(str, keys))} {problem}")
    return value if _TEMPLATE_SETTINGS.fullmatch(path) else _ESCAPED_REFERENCE.sub("", value)


def _find_problem(text: str, path: str) -> str | None:
    if _SECRET_SETTINGS.fullmatch(path):
        rest = SECRET_REFERENCE.sub("", text)
        if match := REFERENCE.search(rest) or _SECRET_MENTION.search(rest):
            return f"has {match[0]}, but takes only {{{{secrets.NAME}}}}. Pass the value in run(secrets={{...}})."
        return None
    for match in REFERENCE.finditer(text):
        if match[1].startswith("secrets."):
            return f"has {match[0]}, but a secret is allowed only as a value in a connection's `auth` and `headers`."
        if not _TEMPLATE_SETTINGS.fullmatch(path):
            return f"takes no template, but has {match[0]}. For that literal text, write \\{match[0]}."
    return None
