"""Waits for a job to end, cancels or reclaims it, and opens its result."""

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
from piecework.client.jobs.long_polls import JobPoller
from piecework.client.results import Result, result_of
from piecework.client.retries import retry_deadline, retry_transient
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import BadAnswer, NodeClient, NotFound, OpRejected
from piecework.protocol.container import SealError, result_key_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Cause
from piecework.protocol.payloads import BadResult, open_fail_detail, open_result
from piecework.protocol.wire.jobs import Job, OneJob
from piecework.protocol.wire.ops import CancelOp, ReclaimOp
from piecework.runtime.retry import Backoff

_REVERT_MESSAGES = {
    "NotCancellable": "A provider has claimed job {}, so it cannot be cancelled. If the provider "
    "misses its deadline, reclaim the job.",
    "NotTheOwner": "Job {} belongs to another wallet. Use the key that submitted it.",
    "NotClaimed": "Job {} is not claimed, so it has no escrow to reclaim.",
    "SlaNotExpired": "The provider of job {} still has time. Reclaim it after its deadline.",
}


@contextmanager
def as_job_errors(job_id: str) -> Iterator[None]:
    """Turn any error in the block into a `JobError`, so that the caller keeps the job's id."""
    try:
        yield
    except JobError:
        raise
    except OpRejected as revert:
        message = _REVERT_MESSAGES.get(revert.code or "", "Job {} is unchanged.").format(job_id)
        raise JobError(job_id, f"{message} ({revert.code})") from revert
    except (BadAnswer, BadResult) as error:
        raise ResultRejected(job_id, f"Job {job_id}: {error}") from error
    except PieceworkError as error:
        raise JobUnreachable(job_id, f"Job {job_id}: {error}") from error


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(job_id, f"The node knows no job {job_id}. Check the id and the deployment.")


class JobWaiter:
    def __init__(self, node: NodeClient, verifier: NodeVerifier | None, patience: float) -> None:
        self._node = node
        self._verifier = verifier
        self._patience = patience
        self._poller = JobPoller(node, patience)
        self._result_key = result_key_of(node.wallet)

    async def close(self) -> None:
        await self._poller.close()

    async def read(self, job_id: str) -> OneJob:
        while True:
            try:
                job = await self._node.get(f"/evm/jobs/{job_id}", OneJob)
            except NotFound:
                raise unknown_job(job_id) from None
            if job.job_id != job_id:
                raise BadAnswer("The node returned another job.")
            if not job.state.ended or await self._has_ended(job, job.as_of_block, bounded=True):
                return job

    async def wait(self, job_id: str, *, was_sent: bool) -> Job:
        """Return the ended job. One that `was_sent` may be unknown at first, as after a reorg."""
        to_appear, pauses = (
            retry_deadline(self._patience if was_sent else 0),
            Backoff(0.01).delays(),
        )
        while True:
            job, as_of_block = await self._poller.next_update(job_id)
            if job is None:
                if not await to_appear.sleep():
                    raise unknown_job(job_id)
            elif job.state.ended:
                if await self._has_ended(job, as_of_block, bounded=False):
                    return job
            else:
                # Overdue. Somebody else may end it first, or our clocks may be a second apart.
                with suppress(OpRejected):
                    await self._relay_reclaim(job_id)
                await asyncio.sleep(next(pauses))

    async def cancel(self, job_id: str) -> Job:
        node = self._node

        def sign(issued_at: int) -> CancelOp:
            signature = node.wallet.sign(node.domains.cancel(job_id, issued_at))
            return CancelOp(job_id=job_id, issued_at=issued_at, signature=signature)

        job = await self.read(job_id)
        if job.state.ended:
            return job
        return await self._end(
            job_id, lambda: retry_transient(lambda: node.relay_dated(sign), self._patience)
        )

    async def reclaim(self, job_id: str) -> Job:
        try:
            return await self._end(job_id, lambda: self._relay_reclaim(job_id))
        except OpRejected:
            # It may have been our own first attempt, whose response was lost.
            if (job := await self.read(job_id)).ended_because is Cause.RECLAIMED:
                return job
            raise

    async def result(self, job: Job) -> Result:
        """Return an ended job's result, or raise the reason that it has none."""
        if job.ended_because is not Cause.SETTLED:
            raise self._failure(job)
        stored = await retry_transient(
            lambda: self._node.download(job.result_cid or ""), self._patience
        )
        try:
            opened = open_result(stored, job.job_id, self._result_key)
        except BadResult:
            if job.owner == self._node.wallet.address:
                raise
            raise JobError(
                job.job_id,
                f"Only the key of {job.owner} opens the result of job {job.job_id}. If that is an "
                "automation's account, use the key of the automation's owner.",
            ) from None
        return result_of(job, *opened)

    def reason_for(self, job: Job) -> str | None:
        """Return the provider's reason for a hand-back, if this wallet can open one."""
        if job.fail_detail is not None:
            with suppress(SealError, BadResult):
                return open_fail_detail(job.fail_detail, job.job_id, self._result_key)
        return None

    async def _end(self, job_id: str, relay: Callable[[], Awaitable[object]]) -> Job:
        """Relay an operation until the job has ended, since a reorg may undo it."""
        deadline = retry_deadline(self._patience)
        while True:
            await relay()
            job = await retry_transient(lambda: self.read(job_id), self._patience)
            if job.state.ended:
                return job
            if not await deadline.sleep():
                raise JobUnreachable(job_id, f"Job {job_id} has not ended after all. Try again.")

    async def _relay_reclaim(self, job_id: str) -> None:
        await retry_transient(lambda: self._node.relay(ReclaimOp(job_id=job_id)), self._patience)

    async def _has_ended(self, job: Job, as_of_block: int, *, bounded: bool) -> bool:
        """Return whether the chain confirms the ending. After a reorg, let the node catch up."""
        if (verifier := self._verifier) is None:
            return True
        await retry_transient(lambda: verifier.check_ending(job, as_of_block), self._patience)
        if await retry_transient(
            lambda: verifier.await_finality(job, bounded=bounded), self._patience
        ):
            return True
        deadline = retry_deadline(self._patience)
        while await self._still_shows(job) and await deadline.sleep():
            pass
        return False

    async def _still_shows(self, ended: Job) -> bool:
        try:
            job = await self._node.get(f"/evm/jobs/{ended.job_id}", OneJob)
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
