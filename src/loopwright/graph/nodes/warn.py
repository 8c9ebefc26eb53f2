"""`warn`: tells the model that its iterations are running out."""

from langchain_core.messages import AIMessage, HumanMessage

from loopwright.core.events import WarningSent
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.runtime.state import RunState


async def inject_warning(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    draft = StateDraft(state, runtime)
    private = draft.private
    message = private.warning_message or (
        f"I have used {private.iterations} of my {private.max_iterations} rounds of tool calls. "
        "I will do only what is still essential, and then give my final answer."
    )
    private.warning_sent = True
    draft.conversation.append_private(AIMessage(message), transient=True)
    # Providers refuse a trailing assistant message, or continue it as a prefix.
    draft.conversation.append_private(HumanMessage("Continue."), transient=True)
    runtime.context.events.emit(WarningSent(message=message))
    return draft.to_update()
