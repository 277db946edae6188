"""A table of expiring rows that takes many writes a second, none of which waits for the disk.

A write is appended to a journal file, so it survives a kill of the process. About once a second a
thread moves the journal into SQLite and syncs it, so a power cut loses only the latest writes.
"""

import asyncio
import io
import itertools
import logging
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from piecework.runtime.sqlite import SqliteFile
from piecework.runtime.tasks import sleep_unless

log = logging.getLogger("piecework.gateway")

FLUSH_SECS = 1.0

SCHEMA = """
    CREATE TABLE entries (key TEXT PRIMARY KEY, tag TEXT, expires_at REAL, value TEXT);
    CREATE INDEX entries_by_tag ON entries (tag, expires_at);
    CREATE INDEX entries_by_age ON entries (expires_at);
"""
# One statement for all rows, so that the thread does not contend for the interpreter's lock.
_INSERT = """
    INSERT OR REPLACE INTO entries
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]')
    FROM json_each(?)
"""


class JournalRow(NamedTuple):
    key: str
    tag: str
    expires_at: float
    value: str


class JournaledTable:
    def __init__(self, path: Path, reader: sqlite3.Connection, writer: sqlite3.Connection) -> None:
        self._path = path
        self._reader = reader
        self._writer = writer
        self._journal: io.FileIO | None = None
        self._unflushed: dict[str, JournalRow] = {}
        journals = path.parent.glob(f"{path.stem}-[0-9]*.journal")
        self._journals = sorted(journals, key=_number_of)
        self._numbers = itertools.count(max(map(_number_of, self._journals), default=0) + 1)
        for journal in self._journals:
            self._recover(journal)

    @classmethod
    @asynccontextmanager
    async def open(cls, file: SqliteFile, path: Path) -> AsyncIterator[Self]:
        """Open the table at `path`, whose first migration is `SCHEMA`. One process may have it."""
        with (
            closing(file.open(path, check_same_thread=False)) as writer,
            closing(file.open(path)) as reader,
        ):
            with file.errors(path, OSError):
                table = cls(path, reader, writer)
            stop = asyncio.Event()
            flushing = asyncio.create_task(table._keep_flushing(stop))
            try:
                yield table
            finally:
                stop.set()
                await flushing

    def put(self, row: JournalRow) -> None:
        """Write a row in place of any with its key. After an `OSError` it is not written."""
        if self._journal is None:
            path = self._path.with_name(f"{self._path.stem}-{next(self._numbers)}.journal")
            self._journal = io.FileIO(path, "a")
            self._journals.append(path)
        # The newline comes first, to part this row from one that a full disk cut short.
        line = b"\n" + to_json(row)
        while line:
            line = line[self._journal.write(line) :]
        self._unflushed[row.key] = row

    def get(self, key: str) -> JournalRow | None:
        row = self._unflushed.get(key) or next(iter(self._select("key = ?", key)), None)
        return row if row and row.expires_at > time.time() else None

    def tagged(self, tag: str, limit: int) -> list[JournalRow]:
        """Return the rows with this tag. Of more than `limit`, those that expire last."""
        stored = self._select("tag = ? ORDER BY expires_at DESC LIMIT ?", tag, limit)
        rows, now = {row.key: row for row in stored} | self._unflushed, time.time()
        found = [row for row in rows.values() if row.tag == tag and row.expires_at > now]
        return sorted(found, key=lambda row: row.expires_at)[-limit:]

    def _select(self, condition: str, *values: object) -> list[JournalRow]:
        rows = self._reader.execute(f"SELECT * FROM entries WHERE {condition}", values)
        return [JournalRow(*row) for row in rows]

    def _recover(self, journal: Path) -> None:
        adapter = TypeAdapter(JournalRow)
        for line in journal.read_bytes().split(b"\n"):
            with suppress(ValidationError):  # a write that did not finish
                row = adapter.validate_json(line)
                self._unflushed[row.key] = row

    async def _keep_flushing(self, stop: asyncio.Event) -> None:
        while True:
            await sleep_unless(FLUSH_SECS, stop)
            stopping = stop.is_set()
            try:
                await self._flush()
            except (sqlite3.Error, OSError) as error:
                log.warning("%s cannot be written (%s). Check its disk.", self._path, error)
            if stopping:
                return

    async def _flush(self) -> None:
        if not self._journals:
            return
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close()
        rows, journals = list(self._unflushed.values()), self._journals.copy()
        await asyncio.to_thread(self._commit, to_json(rows).decode(), journals)
        del self._journals[: len(journals)]
        for row in rows:
            if self._unflushed[row.key] is row:
                del self._unflushed[row.key]

    def _commit(self, rows: str, journals: list[Path]) -> None:
        with self._writer as db:
            db.execute(_INSERT, (rows,))
            db.execute("DELETE FROM entries WHERE expires_at <= ?", (time.time(),))
        for journal in journals:
            journal.unlink(missing_ok=True)


def _number_of(journal: Path) -> int:
    return int(journal.stem.rpartition("-")[2])
