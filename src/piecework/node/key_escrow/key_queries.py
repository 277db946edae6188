"""The escrow keys of several processes, sealed to each relayer key."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from piecework.node.key_escrow.tables import escrow_keys


class Copy(NamedTuple):
    holder: str
    box_key: bytes
    seen_at: int
    sealed: bytes


def copies(db: Connection) -> list[Copy]:
    return [Copy(*row) for row in db.execute(select(escrow_keys).order_by(escrow_keys.c.holder))]


def replace(db: Connection, new: Sequence[Copy]) -> None:
    db.execute(delete(escrow_keys))
    if new:
        db.execute(insert(escrow_keys), [copy._asdict() for copy in new])
