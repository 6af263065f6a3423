"""Roles, kinds and states. Their values are stored in the database and exposed by the API."""

from enum import StrEnum


class UserRole(StrEnum):
    """The role of a user, which determines the routes that the user may call."""

    ORGANISER = "organiser"
    TEAM = "team"
    RATER = "rater"
    OPS = "ops"


class CredentialKind(StrEnum):
    INVITATION = "invitation"
    TOKEN = "token"
    SESSION = "session"


class SubmissionState(StrEnum):
    CHECKING = "checking"
    """The image is being loaded and smoke-tested."""
    QUEUED = "queued"
    RUNNING = "running"
    SCORING = "scoring"
    DONE = "done"
    REJECTED = "rejected"
    """The image could not be loaded or failed its smoke test."""
    FAILED = "failed"
    """A platform error ended the evaluation."""
    CANCELLED = "cancelled"


UNFINISHED_SUBMISSION_STATES = (
    SubmissionState.CHECKING,
    SubmissionState.QUEUED,
    SubmissionState.RUNNING,
    SubmissionState.SCORING,
)
UNRESOLVED_SUBMISSION_STATES = (*UNFINISHED_SUBMISSION_STATES, SubmissionState.FAILED)
"""The states in which the outcome of a submission is still unknown.

FAILED is included because a platform error gives no information about a submission's quality. No
leaderboard or final round may skip a failed submission.
"""


class JobKind(StrEnum):
    CHECK = "check"
    """The job validates a round's dataset."""
    LOAD = "load"
    """The job loads a submission's image."""
    SMOKE = "smoke"
    """The job runs a smoke test of a submission's agent."""
    SHARD = "shard"
    """The job runs the agent on a subset of the dataset's samples, and records the sessions."""
    SCORE = "score"
    """The job computes a submission's scores from its recordings."""


SLOT_JOB_KINDS = (JobKind.SMOKE, JobKind.SHARD)
"""The job kinds that run an agent, and therefore occupy a worker slot."""


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN_JOB_STATES = (JobState.WAITING, JobState.RUNNING)
