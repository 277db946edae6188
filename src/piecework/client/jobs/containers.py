"""Uploads a waiting job's container again if the node has lost it, as after a restore."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from piecework.nodeapi import NodeClient, NotFound
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import cid_of
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES
from piecework.runtime.retry import Backoff

# A caller may submit many jobs and wait for none. The newest container is kept whatever its size.
MAX_KEPT_BYTES = 64 * 2**20
_UPLOADS_AT_ONCE = 4

Loader = Callable[[], bytes]


class ContainerCache:
    """The containers of this client's jobs that have not been seen to end."""

    def __init__(self, node: NodeClient, patience: float) -> None:
        self._node = node
        self._first_pause = min(max(patience / 8, 0.5), 15)
        self._kept: dict[str, bytes] = {}
        self._kept_bytes = 0
        self._uploading = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    def keep(self, job_id: str, container: bytes) -> None:
        self.forget(job_id)
        while self._kept and self._kept_bytes + len(container) > MAX_KEPT_BYTES:
            self.forget(next(iter(self._kept)))
        self._kept[job_id] = container
        self._kept_bytes += len(container)

    def forget(self, job_id: str) -> None:
        self._kept_bytes -= len(self._kept.pop(job_id, b""))

    @asynccontextmanager
    async def available(
        self, job_id: str, load: Loader | None = None, *, check_now: bool = False
    ) -> AsyncIterator[None]:
        """Keep the job's container on the node meanwhile. `load` replaces the copy in memory."""
        if load is not None:
            self.forget(job_id)
        checking = asyncio.create_task(
            self._check(load or (lambda: self._kept.get(job_id, b"")), check_now)
        )
        try:
            yield
        finally:
            checking.cancel()

    async def _check(self, load: Loader, check_now: bool) -> None:
        pauses = Backoff(self._first_pause, 4 * self._first_pause).delays()
        await asyncio.sleep(0 if check_now else next(pauses))
        if (cid := _cid_of_loaded(load)) is None:
            return
        while True:
            # `ResponseTooLarge` shows that the node has it. The wait itself reports an outage.
            with suppress(PieceworkError):
                try:
                    await self._node.download(cid, max_bytes=MAX_SMALL_BLOB_BYTES)
                except NotFound:
                    async with self._uploading:
                        if container := load():
                            await self._node.upload(container, "input")
            await asyncio.sleep(next(pauses))


def _cid_of_loaded(load: Loader) -> str | None:
    return cid_of(container) if (container := load()) else None
