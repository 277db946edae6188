"""Writes the chain's events into the index, and takes them out again after a reorg."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select, tuple_, update

from piecework.chain.logs.checksums import VerifiedBlock
from piecework.chain.registries.contracts import Event
from piecework.node.admission import sponsored_gas_queries
from piecework.node.automations import automation_queries
from piecework.node.blobs import blob_queries
from piecework.node.blobs.tables import blobs
from piecework.node.dashboard.tables import summaries
from piecework.node.db.bulk import execute_many
from piecework.node.db.database import allow_long_statements
from piecework.node.indexer.tables import audit_mark, catalog_events, checkpoints
from piecework.node.market import totals
from piecework.node.market.tables import jobs
from piecework.protocol.jobs import State

# Enough to find the fork after any reorg that a working chain has. Past them, we start again.
KEPT_CHECKPOINTS = 256

_CLAIM_COLUMNS = ("provider_id", "claimed_block", "claimed_at", "claimed_tx")
_END_COLUMNS = (
    *("cause", "completion_tok", "result_cid"),
    *("ended_block", "ended_log_index", "ended_at", "ended_tx"),
)
_ONLY_POSTED = dict.fromkeys(_CLAIM_COLUMNS + _END_COLUMNS)
_LAST_BLOCK = 2**63 - 1
_POST = insert(jobs)
_STEP = update(jobs).where(jobs.c.job_id == bindparam("id"))
_ANY_BLOB = select(blobs.c.keep_until).limit(1)
_NEWEST_FIRST = select(checkpoints.c.block).order_by(checkpoints.c.block.desc())
_DROP_OLD_CHECKPOINTS = delete(checkpoints).where(
    checkpoints.c.block <= _NEWEST_FIRST.offset(KEPT_CHECKPOINTS).limit(1).scalar_subquery()
)
_LAST_TALLY = _NEWEST_FIRST.with_only_columns(checkpoints.c.tally).limit(1).scalar_subquery()
_ADD_CHECKPOINT = insert(checkpoints).values(
    tally=func.coalesce(_LAST_TALLY, 0) + bindparam("more", type_=checkpoints.c.tally.type)
)
_HISTORY = select(catalog_events).order_by(catalog_events.c.block, catalog_events.c.log_index)

Values = dict[str, Any]


@dataclass
class Changes:
    """What a run of blocks does to the index. A job's steps only go forward, so the order of
    these lists is the order in which to write them."""

    retain_until: int
    tally: int = 0
    automation_events: list[Event] = field(default_factory=list)
    catalog_events: list[Values] = field(default_factory=list)
    posts: list[Values] = field(default_factory=list)
    claims: list[Values] = field(default_factory=list)
    ends: list[Values] = field(default_factory=list)
    namings: list[blob_queries.Naming] = field(default_factory=list)


def apply(db: Connection, changes: Changes, block: int, block_hash: str) -> None:
    if changes.catalog_events:
        db.execute(insert(catalog_events), changes.catalog_events)
    _write_jobs(db, changes)
    sponsored_gas_queries.repay(db, [claim["id"] for claim in changes.claims])
    counted = [post["posted_block"] for post in changes.posts[:1]]
    counted += [end["ended_block"] for end in changes.ends[:1]]
    if counted:
        totals.count_blocks(db, min(counted), block)
    # A node that is catching up from empty holds no blob, and is spared two look-ups a job.
    if changes.namings and db.scalar(_ANY_BLOB) is not None:
        blob_queries.name(db, changes.namings)
    automation_queries.apply(db, changes.automation_events, changes.retain_until)

    db.execute(_ADD_CHECKPOINT, {"block": block, "hash": block_hash, "more": changes.tally})
    db.execute(_DROP_OLD_CHECKPOINTS)


def _write_jobs(db: Connection, changes: Changes) -> None:
    """A job that is posted in these blocks is written once, with its later steps in place."""
    new = {post["job_id"]: _ONLY_POSTED | post for post in changes.posts}
    for steps in (changes.claims, changes.ends):
        for step in steps:
            if step["id"] in new:
                new[step["id"]].update(step)
        execute_many(db, _STEP, [step for step in steps if step["id"] not in new])
    execute_many(db, _POST, list(new.values()))


def roll_back(db: Connection, block: int) -> None:
    """Forget everything above `block`."""
    allow_long_statements(db)
    totals.count_blocks(db, block + 1, _LAST_BLOCK, sign=-1)
    db.execute(delete(jobs).where(jobs.c.posted_block > block))
    # With both ends of a range, SQLite takes it for narrow and uses its index.
    ended = jobs.c.ended_block.between(block + 1, _LAST_BLOCK)
    claimed = jobs.c.claimed_block.between(block + 1, _LAST_BLOCK)
    unended = dict.fromkeys(_END_COLUMNS)
    db.execute(
        update(jobs).where(ended, jobs.c.claimed_block <= block),
        unended | {"state": State.CLAIMED},
    )
    db.execute(
        update(jobs).where(ended | claimed),
        _ONLY_POSTED | {"state": State.OPEN},
    )
    automation_queries.roll_back(db, block)
    db.execute(delete(summaries).where(summaries.c.block > block))
    db.execute(delete(catalog_events).where(catalog_events.c.block > block))
    db.execute(delete(checkpoints).where(checkpoints.c.block > block))
    if db.execute(delete(audit_mark).where(audit_mark.c.block > block)).rowcount and (
        (tally := tally_at(db, block)) is not None
    ):
        mark_audited(db, VerifiedBlock(block, tally))


def tally_at(db: Connection, block: int) -> int | None:
    tally: int | None = db.scalar(select(checkpoints.c.tally).where(checkpoints.c.block == block))
    return tally


def audited(db: Connection) -> VerifiedBlock | None:
    row = db.execute(select(audit_mark)).first()
    return None if row is None else VerifiedBlock(row.block, row.tally)


def mark_audited(db: Connection, mark: VerifiedBlock) -> None:
    db.execute(delete(audit_mark))
    db.execute(insert(audit_mark), mark._asdict())


def recent_checkpoints(db: Connection) -> list[tuple[int, str]]:
    rows = db.execute(select(checkpoints).order_by(checkpoints.c.block.desc()))
    return [(row.block, row.hash) for row in rows]


def catalog_history(db: Connection) -> list[tuple[str, Values]]:
    return [(row.name, row.args) for row in db.execute(_HISTORY)]


def payee_history(db: Connection, block: int, log_index: int) -> list[tuple[str, Values]]:
    """The events that say who the operators and the treasury were at that moment."""
    query = _HISTORY.where(
        catalog_events.c.name.in_(["ProviderRegistered", "OperatorChanged", "TreasuryChanged"]),
        tuple_(catalog_events.c.block, catalog_events.c.log_index) < (block, log_index),
    )
    return [(row.name, row.args) for row in db.execute(query)]
