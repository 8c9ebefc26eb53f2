"""The rules by which real providers and model families refuse a request."""

import json
import re
from dataclasses import replace
from hashlib import sha256

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
COMMON_FIELDS = {
    "model",
    "messages",
    "tools",
    "tool_choice",
    "temperature",
    "stream",
    "max_tokens",
    "max_completion_tokens",
    "reasoning_effort",
    "seed",
    "stop",
    "top_p",
}
REQUEST_FIELDS = {
    "groq": COMMON_FIELDS | {"parallel_tool_calls", "n", "reasoning_format", "service_tier"},
    "openrouter": COMMON_FIELDS | {"parallel_tool_calls", "stream_options"},
    "openai": COMMON_FIELDS | {"parallel_tool_calls", "stream_options", "response_format"},
}
MESSAGE_FIELDS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}


class ModelFamily:
    """Adds a family's opaque fields to each reply, and checks that requests hold them. This base class has none."""

    message_fields = call_fields = frozenset()

    def sign_reply(self, reply, body):
        return reply

    def check_request(self, body):
        pass


class Gemini(ModelFamily):
    call_fields = frozenset({"extra_content"})

    def __init__(self):
        self.signatures = {"skip_thought_signature_validator"}

    def sign_reply(self, reply, body):
        self.signatures.add(signature := f"signature-{len(self.signatures)}")
        return replace(reply, first_call_fields={"extra_content": {"google": {"thought_signature": signature}}})

    def check_request(self, body):
        for calls in filter(None, (message.get("tool_calls") for message in body["messages"])):
            require("extra_content" in calls[0], "Function call is missing a thought_signature in functionCall parts.")
            signature = calls[0]["extra_content"]["google"]["thought_signature"]
            require(signature in self.signatures, "Corrupted thought signature.")


class DeepSeek(ModelFamily):
    message_fields = frozenset({"reasoning_content"})

    def sign_reply(self, reply, body):
        return replace(reply, reasoning_content=f"Thought after {len(body['messages'])} messages.")

    def check_request(self, body):
        require(
            all("reasoning_content" in message for message in body["messages"] if message["role"] == "assistant"),
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        )


class Claude(ModelFamily):
    """Through OpenRouter. A signature covers the tools and every earlier message."""

    def sign_reply(self, reply, body):
        detail = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1", "text": "Let me think."}
        return replace(reply, reasoning_details=[detail | {"signature": self._sign_prefix(body, None)}])

    def check_request(self, body):
        for index, message in enumerate(body["messages"]):
            for detail in message.get("reasoning_details", ()):
                require(
                    detail["signature"] == self._sign_prefix(body, index),
                    "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
                )

    def _sign_prefix(self, body, end):
        return sha256(json.dumps([body.get("tools"), body["messages"][:end]], sort_keys=True).encode()).hexdigest()


class ReasoningGpt(ModelFamily):
    """GPT-5.6 and later, on /chat/completions."""

    def __init__(self, accepts_none=True):
        self.accepts_none = accepts_none

    def check_request(self, body):
        is_disabled = body.get("reasoning_effort") == "none"
        require(self.accepts_none or not is_disabled, "Unsupported value: 'reasoning_effort' does not support 'none'.")
        require(
            is_disabled or "tools" not in body,
            f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )


class InvalidRequestError(Exception):
    pass


def find_request_error(body, flavour, family=None, extra_fields=frozenset()):
    """Return why a real provider would answer 400, or None. OpenRouter has the rules of every model behind it."""
    family = family or ModelFamily()
    try:
        unknown = body.keys() - REQUEST_FIELDS[flavour] - extra_fields
        require(not unknown, f"unsupported: {unknown}")
        require(body.get("model"), "model is required")
        require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
        require(flavour != "openrouter" or "max_tokens" in body, "the model's maximum output is unaffordable")
        require(body.get("max_tokens", 1) >= 1 <= body.get("max_completion_tokens", 1), "max_tokens must be positive")
        check_tools(body, flavour)
        for message in body["messages"]:
            check_message(message, flavour, family)
        check_order(body["messages"], flavour)
        family.check_request(body)
    except InvalidRequestError as reason:
        return str(reason)
    return None


def require(condition, reason):
    if not condition:
        raise InvalidRequestError(reason)


def check_tools(body, flavour):
    if "tools" not in body:
        require("tool_choice" not in body, "tool_choice needs tools")
        has_calls = any("tool_calls" in message for message in body["messages"])
        require(flavour != "openrouter" or not has_calls, "toolConfig must be defined when using toolUse blocks")
        return
    names = [tool["function"]["name"] for tool in body["tools"]]
    require(1 <= len(names) <= 128, "tools must hold 1 to 128 items")
    require(len(set(names)) == len(names), "tool names must be unique")
    for tool in body["tools"]:
        name, schema = tool["function"]["name"], tool["function"]["parameters"]
        require(TOOL_NAME.fullmatch(name), f"invalid tool name {name!r}")
        require(schema.get("type") == "object" and "properties" in schema, f"{name}: not the schema of an object")
        require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, f"{name}: oneOf, anyOf or allOf at the top level")
        require(not has_bare_array(schema), f"{name}: array schema missing items")


def has_bare_array(node):
    if isinstance(node, dict):
        kind = node.get("type")
        if "array" in (kind if isinstance(kind, list) else [kind]) and not isinstance(node.get("items"), dict):
            return True
        node = [value for key, value in node.items() if key not in ("default", "const", "enum", "examples")]
    return isinstance(node, list) and any(map(has_bare_array, node))


def check_message(message, flavour, family):
    role, content = message["role"], message.get("content")
    require(role in MESSAGE_FIELDS, f"unknown role {role!r}")
    extra = {"reasoning_details"} if flavour == "openrouter" and role == "assistant" else set()
    unknown = message.keys() - MESSAGE_FIELDS[role] - extra - family.message_fields
    require(not unknown, f"for role {role}, property {unknown} is unsupported")
    if role == "user" and isinstance(content, list):
        for part in content:
            require(part.keys() == {"type", part["type"]}, f"malformed content part {part.keys()}")
            require(part["type"] in ("text", "image_url") or flavour != "groq", "unsupported content part")
        return
    if "tool_calls" not in message:
        require(isinstance(content, str) and content.strip(), f"a {role} message needs content")
        return
    require(message["tool_calls"], "tool_calls must not be empty")
    for tool_call in message["tool_calls"]:
        require(tool_call.keys() - family.call_fields == {"id", "type", "function"}, f"malformed call {tool_call}")
        require(TOOL_NAME.fullmatch(tool_call["function"]["name"]), f"invalid name in {tool_call}")
        pattern = r"[A-Za-z0-9]{9}" if flavour == "openrouter" else r"[\w-]{1,40}"
        require(re.fullmatch(pattern, tool_call["id"]), f"invalid call id {tool_call['id']!r}")
        try:
            arguments = json.loads(tool_call["function"]["arguments"], parse_constant=int)
        except (TypeError, ValueError):
            arguments = None
        require(isinstance(arguments, dict), f"arguments are not a JSON object in {tool_call}")


def check_order(messages, flavour):
    seen, pending_calls, previous = set(), set(), None
    for message in messages:
        role = message["role"]
        require(role != "system" or previous is None, "a system message must come first")
        if flavour == "openrouter":
            refused = {("tool", "user"), ("user", "user"), ("assistant", "assistant"), ("system", "assistant")}
            require((previous, role) not in refused, f"Unexpected role '{role}' after role '{previous}'")
        if role == "tool":
            require(message["tool_call_id"] in pending_calls, f"result {message['tool_call_id']} answers no call")
            pending_calls.remove(message["tool_call_id"])
        else:
            require(not pending_calls, f"calls {pending_calls} have no result")
        for tool_call in message.get("tool_calls", ()):
            require(tool_call["id"] not in seen, f"call id {tool_call['id']} is used twice")
            seen.add(tool_call["id"])
            pending_calls.add(tool_call["id"])
        previous = role
    require(not pending_calls, f"calls {pending_calls} have no result")
    require(previous in ("user", "tool"), f"Expected last role User or Tool but got {previous}")


def find_responses_error(body):
    """Return why OpenAI's /responses would answer 400, or None. The official SDK's types list the valid fields."""
    from openai.types.responses import FunctionToolParam, ResponseFunctionToolCallParam
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    try:
        unknown = body.keys() - ResponseCreateParamsStreaming.__annotations__.keys()
        require(not unknown, f"Unknown parameter: {unknown}")
        require(body["max_output_tokens"] >= 16, "max_output_tokens is below the minimum value")
        for tool in body.get("tools", ()):
            require(tool.keys() <= FunctionToolParam.__annotations__.keys(), f"malformed tool {tool}")
            require(tool["strict"] is False, "in strict mode, every property must be required")
        pending_calls = set()
        for item in body["input"]:
            if item.get("type") == "function_call":
                require(item.keys() <= ResponseFunctionToolCallParam.__annotations__.keys(), f"malformed call {item}")
                pending_calls.add(item["call_id"])
            elif item.get("type") == "function_call_output":
                require(item["call_id"] in pending_calls, "No tool call found for function call output")
                pending_calls.remove(item["call_id"])
            elif item.get("type") == "reasoning":
                require("summary" in item and "encrypted_content" in item, "Items are not persisted with store=false")
            else:
                require(item.keys() <= {"role", "content", "phase"}, f"malformed message {item}")
        require(not pending_calls, "No tool output found for function call")
    except InvalidRequestError as reason:
        return str(reason)
    return None
