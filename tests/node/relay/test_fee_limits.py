"""A node whose endpoint has a cap on a transaction's fee, or a minimum tip."""

from piecework.chain.tx.policy import GWEI
from tests.support import eventually
from tests.support.clients import through


@through("geth")
async def test_a_batch_that_passes_the_endpoints_fee_cap_is_split(node, chain, proxy, customer):
    await node.restart(rpc_url=proxy.url)
    orders = [await customer.order() for _ in range(16)]
    proxy.configure(tx_fee_cap=(cap := 2_000_000 * GWEI))
    answers = await customer.send_many(orders)
    assert {answer["status"] for answer in answers} == {201}, answers

    hashes = {answer["body"]["tx_hash"] for answer in answers}
    sent = [await chain.rpc.call("eth_getTransactionByHash", each) for each in hashes]
    assert len(sent) > 1
    assert all(int(tx["gas"], 16) * int(tx["maxFeePerGas"], 16) <= cap for tx in sent)


@through("bor")
async def test_a_minimum_tip_above_the_cap_shows_in_readiness(node, proxy, customer, monkeypatch):
    async def causes():
        return (await node.http.get("/readyz")).json()["causes"]

    async def is_ready():
        return not await causes()

    monkeypatch.setenv("PIECEWORK_MAX_PRIORITY_FEE_PER_GAS", "2gwei")
    await node.restart(rpc_url=proxy.url, receipt_timeout_secs=0.05)
    assert (await customer.submit(await customer.order())).status_code == 504
    [cause] = await eventually(causes)
    assert (cause["code"], "requires a tip of 25 gwei" in cause["message"]) == (
        "sender_stuck",
        True,
    )
    proxy.configure(min_tip=1)
    await eventually(is_ready)
