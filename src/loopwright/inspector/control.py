"""Starts, resumes and cancels runs. They execute in the background, and pages poll their storage."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from anyio import from_thread
from langgraph_sdk import get_client
from langgraph_sdk.errors import APIError

from loopwright.agent import Agent, check_run_provider
from loopwright.core.errors import AgentError, ConfigError, RunError
from loopwright.governance.approvals import build_interrupt_value, build_resume_value
from loopwright.graph.runner import cancel_stored_run
from loopwright.inspector.project import AgentFile, StoredRun
from loopwright.inspector.request_context import RequestContext
from loopwright.storage import Storage
from loopwright.utils.concurrency import submit_coroutine
from loopwright.utils.json_values import stringify_large_integers

logger = logging.getLogger("loopwright")

FIRST_EVENT_TIMEOUT_SECONDS = 10


def start_run(file: AgentFile, input: Any, **options: Any) -> str:
    """Start a run in the background and return its id."""
    if file.storage is None:
        raise ConfigError(file.error or "This agent stores no runs, so it cannot be tried here.")
    run_id = str(uuid4())
    _launch_run(file, file.storage, run_id, lambda agent: agent.arun(input, run_id=run_id, **options))
    return run_id


def get_resume_blocker(context: RequestContext, run: StoredRun) -> str | None:
    """Return why the Inspector cannot resume `run`, and where to resume it instead. None if it can."""
    record = run.record
    if record.parent_id:
        return "This is a sub-agent's run. Resume its root run."
    if record.host is None:
        if _find_agent_file(context, run):
            return None
        if record.source:
            return f"Its agent file, {record.source}, is not in this project. Resume it with `loopwright resume`."
        return "Its agent was set up in Python. Resume it there, with `agent.resume`."
    thread = record.host["thread_id"]
    if not thread:
        return "It ran on a server or in a parent graph, with no thread to resume it from."
    if not record.host["assistant_id"]:
        return f"It ran in a parent graph. Resume that graph, on thread {thread}."
    if record.status != "paused":
        return f"It belongs to a server. Resume it there, on thread {thread}."
    if not context.in_server:
        return f"It belongs to a server. Decide in the Inspector of `loopwright serve`, or on thread {thread}."
    return None


def resume_run(context: RequestContext, run: StoredRun, decisions: list[dict[str, Any]] | None, **limits: Any) -> None:
    """`limits` are the `extra_iterations` and `budget` that continue a halted run."""
    if reason := get_resume_blocker(context, run):
        raise RunError(reason)

    async def resume_agent(agent: Agent) -> None:
        await asyncio.to_thread(check_run_provider, agent, run.record.id)
        await agent.aresume(run.record.id, decisions, **limits)

    # A refused decision emits events too, before its error is raised.
    if file := _find_agent_file(context, run):
        _launch_run(file, run.storage, run.record.id, resume_agent, ["approval_decided"] if decisions else None)
        return
    last_seq = run.storage.runs.get_last_seq(run.record.id)
    thread_id, server_run_id = from_thread.run(_resume_server_thread, run, decisions)
    events = _wait_for_events(run.storage, run.record.id, last_seq, ["approval_decided", "run_finished"], lambda: False)
    if events and events[0]["type"] == "run_finished":
        from_thread.run(_raise_decision_error, thread_id, server_run_id)


def cancel_run(context: RequestContext, run: StoredRun) -> None:
    record, storage = run.record, run.storage
    if record.status == "finished":
        return
    if record.parent_id:
        raise RunError("This is a sub-agent's run. Cancel its root run.")
    storage.runs.request_cancel(record.id)
    if storage.get_run_state(record) == "running":
        return  # The process that executes the run polls for the request.
    if run.pending and record.host and not get_resume_blocker(context, run):
        # Only a resume ends the thread's interrupt. The run then sees the request, before it applies any decision.
        with suppress(RunError):
            resume_run(context, run, [{"id": request["id"], "type": "reject"} for request in run.pending])
            return
    if file := _find_agent_file(context, run):  # Through the agent, the run also gets a summary and a memory turn.
        with suppress(ConfigError, RunError), Agent.from_file(file.path, storage=storage.url, api_key=None) as agent:
            agent.cancel(record.id)
            return
    cancel_stored_run(storage, record.id)


def _find_agent_file(context: RequestContext, run: StoredRun) -> AgentFile | None:
    """Return the file to resume `run` from. Loading one executes code, so only the project's files qualify."""
    if run.record.host is not None or not run.record.source:
        return None
    return context.project.get_agent_file(Path(run.record.source))


def _launch_run(
    file: AgentFile,
    storage: Storage,
    run_id: str,
    operation: Callable[[Agent], Awaitable[object]],
    event_types: list[str] | None = None,
) -> None:
    """Return after an event of `event_types` (default: any). An earlier error is raised, for the page to show."""

    async def execute_run(agent: Agent) -> None:
        try:
            await operation(agent)
        except Exception as error:
            if not (isinstance(error, AgentError) and error.result):  # A failed run stores its error in its record.
                logger.warning("Run %s stopped: %s", run_id, error)
                raise
        finally:
            await asyncio.to_thread(agent.close)

    with file.redact_environment():
        last_seq = storage.runs.get_last_seq(run_id)
        future = submit_coroutine(execute_run(Agent.from_file(file.path, storage=storage.url)))
        _wait_for_events(storage, run_id, last_seq, event_types, future.done)
        if future.done():
            future.result()


def _wait_for_events(
    storage: Storage, run_id: str, last_seq: int, types: list[str] | None, has_ended: Callable[[], bool]
) -> list[dict[str, Any]]:
    deadline = time.monotonic() + FIRST_EVENT_TIMEOUT_SECONDS
    while not (events := storage.runs.list_events(run_id, after=last_seq, types=types)):
        if has_ended() or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return events


async def _raise_decision_error(thread_id: str, server_run_id: str) -> None:
    """On a server, a refused decision interrupts the thread again, with the reason in the interrupt."""
    with suppress(APIError):
        async with get_client(api_key=None) as client:
            await client.runs.join(thread_id, server_run_id)
            for interrupt in (await client.threads.get_state(thread_id))["interrupts"]:
                if isinstance(value := interrupt["value"], dict) and "action_requests" in value and "error" in value:
                    raise RunError(value["error"])


async def _resume_server_thread(run: StoredRun, decisions: list[dict[str, Any]] | None) -> tuple[str, str]:
    """Resume a run on the LangGraph server, and return its thread id and run id there. Call on the server's loop."""
    host = run.record.host or {}
    try:  # The client puts both ids in a URL path, and its requests skip the server's authentication.
        thread_id, assistant_id = (str(UUID(host[name])) for name in ("thread_id", "assistant_id"))
    except ValueError:
        raise RunError(f"The run's thread_id and assistant_id must be UUIDs, but its host is {host}.") from None
    action_requests = build_interrupt_value(stringify_large_integers(run.pending))["action_requests"]
    answers = build_resume_value(decisions, run.pending)
    try:
        async with get_client(api_key=None) as client:
            state = await client.threads.get_state(thread_id)
            resume_values = {
                interrupt["id"]: answers.get(interrupt["id"]) or {"decisions": decisions}
                for interrupt in state["interrupts"]
                if interrupt["id"] in answers
                or (
                    isinstance(interrupt["value"], dict)
                    and interrupt["value"].get("action_requests") == action_requests
                )
            }
            if not resume_values:
                raise RunError(f"Thread {thread_id} no longer waits for this decision. Cancel the run.")
            server_run = await client.runs.create(
                thread_id, assistant_id, command={"resume": resume_values}, multitask_strategy="reject"
            )
            return thread_id, server_run["run_id"]
    except APIError as error:
        raise RunError(f"This server could not resume thread {thread_id}: {error}") from None
