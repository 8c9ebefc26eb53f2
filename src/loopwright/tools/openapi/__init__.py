"""Tools from an OpenAPI description. The entry point is connection.py."""

from loopwright.tools.openapi.connection import OpenAPIConnection

__all__ = ["OpenAPIConnection"]
