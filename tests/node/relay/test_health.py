"""What the node does and says about a relayer that runs out of the native coin."""

import pytest

from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.node.relay import reserve
from piecework.node.relay.balances import RelayerBalances
from tests.support.node import refusal_of
from tests.support.waiting import eventually


async def test_a_relayer_too_poor_to_claim_is_not_ready_until_it_is_topped_up(
    node, chain, customer, provider
):
    async def answers(status):
        return (await node.http.get("/readyz")).status_code == status

    job_id, relayer = await customer.post(), chain.wallet("relayer").address
    # Enough for a post, so no transaction is stuck.
    await chain.set_coin(relayer, 5 * 10**14)
    await eventually(lambda: answers(503))
    (cause,) = (await node.get("/servingz"))["causes"]
    assert (cause["code"], relayer in cause["message"]) == ("relayer_funds", True)
    refused = await provider.send(await provider.claim_op(job_id))
    assert (refusal_of(refused), relayer in refused.text) == ((503, "relayer_funds"), True)

    await chain.set_coin(relayer, 10**18)
    await provider.claim(job_id)
    await eventually(lambda: answers(200))


@pytest.mark.parametrize("doubt", [None, "not ample", "too old", "a job is held"])
async def test_a_claim_goes_by_an_earlier_balance_only_if_that_leaves_no_doubt(
    node, chain, customer, provider, monkeypatch, doubt
):
    if doubt == "a job is held":
        await provider.claim(await customer.post())
    monkeypatch.setattr(reserve, "AMPLE_BALANCE_SECS", 0 if doubt == "too old" else 3_600)
    key = await chain.new_wallet()
    balances = RelayerBalances(chain.rpc, [key.address])
    keeping = reserve.Reserve(chain.rpc, DEFAULT_POLICY, node.database, balances, max_age=0)
    keeping.price_secs = float("inf")
    ample = reserve.AMPLE_GAS * reserve.PRICE_MARGIN * (await keeping.prices()).per_gas
    await chain.set_coin(key.address, {None: ample, "not ample": ample - 1}.get(doubt, 2 * ample))
    await balances.read()

    await chain.set_coin(key.address, 0)
    assert await keeping.cover(["claim"]) == (0 if doubt else 1)
