"""Conversion of a pair family's audit scores to a finding and a written diagnosis."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

from scoring.audit.enums import AuditFinding, PairFamily, PromptCue
from scoring.audit.results import AuditHeadline, CueScores, Estimate, FamilyScores

CHANCE_PERCENT = 50
PASSING_ACCURACY_PERCENT = 75
"""The accuracy at which a probe passes.

It is halfway from chance to 100%, so the judge knows the answer at least half of the time.
"""
MIN_COVERAGE_PERCENT = 80
"""The minimum percentage of valid answers.

Below it, accuracy measures format compliance more than audio perception.
"""
IGNORES_AUDIO_PERCENT = 90
"""The `same_reply_rate` at or above which a judge is considered to ignore the audio."""


def create_headline(family: PairFamily, scores: FamilyScores) -> AuditHeadline:
    """Return the main scores and the diagnosis of `family` under the most explicit cue.

    The cue is fixed in advance, because selecting the best of several would overstate accuracy.
    """
    cue = max(scores.cues, key=list(PromptCue).index)
    cue_scores = scores.cues[cue]
    coverage = min(
        cue_scores.pointwise_coverage, scores.perception_coverage, scores.oracle_coverage
    )
    finding = _select_finding(scores, cue_scores, coverage)
    template_values = {
        **dict(scores),
        **dict(cue_scores),
        "coverage": coverage,
        "passing_accuracy": PASSING_ACCURACY_PERCENT,
    }
    sentence_keys = [finding.value, *_select_remarks(finding, scores, cue_scores, coverage)]
    return AuditHeadline(
        family=family,
        cue=cue,
        pairs=scores.pairs,
        pointwise=cue_scores.pointwise,
        pairwise=cue_scores.pairwise,
        potemkin_rate=cue_scores.potemkin_rate,
        coverage=coverage,
        finding=finding,
        diagnosis=" ".join(
            _load_sentence_templates()[key].format_map(template_values) for key in sentence_keys
        ),
    )


def _select_finding(scores: FamilyScores, cue_scores: CueScores, coverage: float) -> AuditFinding:
    """Return the main finding for the scores under one cue. `coverage` is a percentage."""
    if _is_passing(cue_scores.pointwise):
        return (
            AuditFinding.INCONCLUSIVE
            if _is_consistent_with(cue_scores.pointwise, PASSING_ACCURACY_PERCENT)
            else AuditFinding.RELIABLE
        )
    if coverage < MIN_COVERAGE_PERCENT:
        return AuditFinding.INVALID_ANSWERS
    if not _is_passing(scores.perception):
        return (
            AuditFinding.PERCEPTION
            if _is_passing(scores.oracle)
            else AuditFinding.PERCEPTION_AND_MAPPING
        )
    if not _is_passing(scores.oracle):
        return AuditFinding.MAPPING
    is_potemkin = (cue_scores.potemkin_rate.value or 0) > 100 - PASSING_ACCURACY_PERCENT
    return AuditFinding.POTEMKIN if is_potemkin else AuditFinding.PARTLY_RELIABLE


def _select_remarks(
    finding: AuditFinding, scores: FamilyScores, cue_scores: CueScores, coverage: float
) -> Iterator[str]:
    """Yield the keys of the sentences in `diagnosis.toml` that follow `finding`."""
    if finding is AuditFinding.INVALID_ANSWERS:
        return
    if finding is AuditFinding.POTEMKIN:
        if _is_consistent_with(cue_scores.potemkin_rate, CHANCE_PERCENT):
            yield "potemkin-at-chance"
        else:
            is_above_chance = (cue_scores.potemkin_rate.value or 0) > CHANCE_PERCENT
            yield "potemkin-above-chance" if is_above_chance else "potemkin-below-chance"
        if _is_passing(scores.staged):
            yield "staging-helps"
    if (cue_scores.same_reply_rate.value or 0) >= IGNORES_AUDIO_PERCENT:
        yield "ignores-audio"
    if _is_significantly_positive(cue_scores.gap):
        yield "needs-contrast"
    if cue_scores.pointwise_cue_gain and _is_significantly_positive(cue_scores.pointwise_cue_gain):
        yield "needs-cue"
    if not _is_consistent_with(cue_scores.first_reply_rate, CHANCE_PERCENT):
        yield "position-bias"
    if coverage < 100:
        yield "some-invalid"
    deciding_rates = (cue_scores.pointwise, scores.perception, scores.oracle)
    if not _is_passing(cue_scores.pointwise) and any(
        _is_consistent_with(estimate, PASSING_ACCURACY_PERCENT) for estimate in deciding_rates
    ):
        yield "tentative"


def _is_passing(rate: Estimate) -> bool:
    return rate.value is not None and rate.value >= PASSING_ACCURACY_PERCENT


def _is_consistent_with(estimate: Estimate, value: float) -> bool:
    """Return whether `value` is in the confidence interval, or the interval is unknown."""
    return estimate.interval is None or estimate.interval[0] <= value <= estimate.interval[1]


def _is_significantly_positive(difference: Estimate) -> bool:
    return difference.interval is not None and difference.interval[0] > 0


@cache
def _load_sentence_templates() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("diagnosis.toml").read_text("utf-8"))
