"""Operations that the node has accepted and the chain has not yet answered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from piecework.node.store.database import Database
from piecework.node.store.schema import fail_reasons, outbox, sender_journal


@dataclass(frozen=True)
class Operation:
    kind: str
    """The contract function that takes it alone."""
    args: Sequence[Any]
    blob: str | None = None
    """A blob that must outlive the operation."""
    job_id: str | None = None
    payer: str | None = None
    prepaid: bool | None = None
    escrow: int | None = None


@dataclass(frozen=True)
class FailReason:
    job_id: str
    provider_id: int
    fail_code: str | None
    fail_detail: bytes | None


@dataclass(frozen=True)
class Entry:
    id: str
    position: int
    operation: Operation


def add(db: Connection, entries: Sequence[Entry]) -> None:
    rows = [{"id": e.id, "position": e.position, **vars(e.operation)} for e in entries]
    db.execute(insert(outbox), rows)


def assign(db: Connection, entry_ids: Sequence[str], batch: str) -> None:
    db.execute(update(outbox).where(outbox.c.id.in_(entry_ids)), {"batch": batch})


def remove(db: Connection, entry_ids: Sequence[str]) -> None:
    db.execute(delete(outbox).where(outbox.c.id.in_(entry_ids)))


def load(db: Connection) -> list[tuple[Entry, str | None]]:
    """Every entry in order, with the batch that it was last put in."""
    return [
        (
            Entry(
                row.id,
                row.position,
                Operation(
                    row.kind, row.args, row.blob, row.job_id, row.payer, row.prepaid, row.escrow
                ),
            ),
            row.batch,
        )
        for row in db.execute(select(outbox).order_by(outbox.c.position))
    ]


def note_fail_reasons(db: Connection, reasons: Sequence[FailReason]) -> None:
    for reason in reasons:
        key = {"job_id": reason.job_id, "provider_id": reason.provider_id}
        db.execute(delete(fail_reasons).filter_by(**key))
        db.execute(insert(fail_reasons), vars(reason))


class SenderJournal:
    """Keeps the transaction sender's records in the node's database."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def load(self) -> dict[str, str]:
        def read(db: Connection) -> dict[str, str]:
            return {row.key: row.record for row in db.execute(select(sender_journal))}

        return await self._database.read(read)

    async def save(self, key: str, record: str) -> None:
        def replace(db: Connection) -> None:
            _forget(db, key)
            db.execute(insert(sender_journal), {"key": key, "record": record})

        await self._database.write(replace)

    async def delete(self, key: str) -> None:
        await self._database.write(_forget, key)


def _forget(db: Connection, key: str) -> None:
    db.execute(delete(sender_journal).where(sender_journal.c.key == key))
