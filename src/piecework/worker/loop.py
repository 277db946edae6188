"""An enrolled worker at work: polling, picking up its claimed jobs, and draining."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from itertools import count

from piecework.nodeapi import NodeClient, backoff
from piecework.protocol.errors import PieceworkError
from piecework.protocol.wire.jobs import Jobs
from piecework.runtime.metrics import if_known
from piecework.worker.intake import Intake, Slots
from piecework.worker.ledger import Ledger
from piecework.worker.policy import Listing
from piecework.worker.runner import Runner
from piecework.worker.state import StateFolder

log = logging.getLogger("piecework.worker")

SWEEP_SECS = 30
DRAIN_SECS = 5.0
LAST_RELAY_SECS = 10
PAGE = 1000
# A job that a reorg removed is normally posted again within seconds.
LOST_AFTER_SECS = 600


class WorkerLoop:
    def __init__(
        self,
        link: NodeClient,
        ledger: Ledger,
        state: StateFolder,
        runner: Runner,
        listings: Sequence[Listing],
    ) -> None:
        self._link = link
        self.ledger = ledger
        self._saved = state.jobs
        self.runner = runner
        self._listings = listings
        self.provider_id = listings[0].provider_id
        self._missing_since: dict[str, float] = {}
        self._tasks = asyncio.TaskGroup()
        self.slots = Slots(self._tasks)
        self.intakes = [Intake(link, runner, self.slots, each) for each in listings]

    async def readiness(self) -> str:
        if any(intake.failing for intake in self.intakes):
            return "node_unreachable"
        if (may_claim := await if_known(self.ledger.may_claim(self.provider_id))) is None:
            return "chain_unreachable"
        if any(listing.model.backend.paused for listing in self._listings):
            return "backend_paused"
        return "ready" if may_claim else "not_listed"

    async def work(self, ready: asyncio.Event, stopping: asyncio.Event) -> None:
        """Until `stopping` is set. An expected failure drains first, and a bug does not."""
        slots, intakes = self.slots, self.intakes
        async with self._tasks as tasks:
            taking = tasks.create_task(self._take_jobs(slots, intakes, ready))
            taking.add_done_callback(lambda _: stopping.set())
            await stopping.wait()

            taking.cancel()
            self.runner.wind_down(DRAIN_SECS)
            for intake in intakes:
                tasks.create_task(intake.leave())
            await _drain(slots)
        if not taking.cancelled():
            raise taking.result()

    async def _take_jobs(
        self, slots: Slots, intakes: list[Intake], ready: asyncio.Event
    ) -> Exception:
        """Returns only with what keeps the worker from taking any more."""
        # Jobs from before a restart get their slots ahead of new ones.
        await self._sweep(slots)
        try:
            async with asyncio.TaskGroup() as polls:
                for intake in intakes:
                    polls.create_task(intake.run())
                for intake in intakes:
                    await intake.live.wait()
                names = ", ".join(listing.model.name for listing in self._listings)
                log.info("Serving %s as provider %d.", names, self.provider_id)
                ready.set()
                while True:
                    await asyncio.sleep(SWEEP_SECS)
                    await self._sweep(slots)
        except* PieceworkError as failures:
            failure = failures.exceptions[0]
        return failure

    async def _sweep(self, slots: Slots) -> None:
        """Follow the capacity, and pick up claimed jobs that are not in hand.

        Those are the jobs from before a restart, whose claims may even land after it.
        """
        for attempt, pause in enumerate(backoff()):
            try:
                slots.resize(await self.ledger.capacity(self.provider_id))
                in_hand = set(slots.jobs)
                found = {*await self._claimed_job_ids(), *self._saved.job_ids} - in_hand
                rows = await asyncio.gather(*map(self.ledger.job, found))
                break
            except PieceworkError as error:
                if attempt == 0:
                    log.warning("Claimed jobs cannot be listed, until this passes: %s", error)
                await asyncio.sleep(pause)

        models = {listing.model_id: listing.model for listing in self._listings}
        for row in filter(None, rows):
            if self.runner.holds(row) and row.job_id not in slots.jobs:
                model_id = row.order.model_id
                slots.fill(row.job_id, model_id, self.runner.resume(row, models.get(model_id)))
        ended = [row.job_id for row in rows if row and row.state.ended]
        await asyncio.gather(*map(self.runner.let_go, ended))
        await self._discard_lost(job_id for job_id, row in zip(found, rows, strict=True) if not row)

    async def _discard_lost(self, missing: Iterable[str]) -> None:
        """Jobs that the chain has long been without. One that still comes back is run again."""
        now = time.monotonic()
        self._missing_since = {job_id: self._missing_since.get(job_id, now) for job_id in missing}
        lost = (job_id for job_id, at in self._missing_since.items() if now - at > LOST_AFTER_SECS)
        await asyncio.gather(*map(self._saved.discard, lost))

    async def _claimed_job_ids(self) -> list[str]:
        job_ids: list[str] = []
        query: dict[str, str | int] = {"state": "Claimed", "provider": self.provider_id}
        for offset in count(0, PAGE):
            params = query | {"limit": PAGE, "offset": offset}
            page = (await self._link.get("/evm/jobs", Jobs, params=params)).jobs
            job_ids += [job.job_id for job in page]
            if len(page) < PAGE:
                break
        return job_ids


async def _drain(slots: Slots) -> None:
    if not slots.jobs:
        return
    log.info("Stopping. Jobs that are not done in %g s are handed back.", DRAIN_SECS)
    _, unfinished = await asyncio.wait(slots.jobs.values(), timeout=DRAIN_SECS + LAST_RELAY_SECS)
    if unfinished:
        log.warning(
            "The node could not be told of %d job(s). Start the worker again on the same folder "
            "to end them.",
            len(unfinished),
        )
    for job in unfinished:
        job.cancel()
