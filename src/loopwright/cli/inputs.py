"""Reads what the user gives a run: its input, its variables, and decisions on its pending requests."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopwright.cli.rendering import Request, format_exact_json, render_request
from loopwright.cli.terminal import print_error, print_note, read_line, stderr
from loopwright.core.errors import ConfigError
from loopwright.runtime.context import MAX_INPUT_BYTES
from loopwright.runtime.expiry import is_expired
from loopwright.utils.documents import decode_text, read_document
from loopwright.utils.formatting import get_request_kind
from loopwright.utils.json_values import from_json

Decision = dict[str, Any]

_PROMPT_LABELS = {"approve": "[a]pprove", "edit": "[e]dit", "respond": "re[s]pond", "reject": "[r]eject"}
_SHORTCUTS = {"a": "approve", "e": "edit", "s": "respond", "r": "reject", "l": "later"}
_SHORTCUTS |= {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}


def read_input(argument: str | None) -> Any:
    """Return the text, or a parsed JSON object so that templates can refer to its fields. `-` reads standard input."""
    if argument == "-":
        data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
        if len(data) > MAX_INPUT_BYTES:
            raise ConfigError(f"Standard input exceeds the limit of {MAX_INPUT_BYTES:,} bytes.")
        argument = decode_text(data, "standard input").rstrip("\r\n")
        if not argument.strip():
            raise ConfigError("Standard input is empty. To run with no input, omit the `-`.")
    if argument and argument.lstrip().startswith("{"):
        with suppress(ValueError):
            return from_json(argument)
    return argument


def read_variables(file: Path | None, assignments: list[str] | None) -> dict[str, Any]:
    """Return the variables in `file`, overridden by each `a.b=value` in `assignments`."""
    variables = (
        read_document(file, max_bytes=MAX_INPUT_BYTES, file_kind="variables file", unique_keys=True) if file else {}
    )
    if not isinstance(variables, dict):
        raise ConfigError(f"{file}: a variables file maps names to values, such as `player_id: player_42`.")
    for assignment in assignments or ():
        path, separator, value = assignment.partition("=")
        keys = path.strip().replace("[", ".").replace("]", "").split(".")
        if not separator or not all(keys):
            raise ConfigError(f"--var {assignment}: write a name and a value, as in --var player.id=42.")
        variables = _copy_with_value(variables, keys, value, path)
    return dict(variables)


def _copy_with_value(container: Any, keys: list[str], value: str, path: str) -> Any:
    """Return `container` with `value` at `keys`. It is copied, not mutated, since YAML aliases share their data."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(container, list) and key.isdecimal() and (index := int(key)) < len(container):
        return [*container[:index], _copy_with_value(container[index], rest, value, path), *container[index + 1 :]]
    if not isinstance(container, dict | None):
        raise ConfigError(f'--var {path}: cannot set "{key}", since its parent is not a mapping and has no such index.')
    return {**(container or {}), key: _copy_with_value((container or {}).get(key), rest, value, path)}


def build_decisions(pending: list[Request], option: str, value: str, *, requires_id: bool) -> list[Decision]:
    """Convert `resume --<option> <value>` to one decision for each request in `pending`."""
    decisions = _parse_decisions(pending, value) if option == "decisions" else []
    if requires_id and not (decisions and all("id" in decision for decision in decisions)):
        for request in pending:
            stderr.print(render_request(request))
        raise ConfigError(
            "This is not the run's first pause, so a repeated command could answer it by accident. "
            f"To decide it, add --request {pending[0]['id'][:8]}."
        )
    if decisions:
        return [{"id": request["id"]} | decision for request, decision in zip(pending, decisions, strict=True)]
    if option in ("edit", "respond") and len(pending) > 1:
        raise ConfigError(f"{len(pending)} requests are pending, and --{option} applies to one. Use --decisions.")
    for request in pending:
        if option not in (allowed := request["allowed_decisions"]):
            hint = " Use --decisions to decide each request." if len(pending) > 1 else ""
            raise ConfigError(
                f"--{option} does not apply to {request['name']}, which allows: {', '.join(allowed)}.{hint}"
            )
    return [_build_decision(request, option, value) for request in pending]


def _build_decision(request: Request, decision_type: str, value: str = "") -> Decision:
    """`value` is an edit's JSON arguments, or else the message. The id keeps it from applying to a later pause."""
    decision = {"id": request["id"], "type": decision_type}
    if decision_type == "edit":
        arguments = _parse_json(value, dict, 'The arguments must be a JSON object, like {"amount": 50}')
        return decision | {"edited_action": {"name": request["name"], "args": arguments}}
    if decision_type == "respond" and not value.strip() and get_request_kind(request) == "question":
        raise ConfigError(f"The response to {request['name']} is empty. Give some text, or reject the request.")
    return decision | {"message": value} if value or decision_type == "respond" else decision


def _parse_decisions(pending: list[Request], text: str) -> list[Decision]:
    """Parse decisions in the format of `Agent.resume`."""
    usage = 'The decisions must be a JSON list, like [{"type": "approve"}, {"type": "reject", "message": "No."}]'
    decisions = _parse_json(text, list, usage)
    if len(decisions) != len(pending) or not all(isinstance(decision, dict) for decision in decisions):
        names = ", ".join(request["name"] for request in pending)
        raise ConfigError(f"{usage}, with one for each pending request: {names}.")
    return list(decisions)


def _parse_json(text: str, expected_type: type, usage: str) -> Any:
    try:
        value = from_json(text)
    except ValueError as error:
        raise ConfigError(f"{usage}: {error}.") from None
    if not isinstance(value, expected_type):
        raise ConfigError(f"{usage}.")
    return value


def prompt_for_decisions(pending: list[Request]) -> list[Decision] | None:
    """Return None if the user defers any request, with "later", Ctrl-C or Ctrl-D."""
    decisions = []
    try:
        for request in pending:
            stderr.print(render_request(request))
            if (decision := _prompt_for_decision(request)) is None:
                return None
            decisions.append(decision)
    except (EOFError, KeyboardInterrupt):
        stderr.print()
        return None
    return decisions


def _prompt_for_decision(request: Request) -> Decision | None:
    if is_expired(request):
        return _build_decision(request, "reject")
    allowed = request["allowed_decisions"]
    labels = ", ".join(_PROMPT_LABELS[decision_type] for decision_type in allowed)
    while True:
        choice = read_line(f"  {labels}, [l]ater? ").strip().lower()
        value = ""
        match choice := _SHORTCUTS.get(choice, choice):
            case "later":
                return None
            case _ if choice not in allowed:
                print_note("  Type one of the letters in brackets.", "dim")
                continue
            case "edit":
                value = read_line("  All the arguments, as JSON: ", format_exact_json(request["args"]))
            case "respond":
                value = read_line("  Response: ").strip()
            case "reject":
                value = read_line("  A message for the model (optional): ").strip()
        try:
            return _build_decision(request, choice, value)
        except ConfigError as error:
            print_error(error)
