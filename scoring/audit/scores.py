"""Aggregation of graded audit answers into rates with confidence intervals.

The two recordings of a pair are not independent observations, and neither are pairs that share a
recording. The sampling unit of every interval is therefore a cluster: a set of pairs that are
connected by shared recordings.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
from scipy.special import stdtrit

from scoring.audit.enums import PromptCue
from scoring.audit.probe_runner import Probe, ProbeAnswers
from scoring.audit.questions import REPLY_LABELS
from scoring.audit.results import CueScores, Estimate, FamilyScores
from scoring.measures import Measure
from scoring.statistics import (
    bootstrap_rows,
    compute_percentile_interval,
    compute_wilson_interval,
    get_point_estimate,
)

type AnswerMatrix = npt.NDArray[np.bool_]
"""A matrix with one row per pair, and one column per recording or a single column for the pair."""

MIN_BOOTSTRAP_CLUSTERS = 10
"""The minimum number of clusters for a bootstrap interval.

With fewer clusters, the interval is so narrow that it reports significant differences for a judge
that ignores the audio.
"""

STATE_NAMES = {
    "111": "reliable",
    "110": "Potemkin",
    "010": "perception bottleneck",
    "100": "mapping bottleneck",
    "000": "everything fails",
    "011": "right without perceiving",
    "101": "right without mapping",
    "001": "right with neither",
}
"""The name of each state.

The bits show whether the perception, oracle and pointwise answers are correct.
"""


@dataclass(frozen=True)
class PairClusters:
    """A partition of the pairs into clusters that share no recording."""

    cluster_indices: npt.NDArray[np.intp]
    """The cluster index of each pair."""

    @classmethod
    def from_recordings(cls, recordings: Sequence[Sequence[str]]) -> Self:
        """Cluster the pairs by union-find. `recordings` has the two recording ids of each pair."""
        parent = {name: name for name in itertools.chain(*recordings)}

        def find_root(name: str) -> str:
            while parent[name] != name:
                parent[name] = name = parent[parent[name]]
            return name

        for first, second in recordings:
            parent[find_root(first)] = find_root(second)
        return cls(np.unique([find_root(first) for first, _ in recordings], return_inverse=True)[1])

    def estimate_rate(self, successes: AnswerMatrix, mask: AnswerMatrix | None = None) -> Estimate:
        """Return the percentage of `successes` among the answers that `mask` selects.

        The interval is a Wilson interval on Kish's effective sample size.
        """
        mask = np.ones_like(successes) if mask is None else mask
        success_counts, answer_counts = (
            np.bincount(self.cluster_indices, matrix.sum(axis=1))
            for matrix in (successes & mask, mask)
        )
        answer_count, cluster_count = float(answer_counts.sum()), np.count_nonzero(answer_counts)
        if not answer_count:
            return Estimate(value=None, interval=None)
        proportion = float(success_counts.sum()) / answer_count
        # If the variance is zero, there is no evidence that a cluster carries more information than
        # one answer.
        effective_size = float(cluster_count)
        if cluster_count > 1 and (
            squared_residuals := float(np.square(success_counts - proportion * answer_counts).sum())
        ):
            variance = squared_residuals / answer_count**2 * cluster_count / (cluster_count - 1)
            # Korn and Graubard (1998) correct for the uncertainty of a variance that is estimated
            # from few clusters.
            correction = (stdtrit(answer_count - 1, 0.975) / stdtrit(cluster_count - 1, 0.975)) ** 2
            effective_size = (
                min(answer_count, proportion * (1 - proportion) / variance) * correction
            )
        percent = round(100 * proportion, 6)
        return Estimate(
            value=percent, interval=compute_wilson_interval(percent, max(1, effective_size))
        )

    def estimate_difference(self, first: AnswerMatrix, second: AnswerMatrix) -> Estimate:
        """Return the accuracy of `first` minus `second`, with a paired bootstrap interval."""
        difference_sums = np.bincount(
            self.cluster_indices, 100 * (first.mean(axis=1) - second.mean(axis=1))
        )
        rows = [
            {
                "id": index,
                "language": "",
                "scenario": "all",
                "points": difference_sums[index],
                "pairs": size,
            }
            for index, size in enumerate(np.bincount(self.cluster_indices))
        ]
        [tally] = bootstrap_rows(
            [rows], {name: Measure.amount(name) for name in ("points", "pairs")}
        )
        values = tally.compute_mean("points") / tally.compute_mean("pairs")
        has_enough_clusters = len(rows) >= MIN_BOOTSTRAP_CLUSTERS
        return Estimate(
            value=get_point_estimate(values),
            interval=compute_percentile_interval(values) if has_enough_clusters else None,
        )


@dataclass(frozen=True)
class _GradedAnswers:
    """The graded answers to one probe under one cue."""

    correct: AnswerMatrix
    valid: AnswerMatrix
    picked_first: AnswerMatrix
    """Whether the judge answered with the first label, R1."""

    @property
    def coverage(self) -> float:
        """The percentage of answers that are valid."""
        return round(100 * float(self.valid.mean()), 6)


def score_family(answers: ProbeAnswers, clusters: PairClusters) -> FamilyScores:
    """Compute all rates and differences of one pair family from its graded `answers`."""
    pair_count = len(clusters.cluster_indices)
    graded = {}
    for key, probe_answers in answers.items():
        bits = [
            (answer.correct, answer.pred is not None, answer.pred == REPLY_LABELS[0])
            for answer in probe_answers
        ]
        graded[key] = _GradedAnswers(*np.array(bits).T.reshape(3, pair_count, -1))
    perception, oracle, staged = (
        graded[probe, None] for probe in (Probe.PERCEPTION, Probe.ORACLE, Probe.STAGED)
    )

    def estimate_cue_gain(probe: Probe, cue: PromptCue) -> Estimate | None:
        if cue is PromptCue.NONE or (probe, PromptCue.NONE) not in graded:
            return None
        return clusters.estimate_difference(
            graded[probe, cue].correct, graded[probe, PromptCue.NONE].correct
        )

    def score_cue(cue: PromptCue) -> CueScores:
        pointwise, pairwise = graded[Probe.POINTWISE, cue], graded[Probe.PAIRWISE, cue]
        states = 4 * perception.correct + 2 * oracle.correct + pointwise.correct
        return CueScores(
            pointwise=clusters.estimate_rate(pointwise.correct),
            pairwise=clusters.estimate_rate(pairwise.correct),
            gap=clusters.estimate_difference(pairwise.correct, pointwise.correct),
            pointwise_cue_gain=estimate_cue_gain(Probe.POINTWISE, cue),
            pairwise_cue_gain=estimate_cue_gain(Probe.PAIRWISE, cue),
            states={bits: clusters.estimate_rate(states == int(bits, 2)) for bits in STATE_NAMES},
            potemkin_rate=clusters.estimate_rate(
                ~pointwise.correct, perception.correct & oracle.correct
            ),
            first_reply_rate=clusters.estimate_rate(pointwise.picked_first, pointwise.valid),
            in_order_rate=clusters.estimate_rate(pairwise.picked_first, pairwise.valid),
            same_reply_rate=clusters.estimate_rate(
                pointwise.picked_first[:, :1] == pointwise.picked_first[:, 1:],
                pointwise.valid[:, :1] & pointwise.valid[:, 1:],
            ),
            pointwise_coverage=pointwise.coverage,
            pairwise_coverage=pairwise.coverage,
        )

    return FamilyScores(
        pairs=pair_count,
        perception=clusters.estimate_rate(perception.correct),
        oracle=clusters.estimate_rate(oracle.correct),
        staged=clusters.estimate_rate(staged.correct),
        perception_coverage=perception.coverage,
        oracle_coverage=oracle.coverage,
        staged_coverage=staged.coverage,
        cues={cue: score_cue(cue) for cue in PromptCue if (Probe.POINTWISE, cue) in graded},
    )
