"""Jobs and their owners' totals. All but `fail_reasons` can be rebuilt from the chain."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Table, Text

from piecework.node.db.columns import Uint256, metadata, partial_index, required

# A query must repeat a partial index's condition to use it. Adding zero keeps `jobs_by_state`,
# which is in the wrong order, from being chosen in its place.
IS_OPEN_OR_CANCELLED = "state + 0 IN (0, 3)"
IS_OPEN = "state = 0"

# A row has three groups of columns, each with the block that wrote it. A reorg clears the groups
# above the fork, so no undo log is needed.
jobs = Table(
    "jobs",
    metadata,
    Column("job_id", Text, primary_key=True),
    required("state", Integer),
    required("owner", Text),
    required("c", LargeBinary),
    required("model_id", BigInteger),
    required("sla_secs", BigInteger),
    required("rate_in", Uint256),
    required("rate_out", Uint256),
    required("units_in", BigInteger),
    required("units_out", BigInteger),
    required("designated", BigInteger),
    required("expires_at", BigInteger),
    required("task_cid", LargeBinary),
    required("fee_bps", Integer),
    required("gas_fee", Uint256),
    required("escrow", Uint256),
    required("prepaid", Boolean),
    required("posted_block", BigInteger),
    required("posted_at", BigInteger),
    required("posted_tx", Text),
    Column("provider_id", BigInteger),
    Column("claimed_block", BigInteger),
    Column("claimed_at", BigInteger),
    Column("claimed_tx", Text),
    Column("cause", Integer),
    Column("completion_tok", BigInteger),
    Column("result_cid", LargeBinary),
    Column("ended_block", BigInteger),
    Column("ended_log_index", BigInteger),
    Column("ended_at", BigInteger),
    Column("ended_tx", Text),
    Index("jobs_in_order", "posted_block", "job_id"),
    Index("jobs_by_owner", "owner", "posted_block", "job_id"),
    Index("jobs_by_state", "state", "expires_at"),
    Index("jobs_by_provider", "provider_id", "posted_block", "job_id"),
    Index("jobs_by_designated", "designated", "posted_block", "job_id"),
    Index("jobs_by_model", "model_id", "posted_block", "job_id"),
    partial_index("jobs_open_or_cancelled", "posted_block", "job_id", where=IS_OPEN_OR_CANCELLED),
    partial_index("jobs_open_by_owner", "owner", "state", "expires_at", where=IS_OPEN),
    Index("jobs_by_claim", "claimed_block"),
    Index("jobs_by_end", "ended_block"),
    partial_index("jobs_by_result", "result_cid", where="result_cid IS NOT NULL"),
)

owner_totals = Table(
    "owner_totals",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("model_id", BigInteger, primary_key=True),
    required("jobs", BigInteger),
    required("completed", BigInteger),
    required("escrowed", Uint256),
)

# What each owner has paid for settled jobs, by the chain's day.
payments = Table(
    "payments",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("day", BigInteger, primary_key=True),
    required("amount", Uint256),
)

fail_reasons = Table(
    "fail_reasons",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("provider_id", BigInteger, primary_key=True),
    Column("fail_code", Text),
    Column("fail_detail", LargeBinary),
)
