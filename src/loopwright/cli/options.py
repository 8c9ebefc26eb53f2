"""The arguments, options and exit codes that several commands share."""

from enum import IntEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class ExitCode(IntEnum):
    COMPLETE = 0
    FAILED = 1
    USAGE = 2
    HALTED = 3
    PAUSED = 4
    DOUBTFUL = 5
    INTERRUPTED = 130


AgentFile = Annotated[Path, Argument(metavar="FILE", help="The agent file.", show_default=False)]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or a unique prefix of it.", show_default=False)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

Vars = Annotated[list[str] | None, Option("--var", metavar="a.b=VALUE", help="Set a variable, as text. Repeatable.")]
VarsFile = Annotated[Path | None, Option("--vars", metavar="FILE", help="Read variables from a JSON or YAML file.")]
User = Annotated[str | None, Option("--user", metavar="NAME", help="The run's user. Tools can read it.")]
Secrets = Annotated[
    list[str] | None,
    Option("--secret", metavar="NAME=VARIABLE", help="Read {{secrets.NAME}} from an environment variable. Repeatable."),
]
Deps = Annotated[str | None, Option("--deps", metavar="MODULE:OBJECT", help="What tools get as ToolContext.deps.")]

_BUDGET_PANEL = "Budget for the whole run"
MaxTokens = Annotated[int | None, Option(metavar="N", help="Input and output tokens.", rich_help_panel=_BUDGET_PANEL)]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Dollars spent on models.", rich_help_panel=_BUDGET_PANEL)]
MaxToolCalls = Annotated[int | None, Option(metavar="N", help="Executed tool calls.", rich_help_panel=_BUDGET_PANEL)]
MaxSeconds = Annotated[float | None, Option(metavar="N", help="Running time.", rich_help_panel=_BUDGET_PANEL)]

Provider = Annotated[
    str | None,
    Option("--provider", metavar="NAME", help="Use this provider, such as groq, openai, anthropic or local."),
]
Model = Annotated[str | None, Option("--model", metavar="ID", help="Use this model.")]
BaseUrl = Annotated[str | None, Option("--base-url", metavar="URL", help="The provider's base URL.")]

StorageUrl = Annotated[
    str | None,
    Option("--storage", metavar="URL", help="The database. Default: LOOPWRIGHT_STORAGE, else this project's own."),
]
StorageAgentFile = Annotated[Path | None, Option("--agent", metavar="FILE", help="Use the storage of this agent file.")]
