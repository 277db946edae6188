"""Evicts unpaid blobs: after their grace period, when space is short, or in a purge."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from piecework.node.blobs.cleanup import eviction_queries
from piecework.node.blobs.cleanup.eviction_queries import EvictionRule, StoragePricing
from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings

log = logging.getLogger(__name__)

_DAY = 86_400
_ALL = 2**63


class Evicted(NamedTuple):
    wallet: str
    blobs: int
    size: int


class Evictor:
    """Drop unpaid blobs' records. Their files go to the trash."""

    def __init__(self, database: Database, settings: NodeSettings, decimals: int) -> None:
        retention = settings.retention_days * _DAY
        self.pricing = StoragePricing(settings.stored_bytes_per_token, decimals, retention)
        self.confirmed: Callable[[], Awaitable[Moment | None]] = _no_block
        """Reads the newest confirmed block. None while the index cannot say what jobs need."""
        self._grace = settings.unpaid_retention_days * _DAY
        self._database = database

    async def evict_overdue(self, wall: int) -> None:
        """Drop the unpaid blobs whose grace is over."""
        if confirmed := await self.confirmed():
            now = replace(confirmed, wall=wall)
            await self.evict_and_log(EvictionRule(wall - self._grace), now, None, _ALL)

    async def evict_and_log(
        self, rule: EvictionRule, now: Moment, wallet: str | None, enough: int
    ) -> bool:
        """Evict and log it. Return whether any blob went."""
        evicted = [some async for some in self.evict(rule, now, wallet=wallet, enough=enough)]
        for owner, count, size in evicted:
            log.info("Evicted %d unpaid blob(s) of %s, with %d bytes.", count, owner, size)
        return bool(evicted)

    async def evict(
        self,
        rule: EvictionRule,
        now: Moment,
        *,
        wallet: str | None = None,
        enough: int = _ALL,
        dry_run: bool = False,
    ) -> AsyncIterator[Evicted]:
        """Evict `enough` bytes, from the wallet with most unpaid first, and yield each step."""
        database = self._database
        unpaid = await database.search(
            eviction_queries.unpaid_bytes, self.pricing, now.wall, wallet
        )
        for owner, left in unpaid.items():
            after = None
            while (wanted := min(left, enough)) > 0:
                asked = (self.pricing, rule, now, owner, wanted, after)
                # Most pages have nothing to take, and must not hold up the one writer.
                page = await database.search(eviction_queries.find, *asked)
                if page.blobs and not dry_run:
                    page = await database.write(eviction_queries.find, *asked, drop=True)
                if page.blobs:
                    yield Evicted(owner, len(page.blobs), page.size)
                left, enough = left - page.size, enough - page.size
                if (after := page.next) is None:
                    break


async def _no_block() -> None:
    return None
