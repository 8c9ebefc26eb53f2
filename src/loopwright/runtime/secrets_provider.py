"""The `secrets_provider` setting: the user's function that returns a run's secrets."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.tools.python.function import is_async, run_function
from loopwright.utils.importing import import_object

logger = logging.getLogger("loopwright")

TIMEOUT_SECONDS = 30


class SecretsProvider:
    def __init__(self, setting: Any, root: Path) -> None:
        self._function = import_object(setting, root) if isinstance(setting, str) else setting
        try:
            inspect.signature(self._function).bind("user", "variables")
        except (TypeError, ValueError):
            raise ConfigError("secrets_provider must be a function of two arguments: (user, variables).") from None
        self._is_async = is_async(self._function)

    async def fetch_secrets(self, user: str | None, variables: Mapping[str, Any]) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS) as timeout:
                return await run_function(partial(self._function, user, deepcopy(variables)), on_loop=self._is_async)
        except ConfigError:
            raise
        except Exception as error:
            if timeout.expired():
                raise ConfigError(f"secrets_provider timed out after {TIMEOUT_SECONDS} s for user={user!r}.") from None
            # The exception's text may quote a secret, and a server stores the ConfigError and sends it to its caller.
            logger.warning("secrets_provider raised %r for user=%r.", error, user)
            raise ConfigError(f"secrets_provider raised {type(error).__name__} for user={user!r}.") from error
