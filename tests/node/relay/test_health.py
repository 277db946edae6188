"""What `/readyz` says of a relayer that runs out of the native coin."""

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


async def test_a_claim_is_refused_as_soon_as_the_relayer_could_not_settle_it(
    node, chain, customer, provider
):
    claim = await provider.claim_op(await customer.post())
    await chain.set_coin(chain.wallet("relayer").address, 5 * 10**14)
    assert refusal_of(await provider.send(claim)) == (503, "relayer_funds")
