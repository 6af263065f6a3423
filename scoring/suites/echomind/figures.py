"""EchoMind's figures: results by cue and by question type, and correlations between tasks."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from scoring.figures import Cell, Chart, Figure, Series, Table
from scoring.results import Record
from scoring.statistics import compute_wilson_interval
from scoring.suites.echomind.options import QUESTION_TASKS, VERSIONS
from scoring.suites.echomind.text_grading import CONTEXT_FIT, CUE_USE, JUDGED_DIMENSIONS
from scoring.turns.grouping import compute_field_mean, group_rows
from scoring.turns.multiple_choice import CHANCE_MEASURE

_COLUMNS = {
    "WER": ("transcription", "utterance_wer"),
    "Understanding": ("understanding", "success"),
    "Reasoning": ("reasoning", "success"),
    "C1": ("conversation", CONTEXT_FIT),
    "C4": ("conversation", CUE_USE),
    "VES": ("conversation", "ves"),
}
"""The task and the row field that each table column averages."""
_CORRELATED_COLUMNS = ("Understanding", "Reasoning", "C4", "VES")
_UNDERSTANDING_BANDS = ("None correct", "Some correct", "All correct")
"""The groups of scripts, by how many of a script's understanding questions were correct."""
MIN_SCRIPT_COUNT = 3
"""The minimum number of scripts for a correlation, because any two points lie on a line."""


def build_figures(rows: Sequence[Record], prompt: str) -> Iterator[Figure]:
    """Yield the figures for each dataset version.

    Conversation results are those for `prompt`, except in the table that compares prompts.
    """
    rows_by_version = group_rows(rows, "version")
    for version in (name for name in VERSIONS if name in rows_by_version):
        selected_rows = [
            row for row in rows_by_version[version] if row.get("prompt") in (None, prompt)
        ]
        figures_of_version = [
            *_build_cue_figures(selected_rows),
            *_build_question_type_table(selected_rows),
            *_build_cross_task_figures(selected_rows),
            *_build_prompt_table(rows_by_version[version]),
        ]
        suffix = f" ({version})" * (len(rows_by_version) > 1)
        yield from (
            figure.model_copy(update={"title": figure.title + suffix})
            for figure in figures_of_version
        )


def _compute_column_means(rows: Sequence[Record]) -> dict[str, float | None]:
    """Return the mean of each column in `_COLUMNS` over `rows`, or None if it has no values."""
    rows_by_task = group_rows(rows, "task")
    return {
        title: compute_field_mean(rows_by_task.get(task, ()), key)
        for title, (task, key) in _COLUMNS.items()
    }


def _build_accuracy_series(task: str, groups: Sequence[Sequence[Record]]) -> Series:
    """Return the accuracy on `task` in each group of rows, with Wilson intervals."""
    task_groups = [[row for row in group if row["task"] == task] for group in groups]
    values = [compute_field_mean(task_rows, "success") for task_rows in task_groups]
    intervals = [
        None if value is None else compute_wilson_interval(value, len(task_rows))
        for value, task_rows in zip(values, task_groups, strict=True)
    ]
    return Series(name=task.capitalize(), values=values, intervals=intervals)


def _build_cue_figures(rows: Sequence[Record]) -> Iterator[Figure]:
    rows_by_family = group_rows(rows, "cue_family")
    if questions_by_family := group_rows(
        [row for row in rows if row["task"] in QUESTION_TASKS], "cue_family"
    ):
        yield Chart(
            kind="bars",
            title="Accuracy by kind of cue",
            x_label="Cue",
            y_label="Accuracy (%)",
            categories=[family.capitalize() for family in questions_by_family],
            series=[
                _build_accuracy_series(task, list(questions_by_family.values()))
                for task in QUESTION_TASKS
            ],
        )
    rows_by_cue = {
        cue: cue_rows
        for group in rows_by_family.values()
        for cue, cue_rows in group_rows(group, "cue").items()
    }
    means = {cue: _compute_column_means(cue_rows) for cue, cue_rows in rows_by_cue.items()}
    if known_columns := [
        name
        for name in _COLUMNS
        if any(cue_means[name] is not None for cue_means in means.values())
    ]:
        yield Table(
            title="By vocal cue",
            note="Each clip is counted under the cue that it contains. WER is the mean over "
            "utterances.",
            columns=["Cue", "Samples", *known_columns],
            rows=[
                [cue, len(rows_by_cue[cue]), *(means[cue][name] for name in known_columns)]
                for cue in means
            ],
        )


def _build_question_type_table(rows: Sequence[Record]) -> Iterator[Table]:
    table_rows: list[list[Cell]] = [
        [
            question_type,
            task,
            len(type_rows),
            compute_field_mean(type_rows, "success"),
            _compute_chance_level(type_rows),
            compute_field_mean(type_rows, "unparsed"),
        ]
        for task in QUESTION_TASKS
        for question_type, type_rows in group_rows(
            [row for row in rows if row["task"] == task], "question_type"
        ).items()
    ]
    if table_rows:
        yield Table(
            title="By type of question",
            note="Questions have two to four options, so the chance level varies.",
            columns=["Type", "Task", "Questions", "Accuracy", "Chance", "Unparsed"],
            rows=table_rows,
        )


def _compute_chance_level(rows: Sequence[Record]) -> float:
    return statistics.fmean(filter(None, map(CHANCE_MEASURE.read, rows)))


def _build_cross_task_figures(rows: Sequence[Record]) -> Iterator[Figure]:
    """Yield figures that relate understanding to reasoning and conversation on each script.

    Conversation counts only on the target clip, because that clip has the script's cue.
    """
    cued_rows = [row for row in rows if row["task"] != "conversation" or row["variant"] == "target"]
    rows_by_script = group_rows(cued_rows, "script")
    means = {
        script: _compute_column_means(script_rows) for script, script_rows in rows_by_script.items()
    }
    scripts_by_band: list[list[str]] = [[] for _ in _UNDERSTANDING_BANDS]
    for script, script_means in means.items():
        if (understanding_accuracy := script_means["Understanding"]) is not None:
            scripts_by_band[(understanding_accuracy > 0) + (understanding_accuracy == 100)].append(
                script
            )
    groups = [
        [row for script in band for row in rows_by_script[script]] for band in scripts_by_band
    ]
    band_means = [_compute_column_means(group) for group in groups]
    categories = [
        f"{name} ({len(band)})"
        for name, band in zip(_UNDERSTANDING_BANDS, scripts_by_band, strict=True)
    ]
    conversation_series = [
        Series(name=name, values=[band_mean[name] for band_mean in band_means])
        for name in ("C4", "VES")
    ]
    for title, y_label, series in [
        ("Reasoning", "Accuracy (%)", [_build_accuracy_series("reasoning", groups)]),
        ("Conversation", "Grade, from 1 to 5", conversation_series),
    ]:
        if known_series := [
            candidate
            for candidate in series
            if any(value is not None for value in candidate.values)
        ]:
            yield Chart(
                kind="bars",
                title=f"{title}, by how well the same script's voice was understood",
                note="The number of scripts is in brackets.",
                x_label="Understanding questions",
                y_label=y_label,
                categories=categories,
                series=known_series,
            )
    yield from _build_correlation_table(list(means.values()))


def _build_correlation_table(
    means_per_script: Sequence[Mapping[str, float | None]],
) -> Iterator[Table]:
    table_rows: list[list[Cell]] = []
    for first, second in combinations(_CORRELATED_COLUMNS, 2):
        value_pairs = (
            (script_means[first], script_means[second]) for script_means in means_per_script
        )
        if pairs := [(x, y) for x, y in value_pairs if x is not None and y is not None]:
            table_rows.append(
                [f"{first} and {second}", len(pairs), compute_rank_correlation(pairs)]
            )
    if table_rows:
        yield Table(
            title="How the levels relate on the same scripts",
            note="A value near 0 means that a script's score at one level does not predict its "
            "score at the other.",
            columns=["Levels", "Scripts", "Spearman's rho"],
            rows=table_rows,
        )


def compute_rank_correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Return Spearman's rho, or None if there are too few pairs or either variable is constant."""
    from scipy.stats import spearmanr

    first, second = zip(*pairs, strict=True)
    if len(pairs) < MIN_SCRIPT_COUNT or 1 in (len(set(first)), len(set(second))):
        return None
    return float(spearmanr(first, second).statistic)


def _build_prompt_table(rows: Sequence[Record]) -> Iterator[Table]:
    keys = [key for key in (*JUDGED_DIMENSIONS, "ves") if any(key in row for row in rows)]
    table_rows: list[list[Cell]] = [
        [
            prompt,
            variant,
            len(variant_rows),
            *(compute_field_mean(variant_rows, key) for key in keys),
        ]
        for prompt, prompt_rows in group_rows(rows, "prompt").items()
        for variant, variant_rows in group_rows(prompt_rows, "variant").items()
    ]
    if keys:
        yield Table(
            title="Conversation by prompt and variant",
            columns=["Prompt", "Variant", "Replies", *(key.split("_")[0].upper() for key in keys)],
            rows=table_rows,
        )
