"""This module orders waiting jobs fairly, and estimates queue positions and waiting times."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from sqlalchemy import func, select

from orchestrator.server.model.enums import OPEN_JOB_STATES, SLOT_JOB_KINDS, JobKind, JobState
from orchestrator.server.model.specs import RoundResources
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.tables import Job, Round, Team, Worker

POSITION_CACHE_TTL_S = 2


class OpenJob(NamedTuple):
    """The scheduling fields of a job that is waiting or running."""

    id: int
    kind: JobKind
    state: JobState
    team_id: int | None
    submission_id: int | None
    needs_gpu: bool
    not_before: datetime
    """The earliest time at which the job may start."""
    estimate_s: float
    """The estimated duration of the whole job."""
    done: int
    """The number of completed work items, out of `total`."""
    total: int
    started_at: datetime | None
    round_id: str
    has_dataset: bool
    """Whether the dataset of the job's round has passed its check."""

    @property
    def can_start(self) -> bool:
        """Whether the round's dataset is ready, or the job's kind does not need it."""
        return self.has_dataset or self.kind not in SLOT_JOB_KINDS

    def estimate_remaining_s(self, now: datetime) -> float:
        """Return the estimated number of seconds that the job still needs at the time `now`."""
        if self.state is JobState.RUNNING and self.started_at:
            # Elapsed time is used instead of progress. Otherwise the estimates of other teams would
            # reveal the progress of a hidden round.
            return max(0.0, self.estimate_s - (now - self.started_at).total_seconds())
        return self.estimate_s * (1 - self.done / max(1, self.total))


class QueuePosition(BaseModel):
    """The queue position of a submission, with its estimated wait and the reason for it."""

    position: int | None = None
    """1 for the submission that starts next. Round-robin scheduling can increase the value."""
    wait_s: float | None = None
    reason: str


_position_cache: WeakKeyDictionary[Store, tuple[object, dict[int | None, QueuePosition]]] = (
    WeakKeyDictionary()
)


def sort_jobs_fairly(
    jobs: Sequence[OpenJob], last_served: Mapping[int | None, float]
) -> list[OpenJob]:
    """Return the waiting jobs in round-robin order by team, however many each team has queued.

    Smoke tests come first, because they are short and tell a team whether its image works.
    `last_served` maps team ids to the timestamp at which their latest job started.
    """
    job_counts = Counter(job.team_id for job in jobs if job.state is JobState.RUNNING)
    waiting_jobs = [job for job in jobs if job.state is JobState.WAITING]
    sort_keys = {}
    for job in sorted(waiting_jobs, key=lambda job: (job.kind is not JobKind.SMOKE, job.id)):
        last_started_at = last_served.get(job.team_id, 0.0)
        sort_keys[job] = (
            job.kind is not JobKind.SMOKE,
            job_counts[job.team_id],
            last_started_at,
            job.id,
        )
        job_counts[job.team_id] += 1
    return sorted(waiting_jobs, key=sort_keys.__getitem__)


def list_open_jobs(tx: Transaction, kinds: Collection[JobKind]) -> list[OpenJob]:
    """Return the waiting and running jobs of `kinds`, ordered by id."""
    columns = [getattr(Job, name) for name in OpenJob._fields[:-1]]
    query = select(*columns, Round.dataset.is_not(None)).join(Job.round).order_by(Job.id)
    return [
        OpenJob._make(row)
        for row in tx.db.execute(query.where(Job.state.in_(OPEN_JOB_STATES), Job.kind.in_(kinds)))
    ]


def order_waiting_jobs(tx: Transaction, jobs: Sequence[OpenJob]) -> list[OpenJob]:
    """Return the waiting jobs among `jobs` in the order in which they should start."""
    if not any(job.state is JobState.WAITING for job in jobs):
        return []
    # The subquery needs one index seek per team, whereas GROUP BY would scan all past jobs.
    latest_start = select(func.max(Job.started_at))
    team_starts = select(Team.id, latest_start.where(Job.team_id == Team.id).scalar_subquery())
    # Baseline submissions belong to no team, so their key is None.
    baseline_start = None, tx.db.scalar(latest_start.where(Job.team_id.is_(None)))
    latest_starts = (*tx.db.execute(team_starts), baseline_start)
    return sort_jobs_fairly(
        jobs,
        {team_id: started_at.timestamp() for team_id, started_at in latest_starts if started_at},
    )


def get_resources_by_round(tx: Transaction) -> dict[str, RoundResources]:
    """Return the resources of each round by round id, without loading the rest of its spec."""
    rounds = tx.db.execute(select(Round.id, Round.stored_spec["resources"]))
    return {round_id: RoundResources.model_validate(resources) for round_id, resources in rounds}


def list_live_workers(tx: Transaction) -> Sequence[Worker]:
    live_workers = select(Worker).where(Worker.alive_until > tx.now)
    return tx.db.scalars(live_workers.order_by(Worker.name)).all()


def estimate_queue_positions(tx: Transaction) -> dict[int | None, QueuePosition]:
    """Return the queue position of each waiting submission with no running job, by its id.

    Every waiting team polls each second, so the result is cached briefly while the queue and the
    workers are unchanged.
    """
    workers = list_live_workers(tx)
    queue_summary = select(Job.state, func.count(), func.sum(Job.id), func.max(Job.not_before))
    cache_key = (
        tx.now.timestamp() // POSITION_CACHE_TTL_S,
        set(tx.db.execute(queue_summary.where(Job.state.in_(OPEN_JOB_STATES)).group_by(Job.state))),
        [(worker.slots, worker.gpus, worker.problem) for worker in workers],
    )
    cached = _position_cache.get(tx.store)
    if cached is None or cached[0] != cache_key:
        cached = _position_cache[tx.store] = cache_key, _compute_queue_positions(tx, workers)
    return cached[1]


def _compute_queue_positions(
    tx: Transaction, workers: Sequence[Worker]
) -> dict[int | None, QueuePosition]:
    jobs = list_open_jobs(tx, list(JobKind))
    runnable_jobs = [job for job in jobs if job.kind in SLOT_JOB_KINDS and job.can_start]
    start_estimates = _simulate_queue(tx, runnable_jobs, workers)
    running_submission_ids = {job.submission_id for job in jobs if job.state is JobState.RUNNING}
    positions = {}
    for job in jobs:
        if job.submission_id not in running_submission_ids and job.submission_id not in positions:
            blocker = _find_blocker(tx, job, workers)
            estimate = start_estimates.get(job.submission_id)
            positions[job.submission_id] = QueuePosition(
                position=estimate.position if estimate else None,
                wait_s=round(estimate.wait_s) if estimate and not blocker else None,
                reason=blocker
                or ("Waiting for a free slot." if estimate else "Waiting for a worker."),
            )
    return positions


@dataclass(frozen=True)
class _StartEstimate:
    position: int
    wait_s: float


def _simulate_queue(
    tx: Transaction, jobs: Sequence[OpenJob], workers: Sequence[Worker]
) -> dict[int | None, _StartEstimate]:
    """Simulate the queue on the available slots, and return start estimates by submission id."""
    running_jobs = [job for job in jobs if job.state is JobState.RUNNING]
    slot_count = max(1, sum(worker.slots for worker in workers if not worker.problem))
    slot_wait_times_s = sorted(
        [job.estimate_remaining_s(tx.now) for job in running_jobs]
        + [0.0] * (slot_count - len(running_jobs))
    )
    running_submission_ids = {job.submission_id for job in running_jobs}
    has_gpus = any(worker.gpus for worker in workers if not worker.problem)
    estimates: dict[int | None, _StartEstimate] = {}
    for job in order_waiting_jobs(tx, jobs):
        if job.submission_id not in running_submission_ids:
            estimates.setdefault(
                job.submission_id, _StartEstimate(len(estimates) + 1, slot_wait_times_s[0])
            )
        if has_gpus or not job.needs_gpu:
            job_end_s = slot_wait_times_s[0] + job.estimate_remaining_s(tx.now)
            heapq.heapreplace(slot_wait_times_s, job_end_s)
    return estimates


def is_blocked_by_platform(tx: Transaction, submission_id: int) -> bool:
    """Return whether a platform problem, rather than the wait for a slot, delays a submission."""
    jobs = [job for job in list_open_jobs(tx, list(JobKind)) if job.submission_id == submission_id]
    workers = list_live_workers(tx)
    is_idle = all(job.state is JobState.WAITING for job in jobs)
    return is_idle and any(_find_blocker(tx, job, workers) for job in jobs)


def _find_blocker(tx: Transaction, job: OpenJob, workers: Sequence[Worker]) -> str | None:
    """Return the reason why `job` cannot start even in a free slot, or None if it can."""
    healthy_workers = [worker for worker in workers if not worker.problem]
    if not workers:
        return "No worker is running."
    if not healthy_workers and job.kind is not JobKind.SCORE:
        return f"No worker can run images. {workers[0].problem}"
    if job.needs_gpu and not any(worker.gpus for worker in healthy_workers):
        return "The round asks for a GPU, and no worker has one."
    if not job.can_start:
        return "The round's dataset has not passed its check yet."
    if job.not_before > tx.now:
        return "A platform error occurred. The job will be retried shortly, at no cost to you."
    return None
