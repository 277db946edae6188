"""Automations and their events. Both can be rebuilt from the chain."""

from sqlalchemy import BigInteger, Column, Index, Integer, Table, Text

from piecework.node.db.columns import AbiValues, Uint256, metadata, partial_index, required

# A query must repeat a partial index's condition to use it.
LISTS_COMPUTE = "name = 'ComputeListed'"

automation_events = Table(
    "automation_events",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    required("automation_id", BigInteger),
    required("name", Text),
    required("args", AbiValues),
    required("tx_hash", Text),
    required("at", BigInteger),
    Index("automation_events_by_automation", "automation_id", "block"),
    partial_index("automation_events_listing_compute", "automation_id", where=LISTS_COMPUTE),
)

# `state` is an automation's events, folded. The other columns repeat what listings filter by.
automations = Table(
    "automations",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    required("owner", Text),
    required("status", Integer),
    required("expires_at", BigInteger),
    required("budget", Uint256),
    required("words", Text),
    required("state", AbiValues),
    Index("automations_by_owner", "owner", "id"),
    Index("automations_by_status", "status", "id"),
)
