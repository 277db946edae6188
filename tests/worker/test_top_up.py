"""A worker whose node runs out of ETH."""

import logging

from piecework.worker.jobs import intake, policy
from tests.support import eventually


async def test_a_job_that_an_empty_relayer_could_not_claim_is_retried_as_after_an_outage(
    market, chain, caplog, monkeypatch
):
    def after_many_failures(failures, *, outage):
        delays.append(policy.retry_delay(1_000, outage=outage))
        return policy.retry_delay(1)

    delays = []
    monkeypatch.setattr(intake, "retry_delay", after_many_failures)
    caplog.set_level(logging.INFO, "piecework.worker")
    relayer = chain.wallet("relayer").address
    async with market.serving():
        await chain.set_coin(relayer, 10**15)
        job_id = await market.post()
        await eventually(lambda: delays)
        assert (delays[0], relayer in caplog.text) == (policy.OUTAGE_RETRY_SECS, True)
        await chain.set_coin(relayer, 10**18)
        await market.settled(job_id)
