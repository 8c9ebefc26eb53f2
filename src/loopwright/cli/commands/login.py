"""The command that signs in to an MCP server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from loopwright.core.errors import AgentError, ConfigError

if TYPE_CHECKING:
    from loopwright.settings.mcp import MCPServer


def login(
    connection: Annotated[str, Argument(metavar="CONNECTION", help="An MCP connection's name.", show_default=False)],
    file: Annotated[
        Path | None, Option("--agent", metavar="FILE", help="The agent file. Default: search the project's.")
    ] = None,
    logout: Annotated[bool, Option("--logout", help="Delete and revoke the stored token instead.")] = False,
) -> None:
    """Sign in to an MCP server in a browser, with OAuth.

    The token is stored in a file that only you can read, and is refreshed as needed.
    """
    import asyncio
    from importlib.util import find_spec

    server = _find_server(connection, file)
    if not find_spec("mcp_types"):
        raise ConfigError('login needs the MCP SDK. Install it with: pip install "loopwright[mcp]"')
    from mcp.client.oauth import OAuthError, authorize_in_browser

    from loopwright.cli.terminal import print_note
    from loopwright.tools.mcp.oauth import create_oauth, describe_oauth_error

    try:
        auth = create_oauth(server)
    except ValueError as error:
        raise ConfigError(f'Connection "{connection}" has invalid "auth": {error}') from None
    try:
        asyncio.run(auth.delete_tokens() if logout else authorize_in_browser(auth))
    except OAuthError as error:
        raise AgentError(f'Connection "{connection}": {describe_oauth_error(error, connection)}.') from None
    print_note(f'Signed {"out of" if logout else "in to"} "{connection}".')


def _find_server(connection: str, file: Path | None) -> "MCPServer":
    """Return the settings of `connection` in `file`, or else in the project's agent files."""
    from loopwright.cli.loading import load_env
    from loopwright.inspector.project import Project
    from loopwright.settings.loading import Source, load_settings
    from loopwright.settings.mcp import MCPSettings
    from loopwright.tools.openapi.coercion import as_dict

    root = load_env(file)
    # A file without the connection is not loaded, since it may need variables that are not set.
    candidates = [] if file else Project(root, ()).list_agent_files()
    paths = [found.path for found in candidates if connection in as_dict(found.data.get("connections"))]
    servers = {}
    for path in [file] if file else paths:
        if settings := load_settings(Source.from_path(path), {"api_key": None}).connections.get(connection):
            servers[str(path)] = settings.mcp if isinstance(settings, MCPSettings) else None
    if not servers:
        raise ConfigError(f'There is no connection "{connection}" in {file or f"the agent files of {root}"}.')
    server, *others = servers.values()
    if any((other and (other.url, other.auth)) != (server and (server.url, server.auth)) for other in others):
        raise ConfigError(f'Connection "{connection}" differs between {", ".join(servers)}. Select one with --agent.')
    if not (server and server.auth and server.uses_oauth):
        raise ConfigError(f'Connection "{connection}" must be an MCP server with a "url" and "auth: {{type: oauth2}}".')
    if server.auth.get_grant() == "client_credentials":
        raise ConfigError(f'Connection "{connection}" uses the client_credentials grant, which needs no login.')
    return server
