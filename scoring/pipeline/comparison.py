"""Paired statistical comparison of two runs on the same samples."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from duplex_sim.errors import InputError
from scoring import statistics
from scoring.results import Record, Result, read_results
from scoring.settings import Scoring
from scoring.statistics import Interval, Tally, Total
from scoring.suite import AnySuite
from scoring.suites import get_suite
from scoring.summary import bootstrap_runs, get_scoring_settings, list_scenarios

SIGNIFICANCE_LEVEL = 0.05


class Difference(BaseModel):
    """The difference in one metric between two runs."""

    scope: str
    """The samples that are compared: `total`, a language or a scenario."""
    metric: str
    first: float | None
    second: float | None
    difference: float | None
    """The second run's value minus the first run's value."""
    interval: Interval | None
    p_value: float | None
    differs: bool | None = None
    """Whether the difference is significant. None means that it could not be tested."""


class Comparison(BaseModel):
    """The result of comparing two runs, as `arena compare --json` prints it."""

    samples: int
    differs: bool | None
    """Whether the final scores differ significantly or, if there are none, any metric does."""
    differences: list[Difference]
    only_first_succeeds: list[str]
    """The ids of the samples that succeed in the first run and fail in the second."""
    only_second_succeeds: list[str]
    """The ids of the samples that succeed in the second run and fail in the first."""
    notes: list[str]


def compare_runs(first_directory: Path, second_directory: Path) -> Comparison:
    """Compare the finished runs in two directories, which must have the same samples."""
    first, first_rows = read_results(first_directory)
    second, second_rows = read_results(second_directory)
    if (first.suite, sorted(row["id"] for row in first_rows)) != (
        second.suite,
        sorted(row["id"] for row in second_rows),
    ):
        raise InputError(
            f"{first_directory} and {second_directory} were not run on the same samples, so they "
            "cannot be paired."
        )
    return compare_rows(get_suite(first.suite), (first, second), first_rows, second_rows)


def compare_rows(
    suite: AnySuite,
    results: tuple[Result, Result],
    first_rows: Sequence[Record],
    second_rows: Sequence[Record],
) -> Comparison:
    """Compare two runs of `suite` from their results and rows, paired by sample id."""
    scorings = [get_scoring_settings(result) for result in results]
    tallies = bootstrap_runs(suite, scorings[0], first_rows, second_rows)
    second_success_by_id = {row["id"]: row["success"] for row in second_rows}
    discordant_rows = [
        row
        for row in first_rows
        if {row["success"], second_success_by_id[row["id"]]} == {True, False}
    ]
    differences = list(_compare_totals(suite, scorings, tallies))
    options = suite.options(scorings[0].options)
    for scenario in (
        name for name in list_scenarios(suite, tallies[0]) if name in tallies[0].scenarios
    ):
        headline = suite.headline(scenario, options)
        means = [tally.select_strata(scenario=scenario).total(headline) for tally in tallies]
        difference = _compute_difference(scenario, headline, *means)
        if headline.rpartition(".")[2] == "success":
            first_run_successes = [
                row["success"] for row in discordant_rows if row["scenario"] == scenario
            ]
            difference.p_value = statistics.compute_sign_test_p_value(
                sum(first_run_successes), len(first_run_successes) - sum(first_run_successes)
            )
        differences.append(difference)

    # The final score is the only planned test. The other tests are exploratory, so their p-values
    # are adjusted for multiple comparisons.
    final_difference = next(
        (
            difference
            for difference in differences
            if (difference.scope, difference.metric) == ("total", "final")
        ),
        None,
    )
    exploratory_differences = [
        difference
        for difference in differences
        if difference is not final_difference and difference.p_value is not None
    ]
    for difference, p_value in zip(
        exploratory_differences,
        statistics.adjust_p_values_holm(
            [difference.p_value or 0 for difference in exploratory_differences]
        ),
        strict=True,
    ):
        difference.p_value = p_value
    for difference in differences:
        difference.differs = (
            None if difference.p_value is None else difference.p_value < SIGNIFICANCE_LEVEL
        )
    return Comparison(
        samples=len(first_rows),
        differs=final_difference.differs
        if final_difference
        else any(difference.differs for difference in differences),
        differences=differences,
        only_first_succeeds=[row["id"] for row in discordant_rows if row["success"]],
        only_second_succeeds=[row["id"] for row in discordant_rows if not row["success"]],
        notes=[
            f"The runs also differ in their {setting.replace('_', ' ')}."
            for setting in (
                "dataset_hash",
                "rules",
                "judge",
                "transcriber",
                "timing",
                "seed",
                "stress",
                "anchors",
                "options",
            )
            if getattr(results[0].provenance, setting) != getattr(results[1].provenance, setting)
        ],
    )


def _compare_totals(
    suite: AnySuite, scorings: Sequence[Scoring], tallies: Sequence[Tally]
) -> Iterator[Difference]:
    """Yield the difference in each overall metric, and in the final score of each language."""
    languages = tallies[0].languages
    for language in [None, *(languages if len(languages) > 1 else [])]:
        first, second = (
            suite.totals(tally.select_strata(language), scoring)
            for tally, scoring in zip(tallies, scorings, strict=True)
        )
        for metric in (name for name in first if name in second):
            if language is None or metric == "final":
                yield _compute_difference(
                    language or "total", metric, first[metric], second[metric]
                )


def _compute_difference(scope: str, metric: str, first: Total, second: Total) -> Difference:
    change = second.values - first.values
    # The bootstrap adds variance to very small strata, which can move a resample outside the
    # metric's range.
    minimum, maximum = first.bounds or ((0, 100) if first.rate_of else (-math.inf, math.inf))
    return Difference(
        scope=scope,
        metric=metric,
        first=statistics.get_point_estimate(first.values),
        second=statistics.get_point_estimate(second.values),
        difference=statistics.get_point_estimate(change),
        interval=statistics.compute_percentile_interval(
            change.clip(minimum - maximum, maximum - minimum)
        ),
        p_value=statistics.compute_p_value(change),
    )
