"""The `mix` suite, which runs several suites as weighted parts, each from a subdirectory."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from duplex_sim.errors import InputError
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings
from scoring.figures import Figure
from scoring.measures import Measure
from scoring.results import Record, Result
from scoring.samples import BaseSample
from scoring.settings import PlaybackSettings, Scoring
from scoring.statistics import RESAMPLE_COUNT, Tally, Total
from scoring.suite import Assessment, Outputs, Suite
from scoring.suites.mix.parts import MIX_SUITE_NAME, MixOptions, MixPart
from scoring.summary import compute_result_fields, get_scoring_settings, list_metric_names
from scoring.transcription import Transcriber


class Mix(Suite[BaseSample, MixOptions]):
    """A suite that delegates to the suite of each part, and combines their metrics by weight."""

    name = MIX_SUITE_NAME
    mode = "both"
    layout = "a directory for each part, with --suite mix --set parts.DIRECTORY.weight=N"
    options_type = MixOptions

    def recognises(self, dataset: Dataset) -> bool:
        """Return False, since only the options say which suites a mix contains."""
        return False

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: MixOptions
    ) -> Sequence[BaseSample]:
        if not options.parts:
            raise InputError(f"A mix needs parts: {self.layout}.")
        samples = []
        for part in options.list_parts():
            part_findings = Findings()
            part_samples = part.suite.find_samples(
                _open_part_directory(dataset, part), part_findings, part.options
            )
            if not part_findings.problems and not any(sample.scenario for sample in part_samples):
                part_findings.problems.append(
                    f"it contains no annotated sample of {part.suite.name}"
                )
            findings.problems += [f"{part.name}: {problem}" for problem in part_findings.problems]
            findings.notes += [f"{part.name}: {note}" for note in part_findings.notes]
            samples += [
                sample.with_part_prefix(part.name) for sample in part_samples if sample.scenario
            ]
        return samples

    def check_samples(
        self,
        dataset: Dataset,
        samples: Sequence[BaseSample],
        findings: Findings,
        options: MixOptions,
        clean_files: bool,
        progress: Progress,
    ) -> Sequence[BaseSample]:
        return [
            sample
            for part in options.list_parts()
            for sample in part.suite.check_samples(
                dataset, part.select_samples(samples), findings, part.options, False, progress
            )
        ]

    def settle(self, scoring: Scoring) -> Scoring:
        if scoring.uses_humdial_2026_rules:
            raise InputError("A mix is scored under the arena rules.")
        options = self.options(scoring.options)
        resolved_options, transcriber = options.model_dump(mode="json"), None
        for part in options.list_parts():
            part_scoring = part.resolve_scoring(scoring)
            resolved_options["parts"][part.name]["options"] = part_scoring.options
            transcriber = transcriber or part_scoring.transcriber
        resolved_scoring = scoring.model_copy(
            update={"options": resolved_options, "transcriber": transcriber}
        )
        for part in options.list_parts():
            if (
                part.resolve_scoring(resolved_scoring).transcriber
                != part.resolve_scoring(scoring).transcriber
            ):
                raise InputError(
                    f"Another part's judge needs a transcriber, and {part.name} would then be "
                    "graded with it too. To accept that, give --asr-model or a round's "
                    f"transcriber. Otherwise turn off parts.{part.name}.options.speech."
                )
        return resolved_scoring

    def check_scorable(self, samples: Sequence[BaseSample], scoring: Scoring) -> None:
        for part in self.options(scoring.options).list_parts():
            part_samples = part.select_samples(samples)
            if not part_samples:
                raise InputError(f"The part {part.name} contains no usable sample.")
            part.suite.check_scorable(part_samples, part.resolve_scoring(scoring))
            names = list_metric_names(part.suite, part_samples, part.resolve_scoring(scoring))
            if part.config.weight and part.config.metric not in names:
                raise InputError(f"parts.{part.name}.metric must be one of: {', '.join(names)}.")
            if part.config.weight and part.config.metric != "final" and not part.config.scale:
                raise InputError(
                    f"parts.{part.name}.scale must give the worst and best values of its metric, "
                    "such as 0,100 for an accuracy or 100,0 for an error rate."
                )

    def check_models(self, options: MixOptions) -> None:
        for part in options.list_parts():
            part.suite.check_models(part.options)

    def assess(
        self,
        samples: Sequence[BaseSample],
        run_directory: Path,
        scoring: Scoring,
        progress: Progress,
    ) -> Assessment:
        assessment = Assessment([])
        for part in self.options(scoring.options).list_parts():
            part_assessment = part.suite.assess(
                part.select_samples(samples), run_directory, part.resolve_scoring(scoring), progress
            )
            assessment.rows += [
                row | {"scenario": f"{part.name}/{row['scenario']}"} for row in part_assessment.rows
            ]
            assessment.notes += [f"{part.name}: {note}" for note in part_assessment.notes]
            assessment.not_computed |= {
                f"{part.name}.{metric}": reason
                for metric, reason in part_assessment.not_computed.items()
            }
            if part.config.weight and part.config.metric in part_assessment.not_computed:
                assessment.not_computed["final"] = part_assessment.not_computed[part.config.metric]
        return assessment

    def measures(self, rows: Sequence[Record], options: MixOptions) -> Mapping[str, Measure]:
        return {
            name: measure
            for part in options.list_parts()
            for name, measure in part.get_measures(rows).items()
        }

    def scenario_of(self, sample: BaseSample) -> str:
        return f"{sample.part}/{sample.scenario}"

    def headline(self, scenario: str, options: MixOptions) -> str:
        part, part_scenario = _split_scenario(scenario, options)
        return f"{part.name}.{part.suite.headline(part_scenario, part.options)}"

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        """Return the weighted `final` score, and then the metrics of each part.

        If the metric of any part with a nonzero weight is unknown, `final` is unknown too. It is
        never computed from only the remaining parts.
        """
        part_metrics: dict[str, Total] = {}
        weighted_metrics, scaled_scores, weights = {}, [], []
        for part in self.options(scoring.options).list_parts():
            part_tally = part.select_tally(tally)
            totals = (
                part.suite.totals(part_tally, part.resolve_scoring(scoring))
                if part_tally.sizes
                else {}
            )
            part_metrics |= {f"{part.name}.{name}": total for name, total in totals.items()}
            if part.config.weight:
                total = totals.get(part.config.metric, Total(np.full(1 + RESAMPLE_COUNT, np.nan)))
                weighted_metrics[f"{part.name}.{part.config.metric}"] = total
                scaled_scores.append(part.scale_to_percent(total))
                weights.append(part.config.weight)
        return (
            {"final": Total(np.average(scaled_scores, 0, weights), bounds=(0, 100))}
            | weighted_metrics
            | part_metrics
        )

    def scenario_totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        part, _ = _split_scenario(min(tally.scenarios), self.options(scoring.options))
        totals = part.suite.scenario_totals(part.select_tally(tally), part.resolve_scoring(scoring))
        return {f"{part.name}.{name}": total for name, total in totals.items()}

    def figures(self, result: Result, rows: Sequence[Record], options: MixOptions) -> list[Figure]:
        figures = []
        for part in options.list_parts():
            part_rows = part.select_rows(rows)
            result_fields = compute_result_fields(
                part.suite, part_rows, part.resolve_scoring(get_scoring_settings(result))
            )
            figures += [
                figure.model_copy(update={"title": f"{part.name}: {figure.title}"})
                for figure in part.suite.figures(
                    result.model_copy(update=result_fields), part_rows, part.options
                )
            ]
        return figures

    def check_outputs(
        self,
        dataset: Dataset,
        outputs: Dataset,
        samples: Sequence[BaseSample],
        options: MixOptions,
        progress: Progress,
    ) -> Outputs:
        all_outputs = [
            part.suite.check_outputs(
                dataset,
                _open_part_directory(outputs, part),
                part.select_samples(samples),
                part.options,
                progress,
            )
            for part in options.list_parts()
        ]

        def store_recordings(run_directory: Path) -> None:
            for part_outputs in all_outputs:
                part_outputs.store_in(run_directory)

        digests = "".join(sorted(part_outputs.digest for part_outputs in all_outputs))
        return Outputs(hashlib.sha256(digests.encode()).hexdigest(), store_recordings)

    def export(
        self,
        samples: Sequence[BaseSample],
        run_directory: Path,
        output_directory: Path,
        playback: PlaybackSettings,
        options: MixOptions,
        transcriber: Transcriber | None,
        progress: Progress,
    ) -> tuple[int, int]:
        counts = [
            part.suite.export(
                part.select_samples(samples),
                run_directory,
                output_directory / part.name,
                playback,
                part.options,
                transcriber,
                progress,
            )
            for part in options.list_parts()
        ]
        return sum(written_count for written_count, _ in counts), sum(
            total_count for _, total_count in counts
        )


def _open_part_directory(files: Dataset, part: MixPart) -> Dataset:
    if not (files.path / part.name).is_dir():
        raise InputError(f"{files.path} must be a directory with a subdirectory named {part.name}.")
    return Dataset(files.path / part.name)


def _split_scenario(scenario: str, options: MixOptions) -> tuple[MixPart, str]:
    """Return the part that a prefixed `scenario` belongs to, and its name within that part."""
    name, _, part_scenario = scenario.partition("/")
    return next(part for part in options.list_parts() if part.name == name), part_scenario


SUITE = Mix()
