"""A JSON-RPC proxy on loopback that misbehaves as public endpoints do.

A fault is `async (request) -> answer`, set for one method with `proxy.on(method, fault)`. It may
`await request.forward()` for the real result, and returns a result, an `Http` answer or `HANG_UP`.
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import httpx

API_KEY = "s3cret-api-key-0123456789"
HANG_UP = object()


@dataclass
class Http:
    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def rpc_error(message, code=-32000, *, status=200, data=None):
    error = {"code": code, "message": message, "data": data}
    return Http(status, {"jsonrpc": "2.0", "id": 1, "error": error})


def answer(value):
    """A fault that gives `value` without asking the chain."""

    async def fault(request):
        return value

    return fault


def forward_then(value):
    """A fault that lets the request through and then gives `value` in place of the reply."""

    async def fault(request):
        await request.forward()
        return value

    return fault


@dataclass
class Request:
    method: str
    params: list
    upstream: httpx.AsyncClient

    async def forward(self):
        body = {"jsonrpc": "2.0", "id": 1, "method": self.method, "params": self.params}
        reply = (await self.upstream.post("/", json=body)).json()
        return reply["result"] if "result" in reply else Http(200, reply)


class FaultyProxy:
    """`async with FaultyProxy(rpc_url) as proxy`. Set `down` for a whole outage."""

    def __init__(self, upstream):
        self.down = False
        self.requests = []
        self._upstream = httpx.AsyncClient(base_url=upstream, verify=False, trust_env=False)
        self._faults = {}
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v2/{API_KEY}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        outcomes = await asyncio.gather(*self._connections, return_exceptions=True)
        await self._upstream.aclose()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    def on(self, method, fault, *, times=None):
        self._faults[method] = (fault, times)

    def heal(self):
        self.down = False
        self._faults.clear()

    def count(self, method):
        return sum(request.method == method for request in self.requests)

    def _accept(self, reader, writer):
        self._connections.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        gone = (asyncio.IncompleteReadError, ConnectionError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = int(head.split(b"content-length:")[1].split()[0])
                body = json.loads(await reader.readexactly(length))
                reply = await self._answer(Request(body["method"], body["params"], self._upstream))
                if reply is HANG_UP:
                    return
                if not isinstance(reply, Http):
                    reply = Http(200, {"jsonrpc": "2.0", "id": body["id"], "result": reply})
                writer.write(_serialised(reply))
                await writer.drain()

    async def _answer(self, request):
        self.requests.append(request)
        if self.down:
            return HANG_UP
        fault, times = self._faults.get(request.method, (None, 0))
        if times == 0:
            return await request.forward()
        if times is not None:
            self._faults[request.method] = (fault, times - 1)
        return await fault(request)


def _serialised(reply):
    body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
    headers = {"content-length": len(body), **reply.headers}
    lines = [f"HTTP/1.1 {reply.status} -", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body
