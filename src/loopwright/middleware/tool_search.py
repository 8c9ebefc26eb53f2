"""`tool_search`: offers a search tool, and the tools that it has found, in place of a long list."""

from collections.abc import Sequence
from typing import Literal

from loopwright.core.errors import ProviderError
from loopwright.core.model import ModelResponse
from loopwright.core.tool import ToolSpec
from loopwright.middleware.base import Middleware, MiddlewareContext, ModelHandler, ModelRequest
from loopwright.models.tokens import estimate_tool_tokens
from loopwright.runtime.questions import ASK_USER
from loopwright.tools.search import MAX_TOOLS, TOOL_SEARCH, describe_search_results

MAX_FOUND_TOOLS = 20
FOUND_TOOLS = "loopwright.found_tools"


class ToolSearchMiddleware(Middleware):
    def __init__(self, mode: Literal["auto"] | bool) -> None:
        self._mode = mode

    async def wrap_model_call(self, request: ModelRequest, handler: ModelHandler) -> ModelResponse:
        if request.is_closing or request.is_summary:
            return await handler(request)
        if not self.is_active(request.context):
            try:
                return await handler(request)
            except ProviderError:
                if not self.is_active(request.context):  # Otherwise the error showed that the list does not fit.
                    raise
        return await handler(request.override(tools=self.select_tools(request.tools, request.context)))

    def is_active(self, context: MiddlewareContext) -> bool:
        catalog, window = context.tools.catalog, context.model.context_window
        if self._mode != "auto":
            return bool(self._mode and catalog.tools)
        if TOOL_SEARCH.name in catalog.tools:  # The agent's own tool has the name.
            return False
        tool_count = len(catalog.tools) + bool(context.private.artifacts) + context.private.has_output_schema
        return tool_count > MAX_TOOLS or (window is not None and catalog.token_count > window / 4)

    def select_tools(self, specs: Sequence[ToolSpec], context: MiddlewareContext) -> list[ToolSpec]:
        catalog, by_name = context.tools.catalog, {spec.name: spec for spec in specs}
        others = [name for name in by_name if name not in catalog.tools]
        names = dict.fromkeys([*catalog.required, ASK_USER, *context.data.get(FOUND_TOOLS, ()), *others])
        return [TOOL_SEARCH, *(by_name[name] for name in names if name in by_name)]

    def search_tools(self, query: str, context: MiddlewareContext) -> str:
        """The tools found stay on offer, the latest first, for as long as they fit in a quarter of the context."""
        catalog, window = context.tools.catalog, context.model.context_window
        found = catalog.index.find(query)
        names = dict.fromkeys([*(spec.name for spec in found), *reversed(context.data.get(FOUND_TOOLS, ()))])
        kept = [catalog.tools[name].spec for name in names if name in catalog.tools][:MAX_FOUND_TOOLS]
        while window and len(kept) > 1 and estimate_tool_tokens(kept) > window / 4:
            kept.pop()
        context.data[FOUND_TOOLS] = [spec.name for spec in reversed(kept)]
        return describe_search_results(found)
