"""A whole node against an endpoint that stalls, lags, limits, leaves logs out or is replaced."""

import asyncio
import logging
from functools import partial

import pytest

from piecework import AsyncAutomations
from piecework.chain.logs import follower
from piecework.chain.registries import state_diff
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.costs import OP_GAS_PRICE_ORACLE
from piecework.chain.tx.policy import GWEI
from piecework.node.indexer import cross_check, index_queries
from tests.keeper.scene import HERE
from tests.node.indexer.test_index import assert_equals_a_fresh_sync, post_directly
from tests.support import eventually
from tests.support.ahead import StateAhead
from tests.support.clients import through
from tests.support.contracts import counting, deploy
from tests.support.node import ok, refusal_of
from tests.support.proxy import API_KEY, FaultyProxy, answer, rpc_error
from tests.support.sending import Sending

BLOCK, LOGS = "eth_getBlockByNumber", "eth_getLogs"


@pytest.fixture
def following(monkeypatch):
    """Sets options of the follower for the node's next start, such as those of a public chain."""
    made = follower.Follower.__init__

    def following(**changes):
        def init(self, *arguments, **options):
            made(self, *arguments, **options | changes)

        monkeypatch.setattr(follower.Follower, "__init__", init)

    return following


async def readiness(node, reason):
    async def has_that_reason():
        response = await node.http.get("/readyz")
        return response.json()["reason"] == reason and response

    return (await eventually(has_that_reason)).status_code


async def test_a_head_that_stops_makes_the_node_not_ready_until_it_moves(node, chain, following):
    async def ready_after_a_block():
        await chain.mine()
        await node.sync()
        return (await node.http.get("/readyz")).status_code == 200

    following(development=False, stall_after=0.5)
    await node.restart()
    assert await readiness(node, "trailing") == 503
    await eventually(ready_after_a_block)


@through("nitro")
async def test_an_idle_nitro_chain_leaves_the_node_ready_and_taking_writes(
    node, chain, proxy, customer, following
):
    await chain.mine()  # Until then anvil's next base fee does not follow from its head's.
    following(development=False, stall_after=0)
    await node.restart(rpc_url=proxy.url)
    await eventually(lambda: proxy.count("eth_syncing") > 1)
    assert await readiness(node, "ready") == 200
    assert (await node.job(await customer.post()))["state"] == 0


@through("nitro")
async def test_a_write_that_brings_no_block_is_reported_and_the_node_serves_on(
    node, chain, proxy, customer, following
):
    await chain.mine()
    following(development=False, stall_after=0.1)
    await node.restart(rpc_url=proxy.url)
    await chain.automine(False)
    posting = asyncio.create_task(customer.post())
    assert await readiness(node, "head_stuck") == 503
    assert (await node.http.get("/servingz")).status_code == 200
    await chain.mine()
    await posting
    assert await readiness(node, "ready") == 200


async def test_an_idle_development_chain_leaves_the_node_ready(node, proxy, following):
    following(stall_after=0)
    await node.restart(rpc_url=proxy.url)
    polls = proxy.count(BLOCK)
    await eventually(lambda: proxy.count(BLOCK) > polls + 2)
    assert await readiness(node, "ready") == 200


@pytest.mark.parametrize("development", [False, True])
async def test_an_endpoint_that_is_syncing_makes_the_node_wait_and_lose_nothing(
    node, chain, proxy, customer, following, development
):
    job_id = await customer.post()
    following(development=development)
    await node.restart(rpc_url=proxy.url)
    proxy.on(BLOCK, answer(await chain.rpc.call(BLOCK, "0x1", False)))
    assert await readiness(node, "trailing") == 503
    proxy.heal()
    assert await readiness(node, "ready") == 200
    assert ((await node.job(job_id))["state"], node.leader.follower.reorgs) == (0, 0)


async def test_a_block_that_cannot_be_read_shows_in_readiness_and_is_not_skipped(
    node, chain, proxy, caplog
):
    caplog.set_level(logging.DEBUG, "piecework")
    await node.restart(rpc_url=proxy.url)
    proxy.on(LOGS, answer(rpc_error(f"too big for {proxy.url}", -32008)))
    await chain.curate(chain.contracts.job_registry.call("setFees", 7, 7))
    assert await readiness(node, "chain_unreachable") == 503
    assert API_KEY not in caplog.text + (await node.http.get("/readyz")).text
    proxy.heal()
    assert await readiness(node, "ready") == 200
    assert (await node.get("/evm/chain"))["fee_bps"] == 7


async def test_a_post_that_was_left_out_before_a_restart_is_indexed_after_it(
    node, chain, proxy, customer, following, tmp_path
):
    following(verify_after=0.02)
    await node.restart()
    await eventually(lambda: node.database.read(index_queries.last_verified))
    following(verify_after=3_600)
    await node.restart(rpc_url=proxy.url)
    proxy.on(LOGS, answer([]))
    job_id = await post_directly(customer)
    assert (await node.http.get(f"/evm/jobs/{job_id}")).status_code == 404

    async def is_indexed():
        return (await node.http.get(f"/evm/jobs/{job_id}")).is_success

    following(verify_after=0.02)
    await node.restart(rpc_url=proxy.url)
    await eventually(is_indexed)
    await assert_equals_a_fresh_sync(node, tmp_path)


async def test_the_contracts_own_state_shows_what_the_index_lacks(
    node, chain, proxy, customer, provider, following, monkeypatch
):
    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 0.05)
    following(verify_after=3_600)
    await node.restart(rpc_url=proxy.url)
    difference = partial(cross_check.difference, node.database, chain.rpc, chain.contracts, True)
    async with AsyncAutomations(node.deployment) as owner:
        await owner.create(counting(await deploy(chain, "Counter")))
    await customer.post(expires_in=600)
    job_id = await customer.post()
    await chain.advance(700)
    await node.sync()
    assert await difference() is None

    claim, other = await provider.claim_op(job_id), await customer.post()
    proxy.on(LOGS, answer([]))
    issued_at = await chain.now()
    signature = customer.wallet.sign(customer.domains.cancel(other, issued_at))
    await node.curate("job_registry", "cancel", other, issued_at, signature)
    assert other in await difference()
    await node.curate("job_registry", "claim", job_id, claim.issued_at, claim.signature)
    assert await difference() == "JobRegistry.activeJobs(1) is 1, and the logs give 0."
    await node.curate("provider_registry", "registerModel", "late")
    assert await difference() == "ProviderRegistry.nextModelId() is 4, and the logs give 3."


async def test_the_state_of_a_block_being_mined_is_no_difference(node, chain, proxy, monkeypatch):
    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 60)
    index_is_held_back = StateAhead(chain, proxy)
    await node.restart(rpc_url=proxy.url)
    await index_is_held_back.hide()
    async with FaultyProxy(chain.deployment.rpc_url) as mining, Rpc(mining.url) as rpc:
        await StateAhead(chain, mining).hide(looks=3)
        await chain.curate(chain.contracts.provider_registry.call("registerModel", "late"))
        contracts = Contracts(rpc, chain.deployment)
        assert await cross_check.difference(node.database, rpc, contracts, True) is None


@pytest.mark.parametrize("prepaid", [False, True])
async def test_a_claim_that_only_the_latest_state_shows_is_not_counted_twice(
    node, chain, proxy, customer, provider, prepaid
):
    ahead = StateAhead(chain, proxy, by_number=False)
    await node.restart(rpc_url=proxy.url)
    enough_for_two = 2 * (await customer.order()).amount
    owner = await node.new_customer(enough_for_two)
    if prepaid:
        await owner.send_many([await owner.deposit_op(enough_for_two)])
    first, second, third = [await owner.order(prepaid=prepaid) for _ in range(3)]
    ok(await owner.submit(first))
    claim = await provider.claim_op(first.job_id)

    async def show(request):
        ahead.show()
        return await request.forward()

    await ahead.hide()
    proxy.on("eth_sendRawTransaction", show)
    registry = chain.contracts.job_registry
    await chain.curate(registry.call("claim", first.job_id, claim.issued_at, claim.signature))
    ok(await owner.submit(second))
    assert refusal_of(await owner.submit(third)) == (400, "insufficient_funds")


async def test_the_node_goes_on_through_its_second_endpoint(node, chain, proxy, customer):
    async with FaultyProxy(chain.deployment.rpc_url) as second:
        await node.restart(rpc_url=f"{proxy.url} {second.url}")
        await customer.post()
        proxy.down = True
        await customer.post()
        assert await readiness(node, "ready") == 200
        assert (node.rpc.current.number, node.leader.follower.reorgs) == (2, 0)
        await node.stop()


async def test_above_the_fee_cap_the_node_says_so_and_resumes_below_it(
    node, chain, customer, monkeypatch
):
    monkeypatch.setenv("PIECEWORK_MAX_FEE_PER_GAS", "5gwei")
    await node.restart()
    await chain.set_base_fee(10 * GWEI)
    first = asyncio.create_task(customer.submit(await customer.order()))
    await eventually(lambda: node.outbox.paused)
    refused = await customer.submit(await customer.order())
    assert refusal_of(refused)[0] == 503
    for shown in (refused, await node.http.get("/readyz"), await node.http.get("/")):
        assert "above the fee cap of 5 gwei" in shown.text
    await chain.set_base_fee(GWEI)
    assert ok(await first)["tx_hash"]


async def test_an_order_whose_nonce_is_taken_is_posted_once(node, chain, proxy, customer):
    thief = Sending(chain, proxy)
    thief.wallet = chain.wallet("relayer")
    await node.restart(rpc_url=proxy.url)
    nonce = await thief.nonce()

    async def take_the_nonce(request):
        await thief.use_nonce_elsewhere(nonce)
        return await request.forward()

    proxy.on("eth_sendRawTransaction", take_the_nonce, times=1)
    assert (await node.job(await customer.post()))["state"] == 0
    assert await thief.nonce() == nonce + 2


async def test_the_coin_that_is_kept_for_settles_covers_a_rollups_charge_for_data(
    node, chain, customer, provider
):
    job_id = await customer.post()
    oracle = await deploy(chain, HERE / "RollupPrices.vy")
    code = await chain.rpc.call("eth_getCode", oracle.address, "latest")
    await chain.rpc.call("anvil_setCode", OP_GAS_PRICE_ORACLE, code)
    # Several times the gas of a claim and a settle, and less than the charge for their data.
    await chain.set_coin(chain.wallet("relayer").address, 10**16)
    refused = await provider.send(await provider.claim_op(job_id))
    assert refusal_of(refused) == (503, "relayer_funds")

    await chain.rpc.call("anvil_setCode", OP_GAS_PRICE_ORACLE, "0x")
    await node.restart()
    await provider.claim(job_id)
