"""Operations that need no agent: scoring a system's output files, rescoring and exporting."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import InputError
from orchestrator.runs.evaluation import ValidatedDataset, score_and_write_results
from orchestrator.runs.run_directory import (
    AgentIdentity,
    RunManifest,
    claim_run_directory,
    read_run,
    read_samples,
)
from scoring.common.progress import Progress
from scoring.dataset import Dataset
from scoring.duplex.playback import require_no_stress, require_whole_files
from scoring.ratings import Rating, read_run_ratings, write_run_ratings
from scoring.results import Result, read_results
from scoring.samples import BaseSample
from scoring.settings import OFFLINE_PLAYBACK, Scoring
from scoring.suites import get_suite
from scoring.tables.formats import write_csv, write_parquet
from scoring.transcription import Transcriber, TranscriberSettings

TABLE_WRITERS = {".csv": write_csv, ".parquet": write_parquet}
RESCORE_REUSED_DIRECTORIES = ("recordings", "transcripts", "judgements", "metrics", "logs")


def score_outputs(
    dataset: ValidatedDataset,
    outputs: Dataset,
    run_directory: Path,
    scoring: Scoring,
    progress: Progress,
) -> Result:
    """Import `outputs`, which were produced outside the platform, as a run, and score it."""
    suite, samples = dataset.suite, dataset.samples
    checked_outputs = suite.check_outputs(
        dataset.files, outputs, samples, suite.options(scoring.options), progress
    )
    identity = AgentIdentity(kind="outputs", name=outputs.name, digest=checked_outputs.digest)
    with claim_run_directory(
        run_directory, dataset.create_run_manifest(identity, OFFLINE_PLAYBACK, scoring), samples
    ) as run:
        checked_outputs.store_in(run_directory)
        return score_and_write_results(run_directory, run, samples, progress)


def rescore_run(
    source_directory: Path,
    run_directory: Path,
    scoring: Scoring,
    progress: Progress,
    ratings: Sequence[Rating] | Literal["kept"] | None = "kept",
) -> Result:
    """Score the run in `source_directory` with `scoring`, as a new run in `run_directory`.

    A sequence of `ratings` replaces the run's human ratings, `"kept"` reuses them, and None means
    that the human ratings are not available yet.
    """
    run, samples = _read_recorded_run(source_directory)
    suite = get_suite(run.suite)
    scoring = suite.settle(scoring)
    if scoring.uses_humdial_2026_rules:
        require_no_stress(run.playing)
        require_whole_files(run.playing, source_directory, "The humdial-2026 rules")
    old_options, new_options = (
        suite.options(settings.options).dump_playback_options()
        for settings in (run.scoring, scoring)
    )
    if changed_names := [name for name in new_options if new_options[name] != old_options[name]]:
        name = changed_names[0]
        raise InputError(
            f"The option {name} affects playback, so a rescore cannot change it from "
            f"{old_options[name]!r} to {new_options[name]!r}. Start a new evaluation."
        )
    suite.check_scorable(samples, scoring)
    with claim_run_directory(
        run_directory, run.model_copy(update={"scoring": scoring}), samples, require_same_id=True
    ) as run:
        for name in RESCORE_REUSED_DIRECTORIES:
            for path in source_directory.glob(f"{name}/[!.]*"):
                _link_or_copy(path, run_directory / name / path.name)
        write_run_ratings(
            run_directory, read_run_ratings(source_directory) if ratings == "kept" else ratings
        )
        return score_and_write_results(run_directory, run, samples, progress)


def export_run(
    run_directory: Path, output_path: Path, asr: TranscriberSettings | None, progress: Progress
) -> str:
    """Export a run as a table or as a directory of outputs, and return a summary for the user.

    The extension of `output_path` selects the format. With `asr`, duplex outputs get transcripts.
    """
    if write_table := TABLE_WRITERS.get(output_path.suffix.lower()):
        _, rows = read_results(run_directory)
        write_table(output_path, rows)
        return f"{len(rows):,} samples"
    if output_path.suffix.lower() in (".xlsx", ".json", ".jsonl", ".tsv", ".zip"):
        raise InputError(
            f"--out must be a .csv file, a .parquet file or a directory, but it is {output_path}."
        )
    run, samples = _read_recorded_run(run_directory)
    # Files are moved to `output_path` at the end, so an interrupted export never looks complete.
    partial_directory = output_path / ".partial"
    if output_path.exists() and (
        not output_path.is_dir() or set(output_path.iterdir()) - {partial_directory}
    ):
        raise InputError(f"{output_path} is not an empty directory. Use another --out.")
    suite = get_suite(run.suite)
    transcriber = Transcriber(asr, run_directory / "transcripts") if asr else None
    options = suite.options(run.scoring.options)
    shutil.rmtree(partial_directory, ignore_errors=True)
    written_count, total_count = suite.export(
        samples, run_directory, partial_directory, run.playing, options, transcriber, progress
    )
    if partial_directory.exists():
        for path in list(partial_directory.iterdir()):
            path.rename(output_path / path.name)
        partial_directory.rmdir()
    return f"{written_count:,} outputs" + (
        f" ({total_count - written_count:,} failed or missing samples were skipped)"
        if written_count < total_count
        else ""
    )


def _read_recorded_run(run_directory: Path) -> tuple[RunManifest, Sequence[BaseSample]]:
    """Return the manifest and samples of a run. Raises `InputError` if a recording is missing."""
    run, samples = read_run(run_directory), read_samples(run_directory)
    if missing_count := sum(
        not sample.get_stored_recording(run_directory).exists() for sample in samples
    ):
        raise InputError(
            f"The run in {run_directory} has {missing_count:,} samples without a recording. "
            "Repeat the command that created the run to resume it."
        )
    return run, samples


def _link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link `source` to `destination`, or copy it if linking fails.

    A run's files are never modified in place, so a link is as safe as a copy and uses no space.
    """
    if not destination.exists():
        with write_atomically(destination) as temporary_path:
            try:
                os.link(source, temporary_path)
            except OSError:
                shutil.copyfile(source, temporary_path)
