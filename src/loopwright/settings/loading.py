"""Loads validated settings from a file or keywords. Errors give the file and line."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_snake
from pydantic_core import ErrorDetails

from loopwright.core.errors import ConfigError
from loopwright.settings.provider import ProviderSettings
from loopwright.settings.schema import DEFAULT_STORAGE, AgentSettings, parse_none
from loopwright.settings.template_placement import check_template_placement
from loopwright.utils.documents import MB, find_line_number, read_document

MAX_AGENT_FILE_BYTES = MB
# Only these read the environment: anywhere else, a variable's value could reach the model.
_ENVIRONMENT_SETTINGS = {"connections", "storage", *ProviderSettings.model_fields}
_OTHER_FILE_KINDS = {"openapi": "an API description", "swagger": "an API description", "cases": "a file of eval cases"}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
# Null is what YAML leaves when the last item of a key is commented out, and for these the default restricts less.
_RESTRICTING_SETTINGS = re.compile(
    r"capabilities|context_overrides|user_budget|guardrails(/\w+)?"
    r"|policy(/default|/rules(/\d+/(tool|side_effect|when(/[^/]+)?))?)?"
    r"|(tools(/\d+)?|validator|default_information_tools/[^/]+/tool)"
    r"/(tags|exclude|side_effect|capability|untrusted|open_world|restrictions(/[^/]+/allow)?)"
    r"|default_information_tools/[^/]+/available_on_loop"
)

Key = str | int
S = TypeVar("S", bound=BaseModel)


@dataclass(frozen=True)
class Source:
    """Where settings came from."""

    file: Path | None
    directory: Path
    """What their paths are relative to."""
    root: Path
    """Where imports, `.env` and default storage start."""
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, compare=False, repr=False)
    """What `${NAME}` reads."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | None) -> "Source":
        if path is None:
            return cls(None, Path.cwd(), Path.cwd())
        file = Path(path).expanduser().resolve()
        return cls(file, file.parent, find_project_root(file.parent))

    def create_error(self, keys: tuple[Key, ...], message: str) -> ConfigError:
        if self.file is None:
            return ConfigError(message)
        return ConfigError(f"{self.format_path(self.file.name)}:{find_line_number(self.file, keys)}: {message}")

    def format_path(self, path: str) -> str:
        """A path from these settings, as one would type it in the working directory."""
        return path if "://" in path else str(self.directory / path).removeprefix(f"{Path.cwd()}{os.sep}")

    @contextmanager
    def locate_errors(self, *keys: Key) -> Iterator[None]:
        """Gives the ConfigErrors raised inside the file and line of `keys`."""
        try:
            yield
        except ConfigError as error:
            raise self.create_error(keys, str(error)) from error.__cause__

    def parse(self, schema: type[S], data: Any) -> S:
        try:
            return schema.model_validate(data)
        except ValidationError as error:
            raise self.create_error(*_describe_error(error.errors()[0])) from None


def find_project_root(directory: Path) -> Path:
    for candidate in (directory, *directory.parents):
        if (candidate / "langgraph.json").is_file() or (candidate / "pyproject.toml").is_file():
            return candidate
    return directory


def load_settings(source: Source, keywords: Mapping[str, Any]) -> AgentSettings:
    """The file's settings, if there is a file, with `keywords` overriding them."""
    overridden = {to_snake(key) for key in keywords}
    data = {key: value for key, value in _read_agent_file(source).items() if to_snake(key) not in overridden}
    _reject_blank_restrictions(data, source, ())
    data.update(keywords)
    for key, value in data.items():
        value = data[key] = check_template_placement(value, source.create_error, (key,))
        if to_snake(key) in _ENVIRONMENT_SETTINGS:
            data[key] = _expand_variables(value, source, (key,))
    if "storage" not in data and os.environ.get("LOOPWRIGHT_STORAGE"):
        data["storage"] = os.environ["LOOPWRIGHT_STORAGE"]
    settings = source.parse(AgentSettings, data)
    if source.file and "name" not in settings.model_fields_set:
        return settings.model_copy(update={"name": source.file.stem})
    return settings


def load_storage_url(source: Source) -> str | None:
    """The storage setting alone, so that an agent's runs can be found even when its other settings are wrong."""
    data = _read_agent_file(source)
    url = os.environ.get("LOOPWRIGHT_STORAGE") or DEFAULT_STORAGE
    if "storage" in data:
        url = _expand_variables(data["storage"], source, ("storage",))
    return str(url) if parse_none(url) else None


def _read_agent_file(source: Source) -> dict[str, Any]:
    if source.file is None:
        return {}
    data = read_document(source.file, max_bytes=MAX_AGENT_FILE_BYTES, file_kind="agent file", unique_keys=True)
    if not isinstance(data, dict):
        raise source.create_error((), "an agent file is a mapping of settings, such as `instructions: ...`.")
    for key, kind in _OTHER_FILE_KINDS.items():
        if key in data and "instructions" not in data:
            raise source.create_error((key,), f"this is {kind}, where an agent file is needed.")
    return data


def _reject_blank_restrictions(value: Any, source: Source, keys: tuple[Key, ...]) -> None:
    if value is None:
        if _RESTRICTING_SETTINGS.fullmatch("/".join(to_snake(str(key)) for key in keys)):
            message = "has no value, which would lift its restriction. Give it a value, or remove the key."
            raise source.create_error(keys, f"{'.'.join(map(str, keys))} {message}")
    elif isinstance(value, dict | list) and len(keys) < 6:  # No setting above is deeper.
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _reject_blank_restrictions(item, source, (*keys, key))


def _expand_variables(value: Any, source: Source, keys: tuple[Key, ...]) -> Any:
    # Not map_json: an error needs the key path of its value to report the line.
    if isinstance(value, dict):
        return {key: _expand_variables(item, source, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expand_variables(item, source, (*keys, index)) for index, item in enumerate(value)]
    if not isinstance(value, str | os.PathLike):
        return value

    def get_variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        resolved = source.env.get(name) or default
        if resolved is None:
            raise source.create_error(
                keys, f"the environment variable {name} is not set. Set it, or give a default: ${{{name}:-value}}."
            )
        return resolved

    return _VARIABLE.sub(get_variable, str(value))


def _describe_error(error: ErrorDetails) -> tuple[tuple[Key, ...], str]:
    # Pydantic puts the branch of a union into the location; no file has such a key.
    keys = tuple(key for key in error["loc"] if not re.fullmatch(r"OpenAPI|HTTP|MCP|ToolSource|bool|.*\[.*", str(key)))
    location = ".".join(map(str, keys))
    if error["type"] == "key":
        return (*keys, error["ctx"]["key"]), f"{location}: {error['msg']}" if location else error["msg"]
    if error["type"] == "missing":
        return keys, f"{location} is required."
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should").rstrip(".")
    if error["type"] in ("model_type", "dict_type"):
        message = "should be a mapping of keys to values"
    if error["type"] == "string_type" and isinstance(error["input"], dict):
        message += '. In YAML, put quotes around a value that starts with "{{"'
    message += "" if message.endswith("?") else "."
    return keys, f"{location}: {message}" if location else message
