"""This machine's daily sums of a wallet's calls. The chain knows only each channel's total.

The gas fees of deposits are kept too, so that the chain's logs are searched for each only once.
"""

import asyncio
import logging
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from piecework.client.errors import ChannelStateError
from piecework.client.receipts import SignedReceipt
from piecework.client.usage import UsageRow, day_of
from piecework.runtime.sqlite import SqliteFile

log = logging.getLogger(__name__)

FLUSH_SECS = 1.0

# The cost is text, because it may not fit in 64 bits.
_SCHEMA = """
CREATE TABLE calls (
    channel_id TEXT, day TEXT, model TEXT, provider_id INTEGER, cost TEXT, requests INTEGER,
    units_in INTEGER, units_out INTEGER, PRIMARY KEY (channel_id, day, model, provider_id)
);
"""
_DEPOSIT_FEES = """
CREATE TABLE deposit_fees (
    channel_id TEXT, provider_id INTEGER, amount TEXT, block INTEGER, paid_at INTEGER
);
"""
_ADD = """
INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    cost = add_amounts(cost, excluded.cost), requests = requests + excluded.requests,
    units_in = units_in + excluded.units_in, units_out = units_out + excluded.units_out
"""
_FILE = SqliteFile(
    [_SCHEMA, _DEPOSIT_FEES],
    ChannelStateError,
    "Deleting it loses only the days and models of past calls.",
    synchronous="NORMAL",
)


class DepositFee(NamedTuple):
    channel_id: str
    provider_id: int
    amount: int
    block: int
    paid_at: int


class UsageLog:
    """Sums are written once a second, so that no call waits for the disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "usage.db"
        self._unsaved: dict[tuple[str, str, str, int], Counter[str]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, receipt: SignedReceipt, cost: int) -> None:
        key = (receipt.channel_id, day_of(time.time()), receipt.model, receipt.provider_id)
        sums = self._unsaved.setdefault(key, Counter())
        sums.update(cost=cost, requests=1, units_in=receipt.units_in, units_out=receipt.units_out)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECS, self.flush)

    def flush(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        rows = [
            (*key, str(sums["cost"]), sums["requests"], sums["units_in"], sums["units_out"])
            for key, sums in self._unsaved.items()
        ]
        try:
            with _FILE.errors(self._path, OSError), closing(self._open()) as db, db:
                db.executemany(_ADD, rows)
        except ChannelStateError as error:
            log.warning("%s", error)
        else:
            self._unsaved.clear()

    def rows(self) -> dict[str, list[UsageRow]]:
        """Return each channel's rows, by its id."""
        self.flush()
        found: dict[str, list[UsageRow]] = {}
        with _FILE.errors(self._path, OSError), closing(self._open()) as db:
            for channel_id, day, model, provider, cost, *counts in db.execute(
                "SELECT * FROM calls"
            ):
                row = UsageRow(day, model, provider, "call", int(cost), *counts)
                found.setdefault(channel_id, []).append(row)
        return found

    def deposit_fees(self) -> list[DepositFee]:
        with _FILE.errors(self._path, OSError), closing(self._open()) as db:
            fees = map(DepositFee._make, db.execute("SELECT * FROM deposit_fees"))
            return [fee._replace(amount=int(fee.amount)) for fee in fees]

    def replace_deposit_fees(self, fees: list[DepositFee]) -> None:
        rows = [(*fee[:2], str(fee.amount), *fee[3:]) for fee in fees]
        with _FILE.errors(self._path, OSError), closing(self._open()) as db, db:
            db.execute("DELETE FROM deposit_fees")
            db.executemany("INSERT INTO deposit_fees VALUES (?, ?, ?, ?, ?)", rows)

    def _open(self) -> sqlite3.Connection:
        db = _FILE.open_shared(self._path)
        db.create_function("add_amounts", 2, lambda a, b: str(int(a) + int(b)))
        return db
