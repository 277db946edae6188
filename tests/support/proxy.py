"""A JSON-RPC proxy on loopback that misbehaves as public endpoints do.

A fault is `async (request) -> answer`, set for one method with `proxy.on(method, fault)`. It may
`await request.forward()` for the real result, and returns a result, a `Reply` or `HANG_UP`.
"""

from dataclasses import dataclass

import httpx

from tests.support.http import HANG_UP, Proxy, Reply

API_KEY = "s3cret-api-key-0123456789"


def rpc_error(message, code=-32000, *, status=200, data=None):
    error = {"code": code, "message": message, "data": data}
    return Reply(status, {"jsonrpc": "2.0", "id": 1, "error": error})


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
        return reply["result"] if "result" in reply else Reply(200, reply)


class FaultyProxy(Proxy):
    """`async with FaultyProxy(rpc_url) as proxy`. Set `down` for a whole outage."""

    def __init__(self, upstream):
        super().__init__(httpx.AsyncClient(base_url=upstream, verify=False, trust_env=False))
        self.down = False

    async def __aenter__(self):
        await super().__aenter__()
        self.url += f"/v2/{API_KEY}"
        return self

    def heal(self):
        self.down = False
        super().heal()

    def count(self, method):
        return sum(request.method == method for request in self.requests)

    async def respond(self, received):
        body = received.json
        request = Request(body["method"], body["params"], self._upstream)
        self.requests.append(request)
        result = HANG_UP if self.down else await self._pass_on(request.method, request)
        if result is HANG_UP or isinstance(result, Reply):
            return result
        return Reply(200, {"jsonrpc": "2.0", "id": body["id"], "result": result})
