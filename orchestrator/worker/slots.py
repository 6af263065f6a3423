"""A worker's job slots, and the file locks that reserve its name and its GPUs."""

import hashlib
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from filelock import BaseFileLock, FileLock, Timeout

from duplex_sim.errors import InputError
from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.telemetry.job_metrics import MetricTotals
from orchestrator.worker.tasks import Task

MAX_CONCURRENT_LOADS = 2
"""The number of load slots. There are several, so that a very large image blocks no others."""
LOCK_CONFLICT_HINT = "Start this worker with a different --name and different --gpus."


class JobHandle(Protocol):
    """A running job. It stops itself at the deadline last passed to `extend_deadline`."""

    @property
    def task(self) -> Task: ...

    @property
    def recorded_count(self) -> int:
        """The number of samples that have been recorded."""

    @property
    def metric_totals(self) -> MetricTotals: ...

    @property
    def image_id(self) -> str | None:
        """The id of the job's image, once it is loaded and if the worker may evict it."""

    @property
    def gpu(self) -> str | None: ...

    @property
    def sentinel(self) -> int | None:
        """A file descriptor that becomes ready when the job ends, if the job has one."""

    def extend_deadline(self, deadline: float) -> None:
        """Let the job run until `deadline` on the monotonic clock."""

    def poll(self) -> JobOutcome | None:
        """Return the job's outcome, or None while it is running."""

    def stop(self) -> None: ...


@dataclass
class Slot:
    """The capacity for one job at a time. Load, check and score jobs have slots without a GPU."""

    kinds: tuple[JobKind, ...]
    """The kinds of job that can run in this slot."""
    needs_engine: bool = False
    """Whether the slot can be used only while the container engine or cluster is working."""
    gpu: str | None = None
    """The GPU's index or UUID, an empty string if Kubernetes chooses it, or None for no GPU."""
    owner_file: Path | None = None
    """A file with the owner label of the GPU's latest job, for cleanup by the next worker."""
    handle: JobHandle | None = None
    lease: str = ""
    orphan_owner: str | None = None
    """The owner label of containers that may remain. The slot is occupied until they are removed.
    """

    @property
    def is_free(self) -> bool:
        return self.handle is None and self.orphan_owner is None


def find_gpus() -> tuple[str, ...]:
    """Return the UUIDs of this machine's NVIDIA GPUs, in the order of their indices."""
    information_paths = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return tuple(
        re.findall(
            r"GPU UUID:\s*(GPU-[0-9a-f-]+)", "".join(path.read_text() for path in information_paths)
        )
    )


def create_auxiliary_slots(needs_engine: bool) -> list[Slot]:
    """Return the slots for the jobs that do not run an agent: load, check and score."""
    load_slots = [Slot((JobKind.LOAD,), needs_engine) for _ in range(MAX_CONCURRENT_LOADS)]
    return [*load_slots, Slot((JobKind.CHECK,)), Slot((JobKind.SCORE,))]


def lock_worker_name(data_directory: Path, name: str) -> BaseFileLock:
    """Acquire the lock on `name`. Raise `InputError` if another worker holds it."""
    return _acquire_lock(
        data_directory, name, f"A worker called {name} is running. {LOCK_CONFLICT_HINT}"
    )


def create_agent_slots(
    data_directory: Path, settings: WorkerSettings
) -> tuple[list[Slot], list[BaseFileLock]]:
    """Return the slots for smoke and shard jobs, and the GPU locks that reserve them."""
    locks = []
    uuids = {str(index): uuid for index, uuid in enumerate(find_gpus())}
    slots = []
    for gpu in settings.gpus:
        # A UUID identifies a GPU globally, but an index identifies it only on one machine.
        device = uuids.get(gpu) or (f"{socket.gethostname()}\0{gpu}" if gpu[0].isdigit() else gpu)
        locks.append(
            _acquire_lock(
                data_directory,
                device,
                f"GPU {gpu} belongs to a running worker. {LOCK_CONFLICT_HINT}",
            )
        )
        owner_file = Path(locks[-1].lock_file).with_suffix(".owner")
        owner = owner_file.read_text() if owner_file.exists() else None
        slots.append(Slot(SLOT_JOB_KINDS, True, gpu, owner_file, orphan_owner=owner or None))
    return slots or [Slot(SLOT_JOB_KINDS, True) for _ in range(settings.slots)], locks


def _acquire_lock(data_directory: Path, key: str, conflict_message: str) -> BaseFileLock:
    name = hashlib.sha256(key.encode()).hexdigest()[:16]
    # The lock belongs to the process, because any of its threads may run the worker.
    lock = FileLock(data_directory / "workers" / f"{name}.lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(conflict_message) from error
    return lock
