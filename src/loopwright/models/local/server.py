"""The child process that runs llama.cpp's server."""

import json
import os
import secrets
import struct
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xllamacpp  # type: ignore[import-untyped]

from loopwright.core.errors import ConfigError
from loopwright.models.local import CONTEXT_WINDOW
from loopwright.models.local.child import run_child_job

# How a GGUF header spells general.architecture = "smollm3": the key, the type of a string, its length and its text.
SMOLLM3_HEADER = b"general.architecture" + struct.pack("<IQ", 8, 7) + b"smollm3"

_servers: list[object] = []  # A server stops when it is collected.


def start_server(file: str) -> dict[str, Any]:
    api_key = secrets.token_urlsafe()
    try:
        server = xllamacpp.Server(_build_parameters(Path(file), api_key))
    except (RuntimeError, OSError) as error:
        raise ConfigError(f"llama.cpp could not load {file}. Is it a complete GGUF file of a chat model?") from error
    _servers.append(server)
    address = server.listening_address
    return {"base_url": f"{address}/v1", "api_key": api_key, "context_window": _fetch_context_window(address, api_key)}


def _build_parameters(path: Path, api_key: str) -> Any:
    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(path)
    with path.open("rb") as file:
        if SMOLLM3_HEADER in file.read(4096):
            parameters.chat_template = Path(__file__).with_name("smollm3.jinja").read_text(encoding="utf-8")
    parameters.enable_reasoning = 0
    parameters.sampling.temp = 0

    parameters.hostnames = ["127.0.0.1"]
    parameters.api_keys = [api_key]  # The server lets any web page call it.
    parameters.ui = False
    parameters.verbosity = 1  # errors only

    parameters.n_ctx = CONTEXT_WINDOW
    parameters.cache_ram_mib = 1024  # for the prompts of agents that take turns
    parameters.n_batch = parameters.n_ubatch = 128  # A cancelled request is noticed only between batches.
    cpus = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpus
    # On larger machines half of the CPUs are usually hyperthreads or efficiency cores, which slow the others down.
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = min(allowed, max(4, cpus // 2))
    parameters.fit_params = parameters.warmup = False
    return parameters


def _fetch_context_window(address: str, api_key: str) -> int:
    """The server grants less than was asked for if the model was trained on less."""
    connection = HTTPConnection(urlsplit(address).netloc)
    connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
    with connection.getresponse() as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])


if __name__ == "__main__":
    run_child_job(start_server)
