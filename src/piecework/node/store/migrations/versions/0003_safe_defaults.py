"""What version 0.3.0 adds."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _job_costs()


def _job_costs() -> None:
    op.create_table(
        "job_costs",
        sa.Column("hour", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("gas", sa.BigInteger(), nullable=False),
        sa.Column("wei", sa.Text(), nullable=False),
        sa.Column("gas_fees", sa.Text(), nullable=False),
    )
