"""Comparison of the timing of an agent's backchannels with that of human backchannels."""

from collections.abc import Sequence

import numpy as np

from duplex_sim.span import Span
from scoring.statistics import FloatArray

HISTOGRAM_BIN_S = 0.2


def compute_js_distance(
    backchannels: Sequence[Span], duration_s: float, human_distribution: Sequence[float]
) -> float | None:
    """Return the Jensen-Shannon distance, with natural logarithms, between the two distributions.

    As in the published script, an agent with no backchannels scores 1. Return None if
    `human_distribution` is empty.
    """
    if not any(human_distribution):
        return None
    if not backchannels:
        return 1.0
    agent_bins = np.zeros(int(duration_s / HISTOGRAM_BIN_S) + 1)
    for span in backchannels:
        agent_bins[int(span.start_s / HISTOGRAM_BIN_S) : int(span.end_s / HISTOGRAM_BIN_S) + 1] += 1
    human_bins = np.interp(
        np.linspace(0, 1, len(agent_bins)),
        np.linspace(0, 1, len(human_distribution)),
        human_distribution,
    )
    if not human_bins.any():
        return None
    agent_bins, human_bins = agent_bins / agent_bins.sum(), human_bins / human_bins.sum()
    mixture = (agent_bins + human_bins) / 2
    return float(
        np.sqrt(
            max(
                0,
                _compute_kl_divergence(agent_bins, mixture)
                + _compute_kl_divergence(human_bins, mixture),
            )
            / 2
        )
    )


def _compute_kl_divergence(distribution: FloatArray, reference: FloatArray) -> float:
    is_positive = distribution > 0
    return float(
        distribution[is_positive] @ np.log(distribution[is_positive] / reference[is_positive])
    )
