"""Saves the events of live jobs, so that a restart reads only new logs.

Format 2 (`user_version`) stores each as a JSON object of `Event`'s fields, with bytes as
`{"hex": "..."}` and tuples as arrays. Earlier formats stored a Python literal.
"""

import ast
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from piecework.chain.abi.events import Event
from piecework.chain.logs.checksums import VerifiedBlock
from piecework.chain.rpc.blocks import BlockRef
from piecework.keeper.state import KeeperStateError
from piecework.runtime.sqlite import SqliteFile

# A deeper reorg than this many checkpoints makes the keeper read everything again.
_CHECKPOINTS = 256
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS checkpoints (block INTEGER PRIMARY KEY, hash TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS events (
        subject TEXT NOT NULL, block INTEGER NOT NULL, place INTEGER NOT NULL, event TEXT NOT NULL,
        PRIMARY KEY (block, place)
    );
    CREATE INDEX IF NOT EXISTS events_by_subject ON events (subject);
    CREATE TABLE IF NOT EXISTS finished (subject TEXT PRIMARY KEY, block INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS tallies (block INTEGER PRIMARY KEY, tally INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS audited (block INTEGER NOT NULL, tally INTEGER NOT NULL);

    -- Checkpoints from before there were tallies are taken as audited.
    INSERT INTO audited SELECT block, 0 FROM checkpoints WHERE NOT EXISTS (SELECT 1 FROM tallies)
        ORDER BY block DESC LIMIT 1;
    INSERT OR IGNORE INTO tallies SELECT block, 0 FROM checkpoints;
"""


def _encode(event: Event) -> str:
    return json.dumps(asdict(event), default=lambda data: {"hex": data.hex()})


def _decode(row: tuple[str]) -> Event:
    fields = json.loads(row[0])
    fields["args"] = {name: _abi_value(value) for name, value in fields["args"].items()}
    return Event(**fields)


def _abi_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_abi_value, value))
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


def _convert_literals(db: sqlite3.Connection) -> None:
    db.create_function("to_json", 1, lambda text: _encode(Event(*ast.literal_eval(text))))
    db.execute("UPDATE events SET event = to_json(event)")


_ADVICE = "If its disk has room, delete it: it is rebuilt from the chain."
_FILE = SqliteFile([_SCHEMA, _convert_literals], KeeperStateError, _ADVICE, synchronous="NORMAL")


class EventIndex:
    """Events and checkpoints in SQLite, by subject: one automation, or one compute job."""

    def __init__(self, path: Path) -> None:
        self._db = _FILE.open(path)

    def close(self) -> None:
        self._db.close()

    def checkpoints(self) -> list[BlockRef]:
        rows = self._db.execute("SELECT block, hash FROM checkpoints ORDER BY block DESC")
        return [BlockRef(*row) for row in rows]

    def checksum_at(self, block: int) -> int | None:
        rows = self._db.execute("SELECT tally FROM tallies WHERE block = ?", [block]).fetchall()
        return int(rows[0][0]) if rows else None

    def last_verified(self) -> VerifiedBlock | None:
        rows = self._db.execute("SELECT block, tally FROM audited").fetchall()
        return VerifiedBlock(*rows[0]) if rows else None

    def mark_verified(self, mark: VerifiedBlock) -> None:
        with self._db:
            self._db.execute("DELETE FROM audited")
            self._db.execute("INSERT INTO audited VALUES (?, ?)", mark)

    def events(self) -> Iterator[Event]:
        return map(_decode, self._db.execute("SELECT event FROM events ORDER BY block, place"))

    def events_of(self, subject: str) -> Iterator[Event]:
        query = "SELECT event FROM events WHERE subject = ? ORDER BY block, place"
        return map(_decode, self._db.execute(query, [subject]))

    def append(
        self,
        events: Iterable[tuple[str, Event]],
        finished: Iterable[str],
        upto: BlockRef,
        tally: int = 0,
    ) -> None:
        """Save events up to a block. A `finished` subject's go once no rollback can reach them."""
        with self._db:
            self._db.executemany(
                "INSERT INTO events VALUES (?, ?, ?, ?)",
                ((subject, e.block, e.log_index, _encode(e)) for subject, e in events),
            )
            self._db.executemany(
                "INSERT OR REPLACE INTO finished VALUES (?, ?)",
                ((subject, upto.number) for subject in finished),
            )
            self._db.execute("INSERT INTO checkpoints VALUES (?, ?)", upto)
            self._db.execute(
                "INSERT INTO tallies VALUES "
                "(?, ? + coalesce((SELECT tally FROM tallies ORDER BY block DESC LIMIT 1), 0))",
                (upto.number, tally),
            )
            self._prune()

    def rollback(self, to: BlockRef | None) -> list[str]:
        """Undo the blocks after `to`. Return the subjects that lost an event or their end."""
        last = [-1 if to is None else to.number]
        rows = self._db.execute(
            "SELECT subject FROM events WHERE block > ? "
            "UNION SELECT subject FROM finished WHERE block > ?",
            last * 2,
        )
        subjects = [subject for (subject,) in rows]
        with self._db:
            for table in ("events", "finished", "checkpoints", "tallies"):
                self._db.execute(f"DELETE FROM {table} WHERE block > ?", last)
            if self._db.execute("DELETE FROM audited WHERE block > ?", last).rowcount:
                self._db.execute("INSERT INTO audited SELECT * FROM tallies WHERE block = ?", last)
        return subjects

    def _prune(self) -> None:
        query = "SELECT block FROM checkpoints ORDER BY block DESC LIMIT 1 OFFSET ?"
        if (oldest := self._db.execute(query, [_CHECKPOINTS - 1]).fetchone()) is None:
            return
        for table in ("checkpoints", "tallies"):
            self._db.execute(f"DELETE FROM {table} WHERE block < ?", oldest)
        self._db.execute(
            "DELETE FROM events WHERE subject IN (SELECT subject FROM finished WHERE block <= ?)",
            oldest,
        )
        self._db.execute("DELETE FROM finished WHERE block <= ?", oldest)
