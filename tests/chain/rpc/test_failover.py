"""Several endpoints: which one is used, and that a change of endpoint harms nothing."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from piecework.chain.errors import ChainUnreachable, RateLimited, Reverted, RpcError
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.failover import EndpointHealth, FailoverTiming, Head, choose, update_health
from piecework.protocol.errors import InvalidInput
from tests.chain.logs.following import BLOCK, LOGS, becomes, set_fee
from tests.support import eventually
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import API_KEY, answer, forward_then, rpc_error
from tests.support.sending import BROADCAST

PRICE = "eth_gasPrice"
BRISK = FailoverTiming(check_every=0.02, probe_timeout=30, stuck_after=0.1, probation=0)
TIMING = FailoverTiming(stuck_after=15, probation=15, longest_probation=100)


@pytest.fixture
def both(chain, proxy, second_proxy):
    def both(timeout=600, **timing):
        urls, timing = f" {proxy.url}\r\n\t{second_proxy.url}\n", replace(BRISK, **timing)
        return Rpc(urls, chain_id=chain.deployment.chain_id, timeout=timeout, timing=timing)

    return both


async def comes_to_use(rpc, number):
    async def is_used():
        with suppress(ChainUnreachable):
            return await rpc.call(PRICE) and rpc.current.number == number

    await eventually(is_used)


async def never(request):
    await asyncio.Event().wait()


async def test_one_endpoint_is_sent_nothing_but_the_requests(proxy):
    async with Rpc(proxy.url) as rpc:
        await rpc.call(PRICE)
    assert [request.method for request in proxy.requests] == [PRICE]


@pytest.mark.parametrize(
    "reply",
    [HANG_UP, Reply(429), Reply(403), rpc_error("no healthy backend", status=503)],
    ids=["outage", "429", "403", "503"],
)
async def test_a_request_that_gets_no_response_is_made_on_the_next(
    proxy, second_proxy, both, reply
):
    async with both(check_every=600) as rpc:
        await rpc.check_health()
        price = await rpc.call(PRICE)
        assert second_proxy.count(PRICE) == 0
        proxy.on(PRICE, answer(reply))
        assert [await rpc.call(PRICE) for _ in range(3)] == [price] * 3
    assert (proxy.count(PRICE), rpc.current.number, rpc.switches) == (2, 2, 1)
    assert [each.failures for each in rpc.endpoints] == [1, 0]


async def test_an_rpc_error_causes_no_failover(proxy, second_proxy, both):
    proxy.on(PRICE, answer(rpc_error("no")))
    async with both() as rpc:
        await rpc.check_health()
        with pytest.raises(RpcError, match="no"):
            await rpc.call(PRICE)
    assert (second_proxy.count(PRICE), rpc.switches) == (0, 0)


async def test_a_request_that_hangs_does_not_wait_for_its_own_time_out(proxy, both):
    async with both(probe_timeout=0.5) as rpc:
        await comes_to_use(rpc, 1)
        for method in (PRICE, "eth_chainId", BLOCK):
            proxy.on(method, never)
        assert await asyncio.wait_for(rpc.call(PRICE), 60)


async def test_a_spare_that_hangs_does_not_hold_up_the_first_request(second_proxy, both):
    second_proxy.on("eth_chainId", never)
    async with both(probe_timeout=600) as rpc:
        assert await asyncio.wait_for(rpc.call(PRICE), 60)


async def test_the_preferred_endpoint_is_gone_back_to(proxy, both, caplog):
    caplog.set_level(logging.DEBUG, "piecework")
    proxy.down = True
    async with both() as rpc:
        await comes_to_use(rpc, 2)
        assert rpc.endpoints[0].trouble == "unreachable"
        proxy.heal()
        await comes_to_use(rpc, 1)
    assert "RPC endpoint 1 cannot be reached." in caplog.messages
    assert API_KEY not in caplog.text
    assert "127.0.0.1" not in caplog.text


@pytest.mark.parametrize(("blocks", "age", "trouble"), [(1, 0, "stuck"), (3, 60, "behind")])
async def test_an_endpoint_that_the_chain_has_left_behind_is_not_used_until_it_catches_up(
    chain, proxy, second_proxy, both, blocks, age, trouble
):
    head = await chain.rpc.call(BLOCK, "latest", False)
    made_at = min(int(head["timestamp"], 16), int(time.time())) - age
    proxy.on(BLOCK, answer(head | {"timestamp": hex(made_at)}))
    await chain.mine(blocks)
    async with both() as rpc:
        await comes_to_use(rpc, 2)
        assert rpc.endpoints[0].trouble == trouble
        second_proxy.down = True
        with pytest.raises(ChainUnreachable, match="2 cannot be reached"):
            await rpc.call(PRICE)
        proxy.heal()
        await rpc.check_health()
        await comes_to_use(rpc, 1)


@pytest.mark.parametrize("seconds", [-86_400, 0, 10**9], ids=["old", "new", "future"])
async def test_a_spare_that_reports_an_impossible_head_does_not_unseat_the_first(
    chain, proxy, second_proxy, both, seconds
):
    await chain.mine()
    head = {"number": hex(10**7), "timestamp": hex(int(time.time()) + seconds)}
    second_proxy.on(BLOCK, answer(head))
    async with both(stuck_after=0) as rpc:
        for second_proxy.down in (False, False, True):
            await rpc.check_health()
            await rpc.call(PRICE)
    assert (proxy.count(PRICE), rpc.switches) == (3, 0)


async def test_a_revert_that_speaks_of_a_rate_limit_causes_no_failover(proxy, both):
    proxy.on("eth_call", answer(rpc_error("rate limit exceeded", 3, data="0x")))
    async with both() as rpc:
        await rpc.check_health()
        with pytest.raises(Reverted, match="rate limit exceeded"):
            await rpc.call("eth_call")
    assert rpc.switches == 0


async def test_an_endpoint_of_another_chain_is_never_used(proxy, second_proxy, both):
    proxy.on("eth_chainId", answer("0x1"))
    async with both() as rpc:
        await rpc.call(PRICE)
        second_proxy.down = True
        with pytest.raises(ChainUnreachable, match="1 serves another chain; 2 cannot") as caught:
            await rpc.call(PRICE)
    assert proxy.count(PRICE) == 0
    assert API_KEY not in str(caught.value)


async def test_when_every_endpoint_limits_us_the_caller_is_told_to_back_off(
    proxy, second_proxy, both
):
    for each in (proxy, second_proxy):
        each.on(PRICE, answer(Reply(429)))
    async with both() as rpc:
        with pytest.raises(RateLimited):
            await rpc.call(PRICE)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"http://127.0.0.1/a {API_KEY}", "RPC URL 2 is not a valid"),
        (f"http://127.0.0.1/a,http://127.0.0.1/{API_KEY}", "separate URLs with spaces"),
        (f"http://127.0.0.1/a, http://127.0.0.1/{API_KEY}", "separate URLs with spaces"),
    ],
)
def test_a_bad_list_is_rejected_without_being_repeated(text, complaint):
    with pytest.raises(InvalidInput, match=complaint) as caught:
        Rpc(text)
    assert API_KEY not in str(caught.value)


async def test_a_rejection_after_a_lost_reply_does_not_fail_a_transaction_that_got_through(
    sending, chain, proxy, second_proxy
):
    await chain.automine(False)
    proxy.on(BROADCAST, forward_then(HANG_UP))
    second_proxy.on(BROADCAST, answer(rpc_error("oversized data")))
    async with sending.sender(f"{proxy.url} {second_proxy.url}") as sender:
        await sender.rpc.check_health()
        send = await sending.start(sender, "key")
        await eventually(lambda: second_proxy.count(BROADCAST) > 1 or send.done())
        await chain.mine()
        assert (await send).success
    assert await sending.minted() == 1


@pytest.mark.parametrize("development", [False, True])
async def test_changing_to_an_endpoint_that_is_a_block_behind_is_no_reorg(
    chain, proxy, second_proxy, follow, sink, development
):
    second_proxy.on(BLOCK, answer(await chain.rpc.call(BLOCK, "latest", False)))
    async with follow(sink, f"{proxy.url} {second_proxy.url}", development=development) as follower:
        await follower.reach(block := await set_fee(chain, 1))
        proxy.down = True
        await eventually(lambda: follower.status.head_block == block - 1)
        second_proxy.heal()
        await follower.reach(await set_fee(chain, 2))
    assert (sink.fees, sink.rollbacks) == ([1, 2], [])


async def test_a_block_that_one_endpoint_rejects_is_read_from_another(
    chain, proxy, second_proxy, follow, sink
):
    async with follow(sink, f"{proxy.url} {second_proxy.url}") as follower:
        await becomes(follower, "ready")
        proxy.on(LOGS, answer(rpc_error("response too big")))
        await follower.reach(await set_fee(chain, 1))
    assert sink.fees == [1]


def seen(*heads):
    endpoints = [EndpointHealth(number) for number in range(1, len(heads) + 1)]
    for endpoint, head in zip(endpoints, heads, strict=True):
        endpoint.saw(1, Head(*head))
    update_health(endpoints, 1, 0, TIMING)
    return endpoints


@pytest.mark.parametrize(
    ("blocks", "seconds", "trouble"),
    [(2, 24, None), (3, 20, None), (3, 21, "behind"), (4_100, 21, "behind"), (4_101, 21, None)],
)
def test_far_behind_is_measured_in_blocks_and_in_time(blocks, seconds, trouble):
    assert seen((0, 0), (blocks, seconds))[0].trouble == trouble


def test_a_head_is_stuck_only_if_it_stands_still_below_another():
    for heads, trouble in [([(7, 0), (7, 0)], None), ([(7, 0), (8, 12)], "stuck")]:
        endpoints = seen(*heads)
        update_health(endpoints, 1, 15, TIMING)
        assert endpoints[0].trouble is None
        update_health(endpoints, 1, 16, TIMING)
        assert endpoints[0].trouble == trouble


def test_a_false_head_stops_counting_once_the_chain_is_later_than_it():
    first, _ = endpoints = seen((7, 20), (50, 0))
    update_health(endpoints, 1, 16, TIMING)
    assert first.trouble is None


def test_each_relapse_doubles_the_wait_before_an_endpoint_is_gone_back_to():
    first, second = endpoints = seen((7, 0), (7, 0))
    now = 0
    for wait in (15, 30, 60, 100):
        first.fault = "rate_limited"
        update_health(endpoints, 1, now, TIMING)
        assert choose(endpoints, first, now, TIMING) is second
        first.leave(now, TIMING)
        first.saw(1, first.head)
        now += wait
        assert choose(endpoints, second, now - 1, TIMING) is second
        assert choose(endpoints, second, now, TIMING) is first


def test_an_endpoint_is_not_gone_back_to_until_it_is_level():
    first, second = endpoints = seen((7, 0), (8, 12))
    assert choose(endpoints, second, 1, TIMING) is second
    first.saw(1, second.head)
    assert choose(endpoints, second, 1, TIMING) is first
