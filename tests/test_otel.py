import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry import metrics, trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from loopwright import Agent, AgentError, ToolError, tool
from support.http_api import MockAPI, MockResponse
from support.provider import KEY, Provider, call, error, text, usage
from support.replies import Fault

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
GATED = {"rules": [{"tool": "send", "action": "require_approval"}]}


class RecordingProcessor(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.started = []
        self.reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA))

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    @property
    def spans(self):
        return sorted(self.span_exporter.get_finished_spans(), key=lambda span: span.start_time)

    def find_spans(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def build_tree(self, parent=None):
        children = [span for span in self.spans if (span.parent and span.parent.span_id) == parent]
        return [
            {span.name: subtree} if (subtree := self.build_tree(span.context.span_id)) else span.name
            for span in children
        ]

    def collect_points(self):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}


@pytest.fixture(scope="module")
def sdk():
    recorder, tracing = RecordingProcessor(), TracerProvider()
    tracing.add_span_processor(recorder)
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(MeterProvider([recorder.reader]))
    yield recorder
    # The API has no way to unset them, and other tests should run as most users do.
    trace._TRACER_PROVIDER = metrics._internal._METER_PROVIDER = None


@pytest.fixture
def recorded(sdk):
    sdk.span_exporter.clear()
    sdk.started.clear()
    sdk.reader.get_metrics_data()
    yield sdk
    assert [span.name for span in sdk.started if span.is_recording()] == []


@tool(side_effect="read")
def look_up(name: str) -> str:
    """Look a person up."""
    with trace.get_tracer("app").start_as_current_span("query"):
        if name == "nobody":
            raise ToolError("No such person: nobody")
        return "born in Ghent"


@tool(side_effect="write")
def send(note: str) -> str:
    """Send a note."""
    return "sent"


def create_agent(provider, **settings):
    defaults = {"name": "desk", "instructions": "Help.", "model": "small", "tools": [look_up, send]}
    return Agent(**{**defaults, **provider.settings, **settings})


@pytest.mark.parametrize("hosted", [False, True])
def test_a_run_is_a_tree_of_spans_under_the_callers(recorded, provider, hosted):
    provider.script(call("look_up", name="Ann"), text("From Ghent.", usage=usage(120, 7, cached=100)))
    agent = create_agent(provider, hide_step_details=True)
    with trace.get_tracer("app").start_as_current_span("request") as request:
        agent.graph.invoke({"input": "Who is Ann?"}) if hosted else agent.run("Who is Ann?")
        assert trace.get_current_span() is request

    steps = ["chat small", {"execute_tool look_up": ["query"]}, "chat small"]
    assert recorded.build_tree() == [{"request": [{"invoke_agent desk": steps}]}]
    chat = recorded.find_spans("chat")[-1]
    assert chat.kind == SpanKind.CLIENT
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "desk",
        "gen_ai.provider.name": "groq",
        "gen_ai.request.model": "small",
        "gen_ai.response.model": "small",
        "gen_ai.usage.input_tokens": 120,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.response.id": "chatcmpl-1",
        "gen_ai.response.finish_reasons": ("stop",),
        "server.address": "127.0.0.1",
        "server.port": urlsplit(provider.url).port,
    }
    assert recorded.find_spans("invoke_agent")[0].attributes["loopwright.stop_reason"] == "complete"


def test_chat_span_describes_the_fallback_that_answered(recorded, provider):
    choice = {"message": {"content": "Done."}, "finish_reason": "stop"}
    reply = Fault(lambda exchange: exchange.send(200, {"model": "large-2027-01-01", "choices": [choice]}))
    provider.script(error(402))
    with Provider(reply, flavour="openai") as other:
        create_agent(provider, fallback_models=[other.settings | {"model": "large"}]).run("Go")
    [span] = recorded.find_spans("chat large")
    keys = "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model", "server.port"
    assert [span.attributes[key] for key in keys] == ["openai", "large", "large-2027-01-01", urlsplit(other.url).port]


def test_parallel_sub_agents_nest_under_their_own_calls(recorded, provider):
    provider.script([call("left", input="a"), call("right", input="b")], lambda body: "Done.")
    create_agent(provider, tools=[create_agent(provider, name="left"), create_agent(provider, name="right")]).run("Go")

    calls = [{f"execute_tool {name}": [{f"invoke_agent {name}": ["chat small"]}]} for name in ("left", "right")]
    assert recorded.build_tree() == [{"invoke_agent desk": ["chat small", *calls, "chat small"]}]


def test_content_is_captured_only_when_enabled(recorded, provider, monkeypatch):
    def export_spans():
        recorded.span_exporter.clear()
        provider.script([call("look_up", name="Ann"), call("look_up", name="nobody")], f"From Flanders. {KEY}")
        create_agent(provider).run("Who is it?")
        return "".join(span.to_json() for span in recorded.spans if span.name != "query")

    content = ["Who is it", "Ann", "Ghent", "nobody", "Flanders"]
    assert [value for value in content if value in export_spans()] == []

    monkeypatch.setenv(CAPTURE, "True")
    exported = export_spans()
    assert [value for value in [*content, KEY] if value in exported] == content
    input_messages = json.loads(recorded.find_spans("invoke_agent")[0].attributes["gen_ai.input.messages"])
    assert input_messages == [{"role": "user", "parts": [{"type": "text", "content": "Who is it?"}]}]
    used = {name for span in recorded.spans for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_failures_are_errors_and_limits_are_not(recorded, provider):
    provider.script(call("look_up", name="nobody"), error(401), call("look_up", name="Ann"))
    with pytest.raises(AgentError):
        create_agent(provider).run("Go")
    create_agent(provider, budget={"max_tool_calls": 0}).run("Go")

    errors = [span for span in recorded.spans if span.status.status_code == StatusCode.ERROR and span.name != "query"]
    assert [span.attributes["error.type"] for span in errors] == ["provider_error", "failed", "no_usable_reply"]
    assert recorded.find_spans("invoke_agent")[1].attributes["loopwright.stop_reason"] == "max_tool_calls"


@pytest.mark.parametrize("hosted", [False, True])
def test_a_pause_ends_every_span_and_the_resume_has_its_own(recorded, provider, hosted):
    provider.script(call("clerk", input="Send it"), call("send", note="a"), "Sent.", "Done.")
    agent = create_agent(provider, tools=[create_agent(provider, name="clerk", policy=GATED)])
    graph, thread = agent.graph.copy({"checkpointer": InMemorySaver()}), {"configurable": {"thread_id": "t"}}
    run_id = graph.invoke({"input": "Go"}, thread)["runId"] if hosted else agent.run("Go").run_id
    assert len(recorded.spans) == len(recorded.started)

    decisions = [{"type": "approve"}]
    graph.invoke(Command(resume={"decisions": decisions}), thread) if hosted else agent.resume(run_id, decisions)
    clerk = {"invoke_agent clerk": ["execute_tool send", "chat small"]}
    assert recorded.build_tree()[1] == {"invoke_agent desk": [{"execute_tool clerk": [clerk]}, "chat small"]}
    run_spans = [span.attributes for span in recorded.find_spans("invoke_agent desk")]
    assert [(span["loopwright.run.id"], span["loopwright.stop_reason"]) for span in run_spans] == [
        (run_id, "awaiting_approval"),
        (run_id, "complete"),
    ]


def test_a_node_that_raises_leaves_no_span_open(recorded, provider):
    agent = create_agent(provider)
    agent.definition.model.generate_response = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        agent.run("Go")
    assert [span.attributes["error.type"] for span in recorded.spans] == ["ZeroDivisionError"] * 2


def test_a_host_that_stops_between_nodes_leaves_no_span_open(recorded, provider):
    provider.script(call("look_up", name="Ann"))
    create_agent(provider).graph.invoke({"input": "Go"}, interrupt_before=["tool"])
    assert recorded.find_spans("invoke_agent")[0].attributes["loopwright.stop_reason"] == "interrupted"


def test_metrics_count_steps_tokens_cost_tool_errors_and_stops(recorded, provider):
    replies = [call("look_up", name="nobody"), call("made_up")]
    provider.script(
        text(None, calls=[reply.calls[0] for reply in replies], usage=usage(100, 10)),
        text("No.", usage=usage(200, 20, cached=50)),
    )
    create_agent(provider, budget={"prices": {"small": {"input": 1000, "output": 2000}}}).run("Go")
    points = recorded.collect_points()

    for suffix, expected in {"input_tokens": 300, "output_tokens": 30, "cache_read.input_tokens": 50}.items():
        assert [point.value for point in points[f"gen_ai.client.inference.usage.{suffix}"]] == [expected]
    assert [(point.count, point.sum) for point in points["gen_ai.client.inference.operation.input_tokens"]] == [
        (2, 300)
    ]
    assert [point.count for point in points["gen_ai.client.inference.duration"]] == [2]
    assert [point.attributes["error.type"] for point in points["gen_ai.execute_tool.duration"]] == ["failed"]
    assert [point.count for point in points["gen_ai.invoke_agent.duration"]] == [1]
    assert [point.value for point in points["loopwright.cost"]] == [pytest.approx(0.36)]
    assert [point.sum for point in points["loopwright.run.iterations"]] == [1]
    assert [point.attributes["loopwright.stop_reason"] for point in points["loopwright.run.stops"]] == ["complete"]
    assert {point.attributes.get("gen_ai.tool.name") for point in points["loopwright.tool.errors"]} == {"look_up", None}
    assert sum(point.value for point in points["loopwright.tool.calls"]) == 2


def run_cli(provider, project, *python_options, **environment):
    provider.script("Hello.")
    (project / "desk.yaml").write_text(json.dumps({"instructions": "Help.", "model": "small", **provider.settings}))
    command = [
        sys.executable,
        *python_options,
        "-c",
        "from loopwright.cli import main; main()",
        "run",
        "desk.yaml",
        "Hi",
    ]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_with_no_sdk_the_spans_are_not_even_imported(provider, project):
    process = run_cli(provider, project, "-X", "importtime")
    assert (process.stdout, "loopwright.telemetry.otel\n" in process.stderr) == ("Hello.\n", True)
    assert "otel_spans" not in process.stderr


def test_the_command_line_exports_to_the_endpoint_in_the_environment(provider, project):
    with MockAPI() as collector:
        collector.answers = {"/v1/traces": MockResponse(), "/v1/metrics": MockResponse()}
        (project / ".env").write_text(f"OTEL_EXPORTER_OTLP_ENDPOINT={collector.url}\n")
        assert run_cli(provider, project).stdout == "Hello.\n"

    sent = {request.target: request.body for request in collector.requests}
    [resource] = ExportTraceServiceRequest.FromString(sent["/v1/traces"]).resource_spans
    assert {span.name for span in resource.scope_spans[0].spans} == {"invoke_agent desk", "chat small"}
    assert b"loopwright.run.stops" in sent["/v1/metrics"]


def test_the_console_exporters_write_to_stderr(provider, project):
    process = run_cli(provider, project, OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
    assert process.stdout == "Hello.\n"
    assert "invoke_agent desk" in process.stderr and "loopwright.run.stops" in process.stderr


def test_an_exporter_that_is_not_installed_is_named(provider, project):
    process = run_cli(provider, project, OTEL_TRACES_EXPORTER="carrier_pigeon")
    assert (process.returncode, "carrier_pigeon" in process.stderr, provider.requests) == (2, True, [])
