"""Keeps attachments out of checkpoints: a message holds references, which are resolved for each model request."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from langchain_core.messages import AnyMessage

from loopwright.core.errors import ConfigError, ProviderError, StorageError
from loopwright.core.model import ChatRequest
from loopwright.runtime.recorder import RunRecorder
from loopwright.utils.attachments import (
    ATTACHMENTS,
    LOADED_ATTACHMENTS,
    MAX_ATTACHMENT_BYTES,
    MAX_ATTACHMENT_COUNT,
    Attachment,
    Reference,
    create_attachment,
    create_media_block,
    find_inline_media,
    list_media_blocks,
    parse_block,
)
from loopwright.utils.documents import MB

Request = TypeVar("Request", bound=ChatRequest)

_KEYS = frozenset((ATTACHMENTS, LOADED_ATTACHMENTS))  # A client could set the latter too, so it is always replaced.
_LIMIT = f"The limit is {MAX_ATTACHMENT_COUNT} attachments and {MAX_ATTACHMENT_BYTES // MB} MB in all."

log = logging.getLogger("loopwright")


class AttachmentStore:
    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        self._cache: dict[str, Attachment] = {}
        """By digest, or by the base64 text of an inline block."""

    def create_reference(self, attachment: Attachment) -> Reference:
        if attachment.url:
            return attachment.to_block() | {"filename": attachment.name}
        return {"filename": attachment.name, "run_id": self._recorder.run_id, "digest": attachment.digest}

    async def save_attachments(self, attachments: Sequence[Attachment]) -> list[Reference]:
        """Without storage, the references hold the data."""
        contents = {attachment.digest: attachment.data for attachment in attachments if attachment.data}
        if storage := self._recorder.storage:
            try:
                await storage.run(storage.attachments.save, self._recorder.run_id, contents)
                self._cache |= {attachment.digest: attachment for attachment in attachments}
                return list(map(self.create_reference, attachments))
            except StorageError as error:
                log.warning("Run %s keeps its attachments in its state: %s", self._recorder.run_id, error)
        return [attachment.to_block() | {"filename": attachment.name} for attachment in attachments]

    async def replace_blocks(self, message: AnyMessage, attachments: Sequence[Attachment]) -> AnyMessage:
        """Return `message` with notes and references in place of its media blocks, which are `attachments`."""
        references = [*get_references(message), *await self.save_attachments(attachments)]
        text = append_notes(message.text, [attachment.describe() for attachment in attachments])
        metadata = message.response_metadata | {ATTACHMENTS: references}
        return message.model_copy(update={"content": text, "response_metadata": metadata})

    async def extract_from_result(self, value: Any, *, is_shown: bool) -> tuple[Any, list[Reference]]:
        """Return a tool's result with a note in place of each media block, and references to those it attaches."""
        value = (create_media_block(value) or value) if isinstance(value, bytes) else value
        items = value if type(value) is list else [value]
        blocks = {i: media for i, item in enumerate(items) if type(item) is dict and (media := find_inline_media(item))}
        if not blocks:
            return value, []
        items, attachments = items.copy(), list[Attachment]()
        for index, media in blocks.items():
            note = f"<{media.mime_type}, {media.size} bytes, not shown>"
            size = media.size + sum(len(attachment.data) for attachment in attachments)
            if size > MAX_ATTACHMENT_BYTES or len(attachments) == MAX_ATTACHMENT_COUNT:
                note = f"{note} {_LIMIT}"
            elif is_shown:
                with suppress(ConfigError):  # An unsupported or damaged file does not make the call a failure.
                    attachments.append(await asyncio.to_thread(parse_block, items[index]))
                    note = attachments[-1].describe()
            items[index] = {"type": "text", "text": note}
        references = await self.save_attachments(attachments) if attachments else []
        return items if type(value) is list else items[0], references

    async def load_attachment(self, reference: Reference) -> Attachment:
        """Raises ConfigError. A client can write a reference, so the type and the tokens come from the content."""
        if "digest" not in reference:
            if not (media := find_inline_media(reference)):
                return parse_block(reference)
            if media.base64 not in self._cache:
                self._cache[media.base64] = await asyncio.to_thread(parse_block, reference)
            return self._cache[media.base64]
        run_id, digest, name = (str(reference.get(key, "")) for key in ("run_id", "digest", "filename"))
        if digest not in self._cache:
            storage = self._recorder.storage if (run_id + digest).isprintable() else None
            data = await storage.run(storage.attachments.load, run_id, digest) if storage else None
            if not data:
                raise ConfigError(f"The attachment {name} is no longer stored.")
            self._cache[digest] = await asyncio.to_thread(create_attachment, data, name)
        return self._cache[digest]

    async def load_request(self, request: Request, *, requires_input: bool) -> Request:
        """Return `request` with its attachments loaded. One that is missing or beyond the limit becomes a note.

        With `requires_input`, that is a ProviderError for the attachments of this run's user messages.
        """
        turns = [*request.history, request.messages]
        positions = [
            (turn_index, index)
            for turn_index, turn in enumerate(turns)
            for index, message in enumerate(turn)
            if not (isinstance(message.content, str) and _KEYS.isdisjoint(message.response_metadata))
        ]
        if not positions:
            return request
        copies, loaded = [list(turn) for turn in turns], list[Attachment]()
        inputs = [(t, i) for t, i in positions if t == len(request.history) and turns[t][i].type == "human"]
        for position in dict.fromkeys([*inputs, *reversed(positions)]):  # The input first, and then the newest.
            turn, index = copies[position[0]], position[1]
            turn[index] = await self._load_message(turn[index], loaded, requires_input and position in inputs)
        return request.override(history=copies[:-1], messages=copies[-1])

    async def _load_message(self, message: AnyMessage, loaded: list[Attachment], is_required: bool) -> AnyMessage:
        """`loaded` holds the request's attachments so far, and is extended."""
        start, notes = len(loaded), []
        for reference in [*get_references(message), *list_media_blocks(message)]:
            try:
                size = sum(len(attachment.data) for attachment in loaded)
                attachment = await self.load_attachment(reference) if len(loaded) < MAX_ATTACHMENT_COUNT else None
                if attachment is None or size + len(attachment.data) > MAX_ATTACHMENT_BYTES:
                    raise ConfigError(_LIMIT)
                loaded.append(replace(attachment, is_required=is_required))
            except ConfigError as error:
                if is_required:
                    raise ProviderError(f"Cannot send the input's attachments. {error}") from None
                notes.append(f"[An attachment is not shown. {error}]")
        metadata = message.response_metadata | {LOADED_ATTACHMENTS: tuple(loaded[start:])}
        content = append_notes(message.text, notes) if notes else message.content
        return message.model_copy(update={"content": content, "response_metadata": metadata})


def get_references(message: AnyMessage) -> list[Reference]:
    references = message.response_metadata.get(ATTACHMENTS) if message.type != "ai" else None
    return [item for item in references if isinstance(item, dict)] if isinstance(references, list) else []


def append_notes(text: str, notes: Sequence[str]) -> str:
    return "\n".join(filter(None, [str(text), *notes]))
