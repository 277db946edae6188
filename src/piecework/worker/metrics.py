"""A worker's metrics."""

import asyncio

from prometheus_client import Metric

from piecework.chain.metrics import endpoint_metrics
from piecework.chain.registries.contracts import Contracts
from piecework.runtime.metrics import counter, gauge, if_known
from piecework.worker.channel_service import ChannelService
from piecework.worker.loop import WorkerLoop


async def metrics_of(loop: WorkerLoop, operator: str) -> list[Metric]:
    stats, contracts = loop.runner.stats, loop.registry.contracts
    capacity, reputation, tokens = await asyncio.gather(
        if_known(contracts.provider_registry.read("effectiveCap", loop.runner.provider_id)),
        if_known(contracts.provider_registry.read("reputationOf", loop.runner.provider_id)),
        if_known(_balances(contracts, operator)),
    )
    outcomes = {
        "claimed": stats.claimed,
        "settled": stats.settled,
        "handed_back": stats.handed_back.total(),
        "skipped": sum(intake.skipped for intake in loop.intakes),
    }
    waiting = {intake.model.name: intake.waiting for intake in loop.intakes}
    paused = {intake.model.name: bool(intake.model.backend.paused) for intake in loop.intakes}
    return [
        *endpoint_metrics(loop.registry.rpc),
        counter(
            "worker_jobs", "Jobs claimed, settled, handed_back or skipped.", outcomes, "outcome"
        ),
        counter("worker_hand_backs", "Hand-backs, by fail code.", stats.handed_back, "code"),
        counter("worker_charged_tokens", "Settled charges, in atomic units.", stats.charged),
        *stats.seconds.collect(),
        gauge("worker_jobs_in_hand", "Jobs that hold a slot.", len(loop.slots.running)),
        gauge("worker_offers_waiting", "Offered jobs that have no slot.", waiting, "model"),
        gauge("worker_backend_paused", "1 while a model takes no work.", paused, "model"),
        gauge("worker_capacity", "The provider's on-chain job limit.", capacity),
        gauge("worker_reputation", "The provider's reputation.", reputation),
        gauge("token_balance", "Token balance, in atomic units.", tokens, "held_in"),
        *(_channel_metrics(loop.channels) if loop.channels else ()),
    ]


def _channel_metrics(service: ChannelService) -> list[Metric]:
    ledger, runner, tunnel = service.ledger, service.runner, service.tunnel
    is_connected = tunnel.is_connected if tunnel else None
    unclaimed = sum(account.unclaimed for account in ledger.accounts.values())
    return [
        counter("worker_calls", "Calls, completed or by failure code.", runner.outcomes, "outcome"),
        counter("worker_call_charges", "Calls' charges, in atomic units.", ledger.charged),
        counter("worker_channel_ops", "Claims and refunds.", service.claimer.sent, "kind"),
        gauge("worker_calls_in_flight", "Calls that hold or await a slot.", len(runner.running)),
        gauge("worker_sessions", "Open sessions.", len(service.sessions)),
        gauge("worker_channels", "Channels that are watched.", len(ledger.accounts)),
        gauge("worker_unclaimed", "What channels owe, in atomic units.", unclaimed),
        gauge("worker_tunnel_open", "1 while the tunnel is open.", is_connected),
    ]


async def _balances(contracts: Contracts, operator: str) -> dict[str, int]:
    holders = {"wallet": contracts.usdc, "registry": contracts.job_registry}
    return {place: await each.read("balanceOf", operator) for place, each in holders.items()}
