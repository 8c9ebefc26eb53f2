"""The options `--secret` and `--deps`."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopwright.core.errors import ConfigError
from loopwright.utils.importing import import_object


@dataclass(frozen=True)
class DependencyOptions:
    secret_assignments: Sequence[str] | None = None
    """Each is NAME=VARIABLE. A value on the command line would show in `ps` and in the shell's history."""
    deps_reference: str | None = None

    def load_keywords(self, root: Path) -> dict[str, Any]:
        """Return the keywords of `run` and `resume`. Call it after the project's `.env` is read."""
        secrets = dict(map(_read_secret, self.secret_assignments or ()))
        with redirect_stdout(sys.stderr):  # What a module prints on import is not part of the output.
            deps = import_object(self.deps_reference, root) if self.deps_reference else None
        return {"secrets": secrets, "deps": deps}

    def list_arguments(self) -> list[str]:
        arguments = [part for assignment in self.secret_assignments or () for part in ("--secret", assignment)]
        return [*arguments, "--deps", self.deps_reference] if self.deps_reference else arguments


def _read_secret(assignment: str) -> tuple[str, str]:
    name, separator, variable = assignment.partition("=")
    if not (separator and name and os.environ.get(variable)):
        raise ConfigError(  # The argument is not quoted, since it may be the secret itself.
            "--secret takes a name and an environment variable that is set, as in --secret token=SHOP_TOKEN."
        )
    return name, os.environ[variable]
