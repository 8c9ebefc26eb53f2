"""The command that runs an agent for each row of a file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from loopwright.cli.options import AgentFile, BaseUrl, Deps, Model, Provider, Secrets, StorageUrl, User


def batch(
    file: AgentFile,
    rows_file: Annotated[Path, Argument(metavar="ROWS", help="A CSV or JSON Lines file.", show_default=False)],
    output_file: Annotated[
        Path, Option("--output", metavar="FILE", help="The results, as JSON Lines. Another file is another batch.")
    ],
    concurrency: Annotated[int, Option(min=1, max=1000, metavar="N", help="Run this many rows at once.")] = 4,
    dry_run: Annotated[bool, Option("--dry-run", help="Execute the reads, and skip the writes.")] = False,
    user: User = None,
    secret_assignments: Secrets = None,
    deps_reference: Deps = None,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
    storage_url: StorageUrl = None,
) -> None:
    """Run an agent once for each row of a file.

    A row's columns are its run's variables, and a column named "input" is the run's input. Repeating the command
    skips finished rows, retries failed ones and repeats no write.
    """
    from loopwright.cli.batch.execution import run_batch
    from loopwright.cli.dependencies import DependencyOptions
    from loopwright.cli.loading import load_agent
    from loopwright.settings.loading import Source

    with load_agent(file, provider=provider, model=model, base_url=base_url, storage=storage_url) as agent:
        root = Source.from_path(file).root
        dependencies = DependencyOptions(secret_assignments, deps_reference).load_keywords(root)
        options = {"user": user, "dry_run": dry_run}
        raise Exit(run_batch(agent, root, rows_file, output_file, concurrency, options, dependencies))
