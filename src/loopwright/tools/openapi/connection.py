"""Exposes an HTTP API's operations as tools, and resolves the server that each one is sent to."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from loopwright.core.errors import ConfigError, ToolError, suggest_name
from loopwright.core.tool import Operation, Schema, Tool, ToolContext
from loopwright.settings.http import HTTPOperation
from loopwright.settings.openapi import OpenAPISettings
from loopwright.settings.secrets import list_secret_names, render_discovery_secrets
from loopwright.settings.tools import ToolSettings
from loopwright.tools.lock import LOCK_FORMAT, VersionedTool
from loopwright.tools.openapi.auth import Credentials, UserCredentials
from loopwright.tools.openapi.coercion import as_dict, as_list, as_text, dump_json
from loopwright.tools.openapi.description import Description
from loopwright.tools.openapi.operations import (
    Endpoint,
    build_document,
    find_other_operation,
    find_placeholders,
    read_endpoints,
)
from loopwright.tools.openapi.parameters import Field, ParameterReader, build_accept_header
from loopwright.tools.openapi.pruning import SchemaPruner, estimate_size, truncate_description
from loopwright.tools.openapi.request import build_path, build_request
from loopwright.tools.openapi.responses import build_observation
from loopwright.tools.openapi.schemas import SchemaNormalizer
from loopwright.tools.openapi.signature import WHOLE_BODY, Signature
from loopwright.tools.openapi.transport import Request, is_url
from loopwright.tools.openapi.validation import build_validation_schema
from loopwright.tools.openapi.xml_outline import build_xml_outline
from loopwright.utils.secrets import SecretRedactor

# 16 KB, less an allowance for the tool's name and the provider's envelope.
MAX_TOOL_BYTES = 15_500
MAX_DESCRIPTION_CHARS = 1000

_SERVER_VARIABLE = re.compile(r"\{([^{}]+)\}")


class OpenAPIConnection:
    """A `ToolSource` that lists operations when it is created, and builds each tool on demand."""

    def __init__(
        self,
        name: str,
        settings: OpenAPISettings,
        *,
        directory: Path,
        root: Path,
        secrets: SecretRedactor,
        operations: Mapping[str, HTTPOperation] | None = None,
    ) -> None:
        """The `operations` of an `http` connection take the place of the description that `settings` names."""
        if (url := settings.base_url) is not None and (not is_url(url) or "{" in url or "#" in url):
            raise ConfigError(f'connection "{name}": base_url must be an absolute URL, like https://example.com/v1.')
        if url and "@" in urlsplit(url).netloc:
            hint = "Use auth: {type: basic, username, password}."
            raise ConfigError(f'connection "{name}": base_url contains a username. {hint}')
        self._name = name
        self._credentials = Credentials(name, render_discovery_secrets(settings), secrets)
        document = operations and build_document(operations)
        self._description = description = Description(settings, directory, root, self._credentials, document)
        components = description.resolve(description.document.get("components"))
        schemes = components.get("securitySchemes") or description.document.get("securityDefinitions")
        schemes = list(map(description.resolve, description.resolve(schemes).values()))
        self._credentials.apply_security_schemes(schemes)
        self._user_credentials = None
        if list_secret_names(settings):
            self._user_credentials = UserCredentials(name, settings, schemes, secrets)
            self._credentials = self._user_credentials.create_placeholder()
        self._endpoints = read_endpoints(description, name)
        self._servers = _ServerResolver(description, list(self._endpoints.values()), settings)
        self._shapes = SchemaNormalizer(description)
        self._parameter_reader = ParameterReader(description)
        self._schema_lock = threading.Lock()
        self._pruners = {1: SchemaPruner(self._shapes), 2: SchemaPruner(self._shapes, shows_discriminators=True)}
        self._multi_segment: defaultdict[str, set[str]] = defaultdict(set)
        self._side_effects: dict[str, str] = {}
        self.lock_format = LOCK_FORMAT
        """The format of the agent's lock. Tools are built from only those parts of the description that it pins."""
        self.base_url: str | None = self._servers.base_url
        self.dropped_path = self._servers.get_dropped_path()
        self.operations: Sequence[Operation] = [endpoint.operation for endpoint in self._endpoints.values()]

    def require_base_url(self) -> None:
        if self.base_url is None:
            raise ConfigError(self._servers.format_missing_url_error(self._name))

    def apply_tool_settings(self, operation_ids: Collection[str], settings: ToolSettings) -> None:
        """Record the settings that change how these operations are sent, or how their responses are read."""
        known_names: set[str] = set()
        for operation_id in operation_ids:
            if settings.side_effect:
                self._side_effects[operation_id] = settings.side_effect
            if settings.multi_segment:
                names = find_placeholders(self._endpoints[operation_id].path).keys()
                self._multi_segment[operation_id].update(names & settings.multi_segment)
                known_names.update(names)
        for name in sorted(set(settings.multi_segment) - known_names):
            hint = suggest_name(name, known_names) or f" The path has: {', '.join(sorted(known_names)) or 'none'}."
            raise ConfigError(f'multi_segment names "{name}", which is not a path parameter.{hint}')

    def get_tool(self, operation_id: str, lock_format: int | None = None) -> Tool:
        lock_format = lock_format or self.lock_format
        endpoint = self._endpoints[operation_id]
        path, parameters, body = self._parameter_reader.read_inputs(endpoint)
        signature = Signature(self._shapes, parameters, body, self._credentials.is_host_parameter, lock_format)
        summary = self._build_tool_description(endpoint)
        multi_segment = tuple(field.name for field in parameters if lock_format > 1 and self._is_multi_segment(field))

        def build_full_parameters() -> Schema:
            with self._schema_lock:  # Runs on several threads share the schema caches.
                return build_validation_schema(self._shapes, signature.build_validation_schema())

        prepare_request = partial(self._prepare_request, endpoint._replace(path=path), signature, multi_segment)
        return VersionedTool(
            name=endpoint.tool_name,
            description=summary,
            parameters=self._build_model_schema(signature, MAX_TOOL_BYTES - estimate_size(summary), lock_format),
            call=partial(self._call_operation, endpoint.operation, signature, prepare_request),
            prepare_request=prepare_request,
            side_effect=endpoint.operation.side_effect,
            full_parameters=build_full_parameters,
            operation=f"{self._name}.{operation_id}",
            route=partial(self._servers.get_route, endpoint),
            lock_format=lock_format,
            build_for_format=partial(self.get_tool, operation_id),
            multi_segment=multi_segment,
        )

    def _is_multi_segment(self, field: Field) -> bool:
        if field.location != "path" or field.resource_pattern:
            return False
        return field.multi_segment or self._shapes.of(field.schema).get("format") == "path"

    def _build_model_schema(self, signature: Signature, max_bytes: int, lock_format: int) -> Schema:
        body, outline = signature.body, ""
        if lock_format > 1 and body and body.kind == "raw" and "xml" in body.media_type:
            outline = build_xml_outline(self._description, self._shapes, body.schema)
            max_bytes -= estimate_size(outline) + 20
        root, descriptions = signature.build_model_schema(), signature.get_descriptions()
        schema = self._pruners[lock_format].prune_schema(root, descriptions, max_bytes)
        for name, argument in schema["properties"].items() if outline else ():
            if signature.fields[name].location == WHOLE_BODY:  # After pruning, which would strip tags and truncate.
                text = f"{argument.get('description', '')} Its structure: {outline}".strip()
                schema["properties"][name] = argument | {"description": text}
        return schema

    async def _call_operation(
        self,
        operation: Operation,
        signature: Signature,
        prepare_request: Callable[[dict[str, Any], ToolContext], tuple[Request, Credentials]],
        arguments: dict[str, Any],
        context: ToolContext,
    ) -> Any:
        request, credentials = prepare_request(arguments, context)
        is_read = self._side_effects.get(operation.id, operation.side_effect) == "read"
        response = await credentials.send_request(request)
        return build_observation(response, signature.apply_defaults(arguments), credentials.secrets, is_read=is_read)

    def _prepare_request(
        self,
        endpoint: Endpoint,
        signature: Signature,
        declared_multi_segment: tuple[str, ...],
        arguments: dict[str, Any],
        context: ToolContext,
    ) -> tuple[Request, Credentials]:
        server_url, operation = self._servers.get_url(endpoint), endpoint.operation
        if server_url is None:
            raise ToolError(self._servers.format_missing_url_error(self._name))
        multi_segment = {*declared_multi_segment, *self._multi_segment.get(operation.id, ())}
        arguments, reserved = signature.apply_defaults(arguments), self._credentials.reserved_names
        try:
            target = build_path(endpoint.path, signature, arguments, multi_segment)
            request = build_request(server_url, endpoint.method, target, signature, arguments, reserved)
        except (ValueError, TypeError) as error:
            raise ToolError(f"These arguments cannot be sent: {error}") from None
        path = target.partition("?")[0]
        # Otherwise an argument could reach an operation that the agent was not given.
        has_more_segments = multi_segment and path.count("/") > endpoint.path.partition("?")[0].count("/")
        if has_more_segments and (
            other := find_other_operation(self._endpoints.values(), endpoint, path, multi_segment)
        ):
            raise ToolError(f'Not sent: with these arguments, the path is that of another operation, "{other}".')
        request.headers["Accept"] = signature.accept_header or build_accept_header(self._description, endpoint)
        if context.idempotency_key:
            if operation.side_effect != "read":
                request.headers["Idempotency-Key"] = context.idempotency_key
            request.headers |= signature.build_idempotency_headers(context.idempotency_key)
        credentials = self._user_credentials.get_credentials(context) if self._user_credentials else self._credentials
        return request, credentials

    def _build_tool_description(self, endpoint: Endpoint) -> str:
        spec = endpoint.spec if endpoint.spec.keys() & {"summary", "description"} else endpoint.path_item
        summary, details = as_text(spec.get("summary")), as_text(spec.get("description"))
        if not details.startswith(summary.rstrip(".")):
            details = f"{summary.rstrip('.')}. {details}" if details else summary
        text = details or f"{endpoint.method} {endpoint.path}"
        prefix = "Deprecated. " if spec.get("deprecated") is True else ""
        return truncate_description(prefix + text, MAX_DESCRIPTION_CHARS)


class _ServerResolver:
    """Chooses each operation's server: `base_url`, else its own `servers`, else the description's."""

    def __init__(self, description: Description, endpoints: list[Endpoint], settings: OpenAPISettings) -> None:
        self._description = description
        self._settings = settings
        self._variables: set[str] = set()
        self._operation_urls: dict[str, str | None] = {}
        urls_by_key: dict[str, str | None] = {}  # Some descriptions repeat one server list on every path.
        for endpoint in endpoints:
            if servers := endpoint.servers:
                if (key := dump_json(servers)) not in urls_by_key:
                    urls_by_key[key] = self._select_url(servers)
                self._operation_urls[endpoint.operation.id] = urls_by_key[key]
        self._global_servers = _list_global_servers(description)
        self._declared_url = as_text(as_dict(self._global_servers[0]).get("url")).rstrip("/")
        self._default_url = self._select_url(self._global_servers)
        operation_url = next(filter(None, self._operation_urls.values()), None)
        self.base_url = settings.base_url or self._default_url or operation_url
        for name in settings.server_variables.keys() - self._variables:
            hint = suggest_name(name, self._variables)
            raise ConfigError(f'{description.name}: its server URL has no variable "{name}".{hint}')

    def get_url(self, endpoint: Endpoint) -> str | None:
        if self._settings.base_url:
            return self._settings.base_url.partition("?")[0]  # Credentials adds the query, which may hold a key.
        return self._operation_urls.get(endpoint.operation.id, self._default_url)

    def get_route(self, endpoint: Endpoint) -> str:
        """Return the part of the URL that the description controls. Configured parts may vary or be secret."""
        server = ""
        if not self._settings.base_url:
            first = as_dict(as_list(endpoint.servers or self._global_servers)[0])
            server = _substitute_variables(first, {name: f"{{{name}}}" for name in self._settings.server_variables})
        return f"{endpoint.method} {server.rstrip('/')}{endpoint.path}"

    def format_missing_url_error(self, connection: str) -> str:
        if "{" in (url := self._declared_url):
            return f'connection "{connection}": the server is "{url}". Set server_variables, or base_url.'
        example = f"https://example.com{url if url.startswith('/') else ''}"
        return f'connection "{connection}": its description names no host. Set base_url, as in {example}'

    def get_dropped_path(self) -> str | None:
        """Return the path of the description's server if `base_url` omits it by naming only a host."""
        if not self._settings.base_url or urlsplit(self._settings.base_url).path.strip("/"):
            return None
        path = re.sub(r"^[^/]*//[^/]*", "", self._declared_url)
        return path if path.startswith("/") else None

    def _select_url(self, servers: Any) -> str | None:
        urls = [self._resolve_url(as_dict(server)) for server in as_list(servers)]
        # Use only the first server: it may be a sandbox, and a later one production.
        first = urls[0] if urls else None
        https_url = first and first.replace("http:", "https:", 1)
        return https_url if https_url in urls else first

    def _resolve_url(self, server: dict[str, Any]) -> str | None:
        self._variables.update(_SERVER_VARIABLE.findall(_get_url_template(server)))
        url = _substitute_variables(server, self._settings.server_variables)
        try:
            url = urljoin(self._description.uri if is_url(self._description.uri) else "https:", url or "/")
        except ValueError:
            return None
        return url.rstrip("/") if is_url(url) and "{" not in url and "@" not in urlsplit(url).netloc else None


def _list_global_servers(description: Description) -> list[Any]:
    document = description.document
    if not description.is_swagger:
        return as_list(document.get("servers")) or [{"url": "/"}]
    url = "/" + as_text(document.get("basePath")).strip("/")
    if host := as_text(document.get("host")).rpartition("://")[2].rstrip("/"):
        schemes = as_list(document.get("schemes")) or [description.uri.partition(":")[0]]
        url = f"{'http' if 'http' in schemes and 'https' not in schemes else 'https'}://{host}{url}"
    return [{"url": url}]


def _get_url_template(server: dict[str, Any]) -> str:
    return as_text(server.get("url")).replace("{{", "{").replace("}}", "}")  # Postman's variable syntax.


def _substitute_variables(server: dict[str, Any], values: Mapping[str, str]) -> str:
    def get_value(variable: re.Match[str]) -> str:
        default = as_dict(as_dict(server.get("variables")).get(variable[1])).get("default")
        return values.get(variable[1], variable[0] if default is None else as_text(default))

    return _SERVER_VARIABLE.sub(get_value, _get_url_template(server))
