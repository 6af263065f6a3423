"""This module reports the server's current state as Prometheus gauges.

Labels contain enum values or hardware names, never teams or rounds.
"""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from sqlalchemy import ColumnElement, func, select, text

from duplex_sim.errors import PlatformError
from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind, JobState, SubmissionState
from orchestrator.server.queue.scheduler import list_open_jobs
from orchestrator.server.services.queue_status import WorkerView, list_worker_views
from orchestrator.server.store import Transaction
from orchestrator.server.store.files import FileStorage
from orchestrator.server.store.identity import MARKER_KEY
from orchestrator.server.store.tables import Job, Round, Submission
from orchestrator.telemetry.background_poller import BackgroundPoller

VERSION = version("duplex-arena")

STORAGE_USAGE_INTERVAL_S = 3600
"""The interval between measurements of storage usage, each of which lists every recording."""

_DATABASE_SIZE_QUERIES = {
    "postgresql": "SELECT pg_database_size(current_database())",
    "sqlite": "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()",
}


def collect_public_metrics(tx: Transaction) -> Iterator[Metric]:
    """Yield the public metrics, which do not depend on any submission to a hidden round."""
    yield from _collect_server_info(is_withheld=True)
    public_round_ids = select(Round.id).where(
        Round.stored_spec["visibility"].as_string() == "public"
    )
    yield from _collect_queue_metrics(tx, Job.round_id.in_(public_round_ids))


def collect_ops_metrics(tx: Transaction) -> Iterator[Metric]:
    """Yield all metrics, including those that reflect hidden rounds."""
    yield from _collect_server_info(is_withheld=False)
    yield from _collect_queue_metrics(tx)
    yield from _collect_job_metrics(tx)
    yield from _collect_worker_metrics(list_worker_views(tx))
    yield from _collect_storage_metrics(tx)


def _collect_server_info(is_withheld: bool) -> Iterator[Metric]:
    """Yield the server's version and `is_withheld`, which is true if only public metrics follow."""
    yield _create_labelled_gauge(
        "version", "arena_build_info", "The server's version.", {VERSION: 1}
    )
    yield GaugeMetricFamily(
        "arena_metrics_withheld",
        "1 if only the queue of public rounds is reported. Send an ops token for all metrics.",
        is_withheld,
    )


def _collect_queue_metrics(tx: Transaction, *conditions: ColumnElement[bool]) -> Iterator[Metric]:
    depths: dict[str, float] = dict.fromkeys(JobKind, 0)
    ages_s = depths.copy()
    by_kind = select(Job.kind, func.count(), func.min(Job.not_before)).group_by(Job.kind)
    waiting_jobs = by_kind.where(Job.state == JobState.WAITING, *conditions)
    for kind, depth, oldest_ready_at in tx.db.execute(waiting_jobs):
        depths[kind], ages_s[kind] = depth, max(0.0, (tx.now - oldest_ready_at).total_seconds())
    yield _create_labelled_gauge("kind", "arena_queue_depth", "Jobs that are waiting.", depths)
    yield _create_labelled_gauge(
        "kind", "arena_queue_age_seconds", "Time since the oldest waiting job became ready.", ages_s
    )


def _collect_job_metrics(tx: Transaction) -> Iterator[Metric]:
    by_state = select(Submission.state, func.count()).group_by(Submission.state)
    submission_counts = dict.fromkeys(SubmissionState, 0) | dict(tx.db.execute(by_state).all())
    yield _create_labelled_gauge(
        "state", "arena_runs", "Submissions by state. Each is one run.", submission_counts
    )
    by_kind = select(Job.kind, func.count()).where(Job.state == JobState.RUNNING)
    running_counts = dict.fromkeys(JobKind, 0) | dict(
        tx.db.execute(by_kind.group_by(Job.kind)).all()
    )
    yield _create_labelled_gauge(
        "kind", "arena_jobs_running", "Jobs that are running.", running_counts
    )
    yield GaugeMetricFamily(
        "arena_gpu_slots_in_use",
        "Smoke tests and shards that hold a slot.",
        sum(running_counts[kind] for kind in SLOT_JOB_KINDS),
    )
    yield GaugeMetricFamily(
        "arena_backlog_seconds",
        "Slot time that the unfinished smoke tests and shards are estimated to need.",
        sum(job.estimate_remaining_s(tx.now) for job in list_open_jobs(tx, SLOT_JOB_KINDS)),
    )


def _collect_worker_metrics(worker_views: Sequence[WorkerView]) -> Iterator[Metric]:
    live_worker_views = [worker for worker in worker_views if worker.alive]
    states = Counter({"ready": 0, "blocked": 0})
    states.update("blocked" if worker.problem else "ready" for worker in live_worker_views)
    yield _create_labelled_gauge(
        "state", "arena_workers", "Live workers. A blocked worker cannot run images.", states
    )
    yield GaugeMetricFamily(
        "arena_gpu_slots",
        "Slots of ready workers: one per GPU with allocated cores, or --slots without GPUs.",
        sum(worker.slots for worker in live_worker_views if not worker.problem),
    )
    # Two workers of one cluster both report all of its GPUs.
    gpus = {(gpu.host, gpu.id): gpu for worker in live_worker_views for gpu in worker.gpu_use}
    for field, name, help_text in (
        ("utilisation", "arena_gpu_utilization_ratio", "Fraction of time in which a kernel ran."),
        ("memory_used_bytes", "arena_gpu_memory_used_bytes", "GPU memory in use."),
        ("memory_total_bytes", "arena_gpu_memory_total_bytes", "Total GPU memory."),
    ):
        family = GaugeMetricFamily(name, help_text, labels=["host", "gpu"])
        for labels, gpu in gpus.items():
            if (value := getattr(gpu, field)) is not None:
                family.add_metric(labels, value)
        yield family


def _collect_storage_metrics(tx: Transaction) -> Iterator[Metric]:
    store = tx.store
    usage_poller, reachability_poller = _get_storage_pollers(store.files)
    used_bytes = (usage_poller.get_latest() or {}) | {
        "database": tx.db.scalar(text(_DATABASE_SIZE_QUERIES[store.engine.name]))
    }
    yield _create_labelled_gauge(
        "kind",
        "arena_storage_used_bytes",
        "Size of the files (measured hourly) and the database.",
        used_bytes,
    )
    if (is_up := reachability_poller.get_latest()) is not None:
        yield GaugeMetricFamily("arena_storage_up", "1 if the storage is reachable.", is_up)
    disk = shutil.disk_usage(store.data_directory)
    yield GaugeMetricFamily(
        "arena_disk_size_bytes", "Size of the data directory's disk.", disk.total
    )
    yield GaugeMetricFamily(
        "arena_disk_free_bytes", "Free space on the data directory's disk.", disk.free
    )
    yield GaugeMetricFamily(
        "arena_disk_reserved_bytes",
        "Free space below which uploads are rejected.",
        0 if store.bucket else store.settings.min_free_bytes,
    )


@lru_cache(maxsize=1)
def _get_storage_pollers(
    files: FileStorage,
) -> tuple[BackgroundPoller[dict[str, int]], BackgroundPoller[bool]]:
    """Return the cached background pollers for storage usage and storage reachability."""

    def is_reachable() -> bool:
        try:
            files.get_size(MARKER_KEY)
        except PlatformError, OSError:
            return False
        return True

    return (
        BackgroundPoller("The storage usage", files.compute_usage, STORAGE_USAGE_INTERVAL_S),
        BackgroundPoller("The storage reachability", is_reachable, 0),
    )


def _create_labelled_gauge(
    label: str, name: str, help_text: str, values: Mapping[Any, float]
) -> Metric:
    """Return the gauge `name` with one sample for each item of `values`.

    The item's key is the value of the label named `label`.
    """
    family = GaugeMetricFamily(name, help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
