"""Runs `loopwright` in a subprocess, with pipes or on a pseudo-terminal."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass

COMMAND = [sys.executable, "-m", "loopwright"]
TIMEOUT_SECONDS = 90


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def find_printed_command(result, suffix):
    [line] = [line for line in result.err.splitlines() if line.endswith(suffix)]
    return shlex.split(line)[1:]


def spawn_cli(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments], text=True, **pipes | options)


class Terminal:
    """Runs the command on its own controlling terminal, so that Ctrl-C sends SIGINT."""

    def __init__(self, *arguments):
        self._master_fd, slave_fd = pty.openpty()
        launcher = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
        command = [sys.executable, "-c", launcher, *COMMAND, *arguments]
        self._process = subprocess.Popen(command, stdin=slave_fd, env=environment)
        os.close(slave_fd)
        self._output = b""
        self._offset = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        os.close(self._master_fd)

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self._output.decode(errors="replace"))

    def expect(self, text):
        while (index := self.text.find(text, self._offset)) < 0:
            assert self._read_chunk(), f"The command exited without printing {text!r}:\n{self.text}"
        self._offset = index + len(text)
        return self

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def wait_for_exit(self):
        while self._read_chunk():
            pass
        return self._process.wait()

    def _read_chunk(self):
        assert select.select([self._master_fd], [], [], TIMEOUT_SECONDS)[0], (
            f"Timed out waiting for output:\n{self.text}"
        )
        try:
            data = os.read(self._master_fd, 65536)
        except OSError:  # Linux raises EIO once the slave side is closed.
            return False
        self._output += data
        return bool(data)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
