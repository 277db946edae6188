"""Seeing a job to its end, and reading what it left."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from piecework.client.errors import (
    JobCancelled,
    JobError,
    JobFailed,
    JobUnreachable,
    ResultRejected,
    UnknownJob,
)
from piecework.client.patience import Patience, patiently
from piecework.client.results import Result, result_of
from piecework.client.verification import Witness
from piecework.client.watching import Watcher
from piecework.nodeapi import BadAnswer, NodeClient, NotFound, Refused, backoff
from piecework.protocol.container import SealError, result_key_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Cause
from piecework.protocol.payloads import BadResult, open_fail_detail, open_result
from piecework.protocol.wire.jobs import Job, OneJob
from piecework.protocol.wire.ops import CancelOp, ReclaimOp

_REFUSALS = {
    "NotCancellable": "A provider has claimed job {}, so it cannot be cancelled. If the provider "
    "misses its deadline, reclaim the job.",
    "NotTheOwner": "Job {} belongs to another wallet. Use the key that submitted it.",
    "NotClaimed": "Job {} is not claimed, so it has no escrow to reclaim.",
    "SlaNotExpired": "The provider of job {} still has time. Reclaim it after its deadline.",
}


@contextmanager
def concerning(job_id: str) -> Iterator[None]:
    """Whatever goes wrong inside carries the job's id, so that a caller never loses it."""
    try:
        yield
    except JobError:
        raise
    except Refused as refusal:
        message = _REFUSALS.get(refusal.code or "", "Job {} is unchanged.").format(job_id)
        raise JobError(job_id, f"{message} ({refusal.code})") from refusal
    except (BadAnswer, BadResult) as error:
        raise ResultRejected(job_id, f"Job {job_id}: {error}") from error
    except PieceworkError as error:
        raise JobUnreachable(job_id, f"Job {job_id}: {error}") from error


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(job_id, f"The node knows no job {job_id}. Check the id and the deployment.")


class JobWaiter:
    def __init__(self, link: NodeClient, witness: Witness | None, patience: float) -> None:
        self._link = link
        self._witness = witness
        self._patience = patience
        self._watcher = Watcher(link, patience)
        self._result_key = result_key_of(link.wallet)

    async def close(self) -> None:
        await self._watcher.close()

    async def read(self, job_id: str) -> OneJob:
        while True:
            try:
                job = await self._link.get(f"/evm/jobs/{job_id}", OneJob)
            except NotFound:
                raise unknown_job(job_id) from None
            if job.job_id != job_id:
                raise BadAnswer("The node answered with another job.")
            if not job.state.ended or await self._has_ended(job, job.as_of_block, bounded=True):
                return job

    async def wait(self, job_id: str, *, was_sent: bool) -> Job:
        """An order that `was_sent` may be unknown for a while, as after a reorg."""
        to_appear, pauses = Patience(self._patience if was_sent else 0), backoff(0.01)
        while True:
            job, as_of_block = await self._watcher.news_of(job_id)
            if job is None:
                if not await to_appear.pause():
                    raise unknown_job(job_id)
            elif job.state.ended:
                if await self._has_ended(job, as_of_block, bounded=False):
                    return job
            else:
                # Overdue. Somebody else may end it first, or our clocks may be a second apart.
                with suppress(Refused):
                    await self._relay_reclaim(job_id)
                await asyncio.sleep(next(pauses))

    async def cancel(self, job_id: str) -> Job:
        link = self._link

        def sign(issued_at: int) -> CancelOp:
            signature = link.wallet.sign(link.domains.cancel(job_id, issued_at))
            return CancelOp(job_id=job_id, issued_at=issued_at, signature=signature)

        job = await self.read(job_id)
        if job.state.ended:
            return job
        return await self._end(
            job_id, lambda: patiently(lambda: link.relay_dated(sign), self._patience)
        )

    async def reclaim(self, job_id: str) -> Job:
        try:
            return await self._end(job_id, lambda: self._relay_reclaim(job_id))
        except Refused:
            # It may have been our own first attempt, whose reply was lost.
            if (job := await self.read(job_id)).ended_because is Cause.RECLAIMED:
                return job
            raise

    async def result(self, job: Job) -> Result:
        """`job` has ended."""
        if job.ended_because is not Cause.SETTLED:
            raise self._failure(job)
        stored = await patiently(lambda: self._link.download(job.result_cid or ""), self._patience)
        try:
            opened = open_result(stored, job.job_id, self._result_key)
        except BadResult:
            if job.owner == self._link.wallet.address:
                raise
            raise JobError(
                job.job_id,
                f"Only the key of {job.owner} opens the result of job {job.job_id}. If that is an "
                "automation's account, use the key of the automation's owner.",
            ) from None
        return result_of(job, *opened)

    def reason_for(self, job: Job) -> str | None:
        """The provider's sentence on a hand-back, if it gave one that this wallet can open."""
        if job.fail_detail is not None:
            with suppress(SealError, BadResult):
                return open_fail_detail(job.fail_detail, job.job_id, self._result_key)
        return None

    async def _end(self, job_id: str, relay: Callable[[], Awaitable[object]]) -> Job:
        """A reorg may undo the operation while its confirmations are awaited."""
        patience = Patience(self._patience)
        while True:
            await relay()
            job = await patiently(lambda: self.read(job_id), self._patience)
            if job.state.ended:
                return job
            if not await patience.pause():
                raise JobUnreachable(job_id, f"Job {job_id} has not ended after all. Try again.")

    async def _relay_reclaim(self, job_id: str) -> None:
        await patiently(lambda: self._link.relay(ReclaimOp(job_id=job_id)), self._patience)

    async def _has_ended(self, job: Job, as_of_block: int, *, bounded: bool) -> bool:
        """By the chain's word. False after a reorg, once the node has had time to see it too."""
        if (witness := self._witness) is None:
            return True
        await patiently(lambda: witness.check_ending(job, as_of_block), self._patience)
        if await patiently(lambda: witness.ending_lasts(job, bounded=bounded), self._patience):
            return True
        patience = Patience(self._patience)
        while await self._still_shows(job) and await patience.pause():
            pass
        return False

    async def _still_shows(self, ended: Job) -> bool:
        try:
            job = await self._link.get(f"/evm/jobs/{ended.job_id}", OneJob)
        except PieceworkError as error:
            return not isinstance(error, NotFound)
        return job.ended_because is ended.ended_because

    def _failure(self, job: Job) -> JobError:
        refund = "All but the gas fee was refunded."
        if job.ended_because is Cause.FAILED:
            code = job.fail_code if (job.fail_code or "").isidentifier() else None
            why = f" ({code})" if code else ""
            message = f"Provider {job.provider_id} handed job {job.job_id} back{why}. {refund}"
            return JobFailed(job, message, code, self.reason_for(job))
        if job.ended_because is Cause.RECLAIMED:
            message = f"Provider {job.provider_id} missed the deadline of job {job.job_id}."
            return JobFailed(job, f"{message} {refund}", "reclaimed", None)
        ending = "expired unclaimed" if job.ended_because is Cause.EXPIRED else "was cancelled"
        return JobCancelled(job, f"Job {job.job_id} {ending}. Nothing was paid.")
