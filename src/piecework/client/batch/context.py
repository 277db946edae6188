"""The parts of a client that a batch uses, and the cancelling of a batch's jobs."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from piecework.client.batch.reports import BatchCancellation
from piecework.client.batch.state import BatchState
from piecework.client.channels.client import ChannelClient
from piecework.client.errors import JobError, UnknownJob
from piecework.client.jobs.client import JobClient
from piecework.client.jobs.containers import ContainerCache
from piecework.client.market import OfferFinder
from piecework.client.payment import PaymentMethod
from piecework.client.settings import ClientConfig
from piecework.client.spending_limit import SpendingLimiter
from piecework.nodeapi import NodeClient, OpRejected
from piecework.protocol.jobs import Cause, State
from piecework.protocol.openai.provider_preferences import ProviderPreferences
from piecework.protocol.wire.jobs import Job
from piecework.runtime.tasks import cancel_all

T = TypeVar("T")


@dataclass(frozen=True)
class BatchContext:
    client: JobClient
    config: ClientConfig
    node: NodeClient
    market: OfferFinder
    limiter: SpendingLimiter
    containers: ContainerCache
    channels: ChannelClient
    payment: PaymentMethod
    """For new lines. One that an earlier run began is finished as it was begun."""
    provider: ProviderPreferences
    """For lines with no `provider` of their own."""

    async def look_up(self, job_id: str) -> Job | None:
        try:
            return await self.client.job(job_id)
        except UnknownJob:
            return None

    async def cancel_if_open(self, job_id: str) -> Job | None:
        job = await self.look_up(job_id)
        if job is None or job.state is not State.OPEN:
            return job
        try:
            return await self.client.cancel(job_id)
        except JobError as error:
            if isinstance(error.__cause__, OpRejected) and error.__cause__.code == "NotCancellable":
                return await self.look_up(job_id)
            raise

    async def cancel_jobs(self, state: BatchState, jobs: Mapping[bytes, str]) -> BatchCancellation:
        """Cancel those of `jobs` that are open, and set aside all that have ended unpaid."""
        counts = Counter(cancelled=0, claimed=0, not_on_chain=0, unreached=0)

        async def cancel_one(key: bytes, job_id: str) -> str:
            try:
                job = await self.cancel_if_open(job_id)
            except JobError:
                return "unreached"
            if job is None:
                return "not_on_chain"
            if not ended_unpaid(job):
                return "claimed"
            state.set_aside(key)
            return "cancelled"

        counts.update(await gather_or_cancel(cancel_one(*job) for job in jobs.items()))
        state.commit()
        return BatchCancellation(**counts, calls=len(state.pending_calls()))


def ended_unpaid(job: Job) -> bool:
    return job.ended_because in (Cause.CANCELLED, Cause.EXPIRED)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Gather `work`, and cancel the rest at the first failure, so nothing outlives the call."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)
