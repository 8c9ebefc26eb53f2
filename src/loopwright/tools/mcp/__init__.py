"""Tools of an MCP server."""

from loopwright.tools.mcp.connection import MCPConnection

__all__ = ["MCPConnection"]
