"""The aiohttp transport that replaces the SDK client in our subclasses of ChatGroq and ChatOpenAI.

The SDK clients cost more CPU time than the rest of a run, and the stock parsers complete a truncated tool call, ignore
an error inside an HTTP 200 and drop reasoning details.
"""

import asyncio
import json
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import aiohttp
import orjson
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from loopwright.models import responses_api
from loopwright.models.completion import Completion, CompletionBuilder, Delta
from loopwright.models.conversation import PROVIDER_FIELD_TYPES
from loopwright.models.errors import ModelCallError, parse_error_object, parse_error_page
from loopwright.models.providers import ProviderProfile
from loopwright.models.reading import find_arguments_error
from loopwright.models.workarounds import Workaround, find_workaround
from loopwright.utils import http
from loopwright.utils.json_values import fix_surrogates
from loopwright.utils.messages import RAW_ARGUMENTS
from loopwright.utils.secrets import SecretRedactor

# A stream uses about 300 bytes for each token.
MAX_RESPONSE_BYTES = 64_000_000


@dataclass(repr=False)  # A trace holds the chat model's repr, which must not show the key.
class Transport:
    url: str
    headers: dict[str, str]
    parameters: dict[str, Any]
    """The fields that `model_settings` adds to every request."""
    provider: str
    profile: ProviderProfile
    uses_responses_api: bool
    secrets: SecretRedactor
    workarounds: tuple[Workaround, ...] = ()

    def create_builder(self) -> CompletionBuilder:
        return responses_api.ResponsesBuilder() if self.uses_responses_api else CompletionBuilder()

    async def post_payload(self, payload: dict[str, Any], builder: CompletionBuilder) -> AsyncGenerator[Delta, None]:
        """Feed the response to `builder`, and yield what each network read adds. Raises ModelCallError."""
        payload = self._adapt_payload(payload)
        session = await http.get_session()
        try:
            async with session.post(
                self.url,
                data=encode_json(payload),
                headers=self.headers,
                proxy=http.get_proxy_url(self.url),
                allow_redirects=False,  # A redirect would send the conversation to a URL that nobody configured.
                timeout=aiohttp.ClientTimeout(sock_read=payload.get("stream") and self.profile.stream_read_timeout),
            ) as response:
                if response.status >= 300:
                    raise _parse_error_response(response, await _read_body(response))
                if response.content_type != "text/event-stream":
                    if delta := _add_payloads(builder, [await _read_body(response)]):
                        yield delta
                    if builder.is_empty:
                        raise ModelCallError("transient", "the response holds no reply", billed=True)
                    return
                parser = EventStreamParser()
                while not parser.done and (data := await _read_chunk(response)):
                    events = iter(parser.parse_events(data))
                    # The first token does not wait for the rest of its read to be parsed.
                    while not builder.text_fragments and (event := next(events, None)):
                        if delta := _add_payloads(builder, [event]):
                            yield delta
                    if delta := _add_payloads(builder, events):
                        yield delta
                # Some chat-completions servers mark the end only with [DONE].
                if not builder.finish_reasons and (builder.is_empty or not parser.done or self.uses_responses_api):
                    raise ModelCallError("transient", "the stream ended with no finish_reason", billed=True)
                await _drain_response(response)
        except (ModelCallError, aiohttp.ClientError, OSError) as exception:
            if not builder.is_truncated:  # Otherwise the same request would only be cut off again.
                raise self._convert_exception(exception, payload) from None

    def _adapt_payload(self, payload: dict[str, Any]) -> dict[str, Any]:
        payload = payload | self.parameters
        if not payload["stream"]:
            del payload["stream"]
        if self.uses_responses_api:
            return responses_api.convert_payload(payload)
        if "stream" in payload and self.profile.needs_stream_options:
            payload.setdefault("stream_options", {"include_usage": True})
        for workaround in self.workarounds:
            payload = workaround(payload)
        return payload

    def _convert_exception(self, exception: Exception, payload: dict[str, Any]) -> ModelCallError:
        if isinstance(exception, ModelCallError):
            error = exception
        elif isinstance(exception, aiohttp.ClientSSLError):
            error = ModelCallError("permanent", str(exception))
        else:
            # The text of a response error holds the URL, and a proxy's URL may hold a password.
            detail = exception.message if isinstance(exception, aiohttp.ClientResponseError) else str(exception)
            was_sent = not isinstance(exception, aiohttp.ClientConnectorError)
            error = ModelCallError("transient", detail or type(exception).__name__, billed=was_sent)

        is_refusal = error.kind == "permanent" and not self.uses_responses_api
        if is_refusal and (workaround := find_workaround(error.detail, payload)):
            self.workarounds = tuple(dict.fromkeys((*self.workarounds, workaround)))
            error.kind, error.retry_after = "transient", 0
        elif self.provider == "groq" and error.status == 422 and error.kind == "permanent":
            error.kind = "transient"  # Groq sends it for a model's hallucination, and advises a retry.
        error.redact_secrets(self.secrets)  # Before any callback handler sees it.
        return error


class TransportChatModel(BaseChatModel):
    """Precedes ChatGroq or ChatOpenAI in a subclass's bases: they build the payload, and `async_client` sends it."""

    if TYPE_CHECKING:  # Fields of both parent classes.
        model_name: str
        async_client: Transport

    @classmethod
    def create_model(cls, name: str, transport: Transport, temperature: float | None) -> "TransportChatModel":
        # Given clients, the parent classes build none of their own. The real key stays in the transport.
        fields: dict[str, Any] = {"model": name, "client": transport, "async_client": transport, "api_key": "unused"}
        # Set after validation, in which the parent classes would replace it with values of their own.
        return cls(cache=False, output_version="v0", **fields).model_copy(update={"temperature": temperature})

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return False

    @abstractmethod
    def _build_stock_payload(self, messages: list[BaseMessage], **kwargs: Any) -> dict[str, Any]:
        """Return the request that the parent class would send."""

    def build_payload(self, messages: list[BaseMessage], **kwargs: Any) -> dict[str, Any]:
        """Return the stock payload, with the argument text and the provider fields that it loses."""
        payload = self._build_stock_payload(messages, **kwargs)
        for message, converted in zip(messages, payload["messages"], strict=True):
            fields = dict(message.additional_kwargs)
            extra_contents = iter(fields.pop("call_extra_content", ()))
            for call in converted.get("tool_calls", ()):
                call["function"]["arguments"] = message.response_metadata[RAW_ARGUMENTS][call["id"]]
                if extra_content := next(extra_contents, None):
                    call["extra_content"] = extra_content
            converted.update({name: value for name, value in fields.items() if name in PROVIDER_FIELD_TYPES})
        return payload

    async def send_payload(
        self, payload: dict[str, Any], on_delta: Callable[[Delta], None] | None = None
    ) -> Completion:
        """Make one request without LangChain's callback machinery. It is streamed if there is an `on_delta`."""
        builder = self.async_client.create_builder()
        async with aclosing(self.async_client.post_payload(payload | {"stream": bool(on_delta)}, builder)) as deltas:
            async for delta in deltas:
                if on_delta:
                    on_delta(delta)
        return builder.build_completion()

    async def _agenerate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        completion = await self.send_payload(self.build_payload(messages, stop=stop, **kwargs))
        message = AIMessage(completion.text, **completion.build_message_fields(self.model_name))
        for id, name, arguments in completion.calls:
            if error := find_arguments_error(arguments):
                message.invalid_tool_calls.append(invalid_tool_call(id=id, name=name, args=arguments, error=error))
            else:
                message.tool_calls.append(tool_call(id=id, name=name, args=json.loads(arguments)))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        builder, payload = self.async_client.create_builder(), self.build_payload(messages, stop=stop, **kwargs)
        async with aclosing(self.async_client.post_payload(payload | {"stream": True}, builder)) as deltas:
            async for delta in deltas:
                text, reasoning = map(fix_surrogates, delta)
                extras = {"reasoning_content": reasoning} if reasoning else {}
                yield ChatGenerationChunk(message=AIMessageChunk(content=text, additional_kwargs=extras))
        completion = builder.build_completion()
        calls = [tool_call_chunk(id=call.id, name=call.name, args=call.arguments) for call in completion.calls]
        fields = completion.build_message_fields(self.model_name)
        last_chunk = AIMessageChunk(content="", tool_call_chunks=calls, chunk_position="last", **fields)
        yield ChatGenerationChunk(message=last_chunk)


@dataclass(slots=True)
class EventStreamParser:
    """Splits server-sent events. Their names are ignored, since the data of an `error` event identifies it."""

    done: bool = False
    _partial_line: list[bytes] = field(default_factory=list)
    _data_lines: list[bytes] = field(default_factory=list)

    def parse_events(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes."""
        self._partial_line.append(chunk)
        if b"\n" not in chunk and b"\r" not in chunk:
            return []
        lines = b"".join(self._partial_line).removeprefix(BOM_UTF8).splitlines(keepends=True)
        # A trailing carriage return may be the first half of CRLF.
        self._partial_line = [] if lines[-1].endswith(b"\n") else [lines.pop()]
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:])
            elif line.isspace() and self._data_lines:
                event, self._data_lines = b"".join(self._data_lines).strip(), []
                if event == b"[DONE]":
                    self.done = True
                    break
                if event:
                    events.append(event)
        return events


def encode_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # A lone surrogate, or an integer beyond 64 bits.
        return fix_surrogates(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)).encode()


def _decode_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # A stream may split a surrogate pair between two events.
        return json.loads(data)


def _add_payloads(builder: CompletionBuilder, payloads: Iterable[bytes]) -> Delta | None:
    try:
        for payload in payloads:
            builder.add_payload(_decode_json(payload))
        return builder.take_delta()
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        raise ModelCallError("transient", "the response is not a chat completion", billed=True) from None


def _parse_error_response(response: aiohttp.ClientResponse, data: bytes) -> ModelCallError:
    try:
        body = _decode_json(data)
    except (ValueError, RecursionError):
        return parse_error_page(data.decode(errors="replace"), response.status, response.headers)
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list.
        body = body[0]
    error_object = body.get("error", body) if isinstance(body, dict) else body
    return parse_error_object(error_object, response.status, response.headers)


async def _read_chunk(response: aiohttp.ClientResponse) -> bytes:
    chunk = await response.content.readany()
    if response.content.total_bytes > MAX_RESPONSE_BYTES:
        detail = f"the response is over the limit of {MAX_RESPONSE_BYTES // 10**6} MB"
        raise ModelCallError("permanent", detail, billed=True)
    return chunk


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    while chunk := await _read_chunk(response):
        chunks.append(chunk)
    return b"".join(chunks)


async def _drain_response(response: aiohttp.ClientResponse) -> None:
    """Wait briefly for the end of the body, without which the connection cannot be reused."""
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(0.05):
                await response.content.readany()
