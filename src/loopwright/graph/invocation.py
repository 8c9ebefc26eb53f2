"""Attaches a run to one invocation of the graph, and adapts the nodes and routes to LangGraph."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self, cast, get_args

import anyio
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import get_runtime
from langgraph.types import Command

from loopwright.core.errors import AgentError, ConfigError, RunError, StorageError, raise_on_failure
from loopwright.core.result import RunHalted
from loopwright.definition import AgentDefinition
from loopwright.graph import langgraph_compat as compat
from loopwright.graph.host import InvocationPath, read_context, read_dependencies
from loopwright.graph.nodes.final_output import finalize_run
from loopwright.graph.nodes.prepare import continue_run, prepare_run
from loopwright.graph.runtime import AgentRuntime, SubagentRunner
from loopwright.graph.state import StateUpdate
from loopwright.graph.streaming import StreamPublisher
from loopwright.runtime.context import RunRequest
from loopwright.runtime.continuation import get_halted, is_continuable, reopen_run
from loopwright.runtime.state import PrivateState, RunState
from loopwright.settings.governance import Continuation
from loopwright.utils.concurrency import run_sync

NodeFunction = Callable[[RunState, AgentRuntime], Awaitable[StateUpdate]]

_INVOCATION_KEY = "__loopwright_invocation"


class Node(Runnable[Any, Any]):
    """Runs an async function for both `invoke` and `ainvoke`."""

    def __init__(self, function: NodeFunction) -> None:
        self.name = function.__name__
        self._function = function

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return run_sync(self.ainvoke(input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config is not None
        return await config["configurable"][_INVOCATION_KEY].run_node(self._function, input, config)


class Route(Runnable[Any, list[str]]):
    """LangGraph would give a plain function a thread and a traced run of its own, at a third of the cost of a step."""

    def __init__(self, function: Callable[[RunState], str]) -> None:
        self.name = function.__name__
        self._function = function

    @classmethod
    def with_targets(cls, function: Callable[[RunState], str]) -> tuple[Self, list[str]]:
        return cls(function), list(get_args(function.__annotations__["return"]))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> list[str]:
        assert config is not None
        invocation = config["configurable"].get(_INVOCATION_KEY)
        if invocation and input is invocation.last_output:
            return [self._function(invocation.last_state)]
        state = compat.read_updated_state(config)  # For `update_state`, which runs no node.
        private = compat.read_private_state(state)
        if private is None or private.is_finished:
            return []
        return [self._function({"messages": state["messages"], "private": private})]

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> list[str]:
        return self.invoke(input, config)


class Invocation:
    """`Agent.run` supplies an open `runtime`. Under a host, the first node to execute opens one."""

    def __init__(
        self,
        agent: AgentDefinition,
        run_subagent: SubagentRunner,
        config: RunnableConfig | None,
        stream_mode: Any,
        runtime: AgentRuntime | None,
    ) -> None:
        self._agent = agent
        self._run_subagent = run_subagent
        self._stream_mode = stream_mode
        self._runtime = runtime
        self._path = None if runtime else InvocationPath(compat.merge_ambient_config(config))
        self._caller_config = config or {}
        self.last_output: StateUpdate | None = None
        self.last_state: RunState | None = None
        """The state after the node that returned `last_output`."""
        self._node_lock = asyncio.Lock()  # A client's `Command(goto=...)` can schedule two nodes in one step.

    @property
    def config(self) -> RunnableConfig:
        """The caller's config, extended so that the nodes can find this invocation."""
        configurable = self._caller_config.get("configurable", {}) | {_INVOCATION_KEY: self}
        return self._caller_config | RunnableConfig(configurable=configurable)

    @property
    def is_open(self) -> bool:
        return self._runtime is not None

    async def run_node(self, node: NodeFunction, state: Mapping[str, Any], config: RunnableConfig) -> Any:
        async with self._node_lock:
            private = compat.read_private_state(state)
            is_exit = node is finalize_run
            if continuation := self._find_continuation(node, state, private):
                assert private
                private = reopen_run(private, continuation, self._agent.settings, is_hosted=bool(self._path))
                node, runtime = continue_run, await self._resume_run(private, config)
                runtime.continuation = continuation
            elif node is prepare_run:
                runtime = self._runtime or await self._start_hosted_run(state, private, config)
                private = private or PrivateState()
            elif private is None or private.is_finished:
                return {}
            elif self._runtime and self._runtime.is_active:
                runtime = self._runtime
            else:
                runtime = await self._resume_run(private := private.replace(), config)
            try:
                update = await self._execute_node(
                    node, {"messages": state.get("messages", []), "private": private}, config
                )
            finally:
                if runtime.result and self._path:  # At once: a client may resume as soon as it sees the interrupt.
                    await self.close()

        private = update.pop("private")
        self.last_output, self.last_state = update, RunState(messages=runtime.public_messages, private=private)
        if runtime.result and self._path:
            raise_on_failure(runtime.result)
            self._path.record_result(runtime.result, self._agent.settings, untrusted=private.untrusted)
        compat.write_private_state(config, private)  # Last: LangGraph takes a failed task that has a write as done.
        if continuation and is_exit:
            return Command(update=update, goto="model")
        return Command(graph=Command.PARENT, **private.handoff) if private.is_finished and private.handoff else update

    async def close(self, error: BaseException | None = None) -> None:
        """After a cancellation the cleanup gets a task of its own, since a parent graph may cancel this one again."""
        if not isinstance(error, asyncio.CancelledError):
            await self._close_runtime(error)
            return
        cleanup = asyncio.create_task(self._close_runtime(error))
        with anyio.CancelScope(shield=True):
            while not cleanup.done():
                with suppress(asyncio.CancelledError):  # The caller raises `error` again.
                    await asyncio.wait([cleanup])
        cleanup.result()

    async def _close_runtime(self, error: BaseException | None) -> None:
        """A run that has neither finished nor paused is left as after a crash, if anything could resume it."""
        if not (runtime := self._runtime):
            return
        with anyio.CancelScope(shield=True):  # A web framework's cancellation would interrupt every await below.
            was_abandoned = isinstance(error, asyncio.CancelledError | GeneratorExit) and not runtime.result
            can_continue = runtime.context.recorder.has_host_checkpointer or not self._path or self._path.host_run_id
            if was_abandoned and self.last_state and not can_continue:
                async with self._node_lock:
                    await _finalize_abandoned_run(self.last_state, runtime)
            self._runtime = None
            is_failure = isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
            runtime.context.events.abandon_run(cast(Exception, error) if is_failure else None)
            await runtime.close()

    def _find_continuation(
        self, node: NodeFunction, state: Mapping[str, Any], private: PrivateState | None
    ) -> Continuation | None:
        """Return the new limits, if this invocation starts by reopening the thread's stopped run."""
        if node is finalize_run and private and not (self._runtime and self._runtime.is_active):
            # Under a host, a failed run raises from `final_output`, so its retry starts there.
            return Continuation() if get_halted(private) == "provider_error" and is_continuable(private) else None
        if node is not prepare_run:
            return None
        if self._runtime:
            return self._runtime.continuation
        if not ((context := read_context(self._agent.settings)) and context.resume):
            return None
        if private is None or not private.is_finished:
            raise RunError("context.resume continues a halted run, and this thread has none.")
        has_new_message = any(message.type != "ai" for message in state["messages"][-1:])  # The run ended with one.
        if has_new_message or state.get("input") is not None or state.get("variables") or context.budget:
            raise RunError("context.resume takes no input, variables, new messages or context.budget. Send {}.")
        return context.resume

    async def _execute_node(self, node: NodeFunction, state: RunState, config: RunnableConfig) -> StateUpdate:
        runtime = self._runtime
        assert runtime
        events, recorder = runtime.context.events, runtime.context.recorder
        if self._path:
            events.streams_text = runtime.publisher.attach_node(config)
        hides_content = not (events.filter.details and events.filter.drafts)
        runtime.config = compat.hide_calls_from_streams(config) if hides_content else config
        if runtime.is_metered and recorder.saver and node not in (prepare_run, continue_run):
            await recorder.synchronize()  # What was spent just before a crash must count too.
        try:
            return await node(state, runtime)
        except ConfigError:
            if node is prepare_run and not recorder.claims:
                await recorder.delete_run()
            raise
        except StorageError as error:  # The run stays unfinished, so that it can be resumed from its last checkpoint.
            hint = f"No unrecorded write was sent. Resume run_id={recorder.run_id!r} when storage is back."
            reason = f"{str(error).rstrip('.')}. {hint}"
            private = (runtime.context.working_state or state["private"]).replace(pending=[])
            private.halt(RunHalted("storage_error", reason))
            raise StorageError(reason, runtime.build_result(private)) from None

    async def _start_hosted_run(
        self, state: Mapping[str, Any], previous: PrivateState | None, config: RunnableConfig
    ) -> AgentRuntime:
        assert self._path
        request = await self._path.build_request(self._agent.settings, state, config)
        run_id = self._path.derive_run_id(self._agent.settings.name)
        if previous and not previous.is_finished and previous.run_id != run_id:
            await self._cancel_previous_run({"messages": state["messages"], "private": previous.replace()}, config)
        runtime = self._create_hosted_runtime(run_id, request, config)
        await runtime.preload_secrets()
        if record := await runtime.context.recorder.open(runtime.create_record(self._describe_host(config))):
            if not self._path.parent or self._path.is_repeated_by_caller():
                runtime.check_repeated_request(record)
            await runtime.context.recorder.update_record(status="running", halted=None)
        return runtime

    async def _resume_run(self, private: PrivateState, config: RunnableConfig) -> AgentRuntime:
        runtime = self._runtime or await self._open_hosted_run(private, config)
        await runtime.activate(private)  # Today's settings may not fit the run. It then stays paused.
        await runtime.context.recorder.mark_running()
        return runtime

    async def _open_hosted_run(self, private: PrivateState, config: RunnableConfig) -> AgentRuntime:
        """The host's checkpoint outlives a cancellation, `forget` and `prune`, so the record decides."""
        request = RunRequest(private.input, private.variables, private.user)
        runtime = self._create_hosted_runtime(private.run_id, request, config)
        recorder, storage = runtime.context.recorder, self._agent.storage
        expects_record = private.is_recorded and storage is not None and await storage.run(storage.exists)
        record = await recorder.open(None if expects_record else runtime.create_record(self._describe_host(config)))
        if record.forgotten if record else expects_record:
            private.halt(RunHalted("cancelled", "The run was forgotten or pruned, so it cannot continue."))
            private.memory = None
            runtime.context.cancellation.cancel()
        elif record and record.halted == "cancelled":
            runtime.context.cancellation.cancel()
        return runtime

    async def _cancel_previous_run(self, state: RunState, config: RunnableConfig) -> None:
        """New input has replaced an unfinished run on its thread. Finalize it, to complete its record and memory."""
        private = state["private"]
        private.halt(RunHalted("cancelled", "New input arrived on the run's thread."))
        runtime = AgentRuntime(self._agent, private.run_id, None, self._run_subagent)
        runtime.config = config
        runtime.context.cancellation.cancel()
        try:
            with suppress(AgentError, ConfigError):
                if (record := await runtime.context.recorder.open(None)) and record.status != "finished":
                    await runtime.activate(private)
                    runtime.context.events.start_tracing(runtime.context.redactor.redact_text)
                    await finalize_run(_drop_new_input(state), runtime)
        finally:
            await runtime.close()

    def _create_hosted_runtime(self, run_id: str, request: RunRequest, config: RunnableConfig) -> AgentRuntime:
        assert self._path
        runtime = self._runtime = AgentRuntime(self._agent, run_id, request, self._run_subagent)
        runtime.set_dependencies(*read_dependencies())
        runtime.publisher = StreamPublisher(self._stream_mode)
        runtime.has_parent_graph = self._path.parent is not None
        events, recorder = runtime.context.events, runtime.context.recorder
        events.viewer = runtime.publisher.handle_event
        events.start_tracing(runtime.context.redactor.redact_text)
        recorder.has_host_checkpointer = compat.has_checkpointer(config)
        recorder.is_replayable = bool(recorder.has_host_checkpointer or self._path.host_run_id or self._path.parent)
        return runtime

    def _describe_host(self, config: RunnableConfig) -> dict[str, Any]:
        server = get_runtime().server_info
        return {
            "thread_id": str(config["configurable"]["thread_id"]) if compat.has_checkpointer(config) else None,
            "assistant_id": server and server.assistant_id,
            "nested": bool(self._path and self._path.parent),
        }


async def _finalize_abandoned_run(state: RunState, runtime: AgentRuntime) -> None:
    """The caller has left, and there is no checkpoint. The ledger tells what the interrupted node had begun."""
    context = runtime.context
    context.cancellation.cancel()
    context.events.viewer, runtime.publisher = None, StreamPublisher()
    await context.recorder.load_claims()
    private = state["private"].replace()
    private.halt(context.cancellation.create_halt())
    await finalize_run(state | {"private": private}, runtime)


def _drop_new_input(state: RunState) -> RunState:
    """Keep the thread up to the previous run's last message. What follows is the next run's input."""
    ids = [message.id for message in state["messages"]]
    last_id = state["private"].last_message_id
    return state | {"messages": state["messages"][: ids.index(last_id) + 1 if last_id in ids else 0]}
