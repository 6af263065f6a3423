"""Add indexes for finding each team's best score and the most recently finished jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    rankable_condition = sa.text("scores IS NOT NULL AND disqualified IS NULL")
    op.create_index(op.f("ix_jobs_finished_at"), "jobs", ["finished_at"])
    op.drop_index("ix_submissions_scored", "submissions")
    op.create_index(
        "ix_submissions_scored",
        "submissions",
        ["round_id", "team_id", "score", "received_at"],
        sqlite_where=rankable_condition,
        postgresql_where=rankable_condition,
    )
