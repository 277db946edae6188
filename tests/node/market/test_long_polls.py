"""What a provider's poll leases, and which of its leases it is shown again."""

from piecework.node.market import unposted
from piecework.node.market.unposted import UnpostedOrder
from piecework.protocol.jobs import Order
from tests.support.node import HOUR


async def test_an_offered_order_is_not_leased_again_once_its_claim_is_indexed(
    node, customer, provider, monkeypatch
):
    monkeypatch.setattr(unposted, "OFFER_SECS", HOUR)
    await provider.claim(job_id := await customer.post())
    job = await node.job(job_id)
    cursor = (await provider.poll(unposted=True))["lease_cursor"]

    order = Order(bytes(32), job["model_id"], HOUR, 1, 1, 1, 1, 1, job["expires_at"])
    node.inner.unposted.add(UnpostedOrder(job_id, job["owner"], order, "", False, 0))
    assert (await provider.poll(unposted=True))["lease_cursor"] == cursor

    node.inner.unposted.add(UnpostedOrder("0x" + "11" * 32, job["owner"], order, "", False, 0))
    assert (await provider.poll(unposted=True))["lease_cursor"] > cursor


async def test_a_poll_for_only_new_leases_names_the_earlier_ones_that_are_still_open(
    customer, provider
):
    async def offered(**query):
        offers = await provider.poll(free=3, after_lease=cursor, **query)
        return [job["job_id"] for job in offers["jobs"]], offers["earlier"]

    first, second = await customer.post(), await customer.post()
    cursor = (await provider.poll(free=3))["lease_cursor"]
    await provider.claim(first)
    third = await customer.post()

    assert await offered() == ([second, third], [])
    assert await offered(only_new=True) == ([third], [second])
