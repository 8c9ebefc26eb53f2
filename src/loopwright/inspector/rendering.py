"""Template rendering, with its value filters and URL builder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse

from loopwright.core.result import FAILURES
from loopwright.utils.formatting import format_cost, format_duration
from loopwright.utils.json_values import escape_control_characters, from_json, to_text

UNKNOWN = "\N{EN DASH}"
MAX_DISPLAY_CHARS = 20_000

_LABELS = {"ok": "OK", "unknown": "Outcome unknown", "doubtful": "Doubtful write", "confirmed": "Confirmed by a person"}
_STATES_BY_CSS_CLASS = {
    "good": ("complete", "ok", "good", "read", "repeated", "confirmed"),
    "busy": ("running",),
    "waiting": ("awaiting_approval", "awaiting_input", "write"),
    "bad": ("crashed", *FAILURES, "failed", "unknown", "doubtful", "bad", "destructive"),
    "plain": ("cancelled", "dry_run", "not_run", "undeclared", "interrupted"),
}


def format_label(state: str) -> str:
    return _LABELS.get(state) or state.replace("_", " ").capitalize()


def get_css_class(state: str) -> str:
    """Return the CSS class that colors `state`. An unlisted state is a limit or a refusal."""
    return next((name for name, states in _STATES_BY_CSS_CLASS.items() if state in states), "limit")


def format_number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def format_optional_cost(amount: float | None) -> str:
    return UNKNOWN if amount is None else format_cost(amount)


def format_timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="seconds")


def escape_value(value: Any) -> str:
    """Format all of `value`, escaping characters that could hide or reorder text."""
    lines = _to_indented_text(value).replace("\r\n", "\n").split("\n")
    return "\n".join(escape_control_characters(line.expandtabs(4)) for line in lines)


def format_value(value: Any) -> str:
    """Format `value` with JSON text indented, truncated to `MAX_DISPLAY_CHARS`."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError):
            value = from_json(value)
    text = _to_indented_text(value)
    omitted_count = len(text) - MAX_DISPLAY_CHARS
    suffix = f"\n… and {omitted_count:,} more characters" if omitted_count > 0 else ""
    return escape_value(text[:MAX_DISPLAY_CHARS]) + suffix


def format_preview(value: Any) -> str:
    """Format the start of `value` on one line."""
    if isinstance(value, dict):
        value = ", ".join(f"{path[-1]}: {to_text(leaf)[:200]}" for path, leaf in iter_leaves(value) if leaf != {})
    return escape_control_characters(" ".join(to_text(value or "")[:200].split()))


def iter_leaves(mapping: dict[Any, Any], parent_path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from iter_leaves(value, (*parent_path, name))
        else:
            yield (*parent_path, name), value


def _to_indented_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


_environment = Environment(
    loader=PackageLoader("loopwright.inspector"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(label=format_label, css_class=get_css_class, timestamp=format_timestamp)
_environment.filters.update(number=format_number, cost=format_optional_cost, duration=format_duration)
_environment.filters.update(text=to_text, escaped=escape_value, pretty=format_value, preview=format_preview)


def get_mount_path(request: Request) -> str:
    """Return the path at which the Inspector is mounted, or "" when it runs standalone."""
    return str(request.scope.get("root_path", ""))


def build_url(request: Request, path: str, **query: object) -> str:
    query_string = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{get_mount_path(request)}{path}{'?' if query_string else ''}{query_string}"


def render_template(request: Request, template: str, **values: Any) -> HTMLResponse:
    return HTMLResponse(_environment.get_template(template).render(url=partial(build_url, request), **values))
