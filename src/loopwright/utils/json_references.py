"""The `$ref`s within one schema, and the cycles and fan-outs that would crash or stall the validator."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from loopwright.core.tool import Schema

IN_PLACE_APPLICATORS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
# The validator compiles by recursion, and crashes the process on a path through about 1,500 schemas.
MAX_PATH = 1000
# Two references to the next schema, forty times over, are a trillion checks of one value.
MAX_CHECKS = 10_000
MAX_CHAIN = 100

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")


def resolve_pointer(document: Any, pointer: str) -> Any:
    """What a JSON pointer such as `/$defs/Pet` names, or None."""
    for step in unquote(pointer).removeprefix("/").split("/") if pointer else ():
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = document.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(document, dict) else None
    return document


def iter_objects(document: Any) -> Iterator[dict[str, Any]]:
    pending, seen = [document], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list) and id(node) not in seen:  # YAML aliases share objects.
            seen.add(id(node))
            pending += node.values() if isinstance(node, dict) else node
            if isinstance(node, dict):
                yield node


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._targets = {id(target): target for node in iter_objects(root) for target in self._iter_targets(node)}

    def get_max_path_length(self) -> int:
        """No path through references passes more schemas than this, since none enters a target twice."""
        return sum(map(_get_reference_depth, self._targets.values()))

    def can_suppress_branch_errors(self) -> bool:
        """Negation makes each path longer, and hides from `unevaluatedProperties` what a reference has covered."""
        keys = ("unevaluatedProperties", "unevaluatedItems")
        is_short = 0 < 3 * self.get_max_path_length() <= MAX_PATH
        return is_short and not any(key in node for node in iter_objects(self._root) for key in keys)

    def find_unsafe_schemas(self) -> list[Schema]:
        """The schemas that apply themselves, or too many others, to one value. Without them, the rest is harmless."""
        checks: dict[int, int] = {}
        unsafe_schemas = []

        def count_checks(node: Any, chain: tuple[int, ...]) -> int:
            if not isinstance(node, dict):
                return 1
            if id(node) not in checks:
                if id(node) in chain or len(chain) > MAX_CHAIN:
                    return MAX_CHECKS
                parts = [*self._iter_targets(node), *_iter_applied_schemas(node)]
                total = checks[id(node)] = 1 + sum(count_checks(part, (*chain, id(node))) for part in parts)
                if total > MAX_CHECKS:
                    unsafe_schemas.append(node)
                    checks[id(node)] = 1
            return checks[id(node)]

        for target in self._targets.values():
            count_checks(target, ())
        return unsafe_schemas

    def _iter_targets(self, node: Schema) -> Iterator[Schema]:
        for key in _REFERENCE_KEYWORDS:
            if isinstance(reference := node.get(key), str):
                address, _, fragment = reference.partition("#")
                base = self._schemas_by_name.get(address.rpartition("/")[2]) if address else self._root
                is_anchor = fragment[:1] not in ("", "/")
                target = self._schemas_by_name.get(fragment) if is_anchor else resolve_pointer(base, fragment)
                if isinstance(target, dict):
                    yield target

    @cached_property
    def _schemas_by_name(self) -> dict[str, Schema]:
        keys = ("$id", "$anchor", "$dynamicAnchor")
        names = ((node.get(key), node) for node in iter_objects(self._root) for key in keys)
        return {name.rpartition("/")[2].strip("#"): node for name, node in names if isinstance(name, str)}


def suppress_branch_errors(node: Any, in_branch: bool = False) -> Any:
    """The same schema, with each reference inside a choice negated twice.

    The validator explains why every branch of a failed choice failed, all the way down, which took a minute for a
    filter nested eleven deep. Under `not` it explains nothing, and those explanations are never shown anyway.
    """
    if isinstance(node, list):
        return [suppress_branch_errors(item, in_branch) for item in node]
    if not isinstance(node, dict):
        return node
    rewritten = {
        key: value if key in _DATA_KEYWORDS else suppress_branch_errors(value, in_branch or key in ("anyOf", "oneOf"))
        for key, value in node.items()
    }
    if in_branch and isinstance(rewritten.get("$ref"), str) and "not" not in rewritten:
        rewritten["not"] = {"not": {"$ref": rewritten.pop("$ref")}}
    return rewritten


def _iter_applied_schemas(schema: Schema) -> Iterator[Any]:
    for key in filter(schema.__contains__, IN_PLACE_APPLICATORS):
        value = schema[key]
        if key == "dependentSchemas" and isinstance(value, dict):
            value = list(value.values())
        yield from value if isinstance(value, list) else [value]


def _get_reference_depth(schema: Schema) -> int:
    """How many schemas deep the deepest reference in `schema` lies; 0 if it has none."""
    level, depth, deepest = [schema], 0, 0
    while level:
        if any(key in node for node in level for key in _REFERENCE_KEYWORDS):
            deepest = max(depth, 1)
        children: list[Any] = []
        for key, value in (item for node in level for item in node.items()):
            if key in ("properties", "patternProperties", "dependentSchemas") and isinstance(value, dict):
                children += value.values()
            elif key not in ("$defs", "definitions"):
                children += value if isinstance(value, list) else [value]
        level, depth = [node for node in children if isinstance(node, dict)], depth + 1
    return deepest
