"""From settings to an `AgentDefinition`: everything that is the same for all of an agent's runs."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pydantic.alias_generators import to_snake

from loopwright.core.errors import ConfigError
from loopwright.core.tool import Tool
from loopwright.governance.budget import describe_missing_price
from loopwright.governance.guardrails import Guardrails
from loopwright.governance.policy import Policy
from loopwright.middleware.base import HOOK_NAMES, Middleware, select_hooks
from loopwright.middleware.information_tools import InformationToolsMiddleware
from loopwright.middleware.memory import MemoryMiddleware
from loopwright.middleware.recovery_hints import RecoveryHintsMiddleware
from loopwright.middleware.summary import SummaryMiddleware
from loopwright.middleware.tool_search import ToolSearchMiddleware
from loopwright.models.model import Model
from loopwright.runtime.catalog import ToolCatalog
from loopwright.runtime.notification import check_notifier
from loopwright.runtime.questions import ASK_USER, add_question_tool
from loopwright.runtime.secrets_provider import SecretsProvider
from loopwright.settings.governance import GuardrailSettings
from loopwright.settings.loading import Source, load_settings
from loopwright.settings.provider import ProviderSettings
from loopwright.settings.schema import AgentSettings
from loopwright.storage import open_storage
from loopwright.telemetry.emitter import EventFilter
from loopwright.tools.lock import check_lock, get_lock_path
from loopwright.tools.output_schema import OutputSchema
from loopwright.tools.registry import ToolRegistry
from loopwright.tools.subagent import MAX_DEPTH, SubAgent
from loopwright.utils.importing import import_object
from loopwright.utils.secrets import SecretRedactor

LockHandler = Callable[[Path, Sequence[Tool]], object]


@dataclass(frozen=True)
class EvalOverrides:
    """Replaces the environment of an agent and its sub-agents during an eval.

    Its storage is temporary, so a dry run is remembered and asks for approvals, as a real run would.
    """

    storage: str
    env: Mapping[str, str]
    """What `${NAME}` reads."""
    settings: Mapping[str, Any]
    create_model: Callable[[AgentSettings, SecretRedactor], Model]


class AgentDefinition:
    def __init__(
        self,
        source: Source,
        keywords: Mapping[str, Any],
        *,
        handle_lock: LockHandler = check_lock,
        ancestor_files: tuple[Path, ...] = (),
        parent: ProviderSettings | None = None,
        eval_overrides: EvalOverrides | None = None,
    ) -> None:
        """`handle_lock` is called with the lock path and the remote tools of each agent file."""
        self.source = source = replace(source, env=eval_overrides.env) if eval_overrides else source
        self.keywords = keywords
        self.eval_overrides = eval_overrides
        settings = load_settings(source, {**keywords, **eval_overrides.settings} if eval_overrides else keywords)
        self.settings = settings = settings.inherit_from(parent) if parent else settings
        self.secrets = SecretRedactor()
        with source.locate_errors("storage"):
            url = settings.storage and (eval_overrides.storage if eval_overrides else settings.storage)
            self.storage = open_storage(url, source.root) if url else None
        self.secrets.add(self.storage.password if self.storage else None)
        with source.locate_errors("model"):
            if eval_overrides:
                self.model = eval_overrides.create_model(settings, self.secrets)
            else:
                self.model = Model(settings, prices=settings.budget.prices, secrets=self.secrets)
        with source.locate_errors("output_schema"):
            schema = settings.output_schema
            self.output_schema = None if schema is None else OutputSchema(schema, source)
        with source.locate_errors("secrets_provider"):
            provider = settings.secrets_provider
            self.secrets_provider = None if provider is None else SecretsProvider(provider, source.root)
        self.guardrails = Guardrails(settings.guardrails, source)
        patterns = [entry for entry in settings.guardrails.input if entry.pii or entry.regex]
        self.variable_guardrails = Guardrails(GuardrailSettings(input=patterns), source)
        """The input guardrails that suit any value. A user's function expects the whole input."""
        shows_details = settings.show_steps_to_user and not settings.hide_step_details
        self.event_filter = EventFilter(settings.show_steps_to_user, shows_details, not settings.guardrails.output)
        self.history_window = sys.maxsize if settings.memory_summary else settings.memory_window
        """How many of a thread's turns reach the model, whole or summarized."""
        self.tool_search = ToolSearchMiddleware(settings.tool_search)
        middleware = self._list_middleware()
        self.hooks = {name: select_hooks(middleware, name) for name in HOOK_NAMES}
        self.hooks["after_agent"].reverse()
        # Another process may resume a run from the file alone only if no keyword changed what the agent may do.
        matches_file = {to_snake(key) for key in keywords} <= {*ProviderSettings.model_fields, "storage"}
        self.file = source.file if matches_file else None

        self._handle_lock = handle_lock
        self._ancestor_files = (*ancestor_files, source.file) if source.file else ancestor_files
        self._subagents: dict[Path | AgentDefinition, AgentDefinition] = {}
        self.registry: ToolRegistry = ToolRegistry(
            add_question_tool(settings), source, self.secrets, self._load_subagent
        )
        try:
            question_tools = [agent.registry.tools[ASK_USER] for agent in self.iter_agents() if agent.settings.ask_user]
            self.policy: Policy = Policy(settings, source, list(self.registry.iter_tools()), question_tools)
            self.catalog = ToolCatalog(self.registry, [self.policy])
            self._check_consistency()
        except BaseException:
            self.close()
            raise

        self.secret_names = {name for agent in self.iter_agents() for name in agent.registry.secret_names}
        """The `{{secrets.NAME}}` of this agent's connections and of its sub-agents'."""
        budgets = [agent.settings.budget for agent in self.iter_agents()]
        self.is_metered = any(budget.max_tokens or budget.max_cost_usd or budget.max_tool_calls for budget in budgets)
        may_pause = any(agent.policy.may_ask or agent.settings.ask_user for agent in self.iter_agents())
        only_reads = all(tool.reads and not tool.settings.open_world for tool in self.registry.iter_tools())
        self.needs_checkpoints = may_pause or self.is_metered or not only_reads
        """False if a crashed run can simply start again from its input."""

    def iter_agents(self) -> Iterator["AgentDefinition"]:
        """Yield this agent and its sub-agents, recursively."""
        yield self
        for agent in self.registry.subagents:
            yield from cast(AgentDefinition, agent).iter_agents()

    def close(self) -> None:
        self.registry.close()
        for agent in self._subagents.values():
            agent.close()
        if self.storage:
            self.storage.close()

    def _list_middleware(self) -> list[Middleware]:
        """Return the middleware from the outermost to the innermost."""
        settings, middleware = self.settings, list[Middleware]()
        memory = None
        if settings.memory_key:
            memory = MemoryMiddleware(self.storage, settings, saves_dry_runs=self.eval_overrides is not None)
            middleware.append(memory)
        if settings.memory_summary:
            middleware.append(SummaryMiddleware(settings.memory_window, memory))
        for index, entry in enumerate(settings.middleware):
            with self.source.locate_errors("middleware", index):
                middleware.append(_load_middleware(entry, self.source.root))
        if settings.default_information_tools:
            middleware.append(InformationToolsMiddleware(settings.default_information_tools))
        return [*middleware, self.tool_search, RecoveryHintsMiddleware()]

    def _load_subagent(self, agent: str | SubAgent) -> "AgentDefinition":
        if isinstance(agent, str):
            return self._load_subagent_file(agent)
        definition, overrides = cast(AgentDefinition, agent), self.eval_overrides
        if overrides and definition not in self._subagents:  # The user's own object keeps its storage and its model.
            self._subagents[definition] = AgentDefinition(
                definition.source, definition.keywords, eval_overrides=overrides
            )
        return self._subagents.get(definition, definition)

    def _load_subagent_file(self, path: str) -> "AgentDefinition":
        source, ancestors = Source.from_path(self.source.directory / path), self._ancestor_files
        assert source.file
        if source.file in ancestors:
            cycle = (*ancestors[ancestors.index(source.file) :], source.file)
            raise ConfigError(f"these agents use each other in a cycle: {' -> '.join(file.name for file in cycle)}.")
        if len(ancestors) > MAX_DEPTH:
            raise ConfigError(f"sub-agents may be nested at most {MAX_DEPTH} deep.")
        if source.file not in self._subagents:
            self._subagents[source.file] = AgentDefinition(
                source,
                {},
                handle_lock=self._handle_lock,
                ancestor_files=ancestors,
                parent=self.settings,
                eval_overrides=self.eval_overrides,
            )
        return self._subagents[source.file]

    def _check_consistency(self) -> None:
        if self.registry.depth > MAX_DEPTH:
            raise self.source.create_error(("tools",), f"sub-agents may be nested at most {MAX_DEPTH} deep.")
        for name in self.catalog.required:
            if name not in self.catalog.tools:
                raise self.source.create_error(
                    ("tools",), f"{name} has require_usage, but every call of it would be denied."
                )
        if self.registry.notifier:
            with self.source.locate_errors("approval_notifier"):
                check_notifier(self.registry.notifier, has_storage=self.storage is not None)
        if self.source.file:
            remote = {tool.tool.operation: tool.tool for tool in self.registry.own_tools if tool.tool.operation}
            self._handle_lock(get_lock_path(self.source.file), list(remote.values()))
        for section, budget in ("budget", self.settings.budget), ("user_budget", self.settings.user_budget):
            for agent in self.iter_agents() if budget and budget.max_cost_usd else ():
                if agent.model.name not in self.settings.budget.prices and agent.model.get_price() is None:
                    message = describe_missing_price(agent.model.name, section)
                    raise self.source.create_error((section, "max_cost_usd"), message)


def _load_middleware(entry: Any, root: Path) -> Middleware:
    middleware = import_object(entry, root) if isinstance(entry, str) else entry
    if not isinstance(middleware, Middleware):
        raise ConfigError(f"middleware must be an instance of loopwright.Middleware, not {middleware!r}.")
    for name in HOOK_NAMES:
        if not inspect.iscoroutinefunction(getattr(middleware, name)):
            raise ConfigError(f"{type(middleware).__name__}.{name} must be defined with `async def`.")
    return middleware
