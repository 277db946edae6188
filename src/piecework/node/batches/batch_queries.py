"""Batches, and which job each of their lines became.

A line whose order was sent in a transaction is public. Even if it reverted, a reorg or
anybody else can post it until it expires. So it keeps its job id beside its error, and has not
ended before then.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    and_,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    update,
)

from piecework.node.batches.tables import batch_lines as lines
from piecework.node.batches.tables import batches
from piecework.node.blobs import blob_queries
from piecework.node.blobs.blob_queries import Upload
from piecework.node.market.tables import jobs
from piecework.node.relay.outbox_queries import named_by_unconfirmed
from piecework.node.relay.tables import outbox
from piecework.protocol.jobs import State
from piecework.protocol.wire.batches import BatchLineError, NewBatch
from piecework.protocol.wire.orders import Submission

BatchRow = Row[*tuple[Any, ...]]
LineRow = Row[*tuple[Any, ...]]

# As `cut_short`: the database is older than the chain, so the batch is to post nothing more.
RESTORED = "node_restored"

_ROWS_AT_ONCE = 1000
_WITH_JOBS = lines.outerjoin(jobs, jobs.c.job_id == lines.c.job_id)
_ON_CHAIN = exists().where(jobs.c.job_id == lines.c.job_id)
_PENDING = and_(lines.c.job_id.is_not(None), lines.c.error_code.is_(None), ~_ON_CHAIN)
_REJECT = update(lines).values(job_id=case((lines.c.sent, lines.c.job_id)))
_UNFINISHED = batches.c.finished_at.is_(None)
_REPEATED = BatchLineError(code="duplicate_job_id", message="An earlier line is the same job.")
_ALREADY_POSTED = BatchLineError(
    code="DuplicateJob", message="The job was on chain before this batch."
)


@dataclass(frozen=True)
class BatchReport:
    output: Upload | None
    errors: Upload | None
    posted_any: bool


def add(db: Connection, values: Mapping[str, Any], keep_until: int, most: int) -> BatchRow | None:
    """Insert a batch, or return None if its owner already has `most` unfinished."""
    own = select(func.count()).where(batches.c.owner == values["owner"], _UNFINISHED)
    if db.execute(own).scalar_one() >= most:
        return None
    db.execute(insert(batches), dict(values))
    blob_queries.name(
        db, [blob_queries.Naming(values["input_cid"].encode(), values["owner"], keep_until)]
    )
    return by_id(db, values["id"])


def by_id(db: Connection, batch_id: str) -> BatchRow:
    return db.execute(select(batches).where(batches.c.id == batch_id)).one()


def owned(db: Connection, owner: str, batch_id: str) -> BatchRow | None:
    return db.execute(select(batches).filter_by(id=batch_id, owner=owner)).first()


def running_as(db: Connection, owner: str, asked: NewBatch) -> BatchRow | None:
    """Return the owner's batch that is still at work on this very request."""
    query = select(batches).filter_by(owner=owner, **asked.model_dump(exclude={"metadata"}))
    running = _UNFINISHED, batches.c.cancelling_at.is_(None), batches.c.cut_short.is_(None)
    alike = db.execute(query.where(*running)).all()
    return next((row for row in alike if row.metadata == (asked.metadata or {})), None)


def page(db: Connection, owner: str, before: int | None, limit: int) -> Sequence[BatchRow]:
    query = select(batches).where(batches.c.owner == owner).order_by(batches.c.position.desc())
    if before is not None:
        query = query.where(batches.c.position < before)
    return db.execute(query.limit(limit)).all()


def unfinished(db: Connection) -> Sequence[str]:
    return db.scalars(select(batches.c.id).where(_UNFINISHED).order_by(batches.c.position)).all()


def change(db: Connection, /, batch_id: str, **values: Any) -> None:
    db.execute(update(batches).where(batches.c.id == batch_id), values)


def cancel(db: Connection, owner: str, batch_id: str, now: int) -> BatchRow | None:
    """Mark a batch as cancelling, unless it is being finished or was cancelled before."""
    running = (_UNFINISHED, batches.c.finalizing_at.is_(None), batches.c.cancelling_at.is_(None))
    query = update(batches).filter_by(id=batch_id, owner=owner).where(*running)
    db.execute(query, {"cancelling_at": now})
    return owned(db, owner, batch_id)


def progress(db: Connection, batch_id: str, now: int) -> tuple[BatchRow, int, int]:
    """Return the batch, and how many of its lines have completed and have failed."""
    batch = by_id(db, batch_id)
    if batch.finished_at is not None:
        return batch, batch.completed, batch.failed
    query = select(
        func.count().filter(jobs.c.state == State.SETTLED), func.count().filter(_has_ended(now))
    )
    completed, ended = db.execute(
        query.select_from(_WITH_JOBS).where(lines.c.batch_id == batch_id)
    ).one()
    return batch, completed, ended - completed


def record_lines(
    db: Connection, batch_id: str, read: Mapping[int, Submission | BatchLineError]
) -> list[int]:
    """Record each line's job id or its error, once. Return the lines still to be posted."""
    own = (lines.c.batch_id == batch_id, lines.c.line.between(min(read), max(read)))
    recorded = set(db.scalars(select(lines.c.line).where(*own)))
    new = {number: each for number, each in read.items() if number not in recorded}
    job_ids = [each.job_id for each in new.values() if isinstance(each, Submission)]

    on_chain = db.scalars(select(jobs.c.job_id).where(jobs.c.job_id.in_(job_ids)))
    taken = dict.fromkeys(on_chain, _ALREADY_POSTED)
    # After a restore these are the lines that the batch itself has posted since the backup.
    if taken and by_id(db, batch_id).cut_short == RESTORED:
        taken.clear()
    earlier = select(lines.c.job_id).where(
        lines.c.batch_id == batch_id, lines.c.job_id.in_(job_ids)
    )
    taken |= dict.fromkeys(db.scalars(earlier), _REPEATED)
    rows = []
    for number, each in new.items():
        outcome = taken.get(each.job_id, each) if isinstance(each, Submission) else each
        if isinstance(outcome, Submission):
            taken[outcome.job_id] = _REPEATED
        rows.append({"batch_id": batch_id, "line": number, **_columns(outcome)})
    if rows:
        db.execute(insert(lines), rows)

    unposted = select(lines.c.line).where(*own, _PENDING)
    return list(db.scalars(unposted.order_by(lines.c.line)))


def note_outcomes(
    db: Connection,
    batch_id: str,
    errors: Mapping[int, BatchLineError],
    cursor: tuple[int, int] | None,
) -> None:
    """Record lines' errors. `cursor` is the last finished line, and the offset after it."""
    if errors:
        # A restored database does not know which lines were sent since the backup.
        reject = update(lines) if by_id(db, batch_id).cut_short == RESTORED else _REJECT
        query = reject.where(lines.c.batch_id == batch_id, lines.c.line == bindparam("n"))
        db.execute(query, [{"n": number, **_error(error)} for number, error in errors.items()])
    if cursor is not None:
        change(db, batch_id, lines_done=cursor[0], bytes_done=cursor[1])


def has_lines_in_flight(db: Connection, batch_id: str) -> bool:
    """Return whether a line past the cursor is queued, or was in a block that a reorg removed."""
    tried = _after(batch_id, by_id(db, batch_id).lines_done)
    query = select(lines.c.job_id).where(*tried, lines.c.job_id.is_not(None), ~_ON_CHAIN)
    if named_by_unconfirmed(db, "job_id", set(db.scalars(query))):
        return True
    queued = lines.c.job_id.in_(select(outbox.c.job_id))
    return bool(db.scalar(select(exists().where(*tried, queued))))


def skip_the_rest(db: Connection, batch_id: str, reason: BatchLineError) -> None:
    """Fail every line that is not a job. Do nothing while one is in flight."""
    if has_lines_in_flight(db, batch_id):
        return
    batch = by_id(db, batch_id)
    tried = _after(batch_id, batch.lines_done)
    db.execute(_REJECT.where(*tried, _PENDING), _error(reason))
    last = db.scalar(select(func.max(lines.c.line)).where(*tried)) or batch.lines_done
    row = {"batch_id": batch_id, **_columns(reason)}
    for first in range(last + 1, batch.total + 1, _ROWS_AT_ONCE):
        numbers = range(first, min(first + _ROWS_AT_ONCE, batch.total + 1))
        db.execute(insert(lines), [row | {"line": number} for number in numbers])
    change(db, batch_id, lines_done=batch.total, cut_short=reason.code)


def lose_input(db: Connection, batch_id: str, reason: BatchLineError, now: int) -> None:
    """Fail a batch whose file is lost. One with lines under way goes on, to report them."""
    if db.scalar(select(exists().where(lines.c.batch_id == batch_id))):
        skip_the_rest(db, batch_id, reason)
    else:
        change(db, batch_id, outcome="failed", finished_at=now)


def first_unended(db: Connection, batch_id: str, after: int, now: int) -> LineRow | None:
    query = select(lines).select_from(_WITH_JOBS).where(*_after(batch_id, after))
    return db.execute(
        query.where(_has_ended(now).is_not(True)).order_by(lines.c.line).limit(1)
    ).first()


def has_unsettled_jobs(db: Connection, batch_id: str) -> bool:
    query = select(lines.c.line).select_from(_WITH_JOBS).where(lines.c.batch_id == batch_id)
    unsettled = (lines.c.job_id.is_not(None), jobs.c.state.is_distinct_from(State.SETTLED))
    return db.scalar(query.where(*unsettled).limit(1)) is not None


def overdue_jobs(db: Connection, batch_id: str, now: int, limit: int) -> Sequence[str]:
    query = select(jobs.c.job_id).where(
        jobs.c.state == State.CLAIMED,
        jobs.c.claimed_at + jobs.c.sla_secs < now,
        exists().where(lines.c.batch_id == batch_id, lines.c.job_id == jobs.c.job_id),
    )
    return db.scalars(query.limit(limit)).all()


def lines_after(db: Connection, batch_id: str, after: int, limit: int) -> Sequence[LineRow]:
    query = select(lines).where(*_after(batch_id, after)).order_by(lines.c.line)
    return db.execute(query.limit(limit)).all()


def finish(
    db: Connection, batch_id: str, outcome: str, report: BatchReport, now: int, keep_until: int
) -> None:
    """Record the report's files and the final status, in one transaction."""
    batch, output, errors = by_id(db, batch_id), report.output, report.errors
    files = [file for file in (output, errors) if file is not None]
    for file in files:
        blob_queries.add_upload(db, file)
    # Wallets are free, so a file that paid for no job does not get a month of the disk.
    kept = [file.cid for file in files] + [batch.input_cid] * report.posted_any
    blob_queries.name(
        db, [blob_queries.Naming(cid.encode(), batch.owner, keep_until) for cid in kept]
    )
    blob_queries.release(db, batch_id)
    db.execute(delete(lines).where(lines.c.batch_id == batch_id))
    change(
        db,
        batch_id,
        outcome=outcome if batch.cancelling_at is None else "cancelled",
        finished_at=now,
        output_file_id=output and output.id,
        error_file_id=errors and errors.id,
        completed=output.lines if output else 0,
        failed=batch.total - (output.lines if output else 0),
    )


def _after(batch_id: str, line: int) -> tuple[ColumnElement[bool], ...]:
    return lines.c.batch_id == batch_id, lines.c.line > line


def _has_ended(now: int) -> ColumnElement[bool]:
    return or_(
        lines.c.job_id.is_(None),
        jobs.c.state >= State.SETTLED,
        and_(jobs.c.state == State.OPEN, jobs.c.expires_at < now),
        and_(jobs.c.job_id.is_(None), lines.c.error_code.is_not(None), lines.c.expires_at < now),
    )


def _columns(outcome: Submission | BatchLineError) -> dict[str, Any]:
    row = dict.fromkeys(("job_id", "expires_at", "error_code", "error_message"))
    if isinstance(outcome, Submission):
        return row | {"job_id": outcome.job_id, "expires_at": outcome.expires_at}
    return row | _error(outcome)


def _error(error: BatchLineError) -> dict[str, str]:
    return {"error_code": error.code, "error_message": error.message}
