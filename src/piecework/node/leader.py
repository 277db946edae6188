"""What one process does for all: it follows the chain, sends the transactions and tidies up."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from piecework.chain.errors import ChainError
from piecework.chain.logs.follower import Follower
from piecework.chain.tx.journal import Journal, JournalError, TxRecord
from piecework.chain.tx.sender import Sender
from piecework.keys.development import reject_development_key
from piecework.node.admission import sponsored_gas_queries
from piecework.node.auth import credentials
from piecework.node.cluster import bus_log
from piecework.node.cluster.bus import KEPT_SECS
from piecework.node.cluster.election import LeaderTerm
from piecework.node.cluster.sync_status import CaughtUp, LeaderReport, Leading
from piecework.node.health import HealthChecks
from piecework.node.indexer import cross_check
from piecework.node.indexer.indexer import IndexWriter
from piecework.node.relay import outbox_queries
from piecework.node.relay.batcher import Batcher
from piecework.node.relay.health import RelayerHealth
from piecework.node.relay.sender_pool import SenderPool
from piecework.node.relay.simulation import BatchSimulator
from piecework.protocol.keys import Wallet

if TYPE_CHECKING:
    from piecework.node.app import Node

_HOUSEKEEPING_SECS = 60
# On a fast chain the last event has its confirmations by then.
_IDLE_AFTER_SECS = 60


class Leader:
    """Lasts for one term, and begins with nothing but what the database holds."""

    def __init__(self, node: "Node", term: LeaderTerm) -> None:
        self._node = node
        self._term = term
        self.health = HealthChecks()
        """For the checks of parts that last one term."""
        self.asked_to_catch_up: asyncio.Queue[str] = asyncio.Queue()
        deployment, local = node.deployment, node.deployment.is_development
        self.index = IndexWriter(term, node.index, node.settings, deployment.contracts)
        self.follower = Follower(
            node.rpc,
            node.contracts,
            self.index,
            start_block=deployment.deployed_block,
            poll_interval=0.1 if local else 1.0,
            development=local,
            idle_after=_IDLE_AFTER_SECS,
            cross_check=partial(cross_check.difference, node.database, node.rpc, node.contracts),
            awaits_block=self._awaits_block,
        )
        self.keyring = SenderPool(node.rpc, term, node.balances)
        self._relayer_health = RelayerHealth(node.reserve, self.keyring, interval=1 if local else 5)
        self.health.watch(self._relayer_health.problems)
        self.previews = BatchSimulator(node.rpc, node.contracts, node.relayer_address)

    @property
    def report(self) -> LeaderReport:
        follower, keyring = self.follower, self.keyring
        problems = self._node.health.problems + self.health.problems
        return LeaderReport(
            follower.status, follower.block_time_ms, keyring.paused, keyring.held_back, problems
        )

    async def run(self) -> None:
        node = self._node
        await self.keyring.load(node.wallets, self._new_sender)
        dispatcher = Batcher(
            self._term,
            node.relayer,
            self.keyring,
            self.previews,
            node.contracts,
            self.follower,
            node.depth,
            node.settings.receipt_timeout_secs,
        )
        async with asyncio.TaskGroup() as tasks:
            for loop in (self.follower.run, self.keyring.run, dispatcher.run, self._keep_house):
                tasks.create_task(loop())
            tasks.create_task(self._relayer_health.run())
            await node.news.publish(Leading())
            while True:
                tasks.create_task(self._catch_up(await self.asked_to_catch_up.get()))

    def _awaits_block(self) -> bool:
        return any(s.unmined and not (s.paused or s.held_back) for s in self.keyring.senders)

    def _new_sender(self, wallet: Wallet, journal: Journal) -> Sender:
        return Sender(self._node.rpc, wallet, self._node.deployment.chain_id, journal)

    async def _catch_up(self, request: str) -> None:
        try:
            await self.follower.catch_up()
        except ChainError:
            await self._node.news.publish(CaughtUp(request, reached=False))
        else:
            await self._node.news.publish(CaughtUp(request, reached=True))

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECS)
            await self._term.write(credentials.remove_expired)
            await self._term.write(sponsored_gas_queries.tidy, int(time.time()))
            if self._node.news.shared:
                await self._term.write(bus_log.prune, KEPT_SECS)
            await self._node.collect_blobs()


async def check_can_lead(node: "Node") -> None:
    """A process that could not lead must say so at its start, and not when it is needed."""
    chain_id = node.deployment.chain_id
    for wallet in node.wallets:
        reject_development_key(wallet, chain_id)
    records = map(TxRecord.parse, (await node.database.read(outbox_queries.journal)).values())
    if others := {record.chain_id for record in records} - {chain_id}:
        raise JournalError(f"The transaction journal belongs to chain {min(others)}.")
