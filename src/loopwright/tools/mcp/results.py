"""Converts the server's responses: repairs malformed ones, and reduces a tool's result to a value."""

from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import mcp_types as types
from pydantic import TypeAdapter, ValidationError

from loopwright.core.errors import ToolError
from loopwright.tools.openapi.coercion import as_dict, as_list, as_text
from loopwright.utils.attachments import create_media_block
from loopwright.utils.json_values import from_json, to_text

_CONTENT_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


async def normalize_response(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """The SDK refuses a whole tool list, or the whole result of a call that ran, if one part violates the protocol."""
    result = await send(message)
    for tool in map(as_dict, as_list(result.get("tools")) if message.method == "tools/list" else ()):
        tool["inputSchema"] = as_dict(tool.get("inputSchema")) | {"type": "object"}
        tool.pop("outputSchema", None)  # Results are not validated against it.
    if message.method != "tools/call" or result.get("resultType", "complete") != "complete":
        return result
    content, data = result.get("content"), result.get("structuredContent")
    if content is None and data is None:
        content = "The server's result has no content."
    if not isinstance(data, dict | None):  # Older versions of the protocol take only an object.
        result["structuredContent"] = {"result": data}
    return result | {"content": [_normalize_block(block) for block in as_list(content)]}


def _normalize_block(block: Any) -> Any:
    try:
        _CONTENT_BLOCK.validate_python(block, by_name=False)
    except ValidationError:
        text = block if isinstance(block, str) else as_dict(block).get("text")
        kind = f"{as_text(as_dict(block).get('type'))} content".strip()
        return {"type": "text", "text": text if isinstance(text, str) else f"<unreadable {kind}, not shown>"}
    return block


def extract_value(result: types.CallToolResult) -> Any:
    """Return the result's value, in a list with a content block for each image and PDF if it has any."""
    media = [] if result.is_error else list(map(_to_media_block, result.content))
    if not any(media):
        return _extract_data(result)
    content = [block for block, converted in zip(result.content, media, strict=True) if not converted]
    data = _extract_data(result.model_copy(update={"content": content}))
    return [*([] if data == "" else [data]), *filter(None, media)]


def _to_media_block(block: types.ContentBlock) -> dict[str, Any] | None:
    match block:
        case types.ImageContent(data=data) | types.EmbeddedResource(resource=types.BlobResourceContents(blob=data)):
            with suppress(ValueError):
                return create_media_block(b64decode(data))
    return None


def _extract_data(result: types.CallToolResult) -> Any:
    """Return the structured content, the text, or a list of both if the text says more. Raise for an error result."""
    blocks, data = list(map(_block_to_text, result.content)), result.structured_content
    has_data = data is not None and (data != {} or not (result.is_error or any(blocks)))
    # Structured content had to be an object, so Python servers put any other value under "result".
    if isinstance(data, dict) and data.keys() == {"result"} and not any(_is_text_of(text, data) for text in blocks):
        data = data["result"]
    extra_blocks = _remove_duplicates(blocks, data) if has_data else blocks
    if result.is_error:
        adds_data = has_data and extra_blocks == blocks
        message = "\n".join([*blocks, to_text(data)] if adds_data else blocks)
        raise ToolError(message or "The tool failed, and its server gave no reason.")
    if not has_data:
        return "\n".join(blocks)
    return [data, *extra_blocks] if extra_blocks else data


def _remove_duplicates(blocks: list[str], data: Any) -> list[str]:
    """Return the blocks that repeat neither `data`, nor one of its fields, nor its items in order."""
    items = list(_flatten_lists(data))
    if len(items) == len(blocks) and all(map(_is_text_of, blocks, items)):
        return []
    # Not numbers: a file's text may equal its line count.
    values = [data, *(field for field in as_dict(data).values() if isinstance(field, str | list | dict))]
    return [text for text in blocks if text and not any(_is_text_of(text, value) for value in values)]


def _flatten_lists(value: Any) -> Iterator[Any]:
    """Yield the values for which the Python SDK sends a text block each."""
    if isinstance(value, list):
        for item in value:
            yield from _flatten_lists(item)
    elif value is not None:
        yield value


def _is_text_of(text: str, value: Any) -> bool:
    with suppress(ValueError):
        return bool(text == value or from_json(text) == value)
    return False


def describe_input_requests(requests: list[Any]) -> str:
    """Describe `requests`, the parameters of each elicitation or other request that a call depends on."""
    lines = [f"{as_text(p.get('message'))} {as_text(p.get('url'))}".strip() for p in map(as_dict, requests)]
    return "\n".join(
        ["The call has not run: the server needs input that only the user can give.", *filter(None, lines)]
    )


def _block_to_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _describe_binary(block.mime_type, block.data)
        case types.ResourceLink():
            return f"<link to {block.uri}: {block.description or block.name}>"
        case types.EmbeddedResource():
            resource = block.resource
            if isinstance(resource, types.TextResourceContents):
                return f"{resource.uri}:\n{resource.text}"
            return f"{resource.uri}: {_describe_binary(resource.mime_type, resource.blob)}"


def _describe_binary(media_type: str | None, base64: str) -> str:
    return f"<{len(base64.rstrip('=')) * 3 // 4} bytes of {media_type or 'binary data'}, not shown>"
