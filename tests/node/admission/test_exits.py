"""Getting money out through a node whose sponsored-gas budget is used up."""

import pytest

from piecework import AsyncClient
from piecework.node.admission.sponsored_gas import EXEMPT_MARGIN_SECS
from piecework.node.relay.gas_estimates import SPONSORED_GAS
from piecework.nodeapi import NodeError
from piecework.protocol.jobs import FRESHNESS
from piecework.protocol.wire import ops
from tests.support.node import HOUR, Customer, ok, refusal_of

TOKEN = 10**6


async def use_up_the_budget(node):
    await node.restart(max_unpaid_gas=1)


@pytest.fixture
async def client(node, customer):
    async with AsyncClient(node.deployment, key=customer.wallet) as client:
        yield client


async def test_a_deposit_includes_one_partial_withdrawal_and_that_of_the_rest(node, chain, client):
    began = await chain.head()
    await client.deposit("100")
    await use_up_the_budget(node)
    assert (await client.withdraw("10")).prepaid == 90 * TOKEN
    with pytest.raises(NodeError, match=r"withdraw all.*--direct") as refused:
        await client.withdraw("89.999999")
    assert refused.value.code == "gas_budget"
    assert (await client.withdraw()).prepaid == 0

    numbers = range(began + 1, await chain.head() + 1)
    blocks = [await chain.rpc.call("eth_getBlockByNumber", hex(n), False) for n in numbers]
    assert (
        sum(int(block["gasUsed"], 16) for block in blocks)
        <= SPONSORED_GAS["depositWithAuthorization"]
    )

    await node.restart()
    await client.deposit("2")
    await use_up_the_budget(node)
    assert (await client.withdraw("1")).prepaid == TOKEN


async def test_what_open_orders_leave_can_be_withdrawn_and_then_no_dust(node, customer, client):
    await client.deposit("1")
    job_id = await customer.post(prepaid=True)
    await use_up_the_budget(node)
    await client.withdraw("0.000001")
    left = await client.withdraw()
    assert left.prepaid == left.prepaid_committed > 0
    with pytest.raises(NodeError, match="gas_budget"):
        await client.withdraw("0.000001")
    await client.cancel(job_id)
    assert (await client.withdraw()).prepaid == 0


async def test_a_balance_and_an_order_that_this_node_never_relayed_can_be_taken_back(node, chain):
    wallet, registry = await chain.new_wallet(TOKEN, coin=True), chain.contracts.job_registry
    owner = Customer(node, wallet)
    await chain.send(wallet, chain.contracts.usdc.call("approve", registry.address, TOKEN))
    await chain.send(wallet, registry.call("deposit", TOKEN))
    order = await owner.order(prepaid=True)
    terms = (*order.order.values, order.task_cid.encode())
    await chain.send(wallet, registry.call("post", terms, wallet.address, order.signature, b""))
    await use_up_the_budget(node)

    about_to_lapse = await owner.cancel(order.job_id, age=FRESHNESS - EXEMPT_MARGIN_SECS + 1)
    assert refusal_of(about_to_lapse) == (429, "gas_budget")
    ok(await owner.cancel(order.job_id, age=FRESHNESS - EXEMPT_MARGIN_SECS - 60))

    async def withdraw(lifetime):
        terms = {"owner": owner.address, "to": owner.address, "amount": TOKEN, "nonce": 0}
        terms["deadline"] = await chain.now() + lifetime
        signature = wallet.sign(owner.domains.withdrawal(**terms))
        (answer,) = await owner.send_many([ops.WithdrawOp(**terms, signature=signature)])
        return answer["status"], answer["body"].get("error", {}).get("code")

    assert await withdraw(EXEMPT_MARGIN_SECS - 1) == (429, "gas_budget")
    assert await withdraw(EXEMPT_MARGIN_SECS + 60) == (201, None)


async def test_a_wallet_that_has_paid_withdraws_after_others_used_up_the_reads_of_the_chain(
    node, customer, provider, client
):
    await client.deposit("100")
    await provider.claim(job_id := await customer.post())
    await provider.settle(job_id)
    await node.restart(max_rpc_rate=0.02)
    while (await node.http.get(f"/evm/balances/{provider.address}")).is_success:
        pass
    async with AsyncClient(node.deployment, key=customer.wallet, patience=5) as restarted:
        assert (await restarted.withdraw()).prepaid == 0


async def test_claimed_jobs_end_and_a_payout_that_was_held_is_withdrawn(
    node, chain, customer, provider, client
):
    settled, overdue = await customer.post(), await customer.post()
    for job_id in (settled, overdue):
        await provider.claim(job_id)
    await chain.curate(chain.contracts.usdc.call("blacklist", provider.address))
    await use_up_the_budget(node)
    await provider.settle(settled)

    friend = (await chain.new_wallet()).address
    async with AsyncClient(node.deployment, key=provider.wallet) as payee:
        await payee.withdraw(to=friend)
    assert (
        await chain.contracts.usdc.read("balanceOf", friend) == (await client.job(settled)).charge
    )
    await chain.advance(HOUR + 1)
    assert (await client.reclaim(overdue)).state.ended
