"""The poll, the push channel, and a provider's operations."""

import asyncio

from piecework.node.index_view import new_jobs_topic
from piecework.protocol.ids import cid_of
from piecework.runtime.limits import TokenBucket
from tests.support import eventually
from tests.support.node import CHAT, DAY, HOUR, ok, refusal_of, wire
from tests.support.writes import WritePath


def ids(answer):
    return [job["job_id"] for job in answer["jobs"]]


async def until_waiting(node, topic, count=1):
    await eventually(lambda: WritePath(node).wakeups.listeners_on(topic) == count)


async def test_a_job_is_leased_to_one_provider_until_it_leaves_open(node, customer, provider):
    rival = await node.new_provider()
    first, second = [await customer.post(designated=0) for _ in range(2)]
    own = await customer.post(designated=1)

    assert ids(await provider.poll(free=1)) == [first]
    assert ids(await rival.poll()) == [second]
    await provider.claim(first)
    assert ids(await provider.poll()) == [own]


async def test_a_poll_can_leave_out_open_orders_and_low_rates(customer, provider):
    await customer.post(designated=0)
    await customer.post(rate_in=999_999)
    wanted = await customer.post()
    assert ids(await provider.poll(designated=1, min_rate_in="1")) == [wanted]


async def test_a_provider_is_not_offered_an_sla_that_it_does_not_quote(customer, provider):
    ok(await provider.publish([(CHAT, DAY, 0, 0)]))
    await customer.post(sla_secs=DAY)
    quoted = await customer.post(sla_secs=HOUR)
    assert ids(await provider.poll()) == [quoted]


async def test_a_waiting_poll_is_woken_by_a_new_job_and_not_by_an_old(node, customer, provider):
    old = await customer.post()
    cursor = (await provider.poll(wait_secs=60))["lease_cursor"]
    waiting = asyncio.create_task(provider.poll(wait_secs=60, after_lease=cursor))
    await until_waiting(node, new_jobs_topic(CHAT))
    assert not waiting.done()

    new = await customer.post()
    assert ids(await waiting) == [old, new]


async def test_a_waiting_poll_outlasts_an_index_that_starts_over(node, customer, provider):
    waiting = asyncio.create_task(provider.poll(wait_secs=60))
    await until_waiting(node, new_jobs_topic(CHAT))
    WritePath(node).follower.read_again()
    await eventually(lambda: WritePath(node).index.rollbacks and WritePath(node).sync.status.ready)
    job_id = await customer.post()
    assert ids(await waiting) == [job_id]


async def test_a_newer_poll_ends_the_older_one(node, provider):
    older = asyncio.create_task(provider.poll(wait_secs=60))
    await until_waiting(node, new_jobs_topic(CHAT))
    await provider.poll(free=0)
    assert ids(await older) == []
    assert WritePath(node).leases.slots(CHAT, 1).free == 0


async def test_a_provider_that_hangs_up_stops_being_waited_for(node, provider):
    poll = asyncio.create_task(provider.poll(wait_secs=60))
    await until_waiting(node, new_jobs_topic(CHAT))
    poll.cancel()
    await until_waiting(node, new_jobs_topic(CHAT), 0)


async def test_a_poll_needs_a_provider_session_a_state_and_a_model(node, customer, provider):
    poll = {"state": "Open", "model": CHAT, "free": 1}
    assert refusal_of(await node.http.get("/evm/jobs", params=poll)) == (401, "invalid_session")
    as_client = await customer.request("GET", "/evm/jobs", params=poll)
    assert refusal_of(as_client) == (403, "not_registered")
    for change in ({"state": "Claimed"}, {"model": 99}):
        refused = await provider.request("GET", "/evm/jobs", params=poll | change)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, *change)


async def test_a_wait_ends_with_the_first_job_that_ends(node, customer, provider):
    job_ids = [await customer.post(), await customer.post()]
    body = {"job_ids": job_ids, "wait_secs": 60}
    waiting = asyncio.create_task(node.http.post("/v1/jobs/wait", json=body))
    await until_waiting(node, job_ids[1])
    await provider.claim(job_ids[1])
    assert not waiting.done()
    await provider.settle(job_ids[1])
    assert ids(ok(await waiting)) == job_ids[1:]


async def test_a_wait_names_unknown_jobs_and_gives_up_when_told(node, customer):
    job_id, unknown = await customer.post(), "0x" + "00" * 32
    answer = ok(await node.http.post("/v1/jobs/wait", json={"job_ids": [job_id, unknown]}))
    assert (answer["jobs"], answer["unknown"]) == ([], [unknown])
    answer = ok(await node.http.post("/v1/jobs/wait", json={"job_ids": [job_id], "wait_secs": 0}))
    assert (answer["jobs"], answer["unknown"]) == ([], [])


async def test_a_crowd_on_one_job_bars_nobody_and_ends_when_the_node_stops(node, customer):
    body = {"job_ids": [await customer.post()], "wait_secs": 60}
    waits = [node.http.post("/v1/jobs/wait", json=body) for _ in range(70)]
    waiting = asyncio.gather(*waits)
    await until_waiting(node, body["job_ids"][0], 70)
    await node.stop()
    assert {response.status_code for response in await waiting} == {200}


async def test_claim_advice_gives_the_first_reason_that_applies(node, customer, provider):
    async def advice(job_id, address=provider.address):
        body = {"job_id": job_id, "address": address}
        return ok(await node.http.post("/evm/simulate/claim", json=body)).get("reason")

    claimed, own, anothers = [await customer.post(designated=d) for d in (1, 1, 2)]
    await provider.claim(claimed)
    assert await advice(own) is None
    assert await advice("0x" + "00" * 32) == "UnknownJob"
    assert await advice(claimed, customer.address) == "NotOpen"
    assert await advice(own, customer.address) == "UnknownProvider"
    await node.curate("provider_registry", "setCapacityCeiling", 1, 1)
    assert (await advice(own), await advice(anothers)) == ("AtCapacity", "NotDesignated")
    await node.curate("provider_registry", "setAllowedModels", 1, [], False)
    assert await advice(anothers) == "ModelNotAllowed"
    await node.curate("provider_registry", "setListed", 1, False)
    assert await advice(anothers) == "NotListed"


async def test_an_operation_must_be_signed_by_an_operator(node, customer, provider):
    claim = await provider.claim_op(await customer.post())
    assert refusal_of(await node.http.post("/evm/ops", json=wire(claim)))[0] == 401
    many = await node.http.post("/evm/ops/many", json={"ops": [wire(claim)]})
    assert refusal_of(many) == (401, "invalid_session")

    altered = await provider.send(claim.model_copy(update={"issued_at": claim.issued_at + 1}))
    assert (altered.status_code, altered.json()["error"]["type"]) == (403, "invalid_op_signature")


async def test_a_result_cannot_be_swapped_under_a_signed_location(customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    settle = await provider.settle_op(job_id)
    for change, refusal in [
        ({"result": b"swapped"}, (403, "not_registered")),
        ({"result": None}, (400, "result_required")),
        ({"result_cid": cid_of(b"x")}, (400, "result_ambiguous")),
        ({"result": None, "result_cid": cid_of(b"x")}, (400, "unknown_result")),
    ]:
        assert refusal_of(await provider.send(settle.model_copy(update=change))) == refusal


async def test_a_revert_on_the_chain_is_its_errors_name(customer, provider):
    refused = await provider.send(await provider.settle_op(await customer.post()))
    assert (refused.status_code, refused.json()) == (409, {"ok": False, "reason": "NotClaimed"})
    stale = await provider.send(await provider.capacity_op(5, later=-100))
    assert refusal_of(stale) == (409, "StaleOp")


async def test_a_provider_that_only_hands_back_has_its_claims_refused(node, customer, provider):
    WritePath(node).rates.hand_backs = TokenBucket(per_second=0, burst=1)
    job_ids = [await customer.post() for _ in range(3)]
    for job_id in job_ids[:2]:
        await provider.claim(job_id)
    await provider.fail(job_ids[0])
    refused = await provider.send(await provider.claim_op(job_ids[2]))
    assert refusal_of(refused) == (429, "too_many_hand_backs")

    await provider.settle(job_ids[1])
    assert (await provider.claim(job_ids[2]))["status"] == "success"


async def test_a_providers_record_shows_what_it_published(node, customer, provider):
    await provider.claim(await customer.post())
    record = await node.get("/evm/providers/1")
    assert record.pop("as_of_block") == await node.chain.head()
    assert (await node.get("/evm/providers"))["providers"] == [record]
    assert record == {
        "provider_id": 1,
        "operator": provider.address,
        "box_key": "0x" + bytes(provider.box_key.public_key).hex(),
        "evidence": None,
        "listed": True,
        "reputation": 1000,
        "allow_all_models": True,
        "allowed_models": [],
        "capacity": await node.chain.contracts.provider_registry.read("effectiveCap", 1),
        "active_jobs": 1,
    }


async def test_a_snapshot_changes_only_the_pairs_that_it_lists(node, provider):
    rival = await node.new_provider(rate_in=3_000_000, rate_out=1)
    ok(await provider.publish([(CHAT, DAY, 0, 0), (CHAT, HOUR, 5, 6)]))
    asks = (await node.get("/evm/asks", model=CHAT))["asks"]
    assert [(a["provider_id"], a["sla"]) for a in asks] == [(1, HOUR), (2, HOUR), (2, DAY)]
    floors = (await node.get("/evm/asks/floors", model=CHAT, sla=HOUR))["floors"]
    assert floors == [{"model_id": 1, "sla": HOUR, "rate_in": "0.000005", "rate_out": "0.000001"}]

    await node.curate("provider_registry", "setListed", rival.id, False)
    assert len((await node.get("/evm/asks"))["asks"]) == 3


async def test_a_snapshot_that_the_contract_would_skip_is_rejected(node, chain, provider):
    ask, last = [(CHAT, HOUR, 1, 1)], WritePath(node).index.catalog.providers[1].asks_signed_at
    assert refusal_of(await provider.publish(ask, signed_at=last)) == (409, "stale_snapshot")
    assert refusal_of(await provider.publish(ask, provider_id=2)) == (403, "provider_mismatch")
    ahead = await provider.publish(ask, signed_at=await chain.now() + HOUR + 60)
    assert ahead.json()["error"]["param"] == "snapshot.signed_at"
    assert ok(await provider.publish(ask, signed_at=last + 1))["published"]

    quotes = [{"model_id": 1, "sla": 1, "rate_in": "1", "rate_out": "1"}] * 3 + [{"rate_in": 1}]
    body = {"snapshot": {"provider_id": 1, "signed_at": 1, "quotes": quotes}}
    malformed = await provider.request("PUT", "/evm/asks", json=body)
    assert malformed.json()["error"]["param"] == "snapshot.quotes[3].model_id"
