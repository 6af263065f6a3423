"""Inter-rater agreement, rank correlation and the detection of outlier raters."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

MIN_CORRELATION_PAIRS = 3
MIN_RATINGS_TO_FLAG = 10
"""The minimum number of ratings for which a rater can be flagged as an outlier.

With fewer ratings, a careful rater would often be flagged by chance.
"""
MIN_RATINGS_PER_SYSTEM = 5
"""The minimum number of ratings of a system, and of all other systems, to compute a bias."""
MAX_OFFSET = 1.0
"""The largest offset or system bias that is not flagged. It equals one level of the rubric."""
WEAK_CORRELATION = 0.2
"""The threshold below which a rater's correlation with the other raters is weak.

A weak correlation suggests guessing, if the other raters agree among themselves.
"""


class RaterScore(NamedTuple):
    """One rater's scores for one reply, and the system that produced the reply."""

    rater: Hashable
    reply: Hashable
    system: Hashable
    scores: Sequence[float]
    """The score for each dimension."""


@dataclass(frozen=True)
class RaterStatistics:
    """Statistics that compare one rater with the other raters of the same replies."""

    rating_count: int = 0
    offset: float | None = None
    """The mean of this rater's score minus the other raters' mean score."""
    correlation: float | None = None
    """The Spearman correlation with the other raters' mean score."""
    is_constant: bool = False
    """Whether the rater gave identical scores to every reply."""
    has_large_offset: bool = False
    """Whether the absolute offset exceeds `MAX_OFFSET`."""
    is_uncorrelated: bool = False
    """Whether the correlation is weak although the other raters agree among themselves."""
    system_biases: dict[Hashable, float] = field(default_factory=dict)
    """For each system, its offset minus that of the other systems, if this exceeds `MAX_OFFSET`."""


def compute_krippendorff_alpha(
    units: Iterable[Sequence[float]], level: Literal["ordinal", "interval"] = "ordinal"
) -> float | None:
    """Return Krippendorff's alpha, where 1 is perfect agreement and 0 is chance level.

    Each of `units` has the scores that one reply received. Return None if no reply has two scores,
    or if all scores are equal.
    """
    from scipy.stats import rankdata  # SciPy is slow to import.

    pairable_units = [unit for unit in units if len(unit) > 1]
    values = np.array([score for unit in pairable_units for score in unit], float)
    if not pairable_units or values.min() == values.max():
        return None
    if level == "ordinal":
        # Krippendorff's ordinal distance between two scores is the difference of their mean ranks.
        values = rankdata(values)
    sizes = np.array([len(unit) for unit in pairable_units])
    unit_indices = np.repeat(np.arange(len(sizes)), sizes)
    deviations = values - (np.bincount(unit_indices, values) / sizes)[unit_indices]
    within_unit_variance = np.mean(deviations**2 * (sizes / (sizes - 1))[unit_indices])
    return float(1 - within_unit_variance / values.var(ddof=1))


def compute_rank_correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Return SciPy's Spearman correlation of `pairs`, or None if it is not meaningful.

    It is not meaningful for fewer than `MIN_CORRELATION_PAIRS` pairs or for a constant variable.
    """
    from scipy.stats import spearmanr  # SciPy is slow to import.

    variables = list(zip(*pairs, strict=True))
    if len(pairs) < MIN_CORRELATION_PAIRS or any(len(set(variable)) < 2 for variable in variables):
        return None
    return float(spearmanr(*variables).statistic)


def compute_rater_statistics(
    rater_scores: Iterable[RaterScore], excluded: Container[Hashable] = ()
) -> dict[Hashable, RaterStatistics]:
    """Return each rater's statistics, relative to the other raters that are not in `excluded`."""
    by_rater: dict[Hashable, list[RaterScore]] = defaultdict(list)
    by_reply: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)
    for rating in rater_scores:
        by_rater[rating.rater].append(rating)
        if rating.rater not in excluded:
            by_reply[rating.reply][rating.rater] = fmean(rating.scores)
    return {
        rater: _compare_rater_with_panel(own_ratings, by_reply)
        for rater, own_ratings in by_rater.items()
    }


def _compare_rater_with_panel(
    own_ratings: Sequence[RaterScore], panel: Mapping[Hashable, Mapping[Hashable, float]]
) -> RaterStatistics:
    """Return one rater's statistics. `panel` has the mean scores by reply and then by rater."""
    other_scores = {
        rating.reply: [
            score for rater, score in panel[rating.reply].items() if rater != rating.rater
        ]
        for rating in own_ratings
    }
    shared_ratings = [rating for rating in own_ratings if other_scores[rating.reply]]
    pairs = [(fmean(rating.scores), fmean(other_scores[rating.reply])) for rating in shared_ratings]
    differences = np.array([own_score - panel_score for own_score, panel_score in pairs])
    offset, correlation = (
        float(differences.mean()) if shared_ratings else None,
        compute_rank_correlation(pairs),
    )
    has_enough_ratings = len(shared_ratings) >= MIN_RATINGS_TO_FLAG
    system_biases = {}
    for system in dict.fromkeys(rating.system for rating in shared_ratings):
        system_mask = np.array([rating.system == system for rating in shared_ratings])
        if min(system_mask.sum(), (~system_mask).sum()) >= MIN_RATINGS_PER_SYSTEM:
            system_biases[system] = float(
                differences[system_mask].mean() - differences[~system_mask].mean()
            )
    is_weak = has_enough_ratings and correlation is not None and correlation < WEAK_CORRELATION
    return RaterStatistics(
        rating_count=len(own_ratings),
        offset=offset,
        correlation=correlation,
        is_constant=len(own_ratings) >= MIN_RATINGS_TO_FLAG
        and len({tuple(rating.scores) for rating in own_ratings}) == 1,
        has_large_offset=has_enough_ratings and abs(offset or 0) > MAX_OFFSET,
        # The other raters must agree among themselves. With only one other rater, either of the two
        # may be the outlier.
        is_uncorrelated=is_weak
        and (compute_krippendorff_alpha(other_scores.values()) or 0) > WEAK_CORRELATION,
        system_biases={
            system: bias for system, bias in system_biases.items() if abs(bias) > MAX_OFFSET
        },
    )
