"""A worker that claims orders before they are posted, and a client who abuses such a claim."""

import asyncio
import contextlib
import sqlite3

import pytest

from piecework.chain.errors import Reverted
from piecework.chain.rpc.simulation import simulate
from piecework.node.market import unposted
from piecework.node.relay.gas_estimates import SPONSORED_GAS
from piecework.protocol.ids import from_hex
from piecework.protocol.jobs import EARLY_CLAIM_SECS, Cause
from piecework.worker import loop
from piecework.worker.jobs import intake, sweeper
from tests.node.test_limits import burn, tighten
from tests.support import eventually
from tests.support.node import HOUR, ok, refusal_of
from tests.worker.market import Held, function_model
from tests.worker.servers import Answer

FREE = {"rate_in": 0, "rate_out": 0}


@pytest.fixture(autouse=True)
def no_offer_lapses(monkeypatch):
    monkeypatch.setattr(unposted, "OFFER_SECS", HOUR)
    monkeypatch.setattr(unposted, "LONGEST_OFFER_SECS", HOUR)


class Cheat:
    """A client who sees the worker's claim before it is mined, and posts the same `c` for free."""

    def __init__(self, market, reply):
        self.market, self.registry = market, market.chain.contracts.job_registry
        self.sealed, self.claim = market.sealed(), None
        self._reply = reply

    async def get_a_claim(self):
        async def keep(received):
            if self.claim is None and received.carries("claim"):
                (op,) = received.ops
                self.claim = (op["job_id"], op["issued_at"], from_hex(op["signature"]))
                return await self._reply(self)
            return None

        self.market.proxy.fault = keep
        order = await self.market.customer.order(sealed=self.sealed)
        self.job_id = order.job_id
        self.request = asyncio.create_task(self.market.customer.submit(order))
        await eventually(lambda: self.claim)

    async def post_for_free(self):
        free = await self.market.customer.order(sealed=self.sealed, **FREE)
        terms = (*free.order.values, free.task_cid.encode())
        call = self.registry.call("post", terms, free.owner, free.signature, free.auth_sig)
        await self.market.chain.curate(call)

    async def strike(self):
        await self.post_for_free()
        await self.market.chain.curate(self.registry.call("claim", *self.claim))
        await self.market.node.sync()

    async def leave(self, monkeypatch):
        monkeypatch.setattr(unposted, "OFFER_SECS", 0)
        await self.request


def answer(status, body):
    return Answer({"answers": [{"status": status, "retryable": False, "body": body}]})


async def say_lapsed(_):
    return answer(409, {"ok": False, "reason": "OfferLapsed"})


async def strike_and_say_mined(cheat):
    await cheat.strike()
    return answer(201, {"tx_hash": "0x" + "11" * 32, "block_number": 1})


async def assert_handed_back_for_free(market, job_id, backend, reputation):
    job = await market.ended(job_id)
    assert job.ended_because == Cause.FAILED
    assert {op["fail_code"] for op in market.proxy.sent("fail")} == {"terms_changed"}
    assert (backend.calls, await market.reputation()) == ([], reputation)


async def test_free_orders_that_use_up_the_budget_do_not_turn_away_a_new_customer(market):
    node = market.node
    tighten(node, max_unpaid_gas=4 * SPONSORED_GAS["post"])
    async with market.serving():
        for _ in range(4):
            await (await node.new_customer()).post(**FREE)
        newcomer = await node.new_customer()
        refused = await newcomer.submit(await newcomer.order(**FREE))
        assert refusal_of(refused) == (429, "gas_budget")
        job = await market.settled(await newcomer.post(sealed=market.sealed(owner=newcomer.wallet)))
    steps = (await node.get(f"/v1/jobs/{job.job_id}/receipt"))["steps"]
    assert [step["block"] - job.posted_block for step in steps] == [0, 0, 1]


async def test_an_order_that_missed_its_offer_is_claimed_when_it_is_offered_again(
    market, monkeypatch, caplog
):
    caplog.set_level("INFO", "piecework.worker")
    monkeypatch.setattr(intake, "retry_delay", lambda *_, **__: 0)
    await burn(market.node, market.node.settings.max_unpaid_gas)

    async def too_late(received):
        if received.carries("claim"):
            market.proxy.fault = None
            return await say_lapsed(None)
        return None

    async with market.serving():
        market.proxy.fault = too_late
        order = await market.customer.order(sealed=market.sealed())
        request = asyncio.create_task(market.customer.submit(order))
        await eventually(lambda: "Skipped job" in caplog.text)
        with monkeypatch.context() as lapsing:
            lapsing.setattr(unposted, "OFFER_SECS", 0)
            lapsing.setattr(unposted, "LONGEST_OFFER_SECS", 0)
            assert refusal_of(await request) == (429, "gas_budget")
        await market.settled(ok(await market.customer.submit(order))["job_id"])


async def test_the_terms_on_chain_are_compared_before_any_work(market, monkeypatch):
    backend, cheat = Held(), Cheat(market, strike_and_say_mined)
    reputation = await market.reputation()
    async with market.serving(function_model(backend.handle)):
        await cheat.get_a_claim()
        await eventually(lambda: market.proxy.sent("fail"))
        await assert_handed_back_for_free(market, cheat.job_id, backend, reputation)
    await cheat.leave(monkeypatch)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_claim_that_the_node_refused_is_still_followed(market, monkeypatch, restarts):
    monkeypatch.setattr(loop, "SWEEP_SECS", HOUR if restarts else 0.05)
    backend, cheat = Held(), Cheat(market, say_lapsed)
    reputation = await market.reputation()
    async with market.serving(function_model(backend.handle)):
        await cheat.get_a_claim()
        if not restarts:
            await cheat.strike()
            await assert_handed_back_for_free(market, cheat.job_id, backend, reputation)
    if restarts:
        await cheat.strike()
        async with market.serving(function_model(backend.handle)):
            await assert_handed_back_for_free(market, cheat.job_id, backend, reputation)
    await cheat.leave(monkeypatch)


async def test_an_early_claim_is_short_lived_and_is_forgotten_only_after_that(market, monkeypatch):
    monkeypatch.setattr(loop, "SWEEP_SECS", 0.02)
    monkeypatch.setattr(sweeper, "LOST_AFTER_SECS", 0)
    cheat, chain = Cheat(market, say_lapsed), market.chain

    def sweeps():
        return sum("state=Claimed" in received.target for received in market.proxy.received)

    async with market.serving():
        await cheat.get_a_claim()
        later = sweeps() + 4
        await eventually(lambda: sweeps() > later)
        assert market.saved_job_ids() == {cheat.job_id}
        await chain.advance(EARLY_CLAIM_SECS + 1)
        snapshot = await chain.snapshot()
        await cheat.post_for_free()
        with pytest.raises(Reverted, match="StaleOp"):
            await simulate(
                chain.rpc,
                cheat.registry.call("claim", *cheat.claim),
                chain.wallet("client").address,
            )
        await chain.revert(snapshot)
        await chain.advance(600)
        await eventually(lambda: not market.saved_job_ids())
    await cheat.leave(monkeypatch)


async def test_no_claim_is_signed_early_unless_it_is_on_disk(market, monkeypatch, caplog):
    caplog.set_level("INFO", "piecework.worker")
    async with market.serving():
        with contextlib.closing(sqlite3.connect(market.folder / "jobs.db")) as db:
            db.execute("DROP TABLE jobs")
        order = await market.customer.order(sealed=market.sealed())
        request = asyncio.create_task(market.customer.submit(order))
        await eventually(lambda: "could not be saved" in caplog.text)
        monkeypatch.setattr(unposted, "OFFER_SECS", 0)
        await market.settled(ok(await request)["job_id"])
    assert [op["unposted"] for op in market.proxy.sent("claim")] == [False]
