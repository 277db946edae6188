"""What only the leader runs: it follows the chain and sends the transactions for all processes."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from piecework.chain.errors import ChainError
from piecework.chain.logs.follower import Follower
from piecework.chain.tx.journal import JournalError, TxRecord
from piecework.keys.development import reject_development_key
from piecework.keys.wallet import Wallet
from piecework.node.cluster.bus import EventBus
from piecework.node.cluster.sync_status import CaughtUp, LeaderReport, Leading
from piecework.node.db.database import Database
from piecework.node.health import HealthChecks
from piecework.node.indexer.indexer import IndexWriter
from piecework.node.relay import outbox_queries
from piecework.node.relay.sender_pool import SenderPool
from piecework.node.relay.simulation import BatchSimulator


@dataclass
class Leader:
    """The parts of one term. They start with nothing but what the database holds."""

    bus: EventBus
    index_writer: IndexWriter
    follower: Follower
    pool: SenderPool
    simulator: BatchSimulator
    health: HealthChecks
    """The checks of the whole process, and those of this term's parts."""
    catch_up_requests: asyncio.Queue[str] = field(default_factory=asyncio.Queue)

    @property
    def report(self) -> LeaderReport:
        follower, pool = self.follower, self.pool
        return LeaderReport(
            follower.status,
            follower.block_time_ms,
            pool.paused,
            pool.held_back,
            self.health.problems,
        )

    async def run(self, *loops: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run the follower, the senders and `loops`, and serve catch-up requests."""
        async with asyncio.TaskGroup() as tasks:
            for loop in (self.follower.run, self.pool.run, *loops):
                tasks.create_task(loop())
            await self.bus.publish(Leading())
            while True:
                tasks.create_task(self._catch_up(await self.catch_up_requests.get()))

    async def _catch_up(self, request: str) -> None:
        try:
            await self.follower.catch_up()
        except ChainError:
            await self.bus.publish(CaughtUp(request, reached=False))
        else:
            await self.bus.publish(CaughtUp(request, reached=True))


def awaits_block(pool: SenderPool) -> bool:
    """Return whether a sent transaction is expected in the next block."""
    return any(s.unmined and not (s.paused or s.held_back) for s in pool.senders)


async def check_can_lead(database: Database, wallets: Sequence[Wallet], chain_id: int) -> None:
    """Raise if this process could not lead, so that it fails at start and not at a failover."""
    for wallet in wallets:
        reject_development_key(wallet, chain_id)
    records = map(TxRecord.parse, (await database.read(outbox_queries.journal)).values())
    if others := {record.chain_id for record in records} - {chain_id}:
        raise JournalError(f"The transaction journal belongs to chain {min(others)}.")
