"""Batches and their lines."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Index, Integer, Table, Text, false

from piecework.node.db.columns import metadata, required

# Its times are the chain's. Its status follows from `outcome` and from which of them are set.
batches = Table(
    "batches",
    metadata,
    Column("position", Integer, primary_key=True),
    required("id", Text),
    required("owner", Text),
    required("input_file_id", Text),
    required("input_cid", Text),
    required("endpoint", Text),
    required("completion_window", Text),
    required("metadata", JSON),
    required("total", Integer),
    required("created_at", BigInteger),
    required("expires_at", BigInteger),
    Column("lines_done", Integer, nullable=False, default=0),
    Column("bytes_done", BigInteger, nullable=False, default=0),
    Column("cut_short", Text),
    Column("in_progress_at", BigInteger),
    Column("cancelling_at", BigInteger),
    Column("finalizing_at", BigInteger),
    Column("finished_at", BigInteger),
    Column("outcome", Text),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("completed", Integer, nullable=False, default=0),
    Column("failed", Integer, nullable=False, default=0),
    # Reads of its file, in a row, that were started and did not end.
    Column("failed_reads", Integer, nullable=False, server_default="0"),
    Index("batches_by_id", "id", unique=True),
    Index("batches_by_owner", "owner", "position"),
    Index("batches_by_end", "finished_at"),
)

# The lines of unfinished batches. Each has a job or an error, or both if its post was rejected.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("job_id", Text),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("expires_at", BigInteger),
    Column("sent", Boolean, nullable=False, server_default=false()),
    Index("batch_lines_by_job", "batch_id", "job_id"),
    Index("batch_lines_of_job", "job_id"),
)
