"""Tools built from Python functions and LangChain tools."""

import sys
from typing import Any

from loopwright.core.tool import Tool
from loopwright.tools.python.function import build_function_tool

__all__ = ["build_python_tool"]


def build_python_tool(source: Any) -> Tool:
    """The tool for a function, any other callable, or a LangChain tool."""
    # LangChain's tools are slow to import, and a caller that passes one has imported them already.
    base_tool = getattr(sys.modules.get("langchain_core.tools.base"), "BaseTool", None)
    if base_tool and isinstance(source, base_tool):
        from loopwright.tools.python.langchain import build_langchain_tool

        return build_langchain_tool(source)
    return build_function_tool(source)
