"""Turns a call's result into the observation that the model reads."""

from zlib import crc32

from loopwright.core.events import ToolFinished
from loopwright.core.result import RunHalted
from loopwright.graph.tool_pipeline.call import BUILT_IN_TOOLS, ToolCall
from loopwright.middleware.base import ToolCallResult
from loopwright.runtime.state import EDITED, PrivateState
from loopwright.telemetry.emitter import EventEmitter
from loopwright.tools.artifacts import StoredValue, create_token, describe_artifact
from loopwright.utils.json_values import to_json

REPEATS_TO_WARN = 3
REPEATS_TO_HALT = 5


class Reporter:
    def __init__(self, private: PrivateState, events: EventEmitter, max_observation_chars: int) -> None:
        self._private = private
        self._events = events
        self._max_chars = max_observation_chars

    def becomes_artifact(self, call: ToolCall) -> bool:
        tool, result = call.tool, call.result
        if not (tool and result) or tool in BUILT_IN_TOOLS or result.status not in ("ok", "repeated"):
            return False
        return tool.settings.use_artifact_storage or len(result.text) > self._max_chars

    def report_result(self, call: ToolCall) -> str:
        """Return the observation of `call`. The first time, build it and emit `tool_finished`."""
        if call.observation is not None:
            return call.observation
        result, artifacts = call.result, self._private.artifacts
        assert result
        text = result.text or "(The result is empty.)"
        if result.status == "failed":
            text = f"Error: {text}"
        elif call.tool and call.caller != "validator" and self.becomes_artifact(call):
            token = call.artifact_token = create_token(call.name, artifacts)
            artifacts[token] = StoredValue(text=result.text, is_json=result.is_json)
            preview_chars = 0 if call.tool.settings.use_artifact_storage else self._max_chars
            text = describe_artifact(token, artifacts[token], preview_chars)
        notes = self._build_notes(call, result) if call.caller == "model" else []
        call.observation = "\n".join([text, *(f"[{note}]" for note in notes)])
        self._events.emit(
            ToolFinished(
                call_id=call.id,
                name=call.name,
                arguments=call.visible_arguments,
                status=result.status,
                observation=call.observation,
                duration_ms=call.duration_ms,
                caller=call.caller,
            )
        )
        return call.observation

    def _build_notes(self, call: ToolCall, result: ToolCallResult) -> list[str]:
        private, settings, notes = self._private, call.tool and call.tool.settings, []
        if private.approvals.get(call.fingerprint) == EDITED:
            notes.append(f"A person changed this call to: {call.name} {to_json(call.visible_arguments)[:2000]}")
        if result.status == "repeated":
            notes.append("Not sent again: this very call already succeeded, and that was its result. It is done.")
        if settings and not result.ok and private.consecutive_failures.get(call.name) == settings.max_failures:
            notes.append(f"{call.name} is withdrawn after {settings.max_failures} failures in a row.")
        repeat_count = 0 if settings and settings.repeatable else self._count_repeat(call, result.text)
        if repeat_count >= REPEATS_TO_HALT:
            reason = f"{call.name} gave the same result to the same call {repeat_count} times."
            private.halt(RunHalted("loop_detected", reason))
        elif repeat_count >= REPEATS_TO_WARN:
            advice = "Do something else, or answer."
            notes.append(f"You have made this same call {repeat_count} times, with the same result. {advice}")
        return notes

    def _count_repeat(self, call: ToolCall, text: str) -> int:
        """Counted over the whole run, which catches A-B-A-B, and once for each reply, which has not seen the result."""
        private = self._private
        digest = call.digest or f"{call.name}{crc32(to_json(call.visible_arguments).encode())}"
        key = f"{digest}:{crc32(text.encode())}"
        repeat_count, iteration = private.repeats.get(key, (0, -1))
        repeat_count += iteration != private.iterations
        private.repeats[key] = repeat_count, private.iterations
        return repeat_count
