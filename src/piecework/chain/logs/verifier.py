"""Noticing logs that an endpoint left out without an error.

The sink keeps a running tally of all events with each checkpoint. The audit reads a stretch of
blocks again and compares tallies, so it needs no memory of the first reading and outlasts restarts.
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
from piecework.chain.logs.reader import Forked, LogReader, RangeRefused
from piecework.chain.rpc.blocks import BlockRef, find_header
from piecework.chain.rpc.client import Rpc, RpcCaller
from piecework.chain.rpc.retries import with_retries

log = logging.getLogger(__name__)

CrossCheck = Callable[[bool], Awaitable[str | None]]
"""Says where a sink differs from the contracts' own state. The argument asks for thoroughness."""

_ROUNDS_BETWEEN_LATE_READINGS = 20
# Each costs a request. A round covers every block of a chain that makes one a second.
_BLOCKS_BY_BLOOM, _BLOCKS_BY_BLOOM_FOR_A_GAP = 16, 64
_SHORT_READINGS_TOLERATED = 3
_MOST_KEPT = 20_000
# A spare on a free plan may take days over a history that the first endpoint reads in minutes.
_MOST_RANGES_FROM_A_SPARE = 20_000
_BETWEEN_FULL_READINGS = 86_400.0


class Reading(NamedTuple):
    source: RpcCaller
    blocks: range
    tally: int
    events: list[Event]
    """The last of them, if they are too many to hold."""

    @property
    def is_whole(self) -> bool:
        return checksum_of(self.events) == self.tally


class ChecksumStore(Protocol):
    async def checkpoints(self) -> list[BlockRef]:
        """The ends of recent runs of blocks, newest first. The first is the cursor."""

    async def tally_at(self, block: int) -> int | None:
        """`tally_of` everything that was applied up to that checkpoint, if it is still kept."""

    async def audited(self) -> VerifiedBlock | None:
        """What `mark_audited` was last given. A rollback brings it down to its checkpoint."""

    async def mark_audited(self, mark: VerifiedBlock) -> None: ...


@dataclass
class _Stretch:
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
        self._soon, self._late = _Stretch(), _Stretch()
        self._steady = asyncio.Lock()
        self._read_in_full_at = -math.inf

    @property
    def block(self) -> int | None:
        return None if self._soon.start is None else self._soon.start.block

    async def run(self) -> None:
        async with self._steady:
            self._soon.start = self._late.start = await self._sink.audited()
        await self.caught_up.wait()
        await self._extend(self._late)
        while True:
            for _ in range(_ROUNDS_BETWEEN_LATE_READINGS):
                await self.caught_up.wait()
                await self._extend(self._soon)
                await asyncio.sleep(self._after)
                await self._check(self._soon)
            await self._look_for_differences()
            await self._check(self._late)
            await self._extend(self._late)

    @asynccontextmanager
    async def rolling_back(self, to: BlockRef | None) -> AsyncIterator[None]:
        async with self._steady:
            yield
            last = -1 if to is None else to.number
            tally = await self._sink.tally_at(last)
            for stretch in (self._soon, self._late):
                if stretch.end is not None and stretch.end.block > last:
                    stretch.end = None
                if stretch.start is not None and stretch.start.block > last:
                    stretch.start = None if tally is None else VerifiedBlock(last, tally)

    async def second_reading(self, upto: BlockRef) -> list[Event]:
        """What can be found of the events that are not audited yet."""
        with suppress(ChainError):
            return (await self._read(self._soon, upto, _BLOCKS_BY_BLOOM_FOR_A_GAP)).events
        return []

    async def reread(self, since: VerifiedBlock | None, attempt: int = 0) -> int | None:
        """Read the blocks after `since` again now, and report any logs that the sink lacks.

        Returns by how much this reading's tally is above the sink's, or None without a reading.
        The caller must roll nothing back meanwhile.
        """
        stretch = _Stretch(since, attempts=attempt)
        await self._extend(stretch)
        if (end := stretch.end) is None:
            return None
        try:
            reading, applied = await self._compare(stretch, end, _BLOCKS_BY_BLOOM)
        except ChainError as error:
            log.debug("The logs could not be read again. %s", error)
            return None
        if reading.tally > applied:
            self._on_missed(reading)
        return reading.tally - applied

    async def _compare(
        self, stretch: _Stretch, end: VerifiedBlock, by_bloom: int
    ) -> tuple[Reading, int]:
        """Returns a new reading of the stretch, and the tally of what the sink has of it."""
        applied = end.tally - (0 if stretch.start is None else stretch.start.tally)
        reading = await self._read(stretch, BlockRef(end.block, stretch.end_hash), by_bloom)
        if reading.tally > applied:
            await self._require_our_fork(reading.events)
        return reading, applied

    async def _extend(self, stretch: _Stretch) -> None:
        async with self._steady:
            for cursor in (await self._sink.checkpoints())[:1]:
                is_new = stretch.start is None or cursor.number > stretch.start.block
                if is_new and (tally := await self._sink.tally_at(cursor.number)) is not None:
                    stretch.end, stretch.end_hash = VerifiedBlock(cursor.number, tally), cursor.hash

    async def _check(self, stretch: _Stretch) -> None:
        if (end := stretch.end) is None:
            return
        by_bloom = _BLOCKS_BY_BLOOM if stretch is self._soon else 0
        try:
            reading, applied = await self._compare(stretch, end, by_bloom)
        except ChainError as error:
            log.debug("The audit of the logs is put off. %s", error)
            stretch.attempts += 1
            return
        async with self._steady:
            if stretch.end is not end:
                return  # It was rolled back meanwhile.
            if reading.tally > applied:
                self._on_missed(reading)
            elif reading.tally < applied and stretch.short_readings < _SHORT_READINGS_TOLERATED:
                # This reading is the one that lacks something, so it shows nothing.
                stretch.short_readings += 1
                stretch.attempts += 1
            else:
                if stretch is self._soon:
                    await self._sink.mark_audited(end)
                stretch.start, stretch.end = end, None
                stretch.attempts = stretch.short_readings = 0

    async def _look_for_differences(self) -> None:
        """A difference does not say which block is at fault, so the late reading takes them all."""
        now = time.monotonic()
        if self._cross_check is None or now - self._read_in_full_at < _BETWEEN_FULL_READINGS:
            return
        with suppress(ChainError):
            if difference := await self._cross_check(False):
                log.warning("%s All logs are being read again.", difference)
                self._late.start, self._read_in_full_at = None, now
                await self._extend(self._late)

    async def _read(self, stretch: _Stretch, upto: BlockRef, by_bloom: int) -> Reading:
        """The last `by_bloom` blocks are read by their receipts too."""
        spare = self._rpc.spare() if stretch.attempts % 2 == 0 else None
        source = spare or self._rpc.current
        reader = self._readers.setdefault(source, LogReader(source, self._filter))
        first = self._start_block if stretch.start is None else stretch.start.block + 1
        blocks = range(first, upto.number + 1)
        await _require(source, upto)
        tally, kept = 0, list[Event]()
        while first <= upto.number:
            last = min(upto.number, first + reader.span - 1)
            try:
                events = await with_retries(
                    partial(reader.in_range, first, last), (RangeRefused, Forked)
                )
            except RangeRefused:
                if spare and blocks.stop - first > reader.span * _MOST_RANGES_FROM_A_SPARE:
                    raise
                continue
            tally, kept = tally + checksum_of(events), (kept + events)[-_MOST_KEPT:]
            first = last + 1

        oldest = kept[0].block + 1 if len(kept) == _MOST_KEPT else blocks.start
        found = []
        for number in range(max(oldest, blocks.stop - by_bloom), blocks.stop):
            found += await events_by_receipts(source, self._filter, number)
        events = fullest(kept, found)
        await _require(source, upto)
        return Reading(source, blocks, tally + checksum_of(events) - checksum_of(kept), events)

    async def _require_our_fork(self, events: list[Event]) -> None:
        """An endpoint can go on serving the logs of a block that a reorg has removed."""
        for block in sorted({BlockRef(event.block, event.block_hash) for event in events}):
            await with_retries(partial(_require, self._rpc, block), (Forked,))


async def _require(source: RpcCaller, block: BlockRef) -> None:
    header = await find_header(source, block.number)
    if header is None or header.ref != block:
        raise Forked(f"The RPC endpoint does not have the block {block.number} that was applied.")
