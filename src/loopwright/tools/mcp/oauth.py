"""OAuth for an MCP server. The SDK does the discovery, registration, token storage and refresh."""

import shlex
from urllib.parse import urljoin

import httpx2
from mcp.client import oauth
from platformdirs import user_data_path

from loopwright.settings.mcp import MCPAuth, MCPServer


def create_oauth(server: MCPServer) -> oauth.UserAuth:
    """Return the authentication for `server`. It never opens a browser: `authorize_in_browser` does."""
    assert server.auth and server.url
    auth = server.auth
    has_user = auth.get_grant() == "authorization_code"
    client = _create_registered_client(auth)
    settings = oauth.ServerSettings(
        client=client,
        issuer=client.issuer if client else auth.issuer,
        grant=None if has_user else oauth.client_credentials,
        scopes=" ".join(auth.scopes).split() if auth.scopes or not has_user else None,
        token_params={"audience": auth.audience},
        redirect_uri=auth.redirect_uri,
        allow_fixed_redirect_uri=bool(auth.redirect_uri),  # The settings then require an issuer.
    )
    # The file has mode 0600. An encryption key would have to be stored beside it.
    file_store = oauth.FileOAuthStore(user_data_path("loopwright") / "oauth", encryption_key=None)
    app = oauth.OAuthApp(
        "Loopwright",
        store=file_store if has_user else oauth.InMemoryOAuthStore(),
        server_settings={server.url: settings},
        http_client_factory=_create_http_client,
    )
    return app.auth(server.url, user_id="local")


def _create_registered_client(auth: MCPAuth) -> oauth.RegisteredClient | None:
    if not auth.client_id:
        return None
    issuer, token_url = auth.issuer or urljoin(auth.token_url or "", "/"), auth.token_url
    return oauth.RegisteredClient(
        issuer=issuer,
        client_id=auth.client_id,
        client_secret=auth.client_secret.get_secret_value() if auth.client_secret else None,
        token_endpoint_auth_method=auth.client_auth and f"client_secret_{auth.client_auth}",
        metadata=oauth.AuthorizationServerMetadata(issuer=issuer, token_endpoint=token_url) if token_url else None,
    )


def _create_http_client() -> httpx2.AsyncClient:
    """Like every other client, it uses the environment's proxy except for loopback addresses."""
    return httpx2.AsyncClient(mounts=dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]")))


def describe_oauth_error(error: oauth.OAuthError, connection: str) -> str:
    """Replace the SDK's advice, which names its Python arguments, with the setting or command to use."""
    message = str(error).partition(". ")[0].rstrip(".")
    if isinstance(error, oauth.AuthorizationRequiredError):
        scopes = " ".join(error.challenge.scopes) if error.challenge and error.reason == "insufficient_scope" else ""
        advice = f'Add {scopes!r} to "scopes", then run' if scopes else "Run"
        return f"{message}. {advice}: loopwright login {shlex.quote(connection)}"
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return f'{error.issuer} needs a registered client. Set "client_id", "issuer" and "redirect_uri" in "auth"'
    if error.reason == "insecure_server_url":
        return f"{message}: OAuth needs an https:// address, or a loopback one"
    return f"{message} ({error.description[:300]})" if error.description else message
