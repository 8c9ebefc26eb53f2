"""The settings of an OpenAPI connection."""

import os
import re
from base64 import b64encode
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator
from pydantic.alias_generators import to_snake

from loopwright.settings.base import AnyCase, OneOrMany, Section, create_key_error
from loopwright.settings.secrets import validate_discovery_secrets

_AUTH_TYPE_ALIASES = {
    "token": "bearer",
    "bearertoken": "bearer",
    "basicauth": "basic",
    "apikey": "api_key",
    "oauth": "oauth2",
    "clientcredentials": "oauth2",
    "oauth2clientcredentials": "oauth2",
}
KEY_LOCATIONS = ("header", "query", "cookie")
_KEY_ALIASES = {
    "bearer": {"value": "token", "key": "token", "access_token": "token"},
    "basic": {"user": "username"},
    "api_key": {"value": "key", "token": "key", "api_key": "key", "in": "location"},
    "oauth2": {"scope": "scopes", "token_endpoint": "token_url"},
}
_REQUIRED_AND_OPTIONAL_KEYS = {
    "bearer": (["token"], []),
    "basic": (["username"], ["password"]),
    "api_key": (["key"], ["name", "location"]),
    "oauth2": (["token_url", "client_id", "client_secret"], ["scopes", "audience", "client_auth"]),
}


def _coerce_to_string(value: Any) -> Any:
    """YAML reads `DEBUG: true` and `PORT: 8080` as a boolean and a number."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _validate_single_line(value: Any) -> Any:
    """Strip the trailing newline of a value read from a file. Reject an inner one, which would inject a header."""
    value = _coerce_to_string(value.get_secret_value() if isinstance(value, SecretStr) else value)
    if isinstance(value, str) and re.search(r"[\x00-\x1f\x7f]", value := value.strip()):
        raise ValueError("this must be one line, with no control characters")
    return value


def _validate_header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("this is not a valid header name")
    return name


SingleLine = Annotated[str, BeforeValidator(_validate_single_line)]
Headers = dict[Annotated[str, AfterValidator(_validate_header_name)], SingleLine]
Secret = Annotated[SecretStr, BeforeValidator(_validate_single_line)]


class Auth(Section):
    """The credential of a connection. The model never sees it."""

    type: Literal["bearer", "basic", "api_key", "oauth2"]
    """`oauth2` is the client credentials flow."""
    token: Secret | None = None
    """`bearer`: the token."""
    username: Secret | None = None
    """`basic`: the user name."""
    password: Annotated[SecretStr, BeforeValidator(_coerce_to_string)] | None = None
    """`basic`: the password. Default: empty."""
    key: Secret | None = None
    """`api_key`: the key, with any prefix that the API wants."""
    name: SingleLine | None = None
    """`api_key`: the header, query parameter or cookie that carries it. Default: the description's."""
    location: Annotated[Literal["header", "query", "cookie"], AnyCase] | None = None
    """`api_key`: where it goes; also spelled `in`. Default: the description's, else `header`."""
    token_url: SingleLine | None = None
    """`oauth2`: where tokens are issued."""
    client_id: SingleLine | None = None
    """`oauth2`: the client's id."""
    client_secret: Secret | None = None
    """`oauth2`: the client's secret."""
    scopes: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """`oauth2`: the scopes to ask for."""
    audience: str | None = None
    """`oauth2`: the API that the token is for, where the issuer asks."""
    client_auth: Annotated[Literal["basic", "post"], AnyCase] = "basic"
    """`oauth2`: whether the id and secret go in a Basic header or in the request's body."""

    def get_authorization_header(self) -> str | None:
        """Return the Authorization header's value for `bearer` and `basic`, and otherwise None."""
        if self.type == "bearer" and self.token:
            return "Bearer " + re.sub(r"(?i)^bearer +", "", self.token.get_secret_value())
        if self.type == "basic":
            pair = ":".join(part.get_secret_value() if part else "" for part in (self.username, self.password))
            return f"Basic {b64encode(pair.encode()).decode()}"
        return None

    @model_validator(mode="before")
    @classmethod
    def _normalize_aliases(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("type"), str):
            return data
        auth_type = re.sub(r"[\s_-]", "", data["type"].lower())
        if auth_type in KEY_LOCATIONS:
            data, auth_type = {"location": auth_type, **data}, "apikey"
        auth_type = _AUTH_TYPE_ALIASES.get(auth_type, auth_type)
        normalized: dict[str, Any] = {}
        for key, value in {**data, "type": auth_type}.items():
            if auth_type == "api_key" and key in KEY_LOCATIONS:
                entries = {"location": key, "name": value}
            else:
                entries = {_KEY_ALIASES.get(auth_type, {}).get(to_snake(str(key)), key): value}
            if entries.keys() & normalized.keys():
                raise create_key_error(key, f'"{key}" duplicates another key. Keep one.')
            normalized |= entries
        return normalized

    @model_validator(mode="after")
    def _validate_keys_for_type(self) -> Self:
        required, optional = _REQUIRED_AND_OPTIONAL_KEYS[self.type]
        for key in sorted(self.model_fields_set - {"type", *required, *optional}):
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise create_key_error(
                    key, f'{self.type} auth takes {", ".join(required + optional)}, but not "{key}".'
                )
        for key in required:
            if not getattr(self, key):
                raise create_key_error(key, f'{self.type} auth needs "{key}", which is missing or empty.')
        return self


class OpenAPISettings(Section):
    openapi: SingleLine = Field(min_length=1)
    """The description: a path or an http(s) URL. Swagger 2.0 or OpenAPI 3.x, in JSON or YAML."""
    base_url: SingleLine | None = None
    """What precedes each operation's path. Default: the description's server."""
    auth: Auth | None = None
    """The credential: `{type: bearer, token: ...}`, or the types `basic`, `api_key` and `oauth2`."""
    headers: Headers = Field(default_factory=dict, repr=False)
    """Sent with every request. A parameter of the same name is hidden from the model."""
    discovery_secrets: dict[str, Secret] = Field(default_factory=dict)
    """Values for `{{secrets.NAME}}` that are used only to fetch the description, when the agent loads."""
    server_variables: dict[str, SingleLine] = Field(default_factory=dict)
    """Values for the `{variables}` in the description's server URL."""
    allow_remote_refs: bool = False
    """Let a `$ref` fetch from a host other than the description's own."""
    allow_outside_refs: bool = False
    """Let a `$ref` read a file outside both the project and the description's directory."""

    @model_validator(mode="after")
    def _validate_discovery_secrets(self) -> Self:
        return validate_discovery_secrets(self)
