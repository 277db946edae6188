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
    above_the_tx_fee_cap,
    below_the_minimum_tip,
    capped,
    market_fees,
    outbid,
    with_margin,
)
from piecework.chain.tx.rejections import Rejection, classify
from piecework.keys.signer import Signer
from piecework.protocol.ids import ZERO_ADDRESS

log = logging.getLogger(__name__)

# Uses a nonce and does nothing else. Not sent to ourselves, as the key's account may have code.
NO_OP = Call(ZERO_ADDRESS, b"")
_ACCEPTED = (Rejection.KNOWN, Rejection.NONCE_USED)
_FEE_LIMITS = (Rejection.MIN_TIP, Rejection.TX_FEE_CAP)
_ADVICE = (
    "Use another RPC endpoint, or if that is about fees, check PIECEWORK_MAX_FEE_PER_GAS and "
    "PIECEWORK_MAX_PRIORITY_FEE_PER_GAS."
)


class Broadcaster:
    """Broadcasts pending transactions. Each step may raise ChainError, and is safe to repeat."""

    def __init__(
        self, rpc: Rpc, signer: Signer, txs: PendingTxs, limits: FeeLimits, policy: Policy
    ) -> None:
        self._rpc = rpc
        self._signer = signer
        self._txs = txs
        self._limits = limits
        self._policy = policy
        self.no_funds = (
            f"{signer.address} has too little of the chain's native currency to pay for gas: "
            "send it some."
        )

    async def broadcast(self) -> None:
        """Broadcast what is due in nonce order. Stop at a rejection, so that no gap is sent."""
        for tx in self._txs.unmined():
            if tx.due and not await self._broadcast_one(tx):
                return

    async def reprice(self, tx: PendingTx, fees: GasFees) -> None:
        """Make the version with `fees` the one that is broadcast. The others stay watched."""
        tx_hash, _ = transactions.sign(self._signer, tx.record, fees)
        others = (each for each in tx.record.versions if each.tx_hash != tx_hash)
        await self._txs.update(tx, versions=(*others, Version(tx_hash=tx_hash, fees=fees)))
        tx.progress.priced_at, tx.progress.priced_in_block = time.monotonic(), None
        tx.due = True
        log.info("Nonce %d now offers %d wei for each gas.", tx.record.nonce, fees.max_fee)

    async def gas_for_no_op(self) -> int:
        # More than 21,000 on a rollup that charges for data in gas.
        estimate = await transactions.estimate_gas(self._rpc, NO_OP, self._signer.address)
        return with_margin(estimate, 2 * estimate, self._policy)

    async def _broadcast_one(self, tx: PendingTx) -> bool:
        """Broadcast the newest version. Returns whether later nonces may follow it."""
        progress, was_accepted = tx.progress, tx.maybe_accepted
        tx.maybe_accepted = True  # Unless a response comes back.
        rejection, message = await self._send(tx.record, tx.record.newest.fees)
        if rejection is not None:
            tx.maybe_accepted = was_accepted
            if rejection is Rejection.UNRECOGNISED:
                tx.unclear_rejections.add(wording_of(message))
                rejection = rejection if await self._can_pay(tx.record) else Rejection.NO_FUNDS
            await self._rejected(tx, rejection, message)
            return False
        tx.due = False
        progress.broadcast_at = time.monotonic()
        progress.rejection = progress.rejected_since = progress.stuck_because = None
        return True

    async def _send(self, record: TxRecord, fees: GasFees) -> tuple[Rejection | None, str]:
        try:
            await transactions.broadcast(self._rpc, self._signer, record, fees)
        except Reverted as error:
            # The words are a contract's, and Hardhat says them of a transaction that it mined.
            with suppress(RpcError):
                tx_hash, _ = transactions.sign(self._signer, record, fees)
                if await self._rpc.call("eth_getTransactionByHash", tx_hash):
                    return None, ""
            return Rejection.UNRECOGNISED, error.message
        except RpcError as error:
            if (rejection := classify(error.message)) not in _ACCEPTED:
                return rejection, error.message
        return None, ""

    async def _can_pay(self, record: TxRecord) -> bool:
        with suppress(RpcError):
            balance = await transactions.native_balance(self._rpc, record.sender)
            return balance >= record.gas * record.newest.fees.max_fee + record.value
        return True

    async def _rejected(self, tx: PendingTx, rejection: Rejection, message: str) -> None:
        record, progress, now = tx.record, tx.progress, time.monotonic()
        is_new = progress.rejection is not rejection or progress.rejected_since is None
        since = now if is_new or progress.rejected_since is None else progress.rejected_since
        progress.rejection, progress.rejected_since = rejection, since
        if rejection is Rejection.NO_FUNDS:
            if not self._policy.wait_for_funds:
                await self._fail(tx, self.no_funds)
            elif is_new:
                log.warning("Nonce %d is held up. %s", record.nonce, self.no_funds)
            return

        reason = f"The chain rejected the transaction: {message}"
        is_lasting = rejection in _FEE_LIMITS or now - since >= self._policy.bump_after
        # Cancelling costs gas, so it is first ruled out that other fees would do.
        may_cancel = rejection is Rejection.INVALID and tx.may_be_held
        attempt = (record.gas, record.newest.fees, message)
        if self._limits.explains(*attempt) or (
            (is_lasting or may_cancel) and await self._limits.learn(*attempt)
        ):
            tx.unclear_rejections.discard(wording_of(message))
            await self._keep_to_limits(tx, reason)
            return

        if is_new and rejection is not Rejection.BUSY:
            log.warning("Nonce %d is held up. %s", record.nonce, reason)
        if is_lasting:
            progress.stuck_because = f"{reason.rstrip('.')}. {_ADVICE}"
        is_overdue = now - since >= self._policy.patience
        if rejection is Rejection.INVALID or (rejection is Rejection.UNRECOGNISED and is_overdue):
            await self._fail(tx, reason)
        elif tx.may_be_held:
            if rejection is Rejection.TX_FEE_CAP:
                await self._fall_back(tx)
        elif rejection is Rejection.TX_FEE_CAP or (is_lasting and not self._policy.wait_for_funds):
            await self._fail(tx, reason)

    async def _keep_to_limits(self, tx: PendingTx, reason: str) -> None:
        """Sign it with fees that the endpoint accepts. What a pool may hold is never cancelled."""
        gas, old = tx.record.gas, tx.record.newest.fees
        policy = self._limits.policy.for_gas(gas)
        base_fee = (await get_header(self._rpc)).base_fee
        tip = await transactions.suggested_tip(self._rpc)
        too_big = above_the_tx_fee_cap(gas, base_fee, tip, policy)
        obstacle = too_big or below_the_minimum_tip(policy)
        # A batch that is too big can be split. For a tip, only a command does not wait.
        if obstacle and not tx.may_be_held and (too_big or not policy.wait_for_funds):
            await self._fail(tx, obstacle)
        elif old.max_fee <= policy.max_fee_per_gas or not await self._fall_back(tx):
            fees = capped(GasFees(*map(max, old, market_fees(base_fee, tip, policy))), policy)
            if fees == old or below_the_minimum_tip(policy):
                tx.progress.stuck_because = obstacle or reason
            else:
                tx.progress.rejection = tx.progress.stuck_because = None
                await self.reprice(tx, fees)

    async def _fall_back(self, tx: PendingTx) -> bool:
        """Go back to a version that the endpoint holds or accepts. Returns whether one is found."""
        record = tx.record
        for version in reversed(record.versions):
            if version.gives_up_because is None and await self._is_held(tx, version):
                if version != record.newest:
                    await self.reprice(tx, version.fees)
                tx.due, tx.progress.broadcast_at = False, time.monotonic()
                tx.progress.rejection = tx.progress.stuck_because = None
                return True
        return False

    async def _is_held(self, tx: PendingTx, version: Version) -> bool:
        with suppress(RpcError):
            if await self._rpc.call("eth_getTransactionByHash", version.tx_hash):
                return True
        if version == tx.record.newest or not tx.maybe_accepted:
            return False
        return (await self._send(tx.record, version.fees))[0] is None

    async def _fail(self, tx: PendingTx, reason: str) -> None:
        """Fail a transaction. If a pool may hold it, cancel it: it fails once its nonce is used."""
        if not tx.may_be_held:
            await self._txs.update(tx, rejection=reason, data=b"")
            return
        if time.monotonic() - tx.progress.cancelled_at < self._policy.resend_after:
            return
        if await self._fall_back(tx):
            return
        gas = await self.gas_for_no_op()
        fees = capped(outbid(tx.record.newest.fees), self._policy)
        blank = tx.record.model_copy(update={"to": NO_OP.to, "data": b"", "value": 0, "gas": gas})
        tx_hash, _ = transactions.sign(self._signer, blank, fees)
        if all(version.tx_hash != tx_hash for version in tx.record.versions):
            version = Version(tx_hash=tx_hash, fees=fees, gives_up_because=reason)
            await self._txs.update(tx, versions=(*tx.record.versions, version))
        await self._send(blank, fees)
        tx.progress.cancelled_at = time.monotonic()
