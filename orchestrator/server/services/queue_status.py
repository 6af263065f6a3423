"""This module builds the queue status for operators, which has no scores, logs or audio."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import joinedload

from orchestrator.sandboxes.kubernetes.labels import format_agent_pod_prefix
from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Job, Worker
from orchestrator.telemetry.gpu_metrics import GpuReading

MAX_LISTED_JOBS = 200


class GpuView(BaseModel):
    """The state of one GPU. Unknown values are null."""

    id: str
    host: str
    job_id: int | None
    model: str | None = None
    utilisation: float | None = None
    """The utilisation is a fraction from 0 to 1."""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


class WorkerView(BaseModel):
    """The state of a worker and its GPUs."""

    name: str
    gpus: list[str]
    gpu_use: list[GpuView]
    """The current job and the latest measurements of each GPU."""
    slots: int
    alive: bool
    problem: str | None
    """The reason why the worker cannot run images, or null if it can."""


class JobView(BaseModel, from_attributes=True):
    """A job as the API returns it to ops."""

    id: int
    kind: JobKind
    state: JobState
    round_id: str
    submission_id: int | None
    team: str | None = None
    shard: int
    """The zero-based index of the job's shard, out of `shards`."""
    shards: int
    done: int
    """The number of completed work items, out of `total`."""
    total: int
    worker: str | None
    gpu: str | None
    failures: int
    error: str | None
    not_before: datetime
    started_at: datetime | None
    finished_at: datetime | None


class QueueOverview(BaseModel):
    """The workers, the job counts by state, and the current and recent jobs."""

    workers: list[WorkerView]
    counts: dict[JobState, int]
    running: list[JobView]
    waiting: list[JobView]
    """Only the oldest waiting jobs are listed."""
    finished: list[JobView]
    """Only the most recently finished jobs are listed."""


def get_queue_overview(tx: Transaction) -> QueueOverview:
    jobs = select(Job).options(joinedload(Job.submission))
    counts = tx.db.execute(select(Job.state, func.count()).group_by(Job.state))
    queries = {
        "running": jobs.filter_by(state=JobState.RUNNING).order_by(Job.id),
        "waiting": jobs.filter_by(state=JobState.WAITING).order_by(Job.id).limit(MAX_LISTED_JOBS),
        "finished": jobs.where(Job.finished_at.is_not(None))
        .order_by(Job.finished_at.desc(), Job.id.desc())
        .limit(MAX_LISTED_JOBS),
    }
    return QueueOverview(
        workers=list_worker_views(tx),
        counts=dict.fromkeys(JobState, 0) | dict(counts.all()),
        **{
            name: [_build_job_view(job) for job in tx.db.scalars(query)]
            for name, query in queries.items()
        },
    )


def list_worker_views(tx: Transaction) -> list[WorkerView]:
    running_jobs = tx.db.scalars(select(Job).filter_by(state=JobState.RUNNING)).all()
    return [
        WorkerView(
            name=worker.name,
            gpus=worker.gpus,
            gpu_use=_list_gpu_views(worker, running_jobs) if worker.alive_until > tx.now else [],
            slots=worker.slots,
            alive=worker.alive_until > tx.now,
            problem=worker.problem,
        )
        for worker in tx.db.scalars(select(Worker).order_by(Worker.name))
    ]


def _list_gpu_views(worker: Worker, running_jobs: Sequence[Job]) -> list[GpuView]:
    readings = [GpuReading.model_validate(reading) for reading in worker.gpu_readings or ()]
    jobs = [job for job in running_jobs if job.worker == worker.name and job.gpu]
    iter_gpus = _iter_cluster_gpus if any(reading.host for reading in readings) else _iter_slot_gpus
    return list(iter_gpus(worker, readings, jobs))


def _iter_cluster_gpus(
    worker: Worker, readings: Sequence[GpuReading], jobs: Sequence[Job]
) -> Iterator[GpuView]:
    """Yield a cluster's GPUs. Only DCGM reports which GPU Kubernetes assigned to a job."""
    job_ids_by_prefix = {format_agent_pod_prefix(job.id): job.id for job in jobs}
    for reading in readings:
        pod = reading.pod or ""
        job_id = next(
            (job_ids_by_prefix[prefix] for prefix in job_ids_by_prefix if pod.startswith(prefix)),
            None,
        )
        yield _build_gpu_view(reading.uuid, reading.host or worker.name, job_id, reading)


def _iter_slot_gpus(
    worker: Worker, readings: Sequence[GpuReading], jobs: Sequence[Job]
) -> Iterator[GpuView]:
    """Yield one GPU for each slot of `worker`.

    In a cluster, a slot is named after its node, so several slots can have the same name.
    """
    readings_by_id = {
        name: reading for reading in readings for name in (reading.uuid, reading.index)
    }
    job_ids_by_gpu = defaultdict(list)
    for job in jobs:
        job_ids_by_gpu[job.gpu].append(job.id)
    for gpu in worker.gpus:
        job_id = job_ids_by_gpu[gpu].pop() if job_ids_by_gpu[gpu] else None
        yield _build_gpu_view(gpu, worker.name, job_id, readings_by_id.get(gpu))


def _build_gpu_view(gpu: str, host: str, job_id: int | None, reading: GpuReading | None) -> GpuView:
    measurements = reading.model_dump() if reading else {}
    return GpuView.model_validate(measurements | {"id": gpu, "host": host, "job_id": job_id})


def _build_job_view(job: Job) -> JobView:
    view = JobView.model_validate(job)
    if job.submission and job.submission.team:
        view.team = job.submission.team.name
    return view
