"""A child process that returns one result and never outlives its parent: both sides of the protocol."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

from loopwright.core.errors import ConfigError, ProviderError

ERROR_CLASSES = {error.__name__: error for error in (ConfigError, ProviderError)}
LOG_LINES_SHOWN = 5


class ChildProcess:
    """Runs a module of this package. In the `background` its stderr is captured, and it gets no Ctrl-C."""

    def __init__(
        self, module: str, *arguments: str, background: bool = False, environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile() if background else None  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=background,
        )
        atexit.register(self.close)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def read_result(self, failure_message: str) -> dict[str, Any]:
        """Return the job's result or raise its error. `failure_message` explains an exit with neither."""
        assert self._process.stdout
        with self._process.stdout as pipe:
            line = pipe.readline()
        if not line:
            raise ProviderError(f"{failure_message}.{self._read_log_head()}")
        result: dict[str, Any] = json.loads(line)
        if "error" in result:
            self._process.wait()
            raise ERROR_CLASSES[result["error"]](result["message"] + self._read_log_head())
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._log):
            if file:
                file.close()

    def _read_log_head(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return "".join(f"\n  {line}" for line in lines[:LOG_LINES_SHOWN])


def run_child_job(job: Callable[..., dict[str, Any]]) -> None:
    """In the child: run `job` on the command-line arguments, print its result, and live until the parent exits."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports Ctrl-C.
    # Whatever libraries print must not be taken for the result.
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        print(json.dumps(job(*sys.argv[1:])), file=to_parent, flush=True)
    except (ConfigError, ProviderError) as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}), file=to_parent, flush=True)
    else:
        watcher.join()


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent never writes, and the system closes the pipe however it exits.
    os._exit(0)
