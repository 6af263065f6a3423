"""The interface between the worker loop and the system that runs agents: Docker or Kubernetes."""

from collections.abc import Collection, Iterable
from typing import Protocol

from orchestrator.server.store import Transaction
from orchestrator.worker.image_stores import ImageStore
from orchestrator.worker.slots import JobHandle, Slot
from orchestrator.worker.tasks import Task


class Executor(Protocol):
    """Runs a worker's jobs, on the worker's machine or in a cluster."""

    job_slots: list[Slot]

    @property
    def image_store(self) -> ImageStore: ...

    @property
    def gpus(self) -> list[str]: ...

    @property
    def agent_capacity(self) -> int:
        """The number of agents that can run concurrently."""

    def iter_free_slots(self) -> Iterable[Slot]: ...

    def list_schedulable_rounds(self, tx: Transaction) -> Collection[str] | None:
        """Return the ids of the rounds whose agents can start now, or None for all rounds."""

    def start_task(self, task: Task, deadline: float) -> JobHandle:
        """Start `task`, which stops itself at `deadline` on the monotonic clock."""

    def collect_garbage(self, active_owners: Collection[str]) -> str | None:
        """Remove the containers of jobs without a lease, except those of `active_owners`.

        Return the reason why no agent can run, or None if agents can run.
        """

    def remove_containers(self, owner: str) -> None:
        """Remove the containers of the failed job `owner`, and block until its slot is free."""

    def close(self) -> None: ...
