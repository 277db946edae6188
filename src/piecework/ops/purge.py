"""Deletes unpaid blobs, for `piecework purge`. It is safe beside a running node."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.node.blobs.cleanup import retention
from piecework.node.blobs.cleanup.eviction_queries import EvictionRule
from piecework.node.blobs.cleanup.evictor import Evicted
from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.blobs.opening import open_blobs
from piecework.node.blobs.pairing.deletion_claim import MAY_BE_A_COPY
from piecework.node.db.database import Database, StoreError, known_revisions, revision_of
from piecework.node.settings import NodeSettings
from piecework.ops.doctor.storage import existing_database

INDEX_WAIT_SECS = 20


async def purge(
    deployment: Deployment,
    settings: NodeSettings,
    folder: Path,
    advance: Callable[[int], None],
    *,
    confirmations: int | None,
    wallet: str | None,
    tasks: bool,
    dry_run: bool,
) -> list[Evicted]:
    """Delete the unpaid blobs that nothing needs, and return how much each wallet has lost."""
    if (url := existing_database(settings, folder)) is None:
        raise StoreError(f"There is no database in {folder}. Give the node's --dir or --database.")
    with closing(Database(url)) as database:
        if await database.read(revision_of) != known_revisions()[0]:
            raise StoreError("Start a node of this release on the database first, to migrate it.")
        await database.open(deployment.chain_id, deployment.contracts.job_registry)
        async with Rpc.of(deployment) as rpc:
            decimals = await Contracts(rpc, deployment).usdc.read("decimals")
            finality = Confirmations(rpc, deployment.chain_id, confirmations)
            confirmed = await get_header(rpc, await finality.height())
        await _wait_for_index(database, confirmed.number)
        as_paired = settings.model_copy(update={"adopt_blobs": False})
        blobs = await open_blobs(as_paired, folder, database, decimals)
        if not await blobs.deletion_guard.may_delete():
            raise StoreError(MAY_BE_A_COPY.format(store=blobs.files.name))

        now = Moment(int(time.time()), confirmed.timestamp, confirmed.number)
        rule = EvictionRule(now.wall, takes_tasks=tasks, breaks_promises=True)
        purged: dict[str, Evicted] = {}
        async for some in blobs.evictor.evict(rule, now, wallet=wallet, dry_run=dry_run):
            owner, count, size = purged.get(some.wallet, (some.wallet, 0, 0))
            purged[owner] = Evicted(owner, count + some.blobs, size + some.size)
            advance(some.blobs)
        if not dry_run:
            await blobs.empty_trash(now.wall)
    return list(purged.values())


async def _wait_for_index(database: Database, block: int) -> None:
    deadline = time.monotonic() + INDEX_WAIT_SECS
    while not await database.read(retention.has_reached, block):
        if time.monotonic() >= deadline:
            raise StoreError(
                f"The index has not reached block {block}, so it may not know of a job that needs "
                "a blob. Start the node, and let it catch up."
            )
        await asyncio.sleep(0.2)
