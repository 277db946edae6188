"""Orders that are offered to their provider first, and posted together with its claim."""

import asyncio

import pytest
from sqlalchemy import delete

from piecework.node.market import unposted
from piecework.node.relay.gas_estimates import SPONSORED_GAS
from piecework.node.relay.offered import MIN_CLAIM_SECS
from piecework.node.relay.tables import job_costs
from piecework.protocol.jobs import EARLY_CLAIM_SECS, FRESHNESS, State
from tests.node.cluster.test_cluster import cluster, customer_of  # noqa: F401
from tests.node.relay.test_batcher import sent_by_relayer, until_pending, until_state
from tests.node.test_limits import burn, codes, pay_for_a_job, spent, tighten
from tests.support import eventually
from tests.support.node import HOUR, ScriptedProvider, ok, refusal_of


@pytest.fixture(autouse=True)
def offers_last(monkeypatch):
    """Return a setter. Until it is called, no offer lapses, however slow the machine."""

    def last(secs):
        monkeypatch.setattr(unposted, "OFFER_SECS", secs)
        monkeypatch.setattr(unposted, "LONGEST_OFFER_SECS", secs)

    last(HOUR)
    return last


async def offers_to(provider, count=1, free=64):
    async def shown():
        return len((await provider.poll(free=free, unposted=True))["unposted"]) >= count

    await eventually(shown)
    return (await provider.poll(free=free, unposted=True))["unposted"]


async def offer(customer, provider, **terms):
    """Return an order that is on offer, and its request."""
    await provider.poll(unposted=True)
    order = await customer.order(**terms)
    request = asyncio.create_task(customer.submit(order))
    await offers_to(provider)
    return order, request


async def early_claim(provider, job_id, good_for=EARLY_CLAIM_SECS):
    return await provider.claim_op(job_id, age=FRESHNESS - good_for, unposted=True)


async def test_an_order_and_its_claim_share_a_transaction_and_need_no_budget(
    node, customer, provider
):
    await burn(node, burnt := 2 * node.settings.max_unpaid_gas)
    order, request = await offer(customer, provider)
    (shown,) = await offers_to(provider)
    assert (shown["job_id"], shown["posted_block"]) == (order.job_id, 0)
    assert order.signature.hex() not in str(shown)
    assert (await node.http.get(f"/evm/jobs/{order.job_id}")).status_code == 404

    claimed = ok(await provider.send(await early_claim(provider, order.job_id)))
    assert ok(await request)["tx_hash"] == claimed["tx_hash"]
    assert (await node.job(order.job_id))["state"] == State.CLAIMED
    assert (await spent(node), node.outbox.queued) == (burnt, 0)
    post, claim = (await node.get(f"/v1/jobs/{order.job_id}/receipt"))["steps"]
    assert 0 <= post["gas"] + claim["gas"] - post["tx_gas"] <= 1


async def test_only_an_order_that_its_provider_would_claim_now_waits(node, customer, provider):
    await customer.post()  # The provider has not asked for unposted orders.
    await provider.poll(unposted=True)
    for terms in (
        {"rate_in": 999_999},
        {"rate_out": 1_999_999},
        {"designated": 0},
        {"expires_in": EARLY_CLAIM_SECS - 1},
    ):
        await customer.post(**terms)
    await provider.poll(free=0, unposted=True)
    await customer.post()
    assert await spent(node) == 6 * SPONSORED_GAS["post"]


async def test_without_the_companion_no_order_waits(node, chain, customer, provider):
    without = chain.deployment.contracts.model_copy(update={"post_and_claim": None})
    node.chain = type(chain)(chain.deployment.model_copy(update={"contracts": without}), chain.rpc)
    await node.restart()
    await provider.poll(unposted=True)
    await provider.claim(await customer.post())


@pytest.mark.parametrize(("free", "most"), [(3, 64), (64, 3)])
async def test_a_batch_is_offered_up_to_the_free_slots_or_the_limit_and_claimed_together(
    node, chain, customer, provider, monkeypatch, free, most
):
    monkeypatch.setattr(unposted, "MAX_OFFERS", most)
    await provider.poll(free=free, unposted=True)
    orders, sent = [await customer.order() for _ in range(5)], await sent_by_relayer(chain)
    request = asyncio.create_task(customer.send_many([orders[0], *orders]))
    await until_state(node, orders[-1].job_id, State.OPEN)
    job_ids = [job["job_id"] for job in await offers_to(provider, 3, free=5)]
    assert job_ids == [order.job_id for order in orders[:3]]
    await provider.send_many([await early_claim(provider, job_id) for job_id in job_ids])
    assert [answer["status"] for answer in await request] == [201] * 6
    assert [(await node.job(order.job_id))["state"] for order in orders] == [1, 1, 1, 0, 0]
    assert await sent_by_relayer(chain) == sent + 2


async def test_an_order_that_gets_no_good_claim_is_sponsored_and_posted_alone(
    node, customer, provider, offers_last
):
    order, request = await offer(customer, provider)
    cursor = (await provider.poll(unposted=True))["lease_cursor"]
    stale, other = await early_claim(provider, order.job_id, -5), await node.new_provider()
    assert refusal_of(await provider.send(stale)) == (409, "StaleOp")
    others = await early_claim(other, order.job_id)
    assert refusal_of(await other.send(others)) == (409, "OfferLapsed")

    offers_last(0)
    ok(await request)
    assert await spent(node) == SPONSORED_GAS["post"]
    late = await early_claim(provider, order.job_id)
    assert refusal_of(await provider.send(late)) == (409, "OfferLapsed")
    offers = await provider.poll(unposted=True, after_lease=cursor, wait_secs=10)
    assert [job["job_id"] for job in offers["jobs"]] == [order.job_id]
    assert (offers["lease_cursor"] > cursor, offers["unposted"]) == (True, [])


async def test_an_offer_is_no_way_around_the_budget(node, chain, customer, provider, offers_last):
    await burn(node, node.settings.max_unpaid_gas)
    sent = await sent_by_relayer(chain)
    _, request = await offer(customer, provider)
    offers_last(0)
    assert refusal_of(await request) == (429, "gas_budget")
    assert (await sent_by_relayer(chain), node.outbox.queued) == (sent, 0)


async def test_a_wallet_whose_offer_was_refused_takes_one_slot_until_an_order_is_posted(
    node, customer, provider, offers_last
):
    async def offered_of_three(owner):
        offers_last(HOUR)
        await provider.poll(unposted=True)
        orders = [await owner.order() for _ in range(3)]
        sending = asyncio.create_task(owner.send_many(orders))
        await eventually(lambda: node.outbox.offered)
        count = len(node.outbox.offered)
        offers_last(0)
        answers = await sending
        assert codes(answers) == [(429, "gas_budget")] * 3
        return count

    await burn(node, node.settings.max_unpaid_gas)
    owners = (customer, customer, await node.new_customer())
    assert [await offered_of_three(owner) for owner in owners] == [3, 1, 3]

    offers_last(HOUR)
    order, request = await offer(customer, provider)
    ok(await provider.send(await early_claim(provider, order.job_id)))
    ok(await request)
    assert await offered_of_three(customer) == 3


async def test_a_line_whose_claim_fails_in_its_block_is_posted_and_charged(
    node, chain, customer, provider
):
    (first, a), (second, b) = [await offer(customer, provider) for _ in range(2)]
    await offers_to(provider, 2)
    claims = [await early_claim(provider, first.job_id, 500)]
    claims.append(await early_claim(provider, second.job_id))
    await chain.automine(False)
    claiming = asyncio.create_task(provider.send_many(claims))
    await until_pending(chain)
    await chain.advance(2 * EARLY_CLAIM_SECS)
    assert [answer["body"].get("reason") for answer in await claiming] == [None, "StaleOp"]
    assert ok(await a)["tx_hash"] == ok(await b)["tx_hash"]
    assert [(await node.job(order.job_id))["state"] for order in (first, second)] == [1, 0]
    assert await spent(node) > 0


async def test_a_restart_loses_neither_an_offered_order_nor_one_on_its_way(
    node, chain, customer, provider, offers_last
):
    await node.restart(drain_secs=0.01)
    await burn(node, node.settings.max_unpaid_gas)
    (claimed, a), (unclaimed, b) = [await offer(customer, provider) for _ in range(2)]
    await offers_to(provider, 2)
    sent = await sent_by_relayer(chain)
    await chain.automine(False)
    claiming = asyncio.create_task(provider.send(await early_claim(provider, claimed.job_id)))
    await until_pending(chain)
    await node.stop()
    assert [each.status_code for each in await asyncio.gather(a, b, claiming)] == [504] * 3

    offers_last(0)
    await chain.mine()
    await chain.automine(True)
    await node.start()
    await eventually(lambda: node.outbox.queued == 0)
    assert [(await node.job(order.job_id))["state"] for order in (claimed, unclaimed)] == [1, 0]
    assert await sent_by_relayer(chain) == sent + 2


@pytest.mark.parametrize(("later", "state"), [(0, State.CLAIMED), (600, State.OPEN)])
async def test_after_a_reorg_the_order_is_posted_again_even_if_its_claim_is_stale(
    node, chain, proxy, customer, provider, monkeypatch, offers_last, later, state
):
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    await node.restart(rpc_url=proxy.url)
    snapshot = await chain.snapshot()
    order, request = await offer(customer, provider)
    ok(await provider.send(await early_claim(provider, order.job_id)))
    ok(await request)
    await node.stop()

    # On the new fork the same transaction reverts.
    companion = chain.deployment.contracts.post_and_claim
    code = await chain.rpc.call("eth_getCode", companion, "latest")
    (raw,) = {r.params[0] for r in proxy.requests if r.method == "eth_sendRawTransaction"}
    await chain.revert(snapshot)
    await chain.rpc.call("anvil_setCode", companion, "0x5f5ffd")
    await chain.rpc.call("eth_sendRawTransactionSync", raw)
    await chain.rpc.call("anvil_setCode", companion, code)
    await chain.advance(later + 1)
    await chain.mine(3)

    offers_last(0)
    await node.start()

    async def is_posted():
        return (await chain.contracts.job_registry.read("getJob", order.job_id))[0]

    await eventually(is_posted)
    await until_state(node, order.job_id, state)


async def test_any_process_takes_the_order_or_the_claim_and_a_new_leader_sends_them(cluster):  # noqa: F811
    leader, first, second = [await cluster.add() for _ in range(3)]
    provider = await ScriptedProvider(second, second.chain.wallet("provider")).open_shop()
    order, request = await offer(customer_of(first), provider)
    await leader.stop()
    await eventually(lambda: first.leader or second.leader)

    async def is_claimed():
        return (await provider.send(claim)).is_success

    claim = await early_claim(provider, order.job_id)
    await eventually(is_claimed)
    ok(await request)
    assert (await first.job(order.job_id))["state"] == State.CLAIMED


async def test_a_claim_must_come_in_time_and_outlast_its_way_to_a_block(
    customer, provider, monkeypatch
):
    order, request = await offer(customer, provider)
    with monkeypatch.context() as later:
        later.setattr(unposted, "LONGEST_OFFER_SECS", 0)
        late = await early_claim(provider, order.job_id)
        assert refusal_of(await provider.send(late)) == (409, "OfferLapsed")
    dying = await early_claim(provider, order.job_id, MIN_CLAIM_SECS - 5)
    assert refusal_of(await provider.send(dying)) == (409, "StaleOp")
    ok(await provider.send(await early_claim(provider, order.job_id, MIN_CLAIM_SECS + 10)))
    ok(await request)


async def test_an_offer_takes_one_claim_at_a_time_and_repeats_of_that(chain, customer, provider):
    order, request = await offer(customer, provider)
    first, second = [await early_claim(provider, order.job_id, secs) for secs in (100, 200)]
    await chain.automine(False)
    claiming = asyncio.create_task(provider.send(first))
    await until_pending(chain)
    repeating = asyncio.create_task(provider.send(first))
    assert refusal_of(await provider.send(second)) == (409, "OfferLapsed")
    assert not repeating.done()
    await chain.mine()
    assert ok(await claiming)["tx_hash"] == ok(await request)["tx_hash"]
    await repeating


async def test_a_slow_claim_is_waited_for_if_the_budget_has_no_room_for_the_post(
    node, customer, provider, offers_last, monkeypatch
):
    await burn(node, node.settings.max_unpaid_gas)
    (slow, a), (_, b) = [await offer(customer, provider) for _ in range(2)]
    await offers_to(provider, 2)
    monkeypatch.setattr(unposted, "OFFER_SECS", 0)
    posts = list(node.outbox.offered.values())
    await eventually(lambda: all(post.lacks_budget or post.outcome.done() for post in posts))
    ok(await provider.send(await early_claim(provider, slow.job_id)))
    ok(await a)
    offers_last(0)
    assert refusal_of(await b) == (429, "gas_budget")


async def test_failed_payments_ration_offers_and_never_those_backed_by_credit(
    node, chain, customer, provider, offers_last
):
    await pay_for_a_job(customer, provider)
    # As a day later, when its gas fee no longer pays for waste.
    await node.database.write(lambda db: db.execute(delete(job_costs)))
    await burn(node, node.settings.max_unpaid_gas)
    stranger = await node.new_customer()
    order, request = await offer(stranger, provider)
    await chain.automine(False)
    claiming = asyncio.create_task(provider.send(await early_claim(provider, order.job_id)))
    await until_pending(chain)
    # Between the simulation and the block, as an owner who outbids the relayer would.
    token = chain.deployment.contracts.usdc
    code = await chain.rpc.call("eth_getCode", token, "latest")
    await chain.rpc.call("anvil_setCode", token, "0x5f5ffd")
    await chain.mine()
    assert (await claiming).status_code == 409
    await chain.rpc.call("anvil_setCode", token, code)
    await chain.automine(True)
    offers_last(0)
    assert refusal_of(await request) == (429, "gas_budget")
    offers_last(HOUR)
    waste = await spent(node) - node.settings.max_unpaid_gas

    async def offered_at_once(owner, limit):
        tighten(node, max_unpaid_gas=limit)
        await provider.poll(unposted=True)
        orders = [await owner.order() for _ in range(3)]
        sending = asyncio.create_task(owner.send_many(orders))
        await eventually(lambda: node.outbox.offered or sending.done())
        count = len(node.outbox.offered)
        offers_last(0)
        await sending
        offers_last(HOUR)
        return count

    limits = (10 * waste + 10, 10 * waste, waste + 1, waste)
    counts = [await offered_at_once(await node.new_customer(), limit) for limit in limits]
    assert counts == [3, 1, 1, 0]
    assert await offered_at_once(customer, waste) == 1
