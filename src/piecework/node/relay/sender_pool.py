"""The relayer's keys, each with its sender, and which of them sends the next batch."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.journal import Journal, TxReceipt, TxRecord
from piecework.chain.tx.policy import MAX_TRANSACTION_GAS
from piecework.chain.tx.sender import Rejected, Sender
from piecework.chain.tx.transactions import find_receipt
from piecework.keys.wallet import Wallet
from piecework.node.cluster.election import LeaderTerm
from piecework.node.relay import outbox_queries
from piecework.node.relay.balances import RelayerBalances
from piecework.node.relay.journal import JournalWriter, KeyJournal
from piecework.runtime.tasks import all_of

log = logging.getLogger(__name__)

BALANCES_SECS = 5.0
# While jobs are being claimed, the reserve reads them more often than this.
FRESH_BALANCES_SECS = 2.0
ORPHAN_POLL_SECS = 1.0
# A sender has raised its fee twice by then.
_STUCK_SECS = 60.0
RESCUE_POLL_SECS = 5.0
_RESTORED_POLL_SECS = 0.5
# Two copies of a batch may be in one block, and each key's sender finds its own receipt.
OTHER_COPIES_SECS = 2.0
# How long a transaction of a key that we lack is waited for, while the endpoint has it and after.
_ORPHAN_PENDING_SECS, ORPHAN_UNKNOWN_SECS = 120.0, 5.0


class _KeyRank(NamedTuple):
    """How fit a key is to send the next batch. The one that sorts first does."""

    paused: bool
    stuck: bool
    shortfall: int
    """The wei that it lacks to be sure of paying for one more full batch."""
    overtaken: bool
    """Another key has had a later batch mined, so this one may be stuck."""
    unmined: int
    last_turn: float


@dataclass(eq=False)
class _Key:
    sender: Sender
    turns: dict[str, float] = field(default_factory=dict)
    """When it was given each batch that is not yet mined, oldest first."""
    last_turn: float = -math.inf

    @property
    def oldest_turn(self) -> float:
        return next(iter(self.turns.values()), math.inf)

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() > self.oldest_turn + _STUCK_SECS

    @property
    def needs_rescue(self) -> bool:
        """Whether another key would do better. None would when the base fee is above the cap."""
        return self.sender.held_back is None if self.sender.paused else self.is_stuck


IsDecisive = Callable[[TxReceipt], bool]
"""Whether one copy's receipt decides a batch, whatever becomes of its other copies."""

_Send = Callable[[Sender], Awaitable[TxReceipt]]


class SenderPool:
    def __init__(self, rpc: Rpc, term: LeaderTerm, balances: RelayerBalances) -> None:
        self._rpc = rpc
        self._term = term
        self._journal = JournalWriter(term)
        self._balances = balances
        self._keys: list[_Key] = []
        self._keys_of: dict[str, list[_Key]] = {}
        """By batch. It has several only while copies of it race."""
        self._channels_of: dict[str, Sequence[str]] = {}
        self._batches_on: dict[str, list[str]] = {}
        """By channel: those that are not final, oldest first."""
        self._orphans: dict[str, tuple[str, TxRecord]] = {}
        self._tasks = asyncio.TaskGroup()
        self._last_mined_turn = -math.inf
        self._full_batch_wei = 0
        self._has_balances = False

    async def load(
        self, wallets: Sequence[Wallet], new_sender: Callable[[Wallet, Journal], Sender]
    ) -> None:
        # As a write, so that it comes after any that the last term left under way.
        texts = await self._term.write(outbox_queries.journal)
        records = {name: TxRecord.parse(text) for name, text in texts.items()}
        for wallet in wallets:
            own = {name: texts[name] for name, r in records.items() if r.sender == wallet.address}
            key = _Key(new_sender(wallet, KeyJournal(self._journal, own)))
            self._keys.append(key)
            for batch in await key.sender.keys():
                self._keys_of.setdefault(batch, []).append(key)
        self._orphans = {
            record.key: (name, record)
            for name, record in records.items()
            if record.key is not None and record.key not in self._keys_of
        }

    @property
    def senders(self) -> list[Sender]:
        return [key.sender for key in self._keys]

    @property
    def paused(self) -> str | None:
        """Why nothing can be sent, if that is so for every key."""
        reasons = [key.sender.paused for key in self._keys]
        return " ".join(filter(None, reasons)) if reasons and all(reasons) else None

    @property
    def held_back(self) -> str | None:
        """Why some transaction is not being mined, if the operator could help it."""
        reasons = (key.sender.paused or key.sender.held_back for key in self._keys)
        return next(filter(None, reasons), None)

    @property
    def batches(self) -> set[str]:
        """Those that have a transaction in the journal, whichever key signed it."""
        return self._keys_of.keys() | self._orphans.keys()

    def tx_hash_of(self, batch: str) -> str | None:
        hashes = (key.sender.tx_hash_of(batch) for key in reversed(self._keys_of.get(batch, [])))
        return next(filter(None, hashes), None)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._journal.run())
            for key in self._keys:
                self._tasks.create_task(key.sender.run())
            while len(self._keys) > 1:
                with suppress(ChainError):
                    await self._read_balances()
                await asyncio.sleep(BALANCES_SECS)

    async def send(
        self,
        call: Call,
        batch: str,
        entry_ids: Sequence[str],
        on_recorded: Callable[[], None],
        enough_gas: int | None,
        is_decisive: IsDecisive | None,
        channel_ids: Sequence[str],
    ) -> TxReceipt | None:
        """Send a batch and return its receipt, or None if a removed key's was never mined.

        Given `is_decisive`, another key sends a copy if the first is empty or stuck.
        """

        def send(sender: Sender) -> Awaitable[TxReceipt]:
            return sender.send(call, batch, on_recorded=on_recorded, enough_gas=enough_gas)

        if batch in self._orphans:
            return await self._await_orphan(self._orphans[batch][1])
        if batch not in self._keys_of:
            if len(self._keys) > 1 and not self._has_balances:
                await self._read_balances()
            self._keys_of[batch] = [self._key_for(channel_ids)]
        self.note_channels(batch, channel_ids)
        with self._journal.assigning(batch, entry_ids):
            if is_decisive is not None and len(self._keys) > 1:
                result = await self._race(batch, send, is_decisive)
            else:
                result = await self._attempt(self._keys_of[batch][0], batch, send)
        if isinstance(result, ChainError):
            raise result
        return result

    def note_channels(self, batch: str, channel_ids: Sequence[str]) -> None:
        """Keep these channels' next operations to a batch's key, until the batch is forgotten."""
        if batch in self._keys_of and batch not in self._channels_of:
            self._channels_of[batch] = list(dict.fromkeys(channel_ids))
            for channel_id in self._channels_of[batch]:
                self._batches_on.setdefault(channel_id, []).append(batch)

    async def confirmed(self, batch: str) -> TxReceipt | None:
        """Return a mined batch's receipt once it is confirmed, or None if it has lost it."""
        if batch in self._orphans:
            return await self._await_orphan(self._orphans[batch][1])
        if batch in self._keys_of:
            with suppress(Rejected):
                return await self._keys_of[batch][0].sender.confirmed(batch)
        return None

    async def becomes_final(self, batch: str, receipt: TxReceipt) -> bool:
        """Wait until a batch's receipt is final, or return False once a reorg has undone it."""
        keys = self._keys_of.get(batch)
        return not keys or await keys[0].sender.becomes_final(batch, receipt)

    async def until_restored(self) -> None:
        """Wait until whatever a reorg has undone is mined again, unless its key is stuck."""
        give_up_at = time.monotonic() + _STUCK_SECS
        while time.monotonic() < give_up_at:
            if not any(sender.has_undone for sender in self.senders):
                return
            await asyncio.sleep(_RESTORED_POLL_SECS)

    async def forget(self, batch: str, *, is_finished: bool) -> None:
        """Forget a batch. One that `is_finished` takes no write: a later term forgets it again."""
        if batch in self._orphans:
            # Whoever has the key one day must not send what has been sent again, or finished.
            await self._term.write(outbox_queries.delete_records, [self._orphans.pop(batch)[0]])
        for channel_id in self._channels_of.pop(batch, ()):
            self._batches_on[channel_id].remove(batch)
            if not self._batches_on[channel_id]:
                del self._batches_on[channel_id]
        for key in self._keys_of.pop(batch, ()):
            await key.sender.forget(batch, durably=not is_finished)

    def _key_for(self, channel_ids: Sequence[str]) -> _Key:
        """Return the fittest key, or the one that a channel's last operation had if it can send.

        Only one key's nonces keep an order through a reorg, and a request to close that got ahead
        of a deposit would refuse it for good.
        """
        best = min(self._keys, key=self._rank)
        for batches in filter(None, map(self._batches_on.get, channel_ids)):
            key = self._keys_of[batches[-1]][0]
            if self._can_send(key) or not self._can_send(best):
                return key
        return best

    def _can_send(self, key: _Key) -> bool:
        has_coin = bool(self._balances.wei.get(key.sender.address))
        return has_coin and not (key.sender.paused or key.is_stuck)

    async def _attempt(self, key: _Key, batch: str, send: _Send) -> TxReceipt | ChainError:
        turn = key.last_turn = key.turns[batch] = time.monotonic()
        try:
            receipt = await send(key.sender)
        except ChainError as error:
            return error
        finally:
            del key.turns[batch]
        self._last_mined_turn = max(self._last_mined_turn, turn)
        return receipt

    async def _race(
        self, batch: str, send: _Send, is_decisive: IsDecisive
    ) -> TxReceipt | ChainError:
        """Send a batch, and copies from other keys while it is stuck. Return the best result.

        The contracts apply each line once, so a copy costs only gas. A copy that loses is still
        waited for, so that its key still counts as stuck.
        """
        keys = self._keys_of[batch]
        copies = {key: self._tasks.create_task(self._attempt(key, batch, send)) for key in keys}

        def in_flight() -> dict[asyncio.Task[TxReceipt | ChainError], _Key]:
            return {copy: key for key, copy in copies.items() if not copy.done()}

        def receipts() -> dict[_Key, TxReceipt]:
            results = {key: copy.result() for key, copy in copies.items() if copy.done()}
            return {key: each for key, each in results.items() if isinstance(each, TxReceipt)}

        while (waiting := in_flight()) and not any(map(is_decisive, receipts().values())):
            ended, _ = await asyncio.wait(
                waiting, timeout=RESCUE_POLL_SECS, return_when=asyncio.FIRST_COMPLETED
            )
            is_stuck = not ended and all(key.needs_rescue for key in waiting.values())
            if is_stuck and (spare := self._spare_for(batch, tried=receipts())):
                log.warning(
                    "A batch is stuck: %(key)s sends a copy.", {"key": spare.sender.address}
                )
                copies[spare] = self._tasks.create_task(self._attempt(spare, batch, send))
                keys[:] = copies

        if not receipts():
            return copies[keys[0]].result()
        if waiting:
            await asyncio.wait(waiting, timeout=OTHER_COPIES_SECS)
        winner, receipt = min(
            receipts().items(), key=lambda each: (not is_decisive(each[1]), _receipt_rank(each[1]))
        )
        for key in copies.keys() - {winner}:
            await key.sender.forget(batch)
        keys[:] = [winner]
        return receipt

    def _spare_for(self, batch: str, tried: Container[_Key]) -> _Key | None:
        spares = [
            key
            for key in self._keys
            if self._can_send(key) and not (key in tried or batch in key.turns)
        ]
        return min(spares, key=self._rank, default=None)

    def _rank(self, key: _Key) -> _KeyRank:
        # An earlier term may have left it transactions that nobody waits for.
        unmined = max(len(key.turns), key.sender.unmined)
        balance = self._balances.wei.get(key.sender.address, 0)
        return _KeyRank(
            paused=key.sender.paused is not None,
            stuck=key.is_stuck,
            shortfall=max(0, self._full_batch_wei * (unmined + 1) - balance),
            overtaken=key.oldest_turn < self._last_mined_turn,
            unmined=unmined,
            last_turn=key.last_turn,
        )

    async def _read_balances(self) -> None:
        reading: Awaitable[Any] = self._balances.read(max_age=FRESH_BALANCES_SECS)
        price, _ = await all_of([self._rpc.call("eth_gasPrice"), reading])
        self._full_batch_wei = 2 * int(price, 16) * MAX_TRANSACTION_GAS
        self._has_balances = True

    async def _await_orphan(self, record: TxRecord) -> TxReceipt | None:
        """Watch a transaction of a key that we lack. It cannot be sent again or replaced."""
        facts = {"address": record.sender, "nonce": record.nonce}
        log.warning("This process lacks the key %(address)s: watching nonce %(nonce)d.", facts)
        calls = tuple(version for version in record.versions if version.gives_up_because is None)
        began = known_at = time.monotonic()
        while True:
            with suppress(ChainError):
                if receipt := await find_receipt(self._rpc, calls):
                    return receipt
                asked = (self._rpc.call("eth_getTransactionByHash", v.tx_hash) for v in calls)
                is_known, now = any(await all_of(asked)), time.monotonic()
                known_at = now if is_known else known_at
                if now > min(began + _ORPHAN_PENDING_SECS, known_at + ORPHAN_UNKNOWN_SECS):
                    return None
            await asyncio.sleep(ORPHAN_POLL_SECS)


def _receipt_rank(receipt: TxReceipt) -> tuple[bool, int, int]:
    """Sort first the copy that applied its lines: a later one reverts, or skips them cheaply."""
    return not receipt.success, receipt.block, -receipt.gas_used
