"""Multiplexes any number of waits for jobs over a few long polls."""

import asyncio

from piecework.client.retries import retry_transient
from piecework.nodeapi import NodeClient, NodeError
from piecework.protocol.wire.base import MAX_OPS
from piecework.protocol.wire.jobs import Job, WaitAnswer, WaitRequest
from piecework.runtime.tasks import cancel_all

HOLD_SECS = 30
# A stopping node responds at once with nothing, and must not be polled in a tight loop.
PAUSE_SECS = 0.05
BUSY_PAUSE_SECS = 1.0
# Up to this many polls, a new wait simply opens another.
FEW_POLLS = 8

# The job, or None if it is unknown, and the block that the node had reached.
JobUpdate = tuple[Job | None, int]


class JobPoller:
    def __init__(self, node: NodeClient, patience: float) -> None:
        self._node = node
        self._patience = patience
        self._waiters: dict[str, set[asyncio.Future[JobUpdate]]] = {}
        self._unpolled: set[str] = set()
        self._polled: set[str] = set()
        self._polls: dict[asyncio.Task[None], list[str]] = {}

    async def next_update(self, job_id: str) -> JobUpdate:
        """Return once the job has ended, is past its deadline, or turns out to be unknown."""
        waiter: asyncio.Future[JobUpdate] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(job_id, set())
        waiters.add(waiter)
        if job_id not in self._polled:
            self._queue(job_id)
        try:
            return await waiter
        finally:
            waiters.discard(waiter)
            if not waiters and self._waiters.get(job_id) is waiters:
                del self._waiters[job_id]

    async def close(self) -> None:
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.cancel()
        self._waiters.clear()
        await cancel_all(self._polls)

    def _queue(self, job_id: str) -> None:
        if not self._unpolled:
            asyncio.get_running_loop().call_soon(self._start_polls)
        self._unpolled.add(job_id)

    def _start_polls(self) -> None:
        job_ids = [job_id for job_id in self._unpolled if job_id in self._waiters]
        self._unpolled.clear()
        if len(self._polls) >= FEW_POLLS:
            job_ids = self._absorb_smaller_polls(job_ids)
        self._polled.update(job_ids)
        for start in range(0, len(job_ids), MAX_OPS):
            share = job_ids[start : start + MAX_OPS]
            self._polls[asyncio.create_task(self._poll(share))] = share

    def _absorb_smaller_polls(self, job_ids: list[str]) -> list[str]:
        """Merge in polls that are no larger than `job_ids`, so that no job is moved often."""
        for poll, share in sorted(self._polls.items(), key=lambda item: len(item[1])):
            if len(share) > len(job_ids) or len(share) + len(job_ids) > MAX_OPS:
                break
            poll.cancel()
            del self._polls[poll]
            job_ids += share
        return job_ids

    async def _poll(self, job_ids: list[str]) -> None:
        request = WaitRequest(job_ids=job_ids, wait_secs=HOLD_SECS)
        try:
            response = await retry_transient(lambda: self._request(request), self._patience)
        except Exception as error:
            for job_id in job_ids:
                self._wake(job_id, error)
        else:
            for job in response.jobs:
                self._wake(job.job_id, (job, response.as_of_block))
            for job_id in response.unknown:
                self._wake(job_id, (None, response.as_of_block))
            if not (response.jobs or response.unknown):
                await asyncio.sleep(PAUSE_SECS)

        this_poll = asyncio.current_task()
        assert this_poll is not None
        if self._polls.pop(this_poll, None) is not None:
            self._polled.difference_update(job_ids)
            for job_id in self._waiters.keys() & job_ids:
                self._queue(job_id)

    async def _request(self, request: WaitRequest) -> WaitAnswer:
        """Long-poll. At its limit a node still returns ended jobs, so fall back to polling."""
        while True:
            try:
                return await self._node.call(
                    "POST", "/v1/jobs/wait", WaitAnswer, body=request, held_secs=HOLD_SECS
                )
            except NodeError as error:
                if error.code != "too_many_waits":
                    raise
            await asyncio.sleep(BUSY_PAUSE_SECS)

    def _wake(self, job_id: str, update: JobUpdate | Exception) -> None:
        for waiter in self._waiters.pop(job_id, ()):
            if waiter.done():
                continue
            if isinstance(update, Exception):
                waiter.set_exception(update)
            else:
                waiter.set_result(update)
