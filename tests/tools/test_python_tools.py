from __future__ import annotations

import asyncio
import importlib
import json
import sqlite3
import subprocess
import sys
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial, wraps
from typing import Annotated, Literal

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, Tool, ToolException
from langchain_core.tools import tool as langchain_tool
from langgraph.errors import GraphBubbleUp
from langgraph.graph import StateGraph
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.types import Command
from pydantic import BaseModel, ConfigDict, Field, field_validator

from loopwright import Agent, ConfigError, ToolContext, ToolError, tool
from loopwright.testing import ScriptedModel, call
from loopwright.tools.python import build_python_tool
from loopwright.utils.importing import import_object
from support.one_call import observe_call

CONTEXT = ToolContext("run")


class Level(Enum):
    LOW = "low"


class Ticket(BaseModel):
    model_config = ConfigDict(strict=True)
    title: str
    due: date

    @field_validator("title")
    @classmethod
    def _reject_uppercase(cls, title):
        if title.isupper():
            raise ValueError("do not shout")
        return title


@dataclass
class Point:
    x: int


class Tree(BaseModel):
    children: list[Tree] = []


@pytest.mark.parametrize(
    "docstring",
    [
        "Find players.\n\nArgs:\n    name (str): Part of\n        the name.\n",
        "Find players.\n\n:param name: Part of the name.\n",
        "Find players.\n\nParameters\n----------\nname : str\n    Part of the name.\n",
    ],
)
def test_schema_comes_from_signature_and_docstring(docstring):
    def find(name: str, context: ToolContext, order: Literal["new", "old"] = "new", limit: int = Field(5, le=9)): ...

    find.__doc__ = docstring
    built_tool = build_python_tool(find)
    assert (built_tool.name, built_tool.description) == ("find", "Find players.")
    assert built_tool.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["name"],
        "properties": {
            "name": {"type": "string", "description": "Part of the name."},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
            "limit": {"type": "integer", "maximum": 9, "default": 5},
        },
    }


def test_arguments_arrive_as_the_annotated_types():
    received = []

    def file(ticket: Ticket, at: Point, /, level: Level, tree: Tree, model_config: set[int], size: int = Field(3)):
        received.extend([ticket, at, level, tree, model_config, size])

    ticket = {"title": "a", "due": "2024-01-02"}
    observe_call(
        file, {"ticket": ticket, "at": {"x": 1}, "level": "low", "tree": {"children": [{}]}, "model_config": [1]}
    )
    assert received == [Ticket(title="a", due=date(2024, 1, 2)), Point(1), Level.LOW, Tree(children=[Tree()]), {1}, 3]


def test_pydantic_validator_error_omits_the_value():
    def file(ticket: Ticket):
        pytest.fail("ran")

    observation = observe_call(file, {"ticket": {"title": "HELP", "due": "2024-01-02"}})
    assert "ticket.title" in observation and "do not shout" in observation and "HELP" not in observation


def test_the_context_comes_from_the_run():
    async def whoami(context: ToolContext | None = None):
        return [context.user, context.variables["team"]]

    assert observe_call(whoami, run={"user": "ann", "variables": {"team": "risk"}}) == '["ann","risk"]'


def log_calls(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Calculator:
    def double(self, n: int):
        return 2 * n

    async def __call__(self, n: int):
        return 2 * n


@log_calls
async def decorated(n: int):
    return 2 * n


@pytest.mark.parametrize(
    "function",
    [Calculator().double, Calculator(), decorated, lambda n: 2 * n, partial(lambda by, n: by * n, 2)],
)
def test_any_callable_is_a_tool(function):
    assert observe_call(tool(function, name="double"), {"n": 21}, name="double") == "42"


async def test_partial_keywords_are_hidden_and_cannot_be_overridden():
    def search(query: str, api_key: str, **filters):
        """Search."""
        return [query, api_key, filters]

    built_tool = build_python_tool(partial(search, api_key="hunter2"))
    assert (built_tool.name, built_tool.description) == ("search", "Search.")
    assert "api_key" not in json.dumps(built_tool.parameters)
    assert await built_tool.call({"query": "a", "lang": "en"}, CONTEXT) == ["a", "hunter2", {"lang": "en"}]
    with pytest.raises(ToolError, match="api_key"):
        await built_tool.call({"query": "a", "api_key": "mine"}, CONTEXT)


def test_non_json_parameter_keeps_its_default():
    lock = threading.Event()

    def check(n: int, event: threading.Event = lock):
        return event is lock

    assert list(build_python_tool(check).parameters["properties"]) == ["n"]
    assert observe_call(check, {"n": 1}) == "true"


def takes_a_connection(database: sqlite3.Connection): ...
def takes_an_unknown(order: Missing): ...  # noqa: F821
def takes_many(*names: str): ...


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (takes_a_connection, '"database".*functools.partial'),
        (takes_an_unknown, '"order".*Missing'),
        (takes_many, r"\*names.*list"),
        (Calculator, "not the class Calculator"),
    ],
)
def test_invalid_tool_is_rejected_before_any_run(source, message):
    with pytest.raises(ConfigError, match=message):
        Agent(instructions="Work.", model=ScriptedModel([]), tools=[source])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [KeyError("id"), SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), ValueError("no " * 10**6)]
)
def test_exception_fails_the_call_and_the_run_continues(error, is_async):
    def fail():
        raise error

    async def fail_async():
        raise error

    observation = observe_call(fail_async if is_async else fail)
    assert type(error).__name__ in observation and len(observation) < 2500


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [(ValueError(), False), (StopIteration(), False), (TimeoutError(), True), (ConnectionResetError(), True)],
)
async def test_only_network_errors_are_transient(error, is_transient):
    def fail():
        raise error

    with pytest.raises(ToolError) as raised:
        await build_python_tool(fail).call({}, CONTEXT)
    assert (raised.value.passing, raised.value.may_have_run) == (is_transient, is_transient)


@pytest.mark.parametrize("error", [ToolError("unsure", may_have_run=True), GraphBubbleUp()])
async def test_tool_error_and_interrupt_propagate_unchanged(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        await build_python_tool(fail).call({}, CONTEXT)
    assert raised.value is error


def test_generators_and_cursors_are_drained_on_their_own_thread():
    def rows():
        return sqlite3.connect(":memory:").execute("select 1 union select 2")

    async def pages():
        yield 1
        yield 2

    assert (observe_call(rows), observe_call(pages)) == ("[[1],[2]]", "[1,2]")


async def test_sync_tools_see_the_callers_context_variables_and_reuse_a_thread():
    tenant = ContextVar("tenant")
    built_tool = build_python_tool(lambda: (tenant.get(), threading.current_thread()))
    threads = set()
    for name in "abcde":
        tenant.set(name)
        received, thread = await built_tool.call({}, CONTEXT)
        assert received == name
        threads.add(thread)
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_hung_tools_neither_block_other_runs_nor_hang_the_exit():
    program = """
import threading
from langchain_core.tools import StructuredTool
from loopwright import Agent, tool
from loopwright.testing import ScriptedModel, call

def hang(n: int):
    threading.Event().wait()

for source in (hang, StructuredTool.from_function(hang, description="Hang.", handle_tool_error=True)):
    model = ScriptedModel([[call("hang", n=n) for n in range(60)], call("quick"), "done"])
    tools = [tool(source, side_effect="read", timeout=0.3, retries=0), tool(lambda: "answered", name="quick")]
    Agent(instructions="Work.", model=model, tools=tools, storage=None).run("go")
    print(model.requests[-1][-1].content)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (process.stdout.split(), process.stderr) == (["answered", "answered"], "")


# LangChain tools


@langchain_tool
async def add(a: int, b: int = 2) -> dict:
    """Add."""
    return {"sum": a + b}


@langchain_tool(response_format="content_and_artifact")
def chart(a: int):
    """Draw."""
    return "a chart", b"pixels"


@langchain_tool
def configured(a: int, config: RunnableConfig):
    """Read the config."""
    return {"has_config": "configurable" in config}


class Greeter(BaseTool):
    name: str = "greet"
    description: str = "Greet."

    def _run(self, a: int, run_manager=None):
        return f"hello {a}"


BY_JSON_SCHEMA = StructuredTool(
    name="echo", description="Echo.", args_schema={"properties": {"a": {"type": "integer"}}}, func=lambda **given: given
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (add, '{"sum":3}'),
        (chart, "a chart"),
        (configured, '{"has_config":true}'),
        (Greeter(), "hello 1"),
        (BY_JSON_SCHEMA, '{"a":1}'),
    ],
)
def test_each_kind_of_langchain_tool_works(source, expected):
    assert observe_call(source, {"a": 1}) == expected


def test_a_single_input_langchain_tool_works():
    assert observe_call(Tool("shout", str.upper, "Shout."), {"tool_input": "hi"}) == "HI"


def test_injected_arguments_come_from_the_host():
    @langchain_tool
    def audit(
        note: str,
        tenant: Annotated[str, InjectedToolArg],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
        context: ToolContext,
    ):
        """Audit."""
        return [note, tenant, context.user, bool(call_id) and runtime.tool_call_id == call_id]

    assert list(build_python_tool(audit).parameters["properties"]) == ["note"]
    observation = observe_call(audit, {"note": "n"}, run={"user": "ann", "variables": {"tenant": "acme"}})
    assert json.loads(observation) == ["n", "acme", "ann", True]


async def test_langchain_tool_receives_graph_state_and_call_id():
    @langchain_tool
    def read_state(
        state: Annotated[dict, InjectedState],
        messages: Annotated[list, InjectedState("messages")],
        runtime: ToolRuntime,
        plan: Annotated[str, InjectedState("plan")] = "free",
    ):
        """Read the state."""
        return [state, messages, runtime.state, plan, runtime.tool_call_id]

    built_tool, state = build_python_tool(read_state), {"messages": ["hi"]}
    context = ToolContext("run", idempotency_key="key", graph_state=state, tool_call_id="call_1")

    async def call_tool(_):
        return {"result": await built_tool.call({"messages": ["from the model"]}, context)}

    graph = StateGraph(dict).add_node(call_tool).set_entry_point("call_tool").compile()
    assert built_tool.parameters["properties"] == {}
    assert await graph.ainvoke({}) == {"result": [state, ["hi"], state, "free", "call_1"]}
    with pytest.raises(ToolError, match='"messages" needs the state field "messages"'):
        await built_tool.call({}, CONTEXT)


async def test_parent_command_is_returned_unchanged():
    def build_handoff(call_id):
        return Command(graph=Command.PARENT, goto="bob", update={"messages": [ToolMessage("ok", tool_call_id=call_id)]})

    @langchain_tool
    def transfer(call_id: Annotated[str, InjectedToolCallId]):
        """Transfer to Bob."""
        return build_handoff(call_id)

    def transfer_plain(context: ToolContext):
        return build_handoff(context.tool_call_id)

    context = ToolContext("run", idempotency_key="key", tool_call_id="call_1")
    for source in (transfer, transfer_plain):
        assert await build_python_tool(source).call({}, context) == build_handoff("call_1")


@pytest.mark.parametrize(("handler", "message"), [(False, "no stock"), (True, "no stock"), ("try later", "try later")])
async def test_handled_tool_exception_is_still_a_failure(handler, message):
    def order():
        raise ToolException("no stock")

    built_tool = build_python_tool(StructuredTool.from_function(order, description="Order.", handle_tool_error=handler))
    with pytest.raises(ToolError, match=f"^{message}$"):
        await built_tool.call({}, CONTEXT)


def test_callbacks_receive_langchain_tool_calls():
    outputs = []

    class Listener(BaseCallbackHandler):
        def on_tool_end(self, output, **_):
            outputs.append(output)

    agent = Agent(instructions="Work.", model=ScriptedModel([call("add", a=1), "done"]), tools=[add], storage=None)
    agent.graph.invoke({"input": "go"}, {"callbacks": [Listener()]})
    assert {"sum": 3} in outputs


# python: references


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


RISK = """
import settings
from tools import names
from .names import NAME

def score():
    import tools.late
    return [settings.NAME, names.NAME, NAME, tools.late.NAME]
"""


@pytest.mark.parametrize("package", [{}, {"tools/__init__.py": ""}])
def test_two_projects_import_their_own_tools_package(project, package):
    agents = {}
    for name in "ab":
        modules = dict.fromkeys(["settings.py", "tools/names.py", "tools/late.py"], f"NAME = {name!r}")
        file = "instructions: Work.\ntools: [{python: 'tools.risk:score', return_directly: true}]"
        write_files(project / name, {**package, **modules, "tools/risk.py": RISK, "agent.yaml": file})
        agents[name] = Agent.from_file(project / name / "agent.yaml", model=ScriptedModel([call("score")]))
    assert {name: agent.run("go").output for name, agent in agents.items()} == {"a": ["a"] * 4, "b": ["b"] * 4}


@pytest.mark.parametrize("package", [{}, {"shop/__init__.py": ""}])
def test_already_imported_module_is_not_loaded_twice(project, monkeypatch, package):
    first, second = (write_files(project / name, {**package, "shop/cart.py": "items = []"}) for name in "ab")
    monkeypatch.syspath_prepend(first)
    try:
        items = importlib.import_module("shop.cart").items
        assert import_object("shop.cart:items", first) is items
        assert import_object("./shop/cart.py:items", first) is items
        assert import_object("shop.cart:items", second) is not items
    finally:
        del sys.modules["shop"], sys.modules["shop.cart"]


def test_data_directory_does_not_shadow_an_installed_package(project):
    write_files(project, {"pydantic/notes.txt": "", "mine.py": "from pydantic import BaseModel"})
    assert import_object("mine:BaseModel", project) is import_object("pydantic:BaseModel", project) is BaseModel


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("tools.risk", 'like "tools.risk:score"'),
        ("tools.risc:score", 'no module "tools.risc".*Did you mean "risk"'),
        ("tools.risk:scor", 'has no "scor". Did you mean "score"'),
        ("tools.needy:score", r"needy.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("tools.typo:score", r"SyntaxError.*typo.py, line 1"),
        ("tools.quits:score", r"quits.py:1: SystemExit"),
    ],
)
def test_invalid_reference_error_gives_cause_and_location(project, reference, message):
    files = {"risk": "def score(): ...", "needy": "\nimport absent", "typo": "def (", "quits": "raise SystemExit(1)"}
    write_files(project, {f"tools/{name}.py": text for name, text in files.items()})
    with pytest.raises(ConfigError, match=message):
        import_object(reference, project)


@pytest.mark.parametrize(
    ("errors", "expected_calls", "expected_status"),
    [
        ([ToolError("busy", passing=True)] * 2, 3, "ok"),
        ([ToolError("busy", passing=True)] * 3, 3, "failed"),
        ([ToolError("busy", passing=True, retry_after=3600)], 1, "failed"),
        ([ToolError("busy", passing=True), ToolError("invalid")], 2, "failed"),
        ([ToolError("reset", passing=True, may_have_run=True), ToolError("invalid")], 2, "unknown"),
    ],
)
def test_idempotent_write_is_retried_within_its_limits(errors, expected_calls, expected_status):
    keys = []

    @tool(side_effect="write", idempotent=True)
    def pay(context: ToolContext):
        keys.append(context.idempotency_key)
        if len(keys) <= len(errors):
            raise errors[len(keys) - 1]

    with Agent(instructions="Work.", model=ScriptedModel([call("pay"), "done"]), tools=[pay]) as agent:
        assert agent.run("go").tool_results()[0].status == expected_status
    assert keys == keys[:1] * expected_calls


class PaymentTool(BaseTool):
    name: str = "pay"
    description: str = "Pay."
    call_count: int = 0

    def _run(self, times_out: bool):
        self.call_count += 1
        raise ToolException("not confirmed") from (TimeoutError() if times_out else None)


class AsyncPaymentTool(PaymentTool):
    async def _arun(self, times_out: bool):
        return self._run(times_out)


@pytest.mark.parametrize("tool_class", [PaymentTool, AsyncPaymentTool])
@pytest.mark.parametrize("handler", [True, "not confirmed", str])
@pytest.mark.parametrize(("times_out", "expected_count"), [(True, 1), (False, 2)])
def test_write_is_not_repeated_after_a_handled_timeout(tool_class, handler, times_out, expected_count):
    source = tool_class(handle_tool_error=handler)
    model = ScriptedModel([call("pay", times_out=times_out), call("pay", times_out=times_out), "done"])
    result = Agent(instructions="Pay.", model=model, tools=[tool(source, side_effect="write")]).run("go")
    assert (source.call_count, bool(result.pending)) == (expected_count, times_out)
    assert "not confirmed" in model.requests[1][-1].text
