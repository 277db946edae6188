"""Compares the keeper's index with the contracts' own state."""

from itertools import islice

from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import MAX_JOBS_PER_READ
from piecework.chain.registries.state_diff import difference_at, expected_of_automations, sample
from piecework.chain.rpc.client import Rpc
from piecework.keeper.live_jobs import LiveJobs
from piecework.protocol.jobs import State


async def difference(jobs: LiveJobs, rpc: Rpc, contracts: Contracts, thorough: bool) -> str | None:
    """Return the first difference. Raises ChainError if the index's block cannot be read."""
    if jobs.cursor is None:
        return None
    live = {job.id: job for job in jobs.automations.values() if not job.ended}
    some_live = [live[job_id] for job_id in sample(live, thorough=thorough)]
    expected = expected_of_automations(contracts, len(live), some_live)
    job_states = {
        job_id: State.OPEN if job.claimed_at is None else State.CLAIMED
        for job_id, job in islice(jobs.compute_jobs.items(), MAX_JOBS_PER_READ)
    }
    return await difference_at(rpc, contracts, jobs.cursor, expected, job_states)
