"""Long-polls the node for one model's offers, starts them, and backs off from skipped ones."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from piecework.nodeapi import NodeClient, NodeError
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.jobs import Job, Offers
from piecework.runtime.retry import Backoff
from piecework.worker.jobs.policy import is_posted, retry_delay
from piecework.worker.jobs.runner import JobRunner, Skipped
from piecework.worker.jobs.settle_batcher import SettleBatcher
from piecework.worker.listing import Listing
from piecework.worker.models import MAX_SLOTS
from piecework.worker.slots import Slots

log = logging.getLogger("piecework.worker")

POLL_SECS = 20
# Offers that came together are claimed together, unless one takes this long to fetch.
GATHER_SECS = 1
IDLE_POLL_DELAY = 0.25
LEAVE_SECS = 1


@dataclass(frozen=True)
class _Skip:
    failures: int
    retry_at: float
    expires_at: int
    is_posted: bool


class Intake:
    def __init__(self, node: NodeClient, runner: JobRunner, slots: Slots, listing: Listing) -> None:
        self.live = asyncio.Event()
        self.failing = False
        self.skipped = 0
        self.model = listing.model
        self._node = node
        self._runner = runner
        self._slots = slots
        self._listing = listing
        self._leased: dict[str, Job] = {}
        self._claimed: set[str] = set()
        self._skips: dict[str, _Skip] = {}
        self._settle_batcher = SettleBatcher()
        self._cursor = 0
        self._polled_at = -math.inf
        self._changed = asyncio.Event()
        slots.watchers.append(self._changed.set)

    @property
    def waiting(self) -> int:
        """The number of offered jobs that have no slot."""
        return len(self._leased.keys() - self._slots.running.keys())

    async def run(self) -> None:
        """Poll until cancelled, or until this key is no longer a provider's."""
        delays = Backoff(longest=2).delays()
        while True:
            try:
                await self._poll_once(POLL_SECS if self.live.is_set() and not self.failing else 0)
            except PieceworkError as error:
                forbidden = isinstance(error, NodeError) and error.status == 403
                if forbidden and await self._runner.is_deregistered():
                    raise
                if not self.failing:
                    log.warning("Cannot poll for jobs, and will retry: %s", error)
                self.failing, self._cursor = True, 0
                await asyncio.sleep(next(delays))
            else:
                if self.failing:
                    log.info("Polling has recovered.")
                delays, self.failing = Backoff(longest=2).delays(), False
                self.live.set()
                await self._wait_while_paused()

    def reconsider(self) -> None:
        """Poll afresh and forget what was skipped, since the prices may have changed."""
        self._skips.clear()
        self._changed.set()

    async def leave(self) -> None:
        """Tell the node that no slot is free, so that clients choose another provider."""
        with suppress(PieceworkError, TimeoutError):
            async with asyncio.timeout(LEAVE_SECS):
                await self._poll(free=0, wait_secs=0)

    async def _wait_while_paused(self) -> None:
        """Stop polling while the backend is paused, so that clients are not sent to it."""
        if self.model.backend.paused:
            await self.leave()
        while self.model.backend.paused:
            self._changed.clear()
            await self._changed.wait()

    async def _poll_once(self, wait_secs: float) -> None:
        """Hold one poll open, and start jobs meanwhile. Drop it if its `free` goes out of date."""
        self._start_jobs()
        reported, asked_at = self._free_to_report(), time.monotonic()
        rates = self._listing.rates
        poll = asyncio.create_task(self._poll(reported, wait_secs))
        poll.add_done_callback(lambda _: self._changed.set())
        try:
            while not poll.done():
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._until_next_retry()):
                        await self._changed.wait()
                if poll.done():
                    break
                self._start_jobs()
                free, full = self._free_to_report(), self._slots.free(self._listing) == 0
                stale = free > reported or (full and free < reported)
                stale |= rates != self._listing.rates
                if wait_secs and (stale or self.model.backend.paused):
                    return
        finally:
            poll.cancel()
            await asyncio.gather(poll, return_exceptions=True)

        offers = poll.result()
        known = self._leased.keys() | self._claimed
        known -= {
            job.job_id for job in offers.jobs if not is_posted(self._leased.get(job.job_id, job))
        }
        self._accept(offers)
        early = time.monotonic() - asked_at < min(1, wait_secs)
        if early and all(job.job_id in known for job in (*offers.jobs, *offers.unposted)):
            # A node that does not hold the poll, or a second worker that ends it, must not spin us.
            await asyncio.sleep(IDLE_POLL_DELAY)

    async def _poll(self, free: int, wait_secs: float) -> Offers:
        listing, decimals = self._listing, self._node.info.decimals
        lowest = listing.lowest_rates(self._node.now())
        query: dict[str, str | int | float] = {
            "state": "Open",
            "model": listing.model_id,
            "min_rate_in": format_amount(lowest.rate_in, decimals),
            "min_rate_out": format_amount(lowest.rate_out, decimals),
            "free": free,
            "limit": MAX_SLOTS,
            "wait_secs": wait_secs,
            "after_lease": self._cursor,
            "unposted": "true",
            "only_new": "true",
        }
        return await self._node.get(
            "/evm/jobs", Offers, params=query, session=True, held_secs=wait_secs
        )

    def _accept(self, offers: Offers) -> None:
        self._cursor, self._polled_at = offers.lease_cursor, time.monotonic()
        earlier = [self._leased[job_id] for job_id in offers.earlier if job_id in self._leased]
        # A reorg can undo a claim before the node has seen it. Then ask for all the terms again.
        if set(offers.earlier) - self._leased.keys() - self._claimed:
            self._cursor = 0
        offered = (*earlier, *offers.jobs, *offers.unposted)
        self._leased = {job.job_id: job for job in offered if job.job_id not in self._claimed}
        self._skips = {
            job_id: skip
            for job_id, skip in self._skips.items()
            if skip.expires_at >= offers.now or job_id in self._leased
        }

    def _free_to_report(self) -> int:
        """Return the poll's `free`. The node subtracts leases, so add those that need no slot."""
        idle = sum(
            job_id in self._slots.running or self._backing_off(job_id) for job_id in self._leased
        )
        return min(self._slots.free(self._listing) + idle, MAX_SLOTS)

    def _backing_off(self, job_id: str) -> bool:
        """Return whether a leased job must wait.

        An offer of an unposted order soon ends, so only a later poll can show that it is there.
        """
        skip = self._skips.get(job_id)
        if skip is None or skip.is_posted != is_posted(self._leased[job_id]):
            return False
        return skip.retry_at > (time.monotonic() if skip.is_posted else self._polled_at)

    def _until_next_retry(self) -> float:
        skips = (self._skips[job_id] for job_id in self._leased if self._backing_off(job_id))
        due = (skip.retry_at for skip in skips if skip.is_posted)
        return min(min(due, default=math.inf) - time.monotonic(), POLL_SECS)

    def _start_jobs(self) -> None:
        waiting = [
            job
            for job_id, job in self._leased.items()
            if job_id not in self._slots.running and not self._backing_off(job_id)
        ]
        # Jobs that failed before go last, so that they cannot keep new ones from a slot.
        waiting.sort(key=lambda job: job.job_id in self._skips)
        group = waiting[: self._slots.free(self._listing)]
        barrier = _Barrier(len(group))
        for job in group:
            self._settle_batcher.expect(job.job_id)
            self._slots.start(job.job_id, job.model_id, self._take(job, barrier))

    async def _take(self, job: Job, barrier: "_Barrier") -> None:
        def claimed() -> None:
            self._claimed.add(job.job_id)
            self._leased.pop(job.job_id, None)
            self._skips.pop(job.job_id, None)
            self._changed.set()

        async def computed() -> None:
            full = self._slots.free(self._listing) == 0
            await self._settle_batcher.join(job.job_id, slots_are_full=full)

        backend = self.model.backend
        try:
            try:
                container = await self._runner.check(job, self._listing)
            finally:
                barrier.arrive()
            await barrier.opened()
            await backend.check()
            if backend.paused:
                raise Skipped("its backend cannot take work")
            await self._runner.take(job, self._listing, container, claimed, computed)
        except Skipped as skipped:
            self._skip(job, skipped)
        finally:
            self._claimed.discard(job.job_id)
            self._settle_batcher.forget(job.job_id)

    def _skip(self, job: Job, skipped: Skipped) -> None:
        failures = self._skips[job.job_id].failures + 1 if job.job_id in self._skips else 1
        is_brief = skipped.outage or not is_posted(job)
        delay = math.inf if skipped.permanent else retry_delay(failures, outage=is_brief)
        self._skips[job.job_id] = _Skip(
            failures, time.monotonic() + delay, job.expires_at, is_posted(job)
        )
        level = logging.INFO if failures == 1 else logging.DEBUG
        fields = {"job_id": job.job_id, "reason": str(skipped).rstrip(".")}
        log.log(level, "Skipped job %(job_id)s: %(reason)s.", fields)
        self.skipped += 1


class _Barrier:
    """Releases a group in one turn of the event loop, so that its claims share a transaction."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._open = asyncio.Event()

    def arrive(self) -> None:
        self._expected -= 1
        if self._expected == 0:
            self._open.set()

    async def opened(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GATHER_SECS):
                await self._open.wait()
        self._open.set()
