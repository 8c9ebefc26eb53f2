"""Patches new data into a YAML or JSON file's text, and preserves every unaffected YAML line.

A round trip of the whole file would re-indent it, and ruamel.yaml attaches a comment to the value above it, so removing
the last tool would also remove the next section's comment. The text is therefore split into entries by indentation,
and only the innermost entries that differ are round-tripped.
"""

import io
import json
import re
from pathlib import Path
from textwrap import dedent, indent
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import LiteralScalarString

from loopwright.core.errors import ConfigError
from loopwright.utils.documents import parse_document

_BLOCK_KEY = re.compile(r" *[^\s#].*?:( +&\S+)?( +#.*)? *\n")
"""A key whose value starts on a later line."""
_LIST_ITEM = re.compile(r" *-\s")


def patch_document(content: bytes, path: Path, old: dict[str, Any], new: dict[str, Any]) -> bytes:
    encoding = json.detect_encoding(content)
    text = content.decode(encoding)
    line_end = "\r\n" if "\r\n" in text else "\n"
    try:
        if path.suffix.lower() == ".json":
            text = json.dumps(new, indent=2, ensure_ascii=False) + "\n"
        else:
            text = _patch_block(text.replace("\r\n", "\n").removesuffix("\n") + "\n", old, new)
        content = text.replace("\n", line_end).encode(encoding)
        if parse_document(content, path.name, unique_keys=True) == new:
            return content
    except (YAMLError, ConfigError):
        pass
    raise ConfigError(
        f"Nothing was saved: this change would disturb other parts of {path.name}, as happens where settings are "
        "shared through YAML anchors. Make it in the file itself."
    )


def dump_yaml(data: Any) -> str:
    return _round_trip_yaml("", data)


def _patch_block(text: str, old: Any, new: Any) -> str:
    """`text` is a mapping or a list, whose value is `old`."""
    entries, indentation, trailing_comments = _split_entries(text, is_list=isinstance(old, list))
    if len(entries) != len(old) or entries[0][1].lstrip().startswith(("{", "[")):
        return _round_trip_yaml(text, new)
    parts = []
    if isinstance(old, dict):
        for (leading_comments, entry), (key, value) in zip(entries, old.items(), strict=True):
            parts += [leading_comments, _patch_pair(entry, key, value, new[key]) if key in new else ""]
        added: Any = {key: value for key, value in new.items() if key not in old}
    else:
        added = list(new)
        for (leading_comments, entry), value in zip(entries, old, strict=True):
            is_kept = added and _get_identity(added[0]) == _get_identity(value)
            parts += [leading_comments, _patch_item(entry, value, added.pop(0)) if is_kept else ""]
    return "".join([*parts, indent(dump_yaml(added), indentation) if added else "", trailing_comments])


def _patch_pair(text: str, key: str, old: Any, new: Any) -> str:
    if old == new:
        return text
    block_key = _BLOCK_KEY.match(text)
    if block_key and old and new and type(old) is type(new) and isinstance(new, dict | list):
        return block_key[0] + _patch_block(text[block_key.end() :], old, new)
    return _round_trip_yaml(text, {key: new})


def _patch_item(text: str, old: Any, new: Any) -> str:
    if old == new:
        return text
    dash = text.index("-")
    # A plain name that gains settings becomes the mapping's first line.
    if isinstance(old, str):
        kind = next(iter(new))
        text, old = f"{text[:dash]}- {kind}: {text[dash + 1 :].lstrip()}", {kind: old}
    mapping = _patch_block(text.replace("-", " ", 1), old, new)
    return re.sub(rf"(?m)^( {{{dash}}}) (?= +[^\s#])", r"\1-", mapping, count=1)


def _get_identity(tool: Any) -> Any:
    return tool.get("use") or tool.get("python") or tool.get("agent") if isinstance(tool, dict) else tool


def _split_entries(text: str, *, is_list: bool) -> tuple[list[list[str]], str, str]:
    """Return each entry as [its leading comments, its text], their indentation, and the comments after the last one."""
    entries: list[list[str]] = []
    indentation = comments = ""
    for line in re.findall(r".*\n", text):
        content = line.lstrip(" ")
        is_outer = not entries or len(line) - len(content) <= len(indentation)
        if not content.strip() or (is_outer and content.startswith(("#", "---", "...", "%"))):
            comments += line
            continue
        if not entries:
            indentation = line.removesuffix(content)
        if not entries or (is_outer and bool(_LIST_ITEM.match(line)) == is_list and content[0] not in "]}"):
            entries.append([comments, line])
        else:
            entries[-1][1] += comments + line
        comments = ""
    return entries, indentation, comments


def _round_trip_yaml(text: str, new: Any) -> str:
    yaml, output = YAML(), io.StringIO()
    yaml.preserve_quotes = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 116 if re.match(r".*: +>", text) else 4096
    yaml.dump(_merge_tree(yaml.load(dedent(text)), new), output)
    return indent(dedent(output.getvalue()), " " * (len(text) - len(text.lstrip(" "))))


def _merge_tree(tree: Any, new: Any) -> Any:
    """Return `new`, with the style and comments of `tree`."""
    if isinstance(new, str) and "\n" in new.rstrip("\n"):
        return LiteralScalarString(new)
    if isinstance(tree, dict) and isinstance(new, dict):
        for key in tree.keys() - new.keys():
            del tree[key]
        for key, value in new.items():
            if key not in tree or tree[key] != value:
                tree[key] = _merge_tree(tree.get(key), value)
        return tree
    if isinstance(tree, list) and isinstance(new, list):
        for index, item in enumerate(new):  # In place, since the list stores its comments by index.
            while index < len(tree) and _get_identity(tree[index]) != _get_identity(item):
                del tree[index]
            if index == len(tree):
                tree.append(item)
            elif tree[index] != item:
                tree[index] = _merge_tree(tree[index], item)
        while len(tree) > len(new):
            tree.pop()
        return tree
    if isinstance(new, dict):
        return {key: _merge_tree(None, value) for key, value in new.items()}
    return [_merge_tree(None, item) for item in new] if isinstance(new, list) else new
