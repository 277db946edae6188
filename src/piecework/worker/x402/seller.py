"""Takes stock clients' vouchers, deposits and refunds, on the ledger that sessions use too.

A stock client signs exactly the charges so far plus the offer's amount. A voucher names no request,
so one that a claim or a correction has published is never accepted again.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from piecework.chain.registries.channels import ChannelState
from piecework.chain.registries.reader import RegistryReader
from piecework.nodeapi import NodeClient, OpRejected
from piecework.protocol.channels.messages import Voucher
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import Fees
from piecework.protocol.payloads import JsonObject
from piecework.runtime.retry import RetryDeadline
from piecework.worker.backends.base import Refusal
from piecework.worker.channels.account import ChannelAccount
from piecework.worker.channels.claims import Claimer
from piecework.worker.channels.ledger import READ_SECS, Ledger
from piecework.worker.channels.transactions import ChannelTransactions
from piecework.worker.x402.deposits import DepositSponsor
from piecework.worker.x402.errors import reading_chain
from piecework.worker.x402.offers import StockTerms, base_for, correction, proof_of
from piecework.worker.x402.wire import PaymentRejected, StockDeposit, StockPayment

log = logging.getLogger("piecework.worker")

FEES_POLL_SECS = 30
# Our endpoint may be behind the node's.
CATCH_UP_SECS = 30

# x402's names for the ledger's rejections.
_REASONS = {
    "voucher_too_small": "channel_busy",
    "channel_closing": "cumulative_exceeds_balance",
}


@dataclass
class Purchase:
    """An accepted payment for one call."""

    ledger: Ledger
    terms: StockTerms
    account: ChannelAccount
    charged: int = 0
    """What this payment has added to the channel's total."""
    transaction: str = ""
    deposited: int | None = None
    lead: int = 0
    """How far the client's base was above the total. It ignores a receipt that lacks this."""

    async def charge(self, price: int) -> JsonObject:
        """Charge for the call, and return the receipt once the charge is saved."""
        before = self.account.total
        written = self.ledger.charge(self.account, price)
        self.charged += self.account.total - before
        receipt = self.receipt()
        await written.wait()
        return receipt

    def receipt(self) -> JsonObject:
        total = self.account.total + self.lead
        return self.terms.receipt(
            self.account, total, self.charged, self.transaction, self.deposited
        )


class Seller:
    """Takes x402 payments. Raises `PaymentRejected`, or `Refusal` for the provider's own fault."""

    def __init__(
        self,
        ledger: Ledger,
        claimer: Claimer,
        registry: RegistryReader,
        node: NodeClient,
        transactions: ChannelTransactions,
    ) -> None:
        self.terms = StockTerms(ledger.domains, node.domains, ledger.terms, node.info.fees)
        self._ledger = ledger
        self._claimer = claimer
        self._registry = registry
        self._sponsor = DepositSponsor(registry, transactions, node.wallet)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def clock_ahead(self) -> float:
        """How many seconds the chain's clock is ahead of this machine's."""
        return self._ledger.now() - time.time()

    async def watch_fees(self) -> None:
        """Keep the offer at the market's fees, until cancelled."""
        while True:
            await self._read_fees()
            await asyncio.sleep(FEES_POLL_SECS)

    async def accept(self, terms: StockTerms, payment: StockPayment, amount: int) -> Purchase:
        """Accept a voucher for a call of up to `amount`, and submit its deposit if it has one."""
        voucher = terms.verify(payment)
        # Concurrent first calls each sign a deposit. One is submitted, and the rest are corrected.
        async with self._lock_of(payment):
            account = await self._find(terms, payment)
            if account is not None and voucher.ceiling != base_for(account, amount) + amount:
                raise await self._correction(account, voucher, amount)
            if account is None and voucher.ceiling != amount:
                raise PaymentRejected("cumulative_amount_mismatch", "The channel has no charges.")
            lead = voucher.ceiling - amount - account.total if account else 0
            if account is not None and payment.deposit is None:
                await self._require_balance(account, voucher, amount)
                self._keep(account, voucher)
                return Purchase(self._ledger, terms, account, lead=lead)
            return replace(await self._fund(terms, payment, voucher, account, amount), lead=lead)

    @contextmanager
    def admit(self, purchase: Purchase, ceiling: int) -> Iterator[None]:
        """Reserve a call's ceiling until the block ends.

        Concurrent calls sign the same voucher. They run together for as long as it covers them.
        """
        with ExitStack() as reserved:
            try:
                reserved.enter_context(self._ledger.admit(purchase.account, ceiling))
            except Refusal as refusal:
                account = purchase.account
                if refusal.code == "insufficient_balance":  # `accept` has seen the deposit.
                    raise Refusal(
                        "deposit_unconfirmed", "The deposit needs more confirmations. Try again."
                    ) from None
                if refusal.code not in _REASONS:
                    raise
                is_refunding = account.is_refunding or account.has_pending_refund
                reason = "channel_busy" if is_refunding else _REASONS[refusal.code]
                raise PaymentRejected(reason, refusal.detail) from None
            yield

    async def refund(self, terms: StockTerms, payment: StockPayment) -> JsonObject:
        """Claim the charges and refund the payer in one transaction. Return the receipt."""
        voucher, amount = terms.verify(payment), None
        if payment.amount is not None:
            if not re.fullmatch("0*[1-9][0-9]*", payment.amount):
                raise PaymentRejected("refund_amount_invalid", "The amount must be above 0.")
            amount = int(payment.amount)
        async with self._lock_of(payment):
            if (account := await self._find(terms, payment)) is None:
                raise _nothing_to_refund()
            await self._refresh(account)
            if voucher.ceiling != account.total:
                raise await self._correction(account, voucher, None)
            if account.has_calls or account.is_refunding:
                raise PaymentRejected("channel_busy", "The channel has a call or refund under way.")
            if (free := account.latest.balance - account.total) <= 0:
                raise _nothing_to_refund()
            if amount is not None and amount >= free:
                amount = None
            if amount is not None and account.latest.refund_nonce >= account.latest.deposits:
                raise PaymentRejected(
                    "refund_amount_invalid",
                    "Each deposit pays the gas of one partial refund. Ask for all that is left.",
                )
            self._keep(account, voucher)
            try:
                refunded, transaction = await self._claimer.close(account, amount or math.inf)
            except Refusal as refusal:
                raise PaymentRejected("refund_transaction_failed", refusal.detail) from None
            return terms.receipt(account, account.total, None, transaction, refunded)

    def _lock_of(self, payment: StockPayment) -> asyncio.Lock:
        return self._locks.setdefault(payment.voucher.channel_id, asyncio.Lock())

    async def _find(self, terms: StockTerms, payment: StockPayment) -> ChannelAccount | None:
        """Return the channel's account, or None if no deposit to it has paid a gas fee."""
        account = self._ledger.accounts.get(payment.voucher.channel_id)
        if account is None:
            try:
                return await self._ledger.open(payment.config, terms.fees.fee_bps)
            except Refusal as refusal:
                if refusal.code in ("unknown_channel", "gas_fee_unpaid"):
                    return None
                raise
        if account.voucher and not account.is_stock:  # A claim makes a session's voucher public.
            raise PaymentRejected("channel_not_found", "This channel pays only for sessions.")
        if account.read_at is None:
            await self._refresh(account)
        return account

    def _keep(self, account: ChannelAccount, voucher: Voucher) -> None:
        self._ledger.accept_voucher(account, voucher)
        account.is_stock = True

    async def _correction(
        self, account: ChannelAccount, given: Voucher, amount: int | None
    ) -> PaymentRejected:
        """Return the correction for a call of `amount`, or for a refund if that is None."""
        written = None
        if proof_of(account.total, given, account.published) is None:
            written = self._ledger.store.publish(account)
        base = account.total if amount is None else base_for(account, amount)
        rejection = correction(account, base, proof_of(base, given, account.published))
        if written is not None:
            await written.wait()
        return rejection

    async def _require_balance(
        self, account: ChannelAccount, voucher: Voucher, amount: int
    ) -> None:
        if voucher.ceiling > _available(account.latest):
            await self._refresh(account)
        if voucher.ceiling > (available := _available(account.latest)):
            if account.latest.unclaimed == 0:
                # It was closed as idle, or withdrawn. Only a correction makes the client look.
                raise await self._correction(account, voucher, amount)
            raise _exceeds(available)

    async def _fund(
        self,
        terms: StockTerms,
        payment: StockPayment,
        voucher: Voucher,
        account: ChannelAccount | None,
        amount: int,
    ) -> Purchase:
        config, deposit = payment.config, payment.deposit
        before = await self._read(payment)
        if account is not None and voucher.ceiling <= _available(before):
            # The client missed the receipt of an earlier deposit.
            await self._refresh(account)
            raise await self._correction(account, voucher, amount)
        available = _available(before) + (deposit.amount if deposit else 0)
        if voucher.ceiling > available or before.closable_at:
            raise _exceeds(0 if before.closable_at else available)
        if account is not None and account.is_refunding:
            raise PaymentRejected("channel_busy", "The channel has a refund under way.")
        if deposit is not None:
            await self._sponsor.check(terms, config, deposit, self._ledger.now())

        transaction = await self._submit(terms, payment, deposit, before)
        waiting = RetryDeadline(CATCH_UP_SECS)
        while (after := await self._read(payment)).deposits == before.deposits:
            if not (transaction and await waiting.sleep()):
                break
        account = await self._ledger.open(config, terms.fees.fee_bps)
        self._keep(account, voucher)
        gas_fee = terms.fees.gas_fee if transaction or after.deposits > before.deposits else 0
        await self._ledger.charge(account, gas_fee, gross=True).wait()
        deposited = deposit.amount if deposit else None
        return Purchase(self._ledger, terms, account, gas_fee, transaction, deposited)

    async def _submit(
        self,
        terms: StockTerms,
        payment: StockPayment,
        deposit: StockDeposit | None,
        before: ChannelState,
    ) -> str:
        """Return the hash of the transaction that funded the channel, or "" if it is not ours."""
        ceiling, failure = payment.voucher.max_claimable_amount, None
        if deposit is not None and ceiling > _available(before):
            try:
                return await self._sponsor.submit(terms, payment.config, deposit)
            except PieceworkError as error:
                failure = error
        # Anyone may submit a deposit that they have seen, so one that failed may have been mined.
        state = await self._read(payment)
        if ceiling > _available(state):
            raise await self._explained(failure or _exceeds(_available(state)))
        if state.deposits:
            return ""
        if _available(state) - state.total_claimed < terms.min_deposit:
            raise PaymentRejected(
                "deposit_below_min_deposit", f"The least deposit is {terms.min_deposit}."
            )
        try:
            return await self._sponsor.register(terms, payment.config)
        except PieceworkError as error:
            raise await self._explained(error) from None

    async def _explained(self, error: PieceworkError) -> PieceworkError:
        if isinstance(error, PaymentRejected | Refusal):
            return error
        if isinstance(error, OpRejected):
            await self._read_fees()  # They may have just changed, and then a retry succeeds.
            return PaymentRejected(
                "deposit_simulation_failed", f"The deposit was rejected: {error.code}."
            )
        log.warning("A stock client's deposit failed: %s", error)
        return PaymentRejected("deposit_transaction_failed", "The deposit was not sent. Try again.")

    async def _read(self, payment: StockPayment) -> ChannelState:
        channel_id = payment.voucher.channel_id
        with reading_chain():
            async with asyncio.timeout(READ_SECS):
                return (await self._ledger.contracts.read_states([channel_id]))[channel_id]

    async def _refresh(self, account: ChannelAccount) -> None:
        with reading_chain():
            await self._ledger.refresh([account])

    async def _read_fees(self) -> None:
        jobs = self._registry.contracts.job_registry
        with suppress(PieceworkError):
            fees = Fees(await jobs.read("feeBps"), await jobs.read("gasFee"))
            self.terms = replace(self.terms, fees=fees)


def _available(state: ChannelState) -> int:
    """Return how high a voucher may go. A pending withdrawal counts as gone."""
    return state.balance - state.withdraw_amount


def _exceeds(available: int) -> PaymentRejected:
    return PaymentRejected(
        "cumulative_exceeds_balance",
        f"The voucher is above the {max(0, available)} that the channel has for calls.",
    )


def _nothing_to_refund() -> PaymentRejected:
    return PaymentRejected("refund_no_balance", "The channel has nothing to refund.")
