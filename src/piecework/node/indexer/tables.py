"""The indexer's progress, and the events from which the catalog is built."""

from sqlalchemy import BigInteger, Column, Index, Table, Text

from piecework.node.db.columns import AbiValues, metadata, required

# The most recent indexed blocks. `tally` is the checksum of the logs up to each.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    required("hash", Text),
    Column("tally", BigInteger, nullable=False, server_default="0"),
)

# At most one row: the last block whose logs have been verified, with its checksum.
audit_mark = Table(
    "audit_mark",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    required("tally", BigInteger),
)

# Every event of the catalog. The catalog is these, folded in order.
catalog_events = Table(
    "catalog_events",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    required("name", Text),
    required("args", AbiValues),
    Index("catalog_events_by_name", "name", "block", "log_index"),
)
