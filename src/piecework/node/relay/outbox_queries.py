"""Queries on the outbox, the unconfirmed batches and the senders' journal."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Text, bindparam, delete, insert, select, type_coerce, update

from piecework.node.batches.tables import batch_lines
from piecework.node.db.bulk import chunks
from piecework.node.market.tables import fail_reasons
from piecework.node.relay.tables import outbox, sender_journal, unconfirmed
from piecework.protocol.jobs import Order

_HAS_ID = outbox.c.id.in_(bindparam("ids", expanding=True))
_HELD = select(outbox.c.id).where(_HAS_ID)
_ADD = insert(outbox)
_CHANGE = update(outbox).where(_HAS_ID)
_POSTED_JOBS = select(outbox.c.job_id).where(_HAS_ID, outbox.c.job_id.is_not(None))
_NOTE_SENT = update(batch_lines).where(batch_lines.c.job_id.in_(_POSTED_JOBS)).values(sent=True)
_REMOVE = delete(outbox).where(_HAS_ID)
_ADD_RECORD = insert(sender_journal)
_DELETE_RECORDS = delete(sender_journal).where(
    sender_journal.c.key.in_(bindparam("keys", expanding=True))
)


@dataclass(frozen=True, eq=False)
class Operation:
    """A contract call that somebody has signed, and that the relayer pays for."""

    kind: str
    """The contract function that takes it alone."""
    args: Sequence[Any]
    blob: str | None = None
    """A blob that must outlive the operation."""
    job_id: str | None = None
    payer: str | None = None
    prepaid: bool | None = None
    escrow: int | None = None
    subject: str | None = None
    """The account that it changes, if it is not about a job."""
    offered: bool | None = None
    """For an order: its provider may claim it before it is posted. See offered.py."""

    @cached_property
    def id(self) -> str:
        """The SHA-256 of `["operation/1",kind,args]` as compact JSON, with bytes in bare hex.

        A repeated request has the same id, so it is sent once.
        """
        text = json.dumps(
            ["operation/1", self.kind, self.args], separators=(",", ":"), default=bytes.hex
        )
        return hashlib.sha256(text.encode()).hexdigest()


_FIELDS = [field.name for field in fields(Operation)]


@dataclass(frozen=True)
class FailReason:
    job_id: str
    provider_id: int
    fail_code: str | None
    fail_detail: bytes | None


class OutboxEntry(NamedTuple):
    id: str
    position: int
    operation: Operation


class Unconfirmed(NamedTuple):
    """A batch that was reported as mined, and which a reorg may yet change."""

    batch: str
    lines: Sequence[OutboxEntry | None]
    """None for a line that was skipped."""


def order_in(post: Operation) -> Order:
    return Order(*post.args[0][:-1])


def row_of(entry: OutboxEntry) -> dict[str, Any]:
    operation = {name: getattr(entry.operation, name) for name in _FIELDS}
    return {"id": entry.id, "position": entry.position, **operation}


def entry_of(row: Mapping[Any, Any]) -> OutboxEntry:
    # An unconfirmed batch keeps its rows as they were written, perhaps before a field was added.
    values = {name: row[name] for name in _FIELDS if name in row}
    return OutboxEntry(row["id"], row["position"], Operation(**values))


def add(db: Connection, entries: Sequence[OutboxEntry]) -> list[dict[str, Any]]:
    """Insert the entries that are not there already, and return their rows."""
    new = {entry.id: entry for entry in entries}
    for held in db.scalars(_HELD, {"ids": list(new)}):
        del new[held]
    if rows := [row_of(entry) for entry in new.values()]:
        db.execute(_ADD, rows)
    return rows


def assign(db: Connection, entry_ids: Sequence[str], batch: str) -> None:
    """Record a transaction's entries, and that the batch lines among them become public."""
    db.execute(_CHANGE, {"ids": entry_ids, "batch": batch})
    db.execute(_NOTE_SENT, {"ids": entry_ids})


def remove(db: Connection, entry_ids: Sequence[str]) -> None:
    db.execute(_REMOVE, {"ids": entry_ids})


def load(db: Connection) -> list[OutboxEntry]:
    return [
        entry_of(row) for row in db.execute(select(outbox).order_by(outbox.c.position)).mappings()
    ]


def assignments(db: Connection) -> dict[str, str]:
    rows = db.execute(select(outbox.c.id, outbox.c.batch).where(outbox.c.batch.is_not(None)))
    return {row.id: row.batch for row in rows}


def add_unconfirmed(db: Connection, sent: Unconfirmed) -> None:
    lines = [None if entry is None else row_of(entry) for entry in sent.lines]
    db.execute(insert(unconfirmed), {"batch": sent.batch, "lines": lines})


def remove_unconfirmed(db: Connection, batch: str) -> None:
    db.execute(delete(unconfirmed).filter_by(batch=batch))


def unconfirmed_batches(db: Connection) -> list[Unconfirmed]:
    return [
        Unconfirmed(batch, [None if row is None else entry_of(row) for row in lines])
        for batch, lines in db.execute(select(unconfirmed))
    ]


def named_by_unconfirmed(
    db: Connection, field: Literal["blob", "job_id"], values: set[str]
) -> set[str]:
    """Return those of `values` that a line of an unconfirmed batch has in this field.

    It searches the stored JSON: a busy node's rows would take seconds to decode.
    """
    texts = db.scalars(select(type_coerce(unconfirmed.c.lines, Text))) if values else ()
    named = re.compile(f'"{field}": ?"([^"]+)"')
    return {value for text in texts for value in values.intersection(named.findall(text))}


def note_fail_reasons(db: Connection, reasons: Sequence[FailReason]) -> None:
    for reason in reasons:
        key = {"job_id": reason.job_id, "provider_id": reason.provider_id}
        db.execute(delete(fail_reasons).filter_by(**key))
        db.execute(insert(fail_reasons), vars(reason))


def journal(db: Connection) -> dict[str, str]:
    """Return the records of every key's sender."""
    return {row.key: row.record for row in db.execute(select(sender_journal))}


def save_record(db: Connection, key: str, record: str) -> None:
    delete_records(db, [key])
    db.execute(_ADD_RECORD, {"key": key, "record": record})


def delete_records(db: Connection, keys: Sequence[str]) -> None:
    for some in chunks(keys):
        db.execute(_DELETE_RECORDS, {"keys": some})
