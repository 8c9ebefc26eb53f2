"""A connection's sessions: one for all runs, or with `{{secrets.NAME}}` one for each identity."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loopwright.core.errors import ToolError
from loopwright.tools.secrets import Identity
from loopwright.utils.secrets import SecretRedactor

if TYPE_CHECKING:
    from loopwright.tools.mcp.session import MCPSession

MAX_SESSIONS = 100
IDLE_TIMEOUT_SECONDS = 300


class ReconnectingSession:
    """The session for one set of credentials. It is opened on first use, and again when it breaks."""

    def __init__(self, name: str, create_session: Callable[[], "MCPSession"], secrets: SecretRedactor) -> None:
        self.secrets = secrets
        self.call_count = 0
        """The calls that are using it, or waiting for its handshake."""
        self.idle_timer: asyncio.TimerHandle | None = None
        self._name = name
        self._create_session = create_session
        self._session: MCPSession | None = None

    async def connect(self) -> "MCPSession":
        if self._session is None or not self._session.is_usable:
            self.close_when_idle()
            self._session = self._create_session()
        session = self._session
        if error := await session.wait_for_handshake():
            raise ToolError(f'Cannot connect to the MCP server "{self._name}": {error}', passing=True)
        return session

    def cancel_idle_timer(self) -> None:
        if self.idle_timer:
            self.idle_timer.cancel()

    def close_when_idle(self) -> None:
        if self._session:
            self._session.close_when_idle()

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class SessionPool:
    """Use it only on the MCP loop. The identity None is the shared session, which never expires."""

    def __init__(self, create_session: Callable[[Identity | None], ReconnectingSession]) -> None:
        self._create_session = create_session
        self.sessions: dict[Identity | None, ReconnectingSession] = {}
        """The least recently used first."""

    @contextmanager
    def lease_session(self, identity: Identity | None) -> Iterator[ReconnectingSession]:
        session = self.sessions.pop(identity) if identity in self.sessions else self._create_session(identity)
        self.sessions[identity] = session
        session.cancel_idle_timer()
        session.call_count += 1
        try:
            yield session
        finally:
            session.call_count -= 1
            if identity and not session.call_count:
                session.idle_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._evict, identity)
                self._evict_surplus()

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self.sessions.values()))

    def _evict_surplus(self) -> None:
        """A session in use is never closed, so the pool exceeds its size for as long as more are in use."""
        if (surplus := len(self.sessions) - MAX_SESSIONS) > 0:
            for identity in [key for key, session in self.sessions.items() if not session.call_count][:surplus]:
                self._evict(identity)

    def _evict(self, identity: Identity | None) -> None:
        session = self.sessions.pop(identity)
        session.cancel_idle_timer()
        session.close_when_idle()
