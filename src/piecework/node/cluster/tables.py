"""The leader's lease and the event bus's log. PostgreSQL only, in its time in microseconds."""

from sqlalchemy import BigInteger, Column, Table, Text

from piecework.node.db.columns import AbiValues, metadata, required

lease = Table(
    "lease",
    metadata,
    Column("term", BigInteger, primary_key=True, autoincrement=False),
    required("holder", Text),
    required("expires_at", BigInteger),
    Column("report", Text),
)

bus_messages = Table(
    "news",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    required("at", BigInteger),
    required("topic", Text),
    required("body", AbiValues),
)
