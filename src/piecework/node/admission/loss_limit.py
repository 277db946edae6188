"""Stops taking jobs and channels whose gas fee is below their gas, at the day's limit on losses."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import Connection

from piecework.chain.tx.costs import WEI_PER_ETH, assumed_native_price, cost_of_channel, cost_of_job
from piecework.node.admission.validated import ValidatedOp
from piecework.node.db.database import Database
from piecework.node.errors import ApiError, api_error
from piecework.node.index_view import IndexView
from piecework.node.relay import job_costs
from piecework.node.relay.job_costs import Costs
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.reserve import Reserve
from piecework.node.settings import NodeSettings
from piecework.protocol.ids import to_hex
from piecework.protocol.money import format_amount

DEFAULT_MAX_DAILY_LOSS = Decimal(250)
_ETHEREUM = 1


@dataclass(eq=False)
class LossLimit:
    _database: Database
    _index: IndexView
    _reserve: Reserve
    _settings: NodeSettings
    _chain_id: int
    _decimals: int

    async def rejections(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        """Return the orders, claims and deposits to reject: never one whose fee covers its gas."""
        posts = [op for op in ops if op.operation.kind == "post"]
        claims = {d: to_hex(d.operation.args[0]) for d in ops if d.operation.kind == "claim"}
        deposits = [op for op in ops if KINDS[op.operation.kind].pays_gas_fee]
        if not (posts or claims or deposits):
            return {}
        costs = await self._last_day()
        if (limit := self._limit(costs)) is None or self._loss(costs) < limit:
            return {}
        # A job keeps the fee that it was posted with. The simulation rejects an unknown one.
        posted = await self._database.read(job_costs.gas_fees, set(claims.values()))
        fees = dict.fromkeys(posts, self._index.catalog.fees.gas_fee)
        fees |= {op: posted[job_id] for op, job_id in claims.items() if job_id in posted}
        prices = await self._reserve.prices()
        costs_of = dict.fromkeys(fees, ("job", self._in_tokens(cost_of_job(prices))))
        for op in deposits:
            fees[op] = op.operation.args[1][-1]
            costs_of[op] = ("channel", self._in_tokens(cost_of_channel(prices)))
        return {
            op: self._too_low(fee, *costs_of[op])
            for op, fee in fees.items()
            if fee < costs_of[op][1]
        }

    async def covers_a_job(self, gas_fee: int) -> bool:
        return gas_fee >= self._in_tokens(cost_of_job(await self._reserve.prices()))

    async def daily_loss(self) -> int:
        """Return the atomic units by which the last day's jobs and channels made a loss."""
        return self._loss(await self._last_day())

    async def max_daily_loss(self) -> int | None:
        """Return the loss at which jobs stop, or None while no cost is known."""
        return self._limit(await self._last_day())

    def spare_gas(self, db: Connection) -> int:
        """Return the gas that the last day's fees would still buy, at that day's mean price."""
        costs = job_costs.last_day(db, int(time.time()))
        spent = self._in_tokens(costs.wei)
        return max(0, costs.gas_fees - spent) * costs.gas // spent if spent else 0

    async def _last_day(self) -> Costs:
        return await self._database.read(job_costs.last_day, int(time.time()))

    def _loss(self, costs: Costs) -> int:
        return max(0, self._in_tokens(costs.wei) - costs.gas_fees)

    def _limit(self, costs: Costs) -> int | None:
        """Return the lower of the limit in tokens, and `max_unpaid_gas` at the day's mean price."""
        settings, limits = self._settings, []
        tokens = settings.max_daily_loss
        # Elsewhere the assumed price may be thousands of times too high, or the currency worthless.
        if tokens is None and (settings.coin_price or self._chain_id == _ETHEREUM):
            tokens = DEFAULT_MAX_DAILY_LOSS
        if tokens is not None:
            limits.append(int(tokens.scaleb(self._decimals)))
        if costs.wei:
            limits.append(-(-settings.max_unpaid_gas * self._in_tokens(costs.wei) // costs.gas))
        return min(limits, default=None)

    def _in_tokens(self, wei: int) -> int:
        return -(-wei * self._coin_price() // WEI_PER_ETH)

    def _coin_price(self) -> int:
        if self._settings.coin_price is None:
            return assumed_native_price(self._chain_id, self._decimals)
        return math.ceil(self._settings.coin_price.scaleb(self._decimals))

    def _too_low(self, gas_fee: int, what: str, cost: int) -> ApiError:
        fee, gas, price = (
            format_amount(n, self._decimals) for n in (gas_fee, cost, self._coin_price())
        )
        basis = "an assumed" if self._settings.coin_price is None else "a"
        message = (
            f"The gas fee of {fee} is below a {what}'s gas, which costs {gas} at {basis} price of "
            f"{price} for the native currency, and this node has reached its daily limit on such "
            "losses. Try later, or ask its operator to raise the gas fee or to correct "
            "PIECEWORK_COIN_PRICE."
        )
        return api_error(503, "relay_unavailable", message, "gas_fee_too_low", retry_after=30)
