"""Bounds *waste*: the gas of operations that would have paid a gas fee, but failed in their block.

An owner can move its funds between the simulation and the block. That takes a transaction for each
try, so orders alone cannot reach this limit, as they can the sponsored-gas budget.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from piecework.node.admission.loss_limit import LossLimit
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import GasCharge, allowed_at_once


@dataclass(eq=False)
class WasteLimit:
    _database: Database
    _loss_limit: LossLimit
    _settings: NodeSettings

    async def at_once(self, wallets: Collection[str]) -> dict[str, float]:
        """Return how many operations each wallet may have under way outside the budget."""

        def read(db: Connection) -> dict[str, float]:
            if not (waste := sponsored_gas_queries.wasted(db, int(time.time()))):
                return dict.fromkeys(wallets, math.inf)
            limit, credit = self._limit(db), sponsored_gas_queries.credit_left(db, wallets)
            return {wallet: allowed_at_once(waste, limit, credit[wallet]) for wallet in wallets}

        return await self._database.read(read)

    async def draw(self, wanted: Sequence[GasCharge]) -> list[str | None]:
        """Count these as waste until they are mined. Return each one's row id, if it fits."""
        return await self._database.write(
            lambda db: sponsored_gas_queries.draw_as_waste(
                db, wanted, self._limit(db), int(time.time())
            )
        )

    def _limit(self, db: Connection) -> int:
        """Return the limit in gas. Waste that the day's gas fees have paid for is no loss."""
        return self._settings.max_unpaid_gas + self._loss_limit.spare_gas(db)
