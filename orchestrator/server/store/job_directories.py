"""The database's records about each job directory, which are used to verify its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.store.tables import Deletion, Job, Manifest, Round, Submission

STOP_TIMEOUT = timedelta(minutes=2)
"""How long the process of a cancelled or failed job may continue to write."""
ROWS_PER_FETCH = 500


@dataclass(frozen=True)
class JobDirectory:
    """A directory in the storage that holds the output of one or more jobs."""

    key: str
    final_at: datetime | None
    """The time at which its files stopped changing, or None while a job is unfinished."""
    complete_kind: JobKind | None
    """The kind of job whose complete output it must contain, or None if it may be incomplete."""
    has_finished_shard: bool
    """True if its submission still uses it, and at least one of its shards is done."""
    manifests: list[str]
    """The SHA-256 of each of its checksum manifests, except the provisional manifests."""
    provisional_manifests: list[str]
    """The SHA-256 of each manifest that exists only in a backup (`Manifest.is_provisional`)."""

    def is_final(self, time: datetime) -> bool:
        """Return whether the directory's files had stopped changing by `time`."""
        return self.final_at is not None and self.final_at <= time


def iterate_job_directories(db: Session) -> Iterator[JobDirectory]:
    """Yield every job directory that has not been pruned."""
    check_directories = {
        (dataset or {}).get("folder") for dataset in db.scalars(select(Round.dataset))
    }
    is_current = (Job.folder == Submission.result_folder) | (
        Job.folder == Submission.recordings_folder
    )
    query = (
        select(Job.folder, Job.kind, Job.state, Job.finished_at, is_current.label("is_current"))
        .outerjoin(Submission)
        .where(Job.folder.is_not(None), Job.folder.not_in(select(Deletion.key)))
        .order_by(Job.folder)
        .execution_options(yield_per=ROWS_PER_FETCH)
    )
    for key, group in groupby(db.execute(query), key=lambda job: job.folder):
        jobs = list(group)
        end_times = [
            job.finished_at + STOP_TIMEOUT * (job.state is not JobState.DONE)
            for job in jobs
            if job.finished_at
        ]
        # Version 0.1.0 recorded no deletions, so a directory that was replaced may be absent.
        is_required = jobs[0].is_current or key in check_directories
        is_complete = is_required and all(job.state is JobState.DONE for job in jobs)
        kind = next((job.kind for job in jobs if job.kind is not JobKind.SMOKE), None)
        manifests = db.execute(
            select(Manifest.sha256, Manifest.is_provisional).filter_by(directory=key)
        ).all()
        yield JobDirectory(
            key,
            final_at=max(end_times) if len(end_times) == len(jobs) else None,
            complete_kind=kind if is_complete else None,
            has_finished_shard=bool(jobs[0].is_current)
            and any(job.kind is JobKind.SHARD and job.state is JobState.DONE for job in jobs),
            manifests=[manifest.sha256 for manifest in manifests if not manifest.is_provisional],
            provisional_manifests=[
                manifest.sha256 for manifest in manifests if manifest.is_provisional
            ],
        )
