"""Configures the LangGraph server and runs it in this process."""

import logging
import os
import secrets
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import ASGIApp, Message

from loopwright.agent import Agent
from loopwright.core.errors import AgentError, ConfigError
from loopwright.inspector import create_app
from loopwright.inspector.project import Project
from loopwright.server.guard import INSPECTOR_PATH, AccessControlMiddleware, is_loopback
from loopwright.utils.documents import read_document

MIN_TOKEN_LENGTH = 16
STUDIO_ORIGIN = "https://smith.langchain.com"
_DEFAULT_CORS = {
    "allow_origins": [STUDIO_ORIGIN, "https://eu.smith.langchain.com"],
    "allow_methods": ["*"],
    "allow_headers": ["*"],
    "expose_headers": ["x-pagination-total", "x-pagination-next", "content-location", "location", "link"],
    "allow_private_network": True,  # Chrome requires it when a public page, such as Studio, calls a private address.
}
_MAX_CONFIG_BYTES = 1_000_000
_OBJECT_KEYS = ("graphs", "http", "auth")
_FORWARDED_KEYS = ("store", "auth", "priority", "ui", "ui_config", "webhooks", "checkpointer", "disable_persistence")
_MODULE_NAME = "loopwright_served"
"""The server accepts graphs and an app only as import paths, so they are attributes of this synthetic module."""


@dataclass(frozen=True)
class ServerLinks:
    agents: list[str]
    unlisted: list[str]
    """The project's agent files whose names are absent from langgraph.json."""
    api: str
    studio: str
    inspector: str


def launch_server(
    root: Path, files: Sequence[Path], *, host: str, port: int, jobs: int, on_ready: Callable[[ServerLinks], None]
) -> None:
    """Serve `files`, else the graphs of the project's langgraph.json, else its agent files, until a signal arrives."""
    token = _read_token(host)
    if find_spec("langgraph_api") is None:
        raise ConfigError("The LangGraph server is not installed. Install Loopwright's `server` extra.")
    config, module = _read_config(root, has_token=bool(token)), ModuleType(_MODULE_NAME)
    files = [file.resolve() for file in files]
    discovered = [] if files else Project(root, ()).list_agent_files()
    if files or not config.get("graphs"):
        config["graphs"], unlisted = _register_graphs(root, files or [file.path for file in discovered], module), []
    else:
        unlisted = [file.label for file in discovered if file.name not in config["graphs"]]
    try:  # The server would fall back to a random port, which no client is configured for.
        socket.create_server((host, port)).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None

    # Separate from `token`, because the Inspector shows hidden steps and edits agent files.
    inspector_token = secrets.token_urlsafe(24)
    api = f"http://{socket.gethostname() if host == '0.0.0.0' else host}:{port}"
    studio, inspector = f"{STUDIO_ORIGIN}/studio/?baseUrl={api}", f"{api}{INSPECTOR_PATH}/?token={inspector_token}"
    monitor = _StartupMonitor(lambda: on_ready(ServerLinks(list(config["graphs"]), unlisted, api, studio, inspector)))

    def build_app(attribute: str) -> Starlette:
        """Build `module.app` lazily, since the project's custom app may need the server's environment."""
        if attribute != "app":
            raise AttributeError(attribute)
        from langgraph_api.api import load_custom_app  # type: ignore[import-untyped]

        app: Starlette = (config["http"].get("app") and load_custom_app(config["http"]["app"])) or Starlette()
        inspector_app = create_app(root, token=inspector_token, files=files, in_server=True)
        app.routes.insert(0, Mount(INSPECTOR_PATH, inspector_app))
        # Not `add_middleware`: the server reorders that list, and puts its `/operator` routes before all of it.
        app.build_middleware_stack = partial(wrap_stack, app.build_middleware_stack)  # type: ignore[method-assign]
        return app

    def wrap_stack(build_stack: Callable[[], ASGIApp]) -> ASGIApp:
        from loopwright.server.protocols import install_adapters

        install_adapters()
        return monitor.wrap_app(AccessControlMiddleware(build_stack(), token, config["http"]["cors"]))

    vars(module)["__getattr__"] = build_app
    sys.modules[_MODULE_NAME] = module
    try:
        _run_server(root, config, host=host, port=port, jobs=jobs)
    except SystemExit as exit:
        if exit.code:
            raise monitor.error from None


def _read_token(host: str) -> str | None:
    token = os.environ.get("LOOPWRIGHT_TOKEN", "").strip()
    hint = "Set LOOPWRIGHT_TOKEN to a long random value, such as one from `openssl rand -hex 24`."
    if not token and not is_loopback(host):
        raise ConfigError(f"--host {host} is not a loopback address, so it requires a token. {hint}")
    if token and not (len(token) >= MIN_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise ConfigError(f"The token must be {MIN_TOKEN_LENGTH} or more printable ASCII characters. {hint}")
    return token or None


def _read_config(root: Path, *, has_token: bool) -> dict[str, Any]:
    """Return the project's langgraph.json, with safe defaults for the keys that it omits."""
    file = root / "langgraph.json"
    config = read_document(file, max_bytes=_MAX_CONFIG_BYTES, file_kind="configuration") if file.is_file() else {}
    if not isinstance(config, dict) or not all(isinstance(config.get(key) or {}, dict) for key in _OBJECT_KEYS):
        raise ConfigError(f"{file} must be a JSON object, and so must its {', '.join(_OBJECT_KEYS)}.")
    # A webhook makes the server send a request to a URL that the client chooses.
    http: dict[str, Any] = {"disable_webhooks": not config.get("webhooks"), **(config.get("http") or {})}
    config["http"] = http | {"cors": _DEFAULT_CORS | (http.get("cors") or {})}
    if prefix := http.get("mount_prefix") or os.environ.get("MOUNT_PREFIX") or os.environ.get("LANGGRAPH_MOUNT_PREFIX"):
        raise ConfigError(f"The mount prefix {prefix!r} would exempt routes from access control. Add it in a proxy.")
    # Otherwise any client with the token could bypass the project's `auth` by sending Studio's header.
    if has_token and config.get("auth"):
        config["auth"] |= {"disable_studio_auth": True}
    return config


def _register_graphs(root: Path, files: Sequence[Path], module: ModuleType) -> dict[str, str]:
    """Add each agent file's graph to `module`, and return the import paths by agent name."""
    if not files:
        raise ConfigError(f"There is no agent in {root}. Name an agent file, or run `loopwright init`.")
    files_by_name: dict[str, Path] = {}
    for index, file in enumerate(dict.fromkeys(files)):
        agent = Agent.from_file(file)
        if (other := files_by_name.setdefault(agent.settings.name, file)) != file:
            raise ConfigError(f'{other} and {file} are both named "{agent.settings.name}". Rename one.')
        setattr(module, f"graph_{index}", agent.graph)
    return {name: f"{_MODULE_NAME}:graph_{index}" for index, name in enumerate(files_by_name)}


def _run_server(root: Path, config: dict[str, Any], *, host: str, port: int, jobs: int) -> None:
    os.chdir(root)
    sys.path += [str(root / path) for path in (".", *config.get("dependencies", ())) if (root / path).is_dir()]
    (root / ".langgraph_api").mkdir(mode=0o700, exist_ok=True)  # The server would make its database world-readable.
    os.environ.update(LANGGRAPH_CLI_NO_ANALYTICS="1", LANGGRAPH_NO_VERSION_CHECK="true")
    from langgraph_api.cli import run_server  # type: ignore[import-untyped]

    # Suppress the banner, the log line for each step, and a warning on which a user cannot act.
    os.environ.setdefault("LOG_LEVEL", "WARNING")
    logging.getLogger().setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "`durability` has no effect")
    run_server(
        host,
        port,
        graphs=config["graphs"],
        n_jobs_per_worker=jobs,
        http=config["http"] | {"app": f"{_MODULE_NAME}:app"},
        # `.env` is already loaded, without overriding the environment.
        env=None if config.get("env") in (".env", "./.env") else config.get("env"),
        **{key: config[key] for key in _FORWARDED_KEYS if key in config},
    )


class _StartupMonitor:
    """Observes the ASGI lifespan messages: calls `on_ready` after startup, or keeps the cause of its failure."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        self.error: Exception = AgentError("The server failed to start. See its log above.")

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        return lambda scope, receive, send: app(scope, receive, lambda message: send(self._handle_message(message)))

    def _handle_message(self, message: Message) -> Message:
        if message["type"] == "lifespan.startup.complete":
            self._on_ready()
        # Starlette sends the failure from its `except` block. An invalid agent file needs no traceback.
        error = sys.exception()
        if message["type"] == "lifespan.startup.failed" and error and isinstance(error.__cause__, ConfigError):
            self.error = error.__cause__
            return {"type": message["type"]}
        return message
