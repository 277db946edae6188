"""Reads and writes the escrow keys in the database, with one copy for each relayer key."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from piecework.node.key_escrow.tables import escrow_keys


class SealedRing(NamedTuple):
    holder: str
    box_key: bytes
    seen_at: int
    sealed: bytes


def copies(db: Connection) -> list[SealedRing]:
    return [
        SealedRing(*row) for row in db.execute(select(escrow_keys).order_by(escrow_keys.c.holder))
    ]


def replace(db: Connection, new: Sequence[SealedRing]) -> None:
    db.execute(delete(escrow_keys))
    if new:
        db.execute(insert(escrow_keys), [copy._asdict() for copy in new])
