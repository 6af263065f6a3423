"""TELEVAL's group averages and speech metrics. TELEVAL defines no overall score."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from scoring.measures import Measure
from scoring.statistics import Tally, Total
from scoring.suites.televal.catalogue import GROUPS, NOT_RUN_REASON, ROBUSTNESS_DATASETS
from scoring.turns.grade_table import MOS_BOUNDS, PERCENT_BOUNDS

MEASURES = {
    "success": Measure.rate("success"),
    "cover": Measure.rate("parsed"),
    "score": Measure.amount("score", PERCENT_BOUNDS),
    "above_60_rate": Measure.rate("above_60"),
    "caption_trap_rate": Measure.rate("caption_trap"),
    "consistency": Measure.amount("consistency", PERCENT_BOUNDS),
    "dnsmos": Measure.amount("dnsmos", MOS_BOUNDS),
    "emotion_match": Measure.amount("emotion_match", PERCENT_BOUNDS),
    "dialect_match": Measure.rate("dialect_match"),
    "answered_rate": Measure.rate("answered"),
    "edits": Measure.amount("edits").as_hidden(),
    "length": Measure.amount("length").as_hidden(),
}
_EXTRA_METRIC_BY_GROUP = {"choice": "cover", "non_speech": "caption_trap_rate"}
"""The additional metric that is reported for a group."""


def compute_totals(tally: Tally) -> dict[str, Total]:
    """Return all metrics.

    The first metric is the run's primary metric, so groups with samples come before groups without
    samples.
    """
    totals_with_samples: dict[str, Total] = {}
    totals_without_samples: dict[str, Total] = {}
    for name, group in GROUPS.items():
        sizes = {key: size for key, size in tally.sizes.items() if key.scenario in group.datasets}
        group_tally, destination = (
            replace(tally, sizes=sizes),
            totals_with_samples if sizes else totals_without_samples,
        )
        destination[name] = group_tally.compute_pooled_total(group.family.measure)
        if name in _EXTRA_METRIC_BY_GROUP:
            destination[_EXTRA_METRIC_BY_GROUP[name]] = group_tally.compute_pooled_total(
                _EXTRA_METRIC_BY_GROUP[name]
            )
    worst_level_accuracies = [
        tally.select_strata(scenario=name).compute_mean("success") for name in ROBUSTNESS_DATASETS
    ]
    destination = (
        totals_with_samples
        if tally.scenarios.issuperset(ROBUSTNESS_DATASETS)
        else totals_without_samples
    )
    destination["robustness"] = Total(
        np.mean(worst_level_accuracies, axis=0), bounds=PERCENT_BOUNDS
    )
    pooled_consistency = 100 - 100 * tally.compute_mean("edits") / tally.compute_mean("length")
    return {
        **totals_with_samples,
        "answered_rate": tally.compute_pooled_total("answered_rate"),
        "consistency": tally.compute_pooled_total("consistency"),
        "pooled_consistency": Total(pooled_consistency, bounds=(-np.inf, 100)),
        **{
            name: tally.compute_pooled_total(name)
            for name in ("dnsmos", "emotion_match", "dialect_match")
        },
        **totals_without_samples,
    }


def get_not_computed_reasons(datasets: Collection[str]) -> dict[str, str]:
    """Return the reason for each metric that cannot be computed from `datasets`."""
    reasons: dict[str, str] = {}
    for name, group in GROUPS.items():
        if not any(dataset in datasets for dataset in group.datasets):
            reasons |= dict.fromkeys([name, _EXTRA_METRIC_BY_GROUP.get(name, name)], NOT_RUN_REASON)
    if missing := [name for name in ROBUSTNESS_DATASETS if name not in datasets]:
        reasons["robustness"] = f"{len(missing)} of its ten noise datasets were not run"
    return reasons


def describe_partial_groups(datasets: Collection[str]) -> Iterator[str]:
    """Yield a note if `datasets` includes only part of any group."""
    partial_groups = [
        f"{name} ({count} of {len(group.datasets)})"
        for name, group in GROUPS.items()
        if 0
        < (count := sum(dataset in datasets for dataset in group.datasets))
        < len(group.datasets)
    ]
    if partial_groups:
        yield (
            "These averages cover only some of their datasets, so they are not comparable with "
            f"published averages: {', '.join(partial_groups)}."
        )
