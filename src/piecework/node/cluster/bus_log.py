"""The event bus's stored log. PostgreSQL only.

Writes run one at a time, so the numbers have no gaps and rise in the order of their commits.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    bindparam,
    delete,
    func,
    insert,
    literal_column,
    select,
)

from piecework.node.cluster.tables import bus_messages

CHANNEL = "piecework"
# Every process goes by the database's clock, so theirs need not agree.
MICROS_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"

_NOW = literal_column(MICROS_NOW, BigInteger)
_LAST = select(func.coalesce(func.max(bus_messages.c.number), 0)).scalar_subquery()
_POSITIONS = select(bus_messages.c.number, bus_messages.c.at)
_AHEAD = (
    _POSITIONS.where(bus_messages.c.number >= bindparam("number"))
    .order_by(bus_messages.c.number)
    .limit(2)
)
_ENTRIES = select(
    bus_messages.c.number,
    bus_messages.c.at,
    _NOW - bus_messages.c.at,
    bus_messages.c.topic,
    bus_messages.c.body,
)
_AFTER = _ENTRIES.where(bus_messages.c.number > bindparam("number")).order_by(bus_messages.c.number)
_ADD = insert(bus_messages).values(number=_LAST + 1, at=_NOW).returning(func.pg_notify(CHANNEL, ""))


class BusPosition(NamedTuple):
    """How far a process has read."""

    number: int = 0
    at: int = 0


class Entry(NamedTuple):
    """A stored message."""

    number: int
    at: int
    age_micros: int
    topic: str
    body: Mapping[str, Any]


def add(db: Connection, topic: str, body: Mapping[str, Any]) -> None:
    db.execute(_ADD, {"topic": topic, "body": body})


def end(db: Connection) -> BusPosition:
    return BusPosition(
        *db.execute(_POSITIONS.order_by(bus_messages.c.number.desc()).limit(1)).first() or ()
    )


def after(db: Connection, position: BusPosition) -> list[Entry] | None:
    """Return the later entries, or None if `position` was pruned or the database was restored."""
    found = [BusPosition(*row) for row in db.execute(_AHEAD, {"number": position.number})]
    if position.number == 0:
        if found and found[0].number != 1:
            return None
    elif found[:1] != [position]:
        return None
    if not found or found[-1] == position:
        return []
    return [Entry(*row) for row in db.execute(_AFTER, {"number": position.number})]


def recent(db: Connection, topics: Collection[str], secs: int) -> list[Entry]:
    wanted = _ENTRIES.where(
        bus_messages.c.topic.in_(topics), bus_messages.c.at > _NOW - secs * 10**6
    )
    return [Entry(*row) for row in db.execute(wanted.order_by(bus_messages.c.number))]


def prune(db: Connection, secs: int) -> None:
    """Delete entries older than `secs`, except the last: the next number follows from it."""
    db.execute(
        delete(bus_messages).where(
            bus_messages.c.at < _NOW - secs * 10**6, bus_messages.c.number < _LAST
        )
    )
