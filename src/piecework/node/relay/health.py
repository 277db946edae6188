"""Tells `/readyz` when the relayer cannot pay for a claim, or cannot get a transaction mined."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from piecework.chain.costs import format_coin
from piecework.chain.rpc import ChainError
from piecework.node.health import Problem
from piecework.node.relay.keyring import Keyring
from piecework.node.relay.reserve import Reserve
from piecework.node.store.database import DatabaseUnavailable

log = logging.getLogger(__name__)


class RelayerHealth:
    def __init__(self, reserve: Reserve, keyring: Keyring, interval: float) -> None:
        self._reserve = reserve
        self._keyring = keyring
        self._interval = interval
        self._underfunded: str | None = None

    def problems(self) -> Iterator[Problem]:
        if self._underfunded:
            yield Problem("relayer_funds", self._underfunded)
        # While one key can send, the node can work.
        reasons = [sender.paused or sender.held_back for sender in self._keyring.senders]
        if reasons and all(reasons):
            yield Problem("sender_stuck", " ".join(dict.fromkeys(filter(None, reasons))))

    async def run(self) -> None:
        while True:
            with suppress(ChainError, DatabaseUnavailable):
                self._note(await self._reserve.shortfall())
            await asyncio.sleep(self._interval)

    def _note(self, shortfall: int) -> None:
        addresses = " or ".join(sender.address for sender in self._keyring.senders)
        message = (
            "The relayer cannot pay for another claim and its settle. Send at least "
            f"{format_coin(shortfall)} of the native coin to {addresses}."
        )
        if shortfall and not self._underfunded:
            log.warning("%s", message)
        elif self._underfunded and not shortfall:
            log.info("The relayer can pay for claims again.")
        self._underfunded = message if shortfall else None
