"""Pays for a call with one escrowed job at a time, which all the call's attempts share."""

import asyncio
import logging
import time
from dataclasses import replace

from piecework.client.errors import (
    JobCancelled,
    JobFailed,
    SubmissionUnknown,
    UnknownJob,
)
from piecework.client.jobs.client import JobClient
from piecework.client.jobs.failover import Failover
from piecework.client.orders import Draft
from piecework.client.results import Result
from piecework.client.settings import JobOptions
from piecework.client.spending_limit import cost_of
from piecework.gateway.calls import InFlightCall
from piecework.gateway.records import CallRecord
from piecework.gateway.spending_limit import RollingLimit
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Cause, State
from piecework.protocol.openai import OpenAiRequest
from piecework.protocol.wire.jobs import Job
from piecework.runtime.retry import Backoff, retry

log = logging.getLogger("piecework.gateway")

# Past the SDK's default time-out, and short, since a gateway that crashed cancels nothing.
ORDER_LIFETIME_SECS = 15 * 60


class EscrowedCall(InFlightCall):
    def __init__(self, client: JobClient, limit: RollingLimit, record: CallRecord) -> None:
        super().__init__(limit.records, record)
        self._client = client
        self._limit = limit
        self._placing: asyncio.Task[None] | None = None
        self._failover: Failover | None = None

    async def result(self, call: OpenAiRequest) -> Result:
        inherited = self.record.job_id
        options: JobOptions = {"provider": call.provider, "units_out": call.units_out}
        failover = self._failover = self._failover or self._client.failover(
            call.model, call.input, options, self.record.tried
        )
        while True:
            job_id = await self._placed(call, failover)
            try:
                result = await failover.result(job_id, self.record.provider_id)
            except (JobCancelled, JobFailed) as ending:
                self._close(ending.job)
                if await failover.moves_on(ending.job):
                    self._leave(ending.job, failover)
                    continue
                # It was given up for an attempt that had left, and cost nothing.
                if isinstance(ending, JobCancelled) and job_id == inherited:
                    continue
                raise
            self._close(result.job)
            return replace(result, failed_cost=self.record.failed_cost)

    async def finish(self) -> None:
        async def attempt() -> None:
            if job := await self.cancel():
                self._close(await self._client.wait(job.job_id))

        await retry(attempt, backoff=Backoff(0.5, 30))

    async def cancel(self) -> Job | None:
        """Cancel the order. Return the job if a provider has claimed it, and otherwise None."""
        if self._placing is not None:
            await asyncio.wait([self._placing])
        record = self.record
        if record.closed_at is not None or record.job_id is None:
            return None
        try:
            job = await self._client.job(record.job_id)
        except UnknownJob:
            if time.time() < record.ordered_at + 2 * ORDER_LIFETIME_SECS:
                raise  # it may be on its way to the chain
            self._release()
            return None
        if job.state is State.OPEN:
            job = await self._client.cancel(job.job_id)
        if not job.state.ended:
            return job
        self._close(job)
        return None

    async def abort(self) -> None:
        if self._placing is not None:
            self._placing.cancel()
            await asyncio.wait([self._placing])

    async def _placed(self, call: OpenAiRequest, failover: Failover) -> str:
        """Return the job's id once posted. A disconnect never interrupts a post."""
        while self.record.job_id is None or self.record.draft is not None:
            if self._placing is None or self._placing.done():
                draft = self.record.draft
                placing = self._order(call, failover) if draft is None else self._post_again(draft)
                self._placing = asyncio.create_task(placing)
                # With no caller left, its failure concerns nobody.
                self._placing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([task := self._placing])
            task.result()
        return self.record.job_id

    async def _order(self, call: OpenAiRequest, failover: Failover) -> None:
        draft = await self._client.prepare(
            call.model,
            call.input,
            units_out=call.units_out,
            expires_in=ORDER_LIFETIME_SECS,
            provider=failover.preferences,
        )
        if not self.callers:
            return
        self._limit.check(draft.escrow)
        order = {"job_id": draft.job_id, "draft": draft, "ordered_at": time.time()}
        cost, provider_id = self.record.failed_cost + draft.escrow, draft.order.designated
        self.update(**order, provider_id=provider_id, cost=cost, closed_at=None)
        try:
            await self._client.post(draft, fees_may_rise=False)
        except SubmissionUnknown:
            raise
        except PieceworkError:
            self._release()
            raise
        self.update(draft=None)

    async def _post_again(self, draft: Draft) -> None:
        """Post a draft again. The first copy may yet be mined, so no error frees the call."""
        try:
            try:
                await self._client.job(draft.job_id)
            except UnknownJob:
                await self._client.post(draft, fees_may_rise=False)
        except SubmissionUnknown:
            raise
        except PieceworkError as error:
            raise SubmissionUnknown(draft, error) from None
        self.update(draft=None)

    def _close(self, job: Job) -> None:
        if job.job_id != self.record.job_id or self.record.closed_at is not None:
            return
        if job.ended_because in (Cause.CANCELLED, Cause.EXPIRED):
            self._release()
        else:
            self.update(
                draft=None, cost=self.record.failed_cost + cost_of(job), closed_at=time.time()
            )
        if self.record.ordered and not self.callers and job.ended_because is not Cause.SETTLED:
            # There is no result to collect, and a new request must not inherit the failure.
            self.update(answered=True, seen_at=time.time())
        ending, cost = job.ended_because.name.lower(), self._limit.tokens(cost_of(job))
        fields = {"job_id": job.job_id, "outcome": ending, "cost": cost}
        log.info("Job %(job_id)s: %(outcome)s, for %(cost)s.", fields)

    def _leave(self, job: Job, failover: Failover) -> None:
        """Free the call for a new order, unless another of its attempts has done so."""
        if self.record.job_id == job.job_id:
            self.update(job_id=None, failed_cost=self.record.cost, tried=sorted(failover.tried))

    def _release(self) -> None:
        self.update(job_id=None, draft=None, cost=self.record.failed_cost, closed_at=time.time())
