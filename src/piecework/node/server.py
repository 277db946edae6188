"""Serves a node over HTTP."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from piecework.link.serving import HttpServer
from piecework.node.api.app import create_app
from piecework.node.batches.runner import run_batches
from piecework.node.dashboard.site import Site
from piecework.node.dashboard.sources import Sources
from piecework.node.node import Node

# Some clients exit on a 503 at start-up, so a short sync is done before the first answer. A long
# one is not, or nobody could ask /readyz how it is going.
_SYNC_BEFORE_SERVING_SECS = 5


async def serve(
    node: Node, listener: socket.socket, stop: asyncio.Event, on_serving: Callable[[], None]
) -> None:
    """Run the node until `stop` is set. What is still queued then is sent on the next start."""
    dashboard = Sources(node)
    server = HttpServer(create_app(node, Site(dashboard).routes))
    async with dashboard, asyncio.TaskGroup() as tasks:
        tallies = tasks.create_task(dashboard.run())
        loops = tasks.create_task(node.run())
        batches = tasks.create_task(run_batches(node))
        with suppress(TimeoutError):
            await asyncio.wait_for(node.follower.catch_up(), _SYNC_BEFORE_SERVING_SECS)
        http = tasks.create_task(server.serve([listener]))
        on_serving()

        await stop.wait()
        tallies.cancel()
        batches.cancel()
        node.signals.close()
        server.should_exit = True
        await http
        loops.cancel()
