"""Runs the cleanup of blobs against the index, which knows what jobs still need."""

import time
from collections.abc import Awaitable, Callable

from piecework.chain.errors import ChainError
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import ChainClock
from piecework.chain.rpc.confirmations import Confirmations
from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.blobs.service import Blobs
from piecework.node.blobs.store.base import BlobsUnavailable
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.index_view import IndexView


async def collect_garbage(
    blobs: Blobs,
    index: IndexView,
    sync: SyncStatus,
    clock: ChainClock,
    catch_up: Callable[[], Awaitable[object]],
    wall: int | None = None,
) -> None:
    """Evict and delete what is due. An index that is behind may not know of a job, so it waits."""
    if not sync.status.ready:
        return
    wall = wall or int(time.time())
    try:
        chain = await clock.now()
        await catch_up()
        await blobs.evictor.evict_overdue(wall)
        await blobs.collect(Moment(wall, chain, index.block))
    except ChainError:
        pass
    except BlobsUnavailable as error:
        blobs.log_failure(error)


async def last_confirmed(
    index: IndexView, sync: SyncStatus, confirmations: Confirmations, rpc: Rpc
) -> Moment | None:
    """Return the newest block that is both indexed and confirmed, with its time."""
    block = index.block
    if not sync.status.ready:
        return None
    try:
        if await confirmations.confirmations() > 1:
            block = min(block, await confirmations.height())
        return Moment(int(time.time()), (await get_header(rpc, block)).timestamp, block)
    except ChainError:
        return None
