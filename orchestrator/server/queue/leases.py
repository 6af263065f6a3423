"""Job leases. A worker owns a job only for as long as it keeps renewing the job's lease."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from sqlalchemy import select

from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.queue import pipeline
from orchestrator.server.queue.job_results import JobResult
from orchestrator.server.queue.scheduler import OpenJob, list_open_jobs, order_waiting_jobs
from orchestrator.server.store import Transaction, checksums, counters
from orchestrator.server.store.counters import RetryCause
from orchestrator.server.store.tables import Job

MAX_FAILURES = 8
"""A job is abandoned after this many platform errors without progress."""
INITIAL_RETRY_DELAY = timedelta(seconds=5)
"""The delay before the first retry of a job.

It doubles after each failure, so that an outage of ten minutes fails no job.
"""

POSTPONEMENT_DELAY = timedelta(seconds=30)
"""The delay before a postponed job can be claimed again. See `JobOutcome.postponement`."""

MAX_QUEUE_TIME = timedelta(days=14)
MAX_RUN_TIMES = {
    JobKind.CHECK: timedelta(hours=6),
    JobKind.LOAD: timedelta(hours=3),
    JobKind.SMOKE: timedelta(hours=4),
    JobKind.SHARD: timedelta(hours=4),
    JobKind.SCORE: timedelta(hours=48),
}
TIME_LIMIT_ESTIMATE_FACTOR = 20
"""The multiple of `Job.estimate_s` that is added to a job's time limit.

It allows for repeated sessions and stalled agents.
"""


@dataclass(frozen=True)
class JobOutcome:
    """The way in which one attempt at a job ended."""

    kind: Literal["done", "refused", "error"]
    """A "refused" job has invalid input and is not retried. An "error" is a platform error."""
    message: str = ""
    result: JobResult | None = None
    """The job's result, which is required if `kind` is "done"."""
    cause: RetryCause = "error"
    postponement: timedelta | None = None
    """The retry delay for a job that cannot start or has no disk space.

    Those conditions can last for hours, so a postponement does not count as a failure.
    """
    manifests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each checksum manifest written after the task ended, by job directory."""


def compute_time_limit(job: Job) -> timedelta:
    """Return the maximum duration of one attempt at `job`."""
    return MAX_RUN_TIMES[job.kind] + timedelta(seconds=TIME_LIMIT_ESTIMATE_FACTOR * job.estimate_s)


def find_next_job_id(
    tx: Transaction,
    kinds: Collection[JobKind],
    has_gpu: bool,
    rounds: Collection[str] | None = None,
) -> int | None:
    """Return the id of the next job of `kinds` that can start, or None if there is none.

    If `rounds` is not None, only the jobs of those rounds are considered.
    """
    if rounds is not None and not rounds:
        return None

    def can_start(job: OpenJob) -> bool:
        has_capacity = (has_gpu or not job.needs_gpu) and (rounds is None or job.round_id in rounds)
        return has_capacity and job.can_start and job.not_before <= tx.now

    # Jobs that cannot start are filtered out first, so that they do not use their team's fair
    # share.
    jobs = [
        job for job in list_open_jobs(tx, kinds) if job.state is JobState.RUNNING or can_start(job)
    ]
    return next((job.id for job in order_waiting_jobs(tx, jobs)), None)


def claim_job(
    tx: Transaction,
    worker: WorkerSettings,
    kinds: Collection[JobKind],
    gpu: str | None = None,
    rounds: Collection[str] | None = None,
) -> Job | None:
    """Lease the next job of `kinds` to `worker`, and return it. Return None if there is none.

    `gpu` is the id of the GPU to assign to the job. If it is None, jobs that need a GPU are
    skipped. If `rounds` is not None, only the jobs of those rounds are considered.
    """
    job_id = find_next_job_id(tx, kinds, gpu is not None, rounds)
    if job_id is None:
        return None
    job = tx.get_row(Job, job_id)
    job.state, job.started_at, job.worker, job.gpu = JobState.RUNNING, tx.now, worker.name, gpu
    job.lease, job.lease_until = secrets.token_hex(12), tx.now + timedelta(seconds=worker.lease_s)
    pipeline.handle_job_started(job)
    return job


def get_leased_jobs(tx: Transaction, leases: Collection[str]) -> dict[str | None, Job]:
    """Return the jobs of the valid `leases`, by lease. The holder of any other lease must stop."""
    return {job.lease: job for job in tx.db.scalars(select(Job).where(Job.lease.in_(leases)))}


def renew_lease(
    tx: Transaction,
    job: Job,
    lease_s: float,
    recorded_count: int,
    metric_totals: Mapping[str, float] | None,
) -> None:
    """Extend the lease of `job` to `lease_s` seconds from now, and store its progress.

    `recorded_count` is the number of samples that the job has recorded. `metric_totals` holds the
    Prometheus counter totals of the current attempt.
    """
    job.lease_until = tx.now + timedelta(seconds=lease_s)
    if recorded_count > job.done:
        job.done, job.failures = recorded_count, 0
    counters.record_job_totals(tx, job, metric_totals)


def finish_job(tx: Transaction, lease: str, outcome: JobOutcome) -> None:
    """Apply `outcome` to the job with `lease`. A repeated or late call has no effect."""
    job = _find_job_by_lease(tx, lease)
    if job is None:
        return
    # PostgreSQL cannot store NUL characters, and an error message can contain any text.
    message = outcome.message.encode(errors="replace").decode().replace("\0", "")
    checksums.record_manifests(tx.db, outcome.manifests)
    if outcome.kind == "done":
        assert outcome.result, "An outcome of kind 'done' must have a result."
        checksums.record_manifests(tx.db, outcome.result.manifests)
        pipeline.handle_job_done(tx, job, outcome.result)
    elif outcome.kind == "refused":
        pipeline.handle_job_refused(tx, job, message)
    else:
        _retry_job(tx, job, message, outcome.cause, outcome.postponement)


def release_jobs(tx: Transaction, worker: str, error: str | None) -> None:
    """Requeue the running jobs of `worker`.

    `error` is None for a clean shutdown. After a crash it is the reason, and each job counts one
    failure.
    """
    for job in tx.db.scalars(select(Job).filter_by(worker=worker, state=JobState.RUNNING)).all():
        if error:
            _retry_job(tx, job, error, "lost_worker")
        else:
            _requeue_job(tx, job, timedelta())


def enforce_time_limits(tx: Transaction) -> None:
    """Retry jobs whose lease or time limit has expired, and fail those queued for too long."""
    for job in tx.db.scalars(select(Job).filter_by(state=JobState.RUNNING)).all():
        limit = compute_time_limit(job)
        if job.lease_until and job.lease_until < tx.now:
            _retry_job(
                tx, job, f"The worker {job.worker} stopped renewing its lease.", "lost_worker"
            )
        elif job.lease and job.started_at and job.started_at + limit < tx.now:
            error = f"The {job.kind} job ran for longer than its limit of {limit}."
            _retry_job(tx, job, error, "time_limit")
    stale_jobs = select(Job).where(
        Job.state == JobState.WAITING, Job.not_before < tx.now - MAX_QUEUE_TIME
    )
    for job in tx.db.scalars(stale_jobs).all():
        if job.state is JobState.WAITING:
            pipeline.handle_job_abandoned(
                tx, job, f"No worker claimed the job in {MAX_QUEUE_TIME.days} days."
            )


def _find_job_by_lease(tx: Transaction, lease: str) -> Job | None:
    return tx.db.scalar(select(Job).filter_by(lease=lease))


def _retry_job(
    tx: Transaction, job: Job, error: str, cause: RetryCause, postponement: timedelta | None = None
) -> None:
    if job.state is not JobState.RUNNING:
        return  # The failure of another job of the same submission has cancelled this job.
    counters.count_platform_fault(tx, cause)
    job.error = error
    if postponement:
        _requeue_job(tx, job, postponement)
        return
    job.failures += 1
    if job.failures >= MAX_FAILURES:
        pipeline.handle_job_abandoned(tx, job, error)
    else:
        _requeue_job(
            tx, job, INITIAL_RETRY_DELAY * 2 ** (job.failures - 1) * (cause != "lost_worker")
        )


def _requeue_job(tx: Transaction, job: Job, delay: timedelta) -> None:
    job.state, job.not_before = JobState.WAITING, tx.now + delay
    job.lease = job.lease_until = None
