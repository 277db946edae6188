"""The socket adapters, on a real connection between aiohttp and our HTTP server."""

import asyncio
from contextlib import suppress

import aiohttp
import pytest
from starlette.responses import Response
from starlette.websockets import WebSocket

from piecework.channels import sockets
from piecework.channels.session import Disconnected
from piecework.channels.sockets import AcceptedSocket, dial
from piecework.protocol.channels.encryption import MAX_RECORD_BYTES
from piecework.runtime.http.connections import Connections
from piecework.runtime.http.server import HttpServer, listen, url_of
from tests.support.waiting import after_a_cancellation


@pytest.fixture
async def ends():
    """The dialled and the accepted end of one connection."""
    accepted, finished = asyncio.Queue(), asyncio.Event()

    async def app(scope, receive, send):
        socket = WebSocket(scope, receive, send)
        await socket.accept()
        accepted.put_nowait(AcceptedSocket(socket))
        await finished.wait()

    server = HttpServer(app, Connections(4), websockets=True)
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession() as http:
            dialled = await dial(http, url_of(listener))
            yield dialled, await accepted.get()
            finished.set()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await dialled.close()
        server.should_exit = True
        await serving


@pytest.fixture(params=[1, -1], ids=["dialled to accepted", "accepted to dialled"])
def sender_and_receiver(ends, request):
    return ends[:: request.param]


async def test_the_largest_record_passes_and_a_larger_one_ends_the_connection(sender_and_receiver):
    sender, receiver = sender_and_receiver
    await sender.send(bytes(MAX_RECORD_BYTES))
    assert await receiver.receive() == bytes(MAX_RECORD_BYTES)
    await sender.send(bytes(MAX_RECORD_BYTES + 1))
    with pytest.raises(Disconnected):
        await receiver.receive()


async def test_both_ends_of_a_closed_connection_keep_saying_so(sender_and_receiver):
    sender, receiver = sender_and_receiver
    closing = asyncio.create_task(sender.close())
    for end in (receiver, receiver, sender, sender):
        with pytest.raises(Disconnected):
            await end.receive()
        await closing
        with pytest.raises(Disconnected):
            await end.send(b"late")
        await end.close()


async def test_the_reason_for_closing_arrives_cut_to_what_fits(ends):
    dialled, accepted = ends
    await accepted.close("é" * 100)
    with pytest.raises(Disconnected, match=r"closed: é{61}\.$"):
        await dialled.receive()


async def test_closing_does_not_wait_for_a_peer_that_reads_nothing(
    sender_and_receiver, monkeypatch
):
    sender, _ = sender_and_receiver
    monkeypatch.setattr(sockets, "CLOSE_SECS", 0.01)
    with suppress(TimeoutError):
        while True:  # until the buffers are full
            await asyncio.wait_for(sender.send(bytes(MAX_RECORD_BYTES)), 0.1)
    await after_a_cancellation(sender.close())
    with pytest.raises(Disconnected):
        await sender.send(b"late")


async def test_a_handshake_that_is_denied_as_the_server_stops_logs_no_error(caplog):
    async def app(scope, receive, send):
        arrived.set()
        await stopping.wait()
        await WebSocket(scope, receive, send).send_denial_response(Response(status_code=503))
        denied.set()

    arrived, stopping, denied = asyncio.Event(), asyncio.Event(), asyncio.Event()
    server = HttpServer(app, Connections(4), websockets=True)
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession() as http:
            dialling = asyncio.create_task(dial(http, url_of(listener)))
            await arrived.wait()
            stopping.set()
            for connection in list(server.server_state.connections):
                connection.shutdown()
            with pytest.raises(aiohttp.ClientError):
                await dialling
        server.should_exit = True
        await serving
    assert denied.is_set()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
