"""An HTTP server on loopback that can answer anything at all, or hang up instead."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

HANG_UP = object()


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    content: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def json(self):
        return json.loads(self.content)


@dataclass
class Reply:
    """A body of text or bytes is sent as it is, and any other as JSON."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)

    def serialised(self):
        body = self.body if isinstance(self.body, str | bytes) else json.dumps(self.body)
        content = body.encode() if isinstance(body, str) else body
        headers = {"content-length": len(content), **self.headers}
        lines = [f"HTTP/1.1 {self.status} -", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + content


class Server:
    """Answers with `await self.respond(received)`: a `Reply`, or `HANG_UP`."""

    received_as = Received
    hangs_up_on = (asyncio.IncompleteReadError, ConnectionError)

    async def __aenter__(self):
        self._connections = set()
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        outcomes = await asyncio.gather(*self._connections, return_exceptions=True)
        await self.release()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def release(self):
        """Close whatever `respond` uses."""

    @property
    def open_connections(self):
        return sum(not connection.done() for connection in self._connections)

    def _accept(self, reader, writer):
        self._connections.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(*self.hangs_up_on):
            while (reply := await self.respond(await self._read(reader))) is not HANG_UP:
                writer.write(reply.serialised())
                await writer.drain()

    async def _read(self, reader):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        content = await reader.readexactly(int(headers.get("content-length", 0)))
        return self.received_as(*first.split()[:2], headers, content)


class Proxy(Server):
    """Forwards each request, unless a fault is set for its kind.

    A fault is `async (request) -> answer`. It may `await request.forward()`.
    """

    def __init__(self, upstream):
        self.requests = []
        self._upstream = upstream
        self._faults = {}

    async def release(self):
        await self._upstream.aclose()

    def on(self, kind, fault, *, times=None):
        self._faults[kind] = (fault, times)

    def heal(self):
        self._faults.clear()

    async def _pass_on(self, kind, request):
        fault, times = self._faults.get(kind, (None, 0))
        if times == 0:
            return await request.forward()
        if times is not None:
            self._faults[kind] = (fault, times - 1)
        return await fault(request)
