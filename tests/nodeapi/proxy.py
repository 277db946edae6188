"""A proxy on loopback that makes an honest node look dishonest, or unreliable.

A fault is `async (request) -> Reply | HANG_UP`. It may `await request.forward()`.
"""

from dataclasses import dataclass

import httpx

from tests.support.http import Proxy, Received, Reply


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
class Request(Received):
    upstream: httpx.AsyncClient

    async def forward(self):
        headers = {k: v for k, v in self.headers.items() if k in ("authorization", "content-type")}
        answer = await self.upstream.request(
            self.method, self.target, content=self.content, headers=headers
        )
        is_json = answer.headers.get("content-type") == "application/json"
        kept = {k: v for k, v in answer.headers.items() if k.startswith("x-vorq")}
        return Reply(answer.status_code, answer.json() if is_json else answer.content, kept)


class NodeProxy(Proxy):
    """Faults are set for a path."""

    hangs_up_on = (*Proxy.hangs_up_on, httpx.TransportError)

    def __init__(self, node_url):
        limits = httpx.Limits(max_keepalive_connections=0)
        super().__init__(
            httpx.AsyncClient(
                base_url=node_url, verify=False, trust_env=False, timeout=None, limits=limits
            )
        )

    def seen(self, path):
        return [request for request in self.requests if request.path == path]

    def ops(self):
        return [op for request in self.seen("/evm/ops/many") for op in request.json["ops"]]

    async def respond(self, received):
        request = Request(**vars(received), upstream=self._upstream)
        self.requests.append(request)
        return await self._pass_on(request.path, request)
