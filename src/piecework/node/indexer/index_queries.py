"""Writes ranges of blocks with their checkpoints, and rolls them back after a reorg."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from piecework.chain.logs.checksums import VerifiedBlock
from piecework.chain.rpc.blocks import BlockRef
from piecework.node.dashboard.tables import summaries
from piecework.node.db.database import allow_long_statements
from piecework.node.indexer.handlers import HANDLERS
from piecework.node.indexer.handlers.base import Handler, Values
from piecework.node.indexer.tables import audit_mark, catalog_events, checkpoints

# Enough to find the fork after any reorg that a working chain has. Past them, we start again.
KEPT_CHECKPOINTS = 256

_NEWEST_FIRST = select(checkpoints.c.block).order_by(checkpoints.c.block.desc())
_DROP_OLD_CHECKPOINTS = delete(checkpoints).where(
    checkpoints.c.block <= _NEWEST_FIRST.offset(KEPT_CHECKPOINTS).limit(1).scalar_subquery()
)
_LAST_CHECKSUM = _NEWEST_FIRST.with_only_columns(checkpoints.c.tally).limit(1).scalar_subquery()
_ADD_CHECKPOINT = insert(checkpoints).values(
    tally=func.coalesce(_LAST_CHECKSUM, 0) + bindparam("more", type_=checkpoints.c.tally.type)
)
_HISTORY = select(catalog_events).order_by(catalog_events.c.block, catalog_events.c.log_index)


def apply(db: Connection, handlers: Sequence[Handler], block: BlockRef, checksum: int) -> None:
    """Write a range of blocks that ends at `block`, and whose logs have this checksum."""
    for handler in handlers:
        handler.write(db)
    db.execute(_ADD_CHECKPOINT, {"block": block.number, "hash": block.hash, "more": checksum})
    db.execute(_DROP_OLD_CHECKPOINTS)


def roll_back(db: Connection, block: int) -> None:
    """Delete everything that was indexed above `block`."""
    allow_long_statements(db)
    for handler in HANDLERS:
        handler.roll_back(db, block)
    db.execute(delete(summaries).where(summaries.c.block > block))
    db.execute(delete(checkpoints).where(checkpoints.c.block > block))
    if db.execute(delete(audit_mark).where(audit_mark.c.block > block)).rowcount and (
        (tally := checksum_at(db, block)) is not None
    ):
        mark_verified(db, VerifiedBlock(block, tally))


def checksum_at(db: Connection, block: int) -> int | None:
    tally: int | None = db.scalar(select(checkpoints.c.tally).where(checkpoints.c.block == block))
    return tally


def last_verified(db: Connection) -> VerifiedBlock | None:
    row = db.execute(select(audit_mark)).first()
    return None if row is None else VerifiedBlock(row.block, row.tally)


def mark_verified(db: Connection, mark: VerifiedBlock) -> None:
    db.execute(delete(audit_mark))
    db.execute(insert(audit_mark), {"block": mark.block, "tally": mark.checksum})


def recent_checkpoints(db: Connection) -> list[tuple[int, str]]:
    rows = db.execute(select(checkpoints).order_by(checkpoints.c.block.desc()))
    return [(row.block, row.hash) for row in rows]


def catalog_history(db: Connection) -> list[tuple[str, Values]]:
    return [(row.name, row.args) for row in db.execute(_HISTORY)]
