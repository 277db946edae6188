import asyncio
import logging
import subprocess
import sys

import pytest

from piecework.chain.errors import ChainError, ChainUnreachable, RateLimited, Reverted, RpcError
from piecework.chain.rpc.client import Rpc
from piecework.protocol.errors import InvalidInput
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import API_KEY, answer, rpc_error

STALE_OP = "0x5276902d"


async def failure(proxy, reply):
    proxy.on("eth_call", answer(reply))
    async with Rpc(proxy.url) as rpc:
        with pytest.raises(ChainError) as caught:
            await rpc.call("eth_call")
    return caught.value


async def test_each_kind_of_failure_has_its_own_error(proxy):
    for reply, kind in [
        (HANG_UP, ChainUnreachable),
        (Reply(503, "<html>"), ChainUnreachable),
        (Reply(200, "<html>"), ChainUnreachable),
        (Reply(200, [1]), ChainUnreachable),
        (rpc_error("bad key", status=401), ChainUnreachable),
        (rpc_error("slow down", 429), RateLimited),
        (Reply(413), RpcError),
        (Reply(200, {"error": "just text"}), RpcError),
        (rpc_error("no", status=400), RpcError),
    ]:
        assert type(await failure(proxy, reply)) is kind, reply


async def test_a_rate_limit_says_how_long_to_wait(proxy):
    assert (await failure(proxy, Reply(429, headers={"Retry-After": 7}))).retry_after == 7


async def test_revert_data_is_found_wherever_a_client_puts_it(proxy):
    for reply in [
        rpc_error("execution reverted", 3, data=STALE_OP),
        rpc_error("VM execution error", -32015, data=f"Reverted {STALE_OP}"),
        rpc_error("execution reverted", -32603, data={"originalError": {"data": STALE_OP}}),
    ]:
        error = await failure(proxy, reply)
        assert (type(error), error.name, error.data.hex()) == (Reverted, "StaleOp", STALE_OP[2:])


async def test_an_endpoint_that_never_responds_times_out(proxy):
    proxy.on("eth_chainId", lambda request: asyncio.Event().wait())
    async with Rpc(proxy.url, timeout=0.05) as rpc:
        with pytest.raises(ChainUnreachable, match="no response"):
            await rpc.call("eth_chainId")


async def test_cancelled_calls_use_up_no_connections(chain):
    async with Rpc(chain.deployment.rpc_url, timeout=5) as rpc:
        for attempt in range(40):
            calls = [asyncio.create_task(rpc.call("eth_chainId")) for _ in range(16)]
            for _ in range(attempt % 20):
                await asyncio.sleep(0)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
        assert await rpc.call("eth_chainId") == "0x7a69"


async def test_the_url_is_in_no_log_and_no_error(proxy, caplog):
    caplog.set_level(logging.DEBUG)
    for reply in [HANG_UP, Reply(500, proxy.url), rpc_error(f"no key {API_KEY} at {proxy.url}")]:
        error = await failure(proxy, reply)
        assert API_KEY not in repr(error) + repr(vars(error))
        assert (error.__cause__, error.__context__) == (None, None)
    assert API_KEY not in caplog.text
    assert "127.0.0.1" not in caplog.text


async def test_an_endpoints_words_cannot_steer_a_terminal(proxy):
    assert str(await failure(proxy, rpc_error("a\x1b[2J\nb"))).isprintable()


@pytest.mark.parametrize(
    "url", ["", f"ws://127.0.0.1/{API_KEY}", f"http://127.0.0.1:port/{API_KEY}", API_KEY]
)
def test_a_bad_url_is_rejected_without_being_repeated(url):
    with pytest.raises(InvalidInput, match="not a valid http") as caught:
        Rpc(url)
    assert API_KEY not in str(caught.value)


def test_reading_the_chain_does_not_import_the_signing_library():
    names = ("chain.registries.contracts", "chain.logs.follower", "keys.keystore")
    modules = ", ".join(f"piecework.{name}" for name in names)
    script = f"import sys, {modules}; sys.exit('eth_account' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


async def test_other_hex_in_hardhats_error_is_not_taken_for_the_revert_data(proxy):
    message = "Error: reverted with reason string 'account 0x1234 is missing a role'"
    data = {"message": message, "txHash": "0x5678", "data": "0xdeadbeef"}
    proxy.on("eth_call", answer(rpc_error(message, -32603, data=data)))
    async with Rpc(proxy.url) as rpc:
        with pytest.raises(Reverted) as caught:
            await rpc.call("eth_call", {}, "latest")
    assert caught.value.data.hex() == "deadbeef"
