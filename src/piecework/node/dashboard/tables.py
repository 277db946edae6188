"""The dashboard's statistics, as they stood at a few recent blocks."""

from sqlalchemy import BigInteger, Column, Table, Text

from piecework.node.db.columns import metadata, required

summaries = Table(
    "summaries",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    required("summary", Text),
)
