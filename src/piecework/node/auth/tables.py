"""The table of sessions and nonces."""

from sqlalchemy import BigInteger, Boolean, Column, Index, LargeBinary, Table, Text

from piecework.node.db.columns import metadata, required

# The hashes of session tokens and of spent nonces, and the key that nonces are made with.
credentials = Table(
    "credentials",
    metadata,
    Column("secret_hash", LargeBinary, primary_key=True),
    required("kind", Text),
    required("address", Text),
    required("is_provider", Boolean),
    required("expires_at_ns", BigInteger),
    Index("credentials_by_address", "address", "kind", "expires_at_ns"),
    Index("credentials_by_age", "expires_at_ns"),
)
