"""Sends calls from one key, each of them once, through crashes, outages and reorgs."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError, RateLimited
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.head import HeadTracker
from piecework.chain.rpc.retries import retry_delay
from piecework.chain.tx import transactions
from piecework.chain.tx.journal import Journal, MemoryJournal, TxReceipt
from piecework.chain.tx.monitor import NONCE_TAKEN, TxMonitor
from piecework.chain.tx.pending import PendingTx, PendingTxs, Spent
from piecework.chain.tx.policy import (
    MAX_TRANSACTION_GAS,
    Policy,
    above_the_cap,
    above_the_tx_fee_cap,
    market_fees,
    max_gas,
    with_margin,
)
from piecework.chain.tx.rejections import Rejection
from piecework.chain.tx.transactions import TooMuchGas
from piecework.keys.development import reject_development_key
from piecework.keys.wallet import Wallet
from piecework.runtime.tasks import all_of, cancel_all, sleep_unless

log = logging.getLogger(__name__)

# An instant chain has the receipt within milliseconds. Elsewhere, polls start at half the shortest
# recent wait. Later ones are further and further apart.
_FIRST_POLL_SECS = 0.002
_FAILURES_BEFORE_WARNING = 3


class Rejected(ChainError):
    """No node accepts the transaction. Its call was not made, and never will be."""


class Stuck(ChainError, TimeoutError):
    """A command has stopped waiting for a transaction that may still be mined."""


class Sender:
    """An idempotent transaction sender. Keep `run()` going in a task, or use `async with`."""

    def __init__(
        self,
        rpc: Rpc,
        wallet: Wallet,
        chain_id: int,
        journal: Journal,
        policy: Policy,
        heads: HeadTracker | None = None,
    ) -> None:
        reject_development_key(wallet, chain_id)
        self.address = wallet.address
        self.rpc = rpc
        self._policy = policy
        self._txs = PendingTxs(journal, chain_id, wallet.address)
        self._heads = heads or HeadTracker(rpc)
        self._heads.on_change(self._on_block)
        self._monitor = TxMonitor(rpc, self._heads, wallet, chain_id, self._txs, policy)
        self.limits = self._monitor.limits
        self._recordings: dict[object, asyncio.Task[PendingTx]] = {}
        self._wake = asyncio.Event()
        self._reviewed_at = -math.inf
        self._crash: Exception | None = None
        self._failure: ChainError | None = None
        self._reported: str | None = None

    @classmethod
    def one_shot(cls, rpc: Rpc, wallet: Wallet, chain_id: int, policy: Policy) -> Self:
        """Return a sender for an interactive command: no funds or too high a fee is `Rejected`.

        It keeps no files, so nothing would repair a later reorg: a send waits for confirmations. It
        raises `Stuck` if its transaction is not mined in `Policy.stuck_after`.
        """
        policy = replace(policy, wait_for_funds=False, wait_for_confirmations=True)
        return cls(rpc, wallet, chain_id, MemoryJournal(), policy)

    async def __aenter__(self) -> Self:
        await self._txs.load()
        self._loop = asyncio.create_task(self.run())
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await cancel_all([self._loop, *self._recordings.values()])
        # Its callers know only that it has stopped. A user needs the cause, such as a full disk.
        if self._crash is not None and isinstance(error, Exception):
            raise self._crash

    @property
    def paused(self) -> str | None:
        """Why nothing is being sent, if the operator has to act."""
        rejections = [tx.progress.rejection for tx in self._txs.unmined()]
        if Rejection.NO_FUNDS in rejections:
            return self._monitor.broadcaster.no_funds
        return self._monitor.priced_out if rejections else None

    @property
    def held_back(self) -> str | None:
        """What keeps a transaction from being mined, other than an empty wallet."""
        return self.stuck or (self._monitor.held_back if self.unmined else None)

    @property
    def stuck(self) -> str | None:
        """Why the first nonce is stuck: a lasting rejection, or a long wait not due to a cap."""
        first = next(iter(self._txs.unmined()), None)
        if first is None or self.paused:
            return None
        name = f"Nonce {first.record.nonce} of {self.address}"
        if why := first.progress.stuck_because:
            return f"{name} is stuck. {why}"
        if self._monitor.held_back or not self._is_overdue(first):
            return None
        cause = self._failure or "Check that the chain makes blocks, or use another RPC endpoint."
        return f"{name} has not been mined in {self._policy.stuck_after:g} s. {cause}"

    def _is_overdue(self, tx: PendingTx) -> bool:
        since = tx.progress.first_in_line_at
        return since is not None and time.monotonic() - since >= self._policy.stuck_after

    @property
    def unmined(self) -> int:
        return len(self._txs.unmined())

    @property
    def has_undone(self) -> bool:
        """Whether a transaction that was seen mined is waiting to be mined again."""
        return any(tx.counted for tx in self._txs.unmined())

    @property
    def spent(self) -> Spent:
        return self._monitor.spent

    async def send(
        self,
        call: Call,
        key: str | None = None,
        *,
        on_recorded: Callable[[], None] | None = None,
        on_mined: Callable[[int], None] | None = None,
        least_gas: int = 0,
        enough_gas: int | None = None,
    ) -> TxReceipt:
        """Make `call` and wait until it is in a block, where it may still have failed.

        Reverted, TooMuchGas, ChainUnreachable and RpcError mean that nothing was recorded. From
        then on only Rejected is raised, and the send goes on even if the caller is cancelled. A
        `key` that is known gives the first send's outcome, whatever `call` is now. `on_recorded`
        is called once the transaction has its nonce and is in the journal. `least_gas` is for
        a call that may need more in its block than an estimate shows. `enough_gas` takes the
        estimate's place, for a caller who has just seen the call pass with that much.
        `on_mined` is told how many confirmations the send is going to wait for, if any.
        """
        await self._txs.load()
        tx = None if key is None else self._txs.get(key)
        if tx is None:
            tx = await asyncio.shield(self._recording(call, key, least_gas, enough_gas))
        if on_recorded is not None:
            on_recorded()
        if self._policy.wait_for_confirmations:
            return await self._confirmed(tx, on_mined)
        with suppress(Rejected):
            return await self._mined(tx)
        return await self._confirmed(tx)

    async def confirmed(self, key: str) -> TxReceipt:
        """Return the receipt of a known `key` once it is confirmed, in whichever block that is."""
        if (tx := await self._find(key)) is None:
            raise KeyError(key)
        return await self._confirmed(tx)

    async def becomes_final(self, key: str, receipt: TxReceipt) -> bool:
        """Wait until a known `key`'s receipt is final, or return False once a reorg undoes it."""
        if (tx := await self._find(key)) is None:
            raise KeyError(key)
        while tx.receipt == receipt and not tx.record.is_closed:
            tx.changed.clear()
            await tx.changed.wait()
        return tx.receipt == receipt

    async def _confirmed(
        self, tx: PendingTx, on_mined: Callable[[int], None] | None = None
    ) -> TxReceipt:
        while True:
            with suppress(Rejected):  # A reorg may yet bring back the version that makes the call.
                await self._mined(tx)
            with suppress(ChainError):
                confirmations = await self._monitor.finality.confirmations()
                if tx.confirmed or confirmations == 1:
                    break
                if on_mined is not None:
                    on_mined(confirmations)
                    on_mined = None
            if self._crash is not None:
                raise RuntimeError("The transaction sender has stopped.") from self._crash
            await asyncio.sleep(self._policy.poll_interval)
        return await self._mined(tx)

    async def _mined(self, tx: PendingTx) -> TxReceipt:
        while True:
            if tx.rejection is not None:
                raise Rejected(tx.rejection)
            if tx.receipt is not None:
                return tx.receipt
            if self._crash is not None:
                raise RuntimeError("The transaction sender has stopped.") from self._crash
            if self._policy.wait_for_funds:
                await tx.resolved.wait()
                continue
            if any(map(self._is_overdue, self._txs.unmined())):
                why, tx_hash = self.paused or self.held_back, tx.record.newest.tx_hash
                raise Stuck(f"{why} It may still be mined: look for {tx_hash} before you retry.")
            await sleep_unless(self._policy.poll_interval, unless=tx.resolved)

    async def knows(self, key: str) -> bool:
        """Return whether this process or an earlier one recorded a transaction under `key`."""
        return await self._find(key) is not None

    async def keys(self) -> list[str]:
        """Return every idempotency key that is recorded and not yet forgotten."""
        await self._txs.load()
        return self._txs.keys()

    def tx_hash_of(self, key: str) -> str | None:
        """Return the hash that was mined, or else the newest one that was signed."""
        tx = self._txs.get(key)
        if tx is None or tx.rejection is not None:
            return None
        return (tx.receipt or tx.record.newest).tx_hash

    async def forget(self, key: str, *, durably: bool = True) -> None:
        """Free `key`. Its transaction is still looked after until it is final.

        Unless it is freed `durably`, which takes a write, a restart may know the key again.
        """
        if (tx := await self._find(key)) is not None:
            await self._txs.release_key(tx, durably=durably)

    async def run(self) -> None:
        try:
            await self._txs.load()
            await self._deliver()
        except Exception as error:
            self._crash = error
            for tx in self._txs:
                tx.resolved.set()
            raise

    async def _find(self, key: str) -> PendingTx | None:
        await self._txs.load()
        if key in self._recordings:
            await asyncio.wait([self._recordings[key]])
        return self._txs.get(key)

    def _recording(
        self, call: Call, key: str | None, least_gas: int, enough_gas: int | None
    ) -> asyncio.Task[PendingTx]:
        """Record a call in its own task, so no cancellation falls between journal and queue."""
        name = object() if key is None else key

        def finished(task: asyncio.Task[PendingTx]) -> None:
            del self._recordings[name]
            if not task.cancelled():
                task.exception()  # Its caller may be gone.

        if name not in self._recordings:
            recording = self._record(call, key, least_gas, enough_gas)
            self._recordings[name] = asyncio.create_task(recording)
            self._recordings[name].add_done_callback(finished)
        return self._recordings[name]

    async def _record(
        self, call: Call, key: str | None, least_gas: int, enough_gas: int | None
    ) -> PendingTx:
        async def gas_needed() -> int:
            return enough_gas or await transactions.estimate_gas(self.rpc, call, self.address)

        reads: list[Awaitable[Any]] = [
            gas_needed(),
            self._heads.recent(),
            self._monitor.readings.recent(),
        ]
        estimate, head, (tip, nonce) = await all_of(reads)

        if self._policy.nonce is not None:
            if nonce > self._policy.nonce:
                raise Rejected(NONCE_TAKEN)
            nonce = self._policy.nonce
        if not self._policy.wait_for_funds and (why := above_the_cap(head.base_fee, self._policy)):
            raise Rejected(why)
        ceiling = min(MAX_TRANSACTION_GAS, head.gas_limit)
        if estimate > ceiling:
            raise TooMuchGas(ceiling)
        await self.limits.refresh()
        policy, least_gas = self.limits.policy, min(least_gas, ceiling)
        if why := above_the_tx_fee_cap(max(estimate, least_gas), head.base_fee, tip, policy):
            raise Rejected(why)
        ceiling = min(ceiling, max_gas(head.base_fee, tip, policy))
        gas = max(with_margin(estimate, ceiling, policy), least_gas)
        fees = market_fees(head.base_fee, tip, policy.for_gas(gas))
        tx = await self._monitor.record(
            call, gas, fees, nonce, key=key, signed_in_block=head.number
        )
        self._wake.set()
        return tx

    def _on_block(self) -> None:
        """Look for receipts now. While a broadcast is due, the loop keeps its own pace."""
        if (waiting := self._txs.unmined()) and not any(tx.due for tx in waiting):
            self._wake.set()

    async def _deliver(self) -> None:
        delay, failures = _FIRST_POLL_SECS, 0
        while True:
            if self._wake.is_set() and any(tx.due for tx in self._txs.unmined()):
                delay = max(_FIRST_POLL_SECS, min(self._monitor.waits, default=0) / 2)
            self._wake.clear()
            backlog = self._backlog()
            error = self._failure = await self._pass()
            self._report()
            # With many in flight, some request fails in most passes. That is not an outage.
            if error is None or self._backlog() < backlog:
                failures = 0
            if error is not None:
                failures += 1
            if failures == _FAILURES_BEFORE_WARNING:
                log.warning("Transactions are waiting for the chain. %s", error)

            if isinstance(error, RateLimited):
                await asyncio.sleep(retry_delay(error, failures))
            elif error is not None:
                await sleep_unless(retry_delay(error, failures), unless=self._wake)
            else:
                delay = delay if self._txs.unmined() else math.inf
                await sleep_unless(min(delay, self._policy.poll_interval), unless=self._wake)
                delay *= 3

    def _report(self) -> None:
        """Start the clock of the first in line, and log when sending stops and resumes."""
        for first in self._txs.unmined()[:1]:
            first.progress.first_in_line_at = first.progress.first_in_line_at or time.monotonic()
        why = self.held_back
        if why and not self._reported:
            log.warning("Transactions are held back. %s", why)
        elif self._reported and not why:
            log.info("Transactions are no longer held back.")
        self._reported = why

    def _backlog(self) -> int:
        """Return the broadcasts and the receipts that are still to come."""
        return sum(2 if tx.due else 1 for tx in self._txs.unmined())

    async def _pass(self) -> ChainError | None:
        """Run every step, even after one fails: a broadcast with no response may have a receipt."""
        failure: ChainError | None = None
        monitor = self._monitor
        for step in (monitor.broadcaster.broadcast, monitor.poll_receipts, self._review_if_due):
            try:
                await step()
            except ChainError as error:
                failure = failure if isinstance(failure, RateLimited) else error
        return failure

    async def _review_if_due(self) -> None:
        now = time.monotonic()
        # Finality is a quarter of an hour away on many chains, and nobody waits for it.
        all_confirmed = all(tx.confirmed for tx in self._txs)
        pause = self._policy.resend_after if all_confirmed else self._policy.poll_interval
        if now - self._reviewed_at < pause or not any(self._txs):
            return
        self._reviewed_at = now
        already_due = {tx for tx in self._txs if tx.due}
        await self._monitor.review()
        if any(tx.due and tx not in already_due for tx in self._txs):
            self._wake.set()
