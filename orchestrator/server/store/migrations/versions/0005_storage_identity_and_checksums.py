"""Create the tables for the storage identity, checksum manifests and deletion records.

Also remove zero-width characters from the normalized names of teams and raters.
"""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "storage_identity",
        sa.Column("database_id", sa.Text(), nullable=False),
        sa.Column("is_bucket", sa.Boolean(), nullable=False),
        sa.Column("storage_id", sa.Text(), nullable=True),
        sa.Column("location", sa.Text(), nullable=True),
        sa.Column("checkpoint", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("database_id", name=op.f("pk_storage_identity")),
    )
    op.execute(
        "INSERT INTO storage_identity (database_id, is_bucket) SELECT mark, true FROM bucket_marks"
    )
    op.drop_table("bucket_marks")
    op.create_table(
        "manifests",
        sa.Column("directory", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("is_provisional", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("directory", "sha256", name=op.f("pk_manifests")),
    )
    op.create_table(
        "deletions",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("deleted_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_deletions")),
    )
    _strip_format_characters("teams")
    _strip_format_characters("raters", "round_id", "language")


def _strip_format_characters(table_name: str, *scope_columns: str) -> None:
    """Remove zero-width characters from `folded_name`, unless the result would not be unique.

    A name must be unique among the rows that have the same values in `scope_columns`.
    """
    table = sa.table(table_name, *map(sa.column, ("id", "folded_name", *scope_columns)))
    rows = op.get_bind().execute(sa.select(table).order_by(table.c.id)).all()
    used_keys = {tuple(row[1:]) for row in rows}
    for row_id, folded_name, *scope in rows:
        visible = "".join(
            character for character in folded_name if unicodedata.category(character) != "Cf"
        )
        normalised = " ".join(visible.split())
        if (normalised, *scope) not in used_keys:
            used_keys.add((normalised, *scope))
            op.execute(table.update().where(table.c.id == row_id).values(folded_name=normalised))
