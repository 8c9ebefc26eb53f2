"""The settings that limit what a run may spend and do."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from loopwright.settings.base import AnyCase, OneOrMany, Section, SideEffect
from loopwright.settings.provider import Price

Action = Annotated[Literal["allow", "require_approval", "deny"], AnyCase]
PiiKind = Annotated[Literal["email", "card", "iban", "ssn", "phone", "ip"], AnyCase]

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value.total_seconds() if isinstance(value, timedelta) else value
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw]?)", value.strip().lower())):
        raise ValueError(
            f"{value!r} is not a duration. Give seconds, or a number and a unit (s, m, h, d or w), as in 2h"
        )
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]


Seconds = Annotated[float, Field(gt=0, le=1e9)]
Duration = Annotated[Seconds, BeforeValidator(_parse_duration, json_schema_input_type=Seconds | str)]


class RunBudget(Section):
    """The limits of one run. One that is omitted stays as it is."""

    max_seconds: PositiveFloat | None = None
    max_tokens: PositiveInt | None = None
    max_cost_usd: PositiveFloat | None = None
    max_tool_calls: NonNegativeInt | None = None


class Continuation(Section):
    """The new limits of a halted run."""

    extra_iterations: PositiveInt | None = None
    budget: RunBudget | None = None


class Budget(Section):
    max_seconds: PositiveFloat = 900
    """Running time. Time spent paused does not count."""
    max_tokens: PositiveInt | None = None
    """Input and output tokens together."""
    max_cost_usd: PositiveFloat | None = None
    """Dollars spent on models."""
    max_tool_calls: NonNegativeInt | None = None
    """Calls that the model may have executed."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """By model id, where the price is not known or differs."""


class UserBudget(Section):
    max_cost_usd: PositiveFloat | None = None
    """Dollars that one user may spend on models in a period."""
    max_tokens: PositiveInt | None = None
    """Input and output tokens that one user may use in a period."""
    period: Annotated[Literal["day", "month"], AnyCase] = "month"
    """The calendar `day` or `month`, by UTC."""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if not (self.max_cost_usd or self.max_tokens):
            raise ValueError("user_budget needs `max_cost_usd` or `max_tokens`")
        return self


class Rule(Section):
    action: Action
    """`allow`, `require_approval` or `deny`."""
    tool: Annotated[list[str], OneOrMany] | None = None
    """Names or globs, as the model sees them or as `connection.operation`. Default: every tool."""
    side_effect: Annotated[list[SideEffect], OneOrMany] | None = None
    """Default: every class. A rule that restricts writes restricts destructive calls too."""
    when: dict[str, Any] = Field(default_factory=dict)
    """A JSON Schema for each argument, by name or dotted path. All must hold."""
    reason: str | None = None
    """Told to the model or the approver."""
    stop: bool | None = None
    """Whether this denial stops the run. Default: the policy's `stop`."""
    expires_after: Duration | None = None
    """An unanswered request for approval is rejected after this long: seconds, or `30m`, `2h`, `7d`."""

    @model_validator(mode="after")
    def _validate_expiry(self) -> Self:
        if self.expires_after and self.action != "require_approval":
            raise ValueError("`expires_after` goes with `action: require_approval`")
        return self


class PolicySettings(Section):
    default: Action = "allow"
    """What happens to a call that no rule matches."""
    rules: list[Rule] = Field(default_factory=list)
    """The strictest match wins."""
    stop: bool = True
    """Whether a denial stops the run, or goes back to the model."""


class GuardrailEntry(Section):
    pii: bool | Annotated[list[PiiKind], OneOrMany] = False
    """Mask personal data: `true`, or some of `email`, `card`, `iban`, `ssn`, `phone`, `ip`."""
    regex: re.Pattern[str] | None = None
    """Stop on a match, or replace it if `replace` is given."""
    replace: str | None = None
    """The text that takes the place of each match of `regex`."""
    max_length: PositiveInt | None = None
    """Stop on anything longer, in characters."""
    python: Any = None
    """`module:function`, or in Python the function."""

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if sum(bool(kind) for kind in (self.pii, self.regex, self.max_length, self.python)) != 1:
            raise ValueError("a guardrail needs exactly one of `pii`, `regex`, `max_length` and `python`")
        if self.replace is not None and self.regex is None:
            raise ValueError("`replace` goes with `regex`")
        return self


def _to_guardrail_entry(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "pii":
        return {"pii": True}
    return value if isinstance(value, dict | GuardrailEntry) else {"python": value}


GuardrailList = Annotated[list[Annotated[GuardrailEntry, BeforeValidator(_to_guardrail_entry)]], OneOrMany]


class GuardrailSettings(Section):
    input: GuardrailList = Field(default_factory=list)
    """On the run's input."""
    arguments: GuardrailList = Field(default_factory=list)
    """On the arguments of each call."""
    observations: GuardrailList = Field(default_factory=list)
    """On the text of each result."""
    output: GuardrailList = Field(default_factory=list)
    """On the run's output. With any of these, text is not streamed before it has passed."""
