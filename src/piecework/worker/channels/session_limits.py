"""Limits on what sessions can hold of a worker. At a limit the oldest goes, and not the newest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from piecework.channels.session import Socket
from piecework.protocol.channels.encryption import MAX_RECORD_BYTES

MAX_SESSIONS = 4096
# A session with no channel has paid nothing.
MAX_UNATTACHED = 256
ATTACH_SECS = 120
MAX_ARRIVING_BYTES = 256 * 2**20
"""Of large frames that have arrived only in part, over all sessions."""


class SessionLimits:
    def __init__(self) -> None:
        self.sockets: set[LimitedSocket] = set()
        self.unattached: dict[LimitedSocket, None] = {}
        self.arriving: dict[LimitedSocket, int] = {}

    def add_unattached(self, socket: "LimitedSocket") -> None:
        self.unattached[socket] = None
        if len(self.unattached) > MAX_UNATTACHED:
            next(iter(self.unattached)).evict()

    def set_arriving(self, socket: "LimitedSocket", size: int) -> None:
        self.arriving[socket] = size
        while sum(self.arriving.values()) > MAX_ARRIVING_BYTES:
            next(iter(self.arriving)).evict()


class LimitedSocket:
    """A session's socket, which counts towards the limits and can be evicted."""

    def __init__(self, socket: Socket, limits: SessionLimits) -> None:
        self._socket = socket
        self._limits = limits
        self._deadline: asyncio.Timeout | None = None
        self._since_last_frame = 0

    @asynccontextmanager
    async def until_evicted(self) -> AsyncIterator[None]:
        """Count this socket during the block, which an eviction ends with `TimeoutError`."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._limits.sockets.add(self)
                self.set_attached(False)
                yield
        finally:
            self._forget()

    async def send(self, data: bytes) -> None:
        await self._socket.send(data)

    async def close(self) -> None:
        await self._socket.close()

    async def receive(self) -> bytes:
        record = await self._socket.receive()
        self._since_last_frame += len(record)
        if self._since_last_frame > 2 * MAX_RECORD_BYTES and self._deadline is not None:
            self._limits.set_arriving(self, self._since_last_frame)
        return record

    def note_frame(self) -> None:
        self._since_last_frame = 0
        self._limits.arriving.pop(self, None)

    def set_attached(self, is_attached: bool) -> None:
        """Lift the session's deadline, or give it a short while to attach a channel."""
        self._limits.unattached.pop(self, None)
        self._expire_in(None if is_attached else ATTACH_SECS)
        if not is_attached and self._deadline is not None:
            self._limits.add_unattached(self)

    def evict(self) -> None:
        self._expire_in(0)
        self._forget()

    def _forget(self) -> None:
        self._deadline = None
        self._limits.sockets.discard(self)
        self._limits.unattached.pop(self, None)
        self._limits.arriving.pop(self, None)

    def _expire_in(self, secs: float | None) -> None:
        if self._deadline is not None:
            when = None if secs is None else asyncio.get_running_loop().time() + secs
            with suppress(RuntimeError):  # It has just expired.
                self._deadline.reschedule(when)
