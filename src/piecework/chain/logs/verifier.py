"""Detects logs that an endpoint left out without an error.

The sink keeps a running checksum of all events with each checkpoint. The verifier reads a range of
blocks again and compares checksums, so it needs no memory of the first reading, even on a restart.

- Every 15 s it rereads unverified blocks, from another endpoint if that can do it soon enough.
- It tests the last of them by `logsBloom`, and reads the receipts of those that match.
- It reads them a third time 5 to 10 minutes later, unless a restart comes first.
- Every 5 minutes it compares a sample with the contracts. A difference rereads all history.

A repair more than 256 checkpoints back starts over. What 0.1.0 indexed counts as verified.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from piecework.chain.abi.events import Event
from piecework.chain.errors import ChainError
from piecework.chain.logs.blooms import events_by_receipts
from piecework.chain.logs.checksums import VerifiedBlock, checksum_of, fullest
from piecework.chain.logs.filter import LogFilter
from piecework.chain.logs.reader import LogReader, RangeRejected
from piecework.chain.logs.reorgs import Forked
from piecework.chain.rpc.blocks import BlockRef, is_canonical
from piecework.chain.rpc.client import Rpc, RpcCaller
from piecework.chain.rpc.retries import with_retries

log = logging.getLogger(__name__)

CrossCheck = Callable[[bool], Awaitable[str | None]]
"""Says where a sink differs from the contracts' own state. The argument asks for thoroughness."""

ROUNDS_BETWEEN_LATE_READINGS = 20
# Each costs a request. A round covers every block of a chain that makes one a second.
_BLOCKS_BY_BLOOM, _BLOCKS_BY_BLOOM_FOR_A_GAP = 16, 64
_SHORT_READINGS_TOLERATED = 3
MOST_KEPT = 20_000
# A spare on a free plan may take days over a history that the first endpoint reads in minutes.
MOST_RANGES_FROM_A_SPARE = 20_000
_BETWEEN_FULL_READINGS = 86_400.0


class Reading(NamedTuple):
    source: RpcCaller
    blocks: range
    checksum: int
    events: list[Event]
    """The last of them, if they are too many to hold."""

    @property
    def is_whole(self) -> bool:
        return checksum_of(self.events) == self.checksum


class ChecksumStore(Protocol):
    async def checkpoints(self) -> list[BlockRef]:
        """Return the ends of recent runs of blocks, newest first. The first is the cursor."""

    async def checksum_at(self, block: int) -> int | None:
        """Return the checksum of all events up to that checkpoint, if it is still kept."""

    async def last_verified(self) -> VerifiedBlock | None:
        """Return the last verified block. A rollback lowers it to its checkpoint."""

    async def mark_verified(self, mark: VerifiedBlock) -> None: ...


@dataclass
class _BlockRange:
    """The blocks after `start`, or from the first, up to `end`."""

    start: VerifiedBlock | None = None
    end: VerifiedBlock | None = None
    end_hash: str = ""
    attempts: int = 0
    short_readings: int = 0


class LogVerifier:
    """Reads each block again after `after` seconds or more, and once more much later."""

    def __init__(
        self,
        rpc: Rpc,
        log_filter: LogFilter,
        sink: ChecksumStore,
        on_missed: Callable[[Reading], None],
        *,
        start_block: int,
        after: float,
        cross_check: CrossCheck | None,
    ) -> None:
        self.caught_up = asyncio.Event()
        """Set by the follower, whose own reading comes first."""
        self._rpc = rpc
        self._filter = log_filter
        self._sink = sink
        self._on_missed = on_missed
        self._start_block = start_block
        self._after = after
        self._cross_check = cross_check
        self._readers: dict[RpcCaller, LogReader] = {}
        self._soon, self._late = _BlockRange(), _BlockRange()
        self._no_rollback = asyncio.Lock()
        self._read_in_full_at = -math.inf

    @property
    def block(self) -> int | None:
        return None if self._soon.start is None else self._soon.start.block

    async def run(self) -> None:
        async with self._no_rollback:
            self._soon.start = self._late.start = await self._sink.last_verified()
        await self.caught_up.wait()
        await self._extend(self._late)
        while True:
            for _ in range(ROUNDS_BETWEEN_LATE_READINGS):
                await self.caught_up.wait()
                await self._extend(self._soon)
                await asyncio.sleep(self._after)
                await self._check(self._soon)
            await self._look_for_differences()
            await self._check(self._late)
            await self._extend(self._late)

    @asynccontextmanager
    async def rolling_back(self, to: BlockRef | None) -> AsyncIterator[None]:
        async with self._no_rollback:
            yield
            last = -1 if to is None else to.number
            checksum = await self._sink.checksum_at(last)
            for span in (self._soon, self._late):
                if span.end is not None and span.end.block > last:
                    span.end = None
                if span.start is not None and span.start.block > last:
                    span.start = None if checksum is None else VerifiedBlock(last, checksum)

    async def second_reading(self, upto: BlockRef) -> list[Event]:
        """Return what can be found of the events that are not verified yet."""
        with suppress(ChainError):
            return (await self._read(self._soon, upto, _BLOCKS_BY_BLOOM_FOR_A_GAP)).events
        return []

    async def reread(self, since: VerifiedBlock | None, attempt: int = 0) -> int | None:
        """Read the blocks after `since` again now, and report any logs that the sink lacks.

        Returns by how much this reading's checksum is above the sink's, or None without a reading.
        The caller must roll nothing back meanwhile.
        """
        span = _BlockRange(since, attempts=attempt)
        await self._extend(span)
        if (end := span.end) is None:
            return None
        try:
            reading, applied = await self._compare(span, end, _BLOCKS_BY_BLOOM)
        except ChainError as error:
            log.debug("The logs could not be read again. %s", error)
            return None
        if reading.checksum > applied:
            self._on_missed(reading)
        return reading.checksum - applied

    async def _compare(
        self, span: _BlockRange, end: VerifiedBlock, by_bloom: int
    ) -> tuple[Reading, int]:
        """Return a new reading of the span, and the checksum of what the sink has of it."""
        applied = end.checksum - (0 if span.start is None else span.start.checksum)
        reading = await self._read(span, BlockRef(end.block, span.end_hash), by_bloom)
        if reading.checksum > applied:
            await self._require_our_fork(reading.events)
        return reading, applied

    async def _extend(self, span: _BlockRange) -> None:
        async with self._no_rollback:
            for cursor in (await self._sink.checkpoints())[:1]:
                is_new = span.start is None or cursor.number > span.start.block
                if is_new and (checksum := await self._sink.checksum_at(cursor.number)) is not None:
                    span.end, span.end_hash = VerifiedBlock(cursor.number, checksum), cursor.hash

    async def _check(self, span: _BlockRange) -> None:
        if (end := span.end) is None:
            return
        by_bloom = _BLOCKS_BY_BLOOM if span is self._soon else 0
        try:
            reading, applied = await self._compare(span, end, by_bloom)
        except ChainError as error:
            log.debug("Log verification is postponed. %s", error)
            span.attempts += 1
            return
        async with self._no_rollback:
            if span.end is not end:
                return  # It was rolled back meanwhile.
            if reading.checksum > applied:
                self._on_missed(reading)
            elif reading.checksum < applied and span.short_readings < _SHORT_READINGS_TOLERATED:
                # This reading is the one that lacks something, so it shows nothing.
                span.short_readings += 1
                span.attempts += 1
            else:
                if span is self._soon:
                    await self._sink.mark_verified(end)
                span.start, span.end = end, None
                span.attempts = span.short_readings = 0

    async def _look_for_differences(self) -> None:
        """Cross-check the state. A difference names no block, so all are read again."""
        now = time.monotonic()
        if self._cross_check is None or now - self._read_in_full_at < _BETWEEN_FULL_READINGS:
            return
        with suppress(ChainError):
            if difference := await self._cross_check(False):
                log.warning("%s All logs are being read again.", difference)
                self._late.start, self._read_in_full_at = None, now
                await self._extend(self._late)

    async def _read(self, span: _BlockRange, upto: BlockRef, by_bloom: int) -> Reading:
        """Read a range again. The last `by_bloom` blocks are read from their receipts too."""
        spare = self._rpc.spare() if span.attempts % 2 == 0 else None
        source = spare or self._rpc.current
        reader = self._readers.setdefault(source, LogReader(source, self._filter))
        first = self._start_block if span.start is None else span.start.block + 1
        blocks = range(first, upto.number + 1)
        await _require(source, upto)
        checksum, kept = 0, list[Event]()
        while first <= upto.number:
            last = min(upto.number, first + reader.span - 1)
            try:
                events = await with_retries(
                    partial(reader.in_range, first, last), (RangeRejected, Forked)
                )
            except RangeRejected:
                if spare and blocks.stop - first > reader.span * MOST_RANGES_FROM_A_SPARE:
                    raise
                continue
            checksum, kept = checksum + checksum_of(events), (kept + events)[-MOST_KEPT:]
            first = last + 1

        oldest = kept[0].block + 1 if len(kept) == MOST_KEPT else blocks.start
        found = []
        for number in range(max(oldest, blocks.stop - by_bloom), blocks.stop):
            found += await events_by_receipts(source, self._filter, number)
        events = fullest(kept, found)
        await _require(source, upto)
        return Reading(source, blocks, checksum + checksum_of(events) - checksum_of(kept), events)

    async def _require_our_fork(self, events: list[Event]) -> None:
        """Raise Forked for logs of an orphaned block, which an endpoint may still serve."""
        for block in sorted({BlockRef(event.block, event.block_hash) for event in events}):
            await with_retries(partial(_require, self._rpc, block), (Forked,))


async def _require(source: RpcCaller, block: BlockRef) -> None:
    if not await is_canonical(source, block):
        raise Forked(f"The RPC endpoint does not have the block {block.number} that was applied.")
