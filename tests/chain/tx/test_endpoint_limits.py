"""An RPC endpoint's answer is bounded like any other input."""

import gzip

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from piecework.chain.errors import RpcError
from piecework.chain.rpc import endpoint
from piecework.chain.rpc.client import Rpc


async def call_answered_with(result):
    async def respond(request):
        body = gzip.compress(b'{"result":%s}' % result)
        return web.Response(body=body, headers={"content-encoding": "gzip"})

    async with RawTestServer(respond) as server, Rpc(str(server.make_url("/"))) as rpc:
        return await rpc.call("eth_getLogs", {})


async def test_a_response_is_limited_by_its_size_after_decompression(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_RESPONSE_BYTES", 1013)
    assert await call_answered_with(b'"%s"' % (b"0" * 1000)) == "0" * 1000
    with pytest.raises(RpcError, match="longer than 1,013 bytes"):
        await call_answered_with(b'"%s"' % (b"0" * 1001))


async def test_a_response_of_nested_arrays_is_not_parsed():
    with pytest.raises(RpcError, match="1,000,000 JSON arrays and objects"):
        await call_answered_with(b"[%s0]" % (b"[]," * 10**6))
