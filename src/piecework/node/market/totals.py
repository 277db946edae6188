"""Each owner's totals by model, kept as blocks are applied so that a summary reads no job."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Connection, Row, bindparam, delete, func, insert, select

from piecework.node.market import payments
from piecework.node.market.tables import jobs, owner_totals
from piecework.protocol.jobs import Cause

_OWNERS_AT_ONCE = 500
_BLOCKS = (bindparam("first", type_=BigInteger), bindparam("last", type_=BigInteger))
_KEY = (jobs.c.owner, jobs.c.model_id)

# Amounts are too wide for SQL to add, so it only counts.
_POSTED = (
    select(*_KEY, jobs.c.escrow, func.count())
    .where(jobs.c.posted_block.between(*_BLOCKS))
    .group_by(*_KEY, jobs.c.escrow)
)
_SETTLED = (
    select(*_KEY, func.count())
    .where(jobs.c.ended_block.between(*_BLOCKS), jobs.c.cause == Cause.SETTLED)
    .group_by(*_KEY)
)
_OF_OWNERS = owner_totals.c.owner.in_(bindparam("owners", expanding=True))
_STORED, _FORGET = select(owner_totals).where(_OF_OWNERS), delete(owner_totals).where(_OF_OWNERS)


@dataclass
class _Totals:
    jobs: int = 0
    completed: int = 0
    escrowed: int = 0


def of_owner(db: Connection, owner: str) -> Sequence[Row[*tuple[Any, ...]]]:
    return db.execute(_STORED.order_by(owner_totals.c.model_id), {"owners": [owner]}).all()


def count_blocks(db: Connection, first: int, last: int, sign: int = 1) -> None:
    """Add what the index holds for these blocks, or with a `sign` of -1 take it away."""
    blocks = {"first": first, "last": last}
    owners: dict[str, dict[int, _Totals]] = defaultdict(lambda: defaultdict(_Totals))
    for owner, model_id, escrow, count in db.execute(_POSTED, blocks):
        totals = owners[owner][model_id]
        totals.jobs += sign * count
        totals.escrowed += sign * count * escrow
    for owner, model_id, count in db.execute(_SETTLED, blocks):
        owners[owner][model_id].completed += sign * count
    if any(totals.completed for models in owners.values() for totals in models.values()):
        payments.count_blocks(db, first, last, sign)

    changed = list(owners)
    for start in range(0, len(changed), _OWNERS_AT_ONCE):
        _add(db, {owner: owners[owner] for owner in changed[start : start + _OWNERS_AT_ONCE]})


def _add(db: Connection, owners: dict[str, dict[int, _Totals]]) -> None:
    for stored in db.execute(_STORED, {"owners": list(owners)}):
        totals = owners[stored.owner][stored.model_id]
        totals.jobs += stored.jobs
        totals.completed += stored.completed
        totals.escrowed += stored.escrowed
    db.execute(_FORGET, {"owners": list(owners)})
    rows = [
        {"owner": owner, "model_id": model_id, **vars(totals)}
        for owner, models in owners.items()
        for model_id, totals in models.items()
        if totals.jobs
    ]
    if rows:
        db.execute(insert(owner_totals), rows)
