"""The instruments of the GenAI semantic conventions, and Loopwright's own."""

from collections.abc import Sequence

from opentelemetry import metrics

# The conventions' own buckets. The SDK's default ones suit milliseconds.
_TOKEN_BUCKETS = [4**power for power in range(14)]
_CALL_DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_RUN_DURATION_BUCKETS = [0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200]
_ITERATION_BUCKETS = [0, 1, 2, 3, 5, 8, 12, 15, 20, 25, 50]

_meter = metrics.get_meter("loopwright")


def _create_histogram(name: str, unit: str, description: str, buckets: Sequence[float]) -> metrics.Histogram:
    return _meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)


# Both are keyed by the suffix that the metric shares with its span attribute.
token_counters = {
    suffix: _meter.create_counter(f"gen_ai.client.inference.usage.{suffix}", "{token}", description)
    for suffix, description in {
        "input_tokens": "Input tokens, including cached ones.",
        "output_tokens": "Output tokens, including reasoning.",
        "cache_read.input_tokens": "Input tokens read from the provider's cache.",
        "cache_write.input_tokens": "Input tokens written to the provider's cache.",
        "reasoning.output_tokens": "Output tokens used for reasoning.",
    }.items()
}
token_histograms = {
    suffix: _create_histogram(f"gen_ai.client.inference.operation.{suffix}", "{token}", description, _TOKEN_BUCKETS)
    for suffix, description in {
        "input_tokens": "Input tokens per call.",
        "output_tokens": "Output tokens per call.",
    }.items()
}
model_duration = _create_histogram("gen_ai.client.inference.duration", "s", "Model calls.", _CALL_DURATION_BUCKETS)
tool_duration = _create_histogram("gen_ai.execute_tool.duration", "s", "Tool executions.", _CALL_DURATION_BUCKETS)
run_duration = _create_histogram("gen_ai.invoke_agent.duration", "s", "Runs, up to a pause.", _RUN_DURATION_BUCKETS)

cost = _meter.create_counter("loopwright.cost", "{USD}", "Dollars spent on models whose price is known.")
tool_calls = _meter.create_counter("loopwright.tool.calls", "{call}", "Tool calls, by status.")
tool_errors = _meter.create_counter("loopwright.tool.errors", "{call}", "Tool calls that failed or may have.")
run_stops = _meter.create_counter("loopwright.run.stops", "{stop}", "Runs that ended or paused, by stop reason.")
run_iterations = _create_histogram("loopwright.run.iterations", "{iteration}", "Of a finished run.", _ITERATION_BUCKETS)
