"""What several processes need to share one database, and what the limits count."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _gas_advances()
    _tally_the_logs()
    _blob_tables()
    _count_blobs()
    _find_late_blobs()
    _cluster_tables()


def _blob_tables() -> None:
    for name, kind, default in (
        ("owner", sa.Text(), "nobody"),
        ("size", sa.BigInteger(), "0"),
        ("named", sa.Boolean(), sa.true()),
        ("funded", sa.Boolean(), sa.true()),
        ("written", sa.Boolean(), sa.true()),
        ("generation", sa.Integer(), "0"),
    ):
        op.add_column("blobs", sa.Column(name, kind, nullable=False, server_default=default))
    op.create_table(
        "blob_holders",
        sa.Column("cid", sa.LargeBinary(), primary_key=True),
        sa.Column("holder", sa.Text(), primary_key=True),
    )
    op.create_table(
        "blob_usage",
        sa.Column("account", sa.Text(), primary_key=True),
        sa.Column("stored", sa.BigInteger(), nullable=False),
        sa.Column("unnamed", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "blob_trash",
        sa.Column("cid", sa.LargeBinary(), primary_key=True),
        sa.Column("generation", sa.Integer(), primary_key=True),
        sa.Column("due_at", sa.BigInteger(), nullable=False),
        sa.Column("deleted", sa.Boolean(), nullable=False),
    )
    op.create_index("blob_trash_by_age", "blob_trash", ["due_at"])
    op.create_table(
        "blob_store",
        sa.Column("database_id", sa.Text(), primary_key=True),
        sa.Column("store_id", sa.Text()),
    )


def _count_blobs() -> None:
    """The size of a file that was not an upload is learnt later, from the store."""
    db, now = op.get_bind(), int(time.time())
    op.create_index("jobs_by_task", "jobs", ["task_cid"])
    attribute = """
        UPDATE blobs SET
            named = keep_until > :now + 300,
            size = COALESCE(
                (SELECT length(content) FROM small_blobs WHERE small_blobs.cid = blobs.cid),
                (SELECT max(size) FROM files WHERE files.cid = blobs.cid),
                0),
            owner = COALESCE(
                (SELECT min(owner) FROM files WHERE files.cid = blobs.cid),
                (SELECT min(owner) FROM jobs WHERE jobs.task_cid = blobs.cid),
                'nobody')
    """
    db.execute(sa.text(attribute), {"now": now})
    op.drop_index("jobs_by_task", "jobs")
    op.execute(
        "UPDATE blobs SET owner = 'results' "
        "WHERE owner = 'nobody' AND cid IN (SELECT result_cid FROM jobs)"
    )
    queued = db.execute(sa.text("SELECT blob, payer FROM outbox WHERE payer IS NOT NULL")).all()
    if rows := [{"cid": cid.encode(), "payer": payer} for cid, payer in queued if cid]:
        db.execute(sa.text("UPDATE blobs SET owner = :payer WHERE cid = :cid"), rows)
    op.execute(
        "INSERT INTO blob_holders (cid, holder) SELECT DISTINCT files.cid, files.owner "
        "FROM files JOIN blobs ON blobs.cid = files.cid WHERE blobs.owner <> files.owner"
    )

    counted = "CASE WHEN size > 1024 THEN size ELSE 1024 END"
    sums = f"sum({counted}), sum(CASE WHEN named THEN 0 ELSE {counted} END)"
    into = "INSERT INTO blob_usage (account, stored, unnamed)"
    op.execute(f"{into} SELECT owner, {sums} FROM blobs GROUP BY owner")
    op.execute(f"{into} SELECT 'all', {sums} FROM blobs GROUP BY funded")  # one group, or none


def _find_late_blobs() -> None:
    for name, table, column, condition in (
        ("jobs_by_result", "jobs", "result_cid", "result_cid IS NOT NULL"),
        (
            "automation_events_listing_compute",
            "automation_events",
            "automation_id",
            "name = 'ComputeListed'",
        ),
    ):
        where = sa.text(condition)
        op.create_index(name, table, [column], sqlite_where=where, postgresql_where=where)


def _tally_the_logs() -> None:
    tally = sa.Column("tally", sa.BigInteger(), nullable=False, server_default="0")
    op.add_column("checkpoints", tally)
    op.create_table(
        "audit_mark",
        sa.Column("block", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("tally", sa.BigInteger(), nullable=False),
    )
    # What was read before has no tally to be compared with, so it is taken as audited.
    op.execute(
        "INSERT INTO audit_mark SELECT block, 0 FROM checkpoints ORDER BY block DESC LIMIT 1"
    )


def _gas_advances() -> None:
    op.create_table(
        "gas_advances",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("wallet", sa.Text(), nullable=False),
        sa.Column("gas", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("common", sa.Boolean(), nullable=False),
        sa.Column("job_id", sa.Text()),
        sa.Column("operation", sa.Text()),
    )
    op.create_index("gas_advances_by_operation", "gas_advances", ["operation"])
    op.create_index("gas_advances_by_age", "gas_advances", ["common", "at", "gas"])
    op.create_index("gas_advances_by_wallet", "gas_advances", ["wallet", "common", "at", "gas"])
    op.create_index("gas_advances_by_job", "gas_advances", ["job_id"])


def _cluster_tables() -> None:
    op.add_column("outbox", sa.Column("subject", sa.Text()))
    op.create_table(
        "unconfirmed",
        sa.Column("batch", sa.Text(), primary_key=True),
        sa.Column("lines", sa.Text(), nullable=False),
    )
    op.create_table(
        "lease",
        sa.Column("term", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("report", sa.Text()),
    )
    op.create_table(
        "news",
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("topic", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
    )
    op.create_table(
        "escrow_keys",
        sa.Column("holder", sa.Text(), primary_key=True),
        sa.Column("box_key", sa.LargeBinary(), nullable=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
    )
