"""Each thing that a node could lie about, and the check that catches it."""

import pytest

from piecework import BadAnswer, ResultRejected, SpendingLimit
from piecework.protocol.ids import cid_of
from piecework.protocol.payloads import compact_json, seal_result
from tests.client.answers import chat_body
from tests.nodeapi.proxy import editing, instead
from tests.support.http import Reply
from tests.support.node import EMBEDDER
from tests.support.proxy import answer, rpc_error

MANY = "/evm/ops/many"
STRANGER = "0x" + "ab" * 20


def setting(*path):
    """An edit that puts the last item at the path of the others."""

    def edit(body):
        for key in path[:-2]:
            body = body[key]
        body[path[-2]] = path[-1]

    return editing(edit)


LIES_BEFORE_SEALING = [
    ("/evm/chain", setting("chain_id", 1), "chain_id is 1"),
    ("/evm/chain", setting("contracts", "job_registry", STRANGER), "job_registry is 0xabab"),
    ("/evm/chain", setting("contracts", "usdc", STRANGER), "usdc is 0xabab"),
    ("/evm/chain", setting("decimals", 18), "18 decimals, and it has 6"),
    ("/v1/models", setting("data", 0, "vorq", "model_id", EMBEDDER), "on chain it is 'all-Mini"),
    ("/v1/jobs", setting("candidates", 0, "box_key", "0x" + "11" * 32), "the box key of provider"),
    ("/v1/jobs", setting("candidates", 0, "rate_out", "3"), "the price of provider"),
    ("/v1/jobs", setting("candidates", 0, "provider_id", 9), "the registration of provider 9"),
    ("/v1/jobs", setting("candidates", 0, "provider_id", 0), "provider 0, which was not asked"),
    ("/v1/jobs", setting("fee_bps", 1001), "1001 bps"),
]


async def test_a_lie_about_the_market_is_caught_before_anything_is_signed(
    new_client, provider, wire, chain
):
    # A development key would be refused for the other chain before the lie was found.
    wallet = await chain.new_wallet(10**9)
    for path, lie, reason in LIES_BEFORE_SEALING:
        wire.on(path, lie)
        with pytest.raises(BadAnswer, match=reason):
            await new_client(key=wallet, patience=0).submit("chat", "hi")
        wire.heal()
    assert wire.ops() == []


async def test_an_unlisted_provider_is_not_sealed_to(client, new_client, provider, wire, node):
    await client.prepare("chat", "hi")
    wire.on("/v1/jobs", instead(await wire.seen("/v1/jobs")[0].forward()))
    await node.curate("provider_registry", "setListed", provider.id, False)
    with pytest.raises(BadAnswer, match="the listing of provider 1"):
        await new_client(patience=0).submit("chat", "hi")


async def test_without_a_deployment_a_node_cannot_inflate_the_limits(new_client, wire, chain):
    wire.on("/evm/chain", setting("decimals", 7))
    with pytest.raises(BadAnswer, match="Give a deployment file"):
        await new_client(None, key=chain.wallet("client")).connect()


async def test_an_endpoint_that_will_not_search_logs_still_serves(
    new_client, provider, node, proxy
):
    proxy.on("eth_getLogs", answer(rpc_error("range too wide", -32005)))
    client = new_client(node.deployment.model_copy(update={"rpc_url": proxy.url}))
    assert (await client.submit("chat", "hi")).tx_hash


async def test_every_member_of_a_new_quote_is_checked(client, provider, wire, node):
    draft = await client.prepare("chat", "hi")
    await node.curate("job_registry", "setFees", 200, 30_000)
    lies = [
        ("cap", "0.5"),
        ("fee", "0"),
        ("amount", "0.5"),
        ("authorization", "to", STRANGER),
        ("authorization", "value", 1),
        ("authorization", "valid_after", 1),
        ("authorization", "valid_before", 2**40),
        ("authorization", "nonce", "0x" + "00" * 32),
        ("authorization", "domain", "chainId", 1),
        ("authorization", "domain", "verifyingContract", STRANGER),
    ]
    for lie in lies:
        wire.on(MANY, setting("answers", 0, "body", "quote", *lie))
        with pytest.raises(BadAnswer, match=f"wrong {lie[0]}"):
            await client.post(draft)
    assert (len(wire.ops()), client.spent) == (len(lies), 0)


async def test_a_node_that_quotes_for_ever_gets_three_signatures(client, provider, wire, node):
    draft = await client.prepare("chat", "hi")
    await node.curate("job_registry", "setFees", 200, 30_000)
    quotes = []

    async def same_quote(request):
        quotes.append(quotes[0] if quotes else await request.forward())
        return quotes[0]

    wire.on(MANY, same_quote)
    with pytest.raises(BadAnswer, match="3 times"):
        await client.post(draft)
    assert len(quotes) == 3


async def test_an_inflated_gas_fee_meets_the_limit(client, provider, wire):
    wire.on("/v1/jobs", setting("gas_fee", "500"))
    with pytest.raises(SpendingLimit):
        await client.submit("chat", "hi")


async def test_a_forged_result_is_caught_by_its_hash_or_by_the_chain(client, provider, wire):
    job_id = (await client.submit("chat", "hi")).job_id
    await provider.answer(job_id, chat_body("true"))
    forged = seal_result(chat_body("false"), job_id, await provider.open_task(job_id))

    wire.on(f"/ipfs/{(await client.job(job_id)).result_cid}", instead(Reply(200, forged)))
    with pytest.raises(ResultRejected, match="other bytes"):
        await client.result(job_id)

    wire.on(f"/ipfs/{cid_of(forged)}", instead(Reply(200, forged)))
    wire.on("/v1/jobs/wait", setting("jobs", 0, "result_cid", cid_of(forged)))
    with pytest.raises(ResultRejected, match="disagree on the result_cid") as rejected:
        await client.result(job_id)
    assert rejected.value.job_id == job_id

    wire.heal()
    assert (await client.result(job_id)).text == "true"


async def test_a_result_must_be_sealed_and_stamped_for_its_job(client, provider):
    first, second = [(await client.submit("chat", "hi")).job_id for _ in "ab"]
    task = await provider.open_task(first)
    for job_id, stored, reason in (
        (first, compact_json(chat_body("plain")), "is not sealed"),
        (second, seal_result(chat_body("reused"), first, task), "not stamped for job"),
    ):
        await provider.claim(job_id)
        await provider.settle(job_id, stored)
        with pytest.raises(ResultRejected, match=reason):
            await client.result(job_id)


@pytest.mark.parametrize("cause", [2, 5])
async def test_a_made_up_ending_does_not_free_the_limit(new_client, provider, wire, cause):
    client = new_client(patience=0)
    job = await client.submit("chat", "hi")
    wire.on(f"/evm/jobs/{job.job_id}", editing(lambda j: j.update(state=3, ended_because=cause)))
    with pytest.raises(ResultRejected, match="disagree on the state"):
        await client.job(job.job_id)
    assert client.spent == job.escrow


async def test_an_endpoint_that_trails_the_node_is_waited_for(new_client, provider, node, proxy):
    client = new_client(node.deployment.model_copy(update={"rpc_url": proxy.url}))
    job_id = (await client.submit("chat", "hi")).job_id
    behind = hex(await node.chain.head())
    await provider.answer(job_id, chat_body("in time"))

    async def at_the_old_block(request):
        request.params[1] = behind
        return await request.forward()

    proxy.on("eth_call", at_the_old_block, times=2)
    proxy.on("eth_blockNumber", answer(behind), times=2)
    assert (await client.result(job_id)).text == "in time"
