"""Copies records between a client's WebSocket and a worker's, without reading them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from starlette.websockets import WebSocket, WebSocketDisconnect

_NORMAL, _GOING_AWAY, _UNSUPPORTED = 1000, 1001, 1003
_SERVICE_RESTART = 1012
_CLOSE_SECS = 2
# The client's key, the worker's answer, and the client's stream header.
_HANDSHAKE_RECORDS = 3
_LOOKS_WHILE_IDLE = 10

_ENDS = {
    "closed": (_NORMAL, "the other end has left"),
    "not_binary": (_UNSUPPORTED, "a session has only binary messages"),
    "handshake_too_slow": (_GOING_AWAY, "the handshake took too long"),
    "idle": (_GOING_AWAY, "the session was idle for too long"),
    "stopping": (_SERVICE_RESTART, "the node is stopping"),
}


@dataclass(slots=True)
class PipeTotals:
    records: int = 0
    bytes: int = 0


class Pipe:
    """Joins two sockets. For backpressure, a record is read only once the last is written."""

    def __init__(self, client: WebSocket, worker: WebSocket, totals: PipeTotals) -> None:
        self._sockets = (client, worker)
        self._totals = totals
        self._records = 0

    async def run(self, idle_secs: float, handshake_secs: float) -> str:
        """Copy until either end leaves or a limit is passed, close both, and return the reason."""
        client, worker = self._sockets
        work = self._copy(client, worker), self._copy(worker, client)
        tasks = [*map(asyncio.create_task, (*work, self._watch(idle_secs, handshake_secs)))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        end = done.pop().result()
        await asyncio.gather(*(close(socket, *_ENDS[end]) for socket in self._sockets))
        return end

    async def _copy(self, source: WebSocket, target: WebSocket) -> str:
        receive, send, totals = source.receive, target.send, self._totals
        while (record := (message := await receive()).get("bytes")) is not None:
            self._records += 1
            totals.records += 1
            totals.bytes += len(record)
            try:
                await send({"type": "websocket.send", "bytes": record})
            except (WebSocketDisconnect, RuntimeError):
                continue  # The other direction ends the session, after the target's last records.
        if message["type"] == "websocket.receive":
            return "not_binary"
        return "stopping" if message["code"] == _SERVICE_RESTART else "closed"

    async def _watch(self, idle_secs: float, handshake_secs: float) -> str:
        """Look at the count now and then, so that no record has to move a timer."""
        await asyncio.sleep(handshake_secs)
        if self._records < _HANDSHAKE_RECORDS:
            return "handshake_too_slow"
        quiet = 0
        while quiet < _LOOKS_WHILE_IDLE:
            seen = self._records
            await asyncio.sleep(idle_secs / _LOOKS_WHILE_IDLE)
            quiet = quiet + 1 if self._records == seen else 0
        return "idle"


async def close(socket: WebSocket, code: int = _NORMAL, reason: str = "") -> None:
    """Close a socket that may be closed already, or whose peer does not read."""
    with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        await asyncio.wait_for(socket.close(code, reason), _CLOSE_SECS)
