"""Stores the attachments of a run's input, whether they come with the request or in the thread's messages."""

import asyncio
from contextlib import suppress

from langchain_core.messages import HumanMessage

from loopwright.core.errors import ConfigError
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.runtime.attachments import append_notes, get_references
from loopwright.utils.attachments import ATTACHMENTS, Attachment, list_media_blocks, read_attachments


async def create_input_message(text: str, draft: StateDraft, runtime: AgentRuntime) -> HumanMessage:
    """Return the run's first message: `text`, and a note and a reference for each attachment."""
    request, store = runtime.request, runtime.attachments
    assert request
    await _extract_from_earlier_messages(draft, runtime)
    references, attachments = list(request.references), list(request.attachments)
    if request.source == "messages":
        attachments = await _extract_from_last_message(draft, runtime)
        last = draft.conversation.public_messages[-1]
        references = [*get_references(last), *list_media_blocks(last)]
    elif attachments:
        references += await store.save_attachments(attachments)
    elif references:
        attachments = [await store.load_attachment(reference) for reference in references]
    if not references:
        return HumanMessage(text)
    draft.private.attachments = references
    notes = [attachment.describe() for attachment in attachments]
    return HumanMessage(append_notes(text, notes), response_metadata={ATTACHMENTS: references})


async def _extract_from_last_message(draft: StateDraft, runtime: AgentRuntime) -> list[Attachment]:
    message = draft.conversation.public_messages[-1]
    if not (blocks := list_media_blocks(message)):
        return []
    attachments = await asyncio.to_thread(read_attachments, blocks)
    if _can_replace_blocks(runtime):
        draft.conversation.replace_message(await runtime.attachments.replace_blocks(message, attachments))
    return attachments


async def _extract_from_earlier_messages(draft: StateDraft, runtime: AgentRuntime) -> None:
    earlier_count = len(draft.private.earlier_message_ids) if _can_replace_blocks(runtime) else 0
    for message in draft.conversation.public_messages[:earlier_count]:
        if blocks := list_media_blocks(message):
            with suppress(ConfigError):  # An earlier run has reported it, and the model gets a note.
                attachments = await asyncio.to_thread(read_attachments, blocks)
                draft.conversation.replace_message(await runtime.attachments.replace_blocks(message, attachments))


def _can_replace_blocks(runtime: AgentRuntime) -> bool:
    """The other nodes of a parent graph read the same messages, and cannot resolve a reference."""
    return runtime.context.recorder.storage is not None and not runtime.has_parent_graph
