"""Several relayer keys on one node, and keys that come and go.

Escrow is off because on PostgreSQL a node with none of its old keys is refused.
"""

import asyncio
import secrets

import pytest
from eth_account import Account

from piecework.chain.tx.transactions import nonce_of
from piecework.keys.keystore import NoWallet, find_relayer_wallets, write_keystore
from piecework.keys.wallet import Wallet
from piecework.node.relay import outbox_queries
from piecework.protocol.wire.ops import CancelOp
from tests.node.relay.test_batcher import sent_by_relayer, until_pending, until_state
from tests.support import eventually
from tests.support.node import ok, refusal_of
from tests.support.proxy import rpc_error
from tests.support.writes import WritePath


@pytest.fixture
async def keys(chain):
    return [await chain.new_wallet(coin=True) for _ in range(2)]


async def sent_by(chain, keys, *, pending=False):
    return [await nonce_of(chain.rpc, key.address, pending=pending) for key in keys]


async def until_sent(chain, keys, count):
    async def arrived():
        return sum(await sent_by(chain, keys, pending=True)) == count

    await eventually(arrived)


async def test_batches_are_spread_over_the_keys_that_have_eth(node, chain, customer, keys):
    empty, dusty = await chain.new_wallet(), await chain.new_wallet()
    await chain.set_coin(dusty.address, 1000)
    await node.restart(keys=[empty, dusty, *keys], escrow=False)
    for _ in range(4):
        await customer.post()
    assert await sent_by(chain, [empty, dusty, *keys]) == [0, 0, 2, 2]


async def test_a_stuck_key_does_not_stop_the_other(node, chain, proxy, customer, keys):
    refused = []

    async def jam_the_first_key(request):
        if Account.recover_transaction(request.params[0]).lower() != keys[0].address:
            return await request.forward()
        refused.append(request)
        return rpc_error("txpool is full")

    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False)
    proxy.on("eth_sendRawTransaction", jam_the_first_key)
    stuck = asyncio.create_task(customer.post())
    await eventually(lambda: refused)
    for _ in range(3):
        await customer.post()
    assert await sent_by(chain, keys) == [0, 3]

    proxy.heal()
    await stuck


@pytest.fixture
def quick_rescues(monkeypatch):
    for name in ("RESCUE_POLL_SECS", "OTHER_COPIES_SECS"):
        monkeypatch.setattr(f"piecework.node.relay.sender_pool.{name}", 0.02)


def refuse_next_sender(proxy, message):
    """Jams whichever key broadcasts next. The list then has its address."""
    jammed = []

    async def refuse(request):
        sender = Account.recover_transaction(request.params[0]).lower()
        jammed[:] = jammed or [sender]
        return rpc_error(message) if sender in jammed else await request.forward()

    proxy.on("eth_sendRawTransaction", refuse)
    return jammed


@pytest.mark.parametrize("refusal", ["insufficient funds", "txpool is full"])
async def test_a_settle_whose_key_is_empty_or_stuck_is_sent_by_another(
    node, chain, proxy, customer, provider, keys, quick_rescues, refusal
):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False, receipt_timeout_secs=15)
    jammed = refuse_next_sender(proxy, refusal)
    settling = asyncio.create_task(provider.settle(job_id))
    if refusal == "txpool is full":
        await eventually(lambda: proxy.count("eth_sendRawTransaction") > 1)
        assert await sent_by(chain, keys, pending=True) == [0, 0]
        WritePath(node).age_transactions(jammed, 61)

    mined = await chain.rpc.call("eth_getTransactionReceipt", (await settling)["tx_hash"])
    assert (mined["status"], mined["from"] in jammed) == ("0x1", False)
    for _ in range(2):
        await customer.post()  # Nothing more is given to that key.
    proxy.heal()
    await until_sent(chain, keys, 4)
    assert (await node.job(job_id))["state"] == 2


async def landed(customer, op):
    (answer,) = await customer.send_many([op])
    assert answer["status"] == 201, answer
    return answer["body"]


async def mined_by(chain, answer):
    return (await chain.rpc.call("eth_getTransactionReceipt", answer["tx_hash"]))["from"]


async def test_a_lone_operation_is_sent_by_another_key_and_takes_effect_once(
    node, chain, proxy, customer, keys, quick_rescues
):
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False, receipt_timeout_secs=15)
    empty = refuse_next_sender(proxy, "insufficient funds")
    assert await mined_by(chain, await landed(customer, await customer.deposit_op(5))) not in empty
    await landed(customer, await customer.withdraw_op(2))

    proxy.heal()
    await eventually(lambda: not any(s.unmined for s in WritePath(node).pool.senders))
    assert sum(await sent_by(chain, keys)) == 3
    assert await chain.contracts.job_registry.read("balanceOf", customer.address) == 3


async def test_a_copy_that_fails_is_no_rejection_while_the_first_may_yet_be_mined(
    node, chain, proxy, customer, keys, quick_rescues
):
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False)
    senders, token = WritePath(node).pool.senders, chain.deployment.contracts.usdc
    code = await chain.rpc.call("eth_getCode", token, "latest")
    await chain.automine(False)
    empty = refuse_next_sender(proxy, "insufficient funds")
    depositing = asyncio.create_task(landed(customer, await customer.deposit_op(5)))
    await until_sent(chain, keys, 1)
    await chain.rpc.call("anvil_setCode", token, "0x5f5ffd")
    await chain.mine()
    await eventually(lambda: sum(s.unmined for s in senders) == 1)
    broadcasts = proxy.count("eth_sendRawTransaction")
    await eventually(lambda: proxy.count("eth_sendRawTransaction") > broadcasts)

    await chain.rpc.call("anvil_setCode", token, code)
    await chain.automine(True)
    proxy.heal()
    assert await mined_by(chain, await depositing) in empty
    assert await sent_by(chain, keys, pending=True) == [1, 1]


async def test_a_batch_of_orders_stays_with_its_key_and_one_of_cancels_does_not(
    node, chain, proxy, customer, keys, quick_rescues
):
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False, receipt_timeout_secs=60)
    senders, now = WritePath(node).pool.senders, await chain.now()
    posted = await customer.send_many([await customer.order() for _ in range(2)])
    cancels = [
        CancelOp(
            job_id=job_id,
            issued_at=now,
            signature=customer.wallet.sign(customer.domains.cancel(job_id, now)),
        )
        for job_id in (answer["body"]["job_id"] for answer in posted)
    ]
    empty = refuse_next_sender(proxy, "insufficient funds")
    assert [answer["status"] for answer in await customer.send_many(cancels)] == [200, 200]
    proxy.heal()
    await eventually(lambda: not any(s.unmined for s in senders))

    empty = refuse_next_sender(proxy, "insufficient funds")
    orders = [await customer.order() for _ in range(2)]
    posting = asyncio.create_task(customer.send_many(orders))
    await eventually(lambda: any(s.paused for s in senders))
    await customer.post()
    broadcasts = proxy.count("eth_sendRawTransaction")
    await eventually(lambda: proxy.count("eth_sendRawTransaction") > broadcasts)
    proxy.heal()
    answers = await posting
    assert [await mined_by(chain, answer["body"]) for answer in answers] == empty * 2


async def test_the_reserve_and_the_pool_share_a_reading_of_the_balances(
    node, proxy, customer, provider, keys, monkeypatch
):
    monkeypatch.setattr("piecework.node.relay.sender_pool.BALANCES_SECS", 0.02)
    monkeypatch.setattr("piecework.node.relay.sender_pool.FRESH_BALANCES_SECS", 600)
    job_id = await customer.post()
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False)
    await eventually(lambda: proxy.count("eth_gasPrice") > 1)
    await node.chain.set_coin(keys[0].address, 0)
    proxy.requests.clear()
    await provider.claim(job_id)
    await provider.settle(job_id)
    assert (proxy.count("eth_getBalance"), await sent_by(node.chain, keys)) == (2, [0, 2])


async def test_of_two_copies_in_one_block_the_one_that_settled_is_the_response(
    node, chain, proxy, customer, provider, keys, quick_rescues, monkeypatch
):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False, receipt_timeout_secs=0.1)
    await chain.automine(False)
    refuse_next_sender(proxy, "insufficient funds")
    settle = await provider.settle_op(job_id)
    assert (await provider.send(settle)).status_code == 504
    await until_sent(chain, keys, 1)

    monkeypatch.setattr("piecework.node.relay.sender_pool.OTHER_COPIES_SECS", 60)
    await node.restart(keys=keys, escrow=False)
    await until_sent(chain, keys, 2)
    (pending,) = WritePath(node).outbox.pending.values()
    await chain.mine()
    landed = await asyncio.wait_for(pending.outcome, 30)
    receipts = await chain.rpc.call("eth_getBlockReceipts", hex(landed.block))
    assert [each["status"] for each in receipts] == ["0x1", "0x0"]
    assert landed.tx_hash == receipts[0]["transactionHash"]
    await eventually(lambda: not WritePath(node).pool.batches)


async def test_a_settle_does_not_wait_for_a_batch_that_had_a_rejected_line_on_its_job(
    node, proxy, customer, provider, keys
):
    claimed, fresh = await customer.post(), await customer.post()
    await provider.claim(claimed)
    await node.restart(keys=keys, rpc_url=proxy.url, escrow=False, receipt_timeout_secs=15)
    jammed = refuse_next_sender(proxy, "txpool is full")
    claims = [await provider.claim_op(job_id) for job_id in (claimed, fresh)]
    claiming = asyncio.create_task(provider.send_many(claims))
    await eventually(lambda: jammed)
    assert (await provider.settle(claimed))["status"] == "success"

    proxy.heal()
    assert [answer["status"] for answer in await claiming] == [409, 201]


async def test_work_is_rejected_only_when_every_key_is_empty(node, chain, customer, keys):
    await node.restart(keys=keys, escrow=False)
    await customer.post()
    for key in keys:
        await chain.set_coin(key.address, 0)
    held, senders = [], WritePath(node).pool.senders
    for count in (1, 2):
        assert (await node.get("/servingz"))["relayer_paused"] is None
        held.append(asyncio.create_task(customer.post()))
        await eventually(lambda count=count: sum(bool(s.paused) for s in senders) == count)
    assert refusal_of(await customer.submit(await customer.order())) == (503, "relayer_funds")
    assert keys[1].address in (await node.get("/servingz"))["relayer_paused"]
    assert "sender_stuck" in (await node.http.get("/readyz")).text

    for key in keys:
        await chain.set_coin(key.address, 10**20)
    await asyncio.gather(*held)


async def test_a_claim_waits_for_its_post_on_another_key(node, chain, customer, provider, keys):
    await node.restart(keys=keys, escrow=False)
    order = await customer.order()
    await chain.automine(False)
    posting = asyncio.create_task(customer.submit(order))
    await until_sent(chain, keys, 1)
    claiming = asyncio.create_task(provider.claim(order.job_id))
    await eventually(lambda: WritePath(node).outbox.queued == 2)
    unrelated = asyncio.create_task(provider.send(await provider.capacity_op(5, later=1)))
    await until_sent(chain, keys, 2)
    assert [t.batch is None for t in WritePath(node).outbox.pending.values()] == [
        False,
        True,
        False,
    ]

    await chain.mine()
    await until_sent(chain, keys, 3)
    await chain.mine()
    assert ok(await posting)["tx_hash"] != (await claiming)["tx_hash"]
    ok(await unrelated)


@pytest.mark.parametrize("dropped", [False, True])
async def test_what_a_removed_key_had_in_flight_happens_once(
    node, chain, customer, keys, dropped, monkeypatch
):
    monkeypatch.setattr("piecework.node.relay.sender_pool.ORPHAN_UNKNOWN_SECS", 0)
    monkeypatch.setattr("piecework.node.relay.sender_pool.ORPHAN_POLL_SECS", 0.02)
    await node.restart(receipt_timeout_secs=0.1)
    order, before = await customer.order(), await sent_by_relayer(chain)
    await chain.automine(False)
    assert (await customer.submit(order)).status_code == 504
    await until_pending(chain)
    await node.stop()
    if dropped:
        await chain.rpc.call("anvil_dropAllTransactions")

    await node.start(keys=keys, escrow=False)
    await until_sent(chain, keys, int(dropped))
    await chain.mine()
    await until_state(node, order.job_id, 0)
    await eventually(lambda: WritePath(node).outbox.queued == 0)

    async def is_forgotten():
        records = (await WritePath(node).database.read(outbox_queries.journal)).values()
        return not any(chain.wallet("relayer").address in record for record in records)

    await eventually(is_forgotten)  # So its return would send nothing.
    assert sum(await sent_by(chain, keys, pending=True)) == dropped
    assert await sent_by_relayer(chain, "pending") == before + (not dropped)


def test_keys_come_from_the_environment_and_from_keystores(deployed, tmp_path, monkeypatch):
    assert [w.address for w in find_relayer_wallets(deployed)] == [
        deployed.accounts["relayer"].address
    ]
    a, b, c = (Wallet(secrets.token_bytes(32)) for _ in range(3))
    monkeypatch.setattr("piecework.keys.keystore.SCRYPT_COST", 2)
    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD", "a password")
    write_keystore(tmp_path / "my key.json", c)
    monkeypatch.setenv("PIECEWORK_KEY", a.secret.hex())
    monkeypatch.setenv("PIECEWORK_RELAYER_KEYS", f" 0x{b.secret.hex()},\r\n{a.secret.hex()}, ")
    monkeypatch.setenv("PIECEWORK_RELAYER_KEYSTORES", f"{tmp_path / 'my key.json'},\n")
    assert [w.address for w in find_relayer_wallets(deployed)] == [w.address for w in (a, b, c)]

    monkeypatch.setenv("PIECEWORK_RELAYER_KEYS", f"{b.secret.hex()},{a.secret.hex()[1:]}")
    with pytest.raises(NoWallet, match="Key 2 of PIECEWORK_RELAYER_KEYS") as refused:
        find_relayer_wallets(deployed)
    assert a.secret.hex()[1:] not in str(refused.value)
