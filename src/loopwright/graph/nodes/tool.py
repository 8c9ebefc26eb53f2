"""`tool`: executes the open calls of the latest reply."""

import asyncio

from loopwright.graph.routing import is_iteration_limit_reached
from loopwright.graph.runtime import AgentRuntime, StateDraft
from loopwright.graph.state import StateUpdate
from loopwright.graph.tool_pipeline.call import ToolCall
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.runtime.state import RunState
from loopwright.tools.artifacts import StoredValue


async def run_tools(state: RunState, runtime: AgentRuntime) -> StateUpdate:
    with StateDraft(state, runtime) as draft:
        private, pipeline = draft.private, ToolPipeline(draft, runtime)
        calls = (
            [] if private.stop_reason or is_iteration_limit_reached(private) else await pipeline.authorize_tool_calls()
        )
        if calls and not private.pending:  # Nothing in a reply runs before all of it is decided.
            await _execute_calls(calls, pipeline, in_parallel=runtime.agent.settings.use_parallel_tool_calling)
            pipeline.record_results(calls)
            await pipeline.prepare_pause()
            if not private.pending:
                private.iterations += 1
                _select_output(draft, calls)
    return draft.to_update()


async def _execute_calls(calls: list[ToolCall], pipeline: ToolPipeline, *, in_parallel: bool) -> None:
    """Writes run in order, and every other call runs concurrently with them."""
    ready = [call for call in calls if call.result is None]
    ordered = [call for call in ready if not in_parallel or call.is_ordered_write]
    sequences = [sequence for sequence in (ordered, *([c] for c in ready if c not in ordered)) if sequence]
    if len(sequences) == 1:
        await pipeline.execute_in_order(sequences[0])
        return
    # No sequence is abandoned because another raised: it may be in the middle of a write.
    for error in await asyncio.gather(*map(pipeline.execute_in_order, sequences), return_exceptions=True):
        if error:
            raise error


def _select_output(draft: StateDraft, calls: list[ToolCall]) -> None:
    private = draft.private
    if private.handoff:
        private.stop_reason = private.stop_reason or {"halted": None, "reason": None}
    if private.stop_reason:
        return
    for call in calls:
        if call.tool and call.tool.settings.return_directly and call.result and call.result.ok:
            private.direct_result = StoredValue(text=call.result.text, is_json=call.result.is_json)
            break
    # A `final_output` call beside other calls has not seen their results. It stands only if all were successful writes.
    if private.direct_result or not all(call.tool and call.tool.writes and call.succeeded for call in calls):
        for answer in draft.conversation.get_open_calls():
            text = "Not accepted: it was written before the other results. Read them, then call it alone."
            draft.conversation.append_result(answer.id, answer.name, text, "not_run")
