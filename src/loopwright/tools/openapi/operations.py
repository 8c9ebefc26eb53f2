"""Lists a description's operations, classifies their side effects, and parses their path templates."""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Operation, normalize_tool_name
from loopwright.settings.base import SideEffect
from loopwright.settings.http import HTTPOperation
from loopwright.tools.openapi.coercion import as_dict, as_list, as_text, logger
from loopwright.tools.openapi.description import Description
from loopwright.tools.openapi.transport import SAFE_METHODS

HTTP_METHODS = SAFE_METHODS | {"POST", "PUT", "PATCH", "DELETE"}

ADMIN_WORDS = {"admin", "admins", "administration", "sudo"}
# Some APIs write with GET. These words are verbs in any position.
WRITE_WORDS = {
    *("delete", "destroy", "remove", "revoke", "uninstall", "purge", "create", "publish", "send", "cancel"),
    *("terminate", "kill", "restart", "reboot", "approve", "enable", "disable", "logout"),
}
# These may be nouns in a path, but not at the start of an operation's id.
WRITE_VERBS = WRITE_WORDS | {"add", "update", "set", "reset", "rename", "move"}
READ_VERBS = {"get", "list", "describe", "search", "lookup"}

_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
_WRITE_SUBSTRING = re.compile("|".join(WRITE_WORDS))
_ADMIN_SUBSTRING = re.compile("|".join(ADMIN_WORDS))  # A prefilter: faster than splitting every path into words.
_AWS_ACTION = re.compile(r"[#?&]Action=(?:Batch)?(\w+)")

# {id}, and the framework syntax that generators leak: {+name}, {key+}, {*rest}, {id?}, {id:[0-9]{3}}, {name=shelves/*},
# Postman's {{id}} and Express's :id.
PLACEHOLDER = re.compile(
    r"\{(\{)?[+*]*+(?P<name>[^{}=:?+*]++)[+*?]?(?:=(?P<resource>[^{}]*+)|:(?:[^{}]|\{[^{}]*+\})*+)?\}(?(1)\})"
    r"|(?<=/):(?P<bare>[A-Za-z_]\w*+)"
)
_QUERY_TEMPLATE = re.compile(r"\{[?&][^{}]*\}")


class Endpoint(NamedTuple):
    operation: Operation
    tool_name: str
    method: str
    path: str
    spec: dict[str, Any]
    """The raw Operation Object."""
    path_item: dict[str, Any]
    servers: Any


def build_document(operations: Mapping[str, HTTPOperation]) -> dict[str, Any]:
    """Return the OpenAPI description of an `http` connection."""
    paths: dict[str, Any] = {}
    for name, operation in operations.items():
        parameters = [
            {"name": key, "in": "path" if key in find_placeholders(operation.path) else "query"} | parameter
            for key, parameter in operation.parameters.items()
        ]
        spec: dict[str, Any] = {"operationId": name, "description": operation.description, "parameters": parameters}
        if operation.body is not None:
            spec["requestBody"] = {"required": True, "content": {operation.content_type: {"schema": operation.body}}}
        path = "/" + operation.path.removeprefix("/")
        while operation.method in paths.setdefault(path, {}):  # As with GraphQL. A fragment is never sent.
            path += "#"
        paths[path][operation.method] = spec
    return {"openapi": "3.2.0", "paths": paths}


def read_endpoints(description: Description, connection: str) -> dict[str, Endpoint]:
    operations = list(_iter_operations(description))
    declared_ids = {as_text(spec.get("operationId")) for _, _, spec, _ in operations}
    ids, tool_names = NameAllocator(), NameAllocator()
    endpoints: dict[str, Endpoint] = {}
    for method, path, spec, path_item in operations:
        name = declared_id = as_text(spec.get("operationId"))
        if not name or name in endpoints:
            generated_id = "_".join([method.lower(), *re.findall(r"[^\W_]+", path)])
            name = ids.allocate(name or generated_id, reserved=declared_ids)
        tool_name = normalize_tool_name(tool_names.allocate(normalize_tool_name(f"{connection}_{name}")))
        tags = tuple(filter(None, map(as_text, as_list(spec.get("tags")))))
        operation = Operation(name, _classify_side_effect(method, path, declared_id), tags, _is_admin(path, name, tags))
        servers = spec.get("servers") or path_item.get("servers")
        endpoints[name] = Endpoint(operation, tool_name, method, path, spec, path_item, servers)
    return endpoints


class NameAllocator:
    """Allocates unique names: `name`, then `name_2`, `name_3` and so on."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def allocate(self, name: str, reserved: Container[str] = ()) -> str:
        unique = name
        while unique in self._counts or unique in reserved:
            self._counts[name] = self._counts.get(name, 1) + 1
            unique = f"{name}_{self._counts[name]}"
        self._counts[unique] = 1
        return unique


def _iter_operations(description: Description) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    paths = description.resolve(description.document.get("paths")) | as_dict(description.document.get("x-ms-paths"))
    for path, node in paths.items():
        item = {} if path.startswith("x-") else _resolve_or_skip(description, node, path)
        methods = [(key.upper(), spec) for key, spec in item.items() if key.upper() in HTTP_METHODS]
        for key, spec in as_dict(item.get("additionalOperations")).items():
            if re.fullmatch(r"[A-Za-z_-]+", key) and key.upper() != "CONNECT":
                methods.append((key.upper(), spec))
        for method, spec in methods:
            if not isinstance(spec, dict):
                continue
            if "$ref" not in spec:
                yield method, path, spec, item
            elif operation := _resolve_or_skip(description, spec, f"{method} {path}"):  # Its id is in the target.
                yield method, path, operation, item


def _resolve_or_skip(description: Description, node: Any, label: str) -> dict[str, Any]:
    try:
        return description.resolve(node)
    except ConfigError as error:
        logger.warning("Skipping %r. %s", label, error)
        return {}


def _classify_side_effect(method: str, path: str, operation_id: str) -> SideEffect:
    """Classify by method. A name can turn a read into a write, but nothing in the description can do the reverse."""
    if method == "DELETE":
        return "destructive"
    return "write" if method not in SAFE_METHODS or _has_write_name(path, operation_id) else "read"


def _is_admin(path: str, operation_id: str, tags: tuple[str, ...]) -> bool:
    if not _ADMIN_SUBSTRING.search(" ".join((path, operation_id, *tags)).lower()):
        return False
    text = " ".join([PLACEHOLDER.sub("/", path), *tags, _get_first_word(operation_id)])
    return not ADMIN_WORDS.isdisjoint(_split_words(text))


def _has_write_name(path: str, operation_id: str) -> bool:
    if action := _AWS_ACTION.search(path):  # AWS accepts GET for every action, and its verbs are arbitrary.
        return _get_first_word(action[1]) not in READ_VERBS
    if (verb := _get_first_word(operation_id)) in WRITE_VERBS:
        return True
    if not _WRITE_SUBSTRING.search(f"{path} {operation_id}".lower()):
        return False
    last_segment = re.sub(r"\.(json|xml|php|aspx?|do)$", "", PLACEHOLDER.sub("", path).rstrip("/").rpartition("/")[2])
    words, id_words = _split_words(last_segment), _split_words(operation_id)
    # /delete-requests, or /restart_count under the id apps_get_restarts
    is_noun = not re.search("[a-z][A-Z]", last_segment) and (
        ("-" in last_segment and last_segment.endswith("s")) or not READ_VERBS.isdisjoint(id_words[:-1])
    )
    verbs = words[-1:] + ([] if is_noun else words[:1])  # /user/delete, /delete_user
    verbs += [] if verb in READ_VERBS else id_words[-1:]  # users_delete
    return not WRITE_WORDS.isdisjoint(verbs)


def _get_first_word(text: str) -> str:
    return word[0].lower() if (word := _WORD.search(text)) else ""


def _split_words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def get_placeholder_name(placeholder: re.Match[str]) -> str:
    return placeholder["name"] or placeholder["bare"]


def strip_unsent_parts(path: str) -> str:
    """Remove a `#fragment` that only disambiguates operations, and a `{?page,size}` that repeats the parameters."""
    return _QUERY_TEMPLATE.sub("", path.partition("#")[0])


@lru_cache(maxsize=1)  # The operations of one path are consecutive.
def find_placeholders(path: str) -> Mapping[str, str | None]:
    """Map each placeholder's name to the resource pattern that it declares, if any."""
    return {get_placeholder_name(match): match["resource"] for match in PLACEHOLDER.finditer(strip_unsent_parts(path))}


def find_other_operation(
    endpoints: Iterable[Endpoint], endpoint: Endpoint, path: str, multi_segment: Collection[str]
) -> str | None:
    """Return the id of an operation that matches `path`, and has more fixed text in its template than `endpoint`."""

    def split_template(template: str) -> tuple[list[str], list[str]]:
        template = strip_unsent_parts(template).partition("?")[0].rstrip("/")
        return PLACEHOLDER.sub("\0", template).split("\0"), list(
            map(get_placeholder_name, PLACEHOLDER.finditer(template))
        )

    own_literals, own_names = split_template(endpoint.path)
    own_length = len("".join(own_literals).replace("/", ""))
    greedy_indexes = {index for index, name in enumerate(own_names) if name in multi_segment}
    for other in endpoints:
        if other.method != endpoint.method:
            continue
        (*literals, suffix), _ = split_template(other.path)
        if len("".join((*literals, suffix)).replace("/", "")) <= own_length or suffix not in path:
            continue
        parts = [
            re.escape(text) + (".+" if index in greedy_indexes else "[^/]+") for index, text in enumerate(literals)
        ]
        if all(text in path for text in literals) and re.fullmatch(
            "".join(parts) + re.escape(suffix), path.rstrip("/")
        ):
            return other.operation.id
    return None
