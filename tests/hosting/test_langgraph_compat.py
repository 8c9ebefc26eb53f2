"""The contract with each LangGraph internal that graph/langgraph_compat.py uses, on graphs with no agent in them."""

import asyncio
import re
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, interrupt

import loopwright
from loopwright.graph import langgraph_compat as compat
from loopwright.runtime.state import PrivateState

THREAD = {"configurable": {"thread_id": "thread"}}


class State(TypedDict, total=False):
    output: Any
    private: Annotated[Any, compat.PrivateChannel]


def compile_graph(*nodes, checkpointer=None):
    builder = StateGraph(State).add_sequence([(f"node_{index}", node) for index, node in enumerate(nodes)])
    return builder.add_edge(START, "node_0").compile(checkpointer)


def test_no_other_module_uses_langgraph_internals():
    internals = re.compile(r"__pregel|langgraph(\.\w+)*\._|langgraph\.pregel|branch:to:|var_child_runnable|tap_output")
    modules = [
        path.name for path in Path(loopwright.__file__).parent.rglob("*.py") if internals.search(path.read_text())
    ]
    assert modules == ["langgraph_compat.py"]


def test_private_write_reaches_the_next_node_and_no_stream():
    graph = compile_graph(
        lambda _, config: compat.write_private_state(config, PrivateState(run_id="hidden")),
        lambda state: {"output": len(compat.read_private_state(state).run_id)},
        checkpointer=InMemorySaver(),
    )
    graph = compat.convert_compiled_graph(graph, compat.MigratingGraph, {"private"})
    chunks = list(graph.stream({}, THREAD, stream_mode=["values", "updates", "debug"]))
    assert "hidden" not in repr(chunks)
    assert graph.get_state(THREAD).values == {"output": 6}


def test_migration_hook_sees_each_loaded_checkpoint():
    class Graph(compat.MigratingGraph):
        def _migrate_checkpoint(self, checkpoint):
            checkpoint["channel_values"]["output"] = "migrated"

    assert hasattr(CompiledStateGraph, "_migrate_checkpoint")
    graph = compile_graph(lambda _: {"output": 1}, lambda _: None, checkpointer=InMemorySaver())
    graph.invoke({}, THREAD, interrupt_before=["node_1"])
    assert "branch:to:node_1" in graph.checkpointer.get(THREAD)["channel_values"]
    assert compat.convert_compiled_graph(graph, Graph, ()).invoke(None, THREAD)["output"] == "migrated"


def test_route_without_a_reader_gets_its_nodes_output_and_can_read_the_state():
    def route(output, config):
        results.append((output, compat.read_updated_state(config)["messages"][0].text))
        return []

    results, output = [], {"messages": [("user", "Hi")]}
    builder = StateGraph(TypedDict("ChatState", {"messages": Annotated[list, add_messages], "private": Any}))
    builder.add_node("node", lambda _: output).add_edge(START, "node").add_conditional_edges(
        "node", RunnableLambda(route)
    )
    compat.disable_route_readers(graph := builder.compile(), RunnableLambda)
    graph.invoke({"private": "unread"})
    assert results == [(output, "Hi")]


def test_checkpointer_in_the_config_is_used():
    graph, saver = compile_graph(lambda _, config: {"output": compat.has_checkpointer(config)}), InMemorySaver()
    assert graph.invoke({}, compat.create_thread_config("thread", None))["output"] is False
    graph.invoke({}, compat.create_thread_config("thread", saver))
    assert saver.get(THREAD)["channel_values"]["output"] is True


def test_parent_task_is_found_in_the_ambient_config_unless_detached():
    def inspect_parent(_):
        task = compat.get_parent_task(compat.merge_ambient_config(None))
        with compat.detach_from_outer_graph():
            return {"output": (task, compat.get_parent_task(compat.merge_ambient_config(None)))}

    task, detached = compile_graph(inspect_parent).invoke({})["output"]
    assert (task.namespace.partition(":")[0], task.path[1], task.step, task.attempt) == ("node_0", "node_0", 1, 1)
    assert (task.invocation is not None, detached) == (True, None)


async def test_output_of_an_earlier_turn_is_recognized():
    async def check_output(state, config):
        results.append(
            await compat.is_from_earlier_turn("output", state.get("output"), config, compat.get_parent_task(config))
        )
        return {"output": len(results)}

    results, graph = [], compile_graph(check_output, check_output, checkpointer=InMemorySaver())
    await graph.ainvoke({"output": 0}, THREAD, durability="sync")
    await graph.ainvoke({}, THREAD, durability="sync")
    assert results[1:] == [False, True, False]


def test_stream_handlers_are_told_apart_from_tracers():
    def inspect_callbacks(_, config):
        hidden = compat.hide_calls_from_streams(config)
        results.append((*map(compat.streams_messages, (config, hidden)), bool(compat.get_call_callbacks(config))))

    results, graph = [], compile_graph(inspect_callbacks)
    list(graph.stream({}, stream_mode="messages"))
    graph.invoke({}, {"callbacks": [BaseCallbackHandler()]})
    assert results == [(True, False, False), (False, False, True)]


def test_custom_stream_of_a_parent_is_detected():
    results = []
    graph = compile_graph(compile_graph(lambda _, config: results.append(compat.parent_streams_custom(config))))
    for mode in "custom", "values":
        list(graph.stream({}, stream_mode=mode, subgraphs=True))
    assert results == [True, False]


async def test_isolated_call_has_its_own_resume_values():
    async def call_twice(_, config):
        with compat.isolate_tool_call(config, "key", None) as namespace:
            try:
                interrupt("question")
            except GraphInterrupt as raised:
                answers = {raised.args[0][0].id: "answer"}
        with compat.isolate_tool_call(config, "key", {"namespace": namespace, "answers": answers}):
            return {"output": await asyncio.to_thread(interrupt, "question")}

    assert (await compile_graph(call_twice, checkpointer=InMemorySaver()).ainvoke({}, THREAD))["output"] == "answer"


def test_one_task_raises_several_interrupts_and_reads_their_answers():
    for values, resume in ({"a" * 32: 1, "b" * 32: 2}, {"b" * 32: "yes"}), ({"b" * 32: 2}, "yes"):
        graph = compile_graph(
            lambda _, config, values=values: {"output": compat.interrupt_for_each(config, values)},
            checkpointer=InMemorySaver(),
        )
        assert {request.id: request.value for request in graph.invoke({}, THREAD)["__interrupt__"]} == values
        assert graph.invoke(Command(resume=resume), THREAD)["output"] == {"b" * 32: "yes"}
