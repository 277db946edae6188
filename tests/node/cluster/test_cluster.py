"""Several processes on one PostgreSQL database: any of them serves, and one leads."""

import asyncio
import contextlib
import signal
import subprocess
import threading

import httpx
import pytest
from sqlalchemy import select, text

from piecework.chain.rpc.blocks import BlockRef
from piecework.chain.tx.transactions import nonce_of
from piecework.node.cluster import bus_log, lease
from piecework.node.cluster.election import Deposed
from piecework.node.cluster.wakeups import Wake
from piecework.node.db.database import DatabaseUnavailable, StoreError
from piecework.node.key_escrow import key_queries
from piecework.node.key_escrow.keys import RETIRED_SECS, Ring, renew_file
from piecework.node.key_escrow.tables import escrow_keys
from piecework.node.market import job_queries
from piecework.node.relay import outbox_queries
from piecework.protocol import container
from tests.node.batches.test_batches import Batch, jobs_on_chain
from tests.node.relay.test_batcher import sent_by_relayer, until_pending
from tests.support import commands, eventually
from tests.support.http import HANG_UP
from tests.support.node import (
    CHAT,
    DAY,
    Customer,
    NodeUnderTest,
    ScriptedProvider,
    ok,
    refusal_of,
    wire,
)
from tests.support.waiting import after_a_cancellation

PATIENCE = {"timeout": 60}


class Cluster:
    def __init__(self, chain, folder, url):
        self.chain, self.folder, self.url = chain, folder, url
        self.nodes = []

    async def add(self, **options):
        """With a lease so long that no slow machine changes the leader."""
        node = NodeUnderTest(self.chain, self.folder / f"node-{len(self.nodes)}", self.url)
        self.nodes.append(node)
        await node.start(**{"blobs": str(self.folder / "blobs"), "lease_secs": 120} | options)
        await until_reason(node, "ready")
        return node

    async def pair(self):
        return await self.add(), await self.add()


@pytest.fixture
async def cluster(chain, tmp_path, postgres_url):
    cluster = Cluster(chain, tmp_path, postgres_url)
    async with contextlib.AsyncExitStack() as stack:
        yield cluster
        for node in cluster.nodes:
            stack.push_async_callback(node.http.aclose)
            stack.push_async_callback(node.stop)


def customer_of(node):
    return Customer(node, node.chain.wallet("client"))


def provider_of(node):
    return ScriptedProvider(node, node.chain.wallet("provider"))


async def until_reason(node, reason):
    async def says_so():
        return (await node.http.get("/readyz")).json()["reason"] == reason

    await eventually(says_so, **PATIENCE)


async def until_leading(node):
    def leads():
        return node.election.leads and node.leader.follower.status.ready

    await eventually(lambda: node.leader and leads(), **PATIENCE)


def deafen(node):
    """It then hears the news only when a request makes it."""
    hear = node.bus.sync

    async def unless_in_the_background():
        if asyncio.current_task().get_coro().__qualname__ != "EventBus.run":
            await hear()

    node.bus.sync = unless_in_the_background


async def relayed_since(chain, block):
    """The status of each transaction that the relayer has had mined, with none left pending."""
    relayer, statuses = chain.wallet("relayer").address, []
    assert await nonce_of(chain.rpc, relayer, pending=True) == await sent_by_relayer(chain)
    for number in range(block + 1, await chain.head() + 1):
        receipts = await chain.rpc.call("eth_getBlockReceipts", hex(number))
        statuses += [int(each["status"], 16) for each in receipts if each["from"] == relayer]
    return statuses


async def test_a_job_goes_through_whichever_process_is_asked_next(cluster):
    leader, other = await cluster.pair()
    assert [(await node.get("/readyz"))["leads"] for node in (leader, other)] == [True, False]
    here, there = await provider_of(other).open_shop(), provider_of(leader)
    probe = {"model_id": CHAT, "sla_secs": 3600, "units_in": 1, "units_out": 1}
    candidates = (await leader.http.post("/v1/jobs", json=probe)).json()["candidates"]
    assert [candidate["provider_id"] for candidate in candidates] == [here.id]

    polling = asyncio.create_task(here.poll(wait_secs=25))
    job_id = await customer_of(other).post()
    assert [job["job_id"] for job in (await polling)["jobs"]] == [job_id]
    waiting = other.http.post("/v1/jobs/wait", json={"job_ids": [job_id], "wait_secs": 25})
    waiting = asyncio.create_task(waiting)
    await here.claim(job_id)
    assert refusal_of(await here.send(await here.fail_op("0x" + "00" * 32)))[0] == 409
    large = b"r" * 100_000
    cid = (await there.settle(job_id, large))["result_cid"]
    assert [job["result_cid"] for job in ok(await waiting)["jobs"]] == [cid]
    assert (await other.http.get(f"/ipfs/{cid}")).content == large

    deafen(other)
    settled = ok(await there.send(await there.capacity_op(7, later=1)))
    seen = await other.get(f"/evm/providers/{here.id}")
    assert seen["as_of_block"] >= settled["block_number"]
    assert seen == await leader.get(f"/evm/providers/{here.id}")


async def test_leases_and_cursors_hold_when_polls_move_between_processes(cluster):
    first, second = await cluster.pair()
    one, rival = await provider_of(first).open_shop(), await second.new_provider()
    for _ in range(4):
        await customer_of(first).post(designated=0)
    offers = await asyncio.gather(one.poll(free=3), rival.poll(free=3))
    leased = [{job["job_id"] for job in each["jobs"]} for each in offers]
    assert len(leased[0] | leased[1]) == sum(map(len, leased)) == 4

    cursor = offers[0]["lease_cursor"]
    held = asyncio.create_task(one.poll(free=3, after_lease=cursor, wait_secs=25))
    await eventually(lambda: first.wakeups.listeners_on((CHAT, one.id)))
    moved = await provider_of(second).poll(free=3, after_lease=cursor)
    await held  # A newer poll ends it, wherever that arrives.
    assert {job["job_id"] for job in moved["jobs"]} >= leased[0]
    assert moved["lease_cursor"] >= cursor
    assert first.provider_slots(CHAT, one.id).poll == second.provider_slots(CHAT, one.id).poll


async def test_a_poll_looks_further_if_a_rival_leases_what_it_has_just_read(
    node, customer, provider
):
    rival, read = await node.new_provider(), node.database.read
    job_ids = [await customer.post(designated=0) for _ in range(2)]

    async def overtaken(query, *args):
        found = await read(query, *args)
        if query is job_queries.open_jobs:
            node.database.read = read
            await rival.poll(free=1)
        return found

    node.database.read = overtaken
    assert [job["job_id"] for job in (await provider.poll(free=1))["jobs"]] == job_ids[1:]


async def test_a_batch_is_run_by_the_leader_and_then_by_the_next(cluster, chain):
    leader, other = await cluster.pair()
    customer, start = customer_of(other), await chain.head()
    order = await customer.order()
    batch = await Batch.of(customer, [order])
    await jobs_on_chain(other, 1)
    await leader.stop()
    await until_leading(other)
    ok(await customer.cancel(order.job_id))
    finished, _, errors = await batch.finished()
    assert (finished["status"], len(errors)) == ("completed", 1)
    assert await relayed_since(chain, start) == [1, 1]


async def test_two_processes_do_not_admit_the_same_funds_twice(cluster, chain):
    nodes = await cluster.pair()
    escrow_of_one = (await customer_of(nodes[0]).order()).amount
    wallet = await chain.new_wallet(escrow_of_one)
    both_have_checked = asyncio.Barrier(2)

    def after_both_have_checked(accept):
        async def held(operations, exclude=None):
            if operations:
                await both_have_checked.wait()
            return await accept(operations, exclude)

        return held

    for node in nodes:
        node.outbox.accept = after_both_have_checked(node.outbox.accept)
    owners = [Customer(node, wallet) for node in nodes]
    answers = await asyncio.gather(*[owner.submit(await owner.order()) for owner in owners])
    accepted, refused = sorted(answers, key=lambda answer: answer.status_code)
    assert (accepted.status_code, refusal_of(refused)) == (201, (400, "insufficient_funds"))


async def test_an_order_sent_to_two_processes_is_posted_once_across_a_handover(cluster, chain):
    leader, other = await cluster.pair()
    order, start = await customer_of(leader).order(), await chain.head()
    await chain.automine(False)
    first = asyncio.create_task(customer_of(leader).submit(order))
    await until_pending(chain)
    second = asyncio.create_task(customer_of(other).submit(order))
    (ticket,) = await eventually(lambda: list(other.outbox.pending.values()))
    await eventually(lambda: ticket.outcome._callbacks)

    await leader.stop()
    assert (await first).json()["error"]["type"] == "receipt_timeout"
    await until_leading(other)
    await chain.mine()
    assert ok(await second)["job_id"] == order.job_id
    assert await relayed_since(chain, start) == [1]


async def test_a_leader_that_does_not_know_it_was_deposed_can_write_nothing(
    cluster, chain, postgres
):
    node = await cluster.add()
    term, index, start = node.election.term, node.leader.index_writer, await chain.head()
    # Neither its heartbeat nor the news tells it, so only the fence stands in its way.
    term.end = lambda why: None
    postgres.execute("UPDATE lease SET term = term + 1, holder = 'another'", cluster.url)
    with pytest.raises(Deposed):
        await index.apply([], BlockRef(start + 1, "0x" + "11" * 32))
    with pytest.raises(Deposed):
        await term.write(outbox_queries.save_record, "name", "record")
    assert node.block == start
    assert await node.database.read(outbox_queries.journal) == {}
    del term.end


async def test_a_deposed_leader_posts_no_line_of_a_batch(cluster, postgres):
    """The next may have reported the line as cancelled by the time that the old one wakes."""
    node = await cluster.add()
    relayer, term, tried = node.outbox, node.election.term, asyncio.Event()
    accept = relayer.accept

    async def after_being_deposed(operations, exclude=None):
        relayer.accept = accept
        term.end = lambda why: None
        postgres.execute("UPDATE lease SET term = term + 1, holder = 'another'", cluster.url)
        try:
            return await accept(operations, exclude)
        finally:
            tried.set()

    relayer.accept = after_being_deposed
    await Batch.of(customer_of(node), [await customer_of(node).order()])
    await eventually(tried.is_set, **PATIENCE)
    del term.end
    assert await node.database.read(outbox_queries.load) == []


async def test_a_batch_that_is_stored_is_not_refused_for_its_announcement(cluster):
    node = await cluster.add()
    tell = node.bus.publish

    async def failing_to_wake(message):
        if isinstance(message, Wake):
            raise DatabaseUnavailable("the connection was lost")
        await tell(message)

    node.bus.publish = failing_to_wake
    batch = await Batch.of(customer_of(node), [await customer_of(node).order()])
    assert ok(await batch.cancel())["status"] in ("cancelling", "cancelled")


async def test_without_a_leader_readiness_says_so_and_a_settle_is_kept(cluster, postgres):
    node = await cluster.add()
    provider, customer = await provider_of(node).open_shop(), customer_of(node)
    job_id = await customer.post()
    await provider.claim(job_id)
    postgres.execute("UPDATE lease SET holder = 'silent', report = NULL", cluster.url)
    await until_reason(node, "no_leader")
    assert refusal_of(await customer.submit(await customer.order())) == (503, "no_leader")
    settling = asyncio.create_task(provider.settle(job_id))
    await eventually(lambda: node.outbox.queued)

    postgres.execute("UPDATE lease SET expires_at = 0", cluster.url)
    assert (await settling)["status"] == "success"


async def test_a_caller_gets_its_answer_across_a_crash_of_the_database(cluster, chain, postgres):
    leader, other = await cluster.pair()
    start = await chain.head()
    await chain.automine(False)
    posting = asyncio.create_task(customer_of(other).post())
    await until_pending(chain)
    await asyncio.to_thread(postgres.stop, "immediate")
    await chain.mine()
    for node in (leader, other):
        await until_reason(node, "database_unavailable")
    await eventually(lambda: not leader.election.leads)

    await asyncio.to_thread(postgres.start)
    job_id = await asyncio.wait_for(posting, 60)
    for node in (leader, other):
        await until_reason(node, "ready")
        assert (await node.job(job_id))["state"] == 0
    assert await relayed_since(chain, start) == [1]


@pytest.mark.parametrize("committed", [True, False])
async def test_a_commit_in_doubt_is_answered_by_what_became_of_it(cluster, chain, committed):
    node = await cluster.add()
    database, write = node.database, node.database.write

    async def losing_the_reply(change, *args, **kwargs):
        def watched(db):
            result = change(db, *args, **kwargs)
            if outbox_queries.load(db):
                database.write = write
                if not committed:
                    raise DatabaseUnavailable("the connection was lost")
            return result

        result = await write(watched)
        if database.write is write and change.__name__ == "with_its_message":
            raise DatabaseUnavailable("the connection was lost")
        return result

    database.write, start = losing_the_reply, await chain.head()
    answer = await customer_of(node).submit(await customer_of(node).order())
    assert database.write is write
    assert answer.is_success if committed else refusal_of(answer) == (503, "outbox_unwritable")
    assert node.outbox.queued == 0
    assert await relayed_since(chain, start) == [1] * committed


async def test_a_write_that_stays_in_doubt_is_not_said_to_be_queued(cluster, monkeypatch):
    monkeypatch.setattr("piecework.node.relay.outbox.IN_DOUBT_SECS", 0)
    node = await cluster.add()
    write = node.database.write

    async def losing_the_commit(change, *args):
        def undone(db):
            change(db)
            raise DatabaseUnavailable("the connection was lost")

        return await (write(undone) if node.is_committing_operations else write(change, *args))

    node.database.write = losing_the_commit
    answer = await customer_of(node).submit(await customer_of(node).order())
    assert answer.status_code == 504
    assert "repeat this request" in answer.json()["error"]["message"]


async def test_an_order_in_doubt_is_not_refused_if_its_message_was_missed(cluster):
    node = await cluster.add()
    database, write = node.database, node.database.write

    async def freezing_for_long(change, *args, **kwargs):
        if not node.is_committing_operations:
            return await write(change, *args, **kwargs)
        database.write = write
        async with node.bus_paused():
            await write(change)
            await write(bus_log.add, "Wake", {"topic": "anything"})
            await write(bus_log.prune, 0)
        raise DatabaseUnavailable("the connection was lost")

    database.write = freezing_for_long
    answer = await customer_of(node).submit(await customer_of(node).order())
    assert database.write is write
    assert answer.status_code in (201, 504)


async def test_a_crowd_shares_one_commit_and_the_chores_tell_nothing(cluster):
    node = await cluster.add()
    heard = []
    before = await node.database.read(bus_log.end)
    await node.collect_blobs()
    assert await node.database.read(bus_log.end) == before

    node.bus.subscribe(Wake, lambda wake, _: heard.append(wake.topic))
    topics = [str(number) for number in range(20)]
    await asyncio.gather(*(node.bus.publish(Wake(topic)) for topic in topics))
    assert heard == topics
    commits = text("SELECT count(DISTINCT xmin::text) FROM news WHERE topic = 'Wake'")
    assert await node.database.read(lambda db: db.scalar(commits)) == 1


async def test_a_process_follows_a_reorg_and_recovers_from_news_that_it_missed(cluster, chain):
    leader, other = await cluster.pair()
    snapshot = await chain.snapshot()
    await leader.curate("provider_registry", "register", "0x" + "12" * 20, 1000, True, 1000)
    await eventually(lambda: other.catalog.provider_of("0x" + "12" * 20))
    await chain.revert(snapshot)
    await chain.mine(2)
    await other.sync()
    assert other.catalog.provider_of("0x" + "12" * 20) is None

    async with other.bus_paused():
        await leader.curate("provider_registry", "register", "0x" + "34" * 20, 1000, True, 1000)
        await leader.database.write(bus_log.prune, 0)
    await other.bus.sync()
    assert other.catalog.provider_of("0x" + "34" * 20)
    assert (other.catalog, other.block) == (leader.catalog, leader.block)


async def test_a_leader_that_has_lost_the_chain_makes_way(cluster, proxy, monkeypatch):
    monkeypatch.setattr("piecework.node.cluster.sync_status.PROBE_SECS", 0.05)
    cut_off, other = await cluster.add(rpc_url=proxy.url), await cluster.add()
    proxy.down = True
    await until_leading(other)
    await until_reason(cut_off, "chain_unreachable")
    proxy.heal()
    await until_reason(cut_off, "ready")


@pytest.mark.parametrize("silent", [False, True])
async def test_a_process_without_the_chain_takes_the_lease_only_if_no_other_does(
    cluster, proxy, monkeypatch, silent
):
    async def never_answer(request):
        await mended.wait()
        return HANG_UP

    leader, cut_off = await cluster.add(), await cluster.add(rpc_url=proxy.url)
    election, mended = cut_off.election, asyncio.Event()
    monkeypatch.setattr("piecework.node.cluster.election.HEAD_START_SECS", 0.05 if silent else 600)
    proxy.on("eth_blockNumber", never_answer)
    proxy.down = not silent
    await leader.stop()
    await eventually(lambda: election.lease is None or election.leads)
    if silent:
        await eventually(lambda: election.leads, **PATIENCE)
    else:
        await until_leading(await cluster.add())
        assert election.terms_led == 0
    mended.set()


async def test_a_cancelled_leader_gives_up_a_resignation_that_stalls(cluster, monkeypatch):
    leader = await cluster.add()
    with monkeypatch.context() as stalled:
        stalled.setattr("piecework.node.cluster.election._RESIGN_SECS", 0)
        stalled.setattr(leader.bus, "write", lambda _: asyncio.Event().wait())
        await after_a_cancellation(leader.election._resign())


async def test_a_write_that_stalls_does_not_keep_the_others_from_leading(cluster, monkeypatch):
    monkeypatch.setattr("piecework.node.db.postgres.IDLE_WRITE_SECS", 3600)
    stalled, other = await cluster.pair()
    holding, thawed = threading.Event(), threading.Event()

    def freeze(db):
        holding.set()
        thawed.wait(60)

    frozen = asyncio.create_task(stalled.database.write(freeze))
    await eventually(holding.is_set)
    behind = asyncio.create_task(other.database.write(outbox_queries.journal))
    heart = lease.LeaseRenewer(other.database, "impatient", lease_secs=0.2)

    async def is_through():
        await heart.renew(None, None)
        return behind.done()

    await eventually(is_through, **PATIENCE)
    heart.close()
    thawed.set()
    with pytest.raises(DatabaseUnavailable):
        await frozen


async def test_escrow_keys_are_shared_and_open_only_with_a_relayer_key(cluster, chain):
    registry, now = chain.deployment.contracts.job_registry, await chain.now()
    file = cluster.folder / "node-0" / "escrow-keys.json"
    empty = Ring(chain_id=chain.deployment.chain_id, job_registry=registry, keys=[])
    from_sqlite = renew_file(file, empty, now, 30 * DAY)
    wrap = container.seal(from_sqlite.public_key, b"seed")
    old_key, new_key = chain.wallet("relayer"), await chain.new_wallet(coin=True)

    first = await cluster.add(keys=[old_key])
    with pytest.raises(StoreError, match=f"one of them too: {old_key.address}"):
        await cluster.add(keys=[new_key])
    second = await cluster.add(keys=[new_key, old_key])
    assert second.escrow_keys.ring.unwrap(wrap) == b"seed"
    dump = await first.database.read(lambda db: db.execute(select(escrow_keys)).all())
    secret = from_sqlite.keys[0].secret
    assert not any(secret.encode() in row.sealed for row in dump)
    assert not any(bytes.fromhex(secret) in row.sealed for row in dump)

    await first.escrow_keys.renew(now + 30 * DAY)
    published = [(await node.get("/key"))["escrow_public_key"] for node in (first, second)]
    assert published[0] == published[1]
    assert second.escrow_keys.ring.public_key != from_sqlite.public_key
    await second.stop()
    await first.escrow_keys.renew(now + 30 * DAY + RETIRED_SECS + 1)
    await first.escrow_keys.renew(now + 30 * DAY + RETIRED_SECS + 2)
    assert first.escrow_keys.ring.unwrap(wrap) is None
    copies = await first.database.read(key_queries.copies)
    assert [copy.holder for copy in copies] == [old_key.address]

    # As a restore from PostgreSQL into SQLite leaves them.
    alone = await cluster.add(database=None, blobs=None)
    await alone.database.write(key_queries.replace, copies)
    await alone.restart(database=None)
    assert alone.escrow_keys.ring.unwrap(container.seal(first.escrow_keys.ring.public_key, b"x"))


@pytest.fixture
def process(cluster, chain):
    """`piecework node`, which leads because it is the first."""
    folder, port = cluster.folder / "process", commands.free_port()
    folder.mkdir()
    chain.deployment.save(folder / "deployment.json")
    settings = {"DATABASE": cluster.url, "BLOBS": cluster.folder / "blobs", "LEASE_SECS": 3}
    environment = commands.environment(**{f"PIECEWORK_{k}": v for k, v in settings.items()})
    command = [commands.BIN / "piecework", "node", "--dir", folder, "--port", str(port)]
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as running:
        running.url = f"http://127.0.0.1:{port}"
        try:
            commands.until(lambda: "node is at" in log.read_text() or running.poll(), timeout=120)
            yield running
        finally:
            running.kill()
    assert "Traceback" not in log.read_text()


async def test_a_leader_that_is_frozen_or_killed_is_replaced_and_nothing_is_sent_twice(
    cluster, chain, process
):
    async def process_leads():
        # A slow machine may let its short lease run out.
        if survivor.election.leads:
            survivor.election.term.end("The test wants the other to lead.")
        readiness = (await http.get("/readyz")).json()
        return readiness["leads"] and readiness["ready"]

    survivor = await cluster.add()
    customer, start = customer_of(survivor), await chain.head()
    async with httpx.AsyncClient(base_url=process.url, timeout=60, trust_env=False) as http:
        for sent, fault in enumerate((signal.SIGSTOP, signal.SIGKILL)):
            await eventually(process_leads, **PATIENCE)
            await until_reason(survivor, "ready")
            await chain.automine(False)
            in_flight = asyncio.create_task(customer.post())
            await until_pending(chain)
            process.send_signal(fault)
            await chain.rpc.call("anvil_dropAllTransactions")
            await chain.automine(True)

            job_id = await asyncio.wait_for(in_flight, 60)
            assert survivor.election.leads
            if fault == signal.SIGSTOP:
                process.send_signal(signal.SIGCONT)
                await eventually(lambda: is_following(http), **PATIENCE)
                assert ok(await http.get(f"/evm/jobs/{job_id}"))["state"] == 0
                ok(await http.post("/v1/jobs", json=wire(await customer.order())))
            assert await relayed_since(chain, start) == [1] * (2 + sent)


async def is_following(http):
    readiness = (await http.get("/readyz")).json()
    return readiness["ready"] and not readiness["leads"]
