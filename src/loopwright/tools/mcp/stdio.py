"""The stdio transport and the server's process.

The SDK's transport reads a line of any length into memory, and leaves the server running if its parent is killed.
"""

import asyncio
import json
import os
import shutil
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from loopwright.settings.mcp import MCPServer
from loopwright.tools.openapi.transport import MAX_RESPONSE_BYTES
from loopwright.utils.concurrency import run_in_thread
from loopwright.utils.json_values import to_json

MAX_LOG_LINES = 10
MAX_LINE_BYTES = 4000
SHUTDOWN_TIMEOUT_SECONDS = 2

_KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)
_SAFE_VARIABLES = {"LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"}
_PROXY_VARIABLES = {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}

# Leads the server's process group. Its stdin closes when this process dies, even by SIGKILL; it then kills the group.
_WATCHDOG_SCRIPT = f"trap '' TERM HUP; read _; kill -TERM 0; sleep {SHUTDOWN_TIMEOUT_SECONDS}; kill -KILL 0"


class StdioTransport:
    """One server process and the pipes to it."""

    _process: Process | None = None
    _watchdog: Process | None = None

    def __init__(self, server: MCPServer, base_directory: Path) -> None:
        self._server = server
        self._base_directory = base_directory
        self._has_responded = False
        self._stdout_closed = False
        self.overflowed = False
        self.last_lines: deque[str] = deque(maxlen=MAX_LOG_LINES)

    @property
    def has_exited(self) -> bool:
        return self._stdout_closed or bool(self._process and self._process.returncode)

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Any]:
        try:
            process = self._process = await self._start_process()
            assert process.stdin and process.stdout and process.stderr
            to_session, incoming = anyio.create_memory_object_stream[SessionMessage]()
            outgoing, from_session = anyio.create_memory_object_stream[SessionMessage]()
            # The readers outlast the session, since a full pipe would keep the server from exiting.
            pipe_tasks = [
                asyncio.create_task(_write_messages(from_session, process.stdin)),
                asyncio.create_task(self._read_messages(process.stdout, to_session)),
                asyncio.create_task(self._read_stderr(process.stderr)),
            ]
            watcher = asyncio.create_task(self._watch_exit(process, to_session))
            try:
                with incoming, outgoing:
                    yield incoming, outgoing
            finally:
                watcher.cancel()
                with anyio.CancelScope(shield=True):
                    if self._has_responded and not self.overflowed:
                        await _wait_for_exit(process)  # Its stdin is closed.
                    self._send_signal(signal.SIGTERM)
                    await _wait_for_exit(process)
                    await asyncio.wait(pipe_tasks, timeout=0.2)
        finally:
            self._send_signal(_KILL_SIGNAL)

    async def _start_process(self) -> Process:
        server = self._server
        inherited = {name: value for name, value in os.environ.items() if _is_inherited(name, value)}
        environment = get_default_environment() | inherited | server.env
        program = await run_in_thread(lambda: _find_program(server.command or "", self._base_directory, environment))
        directory = self._base_directory / Path(server.cwd or ".").expanduser()
        if not directory.is_dir():
            raise OSError(f'its "cwd", {directory}, is not a directory')
        if os.name == "posix":
            self._watchdog = await asyncio.create_subprocess_shell(
                _WATCHDOG_SCRIPT, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env={"PATH": os.defpath}, process_group=0
            )
        return await asyncio.create_subprocess_exec(
            program,
            *server.args,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            limit=MAX_RESPONSE_BYTES,
            cwd=directory,
            env=environment,
            process_group=self._watchdog.pid if self._watchdog else None,
        )

    async def _read_messages(self, pipe: asyncio.StreamReader, session: ObjectSendStream[SessionMessage]) -> None:
        async with session:
            try:
                async for line in pipe:
                    if message := self._parse_message(line):
                        self._has_responded = True
                        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                            await session.send(message)
            except ValueError:  # The line is over `limit`.
                self.overflowed = True
            self._stdout_closed = True
        while await pipe.read(MAX_RESPONSE_BYTES):
            pass

    def _parse_message(self, line: bytes) -> SessionMessage | None:
        try:
            # Through to_json: JavaScript servers cut emoji in half, and the SDK's parser refuses what is left.
            text = to_json(json.loads(line.decode("utf-8-sig", "replace")))
            return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
        except (ValueError, RecursionError):  # A banner or a stray print.
            self._record_line(line)
            return None

    async def _read_stderr(self, pipe: asyncio.StreamReader) -> None:
        while not pipe.at_eof():
            with suppress(ValueError):  # The line is over `limit`.
                self._record_line(await pipe.readline())

    def _record_line(self, line: bytes) -> None:
        # Never truncated: half of a credential would escape redaction.
        if text := line.decode(errors="replace").rstrip() if len(line) < MAX_LINE_BYTES else "(a very long line)":
            self.last_lines.append(text)

    async def _watch_exit(self, process: Process, session: ObjectSendStream[SessionMessage]) -> None:
        """Kill the children of a server that failed, since they hold its pipe. A launcher exits with 0."""
        while not process.returncode:
            await asyncio.sleep(0.1)
        self._send_signal(_KILL_SIGNAL)
        await asyncio.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        await session.aclose()  # A child that left the process group may hold the pipe for ever.

    def _send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self._watchdog:
                os.killpg(self._watchdog.pid, signal_number)
            elif self._process:
                self._process.terminate()


async def _write_messages(session: ObjectReceiveStream[SessionMessage], pipe: asyncio.StreamWriter) -> None:
    async with session:
        async for item in session:
            pipe.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
    pipe.close()


async def _wait_for_exit(process: Process) -> None:
    # Not `process.wait()`, which also waits for the server's children to close its pipes.
    with anyio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS):
        while process.returncode is None:
            await asyncio.sleep(0.005)


def _is_inherited(name: str, value: str) -> bool:
    return name in _SAFE_VARIABLES or (name.upper() in _PROXY_VARIABLES and "@" not in value)  # "@" follows a password.


def _find_program(command: str, base_directory: Path, environment: dict[str, str]) -> str:
    # Python's own directory has the servers installed beside Loopwright, in an environment that may not be activated.
    path = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    is_path = Path(command).name != command
    if program := shutil.which(str(base_directory / Path(command).expanduser()) if is_path else command, path=path):
        return str(Path(program).absolute())
    first, *rest = command.split() or [command]
    if rest:
        raise OSError(f'"command" must be a program alone, such as "{first}". Put its arguments in "args"')
    location = f"from {base_directory}" if is_path else "on the PATH"
    raise OSError(f'no program "{command}" was found {location}. Install it, or give its full path')
