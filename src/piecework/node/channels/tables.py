"""The index of this market's payment channels."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Table, Text

from piecework.node.db.columns import AbiValues, Uint256, metadata, required

# `state` is a `ChannelStatus`. The columns after it repeat the parts that queries filter by.
channels = Table(
    "channels",
    metadata,
    Column("id", Text, primary_key=True),
    required("provider_id", BigInteger),
    required("fee_bps", BigInteger),
    required("payer", Text),
    required("payer_authorizer", Text),
    required("receiver", Text),
    required("config", AbiValues),
    required("state", AbiValues),
    required("deposits", BigInteger),
    required("is_open", Boolean),
    Column("closable_at", BigInteger),
    Index("channels_by_payer", "payer", "id"),
    Index("channels_by_authorizer", "payer_authorizer", "id"),
    Index("channels_by_provider", "provider_id", "id"),
    Index("channels_by_receiver", "receiver", "deposits"),
    Index("channels_by_closing", "is_open", "closable_at"),
)

# Each event with the channel's state after it, from which a reorg restores the channel.
channel_events = Table(
    "channel_events",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    required("channel_id", Text),
    required("name", Text),
    required("tx_hash", Text),
    required("state", AbiValues),
    Index("channel_events_by_channel", "channel_id", "block", "log_index"),
)

# Each time that a payout contract has collected its claims.
channel_payouts = Table(
    "channel_payouts",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    required("receiver", Text),
    required("tx_hash", Text),
    required("amount", Uint256),
    Index("channel_payouts_by_receiver", "receiver", "block", "log_index"),
)

# At most one row: the router whose logs the index has, from its first.
channel_router = Table("channel_router", metadata, Column("address", Text, primary_key=True))
