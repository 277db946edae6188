"""What callers can hold of a server by saying too much, too little, or not listening."""

import asyncio
import resource
import socket
from types import SimpleNamespace

import pytest

from piecework.runtime.http import connections
from piecework.runtime.http.connections import MAX_HEAD_BYTES, MAX_PIPELINED, Connections
from piecework.runtime.http.server import HttpServer, listen
from tests.support.waiting import eventually

LARGE = 16 * 2**20


@pytest.fixture
async def server():
    """`/held` is answered once `release` is set, and `/large` with more than a socket takes."""
    release, held, writers = asyncio.Event(), [], []

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/held":
            held.append(scope)
            await release.wait()
        body = bytes(LARGE if scope["path"] == "/large" else 0)
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def call(data=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        writers.append(writer)
        writer.write(data)
        return reader

    limits = Connections(4)
    with listen("127.0.0.1", 0) as listener:
        http = HttpServer(app, limits)
        serving = asyncio.create_task(http.serve([listener]))
        yield SimpleNamespace(call=call, limits=limits, release=release, held=held, writers=writers)
        release.set()
        for writer in writers:
            writer.transport.abort()
        http.should_exit = True
        await serving


def get(path="/"):
    return f"GET {path} HTTP/1.1\r\n\r\n".encode()


async def is_answered(reader):
    try:
        return (await reader.read(12)) == b"HTTP/1.1 200"
    except ConnectionResetError:
        return False


async def test_a_full_server_closes_whoever_kept_it_waiting_longest_and_nobody_it_serves(server):
    served = await server.call(get("/held"))
    await eventually(lambda: server.held)
    for start in (b"", b"GET / HT", b"POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\n1"):
        await server.call(start)
    await eventually(lambda: len(server.limits) == 4)
    assert not server.limits.dropped

    later = []
    for count in (2, 3, 4):
        later.append(await server.call(get("/held")))
        await eventually(lambda count=count: len(server.held) == count)
    assert server.limits.dropped == {"too_many_connections": 3}
    assert not await is_answered(await server.call())
    server.release.set()
    assert all([await is_answered(reader) for reader in (served, *later)])


async def test_a_head_has_a_size(server):
    def head(size):
        return b"GET / HTTP/1.1\r\nx: ".ljust(size - 4, b"x") + b"\r\n\r\n"

    assert await is_answered(await server.call(head(MAX_HEAD_BYTES)))
    assert not await is_answered(await server.call(head(MAX_HEAD_BYTES + 1)))
    assert server.limits.dropped == {"head_too_large": 1}


async def test_only_so_many_requests_queue_on_one_connection(server):
    within = await server.call(get("/held") * (1 + MAX_PIPELINED))
    assert not await is_answered(await server.call(get("/held") * (2 + MAX_PIPELINED)))
    server.release.set()
    assert await is_answered(within)
    assert server.limits.dropped == {"too_many_pipelined": 1}


async def test_a_malformed_request_gets_a_400_and_an_upgrade_is_ignored(server):
    malformed = await server.call(b"NOT HTTP\r\n\r\n")
    assert await malformed.read(12) == b"HTTP/1.1 400"
    upgrade = b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
    assert await is_answered(await server.call(upgrade))
    assert not server.limits.dropped


async def test_answered_requests_do_not_count_as_pipelined(server):
    reader = await server.call()
    for _ in range(2 * MAX_PIPELINED):
        server.writers[0].write(get())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    assert not server.limits.dropped


async def test_a_chunked_bodys_trailers_have_a_size(server):
    start = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nx: "
    await server.call(start + b"x" * 3 * MAX_HEAD_BYTES)
    await eventually(lambda: server.limits.dropped == {"head_too_large": 1})


async def test_a_late_head_and_an_unread_response_are_cut_off_but_no_held_request(
    server, monkeypatch
):
    served, kept_alive = await server.call(get("/held")), await server.call(get())
    assert await is_answered(kept_alive)
    await server.call(get("/held"))
    await eventually(lambda: len(server.held) == 2)
    monkeypatch.setattr(connections, "TIMEOUT_SECS", 0.05)
    server.writers[1].write(b"GET / HT")
    server.writers[2].transport.abort()
    await eventually(lambda: len(server.limits) == 1)
    assert server.limits.dropped == {"head_too_slow": 1}

    monkeypatch.setattr(connections, "TIMEOUT_SECS", 30)
    reader = await server.call(get())
    assert await is_answered(reader)
    monkeypatch.setattr(connections, "TIMEOUT_SECS", 0.05)
    server.writers[-1].write(get("/large"))
    await eventually(lambda: server.limits.dropped["answer_unread"])
    server.release.set()
    assert await is_answered(served)


async def test_unread_responses_have_a_total(server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", 2 * LARGE)
    for _ in range(2):
        assert await is_answered(await server.call(get("/large")))
    assert not server.limits.dropped
    await server.call(get("/large"))
    await eventually(lambda: server.limits.dropped == {"too_many_unread_answers": 1})


@pytest.mark.parametrize(("hard", "fit"), [(1024, 384), (10**6, 8192)])
def test_connections_fit_the_limit_on_open_files_once_it_is_raised(monkeypatch, hard, fit):
    asked = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: asked.append(limits))
    assert connections.connections_that_fit(8192) == fit
    assert asked == [(2 * fit + 256, hard)]
