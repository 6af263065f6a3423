"""The delay score and final score of HumDial Track II. NaN stands for an unknown value."""

import numpy as np

from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Rules
from scoring.statistics import FloatArray


def compute_delay_score(
    total_delay_s: FloatArray, anchors: DelayAnchors, rules: Rules
) -> FloatArray:
    """Return 100 at `anchors.fastest_s` and 60 at `anchors.baseline_s`, on a logarithmic scale.

    Only the `arena` rules clip the score to the range from 0 to 100.
    """
    with np.errstate(divide="ignore"):
        log_slowdown = np.log(np.maximum(total_delay_s, 0) / anchors.fastest_s)
    score: FloatArray = 100 - 40 * log_slowdown / np.log(anchors.baseline_s / anchors.fastest_s)
    if rules is Rules.ARENA:
        return np.clip(score, 0, 100)
    return np.where(np.isinf(score), np.nan, score)


def compute_final_score(
    interruption: FloatArray, rejection: FloatArray, delay: FloatArray
) -> FloatArray:
    """Return the weighted sum of the interruption, rejection and delay scores."""
    return 0.4 * interruption + 0.4 * rejection + 0.2 * delay
