"""Keeps back the coin that ending every claimed job would take."""

import asyncio
import math
import time
from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.costs import Prices, current_prices
from piecework.node.db.database import Database
from piecework.node.db.schema import jobs, outbox
from piecework.node.relay.balances import RelayerBalances
from piecework.node.relay.gas_estimates import GAS
from piecework.protocol.jobs import State

# A job may run for a day, and the price of gas may rise meanwhile.
PRICE_MARGIN = 2
_ENDING_GAS = GAS["submitAndSettle"]
_ENDING_BYTES = 400
_PLENTY = 10
_IDLE_PRICE_SECS = 60
_ENDINGS = ("submitAndSettle", "fail", "reclaim")
_CLAIMED = select(func.count()).where(jobs.c.state == State.CLAIMED)
_QUEUED = select(outbox.c.kind, func.count()).group_by(outbox.c.kind)


def gas_to_cover(kind: str) -> int:
    """A claim commits the relayer to its settle. An ending is covered by its claimed job."""
    if kind in _ENDINGS:
        return 0
    return GAS.get(kind, _ENDING_GAS) + (_ENDING_GAS if kind == "claim" else 0)


def _price_with_margin(prices: Prices) -> int:
    """The price of gas, with a rollup's charge for an ending's data spread over that gas."""
    return PRICE_MARGIN * (prices.per_gas + prices.of_data(_ENDING_BYTES) // _ENDING_GAS)


def commitments(db: Connection) -> tuple[int, int]:
    """How many jobs are claimed or about to be, and the gas of those and of all that is queued."""
    claimed = db.execute(_CLAIMED).scalar_one()
    queued = dict(db.execute(_QUEUED).all())
    gas = claimed * _ENDING_GAS + sum(count * gas_to_cover(kind) for kind, count in queued.items())
    return claimed + queued.get("claim", 0), gas


class Reserve:
    """`coin` and `needed` are in wei, as they were last worked out."""

    def __init__(
        self, rpc: Rpc, database: Database, balances: RelayerBalances, max_age: float
    ) -> None:
        self._rpc = rpc
        self._database = database
        self._balances = balances
        self._max_age = max_age
        self._turn = asyncio.Lock()
        self._read_at = self._priced_at = self._idle_priced_at = -math.inf
        self._prices: Prices | None = None
        self._price = self._idle_price = self._jobs = 0
        self.coin = self.needed = 0
        self.price_secs = 10.0

    async def cover(self, kinds: Sequence[str]) -> int:
        """How many of these operations leave enough. Those count until the next reading."""
        asked_at, claims = time.monotonic(), kinds.count("claim")
        async with self._turn:
            if self._read_at < asked_at - self._max_age or (claims and not self._jobs):
                await self._read(wanted=claims > 0)
            if not (self._jobs or claims):
                return len(kinds)
            for covered, kind in enumerate(kinds):
                more = gas_to_cover(kind) * self._price
                if self.needed + more > self.coin:
                    return covered
                self.needed += more
                self._jobs += kind == "claim"
            return len(kinds)

    async def shortfall(self) -> int:
        """Returns the wei that the relayer lacks for one more claim, or zero."""
        _, gas = await self._database.read(commitments)
        await self._balances.read(max_age=self._max_age)
        gas, coin = gas + gas_to_cover("claim"), sum(self._balances.coin.values())
        # Prices take several calls to read, so a relayer that has plenty goes by older ones.
        if (now := time.monotonic()) - self._idle_priced_at > _IDLE_PRICE_SECS:
            self._idle_price = _price_with_margin(await current_prices(self._rpc))
            self._idle_priced_at = now
        if coin >= _PLENTY * gas * self._idle_price:
            return 0
        return max(0, gas * _price_with_margin(await self.prices()) - coin)

    async def prices(self) -> Prices:
        """Returns prices no older than `price_secs`."""
        now = time.monotonic()
        if self._prices is None or now - self._priced_at > self.price_secs:
            self._prices, self._priced_at = await current_prices(self._rpc), now
        return self._prices

    async def _read(self, *, wanted: bool) -> None:
        started = time.monotonic()
        jobs_held, gas = await self._database.read(commitments)
        if jobs_held or wanted:
            self._price = _price_with_margin(await self.prices())
            await self._balances.read()
            self.coin = sum(self._balances.coin.values())
        self._jobs, self.needed, self._read_at = jobs_held, gas * self._price, started
