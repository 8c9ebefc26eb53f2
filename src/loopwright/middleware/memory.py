"""`memory_key`: loads a key's turns before a run, and adds one after it. Without storage, the run says so."""

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from loopwright.core.errors import StorageError
from loopwright.middleware.base import Middleware, MiddlewareContext
from loopwright.runtime.conversation import expire_artifact_tokens
from loopwright.runtime.recorder import RunRecorder
from loopwright.runtime.state import RunState, Summary
from loopwright.settings.schema import AgentSettings
from loopwright.storage import Storage, Turn
from loopwright.tools.output_schema import ACCEPTED, FINAL_OUTPUT
from loopwright.utils.messages import get_raw_tool_calls, replace_tool_calls

MAX_UNSUMMARIZED_TURNS = 100
"""How many turns beyond the window are kept while the model fails to summarize them."""


class MemoryMiddleware(Middleware):
    def __init__(self, storage: Storage | None, settings: AgentSettings, *, saves_dry_runs: bool) -> None:
        self._storage = storage
        self._agent_name = settings.name
        self._has_summary = settings.memory_summary
        self._window = settings.memory_window + (MAX_UNSUMMARIZED_TURNS if settings.memory_summary else 0)
        self._saves_dry_runs = saves_dry_runs

    async def before_agent(self, state: RunState, context: MiddlewareContext) -> None:
        private = context.private
        if private.memory is None:
            return
        turns, error = [], {}
        try:
            turns = await self._load_memory(private.memory["key"], private.memory_owner, context.recorder)
        except StorageError as failure:
            error = {"error": str(failure)}
        turns = [turn for turn in turns if turn["run_id"] != private.run_id]  # A host may retry a finished run.
        private.inherited_untrusted = any(turn["untrusted"] for turn in turns)
        if self._has_summary:
            private.history_run_ids = [turn["run_id"] for turn in turns]
        if turns and "summarized_ids" in turns[0]:
            private.summary = Summary(text=turns.pop(0)["messages"][0].text, turn_count=0, digest="")
        private.memory = private.memory | {"turns": len(turns)} | error
        private.history = [turn["messages"] for turn in turns]

    async def save_summary(self, text: str, turn_count: int, context: MiddlewareContext) -> None:
        """Store `text` in place of the previous summary and the first `turn_count` turns of the history."""
        private, storage = context.private, self._storage
        if storage is None or private.memory is None:
            return
        turns, key = private.history or [], private.memory["key"]
        private.memory = private.memory | {"turns": len(turns) - turn_count}
        if private.dry_run and not self._saves_dry_runs:
            return
        run_ids = private.history_run_ids[: len(private.history_run_ids) - len(turns) + turn_count]
        try:
            await storage.run(storage.memory.replace_with_summary, self._agent_name, key, run_ids, text)
        except StorageError as failure:
            private.memory = private.memory | {"error": str(failure)}

    async def after_agent(self, state: RunState, context: MiddlewareContext) -> None:
        private, storage = context.private, self._storage
        assert private.stop_reason
        halted, reason = private.stop_reason["halted"], private.stop_reason["reason"]
        if storage is None or private.memory is None or (private.dry_run and not self._saves_dry_runs):
            return
        if halted and not private.finished_calls:
            return
        messages = _remove_refused_outputs(context.conversation.get_durable_messages())
        if halted:
            messages.append(AIMessage(f"[This run stopped early. {reason}]"))
        turn = Turn(run_id=private.run_id, messages=expire_artifact_tokens(messages), untrusted=private.read_untrusted)
        if private.memory_owner:
            turn["owner"] = private.memory_owner
        try:
            records = context.recorder.storage  # A sub-agent's record is in its root run's storage.
            if records and records is not storage and await records.run(records.runs.is_forgotten, private.run_id):
                return
            await storage.run(storage.memory.append, self._agent_name, private.memory["key"], turn, self._window)
        except StorageError as failure:
            private.memory = private.memory | {"error": str(failure)}

    async def _load_memory(self, key: str, owner: str | None, recorder: RunRecorder) -> list[Turn]:
        storage = self._storage
        shares_storage = storage is not None and storage is recorder.storage
        if not shares_storage:
            await recorder.update_record(memory_key=key)
        if storage is None:
            raise StorageError("storage is None, so nothing is remembered.")
        if recorder.outage and storage is recorder.configured_storage:
            raise StorageError(recorder.outage)

        def load_turns() -> list[Turn]:
            if shares_storage:  # The key is recorded first, so that `forget` finds a run that is reading it.
                recorder.update_record_sync(memory_key=key)
            return storage.memory.load(self._agent_name, key, self._window, owner, with_summary=self._has_summary)

        return await storage.run(load_turns)


def _remove_refused_outputs(messages: list[AnyMessage]) -> list[AnyMessage]:
    """Remove each call of `final_output` that did not become the output, and its result."""
    replies = [message for message in messages if isinstance(message, AIMessage)]
    refused = {call["id"] for reply in replies for call in reply.tool_calls if call["name"] == FINAL_OUTPUT}
    refused -= {m.tool_call_id for m in messages if isinstance(m, ToolMessage) and m.content == ACCEPTED}
    kept: list[AnyMessage] = []
    for message in messages:
        if isinstance(message, AIMessage) and any(call["id"] in refused for call in message.tool_calls):
            if calls := [call for call in get_raw_tool_calls(message) if call.id not in refused]:
                kept.append(replace_tool_calls(message, calls))
        elif not (isinstance(message, ToolMessage) and message.tool_call_id in refused):
            kept.append(message)
    return kept
