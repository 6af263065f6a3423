"""Add the schema for S3 storage and for monitoring."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "bucket_marks",
        sa.Column("mark", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("mark", name=op.f("pk_bucket_marks")),
    )
    op.create_table(
        "counters",
        sa.Column("series", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("series", name=op.f("pk_counters")),
    )
    op.add_column("chunks", sa.Column("piece", sa.Text(), nullable=True))
    op.add_column("jobs", sa.Column("observed", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("workers", sa.Column("gpu_readings", sa.JSON(none_as_null=True), nullable=True))
