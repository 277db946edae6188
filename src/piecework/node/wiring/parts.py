"""The parts that every process of a node has, whether or not it leads."""

import math
from collections.abc import Sequence
from functools import partial

from piecework.automation.health import TokenPrices
from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import ChainClock
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.rpc.head import HeadTracker
from piecework.chain.settings import ChainSettings
from piecework.keys.wallet import Wallet
from piecework.node.admission.channel_ops import ChannelOpValidator
from piecework.node.admission.client_ops import ClientOpValidator
from piecework.node.admission.funds import FundsChecker
from piecework.node.admission.loss_limit import LossLimit
from piecework.node.admission.offering import OrderOffering
from piecework.node.admission.order_admission import OrderAdmission
from piecework.node.admission.orders import OrderValidator
from piecework.node.admission.payloads import PayloadResolver
from piecework.node.admission.pipeline import WritePipeline, validators_of
from piecework.node.admission.provider_ops import ProviderOpValidator
from piecework.node.admission.queueing import Enqueuer
from piecework.node.admission.rate_limits import SignerRates
from piecework.node.admission.sponsored_gas import GasSponsor
from piecework.node.admission.waste_limit import WasteLimit
from piecework.node.auth.callers import Callers
from piecework.node.automations.health_monitor import HealthMonitor
from piecework.node.batches.runner import BatchRunner
from piecework.node.blobs.garbage_collector import collect_garbage, last_confirmed
from piecework.node.blobs.health import StoreHealth
from piecework.node.blobs.service import Blobs
from piecework.node.channels.coverage import GasCoverage
from piecework.node.channels.tunnel import Tunnel
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.election import Election
from piecework.node.cluster.sync_status import CatchUp, SyncStatus
from piecework.node.cluster.wakeups import Wake, Wakeups
from piecework.node.db.database import Database
from piecework.node.health import HealthChecks
from piecework.node.http.codec import Codec
from piecework.node.http.traffic import Traffic
from piecework.node.index_view import IndexView
from piecework.node.indexer.indexer import Applied, IndexUpdater
from piecework.node.key_escrow.shared_keys import EscrowKeys
from piecework.node.leader import Leader
from piecework.node.limits import Limits
from piecework.node.market.leases import OfferLeases
from piecework.node.market.long_polls import LongPolls
from piecework.node.market.unposted import UnpostedOrders
from piecework.node.metrics import NodeMetrics
from piecework.node.readiness import ReadinessProbe
from piecework.node.relay.balances import RelayerBalances
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.reserve import Reserve
from piecework.node.relay.simulation import BatchSimulator
from piecework.node.settings import NodeSettings
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.protocol.signing import Domains


class Parts:
    """Everything that a process keeps for as long as it runs."""

    def __init__(
        self,
        deployment: Deployment,
        wallets: Sequence[Wallet],
        settings: NodeSettings,
        chain_settings: ChainSettings,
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
        self.fee_policy = chain_settings.policy()
        self.rpc = rpc
        self.database = database
        self.blobs = blobs
        self.domains = domains
        self.decimals = decimals
        self.escrow_keys: EscrowKeys | None = None
        self.contracts = Contracts(rpc, deployment)
        self.health = HealthChecks()
        self.store_health = StoreHealth(blobs, settings.s3_timeout_secs)
        self.health.watch(self.store_health.problems)
        self.wakeups = Wakeups()
        self.leases = OfferLeases()
        self.signer_rates = SignerRates()
        self.limits = Limits(settings)
        self.traffic = Traffic()
        # Asking a local chain is free, and its clock and state are moved from outside.
        max_age = 0 if deployment.is_development else 1.0
        self.poll_interval = 0.1 if deployment.is_development else 1.0
        self.heads = HeadTracker(rpc, max_age=2 * self.poll_interval)
        self.clock = ChainClock(rpc, max_age, self.heads if deployment.is_development else None)
        self.confirmations = Confirmations(rpc, deployment.chain_id, chain_settings.confirmations)
        self.balances = RelayerBalances(rpc, self.relayer_addresses)
        self.reserve = Reserve(rpc, self.fee_policy, database, self.balances, max_age=max_age)

        self.bus = bus = EventBus(database)
        self.election = Election(database, bus, rpc, settings.lease_secs)
        self.leader: Leader | None = None
        """Set while this process leads."""
        bus.subscribe(Applied, lambda applied, _: self.leases.release(applied.moved), replay=True)
        bus.subscribe(Wake, lambda wake, _: self.wakeups.send([wake.topic]))
        bus.subscribe(CatchUp, self._on_catch_up)
        self.sync = SyncStatus(
            database, bus, self.election, lambda: self.leader.report if self.leader else None
        )
        self.index = IndexView(self.sync)
        IndexUpdater(database, bus, self.wakeups, self.index)
        self.codec = Codec(decimals)
        self.callers = Callers(database, self.index, self.limits, sponsored_gas_queries.has_record)
        self.probe = ReadinessProbe(self.sync, self.election, self.health)
        self.unposted = UnpostedOrders(
            self.leases, self.wakeups.send, enabled=self.contracts.post_and_claim is not None
        )
        self.outbox = Outbox(bus, self.sync, self.unposted)
        self.channel_domains = self.contracts.channels.domains if self.contracts.channels else None
        self.coverage = GasCoverage(database, self.index, self.contracts, self.outbox)
        self.tunnel = Tunnel(
            database,
            bus,
            self.index,
            self.limits,
            settings,
            self.codec,
            is_deployed=bool(self.channel_domains),
        )
        self._wire_writes()
        blobs.evictor.confirmed = partial(
            last_confirmed, self.index, self.sync, self.confirmations, rpc
        )
        self.long_polls = LongPolls(
            database,
            self.index,
            self.clock,
            self.wakeups,
            bus,
            self.leases,
            self.unposted,
            settings.escrow,
        )
        self.batches = BatchRunner(
            database,
            self.index,
            self.sync,
            self.clock,
            self.confirmations,
            rpc,
            self.wakeups,
            blobs,
            self.writes.submit,
            settings,
            decimals,
        )
        price = math.ceil(settings.coin_price.scaleb(decimals)) if settings.coin_price else None
        self.automation_health = HealthMonitor(
            deployment, database, self.fee_policy, TokenPrices(decimals, price)
        )
        self.metrics = NodeMetrics(
            self.probe,
            self.sync,
            self.election,
            lambda: self.leader,
            rpc,
            self.relayer_addresses,
            self.outbox,
            self.loss_limit,
            settings.max_unpaid_gas,
            database,
            blobs,
            self.limits,
            self.traffic,
            self.tunnel,
            self.automation_health,
        )

    def _wire_writes(self) -> None:
        database, rpc, contracts, settings = self.database, self.rpc, self.contracts, self.settings
        index, clock, domains, sync = self.index, self.clock, self.domains, self.sync
        outbox, callers, limits, rates = self.outbox, self.callers, self.limits, self.signer_rates
        self.loss_limit = LossLimit(
            database, index, self.reserve, settings, domains.chain_id, self.decimals
        )
        waste_limit = WasteLimit(database, self.loss_limit, settings)
        self.sponsor = sponsor = GasSponsor(
            database,
            rpc,
            index,
            outbox,
            self.reserve,
            self.loss_limit,
            waste_limit,
            limits,
            settings,
            self.relayer_addresses,
        )
        payloads = PayloadResolver(database, self.blobs)
        self.order_validator = OrderValidator(
            index, clock, domains, payloads, rates, callers, self.leases, sponsor, self.unposted
        )
        offering = OrderOffering(index, outbox, self.unposted, waste_limit)
        validators = validators_of(
            self.order_validator,
            ClientOpValidator(database, contracts, clock, domains, rates),
            ProviderOpValidator(index, clock, domains, payloads, rates, limits, sync, offering),
            ChannelOpValidator(
                self.channel_domains,
                domains,
                database,
                index,
                sync,
                clock,
                outbox,
                self.coverage,
                rates,
            ),
        )
        funds = FundsChecker(rpc, contracts, index, callers, settings, self.decimals)
        enqueuer = Enqueuer(self.blobs, outbox)
        self.order_admission = OrderAdmission(
            database, clock, sync, funds, sponsor, enqueuer, offering
        )
        self.writes = WritePipeline(
            validators,
            self.order_admission,
            sponsor,
            enqueuer,
            outbox,
            BatchSimulator(rpc, self.fee_policy, contracts, self.relayer_address),
            lambda batch: self.leader.pool.tx_hash_of(batch) if self.leader else None,
            database,
            index,
            callers,
            settings,
        )

    async def collect_blobs(self, wall: int | None = None) -> None:
        """Delete the blobs whose retention has ended, if this process leads."""
        if self.leader is not None:
            catch_up = self.leader.follower.catch_up
            await collect_garbage(self.blobs, self.index, self.sync, self.clock, catch_up, wall)

    def _on_catch_up(self, message: CatchUp, _: Stamp) -> None:
        if self.leader is not None:
            self.leader.catch_up_requests.put_nowait(message.request)
