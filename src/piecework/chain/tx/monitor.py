"""Takes recorded transactions to the chain, and keeps them there until they are final."""

import logging
import math
import time
from collections import deque
from contextlib import suppress

from piecework.chain.abi.calls import Call
from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import (
    BlockHeader,
    finalized_height,
    is_canonical,
)
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import DEFAULT_CONFIRMATIONS, Confirmations
from piecework.chain.rpc.head import HeadTracker
from piecework.chain.rpc.idle import makes_blocks_on_demand
from piecework.chain.tx import transactions
from piecework.chain.tx.broadcaster import NO_OP, Broadcaster
from piecework.chain.tx.fee_bump import (
    ChainView,
    NextAction,
    bumped,
    is_due_again,
    is_too_cheap,
    next_action,
)
from piecework.chain.tx.fee_limits import FeeLimits
from piecework.chain.tx.journal import TxReceipt, TxRecord, Version
from piecework.chain.tx.nonces import NonceSearch
from piecework.chain.tx.pending import PendingTx, PendingTxs, Spent
from piecework.chain.tx.policy import (
    GasFees,
    Policy,
    above_the_cap,
    can_outbid,
    in_gwei,
    market_fees,
)
from piecework.chain.tx.readings import TipAndNonce
from piecework.chain.tx.reorgs import is_in_chain, is_still_mined, requeue_reorged
from piecework.keys.signer import Signer
from piecework.runtime.tasks import all_of

log = logging.getLogger(__name__)

NONCE_TAKEN = "Something else that has this key sent a transaction first."
# Finality arrives in bursts, and new transactions wait while a review runs.
_CLOSED_AT_ONCE = 64
_WAITS_KEPT = 8
# Even a chain that mines on demand often has no receipt the moment that it accepts a transaction.
SOONEST_RECEIPT_SECS = 0.001


class TxMonitor:
    """Watches pending transactions. Each step may raise ChainError, and is safe to repeat."""

    def __init__(
        self,
        rpc: Rpc,
        heads: HeadTracker,
        signer: Signer,
        chain_id: int,
        txs: PendingTxs,
        policy: Policy,
    ) -> None:
        self._rpc = rpc
        self._heads = heads
        self._signer = signer
        self._chain_id = chain_id
        self._txs = txs
        self._policy = policy
        self._reviewed_head: str | None = None
        self._reviewed_unmined: list[PendingTx] = []
        self._closed_head: str | None = None
        self._reviewed_at = self._closed_at = -math.inf
        self.waits: deque[float] = deque(maxlen=_WAITS_KEPT)
        """The seconds from broadcast to the poll that found a receipt, for the last few."""
        self.readings = TipAndNonce(rpc, signer.address, policy.reuse_readings_for)
        self.finality = Confirmations(rpc, chain_id, policy.confirmations, max_age=0)
        self.spent = Spent()
        self.priced_out: str | None = None
        self.held_back: str | None = None
        self.limits = FeeLimits(rpc, chain_id, policy)
        self.broadcaster = Broadcaster(rpc, signer, txs, self.limits, policy)

    async def record(
        self, call: Call, gas: int, fees: GasFees, chain_nonce: int, **fields: object
    ) -> PendingTx:
        unsigned = TxRecord(
            chain_id=self._chain_id,
            sender=self._signer.address,
            key=None,
            to=call.to,
            data=call.data,
            value=call.value,
            gas=gas,
            nonce=chain_nonce,
        ).model_copy(update=fields)
        return await self._txs.add(chain_nonce, lambda nonce: self._signed(unsigned, nonce, fees))

    async def poll_receipts(self) -> None:
        """Look for receipts. Nothing is mined before the first in line, so that is asked alone."""
        waiting, long_enough_ago = self._txs.unmined(), time.monotonic() - SOONEST_RECEIPT_SECS
        if not waiting or waiting[0].progress.broadcast_at > long_enough_ago:
            return
        if await self._poll_receipt(waiting[0]):
            await all_of(map(self._poll_receipt, waiting[1:]))

    async def review(self) -> None:
        """Compare the queue with the chain: reorgs, finality, drops, fees, lost nonces and gaps."""
        head, now = await self._heads.recent(), time.monotonic()
        if self._is_reviewed(head, now):
            return
        if head.hash != self._reviewed_head:
            await requeue_reorged(self._rpc, self._heads, self._txs.mined())
        if waiting := self._txs.unmined():
            nonce = await transactions.nonce_of(self._rpc, self._signer.address)
            self.readings.note_used(nonce)
            chain = ChainView(head.number, head.base_fee, nonce)
            await self.limits.refresh()
            self._note_caps(waiting, chain)
            for tx in waiting:
                await self._advance(tx, chain)
            await self._fill_gap(nonce, head)
        else:
            self.priced_out = self.held_back = None
        await self._confirm()
        is_due = (
            head.hash != self._closed_head and now - self._closed_at >= self._policy.resend_after
        )
        if is_due and await self._close_final(head):
            self._closed_head, self._closed_at = head.hash, now
        self._reviewed_head, self._reviewed_unmined, self._reviewed_at = head.hash, waiting, now

    def _is_reviewed(self, head: BlockHeader, now: float) -> bool:
        """Return whether a review would only repeat the last one's requests, to the same end."""
        return (
            (head.hash, self._txs.unmined()) == (self._reviewed_head, self._reviewed_unmined)
            and now - self._reviewed_at < self._policy.resend_after / 2
            # There, time that passes without a block counts as confirmations.
            and not makes_blocks_on_demand(head)
        )

    async def _poll_receipt(self, tx: PendingTx) -> bool:
        waited = time.monotonic() - tx.progress.broadcast_at
        receipt = await transactions.find_receipt(self._rpc, tx.record.versions)
        if receipt is not None:
            if math.isfinite(waited):  # Else no broadcast of it was seen accepted.
                self.waits.append(waited)
            self._on_mined(tx, receipt)
        return receipt is not None

    def _on_mined(self, tx: PendingTx, receipt: TxReceipt) -> None:
        tx.set_receipt(receipt)
        if not tx.counted:
            tx.counted = True
            self.spent.add(receipt)

    async def _confirm(self) -> None:
        waiting = [tx for tx in self._txs.mined() if not tx.confirmed]
        if not waiting or await self.finality.confirmations() == 1:
            return
        height = await self.finality.height()
        deep = [tx for tx in waiting if _block_of(tx) <= height]
        still_mined = await all_of(is_still_mined(self._rpc, tx) for tx in deep)
        for tx, stands in zip(deep, still_mined, strict=True):
            tx.confirmed = stands

    async def _close_final(self, head: BlockHeader) -> bool:
        """Stop watching final transactions, a few at a time. Return whether that was all."""
        if not (mined := self._txs.mined()):
            return True
        height, stated = await finalized_height(self._rpc), self._policy.confirmations
        if height is None:
            height = head.number - max(self._policy.final_depth, stated or 0)
        else:  # Hardhat calls its head finalized.
            height = min(height, head.number + 1 - (stated or DEFAULT_CONFIRMATIONS))
        deep = [tx for tx in mined if _block_of(tx) <= height][:_CLOSED_AT_ONCE]
        if deep:
            await self._heads.read()  # An older head may be on a fork that was not finalized.
        still_mined = await all_of(is_in_chain(self._rpc, self._heads, tx) for tx in deep)
        for tx, stands in zip(deep, still_mined, strict=True):
            if stands:
                self.readings.note_used(tx.record.nonce + 1)
                await self._txs.update(tx, final_receipt=tx.receipt, data=b"")
        return len(deep) < _CLOSED_AT_ONCE

    async def _advance(self, tx: PendingTx, chain: ChainView) -> None:
        record, progress, now = tx.record, tx.progress, time.monotonic()
        if progress.priced_in_block is None:
            progress.priced_in_block = chain.head
        policy = self.limits.policy.for_gas(record.gas)
        step = next_action(record.nonce, record.newest.fees, progress, chain, now, policy)
        if step is not NextAction.FIND_WHO_USED_THE_NONCE:
            tx.search = None
        match step:
            case NextAction.RESEND:
                tx.due = True
            case NextAction.BUMP:
                await self._bump(tx, chain)
            case NextAction.FIND_WHO_USED_THE_NONCE:
                if await self._lost_its_nonce(tx, chain):
                    await self._resend_with_new_nonce(tx, chain)

    def _note_caps(self, waiting: list[PendingTx], chain: ChainView) -> None:
        held = self.priced_out = above_the_cap(chain.base_fee, self._policy)
        first, now = waiting[0], time.monotonic()
        nonce, fees = first.record.nonce, first.record.newest.fees
        policy = self.limits.policy.for_gas(first.record.gas)
        if not (held or can_outbid(fees, policy)) and is_too_cheap(
            nonce, fees, first.progress, chain, now, policy
        ):
            remedy = (
                "the RPC endpoint's --rpc.txfeecap"
                if can_outbid(fees, self._policy)
                else "PIECEWORK_MAX_FEE_PER_GAS and PIECEWORK_MAX_PRIORITY_FEE_PER_GAS"
            )
            held = (
                f"Nonce {nonce} is not being mined at {in_gwei(fees.max_fee)} with a tip of "
                f"{in_gwei(fees.tip)}, and the fee caps allow no more: wait, or raise {remedy}."
            )
        self.held_back = held

    async def _bump(self, tx: PendingTx, chain: ChainView) -> None:
        gas = tx.record.gas
        market = await self._market(chain.base_fee, gas)
        if fees := bumped(tx.record.newest.fees, market, self.limits.policy.for_gas(gas)):
            await self.broadcaster.reprice(tx, fees)
            tx.progress.priced_in_block = chain.head
        else:
            tx.due |= is_due_again(tx.progress, time.monotonic(), self._policy)

    async def _lost_its_nonce(self, tx: PendingTx, chain: ChainView) -> bool:
        """Return whether a confirmed block used its nonce otherwise. No receipt is no proof."""
        with suppress(RpcError):
            if await self._poll_receipt(tx):
                return False
        record = tx.record
        # A reorg may put a transaction in a block below the head at which it was signed.
        earliest = max(0, record.signed_in_block - self._policy.final_depth)
        tx.search = tx.search or NonceSearch(record.sender, record.nonce, earliest)
        if (use := await tx.search.advance(self._rpc, chain.head)) is None:
            return False
        is_deep = use.block.number <= await self.finality.height()
        if not await is_canonical(self._rpc, use.block):
            tx.search = None
            return False
        if use.tx_hash is None or all(each.tx_hash != use.tx_hash for each in record.versions):
            return is_deep
        if receipt := await transactions.receipt_in_block(self._rpc, use.tx_hash, use.block):
            self._on_mined(tx, receipt)
        return False

    async def _resend_with_new_nonce(self, tx: PendingTx, chain: ChainView) -> None:
        if tx.record.fills_gap:
            await self._txs.update(tx, rejection="The gap closed by itself.")
            return
        if self._policy.nonce is not None:
            await self._txs.update(tx, rejection=NONCE_TAKEN)
            return
        log.warning("Something else used our key's nonce %d: sending again.", tx.record.nonce)
        fees = await self._market(chain.base_fee, tx.record.gas)
        pending = await transactions.nonce_of(self._rpc, self._signer.address, pending=True)
        await self._txs.renumber(
            tx,
            max(pending, chain.nonce),
            lambda record, nonce: self._signed(record, nonce, fees),
        )
        tx.set_receipt(None)
        tx.due, tx.maybe_accepted = True, False
        tx.unclear_rejections.clear()

    async def _fill_gap(self, chain_nonce: int, head: BlockHeader) -> None:
        """Use up a nonce that nothing holds and that later transactions wait behind."""
        if not self._waits_behind(chain_nonce):
            return
        if await transactions.nonce_of(self._rpc, self._signer.address, pending=True) > chain_nonce:
            return
        gas = await self.broadcaster.gas_for_no_op()
        fees = await self._market(head.base_fee, gas)
        if self._waits_behind(chain_nonce):
            await self.record(
                NO_OP, gas, fees, chain_nonce, fills_gap=True, signed_in_block=head.number
            )

    def _waits_behind(self, nonce: int) -> bool:
        if any(tx.record.nonce == nonce for tx in self._txs):
            return False
        return any(tx.record.nonce > nonce for tx in self._txs.unmined())

    async def _market(self, base_fee: int, gas: int) -> GasFees:
        tip = await transactions.suggested_tip(self._rpc)
        return market_fees(base_fee, tip, self.limits.policy.for_gas(gas))

    def _signed(self, record: TxRecord, nonce: int, fees: GasFees) -> TxRecord:
        record = record.model_copy(update={"nonce": nonce})
        tx_hash, _ = transactions.sign(self._signer, record, fees)
        return record.model_copy(update={"versions": (Version(tx_hash=tx_hash, fees=fees),)})


def _block_of(tx: PendingTx) -> int:
    assert tx.receipt is not None
    return tx.receipt.block
