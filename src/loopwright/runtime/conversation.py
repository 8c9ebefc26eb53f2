"""What the model reads: the `messages` channel, plus the content that is hidden from clients."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage, ToolMessage
from uuid_utils import uuid4

from loopwright.core.result import SUCCESSES, CallStatus, RunHalted
from loopwright.runtime.state import PrivateState
from loopwright.telemetry.emitter import SHOW_ALL, EventFilter
from loopwright.tools.artifacts import TOKEN
from loopwright.tools.output_schema import FINAL_OUTPUT
from loopwright.utils.attachments import ATTACHMENTS, Reference, list_media_blocks
from loopwright.utils.messages import PROVIDER_FIELDS, RawToolCall, get_raw_tool_calls, replace_tool_calls

UNTRUSTED = "untrusted"
"""The key, in a message's `response_metadata`, that marks its turn as untrusted."""
RUN_START = ""
"""In `private_messages`, the key of those that precede the run's first public message."""


class Conversation:
    """One run's messages. Changing it mutates `private`, and collects the `updates` to the `messages` channel."""

    def __init__(
        self, thread: Sequence[AnyMessage], private: PrivateState, event_filter: EventFilter = SHOW_ALL
    ) -> None:
        self._private = private
        self._filter = event_filter
        earlier_ids = set(private.earlier_message_ids)
        self._earlier = [message for message in thread if message.id in earlier_ids] if earlier_ids else []
        self._public = {message.id or "": message for message in thread if message.id not in earlier_ids}
        self.updates: list[AnyMessage | RemoveMessage] = []
        self.messages = self._merge_messages()

    @property
    def public_messages(self) -> list[AnyMessage]:
        """The `messages` channel, as it will be after `updates`."""
        return [*self._earlier, *self._public.values()]

    def get_last_reply(self) -> AIMessage | None:
        return next((message for message in reversed(self.messages) if message.type == "ai"), None)

    def has_open_calls(self) -> bool:
        return bool(self._find_open_calls())

    def get_open_calls(self) -> list[RawToolCall]:
        """Return the latest reply's calls that have no result yet."""
        open_ids, reply = self._find_open_calls(), self.get_last_reply()
        return [call for call in get_raw_tool_calls(reply) if call.id in open_ids] if reply and open_ids else []

    def get_open_steps(self) -> list[RawToolCall]:
        """Return the open calls, except those of `final_output`, which hold an answer."""
        return [call for call in self.get_open_calls() if self.is_step(call.name)]

    def is_step(self, tool_name: str | None) -> bool:
        return not (tool_name == FINAL_OUTPUT and self._private.has_output_schema)

    def has_answer(self) -> bool:
        """Whether the conversation ends in text, or in open calls of `final_output` alone."""
        if names := self._find_open_calls().values():
            return not any(map(self.is_step, names))
        return bool(self.messages) and self.messages[-1].type == "ai"

    def fingerprint_tail(self) -> str:
        return "".join(map(_fingerprint_message, self.public_messages[-1:]))

    def is_edited_since_output(self) -> bool:
        return self._private.accepted_tail not in (None, self.fingerprint_tail())

    def get_history(self, window: int) -> list[list[AnyMessage]]:
        """Return the turns before this run."""
        if self._private.history is not None:
            return self._private.history
        turns = []
        for turn in split_turns(self._earlier, window):
            if all(self._get_check(message) is not False for message in turn):
                # Placeholders of hidden steps would only teach the model to make empty calls.
                kept = turn if self._filter.details else [message for message in turn if not get_tool_names(message)]
                turns.append(expire_artifact_tokens(map(self._apply_check, kept)))
        return turns

    def get_durable_messages(self) -> list[AnyMessage]:
        """Return the messages that a later run may remember."""
        excluded = set(self._private.transient_message_ids)
        excluded.update(id for id, message in self._public.items() if self._get_check(message) in (None, False))
        return [message for message in self.messages if message.id not in excluded]

    async def check_inputs(self, check: Callable[[str], Awaitable[str]], window: int) -> None:
        """Apply `check` to each new or edited user message. A thread holds input exactly as it was typed."""
        turns = split_turns(self._earlier, window) if self._private.history is None else []
        for message in [*(message for turn in turns for message in turn), *self._public.values()]:
            if message.type not in ("ai", "tool") and self._get_check(message) is None:
                try:
                    self.set_checked_text(message, await check(message.text))
                except RunHalted:
                    if message.id in self._public:
                        raise
                    self._private.checked_inputs[_fingerprint_message(message)] = False

    def set_checked_text(self, message: AnyMessage, text: str) -> None:
        """Make the model read `text` in place of a user's `message`."""
        self._private.checked_inputs[_fingerprint_message(message)] = text == message.text or text
        self.messages = self._merge_messages()

    def replace_message(self, message: AnyMessage) -> None:
        """Replace the message of the thread that has the id of `message`, which may precede this run."""
        self._earlier = [message if earlier.id == message.id else earlier for earlier in self._earlier]
        if message.id in self._public:
            self._public[message.id] = message
        self.updates.append(message)
        self.messages = self._merge_messages()

    def append(self, message: AnyMessage) -> AnyMessage | None:
        """Add `message`, or replace the one with its id. Return what clients see of it, if anything."""
        message.id = message.id or str(uuid4())
        if self._private.read_untrusted:
            message.response_metadata[UNTRUSTED] = True
        public = self._create_public_message(message)
        if public is None:
            self.append_private(message)
            return None
        self._private.hidden_messages.pop(message.id, None)
        if public is not message:
            self._private.hidden_messages[message.id] = [public, message]
        self.updates.append(public)
        self._public[message.id] = public
        self._put_message(message)
        return public

    def append_private(self, message: AnyMessage, *, transient: bool = False) -> None:
        """Add a message that clients never see, or replace the one with its id."""
        message.id = message.id or str(uuid4())
        groups = self._private.private_messages
        anchor = next(reversed(self._public), RUN_START)
        anchor = next((id for id, group in groups.items() if any(m.id == message.id for m in group)), anchor)
        groups[anchor] = list(({m.id: m for m in groups.get(anchor, ())} | {message.id: message}).values())
        if transient:
            self._private.transient_message_ids.append(message.id)
        self._put_message(message)

    def append_result(
        self, call_id: str, name: str, text: str, status: CallStatus = "ok", references: Sequence[Reference] = ()
    ) -> None:
        message = ToolMessage(
            text, tool_call_id=call_id, name=name, status="success" if status in SUCCESSES else "error"
        )
        message.response_metadata["status"] = status
        if references:
            message.response_metadata[ATTACHMENTS] = list(references)
        self.append(message)

    def replace_call(self, call: RawToolCall) -> None:
        """Replace the latest reply's call that has the id of `call`."""
        reply = self.get_last_reply()
        assert reply
        calls = [call if existing.id == call.id else existing for existing in get_raw_tool_calls(reply)]
        self.append(replace_tool_calls(reply, calls))

    def withdraw_answer(self) -> None:
        """Make the latest reply private, since it did not become the output. One with tool steps stays."""
        reply = self.get_last_reply()
        assert reply and reply.id
        if not reply.tool_calls:
            self._private.transient_message_ids.append(reply.id)
        if reply.id == next(reversed(self._public), None) and self.messages[-1] is reply:
            del self._public[reply.id]
            self._private.hidden_messages.pop(reply.id, None)
            self.updates.append(RemoveMessage(reply.id))
            self.append_private(reply)

    def truncate_after(self, message_id: str | None) -> None:
        """Remove the public and private messages that follow the one with `message_id`, if there is one."""
        ids, private = [message.id for message in self.messages], self._private
        removed = ids[ids.index(message_id) + 1 :] if message_id in ids else []
        for id in removed:
            if id and self._public.pop(id, None):
                private.hidden_messages.pop(id, None)
                self.updates.append(RemoveMessage(id))
        groups = private.private_messages.items()
        private.private_messages = {id: [m for m in group if m.id not in removed] for id, group in groups}
        self.messages = self._merge_messages()

    def _find_open_calls(self) -> dict[str, str]:
        """Return the tool names of the open calls, by call id."""
        answered = set()
        for message in reversed(self.messages):
            if message.type == "tool":
                answered.add(message.tool_call_id)
            elif message.type == "ai":
                return {id: call["name"] for call in message.tool_calls if (id := call["id"] or "") not in answered}
        return {}

    def _put_message(self, message: AnyMessage) -> None:
        ids = [existing.id for existing in self.messages]
        index = ids.index(message.id) if message.id in ids else len(ids)
        self.messages[index : index + 1] = [message]

    def _merge_messages(self) -> list[AnyMessage]:
        hidden, groups = self._private.hidden_messages, self._private.private_messages
        if not (hidden or groups or any(isinstance(check, str) for check in self._private.checked_inputs.values())):
            return list(self._public.values())
        messages = list(groups.get(RUN_START, ()))
        for id, message in self._public.items():
            messages.append(_restore_message(message, *hidden[id]) if id in hidden else self._apply_check(message))
            messages += groups.get(id, ())
        # Hidden steps did run, even if a client has since removed the message that they followed.
        orphaned = [group for id, group in groups.items() if id != RUN_START and id not in self._public]
        messages[1:1] = [message for group in orphaned if any(map(get_tool_names, group)) for message in group]
        return messages

    def _get_check(self, message: AnyMessage) -> str | bool | None:
        return message.type in ("ai", "tool") or self._private.checked_inputs.get(_fingerprint_message(message))

    def _apply_check(self, message: AnyMessage) -> AnyMessage:
        text = self._get_check(message)
        if not isinstance(text, str):
            return message
        blocks = list_media_blocks(message)
        content: Any = [{"type": "text", "text": text}, *blocks] if blocks else text
        return HumanMessage(content, id=message.id, response_metadata=message.response_metadata)

    def _create_public_message(self, message: AnyMessage) -> AnyMessage | None:
        if message.type == "tool":
            if not (self._filter.steps and self.is_step(message.name)):
                return None
            status = message.response_metadata.get("status", message.status)
            if self._filter.details:
                return message
            metadata = {key: value for key, value in message.response_metadata.items() if key != ATTACHMENTS}
            return message.model_copy(update={"content": status, "response_metadata": metadata})
        if message.type != "ai":
            return message
        step_count = sum(self.is_step(call["name"]) for call in message.tool_calls)
        if step_count and not self._filter.steps:
            return None
        if self._filter.details and self._filter.drafts and step_count == len(message.tool_calls):
            return message
        shows_text = self._filter.drafts and (self._filter.details or not message.tool_calls)
        metadata = {key: value for key, value in message.response_metadata.items() if key != PROVIDER_FIELDS}
        placeholder = AIMessage(
            message.text if shows_text else "",
            id=message.id,
            usage_metadata=message.usage_metadata,
            response_metadata=metadata,
        )
        steps = [call for call in get_raw_tool_calls(message) if self.is_step(call.name)]
        return replace_tool_calls(
            placeholder, (c if self._filter.details else c._replace(arguments="{}") for c in steps)
        )


def split_turns(messages: Sequence[AnyMessage], window: int) -> list[list[AnyMessage]]:
    """Group a thread's messages into turns, and return the last `window` of them."""
    turns: list[list[AnyMessage]] = []
    for message in messages:
        if not turns or (message.type == "human" and turns[-1][-1].type != "human"):
            turns.append([])
        turns[-1].append(message)
    return turns[-window:]


def get_tool_names(message: AnyMessage) -> set[str | None]:
    if isinstance(message, AIMessage):
        return {call["name"] for call in message.tool_calls}
    return {message.name} if isinstance(message, ToolMessage) else set()


def expire_artifact_tokens(messages: Iterable[AnyMessage]) -> list[AnyMessage]:
    """In a later run, the same token would name other data."""

    def expire(text: str) -> str:
        return TOKEN.sub(r"[expired artifact \1:\2]", text)

    expired = []
    for message in messages:
        if "artifact:" in message.text:
            text, blocks = expire(message.text), list_media_blocks(message)
            message = message.model_copy(update={"content": [text, *blocks] if blocks else text})
        if isinstance(message, AIMessage) and "artifact:" in str(message.tool_calls):
            calls = [call._replace(arguments=expire(call.arguments)) for call in get_raw_tool_calls(message)]
            message = replace_tool_calls(message, calls)
        expired.append(message)
    return expired


def fingerprint_call(call: RawToolCall) -> str:
    return _hash_text("\0".join(call))


def _fingerprint_message(message: AnyMessage) -> str:
    return _hash_text(f"{message.id}\0{message.text}")


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _restore_message(current: AnyMessage, placeholder: AnyMessage, real: AnyMessage) -> AnyMessage:
    """Return `real`, with the edits that a client has made to its placeholder."""
    if current is placeholder or current == placeholder:
        return real
    if not (isinstance(current, AIMessage) and isinstance(placeholder, AIMessage) and isinstance(real, AIMessage)):
        return real if current.content == placeholder.content else current
    shown = {call["id"]: (call["name"], call["args"]) for call in placeholder.tool_calls}
    unedited = {call["id"] for call in current.tool_calls if shown.get(call["id"]) == (call["name"], call["args"])}
    real_calls = {call.id: call for call in get_raw_tool_calls(real)}
    calls = [real_calls[call.id] if call.id in unedited else call for call in get_raw_tool_calls(current)]
    if current.content != placeholder.content:
        return replace_tool_calls(real.model_copy(update={"content": current.content}), calls)
    return replace_tool_calls(real, calls + [call for call in real_calls.values() if call.id not in shown])
