"""Taking in one model's jobs: the long poll, the slots, and the jobs that are skipped."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from piecework.nodeapi import NodeClient, NodeError, backoff
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.jobs import Job, Offers
from piecework.worker.models import MAX_SLOTS
from piecework.worker.policy import Listing, retry_delay
from piecework.worker.runner import Runner, Skipped
from piecework.worker.settle_batcher import SettleBatcher

log = logging.getLogger("piecework.worker")

POLL_SECS = 20
# Offers that came together are claimed together, unless one takes this long to fetch.
GATHER_SECS = 1
IDLE_ANSWER_PAUSE = 0.25
FAREWELL_SECS = 1


class Slots:
    """The jobs in hand, over all models, against the provider's capacity on chain."""

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._capacity = 0
        self.watchers: list[Callable[[], None]] = []
        self.jobs: dict[str, asyncio.Task[None]] = {}
        self._tasks = tasks
        self._models: dict[str, int] = {}

    def room(self, listing: Listing) -> int:
        model = listing.model
        if model.backend.paused:
            return 0
        used = list(self._models.values()).count(listing.model_id) + model.backend.abandoned
        return max(0, min(model.slots - used, self._capacity - len(self.jobs)))

    def fill(self, job_id: str, model_id: int, work: Coroutine[Any, Any, None]) -> None:
        self._models[job_id] = model_id
        self.jobs[job_id] = self._tasks.create_task(work)
        self.jobs[job_id].add_done_callback(lambda _: self._empty(job_id))

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed()

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _empty(self, job_id: str) -> None:
        del self.jobs[job_id], self._models[job_id]
        self._changed()


@dataclass(frozen=True)
class _Skip:
    failures: int
    retry_at: float
    expires_at: int


class Intake:
    def __init__(self, link: NodeClient, runner: Runner, slots: Slots, listing: Listing) -> None:
        self.live = asyncio.Event()
        self.failing = False
        self.skipped = 0
        self.model = listing.model
        self._link = link
        self._runner = runner
        self._slots = slots
        self._listing = listing
        self._leased: dict[str, Job] = {}
        self._claimed: set[str] = set()
        self._skips: dict[str, _Skip] = {}
        self._convoy = SettleBatcher()
        self._cursor = 0
        self._changed = asyncio.Event()
        slots.watchers.append(self._changed.set)
        listing.model.backend.on_change = self._changed.set

    @property
    def waiting(self) -> int:
        """The jobs that the node has offered and that have no slot."""
        return len(self._leased.keys() - self._slots.jobs.keys())

    async def run(self) -> None:
        """Until it is cancelled, or this key is no longer a provider's."""
        pauses = backoff(most=2)
        while True:
            try:
                await self._poll_once(POLL_SECS if self.live.is_set() and not self.failing else 0)
            except PieceworkError as error:
                forbidden = isinstance(error, NodeError) and error.status == 403
                if forbidden and await self._runner.is_dismissed():
                    raise
                if not self.failing:
                    log.warning("No jobs can be taken, until this passes: %s", error)
                self.failing, self._cursor = True, 0
                await asyncio.sleep(next(pauses))
            else:
                if self.failing:
                    log.info("The node answers again.")
                pauses, self.failing = backoff(most=2), False
                self.live.set()
                await self._sit_out_pause()

    async def leave(self) -> None:
        """Tell the node that no slot is free, so that clients choose another provider."""
        with suppress(PieceworkError, TimeoutError):
            async with asyncio.timeout(FAREWELL_SECS):
                await self._poll(free=0, wait_secs=0)

    async def _sit_out_pause(self) -> None:
        """A provider that polls is named to clients, whose orders would only wait."""
        backend = self._listing.model.backend
        if backend.paused:
            await self.leave()
        while backend.paused:
            self._changed.clear()
            await self._changed.wait()

    async def _poll_once(self, wait_secs: float) -> None:
        """Hold one poll open, and start jobs meanwhile. Drop it if its `free` goes out of date."""
        self._start_jobs()
        reported, asked_at = self._free(), time.monotonic()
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
                free, full = self._free(), self._slots.room(self._listing) == 0
                paused = self._listing.model.backend.paused
                if wait_secs and (paused or free > reported or (full and free < reported)):
                    return
        finally:
            poll.cancel()
            await asyncio.gather(poll, return_exceptions=True)

        offers = poll.result()
        known = self._leased.keys() | self._claimed
        self._accept(offers)
        early = time.monotonic() - asked_at < min(1, wait_secs)
        if early and all(job.job_id in known for job in offers.jobs):
            # A node that does not hold the poll, or a twin that keeps ending it, must not spin us.
            await asyncio.sleep(IDLE_ANSWER_PAUSE)

    async def _poll(self, free: int, wait_secs: float) -> Offers:
        listing, decimals = self._listing, self._link.info.decimals
        query: dict[str, str | int | float] = {
            "state": "Open",
            "model": listing.model_id,
            "min_rate_in": format_amount(listing.rate_in, decimals),
            "min_rate_out": format_amount(listing.rate_out, decimals),
            "free": free,
            "limit": MAX_SLOTS,
            "wait_secs": wait_secs,
            "after_lease": self._cursor,
        }
        return await self._link.get(
            "/evm/jobs", Offers, params=query, session=True, held_secs=wait_secs
        )

    def _accept(self, offers: Offers) -> None:
        self._cursor = offers.lease_cursor
        self._leased = {job.job_id: job for job in offers.jobs if job.job_id not in self._claimed}
        self._skips = {
            job_id: skip
            for job_id, skip in self._skips.items()
            if skip.expires_at >= offers.now or job_id in self._leased
        }

    def _free(self) -> int:
        """The node counts leases against `free`, so add those that are not waiting for a slot."""
        idle = sum(job_id in self._slots.jobs or self._resting(job_id) for job_id in self._leased)
        return min(self._slots.room(self._listing) + idle, MAX_SLOTS)

    def _resting(self, job_id: str) -> bool:
        return job_id in self._skips and self._skips[job_id].retry_at > time.monotonic()

    def _until_next_retry(self) -> float:
        due = (self._skips[job_id].retry_at for job_id in self._leased if self._resting(job_id))
        return min(min(due, default=math.inf) - time.monotonic(), POLL_SECS)

    def _start_jobs(self) -> None:
        waiting = [
            job
            for job_id, job in self._leased.items()
            if job_id not in self._slots.jobs and not self._resting(job_id)
        ]
        # Jobs that failed before go last, so that they cannot keep new ones from a slot.
        waiting.sort(key=lambda job: job.job_id in self._skips)
        group = waiting[: self._slots.room(self._listing)]
        gate = _Gate(len(group))
        for job in group:
            self._convoy.expect(job.job_id)
            self._slots.fill(job.job_id, job.model_id, self._take(job, gate))

    async def _take(self, job: Job, gate: "_Gate") -> None:
        def claimed() -> None:
            self._claimed.add(job.job_id)
            self._leased.pop(job.job_id, None)
            self._skips.pop(job.job_id, None)
            self._changed.set()

        async def computed() -> None:
            await self._convoy.join(job.job_id, slots_are_full=self._slots.room(self._listing) == 0)

        backend = self._listing.model.backend
        try:
            try:
                container = await self._runner.check(job, self._listing)
            finally:
                gate.arrive()
            await gate.opened()
            await backend.check()
            if backend.paused:
                raise Skipped("its back end cannot take work")
            await self._runner.take(job, self._listing, container, claimed, computed)
        except Skipped as skipped:
            self._skip(job, skipped)
        finally:
            self._claimed.discard(job.job_id)
            self._convoy.give_up_on(job.job_id)

    def _skip(self, job: Job, skipped: Skipped) -> None:
        failures = self._skips[job.job_id].failures + 1 if job.job_id in self._skips else 1
        delay = math.inf if skipped.for_good else retry_delay(failures, outage=skipped.outage)
        self._skips[job.job_id] = _Skip(failures, time.monotonic() + delay, job.expires_at)
        level = logging.INFO if failures == 1 else logging.DEBUG
        fields = {"job_id": job.job_id, "reason": str(skipped).rstrip(".")}
        log.log(level, "Skipped job %(job_id)s: %(reason)s.", fields)
        self.skipped += 1


class _Gate:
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
