"""The async adapter through which `Agent.run` checkpoints on the stock saver."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointMetadata, CheckpointTuple

from loopwright.storage import Storage


class _Put(NamedTuple):
    checkpoint: Checkpoint
    metadata: CheckpointMetadata


class _Writes(NamedTuple):
    checkpoint_id: str
    writes: Sequence[tuple[str, Any]]
    task_id: str
    task_path: str


class BufferedSaver(BaseCheckpointSaver[Any]):
    """Holds a thread's latest checkpoint in memory until `flush` hands it to the stock saver.

    The recorder flushes in the transaction that claims a write or records a pause, and at each heartbeat. Storing
    every step would cost more than the step, and nothing reads a checkpoint of this thread but the latest.
    """

    def __init__(self, storage: Storage, thread_id: str, *, is_new: bool) -> None:
        super().__init__(serde=storage.checkpointer.serde)
        self._storage = storage
        self._thread_id = thread_id
        self._is_new = is_new
        self._is_discarded = False
        # By namespace: a graph that a tool invokes has one of its own.
        self._puts: dict[str, _Put] = {}
        self._writes: dict[str, list[_Writes]] = {}
        self._flushed: tuple[dict[str, _Put], dict[str, list[_Writes]]] = {}, {}

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._storage.checkpointer.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._is_empty(config):
            return None
        with self._storage.transaction():
            mark_flushed = self.flush()
        mark_flushed()
        return self._storage.checkpointer.get_tuple(config)

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> RunnableConfig:
        namespace = _get_namespace(config)
        self._puts[namespace] = _Put(checkpoint, metadata)
        self._writes[namespace] = [w for w in self._writes.get(namespace, ()) if w.checkpoint_id >= checkpoint["id"]]
        return self._create_config(namespace, checkpoint_id=checkpoint["id"])

    def put_writes(self, config: RunnableConfig, writes: Sequence[Any], task_id: str, task_path: str = "") -> None:
        namespace, checkpoint_id = _get_namespace(config), config["configurable"]["checkpoint_id"]
        self._writes[namespace] = [*self._writes.get(namespace, ()), _Writes(checkpoint_id, writes, task_id, task_path)]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return None if self._is_empty(config) else await self._storage.run(self.get_tuple, config)

    async def aput(self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any) -> RunnableConfig:
        return self.put(config, checkpoint, metadata, new_versions)

    async def aput_writes(self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = "") -> None:
        self.put_writes(config, writes, task_id, task_path)

    def flush(self) -> Callable[[], None]:
        """Store what has changed, within the caller's transaction. Return a function to call after the commit."""
        saver, (flushed_puts, flushed_writes) = self._storage.checkpointer, self._flushed
        snapshot = ({}, {}) if self._is_discarded else (self._puts.copy(), self._writes.copy())
        for namespace, put in snapshot[0].items():
            if put is not flushed_puts.get(namespace):
                saver.delete_namespace(self._thread_id, namespace)
                saver.put(self._create_config(namespace), *put, put.checkpoint["channel_versions"])
        for namespace, batches in snapshot[1].items():
            for checkpoint_id, writes, task_id, path in () if batches is flushed_writes.get(namespace) else batches:
                saver.put_writes(self._create_config(namespace, checkpoint_id=checkpoint_id), writes, task_id, path)

        def mark_flushed() -> None:
            self._flushed = snapshot

        return mark_flushed

    def discard(self) -> None:
        """Store nothing more. A finished run's last checkpoint would leave a resume with no node to run."""
        self._is_discarded = True

    def _is_empty(self, config: RunnableConfig) -> bool:
        return self._is_new and _get_namespace(config) not in self._puts

    def _create_config(self, namespace: str, **keys: str) -> RunnableConfig:
        return {"configurable": {"thread_id": self._thread_id, "checkpoint_ns": namespace, **keys}}


def _get_namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))
