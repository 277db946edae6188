"""An HTTP server and request helpers, shared by the node and the gateway."""

import asyncio
import errno
import socket
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from piecework.protocol.channels.encryption import MAX_RECORD_BYTES
from piecework.protocol.errors import PieceworkError
from piecework.runtime.http.connections import Connections, LimitedConnection, counting_responses

T = TypeVar("T")

_DRAIN_SECS = 5


class CannotListen(PieceworkError):
    """The address or the port cannot be bound."""


def listen(host: str, port: int) -> socket.socket:
    """Bind the port. Call it before anything else starts, so that a busy port fails early."""
    if not 0 <= port <= 65535:
        raise CannotListen(f"{port} is not a port. Choose one from 1 to 65535 with --port.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CannotListen(
                f"Port {port} is in use. Stop what is using it, or choose another with --port."
            ) from None
        raise CannotListen(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Connections inherit this. Without it, a response in two writes waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _WebSocketProtocol(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """Cut off a peer that does not read the close frame, or whose handshake has no reply yet.

        uvicorn's would raise and wait for the first, and send the second a rival reply.
        """
        if self.transport.is_closing() or not self.handshake_complete:
            self.transport.abort()
        else:
            super().shutdown()


class HttpServer(uvicorn.Server):
    """uvicorn, with limits on `connections`. `serve([listener])` runs until `should_exit`.

    With `websockets` it accepts upgrades, for messages no larger than a session's records.
    """

    def __init__(
        self, app: ASGIApp, connections: Connections | None = None, *, websockets: bool = False
    ) -> None:
        protocol: Any = "httptools"
        if connections is not None:
            app, protocol = counting_responses(app), partial(LimitedConnection, connections)
        super().__init__(
            uvicorn.Config(
                app,
                http=protocol,
                lifespan="off",
                ws=_WebSocketProtocol if websockets else "none",
                ws_max_size=MAX_RECORD_BYTES,
                ws_per_message_deflate=False,
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=_DRAIN_SECS,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close connections until none is left: uvicorn misses one that it was just accepting."""
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([stopping], timeout=0.1))[0]:
            for connection in list(self.server_state.connections):
                connection.shutdown()
        stopping.result()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller, which may have other parts to stop first."""
        yield


async def bounded_stream(
    request: Request, limit: int, too_much: Exception
) -> AsyncGenerator[bytes]:
    """Yield a request's body, and raise `too_much` once it is known to exceed `limit` bytes."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_much
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > limit:
            raise too_much
        yield chunk


async def bounded_body(request: Request, limit: int, too_much: Exception) -> bytes:
    return b"".join([chunk async for chunk in bounded_stream(request, limit, too_much)])


async def until_disconnected(receive: Receive) -> None:
    """Wait for the client to disconnect. What is left of the request's body is dropped."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(request: Request, waiting: Coroutine[Any, Any, T]) -> T:
    """Await `waiting`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    task = asyncio.create_task(waiting)
    disconnect = asyncio.create_task(until_disconnected(request.receive))
    try:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
