"""A three-way merge, which applies a form's edits to a file that changed after the form was opened."""

from collections import Counter
from typing import Any

from loopwright.inspector.editor.catalog import get_tool_source
from loopwright.settings.tools import to_tool_entry
from loopwright.utils.json_values import to_json

_ABSENT: Any = object()


def merge_changes(base: Any, edited: Any, current: Any, key: str = "") -> Any:
    """Apply the changes from `base` to `edited` to `current`. Where both changed one value, `edited` wins."""
    if edited == base:
        return current
    if current == base:
        return edited
    if _ABSENT in (edited, current) and isinstance(base, dict | list):  # The page removes a section that it emptied.
        edited, current = (type(base)() if value is _ABSENT else value for value in (edited, current))
        return merge_changes(base, edited, current, key) or _ABSENT
    if isinstance(edited, list) and isinstance(current, list) and key in ("tools", "rules", "exclude"):
        indexes = [_index_items(items if isinstance(items, list) else [], key) for items in (base, edited, current)]
        base_names, edited_names, current_names = map(dict.fromkeys, indexes)
        return [_merge_item(name, *indexes) for name in merge_changes(base_names, edited_names, current_names)]
    if not (isinstance(edited, dict) and isinstance(current, dict)):
        return edited
    base = base if isinstance(base, dict) else {}
    merged = {
        name: merge_changes(base.get(name, _ABSENT), edited.get(name, _ABSENT), current.get(name, _ABSENT), name)
        for name in current | edited
    }
    return {name: value for name, value in merged.items() if value is not _ABSENT}


def _index_items(items: list[Any], key: str) -> dict[tuple[str, int], Any]:
    """Key each item by its identity and occurrence, since its index may differ between the versions."""
    counts, index = Counter[str](), {}
    for item in items:
        identity = get_tool_source(item) if key == "tools" else to_json(item)
        counts[identity] += 1
        index[identity, counts[identity]] = item
    return index


def _merge_item(name: tuple[str, int], *indexes: dict[tuple[str, int], Any]) -> Any:
    base, edited, current = items = [index.get(name, _ABSENT) for index in indexes]
    if _ABSENT in items:
        return current if edited is _ABSENT else edited
    if base not in (edited, current):  # A tool's short form must not replace a mapping.
        base, edited, current = map(to_tool_entry, items)
    return merge_changes(base, edited, current)
