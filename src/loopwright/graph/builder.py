"""The graph. `Agent.run`, sub-agents, the server and a parent graph all execute this one."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, StateGraph

from loopwright.definition import AgentDefinition
from loopwright.graph.invocation import Invocation, Node, Route
from loopwright.graph.langgraph_compat import MigratingGraph, convert_compiled_graph, disable_route_readers
from loopwright.graph.nodes.approval import request_approval
from loopwright.graph.nodes.final_output import finalize_run
from loopwright.graph.nodes.model import MAX_UNUSABLE_REPLIES, call_model
from loopwright.graph.nodes.prepare import prepare_run
from loopwright.graph.nodes.tool import run_tools
from loopwright.graph.nodes.validator import validate_output
from loopwright.graph.nodes.warn import inject_warning
from loopwright.graph.routing import route_after_model, route_after_prepare, route_after_tool, route_after_validator
from loopwright.graph.runtime import SubagentRunner
from loopwright.graph.state import AgentState, Context, InputState, LoopState, OutputState
from loopwright.settings.schema import AgentSettings
from loopwright.utils.concurrency import run_sync


def build_graph(agent: AgentDefinition, run_subagent: SubagentRunner) -> "AgentGraph":
    builder = AgentGraphBuilder(agent, run_subagent)
    builder.add_node("prepare", Node(prepare_run))
    builder.add_node("model", Node(call_model), input_schema=LoopState)
    builder.add_node("approval", Node(request_approval), input_schema=LoopState)
    builder.add_node("tool", Node(run_tools), input_schema=LoopState)
    builder.add_node("warn", Node(inject_warning), input_schema=LoopState)
    builder.add_node("validator", Node(validate_output), input_schema=LoopState)
    builder.add_node("final_output", Node(finalize_run), input_schema=LoopState)

    builder.add_edge(START, "prepare")
    builder.add_conditional_edges("prepare", *Route.with_targets(route_after_prepare))
    builder.add_conditional_edges("model", *Route.with_targets(route_after_model))
    builder.add_edge("approval", "tool")
    builder.add_conditional_edges("tool", *Route.with_targets(route_after_tool))
    builder.add_edge("warn", "model")
    builder.add_conditional_edges("validator", *Route.with_targets(route_after_validator))
    builder.add_edge("final_output", END)
    return builder.compile(name=agent.settings.name)


class AgentGraphBuilder(StateGraph[AgentState, Context, InputState, OutputState]):
    def __init__(self, agent: AgentDefinition, run_subagent: SubagentRunner) -> None:
        super().__init__(AgentState, Context, input_schema=InputState, output_schema=OutputState)
        self.agent = agent
        self.run_subagent = run_subagent

    def compile(self, *args: Any, **kwargs: Any) -> "AgentGraph":
        limit = _compute_recursion_limit(self.agent.settings)
        compiled = super().compile(*args, **kwargs).with_config(recursion_limit=limit)
        disable_route_readers(compiled, Route)
        return convert_compiled_graph(compiled, AgentGraph, hidden_channels={"input", "variables", "private"})


class AgentGraph(MigratingGraph):
    """Gives each invocation a scope, so that a run releases its lock at a breakpoint or when its stream is closed."""

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        invocation, error = self._create_invocation(config, options), None
        try:
            yield from super().stream(input, invocation.config, **options)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if invocation.is_open:
                run_sync(invocation.close(error))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        invocation, error = self._create_invocation(config, options), None
        try:
            async with aclosing(cast(Any, super().astream(input, invocation.config, **options))) as chunks:
                async for chunk in chunks:
                    yield chunk
        except BaseException as raised:
            error = raised
            raise
        finally:
            await invocation.close(error)

    def _create_invocation(self, config: RunnableConfig | None, options: dict[str, Any]) -> Invocation:
        builder, runtime = cast(AgentGraphBuilder, self.builder), options.pop("agent_runtime", None)
        return Invocation(builder.agent, builder.run_subagent, config, options.get("stream_mode"), runtime)


def _compute_recursion_limit(settings: AgentSettings) -> int:
    """A backstop above every limit. The limits are counted in the state, since a parent can override this."""
    reply_count = settings.iteration_ceiling + settings.final_output_prompt_tries + settings.validate_output_tries + 2
    steps_per_reply = MAX_UNUSABLE_REPLIES + len(("approval", "tool", "warn", "validator"))
    return reply_count * steps_per_reply + len(("prepare", "final_output"))
