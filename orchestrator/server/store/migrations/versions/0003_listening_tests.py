"""Create the tables for listening tests.

`hearings` has one row for each submission in a test. `items` assigns clips to raters, and
`is_check` marks an attention check. `edition` is the version of a test's ratings.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "judge_audits",
        sa.Column("round_id", sa.Text(), nullable=False),
        sa.Column("summary", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("fk_judge_audits_round_id")),
        sa.PrimaryKeyConstraint("round_id", name=op.f("pk_judge_audits")),
    )
    op.create_table(
        "listening_tests",
        sa.Column("round_id", sa.Text(), nullable=False),
        sa.Column("secret", sa.Text(), nullable=False),
        sa.Column("dialogues", sa.Integer(), nullable=False),
        sa.Column("ratings_per_clip", sa.Integer(), nullable=False),
        sa.Column("closed_at", sa.DateTime(), nullable=True),
        sa.Column("edition", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["round_id"], ["rounds.id"], name=op.f("fk_listening_tests_round_id")
        ),
        sa.PrimaryKeyConstraint("round_id", name=op.f("pk_listening_tests")),
    )
    op.create_table(
        "raters",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("round_id", sa.Text(), nullable=False),
        sa.Column("language", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("folded_name", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Integer(), nullable=True),
        sa.Column("excluded", sa.Text(), nullable=True),
        sa.Column("seen_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("fk_raters_round_id")),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("fk_raters_user_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_raters")),
        sa.UniqueConstraint(
            "round_id",
            "language",
            "folded_name",
            name=op.f("uq_raters_round_id_language_folded_name"),
        ),
    )
    op.create_index(op.f("ix_raters_user_id"), "raters", ["user_id"])

    op.create_table(
        "clips",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("round_id", sa.Text(), nullable=False),
        sa.Column("submission_id", sa.Integer(), nullable=False),
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("sample", sa.Text(), nullable=False),
        sa.Column("turn", sa.Integer(), nullable=False),
        sa.Column("language", sa.Text(), nullable=False),
        sa.Column("start_s", sa.Double(), nullable=False),
        sa.Column("end_s", sa.Double(), nullable=False),
        sa.Column("judge_marks", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("is_live", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("fk_clips_round_id")),
        sa.ForeignKeyConstraint(
            ["submission_id"], ["submissions.id"], name=op.f("fk_clips_submission_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_clips")),
        sa.UniqueConstraint(
            "submission_id",
            "run",
            "sample",
            "turn",
            name=op.f("uq_clips_submission_id_run_sample_turn"),
        ),
    )
    op.create_index(op.f("ix_clips_round_id"), "clips", ["round_id"])

    op.create_table(
        "hearings",
        sa.Column("submission_id", sa.Integer(), nullable=False),
        sa.Column("round_id", sa.Text(), nullable=False),
        sa.Column("run", sa.Integer(), nullable=False),
        sa.Column("replies", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("resamples", sa.LargeBinary(), nullable=False),
        sa.Column("shortlisted", sa.Boolean(), nullable=True),
        sa.Column("edition", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("fk_hearings_round_id")),
        sa.ForeignKeyConstraint(
            ["submission_id"], ["submissions.id"], name=op.f("fk_hearings_submission_id")
        ),
        sa.PrimaryKeyConstraint("submission_id", name=op.f("pk_hearings")),
    )
    op.create_index(op.f("ix_hearings_round_id"), "hearings", ["round_id"])

    op.create_table(
        "items",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("rater_id", sa.Integer(), nullable=False),
        sa.Column("clip_id", sa.Text(), nullable=False),
        sa.Column("is_check", sa.Boolean(), nullable=False),
        sa.Column("heard_at", sa.DateTime(), nullable=True),
        sa.Column("rated_at", sa.DateTime(), nullable=True),
        sa.Column("marks", sa.JSON(none_as_null=True), nullable=True),
        sa.ForeignKeyConstraint(["clip_id"], ["clips.id"], name=op.f("fk_items_clip_id")),
        sa.ForeignKeyConstraint(["rater_id"], ["raters.id"], name=op.f("fk_items_rater_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_items")),
    )
    op.create_index(op.f("ix_items_clip_id"), "items", ["clip_id"])
    op.create_index(op.f("ix_items_rater_id"), "items", ["rater_id"])
