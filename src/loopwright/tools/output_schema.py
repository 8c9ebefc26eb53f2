"""`output_schema`, and the `final_output` tool through which the model returns a matching value."""

import os
import re
import typing
from typing import Any, NewType, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import TypeAliasType

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import Schema, ToolSpec
from loopwright.settings.loading import MAX_AGENT_FILE_BYTES, Source
from loopwright.tools.pydantic_types import adapt_annotation, convert_value, describe_validation_error
from loopwright.utils.documents import read_document
from loopwright.utils.importing import import_object
from loopwright.utils.json_schema import (
    COMBINATIONS,
    compile_schema,
    describe_violations,
    get_types,
    normalize_arguments,
)
from loopwright.utils.json_values import from_json, to_json

FINAL_OUTPUT = "final_output"
ACCEPTED = "Accepted."
"""The tool result of an accepted `final_output` call."""

_STRUCTURAL_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "$ref", *COMBINATIONS}
_TYPE_CLASSES = (type, NewType, TypeAliasType, getattr(typing, "TypeAliasType", type))  # The last is new in 3.12.
_ROOT_KEYWORDS = ("$defs", "definitions", "$schema", "$id")


class OutputSchema:
    def __init__(self, definition: Any, source: Source) -> None:
        if isinstance(definition, str) and ":" in definition:
            definition = import_object(definition, source.root)
        elif isinstance(definition, str | os.PathLike):
            definition = read_document(
                source.directory / definition, max_bytes=MAX_AGENT_FILE_BYTES, file_kind="output schema"
            )
        self._adapter: TypeAdapter[Any] | None = None
        if isinstance(definition, _TYPE_CLASSES) or get_origin(definition):
            self._adapter, self.schema = _load_type(definition)
        else:
            self.schema = _normalize_schema(definition)
        self._validator = compile_schema(self.schema, "output_schema")

        # A tool's arguments are an object, so any other kind of output is wrapped in one.
        self._is_wrapped = "properties" not in self.schema and get_types(self.schema, self.schema) != {"object"}
        parameters = _wrap_in_object(self.schema) if self._is_wrapped else {"type": "object"} | self.schema
        description = "Give your final answer and finish. Call it on its own, once you have all that you need."
        self.spec = ToolSpec(FINAL_OUTPUT, description, parameters)

    def from_arguments(self, arguments: dict[str, Any]) -> Any:
        if self._is_wrapped and "output" not in arguments:
            raise ToolError('Give it as the argument "output".')
        arguments = normalize_arguments(arguments, self.spec.parameters)
        return arguments.get("output") if self._is_wrapped else arguments

    def describe_violations(self, output: Any) -> str | None:
        if violations := describe_violations(self._validator, output):
            return violations
        try:
            self.build_instance(output)
        except ValidationError as error:  # The class's own validators, which no schema shows.
            return describe_validation_error(error, "output")
        except Exception as error:
            return f"checking it raised {type(error).__name__}"
        return None

    def build_instance(self, output: Any) -> Any:
        return convert_value(self._adapter, output) if self._adapter else output


def _load_type(annotation: Any) -> tuple[TypeAdapter[Any], Schema]:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(adapt_annotation(annotation))
        is_model = get_origin(annotation) is None and hasattr(annotation, "model_json_schema")
        return adapter, annotation.model_json_schema() if is_model else adapter.json_schema()
    except (PydanticUserError, NameError) as error:
        name = annotation.__name__ if isinstance(annotation, type) else annotation
        raise ConfigError(f"output_schema: a model cannot write a {name}. {str(error).splitlines()[0]}") from None


def _normalize_schema(definition: Any) -> Schema:
    # An example of the output, such as {risk: string}, is a valid schema that lets anything through.
    if not isinstance(definition, dict) or (definition and _STRUCTURAL_KEYWORDS.isdisjoint(definition)):
        raise ConfigError(
            "output_schema must be a type, such as a pydantic class, or a JSON Schema, such as "
            "{type: object, properties: {risk: {type: string}}}."
        )
    schema: Schema = from_json(to_json(definition))
    return schema


def _wrap_in_object(schema: Schema) -> Schema:
    # A reference to the schema itself, or to a part of it, must follow it to its new location.
    schema = from_json(
        re.sub(r'"\$ref":"#(?!/\$defs/|/definitions/)(?=[/"])', r"\g<0>/properties/output", to_json(schema))
    )
    root_keywords = {keyword: schema[keyword] for keyword in _ROOT_KEYWORDS if keyword in schema}
    inner = {keyword: value for keyword, value in schema.items() if keyword not in root_keywords}
    return {"type": "object", "properties": {"output": inner}, "required": ["output"], **root_keywords}
