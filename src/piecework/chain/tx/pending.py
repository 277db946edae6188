"""The sender's transactions, in memory and in the journal. The journal always changes first."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from piecework.chain.tx.journal import Journal, JournalError, TxReceipt, TxRecord
from piecework.chain.tx.nonces import NonceSearch
from piecework.chain.tx.policy import Progress, free_nonce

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
    exposed: bool = True
    """Whether a version of it was accepted, or was broadcast and got no answer."""
    unclear_rejections: set[str] = field(default_factory=set)
    """The wordings that it has met which may hide that a node has it."""
    receipt: TxReceipt | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    confirmed: bool = False
    """Whether `receipt` has been seen to stand with all its confirmations."""
    counted: bool = False
    search: NonceSearch | None = None
    """Under way while the chain counts its nonce as used, with no receipt to show for it."""

    @property
    def may_be_held(self) -> bool:
        """Whether some node may hold a version of it."""
        return self.exposed or bool(self.unclear_rejections)

    @property
    def rejection(self) -> str | None:
        for version in self.record.versions:
            if self.receipt is not None and version.tx_hash == self.receipt.tx_hash:
                return version.gives_up_because
        return self.record.rejection

    def see(self, receipt: TxReceipt | None) -> None:
        """Note that it is mined, or that it no longer is."""
        self.receipt = receipt
        self.due = self.confirmed = False
        self.search = None
        self.progress = Progress(time.monotonic())
        if receipt is None:
            self.answered.clear()
        else:
            self.exposed = True
            self.answered.set()


def _by_nonce(flights: Iterable[PendingTx]) -> list[PendingTx]:
    return sorted(flights, key=lambda flight: flight.record.nonce)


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
        return _by_nonce([flight for flight in self._open if flight.receipt is None])

    def mined(self) -> list[PendingTx]:
        return [flight for flight in self if flight.receipt is not None]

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
            flights = [PendingTx(name, TxRecord.parse(text)) for name, text in texts.items()]
            if others := {flight.record.chain_id for flight in flights} - {self._chain_id}:
                raise JournalError(
                    f"The transaction journal belongs to chain {min(others)}, not to chain "
                    f"{self._chain_id}: use a separate folder or database for each chain."
                )
            for other in {flight.record.sender for flight in flights} - {self._sender}:
                log.warning("The journal's transactions from another key, %s, are left.", other)
            for flight in flights:
                if flight.record.sender == self._sender:
                    self._hold(flight)
            self._loaded = True

    async def add(self, chain_nonce: int, signed_with: Callable[[int], TxRecord]) -> PendingTx:
        """Take a nonce. It is held only once its transaction is durable, so no gap is left."""
        async with self._writing:
            record = signed_with(self._free_nonce(chain_nonce))
            flight = PendingTx(uuid.uuid4().hex, record, due=True, exposed=False)
            try:
                await self._journal.save(flight.name, record.model_dump_json())
            except Exception:
                # The write may have landed all the same, and the caller will hear that it failed.
                with contextlib.suppress(Exception):
                    await self._journal.delete(flight.name)
                raise
            self._hold(flight)
            return flight

    async def renumber(
        self, flight: PendingTx, chain_nonce: int, signed_with: Callable[[TxRecord, int], TxRecord]
    ) -> None:
        async with self._writing:
            await self._write(flight, signed_with(flight.record, self._free_nonce(chain_nonce)))

    async def update(self, flight: PendingTx, **changes: object) -> None:
        async with self._writing:
            await self._write(flight, flight.record.model_copy(update=changes))

    async def _write(self, flight: PendingTx, record: TxRecord) -> None:
        if record.is_closed and record.key is None:
            await self._journal.delete(flight.name)
        else:
            await self._journal.save(flight.name, record.model_dump_json())
        self._open.discard(flight)
        if flight.record.key is not None:
            del self._by_key[flight.record.key]
        flight.record = record
        self._hold(flight)

    def _hold(self, flight: PendingTx) -> None:
        if flight.record.key is not None:
            self._by_key[flight.record.key] = flight
        if flight.record.is_closed:
            flight.receipt = flight.record.final_receipt
            flight.confirmed = True
            flight.answered.set()
        else:
            self._open.add(flight)

    def _free_nonce(self, chain_nonce: int) -> int:
        return free_nonce(chain_nonce, {flight.record.nonce for flight in self._open})
