"""What visitors can and cannot make the node do, and what they see when the chain is away."""

import asyncio

import pytest

from piecework.node.dashboard import limits, site, sources
from piecework.node.dashboard.pages import automation
from tests.node.dashboard.pages import Page, post_directly, visit
from tests.support import eventually
from tests.support.contracts import counting
from tests.support.proxy import API_KEY


async def test_visitors_share_reads_of_the_chain_and_cannot_pass_the_rate_limit(
    node, chain, proxy, owner, counter, customer, monkeypatch
):
    await owner.create(counting(counter))
    job_id = await post_directly(customer)
    monkeypatch.setattr(limits, "RPC_PER_SECOND", 0)
    monkeypatch.setattr(limits, "RPC_BURST", 75)
    monkeypatch.setattr(automation, "HEALTH_MAX_AGE_SECS", 60)
    await node.restart(rpc_url=proxy.url)
    await node.sync()
    proxy.requests.clear()

    await asyncio.gather(*(node.http.get(f"/jobs/{job_id}") for _ in range(10)))
    assert proxy.count("eth_getTransactionReceipt") == 1

    calls = []
    for _ in range(8):
        await chain.mine()
        page = await visit(node, "/automations/1")
        calls.append(proxy.count("eth_call"))
    assert calls[0] < calls[1] <= calls[-2] == calls[-1]
    assert "it can run now" in page["verdict"]
    assert f"at block {await chain.head()}" not in page["condition-1"]

    await owner.update(1, extend="1d")
    page = await visit(node, "/automations/1")
    assert "values at block" not in page["condition-1"]
    assert "cannot be read just now" in page["account"]


async def test_pages_still_come_when_the_chain_hangs_or_is_away(node, proxy, customer, monkeypatch):
    job_id = await post_directly(customer)
    await node.restart(rpc_url=proxy.url)
    monkeypatch.setattr(limits, "CHAIN_WAIT_SECS", 0.01)
    proxy.on("eth_getTransactionReceipt", lambda _: asyncio.Future())
    timeline = (await visit(node, f"/jobs/{job_id}"))["timeline"]
    assert ("Posted" in timeline, "gas" in timeline) == (True, False)

    proxy.down = True
    await eventually(lambda: node.status.reason == "chain_unreachable", timeout=60)
    page = Page((await node.http.get("/")).text)
    assert "cannot read the chain" in page["notice-chain_unreachable"]
    assert "Chain unreachable" in page["indexer"]
    assert page.ids("job-") == [job_id]
    assert API_KEY not in page.html


async def test_an_endpoint_that_hangs_shows_before_the_node_gives_up_on_it(
    node, proxy, monkeypatch
):
    async def hang(request):
        await answers_again.wait()
        return await request.forward()

    answers_again = asyncio.Event()
    await node.restart(rpc_url=proxy.url)
    proxy.on("eth_getBlockByNumber", hang)
    with monkeypatch.context() as hurried:
        hurried.setattr(sources, "CHAIN_WAIT_SECS", 0.01)
        page = Page((await node.http.get("/")).text)
    assert node.status.ready
    assert "waiting for the chain" in page["notice-chain_unreachable"]
    assert "Waiting for the chain" in page["indexer"]

    answers_again.set()
    assert "In sync" in (await visit(node, "/"))["indexer"]


async def test_an_export_is_streamed_and_gives_its_place_back(node, monkeypatch):
    finish = asyncio.Event()

    async def slow(*_):
        yield b"header"
        await finish.wait()

    async def status():
        async with node.http.stream("GET", "/jobs.csv") as response:
            return response.status_code

    async def is_admitted():
        return await status() == 200

    monkeypatch.setattr("piecework.node.dashboard.export.job_rows", slow)
    monkeypatch.setattr(site, "EXPORTS_AT_ONCE", 1)
    await node.restart()
    async with node.http.stream("GET", "/jobs.csv") as download:
        chunks = download.aiter_bytes()
        assert await anext(chunks) == b"header"
        assert await status() == 503
    await eventually(is_admitted)
    finish.set()


async def test_after_a_burst_of_work_the_dashboard_rests():
    now = 0.0
    share = limits.CpuBudget(lambda: now)
    async with share.turn():
        now += 2
    assert share.delay_secs == 0
    async with share.turn():
        now += 3
    assert share.delay_secs == 3
    now += 3
    assert share.delay_secs == 0


async def test_a_stall_in_a_turn_is_not_followed_by_a_long_rest():
    now = 0.0
    share = limits.CpuBudget(lambda: now)
    async with share.turn():
        now += 600
    assert share.delay_secs == 4


async def test_a_bounded_queue_rejects_only_when_it_is_full():
    turn, inside, leave = limits.bounded_queue(at_once=1, waiting=1), [], asyncio.Event()

    async def pass_through(name):
        async with turn():
            inside.append(name)
            await leave.wait()

    both = asyncio.gather(pass_through("first"), pass_through("second"))
    await eventually(lambda: inside)
    with pytest.raises(limits.DashboardBusy):
        await pass_through("third")
    assert inside == ["first"]
    leave.set()
    await both
    await pass_through("fourth")
    assert inside == ["first", "second", "fourth"]
