"""Delivers a run's events to its caller: a host's `messages` and `custom` streams, or `on_event`."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_stream_writer
from langgraph.graph.message import push_message
from uuid_utils import uuid4

from loopwright.core.errors import ConfigError
from loopwright.core.events import ApprovalRequested, Event, RunFinished, TextDelta, TextWithdrawn
from loopwright.core.result import Result
from loopwright.graph.langgraph_compat import parent_streams_custom, streams_messages
from loopwright.runtime.context import RunContext
from loopwright.telemetry.emitter import Listener


class StreamPublisher:
    """It receives events that are already filtered, so nothing hidden from viewers reaches a stream."""

    def __init__(self, stream_mode: Any = None) -> None:
        self.message_id = str(uuid4())
        """The id under which text is being streamed."""
        self._has_custom_mode = "custom" in (stream_mode or ())
        self._streams_messages = self._streams_events = False
        self._streamed_ids: set[str | None] = set()

    def attach_node(self, config: RunnableConfig) -> bool:
        """Publish through the current node, and return whether anyone consumes text as it is generated."""
        self._streams_messages = streams_messages(config)
        self._streams_events = self._has_custom_mode or parent_streams_custom(config)
        if is_consumed := self._streams_messages or self._streams_events:
            # Both streams are found through context variables, which a sub-agent's node would replace.
            self._context, self._write = copy_context(), get_stream_writer()
        return is_consumed

    def start_message(self, message_id: str | None = None) -> None:
        self.message_id = message_id or str(uuid4())

    def handle_event(self, event: Event) -> None:
        if isinstance(event, TextDelta) and self._streams_messages:
            self._streamed_ids.add(self.message_id)
            self._push_chunk(AIMessageChunk(content=event.text, id=self.message_id))
        elif isinstance(event, TextWithdrawn):
            self.start_message()
        if self._streams_events:
            data = vars(event) | {"result": event.result.to_dict()} if isinstance(event, RunFinished) else None
            self._context.run(self._write, data or event.to_dict())

    def finish_message(self, message: AIMessage) -> None:
        """Send what has not been streamed of `message`. LangGraph skips a message whose id it has seen."""
        if self._streams_messages:
            text = "" if self._streamed_ids & {message.id, self.message_id} else message.text
            self._push_chunk(
                AIMessageChunk(
                    content=text, id=message.id, tool_calls=message.tool_calls, usage_metadata=message.usage_metadata
                )
            )

    def _push_chunk(self, chunk: AIMessageChunk) -> None:
        self._context.run(push_message, chunk, state_key=None)


class EventCallback:
    """Calls `on_event`. If that raises, the run is cancelled and finalized before the caller gets the error."""

    def __init__(self, on_event: Listener, context: RunContext, agent_name: str) -> None:
        if inspect.iscoroutinefunction(on_event):
            raise ConfigError("on_event is not awaited, so it must be a plain function. In async code, use astream().")
        self._on_event = on_event
        self._run_id, self._agent_name = context.run_id, agent_name
        self._cancel: Callable[[], None] = context.cancellation.cancel
        self._event_filter = context.events.filter
        self._final_events: list[Event] = []
        self._error: BaseException | None = None

    def handle_event(self, event: Event) -> None:
        if isinstance(event, RunFinished | ApprovalRequested) and event.run_id == self._run_id:
            self._final_events.append(event)  # Whoever sees these may resume at once, so they wait for the unlock.
        elif self._error is None:
            try:
                self._on_event(event)
            except BaseException as error:
                self._error = error
                self._cancel()

    def finish(self, result: Result) -> None:
        if self._error:
            raise self._error
        # A run that had already finished reports its result again.
        for event in self._final_events or [RunFinished(result=result, run_id=self._run_id, agent=self._agent_name)]:
            final = replace(event, result=result) if isinstance(event, RunFinished) else event
            self._on_event(self._event_filter.apply(final) or final)
