"""What a wallet may keep, and for how long, follows from what it has paid."""

import secrets
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from piecework import AsyncAutomations, PieceworkError
from piecework.node.blobs.blob_queries import PROMISED
from piecework.node.blobs.tables import blobs
from piecework.node.db.database import Database, migrate, sqlite_url
from piecework.node.indexer import index_queries
from piecework.node.market import payments
from piecework.node.market.tables import payments as payments_table
from piecework.protocol.ids import cid_of
from tests.cli.invoke import Cli
from tests.node.batches.test_batches import Batch, jobs_on_chain, orders
from tests.node.blobs.test_retention import MARGIN, RETENTION, computing, held, post_on_chain, reorg
from tests.support.node import DAY, HOUR, ok, refusal_of
from tests.support.waiting import eventually
from tests.upgrade.saved import unpack

K = 1024
DEAR = 2 * 10**9


@pytest.fixture(autouse=True)
def _a_byte_for_each_atomic_unit(monkeypatch, _away_from_the_users_settings):
    monkeypatch.setenv("PIECEWORK_STORED_BYTES_PER_TOKEN", str(10**6))


def task(size):
    return b"\x01" + secrets.token_bytes(size - 1)


async def served(node, *contents):
    return [(await node.http.get(f"/ipfs/{cid_of(each)}")).is_success for each in contents]


async def cancelled(customer, size):
    """Returns the container of an order that was posted and cancelled."""
    ok(await customer.cancel(await customer.post(sealed=(sealed := task(size)))))
    return sealed


async def pay(customer, provider, units=1_000, result=None, sealed=None):
    """Has a job settled. Its gas fee buys about 30 kB, and each of `units` 2 kB more."""
    await provider.claim(job_id := await customer.post(sealed=sealed, rate_out=DEAR))
    await provider.settle(job_id, result or secrets.token_bytes(20), units)
    return job_id


@pytest.fixture
def purge(node, tmp_path, monkeypatch, capsys):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    database = node.database_url or f"sqlite:///{node.folder / 'node.db'}"
    where = ("--dir", tmp_path, "--database", database, "--blobs", node.folder / "blobs")
    (tmp_path / "node").symlink_to(node.folder)
    return lambda *options, via=Cli.json: via(cli, "purge", *where, *options)


async def test_an_order_that_paid_nothing_keeps_its_task_while_it_is_open_and_for_a_day(
    node, customer, provider
):
    payer = await node.new_customer()
    await pay(payer, provider)
    dropped, covered = await cancelled(customer, 40 * K), await cancelled(payer, 40 * K)
    await customer.post(sealed=(expiring := task(K)))
    await provider.claim(await customer.post(sealed=(claimed := task(K)), sla_secs=DAY))
    every = (dropped, expiring, claimed, covered)

    assert await held(node, DAY - MARGIN, *every) == [True, True, True, True]
    assert await held(node, DAY + 1, *every) == [False, True, True, True]
    await node.chain.advance(HOUR + 1)
    assert await held(node, RETENTION, *every) == [False, False, True, True]


async def test_a_tiny_payment_keeps_its_result_and_not_a_large_task(node, customer, provider):
    sealed, result = task(400 * K), secrets.token_bytes(300 * K)
    await pay(customer, provider, 1, result, sealed)
    assert await held(node, RETENTION - MARGIN, sealed, result) == [False, True]


async def test_results_count_against_their_client_until_it_pays_for_them(node, customer, provider):
    await node.restart(max_wallet_unpaid_bytes=100 * K)
    await provider.claim(dear := await customer.post(rate_out=DEAR))
    await pay(customer, provider, 1, secrets.token_bytes(400 * K))
    assert refusal_of(await customer.submit(await customer.order())) == (429, "wallet_storage_full")
    await provider.settle(dear, b"result", 1_000)
    await customer.post(sealed=task(1000 * K))


async def test_a_wallet_at_its_quota_loses_its_own_ended_orders_and_no_open_one(node, customer):
    await node.restart(max_wallet_unpaid_bytes=100 * K)
    others = await cancelled(await node.new_customer(), 60 * K)
    first = await cancelled(customer, 60 * K)
    await customer.post(sealed=(second := task(60 * K)))
    refused = await customer.submit(await customer.order(sealed=task(60 * K)))
    assert refusal_of(refused) == (429, "wallet_storage_full")
    assert await served(node, others, first, second) == [True, False, True]


@pytest.mark.both_databases
async def test_wallets_that_paid_once_cannot_keep_a_paying_client_out(node, customer, provider):
    await pay(customer, provider, result=(result := task(K)))
    await node.restart(max_stored_bytes=2000 * K)
    wallets = [await node.new_customer() for _ in range(3)]
    for wallet in wallets:
        await pay(wallet, provider, 1)
    ended = await cancelled(wallets[0], 700 * K)
    await wallets[1].post(sealed=(waiting := task(790 * K)))
    await customer.post(sealed=task(400 * K))
    assert await served(node, ended) == [True]

    ok(await customer.upload("input", task(500 * K)))
    assert await served(node, ended, waiting, result) == [False, True, True]
    refused = await wallets[2].submit(await wallets[2].order(sealed=task(200 * K)))
    assert refusal_of(refused) == (503, "storage_full")
    await (await node.new_customer()).post()
    await customer.post(sealed=task(200 * K))


async def test_nothing_is_evicted_that_a_reorg_could_need_again(node, customer, monkeypatch):
    await post_on_chain(node, order := await customer.order(sealed=(sealed := task(K))))
    ok(await customer.upload("input", sealed))
    assert await held(node, HOUR, sealed) == [True]
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    await node.restart()
    await node.chain.mine(3)
    ok(await customer.cancel(order.job_id))
    assert await held(node, 2 * DAY, sealed) == [True]
    await node.chain.mine(2)

    async def is_gone():
        return await held(node, 2 * DAY, sealed) == [False]

    await eventually(is_gone)


@pytest.mark.both_databases
async def test_a_payment_that_a_reorg_undoes_buys_nothing(node, customer, provider):
    async def paid():
        found = await node.database.read(payments.paid_since, [customer.address], 0)
        return found[customer.address]

    before = await node.chain.contracts.usdc.read("balanceOf", customer.address)
    await pay(customer, provider)
    spent = before - await node.chain.contracts.usdc.read("balanceOf", customer.address)
    snapshot = await node.chain.snapshot()
    await pay(customer, provider)
    assert await paid() == 2 * spent
    await reorg(node, snapshot)
    assert await paid() == spent


async def test_a_batch_keeps_the_report_of_its_results_and_no_unpaid_file(node, customer, provider):
    async def cid(file_id):
        return ok(await customer.request("GET", f"/v1/files/{file_id}"))["vorq"]["cid"]

    await node.restart(stored_bytes_per_token=1)
    (line,) = await orders(customer, 1)
    batch = await Batch.of(customer, [line])
    await jobs_on_chain(node, 1)
    file = batch.file["vorq"]["cid"]
    assert await held(node, 2 * DAY, file) == [True]
    await provider.claim(line.job_id)
    await provider.settle(line.job_id)
    output = await cid((await batch.finished())[0]["output_file_id"])
    errors = await cid((await (await Batch.of(customer, ["{}"])).finished())[0]["error_file_id"])

    assert await held(node, DAY - MARGIN, file, errors, output) == [True, True, True]
    assert await held(node, RETENTION - MARGIN, file, errors, output) == [False, False, True]


@pytest.fixture
async def tasks(node, provider):
    """The containers of two pending automations whose owner has paid nothing: small, and large."""
    async with AsyncAutomations(node.deployment) as owner:
        for text in ("small", "x" * 2**20):
            await owner.create(computing(node, text))
    by_size = select(blobs.c.cid).order_by(blobs.c.size)
    return [cid.decode() for cid in await node.database.read(lambda db: [*db.scalars(by_size)])]


async def test_a_pending_automation_keeps_an_unpaid_task_of_any_size(node, tasks):
    assert await held(node, RETENTION + 1, *tasks) == [True, True]
    assert await held(node, 10 * RETENTION, *tasks) == [True, True]


async def test_a_task_beyond_the_quota_is_declined_before_its_automation_is_created(
    node, provider, tasks
):
    await node.restart(max_wallet_unpaid_bytes=1500 * K)
    await provider.poll()
    async with AsyncAutomations(node.deployment) as owner:
        with pytest.raises(PieceworkError, match="more than its jobs have paid for"):
            await owner.create(computing(node, "y" * 2**20))
    await node.sync()
    assert len((await node.get("/v1/automations"))["automations"]) == 2
    assert await held(node, 0, *tasks) == [True, True]


async def test_an_automation_keeps_its_task_until_its_end_is_confirmed(node, tasks, monkeypatch):
    async with AsyncAutomations(node.deployment) as owner:
        await owner.delete(1)
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "2")
    await node.restart()
    assert await held(node, 2 * DAY, *tasks) == [True, True]
    await node.chain.mine()

    async def is_gone():
        return await held(node, 2 * DAY, *tasks) == [False, True]

    await eventually(is_gone)


async def test_only_the_operator_can_take_the_task_of_a_pending_automation(
    node, provider, tasks, purge
):
    await pay(payer := await node.new_customer(), provider)
    await node.restart(max_stored_bytes=1500 * K)
    await payer.post(sealed=task(400 * K))
    assert refusal_of(await payer.upload("input", task(600 * K))) == (503, "storage_full")
    assert (await purge())["blobs"] == 0
    assert await held(node, 0, *tasks) == [True, True]

    assert (await purge("--automations"))["blobs"] == 1
    assert await held(node, 0, *tasks) == [True, False]


@pytest.mark.both_databases
async def test_purge_deletes_what_is_unpaid_and_unneeded_and_a_dry_run_nothing(
    node, customer, provider, purge
):
    payer, other = [await node.new_customer() for _ in range(2)]
    await pay(payer, provider, result=(result := task(K)))
    ended = [await cancelled(wallet, 40 * K) for wallet in (customer, other)]
    await customer.post(sealed=(waiting := task(K)))
    ok(await other.upload("input", uploaded := task(K)))
    kept = [result, waiting, uploaded, await cancelled(payer, 40 * K)]

    planned = await purge("--dry-run")
    assert (planned["dry_run"], planned["blobs"], planned["bytes"]) == (True, 2, 80 * K)
    assert await served(node, *ended) == [True, True]
    one = await purge("--wallet", other.address)
    assert one["wallets"] == [{"wallet": other.address, "blobs": 1, "bytes": 40 * K}]
    assert await served(node, *ended) == [True, False]
    assert (await purge())["blobs"] == 1
    assert await served(node, *ended, *kept) == [False] * 2 + [True] * 4


async def test_purge_deletes_nothing_by_an_index_that_is_behind(node, customer, purge, monkeypatch):
    monkeypatch.setattr("piecework.ops.purge.INDEX_WAIT_SECS", 0)
    await customer.post()
    await node.stop()
    with closing(Database(node.database_url or sqlite_url(node.folder / "node.db"))) as database:
        await database.write(index_queries.roll_back, node.block - 1)
    assert "let it catch up" in await purge(via=Cli.error)


async def test_what_0_2_0_stored_keeps_its_retention_until_it_is_purged(node, customer, purge):
    sealed = await cancelled(customer, 60 * K)
    promised = blobs.update().values(used_until=PROMISED)
    await node.database.write(lambda db: db.execute(promised))
    await node.restart(max_stored_bytes=100 * K)
    assert refusal_of(await customer.upload("input", task(60 * K))) == (503, "storage_full")
    assert await held(node, RETENTION, sealed) == [True]
    assert (await purge())["blobs"] == 1


async def test_the_migration_promises_each_blob_its_retention_and_counts_past_payments(tmp_path):
    def read(db, table):
        return db.execute(table.select().order_by(*table.primary_key)).all()

    def count_again(db):
        db.execute(payments_table.delete())
        payments.count_blocks(db, 0, 2**40, 1)

    unpack(Path(__file__).parents[2] / "upgrade" / "0.2.0", tmp_path / "old")
    with closing(Database(sqlite_url(tmp_path / "old" / "node" / "node.db"))) as database:
        await database.write(migrate)
        named = [row for row in await database.read(read, blobs) if row.named]
        assert {row.used_until for row in named} == {PROMISED}
        migrated = await database.read(read, payments_table)
        await database.write(count_again)
        assert await database.read(read, payments_table) == migrated != []
