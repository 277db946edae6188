"""Takes every unfinished batch to its end. All that it knows is in the database."""

import asyncio
import logging
import math
import time

from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import ChainError
from piecework.node.app import Node
from piecework.node.batches import batch_queries
from piecework.node.batches.batch_queries import BatchRow
from piecework.node.batches.posting import keep_uploads, post_next
from piecework.node.batches.report import Confirmed, write_report
from piecework.node.batches.scanning import InputLost, InputReader
from piecework.node.cluster.election import LeaderTerm
from piecework.node.cluster.wakeups import Listener
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import ApiError
from piecework.node.market import job_queries
from piecework.protocol.jobs import MAX_BATCH_LINES, State
from piecework.protocol.wire.base import MAX_OPS
from piecework.protocol.wire.batches import LineError
from piecework.protocol.wire.ops import ReclaimOp

log = logging.getLogger(__name__)

# The topic that is signalled when there is a new batch. A batch's own topic is its id.
NEW_BATCH = "new batch"

LINES_AT_ONCE = 8 * MAX_BATCH_LINES
_POSTING_AT_ONCE = 4
_PAUSE_SECS = 1.0
# Between tries to post, while there is no room.
_FIRST_PAUSE_SECS, _LAST_PAUSE_SECS = 0.1, 8.0
_PAUSE_AFTER_FAULT_SECS = 30.0
# How long a batch holds out for room for a full transaction, before it takes what room there is.
_FULL_TRANSACTION_SECS = 60

_CANCELLED = LineError(code="cancelled", message="The batch was cancelled before this was posted.")
_TOO_LATE = LineError(code="order_expired", message="The window ended before this was posted.")


async def run_batches(node: Node, term: LeaderTerm) -> None:
    """Until it is cancelled."""
    posting, scanner = asyncio.Semaphore(_POSTING_AT_ONCE), InputReader(node, term)
    running: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        with node.signals.listen([NEW_BATCH]) as listener:
            while True:
                running = {key: task for key, task in running.items() if not task.done()}
                for batch_id in await node.database.read(batch_queries.unfinished):
                    if batch_id not in running:
                        run = _Run(node, term, batch_id, posting, scanner)
                        running[batch_id] = tasks.create_task(run.run())
                await listener.wait(60)


def lines_to_post(left: int, open_orders: int, limit: int, *, patient: bool) -> int:
    """As many as fit, in whole transactions. A tenth of the limit stays for the owner's others."""
    share = limit - limit // 10
    room = min(share - open_orders, LINES_AT_ONCE)
    if room >= left:
        return left
    whole = room - room % min(MAX_BATCH_LINES, share)
    return max(0, whole if whole or patient else room)


class _Run:
    def __init__(
        self,
        node: Node,
        term: LeaderTerm,
        batch_id: str,
        posting: asyncio.Semaphore,
        scanner: InputReader,
    ) -> None:
        self._node = node
        self._term = term
        self._read, self._write = term.read, term.write
        self._id = batch_id
        self._posting = posting
        self._scanner = scanner
        self._posted_at = time.monotonic()
        self._pause = _FIRST_PAUSE_SECS
        self._ended_upto = 0

    async def run(self) -> None:
        with self._node.signals.listen([self._id]) as listener:
            while (batch := await self._read(batch_queries.by_id, self._id)).finished_at is None:
                try:
                    self._node.require_ready()
                    await self._step(batch, await self._node.clock.now(), listener)
                except (ChainError, DatabaseUnavailable, ApiError):
                    await listener.wait(_PAUSE_SECS)
                except Exception:
                    # It would be taken up again after a restart, so it must not stop the node.
                    log.exception("Batch %s is held up.", self._id)
                    await listener.wait(_PAUSE_AFTER_FAULT_SECS)

    async def _step(self, batch: BatchRow, now: int, listener: Listener) -> None:
        if batch.lines_done < batch.total:
            try:
                moved_on = await self._post_or_give_up(batch, now)
            except InputLost as lost:
                reason = LineError(code="invalid_input_file", message=str(lost))
                await self._write(batch_queries.lose_input, self._id, reason, now)
                return
            if moved_on:
                self._pause = _FIRST_PAUSE_SECS
            elif not await listener.wait(self._pause):
                self._pause = min(2 * self._pause, _LAST_PAUSE_SECS)
            return

        line = await self._read(batch_queries.first_unended, self._id, self._ended_upto, now)
        if line is None and self._ended_upto:
            self._ended_upto = 0  # once more from the top, since a reorg may have undone an ending
        elif line is None or now > batch.expires_at:
            await self._finish(batch, now, listener, in_time=line is None)
        else:
            self._ended_upto = line.line - 1
            await self._watch(line.job_id, batch.expires_at)

    async def _post_or_give_up(self, batch: BatchRow, now: int) -> bool:
        """Whether the batch moved on."""
        # What became of a line that an earlier try left with the relayer is not yet known.
        if await self._read(batch_queries.has_lines_in_flight, self._id):
            return False
        if batch.cut_short == batch_queries.RESTORED:
            # Only the chain can say which lines became jobs, however the batch has ended since.
            await self._node.follower.catch_up()
            return await self._take_next(batch, LINES_AT_ONCE)
        if batch.cancelling_at is not None or now > batch.expires_at:
            reason = _TOO_LATE if batch.cancelling_at is None else _CANCELLED
            await self._write(batch_queries.skip_the_rest, self._id, reason)
            return True
        if batch.in_progress_at is None:
            async with self._posting:
                await keep_uploads(self._node, self._scanner, batch)
            await self._write(batch_queries.change, self._id, in_progress_at=now)

        most = lines_to_post(
            batch.total - batch.lines_done,
            (await self._read(job_queries.commitments, batch.owner, now, ())).orders,
            self._node.settings.max_open_orders,
            patient=time.monotonic() < self._posted_at + _FULL_TRANSACTION_SECS,
        )
        if not most:
            return False
        async with self._posting:
            # The turn may have been long in coming.
            if (await self._read(batch_queries.by_id, self._id)).cancelling_at is not None:
                return True
            return await self._take_next(batch, most)

    async def _take_next(self, batch: BatchRow, most: int) -> bool:
        try:
            return await post_next(self._node, self._term, self._scanner, batch, most)
        finally:
            self._posted_at = time.monotonic()

    async def _watch(self, job_id: str, until: int) -> None:
        """Return once the job may have ended, or the batch's window has."""
        with self._node.signals.listen([job_id]) as listener:
            job = (await self._read(job_queries.by_id, [job_id])).get(job_id)
            if job is None:  # it may yet be posted, as after a reorg, which signals nobody
                await listener.wait(_PAUSE_SECS)
                return
            if State(job.state).ended:
                return
            claimed = job.state == State.CLAIMED
            until = min(until, job.claimed_at + job.sla_secs if claimed else job.expires_at)
            while (now := await self._node.clock.now()) <= until:
                if await listener.wait(_PAUSE_SECS):
                    return
            if claimed and not await self._reclaim_overdue(now):
                await listener.wait(_PAUSE_SECS)

    async def _reclaim_overdue(self, now: int) -> bool:
        """The owner may be away, and an overdue job ends only when somebody asks."""
        overdue = await self._read(batch_queries.overdue_jobs, self._id, now, MAX_OPS)
        answers = await self._node.writes.submit(
            [ReclaimOp(job_id=job_id) for job_id in overdue], None
        )
        return not any(isinstance(answer, ApiError) for answer in answers)

    async def _confirmed(self, now: int, listener: Listener) -> Confirmed:
        """Waits until that takes in the endings without a result that the index has now."""
        node = self._node
        if await node.depth.confirmations() == 1:
            return Confirmed(math.inf, now)
        # An expiry is judged by the next block's time, so that block must be confirmed too.
        next_block = node.block + 1
        if not await self._read(batch_queries.has_unsettled_jobs, self._id):
            return Confirmed(0, 0)
        while (height := await node.depth.height()) < next_block:
            # An idle chain makes no next block, and any that it does make will be later than now.
            if height == next_block - 1 and await node.depth.covers_the_head():
                return Confirmed(height, now)
            await listener.wait(_PAUSE_SECS)
        return Confirmed(height, (await get_header(node.rpc, height)).timestamp)

    async def _finish(
        self, batch: BatchRow, now: int, listener: Listener, *, in_time: bool
    ) -> None:
        node = self._node
        await self._write(batch_queries.change, self._id, finalizing_at=batch.finalizing_at or now)
        confirmed = await self._confirmed(now, listener)
        # The report is read in many steps, and the index must be whole for all of them.
        rollbacks = node.indexer.rollbacks
        await node.follower.catch_up()
        report = await write_report(node, batch, confirmed, all_ended=in_time)
        await node.follower.catch_up()
        if report is None or node.indexer.rollbacks != rollbacks:
            await asyncio.sleep(_PAUSE_SECS)
            return
        keep_until = node.settings.retain_until()
        outcome = "completed" if in_time and batch.cut_short != _TOO_LATE.code else "expired"
        await self._write(batch_queries.finish, self._id, outcome, report, now, keep_until)
