"""One tool call, as it moves through the pipeline."""

from dataclasses import dataclass, field
from typing import Any

from loopwright.core.events import Caller
from loopwright.core.tool import Tool, ToolSpec, reject_direct_call
from loopwright.governance.policy import ALLOW, PolicyDecision
from loopwright.middleware.base import ToolCallResult
from loopwright.runtime.context import compute_hash
from loopwright.settings.tools import ToolSettings
from loopwright.tools.artifacts import READ_ARTIFACT
from loopwright.tools.bound import BoundTool
from loopwright.tools.search import TOOL_SEARCH

RETRY_SUFFIX = "+"
"""Appended to a claim each time that a person has its call sent again. The idempotency key stays the same."""


@dataclass(slots=True, eq=False)
class ToolCall:
    id: str
    name: str
    tool: BoundTool | None
    visible_arguments: dict[str, Any]
    """For events and records: without hidden values, and with artifacts as their tokens."""
    caller: Caller = "model"
    fingerprint: str = ""
    """Identifies the call as it is written in the conversation."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What the tool will receive."""
    digest: str = ""
    """The same for two calls of one tool with the same final arguments."""
    claim: str = ""
    """The digest and its occurrence in this run. A call id would not do, since a retry has new ones."""
    decision: PolicyDecision = ALLOW
    result: ToolCallResult | None = None
    duration_ms: int = 0
    observation: str | None = None
    artifact_token: str | None = None
    is_ordered_write: bool = False
    """It runs after the reply's earlier ordered writes, and only if they succeeded."""
    is_outage: bool = False
    """It failed because the tool is broken or unreachable, and not because the tool said no."""

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.ok


class CallPaused(BaseException):
    """The call waits for a person. It is not an Exception, so that middleware does not catch it by accident."""


def _bind_built_in(spec: ToolSpec) -> BoundTool:
    return BoundTool(Tool(spec.name, spec.description, spec.parameters, reject_direct_call, "read"), ToolSettings())


READ_ARTIFACT_TOOL, SEARCH_TOOL = BUILT_IN_TOOLS = _bind_built_in(READ_ARTIFACT), _bind_built_in(TOOL_SEARCH)


def compute_digest(tool_name: str, arguments: dict[str, Any]) -> str:
    return f"{tool_name}:{compute_hash(arguments)}"


def get_claim_digest(claim: str) -> str:
    return claim.rpartition(":")[0]
