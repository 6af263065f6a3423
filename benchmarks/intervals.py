"""Measures how often 95% intervals contain the true score, and how often equal agents tie."""

import argparse

from tests.support.interval_coverage import STRATUM_COUNT, measure_coverage

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trial_count = parser.parse_args().trials
    for samples_per_stratum in (1, 5, 25, 90):
        coverage_rates = measure_coverage(samples_per_stratum, trial_count)
        summary = ", ".join(f"{name} {rate:.1%}" for name, rate in coverage_rates.items())
        print(f"{STRATUM_COUNT * samples_per_stratum} samples: {summary}")
