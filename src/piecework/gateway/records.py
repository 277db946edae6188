"""What the gateway remembers of each call: enough to know its retry, and to keep to the limit.

A request is kept as a keyed hash and a draft is sealed to its provider, so nothing here is
plaintext. No method awaits, so on one event loop a decision and its record are one step.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from piecework.client.orders import Draft
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.state import check_format, lock_folder

log = logging.getLogger("piecework.gateway")

FORMAT = 1
# A job counts against the limit, and its Idempotency-Key is known, for this long after it ends.
PERIOD_SECS = 24 * 3_600

_SCHEMA = (
    "CREATE TABLE owner (chain_id TEXT, job_registry TEXT, wallet TEXT)",
    "CREATE TABLE calls (id TEXT PRIMARY KEY, fingerprint TEXT, seen_at REAL, closed_at REAL,"
    " cost TEXT, record TEXT)",
    "CREATE INDEX calls_by_request ON calls (fingerprint, seen_at)",
    "CREATE INDEX calls_by_age ON calls (closed_at)",
    f"PRAGMA user_version = {FORMAT}",
)


class BadRecords(PieceworkError):
    """The gateway's folder cannot be used."""


class DamagedRecord(InvalidInput):
    """One call's record cannot be read."""


class Record(BaseModel):
    """One call, over all the attempts that its caller makes."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str
    fingerprint: str
    retries: int = 0
    """The retry count of its latest attempt."""
    seen_at: float = Field(default_factory=lambda: time.time())
    answered: bool = False
    due_back: float = 0
    """If its caller was told to try again, the time by which it will have."""
    job_id: str | None = None
    """None while no order exists that has cost, or could cost, anything."""
    draft: Draft | None = None
    """Kept until the job is known to be on chain. Posting it again cannot make a second job."""
    ordered_at: float = 0
    cost: int = 0
    """The whole escrow, until the job is seen to have ended."""
    closed_at: float | None = Field(default_factory=lambda: time.time())
    """None while its job is under way."""


class Records:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        # Amounts can pass SQLite's integers, so they are text and are added up here.
        self._spent = sum(int(cost) for (cost,) in database.execute("SELECT cost FROM calls"))

    @classmethod
    @contextmanager
    def open(cls, folder: Path, chain_id: int, job_registry: str, wallet: str) -> Iterator[Self]:
        """Holds the folder against other gateways, which would each spend the whole limit."""
        path = folder / "calls.sqlite"
        in_use = BadRecords(f"Another gateway is using {folder}. Stop it first.")
        with lock_folder(folder, if_held=in_use), ExitStack() as held:
            try:
                db = held.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
                _bind(db, folder, (str(chain_id), job_registry, wallet))
                records = cls(db)
            except sqlite3.DatabaseError as error:
                raise BadRecords(
                    f"{path} cannot be read ({error}). Deleting it starts the spending limit "
                    "from zero."
                ) from None
            yield records

    def spent(self) -> int:
        """Jobs under way at their escrow, and those that ended within the period at their cost."""
        aged = (time.time() - PERIOD_SECS,)
        costs = self._db.execute("SELECT cost FROM calls WHERE closed_at <= ?", aged).fetchall()
        self._db.execute("DELETE FROM calls WHERE closed_at <= ?", aged)
        self._spent -= sum(int(cost) for (cost,) in costs)
        return self._spent

    def get(self, call_id: str) -> Record | None:
        current = "id = ? AND (closed_at IS NULL OR closed_at > ?)"
        values = (call_id, time.time() - PERIOD_SECS)
        if found := self._select(current, *values):
            return found[0]
        if self._db.execute(f"SELECT 1 FROM calls WHERE {current}", values).fetchone():
            raise DamagedRecord(
                "The record of this Idempotency-Key is damaged, and its job may have been paid "
                "for. Look for it with `piecework compute list`, or pay anew under another key."
            )
        return None

    def alike(self, fingerprint: str, since: float) -> list[Record]:
        return self._select("fingerprint = ? AND seen_at >= ?", fingerprint, since)

    def under_way(self) -> list[Record]:
        return self._select("closed_at IS NULL")

    def save(self, record: Record) -> None:
        """Every write outlives the process. One with a draft outlives a power cut too."""
        db = self._db
        db.execute(f"PRAGMA synchronous = {'FULL' if record.draft else 'NORMAL'}")
        before = db.execute("SELECT cost FROM calls WHERE id = ?", (record.id,)).fetchone()
        keys = (record.id, record.fingerprint, record.seen_at, record.closed_at)
        row = (*keys, str(record.cost), record.model_dump_json())
        db.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?, ?, ?, ?)", row)
        self._spent += record.cost - (int(before[0]) if before else 0)

    def _select(self, condition: str, *values: object) -> list[Record]:
        """A damaged record is set aside as ended, so that its cost counts for one more period."""
        query = f"SELECT id, CAST(record AS BLOB) FROM calls WHERE {condition}"
        found = []
        for call_id, text in self._db.execute(query, values).fetchall():
            try:
                found.append(Record.model_validate_json(text or b""))
            except ValidationError:
                log.warning("The record of call %s is damaged, and is set aside.", call_id)
                close = "UPDATE calls SET closed_at = ? WHERE id = ? AND closed_at IS NULL"
                self._db.execute(close, (time.time(), call_id))
        return found


def _bind(db: sqlite3.Connection, folder: Path, owner: tuple[str, str, str]) -> None:
    (found,) = db.execute("PRAGMA user_version").fetchone()
    check_format(folder, found, FORMAT, BadRecords)
    db.execute("PRAGMA journal_mode = WAL")
    if found == 0:
        with db:
            for statement in ("BEGIN", *_SCHEMA):
                db.execute(statement)
            db.execute("INSERT INTO owner VALUES (?, ?, ?)", owner)
    chain_id, job_registry, wallet = bound = db.execute("SELECT * FROM owner").fetchone()
    if bound != owner:
        raise BadRecords(
            f"{folder} belongs to wallet {wallet} and registry {job_registry} on chain "
            f"{chain_id}. Give the gateway another --dir."
        )
