import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.settings import Scoring
from scoring.statistics import (
    adjust_p_values_holm,
    compute_sign_test_p_value,
    compute_wilson_interval,
)
from scoring.suites import get_suite
from scoring.summary import bootstrap_runs, summarize_tally
from tests.support.interval_coverage import measure_coverage


def test_intervals_cover_the_true_value_about_95_percent_of_the_time():
    coverage_rates = measure_coverage(samples_per_stratum=10, trial_count=150)
    assert all(rate >= 0.89 for rate in coverage_rates.values()), coverage_rates
    assert 0.93 <= sum(coverage_rates.values()) / len(coverage_rates) <= 0.97, coverage_rates


def test_small_language_stratum_widens_the_interval_of_a_rate():
    rows = [
        {
            "id": f"{language}{index}",
            "language": language,
            "scenario": "stop",
            "success": index % 2 == 0,
        }
        for language, sample_count in (("en", 200), ("zh", 10))
        for index in range(sample_count)
    ]
    suite = get_suite("humdial-duplex")
    scores = summarize_tally(suite, bootstrap_runs(suite, Scoring(), rows)[0], Scoring())
    half_width = 1.96 * 100 * (0.25 / 200 + 0.25 / 10) ** 0.5 / 2
    for actual_interval in (
        scores.scenarios["stop"].intervals["success"],
        scores.intervals["interruption"],
    ):
        assert actual_interval == pytest.approx((50 - half_width, 50 + half_width), abs=1)


def test_wilsons_interval_matches_newcombes_example():
    """The expected interval for 81 successes in 263 trials is from Newcombe (1998)."""
    assert compute_wilson_interval(100 * 81 / 263, 263) == pytest.approx((25.53, 36.62), abs=0.01)


@pytest.mark.parametrize(
    ("wins", "losses", "expected_p_value"),
    [(0, 0, 1), (5, 5, 1), (6, 0, 2 / 64), (1, 9, 22 / 1024)],
)
def test_the_sign_test_is_exact(wins, losses, expected_p_value):
    assert compute_sign_test_p_value(wins, losses) == pytest.approx(expected_p_value)


def test_holm_adjustment_gives_the_step_down_p_values():
    assert adjust_p_values_holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@given(st.lists(st.floats(0, 1), max_size=8))
def test_adjusted_p_value_lies_between_the_raw_and_bonferroni_values(p_values):
    for raw, adjusted in zip(p_values, adjust_p_values_holm(p_values), strict=True):
        assert raw <= adjusted <= min(1, raw * len(p_values))
