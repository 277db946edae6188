"""The table that ties a database to its deployment."""

from sqlalchemy import BigInteger, Column, Table, Text

from piecework.node.db.columns import metadata, required

# One row.
deployment = Table(
    "deployment",
    metadata,
    Column("chain_id", BigInteger, primary_key=True, autoincrement=False),
    required("job_registry", Text),
)
