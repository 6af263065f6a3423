"""One task class for each job kind. A task holds all its inputs and never uses the database."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import ClassVar

import numpy as np
from filelock import FileLock, Timeout

from duplex_sim.errors import ArenaError, InputError, PlatformError
from orchestrator.images import docker_store
from orchestrator.runs import offline, smoke_test
from orchestrator.runs.agent_factory import AgentSpec, create_docker_agent
from orchestrator.runs.evaluation import check_models, validate_dataset
from orchestrator.runs.hardware import describe_hardware
from orchestrator.runs.run_directory import AgentIdentity, write_run
from orchestrator.runs.shard import Shard
from orchestrator.runs.supervisor import ADMISSION_TIMEOUT_S, SupervisorConfig
from orchestrator.sandboxes.interface import GIB, Resources
from orchestrator.server.listening.rateable_replies import build_listening_data
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.specs import RoundResources, RoundSpec
from orchestrator.server.queue.job_results import (
    CheckResult,
    JobResult,
    LoadResult,
    ScoreResult,
    ShardResult,
    SmokeResult,
)
from orchestrator.server.queue.leases import INITIAL_RETRY_DELAY, JobOutcome
from orchestrator.server.store.checksums import is_manifest
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from orchestrator.server.store.datasets import DatasetProvider
from orchestrator.server.store.files import FileStorage, is_disk_full_error
from orchestrator.worker import job_checksums
from orchestrator.worker.image_stores import ImageStore, SubmissionImage, reload_image
from orchestrator.worker.shard_plan import DatasetLocation, ValidatedDataset
from orchestrator.worker.submission_shard import run_submission_shard
from scoring.common.progress import ignore_progress
from scoring.pipeline.session_plan import plan_sessions
from scoring.ratings import Rating
from scoring.results import read_results
from scoring.suites import get_suite
from scoring.summary import bootstrap_runs, list_metric_names

type TaskReporter = Callable[[int | str], None]
"""A callback for the number of recorded samples, or for the id of an evictable image."""

SHARD_LOCK_TIMEOUT_S = 30
"""The maximum wait for a shard's previous process to release the shard's lock.

It exceeds the time for which a task process can run after its lease has expired.
"""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The inputs that all job kinds have in common."""

    kind: ClassVar[JobKind]
    can_refuse_input: ClassVar[bool] = False
    """Whether an `InputError` gives the outcome `refused` instead of `error`.

    It is false for shard and score jobs, in which a team never causes an `InputError`.
    """

    job_id: int
    spec: RoundSpec
    owner: str
    """The owner label of the job's containers."""
    files: FileStorage
    directory: str
    """The storage key of the job's output directory."""
    display_name: str
    """The name of the submission or round, for logs and run manifests."""
    gpu: str | None
    log_fields: dict[str, int | str]

    @abstractmethod
    def run(self, report: TaskReporter) -> JobResult:
        """Do the job's work in this process, and pass its progress to `report`."""

    def add_manifests(self, outcome: JobOutcome) -> JobOutcome:
        """Return `outcome` with the checksum manifests that are not part of its result."""
        return outcome

    def classify_error(self, error: Exception) -> JobOutcome:
        """Return the outcome of a job that raised `error`."""
        if is_disk_full_error(error):
            return JobOutcome("error", str(error), postponement=INITIAL_RETRY_DELAY)
        if not isinstance(error, ArenaError | OSError):
            return JobOutcome("error", "".join(traceback.format_exception(error)))
        is_refusal = isinstance(error, InputError) and self.can_refuse_input
        return JobOutcome("refused" if is_refusal else "error", str(error))


@dataclass(frozen=True, kw_only=True)
class CheckTask(Task):
    """Validates a round's dataset, and stores it as a run directory without an agent."""

    kind = JobKind.CHECK
    can_refuse_input = True

    datasets: DatasetProvider

    def run(self, report: TaskReporter) -> CheckResult:
        spec, fingerprint = self.spec, compute_dataset_fingerprint(self.spec)
        with self.datasets.open_local_copy(spec) as path:
            clean_files = spec.get_playback_settings().clean_files
            dataset = validate_dataset(path, spec.suite, clean_files, ignore_progress, spec.options)
        run = dataset.create_run_manifest(
            AgentIdentity(kind="image", name="", digest=""),
            spec.get_playback_settings(),
            spec.get_scoring_settings(),
        )
        if not any(sample.scenario for sample in dataset.samples):
            raise InputError("The dataset has no annotations, so submissions cannot be scored.")
        metrics = list_metric_names(dataset.suite, dataset.samples, spec.get_scoring_settings())
        if spec.ranking.metric not in metrics:
            raise InputError(
                f"ranking.metric must be one of: {', '.join(metrics)}. "
                f"It is {spec.ranking.metric!r}."
            )
        with self.files.open_working_directory(self.directory) as local_directory:
            check_models(local_directory, run)
            write_run(local_directory, run, dataset.samples)
            manifests = job_checksums.write_local_manifest(
                self.files, self.directory, local_directory
            )
        batches = plan_sessions(dataset.samples, run.playing)
        return CheckResult(
            suite=run.suite,
            mode=run.mode,
            outline=fingerprint,
            hash=run.dataset_hash,
            samples=len(dataset.samples),
            seconds=sum(session.expected_duration_s for batch in batches for session in batch),
            metrics=metrics,
            notes=run.dataset_notes,
            manifests=manifests,
        )


@dataclass(frozen=True, kw_only=True)
class LoadTask(Task):
    """Loads a submission's image into the executor's image store."""

    kind = JobKind.LOAD
    can_refuse_input = True

    image: SubmissionImage
    image_store: ImageStore

    def run(self, report: TaskReporter) -> LoadResult:
        image_id = self.image_store.load(self.image)
        if self.image_store.is_evictable(self.image):
            report(image_id)
        return LoadResult(image_id)


@dataclass(frozen=True, kw_only=True)
class AgentTask(Task):
    """The base class of tasks that start the agent.

    `run` starts it in Docker. On Kubernetes, a `ShardController` runs the task in pods instead.
    """

    result_type: ClassVar[type[SmokeResult | ShardResult]]

    image: SubmissionImage
    image_store: ImageStore
    dataset_location: DatasetLocation
    time_limit_s: float

    def create_supervisor_config(self) -> SupervisorConfig:
        resources, is_concurrent = self.spec.resources, self.spec.sessions_per_container > 1
        return SupervisorConfig(
            create_resource_limits(resources, self.gpu),
            resources.start_timeout_s,
            resources.restarts,
            admission_timeout_s=ADMISSION_TIMEOUT_S if is_concurrent else None,
        )

    def add_manifests(self, outcome: JobOutcome) -> JobOutcome:
        if outcome.kind == "error":
            return outcome
        try:
            manifests = job_checksums.write_stored_manifest(
                self.files, self.directory, self._list_output_names()
            )
        except Exception as error:
            return self.classify_error(error)
        return replace(outcome, manifests=manifests)

    def _list_output_names(self) -> list[str]:
        return [name for name in self.files.list_sizes(self.directory) if not is_manifest(name)]

    @contextmanager
    def _prepare_agent(
        self, report: TaskReporter
    ) -> Iterator[tuple[AgentSpec, ValidatedDataset, Path]]:
        """Load the image, and yield the agent, the dataset and the local output directory."""
        image_id = reload_image(self.image_store, self.image)
        if self.image_store.is_evictable(self.image):
            report(image_id)
        agent = create_docker_agent(image_id, self.display_name, self.owner)
        dataset = ValidatedDataset.open(self.dataset_location)
        try:
            # The pattern "none" matches no file, so nothing is downloaded from a bucket.
            with self.files.open_working_directory(self.directory, "none") as local_directory:
                yield agent, dataset, local_directory
        except InputError as error:
            if docker_store.has_image(image_id):
                raise
            raise PlatformError("The image was removed from the engine as it started.") from error


@dataclass(frozen=True, kw_only=True)
class SmokeTask(AgentTask):
    """Checks that the agent completes a short session with a public clip."""

    kind = JobKind.SMOKE
    can_refuse_input = True
    result_type = SmokeResult

    def run(self, report: TaskReporter) -> SmokeResult:
        config, concurrency = self.create_supervisor_config(), self.spec.sessions_per_container
        with self._prepare_agent(report) as (agent, dataset, local_directory):
            smoke_test.run_smoke_test(agent, config, dataset.run.mode, concurrency, local_directory)
        return SmokeResult()


@dataclass(frozen=True, kw_only=True)
class ShardTask(AgentTask):
    """Records the agent's sessions for one shard of the dataset."""

    kind = JobKind.SHARD
    result_type = ShardResult

    shard_index: int
    shard_count: int

    def run(self, report: TaskReporter) -> ShardResult:
        with self._prepare_agent(report) as (agent, dataset, local_directory):
            lock_path = local_directory / f".shard-{self.shard_index}.lock"
            try:
                # Two writers could pair the audio of one attempt with the log of another.
                with FileLock(lock_path, timeout=SHARD_LOCK_TIMEOUT_S):
                    self._record_sessions(agent, dataset, local_directory, report)
            except Timeout as error:
                raise PlatformError(
                    f"The shard's previous process did not exit within {SHARD_LOCK_TIMEOUT_S} s."
                ) from error
        return ShardResult()

    def _record_sessions(
        self,
        agent: AgentSpec,
        dataset: ValidatedDataset,
        local_directory: Path,
        report: TaskReporter,
    ) -> None:
        config = self.create_supervisor_config()
        dataset.create_run(self.directory, agent.identity, config.resources, describe_hardware())
        plan = dataset.plan_shard(self.directory, self.shard_index, self.shard_count)
        recorded_counts = count(plan.recorded_count)
        report(next(recorded_counts))
        shard = Shard(
            dataset.dataset,
            plan.batches,
            dataset.run.playing,
            local_directory,
            agent,
            config,
            self.spec.sessions_per_container,
            lambda session: None if session.is_clean else report(next(recorded_counts)),
        )
        run_submission_shard(shard)

    def _list_output_names(self) -> list[str]:
        # Other shards may still be writing their files, so only this shard's files are listed. The
        # score job computes the checksums of the logs.
        dataset = ValidatedDataset.open(self.dataset_location)
        final_names = dataset.list_output_names(self.shard_index, self.shard_count)
        return list(final_names.intersection(super()._list_output_names()))


@dataclass(frozen=True, kw_only=True)
class ScoreTask(Task):
    """Scores a submission's recordings."""

    kind = JobKind.SCORE

    recordings_directory: str
    recordings_manifests: Sequence[str]
    """The checksum manifests of `recordings_directory`."""
    ratings: Sequence[Rating] | None

    def run(self, report: TaskReporter) -> ScoreResult:
        files, settings = self.files, self.spec.get_scoring_settings()
        with (
            files.open_directory(self.recordings_directory) as source,
            files.open_working_directory(self.directory) as destination,
        ):
            verified_checksums = job_checksums.verify_scoring_inputs(
                files, self.recordings_directory, source, self.recordings_manifests
            )
            offline.rescore_run(source, destination, settings, ignore_progress, self.ratings)
            result, rows = read_results(destination)
            # No other process writes here, so partial files are from attempts that were killed.
            for partial_path in (*source.rglob(".*.partial"), *destination.rglob(".*.partial")):
                partial_path.unlink(missing_ok=True)
            manifests = job_checksums.write_local_manifest(files, self.directory, destination)
            # Recordings without any checksums get no manifest here. The next backup writes one,
            # after it has compared the files with its own copies.
            if verified_checksums:
                manifests |= job_checksums.write_local_manifest(
                    files, self.recordings_directory, source, verified_checksums
                )
        metric, suite = self.spec.ranking.metric, get_suite(result.suite)
        totals = suite.totals(bootstrap_runs(suite, settings, rows)[0], settings)
        return ScoreResult(
            score=result.metrics[metric],
            resamples=totals[metric].values.astype(np.dtype("<f4")).tobytes(),
            listening_data=build_listening_data(suite, rows, totals),
            scores={
                "metrics": result.metrics,
                "intervals": result.intervals,
                "scenarios": {
                    name: next(iter(scores.metrics.values()))
                    for name, scores in result.scenarios.items()
                    if scores.samples
                },
                "statuses": result.statuses,
                "fault_messages": result.fault_messages,
            },
            manifests=manifests,
        )


def create_resource_limits(resources: RoundResources, gpu: str | None = None) -> Resources:
    """Return the container limits for a round's `resources`, on the device `gpu` if it is set."""
    return Resources(
        gpus=resources.gpus,
        gpu_ids=(gpu,) if gpu and resources.gpus else (),
        cpus=resources.cpus,
        memory_bytes=round(resources.memory_gb * GIB),
    )
