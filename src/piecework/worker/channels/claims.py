"""Turns charges into money: claims, cooperative closes, and the payout of what is claimed.

Each step is chosen from the chain's present state, so whatever a reorg undoes is done again.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from piecework.nodeapi import OpRejected
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import Backoff, retry
from piecework.worker.backends.base import Refusal
from piecework.worker.channels.account import ChannelAccount, SignedRefund
from piecework.worker.channels.ledger import Ledger
from piecework.worker.channels.payouts import Payouts
from piecework.worker.channels.policy import (
    Due,
    exit_deadline,
    refund_due,
    what_is_due,
    worth_claiming,
)
from piecework.worker.channels.transactions import ChannelTransactions

log = logging.getLogger("piecework.worker")

BATCH_EVERY_SECS = 600
# Our endpoint may be behind the node's.
VISIBLE_SECS = 10
_RETRIES = Backoff(first=0.5, longest=120)


class Refunded(NamedTuple):
    amount: int
    tx_hash: str = ""
    """Empty if there was nothing to refund, or the node's reply was lost."""


@dataclass(slots=True)
class _Progress:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failures: int = 0
    retry_at: float = 0
    claimed_before: int | None = None


class Claimer:
    def __init__(self, ledger: Ledger, transactions: ChannelTransactions, payouts: Payouts) -> None:
        self.sent: Counter[str] = Counter()
        self._ledger = ledger
        self._transactions = transactions
        self._payouts = payouts
        self._progress: WeakKeyDictionary[ChannelAccount, _Progress] = WeakKeyDictionary()
        self._next_batch_at = 0.0

    def start_what_is_due(self, tasks: asyncio.TaskGroup) -> None:
        """Start the work that the channels' states call for. They must have just been read."""
        ledger, waiting = self._ledger, []
        work: Callable[[], Awaitable[object]]
        for account in list(ledger.accounts.values()):
            progress = self._progress_of(account)
            if progress.lock.locked() or progress.retry_at > time.monotonic():
                continue
            match what_is_due(account, ledger.now(), progress.claimed_before):
                case Due.CLAIM:
                    work = partial(self._claim_in_time, account)
                    tasks.create_task(self._attempt(account, work))
                case Due.CLOSE:
                    work = partial(self._close, account, math.inf)
                    tasks.create_task(self._attempt(account, work))
                case Due.FINISH_REFUND:
                    tasks.create_task(self._attempt(account, partial(self._close, account, 0)))
                case Due.FORGET:
                    ledger.store.forget(account)
                case Due.NOTHING:
                    waiting.append(account)
        if time.monotonic() >= self._next_batch_at:
            for accounts in _by_receiver(waiting):
                if batch := worth_claiming(accounts, self._transactions.gas_fee):
                    self._next_batch_at = time.monotonic() + BATCH_EVERY_SECS
                    tasks.create_task(self._claim_batch(batch))

    async def close(self, account: ChannelAccount, at_most: float = math.inf) -> Refunded:
        """Claim a channel's total, and refund the rest or `at_most`.

        Calls in flight end first. After a `Refusal`, a refund that was signed is still retried.
        """
        try:
            async with self._progress_of(account).lock:
                return await self._close(account, at_most)
        except PieceworkError as error:
            log.warning("Channel %s is not closed yet: %s", account.id, error)
            raise Refusal(
                "chain_unreachable", "The provider cannot get the refund on chain now."
            ) from None

    async def claim_everything(self) -> None:
        """Try to claim from every channel, as before a stop."""
        owing = [
            account
            for account in self._ledger.accounts.values()
            if account.unclaimed and not self._progress_of(account).lock.locked()
        ]
        # Apart, since the node may pay for one channel's claim and not for another's.
        await asyncio.gather(*(self._claim_batch([account]) for account in owing))

    def _progress_of(self, account: ChannelAccount) -> _Progress:
        if account not in self._progress:
            self._progress[account] = _Progress()
        return self._progress[account]

    async def _attempt(
        self, account: ChannelAccount, work: Callable[[], Awaitable[object]]
    ) -> None:
        progress = self._progress_of(account)
        try:
            async with progress.lock:
                await work()
        except PieceworkError as error:
            if progress.failures == 0:
                log.warning("Cannot claim channel %s, and will retry: %s", account.id, error)
            progress.failures += 1
            progress.retry_at = time.monotonic() + _RETRIES.jittered(progress.failures)
        else:
            progress.failures = 0

    async def _claim_batch(self, accounts: Sequence[ChannelAccount]) -> None:
        try:
            await self._claim(accounts)
        except PieceworkError as error:
            log.info("A claim from %d channel(s) is left for later: %s", len(accounts), error)

    async def _claim_in_time(self, account: ChannelAccount) -> None:
        deadline, gas_fee = exit_deadline(account), self._transactions.gas_fee
        try:
            await self._claim([account])
        except PieceworkError:
            left = (deadline or math.inf) - self._ledger.now()
            if left > account.config.withdraw_delay / 2 or account.unclaimed <= gas_fee:
                raise
            await self._transactions.claim_without_node(account)
            await self._ledger.refresh([account])
        self._progress_of(account).claimed_before = deadline

    async def _claim(self, accounts: Sequence[ChannelAccount]) -> None:
        if not (owing := {each: each.claimable for each in accounts if each.unclaimed}):
            return
        await self._send(
            "claim",
            list(owing),
            self._transactions.claim(list(owing)),
            lambda: all(each.latest.total_claimed >= total for each, total in owing.items()),
        )
        log.info("Claimed from %d channel(s).", len(owing))

    async def _close(self, account: ChannelAccount, at_most: float) -> Refunded:
        ledger = self._ledger
        account.is_refunding = True
        try:
            await ledger.wait_for_calls(account)
            await ledger.refresh([account])
            if exit_deadline(account):
                # A relayer could drop the claim, and let the withdrawal and the refund both run.
                # And a client that keeps asking to close holds the lock against any other claim.
                await self._claim_in_time(account)
            balance, nonce = account.latest.balance, account.latest.refund_nonce
            asked = int(min(at_most, max(0, balance - account.total) - refund_due(account)))
            amount = refund_due(account) + max(0, asked)
            if amount == 0:
                await self._claim([account])
                return Refunded(0)
            highest = max(nonce, account.refund.nonce if account.refund else 0)
            account.refund = SignedRefund(highest, balance - amount)
            ledger.store.save(account)
            await ledger.store.sync()
            if ledger.store.is_failing:
                raise PieceworkError("A refund is not signed until it is on record.")
            try:
                tx_hash = await self._send(
                    "refund",
                    [account],
                    self._transactions.refund(account, amount, nonce),
                    lambda: account.latest.refund_nonce > nonce,
                )
            except OpRejected:
                # As when the token has frozen the payer, which must not strand our earnings too.
                await self._claim([account])
                raise
            log.info("Refunded channel %s.", account.id)
            return Refunded(amount, tx_hash)
        finally:
            account.is_refunding = False

    async def _send(
        self,
        kind: str,
        accounts: Sequence[ChannelAccount],
        sending: Awaitable[str],
        is_done: Callable[[], bool],
    ) -> str:
        """Send a transaction. The chain, and not the node, says whether it took effect."""

        async def require_done() -> None:
            await self._ledger.refresh(accounts)
            if not is_done():
                raise PieceworkError(f"The chain does not show the {kind} that the node reported.")

        tx_hash = ""
        try:
            tx_hash = await sending
        except PieceworkError:
            with suppress(PieceworkError):
                await self._ledger.refresh(accounts)
            if not is_done():
                raise
        else:
            await retry(require_done, timeout=VISIBLE_SECS)
        self.sent[kind] += 1
        self._payouts.expect(accounts[0].fee_bps)
        return tx_hash


def _by_receiver(accounts: Sequence[ChannelAccount]) -> list[list[ChannelAccount]]:
    groups = defaultdict(list)
    for account in accounts:
        groups[account.config.receiver].append(account)
    return list(groups.values())
