"""Watches the store, so that the node is not ready while it is full, fails or hangs."""

import asyncio
from contextlib import suppress

from piecework.node.blobs.service import Blobs
from piecework.node.blobs.store.base import BlobsUnavailable
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.health import HealthProblem

PROBE_EVERY_SECS = 2
FULL = HealthProblem(
    "storage_full",
    "The node has no space for new payloads. Its operator must free disk space, raise "
    "PIECEWORK_MAX_STORED_BYTES or run `piecework purge`.",
)
UNAVAILABLE = HealthProblem(
    "storage_unavailable", "The node's blob store fails or does not respond. Its log says why."
)


class StoreHealth:
    def __init__(self, blobs: Blobs, timeout: float) -> None:
        self._blobs = blobs
        self._timeout = timeout
        self._is_full = self._is_unavailable = False

    def problems(self) -> list[HealthProblem]:
        return [UNAVAILABLE] * self._is_unavailable + [FULL] * self._is_full

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                # One at a time, and never given up: a disk that hangs would keep each one's thread.
                probe = tasks.create_task(self._probe())
                if not (await asyncio.wait([probe], timeout=self._timeout))[0]:
                    self._fail(BlobsUnavailable(f"{self._blobs.files.name} does not respond."))
                await probe
                await asyncio.sleep(PROBE_EVERY_SECS)

    async def _probe(self) -> None:
        try:
            with suppress(DatabaseUnavailable):  # which is a cause of its own
                self._is_full = await self._blobs.enforcer.is_full()
            await self._blobs.probe()
            self._is_unavailable = False
        except BlobsUnavailable as error:
            self._fail(error)

    def _fail(self, error: BlobsUnavailable) -> None:
        self._is_unavailable = True
        self._blobs.log_failure(error)
