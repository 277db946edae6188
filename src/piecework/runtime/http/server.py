"""The serving side of HTTP, which the node and the gateway share."""

import asyncio
import errno
import socket
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp

from piecework.protocol.errors import PieceworkError
from piecework.runtime.http.connections import Connection, Connections

T = TypeVar("T")

_DRAIN_SECS = 5


class CannotListen(PieceworkError):
    pass


def listen(host: str, port: int) -> socket.socket:
    """Take the port before anything else starts, so that a busy one costs nothing."""
    if not 0 <= port <= 65535:
        raise CannotListen(f"{port} is not a port. Choose one from 1 to 65535 with --port.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = (
                f"Port {port} is in use. Stop what is using it, or choose another with --port."
            )
            raise CannotListen(message) from None
        raise CannotListen(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Connections inherit this. Without it, an answer sent in two writes waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """`serve([listener])` runs until `should_exit` is set."""

    def __init__(self, app: ASGIApp, connections: Connections | None = None) -> None:
        bounded: Any = (
            "httptools" if connections is None else partial(Connection, among=connections)
        )
        super().__init__(
            uvicorn.Config(
                app,
                http=bounded,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=_DRAIN_SECS,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn tells its connections once, and misses one that it was just accepting."""
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([stopping], timeout=0.1))[0]:
            for connection in list(self.server_state.connections):
                connection.shutdown()
        stopping.result()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the server, who may have other parts to stop first."""
        yield


async def bounded_stream(
    request: Request, limit: int, too_much: Exception
) -> AsyncGenerator[bytes]:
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


async def while_connected(request: Request, waiting: Coroutine[Any, Any, T]) -> T:
    """Cancel `waiting`, and raise `ClientDisconnect`, if the caller hangs up."""

    async def hung_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, hang_up = asyncio.create_task(waiting), asyncio.create_task(hung_up())
    try:
        await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        hang_up.cancel()
