"""Spans and metrics by the GenAI semantic conventions, from the events of a run and its sub-agents."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from loopwright.core import events
from loopwright.core.result import FAILURES, TOOL_ERRORS
from loopwright.telemetry import otel_metrics as metrics
from loopwright.utils.json_values import from_json, to_json, to_text

# LangChain's names for the providers that the conventions name differently.
PROVIDER_NAMES = {
    **dict.fromkeys(("amazon_bedrock", "bedrock", "bedrock_converse"), "aws.bedrock"),
    **dict.fromkeys(("azure", "azure_openai"), "azure.ai.openai"),
    **dict.fromkeys(("mistral", "mistralai"), "mistral_ai"),
    "azure_ai": "azure.ai.inference",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "ibm": "ibm.watsonx.ai",
    "xai": "x_ai",
}
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SPAN_EVENT_TYPES = ("approval_requested", "approval_decided", "warning_sent", "output_rejected", "context_trimmed")
_CHAT_KEY = None
"""The key of the model call in `_RunSpans.steps`. A tool call's key is its id."""

_tracer = trace.get_tracer("loopwright")


@dataclass(slots=True)
class _RunSpans:
    agent: str
    span: Span
    started_at: float
    steps: dict[str | None, Span] = field(default_factory=dict)


class SpanRecorder:
    """A pause ends the spans of a run, and its resume starts new ones, possibly in another process."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        capture_mode = os.environ.get(CAPTURE_CONTENT, "").strip().lower()
        self._captures_content = capture_mode in ("true", "span_only", "span_and_event")
        self._runs: dict[str, _RunSpans] = {}

    def handle_event(self, event: events.Event) -> None:
        run = self._runs.get(event.run_id) or self._start_run(event)  # A resumed run has no `run_started`.
        step_span = None
        match event:
            case events.RunStarted():
                self._capture_content(run.span, "gen_ai.input.messages", [_format_message("user", event.input)])
            case events.ModelStarted():
                attributes = _get_model_attributes(event.provider, event.model)
                run.span.set_attributes(attributes)
                attributes |= {"gen_ai.operation.name": "chat", "gen_ai.agent.name": event.agent}
                step_span = _start_step(run, _CHAT_KEY, f"chat {event.model}", SpanKind.CLIENT, attributes)
            case events.ModelFinished():
                self._end_chat(run, event)
            case events.ToolStarted():
                step_span = _start_tool(run, event)
            case events.ToolFinished():
                self._end_tool(run, event)
            case events.RunFinished():
                self._end_run(run, event)
            case _ if event.type in _SPAN_EVENT_TYPES:
                run.span.add_event(f"loopwright.{event.type}")
        if step_span:  # The step's own spans nest under it, until the next step or the end of its task.
            context.attach(trace.set_span_in_context(step_span))

    def abandon_run(self, run_id: str, error: Exception | None) -> None:
        """End the spans of a run that emitted no `run_finished`: a node raised, or its host stopped it."""
        if run := self._runs.pop(run_id, None):
            error_type = type(error).__name__ if error else None
            reason = "error" if error_type else "interrupted"
            run.span.set_attribute("loopwright.stop_reason", reason)
            metrics.run_stops.add(1, {"gen_ai.agent.name": run.agent, "loopwright.stop_reason": reason})
            for span in (*run.steps.values(), run.span):
                self._end_span(span, error_type)

    def _start_run(self, event: events.Event) -> _RunSpans:
        """Start a child of the current span, which is the caller's or, for a sub-agent, that of the tool call."""
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": event.agent}
        span = _tracer.start_span(f"invoke_agent {event.agent}", attributes=attributes)
        span.set_attribute("loopwright.run.id", event.run_id)
        run = self._runs[event.run_id] = _RunSpans(event.agent, span, event.time)
        return run

    def _end_chat(self, run: _RunSpans, event: events.ModelFinished) -> None:
        span, metadata = run.steps.pop(_CHAT_KEY), event.metadata
        if not event.error:
            output = _format_message("assistant", event.text)
            output["finish_reason"] = "tool_call" if event.calls else "stop"
            output["parts"] += [
                {"type": "tool_call", **call, "arguments": from_json(call["arguments"])} for call in event.calls
            ]
            self._capture_content(span, "gen_ai.output.messages", [output])
        error_type = "no_usable_reply" if event.error else None
        attributes = _get_model_attributes(event.provider, event.model) | _get_server_attributes(metadata.server_url)
        attributes |= {"gen_ai.operation.name": "chat", "gen_ai.agent.name": event.agent}
        if metadata.response_model:
            attributes["gen_ai.response.model"] = metadata.response_model
        span.update_name(f"chat {event.model}")  # A fallback may have answered.
        span.set_attributes(attributes)
        for key, value in ("id", metadata.response_id), ("finish_reasons", metadata.finish_reasons):
            if value:
                span.set_attribute(f"gen_ai.response.{key}", value)
        _record_usage(span, event, attributes, error_type)
        self._end_span(span, error_type, event.error)

    def _end_tool(self, run: _RunSpans, event: events.ToolFinished) -> None:
        attributes = {"gen_ai.agent.name": event.agent, "loopwright.tool.status": event.status}
        error_type = event.status if event.status in TOOL_ERRORS else None
        if event.call_id in run.steps:  # The name in a call that was not executed may be hallucinated.
            attributes["gen_ai.tool.name"] = event.name
            metrics.tool_duration.record(event.duration_ms / 1000, _add_error_type(attributes, error_type))
        else:
            _start_tool(run, event)
        metrics.tool_calls.add(1, attributes)
        if error_type:
            metrics.tool_errors.add(1, attributes)
        span = run.steps.pop(event.call_id)
        span.set_attribute("loopwright.tool.status", event.status)
        self._capture_content(span, "gen_ai.tool.call.arguments", event.arguments)
        self._capture_content(span, "gen_ai.tool.call.result", event.observation)
        self._end_span(span, error_type, event.observation)

    def _end_run(self, run: _RunSpans, event: events.RunFinished) -> None:
        result, reason = event.result, event.result.halted or "complete"
        del self._runs[event.run_id]
        for span in run.steps.values():  # A paused sub-agent, or a write with an unknown outcome.
            span.end()
        # Tokens are on the `chat` spans alone, so that a sum over a trace counts each once.
        run.span.set_attributes({"loopwright.stop_reason": reason, "loopwright.iterations": result.iterations})
        run.span.set_attribute("gen_ai.provider.name", PROVIDER_NAMES.get(result.provider, result.provider))
        if result.output is not None:
            output = _format_message("assistant", result.output) | {"finish_reason": result.halted or "stop"}
            self._capture_content(run.span, "gen_ai.output.messages", [output])
        error_type, attributes = reason if reason in FAILURES else None, {"gen_ai.agent.name": run.agent}
        self._end_span(run.span, error_type, result.reason)
        metrics.run_duration.record(max(event.time - run.started_at, 0), _add_error_type(attributes, error_type))
        metrics.run_stops.add(1, attributes | {"loopwright.stop_reason": reason})
        if not result.pending:
            metrics.run_iterations.record(result.iterations, attributes)

    def _capture_content(self, span: Span, attribute: str, content: Any) -> None:
        if self._captures_content:
            span.set_attribute(attribute, self._redact(content if isinstance(content, str) else to_json(content)))

    def _end_span(self, span: Span, error_type: str | None, description: str | None = None) -> None:
        if error_type:
            span.set_attribute("error.type", error_type)
            # An error's text is content too: it can quote arguments, results and drafts.
            span.set_status(
                StatusCode.ERROR, self._redact(description) if description and self._captures_content else None
            )
        span.end()


def _get_model_attributes(provider: str, model: str) -> dict[str, Any]:
    return {"gen_ai.provider.name": PROVIDER_NAMES.get(provider, provider), "gen_ai.request.model": model}


def _get_server_attributes(url: str | None) -> dict[str, Any]:
    parts = urlsplit(url or "")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def _add_error_type(attributes: dict[str, Any], error_type: str | None) -> dict[str, Any]:
    return attributes | {"error.type": error_type} if error_type else attributes


def _record_usage(span: Span, event: events.ModelFinished, attributes: dict[str, Any], error_type: str | None) -> None:
    counts = {
        "input_tokens": event.usage.input_tokens,
        "output_tokens": event.usage.output_tokens,
        "cache_read.input_tokens": event.metadata.cache_read_tokens or None,
        "cache_write.input_tokens": event.metadata.cache_write_tokens or None,
        "reasoning.output_tokens": event.metadata.reasoning_tokens or None,
    }
    for suffix, count in counts.items():
        if count is not None:
            span.set_attribute(f"gen_ai.usage.{suffix}", count)
            metrics.token_counters[suffix].add(count, attributes | {"gen_ai.token.modality": "unknown"})
            if histogram := metrics.token_histograms.get(suffix):
                histogram.record(count, _add_error_type(attributes, error_type))
    metrics.model_duration.record(event.duration_ms / 1000, _add_error_type(attributes, error_type))
    if event.usage.cost_usd is not None:
        span.set_attribute("loopwright.cost_usd", event.usage.cost_usd)
        metrics.cost.add(event.usage.cost_usd, attributes)


def _start_step(run: _RunSpans, key: str | None, name: str, kind: SpanKind, attributes: dict[str, str]) -> Span:
    span = run.steps[key] = _tracer.start_span(name, trace.set_span_in_context(run.span), kind, attributes)
    return span


def _start_tool(run: _RunSpans, event: events.ToolStarted | events.ToolFinished) -> Span:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": event.name,
        "gen_ai.tool.call.id": event.call_id,
        "gen_ai.tool.type": "function",
        "loopwright.tool.caller": event.caller,
    }
    return _start_step(run, event.call_id, f"execute_tool {event.name}", SpanKind.INTERNAL, attributes)


def _format_message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "parts": [] if content is None else [{"type": "text", "content": to_text(content)}]}
