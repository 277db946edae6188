"""One channel that this process holds: its session, its vouchers, and its deposits.

A voucher is at most the charges so far, plus the most that was ever in flight at once, with the
fee on both, plus `voucher_step`. Failed calls and repeats do not raise it.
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
from piecework.nodeapi import OutcomeUnknown
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Attached, Voucher
from piecework.protocol.errors import PieceworkError
from piecework.protocol.keys import signer_of

ATTACH_SECS = 30
# How often a channel in use is compared with the chain, and a failed top-up is tried again.
UPKEEP_SECS = 30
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
        self._in_flight = 0
        self._lost: dict[bytes, int] = {}  # The ceilings of calls whose end was not seen.
        self._doubt_unused = 0  # What lost calls could have cost, and the worker did not count.
        self._limit: CallLimit | None = None
        # The total up to which the spending limit has counted. Earlier charges were another's.
        self._counted_from = self._counted = self.total
        self._total_at_deposit = 0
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
        if self._gate.locked() or not self._admits(ceiling, limit):
            await self._wait_for_room(ceiling, route, limit)
        assert self._connection is not None
        needed = self._needed_for(ceiling)
        voucher = self._voucher_for(needed, limit)
        self._in_flight += ceiling
        call = kind(self, self._connection, request, route)
        call.send(voucher)
        self._start_upkeep(needed, limit)
        return call

    def is_second_charge(self, request_id: bytes, *, replayed: bool) -> bool:
        allowed_for_it = self._lost.pop(request_id, 0)
        if replayed or not allowed_for_it:
            return False
        self._doubt_unused -= allowed_for_it
        return self._doubt_unused < 0

    def settle(self, ceiling: int, charge: int, *, replayed: bool) -> tuple[int, int]:
        if replayed:
            cost = with_fee(charge, self.record.fee_bps)
        else:
            before = self.total
            self.record.charged += charge
            cost = self.total - before
        self._unused_since = None
        self._end_call(ceiling)
        if gas_fee := max(self.record.gas_fee_to_report, 0):
            self.record.gas_fee_to_report = 0
            with suppress(PieceworkError):  # The response is paid for, and must be delivered.
                self._save()
        return cost + gas_fee, gas_fee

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
            record.signed = max(record.signed, target)
            self._save()
        if needed <= self._voucher_sent:
            return None
        self._voucher_sent = ceiling = min(self._counted, self._usable)
        signature = self._context.node.wallet.sign(self.domains.voucher(self.id, ceiling))
        return Voucher(ceiling=ceiling, signature=signature)

    def _save(self) -> None:
        """Write the record as it must read after a kill: all that is signed may be charged."""
        self._context.store.save(self.record, self.record.signed - self.record.charged)

    async def _wait_for_room(self, ceiling: int, route: Route, limit: CallLimit) -> None:
        earlier_error = self._connect_error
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
                    elif needed > self._usable and self.is_connected:
                        await self._attach()
                        if needed > self._usable and not await confirming.sleep():
                            await self.audit()
                            raise self._unconfirmed()
                    elif not self.is_connected and not await confirming.sleep():
                        raise self._unconfirmed()
                except (SpendingLimit, InsufficientFunds):
                    if not (self._in_flight or self._call_ended.is_set()):
                        raise
                    await self._call_ended.wait()  # Most calls cost far less than their ceiling.

    def _unconfirmed(self) -> PieceworkError:
        return ProviderUnreachable(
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
        if voucher is not None and voucher.ceiling > record.signed:
            digest = self.domains.voucher(self.id, voucher.ceiling)
            if signer_of(digest, voucher.signature) != record.config.payer_authorizer:
                raise self._distrust("showed a voucher that this key had not signed")
            # The record was lost or is old, and only the voucher bounds the charges.
            record.signed, record.in_doubt = voucher.ceiling, voucher.ceiling - record.charged
        most = record.charged + record.in_doubt
        if attached.charged > most:
            raise self._distrust(
                f"counted charges of {attached.charged:,} atomic units where {most:,} were due"
            )
        self._doubt_unused += most - attached.charged
        if self._doubt_unused < 0:
            raise self._distrust(CHARGED_TWICE)
        record.charged = attached.charged
        record.in_doubt = min(attached.in_flight, most - attached.charged)
        if self._limit is None:
            self._counted_from = self._counted = self.total

    def resync(self) -> None:
        """Start a new session, unless another process has taken the channel to close it."""
        if self._context.store.is_retired(self.id):
            self._unused_since = None
            self.end(is_closing=True)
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
        gas_fee = (await context.ledger.fees()).gas_fee
        amount = await context.depositor.affordable(max(context.deposit, least), least, gas_fee)
        limit.check(gas_fee + max(needed - self._counted, 0))
        # The limit would never let more than this be spent.
        amount = max(least, min(amount, self._counted + limit.left - gas_fee - record.funded))
        if not record.funded:
            record.gas_fee_to_report = 0  # A killed process may have left one that was never paid.
        record.gas_fee_to_report += gas_fee
        self._save()
        limit.add(gas_fee)
        try:
            record.funded = await context.depositor.deposit(record, amount, gas_fee)
        except PieceworkError as error:
            if not isinstance(error, OutcomeUnknown):
                limit.add(-gas_fee)
                record.gas_fee_to_report -= gas_fee
                self._save()
            raise
        self._total_at_deposit, self._unused_since = self.total, time.monotonic()
        self._save()

    def _start_upkeep(self, needed: int, limit: CallLimit) -> None:
        if self._upkeep is not None and not self._upkeep.done():
            return
        now, reserve = time.monotonic(), self._context.deposit // 4
        # Large ceilings alone do not call for a top-up: the charges must be using the deposit up.
        is_low = self._usable - needed < reserve and self.total - self._total_at_deposit > reserve
        if (is_low and now >= self._top_up_at) or now >= self._audit_at:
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
                    break
        except PieceworkError:
            # A call that lacks the money will try again, and raise the reason.
            self._top_up_at = time.monotonic() + UPKEEP_SECS

    # The chain

    async def audit(self) -> None:
        """Raise if the chain shows that the channel has closed, or that too much was claimed."""
        state = await self._context.ledger.state_of(self.id)
        if fault := self._overclaim_in(state):
            raise self._distrust(fault)
        if has_exit(state):
            raise self.end()
        if state.balance < self.record.funded and not self.is_connected:
            raise self.end(is_closing=True)  # If the endpoint only lags, the worker closes it.
        self.record.funded = max(self.record.funded, state.balance)

    def _overclaim_in(self, state: ChannelState) -> str | None:
        # Above this record's voucher, the claim rests on a later one that the record lacks.
        if self._needed_for(0) < state.total_claimed <= self.record.signed:
            return f"claimed {state.total_claimed:,} atomic units, and reported {self.total:,}"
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
        if fault := self._overclaim_in(state):
            self._context.distrust(self.record.provider_id, fault)
        if self._limit is not None and not state.unclaimed:
            final = min(max(state.total_claimed, self._counted_from), self._counted)
            self._limit.add(final - self._counted)
            self._counted = final

    async def close(self) -> None:
        """Let go of the channel, which stays open for the next process."""
        if self._depositing is not None:
            await asyncio.wait([self._depositing], timeout=CLOSE_SECS)
        tasks = [task for task in (self._depositing, self._upkeep) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._connection is not None:
            await self._connection.close()
        if self.record.funded:
            with suppress(PieceworkError):
                self._context.store.save(self.record, self.record.in_doubt)
