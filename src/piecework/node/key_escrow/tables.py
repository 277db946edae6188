"""The escrow keys that each process shares with the others. PostgreSQL only."""

from sqlalchemy import BigInteger, Column, LargeBinary, Table, Text

from piecework.node.db.columns import metadata, required

escrow_keys = Table(
    "escrow_keys",
    metadata,
    Column("holder", Text, primary_key=True),
    required("box_key", LargeBinary),
    required("seen_at", BigInteger),
    required("sealed", LargeBinary),
)
