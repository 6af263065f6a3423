"""Tests of HumDial's duplex metrics and their confidence intervals."""

import numpy as np
import pytest

from scoring.common.enums import Rules
from scoring.report.formatting import format_metric
from scoring.settings import Scoring
from scoring.suites import get_suite
from scoring.summary import bootstrap_runs, summarize_tally

SUITE = get_suite("humdial-duplex")


def build_rows(scenario, successes, size, language="en", **values):
    return [
        {"id": f"{language}/{scenario}/{index}", "language": language, "scenario": scenario}
        | {"success": index < successes, **values}
        for index in range(size)
    ]


def compute_scores(all_rows, rules=Rules.ARENA):
    return summarize_tally(
        SUITE, bootstrap_runs(SUITE, Scoring(), all_rows)[0], Scoring(rules=rules)
    )


def test_published_rejection_score_is_reproduced():
    """HumDial's rates 0.64, 0.291, 0.425 and 0.16 give 37.9."""
    scores = compute_scores(
        build_rows("backchannel", 64, 100)
        + build_rows("pause", 291, 1000)
        + build_rows("third_party_before", 5, 10)
        + build_rows("third_party_after", 35, 100)
        + build_rows("directed_at_others", 4, 25)
    )
    assert format_metric("rejection", scores.metrics["rejection"]) == "37.9"


def test_languages_have_equal_weight_regardless_of_size():
    assert (
        compute_scores(build_rows("stop", 90, 90) + build_rows("stop", 0, 10, "zh")).metrics[
            "interruption"
        ]
        == 50
    )


def test_final_score_uses_published_weights():
    """The baseline's delay, 2.531 s, scores 60."""
    delays = {"stop_latency_s": 1.531, "response_latency_s": 3.531}
    first_latency = {"first_response_latency_s": 2.531}
    scores = compute_scores(
        build_rows("negation", 3, 4, **delays, **first_latency)
        + build_rows("pause", 1, 4, **first_latency)
    )
    assert scores.metrics["final"] == pytest.approx(0.4 * 75 + 0.4 * 25 + 0.2 * 60)


def test_scenario_without_samples_is_null_not_zero():
    scores = compute_scores(build_rows("stop", 4, 4, stop_latency_s=0.1))
    assert scores.scenarios["negation"].metrics["success"] is None
    assert scores.metrics["interruption"] == 100
    assert (scores.metrics["rejection"], scores.metrics["final"]) == (None, None)
    assert scores.intervals["rejection"] is None


def test_only_arena_rules_clip_delay_score_to_100():
    fast = build_rows("stop", 4, 4, stop_latency_s=0.1)
    assert compute_scores(fast).metrics["delay_score"] == 100
    assert compute_scores(fast, Rules.HUMDIAL_2026).metrics["delay_score"] > 100


def test_perfect_rate_has_wilson_interval():
    """Wilson's lower bound for 10 of 10 is 72.2%."""
    assert compute_scores(build_rows("stop", 10, 10)).intervals["interruption"] == pytest.approx(
        (72.25, 100), abs=0.01
    )


def test_final_interval_includes_variance_of_boundary_rates():
    latency = {"first_response_latency_s": 1}
    low, high = compute_scores(
        build_rows("stop", 2, 2, **latency) + build_rows("pause", 0, 2, **latency)
    ).intervals["final"]
    assert high - low > 20


def test_one_sample_per_scenario_gives_wide_interval():
    rows = [
        row for index, name in enumerate(SUITE.scenarios) for row in build_rows(name, index % 2, 1)
    ]
    low, high = compute_scores(rows).intervals["interruption"]
    assert high - low > 50


def test_sample_order_does_not_change_scores():
    rows = build_rows("stop", 7, 20) + build_rows("pause", 3, 9, "zh")
    assert compute_scores(rows) == compute_scores(list(np.random.default_rng(0).permutation(rows)))
