"""Renders events, pending requests and results as text, for live and stored runs alike."""

import json
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from loopwright.cli import terminal
from loopwright.cli.terminal import escape_text, format_command, format_count, format_line, print_note, stderr, stdout
from loopwright.core import events
from loopwright.core.result import FAILURES, Result
from loopwright.runtime.expiry import is_expired
from loopwright.utils.formatting import format_cost, format_decision, format_duration, get_request_kind
from loopwright.utils.json_values import escape_control_characters

Request = dict[str, Any]
"""An entry of `Result.pending`."""

_CALL_STATUSES = {
    "ok": ("✓", "green", ""),
    "repeated": ("✓", "green", "already done"),
    "dry_run": ("○", "cyan", "dry run, not made"),
    "not_run": ("○", "yellow", "not run"),
    "unknown": ("?", "yellow", "outcome unknown"),
    "failed": ("✗", "red", "failed"),
    "denied": ("✗", "red", "denied"),
    "rejected": ("✗", "red", "rejected"),
}


class EventRenderer:
    """Renders an event as at most one line. `verbose` adds the model's turns, the pauses and the root run's summary."""

    def __init__(self, pending: Sequence[Request] = (), *, verbose: bool = False) -> None:
        self._verbose = verbose
        self._depths: dict[str, int] = {}
        self._started_calls: set[tuple[str, str]] = set()
        self._pending = list(pending)

    def render_event(self, event: events.Event) -> Text | None:
        depth = self._depths.get(event.parent_run_id, 0) + 1 if event.parent_run_id else 0
        self._depths[event.run_id] = depth
        if isinstance(event, events.ApprovalRequested):
            self._pending = event.pending
        body = self._render_body(event)
        if body is None:
            return None
        margin = Text("  │ " * depth, "dim")
        if isinstance(event, events.RunStarted | events.RunFinished):
            return Text.assemble(margin, body)
        # Sub-agents may run concurrently, so each of their lines names its agent.
        return Text.assemble(margin, "  ", (f"{format_line(event.agent)} " if depth else "", "dim"), body)

    def _render_body(self, event: events.Event) -> Text | None:
        match event:
            case events.RunStarted():
                details = [f"{event.model} on {event.provider}", "dry run" if event.dry_run else ""]
                details.append(event.input if self._verbose else "")
                return _render_step("●", "cyan", event.agent, *details, style="bold")
            case events.ModelFinished(error=str(error)):
                return _render_step("!", "yellow", "No usable reply", error)
            case events.ModelFinished() if self._verbose:
                reply = event.text or ", ".join(call["name"] for call in event.calls)
                return _render_step("◆", "magenta", "model", format_duration(event.duration_ms / 1000), reply)
            case events.ModelFinished() if event.calls and event.text and event.text.strip():
                return Text(format_line(event.text), "italic dim")
            case events.ToolStarted():
                self._started_calls.add((event.run_id, event.call_id))
                return _render_step("→", "cyan", event.name, event.message, _format_arguments(event.arguments))
            case events.ToolFinished():
                symbol, color, status = _CALL_STATUSES[event.status]
                has_run = (event.run_id, event.call_id) in self._started_calls
                detail = format_duration(event.duration_ms / 1000) if has_run else _format_arguments(event.arguments)
                return _render_step(symbol, color, event.name, status, detail, event.observation)
            case events.ApprovalRequested() if self._verbose:
                names = ", ".join(request["name"] for request in event.pending)
                return _render_step("‖", "yellow", f"Asked for {_describe_pause(event.pending)}", names)
            case events.ApprovalDecided():
                labels = (
                    f"{decision['name']} {format_decision(decision, self._pending)}" for decision in event.decisions
                )
                return _render_step("▸", "cyan", "Decided", ", ".join(labels))
            case events.WarningSent():
                return _render_step("!", "yellow", "Warned the model", event.message)
            case events.OutputRejected():
                return _render_step("!", "yellow", "Answer refused", event.reason)
            case events.RunFinished() if event.parent_run_id or self._verbose:
                return render_summary(event.result, event.agent if event.parent_run_id else "")
        return None


class ProgressDisplay:
    """Prints a live run's steps on stderr and, on a terminal, a status line with the current activity.

    Streamed text appears only on the status line, which is transient, since the model may still withdraw it.
    """

    def __init__(self, run_id: str | None, pending: Sequence[Request]) -> None:
        self.run_id = run_id
        self._renderer = EventRenderer(pending)
        self._activity = ""
        self._streamed_text = ""
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=stderr, transient=True, refresh_per_second=10, get_renderable=self._render_status)

    def close(self) -> None:
        self._live.stop()

    def handle_event(self, event: events.Event) -> None:
        if event.parent_run_id is None:
            self.run_id = event.run_id
        match event:
            case events.TextDelta():
                self._streamed_text = (self._streamed_text + event.text)[-400:]
            case events.ModelStarted() | events.TextWithdrawn():
                self._activity, self._streamed_text = "Thinking", ""
            case events.ToolStarted():
                self._activity, self._streamed_text = event.message or f"Running {event.name}", ""
        # Not before the first event: a local model's download draws its own progress bar.
        if stderr.is_interactive and not self._live.is_started:
            self._live.start()
        if line := self._renderer.render_event(event):
            stderr.print(terminal.crop_line(stderr, line))

    def _render_status(self) -> Spinner:
        width = max(stderr.width - 4, 10)
        line = Text(format_line(self._streamed_text, 400)[-width:] or format_line(self._activity), "dim")
        line.truncate(width)
        self._spinner.update(text=line)
        return self._spinner


def render_request(request: Request) -> Text:
    """Nothing is truncated or invisible, so the user decides on exactly the arguments that the tool receives."""
    text = Text.assemble(("\n? ", "bold yellow"), (format_line(request["name"]), "bold"))
    kind = get_request_kind(request)
    text.append(f"\n  {escape_control_characters(request['description'])}", "" if kind == "question" else "dim")
    for name, value in request["args"].items():
        text.append(f"\n    {escape_control_characters(name)}: ", "cyan").append(format_exact_json(value))
    if is_expired(request):
        text.append(f"\n  It expired at {request['expires_at']}, and can no longer be approved.", "red")
    elif "expires_at" in request:
        text.append(f"\n  It expires at {request['expires_at']}.", "dim")
    return text


def render_summary(result: Result, agent_name: str = "") -> Text:
    """Render a run's status and usage on one line."""
    if result.halted is None:
        symbol, color, status = ("?", "yellow", "Doubtful write") if result.doubtful else ("✓", "green", "Complete")
    elif result.pending:
        symbol, color, status = "‖", "yellow", f"Awaiting {_describe_pause(result.pending)}"
    elif result.halted.startswith("awaiting_"):  # `hide_step_details` removes a sub-agent's `pending`.
        symbol, color, status = "‖", "yellow", result.halted.replace("_", " ").capitalize()
    elif result.halted in FAILURES:
        symbol, color, status = "✗", "red", f"Failed ({result.halted})"
    else:
        symbol, color, status = "■", "yellow", f"Halted ({result.halted})"
    usage, turn_count = result.usage, result.memory and result.memory["turns"]
    details = [
        format_count(result.ai_calls, "model call"),
        format_count(result.tool_calls, "tool call"),
        format_count(usage.input_tokens + (usage.output_tokens or 0), "token") if usage.input_tokens else "",
        format_cost(usage.cost_usd) if usage.cost_usd else "",
        format_duration(result.duration_ms / 1000),
        f"remembered {format_count(turn_count, 'turn')}" if turn_count else "",
        "" if agent_name else f"run {terminal.format_run_id(result.run_id)}",
    ]
    return _render_step(symbol, color, f"{agent_name}: {status}" if agent_name else status, *details, style=color)


def print_demo_report(result: Result, posted_messages: list[str]) -> None:
    sections = {"Posted to the channel": "\n".join(map(escape_text, posted_messages)) or "Nothing."}
    if result.output is not None:
        sections["Result"] = format_output(result)
    if result.halted is None and result.memory and "error" not in result.memory:
        player_id, turn_count = result.memory["key"], result.memory["turns"]
        sections["Memory"] = (
            f"The agent remembered {format_count(turn_count, 'earlier review')} of {player_id}."
            if turn_count
            else f"This was the first review of {player_id}. Run the demo again, and the agent will remember it."
        )
    for title, body in sections.items():
        stdout.print(Text.assemble((f"\n{title}\n", "bold"), indent(body, "  ")))
    print_note(f"\nSee every step: {format_command('show', terminal.format_run_id(result.run_id))}", "dim")


def list_warnings(result: Result) -> list[str]:
    warnings = []
    if names := ", ".join(dict.fromkeys(result.doubtful)):
        warnings.append(f"A call of {names} may or may not have taken effect. Check before you run this again.")
    if result.context_trimmed:
        warnings.append("The model did not see all of this run's results: they outgrew its context window.")
    if result.memory and "error" in result.memory:
        warnings.append(f"Memory was not available: {result.memory['error']}")
    return warnings


def format_output(result: Result) -> str:
    output = result.to_dict()["output"]
    return escape_text(output) if isinstance(output, str) else terminal.format_json(output, indent=2)


def format_exact_json(value: Any) -> str:
    """Unlike `terminal.format_json`, also escape invisible characters, such as a zero-width space."""
    return escape_control_characters(json.dumps(value, ensure_ascii=False))


def _describe_pause(pending: list[Request]) -> str:
    return " and ".join(
        sorted({"input" if get_request_kind(request) == "question" else "approval" for request in pending})
    )


def _render_step(symbol: str, color: str, title: str, *details: str | None, style: str = "") -> Text:
    detail_text = format_line(" · ".join(filter(None, details)), 300)
    line = Text.assemble((symbol, color), " ", (format_line(title), style), "  ", (detail_text, "dim"))
    line.rstrip()
    return line


def _format_arguments(arguments: dict[str, Any] | None) -> str:
    return " ".join(
        f"{name}={format_line(terminal.format_json(value), 120)}" for name, value in (arguments or {}).items()
    )
