"""The log that the processes of one node tell each other things through. PostgreSQL only.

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

from piecework.node.cluster.tables import news

CHANNEL = "piecework"
# Every process goes by the database's clock, so theirs need not agree.
MICROS_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"

_NOW = literal_column(MICROS_NOW, BigInteger)
_LAST = select(func.coalesce(func.max(news.c.number), 0)).scalar_subquery()
_PLACES = select(news.c.number, news.c.at)
_AHEAD = _PLACES.where(news.c.number >= bindparam("number")).order_by(news.c.number).limit(2)
_ITEMS = select(news.c.number, news.c.at, _NOW - news.c.at, news.c.topic, news.c.body)
_AFTER = _ITEMS.where(news.c.number > bindparam("number")).order_by(news.c.number)
_ADD = insert(news).values(number=_LAST + 1, at=_NOW).returning(func.pg_notify(CHANNEL, ""))


class Place(NamedTuple):
    """How far a process has read."""

    number: int = 0
    at: int = 0


class Item(NamedTuple):
    number: int
    at: int
    age_micros: int
    topic: str
    body: Mapping[str, Any]


def add(db: Connection, topic: str, body: Mapping[str, Any]) -> None:
    db.execute(_ADD, {"topic": topic, "body": body})


def end(db: Connection) -> Place:
    return Place(*db.execute(_PLACES.order_by(news.c.number.desc()).limit(1)).first() or ())


def after(db: Connection, place: Place) -> list[Item] | None:
    """None if `place` is not in the log: it was pruned, or the database has gone back in time."""
    found = [Place(*row) for row in db.execute(_AHEAD, {"number": place.number})]
    if place.number == 0:
        if found and found[0].number != 1:
            return None
    elif found[:1] != [place]:
        return None
    if not found or found[-1] == place:
        return []
    return [Item(*row) for row in db.execute(_AFTER, {"number": place.number})]


def recent(db: Connection, topics: Collection[str], secs: int) -> list[Item]:
    wanted = _ITEMS.where(news.c.topic.in_(topics), news.c.at > _NOW - secs * 10**6)
    return [Item(*row) for row in db.execute(wanted.order_by(news.c.number))]


def prune(db: Connection, secs: int) -> None:
    """The last one stays, because the next number follows from it."""
    db.execute(delete(news).where(news.c.at < _NOW - secs * 10**6, news.c.number < _LAST))
