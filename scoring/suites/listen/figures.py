"""LISTEN's figures: a chart of whether replies follow the words or the voice, and confusion
matrices.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from scoring.figures import Chart, Figure, Series, Table
from scoring.results import Record, Result
from scoring.suites.listen.class_metrics import list_labels
from scoring.suites.listen.experiments import CONFLICT_EXPERIMENTS, EXPERIMENTS

CUE_FOLLOWING_TITLES = {"follows_voice": "The voice", "follows_words": "The words"}
_MODALITY_TITLES = {"text": "text", "audio": "audio", "both": "audio and text"}


def build_figures(result: Result, rows: Sequence[Record]) -> Iterator[Figure]:
    """Yield the conflict chart, followed by a confusion matrix for each experiment with rows."""
    conflict_scores = {
        name: scores
        for name in CONFLICT_EXPERIMENTS
        if "follows_voice" in (scores := result.scenarios[name]).metrics
    }
    if conflict_scores:
        yield Chart(
            kind="bars",
            title="Words or voice, when they conflict",
            note="The chart covers items whose words and voice have different emotions that are "
            "both among the options. The remaining replies chose a third option or no option.",
            y_label="% of replies",
            categories=[
                f"{EXPERIMENTS[name].text_relation} words, "
                f"{_MODALITY_TITLES[EXPERIMENTS[name].modality]}"
                for name in conflict_scores
            ],
            series=[
                Series(
                    name=title,
                    values=[scores.metrics[key] for scores in conflict_scores.values()],
                    intervals=[scores.intervals[key] for scores in conflict_scores.values()],
                )
                for key, title in CUE_FOLLOWING_TITLES.items()
            ],
        )
    for name in EXPERIMENTS:
        if experiment_rows := [row for row in rows if row["scenario"] == name]:
            yield _build_confusion_matrix(name, experiment_rows)


def _build_confusion_matrix(experiment_name: str, rows: Sequence[Record]) -> Table:
    counts = Counter((row["expected"], row["chosen"]) for row in rows)
    labels = list_labels(rows)
    return Table(
        title=f"Confusion in {experiment_name}",
        note="Each row is a correct answer, and each column is a chosen answer.",
        columns=["Answer", *labels, "(none)"],
        rows=[
            [expected, *(counts[expected, chosen] for chosen in (*labels, None))]
            for expected in sorted({expected for expected, _ in counts})
        ],
        shaded=True,
    )
