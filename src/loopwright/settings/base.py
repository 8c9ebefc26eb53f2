"""What every section of a settings file has in common."""

from collections.abc import Iterator, KeysView, ValuesView
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from loopwright.core.errors import suggest_name

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_COLLECTION_TYPES = (list, tuple, set, frozenset, range, ValuesView, Iterator)
OneOrMany = BeforeValidator(lambda value: list(value) if isinstance(value, _COLLECTION_TYPES) else [value])
SideEffect = Annotated[Literal["read", "write", "destructive"], AnyCase]


def create_key_error(key: str, message: str) -> PydanticCustomError:
    """A validation error that the loader reports on the line of `key`."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


def _is_number(annotation: Any) -> bool:
    """Pydantic would take true for 1."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return any(map(_is_number, get_args(annotation)))
    return annotation is int or annotation is float


def _suggest_key(key: str, fields: KeysView[str]) -> str:
    if "approv" in key.lower() and fields & {"policy", "require_usage"}:  # The nearest name would force the call.
        return " Approval is asked for by a rule: policy: {rules: [{tool: NAME, action: require_approval}]}."
    return suggest_name(key, fields) or f" The keys are: {', '.join(fields)}."


class Section(BaseModel):
    """Keys may be snake_case or camelCase, and unknown ones are errors. A field's docstring is its reference entry."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields, normalized = cls.model_fields, dict[str, Any]()
        for key, value in data.items():
            name = key if key in fields else next((name for name in fields if to_camel(name) == key), None)
            if name is None:
                raise create_key_error(key, f'unknown key "{key}".{_suggest_key(str(key), fields.keys())}')
            if name in normalized:
                raise create_key_error(key, f'"{name}" is given twice, in two spellings. Keep one.')
            annotation = fields[name].annotation
            if isinstance(value, bool) and _is_number(annotation):
                raise create_key_error(key, f"{name} should be a number, not {str(value).lower()}.")
            # A key left blank means the default, unless null has a meaning of its own.
            if value is not None or annotation is Any or NoneType in get_args(annotation):
                normalized[name] = value
        return normalized
