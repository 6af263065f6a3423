"""Aggregation of sample rows into metrics with intervals, by scenario and by language."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from scoring import statistics
from scoring.results import Breakdown, Record, Result, Scores
from scoring.samples import BaseSample
from scoring.settings import Scoring
from scoring.statistics import Interval, Tally, Total
from scoring.suite import AnySuite


def bootstrap_runs(suite: AnySuite, scoring: Scoring, *runs: Sequence[Record]) -> list[Tally]:
    """Return a paired tally of the suite's measures for the rows of each of `runs`."""
    all_rows = [row for rows in runs for row in rows]
    return statistics.bootstrap_rows(runs, suite.measures(all_rows, suite.options(scoring.options)))


def list_scenarios(suite: AnySuite, tally: Tally) -> list[str]:
    """List the suite's scenarios, with or without samples, and then any others in `tally`."""
    return list(dict.fromkeys([*suite.scenarios, *sorted(tally.scenarios)]))


def summarize_tally(suite: AnySuite, tally: Tally, scoring: Scoring) -> Breakdown:
    """Compute the metrics of `tally` in total and for each scenario."""
    options = suite.options(scoring.options)
    shown_measures = {name: measure for name, measure in tally.measures.items() if measure.is_shown}
    scenarios = {}
    for scenario in list_scenarios(suite, tally):
        scenario_tally, headline = (
            tally.select_strata(scenario=scenario),
            suite.headline(scenario, options),
        )
        names = [
            name
            for name, measure in shown_measures.items()
            if measure.is_in_all_scenarios or scenario_tally.count_known(name)
        ]
        totals = {name: scenario_tally.total(name) for name in [headline, *names]}
        scenarios[scenario] = _compute_scores(
            scenario_tally, totals | suite.scenario_totals(scenario_tally, scoring), totals
        )
    return Breakdown(
        **dict(_compute_scores(tally, suite.totals(tally, scoring), shown_measures)),
        scenarios=scenarios,
    )


def compute_result_fields(
    suite: AnySuite, rows: Sequence[Record], scoring: Scoring
) -> dict[str, Any]:
    """Compute the fields of a `Result` that depend only on `rows` and `scoring`."""
    [tally] = bootstrap_runs(suite, scoring, rows)
    return dict(summarize_tally(suite, tally, scoring)) | {
        "suite": suite.name,
        "samples": len(rows),
        "statuses": dict(Counter(row["status"] for row in rows).most_common()),
        "fault_messages": {row["status"]: row["reason"] for row in rows if row["status"] != "ok"},
        "languages": {
            language: summarize_tally(suite, tally.select_strata(language=language), scoring)
            for language in tally.languages
        },
    }


def list_metric_names(
    suite: AnySuite, samples: Sequence[BaseSample], scoring: Scoring
) -> list[str]:
    """List the names of the metrics that a run of `samples` will have."""
    id_by_stratum = {(sample.language, suite.scenario_of(sample)): sample.id for sample in samples}
    placeholder_rows = [
        {"id": sample_id, "language": language, "scenario": scenario}
        for (language, scenario), sample_id in id_by_stratum.items()
    ]
    return list(suite.totals(bootstrap_runs(suite, scoring, placeholder_rows)[0], scoring))


def get_scoring_settings(result: Result) -> Scoring:
    """Return the scoring settings of `result` that `Suite.totals` depends on."""
    provenance = result.provenance
    return Scoring(rules=provenance.rules, anchors=provenance.anchors, options=provenance.options)


def _compute_scores(tally: Tally, totals: dict[str, Total], measures: Iterable[str]) -> Scores:
    return Scores(
        samples=tally.sample_count,
        metrics={
            name: statistics.get_point_estimate(total.values) for name, total in totals.items()
        },
        intervals={
            name: _compute_interval(total, len(tally.scenarios) == 1)
            for name, total in totals.items()
        },
        coverage={name: tally.count_known(name) for name in measures},
    )


def _compute_interval(total: Total, is_one_scenario: bool) -> Interval | None:
    value, interval = (
        statistics.get_point_estimate(total.values),
        statistics.compute_percentile_interval(total.values),
    )
    if value is None or interval is None:
        return None
    low, high = interval
    if total.rate_of and is_one_scenario:
        return statistics.compute_wilson_interval(value, total.rate_of)
    # The variance that the bootstrap adds can move a resample outside the metric's valid range.
    minimum, maximum = total.bounds or (0 if value >= 0 else low, 100 if total.rate_of else high)
    return max(low, minimum), min(high, maximum)
