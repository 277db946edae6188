"""What one channel owes: its calls' charges, its vouchers, and its share of the spending limit.

A voucher is at most the charges so far, plus the most that was ever in flight at once, with the
fee on both, plus `voucher_step`. Failed calls and repeats do not raise it. Each process that takes
the channel over raises it by at least one atomic unit, so that the worker's voucher shows any older
record to be out of date.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from itertools import combinations

from piecework.chain.registries.channels import ChannelState
from piecework.client.channels.calls import CHARGED_TWICE, CallInFlight
from piecework.client.channels.context import ChannelContext
from piecework.client.channels.store import ChannelRecord
from piecework.client.receipts import SignedReceipt
from piecework.client.spending_limit import CallLimit
from piecework.keys.wallet import signer_of
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Attached, Voucher
from piecework.protocol.errors import PieceworkError

IN_USE_ELSEWHERE = "Another machine is using it."
# How many of the latest deposits a reorg is expected to undo in any order.
_RECENT_DEPOSITS = 8


class PayerAccount:
    """Keeps a channel's sums. No method awaits, so no call sees them half changed."""

    def __init__(self, context: ChannelContext, record: ChannelRecord) -> None:
        self.id = record.id
        self.record = record
        self.domains = context.ledger.domains
        self._context = context
        self.usable = 0  # The balance that the worker accepts, given confirmations.
        self._voucher_sent = 0
        self._voucher_floor = record.signed + 1
        self.claimed = 0
        self.in_flight = 0
        self._lost: dict[bytes, int] = {}  # The ceilings of calls whose end was not seen.
        self._doubt_unused = 0  # What lost calls could have cost, and the worker did not count.
        self._unreported = 0  # What lost calls did cost, and no result has carried.
        self._limit: CallLimit | None = None
        # The total up to which the spending limit has counted. Earlier charges were another's.
        self._counted_from = self.counted = self.total
        self.total_at_deposit = 0
        self.deposits: dict[int, int] = {}  # This process's, by the balance that each added to.
        self._resends = Counter[int]()
        self._gas_fee_counted = 0  # Of the pending deposit, by the spending limit.
        self.gas_fee_carrier: CallInFlight | None = None
        self.unused_since: float | None = None  # The time of a deposit that no call has followed.
        self.call_ended = asyncio.Event()

    @property
    def total(self) -> int:
        """What the provider may claim for the calls that are known to have ended."""
        return with_fee(self.record.charged, self.record.fee_bps)

    # Calls

    def is_second_charge(self, request_id: bytes, *, replayed: bool) -> bool:
        allowed_for_it = self._lost.get(request_id, 0)
        if replayed or not allowed_for_it:
            return False
        self._doubt_unused -= allowed_for_it
        return self._doubt_unused < 0

    def settle(
        self, call: CallInFlight, receipt: SignedReceipt, *, replayed: bool
    ) -> tuple[int, int]:
        was_lost = self._lost.pop(call.request_id, None) is not None
        if replayed:
            cost = with_fee(receipt.charge, self.record.fee_bps)
            if was_lost:
                self._unreported -= cost
                self._context.store.usage.add(receipt, cost)
        else:
            before = self.total
            self.record.charged += receipt.charge
            self._context.store.usage.add(receipt, self.total - before)
            cost = self.total - before + self._take_unreported()
        self.unused_since = None
        self._end_call(call.ceiling)
        gas_fee = self.take_gas_fee(call)
        return cost + gas_fee, gas_fee

    def _take_unreported(self) -> int:
        """Return the cost of streams that were cut. Other lost calls report theirs if repeated."""
        if self._unreported <= 0:
            return 0
        taken = max(self._unreported - with_fee(sum(self._lost.values()), self.record.fee_bps), 0)
        self._unreported -= taken
        return taken

    def take_gas_fee(self, call: CallInFlight | None) -> int:
        """Return the fees to report, unless the call that caused the deposit is still running."""
        gas_fee, carrier = self.record.gas_fee_to_report, self.gas_fee_carrier or call
        if not gas_fee or not (carrier is None or carrier is call or carrier.has_ended):
            return 0
        self.record.gas_fee_to_report, self.gas_fee_carrier = 0, None
        with suppress(PieceworkError):  # The response is paid for, and must be delivered.
            self.save()
        return gas_fee

    def release(self, ceiling: int) -> None:
        self._voucher_sent = 0  # The worker may not have kept a rejected call's voucher.
        self._end_call(ceiling)

    def lose(self, ceiling: int, request_id: bytes | None) -> None:
        if request_id in self._lost:
            self._doubt_unused -= ceiling  # However often it is lost, it may be charged once.
        elif request_id is not None:
            self._lost[request_id] = ceiling
        self.record.in_doubt += ceiling
        self._end_call(ceiling)

    def _end_call(self, ceiling: int) -> None:
        self.in_flight -= ceiling
        self.call_ended.set()

    def needed_for(self, ceiling: int) -> int:
        record = self.record
        charges = record.charged + record.in_doubt + self.in_flight + ceiling
        return with_fee(charges, record.fee_bps)

    def voucher_for(self, needed: int, limit: CallLimit) -> Voucher | None:
        """Count and record what `needed` takes, and return a voucher if the worker lacks one."""
        record = self.record
        if needed > self.counted:
            room = min(self.usable, self.counted + limit.left)
            target = min(needed + self._context.voucher_step, room)
            limit.add(target - self.counted)
            self._limit, self.counted = limit, target
            record.signed = max(record.signed, target, self._voucher_floor)
            self.save()
        if needed <= self._voucher_sent:
            return None
        self._voucher_sent = min(self.counted, self.usable)
        if (ceiling := max(self._voucher_sent, self._voucher_floor)) > record.signed:
            record.signed = ceiling
            self.save()
        signature = self._context.node.wallet.sign(self.domains.voucher(self.id, ceiling))
        return Voucher(ceiling=ceiling, signature=signature)

    def save(self) -> None:
        """Write the record as it must read after a kill: all that is signed may be charged."""
        self._context.store.save(self.record, self.record.signed - self.record.charged)

    # The worker's count

    def reconcile(self, attached: Attached, *, may_be_shared: bool) -> str | None:
        """Adopt the worker's count of the charges, if the calls in doubt can explain it.

        Otherwise return the provider's fault, or `IN_USE_ELSEWHERE`.
        """
        record, voucher = self.record, attached.voucher
        self._voucher_sent = 0
        reported, is_current = self.total, self._limit is not None
        if voucher is not None and voucher.ceiling > record.signed:
            if not self.adopt_voucher(voucher.ceiling, voucher.signature):
                return "showed a voucher that this key had not signed"
            is_current = False
        most = record.charged + record.in_doubt
        if may_be_shared and most < attached.charged <= record.signed:
            # Another machine has signed the same sums, or the provider lies. Nothing tells which.
            record.in_doubt = record.signed - record.charged
            return IN_USE_ELSEWHERE
        if attached.charged > most:
            return f"counted charges of {attached.charged:,} atomic units where {most:,} were due"
        self._doubt_unused += most - attached.charged
        if self._doubt_unused < 0:
            return CHARGED_TWICE
        record.charged = attached.charged
        record.in_doubt = min(attached.in_flight, most - attached.charged)
        if fault := self.overclaim_in(self.claimed):
            return fault
        if is_current:
            self._unreported += max(self.total - reported, 0)
        if self._limit is None:
            self._counted_from = self.counted = self.total
        return None

    def adopt_voucher(self, ceiling: int, signature: bytes) -> bool:
        """Take in a voucher above the record's, and return whether this key had signed it."""
        record, digest = self.record, self.domains.voucher(self.id, ceiling)
        if signer_of(digest, signature) != record.config.payer_authorizer:
            return False
        # The record was lost or is old, and only the voucher bounds the charges.
        record.signed, record.in_doubt = ceiling, ceiling - record.charged
        self._voucher_floor = ceiling + 1
        return True

    # Deposits

    def begin_deposit(
        self, needed: int, least: int, most: int, gas_fee: int, limit: CallLimit
    ) -> int:
        """Record a deposit as pending, count its gas fee, and return its amount."""
        context, record = self._context, self.record
        if not least <= record.pending_deposit <= most:
            # Only a deposit of the same amount has the same nonce, so this one is another.
            self._gas_fee_counted = 0
            # The limit would never let more than this be spent.
            spendable = self.counted + limit.left - gas_fee - record.funded
            amount = max(least, min(context.deposit, most, spendable))
        else:
            amount = record.pending_deposit
        # It counts even if the node rejects it, since the node could still send it.
        uncounted = max(gas_fee - self._gas_fee_counted, 0)
        limit.check(uncounted + max(needed - self.counted, 0))
        record.pending_deposit, record.pending_gas_fee = amount, gas_fee
        self.save()
        limit.add(uncounted)
        self._gas_fee_counted += uncounted
        return amount

    def note_balance(self, balance: int) -> None:
        """Take in a balance from the chain. A rise means that the pending deposit was mined."""
        record = self.record
        if balance <= record.funded:
            return
        if record.pending_deposit:
            record.gas_fee_to_report += record.pending_gas_fee
            self.deposits[record.funded] = record.pending_deposit
            record.pending_deposit = record.pending_gas_fee = self._gas_fee_counted = 0
            self.total_at_deposit, self.unused_since = self.total, time.monotonic()
        record.funded = balance

    def undone_deposits(self, balance: int) -> set[int]:
        """Return the keys of those `deposits` whose loss in a reorg could leave this balance.

        The new fork may have a later deposit, even the pending one, and lack an earlier one.
        """
        if (short := self.record.funded - balance) <= 0:
            return set()
        losses = (short, short + self.record.pending_deposit)
        recent = sorted(self.deposits)[-_RECENT_DEPOSITS:]
        undone = {balance} & self.deposits.keys()
        for count in range(1, len(recent) + 1):
            for some in combinations(recent, count):
                if sum(self.deposits[key] for key in some) in losses:
                    undone.update(some)
        return undone

    def deposit_to_resend(self, balance: int) -> tuple[int, int] | None:
        """Return an undone deposit's key and amount. Those that it could be take turns."""
        if not (undone := self.undone_deposits(balance)):
            return None
        key = min(undone, key=lambda key: (self._resends[key], key != balance, -key))
        self._resends[key] += 1
        return key, self.deposits[key]

    # Claims

    def overclaim_in(self, claimed: int) -> str | None:
        # Above this record's voucher, the claim rests on a later one that the record lacks.
        if self.needed_for(0) < claimed <= self.record.signed:
            return f"claimed {claimed:,} atomic units, and reported {self.total:,}"
        return None

    def note_close(self, state: ChannelState) -> None:
        """Check the last claim, and give the limit back what can no longer be claimed."""
        if fault := self.overclaim_in(state.total_claimed):
            self._context.router.distrust(self.record.provider_id, fault)
        if self._limit is not None and not state.unclaimed:
            final = min(max(state.total_claimed, self._counted_from), self.counted)
            self._limit.add(final - self.counted)
            self.counted = final
