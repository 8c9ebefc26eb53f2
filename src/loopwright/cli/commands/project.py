"""Commands that create, check and serve a project's agents."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from loopwright.cli.options import AgentFile, AsJson
from loopwright.core.errors import ConfigError


def init(
    directory: Annotated[
        Path, Argument(metavar="[DIR]", help="Default: the working directory.", show_default=False)
    ] = Path(),
) -> None:
    """Start a project with one working agent.

    An existing file is never changed.
    """
    from loopwright.cli.starter import create_project

    create_project(directory)


def check(file: AgentFile, as_json: AsJson = False) -> None:
    """Validate an agent, and say what it can do and cost.

    It calls no model and needs no key. Warnings do not change the exit code.
    """
    from loopwright.cli.check import print_check_report
    from loopwright.cli.loading import load_keyless_agent

    with load_keyless_agent(file) as agent:
        print_check_report(agent.definition, as_json=as_json)


def tools(
    source: Annotated[str, Argument(metavar="SOURCE", help="An API description's file or URL, or an agent file.")],
    include_all: Annotated[bool, Option("--all", help="List destructive and admin operations too.")] = False,
    globs: Annotated[
        list[str] | None, Option("--match", metavar="GLOB", help="Only operations that match. Repeatable.")
    ] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", metavar="TAG", help="Only operations with this tag. Repeatable.")
    ] = None,
    connection: Annotated[
        str | None, Option(metavar="NAME", help="The connection's name. Default: the file's stem.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the tools of an API description or an agent.

    Without --all, it lists what a glob such as `use: shop.*` would select, and reports what that excludes.

    A tool's name is prefixed with its connection's: the operation getOrder of the connection shop is written
    shop.getOrder in an agent file, and the model calls it shop_getOrder.
    """
    from loopwright.cli.listing import is_agent_file, list_agent_tools, list_description_tools, print_listing

    if not is_agent_file(source):
        listing = list_description_tools(source, connection, globs or [], tags or [], include_all=include_all)
        print_listing(listing, first_column="operation", as_json=as_json)
    elif tags or connection:
        raise ConfigError(f"--tag and --connection are for an API description, and {source} is an agent file.")
    else:
        print_listing(list_agent_tools(Path(source), globs or []), first_column="name", as_json=as_json)


def lock(file: AgentFile) -> None:
    """Pin an agent's remote tools in a file to commit.

    From then on, the agent refuses to start if a tool's description or schema has changed.
    """
    from loopwright.agent import write_lock_files
    from loopwright.cli.loading import load_env
    from loopwright.cli.terminal import escape_text, print_note
    from loopwright.tools.lock import get_lock_path

    load_env(file)
    changes, lock_path = write_lock_files(file), get_lock_path(file)
    for change in changes:
        print(escape_text(change))
    print_note(f"Wrote {lock_path}. Review it, then commit it." if changes else f"{lock_path} is up to date.")


def inspect(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Agent files besides those in config/ and the project's root."),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free one.")] = 2025,
) -> None:
    """Watch runs, decide on approvals and edit agents in a browser."""
    import secrets
    import socket

    import uvicorn

    from loopwright.cli.loading import load_env
    from loopwright.inspector import create_app

    for file in files or ():
        if not file.is_file():
            raise ConfigError(f"{file}: there is no such agent file.")
    token = secrets.token_urlsafe()
    app = create_app(load_env(files[0] if files else None), token=token, files=files or ())
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ConfigError(f"Port {port}: {os.strerror(error.errno or 0)}. Choose another with --port.") from None
    print(f"The Inspector is at http://127.0.0.1:{listener.getsockname()[1]}/?token={token}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False)).run([listener])


def serve(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Default: the graphs in langgraph.json, else the project's agent files."),
    ] = None,
    host: Annotated[str, Option(help="Beyond loopback, LOOPWRIGHT_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port.")] = 2024,
    jobs: Annotated[int, Option(min=1, help="The maximum number of concurrent runs.")] = 10,
) -> None:
    """Serve the agents over the LangGraph API, with Studio and the Inspector.

    With LOOPWRIGHT_TOKEN set, callers must send it as a bearer token.
    """
    from loopwright.cli.loading import load_env
    from loopwright.cli.terminal import escape_text

    root = load_env(files[0] if files else None)
    from loopwright.server.launch import ServerLinks, launch_server

    def print_links(links: ServerLinks) -> None:
        print(f"Agents:    {escape_text(', '.join(links.agents))}")
        if unlisted := escape_text(", ".join(links.unlisted)):
            print(f"Unlisted:  {unlisted} (not in langgraph.json: `loopwright serve FILE...`)")
        print(f"API:       {links.api}\nStudio:    {links.studio}\nInspector: {links.inspector}", flush=True)

    launch_server(root, files or (), host=host, port=port, jobs=jobs, on_ready=print_links)
