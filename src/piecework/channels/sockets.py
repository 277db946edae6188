"""The WebSockets that sessions run on: aiohttp's to dial out, and Starlette's to listen."""

from contextlib import suppress

import aiohttp
from starlette.websockets import WebSocket, WebSocketDisconnect

from piecework.channels.session import Disconnected
from piecework.protocol.channels.encryption import MAX_RECORD_BYTES
from piecework.runtime.tasks import clean_up

# Keeps a NAT's mapping alive, and notices a peer that has vanished.
PING_SECS = 15
# Saying goodbye waits for a peer that may have stopped reading.
CLOSE_SECS = 2.0
_MAX_REASON_BYTES = 123  # RFC 6455


class DialledSocket:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except (aiohttp.ClientError, OSError) as error:
            raise Disconnected(f"The connection failed ({type(error).__name__}).") from None

    async def receive(self) -> bytes:
        try:
            message = await self._socket.receive()
        except (aiohttp.ClientError, OSError) as error:  # in answering a ping
            raise Disconnected(f"The connection failed ({type(error).__name__}).") from None
        if message.type is not aiohttp.WSMsgType.BINARY:
            reason = message.extra if message.type is aiohttp.WSMsgType.CLOSE else None
            raise Disconnected(f"The connection was closed: {reason or 'the other end has gone'}.")
        data: bytes = message.data
        return data

    async def close(self) -> None:
        await clean_up(self._socket.close(), CLOSE_SECS)


class AcceptedSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError):
            raise Disconnected("The connection was closed.") from None

    async def receive(self) -> bytes:
        data: bytes | None = None
        with suppress(RuntimeError):  # it has closed before
            data = (await self._socket.receive()).get("bytes")
        if data is None:
            raise Disconnected("The connection was closed.")
        return data

    async def close(self, reason: str = "") -> None:
        fitting = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
        with suppress(WebSocketDisconnect, RuntimeError):
            await clean_up(self._socket.close(reason=fitting), CLOSE_SECS)


async def dial(
    http: aiohttp.ClientSession, url: str, headers: dict[str, str] | None = None
) -> DialledSocket:
    """Open a WebSocket. Raises aiohttp's errors, and `WSServerHandshakeError` has the status."""
    socket = await http.ws_connect(
        url, headers=headers, heartbeat=PING_SECS, max_msg_size=MAX_RECORD_BYTES + 1
    )
    return DialledSocket(socket)
