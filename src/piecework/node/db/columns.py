"""The metadata and column types on which each feature's `tables.py` is built.

A change to a table needs a migration, and a test holds the two equal.
"""

import json
from typing import Any

from sqlalchemy import (
    Column,
    Dialect,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    text,
)


class Uint256(TypeDecorator[int]):
    """An amount too wide for SQL's integers, as text that sorts the way the number does."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str | None:
        if value is None:
            return None
        digits = str(value)
        return f"{len(digits):02d}:{digits}"

    def process_result_value(self, value: str | None, dialect: Dialect) -> int | None:
        return None if value is None else int(value[3:])


class AbiValues(TypeDecorator[Any]):
    """A call's or an event's arguments as ASCII JSON, so that any bytes in them can be stored."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return json.dumps(value, default=lambda data: {"$bytes": data.hex()})

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return json.loads(
            value, object_hook=lambda o: bytes.fromhex(o["$bytes"]) if "$bytes" in o else o
        )


metadata = MetaData()


def required(name: str, column_type: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False)


def partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))
