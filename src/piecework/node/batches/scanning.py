"""Reads a batch's file, and quarantines one that crashes the process.

Each read is counted in the database before it starts, and the count is cleared when it ends.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import IO, TypeVar

from piecework.node.batches import batch_queries
from piecework.node.batches.batch_queries import BatchRow
from piecework.node.blobs.service import Blobs
from piecework.node.cluster.election import LeaderTerm
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")

# One may be chance, such as a power cut.
MAX_FAILED_READS = 2
QUARANTINED = "The node failed twice while it read this file, and has set it aside."


class InputLost(Exception):
    """The batch's file is no longer as it was uploaded, or is not safe to read."""


class InputReader:
    """Reads batches' files during one term of one leader."""

    def __init__(self, blobs: Blobs, term: LeaderTerm) -> None:
        self._blobs = blobs
        self._term = term
        self._one_suspect = asyncio.Lock()

    async def scan(self, batch: BatchRow, reader: Callable[[IO[bytes]], T]) -> T | None:
        """Return what `reader` makes of the file, or None if it is gone. Raises `InputLost`."""
        failed = (await self._term.read(batch_queries.by_id, batch.id)).failed_reads
        if failed >= MAX_FAILED_READS:
            log.error("Batch %s is quarantined: reading its file failed twice.", batch.id)
            raise InputLost(QUARANTINED)
        # Files that were being read at one crash take turns, so that the next blames only one.
        async with self._one_suspect if failed else nullcontext():
            try:
                await self._count(batch, failed + 1)
                found = await self._blobs.scan(batch.input_cid, reader)
            except (ApiError, asyncio.CancelledError):
                # An outage or a shutdown. A leader that froze past its lease can no longer write.
                with suppress(DatabaseUnavailable):
                    await self._count(batch, failed)
                raise
            await self._count(batch, 0)
        return found

    async def _count(self, batch: BatchRow, failed_reads: int) -> None:
        await self._term.write(batch_queries.change, batch.id, failed_reads=failed_reads)
