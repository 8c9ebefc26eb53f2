"""The sync API, from wherever a program may call it."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import pytest

from loopwright import ConfigError, ToolContext, tool
from loopwright.testing import call
from support.scripted import create_scripted_agent

PROGRAM = """
import asyncio, os, signal, sys
from loopwright import Agent
from loopwright.testing import ScriptedModel, call

async def hang() -> None:
    await asyncio.Event().wait()

model = ScriptedModel([lambda messages: call("hang") if messages[-1].text == "Hang" else "Ok."])
agent = Agent(instructions="Help.", name="a", memory_key="k", model=model, tools=[hang])
"""


def run_program(lines):
    """Run PROGRAM followed by `lines`, assert a clean exit, and return the words of its stdout."""
    command = [sys.executable, "-W", "error", "-W", "ignore:This process", "-c", PROGRAM + lines]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def create_echo_agent():
    return create_scripted_agent(lambda messages: messages[-1].text)


def test_threads_share_one_agent():
    agent, inputs = create_echo_agent(), [f"input {n}" for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert [result.output for result in pool.map(agent.run, inputs)] == inputs


async def test_run_works_inside_a_running_loop():
    assert create_echo_agent().run("Hello").output == "Hello"


def test_a_tool_may_run_an_agent_but_not_block_the_loop_on_one():
    inner = create_echo_agent()

    def run_in_thread() -> str:
        return inner.run("run_in_thread").output

    async def run_awaited() -> str:
        return (await inner.arun("run_awaited")).output

    async def run_blocking() -> str:
        return inner.run("run_blocking").output

    agent = create_scripted_agent(
        [call("run_in_thread"), call("run_awaited"), call("run_blocking")],
        "Ok.",
        tools=[run_in_thread, run_awaited, run_blocking],
    )
    first, second, third = agent.run().tool_results()
    assert (first.result, second.result) == ("run_in_thread", "run_awaited")
    assert "Await arun()" in third.error


@pytest.mark.parametrize("error", [ValueError, SystemExit])
@pytest.mark.parametrize("event_type", ["text_delta", "tool_finished"])
def test_an_exception_in_on_event_cancels_the_run_and_then_reaches_the_caller(event_type, error):
    def on_event(event):
        if event.type == event_type:
            raise error

    post = tool(lambda: "sent", name="post", side_effect="write", require_usage=True)
    agent = create_scripted_agent("Too early.", call("post"), "Done.", tools=[post])
    with pytest.raises(error):
        agent.run(run_id="r", on_event=on_event)
    result = agent.run(run_id="r")
    assert (result.halted, result.tool_calls) == ("cancelled", int(event_type == "tool_finished"))


def test_a_user_id_of_any_type_reaches_a_write_as_text():
    def post(context: ToolContext) -> str:
        return context.user

    result = create_scripted_agent(call("post"), "Ok.", tools=[post]).run(user=PurePosixPath("staff/ann"))
    assert result.tool_results()[0].result == "staff/ann"


def test_an_async_on_event_is_refused():
    with pytest.raises(ConfigError, match="astream"):
        create_scripted_agent().run(on_event=asyncio.Queue().put)


def test_a_stream_abandoned_at_exit_is_cancelled_without_stderr_output():
    run_program('events = agent.stream("Hang", run_id="r")\nwhile next(events).type != "tool_started": pass')
    assert create_scripted_agent(name="a").run(run_id="r").halted == "cancelled"


@pytest.mark.skipif(sys.platform == "win32", reason="Needs fork and signals")
def test_an_agent_works_after_ctrl_c_and_on_both_sides_of_a_fork():
    lines = """
try:
    agent.run("Hang", run_id="r", on_event=lambda e: e.type == "tool_started" and os.kill(os.getpid(), signal.SIGINT))
except KeyboardInterrupt:
    print(agent.run(run_id="r").halted, flush=True)
if child := os.fork():
    os.waitpid(child, 0)
print(agent.run("Go").memory["turns"])
"""
    assert run_program(lines) == ["cancelled", "1", "2"]
