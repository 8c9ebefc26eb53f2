"""Values as bytes: compressed JSON for records, and LangGraph's MessagePack for checkpoints. Nothing is pickled."""

import copy
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2, JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel

from loopwright.core.errors import StorageError
from loopwright.utils.json_values import ExactFloat, map_json

_MIN_COMPRESSED_BYTES = 400
_encode_json = json.JSONEncoder(separators=(",", ":"), default=str).encode

_ESCAPE = "\0loopwright:"
_NEEDS_ESCAPE = re.compile(f"{_ESCAPE}|[\ud800-\udfff]")

_STOCK_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)
_PASSTHROUGH = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_MESSAGE_TYPES: dict[tuple[str, str, frozenset[str]], type[BaseModel]] = {
    (cls.__module__, cls.__name__, frozenset(cls.model_fields)): cls for cls in (AIMessage, HumanMessage, ToolMessage)
}


def pack_value(value: object) -> bytes:
    """Encode a JSON value for a binary column. A text column would reject NUL characters and lone surrogates."""
    return pack_json_text(_encode_json(value))


def pack_json_text(text: str) -> bytes:
    data = text.encode()
    return zlib.compress(data, 1) if len(data) > _MIN_COMPRESSED_BYTES else data


def unpack_value(data: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(data) if data[:1] == b"x" else data)  # zlib's header; JSON never starts so.
    except (ValueError, zlib.error) as error:
        raise StorageError(f"A stored record is damaged: {error}") from None


@dataclass(slots=True)
class Boxed:
    """A scalar that is serialized as `value`, but that a saver does not recognize as a scalar."""

    value: object


class CheckpointSerializer(JsonPlusSerializer):
    """LangGraph's serializer, made lossless for any JSON input.

    The stock one raises on an integer beyond 64 bits and silently replaces a lone surrogate. This one stores those as
    escape strings, so a stock saver can still read the checkpoint. It constructs only LangGraph's safe types.
    """

    def __init__(self, ext_hook: Callable[[int, bytes], Any] | None = None) -> None:
        super().__init__(allowed_msgpack_modules=None, __unpack_ext_hook__=ext_hook)

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        value = obj.value if isinstance(obj, Boxed) else obj
        if isinstance(value, dict | list) and (data := _pack_plain_state(value)):
            return "msgpack", data
        try:
            return super().dumps_typed(map_state(value, _escape_scalar))
        except (TypeError, RecursionError) as error:
            raise StorageError(f"The run's state cannot be stored: {error}") from None

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        try:
            value = super().loads_typed(data)
            return map_state(value, decode_escape) if _ESCAPE.encode() in data[1] else value
        except (ValueError, TypeError, NotImplementedError) as error:
            raise StorageError(f"A stored checkpoint is damaged: {error}") from None


def restore_message(code: int, data: bytes) -> Any:
    """An `ext_hook` that skips revalidating a message whose class still has the same fields. Validation is slow."""
    if code == EXT_PYDANTIC_V2:
        module, name, values, _ = ormsgpack.unpackb(data, ext_hook=restore_message, option=ormsgpack.OPT_NON_STR_KEYS)
        if cls := _MESSAGE_TYPES.get((module, name, frozenset(values))):
            message = cls.__new__(cls)
            state = {"__dict__": values, "__pydantic_fields_set__": set(values)}
            message.__setstate__(state | {"__pydantic_extra__": {}, "__pydantic_private__": None})
            return message
    return _STOCK_SERIALIZER.loads_typed(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))


def map_state(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` with `transform` applied to every scalar and dict key, inside objects too."""
    return map_json(value, partial(_map_object, transform=transform), keys=True)


def _map_object(value: Any, transform: Callable[[Any], Any]) -> Any:
    if (attributes := _get_attributes(value)) is None:
        return transform(value)
    clone = copy.copy(value)
    for name, item in attributes.items():
        object.__setattr__(clone, name, map_state(item, transform))  # The class may be frozen.
    return clone


def _get_attributes(value: Any) -> dict[str, Any] | None:
    """Return the data attributes of a message, an interrupt or a similar object, and None for anything else."""
    if isinstance(value, BaseModel):
        return vars(value)
    if isinstance(value, Send):
        return {"arg": value.arg}
    return {field.name: getattr(value, field.name) for field in fields(value)} if is_dataclass(value) else None


def _pack_plain_state(value: object) -> bytes | None:
    """Return the stock encoding of JSON data and messages, or None if `value` holds anything else or needs escaping.

    Each write stores the whole conversation, and the stock serializer's `model_dump` is most of that cost.
    """
    try:
        data = ormsgpack.packb(value, default=_pack_message, option=_PASSTHROUGH)
    except TypeError:
        return None
    return None if _ESCAPE.encode() in data else data


def _pack_message(value: object) -> ormsgpack.Ext:
    if not isinstance(value, BaseMessage) or value.model_extra:
        raise TypeError
    fields = (type(value).__module__, type(value).__name__, vars(value), "model_validate_json")
    return ormsgpack.Ext(EXT_PYDANTIC_V2, ormsgpack.packb(fields, option=_PASSTHROUGH))


def _escape_scalar(value: object) -> object:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return f"{_ESCAPE}integer:{value:x}"
    if isinstance(value, ExactFloat):
        return f"{_ESCAPE}number:{value}"
    if isinstance(value, str) and _NEEDS_ESCAPE.search(value):
        return f"{_ESCAPE}text:{value.encode(errors='surrogatepass').hex()}"
    return value


def decode_escape(value: object, prefix: str = _ESCAPE) -> object:
    """Return the number or text that `value` encodes if it starts with `prefix`, and otherwise `value`."""
    if not (isinstance(value, str) and value.startswith(prefix)):
        return value
    kind, _, digits = value.removeprefix(prefix).partition(":")
    if kind == "number":
        return ExactFloat(digits)
    return int(digits, 16) if kind == "integer" else bytes.fromhex(digits).decode(errors="surrogatepass")
