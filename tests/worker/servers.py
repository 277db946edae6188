"""Real HTTP servers on loopback: a stand-in for an OpenAI-compatible one, and a node's proxy."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import httpx

HANG_UP = object()


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def ops(self):
        return self.json["ops"] if self.target == "/evm/ops/many" else []

    def carries(self, op):
        return any(each["op"] == op for each in self.ops)

    @property
    def is_poll(self):
        return "free=" in self.target


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)

    def serialised(self):
        body = self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()
        headers = {**self.headers, "content-length": len(body)}
        lines = [f"HTTP/1.1 {self.status} -", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body


class Server:
    """Answers with `await self.respond(received)`: an `Answer`, or `HANG_UP`."""

    async def __aenter__(self):
        self.received = []
        self._connections = set()
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        for outcome in await asyncio.gather(*self._connections, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    @property
    def open_connections(self):
        return sum(not connection.done() for connection in self._connections)

    def _accept(self, reader, writer):
        self._connections.add(asyncio.create_task(self._serve(reader, writer)))

    async def _receive(self, received):
        self.received.append(received)
        return await self.respond(received)

    async def _serve(self, reader, writer):
        gone = (asyncio.IncompleteReadError, ConnectionError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                content = await reader.readexactly(int(headers.get("content-length", 0)))
                answer = await self._receive(Received(*first.split()[:2], headers, content))
                if answer is HANG_UP:
                    return
                writer.write(answer.serialised())
                await writer.drain()


def completion(text="Hello.", tokens=7, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 3, "completion_tokens": tokens, "total_tokens": tokens + 3},
    }


class ModelServer(Server):
    """Gives the answers in `script`, and then completions. Holds them while `gate` is shut.

    A request for its models gets `listing`, and is left out of `received`.
    """

    def __init__(self):
        self.script = []
        self.listing = Answer({"object": "list", "data": []})
        self.gate = asyncio.Event()
        self.gate.set()

    async def _receive(self, received):
        return self.listing if received.target == "/v1/models" else await super()._receive(received)

    async def respond(self, received):
        await self.gate.wait()
        return self.script.pop(0) if self.script else Answer(completion())


class NodeProxy(Server):
    """Passes requests on to a node. `fault(received)` may answer in its place, or return None."""

    def __init__(self, node_url):
        self.fault = None
        self._node = httpx.AsyncClient(base_url=node_url, timeout=90, verify=False, trust_env=False)

    async def __aexit__(self, *exception):
        await super().__aexit__(*exception)
        await self._node.aclose()

    async def respond(self, received):
        return (self.fault and await self.fault(received)) or await self.forward(received)

    async def forward(self, received):
        try:
            response = await self._node.request(
                received.method, received.target, headers=received.headers, content=received.content
            )
        except httpx.TransportError:
            return HANG_UP
        headers = {k: v for k, v in response.headers.items() if k.startswith("x-")}
        body = response.content if received.target.startswith("/ipfs/") else response.json()
        return Answer(body, response.status_code, headers)

    def sent(self, op):
        return [each for received in self.received for each in received.ops if each["op"] == op]
