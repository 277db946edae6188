"""Broadcasts a sender's transactions, and deals with the endpoint's rejections.

A known wording only saves time. Any rejection that lasts is checked against the balance and the
endpoint's fee limits, and reported if neither explains it.
"""

import logging
import time
from contextlib import suppress

from piecework.chain.abi.calls import Call
from piecework.chain.errors import Reverted, RpcError
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx import transactions
from piecework.chain.tx.fee_limits import FeeLimits, wording_of
from piecework.chain.tx.journal import TxRecord, Version
from piecework.chain.tx.pending import PendingTx, PendingTxs
from piecework.chain.tx.policy import (
    GasFees,
    Policy,
    Rejection,
    above_the_tx_fee_cap,
    below_the_minimum_tip,
    capped,
    classify,
    market_fees,
    outbid,
    with_margin,
)
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.keys import Wallet

log = logging.getLogger(__name__)

# Uses a nonce and does nothing else. Not sent to ourselves, as the key's account may have code.
NO_OP = Call(ZERO_ADDRESS, b"")
_ACCEPTED = (Rejection.KNOWN, Rejection.NONCE_USED)
_FEE_LIMITS = (Rejection.MIN_TIP, Rejection.TX_FEE_CAP)
_CURES = (
    "Use another RPC endpoint, or if that is about fees, check PIECEWORK_MAX_FEE_PER_GAS and "
    "PIECEWORK_MAX_PRIORITY_FEE_PER_GAS."
)


class Broadcaster:
    """Each step may raise ChainError at any point, and is safe to run again."""

    def __init__(
        self, rpc: Rpc, wallet: Wallet, flights: PendingTxs, limits: FeeLimits, policy: Policy
    ) -> None:
        self._rpc = rpc
        self._wallet = wallet
        self._flights = flights
        self._limits = limits
        self._policy = policy
        self.no_funds = (
            f"{wallet.address} has too little of the chain's native coin to pay for gas: "
            "send it some."
        )

    async def broadcast(self) -> None:
        """Offer what is due in nonce order, and stop at one that is rejected: no gap is sent."""
        for flight in self._flights.unmined():
            if flight.due and not await self._offer(flight):
                return

    async def reprice(self, flight: PendingTx, fees: GasFees) -> None:
        """Make the version with `fees` the one that is broadcast. The others stay watched."""
        tx_hash, _ = transactions.sign(self._wallet, flight.record, fees)
        others = (each for each in flight.record.versions if each.tx_hash != tx_hash)
        await self._flights.update(flight, versions=(*others, Version(tx_hash=tx_hash, fees=fees)))
        flight.progress.priced_at, flight.progress.priced_in_block = time.monotonic(), None
        flight.due = True
        log.info("Nonce %d now offers %d wei for each gas.", flight.record.nonce, fees.max_fee)

    async def gas_for_no_op(self) -> int:
        # More than 21,000 on a rollup that charges for data in gas.
        estimate = await transactions.estimate_gas(self._rpc, NO_OP, self._wallet.address)
        return with_margin(estimate, 2 * estimate, self._policy)

    async def _offer(self, flight: PendingTx) -> bool:
        """Broadcast the newest version. Returns whether later nonces may follow it."""
        progress, was_exposed = flight.progress, flight.exposed
        flight.exposed = True  # Unless an answer comes back.
        refusal, message = await self._send(flight.record, flight.record.newest.fees)
        if refusal is not None:
            flight.exposed = was_exposed
            if refusal is Rejection.UNRECOGNISED:
                flight.unclear_rejections.add(wording_of(message))
                refusal = refusal if await self._can_pay(flight.record) else Rejection.NO_FUNDS
            await self._rejected(flight, refusal, message)
            return False
        flight.due = False
        progress.offered_at = time.monotonic()
        progress.refusal = progress.refused_since = progress.stuck_because = None
        return True

    async def _send(self, record: TxRecord, fees: GasFees) -> tuple[Rejection | None, str]:
        try:
            await transactions.broadcast(self._rpc, self._wallet, record, fees)
        except Reverted as error:
            # The words are a contract's, and Hardhat says them of a transaction that it mined.
            with suppress(RpcError):
                tx_hash, _ = transactions.sign(self._wallet, record, fees)
                if await self._rpc.call("eth_getTransactionByHash", tx_hash):
                    return None, ""
            return Rejection.UNRECOGNISED, error.message
        except RpcError as error:
            if (refusal := classify(error.message)) not in _ACCEPTED:
                return refusal, error.message
        return None, ""

    async def _can_pay(self, record: TxRecord) -> bool:
        with suppress(RpcError):
            balance = await transactions.native_balance(self._rpc, record.sender)
            return balance >= record.gas * record.newest.fees.max_fee + record.value
        return True

    async def _rejected(self, flight: PendingTx, refusal: Rejection, message: str) -> None:
        record, progress, now = flight.record, flight.progress, time.monotonic()
        is_new = progress.refusal is not refusal or progress.refused_since is None
        since = now if is_new or progress.refused_since is None else progress.refused_since
        progress.refusal, progress.refused_since = refusal, since
        if refusal is Rejection.NO_FUNDS:
            if not self._policy.wait_for_funds:
                await self._fail(flight, self.no_funds)
            elif is_new:
                log.warning("Nonce %d is held up. %s", record.nonce, self.no_funds)
            return

        reason = f"The chain refused the transaction: {message}"
        is_lasting = refusal in _FEE_LIMITS or now - since >= self._policy.bump_after
        # Cancelling costs gas, so it is first ruled out that other fees would do.
        may_cancel = refusal is Rejection.INVALID and flight.may_be_held
        rejection = (record.gas, record.newest.fees, message)
        if self._limits.explains(*rejection) or (
            (is_lasting or may_cancel) and await self._limits.learn(*rejection)
        ):
            flight.unclear_rejections.discard(wording_of(message))
            await self._keep_to_limits(flight, reason)
            return

        if is_new and refusal is not Rejection.BUSY:
            log.warning("Nonce %d is held up. %s", record.nonce, reason)
        if is_lasting:
            progress.stuck_because = f"{reason.rstrip('.')}. {_CURES}"
        is_overdue = now - since >= self._policy.patience
        if refusal is Rejection.INVALID or (refusal is Rejection.UNRECOGNISED and is_overdue):
            await self._fail(flight, reason)
        elif flight.may_be_held:
            if refusal is Rejection.TX_FEE_CAP:
                await self._fall_back(flight)
        elif refusal is Rejection.TX_FEE_CAP or (is_lasting and not self._policy.wait_for_funds):
            await self._fail(flight, reason)

    async def _keep_to_limits(self, flight: PendingTx, reason: str) -> None:
        """Sign it with fees that the endpoint accepts. What a pool may hold is never cancelled."""
        gas, old = flight.record.gas, flight.record.newest.fees
        policy = self._limits.policy.for_gas(gas)
        base_fee = (await get_header(self._rpc)).base_fee
        tip = await transactions.suggested_tip(self._rpc)
        too_big = above_the_tx_fee_cap(gas, base_fee, tip, policy)
        obstacle = too_big or below_the_minimum_tip(policy)
        # A batch that is too big can be split. For a tip, only a command does not wait.
        if obstacle and not flight.may_be_held and (too_big or not policy.wait_for_funds):
            await self._fail(flight, obstacle)
        elif old.max_fee <= policy.max_fee_per_gas or not await self._fall_back(flight):
            fees = capped(GasFees(*map(max, old, market_fees(base_fee, tip, policy))), policy)
            if fees == old or below_the_minimum_tip(policy):
                flight.progress.stuck_because = obstacle or reason
            else:
                flight.progress.refusal = flight.progress.stuck_because = None
                await self.reprice(flight, fees)

    async def _fall_back(self, flight: PendingTx) -> bool:
        """Go back to a version that the endpoint holds or accepts. Returns whether one is found."""
        record = flight.record
        for version in reversed(record.versions):
            if version.gives_up_because is None and await self._is_held(flight, version):
                if version != record.newest:
                    await self.reprice(flight, version.fees)
                flight.due, flight.progress.offered_at = False, time.monotonic()
                flight.progress.refusal = flight.progress.stuck_because = None
                return True
        return False

    async def _is_held(self, flight: PendingTx, version: Version) -> bool:
        with suppress(RpcError):
            if await self._rpc.call("eth_getTransactionByHash", version.tx_hash):
                return True
        if version == flight.record.newest or not flight.exposed:
            return False
        return (await self._send(flight.record, version.fees))[0] is None

    async def _fail(self, flight: PendingTx, reason: str) -> None:
        """If some node may hold it, it has failed only once something else has used its nonce."""
        if not flight.may_be_held:
            await self._flights.update(flight, rejection=reason, data=b"")
            return
        if time.monotonic() - flight.progress.cancelled_at < self._policy.resend_after:
            return
        if await self._fall_back(flight):
            return
        gas = await self.gas_for_no_op()
        fees = capped(outbid(flight.record.newest.fees), self._policy)
        blank = flight.record.model_copy(
            update={"to": NO_OP.to, "data": b"", "value": 0, "gas": gas}
        )
        tx_hash, _ = transactions.sign(self._wallet, blank, fees)
        if all(version.tx_hash != tx_hash for version in flight.record.versions):
            version = Version(tx_hash=tx_hash, fees=fees, gives_up_because=reason)
            await self._flights.update(flight, versions=(*flight.record.versions, version))
        await self._send(blank, fees)
        flight.progress.cancelled_at = time.monotonic()
