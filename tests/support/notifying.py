"""An agent with an `approval_notifier`, and a run of it that is killed around the notification."""

import os
import signal
from pathlib import Path

from loopwright import Agent, ToolContext, tool
from loopwright.graph.tool_pipeline.pipeline import ToolPipeline
from loopwright.testing import ScriptedModel, call
from support.bank import script_by_index


@tool(side_effect="destructive")
def refund(amount: int) -> str:
    """Refund an amount."""
    return "refunded"


@tool(side_effect="write")
def add_note() -> str:
    """Add a note."""
    return "noted"


def create_agent(notifier, *replies, **settings):
    model = ScriptedModel([script_by_index(*(replies or [call("refund", amount=5), call("add_note")]), "Done.")])
    defaults = {"name": "clerk", "instructions": "Help.", "tools": [refund, add_note], "model": model}
    return Agent(**defaults | settings, approval_notifier=notifier)


def record_key(context: ToolContext) -> None:
    with Path("keys").open("a") as file:
        print(context.idempotency_key, file=file)


def run_until_killed(moment, is_idempotent):
    def kill_process(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def record_and_kill(context: ToolContext) -> None:
        record_key(context)
        if moment == "during":
            kill_process()

    async def notify_and_kill(pipeline, notify=ToolPipeline.notify_approvers):
        if moment != "before":
            await notify(pipeline)
        kill_process()

    ToolPipeline.notify_approvers = notify_and_kill
    create_agent(tool(record_and_kill, idempotent=is_idempotent)).run("Go", run_id="job")
