"""The ORM classes of the database tables. Every schema change needs a migration."""

from datetime import UTC, datetime
from enum import Enum
from typing import Any, ClassVar

import sqlalchemy
from sqlalchemy import JSON, BigInteger, DateTime, Dialect, ForeignKey, Index, MetaData, Text, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
from sqlalchemy.types import TypeDecorator

from orchestrator.server.model.enums import (
    CredentialKind,
    JobKind,
    JobState,
    SubmissionState,
    UserRole,
)
from orchestrator.server.model.specs import RoundSpec

RANKABLE_CONDITION = text("scores IS NOT NULL AND disqualified IS NULL")
"""The SQL condition for a submission that is scored and not disqualified."""


class UtcDateTime(TypeDecorator[datetime]):
    """A datetime stored as naive UTC, so that SQLite and PostgreSQL treat it identically."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Table(DeclarativeBase):
    """The declarative base class of every table."""

    # SQLite can alter only constraints that have names.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        datetime: UtcDateTime,
        dict[str, Any]: JSON(none_as_null=True),
        list[Any]: JSON(none_as_null=True),
        Enum: sqlalchemy.Enum(
            Enum,
            native_enum=False,
            length=20,
            values_callable=lambda enum_class: [member.value for member in enum_class],
        ),
    }


class Team(Table):
    """A participating team."""

    __tablename__ = "teams"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(unique=True)
    """The normalized form of `name`, which prevents names that look alike."""


class User(Table):
    """An account with one role. A team member's account also belongs to a team."""

    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    role: Mapped[UserRole]
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id"))
    joined_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]
    team: Mapped[Team | None] = relationship(lazy="joined")


class Credential(Table):
    """A secret that authenticates a user, stored only as its SHA-256."""

    __tablename__ = "credentials"
    __table_args__: Any = {"sqlite_autoincrement": True}  # noqa: RUF012
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[CredentialKind]
    sha256: Mapped[str] = mapped_column(unique=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("credentials.id", ondelete="CASCADE"))
    """For a session, the token that opened it. Deleting that token deletes the session."""
    label: Mapped[str]
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]
    user: Mapped[User] = relationship(lazy="joined")


class Challenge(Table):
    """A competition, which consists of an ordered list of rounds."""

    __tablename__ = "challenges"
    id: Mapped[str] = mapped_column(primary_key=True)
    title: Mapped[str]
    description: Mapped[str]
    rounds: Mapped[list[Round]] = relationship(order_by="Round.position")


class Round(Table):
    """A stage of a challenge, with its own dataset, rules and leaderboard."""

    __tablename__ = "rounds"
    id: Mapped[str] = mapped_column(primary_key=True)
    challenge_id: Mapped[str] = mapped_column(ForeignKey("challenges.id"))
    position: Mapped[int]
    """The sort key of the round within its challenge."""
    stored_spec: Mapped[dict[str, Any]]
    dataset: Mapped[dict[str, Any] | None]
    """The result of the dataset check, or None until that check has passed."""
    problem: Mapped[str | None]
    """The error message of a failed dataset check."""
    frozen_at: Mapped[datetime | None]
    frozen_board: Mapped[list[Any] | None] = mapped_column(deferred=True)
    """The standings at the time when the leaderboard was frozen."""
    frozen_ranking: Mapped[dict[str, Any] | None]
    """The ranking settings of `frozen_board`, which may differ from the current settings."""
    published_at: Mapped[datetime | None]
    board_version: Mapped[int] = mapped_column(default=0)
    """The cache key of the leaderboard. Any change that could affect the leaderboard increments it.
    """

    @property
    def spec(self) -> RoundSpec:
        return RoundSpec.model_validate(self.stored_spec)


class Upload(Table):
    """A chunked upload of an image archive."""

    __tablename__ = "uploads"
    id: Mapped[str] = mapped_column(primary_key=True)
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id"))
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"))
    filename: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    touched_at: Mapped[datetime]
    """The time of the latest activity on the upload."""
    sealed: Mapped[bool] = mapped_column(default=False)
    """Whether the upload has been submitted, after which it is immutable."""


class Chunk(Table):
    """A received chunk of an upload."""

    __tablename__ = "chunks"
    upload_id: Mapped[str] = mapped_column(
        ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True
    )
    number: Mapped[int] = mapped_column(primary_key=True)
    sha256: Mapped[str]
    piece: Mapped[str | None]
    """The name of the chunk's S3 object, or None if archives are stored on local disk."""


class StorageIdentity(Table):
    """The single row that pairs this database with its storage, whose marker has the same ids."""

    __tablename__ = "storage_identity"
    database_id: Mapped[str] = mapped_column(primary_key=True)
    is_bucket: Mapped[bool]
    storage_id: Mapped[str | None]
    """The id in the storage's marker, or None until the storage has a marker."""
    location: Mapped[str | None]
    """The description of the storage when it was paired, for error messages."""
    checkpoint: Mapped[str | None]
    """The name of the latest checkpoint that was written to the storage."""


class Manifest(Table):
    """A file in a job directory that lists the checksums of other files in that directory."""

    __tablename__ = "manifests"
    directory: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True)
    is_provisional: Mapped[bool]
    """Whether the manifest exists only in a backup.

    It then lists the copies of files that have no checksum on the server yet.
    """


class Deletion(Table):
    """A record that an archive or a job directory was deleted, so its files may be removed."""

    __tablename__ = "deletions"
    key: Mapped[str] = mapped_column(primary_key=True)
    deleted_at: Mapped[datetime]


class Submission(Table):
    """An agent image that was submitted to a round, with its evaluation state and its scores."""

    __tablename__ = "submissions"
    __table_args__ = (
        Index(None, "round_id", "team_id"),
        Index(None, "state", "round_id"),
        # This covering index lets the leaderboard select submissions without reading their rows.
        Index(
            "ix_submissions_scored",
            "round_id",
            "team_id",
            "score",
            "received_at",
            sqlite_where=RANKABLE_CONDITION,
            postgresql_where=RANKABLE_CONDITION,
        ),
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"))
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id"), index=True)
    """The submitting team, or None for a baseline."""
    name: Mapped[str]
    received_at: Mapped[datetime]
    source: Mapped[str]
    """The file name of the archive, or the image reference."""
    upload_id: Mapped[str | None] = mapped_column(
        ForeignKey("uploads.id", ondelete="SET NULL"), index=True
    )
    reference: Mapped[str | None]
    image_id: Mapped[str | None]
    state: Mapped[SubmissionState]
    message: Mapped[str | None]
    """The message that the team sees. It never contains output that the agent produced after it
    received the round's data.
    """
    uses_quota: Mapped[bool] = mapped_column(default=True)
    """Whether the submission counts against the team's daily and total submission quotas."""
    is_attempt: Mapped[bool] = mapped_column(default=True)
    """Whether the submission counts against the team's daily limit on attempts."""
    chosen: Mapped[bool] = mapped_column(default=False)
    """Whether the team selected this submission for the leaderboard."""
    disqualified: Mapped[str | None]
    """The reason for the disqualification, or None if the submission is not disqualified."""
    recordings_folder: Mapped[str | None]
    """The storage key of the directory that holds the recordings."""
    result_folder: Mapped[str | None]
    """The storage key of the result directory, which is valid until a rerun or rescore replaces it.
    """
    score: Mapped[float | None]
    """The value of the round's ranking metric."""
    scores: Mapped[dict[str, Any] | None]
    """The scores under the round's current scoring settings. Changing those settings clears them.
    """
    resamples: Mapped[bytes | None] = mapped_column(deferred=True)
    """The ranking metric in each bootstrap resample, as float32. All submissions use the same
    resamples, so the values are paired.
    """
    team: Mapped[Team | None] = relationship(lazy="joined")
    round: Mapped[Round] = relationship()


class Disqualification(Table):
    """The disqualification of a whole team from one round."""

    __tablename__ = "disqualifications"
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"), primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), primary_key=True)
    reason: Mapped[str]


class Job(Table):
    """A unit of work in the queue, which a worker claims with a lease."""

    __tablename__ = "jobs"
    __table_args__ = (Index(None, "team_id", "started_at"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[JobKind]
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"))
    submission_id: Mapped[int | None] = mapped_column(ForeignKey("submissions.id"), index=True)
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id"))
    folder: Mapped[str | None]
    """The storage key of the job's output directory, which the shards of one run share."""
    shard: Mapped[int] = mapped_column(default=0)
    """The zero-based index of this shard, out of `shards`."""
    shards: Mapped[int] = mapped_column(default=1)
    needs_gpu: Mapped[bool] = mapped_column(default=False)
    estimate_s: Mapped[float] = mapped_column(default=0.0)
    """The estimated duration of the job."""
    state: Mapped[JobState] = mapped_column(index=True)
    not_before: Mapped[datetime]
    """The earliest time at which a worker may claim the job."""
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None] = mapped_column(index=True)
    failures: Mapped[int] = mapped_column(default=0)
    """The number of platform errors since the job last made progress."""
    error: Mapped[str | None]
    lease: Mapped[str | None] = mapped_column(unique=True)
    """The id of the lease under which a worker runs the job. It expires at `lease_until`."""
    lease_until: Mapped[datetime | None]
    worker: Mapped[str | None]
    gpu: Mapped[str | None]
    done: Mapped[int] = mapped_column(default=0)
    """The number of completed work items, out of `total`."""
    total: Mapped[int] = mapped_column(default=0)
    observed: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    """The totals that the latest attempt has added to the counters, with that attempt's lease."""
    submission: Mapped[Submission | None] = relationship()
    round: Mapped[Round] = relationship()


class Worker(Table):
    """A worker process, as of its latest heartbeat."""

    __tablename__ = "workers"
    name: Mapped[str] = mapped_column(primary_key=True)
    gpus: Mapped[list[Any]]
    gpu_readings: Mapped[list[Any] | None]
    """The latest measurements of the GPUs, or None if they cannot be read."""
    slots: Mapped[int]
    """The number of agents that the worker can run concurrently."""
    problem: Mapped[str | None]
    """The reason why the worker cannot run images, or None if it can."""
    alive_until: Mapped[datetime]
    """The time after which the worker counts as offline. Each heartbeat extends it."""


class LoadedImage(Table):
    """An image that the platform loaded into a worker's container engine, and so may remove."""

    __tablename__ = "loaded_images"
    worker: Mapped[str] = mapped_column(primary_key=True)
    image_id: Mapped[str] = mapped_column(primary_key=True)
    used_at: Mapped[datetime]


class Counter(Table):
    """The value of one Prometheus counter series, summed over all jobs."""

    __tablename__ = "counters"
    series: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float] = mapped_column(sqlalchemy.Double)


class AuditEvent(Table):
    """An entry in the audit log."""

    __tablename__ = "audit_events"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    actor: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str]
    details: Mapped[dict[str, Any]]
