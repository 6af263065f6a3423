"""Bootstrap confidence intervals and paired significance tests.

Each sample contributes additive components. A `Tally` holds their sums for the observed data and
for every resample, so one formula gives a score, its interval and a paired comparison.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from scoring.measures import Measure

RESAMPLE_COUNT = 2000
Z_95 = 1.959964
"""The standard normal quantile for a two-sided 95% interval."""
MAX_DRAWS_PER_BATCH = 1_000_000
"""This limit bounds the memory that resampling uses."""
TIMING_NOISE_S = 0.005
"""The standard deviation of the offset that the machine adds to all latencies of one run.

Two runs of one agent differ by 1 to 3 ms in all latencies. Resampling within one run cannot
reveal such an offset.
"""

type FloatArray = npt.NDArray[np.float64]
type Interval = tuple[float, float]


class Stratum(NamedTuple):
    """A group of samples that the bootstrap resamples separately from other groups."""

    language: str
    scenario: str


class Total(NamedTuple):
    """The value of a metric for the observed data and for every resample."""

    values: FloatArray
    """Element 0 is the observed value, and the other elements are the resampled values."""
    rate_of: float | None = None
    """For a percentage of samples, the effective sample size. It is None for other metrics."""
    bounds: tuple[float, float] | None = None
    """The minimum and maximum of the metric's scale, which limit its confidence interval."""


@dataclass(frozen=True)
class Tally:
    """The bootstrap sums and counts of each measure's non-null values, for each stratum.

    Each array in `sums` and `counts` has one column per measure. Row 0 is the observed data, and
    the other rows are resamples.
    """

    measures: Mapping[str, Measure]
    sizes: Mapping[Stratum, int]
    """The number of samples in each stratum."""
    sums: Mapping[Stratum, FloatArray]
    counts: Mapping[Stratum, FloatArray]

    @property
    def sample_count(self) -> int:
        return sum(self.sizes.values())

    @property
    def languages(self) -> list[str]:
        return sorted({stratum.language for stratum in self.sizes})

    @property
    def scenarios(self) -> set[str]:
        return {stratum.scenario for stratum in self.sizes}

    def select_strata(self, language: str | None = None, scenario: str | None = None) -> Tally:
        """Return the tally of only `language` and `scenario`. None matches every value."""
        sizes = {
            stratum: size
            for stratum, size in self.sizes.items()
            if language in (None, stratum.language) and scenario in (None, stratum.scenario)
        }
        return Tally(self.measures, sizes, self.sums, self.counts)

    def count_known(self, measure_name: str) -> int:
        """Return the number of samples that have a value for `measure_name`."""
        return int(self._sum_strata(self.counts, measure_name)[0])

    def compute_effective_size(self, measure_name: str) -> float:
        """Return Kish's effective sample size for `compute_macro_mean`.

        It is below the sample count when the languages differ in size, since each has equal weight.
        """
        counts = [
            count
            for language in self.languages
            if (count := self.select_strata(language=language).count_known(measure_name))
        ]
        return len(counts) ** 2 / sum(1 / count for count in counts) if counts else 0

    def compute_mean(self, measure_name: str) -> FloatArray:
        """Return the mean over all samples that have a value, or NaN if none has."""
        return _divide_or_nan(
            self._sum_strata(self.sums, measure_name), self._sum_strata(self.counts, measure_name)
        )

    def compute_macro_mean(self, measure_name: str) -> FloatArray:
        """Return the mean of the per-language means, so that each language has equal weight."""
        return average_known(
            self.select_strata(language=language).compute_mean(measure_name)
            for language in self.languages
        )

    def total(self, measure_name: str) -> Total:
        """Return the mean of `measure_name` as a metric, with equal weight for each language."""
        measure = self.measures[measure_name]
        effective_size = self.compute_effective_size(measure_name) if measure.is_rate else None
        return Total(self.compute_macro_mean(measure_name), effective_size, measure.bounds)

    def compute_pooled_total(self, measure_name: str) -> Total:
        """Return the mean of `measure_name` as a metric, with equal weight for each sample."""
        total = self.total(measure_name)
        return Total(
            self.compute_mean(measure_name),
            total.rate_of and self.count_known(measure_name),
            total.bounds,
        )

    def _sum_strata(self, arrays: Mapping[Stratum, FloatArray], measure_name: str) -> FloatArray:
        index = list(self.measures).index(measure_name)
        return sum(
            (arrays[stratum][:, index] for stratum in self.sizes), np.zeros(1 + RESAMPLE_COUNT)
        )


def bootstrap_rows(
    runs: Sequence[Sequence[Mapping[str, Any]]], measures: Mapping[str, Measure]
) -> list[Tally]:
    """Return a tally for the rows of each of `runs`, resampled within language and scenario.

    All runs must have the same samples. They share the random draws, so their tallies are paired.
    """
    runs = [sorted(rows, key=lambda row: row["id"]) for rows in runs]
    column_measures = list(measures.values())
    is_rate = [measure.is_rate for measure in column_measures]
    values = np.column_stack(
        [
            np.array([measure.read(row) for row in rows], float)
            for rows in runs
            for measure in column_measures
        ]
    )
    indices_by_stratum = defaultdict(list)
    for index, row in enumerate(runs[0]):
        if row.get("scenario"):
            indices_by_stratum[Stratum(row["language"], row["scenario"])].append(index)
    is_latency = np.array([measure.is_latency for measure in column_measures], bool)
    timing_offsets = np.hstack(
        [
            _draw_timing_offsets(run_values, is_latency)
            for run_values in np.hsplit(values, len(runs))
        ]
    )
    rng = np.random.default_rng(0)
    sums, counts = {}, {}
    for stratum, indices in sorted(indices_by_stratum.items()):
        if len(indices) == 1:
            sums[stratum], counts[stratum] = _resample_with_pooled_variance(
                values[indices[0]], values, rng
            )
        else:
            sums[stratum], counts[stratum] = _resample_stratum(values[indices], rng)
        noise = rng.standard_normal((RESAMPLE_COUNT, len(column_measures))) * is_rate
        _smooth_boundary_rates(sums[stratum], counts[stratum], np.tile(noise, len(runs)))
        sums[stratum][1:] += timing_offsets * counts[stratum][1:]
    sizes = {stratum: len(indices_by_stratum[stratum]) for stratum in sums}
    run_columns = [
        slice(index * len(column_measures), (index + 1) * len(column_measures))
        for index in range(len(runs))
    ]
    return [
        Tally(
            measures,
            sizes,
            {stratum: array[:, run_slice] for stratum, array in sums.items()},
            {stratum: array[:, run_slice] for stratum, array in counts.items()},
        )
        for run_slice in run_columns
    ]


def _draw_timing_offsets(run_values: FloatArray, is_latency: npt.NDArray[np.bool]) -> FloatArray:
    """Return one timing offset for each resample of a run, in the columns that are latencies.

    The measured latencies seed the offsets. They are therefore repeatable, and independent between
    runs even if each run is resampled separately, as on a leaderboard.
    """
    seed = zlib.crc32(np.nan_to_num(run_values[:, is_latency]).tobytes())
    offsets = np.random.default_rng(seed).normal(0, TIMING_NOISE_S, RESAMPLE_COUNT)
    return np.outer(offsets, is_latency)


def _resample_stratum(
    values: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the sums and counts of `values` for the observed data and for each resample."""
    size = len(values)
    components = np.hstack([np.nan_to_num(values), ~np.isnan(values)])
    totals = [components.sum(axis=0, keepdims=True)]
    max_batch_size = max(1, MAX_DRAWS_PER_BATCH // size)
    for start in range(0, RESAMPLE_COUNT, max_batch_size):
        batch_size = min(max_batch_size, RESAMPLE_COUNT - start)
        # Drawing n - 1 samples (Rao and Wu) corrects the bootstrap's low variance in small strata.
        draws = (
            rng.integers(size, size=(batch_size, size - 1)) + size * np.arange(batch_size)[:, None]
        )
        draw_counts = np.bincount(draws.ravel(), minlength=batch_size * size).reshape(
            batch_size, size
        )
        totals.append(draw_counts @ components * (size / (size - 1)))
    sums, counts = np.hsplit(np.vstack(totals), 2)
    return sums, counts


def _resample_with_pooled_variance(
    sample_values: FloatArray, pool: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the sums and counts for a stratum of one sample.

    One sample has no variance to resample, so this uses the variance of `pool`, which holds all
    samples of the run. The result is conservative.
    """
    known_counts = (~np.isnan(pool)).sum(axis=0)
    means = _divide_or_nan(np.nansum(pool, axis=0), known_counts)
    deviations = np.nan_to_num(pool - means)
    deviations *= np.sqrt(len(pool) / np.maximum(known_counts - 1, 1))
    values = np.vstack(
        [sample_values, sample_values + deviations[rng.integers(len(pool), size=RESAMPLE_COUNT)]]
    )
    return np.nan_to_num(values), (~np.isnan(values)).astype(float)


def _smooth_boundary_rates(sums: FloatArray, counts: FloatArray, noise: FloatArray) -> None:
    """Add variance, in place, to `sums` of rates that are 0% or 100%.

    Resampling finds no variance in such a rate. It gets the variance that half a sample with the
    opposite outcome would cause.
    """
    rates = _divide_or_nan(sums, counts)
    is_constant = ~(np.abs(rates - rates[0]) > 1e-9).any(axis=0) & (counts[0] > 0)
    smoothed_rate = 0.5 / (counts[0] + 1)
    standard_error = 100 * np.sqrt(smoothed_rate * (1 - smoothed_rate) / np.maximum(counts[0], 1))
    # In a paired comparison, the noise cancels if the runs agree and adds up if they differ.
    direction = np.where(rates[0] > 50, -1, 1)
    sums[1:] += is_constant * direction * standard_error * noise * counts[1:]


def _divide_or_nan(total: FloatArray, count: FloatArray | npt.NDArray[np.int64]) -> FloatArray:
    ratio = np.full(total.shape, np.nan)
    np.divide(total, count, out=ratio, where=count > 0)
    return ratio


def average_known(arrays: Iterable[FloatArray]) -> FloatArray:
    """Return the element-wise mean of `arrays`, ignoring NaN. It is NaN where all are NaN."""
    stacked = np.array([*arrays]).reshape(-1, 1 + RESAMPLE_COUNT)
    return _divide_or_nan(np.nansum(stacked, axis=0), (~np.isnan(stacked)).sum(axis=0))


def get_point_estimate(values: FloatArray) -> float | None:
    """Return the rounded value for the observed data, or None if it is unknown."""
    return None if math.isnan(values[0]) else round(float(values[0]), 6)


def compute_percentile_interval(values: FloatArray) -> Interval | None:
    """Return the central 95% of the resamples, widened to include the observed value."""
    resamples = values[1:][~np.isnan(values[1:])]
    if math.isnan(values[0]) or not len(resamples):
        return None
    low, high = np.percentile(resamples, [2.5, 97.5])
    return round(float(min(low, values[0])), 6), round(float(max(high, values[0])), 6)


def compute_wilson_interval(percent: float, sample_count: float) -> Interval:
    """Return the 95% Wilson interval of a success rate, in percent.

    The bootstrap would give an interval of zero width to 10 successes out of 10.
    """
    rate, z_squared_per_sample = percent / 100, Z_95**2 / sample_count
    center = (rate + z_squared_per_sample / 2) / (1 + z_squared_per_sample)
    half_width = math.sqrt(
        z_squared_per_sample * rate * (1 - rate) + z_squared_per_sample**2 / 4
    ) / (1 + z_squared_per_sample)
    return round(100 * max(0, center - half_width), 6), round(100 * min(1, center + half_width), 6)


def compute_p_value(difference: FloatArray) -> float | None:
    """Return the two-sided bootstrap p-value of a paired `difference`, or None if it is unknown.

    It is the fraction of resamples that are at least as far from the observed difference as 0 is.
    """
    resamples = difference[1:][~np.isnan(difference[1:])]
    if math.isnan(difference[0]) or not len(resamples):
        return None
    is_as_extreme = np.abs(resamples - difference[0]) >= abs(difference[0]) - 1e-9
    return (1 + int(is_as_extreme.sum())) / (1 + len(resamples))


def compute_sign_test_p_value(wins: int, losses: int) -> float:
    """Return the exact two-sided p-value of McNemar's test, which is valid for few samples.

    `wins` and `losses` are the numbers of samples on which only the first run and only the second
    run succeeds.
    """
    total = wins + losses
    log_terms = (
        math.lgamma(total + 1) - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        for k in range(min(wins, losses) + 1)
    )
    return min(1.0, 2 * sum(math.exp(term - total * math.log(2)) for term in log_terms))


def adjust_p_values_holm(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` for multiple comparisons with the Holm-Bonferroni method."""
    adjusted, running_max = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = running_max
    return adjusted
