"""Stopping an HTTP server."""

import asyncio
import socket

from starlette.responses import Response

from piecework.runtime.http.server import HttpServer, listen
from tests.support.waiting import eventually


async def test_a_connection_that_is_accepted_as_the_server_stops_is_closed_too(monkeypatch):
    server, loop = HttpServer(Response()), asyncio.get_running_loop()
    server.config.timeout_graceful_shutdown = None
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        (accepting,) = server.servers
        close, late = accepting.close, []

        def close_with_one_accepted():
            close()
            late.append(loop.create_task(loop.connect_accepted_socket(factory, theirs)))

        factory = accepting._protocol_factory
        monkeypatch.setattr(accepting, "close", close_with_one_accepted)
        server.should_exit = True
        assert await asyncio.wait_for(loop.sock_recv(ours, 1), 30) == b""
        await serving
