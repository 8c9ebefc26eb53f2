"""The `loopwright` command."""

import io
import sys
from typing import Annotated

import typer

from loopwright.cli.commands.batch import batch
from loopwright.cli.commands.evals import case, eval
from loopwright.cli.commands.execution import chat, demo, expire, resume, run
from loopwright.cli.commands.login import login
from loopwright.cli.commands.project import check, init, inspect, lock, serve, tools
from loopwright.cli.commands.runs import cancel, forget, prune, runs, show
from loopwright.cli.options import ExitCode
from loopwright.core.errors import AgentError, ConfigError, RunError

# Rich markup would double the time that `--help` takes.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

# `--help` lists the commands in this order.
for command in (
    *(init, demo, run, chat, batch, check, tools, lock, login, eval, case),
    *(runs, show, inspect, resume, expire, cancel, forget, prune, serve),
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"loopwright {version('loopwright')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def loopwright(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Run agents that are always bounded, never repeat a write by accident, and say why they stopped.

    Exit codes: 0 complete, 1 failed, 2 bad usage or settings, 3 halted, 4 awaiting approval or input,
    5 a write may or may not have taken effect.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An encoding error must not discard a completed run's output.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="loopwright")
    except (ConfigError, AgentError) as error:
        from loopwright.cli.terminal import print_error

        print_error(error)
        raise SystemExit(ExitCode.USAGE if isinstance(error, ConfigError | RunError) else ExitCode.FAILED) from None
