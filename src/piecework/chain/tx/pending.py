"""The sender's transactions, in memory and in the journal. The journal always changes first."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from piecework.chain.tx.fee_bump import Progress
from piecework.chain.tx.journal import Journal, JournalError, TxReceipt, TxRecord
from piecework.chain.tx.nonces import NonceSearch, free_nonce

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Spent:
    """What this process has seen mined, with each send counted once whatever reorgs do."""

    transactions: int = 0
    reverted: int = 0
    gas: int = 0
    wei: int = 0

    def add(self, receipt: TxReceipt) -> None:
        self.transactions += 1
        self.reverted += not receipt.success
        self.gas += receipt.gas_used
        self.wei += receipt.fee


@dataclass(eq=False)
class PendingTx:
    """One send, from the moment that it is recorded."""

    name: str
    record: TxRecord
    progress: Progress = field(default_factory=lambda: Progress(time.monotonic()))
    due: bool = False
    """Whether its newest version is waiting to be broadcast."""
    maybe_accepted: bool = True
    """Whether a version of it was accepted, or was broadcast and got no response."""
    unclear_rejections: set[str] = field(default_factory=set)
    """The wordings that it has met which may hide that a node has it."""
    receipt: TxReceipt | None = None
    resolved: asyncio.Event = field(default_factory=asyncio.Event)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when `receipt` changes or becomes final."""
    confirmed: bool = False
    """Whether `receipt` has been seen to stand with all its confirmations."""
    counted: bool = False
    search: NonceSearch | None = None
    """Under way while the chain counts its nonce as used, with no receipt to show for it."""

    @property
    def may_be_held(self) -> bool:
        """Whether some node may hold a version of it."""
        return self.maybe_accepted or bool(self.unclear_rejections)

    @property
    def rejection(self) -> str | None:
        for version in self.record.versions:
            if self.receipt is not None and version.tx_hash == self.receipt.tx_hash:
                return version.gives_up_because
        return self.record.rejection

    def set_receipt(self, receipt: TxReceipt | None) -> None:
        """Note that it is mined, or that it no longer is."""
        self.receipt = receipt
        self.changed.set()
        self.due = self.confirmed = False
        self.search = None
        self.progress = Progress(time.monotonic())
        if receipt is None:
            self.resolved.clear()
        else:
            self.maybe_accepted = True
            self.resolved.set()


def _by_nonce(txs: Iterable[PendingTx]) -> list[PendingTx]:
    return sorted(txs, key=lambda tx: tx.record.nonce)


class PendingTxs:
    def __init__(self, journal: Journal, chain_id: int, sender: str) -> None:
        self._journal = journal
        self._chain_id = chain_id
        self._sender = sender
        self._open: set[PendingTx] = set()
        self._by_key: dict[str, PendingTx] = {}
        self._loaded = False
        self._writing = asyncio.Lock()

    def __iter__(self) -> Iterator[PendingTx]:
        """Those that are not final yet, by nonce."""
        return iter(_by_nonce(self._open))

    def unmined(self) -> list[PendingTx]:
        return _by_nonce([tx for tx in self._open if tx.receipt is None])

    def mined(self) -> list[PendingTx]:
        return [tx for tx in self if tx.receipt is not None]

    def get(self, key: str) -> PendingTx | None:
        return self._by_key.get(key)

    def keys(self) -> list[str]:
        return list(self._by_key)

    async def load(self) -> None:
        """Read the journal, the first time that this is called."""
        if self._loaded:
            return
        async with self._writing:
            if self._loaded:
                return
            texts = await self._journal.load()
            txs = [PendingTx(name, TxRecord.parse(text)) for name, text in texts.items()]
            if others := {tx.record.chain_id for tx in txs} - {self._chain_id}:
                raise JournalError(
                    f"The transaction journal belongs to chain {min(others)}, not to chain "
                    f"{self._chain_id}: use a separate folder or database for each chain."
                )
            for other in {tx.record.sender for tx in txs} - {self._sender}:
                log.warning("The journal's transactions from another key, %s, are left.", other)
            for tx in txs:
                if tx.record.sender == self._sender:
                    self._track(tx)
            self._loaded = True

    async def add(self, chain_nonce: int, signed_with: Callable[[int], TxRecord]) -> PendingTx:
        """Take a nonce. It is held only once its transaction is durable, so no gap is left."""
        async with self._writing:
            record = signed_with(self._free_nonce(chain_nonce))
            tx = PendingTx(uuid.uuid4().hex, record, due=True, maybe_accepted=False)
            try:
                await self._journal.save(tx.name, record.model_dump_json())
            except Exception:
                # The write may have landed all the same, and the caller will hear that it failed.
                with contextlib.suppress(Exception):
                    await self._journal.delete(tx.name)
                raise
            self._track(tx)
            return tx

    async def renumber(
        self, tx: PendingTx, chain_nonce: int, signed_with: Callable[[TxRecord, int], TxRecord]
    ) -> None:
        async with self._writing:
            await self._write(tx, signed_with(tx.record, self._free_nonce(chain_nonce)))

    async def update(self, tx: PendingTx, **changes: object) -> None:
        async with self._writing:
            await self._write(tx, tx.record.model_copy(update=changes))

    async def release_key(self, tx: PendingTx, *, durably: bool) -> None:
        async with self._writing:
            record = tx.record.model_copy(update={"key": None})
            if durably or record.is_closed:
                await self._write(tx, record)
            else:
                self._replace(tx, record)

    async def _write(self, tx: PendingTx, record: TxRecord) -> None:
        if record.is_closed and record.key is None:
            await self._journal.delete(tx.name)
        else:
            await self._journal.save(tx.name, record.model_dump_json())
        self._replace(tx, record)

    def _replace(self, tx: PendingTx, record: TxRecord) -> None:
        self._open.discard(tx)
        if tx.record.key is not None:
            del self._by_key[tx.record.key]
        tx.record = record
        self._track(tx)

    def _track(self, tx: PendingTx) -> None:
        if tx.record.key is not None:
            self._by_key[tx.record.key] = tx
        if tx.record.is_closed:
            tx.receipt = tx.record.final_receipt
            tx.confirmed = True
            tx.resolved.set()
            tx.changed.set()
        else:
            self._open.add(tx)

    def _free_nonce(self, chain_nonce: int) -> int:
        return free_nonce(chain_nonce, {tx.record.nonce for tx in self._open})
