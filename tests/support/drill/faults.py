"""Fault injection. A fault waits for work in progress, and counts only if it affected that work."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path
from typing import Any

from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind
from tests.support.drill.environment import DrillEnvironment, ServiceProcess
from tests.support.drill.plan import DrillPlan, PlannedKill, PlannedOutage

POLL_INTERVAL_S = 0.1
EFFECT_TIMEOUT_S = 15
"""The maximum time by which a disk outage is extended while no job has failed.

After that time, the outage ends and is repeated.
"""
HTTP_UNAVAILABLE, HTTP_PAYMENT_REQUIRED = 503, 402
"""A scoring job retries after HTTP status 503, and fails on 402."""

UNFINISHED_UPLOADS_QUERY = "SELECT id FROM uploads WHERE NOT sealed"
RUNNING_JOBS_QUERY = "SELECT kind, worker, done, started_at FROM jobs WHERE state = 'running'"
FAILED_JOBS_QUERY = "SELECT id, started_at FROM jobs WHERE state = 'waiting' AND error LIKE %s"


class DrillFinishedError(Exception):
    """The drill ended while a fault was waiting."""


@dataclass
class FaultInjector:
    """Injects the faults of `plan` into `environment`, and counts their effects."""

    environment: DrillEnvironment
    plan: DrillPlan
    finished: threading.Event
    log_progress: Callable[[str], None]
    injected_counts: Counter[str] = field(default_factory=Counter)
    ineffective_counts: Counter[str] = field(default_factory=Counter)
    """The number of attempts that affected no work and were repeated, by fault name."""
    recording_inodes: dict[Path, int] = field(default_factory=dict)
    """The inode of each recording that was complete at a kill. A replay would change the inode."""
    uploads_allowed: threading.Event = field(default_factory=threading.Event)
    """Uploads pause while this event is cleared, so that a kill can interrupt them."""

    def __post_init__(self) -> None:
        self.uploads_allowed.set()

    def get_schedules(self) -> dict[str, tuple[Sequence[Any], Callable[[Any], str | None]]]:
        """Return the planned faults and the injection method of each fault type, by name.

        The types run concurrently, so faults overlap. A method returns a description of the effect,
        or None if the fault affected no work.
        """
        plan = self.plan
        return {
            "server kill": (plan.server_kills, self._kill_node),
            "worker kill": (plan.worker_kills, self._kill_node),
            "database crash": (plan.database, self._crash_database),
            "judge outage": (plan.judge, self._break_judge),
            "full disk": (plan.disk, self._fill_disk),
        }

    def inject_faults(self, name: str, started_at: float) -> None:
        faults, inject_fault = self.get_schedules()[name]
        try:
            for fault in faults:
                self._sleep(started_at + fault.at_s - time.monotonic())
                while not (effect := inject_fault(fault)):
                    self.ineffective_counts[name] += 1
                self.injected_counts[name] += 1
                self.log_progress(f"{name}: {effect}")
        except DrillFinishedError:
            pass

    def _kill_node(self, kill: PlannedKill) -> str | None:
        if kill.job_kind is None:
            self.uploads_allowed.clear()
        try:
            node = self._wait_until(lambda: self._list_targets(kill))[0]
            for path in self.environment.data_directory.glob("runs/*/played-*/recordings/*.json"):
                self.recording_inodes.setdefault(path, path.stat().st_ino)
            node.kill(kill.kills_children)
        finally:
            self.uploads_allowed.set()
        try:
            affected_count = self._list_targets(kill).count(node)
            waits_for_takeover = affected_count and kill.job_kind and kill.waits_for_takeover
            if waits_for_takeover:
                self._wait_until(
                    lambda: all(job.worker != node.name for job in self._list_running_jobs())
                )
        finally:
            node.start()
        if not affected_count:
            return None
        return (
            f"{node.name} {'with its children' if kill.kills_children else 'alone'}, "
            f"during {affected_count} {f'{kill.job_kind} jobs' if kill.job_kind else 'uploads'}, "
            "and it restarted "
            f"{'after other workers took over' if waits_for_takeover else 'immediately'}"
        )

    def _list_targets(self, kill: PlannedKill) -> list[ServiceProcess]:
        """Return the node of each job or upload in progress that `kill` is meant to interrupt."""
        environment = self.environment
        if kill.job_kind is None:
            return [
                environment.server
                for _ in environment.database.query_rows(UNFINISHED_UPLOADS_QUERY)
            ]
        return [
            node
            for job in self._list_running_jobs(kill.job_kind)
            for node in ([environment.server] if kill.targets_server else environment.workers)
            # A shard is a target only after it has recorded a sample, which the kill must not lose.
            if job.worker == node.name and (job.done or kill.job_kind is not JobKind.SHARD)
        ]

    def _crash_database(self, outage: PlannedOutage) -> str | None:
        database = self.environment.database
        self._wait_until(lambda: self._list_running_jobs(*SLOT_JOB_KINDS))
        database.run_control_script("crash")
        try:
            self._sleep(outage.length_s)
        finally:
            database.run_control_script("start")
        running_jobs = self._list_running_jobs()
        return (
            f"for {outage.length_s:g} s, during {len(running_jobs)} jobs" if running_jobs else None
        )

    def _break_judge(self, outage: PlannedOutage) -> str | None:
        judge, initial_rejected_count = (
            self.environment.judge,
            self.environment.judge.rejected_count,
        )
        judge.error_status = HTTP_UNAVAILABLE
        try:
            self._wait_until(lambda: judge.rejected_count > initial_rejected_count)
            self._sleep(outage.length_s)
            judge.error_status = HTTP_PAYMENT_REQUIRED
            failed_jobs = self._wait_until(
                lambda: self.environment.database.query_rows(FAILED_JOBS_QUERY, "%out of credit%")
            )
        finally:
            judge.error_status = None
        rejected_count = judge.rejected_count - initial_rejected_count
        return f"it rejected {rejected_count} requests, and {len(failed_jobs)} jobs failed"

    def _fill_disk(self, outage: PlannedOutage) -> str | None:
        disk = self.environment.disk

        def list_failed_jobs() -> set[Any]:
            return set(self.environment.database.query_rows(FAILED_JOBS_QUERY, "%No space left%"))

        self._wait_until(lambda: self._list_running_jobs(JobKind.SHARD))
        earlier_failures, started_at, failed_jobs, elapsed_s = (
            list_failed_jobs(),
            time.monotonic(),
            set(),
            0.0,
        )
        try:
            while elapsed_s < outage.length_s + (0 if failed_jobs else EFFECT_TIMEOUT_S):
                disk.fill_completely()
                self._sleep(POLL_INTERVAL_S)
                failed_jobs |= list_failed_jobs() - earlier_failures
                elapsed_s = time.monotonic() - started_at
        finally:
            disk.clear()
        return (
            f"for {elapsed_s:.0f} s, and {len(failed_jobs)} jobs failed to write"
            if failed_jobs
            else None
        )

    def _list_running_jobs(self, *kinds: JobKind) -> list[Any]:
        """Return the running jobs of `kinds`, or of all kinds if none is given.

        Jobs that started before their node's latest restart are excluded, because their `running`
        state in the database is stale.
        """
        start_times = {node.name: node.started_at for node in self.environment.nodes}
        return [
            job
            for job in self.environment.database.query_rows(RUNNING_JOBS_QUERY)
            if job.kind in (kinds or list(JobKind))
            and job.started_at.replace(tzinfo=UTC) > start_times[job.worker]
        ]

    def _wait_until(self, condition: Callable[[], Any]) -> Any:
        while not (value := condition()):
            self._sleep(POLL_INTERVAL_S)
        return value

    def _sleep(self, duration_s: float) -> None:
        if self.finished.wait(max(0, duration_s)):
            raise DrillFinishedError
