"""The Docker executor, which runs each job in a subprocess and its agent in a container."""

import logging
import math
import os
from collections.abc import Collection, Iterable

from duplex_sim.executor import get_usable_cpu_count
from orchestrator.sandboxes.docker.sandbox import remove_orphaned_resources
from orchestrator.server.model.enums import SLOT_JOB_KINDS
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.queue.leases import find_next_job_id
from orchestrator.server.queue.scheduler import get_resources_by_round
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.tables import Job
from orchestrator.worker import garbage_collection
from orchestrator.worker.image_stores import DockerImageStore
from orchestrator.worker.slots import (
    JobHandle,
    Slot,
    create_agent_slots,
    create_auxiliary_slots,
    find_gpus,
)
from orchestrator.worker.task_process import TaskProcess
from orchestrator.worker.tasks import Task

log = logging.getLogger(__name__)


class DockerExecutor:
    """Runs jobs on the worker's machine. It implements `Executor`."""

    def __init__(self, store: Store, settings: WorkerSettings) -> None:
        self.image_store = DockerImageStore()
        self._store = store
        self._settings = settings
        self._agent_slots, self._locks = create_agent_slots(store.data_directory, settings)
        self.job_slots = self._agent_slots + create_auxiliary_slots(needs_engine=True)
        self.gpus = list(settings.gpus)
        self._core_budget = math.inf
        if self.gpus:
            # The machine's other GPUs, and their share of the cores, may belong to another worker.
            gpu_fraction = len(self.gpus) / max(len(self.gpus), len(find_gpus()))
            self._core_budget = min(get_usable_cpu_count(), gpu_fraction * (os.cpu_count() or 1))
            log.info("Agents on this worker's GPUs get %g cores in total.", self._core_budget)

    @property
    def agent_capacity(self) -> int:
        """The estimated number of agents that can run concurrently.

        It assumes that each further agent needs the mean core count of the running agents.
        """
        if not (cpus := self._list_reserved_cpus()):
            return len(self._agent_slots)
        return max(
            len(cpus), int(min(len(self._agent_slots), self._core_budget * len(cpus) / sum(cpus)))
        )

    def iter_free_slots(self) -> Iterable[Slot]:
        return [slot for slot in self.job_slots if slot.is_free]

    def list_schedulable_rounds(self, tx: Transaction) -> Collection[str] | None:
        """Return the rounds whose agents fit on the free cores, or None for all rounds.

        Agents that shared cores would slow each other down, which would lower their scores.
        """
        if not (self.gpus and (cpus := self._list_reserved_cpus())):
            return None
        resources_by_round = get_resources_by_round(tx).items()
        schedulable_rounds = {
            round_id
            for round_id, resources in resources_by_round
            if math.fsum([*cpus, resources.cpus]) <= self._core_budget
        }
        # No job starts unless the first in the queue fits, so that small jobs cannot starve a large
        # one.
        next_job_id = (
            find_next_job_id(tx, SLOT_JOB_KINDS, has_gpu=True) if schedulable_rounds else None
        )
        return (
            schedulable_rounds
            if next_job_id and tx.get_row(Job, next_job_id).round_id in schedulable_rounds
            else ()
        )

    def start_task(self, task: Task, deadline: float) -> JobHandle:
        return TaskProcess(task, deadline)

    def collect_garbage(self, active_owners: Collection[str]) -> str | None:
        return garbage_collection.collect_docker_garbage(self._store, self._settings, active_owners)

    def remove_containers(self, owner: str) -> None:
        remove_orphaned_resources(owner)

    def close(self) -> None:
        for lock in self._locks:
            lock.release()

    def _list_reserved_cpus(self) -> list[float]:
        """Return the number of CPU cores that each running agent has reserved."""
        return [slot.handle.task.spec.resources.cpus for slot in self._agent_slots if slot.handle]
