"""A connection to an MCP server."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic.alias_generators import to_snake

from loopwright.settings.base import AnyCase, OneOrMany, Section, create_key_error
from loopwright.settings.openapi import Auth, Secret, SingleLine
from loopwright.settings.secrets import list_secret_names, validate_discovery_secrets

Text = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


_OAUTH_KEYS = {
    "client_credentials": ("client_id", "client_secret", "issuer", "token_url", "scopes", "audience", "client_auth"),
    "authorization_code": ("client_id", "client_secret", "issuer", "redirect_uri", "scopes", "client_auth"),
}


class MCPAuth(Auth):
    """The credential of an MCP server. The model never sees it."""

    type: Literal["bearer", "basic", "api_key", "oauth2"]
    """`oauth2` alone uses the token that `loopwright login` stored."""
    grant: Annotated[Literal["client_credentials", "authorization_code"], AnyCase] | None = None
    """`oauth2`: the flow. Default: `client_credentials` if there is a `client_secret`, else `authorization_code`."""
    issuer: SingleLine | None = None
    """`oauth2`: the authorization server. With a `client_id`, either this or `token_url` is required."""
    redirect_uri: SingleLine | None = None
    """`oauth2`: the loopback address that is registered for `client_id`. Default: a free port."""
    client_auth: Annotated[Literal["basic", "post"], AnyCase] | None = None  # type: ignore[assignment]
    """`oauth2`: whether the id and secret go in a Basic header or in the request's body. Default: negotiated."""

    def get_grant(self) -> str:
        return self.grant or ("client_credentials" if self.client_secret else "authorization_code")

    @model_validator(mode="after")
    def _validate_keys_for_type(self) -> Self:
        if self.type != "oauth2":
            return super()._validate_keys_for_type()  # type: ignore[operator,no-any-return]
        grant = self.get_grant()
        for key in sorted(self.model_fields_set - {"type", "grant", *_OAUTH_KEYS[grant]}):
            if getattr(self, key):
                raise create_key_error(
                    key, f'the {grant} grant takes {", ".join(_OAUTH_KEYS[grant])}, but not "{key}".'
                )
        # A blank `client_secret`, as from an unset variable, must not select the other grant.
        if not self.client_secret and (self.client_secret is not None or grant == "client_credentials"):
            raise create_key_error("client_secret", 'oauth2 auth needs "client_secret", which is missing or empty.')
        if self.client_secret and not self.client_id:
            raise create_key_error("client_id", 'oauth2 auth needs "client_id", which is missing or empty.')
        if self.client_id and not (self.issuer or self.token_url):
            # Otherwise the MCP server would choose who receives the client's credentials.
            raise create_key_error("client_id", '"client_id" needs "issuer", the server that it is registered with.')
        if self.redirect_uri and not self.issuer:  # A fixed address would not tell which server issued a code.
            raise create_key_error("redirect_uri", '"redirect_uri" needs "issuer", the authorization server.')
        return self


class MCPServer(Section):
    """A program to start, or the address of a running server."""

    command: str | None = None
    """The program, on the PATH or relative to the agent file. No shell is involved."""
    args: Annotated[list[Text], OneOrMany] = Field(default_factory=list, repr=False)
    """Its arguments."""
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    """Its environment, beyond a few harmless variables such as PATH and HOME."""
    cwd: str | None = None
    """Its working directory. Default: the agent file's directory."""
    url: SingleLine | None = Field(None, repr=False)
    """A streamable HTTP endpoint."""
    headers: dict[str, SingleLine] = Field(default_factory=dict, repr=False)
    """Sent with every request to `url`."""
    auth: MCPAuth | None = None
    """The credential for `url`: `bearer`, `basic`, `oauth2`, or an `api_key` in a named header."""
    discovery_secrets: dict[str, Secret] = Field(default_factory=dict)
    """Values for `{{secrets.NAME}}` that are used only to list the tools, when the agent loads."""
    trust_annotations: bool = False
    """Trust the server's annotation that a tool is read-only."""
    startup_timeout: float = Field(30, gt=0)
    """Seconds in which the server must start and list its tools."""

    @property
    def uses_oauth(self) -> bool:
        return self.auth is not None and self.auth.type == "oauth2"

    def build_auth_headers(self) -> dict[str, str]:
        if self.auth and (authorization := self.auth.get_authorization_header()):
            return {"Authorization": authorization}
        match self.auth:
            case Auth(type="api_key", location="header" | None, name=str(name), key=SecretStr() as key):
                return {name: key.get_secret_value()}
        return {}

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either "command", to start a server, or "url", to reach a running one.')
        kind, unused_keys = ("url", ("args", "env", "cwd")) if self.url else ("command", ("headers", "auth"))
        for key in unused_keys:
            if getattr(self, key):
                raise create_key_error(key, f'"{key}" has no effect on a server with a "{kind}". Remove it.')
        if self.url and not (urlsplit(self.url).scheme in ("http", "https") and urlsplit(self.url).hostname):
            raise create_key_error("url", '"url" must be an http:// or https:// address.')
        if self.uses_oauth and "authorization" in map(str.lower, self.headers):
            raise create_key_error("headers", 'oauth2 auth would replace the "Authorization" header. Remove one.')
        if self.auth and not (self.uses_oauth or self.build_auth_headers()):
            raise create_key_error(
                "auth", 'an MCP server takes bearer, basic or oauth2 auth, or an api_key with a header\'s "name".'
            )
        is_login = self.auth and self.uses_oauth and self.auth.get_grant() == "authorization_code"
        if is_login and list_secret_names(self.model_copy(update={"headers": {}})):
            hint = 'Pass each user\'s access token as {type: bearer, token: "{{secrets.NAME}}"}.'
            raise create_key_error("auth", f"the authorization_code grant has one login for all runs. {hint}")
        return validate_discovery_secrets(self)


class MCPSettings(Section):
    """A connection entry. `headers`, `auth`, `env` and `trust_annotations` may stand beside `mcp` or inside it."""

    mcp: MCPServer
    """The server."""

    @model_validator(mode="before")
    @classmethod
    def _move_keys_under_mcp(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("mcp"), dict):
            return data
        sibling_keys = {key: value for key, value in data.items() if key != "mcp"}
        for key in sibling_keys:
            if to_snake(str(key)) in map(to_snake, map(str, data["mcp"])):
                raise create_key_error(key, f'"{key}" is given both beside "mcp" and inside it. Keep one.')
        return {"mcp": data["mcp"] | sibling_keys}
