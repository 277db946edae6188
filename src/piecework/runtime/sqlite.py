"""A part's SQLite state file: how it is opened and migrated, and how its errors are reported."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from piecework.protocol.errors import PieceworkError
from piecework.runtime.state import check_format

Migration = str | Callable[[sqlite3.Connection], None]
"""An SQL script or a function. Each runs in one transaction, and must not commit."""


@dataclass(frozen=True)
class SqliteFile:
    """One kind of state file. Its format, in `user_version`, counts the migrations it has had."""

    migrations: Sequence[Migration]
    """The first makes the schema. It needs IF NOT EXISTS if a release wrote no `user_version`."""
    error: type[PieceworkError]
    advice: str
    """What to do about a file that cannot be used."""
    synchronous: Literal["NORMAL", "FULL"] = "FULL"
    """FULL commits survive a power cut, and NORMAL ones a crash of the process."""
    if_locked: str | None = None
    """With this message about `{path}`, the file has no WAL and is locked while it is open."""
    application_id: int = 0
    if_foreign: str = "{path} belongs to another program."
    """The message for a database with another `application_id`, which is left untouched."""

    def open(self, path: Path | None, **options: Any) -> sqlite3.Connection:
        """Connect with `sqlite3.connect`'s options and migrate. No path means a temporary file."""
        with self.errors(path), ExitStack() as on_failure:
            timeout = 0 if self.if_locked else 5
            db: sqlite3.Connection = sqlite3.connect(path or "", timeout=timeout, **options)
            on_failure.callback(db.close)
            if self.if_locked:
                # The lock lasts until the connection is closed, or its process dies.
                db.executescript(
                    "PRAGMA locking_mode = EXCLUSIVE; PRAGMA fullfsync = ON;"
                    "PRAGMA temp_store = FILE; BEGIN EXCLUSIVE; COMMIT;"
                )
            found = self._format(db, path)
            if not self.if_locked:
                db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"PRAGMA synchronous = {self.synchronous}")
            for version, migration in enumerate(self.migrations[found:], found + 1):
                self._migrate(db, migration, version)
            on_failure.pop_all()
        return db

    def open_shared(self, path: Path, **options: Any) -> sqlite3.Connection:
        """Open a file that several processes use, and make its folder. Raises OSError too."""
        from filelock import FileLock

        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Processes that start together would each create the schema.
        with FileLock(path.with_name("lock")):
            return self.open(path, **options)

    @contextmanager
    def errors(self, path: Path | None, *also: type[Exception]) -> Iterator[None]:
        """Turn SQLite's errors in the block, and those in `also`, into this file's error."""
        caught: tuple[type[Exception], ...] = (sqlite3.Error, *also)
        try:
            yield
        except caught as cause:
            if self.if_locked and getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise self.error(self.if_locked.format(path=path)) from None
            name = path or "A temporary file"
            raise self.error(f"{name} cannot be used ({cause}). {self.advice}") from None

    def _format(self, db: sqlite3.Connection, path: Path | None) -> int:
        has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchall()
        if has_tables and db.execute("PRAGMA application_id").fetchone() != (self.application_id,):
            raise self.error(self.if_foreign.format(path=path))
        found: int = db.execute("PRAGMA user_version").fetchone()[0]
        check_format(str(path), found, len(self.migrations), self.error)
        return found

    def _migrate(self, db: sqlite3.Connection, migration: Migration, version: int) -> None:
        with db:
            db.executescript(f"BEGIN; {migration if isinstance(migration, str) else ''}")
            if callable(migration):
                migration(db)
            db.execute(f"PRAGMA application_id = {self.application_id}")
            db.execute(f"PRAGMA user_version = {version}")


def bind_owner(db: sqlite3.Connection, table: str, owner: tuple[str, ...]) -> tuple[str, ...]:
    """Return the one row of `table`, which says whose file this is. A new file gets `owner`."""
    if (saved := db.execute(f"SELECT * FROM {table}").fetchone()) is not None:
        return tuple(saved)
    with db:
        db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(owner))})", owner)
    return owner
