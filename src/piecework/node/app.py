"""The node's parts, put together, and the loops that keep them going."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import ChainClock
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.settings import ChainSettings
from piecework.node.admission import sponsored_gas_queries
from piecework.node.admission.client_ops import ClientOpValidator
from piecework.node.admission.funds import FundsChecker
from piecework.node.admission.loss_limit import LossLimit
from piecework.node.admission.order_admission import OrderAdmission
from piecework.node.admission.orders import OrderValidator
from piecework.node.admission.payloads import PayloadResolver
from piecework.node.admission.pipeline import WritePipeline, validators_of
from piecework.node.admission.provider_ops import ProviderOpValidator
from piecework.node.admission.queueing import Enqueuer
from piecework.node.admission.rate_limits import SignerRates
from piecework.node.admission.sponsored_gas import GasSponsor
from piecework.node.auth.callers import Callers
from piecework.node.auth.sessions import Sessions
from piecework.node.batches.runner import BatchRunner
from piecework.node.blobs.garbage_collector import collect_garbage, last_confirmed
from piecework.node.blobs.health import StoreHealth
from piecework.node.blobs.opening import open_blobs
from piecework.node.blobs.service import Blobs
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import Election, LeaderTerm
from piecework.node.cluster.sync_status import CatchUp, LeaderReport, SyncStatus
from piecework.node.cluster.wakeups import Wake, Wakeups
from piecework.node.db.database import Database, DatabaseUnavailable, StoreError, sqlite_url
from piecework.node.health import HealthChecks
from piecework.node.http.codec import Codec
from piecework.node.http.traffic import Traffic
from piecework.node.index_view import IndexView
from piecework.node.indexer.indexer import Applied, IndexUpdater
from piecework.node.key_escrow.shared_keys import EscrowKeys
from piecework.node.leader import Leader, check_can_lead
from piecework.node.limits import Caller, Limits
from piecework.node.market.catalog import Catalog
from piecework.node.market.leases import OfferLeases
from piecework.node.market.long_polls import LongPolls
from piecework.node.readiness import ReadinessProbe
from piecework.node.relay.balances import RelayerBalances
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.reserve import Reserve
from piecework.node.relay.simulation import BatchSimulator
from piecework.node.settings import NodeSettings
from piecework.protocol.keys import Wallet
from piecework.protocol.signing import Domains
from piecework.protocol.wire.discovery import Readiness
from piecework.runtime.state import lock_folder

Duty = Callable[[LeaderTerm], Coroutine[Any, Any, None]]

_HOUSEKEEPING_SECS = 60
# A run of blocks makes tens of thousands of objects and no cycles. At Python's usual threshold,
# looking for cycles took a quarter of the indexer's time.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Node:
    def __init__(
        self,
        deployment: Deployment,
        wallets: Sequence[Wallet],
        settings: NodeSettings,
        rpc: Rpc,
        database: Database,
        blobs: Blobs,
        domains: Domains,
        decimals: int,
    ) -> None:
        self.deployment = deployment
        self.wallets = wallets
        self.relayer_addresses = [wallet.address for wallet in wallets]
        self.relayer_address = self.relayer_addresses[0]
        self.settings = settings
        self.rpc = rpc
        self.database = database
        self.blobs = blobs
        self.domains = domains
        self.decimals = decimals
        self.escrow_keys: EscrowKeys | None = None
        self.contracts = Contracts(rpc, deployment)
        self.health = HealthChecks()
        self._store_health = StoreHealth(blobs, settings.s3_timeout_secs)
        self.health.watch(self._store_health.problems)
        self.signals = Wakeups()
        self.book = OfferLeases()
        self.allowances = SignerRates()
        self.limits = Limits(settings)
        self.traffic = Traffic()
        # Asking a local chain is free, and its clock and state are moved from outside.
        max_age = 0 if deployment.is_development else 1.0
        self.clock = ChainClock(rpc, max_age=max_age)
        self.depth = Confirmations(
            rpc, deployment.chain_id, ChainSettings.from_environment().confirmations
        )
        self.balances = RelayerBalances(rpc, self.relayer_addresses)
        self.reserve = Reserve(rpc, database, self.balances, max_age=max_age)

        self.news = news = EventBus(database)
        self.election = Election(database, news, rpc, settings.lease_secs)
        self.leader: Leader | None = None
        """Set while this process leads."""
        news.subscribe(Applied, lambda applied, _: self.book.release(applied.moved), replay=True)
        news.subscribe(Wake, lambda wake, _: self.signals.send([wake.topic]))
        news.subscribe(CatchUp, self._on_catch_up)
        self.follower = SyncStatus(database, news, self.election, self._own_report)
        self.index = self.indexer = IndexView(self.follower)
        IndexUpdater(database, news, self.signals, self.index)
        self.codec = Codec(decimals)
        self.sessions = Sessions(database)
        self.callers = Callers(database, self.index, self.limits, sponsored_gas_queries.has_record)
        self.probe = ReadinessProbe(self.follower, self.election, self.health)
        self.relayer = Outbox(news, self.follower)
        self._wire_writes()
        blobs.evictor.confirmed = partial(
            last_confirmed, self.index, self.follower, self.depth, rpc
        )
        self.long_polls = LongPolls(
            database, self.index, self.clock, self.signals, news, self.book, settings.escrow
        )
        self.batches = BatchRunner(
            database,
            self.index,
            self.follower,
            self.clock,
            self.depth,
            rpc,
            self.signals,
            blobs,
            self.writes.submit,
            settings,
            decimals,
        )

    def _wire_writes(self) -> None:
        database, rpc, contracts, settings = self.database, self.rpc, self.contracts, self.settings
        index, clock, domains, sync = self.index, self.clock, self.domains, self.follower
        outbox, callers, limits, rates = self.relayer, self.callers, self.limits, self.allowances
        self.loss_limit = LossLimit(
            database, index, self.reserve, settings, domains.chain_id, self.decimals
        )
        sponsor = GasSponsor(
            database,
            rpc,
            index,
            outbox,
            self.reserve,
            self.loss_limit,
            limits,
            settings,
            self.relayer_addresses,
        )
        payloads = PayloadResolver(database, self.blobs)
        self.order_validator = OrderValidator(
            index, clock, domains, payloads, rates, callers, self.book, sponsor
        )
        validators = validators_of(
            self.order_validator,
            ClientOpValidator(database, contracts, clock, domains, rates),
            ProviderOpValidator(index, clock, domains, payloads, rates, limits, sync),
        )
        funds = FundsChecker(rpc, contracts, index, callers, settings, self.decimals)
        enqueuer = Enqueuer(database, self.blobs, outbox)
        self.order_admission = OrderAdmission(database, clock, sync, funds, sponsor, enqueuer)
        self.writes = WritePipeline(
            validators,
            self.order_admission,
            sponsor,
            enqueuer,
            outbox,
            BatchSimulator(rpc, contracts, self.relayer_address),
            lambda batch: self.leader.keyring.tx_hash_of(batch) if self.leader else None,
            database,
            index,
            callers,
            settings,
        )

    @property
    def catalog(self) -> Catalog:
        return self.indexer.catalog

    @property
    def block(self) -> int:
        return self.indexer.block

    async def caller(self, wallet: str) -> Caller:
        return await self.callers.of_wallet(wallet)

    def require_ready(self) -> None:
        self.index.require_ready()

    def readiness(self) -> Readiness:
        return self.probe.check()

    async def run(self, *duties: Duty) -> None:
        """Runs until it is cancelled, with `duties` while it leads. Only a bug stops it sooner."""

        async def lead(term: LeaderTerm) -> None:
            self.leader = leader = Leader(self, term)
            try:
                async with asyncio.TaskGroup() as loops:
                    loops.create_task(leader.run())
                    for duty in duties:
                        loops.create_task(duty(term))
            finally:
                self.leader = None

        async with asyncio.TaskGroup() as loops:
            loops.create_task(self.election.run(lead, self.follower.own_report_json))
            loops.create_task(self.news.run())
            loops.create_task(self.follower.run(self.rpc))
            loops.create_task(self._keep_house())
            loops.create_task(self._store_health.run())

    async def collect_blobs(self, wall: int | None = None) -> None:
        if self.leader is not None:
            catch_up = self.leader.follower.catch_up
            await collect_garbage(self.blobs, self.index, self.follower, self.clock, catch_up, wall)

    def _own_report(self) -> LeaderReport | None:
        return None if self.leader is None else self.leader.report

    def _on_catch_up(self, asked: CatchUp, _: Stamp) -> None:
        if self.leader is not None:
            self.leader.asked_to_catch_up.put_nowait(asked.request)

    async def _keep_house(self) -> None:
        """What each process does for itself. The leader has chores of its own."""
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECS)
            self.allowances.forget_full()
            if self.escrow_keys is not None:
                # The key in use serves on until another can be stored.
                with suppress(OSError, DatabaseUnavailable):
                    await self.escrow_keys.renew(int(time.time()))


@asynccontextmanager
async def open_node(
    deployment: Deployment, keys: Wallet | Sequence[Wallet], folder: Path, settings: NodeSettings
) -> AsyncIterator[Node]:
    """A node with its state loaded from `folder`, and not yet running."""
    wallets = [keys] if isinstance(keys, Wallet) else keys
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    in_use = StoreError(f"Another node is using {folder}. Stop it, or use another --dir.")
    async with AsyncExitStack() as stack:
        stack.enter_context(lock_folder(folder, if_held=in_use))
        rpc = await stack.enter_async_context(Rpc.of(deployment))
        contracts = Contracts(rpc, deployment)
        await contracts.verify()
        name, version, decimals = await asyncio.gather(
            *map(contracts.usdc.read, ("name", "version", "decimals"))
        )
        at = deployment.contracts
        registries = (at.job_registry, at.provider_registry, at.ask_registry)
        domains = Domains(deployment.chain_id, *registries, at.usdc, name, version)

        database = Database(settings.database or sqlite_url(folder / "node.db"))
        stack.callback(database.close)
        await database.open(deployment.chain_id, at.job_registry)
        blobs = await open_blobs(settings, folder, database, decimals)

        node = Node(deployment, wallets, settings, rpc, database, blobs, domains, decimals)
        stack.push_async_callback(node.news.aclose)
        await check_can_lead(node)
        if settings.escrow:
            node.escrow_keys = EscrowKeys(
                database,
                node.news,
                wallets,
                folder / "escrow-keys.json",
                deployment,
                settings.escrow_key_days,
            )
        await node.news.load(replay=True)
        if node.escrow_keys is not None:
            await node.escrow_keys.renew(int(time.time()))
        yield node
