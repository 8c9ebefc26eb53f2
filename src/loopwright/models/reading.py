"""Validates a completion, and builds the response from the part of it that may be used."""

import re
from typing import Any

import orjson
from langchain_core.messages import AIMessage

from loopwright.core.errors import suggest_name
from loopwright.core.model import ChatRequest, ModelResponse
from loopwright.core.result import Usage
from loopwright.models.completion import TRUNCATION_REASONS, Completion, build_usage_metadata
from loopwright.models.conversation import TOOL_NAME, CallIdAllocator, sanitize_tool_name
from loopwright.utils.json_values import MAX_DEPTH, fix_surrogates, to_json
from loopwright.utils.messages import PROVIDER_FIELDS, RawToolCall, create_ai_message

MAX_CALLS = 64
FILTER_REASONS = {"content_filter", "content_filtered", "safety", "recitation", "refusal", "sensitive"}
FILTER_REASONS |= {"prohibited_content", "blocklist", "spii", "guardrail_intervened"}
# Some servers leave a model's reasoning at the start of its text.
THINKING_PREFIX = re.compile(r"\A\s*<think>.*?(</think>\s*|\Z)", re.S)
# The opening tag may be part of the prompt. A tag in quotes, or between two words of a line, is only mentioned.
THINKING_END = re.compile(r"(?:(?:(?<![ \"'])|(?<=[.!?] ))</think>|</think>(?= *(?:\n|\Z)))\s*")

TRUNCATED_REPLY = (
    "Your reply was cut off by the token limit, so none of it was used. Reply again from the start, more briefly."
)

CALL_TAG = re.compile(
    r"<tool_call>\s*(?:[{\[<]|[\w-]+\s*[({<\n])|<function=[\w.-]|\[TOOL_CALLS\]|<\|python_tag\|>"
    r"|(?:<\|\w+\|>\w*\s?|assistant|commentary |analysis ){0,4}to=functions\.\w"
    r'|(?:<function_calls>\s*)?<invoke name="'  # Claude
    r"|<[|\uff5c]tool.calls?.(?:section.)?begin[|\uff5c]>"  # Kimi and DeepSeek
)
_NAME_KEYS = "name|tool|tool_name|function|action"
JSON_TOOL_NAME = re.compile(rf'"(?:{_NAME_KEYS})"\s*:\s*"(?:functions\.)?([\w-]+)"')
JSON_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters|args|(?:tool_|action_)?input)"\s*:')
JSON_CALL_START = re.compile(rf'(?:\[\s*)?\{{\s*"(?:{_NAME_KEYS}|tool_calls|type|id|arguments|parameters)"')
PYTHON_CALL = re.compile(r"\[?(?:functions\.)?([\w-]+)\((?:\w+\s*=.*|\{.*\})?\)\]?", re.S)
SINGLE_CODE_BLOCK = re.compile(r"```\w*\n((?:(?!```).)*)```", re.S)
QUOTATION = re.compile(r"```.*?```|`[^`\n]*`|^>.*?$", re.S | re.M)
CALL_MARKERS = ("<", "{", "[TOOL_CALLS]", "to=functions.")


def create_response(model: str, usage: Usage, message: AIMessage | None = None, **fields: Any) -> ModelResponse:
    """An unusable reply gets an empty message: the model would continue a truncated answer, or copy a textual call."""
    message = message or AIMessage("")
    message.response_metadata["model_name"] = model
    message.usage_metadata = build_usage_metadata(usage.input_tokens, usage.output_tokens)
    return ModelResponse(message, model, usage, **fields)


def is_truncated(completion: Completion, output_limit: int) -> bool:
    if completion.finish_reasons & TRUNCATION_REASONS:
        return True
    # Some servers report "tool_calls" even when the limit was reached inside a call.
    calls = completion.calls
    return bool(completion.usage.output == output_limit and calls and find_arguments_error(calls[-1].arguments))


def find_problem(completion: Completion, request: ChatRequest) -> str | None:
    """Return why a complete reply cannot be used, phrased for the model."""
    if completion.finish_reasons & FILTER_REASONS:
        return "The provider's content filter stopped your reply, so none of it was used. Reply in another way."
    if len(completion.calls) > MAX_CALLS:
        return f"You made {len(completion.calls)} calls in one reply, so none was run. Make at most {MAX_CALLS}."
    if completion.calls:
        return None
    text = _get_answer_text(completion)
    if not text:
        instruction = "Call a tool, or give your answer." if request.tools else "Give your answer."
        return f"Your reply was empty. {instruction}"
    if _is_textual_call(text, request):
        return f"You wrote a tool call as text, so it was not run. {_get_retry_instruction(request)}"
    return None


def describe_refused_call(reason: str, request: ChatRequest) -> str:
    """Tell the model why the provider refused its call. The call itself is omitted, or the model would copy it."""
    reason = re.split(r"Please adjust your prompt|See 'failed_generation'", reason)[0].rstrip(". ")
    return f"Your tool call was refused and not run: {reason}. {_get_retry_instruction(request)}"


def build_message(
    completion: Completion, request: ChatRequest, call_ids: CallIdAllocator, origin: dict[str, str]
) -> tuple[AIMessage, dict[str, str]]:
    """Return the message to store and send back, and by call id the error of each call that must not run.

    `origin` identifies the requests that may include the message's provider fields.
    """
    calls: list[RawToolCall] = []
    invalid_calls: dict[str, str] = {}
    new_ids: dict[str, str] = {}
    for raw_call in completion.calls:
        call, error = _validate_call(raw_call, call_ids.allocate_id(raw_call.id), request)
        calls.append(call)
        new_ids.setdefault(raw_call.id, call.id)
        if error:
            invalid_calls[call.id] = error
    metadata = {}
    if completion.provider_fields and not _is_too_deep(completion.provider_fields):
        fields = orjson.loads(to_json(completion.provider_fields))  # Leaves only what a checkpointer can store.
        for detail in fields.get("reasoning_details", ()):
            if isinstance(detail.get("id"), str):  # Gemini's signature names the call that it belongs to.
                detail["id"] = new_ids.get(detail["id"], detail["id"])
        metadata[PROVIDER_FIELDS] = origin | {"fields": fields}
    return create_ai_message(_get_answer_text(completion), calls, response_metadata=metadata), invalid_calls


def find_arguments_error(arguments: str) -> str | None:
    try:
        value = orjson.loads(arguments)
    except orjson.JSONDecodeError as error:
        reason = f"are not valid JSON ({error.msg} at character {error.pos})"
    else:
        if _is_too_deep(value):
            reason = "are nested too deeply"
        elif isinstance(value, dict):
            return None
        else:
            reason = "are not a JSON object"
    return f"The arguments {reason}, so the call was not run. Call it again with one JSON object of named arguments."


def _is_too_deep(value: Any) -> bool:
    """LangGraph's serializer fails at 255 levels, which include those of the message and the state."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [node.values() if isinstance(node, dict) else node for node in level if type(node) in (dict, list)]
        if not (level := [child for container in containers for child in container]):
            return False
    return True


def _validate_call(call: RawToolCall, call_id: str, request: ChatRequest) -> tuple[RawToolCall, str | None]:
    name, arguments = sanitize_tool_name(call.name), fix_surrogates(call.arguments).strip()
    if arguments in ("", "null"):  # How models call a tool that has no parameters.
        arguments = "{}"
    if TOOL_NAME.fullmatch(call.name):
        error = find_arguments_error(arguments)
    else:
        hint = suggest_name(name.partition("_channel_")[0], (tool.name for tool in request.tools))
        error = f"There is no tool named {call.name[:80]!a}.{hint}"
    return RawToolCall(call_id, name, "{}" if error else arguments), error


def _get_answer_text(completion: Completion) -> str:
    text = THINKING_PREFIX.sub("", fix_surrogates(completion.text), count=1)
    if "</think>" in text and len(text) == len(completion.text) and find_arguments_error(text):  # Not a JSON answer.
        unquoted = QUOTATION.sub(lambda quotation: "`" * len(quotation[0]), text)
        if (end := THINKING_END.search(unquoted)) and "<think>" not in unquoted[: end.start()]:
            text = text[end.end() :]
    return "" if text.isspace() else text


def _get_retry_instruction(request: ChatRequest) -> str:
    if not request.tools:
        return "No tools are available now: answer in plain text."
    return "Make a real call to one of your tools, with JSON arguments that fit its schema, or answer in plain text."


def _is_textual_call(text: str, request: ChatRequest) -> bool:
    """Whether `text` is a tool call written as text, and not an answer that quotes one."""
    text = text.strip()
    # In a code block it is more likely to be the code that the user asked for.
    if (python_call := PYTHON_CALL.fullmatch(text)) and any(tool.name == python_call[1] for tool in request.tools):
        return True
    if not any(marker in text for marker in CALL_MARKERS):
        return False
    if block := SINGLE_CODE_BLOCK.fullmatch(text):
        text = block[1].strip()
    if CALL_TAG.match(text) or _is_flat_call(text, request):
        return True

    # After some prose it counts only if it is not set off as a quotation, and names a tool that the model has seen.
    text = QUOTATION.sub("…", text)
    tools = {tool.name for tool in request.tools}
    tools |= {call["name"] for message in request.messages for call in getattr(message, "tool_calls", ())}
    ends_reply = text.endswith(("}", ">", "]"))
    if tag := CALL_TAG.search(text):
        starts_line = text[: tag.start()].rstrip(" ").endswith("\n")
        if (ends_reply or starts_line) and tools & set(re.findall(r"[\w-]+", text[tag.start() :][:200])):
            return True
    if ends_reply and (start := JSON_CALL_START.search(text)) and not text[: start.start()].count("{"):
        call_text = text[start.start() :]
        name_match = JSON_TOOL_NAME.search(call_text)
        # A description beside the name makes it a tool's definition, which is a valid answer.
        is_definition = name_match and re.match(r'\s*,\s*"description"', call_text[name_match.end() :])
        names_tool = name_match and name_match[1] in tools
        return bool(names_tool and JSON_ARGUMENTS_KEY.search(call_text) and not is_definition)
    return False


def _is_flat_call(text: str, request: ChatRequest) -> bool:
    """Whether `text` is an object that starts with a tool's name, and beside it holds only that tool's arguments."""
    name_match = JSON_TOOL_NAME.match(text[1:].lstrip()) if text.startswith("{") else None
    tool = next((tool for tool in request.tools if name_match and tool.name == name_match[1]), None)
    if tool is None:
        return False
    try:
        keys = orjson.loads(text).keys()
    except orjson.JSONDecodeError:
        return False
    return len(keys - tool.parameters.get("properties", {}).keys()) == 1
