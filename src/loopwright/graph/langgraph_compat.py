"""Every use of LangGraph's internals. tests/hosting/test_langgraph_compat.py has a contract test for each."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.errors import GraphInterrupt
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel._messages import StreamMessagesHandler
from langgraph.types import Interrupt, _interrupt_id

from loopwright.core.errors import RunError
from loopwright.graph.format_1 import upgrade_run_state
from loopwright.runtime.state import STATE_VERSION, InterruptedCall, PrivateState

Graph = TypeVar("Graph", bound=CompiledStateGraph[Any, Any, Any, Any])

_SEAL = b""
"""A checkpointer can store bytes, but a request's JSON cannot contain any."""


# The private channel.
#
# The `tasks`, `debug` and `events` streams show whatever a node takes and returns, and `Command(update=...)` writes to
# any channel. So a node receives this channel's value in an opaque wrapper, and writes to it directly, with a seal.


class _Opaque:
    __slots__ = ("fields",)

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields


class PrivateChannel(LastValue[Any]):
    def get(self) -> _Opaque:
        return _Opaque(super().get())

    def update(self, values: Sequence[Any]) -> bool:
        # Raising would leave a client's write in the checkpoint, where it would fail every later resume.
        sealed = [value["fields"] for value in values if type(value) is dict and value.get("seal") == _SEAL]
        if len(sealed) > 1:  # A client's `goto` ran a second node in this step, and one update must be discarded.
            fields = max(sealed, key=lambda fields: (fields["model_calls"], fields["tool_calls"]))
            stop_reason = {"halted": "cancelled", "reason": "A client's `goto` ran two nodes in one step."}
            sealed = [fields | {"stop_reason": fields["stop_reason"] or stop_reason}]
        return super().update(sealed)


def read_private_state(state: Mapping[str, Any]) -> PrivateState | None:
    wrapper = state.get("private")
    if not isinstance(wrapper, _Opaque):  # The thread has no run yet, or a client's `Send` supplied this state.
        return None
    if (version := wrapper.fields["version"]) > STATE_VERSION:
        raise RunError(f"The thread has state version {version}, and the limit is {STATE_VERSION}. Upgrade Loopwright.")
    return PrivateState(**wrapper.fields)


def write_private_state(config: RunnableConfig, private: PrivateState) -> None:
    """Write to the channel directly, so that the value is absent from the node's output in every stream."""
    config["configurable"]["__pregel_send"]([("private", {"seal": _SEAL, "fields": vars(private)})])


# The compiled graph.


class MigratingGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """Upgrades a checkpoint of format 1 when it is loaded."""

    def _migrate_checkpoint(self, checkpoint: Checkpoint) -> None:
        super()._migrate_checkpoint(checkpoint)
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        if "run" not in values or "private" in values:
            return
        values["private"] = vars(upgrade_run_state(values["run"], values.get("messages", [])))
        versions.setdefault("private", versions["run"])
        if node := values.pop("next_node", None):  # Set by the storage migration, for a run of `Agent.run`.
            values[f"branch:to:{node}"], versions[f"branch:to:{node}"] = None, versions.pop("next_node")
            checkpoint["updated_channels"] = None


def convert_compiled_graph(graph: Any, subclass: type[Graph], hidden_channels: Collection[str]) -> Graph:
    """Make `graph` an instance of `subclass`, and leave `hidden_channels` out of its streams and state routes."""
    graph.__class__ = subclass  # `StateGraph.compile` cannot produce a subclass.
    graph.stream_channels = [name for name in graph.stream_channels if name not in hidden_channels]
    return cast(Graph, graph)


def disable_route_readers(graph: CompiledStateGraph[Any, Any, Any, Any], route_type: type) -> None:
    """Give each route of `route_type` its node's output. LangGraph would copy every channel to give it the state."""
    for start, branches in graph.builder.branches.items():
        if branches and all(isinstance(branch.path, route_type) for branch in branches.values()):
            del graph.nodes[start].writers[-len(branches) :]
            for name, branch in branches.items():
                graph.attach_branch(start, name, branch, with_reader=False)


def read_updated_state(config: RunnableConfig) -> dict[str, Any]:
    """Read the state with the current task's writes applied."""
    return dict(config["configurable"]["__pregel_read"](["messages", "private"], True))


def create_thread_config(thread_id: str, checkpointer: BaseCheckpointSaver[Any] | None) -> RunnableConfig:
    """Pass the checkpointer in the config, as the server does. A copy of the graph would be validated again."""
    return {"configurable": {"thread_id": thread_id, "__pregel_checkpointer": checkpointer}}


def has_checkpointer(config: RunnableConfig) -> bool:
    return bool(config["configurable"].get("__pregel_checkpointer"))


# The parent graph.


@dataclass(frozen=True, slots=True)
class ParentTask:
    namespace: str
    """Such as `review:<task id>`."""
    path: Sequence[Any]
    step: int
    attempt: int
    invocation: object
    """The same object throughout one invocation of the parent. It cannot be referenced weakly."""
    checkpoint_ids: Mapping[str, str]
    """By namespace: the current checkpoint of each enclosing graph. Ids increase, even with no checkpointer."""

    def is_before(self, other: "ParentTask") -> bool:
        """Whether this task is in an earlier step of the innermost graph that encloses both."""
        namespace = max(self.checkpoint_ids.keys() & other.checkpoint_ids.keys(), key=len, default=None)
        return namespace is not None and self.checkpoint_ids[namespace] < other.checkpoint_ids[namespace]


def merge_ambient_config(config: RunnableConfig | None) -> RunnableConfig:
    """A node that invokes a graph need not pass its own config on."""
    if config and "thread_id" in config.get("configurable", {}):
        return config
    ambient, merged = var_child_runnable_config.get() or {}, ensure_config(config)
    merged["configurable"] = ambient.get("configurable", {}) | merged["configurable"]
    merged["metadata"] = {**ambient.get("metadata", {}), **merged["metadata"]}
    return merged


def get_parent_task(config: RunnableConfig) -> ParentTask | None:
    configurable = config.get("configurable", {})
    if "__pregel_task_id" not in configurable:
        return None
    runtime, metadata = configurable["__pregel_runtime"], config["metadata"]
    path, step, attempt = metadata["langgraph_path"], metadata["langgraph_step"], runtime.execution_info.node_attempt
    namespace, checkpoint_ids = configurable["checkpoint_ns"], configurable["checkpoint_map"]
    return ParentTask(namespace, path, step, attempt, runtime.control, checkpoint_ids)


async def is_from_earlier_turn(channel: str, value: Any, config: RunnableConfig, parent: ParentTask) -> bool:
    """Whether `value` in the parent's `channel` was written before the latest input to its thread."""
    if not (checkpointer := config["configurable"].get("__pregel_checkpointer")):
        return False
    namespace = parent.namespace.rpartition("|")[0]
    thread = {"configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_ns": namespace}}
    try:
        saved = await checkpointer.aget_tuple(thread)
    except NotImplementedError:
        saved = await asyncio.to_thread(checkpointer.get_tuple, thread)
    if saved is None or saved.checkpoint["channel_values"].get(channel) != value:
        return False
    values, versions = saved.checkpoint["channel_values"], saved.checkpoint["channel_versions"]
    has_next_step = any(name.startswith(("branch:to:", "__start__")) for name in values)
    return not has_next_step or bool(versions[channel] < versions["__start__"])


# Streams and callbacks.


def streams_messages(config: RunnableConfig) -> bool:
    return any(map(_is_stream_handler, getattr(config.get("callbacks"), "handlers", ())))


def get_call_callbacks(config: RunnableConfig) -> Any:
    """Return the callbacks for model and tool calls, or None. The `messages` stream is fed directly, and needs none."""
    handlers = getattr(config.get("callbacks"), "handlers", ())
    return None if all(isinstance(handler, StreamMessagesHandler) for handler in handlers) else config["callbacks"]


def parent_streams_custom(config: RunnableConfig) -> bool:
    return "custom" in getattr(config["configurable"].get("__pregel_stream"), "modes", ())


def hide_calls_from_streams(config: RunnableConfig) -> RunnableConfig:
    """For the rest of this node, model and tool calls reach tracers but no stream."""
    configurable = {key: value for key, value in config["configurable"].items() if key != "__pregel_stream"}
    callbacks = _remove_handlers(config["callbacks"], _is_stream_handler)
    var_child_runnable_config.set(config := config | RunnableConfig(callbacks=callbacks, configurable=configurable))
    return config


@contextmanager
def detach_from_outer_graph() -> Iterator[None]:
    """A graph invoked inside this block joins the current trace, and inherits nothing else."""
    outer = var_child_runnable_config.get()
    callbacks = _remove_handlers(outer and outer.get("callbacks"), lambda h: isinstance(h, StreamMessagesHandler))
    token = var_child_runnable_config.set(RunnableConfig(callbacks=callbacks) if callbacks else None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _is_stream_handler(handler: object) -> bool:
    return hasattr(handler, "tap_output_aiter")


def _remove_handlers(callbacks: Any, predicate: Any) -> Any:
    if unwanted := list(filter(predicate, getattr(callbacks, "handlers", ()))):
        callbacks = callbacks.copy()
        for handler in unwanted:
            callbacks.remove_handler(handler)
    return callbacks


# Interrupts.


@contextmanager
def isolate_tool_call(config: RunnableConfig, key: str, resumed: InterruptedCall | None) -> Iterator[str]:
    """Give one call the interrupt state of a task of its own, and yield its checkpoint namespace.

    Resume values within a task are positional, so parallel calls that shared one could get each other's answers.
    """
    configurable = config["configurable"]
    namespace = resumed["namespace"] if resumed else f"{configurable['checkpoint_ns']}-{key}"
    answers = resumed["answers"] if resumed else {}
    own_answers = [answers[id] for index in range(len(answers)) if (id := _interrupt_id(namespace, index)) in answers]
    node, send = configurable["__pregel_scratchpad"], configurable["__pregel_send"]
    scratchpad = PregelScratchpad(
        step=node.step,
        stop=node.stop,
        call_counter=node.call_counter,
        interrupt_counter=count().__next__,
        subgraph_counter=count().__next__,
        resume=own_answers,
        get_null_resume=lambda consume: None,
    )
    isolated = configurable | {
        "checkpoint_ns": namespace,
        "__pregel_scratchpad": scratchpad,
        "__pregel_send": lambda writes: send([write for write in writes if write[0] != "__resume__"]),
        # These two resume a graph that the tool invokes.
        "__pregel_resuming": bool(resumed),
        "__pregel_resume_map": answers,
    }
    token = var_child_runnable_config.set(config | RunnableConfig(configurable=isolated))
    try:
        yield namespace
    finally:
        var_child_runnable_config.reset(token)


def interrupt_for_each(config: RunnableConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Raise one interrupt for each of `values`, by id. On resume, return the answers that were given, by id."""
    resume_map = config["configurable"].get("__pregel_resume_map") or {}
    if answers := {id: resume_map[id] for id in values if id in resume_map}:
        return answers
    if (answer := consume_resume_value(config)) is not None and len(values) == 1:
        return dict.fromkeys(values, answer)
    raise GraphInterrupt([Interrupt(value, id) for id, value in values.items()])


def consume_resume_value(config: RunnableConfig) -> Any:
    """Take the value of a `Command(resume=value)`, so that it cannot answer a later interrupt."""
    return config["configurable"]["__pregel_scratchpad"].get_null_resume(True)
