"""The worker gets an open order's key from the node, after its claim."""

from tests.support.http import HANG_UP
from tests.worker.servers import Answer


async def post_open(market):
    key = bytes.fromhex((await market.node.get("/key"))["escrow_public_key"])
    return await market.post(sealed=market.sealed(to=key), designated=0)


async def test_a_release_is_asked_for_again_through_an_outage_and_a_lagging_endpoint(market):
    problem = {"message": "", "type": "invalid_request_error", "code": "not_claimed"}
    faults = [HANG_UP, Answer({"error": problem}, 409)]

    async def fault(received):
        return faults.pop(0) if faults and received.target == "/release" else None

    market.proxy.fault = fault
    async with market.serving():
        await market.settled(await post_open(market))
    assert faults == []


async def test_an_open_order_that_the_node_cannot_open_is_handed_back_for_free(market):
    async with market.serving():
        job = await market.ended(await market.post(designated=0))
    assert (job.fail_code, await market.reputation()) == ("key_not_released", 1000)
