"""A run's secrets: those that its caller gave, and those from each agent's `secrets_provider`. None is stored."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

from pydantic import SecretStr

from loopwright.core.errors import ConfigError, suggest_name
from loopwright.definition import AgentDefinition
from loopwright.governance.redaction import RunRedactor
from loopwright.tools.secrets import bind_secrets
from loopwright.utils.secrets import REDACTED, SecretRedactor


class RunSecrets:
    """The values for one agent of a run. A sub-agent has its parent's, and its own provider overrides them."""

    def __init__(self, agent: AgentDefinition, redactor: RunRedactor) -> None:
        self._agent = agent
        self._redactor = redactor
        self._values: dict[str, str] = {}
        self._subagents: dict[AgentDefinition, RunSecrets] = {}
        self._is_loaded = not agent.secret_names

    def set_values(self, secrets: Any) -> None:
        """Take the caller's `secrets`, which override the top agent's provider."""
        if secrets is not None:
            self._values = self._register_values(secrets, "secrets")

    async def load(self, user: str | None, variables: Mapping[str, Any]) -> None:
        """Call the providers, once for each invocation."""
        if self._is_loaded:
            return
        if not self._agent.secret_names <= self._values.keys():
            self._values = await self._fetch_values(user, variables) | self._values
        await self._load_subagents(user, variables)

    async def require(self, user: str | None, variables: Mapping[str, Any]) -> None:
        """Load the secrets, and raise ConfigError unless every connection that the run can reach has its own."""
        if self._agent.secret_names:
            await self.load(user, variables)
            self._check_values(user)

    def get_subagent_secrets(self, agent: AgentDefinition) -> "RunSecrets":
        return self._subagents.get(agent) or RunSecrets(agent, self._redactor)

    def bind(self) -> AbstractContextManager[None]:
        """Make the values available to the connections that are called inside the block."""
        return bind_secrets(self._values, self._redactor.add)

    async def _load_subagents(self, user: str | None, variables: Mapping[str, Any]) -> None:
        for agent in cast(list[AgentDefinition], self._agent.registry.subagents):
            if agent.secret_names and agent not in self._subagents:
                child = self._subagents[agent] = RunSecrets(agent, self._redactor)
                child._values = self._values | await child._fetch_values(user, variables)
                await child._load_subagents(user, variables)
        self._is_loaded = True

    async def _fetch_values(self, user: str | None, variables: Mapping[str, Any]) -> dict[str, str]:
        provider = self._agent.secrets_provider
        secrets = await provider.fetch_secrets(user, variables) if provider else None
        return {} if secrets is None else self._register_values(secrets, "The result of secrets_provider")

    def _register_values(self, secrets: Any, label: str) -> dict[str, str]:
        """Return the values that are not blank, as text, and redact them from now on."""
        if not isinstance(secrets, Mapping):
            raise ConfigError(f"{label} must map names to values, not be a {type(secrets).__name__}.")
        values, redactor = {}, SecretRedactor()
        for name, value in secrets.items():
            value = value.get_secret_value() if isinstance(value, SecretStr) else value
            if isinstance(value, bool) or not isinstance(value, str | int | None):
                raise ConfigError(f"The secret {name!r} must be a string, not a {type(value).__name__}.")
            if value is not None and (text := str(value).strip()):
                values[str(name)] = text
                redactor.add_explicit(text)
        self._redactor.add(redactor)
        return values

    def _check_values(self, user: str | None) -> None:
        for name, connection in self._agent.registry.secret_names.items():
            value = self._values.get(name)
            if value is None:
                hint = suggest_name(name, self._values)
                problem = f"is missing or empty.{hint} Pass it in `secrets` or with --secret, or set secrets_provider"
            elif not value.isprintable():
                problem = "must be one line, with no control characters"
            elif REDACTED in value:
                problem = "was read from a stored variable, where it is redacted. Look it up by `user` instead"
            else:
                continue
            raise ConfigError(
                f'Connection "{connection}" of agent "{self._agent.settings.name}" needs {{{{secrets.{name}}}}}. '
                f"For user={user!r}, it {problem}."
            )
        for child in self._subagents.values():
            child._check_values(user)
