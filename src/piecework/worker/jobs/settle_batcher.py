"""Holds results under load, so that they are settled in one transaction.

A batch's fixed gas is shared by its lines. Results that are settled as they come make small
batches, and free their slots a few at a time, which makes the next claims small too. So a busy
worker holds a result while more keep coming. With no other job running, nothing is held.
"""

import asyncio

from piecework.protocol.jobs import MAX_BATCH_LINES

# This many running jobs count as load, however many slots are free.
BUSY_JOBS = 16
# Results are flushed once none has joined for LULL_SECS, or the first has waited LONGEST_SECS.
LULL_SECS = 0.5
LONGEST_SECS = 4.0


class SettleBatcher:
    """One model's jobs, from when they get a slot until their results are ready to settle."""

    def __init__(self) -> None:
        self._running: set[str] = set()
        self._held = 0
        self._flushed = asyncio.Event()
        self._flush_by = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def expect(self, job_id: str) -> None:
        self._running.add(job_id)

    def forget(self, job_id: str) -> None:
        self._running.discard(job_id)
        if not self._running:
            self._flush()

    async def join(self, job_id: str, *, slots_are_full: bool) -> None:
        """Wait until the job's result should be settled."""
        loop, flushed = asyncio.get_running_loop(), self._flushed
        busy = slots_are_full or self._held > 0 or len(self._running) >= BUSY_JOBS
        self._running.discard(job_id)
        self._held += 1
        if self._held == 1:
            self._flush_by = loop.time() + LONGEST_SECS
        if busy and self._running and self._held < MAX_BATCH_LINES:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_at(min(loop.time() + LULL_SECS, self._flush_by), self._flush)
        else:
            self._flush()
        await flushed.wait()

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._flushed.set()
        self._held, self._flushed, self._timer = 0, asyncio.Event(), None
