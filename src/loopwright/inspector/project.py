"""A project's agent files, the storages that they configure, and the runs in those storages."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from dotenv import dotenv_values

from loopwright.core.errors import ConfigError, RunError, StorageError
from loopwright.core.result import upgrade_request
from loopwright.settings.loading import MAX_AGENT_FILE_BYTES, Source, load_storage_url
from loopwright.storage import RunRecord, Storage, open_storage
from loopwright.utils.documents import parse_document, read_bytes
from loopwright.utils.secrets import MIN_SECRET_LENGTH

T = TypeVar("T")

AGENT_FILE_SUFFIXES = (".yaml", ".yml", ".json")
MAX_RUNNING_RUNS = 1000
"""How many running runs are checked for a crash in one request. Each check probes a lock."""


@dataclass
class AgentFile:
    path: Path
    label: str
    """The path that the page shows."""
    content: bytes
    data: dict[str, Any] = field(default_factory=dict)
    """The parsed file, with `${NAME}` references not expanded."""
    storage: Storage | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return str(self.data.get("name", self.path.stem))

    @property
    def source(self) -> Source:
        return Source.from_path(self.path)

    @property
    def version(self) -> str:
        return sha256(self.content).hexdigest()

    @property
    def connections(self) -> dict[str, Any]:
        connections = self.data.get("connections")
        return connections if isinstance(connections, dict) else {}

    @property
    def tools(self) -> list[Any]:
        tools = self.data.get("tools") or []
        return tools if isinstance(tools, list) else [tools]

    @contextmanager
    def redact_environment(self) -> Iterator[None]:
        """In a `ConfigError` that quotes a setting, replace environment values with their `${NAME}` references."""
        try:
            yield
        except ConfigError as error:
            message = str(error)
            values = {os.environ.get(name, ""): name for name in re.findall(r"\$\{(\w+)", str(self.data))}
            for value in sorted(values, key=len, reverse=True):
                if len(value) >= MIN_SECRET_LENGTH:
                    message = message.replace(value, f"${{{values[value]}}}")
            raise ConfigError(message) from None


class Project:
    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root.resolve()
        self.extra_files = [file.resolve() for file in files]
        self._default_storage = _open_configured_storage(Source(None, self.root, self.root))
        self._read_cached = lru_cache(maxsize=1024)(self._read_agent_file)
        self._env_values = self._read_env_file()
        self.opened_files: dict[tuple[Path, str], AgentFile] = {}
        """Each version that the editor has shown, by path and version: the base for merging its form's edits."""

    def reload_env_file(self) -> None:
        """Apply what has changed in `.env`. A variable that was set elsewhere keeps its value."""
        previous, current = self._env_values, self._read_env_file()
        if current == previous:
            return
        for name in previous.keys() | current.keys():
            if os.environ.get(name) != previous.get(name):
                continue
            if name in current:
                os.environ[name] = current[name]
            else:
                del os.environ[name]
        self._env_values = current
        self._read_cached.cache_clear()

    def _read_env_file(self) -> dict[str, str]:
        with suppress(OSError, ValueError):  # It may be half written.
            values = dotenv_values(self.root / ".env", encoding="utf-8-sig")
            return {name: value for name, value in values.items() if value is not None and "\0" not in name + value}
        return {}

    def list_agent_files(self) -> list[AgentFile]:
        candidates = sorted([*self.root.glob("*"), *self.root.glob("config/**/*")])
        paths = [*(path for path in candidates if path.suffix.lower() in AGENT_FILE_SUFFIXES), *self.extra_files]
        return list({file.path: file for file in map(self.get_agent_file, paths) if file}.values())

    def get_agent_file(self, path: Path) -> AgentFile | None:
        """Return None unless `path` is an agent file, either inside the project or among the extra files."""
        with suppress(OSError, ConfigError):  # Deleted or unreadable.
            path = path.resolve()
            status, is_allowed = path.stat(), path in self.extra_files or path.is_relative_to(self.root)
            if is_allowed and path.is_file() and status.st_size <= MAX_AGENT_FILE_BYTES:
                return self._read_cached(path, (status.st_ino, status.st_ctime_ns, status.st_size))
        return None

    def list_storages(self, files: Sequence[AgentFile]) -> list[Storage]:
        storages = [self._default_storage, *(file.storage for file in files)]
        return list(dict.fromkeys(storage for storage in storages if storage))

    def format_path(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _read_agent_file(self, path: Path, version: object) -> AgentFile | None:
        file = AgentFile(
            path, self.format_path(path), read_bytes(path, max_bytes=MAX_AGENT_FILE_BYTES, file_kind="agent file")
        )
        if b"instructions" not in file.content and path not in self.extra_files:
            return None
        try:
            data = parse_document(file.content, file.label, unique_keys=True)
            if not isinstance(data, dict) or "instructions" not in data:
                return None
            file.data = data
            with file.redact_environment():
                file.storage = _open_configured_storage(file.source)
        except ConfigError as error:
            file.error = str(error)
        return file


def _open_configured_storage(source: Source) -> Storage | None:
    url = load_storage_url(source)
    return open_storage(url, source.root) if url else None


@dataclass(frozen=True)
class StoredRun:
    record: RunRecord
    storage: Storage
    state: str
    """`running`, `crashed`, `complete`, `doubtful`, or a stop reason."""

    @classmethod
    def from_record(cls, record: RunRecord, storage: Storage) -> "StoredRun":
        state = storage.get_run_state(record)
        if state in ("running", "crashed"):
            return cls(record, storage, state)
        if state != record.status:  # The run stopped after `record` was read.
            record = storage.runs.get(record.id) or record
        return cls(record, storage, record.halted or ("doubtful" if record.doubtful else "complete"))

    @property
    def result(self) -> dict[str, Any]:
        """Empty while the run is running, since the stored result is then that of its last pause."""
        return {} if self.record.status == "running" else self.record.result or {}

    @property
    def pending(self) -> list[dict[str, Any]]:
        return list(map(upgrade_request, self.result.get("pending") or []))


class RunHistory:
    """Queries all storages for one request. A failing storage is skipped and reported in `errors`."""

    def __init__(self, storages: Sequence[Storage]) -> None:
        self._storages = list(storages)
        self.errors: list[str] = []

    def query_storages(self, query: Callable[[Storage], Iterable[T]]) -> list[T]:
        rows: list[T] = []
        for storage in list(self._storages):
            try:
                rows += query(storage) if storage.exists() else ()
            except StorageError as error:
                self._storages.remove(storage)
                self.errors.append(str(error))
        return rows

    def query_runs(self, query: Callable[[Storage], Iterable[RunRecord | None]]) -> list[StoredRun]:
        return self.query_storages(
            lambda storage: [StoredRun.from_record(record, storage) for record in query(storage) if record]
        )

    def get_run(self, run_id: str, agent: str | None = None) -> StoredRun:
        """Callers may choose run ids, so two storages can hold the same one. `agent` disambiguates."""
        for run in self.query_runs(lambda storage: [storage.runs.get(run_id)]):
            if agent in (None, run.record.agent):
                return run
        raise RunError(f"There is no run {run_id} in this project. It may have been pruned.")

    def find_runs(self, limit: int, **filters: Any) -> list[StoredRun]:
        runs = self.query_runs(lambda storage: storage.runs.find(limit=limit, **filters))
        runs.sort(key=lambda run: (run.record.started_at, run.record.id), reverse=True)
        return runs[-limit:] if filters.get("after") else runs[:limit]

    def count_runs(self, **filters: Any) -> int:
        return sum(self.query_storages(lambda storage: [storage.runs.count(**filters)]))

    def list_agent_names(self) -> list[str]:
        return sorted(set(self.query_storages(lambda storage: storage.runs.list_agents())))
