"""Reads jobs from the index."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, exists, func, or_, select

from piecework.node.store.schema import blobs, fail_reasons, jobs, outbox
from piecework.protocol.jobs import State

JobRow = Row[*tuple[Any, ...]]
Phase = Literal["posted", "claimed", "ended"]

_JOBS = select(jobs, fail_reasons.c.fail_code, fail_reasons.c.fail_detail).outerjoin(
    fail_reasons,
    and_(fail_reasons.c.job_id == jobs.c.job_id, fail_reasons.c.provider_id == jobs.c.provider_id),
)
_BY_ID = _JOBS.where(jobs.c.job_id.in_(bindparam("ids", expanding=True)))


@dataclass(frozen=True)
class JobFilter:
    state: State | None = None
    model_id: int | None = None
    provider_id: int | None = None
    owner: str | None = None
    designated: Collection[int] | None = None
    slas: Collection[int] | None = None
    min_rate_in: int | None = None
    min_rate_out: int | None = None
    posted_before: int | None = None


class OpenJob(NamedTuple):
    job_id: str
    expires_at: int
    has_container: bool


@dataclass
class Commitments:
    """An owner's open orders, and what they will pull when they are claimed."""

    orders: int = 0
    wallet: int = 0
    prepaid: int = 0

    def add(self, escrow: int, prepaid: bool, orders: int = 1) -> None:
        self.orders += orders
        if prepaid:
            self.prepaid += escrow * orders
        else:
            self.wallet += escrow * orders


def by_id(db: Connection, job_ids: Collection[str]) -> dict[str, JobRow]:
    return {row.job_id: row for row in db.execute(_BY_ID, {"ids": list(job_ids)})}


def page(
    db: Connection, matching: JobFilter, now: int, *, newest_first: bool, limit: int, offset: int
) -> Sequence[JobRow]:
    order = [c.desc() if newest_first else c.asc() for c in (jobs.c.posted_block, jobs.c.job_id)]
    query = _JOBS.where(*_conditions(matching, now)).order_by(*order)
    return db.execute(query.limit(limit).offset(offset)).all()


def open_jobs(db: Connection, matching: JobFilter, now: int, limit: int) -> list[OpenJob]:
    """The oldest matching jobs, those whose container we hold first."""
    has_container = exists().where(blobs.c.cid == jobs.c.task_cid).label("has_container")
    query = (
        select(jobs.c.job_id, jobs.c.expires_at, has_container)
        .where(*_conditions(matching, now))
        .order_by(has_container.desc(), jobs.c.posted_block, jobs.c.job_id)
        .limit(limit)
    )
    return [OpenJob(*row) for row in db.execute(query)]


def active_jobs(db: Connection) -> Counter[int]:
    """How many jobs each provider holds claimed."""
    query = select(jobs.c.provider_id, func.count()).where(jobs.c.state == State.CLAIMED)
    return Counter(dict(db.execute(query.group_by(jobs.c.provider_id)).all()))


def workloads(db: Connection, now: int) -> Counter[int]:
    """How many jobs each provider holds claimed, or has waiting for it alone."""
    waiting = select(jobs.c.designated, func.count()).where(_in_state(State.OPEN, now))
    return active_jobs(db) + Counter(dict(db.execute(waiting.group_by(jobs.c.designated)).all()))


def commitments(db: Connection, owner: str, now: int, ignoring: Collection[str]) -> Commitments:
    """Counts the orders on chain and those still in the outbox, each once."""
    # Concatenating hides `owner` from its index, which would walk the owner's whole history.
    posted = select(jobs.c.escrow, jobs.c.prepaid, func.count()).where(
        _in_state(State.OPEN, now), jobs.c.owner.concat("") == owner
    )
    queued = select(outbox.c.escrow, outbox.c.prepaid, func.count()).where(
        outbox.c.payer == owner, ~exists().where(jobs.c.job_id == outbox.c.job_id)
    )
    total = Commitments()
    for query, table in ((posted, jobs), (queued, outbox)):
        grouped = query.where(table.c.job_id.not_in(ignoring)).group_by("escrow", "prepaid")
        for escrow, prepaid, orders in db.execute(grouped):
            total.add(escrow, prepaid, orders)
    return total


def escrows_by_model(db: Connection, owner: str) -> list[tuple[int, int, int, int]]:
    """(model, state, escrow, jobs). Amounts are too wide for SQL to add, so it only counts."""
    columns = (jobs.c.model_id, jobs.c.state, jobs.c.escrow)
    query = select(*columns, func.count()).where(jobs.c.owner == owner).group_by(*columns)
    return [(model, state, escrow, count) for model, state, escrow, count in db.execute(query)]


def jobs_in_transaction(db: Connection, phase: Phase, block: int, tx_hash: str) -> int:
    query = select(func.count()).where(
        jobs.c[f"{phase}_block"] == block, jobs.c[f"{phase}_tx"] == tx_hash
    )
    return db.execute(query).scalar_one()


def _conditions(matching: JobFilter, now: int) -> list[ColumnElement[bool]]:
    m, job = matching, jobs.c
    conditions = [
        None if m.state is None else _in_state(m.state, now),
        None if m.model_id is None else job.model_id == m.model_id,
        None if m.provider_id is None else job.provider_id == (m.provider_id or None),
        None if m.owner is None else job.owner == m.owner,
        None if m.designated is None else job.designated.in_(m.designated),
        None if m.slas is None else job.sla_secs.in_(m.slas),
        None if m.min_rate_in is None else job.rate_in >= m.min_rate_in,
        None if m.min_rate_out is None else job.rate_out >= m.min_rate_out,
        None if m.posted_before is None else job.posted_block <= m.posted_before,
    ]
    return [condition for condition in conditions if condition is not None]


def _in_state(state: State, now: int) -> ColumnElement[bool]:
    """As `getJob` reads it: an open job past its expiry is cancelled, with no transaction."""
    is_open = jobs.c.state == State.OPEN
    if state is State.OPEN:
        return and_(is_open, jobs.c.expires_at >= now)
    if state is State.CANCELLED:
        return or_(jobs.c.state == state, and_(is_open, jobs.c.expires_at < now))
    return jobs.c.state == state
