"""The result of a successful job, with one class for each job kind."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class JobResult:
    """The base class of all job results."""

    manifests: dict[str, str] = field(default_factory=dict, kw_only=True)
    """The SHA-256 of each checksum manifest that the task wrote, by job directory."""


@dataclass(frozen=True)
class CheckResult(JobResult):
    """The properties of a validated dataset. The field names are the keys of `Round.dataset`."""

    suite: str
    mode: str
    outline: str
    """The fingerprint of the dataset's files, which detects later changes to them."""
    hash: str
    samples: int
    """The number of samples."""
    seconds: float
    """The expected total duration of all sessions."""
    metrics: list[str]
    """The names of the metrics that scoring produces for the dataset."""
    notes: list[str]

    def to_stored(self, directory: str | None) -> dict[str, Any]:
        """Return the value of `Round.dataset` for a check job that wrote to `directory`."""
        stored = asdict(self) | {"folder": directory}
        del stored["manifests"]
        return stored


@dataclass(frozen=True)
class LoadResult(JobResult):
    """The result of loading a submission's image."""

    image_id: str | None
    """The Docker image id or the registry reference. It is None for the demo's submissions."""


@dataclass(frozen=True)
class SmokeResult(JobResult):
    """The result of a smoke test that the agent passed."""


@dataclass(frozen=True)
class ShardResult(JobResult):
    """The result of a shard whose recordings are all stored."""


@dataclass(frozen=True)
class ScoreResult(JobResult):
    """The scores of a submission."""

    score: float | None
    """The value of the round's ranking metric."""
    resamples: bytes
    """The bootstrap resamples of the ranking metric, as little-endian 32-bit floats."""
    scores: dict[str, Any]
    """The value of `Submission.scores`: metrics, intervals, scenarios, statuses and faults."""
    listening_data: dict[str, Any] | None = None
    """The input of the listening test, or None if listeners do not rate the suite."""
