"""Under load, results leave together.

A batch's fixed gas is shared by its lines. Results that are settled as they come make small
batches, and free their slots a few at a time, which makes the next claims small too. So a busy
worker holds a result while more keep coming. With no other job in hand, nothing is held.
"""

import asyncio

from piecework.protocol.jobs import MAX_BATCH_LINES

# This many jobs in hand are load, however many slots are free.
BUSY_JOBS = 16
# Results leave once none has joined them for this long, or the first has waited the longest time.
LULL_SECS = 0.5
LONGEST_SECS = 4.0


class SettleBatcher:
    """One model's jobs, from when they get a slot until their results are ready to settle."""

    def __init__(self) -> None:
        self._coming: set[str] = set()
        self._held = 0
        self._departure = asyncio.Event()
        self._leaves_by = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def expect(self, job_id: str) -> None:
        self._coming.add(job_id)

    def give_up_on(self, job_id: str) -> None:
        self._coming.discard(job_id)
        if not self._coming:
            self._depart()

    async def join(self, job_id: str, *, slots_are_full: bool) -> None:
        """Returns when the job's result should be settled."""
        loop, departure = asyncio.get_running_loop(), self._departure
        busy = slots_are_full or self._held > 0 or len(self._coming) >= BUSY_JOBS
        self._coming.discard(job_id)
        self._held += 1
        if self._held == 1:
            self._leaves_by = loop.time() + LONGEST_SECS
        if busy and self._coming and self._held < MAX_BATCH_LINES:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_at(min(loop.time() + LULL_SECS, self._leaves_by), self._depart)
        else:
            self._depart()
        await departure.wait()

    def _depart(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._departure.set()
        self._held, self._departure, self._timer = 0, asyncio.Event(), None
