"""A job's life, with an honest node."""

import asyncio

import pytest

from piecework import (
    Cause,
    InputTooLarge,
    InsufficientFunds,
    InvalidInput,
    JobCancelled,
    JobError,
    JobFailed,
    NoProvider,
    ResultRejected,
    State,
    UnknownJob,
    UnknownModel,
    WaitTimeout,
)
from piecework.client import market
from piecework.client.jobs import client as job_client
from piecework.client.jobs import long_polls
from piecework.protocol.payloads import seal_fail_detail
from tests.client.answers import EMBEDDING_MODEL, chat_body, echo, lengths
from tests.client.clock import jump
from tests.support.node import CHAT, DAY, EMBEDDER, HOUR
from tests.support.waiting import eventually

GAS_FEE = 30_000


async def tokens_of(chain, client):
    return await chain.contracts.usdc.read("balanceOf", client.address)


async def test_a_job_costs_what_its_result_says_and_the_node_reads_nothing(
    client, provider, chain, node
):
    before = await tokens_of(chain, client)
    async with provider.serving(echo):
        result = await client.chat("a secret", "chat", parameters={"max_tokens": 50}, custom_id="x")

    assert (result.text, result.finish_reason, result.custom_id) == (
        "You said: a secret",
        "stop",
        "x",
    )
    assert (result.job.units_out, result.job.sla_secs, result.job.designated) == (50, HOUR, 1)
    assert before - await tokens_of(chain, client) == result.cost == client.spent
    stored = [path.read_bytes() for path in node.folder.rglob("*") if path.is_file()]
    assert not any(b"a secret" in content for content in stored)

    receipt = await client.receipt(result.job_id)
    assert [step.event for step in receipt.steps] == ["posted", "claimed", "settled"]


async def test_embeddings_come_in_the_order_of_their_texts_and_escrow_no_output(client, provider):
    async with provider.serving(lengths, EMBEDDER):
        result = await client.embed(["a", "bbb"])
    assert (result.vectors, result.job.units_out) == ([[1, 0.5], [3, 0.5]], 0)

    lone = await client.prepare(EMBEDDING_MODEL, "one text")
    assert lone.order.cap == lone.order.units_in


async def test_an_answer_of_the_wrong_kind_or_count_is_rejected_and_still_readable(
    client, provider
):
    async with provider.serving(lambda task: ({"object": "list", "data": []}, 0), EMBEDDER):
        with pytest.raises(ResultRejected, match="0 vectors for 1 texts"):
            await client.embed("text")
        with pytest.raises(ResultRejected, match="of the kind Chat") as rejected:
            await client.chat("text", EMBEDDING_MODEL)
    assert (await client.result(rejected.value.job_id)).body["data"] == []


async def test_a_result_is_read_again_from_the_key_alone_and_by_no_other(
    client, new_client, provider, chain
):
    job = await client.submit("chat", "hello")
    await provider.answer(job.job_id, chat_body("hi"))

    later = new_client(None, key=chain.wallet("client").secret)
    assert (await later.result(job.job_id.upper().replace("X", "x"))).text == "hi"
    with pytest.raises(JobError, match=f"Only the key of {client.address}"):
        await new_client(key=await chain.new_wallet()).result(job.job_id)


async def test_many_jobs_share_a_probe_a_request_and_a_poll(client, provider, wire):
    jobs = await asyncio.gather(*(client.submit("chat", f"n{n}") for n in range(20)))
    assert (len(wire.seen("/v1/jobs")), len(wire.seen("/evm/ops/many"))) == (1, 1)

    results = asyncio.gather(*(client.result(job.job_id) for job in jobs))
    (poll,) = await eventually(lambda: wire.seen("/v1/jobs/wait"))
    assert len(poll.json["job_ids"]) == 20
    async with provider.serving(echo):
        assert [result.text for result in await results] == [f"You said: n{n}" for n in range(20)]


@pytest.mark.parametrize(("jobs", "probes"), [(3, 1), (4, 2)])
async def test_a_long_burst_is_probed_in_parts(client, provider, wire, monkeypatch, jobs, probes):
    monkeypatch.setattr(market, "JOBS_IN_A_PROBE", 3)
    posted = await asyncio.gather(*(client.submit("chat", "hi") for _ in range(jobs)))
    assert (len({job.job_id for job in posted}), len(wire.seen("/v1/jobs"))) == (jobs, probes)


async def test_waits_that_arrive_one_by_one_are_merged_and_none_is_lost(
    client, provider, wire, monkeypatch
):
    monkeypatch.setattr(long_polls, "FEW_POLLS", 2)
    jobs = await asyncio.gather(*(client.submit("chat", "hi") for _ in range(8)))
    waits = []
    for job in jobs:
        waits.append(asyncio.create_task(client.wait(job.job_id)))
        await eventually(lambda: len(wire.seen("/v1/jobs/wait")) == len(waits))
    sizes = [len(poll.json["job_ids"]) for poll in wire.seen("/v1/jobs/wait")]
    assert sizes[:3] == [1, 1, 3]

    await asyncio.gather(*(client.cancel(job.job_id) for job in jobs))
    assert [job.job_id for job in await asyncio.gather(*waits)] == [job.job_id for job in jobs]


async def test_the_cheapest_providers_take_turns_and_a_named_one_is_kept_to(client, provider, node):
    equal, dear = await node.new_provider(), await node.new_provider(rate_out=9_000_000)
    drafts = await asyncio.gather(*(client.prepare("chat", "hi") for _ in range(4)))
    assert sorted(draft.order.designated for draft in drafts) == [1, 1, equal.id, equal.id]
    assert (await client.submit("chat", "hi", provider=dear.id)).provider_id == dear.id


async def test_an_order_queues_for_a_provider_that_is_full(client, provider):
    await provider.poll(CHAT, free=0)
    assert (await client.submit("chat", "hi", sla=DAY)).provider_id == provider.id


async def test_a_hand_back_raises_the_providers_reason_and_costs_the_gas_fee(client, provider):
    job_id = (await client.submit("chat", "hello")).job_id
    await provider.claim(job_id)
    detail = seal_fail_detail(
        "hello is too long", job_id, (await provider.open_task(job_id)).result_key
    )
    await provider.fail(job_id, fail_code="input_too_long", fail_detail=detail)

    with pytest.raises(JobFailed, match="input_too_long") as failed:
        await client.result(job_id)
    assert (failed.value.job_id, failed.value.reason) == (job_id, "hello is too long")
    assert "hello" not in str(failed.value)
    assert client.spent == GAS_FEE


async def test_waiting_reclaims_a_job_once_it_is_past_its_deadline(client, provider, chain, node):
    before = await tokens_of(chain, client)
    job_id = (await client.submit("chat", "hello")).job_id
    await provider.claim(job_id)
    with pytest.raises(JobError, match="still has time"):
        await client.reclaim(job_id)
    with pytest.raises(JobError, match="cannot be cancelled"):
        await client.cancel(job_id)

    await jump(node, HOUR + 1)
    with pytest.raises(JobFailed, match="missed the deadline"):
        await client.result(job_id)
    assert before - await tokens_of(chain, client) == GAS_FEE
    assert (await client.reclaim(job_id)).ended_because is Cause.RECLAIMED


async def test_a_timeout_leaves_the_job_alive_and_names_it(client, provider):
    with pytest.raises(WaitTimeout) as timeout:
        await client.run("chat", "hello", timeout=0.01)
    job_id = timeout.value.job_id
    assert job_id in str(timeout.value)
    assert (await client.job(job_id)).state is State.OPEN

    await provider.answer(job_id, chat_body("late"))
    assert (await client.result(job_id)).text == "late"


async def test_a_cancelled_or_expired_job_costs_nothing(client, new_client, provider, chain, node):
    cancelled, expired = [(await client.submit("chat", "hi", expires_in=60)).job_id for _ in "ab"]
    with pytest.raises(JobError, match="belongs to another wallet"):
        await new_client(key=await chain.new_wallet()).cancel(cancelled)
    assert (await client.cancel(cancelled)).ended_because is Cause.CANCELLED

    await jump(node, 61)
    for job_id, ending in ((cancelled, "was cancelled"), (expired, "expired unclaimed")):
        with pytest.raises(JobCancelled, match=ending):
            await client.result(job_id)
    assert client.spent == 0


async def test_orders_follow_the_chains_clock_and_not_the_walls(client, provider, node):
    await client.connect()
    await jump(node, 30 * DAY)
    job = await client.job((await client.submit("chat", "hi")).job_id)
    assert job.expires_at - job.posted_at == pytest.approx(HOUR, abs=30)


async def test_list_pages_through_this_wallets_jobs_newest_first(
    client, provider, node, monkeypatch
):
    monkeypatch.setattr(job_client, "PAGE_SIZE", 2)
    ids = [(await client.submit("chat", "hi")).job_id for _ in range(5)][::-1]
    await (await node.new_customer()).post()
    await client.cancel(ids[1])

    async def listed(**query):
        return [job.job_id for job in await client.list(**query)]

    assert await listed(limit=None) == ids
    assert await listed(limit=3, offset=1) == ids[1:4]
    assert await listed(state=State.CANCELLED) == [ids[1]]


async def test_an_unknown_job_is_said_to_be_unknown(client):
    for ask in (client.job, client.wait, client.cancel, client.receipt):
        with pytest.raises(UnknownJob):
            await ask("0x" + "00" * 32)
    with pytest.raises(InvalidInput, match="not a job id"):
        await client.job("12")


async def test_what_cannot_be_ordered_says_why_and_posts_nothing(client, provider, node, wire):
    with pytest.raises(UnknownModel, match=f"is unknown. Choose from: '{EMBEDDING_MODEL}', 'chat'"):
        await client.submit("all-minilm", "hi")
    with pytest.raises(InvalidInput, match="Choose from: 3600, 86400"):
        await client.submit("chat", "hi", sla=60)
    with pytest.raises(NoProvider, match="Provider 7 is not serving"):
        await client.submit("chat", "hi", provider=7)

    await node.curate("provider_registry", "setListed", provider.id, False)
    with pytest.raises(NoProvider, match="piecework worker"):
        await client.submit("chat", "hi")
    await node.curate("provider_registry", "setModelEnabled", CHAT, False)
    with pytest.raises(UnknownModel, match="is disabled"):
        await client.submit("chat", "hi")
    assert wire.ops() == []


async def test_an_empty_wallet_or_balance_is_told_how_to_fill_it(new_client, provider, chain):
    client = new_client(key=await chain.new_wallet())
    with pytest.raises(InsufficientFunds, match=f"The wallet {client.address}.*Send tokens"):
        await client.submit("chat", "hi")
    with pytest.raises(InsufficientFunds, match="piecework balance deposit"):
        await client.submit("chat", "hi", prepaid=True)
    assert client.spent == 0


async def test_an_input_that_the_node_will_not_store_is_too_large(new_client, provider, node):
    await node.restart(max_file_bytes=2**20)
    await provider.poll(CHAT)
    client = new_client(max_job_cost="100")
    with pytest.raises(InputTooLarge, match="split it up"):
        await client.submit("chat", "x" * 16_000_000)
    assert client.spent == 0
