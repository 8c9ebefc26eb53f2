"""Renders a model request as lines that are the same in every run that sends the same content."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from os.path import commonprefix

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from loopwright.core.model import ChatRequest
from loopwright.utils.json_values import to_json
from loopwright.utils.messages import get_raw_tool_calls

LOOPBACK_PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=localhost:))\d+")
MIN_MASKED_CHARS = 8
"""A shorter value of a fixture would also occur by chance."""
MAX_DIFF_LINES = 8
EXCERPT_CHARS_BEFORE, EXCERPT_CHARS_AFTER = 60, 160


def mask_env_values(text: str, env: Mapping[str, str]) -> str:
    """Replace a fixture's URLs and paths, which differ from run to run, with `${NAME}`."""
    for name, value in sorted(env.items(), key=lambda item: -len(item[1])):
        if len(value) >= MIN_MASKED_CHARS:
            text = text.replace(value, f"${{{name}}}")
    return text


def unmask_env_values(text: str, env: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda match: env.get(match[1], match[0]), text)


def render_request(request: ChatRequest, model: str, env: Mapping[str, str]) -> list[str]:
    lines = [f"model: {model}", f"instructions: {request.instructions}"]
    lines += [f"tool {tool.name}: {tool.description} {to_json(tool.parameters)}" for tool in request.tools]
    for turn in (*request.history, request.messages):
        lines += _render_messages(turn)
    return [LOOPBACK_PORT.sub("PORT", mask_env_values(line, env)) for line in lines]


def diff_lines(recorded: Sequence[str], actual: Sequence[str]) -> list[str]:
    """Return the lines that differ. A long one is cut down to the text around its first difference."""
    diff = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, recorded, actual, autojunk=False).get_opcodes():
        if tag != "equal":
            old, new = recorded[start:end], actual[new_start:new_end]
            diff += [f"- {_build_excerpt(line, new)}" for line in old[:MAX_DIFF_LINES]]
            diff += [f"+ {_build_excerpt(line, old)}" for line in new[:MAX_DIFF_LINES]]
    return diff[: 2 * MAX_DIFF_LINES]


def _render_messages(messages: Sequence[AnyMessage]) -> Iterator[str]:
    """Call ids are omitted, and results follow the order of their calls, whichever finished first."""
    pending_calls: dict[str, str] = {}
    results: dict[str, str] = {}

    def render_results() -> list[str]:
        return [f"result of {name}: {results.pop(call_id, '')}" for call_id, name in pending_calls.items()]

    for message in messages:
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] = message.text
            continue
        yield from render_results()
        role, calls = ("assistant", get_raw_tool_calls(message)) if isinstance(message, AIMessage) else ("user", [])
        pending_calls = {call.id: call.name for call in calls}
        if message.text:
            yield f"{role}: {message.text}"
        for call in calls:
            yield f"call {call.name}: {call.arguments}"
    yield from render_results()


def _build_excerpt(line: str, others: Sequence[str]) -> str:
    common_chars = max([0, *(len(commonprefix([line, other])) for other in others[:MAX_DIFF_LINES])])  # noqa: RUF071
    label, _, text = line.partition(": ")
    offset = max(0, common_chars - len(label) - 2)
    start, end = max(0, offset - EXCERPT_CHARS_BEFORE), offset + EXCERPT_CHARS_AFTER
    excerpt = f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
    return f"{label}: {excerpt}".replace("\n", "\\n")
