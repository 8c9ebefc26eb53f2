"""Terminal input and output. Text from models and tools is escaped, so that it cannot control the terminal."""

import errno
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

Cell = str | Text

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNSAFE_CHARACTER = re.compile("(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class _StdoutConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "stdout was closed")


class _StderrConsole(Console):
    def on_broken_pipe(self) -> None:
        # A closed stderr must not abort a run between two writes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


stdout = _StdoutConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
"""For a command's output. Style it with `rich.text.Text`: strings are never parsed as markup."""
stderr = _StderrConsole(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
"""For steps, prompts and errors."""


def escape_text(text: object) -> str:
    """Replace each unsafe character with its Unicode escape. Newlines and tabs are kept."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def format_line(text: object, width: int = 200) -> str:
    """Escape `text` and collapse it to one line of at most `width` characters, so that it cannot spoof a step."""
    line = escape_text(" ".join(str(text)[: width * 4].split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"


def format_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value`. The escapes are valid JSON, so it parses back unchanged."""
    return escape_text(json.dumps(value, indent=indent, ensure_ascii=False, default=str))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_run_id(run_id: str) -> str:
    """Abbreviate a generated id. An id that the caller chose is shown in full."""
    return run_id[:8] if _UUID.fullmatch(run_id) else format_line(run_id)


def format_command(*arguments: object) -> str:
    """Build a shell-quoted `loopwright` command."""
    return escape_text(shlex.join(["loopwright", *map(str, arguments)]))


def format_side_effect(side_effect: str | None) -> Text:
    return Text(side_effect or "undeclared", {"read": "green", "destructive": "red"}.get(side_effect or "", "yellow"))


def crop_line(console: Console, line: Text) -> Text:
    if console.is_terminal:
        line.truncate(console.width, overflow="ellipsis")
    return line


def print_columns(
    console: Console, rows: Sequence[Sequence[Cell]], *, header: Sequence[str] = (), indent: int = 0, crop: bool = False
) -> None:
    """Print escaped cells in aligned columns. Unlike a `rich` table, a row is one line, so grep and cut work on it."""
    table = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    if header:
        table.insert(0, [Text(title, "bold") for title in header])
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        line = Text(" " * indent)
        for cell, width in zip(row, widths, strict=True):
            line.append(cell).append(" " * (width - cell.cell_len + 2))
        line.rstrip()
        lines.append(crop_line(console, line) if crop else line)
    if lines:
        console.print(Text("\n").join(lines))


def print_json(value: Any) -> None:
    print(format_json(value, indent=2), flush=True)


def print_note(text: object, style: str = "") -> None:
    stderr.print(Text(escape_text(text), style))


def print_error(error: object) -> None:
    stderr.print(Text.assemble(("Error: ", "bold red"), escape_text(error)))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def read_line(prompt: str, initial_text: str = "") -> str:
    """Prompt for a line, prefilled with `initial_text`. Raises EOFError on Ctrl-D."""
    if not sys.stdout.isatty():  # input() would write the prompt to the redirected stdout.
        stderr.print(prompt, end="")
        return input()
    import readline

    readline.set_startup_hook(lambda: readline.insert_text(initial_text))
    return input(prompt)
