"""OpenAI's Responses API, which its reasoning models require for tools: translated from and to chat completions."""

from collections.abc import Iterator
from typing import Any

from loopwright.models.completion import CompletionBuilder, parse_usage
from loopwright.models.errors import parse_error_object

MIN_OUTPUT_TOKENS = 16


def convert_payload(chat_payload: dict[str, Any]) -> dict[str, Any]:
    """Convert a chat-completions request. It is stateless, so OpenAI stores nothing."""
    payload = {"store": False, **chat_payload}
    payload["input"] = [item for message in payload.pop("messages") for item in _convert_message(message)]
    payload["max_output_tokens"] = max(payload.pop("max_tokens"), MIN_OUTPUT_TOKENS)
    if "tools" in payload:  # The default, strict, would make every optional argument required.
        payload["tools"] = [{"type": "function", **tool["function"], "strict": False} for tool in payload["tools"]]
    if effort := payload.pop("reasoning_effort", None):
        payload["reasoning"] = {"effort": effort, **payload.get("reasoning", {})}
    return payload


def _convert_message(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        return
    for item in message.get("reasoning_items", ()):
        yield {"type": "reasoning"} | {key: item[key] for key in ("id", "summary", "encrypted_content") if key in item}
    if isinstance(message["content"], list):
        yield {"role": message["role"], "content": list(map(_convert_part, message["content"]))}
    elif message["content"]:
        yield {key: message[key] for key in ("role", "content", "phase") if key in message}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _convert_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    return {"type": "input_file", **part["file"]} if part["type"] == "file" else part | {"type": "input_text"}


class ResponsesBuilder(CompletionBuilder):
    """Accumulates one response object, or the events of a stream."""

    def __init__(self) -> None:
        super().__init__()
        self._output_items: list[dict[str, Any]] = []

    def add_payload(self, payload: dict[str, Any]) -> None:
        match payload.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._add_text(payload["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._pending_reasoning.append(payload["delta"])
            case "response.output_item.done":
                self._output_items.append(payload["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._add_response(payload["response"])
            case "error":
                raise parse_error_object(payload.get("error") or payload)
            case None:
                self._add_response(payload)

    def _add_response(self, response: dict[str, Any]) -> None:
        if response.get("error"):
            raise parse_error_object(response["error"])
        self._add_identity(response)
        self._usage = parse_usage(response.get("usage") or {})
        items = self._output_items or response["output"]
        for call in (item for item in items if item["type"] == "function_call"):
            self._add_call({"id": call["call_id"], "function": call}, is_delta=False)
        self._fields["reasoning_items"] = [
            item for item in items if item["type"] == "reasoning" and item.get("encrypted_content")
        ]
        messages = [item for item in items if item["type"] == "message"]
        if messages := [message for message in messages if message.get("phase") != "commentary"] or messages:
            self._fields["phase"] = messages[-1].get("phase")
            parts = [part.get("text") or part.get("refusal") or "" for item in messages for part in item["content"]]
            if not self.text_fragments:
                self._add_text("".join(parts))
            self.text_fragments = parts

        reason = (response.get("incomplete_details") or {}).get("reason")
        if response.get("status") in ("completed", None):
            self.finish_reasons.add("tool_calls" if self._calls else "stop")
        else:
            self.finish_reasons.add(reason if reason in ("max_output_tokens", "content_filter") else "error")
