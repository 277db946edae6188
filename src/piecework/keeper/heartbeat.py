"""Makes a block on an idle Arbitrum chain, for automations that wait for `block.number` to move.

There it is the parent chain's height, which a call sees only as the latest block recorded it, and
no block is made without a transaction.
"""

import logging

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.next_block import NextBlock
from piecework.chain.tx.policy import INTRINSIC_GAS
from piecework.keeper.in_flight import InFlightTxs
from piecework.keeper.loss_budget import LossBudget
from piecework.keeper.profitability import Pricing
from piecework.keeper.scheduler import Scheduler

log = logging.getLogger(__name__)

# Seconds without a block. A run that is due waits for one block of the parent chain.
_IDLE_FOR_A_DUE_RUN = 15
_IDLE_FOR_A_CONDITION = 60


class Heartbeat:
    def __init__(self, scheduler: Scheduler, in_flight: InFlightTxs, budget: LossBudget) -> None:
        self._scheduler = scheduler
        self._in_flight = in_flight
        self._budget = budget
        self._tried_at = 0

    def is_due(self, block: NextBlock, now: int) -> bool:
        if not (block.counts_parent_blocks and self._in_flight.is_empty):
            return False
        idle = now - max(block.head.timestamp, self._tried_at)
        if self._scheduler.ran_in_this_block:
            return idle >= _IDLE_FOR_A_DUE_RUN
        return self._scheduler.compares_block and idle >= _IDLE_FOR_A_CONDITION

    def send(self, pricing: Pricing, now: int) -> None:
        """Send nothing to the keeper's own address, as unpaid work."""
        self._tried_at = now
        cost = pricing.prices.overhead
        if pricing.affordable_gas() < INTRINSIC_GAS or not self._budget.reserve(cost, now):
            log.warning("The chain is idle, and no block was made: see --unpaid-limit.")
            return

        def settle(outcome: TxReceipt | ChainError, now: int) -> None:
            if isinstance(outcome, TxReceipt):
                log.info("Made a block in %(tx_hash)s.", {"tx_hash": outcome.tx_hash})
            else:
                log.warning("The chain is idle, and no block was made. %s", outcome)
                self._budget.spend_unpaid(-cost, now)

        self._in_flight.send(Call(self._in_flight.address, b""), 0, settle)
