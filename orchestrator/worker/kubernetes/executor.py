"""The Kubernetes executor. Its shards share one event loop and need no process of their own."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import uvicorn

from duplex_sim.errors import ArenaError, InputError, PlatformError
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.sandboxes.kubernetes.client import MAX_CONNECTIONS, ClusterClient, ResourceKind
from orchestrator.sandboxes.kubernetes.labels import OWNER_LABEL
from orchestrator.sandboxes.kubernetes.preflight import (
    NotIsolatedError,
    create_worker_listener,
    run_canary,
)
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.enums import SLOT_JOB_KINDS
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.queue.scheduler import get_resources_by_round
from orchestrator.server.store import Store, Transaction
from orchestrator.telemetry.job_metrics import MetricTotals
from orchestrator.worker import garbage_collection
from orchestrator.worker.image_stores import RegistryImageStore
from orchestrator.worker.kubernetes.capacity import ClusterCapacity, ShardRequirements
from orchestrator.worker.kubernetes.failure_history import FailureHistory
from orchestrator.worker.kubernetes.gateway import create_gateway
from orchestrator.worker.kubernetes.shard_controller import ShardController, ShardLocks, hash_token
from orchestrator.worker.slots import JobHandle, Slot, create_auxiliary_slots
from orchestrator.worker.task_process import TaskProcess
from orchestrator.worker.tasks import AgentTask, Task

log = logging.getLogger(__name__)

CANARY_INTERVAL_S = 600
"""The time between network isolation checks (`run_canary`).

They detect a NetworkPolicy that is no longer enforced. Each agent's pod also checks its isolation
when it starts.
"""
CANARY_RETRY_DELAY_S = 15
KEEP_ALIVE_S = 60
"""The time after which the gateway closes an idle connection.

It exceeds the simulator's keep-alive time, so that no connection closes during its reuse.
"""


class KubernetesExecutor:
    """Runs agents in a cluster, and other jobs in subprocesses. It implements `Executor`."""

    def __init__(self, store: Store, settings: ClusterSettings) -> None:
        self.job_slots = create_auxiliary_slots(needs_engine=False)
        self.image_store = RegistryImageStore(RegistryMirror.from_address(store.settings.registry))
        self._store = store
        self._settings = settings
        self._cluster: ClusterClient | None = None
        self._capacity = ClusterCapacity(settings, [])
        self._shards: dict[bytes, ShardController] = {}
        self._isolation_problem: str | None = (
            "The worker is verifying the network isolation of agents."
        )
        self._locks = ShardLocks()
        self._failure_history = FailureHistory()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_CONNECTIONS, "cluster"))
        try:
            listener = create_worker_listener(settings)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {settings.address}:{settings.port} ({error.strerror}). "
                "Correct `address` or `port` in the cluster's settings."
            ) from error
        config = uvicorn.Config(
            create_gateway(self._shards),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)

        def serve_gateway() -> None:
            # Leaving the block cancels the canary, and waits while it removes its pods.
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._server.serve([listener]))

        self._thread = threading.Thread(target=serve_gateway, name="gateway", daemon=True)
        self._thread.start()

    @property
    def gpus(self) -> list[str]:
        """The node name of each GPU. A node is listed once for each of its GPUs."""
        return [node.name for node in self._capacity.nodes for _ in range(node.gpus)]

    @property
    def agent_capacity(self) -> int:
        return self._settings.slots or max(len(self.gpus), len(self._shards), 1)

    def iter_free_slots(self) -> Iterator[Slot]:
        """Yield the free slots, and add agent slots for as long as the caller fills them.

        Whether the cluster has capacity for another agent depends on the round.
        """
        self.job_slots = [
            slot for slot in self.job_slots if slot.handle or slot.kinds != SLOT_JOB_KINDS
        ]
        yield from [slot for slot in self.job_slots if slot.is_free]
        while self.job_slots[-1].kinds != SLOT_JOB_KINDS or self.job_slots[-1].handle:
            # `gpu` is an empty string, because the Kubernetes scheduler chooses the device.
            self.job_slots.append(Slot(SLOT_JOB_KINDS, needs_engine=True, gpu=""))
            yield self.job_slots[-1]

    def list_schedulable_rounds(self, tx: Transaction) -> Collection[str]:
        running_counts = Counter(shard.requirements for shard in list(self._shards.values()))
        resources_by_round = get_resources_by_round(tx).items()
        return {
            round_id
            for round_id, resources in resources_by_round
            if self._capacity.can_admit(
                ShardRequirements.from_round_resources(resources), running_counts
            )
        }

    def start_task(self, task: Task, deadline: float) -> JobHandle:
        if not isinstance(task, AgentTask):
            return TaskProcess(task, deadline)
        assert self._cluster
        nodes = [
            node.name
            for node in self._capacity.list_suitable_nodes(
                ShardRequirements.from_round_resources(task.spec.resources)
            )
        ]
        avoided_nodes = self._failure_history.list_avoided_nodes(
            task.display_name, nodes, time.monotonic()
        )
        used_restarts = self._failure_history.used_restarts.pop(task.job_id, 0)
        shard = ShardController(
            task, deadline, self._cluster, self.image_store, avoided_nodes, used_restarts
        )
        self._shards[hash_token(shard.token)] = shard
        outcome = asyncio.run_coroutine_threadsafe(self._run_shard(shard), self._loop)
        return _ShardHandle(shard, outcome, self._loop)

    def collect_garbage(self, active_owners: Collection[str]) -> str | None:
        try:
            cluster = self._cluster or self._connect_to_cluster()
        except PlatformError as error:
            return str(error)
        self._capacity = ClusterCapacity(self._settings, cluster.nodes.list_objects())
        jobs = [job["metadata"] for job in cluster.jobs.list_objects()]
        orphaned_owners = garbage_collection.find_orphaned_owners(
            self._store, {job["labels"][OWNER_LABEL] for job in jobs}
        )
        for job in jobs:
            if job["labels"][OWNER_LABEL] in orphaned_owners.difference(active_owners):
                cluster.api.delete(ResourceKind.JOBS, job["name"])
        return cluster.error_message or self._isolation_problem

    def remove_containers(self, owner: str) -> None:
        """Do nothing, since each shard removes its pods and `collect_garbage` removes the rest."""

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        if self._cluster:
            self._cluster.close()

    def _connect_to_cluster(self) -> ClusterClient:
        self._cluster = ClusterClient(self._settings)
        self._canary_future = asyncio.run_coroutine_threadsafe(
            self._monitor_isolation(self._cluster), self._loop
        )
        return self._cluster

    async def _run_shard(self, shard: ShardController) -> JobOutcome:
        outcome, task = await shard.run(self._locks), shard.task
        del self._shards[hash_token(shard.token)]
        outcome = await asyncio.to_thread(task.add_manifests, outcome)
        if outcome.postponement and shard.used_restarts:
            self._failure_history.used_restarts[task.job_id] = shard.used_restarts
        if node := shard.placement.node:
            self._failure_history.record_attempt(
                task.display_name, node, outcome.kind == "error", time.monotonic()
            )
        return outcome

    async def _monitor_isolation(self, cluster: ClusterClient) -> None:
        """Check network isolation periodically, and stop all shards if pods are not isolated."""
        while True:
            try:
                await run_canary(cluster)
            except Exception as error:
                log.warning(
                    "The canary failed: %s", error, exc_info=not isinstance(error, ArenaError)
                )
                self._isolation_problem = str(error)
                if isinstance(error, NotIsolatedError):
                    for shard in list(self._shards.values()):
                        shard.end(error)
                await asyncio.sleep(CANARY_RETRY_DELAY_S)
            else:
                self._isolation_problem = None
                await asyncio.sleep(CANARY_INTERVAL_S)


class _ShardHandle:
    """The `JobHandle` through which the worker's thread accesses a `ShardController`."""

    image_id = sentinel = None

    def __init__(
        self, shard: ShardController, outcome: Future[JobOutcome], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.task = shard.task
        self._shard, self._outcome, self._loop = shard, outcome, loop

    @property
    def recorded_count(self) -> int:
        return self._shard.recorded_count

    @property
    def metric_totals(self) -> MetricTotals:
        return self._shard.metric_totals

    @property
    def gpu(self) -> str | None:
        return self._shard.placement.node if self._shard.requirements.gpu_product else None

    def extend_deadline(self, deadline: float) -> None:
        self._shard.deadline = deadline

    def poll(self) -> JobOutcome | None:
        return self._outcome.result() if self._outcome.done() else None

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._shard.end, PlatformError("The job was stopped."))
