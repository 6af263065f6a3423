"""Evaluation of an agent: validate the dataset, run the remaining sessions, and score them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pydantic import JsonValue

from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.runs.background_transcription import (
    can_transcribe_in_background,
    transcribe_in_background,
)
from orchestrator.runs.run_directory import AgentIdentity, RunManifest, claim_run_directory
from orchestrator.runs.shard import Shard, run_in_real_time, run_shard
from orchestrator.runs.supervisor import SupervisorConfig
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings
from scoring.duplex.samples import DuplexSample
from scoring.pipeline.scorer import score_run
from scoring.pipeline.session_plan import get_run_mode, plan_sessions
from scoring.report import write_report
from scoring.results import Result, write_results
from scoring.samples import BaseSample, SessionSpec, check_unique_ids, compute_dataset_hash
from scoring.settings import PlaybackSettings, Scoring
from scoring.suite import AnySuite
from scoring.suites import choose_suite, get_suite


@dataclass(frozen=True)
class ValidatedDataset:
    """A dataset whose samples have passed validation, with its suite and warnings."""

    files: Dataset
    suite: AnySuite
    samples: Sequence[BaseSample]
    notes: Sequence[str]

    def create_run_manifest(
        self, identity: AgentIdentity, playback: PlaybackSettings, scoring: Scoring
    ) -> RunManifest:
        """Return a new run's manifest, or raise `InputError` if `scoring` cannot be applied."""
        scoring = self.suite.settle(scoring)
        self.suite.check_scorable(self.samples, scoring)
        return RunManifest(
            suite=self.suite.name,
            subject=identity,
            dataset=self.files.name,
            dataset_hash=compute_dataset_hash(self.samples),
            dataset_notes=list(self.notes),
            mode=get_run_mode(self.samples),
            playing=self.suite.playing(self.samples, playback),
            scoring=scoring,
        )


@dataclass(frozen=True)
class Evaluation:
    """The inputs and settings for one run of an agent."""

    dataset: ValidatedDataset
    agent: AgentSpec
    run_directory: Path
    playback: PlaybackSettings
    scoring: Scoring
    supervisor_config: SupervisorConfig
    concurrency: int


def validate_dataset(
    path: Path,
    suite_name: str | None,
    clean_files: bool,
    progress: Progress,
    options: Mapping[str, JsonValue] | None = None,
) -> ValidatedDataset:
    """Open the dataset at `path` and validate it.

    Without `suite_name`, the suite is detected from the layout. With `clean_files`, each sample's
    clean file (its audio without the event) is validated too. `options` are the suite's options.
    """
    files = Dataset(path)
    return validate_dataset_files(
        files, choose_suite(files, suite_name), clean_files, progress, options or {}
    )


def validate_dataset_files(
    files: Dataset,
    suite: AnySuite,
    clean_files: bool,
    progress: Progress,
    options: Mapping[str, JsonValue],
) -> ValidatedDataset:
    """Validate the samples in `files`, or raise an `InputError` that lists all problems."""
    findings, suite_options = Findings(), suite.options(options)
    unchecked_samples = suite.find_samples(files, findings, suite_options)
    check_unique_ids(unchecked_samples, findings)
    samples = suite.check_samples(
        files, unchecked_samples, findings, suite_options, clean_files, progress
    )
    if not samples and not findings.problems:
        findings.problems.append("it contains no usable sample")
    findings.raise_problems(files.path)
    sorted_samples = sorted(samples, key=lambda sample: sample.id)
    return ValidatedDataset(files, suite, sorted_samples, sorted(findings.notes))


def run_evaluations(evaluations: Sequence[Evaluation], progress: Progress) -> list[Result]:
    """Run `evaluations` concurrently, and return their results.

    Scoring starts only after all sessions have ended, so that it cannot disturb the pacing.
    """
    with ExitStack() as directory_locks:
        runs = [
            directory_locks.enter_context(_claim_evaluation_directory(evaluation))
            for evaluation in evaluations
        ]
        with ExitStack() as shard_resources:
            shards = [
                shard_resources.enter_context(_prepare_shard(evaluation, run, progress))
                for evaluation, run in zip(evaluations, runs, strict=True)
            ]
            run_in_real_time(*map(run_shard, shards))
        return [
            score_and_write_results(
                evaluation.run_directory, run, evaluation.dataset.samples, progress
            )
            for evaluation, run in zip(evaluations, runs, strict=True)
        ]


def score_and_write_results(
    run_directory: Path, run: RunManifest, samples: Sequence[BaseSample], progress: Progress
) -> Result:
    """Score the recordings in `run_directory`, and write the results and the report there."""
    suite = get_suite(run.suite)
    result, rows = score_run(
        suite, samples, run_directory, run.scoring, run.build_provenance(), progress
    )
    result.dataset_notes = run.dataset_notes
    write_report(run_directory, result, rows)
    write_results(run_directory, result, rows)
    return result


@contextmanager
def _claim_evaluation_directory(evaluation: Evaluation) -> Iterator[RunManifest]:
    """Lock the run directory of `evaluation`, and yield its new or resumed manifest."""
    identity = evaluation.agent.identity
    run = evaluation.dataset.create_run_manifest(identity, evaluation.playback, evaluation.scoring)
    if run.mode != "duplex":
        evaluation.agent.connection_config.require_turns()
    if identity.kind == "image":
        run = run.with_container_limits(evaluation.supervisor_config.resources)
    with claim_run_directory(
        evaluation.run_directory, run, evaluation.dataset.samples
    ) as claimed_run:
        yield claimed_run


@contextmanager
def _prepare_shard(evaluation: Evaluation, run: RunManifest, progress: Progress) -> Iterator[Shard]:
    """Yield a shard of the sessions that have no recording yet."""
    run_directory, scoring, agent = evaluation.run_directory, run.scoring, evaluation.agent
    batches = [
        [spec for spec in batch if not spec.get_stored_recording(run_directory).exists()]
        for batch in plan_sessions(evaluation.dataset.samples, run.playing)
    ]
    remaining_count = sum(map(len, batches))
    with ExitStack() as stack:
        queue_transcription = None
        is_local = agent.identity.kind != "url"
        agent_cores = evaluation.supervisor_config.resources.cpus if is_local else 0
        if remaining_count:
            check_models(run_directory, run)
        if (
            remaining_count
            and run.mode == "duplex"
            and can_transcribe_in_background(run_directory, scoring, agent_cores)
        ):
            queue_transcription = stack.enter_context(
                transcribe_in_background(run_directory, scoring)
            )
        advance = progress(f"Playing to {agent.identity.name}", remaining_count)

        def on_recorded(spec: SessionSpec) -> None:
            advance()
            if queue_transcription:
                # Background transcription runs only if every sample is a duplex sample.
                queue_transcription(cast(DuplexSample, spec.sample))

        yield Shard(
            evaluation.dataset.files,
            batches,
            run.playing,
            run_directory,
            agent,
            evaluation.supervisor_config,
            evaluation.concurrency,
            on_recorded,
        )


def check_models(run_directory: Path, run: RunManifest) -> None:
    """Check the judge, the transcriber and the suite's models.

    A wrong URL, key or model name must fail now, not after hours of GPU time.
    """
    for model in (
        run.scoring.create_judge(run_directory),
        run.scoring.create_transcriber(run_directory),
    ):
        if model:
            model.check()
    suite = get_suite(run.suite)
    suite.check_models(suite.options(run.scoring.options))
