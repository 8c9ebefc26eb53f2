"""The built-in tool `ask_user`."""

from collections.abc import Mapping
from typing import Any

from langgraph.types import interrupt

from loopwright.settings.schema import AgentSettings
from loopwright.settings.tools import ToolEntry

ASK_USER = "ask_user"
QUESTION_DECISIONS = ["respond", "reject"]


class UserQuestion(str):
    """The interrupt value of `ask_user`. It is published in LangChain's human-in-the-loop format, and not as it is."""

    __slots__ = ()


async def ask_user(question: str) -> Any:
    """Ask the user a question and wait for the answer. Use it only for what you need and cannot look up.

    Args:
        question: One question that is clear without further context.
    """
    return interrupt(UserQuestion(question))


def add_question_tool(settings: AgentSettings) -> AgentSettings:
    """Return `settings` with `ask_user` among its tools, if it is enabled."""
    if not settings.ask_user:
        return settings
    # A read, so that a write in the same reply is deferred until the model has the answer.
    return settings.model_copy(update={"tools": [*settings.tools, ToolEntry(python=ask_user, side_effect="read")]})


def is_question(request: Mapping[str, Any]) -> bool:
    """Whether a pending request, which may be a sub-agent's, waits for an answer and not for an approval."""
    return bool(request["allowed_decisions"] == QUESTION_DECISIONS)
