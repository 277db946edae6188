"""What version 0.3.0 adds."""

from collections import Counter
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _batch_columns()
    _job_costs()
    _storage_quotas()
    _payments()
    _channels()


def _channels() -> None:
    def required(kind: type[sa.types.TypeEngine[Any]], *names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind(), nullable=False) for name in names]

    def position() -> list[sa.Column[Any]]:
        return [
            sa.Column(name, sa.BigInteger(), primary_key=True) for name in ("block", "log_index")
        ]

    op.create_table(
        "channels",
        sa.Column("id", sa.Text(), primary_key=True),
        *required(sa.BigInteger, "provider_id", "fee_bps"),
        *required(sa.Text, "payer", "payer_authorizer", "receiver", "config", "state"),
        *required(sa.BigInteger, "deposits"),
        *required(sa.Boolean, "is_open"),
        sa.Column("closable_at", sa.BigInteger()),
    )
    op.create_index("channels_by_payer", "channels", ["payer", "id"])
    op.create_index("channels_by_authorizer", "channels", ["payer_authorizer", "id"])
    op.create_index("channels_by_provider", "channels", ["provider_id", "id"])
    op.create_index("channels_by_receiver", "channels", ["receiver", "deposits"])
    op.create_index("channels_by_closing", "channels", ["is_open", "closable_at"])
    op.create_table(
        "channel_events", *position(), *required(sa.Text, "channel_id", "name", "tx_hash", "state")
    )
    op.create_index(
        "channel_events_by_channel", "channel_events", ["channel_id", "block", "log_index"]
    )
    op.create_table(
        "channel_payouts", *position(), *required(sa.Text, "receiver", "tx_hash", "amount")
    )
    op.create_index(
        "channel_payouts_by_receiver", "channel_payouts", ["receiver", "block", "log_index"]
    )
    op.create_table("channel_router", sa.Column("address", sa.Text(), primary_key=True))


def _job_costs() -> None:
    op.create_table(
        "job_costs",
        sa.Column("hour", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("gas", sa.BigInteger(), nullable=False),
        sa.Column("wei", sa.Text(), nullable=False),
        sa.Column("gas_fees", sa.Text(), nullable=False),
    )


def _storage_quotas() -> None:
    for table, name in (("blobs", "used_until"), ("blob_store", "collections")):
        op.add_column(table, sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    # What is stored already was promised its retention, whether or not it is paid for.
    op.execute(f"UPDATE blobs SET used_until = CASE WHEN named THEN {2**62} ELSE keep_until END")
    op.create_index("blobs_by_owner", "blobs", ["owner", "used_until"])


def _payments() -> None:
    """An amount is stored as its number of digits, a colon and the digits."""
    table = op.create_table(
        "payments",
        sa.Column("owner", sa.Text(), primary_key=True),
        sa.Column("day", sa.BigInteger(), primary_key=True),
        sa.Column("amount", sa.Text(), nullable=False),
    )
    settled = sa.text(
        "SELECT job_id, owner, ended_at, units_in, completion_tok, fee_bps, rate_in, rate_out, "
        "gas_fee FROM jobs WHERE cause = 1 AND job_id > :after ORDER BY job_id LIMIT 10000"
    )
    paid: Counter[tuple[str, int]] = Counter()
    after = ""
    while page := op.get_bind().execute(settled, {"after": after}).all():
        after = page[-1].job_id
        for _, owner, at, units_in, units_out, fee_bps, *amounts in page:
            rate_in, rate_out, gas_fee = (int(text[3:]) for text in amounts)
            charge = max(1, -(-(rate_in * units_in + rate_out * units_out) // 10**6))
            paid[owner, at // 86_400] += charge + charge * fee_bps // 10_000 + gas_fee
    rows = [
        {"owner": owner, "day": day, "amount": f"{len(str(amount)):02d}:{amount}"}
        for (owner, day), amount in paid.items()
    ]
    op.bulk_insert(table, rows)


def _batch_columns() -> None:
    failed_reads = sa.Column("failed_reads", sa.Integer(), nullable=False, server_default="0")
    op.add_column("batches", failed_reads)
    op.add_column("batch_lines", sa.Column("expires_at", sa.BigInteger()))
    op.add_column(
        "batch_lines", sa.Column("sent", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_index("batch_lines_of_job", "batch_lines", ["job_id"])
    # A line that is being posted may have been sent. No order lasts more than a day.
    op.execute(
        "UPDATE batch_lines SET sent = TRUE, expires_at = 86400 +"
        " (SELECT expires_at FROM batches WHERE id = batch_id) WHERE job_id IS NOT NULL"
    )
