"""The worker gets an open order's key from the node, after its claim."""

from piecework.runtime.retry import Backoff
from piecework.worker.jobs import key_release
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.support.node import DAY
from tests.worker.servers import Answer

NOT_CLAIMED = Answer(
    {"error": {"message": "", "type": "invalid_request_error", "code": "not_claimed"}}, 409
)


async def post_open(market):
    key = bytes.fromhex((await market.node.get("/key"))["escrow_public_key"])
    return await market.post(sealed=market.sealed(to=key), designated=0)


async def test_a_release_is_asked_for_again_through_an_outage_and_a_long_reorg(market, monkeypatch):
    monkeypatch.setattr(key_release, "Backoff", lambda: Backoff(0, 0))
    faults = [HANG_UP, *[NOT_CLAIMED] * 20]

    async def fault(received):
        return faults.pop(0) if faults and received.target == "/release" else None

    market.proxy.fault = fault
    async with market.serving():
        await market.settled(await post_open(market))
    assert faults == []


async def test_a_release_is_asked_for_no_longer_once_its_job_has_ended(market, caplog):
    asked = []

    async def fault(received):
        if received.target == "/release":
            asked.append(received)
            return NOT_CLAIMED
        return None

    market.proxy.fault = fault
    with caplog.at_level("INFO", "piecework.worker"):
        async with market.serving():
            job_id = await post_open(market)
            await eventually(lambda: asked)
            await market.chain.advance(2 * DAY)
            await market.node.curate("job_registry", "reclaim", job_id)
            await eventually(lambda: f"{job_id}: key_not_released" in caplog.text, timeout=60)


async def test_an_open_order_that_the_node_cannot_open_is_handed_back_for_free(market):
    async with market.serving():
        job = await market.ended(await market.post(designated=0))
    assert (job.fail_code, await market.reputation()) == ("key_not_released", 1000)
