"""Loads a project's environment, agents and storage."""

import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotenv import dotenv_values, load_dotenv
from dotenv.parser import parse_stream

from loopwright.core.errors import ConfigError
from loopwright.settings.loading import Source, find_project_root, load_settings, load_storage_url
from loopwright.settings.provider import MODEL_CHOICE_KEYS
from loopwright.settings.schema import DEFAULT_STORAGE
from loopwright.telemetry.otel import set_up_from_environment
from loopwright.utils.documents import decode_text, read_bytes

if TYPE_CHECKING:
    from loopwright.agent import Agent
    from loopwright.storage import Storage

MAX_ENV_BYTES = 1_000_000


def load_env(file: Path | None = None) -> Path:
    """Read the `.env` of the project that holds `file`, or the working directory, and return that project's root.

    A variable that is already set keeps its value. Telemetry starts here, if the variables enable it.
    """
    root = Source.from_path(file).root if file else find_project_root(Path.cwd())
    load_dotenv(stream=_read_env_file(root))
    with redirect_stdout(sys.stderr):  # The console exporters bind sys.stdout when they are created.
        set_up_from_environment()
    return root


def load_agent(file: Path, **overrides: Any) -> "Agent":
    """Load the agent in `file`, with its project's `.env`. An override of None is ignored."""
    return open_agent(file, resolve_overrides(file, **overrides))


def load_keyless_agent(file: Path, **overrides: Any) -> "Agent":
    """Load an agent for a command that calls no model, so that an `api_key: ${NAME}` need not be set."""
    return open_agent(file, resolve_overrides(file, **overrides) | {"api_key": None})


def resolve_overrides(file: Path, **overrides: Any) -> dict[str, Any]:
    """Convert command-line options to `Agent` keywords. A different provider clears the model settings in `file`."""
    load_env(file)
    keywords = {key: value for key, value in overrides.items() if value is not None}
    if "storage" in keywords:
        keywords["storage"] = find_storage(keywords["storage"]).url
    if "provider" in keywords:
        cleared_model = dict.fromkeys(key for key in MODEL_CHOICE_KEYS if key != "provider")
        if load_settings(Source.from_path(file), cleared_model).provider != keywords["provider"].lower():
            return cleared_model | keywords
    return keywords


def open_agent(file: Path, keywords: dict[str, Any]) -> "Agent":
    from loopwright.agent import Agent

    with redirect_stdout(sys.stderr):  # What a tool's module prints on import is not part of the output.
        return Agent.from_file(file, **keywords)


def find_storage(url: str | None = None, agent_file: Path | None = None) -> "Storage":
    """Open the storage at `url`, else that of `agent_file`, else that of the working directory's project."""
    from loopwright.storage import open_storage

    if url is not None:
        return open_storage(url if ":" in url else f"sqlite:///{url}", Path.cwd())
    if agent_file:
        root = load_env(agent_file)
        if url := load_storage_url(Source.from_path(agent_file)):
            return open_storage(url, root)
        raise ConfigError(f"{agent_file} stores no runs: its storage is set to none.")
    # This .env is not loaded: a run found here may belong to another project, with keys of its own.
    root = find_project_root(Path.cwd())
    environment = {**dotenv_values(stream=_read_env_file(root)), **os.environ}
    return open_storage(environment.get("LOOPWRIGHT_STORAGE") or DEFAULT_STORAGE, root)


def _read_env_file(root: Path) -> io.StringIO:
    file = root / ".env"
    content = read_bytes(file, max_bytes=MAX_ENV_BYTES, file_kind=".env file") if file.is_file() else b""
    text = decode_text(content, str(file))
    for binding in parse_stream(io.StringIO(text, newline=None)):
        if binding.error or "\0" in binding.original.string:
            raw_text = binding.original.string  # Omitted from the message, since it may contain a secret.
            line = binding.original.line + raw_text.removesuffix(raw_text.lstrip()).count("\n")
            raise ConfigError(f"{file}:{line}: write each line as NAME=value.")
    return io.StringIO(text, newline=None)
