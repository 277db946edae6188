"""Stored blobs, who holds them, and the files that refer to them."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Table, Text, true

from piecework.node.db.columns import metadata, required

# A CID is bytes here and in `jobs`, because the chain accepts any bytes as one.
blobs = Table(
    "blobs",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    required("keep_until", BigInteger),
    Column("owner", Text, nullable=False, server_default="nobody"),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Column("named", Boolean, nullable=False, server_default=true()),
    Column("funded", Boolean, nullable=False, server_default=true()),
    Column("written", Boolean, nullable=False, server_default=true()),
    Column("generation", Integer, nullable=False, server_default="0"),
    Column("used_until", BigInteger, nullable=False, server_default="0"),
    Index("blobs_by_age", "keep_until"),
    Index("blobs_by_owner", "owner", "used_until"),
)

# Who has a claim on a blob beside its owner: a wallet, or a batch.
blob_holders = Table(
    "blob_holders",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    Column("holder", Text, primary_key=True),
)

# `blobs`, added up for each owner and in all.
blob_usage = Table(
    "blob_usage",
    metadata,
    Column("account", Text, primary_key=True),
    required("stored", BigInteger),
    required("unnamed", BigInteger),
)

# The files of collected blobs, until they are surely gone.
blob_trash = Table(
    "blob_trash",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    Column("generation", Integer, primary_key=True),
    required("due_at", BigInteger),
    required("deleted", Boolean),
    Index("blob_trash_by_age", "due_at"),
)

# One row. The store's marker repeats it.
blob_store = Table(
    "blob_store",
    metadata,
    Column("database_id", Text, primary_key=True),
    Column("store_id", Text),
    Column("collections", BigInteger, nullable=False, server_default="0"),
)

# Apart from `blobs`, whose rows are rewritten whenever retention is extended.
small_blobs = Table(
    "small_blobs",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    required("content", LargeBinary),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    required("owner", Text),
    required("purpose", Text),
    required("filename", Text),
    required("size", BigInteger),
    required("cid", LargeBinary),
    Column("c", LargeBinary),
    required("lines", Integer),
    required("created_at", BigInteger),
    Index("files_by_cid", "cid"),
)
