"""What a node's process shows on its metrics port."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric

from piecework.chain.metrics import (
    balance_metric,
    endpoint_metrics,
    rollback_metrics,
    sender_metrics,
    sync_metrics,
)
from piecework.node.admission import sponsored_gas_queries
from piecework.node.app import Node
from piecework.node.blobs import usage as blob_usage
from piecework.runtime.metrics import counter, gauge, if_known


@dataclass(frozen=True)
class Gauges:
    node: Node

    async def readiness(self) -> str:
        return self.node.readiness().reason

    async def metrics(self) -> list[Metric]:
        node = self.node
        coin, usage, unpaid, loss, loss_limit = await asyncio.gather(
            balance_metric(node.rpc, node.relayer_addresses),
            if_known(node.database.read(blob_usage.totals)),
            if_known(node.database.read(sponsored_gas_queries.spent, int(time.time()))),
            if_known(node.loss_limit.daily_loss()),
            if_known(node.loss_limit.max_daily_loss()),
        )
        stored = {"all": usage.stored, "unused": usage.unnamed} if usage else None
        causes = {cause.code: 1 for cause in node.readiness().causes}
        return [
            coin,
            gauge("blob_bytes", "Stored, and of that what no job names.", stored, "kind"),
            gauge("unpaid_gas", "Relayed in the last day, and not paid for.", unpaid),
            gauge("unpaid_gas_limit", "The most that may be.", node.settings.max_unpaid_gas),
            gauge("not_ready", "1 for each cause that /readyz names.", causes, "cause"),
            gauge("daily_loss", "The last day's job gas, less gas fees, in tokens.", loss),
            gauge("daily_loss_limit", "The limit on that loss.", loss_limit),
            *sync_metrics(node.follower.status),
            *endpoint_metrics(node.rpc),
            *self._of_relaying(),
            *self._of_serving(),
        ]

    def _of_relaying(self) -> Iterator[Metric]:
        node = self.node
        yield gauge("leader", "1 in the process that leads.", node.election.leads)
        yield counter("terms_led", "Times that it has taken the lead.", node.election.terms_led)
        yield gauge("queued_operations", "Accepted and not yet answered.", node.relayer.queued)
        yield gauge("relayer_paused", "1 while no key can send.", bool(node.relayer.paused))
        yield counter(
            "operations", "Relayed, by outcome.", node.relayer.outcomes, "kind", "outcome"
        )
        if (leader := node.leader) is not None:
            yield from rollback_metrics(leader.follower)
            yield from sender_metrics(leader.keyring.senders)

    def _of_serving(self) -> Iterator[Metric]:
        node, limits = self.node, self.node.limits
        yield counter("http_answers", "By status.", node.traffic.answers, "route", "status")
        yield from node.traffic.seconds.collect()
        yield counter("refusals", "For a limit or an outage, by code.", limits.refusals, "code")
        rooms = {
            "connections": (len(limits.connections), limits.connections.most),
            "waits": (limits.waits.used, limits.waits.size),
            "writes": (limits.writes.used, limits.writes.size),
            "body_bytes": (limits.body_bytes.used, limits.body_bytes.size),
        }
        yield gauge("in_use", "What callers hold now.", {k: v[0] for k, v in rooms.items()}, "of")
        yield gauge("in_use_limit", "And its limit.", {k: v[1] for k, v in rooms.items()}, "of")
        yield gauge("free_disk_bytes", "Where uploads arrive.", node.blobs.quotas.free_disk())
        faults = {"database": node.database.failures, "blobs": node.blobs.faults}
        yield counter("storage_faults", "Reads and writes that failed.", faults, "store")
