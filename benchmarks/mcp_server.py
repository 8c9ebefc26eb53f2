"""An MCP server on the official SDK, over stdio. Its argument is the index of rows in a result."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("records", log_level="CRITICAL")


@server.tool()
def look_up(key: str) -> dict[str, object]:
    """Look a record up."""
    return {"key": key, "rows": [{"id": index, "status": "open"} for index in range(int(sys.argv[1]))]}


if __name__ == "__main__":
    server.run()
