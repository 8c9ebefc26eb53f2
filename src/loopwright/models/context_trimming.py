"""Fits a request and its reply into a model's token limits. Only the request is trimmed, never the run's state."""

import math
import time
from dataclasses import dataclass, replace

from loopwright.models.conversation import PromptMessage, Turn
from loopwright.models.errors import ModelCallError
from loopwright.models.tokens import estimate_message_tokens
from loopwright.utils.messages import SUMMARY_HEADING

# With this, a modest request fits the 8,000 tokens a minute of Groq's free tier, which count the output limit.
DEFAULT_OUTPUT_TOKENS = 4096
RATE_LIMITED_OUTPUT_TOKENS = 2000
MAX_OUTPUT_TOKENS = 32768
MIN_OUTPUT_TOKENS = 512
# Accounts get upgraded and routes change, so limits that were learned from responses expire.
LEARNED_LIMITS_TTL_SECONDS = 600
MIN_RESULT_CHARS = 200
TRUNCATION_NOTICE = "\n[The rest was left out to fit the context.]"
DROPPED_ROUNDS_NOTICE = "\n\n[Your earliest steps were left out to fit the context. They did run, and called: {}.]"


@dataclass(slots=True)
class TokenLimits:
    """One model's limits, refined by its responses. Every `input_tokens` is our own estimate."""

    output: int
    """The output token limit to request."""
    max_output: int
    """How far `output` may be raised."""
    total: int | None
    """The tokens of a request and its reply together."""
    scale: float = 1.0
    """The provider's tokens for each estimated token."""
    was_raised: bool = False
    expires_at: float = math.inf

    def count_excess_tokens(self, input_tokens: int, output_tokens: int) -> int:
        """Return how much input must be trimmed. The output is reduced first, down to a quarter of `total`."""
        if self.total is None:
            return 0
        return input_tokens - int((self.total - min(output_tokens, self.total // 4)) / self.scale)

    def clamp_output_tokens(self, input_tokens: int, output_tokens: int) -> int:
        if self.total is None:
            return output_tokens
        available = self.total - int(input_tokens * self.scale)
        return min(output_tokens, max(available, min(MIN_OUTPUT_TOKENS, self.total // 4), 1))

    def record_error(self, error: ModelCallError, input_tokens: int, output_tokens: int) -> None:
        """Lower the limits according to `error`, which a request of this size caused."""
        limit, counted_input = error.token_limit, (error.requested_tokens or 0) - output_tokens
        if error.kind == "output_limit" and limit:
            self.output = self.max_output = min(self.output, limit)
        elif error.kind == "context_overflow" and limit:
            self.total = limit
            if counted_input > 0 and counted_input + output_tokens > limit:
                self.scale = 1.1 * counted_input / input_tokens
            elif input_tokens * self.scale + output_tokens <= limit:
                self.scale = 1.3 * (limit - output_tokens) / input_tokens
        elif error.kind == "context_overflow":
            estimate = int(0.7 * (input_tokens * self.scale + output_tokens))
            self.total = min(estimate, self.total or estimate)
        elif limit and limit < 4 * output_tokens and counted_input > 0 and self._is_default_output(output_tokens):
            self.output = RATE_LIMITED_OUTPUT_TOKENS  # A small quota per minute may count all of it, used or not.
        else:
            return
        self.expires_at = time.monotonic() + LEARNED_LIMITS_TTL_SECONDS

    def record_truncation(self, output_tokens: int) -> None:
        """Raise `output` if it cut a reply off: double it, then use `max_output`, since a step has three attempts."""
        if output_tokens == self.output:
            self.output = self.max_output if self.was_raised else min(2 * output_tokens, self.max_output)
            self.was_raised = True
            self.expires_at = time.monotonic() + LEARNED_LIMITS_TTL_SECONDS

    def _is_default_output(self, output_tokens: int) -> bool:
        return output_tokens == self.output == DEFAULT_OUTPUT_TOKENS < self.max_output


def trim_messages(turns: list[Turn], excess: int) -> list[Turn]:
    """Return a copy of `turns` with up to `excess` tokens removed, oldest first. The user's input is never cut."""
    *history, run = [[replace(message) for message in turn] for turn in turns]
    for turn in history:
        excess = _truncate_oldest_results(turn, excess)
    while excess > 0 and history:
        # A summary holds the most for its size, so it is dropped last.
        keeps_first = len(history) > 1 and any(item.content.startswith(SUMMARY_HEADING) for item in history[0][:1])
        excess -= estimate_message_tokens(*history.pop(1 if keeps_first else 0))

    rounds = [index for index, message in enumerate(run) if message.calls]
    if excess > 0 and rounds:
        start, earlier, latest = run[: rounds[0]], run[rounds[0] : rounds[-1]], run[rounds[-1] :]
        excess = _truncate_oldest_results(earlier, excess)
        results = [message for message in latest if message.role == "tool"]
        # The model has yet to read the latest results, so old rounds are dropped to leave a quarter of them.
        tokens_to_drop = excess - estimate_message_tokens(*results) * 3 // 4
        if tokens_to_drop > 0 and earlier and start:
            tokens_before = estimate_message_tokens(*start, *earlier)
            earlier = _drop_rounds(earlier, tokens_to_drop, start[-1])
            excess -= tokens_before - estimate_message_tokens(*start, *earlier)
        _truncate_results_evenly(results, excess)
        run = start + earlier + latest
    return [*history, run]


def count_trimmed_results(original: Turn, trimmed: Turn) -> int:
    """Return how many tool results of `original` are shortened or absent in `trimmed`."""
    kept = {message.answers: message.content for message in trimmed}
    return sum(kept.get(message.answers) != message.content for message in original if message.answers)


def _truncate_result(result: PromptMessage, excess: int) -> int:
    """Cut about `excess` tokens from the end of `result`, and return the number removed."""
    if excess > 0 and result.attachments:
        tokens = estimate_message_tokens(result)
        result.omit_attachments(result.attachments, "it does not fit the context")
        removed = tokens - estimate_message_tokens(result)
        return removed + _truncate_result(result, excess - removed)
    tokens, content = estimate_message_tokens(result), result.content
    removed = 0
    while removed < excess and len(content) > MIN_RESULT_CHARS + len(TRUNCATION_NOTICE):
        kept_fraction = 1 - (excess - removed) / (tokens - removed)
        content = content[: max(int(len(content) * kept_fraction * 0.95) - len(TRUNCATION_NOTICE), MIN_RESULT_CHARS)]
        result.content = content + TRUNCATION_NOTICE
        removed = tokens - estimate_message_tokens(result)
    return removed


def _truncate_oldest_results(messages: list[PromptMessage], excess: int) -> int:
    """Return the excess that remains."""
    for message in messages:
        if excess > 0 and message.role == "tool":
            excess -= _truncate_result(message, excess)
    return excess


def _truncate_results_evenly(results: list[PromptMessage], excess: int) -> None:
    """Give each result an equal share of the tokens. What a short one does not use goes to the others."""
    available = sum(map(estimate_message_tokens, results)) - excess
    for index, result in enumerate(sorted(results, key=estimate_message_tokens)):
        _truncate_result(result, estimate_message_tokens(result) - available // (len(results) - index))
        available -= estimate_message_tokens(result)


def _drop_rounds(messages: list[PromptMessage], excess: int, user_input: PromptMessage) -> list[PromptMessage]:
    """Drop the first calls with their results, and note that in `user_input`, or the model would repeat them."""
    tool_names: dict[str, None] = {}
    remaining: list[PromptMessage] = []
    for index, message in enumerate(messages):
        if excess <= 0 and message.calls:
            remaining = messages[index:]
            break
        excess -= estimate_message_tokens(message)
        tool_names |= {call.name: None for call in message.calls}
    user_input.content += DROPPED_ROUNDS_NOTICE.format(", ".join(tool_names))
    return remaining
