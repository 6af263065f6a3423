"""Runs a task in its own process, which isolates it from other tasks' crashes and GIL use."""

import math
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from ctypes import c_double
from multiprocessing.connection import Connection
from multiprocessing.util import get_temp_dir
from pathlib import Path

from duplex_sim.errors import InputError
from duplex_sim.executor import get_usable_cpu_count
from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.telemetry.job_metrics import MetricTotals, report_job_metrics
from orchestrator.worker.tasks import Task

TERMINATION_GRACE_S = 20
"""The time that a stopped task has to remove its containers and store its logs."""

LEASE_CHECK_INTERVAL_S = 0.25
"""The time between a task's checks of its lease deadline."""

MAX_NICENESS = 19
LOAD_NICENESS = 10
"""The niceness of a load job.

Its priority is lower than that of live sessions. It is higher than that of scoring, because a team
is waiting for the load.
"""
CORES_PER_SCORING_CORE = 4
"""The ratio of all usable cores to the cores that scoring may use.

Scoring is limited because it takes memory bandwidth and hyperthreads from agents even at the lowest
priority.
"""

# The fork server has already imported the modules, which saves a second on every job.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["orchestrator.worker.preload"])


class TaskProcess:
    """A task in a subprocess, which stops itself at `deadline` even if the worker hangs."""

    def __init__(self, task: Task, deadline: float = math.inf) -> None:
        self.task = task
        self.gpu = task.gpu
        self.recorded_count = 0
        self.metric_totals: MetricTotals = {}
        self.image_id: str | None = None
        self._outcome: JobOutcome | None = None
        self._kill_at: float | None = None
        # The deadline is in shared memory, because a pipe to a hung task would fill and block the
        # worker.
        self._deadline = _CONTEXT.RawValue(c_double, deadline)
        self._messages, task_connection = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(
            target=_run_task, args=(task, task_connection, self._deadline), daemon=True
        )
        with task_connection:
            self._process.start()

    @property
    def sentinel(self) -> int:
        return self._process.sentinel

    def extend_deadline(self, deadline: float) -> None:
        self._deadline.value = deadline

    def poll(self) -> JobOutcome | None:
        """Read the task's messages, and return its outcome once the process has exited."""
        if self._messages.closed:
            return self._outcome
        is_alive = self._process.is_alive()
        with suppress(EOFError, OSError):
            while self._messages.poll():
                match self._messages.recv():
                    case JobOutcome() as outcome:
                        self._outcome = outcome
                    case str() as image_id:
                        self.image_id = image_id
                    case dict() as totals:
                        self.metric_totals = totals
                    case recorded_count:
                        self.recorded_count = recorded_count
        if is_alive:
            if self._kill_at and time.monotonic() > self._kill_at:
                self._process.kill()
            return None
        # The task's subprocesses may still be running, and so may the task if the fork server died.
        assert self._process.pid
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._messages.close()
        exit_message = (
            f"The job's process ended unexpectedly, with exit code {self._process.exitcode}."
        )
        self._outcome = self._outcome or JobOutcome("error", exit_message)
        return self._outcome

    def stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + TERMINATION_GRACE_S
            self._process.terminate()


def start_forkserver(link: Path) -> None:
    """Start the fork server now, so that the first job does not wait for its imports.

    A killed worker leaves its fork server's socket behind. `link` is a symbolic link to the
    socket's directory, so that the next worker can remove it. A link can be created even on a full
    disk.
    """
    directory = Path(get_temp_dir())
    with suppress(OSError):
        if (previous_directory := link.readlink()) != directory:
            for socket in filter(Path.is_socket, previous_directory.iterdir()):
                socket.unlink()
            previous_directory.rmdir()
    with suppress(OSError):
        link.unlink(missing_ok=True)
        link.symlink_to(directory)
    process = _CONTEXT.Process(target=int)
    process.start()
    process.join()


def _run_task(task: Task, messages: Connection, deadline: c_double) -> None:
    """Run `task` in the subprocess, and send its progress and outcome to `messages`."""
    # With a separate process group, only the worker receives Ctrl-C, and it then stops its tasks
    # cleanly. `os.setsid` would have the same effect, but Linux would schedule the new session as
    # its own group and ignore its low priority.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt_once)
    threading.Thread(target=_terminate_at_deadline, args=(messages, deadline), daemon=True).start()

    send_lock = threading.Lock()

    def send_message(message: int | str | MetricTotals | JobOutcome) -> None:
        with send_lock, suppress(ConnectionError):
            messages.send(message)

    try:
        try:
            if task.kind is JobKind.LOAD:
                os.nice(LOAD_NICENESS)
            elif task.kind not in SLOT_JOB_KINDS:
                _restrict_to_idle_cpu()
            with report_job_metrics(send_message, task.log_fields, gpus=1 if task.gpu else 0):
                outcome = JobOutcome("done", result=task.run(send_message))
        except InputError as error:
            outcome = task.classify_error(error)
        outcome = task.add_manifests(outcome)
    except KeyboardInterrupt:
        outcome = JobOutcome("error", "The job was stopped.")
    except Exception as error:
        outcome = task.classify_error(error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    send_message(outcome)


def _restrict_to_idle_cpu() -> None:
    """Limit this process to idle CPU time on a fraction of the cores, and hide the GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.nice(MAX_NICENESS)
    if hasattr(os, "sched_setaffinity"):
        core_count = max(1, get_usable_cpu_count() // CORES_PER_SCORING_CORE)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-core_count:])
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _interrupt_once(*_: object) -> None:
    """Raise SIGINT, and ignore later SIGTERM signals so that they cannot abort the cleanup."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.raise_signal(signal.SIGINT)


def _terminate_at_deadline(messages: Connection, deadline: c_double) -> None:
    """Terminate this process when `deadline` passes or the worker exits.

    If the worker is killed, hangs or loses its database, the task thus removes its containers, and
    does not write the same files as the job's next attempt.
    """
    # The worker sends nothing, so the pipe is readable only when its end has closed.
    with suppress(OSError):
        while time.monotonic() < deadline.value and not messages.poll(LEASE_CHECK_INTERVAL_S):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(TERMINATION_GRACE_S)
    os.killpg(0, signal.SIGKILL)
