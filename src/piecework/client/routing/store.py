"""What a wallet remembers of providers, shared by its processes: blocks, failures and prices."""

import os
import sqlite3
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from piecework.client.errors import RoutingStateError
from piecework.runtime.sqlite import SqliteFile

DAY_SECS = 86_400
# The prices of this many days with a payment are remembered, for this many days.
PRICE_DAYS, PRICE_AGE_DAYS = 7, 30

# Rates are text, because they may not fit in 64 bits.
_SCHEMA = """
CREATE TABLE blocked (provider_id INTEGER PRIMARY KEY, reason TEXT, blocked_at INTEGER);
CREATE TABLE failures (
    model TEXT, provider_id INTEGER, count INTEGER, until REAL, PRIMARY KEY (model, provider_id)
);
CREATE TABLE prices (
    model TEXT, day INTEGER, rate_in TEXT, rate_out TEXT, PRIMARY KEY (model, day)
);
"""
_FILE = SqliteFile(
    [_SCHEMA],
    RoutingStateError,
    "Deleting it unblocks every provider, and forgets recent prices.",
    synchronous="NORMAL",
)


class BlockedProvider(NamedTuple):
    provider_id: int
    reason: str
    """What it did, as the rest of a sentence that begins "Provider 1"."""
    blocked_at: int


class RoutingStore:
    def __init__(self, folder: Callable[[], Path]) -> None:
        """`folder` is asked for when it is needed, since only a node may know the chain's id."""
        self._locate = folder

    def close(self) -> None:
        if database := vars(self).pop("_db", None):
            database.close()

    def blocked(self) -> list[BlockedProvider]:
        return [BlockedProvider(*row) for row in self._read("SELECT * FROM blocked ORDER BY 1")]

    def block(self, provider_id: int, reason: str) -> None:
        self._run("REPLACE INTO blocked VALUES (?, ?, ?)", provider_id, reason, int(time.time()))

    def unblock(self, provider_id: int) -> bool:
        """Return whether the provider was blocked."""
        return bool(self._run("DELETE FROM blocked WHERE provider_id = ? RETURNING 1", provider_id))

    def failures(self, model: str, provider_id: int) -> tuple[int, float]:
        """Return how often in a row a provider has failed, and until when it is avoided."""
        query = "SELECT count, until FROM failures WHERE model = ? AND provider_id = ?"
        return next(iter(self._read(query, model, provider_id)), (0, 0.0))

    def save_failures(self, model: str, provider_id: int, count: int, until: float) -> None:
        self._run("REPLACE INTO failures VALUES (?, ?, ?, ?)", model, provider_id, count, until)

    def prices(self, model: str) -> list[tuple[int, int]]:
        """Return the rates that were paid first on each recent day."""
        query = """SELECT rate_in, rate_out FROM prices WHERE model = ? AND day > ?
            ORDER BY day DESC LIMIT ?"""
        rows = self._read(query, model, today() - PRICE_AGE_DAYS, PRICE_DAYS)
        return [(int(rate_in), int(rate_out)) for rate_in, rate_out in rows]

    def save_price(self, model: str, rates: tuple[int, int]) -> None:
        self._run("DELETE FROM prices WHERE day <= ?", today() - PRICE_AGE_DAYS)
        row = (model, today(), *map(str, rates))
        self._run("INSERT OR IGNORE INTO prices VALUES (?, ?, ?, ?)", *row)

    def _read(self, query: str, *values: object) -> list[Any]:
        """Read without making the file, since a client that orders jobs needs no disk."""
        return self._run(query, *values) if os.access(self._path, os.F_OK) else []

    def _run(self, statement: str, *values: object) -> list[Any]:
        with _FILE.errors(self._path, OSError):
            return self._db.execute(statement, values).fetchall()

    @cached_property
    def _path(self) -> Path:
        return self._locate() / "routing.db"

    @cached_property
    def _db(self) -> sqlite3.Connection:
        return _FILE.open_shared(self._path, isolation_level=None)


def today() -> int:
    return int(time.time()) // DAY_SECS
