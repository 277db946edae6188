"""Reserves the native currency that ending every claimed job and open channel would take."""

import asyncio
import math
import time
from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.costs import Prices, current_prices
from piecework.chain.tx.policy import Policy
from piecework.node.channels.tables import channels
from piecework.node.db.database import Database
from piecework.node.market.tables import jobs
from piecework.node.relay.balances import RelayerBalances
from piecework.node.relay.gas_estimates import GAS
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.tables import outbox
from piecework.protocol.jobs import State

# A job may run for a day, and the price of gas may rise meanwhile.
PRICE_MARGIN = 2
_ENDING_GAS = GAS["submitAndSettle"]
_ENDING_BYTES = 400
_PLENTY = 10
_IDLE_PRICE_SECS = 60
_CLAIMED = select(func.count()).where(jobs.c.state == State.CLAIMED)
_OPEN_CHANNELS = select(func.count()).where(channels.c.is_open.is_(True))
_QUEUED = select(outbox.c.kind, func.count()).group_by(outbox.c.kind)


def gas_to_cover(kind: str) -> int:
    """Return the gas to reserve. A claim's includes its ending, which then needs no more."""
    if KINDS[kind].ends_claim:
        return 0
    return GAS[kind] + (_ENDING_GAS if KINDS[kind].claims else 0)


def _price_with_margin(prices: Prices) -> int:
    """Return the gas price, with a rollup's charge for an ending's data spread over that gas."""
    return PRICE_MARGIN * (prices.per_gas + prices.of_data(_ENDING_BYTES) // _ENDING_GAS)


def commitments(db: Connection) -> tuple[int, int]:
    """Return the count of claims and open channels, and the gas to end them and for the outbox."""
    claimed = db.execute(_CLAIMED).scalar_one() + db.execute(_OPEN_CHANNELS).scalar_one()
    queued = dict(db.execute(_QUEUED).all())
    gas = claimed * _ENDING_GAS + sum(count * gas_to_cover(kind) for kind, count in queued.items())
    return claimed + sum(count for kind, count in queued.items() if KINDS[kind].claims), gas


class Reserve:
    """The relayer's `balance` and what is `needed` of it, in wei, as last worked out."""

    def __init__(
        self,
        rpc: Rpc,
        policy: Policy,
        database: Database,
        balances: RelayerBalances,
        max_age: float,
    ) -> None:
        self._rpc = rpc
        self._policy = policy
        self._database = database
        self._balances = balances
        self._max_age = max_age
        self._lock = asyncio.Lock()
        self._read_at = self._priced_at = self._idle_priced_at = -math.inf
        self._prices: Prices | None = None
        self._price = self._idle_price = self._jobs = 0
        self.balance = self.needed = 0
        self.price_secs = 10.0

    async def cover(self, kinds: Sequence[str]) -> int:
        """Return how many of these operations can be paid for, and reserve that until next read."""
        asked_at, claims = time.monotonic(), sum(KINDS[kind].claims for kind in kinds)
        async with self._lock:
            if self._read_at < asked_at - self._max_age or (claims and not self._jobs):
                await self._read(wanted=claims > 0)
            if not (self._jobs or claims):
                return len(kinds)
            for covered, kind in enumerate(kinds):
                more = gas_to_cover(kind) * self._price
                if self.needed + more > self.balance:
                    return covered
                self.needed += more
                self._jobs += KINDS[kind].claims
            return len(kinds)

    async def shortfall(self) -> int:
        """Return the wei that the relayer lacks for one more claim, or zero."""
        _, gas = await self._database.read(commitments)
        await self._balances.read(max_age=self._max_age)
        gas, balance = gas + gas_to_cover("claim"), sum(self._balances.wei.values())
        # Prices take several calls to read, so a relayer that has plenty goes by older ones.
        if (now := time.monotonic()) - self._idle_priced_at > _IDLE_PRICE_SECS:
            self._idle_price = _price_with_margin(await current_prices(self._rpc, self._policy))
            self._idle_priced_at = now
        if balance >= _PLENTY * gas * self._idle_price:
            return 0
        return max(0, gas * _price_with_margin(await self.prices()) - balance)

    async def prices(self) -> Prices:
        """Return prices no older than `price_secs`."""
        now = time.monotonic()
        if self._prices is None or now - self._priced_at > self.price_secs:
            self._prices, self._priced_at = await current_prices(self._rpc, self._policy), now
        return self._prices

    async def _read(self, *, wanted: bool) -> None:
        started = time.monotonic()
        jobs_held, gas = await self._database.read(commitments)
        if jobs_held or wanted:
            self._price = _price_with_margin(await self.prices())
            await self._balances.read()
            self.balance = sum(self._balances.wei.values())
        self._jobs, self.needed, self._read_at = jobs_held, gas * self._price, started
