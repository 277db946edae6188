"""One channel that this process holds: its session, its vouchers, and its deposits.

A voucher is at most the charges so far, plus the most that was ever in flight at once, with the
fee on both, plus `voucher_step`. Failed calls and repeats do not raise it. Each process that takes
the channel over raises it by at least one atomic unit, so that the worker's voucher shows any older
record to be out of date.
"""

import asyncio
import time
from contextlib import suppress

from piecework.chain.registries.channels import ChannelState
from piecework.client.channels.calls import CHARGED_TWICE, CallRequest, PendingCall
from piecework.client.channels.connection import Connection
from piecework.client.channels.context import CLOSE_SECS, ChannelContext
from piecework.client.channels.directory import Route
from piecework.client.channels.ledger import has_exit
from piecework.client.channels.store import ChannelRecord
from piecework.client.errors import (
    CallFailed,
    ChannelClosed,
    InsufficientFunds,
    ProviderUnreachable,
    SpendingLimit,
)
from piecework.client.retries import retry_deadline, waits
from piecework.client.spending_limit import CallLimit
from piecework.nodeapi import OpRejected
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Attached, Voucher
from piecework.protocol.errors import PieceworkError
from piecework.protocol.keys import signer_of
from piecework.runtime.retry import RetryDeadline
from piecework.runtime.tasks import sleep_unless

ATTACH_SECS = 30
# How often a channel in use is compared with the chain, and a failed top-up is tried again.
UPKEEP_SECS = 30
# How long a call that lacks confirmed money waits for another to end, before it asks the worker.
_TURN_SECS = 1
# The worker's reasons never to serve a channel again.
FINAL_CODES = ("channel_closing", "wrong_receiver", "withdraw_delay_too_short", "gas_fee_unpaid")


class Channel:
    def __init__(self, context: ChannelContext, record: ChannelRecord) -> None:
        self.id = record.id
        self.record = record
        self.domains = context.ledger.domains
        self.ended: PieceworkError | None = None
        self._context = context
        self._is_own = record.config.payer == context.node.wallet.address
        self._connection: Connection | None = None
        self._is_attached = False
        self._usable = 0  # The balance that the worker accepts, given confirmations.
        self._voucher_sent = 0
        self._voucher_floor = record.signed + 1
        self._claimed = 0
        self._may_be_shared = False
        self._in_flight = 0
        self._lost: dict[bytes, int] = {}  # The ceilings of calls whose end was not seen.
        self._doubt_unused = 0  # What lost calls could have cost, and the worker did not count.
        self._unreported = 0  # What lost calls did cost, and no result has carried.
        self._limit: CallLimit | None = None
        # The total up to which the spending limit has counted. Earlier charges were another's.
        self._counted_from = self._counted = self.total
        self._total_at_deposit = 0
        self._funded_before: int | None = None  # The balance before this process's last deposit.
        self._gas_fee_counted = 0  # Of the pending deposit, by the spending limit.
        self._gas_fee_carrier: PendingCall | None = None
        self._unused_since: float | None = None  # The time of a deposit that no call has followed.
        self._gate = asyncio.Lock()
        self._call_ended = asyncio.Event()
        self._connect_error: PieceworkError | None = None
        self._depositing: asyncio.Task[None] | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._audit_at = time.monotonic() + UPKEEP_SECS
        self._top_up_at = 0.0

    @property
    def total(self) -> int:
        """What the provider may claim for the calls that are known to have ended."""
        return with_fee(self.record.charged, self.record.fee_bps)

    @property
    def is_connected(self) -> bool:
        return self._is_attached and self._connection is not None and self._connection.is_open

    @property
    def wasted_a_deposit(self) -> bool:
        """Whether a gas fee has just been paid, and the provider has served no call for it."""
        since = self._unused_since
        return since is not None and time.monotonic() - since < self._context.patience + ATTACH_SECS

    # Calls

    async def start(
        self, kind: type[PendingCall], request: CallRequest, route: Route, limit: CallLimit
    ) -> PendingCall:
        """Send a call, once the session, the balance and the limit allow it."""
        ceiling = request.ceiling_at(route)
        caused_a_deposit = False
        if self._gate.locked() or not self._admits(ceiling, limit):
            caused_a_deposit = await self._wait_for_room(ceiling, route, limit)
        assert self._connection is not None
        needed = self._needed_for(ceiling)
        voucher = self._voucher_for(needed, limit)
        self._in_flight += ceiling
        call = kind(self, self._connection, request, route)
        if caused_a_deposit:
            self._gas_fee_carrier = call
        call.send(voucher)
        self._start_upkeep(needed, limit)
        return call

    def is_second_charge(self, request_id: bytes, *, replayed: bool) -> bool:
        allowed_for_it = self._lost.get(request_id, 0)
        if replayed or not allowed_for_it:
            return False
        self._doubt_unused -= allowed_for_it
        return self._doubt_unused < 0

    def settle(self, call: PendingCall, charge: int, *, replayed: bool) -> tuple[int, int]:
        was_lost = self._lost.pop(call.request_id, None) is not None
        if replayed:
            cost = with_fee(charge, self.record.fee_bps)
            self._unreported -= cost if was_lost else 0
        else:
            before = self.total
            self.record.charged += charge
            cost = self.total - before + self._take_unreported()
        self._unused_since = None
        self._end_call(call.ceiling)
        gas_fee = self._take_gas_fee(call)
        return cost + gas_fee, gas_fee

    def _take_unreported(self) -> int:
        """Return the cost of streams that were cut. Other lost calls report theirs if repeated."""
        if self._unreported <= 0:
            return 0
        taken = max(self._unreported - with_fee(sum(self._lost.values()), self.record.fee_bps), 0)
        self._unreported -= taken
        return taken

    def _take_gas_fee(self, call: PendingCall) -> int:
        """Return the fees to report, unless the call that caused the deposit is still running."""
        gas_fee, carrier = self.record.gas_fee_to_report, self._gas_fee_carrier or call
        if not gas_fee or not (carrier is call or carrier.has_ended):
            return 0
        self.record.gas_fee_to_report, self._gas_fee_carrier = 0, None
        with suppress(PieceworkError):  # The response is paid for, and must be delivered.
            self._save()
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

    def reject(self, ceiling: int, fault: str) -> PieceworkError:
        error = self._distrust(fault)
        self.lose(ceiling, None)
        return error

    def _end_call(self, ceiling: int) -> None:
        self._in_flight -= ceiling
        self._call_ended.set()

    def _needed_for(self, ceiling: int) -> int:
        record = self.record
        charges = record.charged + record.in_doubt + self._in_flight + ceiling
        return with_fee(charges, record.fee_bps)

    def _admits(self, ceiling: int, limit: CallLimit) -> bool:
        needed = self._needed_for(ceiling)
        return (
            self.is_connected
            and self.ended is None
            and needed <= self._usable
            and (needed <= self._counted or needed - self._counted <= limit.left)
            and not (self._in_flight and self._in_flight + ceiling > self._context.max_in_flight)
        )

    def _voucher_for(self, needed: int, limit: CallLimit) -> Voucher | None:
        """Count and record what `needed` takes, and return a voucher if the worker lacks one."""
        record = self.record
        if needed > self._counted:
            room = min(self._usable, self._counted + limit.left)
            target = min(needed + self._context.voucher_step, room)
            limit.add(target - self._counted)
            self._limit, self._counted = limit, target
            record.signed = max(record.signed, target, self._voucher_floor)
            self._save()
        if needed <= self._voucher_sent:
            return None
        self._voucher_sent = min(self._counted, self._usable)
        if (ceiling := max(self._voucher_sent, self._voucher_floor)) > record.signed:
            record.signed = ceiling
            self._save()
        signature = self._context.node.wallet.sign(self.domains.voucher(self.id, ceiling))
        return Voucher(ceiling=ceiling, signature=signature)

    def _save(self) -> None:
        """Write the record as it must read after a kill: all that is signed may be charged."""
        self._context.store.save(self.record, self.record.signed - self.record.charged)

    async def _wait_for_room(self, ceiling: int, route: Route, limit: CallLimit) -> bool:
        """Wait until the call is admitted, and return whether it has caused a deposit."""
        earlier_error, caused_a_deposit = self._connect_error, False
        async with self._gate:
            # Those who waited behind a failed attempt share its error, and do not each dial.
            if self._connect_error is not earlier_error and self._connect_error is not None:
                raise self._connect_error
            confirming = retry_deadline(self._context.patience)
            while not self._admits(ceiling, limit):
                if self.ended is not None:
                    raise self.ended
                if not self.is_connected:
                    await self._connect(route)
                needed = self._needed_for(ceiling)
                self._call_ended.clear()
                try:
                    if needed > self._counted:
                        limit.check(needed - self._counted)
                    if self._in_flight and self._in_flight + ceiling > self._context.max_in_flight:
                        await self._call_ended.wait()
                    elif needed > self.record.funded:
                        await self._fund(needed, limit)
                        caused_a_deposit = True
                    elif needed > self._usable or not self.is_connected:
                        await self._wait_for_worker(needed, confirming)
                except (SpendingLimit, InsufficientFunds):
                    if not (self._in_flight or self._call_ended.is_set()):
                        raise
                    await self._call_ended.wait()  # Most calls cost far less than their ceiling.
        return caused_a_deposit

    async def _wait_for_worker(self, needed: int, deadline: RetryDeadline) -> None:
        """Take one step towards the worker's accepting a balance of `needed`."""
        if self._in_flight:
            await sleep_unless(_TURN_SECS, self._call_ended)
            if self._call_ended.is_set():
                return
        if self.is_connected:
            await self._attach()
        if self._in_flight or (self.is_connected and needed <= self._usable):
            return
        if (balance := (await self.audit()).balance) == self._funded_before:
            # A reorg has undone it, or the endpoint lags. It has its old nonce, so is mined once.
            record, gas_fee = self.record, (await self._context.ledger.fees()).gas_fee
            with suppress(OpRejected):
                amount = record.funded - balance
                await self._context.depositor.deposit(record, balance, amount, gas_fee)
        if not await deadline.sleep():
            raise ProviderUnreachable(
                f"Provider {self.record.provider_id} has not accepted the deposit in channel "
                f"{self.id}. Try again, or take it back with `piecework channel close`."
            )

    # The session

    async def _connect(self, route: Route) -> None:
        """Dial, and attach if there is a deposit. No deposit is made before a provider answers."""
        context = self._context
        try:
            if self._connection is None or not self._connection.is_open:
                self._is_attached = False
                session, operator = await context.dialler.connect(route.provider_id, route.url)
                self._connection = Connection(session, route.provider_id, operator)
            if self.record.funded:
                await self._attach()
        except PieceworkError as error:
            self._connect_error = error
            self.disconnect("The channel could not be attached.")
            raise
        self._connect_error = None

    async def _attach(self) -> None:
        """Attach the channel, or have the worker read its balance again."""
        connection, context = self._connection, self._context
        assert connection is not None
        message = context.attach_message(self.record, connection.session.id)
        try:
            attached = await connection.attach(message, ATTACH_SECS)
        except CallFailed as failure:
            if failure.code in FINAL_CODES:
                raise self.end(failure) from None
            if failure.code not in ("unknown_channel", "insufficient_balance"):
                raise
            waits.debug("Waiting for provider %d to see a deposit.", self.record.provider_id)
            return
        if connection is self._connection:
            if not self._is_attached:
                self._reconcile(attached)
                self._is_attached = True
            self._usable = min(attached.balance, self.record.funded)

    def _reconcile(self, attached: Attached) -> None:
        """Adopt the worker's count of the charges, if the calls in doubt can explain it."""
        record, voucher = self.record, attached.voucher
        self._voucher_sent = 0
        reported, is_current = self.total, self._limit is not None
        if voucher is not None and voucher.ceiling > record.signed:
            digest = self.domains.voucher(self.id, voucher.ceiling)
            if signer_of(digest, voucher.signature) != record.config.payer_authorizer:
                raise self._distrust("showed a voucher that this key had not signed")
            # The record was lost or is old, and only the voucher bounds the charges.
            record.signed, record.in_doubt = voucher.ceiling, voucher.ceiling - record.charged
            self._voucher_floor, is_current = voucher.ceiling + 1, False
        most = record.charged + record.in_doubt
        if self._may_be_shared and most < attached.charged <= record.signed:
            # Another machine has signed the same sums, or the provider lies. Nothing tells which.
            record.in_doubt = record.signed - record.charged
            self.ended = self._closed("Another machine is using it.")
            raise self.ended
        if attached.charged > most:
            raise self._distrust(
                f"counted charges of {attached.charged:,} atomic units where {most:,} were due"
            )
        self._doubt_unused += most - attached.charged
        if self._doubt_unused < 0:
            raise self._distrust(CHARGED_TWICE)
        record.charged = attached.charged
        record.in_doubt = min(attached.in_flight, most - attached.charged)
        if fault := self._overclaim_in(self._claimed):
            raise self._distrust(fault)
        if is_current:
            self._unreported += max(self.total - reported, 0)
        if self._limit is None:
            self._counted_from = self._counted = self.total

    def resync(self) -> None:
        """Start a new session, unless another process has taken the channel to close it."""
        if self._context.store.is_retired(self.id):
            self._unused_since = None
            self.end(is_closing=True)
        self._may_be_shared = not self._is_own
        self.disconnect("The channel is being attached again.")

    def disconnect(self, cause: str) -> None:
        if self._connection is not None:
            self._connection.drop(cause)

    # Deposits

    async def _fund(self, needed: int, limit: CallLimit) -> None:
        """Raise the balance to `needed`, or wait for the deposit that is under way."""
        if self._depositing is None:
            self._depositing = asyncio.create_task(self._deposit(needed, limit))
            self._depositing.add_done_callback(self._deposit_ended)
        await asyncio.shield(self._depositing)

    def _deposit_ended(self, task: asyncio.Task[None]) -> None:
        self._depositing = None
        if not task.cancelled():
            task.exception()  # Its callers may all have left.

    async def _deposit(self, needed: int, limit: CallLimit) -> None:
        context, record = self._context, self.record
        await self.audit()
        if (least := needed - record.funded) <= 0:
            return
        if not self._is_own:
            raise InsufficientFunds(
                f"Channel {self.id} holds too little for this call. Have {record.config.payer} "
                "add to it, with `piecework channel fund`."
            )
        fees = await context.ledger.fees()
        if not record.funded and fees.fee_bps != record.fee_bps:
            raise self.end()  # A channel opens only at the market's present rate.
        gas_fee = fees.gas_fee
        most = await context.depositor.affordable(least, gas_fee)
        if not least <= record.pending_deposit <= most:
            # Only a deposit of the same amount has the same nonce, so this one is another.
            self._gas_fee_counted = 0
            # The limit would never let more than this be spent.
            spendable = self._counted + limit.left - gas_fee - record.funded
            amount = max(least, min(context.deposit, most, spendable))
        else:
            amount = record.pending_deposit
        # It counts even if the node rejects it, since the node could still send it.
        uncounted = max(gas_fee - self._gas_fee_counted, 0)
        limit.check(uncounted + max(needed - self._counted, 0))
        record.pending_deposit, record.pending_gas_fee = amount, gas_fee
        self._save()
        limit.add(uncounted)
        self._gas_fee_counted += uncounted
        self._note_balance(await context.depositor.deposit(record, record.funded, amount, gas_fee))
        self._save()

    def _note_balance(self, balance: int) -> None:
        """Take in a balance from the chain. A rise means that the pending deposit was mined."""
        record = self.record
        if balance <= record.funded:
            return
        if record.pending_deposit:
            record.gas_fee_to_report += record.pending_gas_fee
            record.pending_deposit = record.pending_gas_fee = self._gas_fee_counted = 0
            self._funded_before = record.funded
            self._total_at_deposit, self._unused_since = self.total, time.monotonic()
        record.funded = balance

    async def wait_for_deposit(self) -> None:
        """Wait briefly for a deposit under way, which a refund would otherwise leave behind."""
        if self._depositing is not None:
            await asyncio.wait([self._depositing], timeout=CLOSE_SECS)

    def _start_upkeep(self, needed: int, limit: CallLimit) -> None:
        now, reserve = time.monotonic(), self._context.deposit // 4
        # Large ceilings alone do not call for a top-up: the charges must be using the deposit up.
        is_low = self._usable - needed < reserve and self.total - self._total_at_deposit > reserve
        if self._upkeep is not None and not self._upkeep.done():
            needs_top_up = is_low and needed + reserve > self.record.funded
            if not needs_top_up or self._depositing is not None or now < self._top_up_at:
                return
            self._upkeep.cancel()  # It only reads, and the top-up's task will read again.
        is_due = is_low or self._usable < self.record.funded
        if (is_due and now >= self._top_up_at) or now >= self._audit_at:
            self._audit_at = now + UPKEEP_SECS
            self._upkeep = asyncio.create_task(self._keep_up(needed + reserve * is_low, limit))

    async def _keep_up(self, wanted: int, limit: CallLimit) -> None:
        """Compare the channel with the chain, and top it up before the money runs out."""
        try:
            if wanted > self.record.funded:
                await self._fund(
                    max(wanted, self.record.funded + self._context.deposit // 4), limit
                )
            else:
                await self.audit()
            deadline = retry_deadline(self._context.patience)
            while self.is_connected and self._usable < self.record.funded:
                await self._attach()
                if self._usable < self.record.funded and not await deadline.sleep():
                    self._top_up_at = time.monotonic() + UPKEEP_SECS
                    break
        except PieceworkError:
            # A call that lacks the money will try again, and raise the reason.
            self._top_up_at = time.monotonic() + UPKEEP_SECS

    # The chain

    async def audit(self) -> ChannelState:
        """Return the chain's state. Raise if the channel has closed, or too much was claimed."""
        state = await self._context.ledger.state_of(self.id)
        self._claimed = state.total_claimed
        if fault := self._overclaim_in(state.total_claimed):
            if (self._is_attached and self._is_own) or has_exit(state) or not state.unclaimed:
                raise self._distrust(fault)
            self.disconnect("The channel is being attached again.")  # The record may be old.
        is_short = max(state.balance, self._usable) < self.record.funded
        if has_exit(state) or (is_short and state.balance != self._funded_before):
            raise self.end()
        self._note_balance(state.balance)
        return state

    def _overclaim_in(self, claimed: int) -> str | None:
        # Above this record's voucher, the claim rests on a later one that the record lacks.
        if self._needed_for(0) < claimed <= self.record.signed:
            return f"claimed {claimed:,} atomic units, and reported {self.total:,}"
        return None

    def _distrust(self, fault: str) -> PieceworkError:
        self.ended = self._context.distrust(self.record.provider_id, fault)
        self._retire()
        asyncio.get_running_loop().call_soon(self.disconnect, str(self.ended))
        return self.ended

    def end(self, failure: CallFailed | None = None, *, is_closing: bool = False) -> PieceworkError:
        """Stop using the channel, and return the error for its calls. Those in flight go on."""
        if self.ended is None:
            self.ended = self._closed(failure.reason if failure else "")
            self._retire(
                is_closing=is_closing or bool(failure and failure.code == "channel_closing")
            )
        return self.ended

    def _retire(self, *, is_closing: bool = False) -> None:
        self._context.store.retire(self.id)
        self._call_ended.set()
        self._context.in_background(self._wind_up(is_closing))

    async def _wind_up(self, is_closing: bool) -> None:
        try:
            while self._in_flight:
                self._call_ended.clear()
                await self._call_ended.wait()
            self.disconnect("The channel is closed.")
            await self.wait_for_deposit()
            state = await self._context.ledger.state_of(self.id)
            self._account_for_close(state)
            if not is_closing:
                await self._context.abandon(self.record)
        finally:
            self.disconnect("The channel is closed.")

    def end_as(self, state: ChannelState) -> None:
        """Stop using a channel that its owner has closed."""
        self.ended = self.ended or self._closed()
        self.disconnect("The channel is closed.")
        self._account_for_close(state)

    def _closed(self, reason: str = "") -> ChannelClosed:
        message = f"Channel {self.id} is closed. {reason}".strip()
        return ChannelClosed(self.record.provider_id, message)

    def _account_for_close(self, state: ChannelState) -> None:
        """Check the last claim, and give the limit back what can no longer be claimed."""
        if fault := self._overclaim_in(state.total_claimed):
            self._context.distrust(self.record.provider_id, fault)
        if self._limit is not None and not state.unclaimed:
            final = min(max(state.total_claimed, self._counted_from), self._counted)
            self._limit.add(final - self._counted)
            self._counted = final

    async def close(self) -> None:
        """Let go of the channel, which stays open for the next process."""
        await self.wait_for_deposit()
        tasks = [task for task in (self._depositing, self._upkeep) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._connection is not None:
            await self._connection.close()
        if self.record.funded:
            with suppress(PieceworkError):
                self._context.store.save(self.record, self.record.in_doubt)
