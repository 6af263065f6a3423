"""LISTEN's per-class metrics: unweighted average recall, macro F1 and chance baselines."""

from collections.abc import Sequence

import numpy as np

from scoring.measures import Measure
from scoring.results import Record
from scoring.statistics import RESAMPLE_COUNT, FloatArray, Tally, Total, average_known
from scoring.turns.grade_table import PERCENT_BOUNDS

_COUNT_KINDS = ("expected", "chosen", "right")
"""The name prefixes of a label's measures. "right" means both expected and chosen."""


def list_labels(rows: Sequence[Record]) -> list[str]:
    """Return the sorted labels that are expected or chosen in any of `rows`."""
    return sorted({row[key] for row in rows for key in ("expected", "chosen") if row.get(key)})


def create_label_measures(rows: Sequence[Record]) -> dict[str, Measure]:
    """Return three hidden measures for each label.

    They are the fractions of rows in which the label is expected, is chosen, and is both.
    """

    def create_measure(label: str, key: str, other_key: str) -> Measure:
        return Measure(lambda row: row.get(key) == label == row.get(other_key)).as_hidden()

    keys = ("expected", "expected"), ("chosen", "chosen"), ("expected", "chosen")
    return {
        f"{kind}:{label}": create_measure(label, *pair)
        for label in list_labels(rows)
        for kind, pair in zip(_COUNT_KINDS, keys, strict=True)
    }


def compute_label_totals(tally: Tally) -> dict[str, Total]:
    """Return the per-class metrics of the one experiment in `tally`.

    A reply that chooses no option is a false negative for its expected label.
    """
    labels = [name.partition(":")[2] for name in tally.measures if name.startswith("right:")]
    expected, predicted, correct = (
        np.array([tally.compute_mean(f"{kind}:{label}") for label in labels]).reshape(
            -1, 1 + RESAMPLE_COUNT
        )
        for kind in _COUNT_KINDS
    )
    # If there is only one sample, its bootstrap resamples are synthetic and can fall outside the
    # range from 0 to 1.
    expected, predicted = expected.clip(0, 1), predicted.clip(0, 1)
    correct = correct.clip(0, np.minimum(expected, predicted))
    # A label that is absent from a resample gives 0 / 0. That value is NaN, and the means of the
    # resample ignore it.
    with np.errstate(invalid="ignore"):
        fractions: dict[str, FloatArray] = {
            "uar": average_known(correct / expected),
            "macro_f1": average_known(2 * correct / (expected + predicted)),
            "parsed_accuracy": correct.sum(axis=0) / predicted.sum(axis=0),
            "majority_baseline": expected.max(axis=0, initial=0),
            "marginal_baseline": (expected * predicted).sum(axis=0),
            "marginal_macro_f1": average_known(2 * expected * predicted / (expected + predicted)),
        }
    unknown = np.full(1 + RESAMPLE_COUNT, np.nan)
    return {
        name: Total(100 * fraction if labels else unknown, bounds=PERCENT_BOUNDS)
        for name, fraction in fractions.items()
    }
