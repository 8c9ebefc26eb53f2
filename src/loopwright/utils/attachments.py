"""Images and PDFs: reads them from paths and content blocks, validates them, and estimates their tokens."""

import io
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from loopwright.core.errors import ConfigError
from loopwright.utils.documents import MB, read_bytes

MAX_ATTACHMENT_BYTES = 20 * MB
"""For one attachment, for all those of an input or a result, and for all those of a model request."""
MAX_ATTACHMENT_COUNT = 100
MAX_NAME_CHARS = 100
# Providers bill an image by its pixels or at a flat rate, and a PDF page as its text plus an image.
PIXELS_PER_TOKEN = 750
MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS = 1200, 16_000
PAGE_TOKENS = 3000

PDF = "application/pdf"
ATTACHMENTS = "attachments"
"""The key, in a message's `response_metadata`, of the references to its attachments."""
LOADED_ATTACHMENTS = "loaded_attachments"
"""The key of the `Attachment` objects themselves, in the copy of a message that a model request holds."""

AttachmentSource = str | os.PathLike[str] | Mapping[str, Any]
Reference = dict[str, Any]
"""An attachment as JSON: its `filename`, and either its `run_id` and `digest` in storage, its `base64` or its `url`."""

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    PDF: re.compile(rb"%PDF-\d"),
}
_IMAGE_BLOCK_TYPES = ("image", "image_url", "input_image")
_MEDIA_BLOCK_TYPES = (*_IMAGE_BLOCK_TYPES, "file", "input_file", "document", "audio", "input_audio", "video", "media")
_SUPPORTED = "Only PNG, JPEG, GIF and WebP images and PDFs can be attached."


@dataclass(frozen=True, slots=True)
class Attachment:
    name: str
    mime_type: str
    digest: str
    tokens: int
    """An estimate."""
    data: bytes = field(default=b"", repr=False, compare=False)
    url: str | None = None
    """Set for an image that the provider downloads. It has no `data`."""
    is_required: bool = False
    """A model that cannot read it fails the run. For any other attachment, it gets a note."""

    def describe(self) -> str:
        size = f", {self.mime_type}, {len(self.data)} bytes" if self.data else ""
        return f"[Attachment: {self.name}{size}]"

    def to_block(self) -> dict[str, Any]:
        """Return LangChain's standard content block."""
        if self.url:
            return {"type": "image", "url": self.url}
        content = {"mime_type": self.mime_type, "base64": b64encode(self.data).decode()}
        return content | ({"type": "file", "filename": self.name} if self.mime_type == PDF else {"type": "image"})


class InlineMedia(NamedTuple):
    mime_type: str
    """As the block declares it."""
    base64: str

    @property
    def size(self) -> int:
        """The decoded size in bytes. Padding and line breaks hold no data."""
        return (len(self.base64) - sum(map(self.base64.count, "=\r\n"))) * 3 // 4


def detect_mime_type(data: bytes) -> str | None:
    """Return the type of a supported file. Providers refuse a declared type that differs from the content."""
    return next((mime_type for mime_type, signature in _SIGNATURES.items() if signature.match(data)), None)


def create_media_block(data: bytes) -> dict[str, Any] | None:
    """Return the content block through which a tool's result attaches `data`, if its type is supported."""
    mime_type = detect_mime_type(data)
    return {"type": "file", "mime_type": mime_type, "base64": b64encode(data).decode()} if mime_type else None


def read_attachments(sources: Iterable[AttachmentSource], more: Iterable[AttachmentSource] = ()) -> list[Attachment]:
    """Read paths and content blocks. Blocks, and raises ConfigError."""
    if isinstance(sources, str | bytes | os.PathLike | Mapping) or not isinstance(sources, Iterable):
        raise ConfigError(f"attachments must be a list of paths or content blocks, not a {type(sources).__name__}.")
    attachments: list[Attachment] = []
    for source in chain(sources, more):
        if len(attachments) == MAX_ATTACHMENT_COUNT:
            raise ConfigError(f"There are more attachments than the limit of {MAX_ATTACHMENT_COUNT}.")
        attachments.append(parse_block(source) if isinstance(source, Mapping) else _read_file(source))
        _check_size(sum(len(attachment.data) for attachment in attachments), "The attachments are")
    return attachments


def parse_block(block: Mapping[str, Any]) -> Attachment:
    """Convert a content block in the format of LangChain (Python or JavaScript), OpenAI, Anthropic or Gemini."""
    name = _find_name(block)
    if media := find_inline_media(block):
        _check_size(media.size, f"The attachment {name or media.mime_type} is")
        try:
            data = b64decode("".join(media.base64.split()), validate=True)
        except ValueError:
            raise ConfigError(f"The attachment {name or media.mime_type} is not valid base64.") from None
        return create_attachment(data, name)
    url = _find_url(block)
    if block.get("type") in _IMAGE_BLOCK_TYPES and re.match(r"https?://", url):
        digest = sha256(url.encode(errors="replace")).hexdigest()
        return Attachment(_normalize_name(name) or "image", "image/*", digest, MAX_IMAGE_TOKENS, url=url)
    raise ConfigError(
        f"Cannot attach a content block of type {str(block.get('type'))[:40]!r}. "
        "It needs the base64 data of an image or a PDF, or the http(s) URL of an image."
    )


def create_attachment(data: bytes, name: str = "") -> Attachment:
    mime_type, name = detect_mime_type(data), _normalize_name(name)
    if mime_type is None:
        raise ConfigError(f"The attachment{name and ' '}{name} has an unsupported type. {_SUPPORTED}")
    name = name or ("document.pdf" if mime_type == PDF else mime_type.replace("/", "."))
    tokens = _estimate_pdf_tokens(data, name) if mime_type == PDF else _estimate_image_tokens(data, name)
    return Attachment(name, mime_type, sha256(data).hexdigest(), tokens, data)


def find_inline_media(block: Mapping[str, Any]) -> InlineMedia | None:
    """Return the data of a content block. A tool's other results must not match by chance."""
    if (kind := block.get("type")) not in _MEDIA_BLOCK_TYPES:
        return None
    source = _get_source(block)
    mime_type = str(source.get("mime_type") or source.get("media_type") or source.get("mimeType") or "")
    data = source.get("base64") or source.get("data")
    is_declared = "base64" in (*source, source.get("source_type"), source.get("type")) or kind == "input_audio"
    # A tool's own record may have the same keys, with text in `data`.
    is_binary = mime_type in _SIGNATURES or (mime_type and kind not in ("file", "document"))
    if (url := _find_url(block)).startswith("data:"):
        mime_type, _, data = url.removeprefix("data:").partition(";base64,")
    elif not (is_declared or is_binary):
        return None
    return InlineMedia(mime_type or kind.removeprefix("input_"), data) if data and isinstance(data, str) else None


def list_media_blocks(message: BaseMessage) -> list[dict[str, Any]]:
    """Return the blocks of a user's message or a tool's result that are not text."""
    if isinstance(message.content, str) or message.type == "ai":
        return []
    return [block for block in message.content if isinstance(block, dict) and block.get("type") != "text"]


def _get_source(block: Mapping[str, Any]) -> Mapping[str, Any]:
    keys = "source", str(block.get("type"))
    return next((block[key] for key in keys if isinstance(block.get(key), dict)), block)


def _find_url(block: Mapping[str, Any]) -> str:
    source = _get_source(block)
    return next((source[key] for key in ("url", "file_data", "image_url") if isinstance(source.get(key), str)), "")


def _find_name(block: Mapping[str, Any]) -> str:
    sections = [block, *(block[key] for key in ("extras", "metadata", "file") if isinstance(block.get(key), dict))]
    names = (section.get(key) for section in sections for key in ("filename", "name"))
    return _normalize_name(next((name for name in names if name and isinstance(name, str)), ""))


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isprintable, name[-MAX_NAME_CHARS:]))


def _read_file(source: object) -> Attachment:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"An attachment must be a path or a content block, not a {type(source).__name__}.")
    path = Path(source)
    return create_attachment(read_bytes(path, max_bytes=MAX_ATTACHMENT_BYTES, file_kind="attachment"), path.name)


def _check_size(size: int, subject: str) -> None:
    if size > MAX_ATTACHMENT_BYTES:
        raise ConfigError(f"{subject} {size / MB:.1f} MB, and the limit is {MAX_ATTACHMENT_BYTES // MB} MB.")


def _estimate_image_tokens(data: bytes, name: str) -> int:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(data), exif_rotation=False)
    if min(width, height) <= 0:
        raise ConfigError(f"The attachment {name} is a damaged image.")
    return int(min(max(width * height // PIXELS_PER_TOKEN, MIN_IMAGE_TOKENS), MAX_IMAGE_TOKENS))


def _estimate_pdf_tokens(data: bytes, name: str) -> int:
    from pypdf import PdfReader  # Slow to import.

    try:
        return max(len(PdfReader(io.BytesIO(data)).pages), 1) * PAGE_TOKENS
    except Exception as error:  # pypdf raises many classes for a malformed file.
        raise ConfigError(f"The attachment {name} is a damaged or encrypted PDF: {error}") from None
