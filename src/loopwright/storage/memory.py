"""A key's memory: a checkpointer thread with one checkpoint.

Its `messages` channel holds the messages of the latest turns, and its `turns` channel how many of them each turn has.
Its `window` channel holds the largest window of any agent that has written to it, since agents may share a name.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NotRequired, TypedDict, cast

import ormsgpack
from langchain_core.messages import AnyMessage, HumanMessage
from uuid_utils import UUID, uuid4, uuid5

from loopwright.storage.checkpointer import StorageSaver
from loopwright.storage.database import Database
from loopwright.storage.serializer import CheckpointSerializer, restore_message

MEMORY_THREAD_PREFIX = "loopwright-memory:"
"""A run id is also a thread id, and so may not start with this."""
_THREAD_NAMESPACE = UUID("3f0c6f0e-52a1-4d0b-9a57-6b1c8e7d24c9")


class Turn(TypedDict):
    """One run, as later runs on the same key remember it."""

    run_id: str
    messages: list[AnyMessage]
    untrusted: bool
    owner: NotRequired[str | None]
    """Separates the memories of different values that render the same key."""
    summarized_ids: NotRequired[list[str]]
    """Set if this is a summary, which is its owner's first turn: the runs that it covers. Its `run_id` is random."""


def get_memory_thread_id(agent: str, key: str) -> str:
    return MEMORY_THREAD_PREFIX + str(uuid5(_THREAD_NAMESPACE, json.dumps([agent, key])))


def build_memory_channels(turns: Sequence[Turn], window: int) -> dict[str, Any]:
    return {
        "window": window,
        "messages": [message for turn in turns for message in turn["messages"]],
        "turns": [
            {key: value for key, value in turn.items() if key != "messages"} | {"message_count": len(turn["messages"])}
            for turn in turns
        ],
    }


def _split_turns(channels: dict[str, Any]) -> list[Turn]:
    messages = iter(channels.get("messages", ()))
    return [_take_turn(turn, messages) for turn in channels.get("turns", ())]


def _take_turn(header: Any, messages: Iterator[AnyMessage]) -> Turn:
    header["messages"] = list(islice(messages, header.pop("message_count")))
    return cast(Turn, header)


def _apply_window(turns: list[Turn], window: int) -> list[Turn]:
    summary_count = sum("summarized_ids" in turn for turn in turns[:1])
    return turns[:summary_count] + turns[summary_count:][-window:]


def _list_run_ids(turn: Turn) -> list[str]:
    return turn.get("summarized_ids", [turn["run_id"]])


class Memory:
    def __init__(self, database: Database, saver_class: type[StorageSaver]) -> None:
        self._database = database
        self._saver = saver_class(database, CheckpointSerializer(ext_hook=restore_message))
        # Appending only moves the earlier messages, so this saver leaves them encoded, which is several times faster.
        self._raw_saver = saver_class(database, CheckpointSerializer(ext_hook=ormsgpack.Ext))

    def load(
        self, agent: str, key: str, window: int, owner: str | None = None, *, with_summary: bool = False
    ) -> list[Turn]:
        """Return the last `window` turns that belong to `owner` or to nobody yet, oldest first."""
        turns = _split_turns(self._saver.get_values(get_memory_thread_id(agent, key)))
        turns = [turn for turn in turns if owner is None or turn.get("owner", owner) == owner]
        return [turn for turn in _apply_window(turns, window) if with_summary or "summarized_ids" not in turn]

    def replace_with_summary(self, agent: str, key: str, run_ids: Sequence[str], text: str) -> None:
        """Replace the turns of `run_ids`, unless another run has summarized one of them or `forget` has erased it."""
        thread_id = get_memory_thread_id(agent, key)
        with self._database.transaction():
            self._database.lock_until_commit(thread_id)
            channels = self._raw_saver.get_values(thread_id)
            turns = {turn["run_id"]: turn for turn in _split_turns(channels)}
            if turns.keys() >= set(run_ids):
                replaced = [turns.pop(run_id) for run_id in run_ids]
                summary = replaced[-1].copy()
                summary["run_id"], summary["messages"] = str(uuid4()), [HumanMessage(text)]
                summary["untrusted"] = any(turn["untrusted"] for turn in replaced)
                summary["summarized_ids"] = [run_id for turn in replaced for run_id in _list_run_ids(turn)]
                self._replace_turns(thread_id, [summary, *turns.values()], channels["window"])

    def append(self, agent: str, key: str, turn: Turn, window: int) -> None:
        """Add `turn`, or replace the turn that has its `run_id`, and drop those beyond the largest `window`."""
        thread_id = get_memory_thread_id(agent, key)
        with self._database.transaction():
            self._database.lock_until_commit(thread_id)
            if self._database.query("SELECT 1 FROM runs WHERE id = ? AND forgotten", turn["run_id"]):
                return  # The key was forgotten during this run, which had read the old turns.
            channels = self._raw_saver.get_values(thread_id)
            turns = list({item["run_id"]: item for item in [*_split_turns(channels), turn]}.values())
            for unowned in turns if turn.get("owner") else ():
                unowned.setdefault("owner", turn["owner"])
            self._replace_turns(thread_id, turns, max(window, channels.get("window", 0)))

    def remove_turns(self, thread_id: str, run_ids: Collection[str]) -> int:
        """Remove the turns of `run_ids` from a thread, with any summary of one, and return their number."""
        with self._database.transaction():
            self._database.lock_until_commit(thread_id)
            channels = self._raw_saver.get_values(thread_id)
            turns = _split_turns(channels)
            remaining = [turn for turn in turns if set(_list_run_ids(turn)).isdisjoint(run_ids)]
            if len(remaining) < len(turns):
                self._replace_turns(thread_id, remaining, channels.get("window", len(turns)))
        return len(turns) - len(remaining)

    def list_run_ids(self, thread_id: str) -> list[str]:
        turns = self._raw_saver.get_values(thread_id).get("turns", ())
        return [run_id for turn in turns for run_id in _list_run_ids(turn)]

    def delete(self, thread_id: str) -> bool:
        """Delete a thread within the caller's transaction, without decoding it, and return whether it existed."""
        self._database.lock_until_commit(thread_id)
        rows = self._database.query("SELECT 1 FROM checkpoints WHERE thread_id = ?", thread_id)
        self._saver.delete_thread(thread_id)
        return bool(rows)

    def _replace_turns(self, thread_id: str, turns: list[Turn], window: int) -> None:
        self._saver.delete_thread(thread_id)
        owners = dict.fromkeys(turn.get("owner") for turn in turns)
        kept = [
            turn for owner in owners for turn in _apply_window([t for t in turns if t.get("owner") == owner], window)
        ]
        if kept:
            self._saver.put_values(thread_id, build_memory_channels(kept, window))
