"""The base class of duplex suites. A subclass finds samples, grades them and defines metrics."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from duplex_sim.errors import InputError
from scoring.common.enums import Rules, Timing
from scoring.common.progress import Progress, prefix_progress
from scoring.dataset import Dataset, Findings
from scoring.duplex.features import Evidence, extract_features
from scoring.duplex.outputs import check_outputs, export_outputs, import_outputs
from scoring.duplex.playback import require_whole_files
from scoring.duplex.rows import DUPLEX_MEASURES, Row
from scoring.duplex.samples import DuplexSample, DuplexSessionSpec
from scoring.duplex.validation import check_samples
from scoring.judge import Judge
from scoring.measures import Measure
from scoring.results import Record
from scoring.settings import OFFLINE_PLAYBACK, PlaybackSettings, Scoring
from scoring.suite import Assessment, Options, Outputs, Suite
from scoring.transcription import Transcriber, TranscriberSettings

SCORING_BATCH_SIZE = 2000
"""Samples are scored in batches, since their features use far more memory than their rows."""


class DuplexSuite(Suite[DuplexSample, Options]):
    """A benchmark whose sessions stream audio in both directions in real time."""

    mode = "duplex"
    options_type = Options
    needs_every_scenario = False
    """Whether the metrics are comparable with published ones only if no scenario is missing."""

    @abstractmethod
    def verdicts(
        self, evidence: Sequence[Evidence], rules: Rules, judge: Judge | None, progress: Progress
    ) -> Sequence[Row]:
        """Grade each item of `evidence` under `rules`, and return the rows in the same order."""

    def check_samples(
        self,
        dataset: Dataset,
        samples: Sequence[DuplexSample],
        findings: Findings,
        options: Options,
        clean_files: bool,
        progress: Progress,
    ) -> Sequence[DuplexSample]:
        return check_samples(dataset, samples, findings, clean_files, progress)

    def settle(self, scoring: Scoring) -> Scoring:
        """Return `scoring` with defaults filled in, and with a transcriber only if one is needed.

        A content judge always needs transcripts. The `humdial-2026` rules use them if the user has
        set an ASR model.
        """
        transcriber = scoring.transcriber if scoring.uses_humdial_2026_rules else None
        if scoring.judge:
            transcriber = scoring.transcriber or TranscriberSettings()
        return super().settle(scoring).model_copy(update={"transcriber": transcriber})

    def check_scorable(self, samples: Sequence[DuplexSample], scoring: Scoring) -> None:
        ids_without_text = [
            sample.id
            for sample in samples
            if sample.has_overlap_event
            and not all(utterance.text.strip() for utterance in sample.utterances)
        ]
        if scoring.judge and ids_without_text:
            raise InputError(
                "The content judge needs the text of each segment, and "
                f"{len(ids_without_text):,} samples lack some, such as {ids_without_text[0]}. "
                "Add the texts, or use the timing judge."
            )

    def playing(
        self, samples: Sequence[DuplexSample], requested: PlaybackSettings
    ) -> PlaybackSettings:
        if any(sample.utterances for sample in samples):
            return requested
        # A blind test has no annotated event to anchor, and no verdict that could end a session
        # early.
        return requested.model_copy(update={"timing": Timing.RECORDED, "end_early": False})

    def assess(
        self,
        samples: Sequence[DuplexSample],
        run_directory: Path,
        scoring: Scoring,
        progress: Progress,
    ) -> Assessment:
        transcriber, judge = (
            scoring.create_transcriber(run_directory),
            scoring.create_judge(run_directory),
        )
        rows: list[Record] = []
        batch_starts = range(0, len(samples), SCORING_BATCH_SIZE)
        for batch_number, start in enumerate(batch_starts, 1):
            batch_progress = (
                prefix_progress(progress, f"{batch_number}/{len(batch_starts)}")
                if len(batch_starts) > 1
                else progress
            )
            batch = samples[start : start + SCORING_BATCH_SIZE]
            evidence = extract_features(batch, run_directory, scoring, transcriber, batch_progress)
            verdicts = self.verdicts(evidence, scoring.rules, judge, batch_progress)
            rows += (row.model_dump(mode="json") for row in verdicts)
        notes = list(self._iter_notes(rows, scoring))
        if judge and scoring.rules is Rules.HUMDIAL_2026:
            judged_samples = [sample for sample in samples if sample.has_overlap_event]
            if missing_count := sum(
                not DuplexSessionSpec(sample, is_clean=True)
                .get_stored_recording(run_directory)
                .exists()
                for sample in judged_samples
            ):
                notes.append(
                    f"For {missing_count:,} of {len(judged_samples):,} events, the judge had "
                    "no answer to the clean file to read. That needs a dataset with clean files, "
                    "and --clean-files."
                )
        return Assessment(rows, notes)

    def measures(self, rows: Sequence[Record], options: Options) -> Mapping[str, Measure]:
        return DUPLEX_MEASURES

    def check_outputs(
        self,
        dataset: Dataset,
        outputs: Dataset,
        samples: Sequence[DuplexSample],
        options: Options,
        progress: Progress,
    ) -> Outputs:
        output_files, digest = check_outputs(
            dataset, outputs, _list_sorted_sessions(samples, OFFLINE_PLAYBACK), progress
        )
        return Outputs(
            digest, partial(import_outputs, dataset, outputs, output_files, progress=progress)
        )

    def export(
        self,
        samples: Sequence[DuplexSample],
        run_directory: Path,
        output_directory: Path,
        playback: PlaybackSettings,
        options: Options,
        transcriber: Transcriber | None,
        progress: Progress,
    ) -> tuple[int, int]:
        require_whole_files(playback, run_directory, "Submissions")
        specs = _list_sorted_sessions(samples, playback)
        return export_outputs(specs, run_directory, output_directory, transcriber, progress), len(
            specs
        )

    def _iter_notes(self, rows: Sequence[Record], scoring: Scoring) -> Iterator[str]:
        """Yield the caveats that apply to the metrics of `rows`."""
        languages = sorted({row["language"] for row in rows if row["scenario"]})
        if not languages:
            yield "With no annotations, nothing is scored. `arena export` writes the outputs."
            return
        if scoring.judge is None:
            yield "The timing judge cannot tell a relevant answer from an irrelevant one."
        scored_strata = {
            (row["language"], row["scenario"]) for row in rows if row["success"] is not None
        }
        for language in languages if self.needs_every_scenario else ():
            if missing_scenarios := [
                name for name in self.scenarios if (language, name) not in scored_strata
            ]:
                yield (
                    f"No usable {language} sample for {', '.join(missing_scenarios)}. "
                    "Totals average the rest."
                )
        if scoring.rules is Rules.HUMDIAL_2026:
            if dropped_count := sum(row["success"] is None for row in rows):
                yield (
                    f"These rules drop failed and silent samples: {dropped_count:,} of "
                    f"{len(rows):,} here."
                )
            if untranscribed_count := sum(
                row["status"] == "ok" and row["transcript"] is None for row in rows
            ):
                yield (
                    f"{untranscribed_count:,} samples have no transcript, so VAD segments are "
                    "used in place of their words. Give --asr-model to transcribe them, as the "
                    "published scripts do."
                )


def _list_sorted_sessions(
    samples: Sequence[DuplexSample], playback: PlaybackSettings
) -> list[DuplexSessionSpec]:
    specs = (spec for sample in samples for spec in sample.list_sessions(playback))
    return sorted(specs, key=lambda spec: (spec.is_clean, spec.sample.id))
