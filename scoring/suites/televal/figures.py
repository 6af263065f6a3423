"""TELEVAL's figures for dialects, noise levels and replies to non-speech sounds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from scoring.figures import Chart, Figure, Series, Table
from scoring.results import Record, Result, Scores
from scoring.suites.televal.catalogue import (
    CLEAN_DATASET,
    DIALECTS,
    NOISE_CONDITIONS,
    get_grading_family,
)
from scoring.turns.grouping import group_rows

_OUTCOMES = ("Responds to it", "Only names it", "Ignores it", "No reply")
_DIALECT_DATASET_PREFIXES = {
    "Quiz": "chinese_quiz",
    "Livelihood policy": "livelihood_policy",
    "Reply in dialect": "chitchat",
}
MIN_RESPONSIVE_GRADE = 3
"""The lowest grade of a reply that responds to the sound.

The rubric gives a lower grade to a reply that ignores it.
"""


def build_figures(result: Result, rows: Sequence[Record]) -> Iterator[Figure]:
    scores = {
        name: scenario_scores
        for name, scenario_scores in result.scenarios.items()
        if scenario_scores.metrics[get_grading_family(name).measure] is not None
    }
    yield from _build_dialect_chart(scores)
    yield from _build_noise_charts(scores)
    yield from _build_sound_table([row for row in rows if "caption_trap" in row])


def _build_series(name: str, datasets: Sequence[str], scores: Mapping[str, Scores]) -> Series:
    scores_and_measures = [
        (scores.get(dataset), get_grading_family(dataset).measure) for dataset in datasets
    ]
    return Series(
        name=name,
        values=[
            dataset_scores.metrics[measure] if dataset_scores else None
            for dataset_scores, measure in scores_and_measures
        ],
        intervals=[
            dataset_scores.intervals[measure] if dataset_scores else None
            for dataset_scores, measure in scores_and_measures
        ],
    )


def _build_dialect_chart(scores: Mapping[str, Scores]) -> Iterator[Chart]:
    present_dialects = [
        dialect for dialect in DIALECTS if any(name.endswith(dialect) for name in scores)
    ]
    series = [
        _build_series(
            title, [f"{prefix}-{dialect}" for dialect in ("zh", *present_dialects)], scores
        )
        for title, prefix in _DIALECT_DATASET_PREFIXES.items()
        if any(f"{prefix}-{dialect}" in scores for dialect in present_dialects)
    ]
    if series:
        yield Chart(
            kind="bars",
            title="By dialect",
            x_label="The user's dialect",
            y_label="Score",
            categories=[
                "Mandarin",
                *(dialect.partition("_")[0].capitalize() for dialect in present_dialects),
            ],
            series=series,
        )


def _build_noise_charts(scores: Mapping[str, Scores]) -> Iterator[Chart]:
    """Yield one chart for each noise axis, with the levels in order of increasing severity."""
    levels = {
        noise: noise_levels
        for noise in NOISE_CONDITIONS
        if (noise_levels := {level for name in scores if (level := noise.parse_level(name))})
    }
    clean_accuracy = scores[CLEAN_DATASET].metrics["success"] if CLEAN_DATASET in scores else None
    for axis_label in dict.fromkeys(noise.axis_label for noise in levels):
        noises = [noise for noise in levels if noise.axis_label == axis_label]
        axis_levels = {level for noise in noises for level in levels[noise]}
        sorted_levels = sorted(axis_levels, key=float, reverse=not noises[0].is_higher_worse)
        yield Chart(
            kind="lines",
            title=f"Accuracy against {'noise' if len(noises) > 1 else noises[0].title.lower()}",
            note=""
            if clean_accuracy is None
            else f"The dashed line is {CLEAN_DATASET}, which has no degradation.",
            x_label=axis_label,
            y_label="Accuracy (%)",
            categories=sorted_levels,
            series=[
                _build_series(noise.title, [*map(noise.get_dataset_name, sorted_levels)], scores)
                for noise in noises
            ],
            baseline=clean_accuracy,
        )


def _build_sound_table(rows: Sequence[Record]) -> Iterator[Table]:
    labelled_rows = (row | {"sound": row["turns"][-1]["label"]} for row in rows)
    counts = {
        name: Counter(map(_classify_outcome, sound_rows))
        for name, sound_rows in group_rows(labelled_rows, "sound").items()
    }
    if counts:
        yield Table(
            title="What replies do with a non-speech sound",
            note="The Caption Trap rate counts replies that only name the sound, and empty "
            "replies.",
            columns=["Sound", *_OUTCOMES],
            rows=[[name, *(counts[name][outcome] for outcome in _OUTCOMES)] for name in counts],
            shaded=True,
        )


def _classify_outcome(row: Record) -> str:
    """Return the item of `_OUTCOMES` that describes the reply to a non-speech sound."""
    responsive_outcome, named_only_outcome, ignored_outcome, no_reply_outcome = _OUTCOMES
    if row["caption_trap"]:
        return named_only_outcome if row["answered"] else no_reply_outcome
    return responsive_outcome if row["mark"] >= MIN_RESPONSIVE_GRADE else ignored_outcome
