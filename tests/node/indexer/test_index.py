"""The index says what the chain says, through reorgs and whatever bytes people put there."""

import secrets

import pytest
from sqlalchemy import select

from piecework.node.indexer.tables import catalog_events
from piecework.node.market import job_queries
from piecework.node.market.tables import jobs, owner_totals
from piecework.protocol.ids import job_id_of
from piecework.protocol.wire.jobs import Job
from tests.support import eventually
from tests.support.node import HOUR, NodeUnderTest, ok
from tests.support.proxy import answer


def tables(db):
    indexed = (jobs, owner_totals, catalog_events)
    return [db.execute(select(table).order_by(*table.primary_key)).all() for table in indexed]


async def assert_equals_a_fresh_sync(node, tmp_path):
    fresh = NodeUnderTest(node.chain, tmp_path / "fresh")
    await fresh.start()
    try:
        await node.sync()
        assert await node.database.read(tables) == await fresh.database.read(tables)
        assert node.catalog == fresh.catalog
    finally:
        await fresh.stop()
        await fresh.http.aclose()


async def post_directly(customer, task_cid=b"anywhere", **terms):
    """Posted with no node involved, so the node holds no container for it."""
    order = await customer.order(located=False, **terms)
    terms = (*order.order.values, task_cid)
    registry = customer.node.chain.contracts.job_registry
    await customer.node.chain.curate(
        registry.call("post", terms, order.owner, order.signature, order.auth_sig)
    )
    await customer.node.sync()
    return order.job_id


@pytest.mark.both_databases
async def test_every_field_of_a_job_equals_the_contracts(node, chain, customer, provider):
    job_ids = [await customer.post() for _ in range(5)]
    job_ids.append(await post_directly(customer, rate_in=2**128 - 1, units_in=1))
    for job_id in job_ids[:3]:
        await provider.claim(job_id)
    await provider.settle(job_ids[0], completion_tok=5000)
    await provider.fail(job_ids[1])
    ok(await customer.cancel(job_ids[3]))

    for job_id in job_ids:
        job = Job.from_wire(await node.job(job_id), 6)
        assert await chain.contracts.job_registry.read("getJob", job_id) == (
            *(True, bytes.fromhex(job.job_id[2:]), job.owner, job.c, job.state, job.ended_because),
            *(job.provider_id, job.designated, job.model_id, job.rate_in, job.rate_out),
            *(job.units_in, job.units_out, job.completion_tok, job.sla_secs, job.expires_at),
            *(job.claimed_at, job.task_cid.encode(), (job.result_cid or "").encode(), job.gas_fee),
        )
        escrow = await chain.contracts.job_registry.read("escrowOf", job_id)
        assert escrow == (job.escrow, job.fee_bps, job.prepaid)


@pytest.mark.parametrize("kept_steps", [0, 1, 2])
async def test_after_a_reorg_the_index_equals_a_fresh_sync(
    node, chain, customer, provider, tmp_path, kept_steps
):
    # Sent around the node, whose relayer would otherwise send it all again.
    registry, order = chain.contracts.job_registry, await customer.order(located=False)
    claim = await provider.claim_op(order.job_id)
    settle = await provider.settle_op(order.job_id, located=False)
    steps = [
        ("post", (*order.order.values, b"task"), order.owner, order.signature, order.auth_sig),
        ("claim", order.job_id, claim.issued_at, claim.signature),
        ("submitAndSettle", order.job_id, 10, b"result", settle.issued_at, settle.signature),
        ("setFees", 7, 7),
    ]
    for number, step in enumerate(steps):
        if number == kept_steps:
            fork = await chain.snapshot()
        await chain.curate(registry.call(*step))
        await node.sync()
    assert (await node.job(order.job_id))["state"] == 2

    await chain.revert(fork)
    await chain.mine(6)
    await assert_equals_a_fresh_sync(node, tmp_path)
    states = [job["state"] for job in (await node.get("/evm/jobs"))["jobs"]]
    assert states == [[], [0], [1]][kept_steps]
    assert (await node.get("/evm/chain"))["fee_bps"] == 100


async def test_what_we_relayed_is_sent_again_after_a_reorg(node, chain, customer, tmp_path):
    fork = await chain.snapshot()
    job_id = await customer.post()
    await chain.revert(fork)
    await chain.mine(2)

    async def on_chain_again():
        return (await chain.contracts.job_registry.read("getJob", job_id))[0]

    await eventually(on_chain_again)
    await chain.at_rest()
    await assert_equals_a_fresh_sync(node, tmp_path)
    assert (await node.job(job_id))["state"] == 0


@pytest.mark.both_databases
async def test_a_restarted_node_takes_in_what_it_missed(node, chain, customer, provider, tmp_path):
    await customer.post()
    await node.stop()
    await chain.curate(chain.contracts.provider_registry.call("registerModel", "org/late:fp8"))
    await node.start()
    assert (await node.get("/v1/models/org/late:fp8"))["vorq"] == {"model_id": 3, "enabled": True}
    assert (await node.get("/v1/models/org%2Flate:fp8"))["id"] == "org/late:fp8"
    await assert_equals_a_fresh_sync(node, tmp_path)


@pytest.mark.both_databases
async def test_any_bytes_on_chain_are_indexed_and_served(node, customer):
    job_id = await post_directly(customer, task_cid=b"\x00\xff../")
    entries = [b"\xff\x00", b'"\\ud800"', b"[" * 5000, b"1e999", b'{"$bytes": 1}']
    for number, entry in enumerate(entries):
        await node.curate("provider_registry", "setAllowlistEntry", bytes([number]) * 32, 9, entry)
    await node.curate("provider_registry", "registerModel", "nul\0")
    await node.restart()

    assert (await node.job(job_id))["task_cid"] == "\x00\ufffd../"
    served = [entry["entry"] for entry in (await node.get("/evm/allowlist"))["entries"]]
    assert served[:3] == [{"raw": "0x" + entry.hex()} for entry in entries[:3]]
    assert served[4] == {"$bytes": 1}
    assert (await node.get("/v1/models"))["data"][2]["id"].startswith("nul")


async def test_a_contract_clients_job_is_indexed_as_prepaid(node, chain):
    owner, registry = await chain.new_wallet(coin=True), chain.contracts.job_registry
    c = secrets.token_bytes(32)
    order = (c, 1, HOUR, 1, 1, 1, 1, 0, await chain.now() + HOUR, b"task")
    await chain.send(owner, registry.call("postAsSender", order, 10**6))
    await node.sync()
    assert (await node.job(job_id_of(owner.address, c)))["prepaid"]


async def test_jobs_are_filtered_ordered_and_paged(node, customer, provider):
    other = await node.new_customer()
    cheap = await customer.post(rate_in=9)
    dear = await customer.post(rate_in=10, model_id=2)
    claimed = await other.post(rate_in=100)
    await provider.claim(claimed)

    async def listed(**filters):
        return [job["job_id"] for job in (await node.get("/evm/jobs", **filters))["jobs"]]

    assert await listed() == [cheap, dear, claimed]
    assert await listed(order="newest", limit=2, offset=1) == [dear, cheap]
    assert await listed(min_rate_in="0.00001") == [dear, claimed]
    assert await listed(min_rate_in="0.000011") == [claimed]
    assert await listed(state="Claimed") == await listed(provider=1) == [claimed]
    assert await listed(owner="0x" + customer.address[2:].upper(), model=2) == [dear]
    assert await listed(posted_before=(await node.job(dear))["posted_block"]) == [cheap, dear]
    assert await listed(posted_after=(await node.job(dear))["posted_block"]) == [claimed]


async def test_a_search_that_would_read_too_many_jobs_says_how_to_split_it(
    node, customer, monkeypatch
):
    monkeypatch.setattr(job_queries, "MAX_EXAMINED", 2)
    await customer.post(rate_in=9)
    await customer.post(rate_in=9)
    assert (await node.get("/evm/jobs", min_rate_in="0.00001"))["jobs"] == []

    dear = await node.job(await customer.post(rate_in=10))
    refused = await node.http.get("/evm/jobs", params={"min_rate_in": "0.00001"})
    error, split_at = refused.json()["error"], dear["posted_block"] - 1
    assert (refused.status_code, error["code"]) == (400, "search_too_wide")
    assert f"posted_after={split_at}" in error["message"]
    [found] = (await node.get("/evm/jobs", min_rate_in="0.00001", posted_after=split_at))["jobs"]
    assert found["job_id"] == dear["job_id"]


async def test_a_summary_adds_up_an_owners_escrows(node, customer, provider):
    job_id = await customer.post()
    await customer.post()
    await customer.post(model_id=2, units_out=0)
    await provider.claim(job_id)
    await provider.settle(job_id)
    summary = await node.get("/evm/jobs/summary", owner=customer.address)
    assert (summary["jobs"], summary["completed"], summary["escrowed"]) == (3, 1, "0.094343")
    assert summary["by_model"] == [
        {"model_id": 1, "jobs": 2, "completed": 1, "escrowed": "0.064242"},
        {"model_id": 2, "jobs": 1, "completed": 0, "escrowed": "0.030101"},
    ]


async def test_a_node_that_has_lost_its_chain_says_so_and_recovers(node, proxy):
    async def readiness_is(status):
        response = await node.http.get("/readyz")
        return response.status_code == status and response.json()

    await node.restart(rpc_url=proxy.url)
    proxy.down = True
    assert (await eventually(lambda: readiness_is(503)))["reason"] == "chain_unreachable"
    refused = await node.http.get("/v1/models")
    assert (refused.status_code, refused.headers["x-vorq-retryable"]) == (503, "true")
    assert proxy.url.split("/")[-1] not in refused.text
    assert (await node.http.get("/healthz")).status_code == 200

    proxy.heal()
    assert (await eventually(lambda: readiness_is(200)))["lag"] == 0


async def test_an_event_about_a_provider_whose_log_was_left_out_repairs_the_index(node, proxy):
    await node.restart(rpc_url=proxy.url)
    operator = (await node.chain.new_wallet()).address
    proxy.on("eth_getLogs", answer([]))
    await node.curate("provider_registry", "register", operator, 1000, True, 1000)
    proxy.heal()
    missed = len(node.catalog.providers) + 1

    registry = node.chain.contracts.provider_registry
    await node.chain.curate(registry.call("setListed", missed, False))
    await eventually(lambda: node.catalog.provider_of(operator))
    await node.sync()
    assert not node.catalog.providers[missed].listed
