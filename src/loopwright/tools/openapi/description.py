"""Loads the files of an API description on demand, and resolves the `$ref`s between them."""

import asyncio
import os
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

from loopwright.core.errors import ConfigError, ToolError
from loopwright.settings.openapi import OpenAPISettings
from loopwright.settings.secrets import list_secret_names
from loopwright.tools.openapi.auth import Credentials
from loopwright.tools.openapi.cache import parse_cached
from loopwright.tools.openapi.coercion import as_dict, as_text, logger
from loopwright.tools.openapi.schemas import SCHEMA_MAP_KEYWORDS
from loopwright.tools.openapi.transport import (
    REDIRECT_STATUSES,
    Request,
    Response,
    encode_url,
    is_same_origin,
    is_url,
    send_request,
)
from loopwright.utils.concurrency import run_sync
from loopwright.utils.documents import MB, read_bytes
from loopwright.utils.json_references import iter_objects, resolve_pointer

MAX_DESCRIPTION_BYTES = 50 * MB
FETCH_TIMEOUT_SECONDS = 60
MAX_REF_HOPS = 20  # A longer chain is treated as circular.

_REMOTE_REFS_HINT = "If you trust it, set allow_remote_refs: true on the connection."

_DATA_KEYWORDS = ("const", "default", "enum", "example", "examples")
_MAP_KEYWORDS = (*SCHEMA_MAP_KEYWORDS, "$defs", "definitions", "schemas", "responses")


class Description:
    def __init__(
        self, settings: OpenAPISettings, directory: Path, root: Path, credentials: Credentials, document: Any = None
    ) -> None:
        """Load `settings.openapi`, or use `document`, which cannot refer to other files."""
        self._settings = settings
        self._credentials = credentials
        self._bytes_read = 0
        self._targets: dict[str, Any] = {}
        if document:
            self.name, self.uri, self._base_uri = settings.openapi, "inline:", "inline:"
        elif is_url(settings.openapi):
            self.uri = settings.openapi
            self.name = _strip_credentials(self.uri)
            self._allowed_directories: list[Path] = []
            self._authenticated_prefixes: tuple[str, ...] = (_join_uri(self.uri, "."),)
            response = self._fetch_file(self.uri)
            # A redirect changes the base of references, but not `uri`, which determines where calls are sent.
            data, self._base_uri = response.body, (self.uri, *response.redirects)[-1]
            redirected_prefix = _join_uri(self._base_uri, ".")
            stayed_on_origin = all(is_same_origin(url, self.uri) for url in response.redirects)
            if stayed_on_origin and not self.uri.startswith(redirected_prefix):
                # Never a parent path, which would cover more of the API.
                self._authenticated_prefixes += (redirected_prefix,)
        else:
            self.name = os.path.normpath(directory / os.path.expanduser(settings.openapi))  # noqa: PTH111  # Never raises.
            data = read_bytes(self.name, max_bytes=MAX_DESCRIPTION_BYTES, file_kind="API description")
            path = Path(self.name).resolve()
            self.uri = self._base_uri = path.as_uri()
            self._authenticated_prefixes = ()
            self._allowed_directories = [root.resolve(), path.parent]
        self.document = as_dict(document or self._parse_file(data, self.name))
        self._files: dict[str, Any] = {"": self.document, self.uri: self.document, self._base_uri: self.document}
        self.is_swagger = "openapi" not in self.document
        if "postman" in as_text(as_dict(self.document.get("info")).get("schema")):
            raise ConfigError(f"{self.name}: this is a Postman collection. Convert it to OpenAPI, and use that file.")
        if not as_text(self.document.get("openapi", self.document.get("swagger"))).lstrip("v").startswith(("2", "3")):
            raise ConfigError(
                f'{self.name}: not an OpenAPI description. It needs "openapi: 3.x" or "swagger: 2.0" at the top level.'
            )

    def resolve(self, value: Any) -> dict[str, Any]:
        """Return `value` with its `$ref` replaced by the target. Sibling keys override the target's."""
        node = as_dict(value)
        for _ in range(MAX_REF_HOPS):
            if not isinstance(ref := node.get("$ref"), str):
                break
            siblings = {key: item for key, item in node.items() if key != "$ref"} if len(node) > 1 else None
            node = as_dict(self.target(ref)) | siblings if siblings else as_dict(self.target(ref))
        return node

    def target(self, ref: str) -> Any:
        """Return the target of `ref`. A broken reference logs a warning and returns None."""
        if ref not in self._targets:
            self._targets[ref] = self._resolve_ref(ref)
            if self._targets[ref] is None:
                logger.warning("%s: $ref %r points at nothing. A schema there is read as any value.", self.name, ref)
        return self._targets[ref]

    def _resolve_ref(self, ref: str) -> Any:
        location, _, fragment = ref.partition("#")
        uri = location and _join_uri(self._base_uri, location)
        if uri not in self._files:
            try:
                may_be_id = location.startswith(("http:", "https:", "urn:", "/"))
                embedded = self._schemas_by_name.get(location) if may_be_id else None
                self._files[uri] = self._load_file(uri) if embedded is None else embedded
            except ConfigError as error:  # Cached, or each operation that uses the file would fetch it again.
                self._files[uri] = error
        if isinstance(document := self._files[uri], ConfigError):
            raise ConfigError(str(document))
        node = resolve_pointer(document, fragment)
        if node is None and document is self.document:
            return self._schemas_by_name.get(unquote(fragment).rpartition("/")[2])
        return node

    @cached_property
    def _schemas_by_name(self) -> dict[str, Any]:
        """Schemas by `$id`, `$anchor` or name, or None if ambiguous. The fallback for pointers in pasted schemas."""
        schemas: dict[str, Any] = {}
        for node in iter_objects(self.document):
            named = [(node[key], node) for key in ("$id", "$anchor") if isinstance(node.get(key), str)]
            for key in ("$defs", "definitions", "schemas"):
                named += as_dict(node.get(key)).items()
            for name, schema in named:
                schemas[name] = schema if schemas.get(name, schema) == schema else None
        return schemas

    def _load_file(self, uri: str) -> Any:
        if is_url(uri):
            name = _strip_credentials(uri)
            allowed_origins = () if self._settings.allow_remote_refs else (self.uri, self._base_uri)
            if allowed_origins and not any(is_same_origin(uri, origin) for origin in allowed_origins):
                raise ConfigError(f"{self.name}: a $ref points to {name}, on another host. {_REMOTE_REFS_HINT}")
            response = self._fetch_file(uri, allowed_origins)
            data, uri = response.body, (uri, *response.redirects)[-1]
        elif uri.startswith("file:") and (path := self._resolve_local_path(uri)):
            name = str(path)
            data = read_bytes(path, max_bytes=MAX_DESCRIPTION_BYTES, file_kind="API description")
        else:
            return None
        document = self._parse_file(data, name)
        _rebase_refs(document, uri, self.document)
        self._files.setdefault(uri, document)  # Its own references now use the final URL.
        return document

    def _resolve_local_path(self, uri: str) -> Path | None:
        path = Path(os.path.realpath(url2pathname(urlsplit(uri).path).replace("\0", "")))
        is_inside = any(path.is_relative_to(directory) for directory in self._allowed_directories)
        if not (is_inside or self._settings.allow_outside_refs):
            raise ConfigError(
                f"{self.name}: a $ref points to {path}, outside the project and the description's directory. "
                "Move the file, or set allow_outside_refs: true on the connection."
            )
        return path if os.path.isfile(path) else None  # noqa: PTH113  # Path.is_file raises on an over-long name.

    def _parse_file(self, data: bytes, name: str) -> Any:
        self._bytes_read += len(data)
        if self._bytes_read > MAX_DESCRIPTION_BYTES:
            raise ConfigError(f"{self.name}: the API description's files are larger than the limit of 50 MB.")
        if _is_html(data):
            raise ConfigError(f"{name}: this is a web page. Use the JSON or YAML description that it displays.")
        return parse_cached(data, name)

    def _fetch_file(self, url: str, origins: tuple[str, ...] = ()) -> Response:
        # A private API also protects its description. Only URLs under the configured one get the credential.
        base_url = self._settings.base_url
        uses_auth = (
            base_url is not None and is_same_origin(url, base_url) and url.startswith(self._authenticated_prefixes)
        )
        send = self._credentials.send_request if uses_auth else send_request

        async def request_file() -> Response:
            request = Request("GET", encode_url(url), secrets=self._credentials.secrets, allowed_origins=origins)
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                return await send(request, MAX_DESCRIPTION_BYTES)

        problem = f"{_strip_credentials(url)}: cannot fetch the API description"
        try:
            response = run_sync(request_file())
        except (ToolError, TimeoutError) as error:
            raise ConfigError(f"{problem}. {str(error) or f'Timed out after {FETCH_TIMEOUT_SECONDS} s.'}") from None
        auth_hint = " Download it first, or give the connection `auth` and a base_url on the same host."
        secrets_hint = " No run's secrets exist when the agent loads: set `discovery_secrets`, or download it first."
        if response.status in REDIRECT_STATUSES and response.headers.get("Location"):
            raise ConfigError(f"{problem}: it redirects to another host. {_REMOTE_REFS_HINT}")
        if response.status != 200:
            hint = auth_hint if not uses_auth else secrets_hint if list_secret_names(self._settings) else ""
            hint = hint if response.status in (401, 403) else ""
            raise ConfigError(f"{problem}: HTTP {response.status}.{hint}")
        if response.redirects and _is_html(response.body):
            hint = " Check the credential." if uses_auth else auth_hint
            raise ConfigError(f"{problem}: it redirects to a web page, perhaps to log in.{hint}")
        return response


def _is_html(data: bytes) -> bool:
    return data[:200].lstrip().lower().startswith((b"<!doctype html", b"<html"))


def _strip_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _rebase_refs(document: Any, uri: str, root_document: dict[str, Any]) -> None:
    """Make the references in a secondary file absolute, so that they resolve without knowing their file."""

    def make_absolute(ref: str) -> str:
        # A file that was split from the root document often still points into it.
        is_missing = ref.startswith("#/") and resolve_pointer(document, ref[1:]) is None
        return ref if is_missing and resolve_pointer(root_document, ref[1:]) is not None else _join_uri(uri, ref)

    pending, seen = [(document, False)], set()
    while pending:
        node, keys_are_names = pending.pop()
        if not isinstance(node, dict | list) or id(node) in seen:  # YAML aliases share objects.
            continue
        seen.add(id(node))
        if isinstance(node, list):
            pending += ((item, False) for item in node)
            continue
        if isinstance(node.get("$ref"), str):
            node["$ref"] = make_absolute(node["$ref"])
        mapping = as_dict(as_dict(node.get("discriminator")).get("mapping"))
        mapping |= {name: make_absolute(ref) for name, ref in mapping.items() if "#" in as_text(ref)}
        # Skip literal data. In a map of names, which a file may have under any key, `default` is not a keyword.
        is_named_map = all(isinstance(item, dict) and key not in ("schema", "properties") for key, item in node.items())
        for key, value in node.items():
            if keys_are_names or is_named_map or key not in _DATA_KEYWORDS:
                pending.append((value, not keys_are_names and key in _MAP_KEYWORDS))


def _join_uri(base: str, ref: str) -> str:
    """Resolve `ref` against `base`. A malformed one, or a local file from a URL, gets the scheme `broken:`."""
    try:
        uri = urljoin(base, ref.replace("\\", "/"))
    except ValueError:
        return "broken:"
    return f"broken:{ref}" if base[:4].lower() == "http" and not is_url(uri) else uri
