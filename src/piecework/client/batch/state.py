"""The state file, which stores each line's job or call, and its outcome.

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
from typing import Any, NamedTuple

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from piecework.client.batch.reports import LineProblem
from piecework.client.orders import Draft
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import Order
from piecework.protocol.money import Fees
from piecework.protocol.wire.discovery import ChainInfo
from piecework.runtime.sqlite import SqliteFile, bind_owner

# A job has its `terms` and `container` until it has ended, and then an `answer` or a `failure`.
_SCHEMA = """
    CREATE TABLE header (chain_id TEXT, job_registry TEXT, owner TEXT);
    CREATE TABLE outputs (digest BLOB PRIMARY KEY);
    CREATE TABLE jobs (
        key BLOB PRIMARY KEY, job_id TEXT NOT NULL,
        terms TEXT, failure BLOB, container BLOB, answer BLOB
    );
    CREATE INDEX unended ON jobs (key, job_id) WHERE terms IS NOT NULL;
"""
# A call is in `calls` from before it is sent until its outcome is known. That goes into `jobs`,
# with the request id as `job_id`.
_ADD_CALLS = """
    CREATE TABLE calls (
        key BLOB PRIMARY KEY, request_id TEXT NOT NULL,
        provider_id INTEGER NOT NULL, saved_at INTEGER NOT NULL
    );
    ALTER TABLE jobs ADD COLUMN cost TEXT;
"""


class PendingCall(NamedTuple):
    """A line's call over a channel, which may have been sent and charged."""

    request_id: str
    provider_id: int
    saved_at: int
    """In Unix seconds."""


class LinePayment(NamedTuple):
    id: str
    """The job's id, or the call's request id."""
    cost: int


class BatchStateError(PieceworkError):
    """The batch's state file cannot be used."""


_FILE = SqliteFile(
    [_SCHEMA, _ADD_CALLS],
    BatchStateError,
    "Check the disk and the folder. Without this file, a new run would pay for its lines again.",
    if_locked="Another run is using {path}. Wait for it, or stop it with Ctrl-C.",
    application_id=int.from_bytes(b"pwkb"),
    if_foreign="{path} is not a batch's state. Name another output.",
)


class BatchState:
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
        """Commit to disk. Only drafts and calls need it at once: outcomes can be fetched again."""
        self.database.commit()

    def record(self, key: bytes, draft: Draft) -> None:
        order = asdict(draft.order) | {"c": draft.order.c.hex()}
        terms = json.dumps({"order": order, "fees": asdict(draft.fees), "prepaid": draft.prepaid})
        self.database.execute(
            "REPLACE INTO jobs (key, job_id, terms, container, cost) VALUES (?, ?, ?, ?, ?)",
            (key, draft.job_id, terms, draft.container, str(self.cost_so_far(key))),
        )
        self.forget_call(key)
        self.aside.discard(key)

    def cost_so_far(self, key: bytes) -> int:
        """Return what the line's failed jobs have cost, in any run."""
        row = self.database.execute("SELECT cost FROM jobs WHERE key = ?", (key,)).fetchone()
        return int(row[0] or 0) if row else 0

    def draft(self, key: bytes) -> Draft | None:
        """Return the line's draft, unless it has none or its job has ended."""
        query = "SELECT job_id, terms, container FROM jobs WHERE key = ? AND terms IS NOT NULL"
        if key in self.aside or (row := self.database.execute(query, (key,)).fetchone()) is None:
            return None
        job_id, terms, container = row[0], json.loads(row[1]), row[2]
        order = Order(**terms["order"] | {"c": bytes.fromhex(terms["order"]["c"])})
        return Draft(job_id, order, Fees(**terms["fees"]), terms["prepaid"], container)

    def unended(self) -> dict[bytes, str]:
        """Return the unended jobs' ids by key: about as many as a run keeps in flight."""
        rows = self.database.execute("SELECT key, job_id FROM jobs WHERE terms IS NOT NULL")
        return {key: job_id for key, job_id in rows if key not in self.aside}

    def set_aside(self, key: bytes) -> None:
        """Let a line get a new job. Call it only once its job is seen to have ended unpaid.

        Until it does, the job stays on disk for the next run, since a deep reorg may revive it.
        """
        self.aside.add(key)

    def record_call(self, key: bytes, call: PendingCall) -> None:
        self.database.execute("DELETE FROM jobs WHERE key = ?", (key,))
        self.database.execute("REPLACE INTO calls VALUES (?, ?, ?, ?)", (key, *call))
        self.aside.discard(key)

    def pending_calls(self) -> dict[bytes, PendingCall]:
        """Return the calls with no outcome, by key: about as many as a run keeps in flight."""
        rows = self.database.execute("SELECT * FROM calls")
        return {key: PendingCall(*call) for key, *call in rows}

    def forget_call(self, key: bytes) -> None:
        """Let a line get a new call or a job. Call it only if no attempt can have been charged."""
        self.database.execute("DELETE FROM calls WHERE key = ?", (key,))

    def complete(self, key: bytes, paid: LinePayment, answer: Any, miscount: str | None) -> None:
        self._end(key, paid, None, self.seal([answer, miscount]))

    def fail(self, key: bytes, paid: LinePayment, problem: LineProblem) -> None:
        self._end(key, paid, self.seal(problem), None)

    def is_empty(self) -> bool:
        query = """SELECT 1 FROM jobs UNION ALL SELECT 1 FROM calls
            UNION ALL SELECT 1 FROM outputs LIMIT 1"""
        return self.database.execute(query).fetchone() is None

    def wrote(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM outputs WHERE digest = ?"
        return self.database.execute(query, (self.key_of(digest),)).fetchone() is not None

    def will_write(self, digest: bytes) -> None:
        self.database.execute("REPLACE INTO outputs VALUES (?)", (self.key_of(digest),))
        self.commit()

    def _end(
        self, key: bytes, paid: LinePayment, failure: bytes | None, answer: bytes | None
    ) -> None:
        self.database.execute(
            "REPLACE INTO jobs (key, job_id, cost, failure, answer) VALUES (?, ?, ?, ?, ?)",
            (key, paid.id, str(paid.cost), failure, answer),
        )
        self.forget_call(key)


def path_beside(output: Path) -> Path:
    return output.with_name(f"{output.name}.state")


@contextmanager
def open_state(path: Path | None, chain: ChainInfo, wallet: Wallet) -> Iterator[BatchState]:
    """Open and lock the state file. With no path, the state is empty and temporary."""
    header = (str(chain.chain_id), chain.contracts.job_registry, wallet.address)
    with _FILE.errors(path, CryptoError), closing(_FILE.open(path)) as database:
        saved = bind_owner(database, "header", header)
        for name, its, ours in zip(("chain", "registry", "wallet"), saved, header, strict=True):
            if its != ours:
                raise BatchStateError(
                    f"{path} belongs to the {name} {its}, and this run has {ours}. Resume it with "
                    "the same deployment and key, or name another output to start a new batch."
                )
        state = BatchState(database, wallet)
        try:
            yield state
        finally:
            database.commit()
            if path and state.is_empty():
                path.unlink()  # A run that never started must not tie this output to its wallet.
