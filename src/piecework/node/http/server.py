"""Serves a node over HTTP, and stops it without leaving a caller in the dark."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from piecework.chain.errors import ChainError
from piecework.node.app import Node
from piecework.node.dashboard.site import Site
from piecework.node.dashboard.sources import Sources
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import api_error
from piecework.node.http.app import create_app
from piecework.node.http.responses import body_of, json_response
from piecework.runtime.http.server import HttpServer

# Some clients exit on a 503 at start-up, so a short sync is done before the first answer. A long
# one is not, or nobody could ask /readyz how it is going.
_SYNC_BEFORE_SERVING_SECS = 5
# For the last answers to be written, after the drain.
_LAST_ANSWERS_SECS = 3


async def serve(
    node: Node, listener: socket.socket, stop: asyncio.Event, on_serving: Callable[[], None]
) -> None:
    """Run the node until `stop` is set. What is still queued then is sent by the next leader."""
    dashboard = Sources(
        node.deployment,
        node.decimals,
        node.relayer_address,
        node.database,
        node.index,
        node.follower,
        node.clock,
        lambda: node.relayer.queued,
    )
    app = _answering_if_cut_short(node, create_app(node, Site(dashboard).routes))
    server = HttpServer(app, node.limits.connections)
    server.config.timeout_graceful_shutdown = int(node.settings.drain_secs) + _LAST_ANSWERS_SECS
    async with dashboard, asyncio.TaskGroup() as tasks:
        tallies = tasks.create_task(dashboard.run())
        loops = tasks.create_task(node.run(node.batches.run))
        with suppress(TimeoutError, ChainError, DatabaseUnavailable):
            await asyncio.wait_for(_first_sync(node), _SYNC_BEFORE_SERVING_SECS)
        http = tasks.create_task(server.serve([listener]))
        on_serving()

        await stop.wait()
        tallies.cancel()
        node.probe.stopping = True
        # A load balancer needs time to see /servingz fail, and sends requests until then.
        await asyncio.sleep(node.settings.drain_delay_secs)
        server.should_exit = True
        node.signals.close()
        # The lead is kept meanwhile, since there may be nobody else to send what callers wait for.
        await asyncio.wait([http], timeout=node.settings.drain_secs)
        node.relayer.let_go()
        await http
        loops.cancel()


async def _first_sync(node: Node) -> None:
    await node.follower.catch_up()
    # The leader's report, and the first word from the lease, may be a beat behind.
    while node.news.shared and not node.follower.status.ready:
        await node.election.next_heartbeat()


def _answering_if_cut_short(node: Node, app: ASGIApp) -> ASGIApp:
    """The server cancels a request that outlasts the drain, and would answer it with a bare 500."""
    refused = api_error(503, "not_ready", "The node is stopping. Try again shortly.", "stopping")

    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_noting(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await app(scope, receive, send_noting)
        except asyncio.CancelledError:
            if has_answered:
                raise
            headers = {"x-vorq-retryable": "true", "connection": "close"}
            await json_response(body_of(node, refused.body), 503, headers)(scope, receive, send)

    return answering
