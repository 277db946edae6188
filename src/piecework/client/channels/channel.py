"""One channel that this process holds: its session, its deposits, and its end."""

import asyncio
import time
from contextlib import suppress

from piecework.chain.registries.channels import ChannelState
from piecework.client.channels.account import IN_USE_ELSEWHERE, PayerAccount
from piecework.client.channels.calls import CallInFlight, CallRequest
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
from piecework.protocol.channels.messages import Attached
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import RetryDeadline
from piecework.runtime.tasks import cancel_all, sleep_unless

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
        self.ended: PieceworkError | None = None
        self._context = context
        self._account = PayerAccount(context, record)
        self._is_own = record.config.payer == context.node.wallet.address
        self._connection: Connection | None = None
        self._is_attached = False
        self._may_be_shared = False
        self._was_closed_by_owner = False
        self._has_earlier_deposits = bool(record.funded)
        self._gate = asyncio.Lock()
        self._connect_error: PieceworkError | None = None
        self._depositing: asyncio.Task[None] | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._audit_at = time.monotonic() + UPKEEP_SECS
        self._top_up_at = 0.0

    @property
    def total(self) -> int:
        """What the provider may claim for the calls that are known to have ended."""
        return self._account.total

    @property
    def is_connected(self) -> bool:
        return self._is_attached and self._connection is not None and self._connection.is_open

    @property
    def wasted_a_deposit(self) -> bool:
        """Whether a gas fee has just been paid, and the provider has served no call for it."""
        since = None if self._was_closed_by_owner else self._account.unused_since
        return since is not None and time.monotonic() - since < self._context.patience + ATTACH_SECS

    async def is_silent(self) -> bool:
        """Return whether the session is open, and its worker has stopped answering."""
        return self._connection is not None and await self._connection.is_silent()

    def take_gas_fee(self) -> int:
        """Return the gas fees that no result has carried, for another provider's to carry."""
        return self._account.take_gas_fee(None)

    # Calls

    async def start(
        self, kind: type[CallInFlight], request: CallRequest, route: Route, limit: CallLimit
    ) -> CallInFlight:
        """Send a call, once the session, the balance and the limit allow it."""
        account = self._account
        ceiling = request.ceiling_at(route)
        caused_a_deposit = False
        if self._gate.locked() or not self._admits(ceiling, limit):
            caused_a_deposit = await self._wait_for_room(ceiling, route, limit)
        assert self._connection is not None
        needed = account.needed_for(ceiling)
        voucher = account.voucher_for(needed, limit)
        account.in_flight += ceiling
        call = kind(account, self._distrust, self._connection, request, route)
        if caused_a_deposit:
            account.gas_fee_carrier = call
        call.send(voucher)
        self._start_upkeep(needed, limit)
        return call

    def _admits(self, ceiling: int, limit: CallLimit) -> bool:
        account = self._account
        needed = account.needed_for(ceiling)
        return (
            self.is_connected
            and self.ended is None
            and needed <= account.usable
            and (needed <= account.counted or needed - account.counted <= limit.left)
            and not (
                account.in_flight and account.in_flight + ceiling > self._context.max_in_flight
            )
        )

    async def _wait_for_room(self, ceiling: int, route: Route, limit: CallLimit) -> bool:
        """Wait until the call is admitted, and return whether it has caused a deposit."""
        account = self._account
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
                needed = account.needed_for(ceiling)
                account.call_ended.clear()
                try:
                    if needed > account.counted:
                        limit.check(needed - account.counted)
                    if (
                        account.in_flight
                        and account.in_flight + ceiling > self._context.max_in_flight
                    ):
                        await account.call_ended.wait()
                    elif needed > self.record.funded:
                        await self._fund(needed, limit)
                        caused_a_deposit = True
                    elif needed > account.usable or not self.is_connected:
                        await self._wait_for_worker(needed, confirming)
                except (SpendingLimit, InsufficientFunds):
                    if not (account.in_flight or account.call_ended.is_set()):
                        raise
                    await account.call_ended.wait()  # Most calls cost far less than their ceiling.
        return caused_a_deposit

    async def _wait_for_worker(self, needed: int, deadline: RetryDeadline) -> None:
        """Take one step towards the worker's accepting a balance of `needed`."""
        account = self._account
        if account.in_flight:
            await sleep_unless(_TURN_SECS, account.call_ended)
            if account.call_ended.is_set():
                return
        if self.is_connected:
            await self._attach()
        if account.in_flight or (self.is_connected and needed <= account.usable):
            return
        if undone := account.deposit_to_resend((await self.audit()).balance):
            # A reorg has undone it, or the endpoint lags. It has its old nonce, so is mined once.
            gas_fee = (await self._context.ledger.fees()).gas_fee
            with suppress(OpRejected):
                await self._context.depositor.deposit(self.record, *undone, gas_fee)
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
            self._account.usable = min(attached.balance, self.record.funded)

    def _reconcile(self, attached: Attached) -> None:
        fault = self._account.reconcile(attached, may_be_shared=self._may_be_shared)
        if fault == IN_USE_ELSEWHERE:
            self.ended = self._closed(fault)
            raise self.ended
        if fault:
            raise self._distrust(fault)

    def resync(self) -> None:
        """Start a new session, unless another process has taken the channel to close it."""
        if self._context.store.is_retired(self.id):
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
        amount = self._account.begin_deposit(needed, least, most, gas_fee, limit)
        self._account.note_balance(
            await context.depositor.deposit(record, record.funded, amount, gas_fee)
        )
        self._account.save()

    async def wait_for_deposit(self) -> None:
        """Wait briefly for a deposit under way, which a refund would otherwise leave behind."""
        if self._depositing is not None:
            await asyncio.wait([self._depositing], timeout=CLOSE_SECS)

    def _start_upkeep(self, needed: int, limit: CallLimit) -> None:
        account = self._account
        now, reserve = time.monotonic(), self._context.deposit // 4
        # Large ceilings alone do not call for a top-up: the charges must be using the deposit up.
        is_low = (
            account.usable - needed < reserve and account.total - account.total_at_deposit > reserve
        )
        if self._upkeep is not None and not self._upkeep.done():
            needs_top_up = is_low and needed + reserve > self.record.funded
            if not needs_top_up or self._depositing is not None or now < self._top_up_at:
                return
            self._upkeep.cancel()  # It only reads, and the top-up's task will read again.
        is_due = is_low or account.usable < self.record.funded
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
            while self.is_connected and self._account.usable < self.record.funded:
                await self._attach()
                if self._account.usable < self.record.funded and not await deadline.sleep():
                    self._top_up_at = time.monotonic() + UPKEEP_SECS
                    break
        except PieceworkError:
            # A call that lacks the money will try again, and raise the reason.
            self._top_up_at = time.monotonic() + UPKEEP_SECS

    # The chain

    async def audit(self) -> ChannelState:
        """Return the chain's state. Raise if the channel has closed, or too much was claimed."""
        account = self._account
        state = await self._context.ledger.state_of(self.id)
        await self._catch_up_with(state)
        account.claimed = state.total_claimed
        if fault := account.overclaim_in(state.total_claimed):
            if (self._is_attached and self._is_own) or has_exit(state) or not state.unclaimed:
                raise self._distrust(fault)
            self.disconnect("The channel is being attached again.")  # The record may be old.
        is_short = max(state.balance, account.usable) < self.record.funded
        if has_exit(state):
            raise self.end()
        if is_short and not account.undone_deposits(state.balance):
            if self._has_earlier_deposits:
                # A reorg may have undone another process's, which is no fault of the provider.
                account.unused_since = None
            raise self.end()
        account.note_balance(state.balance)
        return state

    async def _catch_up_with(self, state: ChannelState) -> None:
        """Look for a voucher that the record lacks, in a last claim that seems too high.

        A closed channel cannot be attached, which is how an old record is otherwise found out.
        """
        is_over = has_exit(state) or not state.unclaimed
        if is_over and self._account.overclaim_in(state.total_claimed):
            with suppress(PieceworkError):
                for ceiling, signature in await self._context.ledger.claimed_vouchers(self.record):
                    if ceiling > self.record.signed:
                        self._account.adopt_voucher(ceiling, signature)

    def _distrust(self, fault: str) -> PieceworkError:
        self.ended = self._context.router.distrust(self.record.provider_id, fault)
        self._retire()
        asyncio.get_running_loop().call_soon(self.disconnect, str(self.ended))
        return self.ended

    def end(self, failure: CallFailed | None = None, *, is_closing: bool = False) -> PieceworkError:
        """Stop using the channel, and return the error for its calls. Those in flight go on."""
        if self.ended is None:
            self._was_closed_by_owner = self._context.store.is_retired(self.id)
            self.ended = self._closed(failure.reason if failure else "")
            self._retire(
                is_closing=is_closing or bool(failure and failure.code == "channel_closing")
            )
        return self.ended

    def _retire(self, *, is_closing: bool = False) -> None:
        self._context.store.retire(self.id)
        self._account.call_ended.set()
        self._context.in_background(self._wind_up(is_closing))

    async def _wind_up(self, is_closing: bool) -> None:
        account = self._account
        try:
            while account.in_flight:
                account.call_ended.clear()
                await account.call_ended.wait()
            self.disconnect("The channel is closed.")
            await self.wait_for_deposit()
            state = await self._context.ledger.state_of(self.id)
            await self._catch_up_with(state)
            account.note_close(state)
            if not is_closing:
                await self._context.abandon(self.record)
        finally:
            self.disconnect("The channel is closed.")

    async def end_as(self, state: ChannelState) -> None:
        """Stop using a channel that its owner has closed."""
        self._was_closed_by_owner = True
        self.ended = self.ended or self._closed()
        self.disconnect("The channel is closed.")
        await self._catch_up_with(state)
        self._account.note_close(state)

    def _closed(self, reason: str = "") -> ChannelClosed:
        message = f"Channel {self.id} is closed. {reason}".strip()
        return ChannelClosed(self.record.provider_id, message)

    async def close(self) -> None:
        """Let go of the channel, which stays open for the next process."""
        await self.wait_for_deposit()
        tasks = [task for task in (self._depositing, self._upkeep) if task is not None]
        await cancel_all(tasks)
        if self._connection is not None:
            await self._connection.close()
        if self.record.funded:
            with suppress(PieceworkError):
                self._context.store.save(self.record, self.record.in_doubt)
