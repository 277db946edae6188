"""Serves a node over HTTP."""

import asyncio
import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from piecework.node.api.app import create_app
from piecework.node.batches.runner import run_batches
from piecework.node.node import Node
from piecework.protocol.errors import PieceworkError

# Some clients exit on a 503 at start-up, so a short sync is done before the first answer. A long
# one is not, or nobody could ask /readyz how it is going.
_SYNC_BEFORE_SERVING_SECS = 5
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


async def serve(
    node: Node, listener: socket.socket, stop: asyncio.Event, on_serving: Callable[[], None]
) -> None:
    """Run the node until `stop` is set. What is still queued then is sent on the next start."""
    config = uvicorn.Config(
        create_app(node),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_DRAIN_SECS,
    )
    server = _EmbeddedServer(config)
    async with asyncio.TaskGroup() as tasks:
        loops = tasks.create_task(node.run())
        batches = tasks.create_task(run_batches(node))
        with suppress(TimeoutError):
            await asyncio.wait_for(node.follower.catch_up(), _SYNC_BEFORE_SERVING_SECS)
        http = tasks.create_task(server.serve([listener]))
        on_serving()

        await stop.wait()
        batches.cancel()
        node.signals.close()
        server.should_exit = True
        await http
        loops.cancel()


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the node, who may have other parts to stop first."""
        yield
