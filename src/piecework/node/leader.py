"""What one process does for all: it follows the chain, sends the transactions and tidies up."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from piecework.chain.dev_keys import refuse_development_key
from piecework.chain.follower import Follower
from piecework.chain.journal import Journal, JournalError, Record
from piecework.chain.rpc import ChainError
from piecework.chain.sender import Sender
from piecework.node import cross_check
from piecework.node.cluster.election import Term
from piecework.node.cluster.following import CaughtUp, Leading, Report
from piecework.node.cluster.news import KEPT_SECS
from piecework.node.health import Health
from piecework.node.indexer import IndexWriter
from piecework.node.relay.dispatcher import Dispatcher
from piecework.node.relay.health import RelayerHealth
from piecework.node.relay.keyring import Keyring
from piecework.node.relay.previews import Previews
from piecework.node.store import advances, credentials, news, outbox
from piecework.protocol.keys import Wallet

if TYPE_CHECKING:
    from piecework.node.node import Node

_HOUSEKEEPING_SECS = 60
# On a fast chain the last event has its confirmations by then.
_IDLE_AFTER_SECS = 60


class Leader:
    """Lasts for one term, and begins with nothing but what the database holds."""

    def __init__(self, node: "Node", term: Term) -> None:
        self._node = node
        self._term = term
        self.health = Health()
        """For the checks of parts that last one term."""
        self.asked_to_catch_up: asyncio.Queue[str] = asyncio.Queue()
        deployment, local = node.deployment, node.deployment.is_development
        self.index = IndexWriter(term, node.indexer, node.settings, deployment.contracts)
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
        self.keyring = Keyring(node.rpc, term, node.balances)
        self._relayer_health = RelayerHealth(node.reserve, self.keyring, interval=1 if local else 5)
        self.health.watch(self._relayer_health.problems)
        self.previews = Previews(node.rpc, node.contracts, node.relayer, node.relayer_address)

    @property
    def report(self) -> Report:
        follower, keyring = self.follower, self.keyring
        problems = self._node.health.problems + self.health.problems
        return Report(
            follower.status, follower.block_time_ms, keyring.paused, keyring.held_back, problems
        )

    async def run(self) -> None:
        node = self._node
        await self.keyring.load(node.wallets, self._new_sender)
        dispatcher = Dispatcher(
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
            await node.news.tell(Leading())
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
            await self._node.news.tell(CaughtUp(request, reached=False))
        else:
            await self._node.news.tell(CaughtUp(request, reached=True))

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECS)
            await self._term.write(credentials.remove_expired)
            await self._term.write(advances.tidy, int(time.time()))
            if self._node.news.shared:
                await self._term.write(news.prune, KEPT_SECS)
            await self._node.collect_blobs()


async def check_can_lead(node: "Node") -> None:
    """A process that could not lead must say so at its start, and not when it is needed."""
    chain_id = node.deployment.chain_id
    for wallet in node.wallets:
        refuse_development_key(wallet, chain_id)
    records = map(Record.parse, (await node.database.read(outbox.journal)).values())
    if others := {record.chain_id for record in records} - {chain_id}:
        raise JournalError(f"The transaction journal belongs to chain {min(others)}.")
