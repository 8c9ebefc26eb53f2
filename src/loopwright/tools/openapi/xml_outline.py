"""Describes an XML body's schema as an outline of the document, for the model to fill in."""

from typing import Any

from loopwright.tools.openapi.coercion import as_dict, as_list, as_text, is_true, to_text
from loopwright.tools.openapi.description import Description
from loopwright.tools.openapi.pruning import estimate_size, truncate_description
from loopwright.tools.openapi.schemas import SchemaNormalizer, get_types
from loopwright.tools.openapi.signature import collect_properties

MAX_OUTLINE_BYTES = 6000
MAX_ELEMENTS = 300
# The depth of nesting and the length of descriptions. The first pair whose outline fits is used.
_DETAIL_LEVELS = ((8, 100), (8, 0), (5, 0), (3, 0), (2, 0), (1, 0))


def build_xml_outline(description: Description, shapes: SchemaNormalizer, schema: Any) -> str:
    """Return an empty string if `schema` declares no elements, or too many to show."""

    element_count = 0

    def read_xml_object(raw: Any) -> dict[str, Any]:
        node = description.resolve(raw)
        parts = [*map(description.resolve, as_list(node.get("allOf"))), node]
        return {key: value for part in parts for key, value in as_dict(part.get("xml")).items()}

    def get_name(xml: dict[str, Any], default: str) -> str:
        return ":".join(filter(None, (as_text(xml.get("prefix")), as_text(xml.get("name")) or default)))

    def describe_value(raw: Any, is_required: bool) -> str:
        shape = shapes.of(raw)
        value = "|".join(map(to_text, shape.get("enum", ())[:20])) or shape.get("format") or "|".join(get_types(shape))
        text = truncate_description(shapes.get_description(raw), max_chars) if max_chars else ""
        return f"{value or 'any'}{', required' if is_required else ''}{f': {text}' if text else ''}"

    def render_element(name: str, raw: Any, is_required: bool, ancestors: tuple[int, ...]) -> str:
        nonlocal element_count
        element_count += 1
        shape, xml = shapes.of(raw), read_xml_object(raw)
        tag, attributes, content = get_name(xml, name), "", ""
        if namespace := as_text(xml.get("namespace")):
            attributes = f' {":".join(filter(None, ("xmlns", as_text(xml.get("prefix")))))}="{namespace}"'
        is_cut = id(shape) in ancestors or len(ancestors) >= max_depth or element_count > MAX_ELEMENTS
        properties = collect_properties(shapes, shape)
        if is_cut and (properties or "items" in shape):
            return f"<{tag}>...</{tag}>"
        path = (*ancestors, id(shape))
        if "items" in shape:
            is_wrapped = is_true(xml.get("wrapped")) or xml.get("nodeType") == "element" or not ancestors
            content = (
                render_element(tag if is_wrapped else name, shape["items"], is_required, path) + "<!-- repeats -->"
            )
            if not is_wrapped:
                return content
        for key, child in properties.items():
            child_xml, is_child_required = read_xml_object(child), key in shape.get("required", ())
            if is_true(child_xml.get("attribute")) or child_xml.get("nodeType") == "attribute":
                attributes += f' {get_name(child_xml, key)}="{describe_value(child, is_child_required)}"'
            elif child_xml.get("nodeType") in ("text", "cdata"):
                content += describe_value(child, is_child_required)
            else:
                content += render_element(key, child, is_child_required, path)
        return f"<{tag}{attributes}>{content if content or properties else describe_value(raw, is_required)}</{tag}>"

    if shapes.of(schema).keys().isdisjoint(("properties", "items", "anyOf")):
        return ""
    root_name = as_text(schema.get("$ref")).rpartition("/")[2] or "root"
    for max_depth, max_chars in _DETAIL_LEVELS:  # noqa: B007  # The functions above read them.
        element_count = 0
        outline = render_element(root_name, schema, False, ())
        if element_count <= MAX_ELEMENTS and estimate_size(outline) <= MAX_OUTLINE_BYTES:
            return outline
    return ""
