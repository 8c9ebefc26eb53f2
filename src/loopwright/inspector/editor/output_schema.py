"""The field builder for `output_schema`. It edits the JSON Schema in place, so keywords that it lacks are kept."""

from typing import Any

from loopwright.inspector.editor.fields import Field, Submission, set_value
from loopwright.utils.json_values import to_text

MAX_DEPTH = 3
_TYPES = ("string", "number", "integer", "boolean", "object")


class _SchemaField(Field):
    def can_edit(self, value: Any) -> bool:
        return value is None or (isinstance(value, dict) and value.get("type", "object") == "object")

    def get_value(self, parent: Any) -> Any:
        return _move_required_to_properties(super().get_value(parent))

    def apply_edits(self, value: Any, submission: Submission, name: str) -> Any:
        shown = _move_required_to_properties(value)
        edited = super().apply_edits(shown, submission, name)
        if edited is shown:
            return value
        return _build_json_schema({"type": "object"} | edited) if edited and "properties" in edited else None


def _move_required_to_properties(schema: Any) -> Any:
    """JSON Schema lists the required names in the parent, while the form has a checkbox for each property."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = _move_required_to_properties(schema["items"])
    if isinstance(properties := schema.get("properties"), dict):
        required = schema.pop("required", None) or ()
        schema["properties"] = {
            name: _move_required_to_properties(child) | {"is_required": name in required}
            for name, child in properties.items()
            for child in [child if isinstance(child, dict) else {} if child else {"not": {}}]
        }
    return schema


def _build_json_schema(edited: dict[str, Any]) -> dict[str, Any]:
    schema = {keyword: value for keyword, value in edited.items() if keyword != "is_required"}
    # The inputs that the chosen type hides are submitted too.
    if (json_type := schema.get("type")) in (*_TYPES, "array"):
        for keyword, types in ("properties", ["object"]), ("items", ["array"]), ("enum", _TYPES[:3]):
            if json_type not in types:
                schema.pop(keyword, None)
    if json_type == "string" and "enum" in schema:
        schema["enum"] = list(map(to_text, schema["enum"]))
    if isinstance(schema.get("items"), dict):
        schema["items"] = _build_json_schema(schema["items"])
    if isinstance(properties := schema.get("properties"), dict):
        children = {name: child or {} for name, child in properties.items()}
        schema["properties"] = {name: _build_json_schema(child) for name, child in children.items()}
        set_value(
            schema, "required", [name for name, child in children.items() if child.get("is_required", True)] or None
        )
    return schema


def _build_type_fields(depth: int, *, allows_array: bool) -> tuple[Field, ...]:
    fields = [
        Field("type", "Type", "choice", choices=(*_TYPES, "array") if allows_array else _TYPES),
        Field("enum", "Allowed values", "lines", children=(Field("", "Allowed values", "value"),)),
    ]
    if allows_array:
        fields.append(Field("items", "Each item", "group", children=_build_type_fields(depth, allows_array=False)))
    return (*fields, _build_properties_field(depth + 1)) if depth < MAX_DEPTH else tuple(fields)


def _build_properties_field(depth: int) -> Field:
    json_type, *details = _build_type_fields(depth, allows_array=True)
    common = Field("is_required", "Required", "boolean", default=True), Field("description", "Meaning")
    return Field(
        "properties", "Fields", "map", children=(Field("", "", "group", children=(json_type, *common, *details)),)
    )


OUTPUT_SCHEMA_FIELD = _SchemaField(
    "output_schema",
    "Output schema",
    "group",
    help="With fields, the answer is an object that has them. With none, it is text.",
    children=(_build_properties_field(1),),
)
