"""Tests that intervals and comparisons account for the timing noise between runs."""

import numpy as np
import pytest

from scoring.settings import Scoring
from scoring.statistics import compute_p_value
from scoring.summary import bootstrap_runs, summarize_tally
from tests.support.interval_coverage import MEAN_LATENCIES_S, SUITE, generate_rows

ROWS = generate_rows(2, np.random.default_rng(0))


def repeat_run(rng, offset_s):
    """Return `ROWS` with every latency later by `offset_s`, and with 1 ms of jitter."""
    return [
        row | {name: row[name] + rng.normal(offset_s, 0.001) for name in MEAN_LATENCIES_S}
        for row in ROWS
    ]


def is_different(first_rows, second_rows, is_resampled_together):
    if is_resampled_together:
        tallies = bootstrap_runs(SUITE, Scoring(), first_rows, second_rows)
    else:
        tallies = [bootstrap_runs(SUITE, Scoring(), rows)[0] for rows in (first_rows, second_rows)]
    first, second = (SUITE.totals(tally, Scoring())["final"].values for tally in tallies)
    return compute_p_value(second - first) < 0.05


# `arena compare` resamples two runs together, and a leaderboard resamples each one separately.
@pytest.mark.parametrize("is_resampled_together", [True, False])
@pytest.mark.parametrize(("offset_s", "expected"), [(0.001, False), (0.003, False), (0.05, True)])
def test_only_a_latency_gap_beyond_timing_noise_is_significant(
    is_resampled_together, offset_s, expected
):
    rng = np.random.default_rng(1)
    runs = repeat_run(rng, 0), repeat_run(rng, offset_s)
    assert is_different(*runs, is_resampled_together) == expected


def test_latency_of_a_single_sample_has_an_interval_of_timing_noise():
    rows = [ROWS[0] | {"stop_latency_s": 0.5}]
    [tally] = bootstrap_runs(SUITE, Scoring(), rows)
    interval = summarize_tally(SUITE, tally, Scoring()).intervals["stop_latency_s"]
    assert interval == pytest.approx((0.49, 0.51), abs=0.001)
