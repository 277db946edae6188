"""What a wallet remembers of its channels, shared by its processes. One process holds a channel.

A write survives a kill, and is not synced. What a power cut loses is recovered from the provider,
which can show no higher voucher than this key has signed.
"""

import sqlite3
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from piecework.client.channels.usage_log import UsageLog
from piecework.client.errors import ChannelStateError
from piecework.protocol.channels.signing import ChannelConfig
from piecework.runtime.sqlite import SqliteFile

# Amounts are text, because they may not fit in 64 bits.
_SCHEMA = """
CREATE TABLE channels (
    id TEXT PRIMARY KEY, provider_id INTEGER, fee_bps INTEGER, config TEXT, funded TEXT,
    signed TEXT, charged TEXT, in_doubt TEXT, gas_fee_to_report TEXT, pending_deposit TEXT,
    pending_gas_fee TEXT, used_at INTEGER
);
CREATE TABLE retired (id TEXT PRIMARY KEY);
CREATE TABLE distrusted (provider_id INTEGER PRIMARY KEY, reason TEXT);
"""
_FILE = SqliteFile(
    [_SCHEMA],
    ChannelStateError,
    "Deleting it loses no money: `piecework channel list` finds the channels again.",
    synchronous="NORMAL",
)


@dataclass(slots=True)
class ChannelRecord:
    id: str
    provider_id: int
    fee_bps: int
    config: ChannelConfig
    funded: int = 0
    """The sum of the deposits that are on chain."""
    signed: int = 0
    """The highest voucher."""
    charged: int = 0
    """The sum of the calls' charges, without the market's fee."""
    in_doubt: int = 0
    """How much more than `charged` the provider may report, for calls whose end was not seen."""
    gas_fee_to_report: int = 0
    """Gas fees that no result's cost has carried yet."""
    pending_deposit: int = 0
    """The amount of a deposit that was signed, and that the chain has not shown."""
    pending_gas_fee: int = 0
    used_at: int = 0


class ChannelRecordStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "channels.db"
        self._locks: dict[str, BaseFileLock] = {}
        self.usage = UsageLog(folder)

    def close(self) -> None:
        self.usage.flush()
        for channel_id in list(self._locks):
            self.unlock(channel_id)
        if "_db" in vars(self):
            self._db.close()

    def records(self) -> list[ChannelRecord]:
        """Return the channels, the most recently used first."""
        rows = self._run("SELECT * FROM channels WHERE id NOT IN retired ORDER BY used_at DESC")
        return list(map(_record_of, rows))

    def abandoned(self, idle_since: float) -> list[ChannelRecord]:
        """Return the retired and the idle channels, whose deposits may have yet to come back."""
        rows = self._run("SELECT * FROM channels WHERE id IN retired OR used_at < ?", idle_since)
        return list(map(_record_of, rows))

    def record(self, channel_id: str) -> ChannelRecord | None:
        rows = self._run("SELECT * FROM channels WHERE id = ? AND id NOT IN retired", channel_id)
        return _record_of(rows[0]) if rows else None

    def save(self, record: ChannelRecord, in_doubt: int) -> None:
        """Write the record with this `in_doubt`, unless any process has retired the channel."""
        self._run(
            "REPLACE INTO channels SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12 "
            "WHERE ?1 NOT IN (SELECT id FROM retired)",
            *(record.id, record.provider_id, record.fee_bps, record.config.model_dump_json()),
            *map(str, (record.funded, record.signed, record.charged, in_doubt)),
            *map(str, (record.gas_fee_to_report, record.pending_deposit, record.pending_gas_fee)),
            int(time.time()),
        )

    def retire(self, channel_id: str) -> None:
        """Make sure that the channel is never used again."""
        self._run("REPLACE INTO retired VALUES (?)", channel_id)
        with _FILE.errors(self._path, OSError):
            (self._folder / f"{channel_id}.lock").unlink(missing_ok=True)
        self.unlock(channel_id)

    def forget(self, channel_id: str) -> None:
        """Retire a channel whose deposit is back or on its way, and drop its record."""
        self.retire(channel_id)
        self._run("DELETE FROM channels WHERE id = ?", channel_id)

    def is_retired(self, channel_id: str) -> bool:
        return bool(self._run("SELECT 1 FROM retired WHERE id = ?", channel_id))

    def lock(self, channel_id: str) -> bool:
        """Take the channel until `unlock` or this process's end. False if it is already held."""
        lock = FileLock(self._folder / f"{channel_id}.lock", thread_local=False)
        with _FILE.errors(self._path, OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                return False
        self._locks[channel_id] = lock
        return True

    def unlock(self, channel_id: str) -> None:
        if lock := self._locks.pop(channel_id, None):
            lock.release()

    def distrusted(self) -> dict[int, str]:
        """Return the providers that were blocked here, before the wallet had one block list."""
        return dict(self._run("SELECT * FROM distrusted"))

    def trust(self, provider_id: int) -> None:
        self._run("DELETE FROM distrusted WHERE provider_id = ?", provider_id)

    def _run(self, statement: str, *values: object) -> list[Any]:
        with _FILE.errors(self._path, OSError):
            return self._db.execute(statement, values).fetchall()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        return _FILE.open_shared(self._path, isolation_level=None)


def _record_of(row: tuple[Any, ...]) -> ChannelRecord:
    channel_id, provider_id, fee_bps, config, *numbers = row
    terms = (channel_id, provider_id, fee_bps, ChannelConfig.model_validate_json(config))
    return ChannelRecord(*terms, *map(int, numbers))
