"""An MCP server on loopback that is its own OAuth authorization server, both from the official SDK.

The SDK's token endpoint has no client credentials grant, so one is added, with the SDK's client authentication.
"""

import secrets
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.middleware.client_auth import AuthenticationError, ClientAuthenticator
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from starlette.requests import Request
from starlette.responses import JSONResponse

from support.serving import wait_until

CLIENT_ID, CLIENT_SECRET = "reporting-job", "secret-0123456789"


class AuthorizationProvider:
    """Its user, "ann", approves every request unless `denies_access` is set. Refresh tokens are single-use."""

    def __init__(self, issuer):
        self.issuer, self.url = issuer, f"{issuer}/mcp"
        self.clients, self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}, {}
        self.client_credentials_requests, self.call_count, self.denies_access = [], 0, False

    def add_client(self, auth_method="client_secret_basic", **metadata):
        self.clients[CLIENT_ID] = OAuthClientInformationFull(
            client_id=CLIENT_ID,
            client_secret=CLIENT_SECRET,
            token_endpoint_auth_method=auth_method,
            scope="notes",
            **{"redirect_uris": None} | metadata,
        )

    def issue_tokens(self, client, scopes, resource, subject):
        fields = {"client_id": client.client_id, "scopes": scopes, "resource": resource, "subject": subject}
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access_tokens[access] = AccessToken(token=access, **fields)
        self.refresh_tokens[refresh] = RefreshToken(token=refresh, **fields)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex()
        fields = params.model_dump(exclude={"state"})
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 60, **fields
        )
        response = {"error": "access_denied"} if self.denies_access else {"code": code}
        return construct_redirect_uri(str(params.redirect_uri), state=params.state, **response)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue_tokens(client, code.scopes, code.resource, "ann")

    async def load_refresh_token(self, client, token):
        return self.refresh_tokens.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del self.refresh_tokens[token.token]
        return self.issue_tokens(client, scopes, token.resource, token.subject)

    async def load_access_token(self, token):
        return self.access_tokens.get(token)

    async def revoke_token(self, token):
        self.access_tokens.clear()
        self.refresh_tokens.clear()

    async def grant_client_credentials(self, request):
        try:
            client = await ClientAuthenticator(self).authenticate_request(request)
        except AuthenticationError as error:
            return JSONResponse({"error": "invalid_client", "error_description": error.message}, 401)
        form = dict(await request.form())
        self.client_credentials_requests.append(form)
        tokens = self.issue_tokens(client, form.get("scope", "").split(), form["resource"], client.client_id)
        return JSONResponse(tokens.model_dump(exclude={"refresh_token"}, exclude_none=True))


def create_app(provider, allows_registration):
    settings = AuthSettings(
        issuer_url=provider.issuer,
        resource_server_url=provider.url,
        validate_token_resource=True,
        required_scopes=["notes"],
        client_registration_options=ClientRegistrationOptions(enabled=allows_registration, default_scopes=["notes"]),
        revocation_options=RevocationOptions(enabled=True),
    )
    server = MCPServer("notes", auth=settings, auth_server_provider=provider, log_level="CRITICAL")

    @server.tool()
    def whoami() -> str:
        provider.call_count += 1
        return f"{get_access_token().subject} with {get_access_token().token}"

    sdk_app = server.streamable_http_app()

    async def app(scope, receive, send):
        if scope.get("path") != "/token":
            return await sdk_app(scope, receive, send)
        request = Request(scope, receive)
        body = await request.body()
        if b"grant_type=client_credentials" in body:
            return await (await provider.grant_client_credentials(request))(scope, receive, send)

        async def replay_body():
            return {"type": "http.request", "body": body}

        return await sdk_app(scope, replay_body, send)

    return app


@contextmanager
def serve_with_oauth(*, allows_registration=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        provider = AuthorizationProvider(f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = create_app(provider, allows_registration)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield provider
        finally:
            server.should_exit = True
            thread.join()
