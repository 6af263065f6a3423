"""The worker's control of one smoke or shard job: its agent pod, simulator pod and token."""

import asyncio
import hashlib
import logging
import secrets
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pydantic import JsonValue, ValidationError

from duplex_sim.adapters.connection_config import ConnectionConfig
from duplex_sim.errors import InputError, PlatformError
from duplex_sim.recording import SessionLog
from orchestrator.runs.run_directory import AgentIdentity
from orchestrator.sandboxes.cancellation import run_to_completion
from orchestrator.sandboxes.kubernetes.agent_pod import AgentPod
from orchestrator.sandboxes.kubernetes.client import ClusterClient
from orchestrator.sandboxes.kubernetes.job_handle import KubernetesJob
from orchestrator.sandboxes.kubernetes.manifests import PodPlacement, create_simulator_manifest
from orchestrator.sandboxes.kubernetes.pod_status import ClusterError
from orchestrator.server.queue.leases import POSTPONEMENT_DELAY, JobOutcome
from orchestrator.telemetry.job_metrics import MetricTotals
from orchestrator.worker.image_stores import RegistryImageStore
from orchestrator.worker.kubernetes.agent_restarts import AgentRestarts
from orchestrator.worker.kubernetes.capacity import ShardRequirements
from orchestrator.worker.kubernetes.messages import PlannedSession, SimulatorPlan, SimulatorReport
from orchestrator.worker.shard_plan import ShardPlan, ValidatedDataset
from orchestrator.worker.tasks import AgentTask, ShardTask
from scoring.samples import SessionSpec

log = logging.getLogger(__name__)

EXIT_DETECTION_TIMEOUT_S = 8.0
"""The maximum wait for Kubernetes to report that an agent has exited.

A kubelet checks its containers once a second, and less often on a busy node.
"""
MAX_CONCURRENT_PREPARATIONS = 8
"""The maximum number of shards that load their inputs concurrently.

Shards that wait for a dataset download must leave threads free for running shards.
"""
SCHEDULING_DECISION_TIMEOUT_S = 5.0
"""The maximum time for which a pod without a scheduling decision blocks other shards."""


def hash_token(token: str) -> bytes:
    """Return the SHA-256 of `token`. The lookup time of a hash reveals nothing about the token."""
    return hashlib.sha256(token.encode()).digest()


@dataclass(frozen=True)
class ShardLocks:
    """The locks that limit how many of a worker's shards are prepared and scheduled at once."""

    scheduling_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    preparation_semaphore: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_PREPARATIONS)
    )


class ShardController:
    """Creates the pods of one job, serves its simulator's requests, and removes the pods.

    The worker's thread reads the progress and sets `deadline`. Everything else runs on one event
    loop.
    """

    def __init__(
        self,
        task: AgentTask,
        deadline: float,
        cluster: ClusterClient,
        image_store: RegistryImageStore,
        avoided_nodes: tuple[str, ...] = (),
        used_restarts: int = 0,
    ) -> None:
        self.task = task
        self.deadline = deadline
        self.recorded_count = 0
        self.metric_totals: MetricTotals = {}
        self.token = secrets.token_urlsafe(32)
        self.requirements = ShardRequirements.from_round_resources(task.spec.resources)
        self.placement = PodPlacement(
            cluster.settings, task.owner, task.job_id, self.requirements.gpu_product, avoided_nodes
        )
        self._cluster = cluster
        self._image_store = image_store
        self._supervisor_config = replace(
            task.create_supervisor_config(),
            max_restarts=max(0, task.spec.resources.restarts - used_restarts),
            exit_detection_timeout_s=EXIT_DETECTION_TIMEOUT_S,
        )
        self._shard_plan: ShardPlan | None = None
        self._pending_sessions: dict[str, SessionSpec] = {}
        self._audio_names: frozenset[str] = frozenset()
        self._agent_restarts: AgentRestarts | None = None
        self._simulator: KubernetesJob | None = None
        self._platform_error: PlatformError | None = None
        self._error: Exception | None = None
        self._ended = asyncio.Event()
        self._write_lock = asyncio.Lock()

    @property
    def is_running(self) -> bool:
        return time.monotonic() < self.deadline and not self._ended.is_set()

    @property
    def agent_restarts(self) -> AgentRestarts:
        assert self._agent_restarts
        return self._agent_restarts

    @property
    def used_restarts(self) -> int:
        previously_used = self.task.spec.resources.restarts - self._supervisor_config.max_restarts
        return previously_used + (self._agent_restarts.used_restarts if self._agent_restarts else 0)

    async def run(self, locks: ShardLocks) -> JobOutcome:
        """Run the job until it ends, remove its pods, and return its outcome."""
        watchers = [
            asyncio.create_task(coroutine)
            for coroutine in (self._supervise_pods(locks), self._enforce_deadline())
        ]
        await self._ended.wait()
        for watcher in watchers:
            watcher.cancel()
        await asyncio.wait(watchers)
        await self._remove_pods()
        if self._error is None:
            return JobOutcome("done", result=self.task.result_type())
        outcome = self.task.classify_error(self._error)
        if isinstance(self._error, ClusterError):
            postponement = POSTPONEMENT_DELAY if self._error.should_postpone else None
            return replace(outcome, cause=self._error.cause, postponement=postponement)
        return outcome

    def end(self, error: Exception | None) -> None:
        """End the job, with success if `error` is None. Only the first call has an effect."""
        if not self._ended.is_set():
            self._error = error
            self._ended.set()

    def record_platform_error(self, error: PlatformError) -> None:
        """Keep the first `error` that the gateway sends to the simulator.

        `handle_report` uses it, because the simulator's report contains only the error's text.
        """
        self._platform_error = self._platform_error or error

    def handle_report(self, report: SimulatorReport) -> None:
        """End the job according to the simulator's final `report`."""
        if report.error is None:
            incomplete_error = PlatformError("The simulator exited with unrecorded samples.")
            self.end(incomplete_error if self._pending_sessions else None)
        else:
            error_type = InputError if report.is_input else PlatformError
            self.end(self._platform_error or error_type(report.error))

    async def create_plan(self, hardware: dict[str, JsonValue]) -> SimulatorPlan:
        """Return the simulator's plan once the agent has started.

        Waiting keeps the image pull from counting against the agent's time limit.
        """
        await self.agent_restarts.pod.job.wait_until_started()
        agent_identity = AgentIdentity(
            kind="image",
            name=self.task.display_name,
            digest=self._image,
            protocol=self._connection_config.protocol,
        )
        batches = None
        if self._shard_plan:
            product = self.requirements.gpu_product
            hardware = hardware | {"gpus": [product] if product else []}
            await asyncio.to_thread(
                self._validated_dataset.create_run,
                self.task.directory,
                agent_identity,
                self._supervisor_config.resources,
                hardware,
            )
            batches = [
                [
                    PlannedSession(
                        sample=session.sample.model_dump_json(), is_clean=session.is_clean
                    )
                    for session in batch
                ]
                for batch in self._shard_plan.batches
            ]
        return SimulatorPlan(
            subject=agent_identity,
            wiring=self._connection_config,
            supervision=self._supervisor_config,
            mode=self._validated_dataset.run.mode,
            playing=self._validated_dataset.run.playing,
            batches=batches,
            concurrency=self.task.spec.sessions_per_container,
            log_fields=self.task.log_fields,
        )

    async def read_audio(self, name: str) -> bytes:
        """Return the dataset file `name`, which must belong to one of this shard's sessions."""
        if name not in self._audio_names:
            raise PlatformError(f"The file {name!r} does not belong to this shard.")
        return await asyncio.to_thread(lambda: self._validated_dataset.dataset.read(name))

    async def store_recording(self, name: str, log_json: bytes, audio: bytes) -> None:
        """Validate and store the recording `name`, which must be pending in this shard."""
        async with self._write_lock:
            session = self._pending_sessions.get(name)
            if session is None or not self.is_running:
                raise PlatformError(f"The recording {name!r} is not pending in this shard.")
            # An agent that is being evicted may stop responding through no fault of its own.
            if pod_error := self.agent_restarts.pod.job.error:
                raise pod_error
            try:
                SessionLog.model_validate_json(log_json)
            except ValidationError as error:
                raise PlatformError(f"The log of the recording {name!r} is invalid.") from error
            await run_to_completion(partial(self._write_recording, session, log_json, audio))
            del self._pending_sessions[name]
            self.recorded_count += not session.is_clean

    def _write_recording(self, session: SessionSpec, log_json: bytes, audio: bytes) -> None:
        """Write the audio and then the log, so that a recording with a log is complete."""
        stored, files = session.get_stored_recording(Path(self.task.directory)), self.task.files
        if audio:
            files.write(stored.audio_path.as_posix(), audio)
        files.write(stored.get_sibling_path(".json").as_posix(), log_json)

    async def _supervise_pods(self, locks: ShardLocks) -> None:
        """Prepare the job, create its pods, and end the job if the simulator exits early."""
        try:
            async with locks.preparation_semaphore:
                await asyncio.to_thread(self._load_inputs)
            if self._shard_plan and not self._pending_sessions:
                return self.end(None)
            simulator = await self._schedule_pods(locks.scheduling_lock)
            termination = await simulator.wait_until_terminated()
            raise PlatformError(
                f"The simulator ended early ({termination.get('reason')}, exit code "
                f"{termination.get('exitCode')}). {termination.get('message', '')}"
            )
        except Exception as error:
            self.end(error)

    def _load_inputs(self) -> None:
        self._image, labels = self._image_store.resolve_image(self.task.image)
        self._connection_config = ConnectionConfig.from_labels(labels)
        self._validated_dataset = ValidatedDataset.open(self.task.dataset_location)
        if isinstance(task := self.task, ShardTask):
            self._shard_plan = self._validated_dataset.plan_shard(
                task.directory, task.shard_index, task.shard_count
            )
            sessions = [session for batch in self._shard_plan.batches for session in batch]
            self._pending_sessions = {
                session.get_stored_recording(Path()).stem.name: session for session in sessions
            }
            self._audio_names = frozenset(
                track.audio for session in sessions for track in session.tracks
            )
            self.recorded_count = self._shard_plan.recorded_count
            # This downloads the dataset now, so that no GPU is reserved during the download.
            _ = self._validated_dataset.dataset

    async def _schedule_pods(self, scheduling_lock: asyncio.Lock) -> KubernetesJob:
        """Schedule the agent pod and then the simulator pod, and return the simulator's job.

        The agent comes first, because only the scheduler knows where a GPU is free. One shard is
        scheduled at a time, since agents could otherwise fill a node and leave no capacity for
        their simulators. If either pod is unschedulable, both are removed after a timeout.
        """
        store_log = partial(self.task.files.add_log, self.task.directory)
        self._agent_restarts = AgentRestarts(
            self._create_agent_pod, self._supervisor_config.max_restarts, store_log
        )
        agent = self._agent_restarts.pod.job
        async with scheduling_lock:
            await agent.create()
            if node := await agent.wait_for_scheduling_decision(SCHEDULING_DECISION_TIMEOUT_S):
                await (await self._create_simulator(node)).wait_for_scheduling_decision(
                    SCHEDULING_DECISION_TIMEOUT_S
                )
        simulator = self._simulator or await self._create_simulator(
            await agent.wait_until_scheduled()
        )
        await simulator.wait_until_scheduled()
        return simulator

    def _create_agent_pod(self) -> AgentPod:
        resources = replace(self._supervisor_config.resources, time_limit_s=self.task.time_limit_s)
        return AgentPod(
            self._cluster, self.placement, self._image, resources, self._connection_config.port
        )

    async def _create_simulator(self, node: str) -> KubernetesJob:
        self.placement = self.placement.pin_to_node(node)
        sessions = self.task.spec.sessions_per_container
        job = create_simulator_manifest(self.placement, self.task.time_limit_s, sessions)
        self._simulator = KubernetesJob(self._cluster, job)
        await self._simulator.create(self.token)
        return self._simulator

    async def _enforce_deadline(self) -> None:
        """End the job at `deadline`, when its lease expires.

        Otherwise a hung or disconnected worker could write the same files as the job's next
        attempt.
        """
        while (remaining_s := self.deadline - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(remaining_s)
        self.end(PlatformError("The job's lease expired."))

    async def _remove_pods(self) -> None:
        # A write in progress must finish first, so that the next attempt finds its files.
        async with self._write_lock:
            pass
        removals = [self._simulator.remove()] if self._simulator else []
        removals += [self._agent_restarts.close()] if self._agent_restarts else []
        for error in filter(None, await asyncio.gather(*removals, return_exceptions=True)):
            log.warning(
                "Removing a pod failed, so garbage collection will remove it: %s",
                error,
                extra=self.task.log_fields,
            )
