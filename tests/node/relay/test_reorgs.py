"""Reorgs past the confirmations, which mine two keys' transactions the other way round."""

import time
from types import SimpleNamespace

import pytest

from piecework.node.relay import held_endings, outbox_queries
from piecework.protocol.jobs import FRESHNESS, Cause, State
from tests.node.channels.conftest import ScriptedChannel
from tests.node.relay.test_batcher import until_state
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.support.node import ok, refusal_of
from tests.support.proxy import answer
from tests.support.writes import WritePath

BROADCAST = "eth_sendRawTransaction"
# Anvil finalizes a block after two epochs.
UNTIL_FINAL = 65


class Fork:
    """A node with two keys and one confirmation, and a point to which its chain can go back."""

    def __init__(self, node, proxy, keys):
        self._node, self._chain, self._proxy, self._keys = node, node.chain, proxy, keys

    async def restart(self):
        await self._node.restart(keys=self._keys, rpc_url=self._proxy.url, escrow=False)

    async def begin(self):
        self._snapshot = await self._chain.snapshot()
        self._proxy.requests.clear()

    async def replay(self, *order):
        """Mine only these of the transactions since `begin`, and let the node send none."""
        sent = [*dict.fromkeys(r.params[0] for r in self._proxy.requests if r.method == BROADCAST)]
        self._proxy.on(BROADCAST, answer(HANG_UP))
        await self._chain.revert(self._snapshot)
        await self._chain.mine(len(sent) + 1)
        for place in order:
            await self._chain.rpc.call("eth_sendRawTransactionSync", sent[place])
        await self._node.sync()

    async def until_kept(self, rows):
        """Wait until the node has nothing queued, and keeps this many rows against a reorg."""

        async def is_so():
            kept = await WritePath(self._node).database.read(outbox_queries.unconfirmed_batches)
            return (len(kept), self._node.outbox.queued) == (rows, 0)

        await eventually(is_so, timeout=60)


@pytest.fixture
async def fork(node, chain, proxy, provider, monkeypatch):
    fork = Fork(node, proxy, [await chain.new_wallet(coin=True) for _ in range(2)])
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "1")
    monkeypatch.setattr(held_endings, "CHECK_SECS", 0.05)
    await fork.restart()
    return fork


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_job_that_a_reorg_has_reopened_cannot_be_claimed_and_is_cancelled_again(
    node, proxy, customer, provider, fork, restarts
):
    await fork.begin()
    ok(await customer.cancel(job_id := await customer.post()))
    await fork.replay(1, 0)
    if restarts:
        await fork.restart()
    await until_state(node, job_id, State.OPEN)

    assert refusal_of(await provider.send(await provider.claim_op(job_id))) == (409, "NotOpen")
    proxy.heal()
    await until_state(node, job_id, State.CANCELLED)


async def test_a_job_is_cancelled_again_however_late_its_post_comes_back(
    node, chain, proxy, customer, fork
):
    await fork.begin()
    ok(await customer.cancel(job_id := await customer.post()))
    await fork.replay(1)
    await fork.restart()
    # What is left is the post, and the cancel without its transaction.
    await fork.until_kept(2)

    proxy.heal()
    await until_state(node, job_id, State.CANCELLED)


async def test_a_job_whose_hand_back_a_reorg_has_undone_cannot_be_settled(
    node, proxy, customer, provider, fork
):
    job_id = await customer.post()
    await fork.begin()
    await provider.claim(job_id)
    await provider.fail(job_id, fail_code="worker_stopping")
    await fork.replay(1, 0)
    await until_state(node, job_id, State.CLAIMED)

    assert refusal_of(await provider.send(await provider.settle_op(job_id))) == (409, "NotClaimed")
    proxy.heal()
    await until_state(node, job_id, State.CANCELLED)
    job = await node.job(job_id)
    assert (job["ended_because"], job["fail_code"]) == (Cause.FAILED, "worker_stopping")


async def test_a_hand_back_does_not_keep_another_provider_from_its_pay_for_an_open_order(
    node, chain, proxy, customer, provider, fork
):
    other, job_id = await node.new_provider(), await customer.post(designated=0)
    await fork.begin()
    await provider.claim(job_id)
    await provider.fail(job_id)
    claim = await other.claim_op(job_id)
    await fork.replay()
    await node.curate("job_registry", "claim", job_id, claim.issued_at, claim.signature)

    proxy.heal()
    await other.settle(job_id)


async def test_a_hand_back_that_the_contract_refuses_holds_nothing_up(
    node, customer, provider, fork
):
    other, job_id = await node.new_provider(), await customer.post()
    await provider.claim(job_id)
    assert refusal_of(await other.send(await other.fail_op(job_id))) == (409, "NotTheClaimant")
    await provider.settle(job_id)


async def test_withdrawals_that_a_reorg_has_swapped_are_both_made(
    chain, proxy, customer, fork, caplog
):
    await customer.send_many([await customer.deposit_op(1000)])
    await fork.begin()
    for nonce, amount in enumerate((100, 20)):
        await customer.send_many([await customer.withdraw_op(amount, nonce)])
    await fork.replay(1)
    await eventually(lambda: "A reorg undid 1 operations" in caplog.text, timeout=60)
    proxy.heal()

    async def both_are_made():
        return await chain.contracts.job_registry.read("balanceOf", customer.address) == 880

    await eventually(both_are_made, timeout=60)


async def sender_of(chain, channel, op):
    tx_hash = ok(await channel.client.send(op))["tx_hash"]
    return (await chain.rpc.call("eth_getTransactionByHash", tx_hash))["from"]


@pytest.mark.parametrize("first_key_is_empty", [False, True])
async def test_a_request_to_close_follows_its_deposit_on_one_key_unless_that_cannot_send(
    node, chain, fork, first_key_is_empty
):
    channel = ScriptedChannel(node)
    first = await sender_of(chain, channel, await channel.deposit_op())
    if first_key_is_empty:
        await chain.set_coin(first, 0)
    second = await sender_of(chain, channel, channel.request_close_op())
    assert (second != first) == first_key_is_empty


@pytest.mark.parametrize("one_key_is_low", [False, True])
async def test_a_request_to_close_follows_its_deposit_on_one_key_after_a_restart(
    node, chain, fork, one_key_is_low
):
    channels = [ScriptedChannel(node) for _ in range(2)]
    senders = [await sender_of(chain, each, await each.deposit_op()) for each in channels]
    assert len(set(senders)) == 2
    if one_key_is_low:
        await chain.set_coin(senders[0], 10**15)  # Enough for a request, and not for a full batch.
    await fork.restart()
    # A new leader would otherwise begin with the first key.
    for channel, sender in reversed([*zip(channels, senders, strict=True)]):
        assert await sender_of(chain, channel, channel.request_close_op()) == sender


async def test_a_batch_is_kept_until_it_is_final_and_a_cancel_until_it_is_stale(
    chain, customer, fork, monkeypatch
):
    ok(await customer.cancel(await customer.post()))
    await fork.until_kept(3)
    await chain.mine(UNTIL_FINAL)
    await fork.until_kept(1)

    later = SimpleNamespace(time=lambda: time.time() + 2 * FRESHNESS)
    monkeypatch.setattr(held_endings, "time", later)
    await fork.until_kept(0)
