"""The score formula of HumDial Track I. Its inputs are arrays in which NaN means unknown."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, model_validator

from scoring.statistics import FloatArray

MIN_GRADE, MAX_GRADE = 1, 5

TRAJECTORY_DIMENSIONS = ("accuracy_completeness", "depth_granularity", "added_value")
REASONING_DIMENSIONS = ("information_integration", "insight_root_cause", "clarity_logic")
TEXT_EMPATHY_DIMENSION = "textual_empathy_insight"
LISTENER_DIMENSIONS = ("vocal_empathy_congruence", "audio_quality_naturalness")
"""The dimensions that human listeners rate."""

DIMENSIONS = (
    *TRAJECTORY_DIMENSIONS,
    *REASONING_DIMENSIONS,
    TEXT_EMPATHY_DIMENSION,
    *LISTENER_DIMENSIONS,
)
JUDGED_COMPONENTS = ("trajectory", "reasoning", TEXT_EMPATHY_DIMENSION)
"""The score components that the judge grades, which form the provisional score."""


class ScoreWeights(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The weights of the score's five components. They are normalized by their sum."""

    trajectory: NonNegativeFloat = 0.2
    reasoning: NonNegativeFloat = 0.2
    textual_empathy_insight: NonNegativeFloat = 0.1
    vocal_empathy_congruence: NonNegativeFloat = 0.25
    audio_quality_naturalness: NonNegativeFloat = 0.25

    @model_validator(mode="after")
    def _require_positive_sum(self) -> Self:
        if not 0 < sum(dict(self).values()) < np.inf:
            raise ValueError("at least one weight must be above 0")
        return self


def compute_language_scores(
    means: Mapping[str, FloatArray], weights: ScoreWeights
) -> dict[str, FloatArray]:
    """Return one language's scores from the `means` of the nine dimensions.

    A score is unknown if any component with a nonzero weight is unknown.
    """
    components = {
        "trajectory": np.mean([means[name] for name in TRAJECTORY_DIMENSIONS], axis=0),
        "reasoning": np.mean([means[name] for name in REASONING_DIMENSIONS], axis=0),
        **{name: means[name] for name in (TEXT_EMPATHY_DIMENSION, *LISTENER_DIMENSIONS)},
    }

    def compute_weighted_mean(names: Sequence[str]) -> FloatArray:
        nonzero_weights = {name: weight for name, weight in weights if weight and name in names}
        if not nonzero_weights:
            return np.full(len(components["trajectory"]), np.nan)
        mean: FloatArray = np.average(
            [components[name] for name in nonzero_weights], 0, list(nonzero_weights.values())
        )
        return mean

    return {
        "final": compute_weighted_mean(list(components)),
        "provisional": compute_weighted_mean(JUDGED_COMPONENTS),
        **components,
        **means,
    }


def average_across_languages(scores: Sequence[Mapping[str, FloatArray]]) -> dict[str, FloatArray]:
    """Return the unweighted mean of each score over the languages.

    A score that is unknown in any language is unknown overall.
    """
    return {
        name: np.mean([language_scores[name] for language_scores in scores], axis=0)
        for name in scores[0]
    }
