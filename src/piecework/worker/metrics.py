"""A worker's metrics."""

import asyncio

from prometheus_client import Metric

from piecework.chain.metrics import endpoint_metrics
from piecework.runtime.metrics import counter, gauge, if_known
from piecework.worker.loop import WorkerLoop


async def metrics_of(shift: WorkerLoop, operator: str) -> list[Metric]:
    ledger, tally = shift.ledger, shift.runner.tally
    capacity, reputation, tokens = await asyncio.gather(
        if_known(ledger.capacity(shift.provider_id)),
        if_known(ledger.reputation(shift.provider_id)),
        if_known(ledger.tokens(operator)),
    )
    outcomes = {
        "claimed": tally.claimed,
        "settled": tally.settled,
        "handed_back": tally.handed_back.total(),
        "skipped": sum(intake.skipped for intake in shift.intakes),
    }
    waiting = {intake.model.name: intake.waiting for intake in shift.intakes}
    paused = {intake.model.name: bool(intake.model.backend.paused) for intake in shift.intakes}
    return [
        *endpoint_metrics(ledger.rpc),
        counter("worker_jobs", "Jobs, by what happened to them.", outcomes, "outcome"),
        counter("worker_hand_backs", "Hand-backs, by their code.", tally.handed_back, "code"),
        counter("worker_charged_tokens", "Settled charges, in atomic units.", tally.charged),
        *tally.seconds.collect(),
        gauge("worker_jobs_in_hand", "Jobs that hold a slot.", len(shift.slots.jobs)),
        gauge("worker_offers_waiting", "Offered jobs that have no slot.", waiting, "model"),
        gauge("worker_backend_paused", "1 while a model takes no work.", paused, "model"),
        gauge("worker_capacity", "The jobs that the chain lets it hold.", capacity),
        gauge("worker_reputation", "The provider's reputation.", reputation),
        gauge("token_balance", "Its tokens, in atomic units.", tokens, "held_in"),
    ]
