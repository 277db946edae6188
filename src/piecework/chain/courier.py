"""Takes recorded transactions to the chain, and keeps them there until they are final."""

import logging
import time

from piecework.chain import transactions
from piecework.chain.blocks import Header, get_header
from piecework.chain.contracts import Call
from piecework.chain.flights import Flight, Flights
from piecework.chain.journal import Record, Version
from piecework.chain.pacing import all_of
from piecework.chain.policy import (
    ChainView,
    Fees,
    Policy,
    Refusal,
    Step,
    bumped,
    classify,
    market_fees,
    next_step,
    outbid,
    with_margin,
)
from piecework.chain.rpc import Reverted, Rpc, RpcError
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.keys import Wallet

log = logging.getLogger(__name__)

# Uses a nonce and does nothing else. Not sent to ourselves, as the key's account may have code.
_NOTHING = Call(ZERO_ADDRESS, b"")
# Finality arrives in bursts, and new transactions wait while a review runs.
_CLOSED_AT_ONCE = 64


class Courier:
    """Each step may raise ChainError at any point, and is safe to run again."""

    def __init__(
        self, rpc: Rpc, wallet: Wallet, chain_id: int, flights: Flights, policy: Policy
    ) -> None:
        self._rpc = rpc
        self._wallet = wallet
        self._chain_id = chain_id
        self._flights = flights
        self._policy = policy
        self._reviewed_head: str | None = None
        self.no_funds = (
            f"{wallet.address} has too little of the chain's native coin to pay for gas: "
            "send it some."
        )

    async def record(
        self, call: Call, gas: int, fees: Fees, chain_nonce: int, **fields: object
    ) -> Flight:
        draft = Record(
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

    async def broadcast(self) -> None:
        """Offer what is due in nonce order, and stop at one that is refused: no gap is sent."""
        for flight in self._flights.unmined():
            if flight.due and not await self._offer(flight):
                return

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
            for flight in waiting:
                await self._advance(flight, ChainView(head.number, head.base_fee, nonce))
            await self._fill_gap(nonce, head)
        if head.hash != self._reviewed_head:
            await self._close_final(head)
        self._reviewed_head = head.hash

    async def _offer(self, flight: Flight) -> bool:
        """Broadcast the newest version. Returns whether later nonces may follow it."""
        progress, was_exposed = flight.progress, flight.exposed
        flight.exposed = True  # Unless a clear refusal comes back.
        try:
            await self._send(flight.record, flight.record.newest.fees)
        except (RpcError, Reverted) as error:
            refusal = classify(error.message)
            if refusal not in (Refusal.KNOWN, Refusal.NONCE_USED):
                flight.exposed = was_exposed or refusal is Refusal.UNRECOGNISED
                await self._refused(flight, refusal, error.message)
                return False
        flight.due = False
        progress.offered_at = time.monotonic()
        progress.refusal = progress.refused_since = None
        return True

    async def _refused(self, flight: Flight, refusal: Refusal, message: str) -> None:
        progress, now = flight.progress, time.monotonic()
        no_funds = refusal is Refusal.NO_FUNDS
        reason = self.no_funds if no_funds else f"The chain refused the transaction: {message}"
        if progress.refusal is not refusal or progress.refused_since is None:
            progress.refusal, progress.refused_since = refusal, now
            if refusal is not Refusal.BUSY and (self._policy.wait_for_funds or not no_funds):
                log.warning("Nonce %d is held up. %s", flight.record.nonce, reason)

        hopeless = refusal is Refusal.INVALID or (no_funds and not self._policy.wait_for_funds)
        if hopeless and not flight.exposed:
            await self._flights.update(flight, rejection=reason, data=b"")
        elif hopeless or (
            refusal is Refusal.UNRECOGNISED
            and now - progress.refused_since >= self._policy.patience
        ):
            await self._give_up(flight, reason)

    async def _give_up(self, flight: Flight, reason: str) -> None:
        """Some node may hold it, so it has failed only once something else has used its nonce."""
        gas = await self._gas_for_nothing()
        fees = outbid(flight.record.newest.fees)
        blank = flight.record.model_copy(
            update={"to": _NOTHING.to, "data": b"", "value": 0, "gas": gas}
        )
        tx_hash, _ = transactions.sign(self._wallet, blank, fees)
        if all(version.tx_hash != tx_hash for version in flight.record.versions):
            version = Version(tx_hash=tx_hash, fees=fees, gives_up_because=reason)
            await self._flights.update(flight, versions=(*flight.record.versions, version))
        await self._send(blank, fees)

    async def _send(self, record: Record, fees: Fees) -> None:
        _, raw = transactions.sign(self._wallet, record, fees)
        await self._rpc.call("eth_sendRawTransaction", raw)

    async def _look_for(self, flight: Flight) -> bool:
        receipt = await transactions.find_receipt(self._rpc, flight.record.versions)
        if receipt is not None:
            flight.see(receipt)
        return receipt is not None

    async def _still_mined(self, flight: Flight) -> bool:
        """Whether it is in the block where it was last seen. If not, it is watched again."""
        receipt = await transactions.find_receipt(self._rpc, flight.record.versions)
        if receipt and flight.receipt and receipt.block_hash == flight.receipt.block_hash:
            return True
        log.warning("The block that held nonce %d is gone.", flight.record.nonce)
        flight.see(receipt)
        return False

    async def _notice_reorg(self) -> None:
        # A block's hash vouches for every block before it.
        for flight in reversed(self._flights.mined()):
            if await self._still_mined(flight):
                return

    async def _close_final(self, head: Header) -> None:
        if not (mined := self._flights.mined()):
            return
        height = await transactions.final_height(self._rpc, head.number, self._policy.final_depth)
        deep = [flight for flight in mined if flight.receipt and flight.receipt.block <= height]
        deep = deep[:_CLOSED_AT_ONCE]
        for flight, stands in zip(deep, await all_of(map(self._still_mined, deep)), strict=True):
            if stands:
                await self._flights.update(flight, final_receipt=flight.receipt, data=b"")

    async def _advance(self, flight: Flight, chain: ChainView) -> None:
        record, progress, now = flight.record, flight.progress, time.monotonic()
        if progress.priced_in_block is None:
            progress.priced_in_block = chain.head
        step = next_step(record.nonce, record.newest.fees, progress, chain, now, self._policy)
        if step is not Step.FIND_WHO_USED_THE_NONCE:
            progress.overtaken_since = progress.spotted_in_block = None
        match step:
            case Step.RESEND:
                flight.due = True
            case Step.BUMP:
                await self._bump(flight, chain)
            case Step.FIND_WHO_USED_THE_NONCE:
                if await self._lost_its_nonce(flight, chain):
                    await self._start_again(flight, chain)

    async def _bump(self, flight: Flight, chain: ChainView) -> None:
        fees = bumped(flight.record.newest.fees, await self._market(chain.base_fee), self._policy)
        if fees is None:
            return
        tx_hash, _ = transactions.sign(self._wallet, flight.record, fees)
        version = Version(tx_hash=tx_hash, fees=fees)
        await self._flights.update(flight, versions=(*flight.record.versions, version))
        flight.progress.priced_at, flight.progress.priced_in_block = time.monotonic(), chain.head
        flight.due = True
        log.info("Nonce %d now offers %d wei for each gas.", flight.record.nonce, fees.max_fee)

    async def _lost_its_nonce(self, flight: Flight, chain: ChainView) -> bool:
        """A missing receipt proves nothing, since the node that was asked may be behind."""
        if await self._look_for(flight):
            return False
        record, progress, now = flight.record, flight.progress, time.monotonic()
        since = progress.overtaken_since
        if since is not None and now - since < self._policy.patience:
            return False
        progress.overtaken_since = now
        top = progress.spotted_in_block or chain.head
        user = await transactions.find_user_of_nonce(self._rpc, record.sender, record.nonce, top)
        if user is None:
            return since is not None
        tx_hash, progress.spotted_in_block = user
        return all(version.tx_hash != tx_hash for version in record.versions)

    async def _start_again(self, flight: Flight, chain: ChainView) -> None:
        if flight.record.fills_gap:
            await self._flights.update(flight, rejection="The gap closed by itself.")
            return
        log.warning("Something else used our key's nonce %d: sending again.", flight.record.nonce)
        fees = await self._market(chain.base_fee)
        pending = await transactions.nonce_of(self._rpc, self._wallet.address, pending=True)
        await self._flights.renumber(
            flight,
            max(pending, chain.nonce),
            lambda record, nonce: self._signed(record, nonce, fees),
        )
        flight.see(None)
        flight.due, flight.exposed = True, False

    async def _fill_gap(self, chain_nonce: int, head: Header) -> None:
        """Use up a nonce that nothing holds and that later transactions wait behind."""
        if not self._waits_behind(chain_nonce):
            return
        if await transactions.nonce_of(self._rpc, self._wallet.address, pending=True) > chain_nonce:
            return
        gas, fees = await self._gas_for_nothing(), await self._market(head.base_fee)
        if self._waits_behind(chain_nonce):
            await self.record(_NOTHING, gas, fees, chain_nonce, fills_gap=True)

    def _waits_behind(self, nonce: int) -> bool:
        if any(flight.record.nonce == nonce for flight in self._flights):
            return False
        return any(flight.record.nonce > nonce for flight in self._flights.unmined())

    async def _gas_for_nothing(self) -> int:
        # More than 21,000 on a rollup that charges for data in gas.
        estimate = await transactions.estimate_gas(self._rpc, _NOTHING, self._wallet.address)
        return with_margin(estimate, 2 * estimate, self._policy)

    async def _market(self, base_fee: int) -> Fees:
        return market_fees(base_fee, await transactions.suggested_tip(self._rpc), self._policy)

    def _signed(self, record: Record, nonce: int, fees: Fees) -> Record:
        record = record.model_copy(update={"nonce": nonce})
        tx_hash, _ = transactions.sign(self._wallet, record, fees)
        return record.model_copy(update={"versions": (Version(tx_hash=tx_hash, fees=fees),)})
