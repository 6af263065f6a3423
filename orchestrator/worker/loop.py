"""The worker loop, which claims jobs, renews their leases and stores their outcomes."""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from duplex_sim.errors import ArenaError
from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services import uploads
from orchestrator.server.store import Store, Transaction, tables
from orchestrator.server.store.database import TRANSIENT_DATABASE_ERRORS, convert_database_errors
from orchestrator.telemetry.gpu_metrics import GpuPoller
from orchestrator.worker.docker.executor import DockerExecutor
from orchestrator.worker.executor import Executor
from orchestrator.worker.slots import JobHandle, Slot, lock_worker_name
from orchestrator.worker.task_factory import create_task
from orchestrator.worker.task_process import start_forkserver

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.25
"""The maximum delay before an idle worker claims a new job. A job's end is detected at once."""
HEARTBEAT_INTERVAL_S = 1.0
"""The time between lease renewals, and so the maximum delay before a cancelled job is stopped."""
MAINTENANCE_INTERVAL_S = 5.0
"""The time between garbage collections, which also check the container engine.

It is at most the first retry delay, so that a job uses few attempts during an engine outage.
"""
UPLOAD_EXPIRY_INTERVAL_S = 60.0
"""The time between deletions of expired uploads.

It is long because each deletion lists all uploads, which is slow in a bucket.
"""


class Worker:
    """Claims jobs from the queue and runs them with a Docker or Kubernetes executor."""

    def __init__(self, store: Store, settings: WorkerSettings) -> None:
        self._store = store
        self._settings = settings
        self._name_lock = lock_worker_name(store.data_directory, settings.name)
        self._executor = _create_executor(store, settings)
        self._gpu_poller = GpuPoller(settings.gpus)
        self._blocking_problem: str | None = "The worker is starting."
        self._renewed_at = -math.inf
        self._maintenance_due = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Run jobs until `stop` is set, and then return the unfinished jobs to the queue."""
        with convert_database_errors(), self._store.begin_write() as tx:
            # This process holds the lock on the worker's name, so the previous holder of these jobs
            # has exited.
            leases.release_jobs(tx, self._settings.name, "The worker was restarted.")
        threading.Thread(
            target=self._run_maintenance, args=(stop,), name="maintenance", daemon=True
        ).start()
        try:
            start_forkserver(Path(self._name_lock.lock_file).with_suffix(".sockets"))
            while not stop.is_set():
                try:
                    self._send_heartbeat()
                    for slot in self._executor.job_slots:
                        self._collect_outcome(slot)
                    self._claim_jobs()
                except Exception as error:
                    # A restarting database or engine must not end the worker.
                    log.warning(
                        "The worker loop failed and will retry: %s",
                        error,
                        exc_info=_is_unexpected(error),
                    )
                    stop.wait(HEARTBEAT_INTERVAL_S)
                _wait_for_jobs([slot.handle for slot in self._executor.job_slots if slot.handle])
        finally:
            self._shut_down()

    def _send_heartbeat(self) -> None:
        """Renew the leases if that is due, and stop each job whose lease has been revoked."""
        lease_s, started_at = self._settings.lease_s, time.monotonic()
        if started_at - self._renewed_at < HEARTBEAT_INTERVAL_S:
            return
        busy_slots = [slot for slot in self._executor.job_slots if slot.handle]
        with self._store.begin_write() as tx:
            valid_leases = self._renew_leases(tx, busy_slots)
            self._publish_status(tx, timedelta(seconds=lease_s))
            leases.enforce_time_limits(tx)
        self._renewed_at = started_at
        for slot in busy_slots:
            if slot.handle and slot.lease in valid_leases:
                slot.handle.extend_deadline(started_at + lease_s)
            elif slot.handle:
                slot.handle.stop()

    def _renew_leases(self, tx: Transaction, job_slots: Sequence[Slot]) -> Collection[str | None]:
        """Renew the leases of `job_slots` with one query, and return those that are still valid."""
        jobs, name = (
            leases.get_leased_jobs(tx, [slot.lease for slot in job_slots]),
            self._settings.name,
        )
        for lease, handle in ((slot.lease, slot.handle) for slot in job_slots if slot.handle):
            # The image is recorded whatever the outcome, so that a failed job's image is evicted
            # too.
            if handle.image_id:
                tx.db.merge(
                    tables.LoadedImage(worker=name, image_id=handle.image_id, used_at=tx.now)
                )
            if job := jobs.get(lease):
                job.gpu = handle.gpu
                leases.renew_lease(
                    tx, job, self._settings.lease_s, handle.recorded_count, handle.metric_totals
                )
        return jobs.keys()

    def _publish_status(self, tx: Transaction, valid_for: timedelta) -> None:
        """Write this worker's status to the database."""
        tx.db.merge(
            tables.Worker(
                name=self._settings.name,
                gpus=self._executor.gpus,
                gpu_readings=self._gpu_poller.get_latest(),
                slots=self._executor.agent_capacity,
                problem=self._blocking_problem,
                alive_until=tx.now + valid_for,
            )
        )

    def _collect_outcome(self, slot: Slot) -> None:
        """Store the outcome of the job in `slot`, if the job has ended.

        The slot stays occupied until the outcome is stored, so a failed update is retried.
        """
        if slot.handle is None or (outcome := slot.handle.poll()) is None:
            return
        task = slot.handle.task
        try:
            self._store_outcome(slot, outcome)
        except TRANSIENT_DATABASE_ERRORS:
            raise
        except Exception as error:
            # Storing this outcome would fail on every retry and block all other slots.
            log.exception("The outcome of job %d cannot be stored.", task.job_id)
            outcome = JobOutcome("error", f"The job's outcome cannot be stored: {error!r}")
            self._store_outcome(slot, outcome)
        log_arguments = task.kind, task.display_name, outcome.kind, outcome.message
        log.info("%s of %s: %s %s", *log_arguments, extra=task.log_fields)
        if outcome.kind == "error" and task.kind in SLOT_JOB_KINDS:
            slot.orphan_owner = task.owner
            self._maintenance_due.set()
        slot.handle = None

    def _store_outcome(self, slot: Slot, outcome: JobOutcome) -> None:
        with self._store.begin_write() as tx:
            self._renew_leases(tx, [slot])
            leases.finish_job(tx, slot.lease, outcome)

    def _claim_jobs(self) -> None:
        exhausted_kinds: set[tuple[JobKind, ...]] = set()
        for slot in self._executor.iter_free_slots():
            is_usable = not (slot.needs_engine and self._blocking_problem)
            if is_usable and slot.kinds not in exhausted_kinds and not self._fill_slot(slot):
                exhausted_kinds.add(slot.kinds)
            # Claiming jobs for a large cluster can take longer than the heartbeat interval.
            self._send_heartbeat()

    def _fill_slot(self, slot: Slot) -> bool:
        """Claim and start a job for `slot`, and return whether there was one."""
        # A read-only check comes first, so that an idle worker does not take the write lock.
        with self._store.begin_read() as tx:
            rounds = (
                self._executor.list_schedulable_rounds(tx) if slot.kinds == SLOT_JOB_KINDS else None
            )
            if leases.find_next_job_id(tx, slot.kinds, slot.gpu is not None, rounds) is None:
                return False
        # The pairing is verified because a data volume can be unmounted or replaced. A bucket is
        # not verified here, because that request could delay the heartbeat.
        if not self._store.bucket:
            self._store.verify_pairing()
        with self._store.begin_write() as tx:
            deadline = time.monotonic() + self._settings.lease_s
            job = leases.claim_job(tx, self._settings, slot.kinds, slot.gpu, rounds)
            if job is None or job.lease is None:
                return False
            task = create_task(tx, job, self._executor.image_store)
        try:
            if slot.owner_file:
                slot.owner_file.write_text(task.owner)
            slot.lease, slot.handle = job.lease, self._executor.start_task(task, deadline)
        except (OSError, EOFError) as error:
            with self._store.begin_write() as tx:
                leases.finish_job(tx, job.lease, task.classify_error(error))
        return True

    def _run_maintenance(self, stop: threading.Event) -> None:
        """Collect garbage and expire uploads until `stop` is set.

        This runs in its own thread, so that a slow engine cannot delay the heartbeat.
        """
        last_upload_cleanup_at = -math.inf
        while not stop.is_set():
            self._maintenance_due.clear()
            problem: str | None = "The worker cannot reach its container engine or its database."
            with _log_and_suppress("Garbage collection failed"):
                # Running jobs remove their own containers, after they have stored the logs.
                active_owners = [
                    handle.task.owner
                    for slot in self._executor.job_slots
                    if (handle := slot.handle)
                ]
                executor_problem = self._executor.collect_garbage(active_owners)
                if executor_problem is None:
                    self._remove_orphaned_containers()
                problem = executor_problem
            if problem and problem != self._blocking_problem:
                log.warning("Submissions will stay queued. %s", problem)
            self._blocking_problem = problem
            if time.monotonic() - last_upload_cleanup_at >= UPLOAD_EXPIRY_INTERVAL_S:
                last_upload_cleanup_at = time.monotonic()
                with _log_and_suppress("Expired uploads cannot be removed"):
                    uploads.delete_expired_uploads(self._store)
            self._maintenance_due.wait(MAINTENANCE_INTERVAL_S)

    def _remove_orphaned_containers(self) -> None:
        for slot in self._executor.job_slots:
            if owner := slot.orphan_owner:
                self._executor.remove_containers(owner)
                slot.orphan_owner = None

    def _shut_down(self) -> None:
        busy_slots = [(slot, slot.handle) for slot in self._executor.job_slots if slot.handle]
        for _, handle in busy_slots:
            handle.stop()
        for slot, handle in busy_slots:
            while (outcome := handle.poll()) is None:
                _wait_for_jobs([handle])
            if outcome.kind != "error":
                with _log_and_suppress(
                    "The outcome of a finished job was not stored, so the job will run again"
                ):
                    self._collect_outcome(slot)
            elif handle.task.kind in SLOT_JOB_KINDS:
                slot.orphan_owner = handle.task.owner
        with _log_and_suppress("Some containers may remain until a worker starts again"):
            self._remove_orphaned_containers()
        with (
            _log_and_suppress("The jobs will be requeued when their leases expire"),
            self._store.begin_write() as tx,
        ):
            self._renew_leases(tx, self._executor.job_slots)
            leases.release_jobs(tx, self._settings.name, None)
            self._publish_status(tx, timedelta())
        self._executor.close()
        self._name_lock.release()


def _create_executor(store: Store, settings: WorkerSettings) -> Executor:
    if settings.cluster is None:
        return DockerExecutor(store, settings)
    # The Kubernetes client is slow to import.
    from orchestrator.worker.kubernetes.executor import KubernetesExecutor

    return KubernetesExecutor(store, settings.cluster)


def _wait_for_jobs(handles: Sequence[JobHandle]) -> None:
    wait([handle.sentinel for handle in handles if handle.sentinel is not None], POLL_INTERVAL_S)


@contextmanager
def _log_and_suppress(consequence: str) -> Iterator[None]:
    """Suppress any exception in the block, and log it after the text `consequence`."""
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", consequence, error, exc_info=_is_unexpected(error))


def _is_unexpected(error: Exception) -> bool:
    return not isinstance(error, ArenaError | OSError | SQLAlchemyError)
