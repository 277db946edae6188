"""A proxy on loopback that makes an honest node look dishonest, or unreliable.

A fault is `async (request) -> Reply | HANG_UP`. It may `await request.forward()`.
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import httpx

HANG_UP = object()


@dataclass
class Reply:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def refusal(status, kind, *, code=None, retryable=False):
    body = {"error": {"message": f"Refused: {kind}.", "type": kind, "param": None, "code": code}}
    return Reply(status, body, {"x-vorq-retryable": str(retryable).lower()})


def instead(reply):
    """The node never sees the request."""

    async def fault(request):
        return reply

    return fault


def afterwards(reply):
    """The node does what was asked, and its answer is lost."""

    async def fault(request):
        await request.forward()
        return reply

    return fault


def editing(edit):
    """`edit(body)` changes the node's JSON answer in place."""

    async def fault(request):
        reply = await request.forward()
        edit(reply.body)
        return reply

    return fault


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    content: bytes
    upstream: httpx.AsyncClient

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def json(self):
        return json.loads(self.content)

    async def forward(self):
        headers = {k: v for k, v in self.headers.items() if k in ("authorization", "content-type")}
        answer = await self.upstream.request(
            self.method, self.target, content=self.content, headers=headers
        )
        is_json = answer.headers.get("content-type") == "application/json"
        kept = {k: v for k, v in answer.headers.items() if k.startswith("x-vorq")}
        return Reply(answer.status_code, answer.json() if is_json else answer.content, kept)


class NodeProxy:
    def __init__(self, node_url):
        self.requests = []
        self._faults = {}
        self._connections = set()
        self._upstream = httpx.AsyncClient(
            base_url=node_url,
            verify=False,
            trust_env=False,
            timeout=None,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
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

    def on(self, path, fault, *, times=None):
        self._faults[path] = (fault, times)

    def heal(self):
        self._faults.clear()

    def seen(self, path):
        return [request for request in self.requests if request.path == path]

    def ops(self):
        return [op for request in self.seen("/evm/ops/many") for op in request.json["ops"]]

    def _accept(self, reader, writer):
        self._connections.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        gone = (asyncio.IncompleteReadError, ConnectionError, httpx.TransportError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            while (reply := await self._answer(await self._read(reader))) is not HANG_UP:
                body = reply.body
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                headers = {"content-length": len(content), **reply.headers}
                lines = [f"HTTP/1.1 {reply.status} -", *(f"{k}: {v}" for k, v in headers.items())]
                writer.write("\r\n".join([*lines, "", ""]).encode() + content)
                await writer.drain()

    async def _read(self, reader):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        content = await reader.readexactly(int(headers.get("content-length", 0)))
        return Request(*first.split()[:2], headers, content, self._upstream)

    async def _answer(self, request):
        self.requests.append(request)
        fault, times = self._faults.get(request.path, (None, 0))
        if times == 0:
            return await request.forward()
        if times is not None:
            self._faults[request.path] = (fault, times - 1)
        return await fault(request)
