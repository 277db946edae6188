"""The parts that a process has only while it leads."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from piecework.chain.logs.filter import LogFilter
from piecework.chain.logs.follower import Follower
from piecework.chain.tx.journal import Journal
from piecework.chain.tx.sender import Sender
from piecework.keys.wallet import Wallet
from piecework.node.auth import credentials
from piecework.node.channels.closer import ChannelCloser
from piecework.node.cluster import bus_log
from piecework.node.cluster.bus import KEPT_SECS
from piecework.node.cluster.election import LeaderTerm
from piecework.node.health import HealthChecks
from piecework.node.indexer import cross_check
from piecework.node.indexer.backfill import rewind_for_channels, rewind_for_event_trigger
from piecework.node.indexer.indexer import IndexWriter
from piecework.node.leader import Leader, awaits_block
from piecework.node.relay.batcher import Batcher
from piecework.node.relay.health import RelayerHealth
from piecework.node.relay.sender_pool import SenderPool
from piecework.node.relay.simulation import BatchSimulator
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.wiring.parts import Parts

_MAINTENANCE_SECS = 60
# The relayer keys are the node's alone, and a market's tip moves slowly.
_REUSE_READINGS_SECS = 10
# On a fast chain the last event has its confirmations by then.
_IDLE_AFTER_SECS = 60


async def lead(parts: Parts, term: LeaderTerm) -> None:
    """Build the leader's parts for one term, and run them."""
    rpc, contracts, deployment = parts.rpc, parts.contracts, parts.deployment
    local = deployment.is_development
    senders = SenderPool(rpc, term, parts.balances)
    index_writer = IndexWriter(
        term, parts.index, parts.settings, deployment.contracts, parts.channel_domains
    )
    followed = [contracts.channels.escrow, contracts.channels.router] if contracts.channels else []
    follower = Follower(
        rpc,
        LogFilter([*contracts.registries, *followed, *filter(None, [contracts.event_trigger])]),
        index_writer,
        start_block=deployment.deployed_block,
        poll_interval=parts.poll_interval,
        development=local,
        idle_after=_IDLE_AFTER_SECS,
        cross_check=partial(cross_check.difference, parts.database, rpc, contracts),
        awaits_block=partial(awaits_block, senders),
        heads=parts.heads,
    )
    simulator = BatchSimulator(rpc, parts.fee_policy, contracts, parts.relayer_address)
    relayer_health = RelayerHealth(parts.reserve, senders, interval=1 if local else 5)
    health = HealthChecks()
    health.watch(lambda: parts.health.problems)
    health.watch(relayer_health.problems)

    def new_sender(wallet: Wallet, journal: Journal) -> Sender:
        policy = replace(parts.fee_policy, reuse_readings_for=_REUSE_READINGS_SECS)
        return Sender(rpc, wallet, deployment.chain_id, journal, policy, parts.heads)

    parts.leader = leader = Leader(parts.bus, index_writer, follower, senders, simulator, health)
    try:
        await rewind_for_channels(term, rpc, followed[-1].address if followed else None)
        if contracts.event_trigger:
            await rewind_for_event_trigger(term, contracts.event_trigger.address)
        await senders.load(parts.wallets, new_sender)
        batcher = Batcher(
            term,
            parts.outbox,
            senders,
            simulator,
            contracts,
            follower,
            parts.confirmations,
            parts.settings.receipt_timeout_secs,
            partial(parts.coverage.rejection, catch_up=follower.catch_up),
            lambda: parts.index.catalog.treasury,
            parts.sponsor.budget,
        )
        await leader.run(
            batcher.run,
            relayer_health.run,
            ChannelCloser(term, parts.clock, parts.outbox, 0.5 if local else 5).run,
            partial(parts.batches.run, term),
            partial(_maintain_database, parts, term),
        )
    finally:
        parts.leader = None


async def _maintain_database(parts: Parts, term: LeaderTerm) -> None:
    while True:
        await asyncio.sleep(_MAINTENANCE_SECS)
        await term.write(credentials.remove_expired)
        await term.write(sponsored_gas_queries.tidy, int(time.time()))
        if parts.bus.shared:
            await term.write(bus_log.prune, KEPT_SECS)
        await parts.collect_blobs()
