"""Takes recorded transactions to the chain, and keeps them there until they are final."""

import logging
import time
from contextlib import suppress

from piecework.chain.abi.calls import Call
from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import (
    BlockHeader,
    BlockRef,
    finalized_height,
    find_header,
    get_header,
)
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import DEFAULT_CONFIRMATIONS, Confirmations
from piecework.chain.tx import transactions
from piecework.chain.tx.broadcaster import NO_OP, Broadcaster
from piecework.chain.tx.fee_limits import FeeLimits
from piecework.chain.tx.journal import TxReceipt, TxRecord, Version
from piecework.chain.tx.nonces import NonceSearch
from piecework.chain.tx.pending import PendingTx, PendingTxs, Spent
from piecework.chain.tx.policy import (
    ChainView,
    GasFees,
    Policy,
    Step,
    above_the_cap,
    bumped,
    can_outbid,
    in_gwei,
    is_due_again,
    is_too_cheap,
    market_fees,
    next_step,
)
from piecework.protocol.keys import Wallet
from piecework.runtime.tasks import all_of

log = logging.getLogger(__name__)

# Finality arrives in bursts, and new transactions wait while a review runs.
_CLOSED_AT_ONCE = 64


class TxMonitor:
    """Each step may raise ChainError at any point, and is safe to run again."""

    def __init__(
        self, rpc: Rpc, wallet: Wallet, chain_id: int, flights: PendingTxs, policy: Policy
    ) -> None:
        self._rpc = rpc
        self._wallet = wallet
        self._chain_id = chain_id
        self._flights = flights
        self._policy = policy
        self._reviewed_head: str | None = None
        self.depth = Confirmations(rpc, chain_id, policy.confirmations, max_age=0)
        self.spent = Spent()
        self.priced_out: str | None = None
        self.held_back: str | None = None
        self.limits = FeeLimits(rpc, chain_id, policy)
        self.broadcaster = Broadcaster(rpc, wallet, flights, self.limits, policy)

    async def record(
        self, call: Call, gas: int, fees: GasFees, chain_nonce: int, **fields: object
    ) -> PendingTx:
        draft = TxRecord(
            chain_id=self._chain_id,
            sender=self._wallet.address,
            key=None,
            to=call.to,
            data=call.data,
            value=call.value,
            gas=gas,
            nonce=chain_nonce,
        ).model_copy(update=fields)
        return await self._flights.add(chain_nonce, lambda nonce: self._signed(draft, nonce, fees))

    async def collect(self) -> None:
        """Look for receipts. Nothing is mined before the first in line, so that is asked alone."""
        waiting = self._flights.unmined()
        if waiting and await self._look_for(waiting[0]):
            await all_of(map(self._look_for, waiting[1:]))

    async def review(self) -> None:
        """Compare the queue with the chain: reorgs, finality, drops, fees, lost nonces and gaps."""
        head = await get_header(self._rpc)
        if head.hash != self._reviewed_head:
            await self._notice_reorg()
        if waiting := self._flights.unmined():
            nonce = await transactions.nonce_of(self._rpc, self._wallet.address)
            chain = ChainView(head.number, head.base_fee, nonce)
            await self.limits.refresh()
            self._note_caps(waiting, chain)
            for flight in waiting:
                await self._advance(flight, chain)
            await self._fill_gap(nonce, head)
        else:
            self.priced_out = self.held_back = None
        await self._confirm()
        if head.hash != self._reviewed_head:
            await self._close_final(head)
        self._reviewed_head = head.hash

    async def _look_for(self, flight: PendingTx) -> bool:
        receipt = await transactions.find_receipt(self._rpc, flight.record.versions)
        if receipt is not None:
            self._see(flight, receipt)
        return receipt is not None

    def _see(self, flight: PendingTx, receipt: TxReceipt) -> None:
        flight.see(receipt)
        if not flight.counted:
            flight.counted = True
            self.spent.add(receipt)

    async def _stands(self, block: BlockRef) -> bool:
        header = await find_header(self._rpc, block.number)
        return header is not None and header.ref == block

    async def _still_mined(self, flight: PendingTx) -> bool:
        """Whether it is in the block where it was last seen. If not, it is watched again."""
        seen, receipt = flight.receipt, None
        assert seen is not None
        if (header := await find_header(self._rpc, seen.block)) is None:
            # The chain has become shorter, or this node is behind the one that gave the receipt.
            receipt = await transactions.find_receipt(self._rpc, flight.record.versions)
        if seen.block_hash in (header and header.hash, receipt and receipt.block_hash):
            return True
        log.warning("The block that held nonce %(nonce)d is gone.", {"nonce": flight.record.nonce})
        flight.see(receipt)
        return False

    async def _notice_reorg(self) -> None:
        # A block's hash vouches for every block before it.
        for flight in reversed(self._flights.mined()):
            if await self._still_mined(flight):
                return

    async def _confirm(self) -> None:
        waiting = [flight for flight in self._flights.mined() if not flight.confirmed]
        if not waiting or await self.depth.confirmations() == 1:
            return
        height = await self.depth.height()
        deep = [flight for flight in waiting if _block_of(flight) <= height]
        for flight, stands in zip(deep, await all_of(map(self._still_mined, deep)), strict=True):
            flight.confirmed = stands

    async def _close_final(self, head: BlockHeader) -> None:
        if not (mined := self._flights.mined()):
            return
        height, stated = await finalized_height(self._rpc), self._policy.confirmations
        if height is None:
            height = head.number - max(self._policy.final_depth, stated or 0)
        else:  # Hardhat calls its head finalized.
            height = min(height, head.number + 1 - (stated or DEFAULT_CONFIRMATIONS))
        deep = [flight for flight in mined if _block_of(flight) <= height][:_CLOSED_AT_ONCE]
        for flight, stands in zip(deep, await all_of(map(self._still_mined, deep)), strict=True):
            if stands:
                await self._flights.update(flight, final_receipt=flight.receipt, data=b"")

    async def _advance(self, flight: PendingTx, chain: ChainView) -> None:
        record, progress, now = flight.record, flight.progress, time.monotonic()
        if progress.priced_in_block is None:
            progress.priced_in_block = chain.head
        policy = self.limits.policy.for_gas(record.gas)
        step = next_step(record.nonce, record.newest.fees, progress, chain, now, policy)
        if step is not Step.FIND_WHO_USED_THE_NONCE:
            flight.search = None
        match step:
            case Step.RESEND:
                flight.due = True
            case Step.BUMP:
                await self._bump(flight, chain)
            case Step.FIND_WHO_USED_THE_NONCE:
                if await self._lost_its_nonce(flight, chain):
                    await self._start_again(flight, chain)

    def _note_caps(self, waiting: list[PendingTx], chain: ChainView) -> None:
        held = self.priced_out = above_the_cap(chain.base_fee, self._policy)
        first, now = waiting[0], time.monotonic()
        nonce, fees = first.record.nonce, first.record.newest.fees
        policy = self.limits.policy.for_gas(first.record.gas)
        if not (held or can_outbid(fees, policy)) and is_too_cheap(
            nonce, fees, first.progress, chain, now, policy
        ):
            cure = (
                "the RPC endpoint's --rpc.txfeecap"
                if can_outbid(fees, self._policy)
                else "PIECEWORK_MAX_FEE_PER_GAS and PIECEWORK_MAX_PRIORITY_FEE_PER_GAS"
            )
            held = (
                f"Nonce {nonce} is not being mined at {in_gwei(fees.max_fee)} with a tip of "
                f"{in_gwei(fees.tip)}, and the fee caps allow no more: wait, or raise {cure}."
            )
        self.held_back = held

    async def _bump(self, flight: PendingTx, chain: ChainView) -> None:
        gas = flight.record.gas
        market = await self._market(chain.base_fee, gas)
        if fees := bumped(flight.record.newest.fees, market, self.limits.policy.for_gas(gas)):
            await self.broadcaster.reprice(flight, fees)
            flight.progress.priced_in_block = chain.head
        else:
            flight.due |= is_due_again(flight.progress, time.monotonic(), self._policy)

    async def _lost_its_nonce(self, flight: PendingTx, chain: ChainView) -> bool:
        """A missing receipt proves nothing. Only confirmed blocks without any of ours do."""
        with suppress(RpcError):
            if await self._look_for(flight):
                return False
        record = flight.record
        # A reorg may put a transaction in a block below the head at which it was signed.
        earliest = max(0, record.signed_in_block - self._policy.final_depth)
        flight.search = flight.search or NonceSearch(record.sender, record.nonce, earliest)
        if (use := await flight.search.advance(self._rpc, chain.head)) is None:
            return False
        is_deep = use.block.number <= await self.depth.height()
        if not await self._stands(use.block):
            flight.search = None
            return False
        if use.tx_hash is None or all(each.tx_hash != use.tx_hash for each in record.versions):
            return is_deep
        if receipt := await transactions.receipt_in_block(self._rpc, use.tx_hash, use.block):
            self._see(flight, receipt)
        return False

    async def _start_again(self, flight: PendingTx, chain: ChainView) -> None:
        if flight.record.fills_gap:
            await self._flights.update(flight, rejection="The gap closed by itself.")
            return
        log.warning("Something else used our key's nonce %d: sending again.", flight.record.nonce)
        fees = await self._market(chain.base_fee, flight.record.gas)
        pending = await transactions.nonce_of(self._rpc, self._wallet.address, pending=True)
        await self._flights.renumber(
            flight,
            max(pending, chain.nonce),
            lambda record, nonce: self._signed(record, nonce, fees),
        )
        flight.see(None)
        flight.due, flight.exposed = True, False
        flight.unclear_rejections.clear()

    async def _fill_gap(self, chain_nonce: int, head: BlockHeader) -> None:
        """Use up a nonce that nothing holds and that later transactions wait behind."""
        if not self._waits_behind(chain_nonce):
            return
        if await transactions.nonce_of(self._rpc, self._wallet.address, pending=True) > chain_nonce:
            return
        gas = await self.broadcaster.gas_for_no_op()
        fees = await self._market(head.base_fee, gas)
        if self._waits_behind(chain_nonce):
            await self.record(
                NO_OP, gas, fees, chain_nonce, fills_gap=True, signed_in_block=head.number
            )

    def _waits_behind(self, nonce: int) -> bool:
        if any(flight.record.nonce == nonce for flight in self._flights):
            return False
        return any(flight.record.nonce > nonce for flight in self._flights.unmined())

    async def _market(self, base_fee: int, gas: int) -> GasFees:
        tip = await transactions.suggested_tip(self._rpc)
        return market_fees(base_fee, tip, self.limits.policy.for_gas(gas))

    def _signed(self, record: TxRecord, nonce: int, fees: GasFees) -> TxRecord:
        record = record.model_copy(update={"nonce": nonce})
        tx_hash, _ = transactions.sign(self._wallet, record, fees)
        return record.model_copy(update={"versions": (Version(tx_hash=tx_hash, fees=fees),)})


def _block_of(flight: PendingTx) -> int:
    assert flight.receipt is not None
    return flight.receipt.block
