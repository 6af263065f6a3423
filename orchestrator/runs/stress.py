"""Stress sweeps: one clean run, one run per acoustic condition, and the change in the score."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError
from orchestrator.runs.evaluation import Evaluation, run_evaluations
from orchestrator.runs.run_directory import check_destination
from scoring.common.progress import Progress, prefix_progress
from scoring.figures import Chart, Figure, Series, Table
from scoring.pipeline.comparison import Difference, compare_runs
from scoring.report.formatting import format_interval, format_metric, format_metric_title
from scoring.report.plots import ReportSection, write_figure_page
from scoring.results import Result, Scores
from scoring.stress import Stress

CLEAN_CONDITION = "clean"
MAX_PLOTTED_METRICS = 4
"""The number of metrics that a sweep's report plots. The report of each run has all metrics."""


class SweepPoint(Scores):
    """The scores of one run in a sweep."""

    condition: str
    """The stress condition, which is also the name of the run's subdirectory."""
    failed: int
    """The number of samples whose status is not `ok`."""
    change: Difference | None
    """The paired difference from the clean run in the sweep's metric."""


class SweepResult(BaseModel):
    """The content of `stress.json`."""

    format: Literal[1] = 1
    metric: str
    """The first metric that has a value in the clean run."""
    points: list[SweepPoint]
    """There is one point per run, with the clean run first."""

    def to_table(self) -> Table:
        """Return a table of each run's score and its change from the clean run."""

        def format_row(point: SweepPoint) -> list[str]:
            change = point.change
            return [
                point.condition,
                format_metric(self.metric, point.metrics.get(self.metric)),
                format_interval(self.metric, point.intervals.get(self.metric)),
                format_metric(self.metric, change.difference if change else None),
                format_interval(self.metric, change.interval if change else None),
                f"{point.failed:,}",
            ]

        return Table(
            title="Change from the clean run",
            note="Paired by sample. Failed samples stay in the scores.",
            columns=[
                "Run",
                format_metric_title(self.metric),
                "95% interval",
                "Change",
                "95% interval",
                "Failed",
            ],
            rows=[format_row(point) for point in self.points],
        )


def check_sweep_destination(
    sweep_directory: Path, conditions: Sequence[Stress], dataset: Path
) -> None:
    """Raise `InputError` if `sweep_directory` or one of its run directories cannot be used."""
    if (sweep_directory / "run.json").exists():
        raise InputError(
            f"{sweep_directory} holds a single run. Use another --out for several levels."
        )
    if not (sweep_directory / CLEAN_CONDITION / "run.json").exists():
        check_destination(sweep_directory, dataset)
    for name in (CLEAN_CONDITION, *map(str, conditions)):
        check_destination(sweep_directory / name, dataset)


def run_sweep(base: Evaluation, conditions: Sequence[Stress], progress: Progress) -> SweepResult:
    """Run `base` without stress and under each of `conditions`, and write the sweep's report.

    The runs are sequential, so that the agent is under the same load in each.
    """
    sweep_directory = base.run_directory
    results: dict[str, Result] = {}
    for stress in (None, *conditions):
        name = str(stress or CLEAN_CONDITION)
        playback = base.playback.model_copy(update={"stress": stress})
        evaluation = replace(base, run_directory=sweep_directory / name, playback=playback)
        [results[name]] = run_evaluations([evaluation], prefix_progress(progress, name))
    metrics = results[CLEAN_CONDITION].metrics
    metric_names = [name for name, value in metrics.items() if value is not None] or list(metrics)
    sweep_result = SweepResult(
        metric=metric_names[0],
        points=[
            _create_point(sweep_directory, name, result, metric_names[0])
            for name, result in results.items()
        ],
    )
    sections = [
        ReportSection(
            name.replace("-", " ", 1).capitalize(),
            "",
            _create_charts(list(levels), results, metric_names[:MAX_PLOTTED_METRICS]),
        )
        for name, levels in itertools.groupby(conditions, lambda stress: stress.name)
    ]
    sections.insert(
        0,
        ReportSection(
            "Runs", "See and hear each sample:", [sweep_result.to_table()], list(results)
        ),
    )
    provenance = results[CLEAN_CONDITION].provenance
    description = (
        f"{provenance.agent} on {results[CLEAN_CONDITION].samples:,} samples of "
        f"{provenance.dataset}. Intervals are 95%."
    )
    write_figure_page(sweep_directory, "Acoustic stress", description, sections)
    write_text_atomically(
        sweep_directory / "stress.json", sweep_result.model_dump_json(indent=2) + "\n"
    )
    return sweep_result


def _create_point(sweep_directory: Path, name: str, result: Result, metric: str) -> SweepPoint:
    changes = (
        []
        if name == CLEAN_CONDITION
        else compare_runs(sweep_directory / CLEAN_CONDITION, sweep_directory / name).differences
    )
    return SweepPoint(
        **{field: getattr(result, field) for field in Scores.model_fields},
        condition=name,
        failed=sum(count for status, count in result.statuses.items() if status != "ok"),
        change=next(
            (change for change in changes if (change.scope, change.metric) == ("total", metric)),
            None,
        ),
    )


def _create_charts(
    levels: Sequence[Stress], results: dict[str, Result], metrics: Sequence[str]
) -> list[Figure]:
    """Return a line chart for each of `metrics` over the `levels` of one kind of stress."""
    runs = [results[CLEAN_CONDITION], *(results[str(stress)] for stress in levels)]
    return [
        Chart(
            kind="lines",
            title=format_metric_title(metric),
            note="From mild to harsh. The levels are evenly spaced, whatever their values.",
            x_label=levels[0].scale.name,
            y_label=format_metric_title(metric),
            categories=[CLEAN_CONDITION, *(f"{stress.level:g}" for stress in levels)],
            series=[
                Series(
                    name=format_metric_title(metric),
                    values=[run.metrics.get(metric) for run in runs],
                    intervals=[run.intervals.get(metric) for run in runs],
                )
            ],
        )
        for metric in metrics
    ]
