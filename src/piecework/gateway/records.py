"""The gateway's record of each call, for recognising retries and enforcing the spending limit.

A request is kept as a keyed hash and a draft is sealed to its provider, so nothing here is
plaintext. No method awaits, so on one event loop a decision and its record are one step.
"""

import logging
import sqlite3
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from piecework.client.orders import Draft
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.runtime.sqlite import SqliteFile, bind_owner
from piecework.runtime.state import lock_folder

log = logging.getLogger("piecework.gateway")

# A job counts against the limit, and its Idempotency-Key is known, for this long after it ends.
PERIOD_SECS = 24 * 3_600
# A response that was lost may be missed only at the SDK's time-out, which is 10 minutes by default.
RETRY_WINDOW_SECS = 15 * 60
KEYED = "key:"

_SCHEMA = """
    CREATE TABLE owner (chain_id TEXT, job_registry TEXT, wallet TEXT);
    CREATE TABLE calls (
        id TEXT PRIMARY KEY, fingerprint TEXT, seen_at REAL, closed_at REAL, cost TEXT, record TEXT
    );
    CREATE INDEX calls_by_request ON calls (fingerprint, seen_at);
    CREATE INDEX calls_by_age ON calls (closed_at);
"""


class BadRecords(PieceworkError):
    """The gateway's folder cannot be used."""


_FILE = SqliteFile([_SCHEMA], BadRecords, "Deleting it starts the spending limit from zero.")


class DamagedRecord(InvalidInput):
    """One call's record cannot be read."""


class BaseCallRecord(BaseModel):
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
    ordered_at: float = 0

    @property
    @abstractmethod
    def ordered(self) -> bool:
        """Whether anything was sent that has cost, or could cost, something."""

    @property
    def is_unanswered(self) -> bool:
        """Whether it may be paid for, no caller has had its outcome, and no key names it."""
        return self.ordered and not self.answered and not self.id.startswith(KEYED)


class UnansweredCalls:
    """The recent unanswered calls. Every request looks here, so they are kept in memory."""

    def __init__(self, records: Iterable[BaseCallRecord]) -> None:
        self._records = {record.id: record for record in records if record.is_unanswered}

    def note(self, record: BaseCallRecord) -> None:
        self._records.pop(record.id, None)
        if record.is_unanswered:
            self._records[record.id] = record

    def alike(self, fingerprint: str, now: float) -> list[BaseCallRecord]:
        records, since = self._records, now - RETRY_WINDOW_SECS
        while records and (oldest := next(iter(records.values()))).seen_at <= since:
            del records[oldest.id]
        return [r for r in records.values() if r.fingerprint == fingerprint and r.seen_at > since]


class CallRecord(BaseCallRecord):
    """A call that is paid for with a job."""

    job_id: str | None = None
    """None while no order exists that has cost, or could cost, anything."""
    provider_id: int = 0
    draft: Draft | None = None
    """Kept until the job is known to be on chain. Posting it again cannot make a second job."""
    cost: int = 0
    """The whole escrow, until the job is seen to have ended. `failed_cost` is part of it."""
    failed_cost: int = 0
    """What the call's earlier jobs cost, with the providers in `tried`."""
    tried: list[int] = []
    closed_at: float | None = Field(default_factory=lambda: time.time())
    """None while its job is under way."""

    @property
    def ordered(self) -> bool:
        return self.job_id is not None or self.failed_cost > 0


class CallRecords:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        # Amounts can pass SQLite's integers, so they are text and are added up here.
        self._spent = sum(int(cost) for (cost,) in database.execute("SELECT cost FROM calls"))
        answered = "iif(json_valid(record), json_extract(record, '$.answered'), 1)"
        since = time.time() - RETRY_WINDOW_SECS
        recent = self._select(f"seen_at >= ? AND NOT {answered} ORDER BY seen_at", since)
        self.unanswered = UnansweredCalls(recent)

    @classmethod
    @contextmanager
    def open(cls, folder: Path, chain_id: int, job_registry: str, wallet: str) -> Iterator[Self]:
        """Open the records, and lock the folder: two gateways would each spend the whole limit."""
        path = folder / "calls.sqlite"
        in_use = BadRecords(f"Another gateway is using {folder}. Stop it first.")
        owner = (str(chain_id), job_registry, wallet)
        with (
            lock_folder(folder, if_held=in_use),
            closing(_FILE.open(path, isolation_level=None)) as db,
        ):
            with _FILE.errors(path):
                saved, records = bind_owner(db, "owner", owner), cls(db)
            if saved != owner:
                raise BadRecords(
                    f"{folder} belongs to wallet {saved[2]} and registry {saved[1]} on chain "
                    f"{saved[0]}. Give the gateway another --dir."
                )
            yield records

    def spent(self) -> int:
        """Return the escrow of running jobs, plus the cost of those that ended in the period."""
        aged = (time.time() - PERIOD_SECS,)
        costs = self._db.execute("SELECT cost FROM calls WHERE closed_at <= ?", aged).fetchall()
        if costs:
            self._db.execute("DELETE FROM calls WHERE closed_at <= ?", aged)
            self._spent -= sum(int(cost) for (cost,) in costs)
        return self._spent

    def get(self, call_id: str) -> CallRecord | None:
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

    def alike(self, fingerprint: str, since: float) -> list[CallRecord]:
        return self._select("fingerprint = ? AND seen_at >= ?", fingerprint, since)

    def under_way(self) -> list[CallRecord]:
        return self._select("closed_at IS NULL")

    def save(self, record: CallRecord) -> None:
        """Save a record so that it survives a crash, and a power cut too if it has a draft."""
        db = self._db
        db.execute(f"PRAGMA synchronous = {'FULL' if record.draft else 'NORMAL'}")
        before = db.execute("SELECT cost FROM calls WHERE id = ?", (record.id,)).fetchone()
        keys = (record.id, record.fingerprint, record.seen_at, record.closed_at)
        row = (*keys, str(record.cost), record.model_dump_json())
        db.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?, ?, ?, ?)", row)
        self._spent += record.cost - (int(before[0]) if before else 0)
        self.unanswered.note(record)

    def _select(self, condition: str, *values: object) -> list[CallRecord]:
        """Return matching records. A damaged one is closed, so its cost counts for one period."""
        query = f"SELECT id, CAST(record AS BLOB) FROM calls WHERE {condition}"
        found = []
        for call_id, text in self._db.execute(query, values).fetchall():
            try:
                found.append(CallRecord.model_validate_json(text or b""))
            except ValidationError:
                log.warning("The record of call %s is damaged, and is set aside.", call_id)
                close = "UPDATE calls SET closed_at = ? WHERE id = ? AND closed_at IS NULL"
                self._db.execute(close, (time.time(), call_id))
        return found
