"""What the stock SQLite and PostgreSQL savers both need in order to share our database and its transactions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, CheckpointTuple, empty_checkpoint

from loopwright.storage.database import Database
from loopwright.storage.serializer import CheckpointSerializer

_CHECKPOINT_VERSION = 4
"""The layout that LangGraph's runtime writes. It would migrate the older one of `empty_checkpoint()` on loading."""


def create_thread_config(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}


class StorageSaver(BaseCheckpointSaver[str], ABC):
    """A mixin for a stock saver. Its methods block, join the calling thread's transaction and raise StorageError."""

    def __init__(self, database: Database, serializer: CheckpointSerializer | None = None) -> None:
        # The stock constructors take one fixed connection, whereas `database` provides one for each operation.
        BaseCheckpointSaver.__init__(self, serde=serializer or CheckpointSerializer())
        self._database = database

    @abstractmethod
    def setup(self) -> None:
        """Create the stock tables within the calling thread's transaction."""

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._translate_json_errors():
            return super().get_tuple(config)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        with self._translate_json_errors():  # The stock generator would hold the connection until it is exhausted.
            return iter([*super().list(config, **options)])

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        with self._translate_json_errors():
            return super().put(*args, **kwargs)

    def delete_namespace(self, thread_id: str, checkpoint_ns: str) -> None:
        """Delete every checkpoint, write and blob in exactly this namespace of the thread."""
        with self._database.transaction():
            for table in self._database.checkpoint_tables:
                sql = f"DELETE FROM {table} WHERE thread_id = ? AND checkpoint_ns = ?"
                self._database.query(sql, thread_id, checkpoint_ns)

    def get_values(self, thread_id: str) -> dict[str, Any]:
        """Return the channel values of the thread's latest checkpoint. An unknown thread has none."""
        checkpoint = self.get(create_thread_config(thread_id))
        return checkpoint["channel_values"] if checkpoint else {}

    def put_values(self, thread_id: str, values: dict[str, Any]) -> None:
        """Store `values` as the first checkpoint of a thread."""
        versions: ChannelVersions = {channel: self.get_next_version(None, None) for channel in values}
        checkpoint = empty_checkpoint()
        checkpoint.update({"v": _CHECKPOINT_VERSION, "channel_values": values, "channel_versions": versions})
        self.put(create_thread_config(thread_id), checkpoint, {"source": "loop", "step": 0, "parents": {}}, versions)

    @contextmanager
    def _translate_json_errors(self) -> Iterator[None]:
        """The stock savers store metadata with the `json` module, not with the serializer."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise self._database.create_error(f"invalid checkpoint metadata or filter: {error}") from None
