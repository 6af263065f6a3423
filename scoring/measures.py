"""Measures: the numbers that are read from each row of `samples.jsonl` and aggregated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Measure:
    """A per-sample number that is averaged into a metric."""

    read: Callable[[Mapping[str, Any]], float | None]
    """Returns the value for a row. None means unknown, and is excluded from the mean."""
    is_rate: bool = False
    """Whether each value is 0 or 100, so that the mean is a percentage of samples."""
    bounds: tuple[float, float] | None = None
    """The minimum and maximum of the scale, which limit the confidence interval."""
    is_shown: bool = True
    """Whether the results list the measure."""
    is_in_all_scenarios: bool = False
    """Whether every scenario lists the measure, with a null value where it does not apply."""
    is_latency: bool = False
    """Whether the value is a measured time in seconds, which the machine's timing noise affects."""

    @classmethod
    def amount(cls, key: str, bounds: tuple[float, float] | None = None) -> Measure:
        """Create a measure whose value is the number in the row field `key`."""
        return cls(lambda row: row.get(key), bounds=bounds)

    @classmethod
    def latency(cls, key: str) -> Measure:
        """Create a measure whose value is the latency, in seconds, in the row field `key`."""
        return cls(lambda row: row.get(key), is_latency=True)

    @classmethod
    def rate(cls, key: str, value: object = True) -> Measure:
        """Create a measure of the percentage of samples whose row field `key` equals `value`."""
        return cls(
            lambda row: None if row.get(key) is None else 100.0 * (row[key] == value), is_rate=True
        )

    def as_hidden(self) -> Measure:
        """Return a copy that the results do not list.

        Use it for a component of another metric, such as the edit count of a pooled error rate.
        """
        return replace(self, is_shown=False)


def show_in_all_scenarios(measures: Mapping[str, Measure]) -> dict[str, Measure]:
    """Return copies of `measures` that every scenario lists, even where they have no value."""
    return {name: replace(measure, is_in_all_scenarios=True) for name, measure in measures.items()}
