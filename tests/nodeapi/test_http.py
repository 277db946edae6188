import asyncio
import contextlib
import gc

import pytest

from piecework.nodeapi.http import Http
from tests.support.waiting import eventually


# A socket that is cancelled while it connects is closed by the collector, which says so.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_request_that_is_cancelled_at_any_step_leaves_no_connection_behind():
    connections = set()

    async def serve(reader, writer):
        connections.add(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(b"HTTP/1.1 200 -\r\ncontent-length: 2\r\n\r\n{}")
        connections.remove(writer)

    def only_the_idle_one_is_open():
        gc.collect()
        return len(connections) == 1

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        http = Http(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        for steps in 2 * [*range(40)]:
            request = asyncio.create_task(http.exchange("GET", "/", held_secs=1))
            for _ in range(steps):
                await asyncio.sleep(0)
            request.cancel()
            await asyncio.wait([request])

        assert (await http.exchange("GET", "/")).json() == {}
        await eventually(only_the_idle_one_is_open, timeout=5)
        await http.close()
        await eventually(lambda: not connections)
