"""Makes a block on an idle Arbitrum chain, for automations that wait for `block.number` to move.

There it is the parent chain's height, which a call sees only as the latest block recorded it, and
no block is made without a transaction.
"""

import logging

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.next_block import NextBlock
from piecework.keeper.candidates import Market
from piecework.keeper.loss_budget import LossBudget
from piecework.keeper.outbox import Outbox
from piecework.keeper.scheduler import Scheduler

log = logging.getLogger(__name__)

# Seconds without a block. A run that is due waits for one block of the parent chain.
_IDLE_FOR_A_DUE_RUN = 15
_IDLE_FOR_A_CONDITION = 60
_TRANSFER_GAS = 21_000


class Heartbeat:
    def __init__(self, watch: Scheduler, outbox: Outbox, purse: LossBudget) -> None:
        self._watch = watch
        self._outbox = outbox
        self._purse = purse
        self._tried_at = 0

    def is_due(self, block: NextBlock, now: int) -> bool:
        if not (block.counts_parent_blocks and self._outbox.is_empty):
            return False
        idle = now - max(block.head.timestamp, self._tried_at)
        if self._watch.ran_in_this_block:
            return idle >= _IDLE_FOR_A_DUE_RUN
        return self._watch.compares_block and idle >= _IDLE_FOR_A_CONDITION

    def send(self, market: Market, now: int) -> None:
        """Send nothing to the keeper's own address, as unpaid work."""
        self._tried_at = now
        cost = market.prices.overhead
        if market.affordable_gas() < _TRANSFER_GAS or not self._purse.reserve(cost, now):
            log.warning("The chain is idle, and no block was made: see --unpaid-limit.")
            return

        def settle(outcome: TxReceipt | ChainError, now: int) -> None:
            if isinstance(outcome, TxReceipt):
                log.info("Made a block in %(tx_hash)s.", {"tx_hash": outcome.tx_hash})
            else:
                log.warning("The chain is idle, and no block was made. %s", outcome)
                self._purse.spend_on_chores(-cost, now)

        self._outbox.send(Call(self._outbox.address, b""), 0, settle)
