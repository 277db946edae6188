"""The gateway's records of its calls over channels, and of what it has signed for them."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from piecework.gateway.journal import SCHEMA, JournaledTable, JournalRow
from piecework.gateway.records import (
    KEYED,
    PERIOD_SECS,
    RETRY_WINDOW_SECS,
    BadRecords,
    BaseCallRecord,
    DamagedRecord,
    UnansweredCalls,
)
from piecework.protocol.channels.messages import RESPONSE_RETENTION_SECS
from piecework.runtime.sqlite import SqliteFile

_FILE = SqliteFile([SCHEMA], BadRecords, "Deleting it takes channels out of the spending limit.")
_MAX_ALIKE = 1_024
_MAX_UNANSWERED = 65_536
_SIGNED = "signed"
_UNANSWERED = "unanswered"
_BUCKET_SECS = 60


class ChannelCallRecord(BaseCallRecord):
    request_id: bytes | None = None
    """None while nothing has been sent that has cost, or could cost, anything."""
    provider_id: int = 0
    cost: int = 0
    """What its caller was told that it cost."""

    @property
    def ordered(self) -> bool:
        return self.request_id is not None


class ChannelRecords:
    def __init__(self, table: JournaledTable) -> None:
        self._table = table
        # What was signed in each minute, oldest first, by the time at which it stops counting.
        buckets = table.tagged(_SIGNED, 2 * PERIOD_SECS // _BUCKET_SECS)
        self._buckets = {int(row.expires_at): int(row.value) for row in buckets}
        self._signed = sum(self._buckets.values())
        self.unanswered = UnansweredCalls(self._tagged(_UNANSWERED, _MAX_UNANSWERED))

    @classmethod
    @asynccontextmanager
    async def open(cls, folder: Path) -> AsyncIterator[Self]:
        """Open the records in a folder that `CallRecords` has locked."""
        path = folder / "channel-calls.sqlite"
        async with JournaledTable.open(_FILE, path) as table:
            with _FILE.errors(path, ValueError):
                records = cls(table)
            yield records

    def get(self, call_id: str) -> ChannelCallRecord | None:
        row = self._table.get(call_id)
        try:
            return ChannelCallRecord.model_validate_json(row.value) if row else None
        except ValidationError:
            raise DamagedRecord(
                "The record of this Idempotency-Key is damaged, and its call may have been paid "
                "for. To pay anew, use another key."
            ) from None

    def alike(self, fingerprint: str) -> list[BaseCallRecord]:
        """Return the recent calls with these bytes and no Idempotency-Key."""
        unanswered = self.unanswered.alike(fingerprint, time.time())
        return [*self._tagged(fingerprint, _MAX_ALIKE), *unanswered]

    def _tagged(self, tag: str, limit: int) -> list[ChannelCallRecord]:
        found = []
        for row in self._table.tagged(tag, limit):
            with suppress(ValidationError):
                found.append(ChannelCallRecord.model_validate_json(row.value))
        return found

    def save(self, record: ChannelCallRecord) -> None:
        tag = _UNANSWERED if record.is_unanswered else record.fingerprint
        expires_at = record.seen_at + RETRY_WINDOW_SECS
        if record.id.startswith(KEYED):
            # A key is known for as long as the provider keeps the response.
            tag, expires_at = KEYED, (record.ordered_at or record.seen_at) + RESPONSE_RETENTION_SECS
        self._table.put(JournalRow(record.id, tag, expires_at, record.model_dump_json()))
        self.unanswered.note(record)

    def signed(self) -> int:
        """Return the gas fees and the rises of vouchers that were signed in the period."""
        now = time.time()
        while self._buckets and (oldest := next(iter(self._buckets))) <= now:
            self._signed -= self._buckets.pop(oldest)
        return self._signed

    def add_signed(self, amount: int) -> None:
        """Count `amount`. A negative one is taken from the latest, and never below zero."""
        if amount > 0:
            minute = int(time.time()) // _BUCKET_SECS + 1
            self._change(minute * _BUCKET_SECS + PERIOD_SECS, amount)
            return
        for expires_at in reversed(self._buckets):
            if taken := min(-amount, self._buckets[expires_at]):
                self._change(expires_at, -taken)
                amount += taken

    def _change(self, expires_at: int, amount: int) -> None:
        total = self._buckets.get(expires_at, 0) + amount
        self._table.put(JournalRow(f"{_SIGNED}:{expires_at}", _SIGNED, expires_at, str(total)))
        self._buckets[expires_at] = total
        self._signed += amount
