"""The state file: which job each line has, and what came of it.

It is an SQLite database beside the output. A line is known by a keyed hash of its content, so it
keeps its job when the file is edited around it. Whatever is not public on chain is encrypted under
a key that comes from the wallet's.
"""

import hmac
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from piecework.client.batch.reports import Problem
from piecework.client.orders import Draft
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Order
from piecework.protocol.keys import Wallet
from piecework.protocol.money import Fees
from piecework.protocol.wire.discovery import ChainInfo
from piecework.runtime.state import check_format

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"pwkb")

# A job has its `terms` and `container` until it has ended, and then an `answer` or a `failure`.
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE header (chain_id TEXT, job_registry TEXT, owner TEXT);
    CREATE TABLE outputs (digest BLOB PRIMARY KEY);
    CREATE TABLE jobs (
        key BLOB PRIMARY KEY, job_id TEXT NOT NULL,
        terms TEXT, failure BLOB, container BLOB, answer BLOB
    );
    CREATE INDEX unended ON jobs (key, job_id) WHERE terms IS NOT NULL;
"""


class BatchStateError(PieceworkError):
    """The batch's state file cannot be used."""


class State:
    def __init__(self, database: sqlite3.Connection, wallet: Wallet) -> None:
        self.database = database
        self.aside: set[bytes] = set()
        self._box = SecretBox(hmac.digest(wallet.secret, b"piecework-batch-box-v1", "sha256"))
        self._hash_key = hmac.digest(wallet.secret, b"piecework-batch-hash-v1", "sha256")

    def key_of(self, content: bytes) -> bytes:
        return hmac.digest(self._hash_key, content, "sha256")

    def seal(self, value: Any) -> bytes:
        return bytes(self._box.encrypt(json.dumps(value).encode()))

    def open(self, sealed: bytes) -> Any:
        return json.loads(self._box.decrypt(sealed))

    def commit(self) -> None:
        """Only drafts must be on disk at once. The chain and the node can tell the rest again."""
        self.database.commit()

    def record(self, key: bytes, draft: Draft) -> None:
        order = asdict(draft.order) | {"c": draft.order.c.hex()}
        terms = json.dumps({"order": order, "fees": asdict(draft.fees), "prepaid": draft.prepaid})
        self.database.execute(
            "REPLACE INTO jobs (key, job_id, terms, container) VALUES (?, ?, ?, ?)",
            (key, draft.job_id, terms, draft.container),
        )
        self.aside.discard(key)

    def draft(self, key: bytes) -> Draft | None:
        """The line's draft, unless it has none or its job has ended."""
        query = "SELECT job_id, terms, container FROM jobs WHERE key = ? AND terms IS NOT NULL"
        if key in self.aside or (row := self.database.execute(query, (key,)).fetchone()) is None:
            return None
        job_id, terms, container = row[0], json.loads(row[1]), row[2]
        order = Order(**terms["order"] | {"c": bytes.fromhex(terms["order"]["c"])})
        return Draft(job_id, order, Fees(**terms["fees"]), terms["prepaid"], container)

    def unended(self) -> dict[bytes, str]:
        """Job ids by key. There are about as many as a run keeps under way at once."""
        rows = self.database.execute("SELECT key, job_id FROM jobs WHERE terms IS NOT NULL")
        return {key: job_id for key, job_id in rows if key not in self.aside}

    def set_aside(self, key: bytes) -> None:
        """Only for a job that has just been seen to have ended unpaid: its line may get a new one.

        Until it does, the job stays on disk for the next run, since a deep reorg may revive it.
        """
        self.aside.add(key)

    def complete(self, key: bytes, answer: Any, miscount: str | None) -> None:
        self._end(key, None, self.seal([answer, miscount]))

    def fail(self, key: bytes, problem: Problem) -> None:
        self._end(key, self.seal(problem), None)

    def is_empty(self) -> bool:
        query = "SELECT 1 FROM jobs UNION ALL SELECT 1 FROM outputs LIMIT 1"
        return self.database.execute(query).fetchone() is None

    def wrote(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM outputs WHERE digest = ?"
        return self.database.execute(query, (self.key_of(digest),)).fetchone() is not None

    def will_write(self, digest: bytes) -> None:
        self.database.execute("REPLACE INTO outputs VALUES (?)", (self.key_of(digest),))
        self.commit()

    def _end(self, key: bytes, failure: bytes | None, answer: bytes | None) -> None:
        self.database.execute(
            "UPDATE jobs SET terms = NULL, container = NULL, failure = ?, answer = ? WHERE key = ?",
            (failure, answer, key),
        )


def path_beside(output: Path) -> Path:
    return output.with_name(f"{output.name}.state")


@contextmanager
def open_state(path: Path | None, chain: ChainInfo, wallet: Wallet) -> Iterator[State]:
    """Holds the file against other runs. With no path, the state is empty and is not kept."""
    header = (str(chain.chain_id), chain.contracts.job_registry, wallet.address)
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as database:
            _claim(database, path, header)
            state = State(database, wallet)
            try:
                yield state
            finally:
                database.commit()
                if path and state.is_empty():
                    path.unlink()  # A refused run must not tie this output to its wallet.
    except (sqlite3.DatabaseError, CryptoError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise BatchStateError(
                f"Another run is using {path}. Wait for it, or stop it with Ctrl-C."
            ) from None
        raise BatchStateError(
            f"{path or 'A temporary file'} cannot be used: {error}. Check the disk and the folder. "
            "Without this file, a new run would pay for its lines again."
        ) from error


def _claim(database: sqlite3.Connection, path: Path | None, header: tuple[str, str, str]) -> None:
    # The lock lasts until the connection is closed, or its process dies.
    database.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "PRAGMA temp_store = FILE; BEGIN EXCLUSIVE; COMMIT;"
    )
    if database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO header VALUES (?, ?, ?)", header)
        database.commit()

    if database.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise BatchStateError(f"{path} is not a batch's state. Name another output.")
    (found,) = database.execute("PRAGMA user_version").fetchone()
    check_format(str(path), found, FORMAT, BatchStateError)
    saved = database.execute("SELECT * FROM header").fetchone()
    for name, its, ours in zip(("chain", "registry", "wallet"), saved, header, strict=True):
        if its != ours:
            raise BatchStateError(
                f"{path} belongs to the {name} {its}, and this run has {ours}. Resume it with the "
                "same deployment and key, or name another output to start a new batch."
            )
