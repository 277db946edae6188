"""Turns the follower's events into the index, and wakes the requests that wait on them.

The leader writes the index. Every process, the leader too, learns from the bus what has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from sqlalchemy import Connection

from piecework.chain.abi.events import Event
from piecework.chain.deployment import Addresses
from piecework.chain.logs.checksums import VerifiedBlock, checksum_of
from piecework.chain.logs.follower import MissingHistory
from piecework.chain.rpc.blocks import BlockRef
from piecework.node.catalog import Catalog
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import LeaderTerm
from piecework.node.cluster.wakeups import Wakeups
from piecework.node.db.database import Database
from piecework.node.index_view import BEFORE_GENESIS, IndexView, new_jobs_topic
from piecework.node.indexer import index_queries
from piecework.node.indexer.dispatch import EventRouter
from piecework.node.indexer.handlers import HANDLERS
from piecework.node.indexer.handlers.base import BlockRange, Values
from piecework.node.settings import NodeSettings
from piecework.protocol.channels.signing import ChannelDomains


@dataclass(frozen=True)
class Applied:
    """The index has reached `block`."""

    TOPIC: ClassVar[str] = "Applied"
    block: int
    catalog_events: Sequence[tuple[str, Values]]
    moved: Sequence[str]
    """The jobs that were claimed or ended."""
    models: Sequence[int]
    """The models that have new jobs."""


@dataclass(frozen=True)
class RolledBack:
    """A reorg has removed blocks from the index."""

    TOPIC: ClassVar[str] = "RolledBack"


class IndexUpdater:
    """Keeps this process's IndexView current, from the bus."""

    def __init__(
        self, database: Database, bus: EventBus, wakeups: Wakeups, index: IndexView
    ) -> None:
        self._database = database
        self._bus = bus
        self._wakeups = wakeups
        self._loaded_upto = 0
        self._index = index
        bus.snapshot(self._read, self._restore)
        bus.subscribe(Applied, self._on_applied)
        bus.subscribe(RolledBack, self._on_rolled_back)

    def _read(self, db: Connection) -> tuple[Catalog, int, int]:
        block = next((block for block, _ in index_queries.recent_checkpoints(db)), BEFORE_GENESIS)
        return (
            Catalog.from_history(index_queries.catalog_history(db)),
            block,
            self._bus.last_number(db),
        )

    def _restore(self, state: tuple[Catalog, int, int]) -> None:
        self._index.rollbacks += self._index.block != BEFORE_GENESIS
        self._index.catalog, self._index.block, self._loaded_upto = state
        self._wakeups.send_all()

    def _on_applied(self, applied: Applied, stamp: Stamp) -> None:
        # What was read after a rollback may already hold the blocks that followed it.
        if stamp.number > self._loaded_upto:
            catalog = self._index.catalog.copy() if applied.catalog_events else self._index.catalog
            for name, args in applied.catalog_events:
                catalog.apply(name, args)
            self._index.catalog, self._index.block = catalog, applied.block
        self._wakeups.send(applied.moved)
        self._wakeups.send(map(new_jobs_topic, applied.models))

    async def _on_rolled_back(self, *_: object) -> None:
        self._restore(await self._database.read(self._read))


class IndexWriter:
    """The sink of the leader's log follower, which writes the index."""

    def __init__(
        self,
        term: LeaderTerm,
        index: IndexView,
        settings: NodeSettings,
        addresses: Addresses,
        channel_domains: ChannelDomains | None,
    ) -> None:
        self._router = EventRouter(HANDLERS, addresses)
        self._channel_domains = channel_domains
        self._term = term
        self._index = index
        self._settings = settings

    async def checkpoints(self) -> list[BlockRef]:
        return [BlockRef(*row) for row in await self._term.read(index_queries.recent_checkpoints)]

    async def checksum_at(self, block: int) -> int | None:
        return await self._term.read(index_queries.checksum_at, block)

    async def last_verified(self) -> VerifiedBlock | None:
        return await self._term.read(index_queries.last_verified)

    async def mark_verified(self, mark: VerifiedBlock) -> None:
        await self._term.write(index_queries.mark_verified, mark)

    async def apply(self, events: list[Event], upto: BlockRef) -> None:
        # Readers keep the old catalog until the database has the new one's events.
        blocks = BlockRange(
            upto.number,
            self._settings.retain_until(),
            self._index.catalog.copy(),
            self._channel_domains,
        )
        try:
            handlers = self._router.dispatch(events, blocks)
        except LookupError:
            raise MissingHistory(
                f"The RPC endpoint has left out logs that those up to block {upto.number} need."
            ) from None
        checksum = checksum_of(events)

        def write(db: Connection) -> Applied:
            index_queries.apply(db, handlers, upto, checksum)
            models = list(blocks.models_with_new_jobs)
            return Applied(upto.number, blocks.catalog_events, blocks.changed_jobs, models)

        await self._term.write_and_publish(write)

    async def rollback(self, to: BlockRef | None) -> None:
        def write(db: Connection) -> RolledBack:
            index_queries.roll_back(db, BEFORE_GENESIS if to is None else to.number)
            return RolledBack()

        await self._term.write_and_publish(write)
