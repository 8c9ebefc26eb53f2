"""A connection's credentials. Only this module adds them to a request."""

import asyncio
import math
import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from pydantic import SecretStr
from pydantic_core import from_json

from loopwright.core.errors import ConfigError, ToolError
from loopwright.core.tool import ToolContext
from loopwright.settings.openapi import KEY_LOCATIONS, Auth, OpenAPISettings
from loopwright.settings.secrets import list_secret_names, render_secrets
from loopwright.tools.openapi.coercion import as_dict, as_text
from loopwright.tools.openapi.responses import build_response_error
from loopwright.tools.openapi.transport import MAX_RESPONSE_BYTES, Request, Response, encode_url, is_url, send_request
from loopwright.tools.secrets import Identity, add_run_redactor, get_identity
from loopwright.utils.secrets import SecretRedactor, is_secret_name

# A connection's static headers and query are mostly credentials, so a substring match is enough here.
_SECRET_SUBSTRING = re.compile(
    r"auth(?!ors?(?![a-z]))|token|key|secret|passw|credential|cookie|session|signature|jwt|otp", re.IGNORECASE
)
_CREDENTIAL_NAME = re.compile(
    r"(x.?(\w+-)?)?(api.?key|(access|api|o?auth|private|security).?token)|authorization", re.IGNORECASE
)
_CREDENTIAL_HEADER = re.compile(r"[\w-]*((api|subscription).?key|(api|client).?secret|vault.?token)")
_CREDENTIAL_DESCRIPTION = re.compile(r"\b(auth(entication|orization)?|access|api|bearer|oauth2?) (token|key)\b", re.I)
# A key that the operation acts on stays an argument. Otherwise "revoke this key" would be sent without the key.
_OPERAND_DESCRIPTION = re.compile(
    r"\b(key|token) to (be )?(revok|delet|remov|rotat|disabl|introspect|inspect|look up|updat)", re.I
)
# Set by the HTTP client or the host. The last three could turn a read into any other method.
_RESERVED_HEADERS = {
    *("accept", "accept-encoding", "content-type", "content-length", "transfer-encoding", "connection", "host"),
    *("cookie", "proxy-authorization", "idempotency-key"),
    *("x-http-method-override", "x-http-method", "x-method-override"),
}

MAX_CACHED_IDENTITIES = 1000
TOKEN_TIMEOUT_SECONDS = 20
TOKEN_RENEWAL_MARGIN_SECONDS = 60


class Credentials:
    def __init__(self, connection: str, settings: OpenAPISettings, secrets: SecretRedactor) -> None:
        self._connection = connection
        self._auth = auth = settings.auth
        self.secrets = secrets
        self._static_values: dict[tuple[str, str], str] = {}
        self._host_parameters: set[tuple[str, str]] = set()
        self.reserved_names: list[str] = []
        self._oauth = None
        for name, value in settings.headers.items():
            is_secret = _may_be_secret(name) or value.startswith(("Bearer ", "Basic "))
            self._add_static_value("header", name, value, is_secret=is_secret)
        for name, value in settings.server_variables.items():
            secrets.add(value if is_secret_name(name) else None)
        for url in filter(is_url, (settings.base_url or "", settings.openapi)):
            secrets.add(urlsplit(url).password)
            for name, value in parse_qsl(urlsplit(url).query):
                # Azure and OpenWeather use these names for keys. A short value is only an id.
                is_api_key = name in ("code", "appid") and len(value) >= 16
                secrets.add(value if is_api_key or _may_be_secret(name) else None)
        for name, value in parse_qsl(urlsplit(settings.base_url or "").query, keep_blank_values=True):
            self._add_static_value("query", name, value, is_secret=False)

        if auth and auth.type == "basic":
            username, password = _get_secret_value(auth.username), _get_secret_value(auth.password)
            # Many APIs take their key as the user name, with no password or a placeholder for one.
            secrets.add(username if len(password) < 6 or password in ("api_token", "x-oauth-basic") else password)
        if auth and (authorization := auth.get_authorization_header()):
            self._add_static_value("header", "Authorization", authorization)
        elif auth and auth.type == "api_key" and auth.name:
            self._add_static_value(auth.location or "header", auth.name, _get_secret_value(auth.key))
        elif auth and auth.type == "oauth2":
            if not is_url(auth.token_url or ""):
                raise ConfigError(f'connection "{connection}": auth.token_url must be an absolute http(s) URL.')
            self._oauth = _OAuthTokenProvider(auth, secrets)

    def apply_security_schemes(self, schemes: list[dict[str, Any]]) -> None:
        """Locate the API key from the description's security schemes, and reserve their parameters."""
        keys = [scheme for scheme in schemes if as_text(scheme.get("type")).lower() == "apikey"]
        declared = [(as_text(key.get("in")).lower(), as_text(key.get("name"))) for key in keys]
        declared = [(location, name) for location, name in declared if location in KEY_LOCATIONS and name]
        if self._auth and self._auth.type == "api_key" and not (self._auth.name and self._auth.location):
            self._locate_api_key(self._auth, declared)
        self._host_parameters = {(location, name.lower()) for location, name in (*declared, *self._static_values)}
        self.reserved_names = [name for location, name in self._host_parameters if location != "header"]

    def is_host_parameter(self, location: str, name: str, description: str, has_form: bool) -> bool:
        """Whether the host supplies this parameter, so that the model must neither see nor set it."""
        in_form = has_form and location == "body"
        if location not in KEY_LOCATIONS and not in_form:
            return False
        name = name.lower()
        if (location, name) in self._host_parameters or name == "_method":  # A method override in Rails and Laravel.
            return True
        if location == "header" and (name in _RESERVED_HEADERS or name == "token"):
            return True
        if name in ("token", "key"):  # Equally often a cursor or an identifier.
            is_credential = _CREDENTIAL_DESCRIPTION.search(description[:40])
        elif in_form:
            return False
        else:
            is_credential = _CREDENTIAL_NAME.fullmatch(name)
        if location == "header":
            return bool(is_credential or _CREDENTIAL_HEADER.fullmatch(name))
        return bool(is_credential) and not _OPERAND_DESCRIPTION.search(description[:60])

    async def send_request(self, request: Request, max_bytes: int = MAX_RESPONSE_BYTES) -> Response:
        if self._oauth is None:
            return await send_request(self._authenticate(request, {}), max_bytes)
        for _ in range(2):
            token = await self._oauth.get_token()
            authorization = {("header", "Authorization"): f"Bearer {token}"}
            response = await send_request(self._authenticate(request, authorization), max_bytes)
            if response.status != 401:
                break
            # Revoked before expiry. A 401 has no side effect, so resending is safe.
            self._oauth.invalidate_token(token)
        return response

    def _authenticate(self, request: Request, dynamic_values: dict[tuple[str, str], str]) -> Request:
        headers = {name.lower(): (name, value) for name, value in request.headers.items()}
        cookies, query = list(request.cookies), []
        for (location, name), value in (self._static_values | dynamic_values).items():
            if location == "query":
                query.append(f"{quote(name, safe='')}={quote(value, safe='')}")
            elif location == "cookie" or name.lower() == "cookie":
                cookies.append(f"{name}={value}" if location == "cookie" else value)
            elif name.lower() != "content-type" or not request.headers.get("Content-Type", "").startswith("multipart"):
                headers[name.lower()] = name, value
        merged_headers = dict(headers.values())
        return replace(request, headers=merged_headers, cookies=cookies, secret_query=query, secrets=self.secrets)

    def _locate_api_key(self, auth: Auth, declared: list[tuple[str, str]]) -> None:
        matches = {
            (location, auth.name or name)
            for location, name in declared
            if auth.location in (None, location) and (auth.name or name).lower() == name.lower()
        }
        # Prefer a header, which stays out of the server's access logs.
        preferred = {(location, name) for location, name in matches if location == "header"} or matches
        if len(preferred) == 1:
            self._static_values.pop(("header", auth.name or ""), None)
            self._add_static_value(*preferred.pop(), _get_secret_value(auth.key))
        elif not auth.name:
            options = ", ".join(f"{name} (in {location})" for location, name in declared) or "none"
            raise ConfigError(
                f'connection "{self._connection}": set auth.name and auth.in for the API key, as in '
                f'"name: X-Api-Key, in: header". The description declares: {options}.'
            )

    def _add_static_value(self, location: str, name: str, value: str, *, is_secret: bool = True) -> None:
        self._static_values[location, name] = value
        if is_secret:  # A response may echo it without its prefix, as in "Bot abc123", or echo one cookie of several.
            self.secrets.add(value.rpartition(" ")[2] if value.count(" ") == 1 else value)
            for pair in value.split(";") if name.lower() == "cookie" else ():
                self.secrets.add(pair.partition("=")[2])


class UserCredentials:
    """The credentials of a connection that refers to `{{secrets.NAME}}`: one set, and one token, for each identity."""

    def __init__(
        self, connection: str, settings: OpenAPISettings, schemes: list[dict[str, Any]], secrets: SecretRedactor
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._schemes = schemes
        self._secrets = secrets
        self._secret_names = list_secret_names(settings)
        self._get_cached = lru_cache(MAX_CACHED_IDENTITIES)(self._create_credentials)

    def get_credentials(self, context: ToolContext) -> Credentials:
        try:
            credentials = self._get_cached(get_identity(context, self._secret_names))
        except ConfigError as error:  # Nothing was sent.
            raise ToolError(str(error)) from None
        add_run_redactor(credentials.secrets)
        return credentials

    def create_placeholder(self) -> Credentials:
        """Return credentials that know which parameters the host supplies. They must never send a request."""
        return self._create_credentials(Identity(None, tuple((name, "placeholder") for name in self._secret_names)))

    def _create_credentials(self, identity: Identity) -> Credentials:
        # A copy of the agent's redactor, which would otherwise grow with every user.
        settings, secrets = render_secrets(self._settings, dict(identity.secrets)), self._secrets.copy()
        for _, value in identity.secrets:
            secrets.add(value)
        credentials = Credentials(self._connection, settings, secrets)
        credentials.apply_security_schemes(self._schemes)
        return credentials


def _may_be_secret(name: str) -> bool:
    return is_secret_name(name) or _SECRET_SUBSTRING.search(name) is not None


def _get_secret_value(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""


class _OAuthTokenProvider:
    """The OAuth2 client credentials flow. Concurrent calls share one token request."""

    def __init__(self, auth: Auth, secrets: SecretRedactor) -> None:
        from authlib.oauth2.auth import ClientAuth  # Authlib is slow to import.
        from authlib.oauth2.rfc6749.parameters import prepare_token_request

        self._secrets = secrets
        self._token: str | None = None
        self._renew_at = 0.0
        self._fetch_task: asyncio.Task[str] | None = None
        secret = _get_secret_value(auth.client_secret)
        url, headers, body = ClientAuth(auth.client_id, secret, f"client_secret_{auth.client_auth}").prepare(
            "POST",
            auth.token_url or "",
            {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"},
            prepare_token_request("client_credentials", scope=auth.scopes, audience=auth.audience),
        )
        self._request = Request("POST", encode_url(url), dict(headers), body=body.encode())
        secrets.add(secret)
        secrets.add(headers.get("Authorization", "").removeprefix("Basic "))

    async def get_token(self) -> str:
        if self._token and time.time() < self._renew_at:
            return self._token
        fetch_task = self._fetch_task
        if fetch_task is None or fetch_task.done() or fetch_task.get_loop() is not asyncio.get_running_loop():
            fetch_task = self._fetch_task = asyncio.create_task(self._fetch_token())
            # Retrieve the exception, or asyncio logs it when every caller has already been canceled.
            fetch_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(fetch_task)  # One caller's timeout must not cancel the fetch for the others.

    def invalidate_token(self, token: str) -> None:
        if self._token == token:
            self._token = None

    async def _fetch_token(self) -> str:
        try:
            async with asyncio.timeout(TOKEN_TIMEOUT_SECONDS):
                response = await send_request(self._request)
            if response.status >= 300:
                raise build_response_error(response, self._secrets)
        except TimeoutError:
            message = f"The OAuth2 token_url gave no answer in {TOKEN_TIMEOUT_SECONDS} seconds."
            raise ToolError(message, passing=True) from None
        except ToolError as error:  # Drop may_have_run: the API request itself was never sent.
            message = f"Could not get an OAuth2 token. {error}"
            raise ToolError(message, passing=error.passing, retry_after=error.retry_after) from None

        try:
            grant = as_dict(from_json(response.body))
        except ValueError:
            grant = dict(parse_qsl(response.body.decode(errors="replace")))
        token = as_text(grant.get("access_token"))
        if not token or not token.isprintable():
            raise ToolError("The OAuth2 token_url answered without an access_token. Check the connection's auth.")
        self._secrets.add(token)
        lifetime = math.inf
        with suppress(ValueError):
            lifetime = float(as_text(grant.get("expires_in")))
        self._token, self._renew_at = token, time.time() + lifetime - min(TOKEN_RENEWAL_MARGIN_SECONDS, lifetime / 2)
        return token
