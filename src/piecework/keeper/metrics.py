"""A keeper's metrics."""

import asyncio
import time
from dataclasses import dataclass

from prometheus_client import Metric

from piecework.chain.metrics import (
    balance_metric,
    endpoint_metrics,
    rollback_metrics,
    sender_metrics,
    sync_metrics,
)
from piecework.chain.registries.contracts import Contracts
from piecework.keeper.loop import KeeperLoop
from piecework.keeper.loss_budget import LossBudget
from piecework.runtime.metrics import counter, gauge, if_known


@dataclass(frozen=True)
class Gauges:
    rounds: KeeperLoop
    contracts: Contracts
    purse: LossBudget

    async def read(self) -> list[Metric]:
        rounds, address = self.rounds, self.rounds.outbox.address
        coin, in_wallet, in_registry = await asyncio.gather(
            balance_metric(rounds.rpc, [address]),
            if_known(self.contracts.usdc.read("balanceOf", address)),
            if_known(rounds.registry.read("balanceOf", address)),
        )
        tokens = {"wallet": in_wallet, "registry": in_registry}
        outcomes = {
            (action.name.lower(), end): count
            for (action, end), count in rounds.dispatcher.outcomes.items()
        }
        alive = sum(not job.ended for job in rounds.book.automations.values())
        age = None if rounds.finished_at is None else time.monotonic() - rounds.finished_at
        used = self.purse.used(rounds.now) if rounds.now else None
        return [
            *sync_metrics(rounds.follower.status),
            *rollback_metrics(rounds.follower),
            *endpoint_metrics(rounds.rpc),
            *sender_metrics([rounds.outbox.sender]),
            coin,
            gauge("token_balance", "Its tokens, in atomic units.", tokens, "held_in"),
            counter("keeper_lines", "What was sent, by its end.", outcomes, "action", "outcome"),
            counter("keeper_earned_tokens", "Rewards, in atomic units.", rounds.dispatcher.earned),
            gauge("keeper_automations", "Automations that have not ended.", alive),
            gauge("keeper_backlog", "Automations that wait to be looked at.", rounds.watch.backlog),
            gauge("keeper_round_age_seconds", "Since the last round of work ended.", age),
            gauge("keeper_limit_used_wei", "What counts against a day's limit.", used, "limit"),
        ]
