"""The database tables of listening tests. A schema change here requires a migration."""

from datetime import datetime
from typing import Any

from sqlalchemy import Double, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from orchestrator.server.store.tables import Submission, Table, User
from scoring.samples import hash_to_unit_interval


class ListeningTest(Table):
    """The configuration and state of one round's listening test."""

    __tablename__ = "listening_tests"
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"), primary_key=True)
    secret: Mapped[str]
    """The secret seed that selects the dialogues, so that no team can know which are rated."""
    dialogues: Mapped[int]
    """The number of dialogues to rate in each language."""
    ratings_per_clip: Mapped[int]
    closed_at: Mapped[datetime | None]
    """When the test was closed, or None if it is open. No rating changes while it is closed."""
    edition: Mapped[int] = mapped_column(default=0)
    """The number of times that the test has been closed, which is the version of its ratings."""

    def compute_sort_key(self, sample: str) -> float:
        """Return the sort key of `sample`. The dialogues with the lowest keys are rated."""
        return hash_to_unit_interval(0, self.secret, sample)


class ListeningState(Table):
    """The rateable replies of a submission's current result, and its listening test state."""

    __tablename__ = "hearings"
    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"), index=True)
    run: Mapped[int] = mapped_column(default=0)
    """A counter that increases whenever the submission has new recordings."""
    replies: Mapped[list[Any]] = mapped_column(deferred=True)
    """The judged replies, each as the JSON form of a `RateableReply`."""
    resamples: Mapped[bytes] = mapped_column(deferred=True)
    """The bootstrap resamples of the provisional score, encoded like `Submission.resamples`."""
    shortlisted: Mapped[bool | None]
    """Whether the submission is on the shortlist.

    None means undecided: the submission did not count when the shortlist was selected, or it was
    left out on the basis of scores that have since changed.
    """
    edition: Mapped[int | None]
    """The `ListeningTest.edition` of the ratings in the submission's scores, if it has any."""
    submission: Mapped[Submission] = relationship()


class ReplyClip(Table):
    """One spoken reply of one run. Its ratings are never deleted."""

    __tablename__ = "clips"
    __table_args__ = (UniqueConstraint("submission_id", "run", "sample", "turn"),)
    id: Mapped[str] = mapped_column(primary_key=True)
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"), index=True)
    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"))
    run: Mapped[int]
    """The value of `ListeningState.run` for the recordings that contain this reply."""
    sample: Mapped[str]
    turn: Mapped[int]
    language: Mapped[str]
    start_s: Mapped[float] = mapped_column(Double)
    end_s: Mapped[float] = mapped_column(Double)
    judge_marks: Mapped[dict[str, Any]]
    """The judge's grades of the reply, by dimension."""
    is_live: Mapped[bool]
    """Whether the test uses this clip.

    It does if the clip is the judged reply, in a selected dialogue, of the current run of a
    shortlisted submission.
    """
    submission: Mapped[Submission] = relationship()


class Rater(Table):
    """The enrolment of one person as a rater of one language in one round."""

    __tablename__ = "raters"
    __table_args__ = (UniqueConstraint("round_id", "language", "folded_name"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"))
    language: Mapped[str]
    name: Mapped[str]
    folded_name: Mapped[str]
    """The normalized form of `name`, which identifies the rater in imported files."""
    user_id: Mapped[int | None] = mapped_column(ForeignKey("users.id"), index=True)
    """The rater's account, or None for a rater who appears only in an imported file."""
    excluded: Mapped[str | None]
    """The reason why the rater is excluded, or None if their ratings count."""
    seen_at: Mapped[datetime | None]
    """When the rater was last active."""
    user: Mapped[User | None] = relationship()


class RatingItem(Table):
    """The assignment of a clip to a rater, and the rating once it is submitted."""

    __tablename__ = "items"
    id: Mapped[str] = mapped_column(primary_key=True)
    """A random id, which is the only id that the rater sees. Items are presented in id order."""
    rater_id: Mapped[int] = mapped_column(ForeignKey("raters.id"), index=True)
    clip_id: Mapped[str] = mapped_column(ForeignKey("clips.id"), index=True)
    is_check: Mapped[bool] = mapped_column(default=False)
    """Whether this is an attention check, which plays noise instead of the clip and is not scored.
    """
    heard_at: Mapped[datetime | None]
    """The earliest time at which playback could have ended. It is None for an imported rating."""
    rated_at: Mapped[datetime | None]
    marks: Mapped[dict[str, Any] | None]
    """The rater's score for each dimension, or None until the item is rated."""
    rater: Mapped[Rater] = relationship()
    clip: Mapped[ReplyClip] = relationship()


class JudgeAudit(Table):
    """The summary of the judge audit that an organiser has attached to a round."""

    __tablename__ = "judge_audits"
    round_id: Mapped[str] = mapped_column(ForeignKey("rounds.id"), primary_key=True)
    summary: Mapped[dict[str, Any]]
