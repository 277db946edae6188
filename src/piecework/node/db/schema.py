"""The tables. A change here needs a migration, and a test holds the two equal."""

import json
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
    true,
)


class Uint256(TypeDecorator[int]):
    """An amount too wide for SQL's integers, as text that sorts the way the number does."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str | None:
        if value is None:
            return None
        digits = str(value)
        return f"{len(digits):02d}:{digits}"

    def process_result_value(self, value: str | None, dialect: Dialect) -> int | None:
        return None if value is None else int(value[3:])


class AbiValues(TypeDecorator[Any]):
    """A call's or an event's arguments as ASCII JSON, so that any bytes in them can be stored."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return json.dumps(value, default=lambda data: {"$bytes": data.hex()})

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return json.loads(
            value, object_hook=lambda o: bytes.fromhex(o["$bytes"]) if "$bytes" in o else o
        )


metadata = MetaData()


def _required(name: str, column_type: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False)


def _partial(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


# A query must repeat a partial index's condition to use it. Adding zero keeps `jobs_by_state`,
# which is in the wrong order, from being chosen in its place.
IS_OPEN_OR_CANCELLED = "state + 0 IN (0, 3)"
IS_OPEN = "state = 0"
LISTS_COMPUTE = "name = 'ComputeListed'"

# The one deployment that this database belongs to.
deployment = Table(
    "deployment",
    metadata,
    Column("chain_id", BigInteger, primary_key=True, autoincrement=False),
    _required("job_registry", Text),
)

# The index. It can be rebuilt from the chain.

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    _required("hash", Text),
    Column("tally", BigInteger, nullable=False, server_default="0"),
)

# At most one row: the checkpoint up to which a second reading of the logs found no more.
audit_mark = Table(
    "audit_mark",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    _required("tally", BigInteger),
)

# Every event that is not a job's. The catalog is these, folded in order.
catalog_events = Table(
    "catalog_events",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    _required("name", Text),
    _required("args", AbiValues),
    Index("catalog_events_by_name", "name", "block", "log_index"),
)

# A row has three groups of columns, each with the block that wrote it. A reorg clears the groups
# above the fork, so no undo log is needed.
jobs = Table(
    "jobs",
    metadata,
    Column("job_id", Text, primary_key=True),
    _required("state", Integer),
    _required("owner", Text),
    _required("c", LargeBinary),
    _required("model_id", BigInteger),
    _required("sla_secs", BigInteger),
    _required("rate_in", Uint256),
    _required("rate_out", Uint256),
    _required("units_in", BigInteger),
    _required("units_out", BigInteger),
    _required("designated", BigInteger),
    _required("expires_at", BigInteger),
    _required("task_cid", LargeBinary),
    _required("fee_bps", Integer),
    _required("gas_fee", Uint256),
    _required("escrow", Uint256),
    _required("prepaid", Boolean),
    _required("posted_block", BigInteger),
    _required("posted_at", BigInteger),
    _required("posted_tx", Text),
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
    _partial("jobs_open_or_cancelled", "posted_block", "job_id", where=IS_OPEN_OR_CANCELLED),
    _partial("jobs_open_by_owner", "owner", "state", "expires_at", where=IS_OPEN),
    Index("jobs_by_claim", "claimed_block"),
    Index("jobs_by_end", "ended_block"),
    _partial("jobs_by_result", "result_cid", where="result_cid IS NOT NULL"),
)

owner_totals = Table(
    "owner_totals",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("model_id", BigInteger, primary_key=True),
    _required("jobs", BigInteger),
    _required("completed", BigInteger),
    _required("escrowed", Uint256),
)

# What each owner has paid for settled jobs, by the chain's day.
payments = Table(
    "payments",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("day", BigInteger, primary_key=True),
    _required("amount", Uint256),
)

automation_events = Table(
    "automation_events",
    metadata,
    Column("block", BigInteger, primary_key=True),
    Column("log_index", BigInteger, primary_key=True),
    _required("automation_id", BigInteger),
    _required("name", Text),
    _required("args", AbiValues),
    _required("tx_hash", Text),
    _required("at", BigInteger),
    Index("automation_events_by_automation", "automation_id", "block"),
    _partial("automation_events_listing_compute", "automation_id", where=LISTS_COMPUTE),
)

# `state` is an automation's events, folded. The other columns repeat what listings filter by.
automations = Table(
    "automations",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    _required("owner", Text),
    _required("status", Integer),
    _required("expires_at", BigInteger),
    _required("budget", Uint256),
    _required("words", Text),
    _required("state", AbiValues),
    Index("automations_by_owner", "owner", "id"),
    Index("automations_by_status", "status", "id"),
)

# The dashboard's tallies, as they stood at a few recent blocks.
summaries = Table(
    "summaries",
    metadata,
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    _required("summary", Text),
)

# The rest exists only here.

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    _required("position", BigInteger),
    _required("kind", Text),
    _required("args", AbiValues),
    Column("batch", Text),
    Column("blob", Text),
    Column("job_id", Text),
    Column("payer", Text),
    Column("prepaid", Boolean),
    Column("escrow", Uint256),
    Column("subject", Text),
    Index("outbox_by_payer", "payer"),
)

# Batches that are mined and answered, until they have their confirmations.
unconfirmed = Table(
    "unconfirmed",
    metadata,
    Column("batch", Text, primary_key=True),
    _required("lines", AbiValues),
)

# These three are used on PostgreSQL alone. The first two have the database's time in microseconds.
lease = Table(
    "lease",
    metadata,
    Column("term", BigInteger, primary_key=True, autoincrement=False),
    _required("holder", Text),
    _required("expires_at", BigInteger),
    Column("report", Text),
)

news = Table(
    "news",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    _required("at", BigInteger),
    _required("topic", Text),
    _required("body", AbiValues),
)

escrow_keys = Table(
    "escrow_keys",
    metadata,
    Column("holder", Text, primary_key=True),
    _required("box_key", LargeBinary),
    _required("seen_at", BigInteger),
    _required("sealed", LargeBinary),
)

sender_journal = Table(
    "sender_journal",
    metadata,
    Column("key", Text, primary_key=True),
    _required("record", Text),
)

fail_reasons = Table(
    "fail_reasons",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("provider_id", BigInteger, primary_key=True),
    Column("fail_code", Text),
    Column("fail_detail", LargeBinary),
)

# A CID is bytes here and in `jobs`, because the chain accepts any bytes as one.
blobs = Table(
    "blobs",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    _required("keep_until", BigInteger),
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
    _required("stored", BigInteger),
    _required("unnamed", BigInteger),
)

# The files of collected blobs, until they are surely gone.
blob_trash = Table(
    "blob_trash",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    Column("generation", Integer, primary_key=True),
    _required("due_at", BigInteger),
    _required("deleted", Boolean),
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

# Apart from `blobs`, whose rows are rewritten whenever a life is extended.
small_blobs = Table(
    "small_blobs",
    metadata,
    Column("cid", LargeBinary, primary_key=True),
    _required("content", LargeBinary),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    _required("owner", Text),
    _required("purpose", Text),
    _required("filename", Text),
    _required("size", BigInteger),
    _required("cid", LargeBinary),
    Column("c", LargeBinary),
    _required("lines", Integer),
    _required("created_at", BigInteger),
    Index("files_by_cid", "cid"),
)

# Its times are the chain's. Its status follows from `outcome` and from which of them are set.
batches = Table(
    "batches",
    metadata,
    Column("position", Integer, primary_key=True),
    _required("id", Text),
    _required("owner", Text),
    _required("input_file_id", Text),
    _required("input_cid", Text),
    _required("endpoint", Text),
    _required("completion_window", Text),
    _required("metadata", JSON),
    _required("total", Integer),
    _required("created_at", BigInteger),
    _required("expires_at", BigInteger),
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

# The lines of unfinished batches. Each has a job or an error, or both if it was sent and refused.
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

# Gas that no gas fee has paid for, on the common budget or on its wallet's credit.
gas_advances = Table(
    "gas_advances",
    metadata,
    Column("id", Text, primary_key=True),
    _required("wallet", Text),
    _required("gas", BigInteger),
    _required("at", BigInteger),
    _required("common", Boolean),
    Column("job_id", Text),
    # The operation's id in the outbox, until it lands.
    Column("operation", Text),
    Index("gas_advances_by_operation", "operation"),
    Index("gas_advances_by_age", "common", "at", "gas"),
    Index("gas_advances_by_wallet", "wallet", "common", "at", "gas"),
    Index("gas_advances_by_job", "job_id"),
)

# What claimed jobs cost the relayer, and the gas fees that they paid, by hour of Unix time.
job_costs = Table(
    "job_costs",
    metadata,
    Column("hour", BigInteger, primary_key=True, autoincrement=False),
    _required("gas", BigInteger),
    _required("wei", Uint256),
    _required("gas_fees", Uint256),
)

# The hashes of session tokens and of spent nonces, and the key that nonces are made with.
credentials = Table(
    "credentials",
    metadata,
    Column("secret_hash", LargeBinary, primary_key=True),
    _required("kind", Text),
    _required("address", Text),
    _required("is_provider", Boolean),
    _required("expires_at_ns", BigInteger),
    Index("credentials_by_address", "address", "kind", "expires_at_ns"),
    Index("credentials_by_age", "expires_at_ns"),
)
