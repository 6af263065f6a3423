"""Simulates runs with known scores to measure the coverage of the confidence intervals."""

from collections import Counter

import numpy as np

from scoring import statistics
from scoring.results import Record
from scoring.settings import Scoring
from scoring.suites import get_suite
from scoring.summary import bootstrap_runs, summarize_tally

SUITE = get_suite("humdial-duplex")
LANGUAGES = ("en", "zh")
SUCCESS_RATES = dict(
    zip(SUITE.scenarios, [0.9, 0.8, 0.7, 0.85, 0.6, 0.65, 0.3, 0.2, 0.5, 0.15], strict=True)
)
STRATUM_COUNT = len(LANGUAGES) * len(SUCCESS_RATES)
"""A stratum is one scenario in one language."""

MEAN_LATENCIES_S = {
    "stop_latency_s": 0.9,
    "response_latency_s": 1.6,
    "first_response_latency_s": 1.1,
}
LOGNORMAL_SIGMA = 0.6
"""Simulated latencies are log-normal, so they have a long tail."""

INTERRUPTION_SCORE = 100 * (0.9 + 0.8 + 0.7 + 0.85 + 0.6) / 5
REJECTION_SCORE = 100 * (0.65 + 0.3 + (0.2 + 0.5) / 2 + 0.15) / 4
DELAY_SCORE = 100 - 40 * np.log(1.2 / 0.624) / np.log(2.531 / 0.624)
TRUE_METRICS = {
    "final": 0.4 * INTERRUPTION_SCORE + 0.4 * REJECTION_SCORE + 0.2 * DELAY_SCORE,
    "interruption": INTERRUPTION_SCORE,
    "rejection": REJECTION_SCORE,
    "total_delay_s": 1.2,
    **MEAN_LATENCIES_S,
}


def generate_rows(samples_per_stratum: int, rng: np.random.Generator) -> list[Record]:
    """Return the sample rows of one random run of an agent whose scores are `TRUE_METRICS`."""
    return [
        {"id": f"{language}/{scenario}/{index}", "language": language, "scenario": scenario}
        | {"success": rng.random() < rate}
        | {
            name: mean_s * rng.lognormal(-(LOGNORMAL_SIGMA**2) / 2, LOGNORMAL_SIGMA)
            for name, mean_s in MEAN_LATENCIES_S.items()
        }
        for language in LANGUAGES
        for scenario, rate in SUCCESS_RATES.items()
        for index in range(samples_per_stratum)
    ]


def measure_coverage(samples_per_stratum: int, trial_count: int) -> dict[str, float]:
    """Return, for each metric, the fraction of trials whose interval contains the true value.

    The key "equal runs tied" holds the fraction in which two runs did not differ significantly.
    """
    rng, covered_counts = np.random.default_rng(samples_per_stratum), Counter[str]()
    for _ in range(trial_count):
        first_rows, second_rows = (generate_rows(samples_per_stratum, rng) for _ in range(2))
        tallies = bootstrap_runs(SUITE, Scoring(), first_rows, second_rows)
        scores = summarize_tally(SUITE, tallies[0], Scoring())
        for name, true_value in TRUE_METRICS.items():
            low, high = scores.intervals[name]
            covered_counts[name] += low <= true_value <= high
        low, high = scores.scenarios["follow_up"].intervals["success"]
        covered_counts["follow_up"] += low <= 100 * SUCCESS_RATES["follow_up"] <= high
        first, second = (SUITE.totals(run_tally, Scoring())["final"] for run_tally in tallies)
        covered_counts["equal runs tied"] += (
            statistics.compute_p_value(second.values - first.values) >= 0.05
        )
    return {name: count / trial_count for name, count in covered_counts.items()}
