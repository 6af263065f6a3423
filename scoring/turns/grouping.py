"""Grouping and averaging of sample rows, for a suite's tables and charts."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from scoring.results import Record


def group_rows(rows: Iterable[Record], key: str) -> dict[str, list[Record]]:
    """Group `rows` by the field `key`, sorted by its value. Rows with no value are excluded."""
    groups = defaultdict(list)
    for row in rows:
        if row.get(key) is not None:
            groups[row[key]].append(row)
    return dict(sorted(groups.items()))


def compute_field_mean(rows: Iterable[Record], key: str) -> float | None:
    """Return the mean of the field `key` over the `rows` in which it is present and not None.

    True counts as 100 and False as 0, so the mean of a boolean field is a percentage. The result is
    None if no row has a value.
    """
    values = [row[key] for row in rows if row.get(key) is not None]
    return (
        fmean(100 * value if isinstance(value, bool) else value for value in values)
        if values
        else None
    )
