"""Queued operations, pending transactions, and what they cost."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Table, Text

from piecework.node.db.columns import AbiValues, Uint256, metadata, required

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    required("position", BigInteger),
    required("kind", Text),
    required("args", AbiValues),
    Column("batch", Text),
    Column("blob", Text),
    Column("job_id", Text),
    Column("payer", Text),
    Column("prepaid", Boolean),
    Column("escrow", Uint256),
    Column("subject", Text),
    Column("offered", Boolean),
    Index("outbox_by_payer", "payer"),
)

# Batches that are mined and reported, until they are final. Also the rows of held_endings.py.
unconfirmed = Table(
    "unconfirmed",
    metadata,
    Column("batch", Text, primary_key=True),
    required("lines", AbiValues),
)

sender_journal = Table(
    "sender_journal",
    metadata,
    Column("key", Text, primary_key=True),
    required("record", Text),
)

# What claimed jobs cost the relayer, and the gas fees that they paid, by hour of Unix time.
job_costs = Table(
    "job_costs",
    metadata,
    Column("hour", BigInteger, primary_key=True, autoincrement=False),
    required("gas", BigInteger),
    required("wei", Uint256),
    required("gas_fees", Uint256),
)
