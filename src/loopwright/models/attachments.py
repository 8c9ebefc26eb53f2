"""Decides which attachments a model is sent. It gets a note in place of any other."""

import re
from collections.abc import Callable, Sequence

from loopwright.models.conversation import PromptMessage, Turn
from loopwright.models.errors import ModelCallError
from loopwright.utils.attachments import PDF, Attachment

UNREADABLE = "this model cannot read it"
_MENTIONS_MEDIA = re.compile(r"image|vision|multimodal|pdf|content.{0,40}must be a string", re.IGNORECASE)


def get_profile_key(attachment: Attachment) -> str:
    """Return the key of a LangChain model profile that says whether the model reads `attachment`."""
    return "pdf_inputs" if attachment.mime_type == PDF else "image_inputs"


def omit_unreadable(turns: Sequence[Turn], can_read: Callable[[Attachment], bool]) -> None:
    """Replace the attachments that fail `can_read` with notes. Raises ModelCallError if one is required."""
    for message in (message for turn in turns for message in turn if message.attachments):
        for attachment in message.attachments:
            if attachment.is_required and not can_read(attachment):
                detail = f"it cannot read the attachment {attachment.name} ({attachment.mime_type})"
                raise ModelCallError("unreadable_attachment", detail)
        message.omit_attachments([item for item in message.attachments if not can_read(item)], UNREADABLE)


def list_refused(error: ModelCallError, messages: Sequence[PromptMessage]) -> list[Attachment]:
    """Return the attachments that may have caused `error`. Servers word this refusal in many ways."""
    is_bad_request = error.kind == "permanent" and error.status in (400, 415, 422) and not error.is_out_of_credit
    may_concern_media = error.kind == "permanent" or error.status == 500  # llama.cpp answers with the latter.
    if is_bad_request or (may_concern_media and _MENTIONS_MEDIA.search(error.detail)):
        return [attachment for message in messages for attachment in message.attachments]
    return []
