"""Commands that execute an agent."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from loopwright.cli.options import (
    AgentFile,
    AsJson,
    BaseUrl,
    Deps,
    MaxCost,
    MaxSeconds,
    MaxTokens,
    MaxToolCalls,
    Model,
    Provider,
    RunId,
    Secrets,
    StorageUrl,
    User,
    Vars,
    VarsFile,
)
from loopwright.core.errors import ConfigError, RunError


def run(
    file: AgentFile,
    input: Annotated[
        str | None, Argument(metavar="[INPUT]", help="Text or a JSON object. With -, it is read from standard input.")
    ] = None,
    assignments: Vars = None,
    vars_file: VarsFile = None,
    attachments: Annotated[
        list[Path] | None, Option("--attach", metavar="FILE", help="Attach an image or a PDF. Repeatable.")
    ] = None,
    as_json: AsJson = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Execute the reads, and only show the writes.")] = False,
    run_id: Annotated[
        str | None, Option("--run-id", metavar="ID", help="Name the run. Repeating a finished id repeats no work.")
    ] = None,
    user: User = None,
    secret_assignments: Secrets = None,
    deps_reference: Deps = None,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
    storage_url: StorageUrl = None,
    max_tokens: MaxTokens = None,
    max_cost_usd: MaxCost = None,
    max_tool_calls: MaxToolCalls = None,
    max_seconds: MaxSeconds = None,
) -> None:
    """Run an agent once.

    The answer goes to stdout and the steps to stderr. At a terminal, it prompts for approvals and for answers to
    a tool's questions; elsewhere the run pauses, and the command that resumes it is printed.
    """
    from loopwright.cli.dependencies import DependencyOptions
    from loopwright.cli.inputs import read_input, read_variables
    from loopwright.cli.loading import load_agent
    from loopwright.cli.session import Session

    run_input, variables = read_input(input), read_variables(vars_file, assignments)
    overrides = {"provider": provider, "model": model, "base_url": base_url, "storage": storage_url}
    with load_agent(file, **overrides) as agent:
        session = Session(agent, file, DependencyOptions(secret_assignments, deps_reference), **overrides)
        budget = _build_budget(max_tokens, max_cost_usd, max_tool_calls, max_seconds)
        result = session.start_run(
            run_input,
            variables=variables,
            attachments=attachments,
            run_id=run_id,
            user=user,
            dry_run=dry_run,
            budget=budget,
        )
        raise Exit(session.report_result(result, as_json=as_json))


def chat(
    file: AgentFile,
    assignments: Vars = None,
    vars_file: VarsFile = None,
    user: User = None,
    secret_assignments: Secrets = None,
    deps_reference: Deps = None,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
    storage_url: StorageUrl = None,
) -> None:
    """Chat with an agent.

    Each line is one run, which remembers those before it. Ctrl-C cancels a run; /exit or Ctrl-D exits.
    """
    from loopwright.cli.dependencies import DependencyOptions
    from loopwright.cli.inputs import read_variables
    from loopwright.cli.session import run_chat

    overrides = {"provider": provider, "model": model, "base_url": base_url, "storage": storage_url}
    dependencies = DependencyOptions(secret_assignments, deps_reference)
    raise Exit(run_chat(file, overrides, dependencies, variables=read_variables(vars_file, assignments), user=user))


def resume(
    run_id: RunId,
    approve: Annotated[bool, Option("--approve", help="Approve every pending call.")] = False,
    reject: Annotated[bool, Option("--reject", help="Reject every pending request.")] = False,
    message: Annotated[str | None, Option(metavar="TEXT", help="With --reject: tell the model why.")] = None,
    edit: Annotated[
        str | None, Option(metavar="JSON", help="Execute the one pending call with these arguments instead.")
    ] = None,
    respond: Annotated[
        str | None, Option(metavar="TEXT", help="Answer the one pending question, or confirm the one unknown write.")
    ] = None,
    decision_list: Annotated[
        str | None, Option("--decisions", metavar="JSON", help="A list with one decision for each pending request.")
    ] = None,
    request_id: Annotated[
        str | None,
        Option(
            "--request", metavar="ID", help="Decide only if this request is pending. Required after the first pause."
        ),
    ] = None,
    secret_assignments: Secrets = None,
    deps_reference: Deps = None,
    as_json: AsJson = False,
    agent_file: Annotated[
        Path | None, Option("--agent", metavar="FILE", help="The agent file. Default: the one in the run's record.")
    ] = None,
    storage_url: StorageUrl = None,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
    extra_iterations: Annotated[
        int | None, Option(metavar="N", help="Continue a halted run, with this many more iterations.")
    ] = None,
    max_tokens: MaxTokens = None,
    max_cost_usd: MaxCost = None,
    max_tool_calls: MaxToolCalls = None,
    max_seconds: MaxSeconds = None,
) -> None:
    """Resume a paused, crashed, halted or failed run.

    With no decision, it prompts for one at a terminal. A run that crashed, or failed on its provider or storage, needs
    none. A run that a limit halted needs --extra-iterations or a higher budget.
    """
    from loopwright.agent import check_run_provider
    from loopwright.cli.dependencies import DependencyOptions
    from loopwright.cli.inputs import build_decisions
    from loopwright.cli.loading import find_storage, load_agent
    from loopwright.cli.session import Session
    from loopwright.cli.stored_runs import find_agent_file, find_run
    from loopwright.cli.terminal import print_note
    from loopwright.core.result import Result

    values = {"edit": edit, "respond": respond, "decisions": decision_list}
    chosen = {name: value for name, value in values.items() if value is not None}
    chosen |= {name: message or "" for name, is_set in (("approve", approve), ("reject", reject)) if is_set}
    if len(chosen) > 1:
        raise ConfigError("Give only one of --approve, --reject, --edit, --respond and --decisions.")
    if message is not None and not reject:
        raise ConfigError("--message requires --reject.")
    budget = _build_budget(max_tokens, max_cost_usd, max_tool_calls, max_seconds)
    has_limits = extra_iterations is not None or budget is not None
    if chosen and has_limits:
        raise ConfigError("A decision is for a paused run, and --extra-iterations and --max-* are for a halted one.")

    storage = find_storage(storage_url, agent_file)
    record = find_run(storage, run_id)
    pending = (Result.from_record(record.result).pending or []) if record.status == "paused" and record.result else []
    decisions: list[Any] | None = None
    has_ended = record.status == "finished" and not has_limits and (record.halted != "provider_error" or bool(chosen))
    if has_ended:
        decisions = []  # With None, a failed run would be retried.
        print_note("This run has already ended, so nothing is run. This is its result.", "yellow")
    elif chosen and not (pending or request_id or reject):  # Run twice, it would answer the pause that it led to.
        state = storage.get_run_state(record)
        raise RunError(f"Run {record.id} has no pending request: its state is {state}. Resume it with no decision.")
    elif chosen and not any(request["id"].startswith(request_id or "") for request in pending):
        print_note("That request is not pending, so the decision is not applied.", "yellow")
    elif chosen:
        is_later_pause = bool(storage.runs.list_events(record.id, types=["approval_decided"]))
        decisions = build_decisions(pending, *chosen.popitem(), requires_id=is_later_pause and not request_id)

    file = find_agent_file(record, agent_file)
    overrides = {"provider": provider, "model": model, "base_url": base_url}
    with load_agent(file, storage=storage.url, **overrides) as agent:
        if provider is None and not has_ended:
            check_run_provider(agent, record.id)
        dependencies = DependencyOptions(secret_assignments, deps_reference)
        session = Session(agent, file, dependencies, storage=storage_url, **overrides)
        result = session.resume_run(record.id, pending, decisions, extra_iterations=extra_iterations, budget=budget)
        raise Exit(session.report_result(result, as_json=as_json))


def expire(
    file: AgentFile,
    storage_url: StorageUrl = None,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
) -> None:
    """Resume an agent's runs whose requests have expired.

    The requests count as rejected. It never prompts, so it suits cron. It exits with 1 if a run fails or cannot be
    resumed from FILE.
    """
    from loopwright.cli.expiry import resume_expired_runs
    from loopwright.cli.loading import load_agent

    with load_agent(file, provider=provider, model=model, base_url=base_url, storage=storage_url) as agent:
        raise Exit(resume_expired_runs(agent, file, checks_provider=provider is None))


def demo(
    player_id: Annotated[str, Option("--player", metavar="ID", help="The player to review.")] = "player_42",
    as_json: AsJson = False,
    provider: Provider = None,
    model: Model = None,
    base_url: BaseUrl = None,
) -> None:
    """Watch an agent work against a small back office.

    It looks up a player over HTTP and posts a risk summary. It uses Groq or OpenRouter if a key is set, and otherwise
    a model on this machine.
    """
    from loopwright.cli.loading import find_storage, load_env
    from loopwright.cli.rendering import print_demo_report
    from loopwright.cli.session import Session
    from loopwright.cli.terminal import print_note
    from loopwright.demo.agent import AGENT_FILE, build_variables, open_demo
    from loopwright.demo.service import KYC

    if player_id not in KYC:
        raise ConfigError(f'The back office has no player "{player_id}". It has: {", ".join(KYC)}.')
    load_env()
    overrides = {"provider": provider, "model": model, "base_url": base_url, "storage": find_storage().url}
    with open_demo(**{key: value for key, value in overrides.items() if value}) as demo:
        if base_url and demo.agent.settings.provider == "local":
            raise ConfigError("--base-url needs a provider at that address. Add --provider openai.")
        print_note(f"A back office is up at {demo.service.url}. The agent will review {player_id}.\n", "dim")
        session = Session(demo.agent, AGENT_FILE)
        result = session.start_run(None, variables=build_variables(player_id))
        if as_json:
            raise Exit(session.report_result(result, as_json=True))
        session.print_status(result)
        print_demo_report(result, [message["text"] for message in demo.service.messages])
        raise Exit(session.get_exit_code(result))


def _build_budget(
    max_tokens: int | None, max_cost_usd: float | None, max_tool_calls: int | None, max_seconds: float | None
) -> dict[str, float] | None:
    limits = {
        "max_tokens": max_tokens,
        "max_cost_usd": max_cost_usd,
        "max_tool_calls": max_tool_calls,
        "max_seconds": max_seconds,
    }
    return {key: limit for key, limit in limits.items() if limit is not None} or None
