"""`provider: local`: a model on this CPU, behind an OpenAI-compatible server on loopback.

Fetching and serving each run in a child process. That keeps llama.cpp's log, memory and crashes out of the parent, and
lets a download be stopped at any moment, which a thread does not.
"""

import os
import re
import threading
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from loopwright.core.errors import ConfigError
from loopwright.models.local.child import ChildProcess

CONTEXT_WINDOW = 16_384
DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
HUB_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class LocalServer:
    base_url: str
    api_key: str = field(repr=False)
    name: str
    context_window: int


_start_lock = threading.Lock()
_servers: dict[Path, tuple[ChildProcess, LocalServer]] = {}


def serve(model: str | None) -> LocalServer:
    """Return this process's server for a hub repo or a GGUF file, fetching and starting it if needed. Blocks."""
    model = model or DEFAULT_MODEL
    is_file = model.lower().endswith(".gguf")
    path = _resolve_model_path(model, is_file)
    with _start_lock:
        if path in _servers and _servers[path][0].is_alive():
            return _servers[path][1]
        if not all(find_spec(package) for package in ("xllamacpp", "gguf", "huggingface_hub")):
            raise ConfigError('The provider "local" needs the "local" extra: pip install "loopwright[local]"')
        if not is_file and not path.exists():
            _fetch_model(model, path)
        _servers[path] = _start_server(path, name=path.stem if is_file else model)
        return _servers[path][1]


def _resolve_model_path(model: str, is_file: bool) -> Path:
    if is_file:
        if not (path := Path(model).expanduser().resolve()).is_file():
            raise ConfigError(f"The local model {path} does not exist. Give the path of a GGUF file, or a hub repo.")
        return path
    if not HUB_REPO.fullmatch(model):
        raise ConfigError(
            f'The local model "{model}" is neither a hub repo, such as "{DEFAULT_MODEL}", nor a path ending in .gguf.'
        )
    return user_cache_path("loopwright") / "models" / f"{model.lower().replace('/', '--')}.gguf"


def _fetch_model(repo: str, path: Path) -> None:
    with closing(ChildProcess("fetch", repo, str(path))) as child:
        # Python waits for worker threads before it runs atexit's hooks, and this thread waits for the download.
        threading._register_atexit(child.close)  # type: ignore[attr-defined]
        child.read_result(f"The download of {repo} was interrupted. Run again to resume it")


def _start_server(path: Path, name: str) -> tuple[ChildProcess, LocalServer]:
    # By default OpenMP's threads spin while they wait for each other, which is very slow when one core is busy.
    environment = {"OMP_WAIT_POLICY": "passive", **os.environ}
    child = ChildProcess("server", str(path), background=True, environment=environment)
    return child, LocalServer(name=name, **child.read_result(f"llama.cpp could not load {path}"))
