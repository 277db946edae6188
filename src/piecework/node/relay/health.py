"""Tells `/readyz` when the relayer cannot pay for a claim, or cannot get a transaction mined."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from piecework.chain.errors import ChainError
from piecework.chain.tx.costs import format_native
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.health import HealthProblem
from piecework.node.relay.reserve import Reserve
from piecework.node.relay.sender_pool import SenderPool

log = logging.getLogger(__name__)


class RelayerHealth:
    def __init__(self, reserve: Reserve, pool: SenderPool, interval: float) -> None:
        self._reserve = reserve
        self._pool = pool
        self._interval = interval
        self._underfunded: str | None = None

    def problems(self) -> Iterator[HealthProblem]:
        if self._underfunded:
            yield HealthProblem("relayer_funds", self._underfunded)
        # While one key can send, the node can work.
        reasons = [sender.paused or sender.held_back for sender in self._pool.senders]
        if reasons and all(reasons):
            yield HealthProblem("sender_stuck", " ".join(dict.fromkeys(filter(None, reasons))))

    async def run(self) -> None:
        while True:
            with suppress(ChainError, DatabaseUnavailable):
                self._report(await self._reserve.shortfall())
            await asyncio.sleep(self._interval)

    def _report(self, shortfall: int) -> None:
        addresses = " or ".join(sender.address for sender in self._pool.senders)
        message = (
            "The relayer cannot pay for another claim and its settle. Send at least "
            f"{format_native(shortfall)} of the native currency to {addresses}."
        )
        if shortfall and not self._underfunded:
            log.warning("%s", message)
        elif self._underfunded and not shortfall:
            log.info("The relayer can pay for claims again.")
        self._underfunded = message if shortfall else None
